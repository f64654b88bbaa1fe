"""Chooses by a reduction's shape how a CPU runs it: held in the cache, looped over, or split between tasks."""

from collections.abc import Sequence

from fusegen.ir.sizes import Hints, Size, canon, ceil_quotient, larger, next_power_of_2
from fusegen.scheduler.plans import Nest
from fusegen.scheduler.target import Cpu
from fusegen.scheduler.tiling import rows
from fusegen.scheduler.tiling.rows import RowShape, narrowest_row_block, power_below, row_shape


def wide_row_block(shape: RowShape, target: Cpu) -> int:
    """Rows to a tile, where there is work enough for every processor."""
    if shape.along:
        return 1
    side_by_side = next_power_of_2(min(shape.rows, shape.run))
    return min(side_by_side, target.row_bytes // min(shape.itemsizes), target.looped_tile // 4)


def held_limit(shape: RowShape, target: Cpu) -> int:
    """The longest row to keep in the cache. A row that is read only once gains little from it."""
    if shape.passes == 1 and not shape.column_sums:
        has_many_tiles = (
            not shape.along
            and shape.rows >= wide_row_block(shape, target) * target.processors * target.tasks_per_thread
        )
        return max(target.looped_tile // (64 if has_many_tiles else narrowest_row_block(shape, target)), 2)
    return rows.held_limit(shape, target)


def resident_programs(target: Cpu) -> int:
    """How many programs to share long loops between: few enough to run at once, and for one program to merge."""
    return power_below(target.processors * target.tasks_per_thread)


def split_count(shape: RowShape, target: Cpu) -> int:
    """Between how many programs to divide each row."""
    block = wide_row_block(shape, target)
    programs, work = -(-shape.rows // block), block * shape.cols
    # A second launch costs more than a small job gains from more programs.
    is_small = shape.rows * shape.cols <= 2 * target.processors * target.chunk
    is_short = (narrowest_row_block(shape, target) * shape.cols if is_small else work) < 4 * target.chunk
    is_short |= shape.cols <= held_limit(shape, target)
    if programs >= target.processors * target.tasks_per_thread or is_short:
        return 1
    return max(1, min(2 * resident_programs(target) // max(programs, 1), work // target.chunk))


def is_held_or_short(shape: RowShape, target: Cpu) -> bool:
    return shape.cols <= held_limit(shape, target) or narrowest_row_block(shape, target) * shape.cols < 4 * target.chunk


def fits_one_program(shape: RowShape, target: Cpu) -> bool:
    """Whether a program that sees whole rows is no slower than a split reduction and a second kernel."""
    work = narrowest_row_block(shape, target) * shape.cols
    if is_held_or_short(shape, target):
        return True
    stays_cached = work * sum(shape.itemsizes) * target.processors <= 0.75 * target.cache_bytes
    return stays_cached and shape.rows // narrowest_row_block(shape, target) >= target.processors


def col_span(nests: Sequence[Nest], hints: Hints, target: Cpu) -> Size | None:
    """Each task's share of the columns, if the nests should be split. They have one structure."""
    largest = max(nests, key=lambda nest: hints(nest.cols.extent))
    shape = row_shape(largest, hints)
    block = max(target.looped_tile * (1 + shape.along) // wide_row_block(shape, target), 2)
    if len(nests) > 1:  # members differ in length, so each gets as many chunks as it needs
        total = sum(hints(nest.cols.extent) for nest in nests)
        span = max(
            target.chunk // wide_row_block(shape, target), block, next_power_of_2(total // (64 * target.processors))
        )
        programs = len(nests) * shape.rows // wide_row_block(shape, target)
        is_even = shape.cols * len(nests) <= 2 * total and programs >= target.processors * target.tasks_per_thread
        return span if shape.cols > 4 * span and not is_even else None
    count = split_count(shape, target)
    return canon(larger(ceil_quotient(largest.cols.extent, count * block), 1) * block) if count > 1 else None


def row_span(nest: Nest, target: Cpu) -> Size:
    """Each task's share of the rows, for column sums. With fewer than 8, the partial sums would outweigh the input."""
    return canon(4 * larger(ceil_quotient(nest.rows.extent, 4 * max(resident_programs(target) // 2, 1)), 2))
