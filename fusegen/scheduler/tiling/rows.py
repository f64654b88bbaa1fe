"""The facts about a reduction's rows that decide how it may run, on any target."""

from typing import NamedTuple

from fusegen.ir.expr import divisors_of
from fusegen.ir.row_passes import pass_count
from fusegen.ir.sizes import Hints, next_power_of_2
from fusegen.scheduler.cost.counts import SECTOR_BYTES, WORD_BYTES
from fusegen.scheduler.plans import Layout, Nest
from fusegen.scheduler.target import Cpu, Gpu, Target

REPEATED = 16  # a buffer whose elements are each loaded this often stays in the cache


class RowShape(NamedTuple):
    """At the example's sizes."""

    rows: int
    cols: int
    along: bool
    itemsizes: tuple[int, ...]  # of each input that streams: it has new elements for nearly every row and column
    passes: int
    column_sums: int = 0
    run: int = 2**62  # how many rows lie side by side in memory, where memory runs along the rows


def row_shape(nest: Nest, hints: Hints) -> RowShape:
    both = {axis for axis in (nest.rows, nest.cols) if axis.extent != 1}
    rows, cols = (max(hints(extent), 1) for extent in (nest.rows.extent, nest.col_span or nest.cols.extent))
    least = rows * hints(nest.cols.extent) // REPEATED
    streams = (x for x in nest.loads if x.axes >= both and (hints(x.buffer.span) >= least or x.indices[0].values))
    itemsizes = tuple({(load.buffer, load.indices): load.dtype.itemsize for load in streams}.values()) or (WORD_BYTES,)
    run = min(map(hints, (rows, *divisors_of(nest.nodes, nest.rows))))
    is_along, passes = nest.layout is not Layout.ACROSS, pass_count(nest.nodes, nest.cols)
    return RowShape(rows, cols, is_along, itemsizes, passes, len(nest.column_sums), run)


def power_below(n: float) -> int:
    return 1 << max(int(n), 1).bit_length() - 1


def narrowest_row_block(shape: RowShape, target: Target) -> int:
    """The fewest rows that a tile may have: where memory runs along the rows, a sector's worth."""
    most = min(SECTOR_BYTES // min(shape.itemsizes), target.warp_size if isinstance(target, Gpu) else SECTOR_BYTES)
    return 1 if shape.along else min(next_power_of_2(min(shape.rows, shape.run)), most)


def held_limit(shape: RowShape, target: Target) -> int:
    """The longest row, as a power of two, that leaves room to work on it in the registers, or in a core's cache."""
    assert isinstance(target, Cpu | Gpu)
    kept = sum(max(size // WORD_BYTES, 1) for size in shape.itemsizes) if shape.passes > 1 or shape.column_sums else 1
    room = target.held if isinstance(target, Cpu) else target.registers // 2
    return max(power_below(room / (kept + shape.column_sums)) // narrowest_row_block(shape, target), 2)
