"""Turns the loops that the lowering of attention has left into nests, which no later pass rewrites."""

from collections.abc import Sequence
from dataclasses import replace

from fusegen.errors import blame
from fusegen.ir.expr import SOFTMAX_WALKS, node, rewrite
from fusegen.ir.index import Axis, volume
from fusegen.ir.program import Loop, Operation
from fusegen.ir.sizes import Hints
from fusegen.lowering.ops.attention.masks import conditions_of
from fusegen.scheduler.attention.ranges import RangeFinder
from fusegen.scheduler.cost.untiled import least_microseconds_of
from fusegen.scheduler.loops.normal_form import split_divided_axes
from fusegen.scheduler.placement.order import Order
from fusegen.scheduler.placement.values import joined
from fusegen.scheduler.plans import Candidate, Context, Layout, Nest, Schedule, Tiling
from fusegen.scheduler.target import GROUP_ROWS, Gpu, Target
from fusegen.scheduler.tiling.nests import nest_of
from fusegen.scheduler.tiling.product_nests import fastest, product_nests
from fusegen.scheduler.tiling.ranking import ranked
from fusegen.scheduler.tiling.split_reductions import split_as_ranked
from fusegen.scheduler.weights.packing import has_quantised_cache, with_unpacked_cache

WIDEST_PAIR = 128  # features; the sums of two wider gradients would not fit in a warp group's registers
LONG = 2048  # queries and keys. With fewer, the holes in a mask do not repay a table
CPU_TILE = Tiling(64, 32)  # four of the widest vectors, and keys enough to repay rescaling the sums
NEAREST = 8  # loops, among which one that shares the scores is sought


def _share_scores(first: Loop, second: Loop) -> bool:
    """As the gradients of the keys and of the values do."""
    is_mixed = all(each.op == "mix" for each in (*first.walks, *second.walks)) and len(first.walks) == 1
    is_narrow = first.axes[-1].extent <= WIDEST_PAIR if is_mixed else False
    return is_narrow and first.axes == second.axes and not set(first.dots).isdisjoint(second.dots)


def _with_siblings_joined(operations: Sequence[Operation]) -> list[Operation]:
    order, earlier = Order(operations), list[Loop]()
    for loop in (operation for operation in operations if isinstance(operation, Loop) and operation.walks):
        for other in (other for other in earlier[-NEAREST:] if _share_scores(other, loop)):
            both = joined([other, loop], loop, other.stores + loop.stores)
            if (rank := order.place([other, loop], both)) is not None:
                order.replace([other, loop], {both: rank})
                earlier.remove(other)
                break
        else:
            earlier.append(loop)
    return order.operations()


def _tile_axes(loop: Loop) -> list[Axis]:
    """The rows, and the features or columns of its results."""
    return sorted((axis for axis in loop.axes if axis.id < 2), key=lambda axis: -axis.id)


def _with_ranges(loop: Loop, finder: RangeFinder, hints: Hints) -> Loop:
    """Each walk along a row gets the row's range as its last operands."""
    (walked,), conditions = loop.walks[0].combined_axes, conditions_of(loop.walks)
    is_over_batch = loop.walks[0].op == "sweep" and {axis.id for axis in loop.axes} >= {0, 1}  # so it skips nothing
    if is_over_batch or not conditions:
        return loop
    rows = _tile_axes(loop)[: None if loop.walks[0].op == "sweep" else -1]
    is_long = all(type(axis.extent) is not int or axis.extent >= LONG for axis in (*rows, walked))
    if is_long and hints(volume(rows)) >= GROUP_ROWS:  # fewer rows share their tiles with other heads'
        found = finder.ranges_of(conditions, rows[0], walked, loop)
    else:
        found = finder.range_of(conditions, walked, loop)
    bounded = {each: node(each.op, each.dtype, (*each.args, *found), each.indices, each.data) for each in loop.walks}
    return replace(loop, stores=rewrite(loop.stores, known=bounded))


def _sharing_keys(loop: Loop, batch: list[Axis]) -> list[Axis]:
    """Those of the batch's axes along which the keys and the values stay the same, as they do for grouped heads."""
    (walked,) = loop.walks[0].combined_axes
    keys = (arg for dot in loop.dots for arg in dot.args if walked in arg.axes)
    values = (each.args[1] for each in loop.walks if each.op == "attend")
    used = frozenset[Axis]().union(*(operand.axes for operand in (*keys, *values)))
    return [axis for axis in batch if axis not in used]


def _nest(loop: Loop, hints: Hints, target: Target) -> Nest:
    """The last axis of a sum along the scores' rows or columns is its rows. Otherwise the last two are the tile's."""
    is_softmax, has_one_dot = all(each.op in SOFTMAX_WALKS for each in loop.walks), len(loop.dots) == 1
    if is_softmax and isinstance(target, Gpu) and has_quantised_cache(loop):
        loop = with_unpacked_cache(loop, _tile_axes(loop)[-1])
    tile = _tile_axes(loop)
    rows, cols = (tile[:-1], tile[-1:]) if is_softmax else (tile[:1], tile[1:])
    has_few_rows = is_softmax and hints(volume(rows)) < GROUP_ROWS
    loop = split_divided_axes(loop, fixed=tile) if has_few_rows else loop
    batch = [axis for axis in loop.axes if axis not in tile]
    shared = _sharing_keys(loop, batch) if has_few_rows and has_one_dot else []
    nest = nest_of(loop, shared + rows, cols, Layout.ROWS, [axis for axis in batch if axis not in shared])
    if isinstance(target, Gpu):
        return replace(nest, candidates=tuple(ranked(nest, hints, target)))
    return replace(nest, candidates=(Candidate(least_microseconds_of(nest, hints, target), CPU_TILE),))


def arrange_attention(schedule: Schedule, context: Context) -> Schedule:
    program, finder = schedule.program, RangeFinder()
    if not any(isinstance(loop, Loop) and (loop.dots or loop.walks) for loop in program.operations):
        return schedule
    operations: list[Operation] = []
    for operation in _with_siblings_joined(program.operations):
        if not isinstance(operation, Loop) or not (operation.dots or operation.walks):
            operations.append(operation)
            continue
        target = context.target_of(operation.device)
        with blame("tiling", operation.origins):
            if operation.walks:
                nest = _nest(_with_ranges(operation, finder, program.hints), program.hints, target)
                operations += finder.loops
                operations += split_as_ranked(nest, f"_chunks_{len(operations)}", program.hints)
                finder.loops.clear()
            else:  # scores that something else needs in memory
                assert isinstance(target, Gpu)
                stored = fastest(product_nests(operation, program.hints), program.hints, target)
                assert stored
                operations.append(stored)
    return schedule.with_operations(replace(op, position=position) for position, op in enumerate(operations))
