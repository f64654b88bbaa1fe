"""Weights that lie several to a byte or a word. A sum takes all of them at one point, so each is loaded once."""

import functools
import operator
from collections.abc import Sequence

import torch

from fusegen.ir.expr import Expr, dot_product, substitute, walk
from fusegen.ir.index import Axis, Div, Loaded, Mod, index_of
from fusegen.ir.program import Loop
from fusegen.scheduler.plans import Context, Schedule
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.weights.integers import with_quick_integers

PACKINGS = (8, 4, 2)
LARGEST_TABLE = 256


def is_quantised(load: Expr) -> bool:
    return load.dtype is not torch.bool and load.dtype.itemsize <= (1 if load.dtype.is_floating_point else 4)


def unpacks(loop: Loop) -> bool:
    """Whether it sums products of a quantised matrix."""
    if loop.walks or loop.is_chain or not any(map(is_quantised, loop.loads)):
        return False
    terms = [(arg, dot) for dot in loop.dots for arg in dot.args[:2] if arg.op != "load"]
    sums = (n for n in loop.nodes if n.op == "reduce" and n.data == "sum" and n.dtype is torch.float32)
    terms += [(whole.args[0], whole) for whole in sums if whole.args[0].op in ("mul", "fma") and not loop.dots]
    return any(
        node.op == "load" and is_quantised(node) and len(node.axes) > 1 and whole.combined_axes & node.axes
        for term, whole in terms
        for node in walk([term])
    )


def _packing(dot: Expr, inner: Axis) -> int | None:
    """How many neighbours along the inner axis share an element of memory, if any do."""
    offsets = [n.indices[0] for n in walk(dot.args) if n.op == "load" and is_quantised(n)]
    for count in (count for count in PACKINGS if inner.extent % count == 0 and inner.extent > count):
        short = Axis(inner.id, inner.extent // count)
        if any(at.substitute({inner: index_of(short) * count + 1}).coefficient(short) == 1 for at in offsets):
            return count
    return None


def _dot_for_each_field(dot: Expr) -> Expr | None:
    if dot.op != "dot" or dot.args[2:]:
        return None
    (inner,) = dot.combined_axes
    if type(inner.extent) is not int or not (count := _packing(dot, inner)):
        return None
    short = Axis(inner.id, inner.extent // count)
    places = ({inner: index_of(short) * count + field} for field in range(count))
    pairs = ([substitute(operand, place) for operand in dot.args] for place in places)
    return functools.reduce(operator.add, (dot_product(left, right, short, dot.data) for left, right in pairs))


def unpacked(loop: Loop) -> Loop:
    return with_quick_integers(loop.rewritten(_dot_for_each_field)) if unpacks(loop) else loop


def unpack_weights(schedule: Schedule, context: Context) -> Schedule:
    return schedule.with_each_loop(
        "unpacking", lambda loop: [unpacked(loop) if isinstance(context.target_of(loop.device), Gpu) else loop]
    )


def _interleaved(loads: Sequence[Expr], axis: Axis) -> dict[Expr, Sequence[Expr]]:
    """For each load that takes every n-th element along the axis, the n that together take them all, in order."""
    at = {(load.buffer, load.indices[0]): load for load in loads if not load.mask}
    found: dict[Expr, Sequence[Expr]] = {}
    for buffer, offset in at:
        step = offset.coefficient(axis)
        if step in PACKINGS and axis not in (offset - index_of(axis) * step).axes:
            group = [at[key] for field in range(step) if (key := (buffer, offset + field)) in at]
            if len(group) == step and found.keys().isdisjoint(group):
                found |= dict.fromkeys(group, group)
    return found


def _is_looked_up(load: Expr, axis: Axis) -> bool:
    """Whether it is a group's scale, which stays the same along a run of the axis, or an entry of a small table."""

    def is_coarse(atom: object) -> bool:
        if isinstance(atom, Loaded):
            return type(atom.extent) is int and atom.extent <= LARGEST_TABLE
        inside = atom.index.terms if isinstance(atom, Mod) else ()
        return isinstance(atom, Div) or (
            bool(inside) and all(is_coarse(a) for a, _ in inside if axis in index_of(a).axes)
        )

    moving = [atom for atom, _ in load.indices[0].terms if axis in index_of(atom).axes]
    return bool(moving) and all(map(is_coarse, moving)) and load.dtype is not torch.bool and load.dtype.itemsize <= 4


def unpacking_loads(loop: Loop, axis: Axis) -> tuple[dict[Expr, Sequence[Expr]], set[Expr]]:
    """The loads beside quantised weights that must keep to the weights' layout in the registers, since to convert
    that would cost more than to unpack them: those that are interleaved, and those that are looked up."""
    loads = [load for load in loop.loads if load.buffer.device == loop.device] if unpacks(loop) else []
    written = {buffer.storage for buffer in loop.writes}
    looked_up = {load for load in loads if _is_looked_up(load, axis) and load.buffer.storage not in written}
    return _interleaved(loads, axis), looked_up
