"""Picks a nest's blocks and warps."""

from fusegen.ir.combiners import COMBINERS, PRIMITIVE
from fusegen.ir.expr import Expr, combine, value_of
from fusegen.ir.index import Index, index_of, magnitude
from fusegen.ir.sizes import Hints, Size, clamp, if_at_most, known_factor, larger, next_power_of_2, quotient
from fusegen.scheduler import cpu
from fusegen.scheduler.axes import used_indices
from fusegen.scheduler.costs import access_bytes, instructions, loaded_bytes
from fusegen.scheduler.plans import Nest, Part, Peel
from fusegen.scheduler.rows import (
    RowShape,
    divisors,
    held_limit,
    narrowest_row_block,
    power_below,
    row_shape,
    wide_row_block,
)
from fusegen.scheduler.target import Target

COSTLY = 32  # instructions for each thread that are worth sharing between more elements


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


def _column_bytes(nest: Nest, hints: Hints) -> int:
    """Of the loads that are the same for every row, and that the rows of one tile therefore share."""
    return 0 if nest.rows.extent == 1 else loaded_bytes((x for x in nest.loads if x.axes == {nest.cols}), hints)


def _pointwise_tile(nest: Nest, target: Target) -> int:
    """Each thread should have about two vectors' worth of loads in flight."""
    both = {axis for axis in (nest.rows, nest.cols) if axis.extent != 1}
    streams = [load for load in nest.loads if load.axes >= both]
    gathers = sum(load.indices[0].coefficient(nest.cols) not in (0, 1) for load in streams)
    if gathers >= 4:
        return target.tile // 4
    has_overhead = instructions(node for node in nest.nodes if nest.cols not in node.axes) > COSTLY
    is_light = sum(load.dtype.itemsize for load in streams) <= 2 + 2 * has_overhead
    return target.tile if is_light and max(store.dtype.itemsize for store in nest.stores) <= 2 else target.tile // 2


def _transposed(nest: Nest, hints: Hints, target: Target) -> Part:
    rows, cols = (next_power_of_2(hints(axis.extent)) for axis in (nest.rows, nest.cols))
    itemsize = max(access.dtype.itemsize for access in (*nest.stores, *nest.loads))
    is_large = rows * cols >= 16 * target.processors * target.tile
    tile = target.tile * (1 if itemsize > 2 else 4 if is_large else 2)
    col_block = min(cols, max(power_below(tile**0.5), tile // rows))
    return Part(nest, min(rows, tile // col_block), col_block, _warps(target.tile, 8, target))


def _pointwise(nest: Nest, hints: Hints, target: Target, company: int) -> Part:
    if nest.style == "transposed":
        return _transposed(nest, hints, target)
    rows, cols = hints(nest.rows.extent), hints(nest.cols.extent)
    warps, peel = _warps(target.tile, target.per_thread, target), _peel(nest, hints, target)
    # A small job is spread over more programs, for latency's sake.
    spread = next_power_of_2(max(rows * cols, company) // (2 * target.processors))
    tile = min(max(spread, 2 * warps * target.warp_size), _pointwise_tile(nest, target))
    if nest.style == "flat":
        block = min(tile, next_power_of_2(cols)) if type(nest.cols.extent) is int else tile
        return Part(nest, 1, block, warps, peel=peel)
    shared = _column_bytes(nest, hints)
    most = max(tile // 4, 2) if not peel and (shared > 4 * cols or shared > target.cache_bytes / 16) else tile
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


def _spread_rows(shape: RowShape, target: Target, most: int) -> int:
    """Up to `most` rows to a tile, but few enough to give every processor a tile."""
    return max(narrowest_row_block(shape), min(most, power_below(shape.rows / target.processors)))


def _with_column_sums(nest: Nest, col_block: Size, hints: Hints, target: Target) -> tuple[Size, Size]:
    """The rows to a tile, and how many tiles to load at once: few programs run, so each must fetch ahead."""
    column_bytes = sum(load.dtype.itemsize for load in nest.loads if nest.cols in load.axes)
    room = power_below(target.shared_bytes / (3 * max(column_bytes, 1)))  # for the elements of a tile
    most = min(room, target.held // 4)
    row_block = clamp(quotient(target.looped_tile, col_block), if_at_most(2 * col_block, most, 2, 1), target.tile)
    return row_block, if_at_most(row_block * col_block, room, target.stages, 1)


def held(nest: Nest, hints: Hints, target: Target) -> Part:
    shape, peel = row_shape(nest, hints), _peel(nest, hints, target)
    extent = nest.cols.extent
    col_block = larger(next_power_of_2(quotient(extent, peel.width) * peel.width if peel else extent), 2)
    tile, per_thread = target.tile, max(target.held_per_thread // power_below(len(shape.itemsizes)), 8)
    is_ragged = shape.along and shape.cols * min(shape.itemsizes) % target.vector_bytes != 0
    if is_ragged:  # without vectors, each of a thread's elements is in another row, and costs a reduction
        tile, per_thread = (tile // 2, per_thread // 2) if peel or shape.cols > 64 else (tile // 4, 4)
    stages: Size = 1
    if shape.column_sums and not is_ragged:
        row_block, stages = _with_column_sums(nest, col_block, hints, target)
        per_thread = target.held_per_thread // (1 + (len(shape.itemsizes) + shape.column_sums > 4))
    elif shape.along:
        row_block = clamp(quotient(tile, col_block), 1, next_power_of_2(shape.rows // (4 * target.processors)))
    else:
        tile = target.looped_tile * (2 if shape.passes == 1 and shape.cols > 64 else 1)
        most = _spread_rows(shape, target, min(target.tile // 8, next_power_of_2(shape.run) * 8))
        row_block = clamp(quotient(tile, col_block), narrowest_row_block(shape), most)
    row_block = 1 if nest.rows.extent == 1 else row_block
    if shape.rows < target.processors * hints(row_block):
        per_thread = min(per_thread, 8 if shape.along else 16)
    warps = _warps(row_block * col_block, per_thread, target)
    return Part(_in_primitives(nest), row_block, col_block, warps, peel=peel, stages=stages, unexpanded=nest)


def _looped_tile(shape: RowShape, row_block: int, target: Target) -> int:
    """Large tiles mean few rows in flight, so that each is still in the cache for its second pass."""
    tile, row_bytes = target.looped_tile, row_block * shape.cols * sum(shape.itemsizes)
    while shape.passes > 1 and tile < target.held // len(shape.itemsizes) and 4 * tile <= row_block * shape.cols:
        in_flight = target.processors * target.held // tile
        if in_flight * row_bytes <= target.cache_bytes / 2:
            break
        tile *= 2
    return tile


def looped(nest: Nest, hints: Hints, target: Target) -> Part:
    shape = row_shape(nest, hints)
    row_block, unroll = wide_row_block(shape, target), 1
    if nest.col_span is None and not shape.along:
        row_block = _spread_rows(shape, target, row_block)
    elif shape.passes == 1 and shape.along and _column_bytes(nest, hints) >= shape.cols * sum(shape.itemsizes):
        row_block = min(4, power_below(shape.rows / (4 * target.processors)))  # as in a matrix times a vector
    tile = _looped_tile(shape, row_block, target) * min(row_block, 4 if shape.along else 1)
    per_thread = clamp(power_below(4 * target.vector_bytes / sum(shape.itemsizes)), 8, target.held_per_thread)
    if nest.has("scan"):
        per_thread = target.per_thread
    if not shape.along and not nest.has("scan"):
        # Each lane has a state of its own, so a small tile, loaded several turns ahead, takes the fewest registers.
        unroll = target.unroll
        tile, per_thread = max(tile // unroll, 2 * row_block), 8
    col_block = min(max(tile // row_block, 2), next_power_of_2(max(shape.cols, 2)))
    for divisor in divisors(nest, nest.cols):
        # A block that lies within one row of a divided axis has one value for what depends on that row.
        if type(divisor) is int and target.tile // 2 <= divisor & -divisor < col_block:
            col_block, per_thread = divisor & -divisor, 8
    if nest.col_span is not None:
        factor = known_factor(nest.col_span)
        col_block = min(col_block, factor & -factor)
    elif shape.rows < target.processors * row_block:
        per_thread = 8
    warps = _warps(row_block * col_block, per_thread, target)
    return Part(nest, row_block, col_block, warps, looped=True, peel=_peel(nest, hints, target), unroll=unroll)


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
