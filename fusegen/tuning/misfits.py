"""Finds the kernels with dots that a card cannot take, where the cost model's estimates were not made for that card."""

from fusegen.codegen.wrapper import Generated
from fusegen.runtime.loader import load_kernel
from fusegen.runtime.triton.building import shared_bytes_of
from fusegen.scheduler.plans import Context
from fusegen.scheduler.target import Gpu


def misfit(generated: Generated, context: Context) -> str | None:
    """What is wrong with the first of them. They are built to find out, and the first call finds them in the cache."""
    multiplying = {name for launch, name in generated.kernel_of.items() if any(n.multiplies for n in launch.nests)}
    builds = {}
    for name, device, arguments in dict.fromkeys(generated.expected):
        gpu = context.target_of(device)
        if name in multiplying and isinstance(gpu, Gpu) and gpu.card and not gpu.has_product_rates:
            kernel = load_kernel(name, generated.files[generated.path_of[name]])
            builds[kernel.build(kernel.variant(arguments), gpu.card)] = name, gpu
    for build, (name, gpu) in builds.items():
        if error := build.exception():
            return f"{name} does not build for {gpu.name}: {str(error).strip().rpartition(chr(10))[2]}"
        if (needed := shared_bytes_of(build.result())) > gpu.shared_bytes:
            return f"{name} needs {needed} bytes of shared memory, and {gpu.name} has {gpu.shared_bytes}"
    return None
