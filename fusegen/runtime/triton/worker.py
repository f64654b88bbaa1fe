"""Runs Triton's compiler. As a script it serves builds for another process, and so imports neither torch nor fusegen.

Triton holds the GIL for most of a build, so threads alone would take turns, and would slow the tracing too.
"""

import contextlib
import linecache
import os
import pickle
import re
import select
import subprocess
import sys
import tempfile
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

IDLE_SECONDS = 120
HOPPER_REGISTERS, HOPPER_SHARED_BYTES, RESERVED_SHARED_BYTES = 2**16, 228 * 2**10, 2**10
SQUEEZE = 1.52  # how many times a limit on registers a kernel may take, and still be tried under that limit
HARMLESS_SPILL_BYTES = 16
BESIDE_SUMS = 40  # registers. ptxas fails under a limit that leaves too few beside the sums of one wgmma
# Triton's front end calls `ast.parse`, which in Python 3.11 raises SystemError when two threads are inside it.
_FRONT_END = threading.Lock()
_INERT_FILTERS = {"catch_warnings": contextlib.nullcontext, "simplefilter": lambda *_: None}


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
    multiples: tuple[tuple[int, int], ...] = ()  # (position, factor) for sizes that are multiples of only 2, 4 or 8
    resident: int = 0  # programs that a processor needs to hold, if the whole launch is so small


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
    factors = dict.fromkeys(variant.aligned, 16) | dict(variant.multiples)
    facts = {(position,): [["tt.divisibility", factor]] for position, factor in factors.items()}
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


def _without_packed_halves(ptx: str) -> str:
    """LLVM narrows small integers, and pairs them in one register. If two such instructions share a constant, ptxas
    12.8 and 12.9 give one of them zero instead."""

    def one_at_a_time(found: re.Match[str]) -> str:
        op, result, left, right = found.groups()
        steps = (
            ".reg .b32 pair; .reg .b16 half<4>;",
            f"mov.b32 pair, {left}; mov.b32 {{half0, half1}}, pair;",
            f"mov.b32 pair, {right}; mov.b32 {{half2, half3}}, pair;",
            f"{op} half0, half0, half2; {op} half1, half1, half3; mov.b32 {result}, {{half0, half1}};",
        )
        return f"{{ {' '.join(steps)} }}"

    return re.sub(r"\b((?:add|min|max)\.[su]16)x2\s+(\S+), (\S+), ([^\s;]+);", one_at_a_time, ptx)


def _with_descriptors_in_halves(ptx: str) -> str:
    """A wgmma's descriptor is an address in shared memory plus a constant, whose high half gives the layout. If one
    address is reused in another layout, ptxas 12.8 may add to an undefined register instead. 32-bit sums avoid that."""
    if len(functions := re.split(r"(?<=\s)(?=\.(?:func|entry)\s)", ptx)) > 1:  # each numbers its registers afresh
        return "".join(map(_with_descriptors_in_halves, functions))
    descriptors = set(re.findall(r"%rd\d+", "".join(re.findall(r"wgmma\.mma_async[^;]*;", ptx))))
    fields = set(re.findall(r"(?:bfe\.u32|and\.b32)\s+(%r\d+), %r\d+, (?:4, 1[45]|16383|32767);", ptx))
    addresses = {wide for wide, field in re.findall(r"cvt\.u64\.u32\s+(%rd\d+), (%r\d+);", ptx) if field in fields}
    sums = re.compile(r"\b(add\.s|or\.b)64\s+(%rd\d+), (%rd\d+), (-?\d+);")
    layouts = {
        (address, int(number) >> 32)
        for _, result, address, number in sums.findall(ptx)
        if result in descriptors and address in addresses
    }

    def in_halves(found: re.Match[str]) -> str:
        op, result, address, number = found.groups()
        high, low = divmod(int(number) % 2**64, 2**32)
        if result not in descriptors or address not in addresses or low >= 2**31:  # which could carry
            return found[0]
        steps = f"cvt.u32.u64 low, {address}; {op}32 low, low, {low}; mov.b32 high, {high};"
        return f"{{ .reg .b32 low, high; {steps} mov.b64 {result}, {{low, high}}; }}"

    return sums.sub(in_halves, ptx) if len(layouts) > len(dict(layouts)) else ptx


def usage_of(cubin: bytes) -> tuple[int, int]:
    """Each thread's registers, and the bytes that it spills."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = (int(re.findall(rf"{field}:\s*(\d+)", usage)[0]) for field in ("REG", "STACK"))
    return registers, spilled


def _squeezed(compiled: Compiled, threads: int, assemble: Callable[[str, dict[str, Any]], bytes]) -> bytes:
    """The cubin, or one with fewer registers if a Hopper processor then holds one more program.

    Triton tells ptxas nothing of occupancy, so ptxas takes registers to schedule even code that hardly ever runs.
    """
    from triton.runtime.errors import PTXASError

    registers, spilled = usage_of(cubin := compiled.asm["cubin"])
    programs = HOPPER_REGISTERS // (threads * -(-registers // 8) * 8) + 1
    limit = HOPPER_REGISTERS // (threads * programs) // 8 * 8
    has_room = programs * (compiled.metadata["shared"] + RESERVED_SHARED_BYTES) <= HOPPER_SHARED_BYTES
    sums = max(map(int, re.findall(r"wgmma\S*\.m64n(\d+)k", compiled.asm["ptx"])), default=0) // 2
    least = max(registers / SQUEEZE, sums + BESIDE_SUMS, 128)  # with more programs than 128 allow, one gains little
    if not has_room or limit < least:
        return cubin
    limited = compiled.asm["ptx"].replace(".reqntid", f".maxnreg {limit}\n.reqntid", 1)
    try:
        tighter = assemble(limited, compiled.metadata)
    except PTXASError:
        return cubin
    return tighter if usage_of(tighter)[1] <= spilled + HARMLESS_SPILL_BYTES else cubin


def _relaxed(compiled: Compiled, variant: Variant, assemble: Callable[[str, dict[str, Any]], bytes]) -> bytes:
    """The cubin, or one that uses the registers that a small launch leaves over.

    To allow for more programs than there are, ptxas would make each of a loop's loads wait for the one before it.
    """
    room = HOPPER_REGISTERS // (variant.resident * variant.warps * 32) // 8 * 8
    if usage_of(cubin := compiled.asm["cubin"])[0] + 8 > room:
        return cubin
    told = compiled.asm["ptx"].replace(".reqntid", f".minnctapersm {variant.resident}\n.reqntid", 1)
    return assemble(told, compiled.metadata)


def run_stages(function: Any, variant: Variant, card: Card) -> Compiled:
    """Needs no GPU. It runs Triton's stages itself, because Triton's cache first hashes all of Triton."""
    from triton._C.libtriton import ir
    from triton.compiler import code_generator, make_backend

    # Triton 3.6 swaps the process's warning filters at each node, which from a thread would undo the user's own.
    code_generator.warnings = types.SimpleNamespace(**vars(warnings) | _INERT_FILTERS)
    source, target, settings = triton_inputs(function, variant, card)
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(settings)
    ir.load_dialects(context)
    backend.load_dialects(context)
    with _FRONT_END:
        module = source.make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    stages, is_cached = dict[str, Any](), "cacheModifier = ca" in str(module)
    backend.add_stages(stages, options, source.language)
    compiled = Compiled({}, {"target": target, "hash": "", **options.__dict__})
    for name, stage in stages.items():
        module = stage(module, compiled.metadata)
        if name == "ptx":  # Triton drops the cache modifier of a load that it pipelines
            module = module.replace("cp.async.cg", "cp.async.ca") if is_cached else module
            module = _with_descriptors_in_halves(_without_packed_halves(module))
        if isinstance(module, str | bytes):
            compiled.asm[name] = module
    if "wgmma" in compiled.asm.get("ptx", ""):
        compiled.asm["cubin"] = _squeezed(compiled, variant.warps * card.warp_size, stages["cubin"])
    elif variant.resident and card.backend == "cuda":
        compiled.asm["cubin"] = _relaxed(compiled, variant, stages["cubin"])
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
    for module in "fusegen.runtime.device", "triton.compiler.code_generator":  # while the graph is still being planned
        __import__(module)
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
