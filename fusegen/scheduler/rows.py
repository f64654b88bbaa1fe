"""How to run a reduction, by the shape of its rows: held in registers, looped over, or split between programs."""

from typing import NamedTuple

from fusegen.ir.index import Axis, Div, index_of
from fusegen.ir.passes import pass_count
from fusegen.ir.sizes import Hints, Size, next_power_of_2
from fusegen.scheduler.axes import used_indices
from fusegen.scheduler.plans import Nest
from fusegen.scheduler.target import Target

SECTOR_BYTES = 32


class RowShape(NamedTuple):
    """What decides how a reduction runs, by hints."""

    rows: int
    cols: int
    along: bool
    itemsizes: tuple[int, ...]  # of each input that has an element for every row and column
    passes: int
    column_sums: int = 0
    run: int = 2**62  # how many rows lie side by side in memory, where memory runs along the rows


def divisors(nest: Nest, axis: Axis) -> list[Size]:
    """The lengths at which an axis that was flattened from several starts over."""
    atoms = (atom for index in used_indices(nest) for atom, _ in index.terms)
    return [atom.by for atom in atoms if isinstance(atom, Div) and atom.index == index_of(axis)]


def row_shape(nest: Nest, hints: Hints) -> RowShape:
    both = {axis for axis in (nest.rows, nest.cols) if axis.extent != 1}
    streams = {(load.buffer, load.indices): load.dtype.itemsize for load in nest.loads if load.axes >= both}
    return RowShape(
        hints(nest.rows.extent),
        hints(nest.col_span or nest.cols.extent),
        nest.style == "along",
        tuple(streams.values()) or (4,),
        pass_count(nest.nodes, nest.cols),
        sum(node.op == "reduce" and nest.rows in node.combined_axes for node in nest.nodes),
        min(map(hints, (nest.rows.extent, *divisors(nest, nest.rows)))),
    )


def power_below(n: float) -> int:
    return 1 << max(int(n), 1).bit_length() - 1


def narrowest_row_block(shape: RowShape) -> int:
    """The fewest rows that a tile may have: where memory runs along the rows, a sector's worth."""
    return 1 if shape.along else min(next_power_of_2(min(shape.rows, shape.run)), SECTOR_BYTES // min(shape.itemsizes))


def wide_row_block(shape: RowShape, target: Target) -> int:
    """Rows to a tile, where there is work enough for every processor."""
    if shape.along:
        return 1
    side_by_side = next_power_of_2(min(shape.rows, shape.run))
    return min(side_by_side, target.row_bytes // min(shape.itemsizes), target.looped_tile // 4)


def held_limit(shape: RowShape, target: Target) -> int:
    """The longest row to keep in registers. A row that is read only once gains little from it."""
    if shape.passes == 1 and not shape.column_sums:
        return max(target.looped_tile // narrowest_row_block(shape), 2)
    live = sum(max(size // 4, 1) for size in shape.itemsizes) + shape.column_sums
    return max(power_below(target.held / live) // narrowest_row_block(shape), 2)


def resident_programs(target: Target) -> int:
    """How many programs to share long loops between: few enough to run at once, and for one program to merge."""
    return power_below(target.processors * target.occupancy)


def split_count(shape: RowShape, target: Target) -> int:
    """Between how many programs to divide each row."""
    block = wide_row_block(shape, target)
    programs, work = -(-shape.rows // block), block * shape.cols
    is_short = work < 4 * target.chunk or shape.cols <= held_limit(shape, target)
    if programs >= target.processors * target.occupancy or is_short:
        return 1
    return max(1, min(2 * resident_programs(target) // max(programs, 1), work // target.chunk))


def fits_one_program(shape: RowShape, target: Target) -> bool:
    """Whether a program that sees whole rows is no slower than a split reduction and a second kernel."""
    work = narrowest_row_block(shape) * shape.cols
    if shape.cols <= held_limit(shape, target) or work < 4 * target.chunk:
        return True
    stays_cached = work * sum(shape.itemsizes) * target.processors <= 0.75 * target.cache_bytes
    return stays_cached and shape.rows // narrowest_row_block(shape) >= target.processors
