"""Builds a graph's Triton kernels for a GPU that need not be there, and reads off what they take."""

import re

from fusegen.debug.stages import Resources, Stages
from fusegen.runtime.loader import load_kernel
from fusegen.runtime.triton.building import Compiled, compile_variant, pool
from fusegen.runtime.triton.worker import usage_of
from fusegen.scheduler.target import TARGETS

CARDS = {name: target.card for name, target in TARGETS.items() if target.card}


def resources(binary: Compiled) -> Resources:
    if "cubin" in binary.asm:
        return Resources(*usage_of(binary.asm["cubin"]), binary.metadata["shared"])
    fields = (r"\.vgpr_count", r"\.private_segment_fixed_size")
    registers, spilled = (int(re.findall(rf"{field}:\s*(\d+)", binary.asm["amdgcn"])[0]) for field in fields)
    return Resources(registers, spilled, binary.metadata["shared"])


def assemble(stages: Stages, target: str) -> dict[str, str]:
    """Fills in `stages.resources`, and returns the files of assembly by their paths in a dump."""
    generated, builds, files = stages.generated, {}, {}
    assert generated
    for name, _, arguments in generated.expected:
        if name not in builds and (path := generated.path_of[name]).endswith(".py"):
            kernel = load_kernel(name, generated.files[path])
            builds[name] = pool().submit(compile_variant, kernel.function, kernel.variant(arguments), CARDS[target])
    for name, build in builds.items():
        if error := build.exception():
            files[f"{target}/{name}.error.txt"] = f"{type(error).__name__}: {error}\n"
            continue
        stages.resources[name] = resources(binary := build.result())
        files |= {f"{target}/{name}.{kind}": binary.asm[kind] for kind in ("ptx", "amdgcn") if kind in binary.asm}
    lines = (f"{name}: {stages.resources.get(name, 'failed to build')}\n" for name in builds)
    return files | {f"{target}/resources.txt": "".join(lines)}
