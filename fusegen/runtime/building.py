"""Compiles Triton kernels, several at a time."""

import contextlib
import functools
import marshal
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from fusegen.runtime import cache
from fusegen.runtime.cuda import Binary


class SharedLock:
    """Many may compile at once, but the interpreter patches Triton's globals and needs them for itself."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.RLock())
        self._sharers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._sharers)
            yield


TRITON_LOCK = SharedLock()


class Card(NamedTuple):
    """What Triton compiles for."""

    backend: str
    arch: int | str
    warp_size: int


@functools.cache
def card_of(device_index: int) -> Card:
    facts = torch.cuda.get_device_properties(device_index)
    if torch.version.hip:
        return Card("hip", facts.gcnArchName.partition(":")[0], facts.warp_size)
    return Card("cuda", facts.major * 10 + facts.minor, 32)


class Variant(NamedTuple):
    """One way to build a kernel."""

    types: tuple[str, ...]  # of its parameters
    constants: tuple[tuple[int, int], ...]  # (position, value)
    aligned: tuple[int, ...]  # positions of the pointers and sizes that are multiples of 16
    warps: int
    checks_bounds: bool


class Compiled(NamedTuple):
    asm: dict[str, Any]  # each stage's result, by Triton's name for it: "ptx", "cubin", "amdgcn" and so on
    metadata: dict[str, Any]


def _inputs(function: Any, variant: Variant, card: Card) -> tuple[Any, Any, dict[str, Any]]:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = dict(zip(function.arg_names, variant.types, strict=True))
    facts = {(position,): [["tt.divisibility", 16]] for position in variant.aligned}
    source = ASTSource(function, signature, {(position,): value for position, value in variant.constants}, facts)
    options = {
        "num_warps": variant.warps,
        "num_stages": 1,
        "enable_fp_fusion": False,  # eager rounds between a multiply and an add
        "enable_reflect_ftz": False,  # and keeps subnormals
        "debug": variant.checks_bounds,
        "sanitize_overflow": False,
    }
    return source, GPUTarget(*card), options


def compile_variant(function: Any, variant: Variant, card: Card) -> Compiled:
    """Needs no GPU. It runs Triton's stages itself, because Triton's cache first hashes all of Triton."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    with TRITON_LOCK.shared():
        source, target, settings = _inputs(function, variant, card)
        backend, context = make_backend(target), ir.context()
        options = backend.parse_options(settings)
        ir.load_dialects(context)
        backend.load_dialects(context)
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


def runnable(function: Any, variant: Variant, card: Card, source: str) -> Any:
    """A Binary for NVIDIA's driver, from the cache if it is there. Other cards get a kernel with Triton's launcher."""
    import triton

    if card.backend != "cuda":
        with TRITON_LOCK.shared():
            return triton.compile(*_inputs(function, variant, card))
    key = cache.digest(source, variant, card, triton.__version__, torch.__version__, cache.source_digest())
    if stored := cache.read("kernels", key):
        return Binary(*marshal.loads(stored))
    asm, metadata = compile_variant(function, variant, card)
    binary = Binary(metadata["name"], asm["cubin"], metadata["shared"], card.warp_size * variant.warps)
    cache.write("kernels", key, marshal.dumps(tuple(binary)))
    return binary


@functools.cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16), thread_name_prefix="fusegen-build")


os.register_at_fork(after_in_child=pool.cache_clear)
