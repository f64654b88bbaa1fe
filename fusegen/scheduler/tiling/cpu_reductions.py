"""Chooses by a reduction's shape how a CPU runs it: held in the cache, looped over, or split between tasks."""

from collections.abc import Sequence

from fusegen.ir.sizes import Hints, Size, canon, ceil_quotient, larger, next_power_of_2
from fusegen.scheduler.plans import Nest
from fusegen.scheduler.target import Cpu
from fusegen.scheduler.tiling.rows import RowShape, held_limit, narrowest_row_block, power_below, row_shape


def is_held_or_short(shape: RowShape, cpu: Cpu) -> bool:
    return shape.cols <= held_limit(shape, cpu) or narrowest_row_block(shape, cpu) * shape.cols < 4 * cpu.chunk


def fits_one_program(shape: RowShape, cpu: Cpu) -> bool:
    """True if a task that sees whole rows is no slower than a split reduction and a second kernel."""
    rows = narrowest_row_block(shape, cpu)
    stays_cached = rows * shape.cols * sum(shape.itemsizes) * cpu.processors <= 0.75 * cpu.cache_bytes
    return is_held_or_short(shape, cpu) or (stays_cached and shape.rows // rows >= cpu.processors)


def _col_span(nests: Sequence[Nest], largest: Nest, hints: Hints, cpu: Cpu) -> Size | None:
    shape, wanted = row_shape(largest, hints), cpu.processors * cpu.tasks_per_thread
    widest = min(next_power_of_2(min(shape.rows, shape.run)), cpu.row_bytes // min(shape.itemsizes))
    rows, narrowest = 1 if shape.along else min(widest, cpu.looped_tile // 4), narrowest_row_block(shape, cpu)
    step, tasks = max(cpu.looped_tile * (1 + shape.along) // rows, 2), -(-shape.rows // rows)
    if nests[1:]:  # members differ in length, so each gets as many chunks as it needs
        total = sum(hints(nest.cols.extent) for nest in nests)
        span = max(cpu.chunk, step, next_power_of_2(total // (64 * cpu.processors)))
        is_even = shape.cols * len(nests) <= 2 * total and len(nests) >= wanted
        return span if shape.cols > 4 * span and not is_even else None
    # A second launch costs more than a small job gains from more tasks.
    is_small = shape.rows * shape.cols <= 2 * cpu.processors * cpu.chunk
    task_elements = (narrowest if is_small else rows) * shape.cols
    is_short = task_elements < 4 * cpu.chunk or narrowest * shape.cols <= cpu.looped_tile
    count = 1 if is_short or tasks >= wanted else min(2 * power_below(wanted) // tasks, rows * shape.cols // cpu.chunk)
    return canon(larger(ceil_quotient(largest.cols.extent, count * step), 1) * step) if count > 1 else None


def span_of(nests: Sequence[Nest], largest: Nest, hints: Hints, cpu: Cpu) -> Size | None:
    """Each task's share, if the nests should be split. They have one structure."""
    if not largest.column_sums:
        return _col_span(nests, largest, hints, cpu)
    # With fewer than 8 rows to a task, the partial sums would outweigh the input.
    tasks = max(power_below(cpu.processors * cpu.tasks_per_thread) // 2, 1)
    return canon(4 * larger(ceil_quotient(largest.rows.extent, 4 * tasks), 2))
