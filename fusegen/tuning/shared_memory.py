"""Shrinks the tiles of kernels that need more shared memory than the card has."""

from dataclasses import replace

from fusegen.codegen.kernels import NAME, example_arguments
from fusegen.codegen.triton.kernel import print_kernel
from fusegen.ir.sizes import Hints
from fusegen.runtime.loader import load_kernel
from fusegen.runtime.triton.building import compile_variant
from fusegen.scheduler.launches.memory import with_barrier
from fusegen.scheduler.plans import Context, Launch, Part, Schedule
from fusegen.scheduler.target import Gpu, Target


def _most_shared_bytes(part: Part, hints: Hints) -> int:
    """An upper bound: the loads of every pipeline stage but one, and one tile on its way between threads."""
    nest, tile = part.nest, hints(part.tiling.row_block) * hints(part.tiling.col_block)
    ahead = (hints(part.tiling.stages) - 1) * sum(load.dtype.itemsize for load in nest.loads if nest.cols in load.axes)
    ahead *= part.tiling.segments
    return tile * (ahead + max(access.dtype.itemsize for access in (*nest.loads, *nest.stores)))


def _smaller(part: Part) -> Part:
    """The same part, if nothing in it can shrink."""
    is_free = part.tiling.is_looped or not part.nest.combines  # a held row needs all of its columns
    if is_free and type(part.tiling.col_block) is int and part.tiling.col_block > 2 and not part.peel:
        return part.resized(col_block=part.tiling.col_block // 2)
    if part.tiling.stages != 1:
        return part.resized(stages=1)
    if type(part.tiling.row_block) is int and part.tiling.row_block > 1 and part.nest.combines:
        return part.resized(row_block=part.tiling.row_block // 2)
    return part


def _overflows(launch: Launch, hints: Hints, target: Target) -> bool:
    """Triton decides what goes through shared memory, so a kernel that may overflow it is built to find out."""
    # A product gives up pipeline stages when it is loaded, if it must, and attention is tiled by an upper bound.
    if not isinstance(target, Gpu) or target.card is None or any(nest.multiplies for nest in launch.nests):
        return False
    if all(_most_shared_bytes(part, hints) <= target.shared_bytes for part in launch.parts):
        return False
    printed = print_kernel(launch)
    kernel = load_kernel(NAME, printed.code)
    built = compile_variant(kernel.function, kernel.variant(example_arguments(launch, printed, hints)), target.card)
    return built.metadata["shared"] > target.shared_bytes


def fit_shared_memory(schedule: Schedule, context: Context) -> Schedule:
    def fitted(launch: Launch) -> Launch:
        while not launch.table and _overflows(launch, hints, context.target_of(launch.nests[0].device)):
            if (parts := tuple(map(_smaller, launch.parts))) == launch.parts:
                break
            launch = with_barrier(replace(launch, parts=parts))
        return launch

    hints = schedule.program.hints
    return schedule.with_each_launch(fitted)
