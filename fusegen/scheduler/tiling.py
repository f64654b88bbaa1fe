"""Picks a nest's blocks and warps, and whether its rows are held in registers or looped over."""

from typing import NamedTuple

from fusegen.ir.combiners import COMBINERS, PRIMITIVE
from fusegen.ir.expr import Expr, combine, value_of
from fusegen.ir.index import Div, Index, index_of, magnitude
from fusegen.ir.passes import pass_count
from fusegen.ir.sizes import Hints, Size, clamp, known_factor, larger, next_power_of_2, quotient
from fusegen.scheduler import cpu
from fusegen.scheduler.axes import used_indices
from fusegen.scheduler.costs import access_bytes, loaded_bytes
from fusegen.scheduler.plans import Nest, Part, Peel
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
    )


def power_below(n: float) -> int:
    return 1 << max(int(n), 1).bit_length() - 1


def _narrowest(shape: RowShape) -> int:
    """The fewest rows that a tile may have: where memory runs along the rows, a sector's worth."""
    return 1 if shape.along else min(next_power_of_2(shape.rows), SECTOR_BYTES // min(shape.itemsizes))


def held_limit(shape: RowShape, target: Target) -> int:
    """The longest row to keep in registers. A row that is read only once gains little from it."""
    if shape.passes == 1 and not shape.column_sums:
        return max(target.looped_tile // _narrowest(shape), 2)
    live = sum(max(size // 4, 1) for size in shape.itemsizes) + shape.column_sums
    return max(power_below(target.held / live) // _narrowest(shape), 2)


def wide_row_block(shape: RowShape, target: Target) -> int:
    """Rows to a tile, where there is work enough for every processor."""
    if shape.along:
        return 1
    return min(next_power_of_2(shape.rows), target.row_bytes // min(shape.itemsizes), target.looped_tile // 4)


def split_count(shape: RowShape, target: Target) -> int:
    """Between how many programs to divide each row."""
    block = wide_row_block(shape, target)
    programs, work = -(-shape.rows // block), block * shape.cols
    if (
        programs >= target.processors * target.occupancy
        or work < 4 * target.chunk
        or shape.cols <= held_limit(shape, target)
    ):
        return 1
    return max(1, min(power_below(2 * target.processors * target.occupancy) // max(programs, 1), work // target.chunk))


def fits_one_program(shape: RowShape, target: Target) -> bool:
    """Whether a program that sees whole rows is no slower than a split reduction and a second kernel."""
    work = _narrowest(shape) * shape.cols
    if shape.cols <= held_limit(shape, target) or work < 4 * target.chunk:
        return True
    stays_cached = work * sum(shape.itemsizes) * target.processors <= 0.75 * target.cache_bytes
    return stays_cached and shape.rows // _narrowest(shape) >= target.processors


def _peel(nest: Nest, hints: Hints, target: Target) -> Peel | None:
    """Where the largest contiguous access would lose its vectors to an odd width or an odd start."""
    runs = [a for a in (*nest.stores, *nest.loads) if a.indices[0].coefficient(nest.cols) == 1 and not a.mask]
    if not runs or nest.style in ("across", "transposed") or nest.row_span or nest.exact_chunks or nest.has("scan"):
        return None
    largest = max(runs, key=lambda access: access_bytes(access, hints) / access.dtype.itemsize)
    start: Index = largest.indices[0] - index_of(nest.cols)
    width = target.vector_bytes // min(a.dtype.itemsize for a in runs if a.indices == largest.indices)
    sizes = (nest.cols.extent, start.const, *(step for _, step in start.terms))
    if all(hints(size) % width == 0 for size in sizes) or nest.cols in start.axes or start.values:
        return None
    is_large = hints(nest.cols.extent) >= 8 * width and access_bytes(largest, hints) >= 16 * target.tile
    return Peel(start, width) if is_large and width > 1 else None


def _warps(elements: Size, per_thread: int, target: Target) -> Size:
    return clamp(quotient(elements, per_thread * target.warp_size), 1, target.max_warps)


def _snug_block(extent: int, most: int, least: int) -> int:
    """The largest block, down to `least`, that leaves few lanes idle."""
    block = min(next_power_of_2(extent), most)
    while block > least and -extent % block > extent / 16:
        block //= 2
    return block


def _pointwise(nest: Nest, hints: Hints, target: Target, company: int) -> Part:
    rows, cols = hints(nest.rows.extent), hints(nest.cols.extent)
    itemsize = max(
        access.dtype.itemsize for access in (*nest.stores, *nest.loads) if nest.cols in access.axes or cols == 1
    )
    tile = target.tile if itemsize <= 2 else target.tile // 2
    if nest.style == "transposed":
        tile *= 2
        col_block = min(next_power_of_2(cols), max(power_below(tile**0.5), tile // next_power_of_2(rows)))
        return Part(nest, min(next_power_of_2(rows), tile // col_block), col_block, _warps(target.tile, 8, target))
    warps = _warps(target.tile, target.per_thread, target)
    # A small job is spread over more programs, for latency's sake.
    tile = clamp(
        next_power_of_2(max(rows * cols, company) // (2 * target.processors)),
        min(2 * warps * target.warp_size, tile),
        tile,
    )
    peel = _peel(nest, hints, target)
    if nest.style == "flat":
        return Part(
            nest, 1, min(tile, next_power_of_2(cols)) if type(nest.cols.extent) is int else tile, warps, peel=peel
        )
    # Rows in one tile share what depends on the column alone.
    shared = loaded_bytes((load for load in nest.loads if load.axes == {nest.cols}), hints) > 2 * itemsize * cols
    most = max(tile // 4, 2) if shared and not peel else tile
    col_block = _snug_block(cols, most, min(most, 64))
    return Part(nest, min(tile // col_block, next_power_of_2(rows)), col_block, warps, peel=peel)


def _in_primitives(nest: Nest) -> Nest:
    """A held row can be passed over many times, so compound reductions become chains of simple ones."""

    def fold(combiner: str, element: Expr) -> Expr:
        if combiner == "sum" and element.is_const(1):
            return value_of(nest.cols.extent).to(element.dtype)
        return combine("reduce", combiner, [element], [nest.cols])[0]

    def expand(node: Expr) -> Expr | None:
        whole = node.args[0] if node.op == "pick" else None
        if whole is None or whole.op != "reduce" or whole.data in PRIMITIVE:
            return None
        return COMBINERS[whole.data].collapse(whole.args, fold)[node.data]

    return nest.rewritten(expand)  # type: ignore[return-value]


def held(nest: Nest, hints: Hints, target: Target) -> Part:
    shape, peel = row_shape(nest, hints), _peel(nest, hints, target)
    extent = nest.cols.extent
    col_block = larger(next_power_of_2(quotient(extent, peel.width) * peel.width if peel else extent), 2)
    if shape.along:
        most = next_power_of_2(max(shape.rows // (target.processors * target.occupancy), 1))
        row_block = clamp(quotient(target.tile, col_block), 1, most)
    else:
        row_block = clamp(
            quotient(target.looped_tile, col_block), _narrowest(shape), _spread_rows(shape, target, target.tile)
        )
    row_block = 1 if nest.rows.extent == 1 else row_block
    per_thread = max(target.held_per_thread // power_below(len(shape.itemsizes) + shape.column_sums), 8)
    if shape.rows < target.processors * hints(row_block):
        per_thread = 8
    warps = _warps(row_block * col_block, per_thread, target)
    return Part(_in_primitives(nest), row_block, col_block, warps, peel=peel, stages=target.stages, unexpanded=nest)


def _spread_rows(shape: RowShape, target: Target, most: int) -> int:
    """Up to `most` rows to a tile, but few enough to give every processor a tile."""
    return max(_narrowest(shape), min(most, power_below(shape.rows / target.processors)))


def _divisors(nest: Nest) -> set[int]:
    atoms = (atom for index in used_indices(nest) for atom, _ in index.terms)
    return {
        atom.by
        for atom in atoms
        if isinstance(atom, Div) and atom.index == index_of(nest.cols) and type(atom.by) is int
    }


def looped(nest: Nest, hints: Hints, target: Target) -> Part:
    shape = row_shape(nest, hints)
    row_block, tile = wide_row_block(shape, target), target.looped_tile
    if nest.col_span is None and not shape.along:
        row_block = _spread_rows(shape, target, row_block)
    if shape.passes > 1:
        # Large tiles mean few rows in flight, so that each is still in the cache for its second pass.
        row_bytes = row_block * shape.cols * sum(shape.itemsizes)
        while (
            tile < 4 * target.looped_tile
            and row_bytes * target.processors * (8 * target.looped_tile // tile) > target.cache_bytes
        ):
            tile *= 2
    col_block = min(max(tile // row_block, 2), next_power_of_2(max(shape.cols, 2)))
    # A block that lies within one row of a divided axis has one value for what depends on that row.
    for divisor in _divisors(nest):
        col_block = min(col_block, divisor & -divisor) if divisor & -divisor >= target.tile // 2 else col_block
    if nest.col_span is not None:
        factor = known_factor(nest.col_span)
        col_block = min(col_block, factor & -factor)
    warps = _warps(row_block * col_block, target.per_thread, target)
    return Part(nest, row_block, col_block, warps, looped=True, peel=_peel(nest, hints, target))


def is_held(nest: Nest, hints: Hints, target: Target) -> bool:
    """By hints. A row whose length varies needs the looped plan as well."""
    shape = row_shape(nest, hints)
    slack = (
        target.vector_bytes // min(shape.itemsizes) - 1
        if _peel(nest, hints, target) and type(nest.cols.extent) is int
        else 0
    )
    return nest.col_span is None and shape.cols - slack <= held_limit(shape, target)


def tile(nest: Nest, hints: Hints, target: Target, company: int = 0) -> Part:
    """A plan that is right for every size. `company` counts the elements of all that is launched with it."""
    if target.language == "cpp":
        return cpu.tile(nest, hints, target)
    if not nest.combines:
        return _pointwise(nest, hints, target, company)
    fixed = type(nest.cols.extent) is int
    return held(nest, hints, target) if fixed and is_held(nest, hints, target) else looped(nest, hints, target)


def reach_of(nests: list[Nest]) -> Size:
    """A bound on every index that the nests work out, which decides between 32 and 64 bits."""
    bounds: dict[Size, None] = {}
    for nest in nests:
        bounds.update(dict.fromkeys(map(magnitude, used_indices(nest))))
        bounds.update(dict.fromkeys(2 * axis.extent for axis in (nest.rows, nest.cols)))  # blocks overshoot
    reach = max((bound for bound in bounds if type(bound) is int), default=0)
    for bound in bounds:
        if type(bound) is not int:
            reach = bound if type(reach) is int and reach < 2**30 else larger(reach, bound)
    return reach
