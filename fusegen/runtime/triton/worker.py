"""Runs Triton's compiler. As a script it serves builds for another process, and so imports neither torch nor fusegen.

Triton holds the GIL for most of a build, so threads alone would take turns, and would slow the tracing too.
"""

import linecache
import os
import pickle
import select
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

IDLE_SECONDS = 120
# Triton's front end calls `ast.parse`, which in Python 3.11 raises SystemError when two threads are inside it.
_FRONT_END = threading.Lock()


class Card(NamedTuple):
    """What Triton compiles for."""

    backend: str
    arch: int | str
    warp_size: int


class Variant(NamedTuple):
    """One way to build a kernel."""

    types: tuple[str, ...]  # of its parameters
    constants: tuple[tuple[int, int], ...]  # (position, value)
    aligned: tuple[int, ...]  # positions of the pointers and sizes that are multiples of 16
    warps: int
    checks_bounds: bool
    stages: int = 1  # of the pipelines that feed dots


class Compiled(NamedTuple):
    asm: dict[str, Any]  # each stage's result, by Triton's name for it: "ptx", "cubin", "amdgcn" and so on
    metadata: dict[str, Any]

    def binary(self) -> tuple[str, bytes, int, int]:
        """For NVIDIA: the name, the image, and each program's bytes of shared memory and of scratch memory."""
        return self.metadata["name"], self.asm["cubin"], self.metadata["shared"], self.metadata["global_scratch_size"]


def triton_inputs(function: Any, variant: Variant, card: Card) -> tuple[Any, Any, dict[str, Any]]:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = dict(zip(function.arg_names, variant.types, strict=True))
    facts = {(position,): [["tt.divisibility", 16]] for position in variant.aligned}
    source = ASTSource(function, signature, {(position,): value for position, value in variant.constants}, facts)
    options = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "enable_fp_fusion": False,  # eager rounds between a multiply and an add
        "enable_reflect_ftz": False,  # and keeps subnormals
        "debug": variant.checks_bounds,
        "sanitize_overflow": False,
    }
    return source, GPUTarget(*card), options


def run_stages(function: Any, variant: Variant, card: Card) -> Compiled:
    """Needs no GPU. It runs Triton's stages itself, because Triton's cache first hashes all of Triton."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    source, target, settings = triton_inputs(function, variant, card)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(settings)
    ir.load_dialects(context)
    backend.load_dialects(context)
    with _FRONT_END:
        module = source.make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    compiled = Compiled({}, {"target": target, "hash": "", **options.__dict__})
    for name, stage in stages.items():
        module = stage(module, compiled.metadata)
        if isinstance(module, str | bytes):
            compiled.asm[name] = module
    return compiled


def after_fork(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows cannot fork
        os.register_at_fork(after_in_child=action)


def _unlock_after_fork() -> None:
    global _FRONT_END
    _FRONT_END = threading.Lock()


after_fork(_unlock_after_fork)


def _stand_in(name: str, **contents: Any) -> None:
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(contents)


def _serve(e4m3_overflows_to_nan: bool) -> None:
    """Each request is a kernel file's source, its kernel's name, a variant and a card. A failure is answered None."""
    _stand_in("fusegen", __path__=[])
    runtime = os.path.dirname(os.path.dirname(__file__))
    _stand_in("fusegen.runtime", __path__=[runtime], kernel=lambda *_, **__: lambda function: function)
    _stand_in("fusegen.runtime.formats", E4M3_OVERFLOWS_TO_NAN=e4m3_overflows_to_nan)
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    __import__("fusegen.runtime.device")
    while select.select([requests], [], [], IDLE_SECONDS)[0] and requests.peek(1):
        path, source, name, variant, card = pickle.load(requests)
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        try:
            exec(compile(source, path, "exec"), scope := {"__name__": "fusegen_kernel"})
            reply = run_stages(scope[name], Variant(*variant), Card(*card)).binary()
        except Exception:
            reply = None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1] == "True")
