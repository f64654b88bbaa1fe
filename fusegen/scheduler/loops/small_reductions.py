"""Removes reductions that need no loop, so that they can be inlined like any pointwise value."""

import functools
import itertools
from collections import defaultdict
from dataclasses import replace

from fusegen.ir.buffers import Buffer, coords_of
from fusegen.ir.combiners import PRIMITIVE, State
from fusegen.ir.expr import FALSE, TRUE, Expr, as_index, combine, rewrite, substitute, value_of, walk, where
from fusegen.ir.index import Axis, index_of, volume
from fusegen.ir.program import Call, Loop, Operation, Program
from fusegen.ir.sizes import Size
from fusegen.scheduler.loops.inline import MAX_NODES, inline
from fusegen.scheduler.plans import Context, Schedule

MAX_UNROLLED = 8


def _only_term(element: Expr, axis: Axis) -> Expr | None:
    """The sum over an axis of a value that is the same except where the axis equals some position: a one-hot row."""
    for test in walk([element]):
        if test.op != "eq" or as_index(test.args[0]) != index_of(axis) or axis in test.args[1].axes:
            continue
        position = as_index(test.args[1])
        if position is not None and position.is_within(axis.extent):
            hit, miss = (rewrite([element], lambda n, v=v, t=test: v if n is t else None)[0] for v in (TRUE, FALSE))  # type: ignore[misc]
            if axis not in hit.axes | miss.axes and (miss.is_const(0) or miss.dtype.is_floating_point):
                others = value_of(axis.extent - 1).to(miss.dtype)
                return hit if miss.is_const(0) else hit + where(others > 0, miss * others, 0)
    return None


def _unrolled(reduction: Expr, loop: Loop) -> Expr | None:
    count = volume(loop.inner)
    if type(count) is not int or count > MAX_UNROLLED or count * len(loop.nodes) > MAX_NODES:
        return None
    points = itertools.product(*(map(index_of, range(axis.extent)) for axis in loop.inner))
    states: list[State] = [
        [substitute(reduction.args[0], dict(zip(loop.inner, point, strict=True)))] for point in points
    ]
    return functools.reduce(PRIMITIVE[reduction.data].merge, states)[0]


def _repeats(program: Program) -> dict[Buffer, set[Size]]:
    """For each buffer, how often later loops broadcast it, unless those reduce along other axes."""
    repeats: dict[Buffer, set[Size]] = defaultdict(set)
    for loop in reversed(program.operations):
        if not isinstance(loop, Call):
            passed_on = repeats[loop.writes[0]] if loop.inlinable else set()
            for load in (load for load in loop.loads if load.axes.isdisjoint(loop.inner)):
                repeats[load.buffer] |= {volume(set(loop.axes) - load.axes), *passed_on}
    return repeats


def _without_position(node: Expr) -> Expr | None:
    if node.op == "pick" and node.data == 0 and node.args[0].data in ("argmax", "argmin"):
        return combine("reduce", node.args[0].data[3:], node.args[0].args[:1], node.args[0].combined_axes)[0]
    return None


def _simplified(loop: Loop, repeats: dict[Buffer, set[Size]]) -> Loop:
    if {node.data for node in loop.nodes if node.op == "pick"} == {0} and any(map(_without_position, loop.nodes)):
        loop = loop.rewritten(_without_position)
    store = loop.stores[0]
    reduction = store.args[0].args[0] if store.args[0].op == "pick" else None
    if reduction is None or len(loop.stores) > 1 or reduction.op != "reduce" or reduction.data not in PRIMITIVE:
        return loop
    value = _only_term(reduction.args[0], *loop.inner) if reduction.data == "sum" and len(loop.inner) == 1 else None
    # A result that is broadcast back over its row is better fused into that loop than unrolled.
    value = value or (None if volume(loop.inner) in repeats[store.buffer] else _unrolled(reduction, loop))
    if value is None:
        return loop
    fills = store.indices == (store.buffer.offset(coords_of(store.buffer.shape)),) and not store.mask
    return replace(loop.rewritten(lambda node: value if node is store.args[0] else None), inner=(), inlinable=fills)


def simplify_reductions(schedule: Schedule, context: Context) -> Schedule:
    program = schedule.program
    repeats = _repeats(program)
    operations: list[Operation] = [
        _simplified(op, repeats) if isinstance(op, Loop) and op.inner else op for op in program.operations
    ]
    changed = any(new is not old for new, old in zip(operations, program.operations, strict=True))
    if not changed:
        return schedule
    renumbered = [replace(operation, position=position) for position, operation in enumerate(operations)]
    return inline(schedule.with_operations(renumbered), context)
