"""Puts a loop in its normal form: flat offsets, and the fewest axes that keep them free of division."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusegen.ir.expr import WALKS, Expr, load
from fusegen.ir.index import ZERO, Axis, Div, Index, Mod, index_of, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints, canon, exact_quotient, is_nonnegative
from fusegen.scheduler.cost.counts import access_bytes


def used_indices(loop: Loop) -> list[Index]:
    """Every index that the loop computes, with those inside divisions. A reduction's list of axes is not one."""
    found: dict[Index, None] = {}
    for node in loop.nodes:
        if node.indices and node.op not in ("reduce", "scan", "dot", "segment", *WALKS):
            found.update(dict.fromkeys(node.indices[0].parts()))
    return list(found)


def _flat_load(node: Expr) -> Expr | None:
    return load(node.buffer, node.buffer.offset(node.indices), node.mask) if node.op == "read" else None


def _replace_axis(axes: Sequence[Axis], old: Axis, *new: Axis) -> tuple[Axis, ...]:
    return tuple(part for axis in axes for part in (new if axis == old else (axis,)))


def _splits(loop: Loop, indices: Sequence[Index], fixed: Sequence[Axis]) -> Iterator[tuple[Axis, Axis, Axis]]:
    fresh = loop.fresh_id
    for index in indices:
        for atom, _ in index.terms:
            for axis, step in atom.index.terms if isinstance(atom, Div | Mod) else ():
                if isinstance(axis, Axis) and axis in loop.axes and axis not in fixed and is_nonnegative(step):
                    low = exact_quotient(atom.by, step)  # type: ignore[union-attr]
                    high = low and exact_quotient(axis.extent, low)
                    if high and low != 1 and high != 1:
                        yield axis, Axis(fresh, high), Axis(fresh + 1, low)


def split_divided_axes(loop: Loop, fixed: Sequence[Axis]) -> Loop:
    while indices := [index for index in used_indices(loop) if index.divisions]:
        for axis, high, low in _splits(loop, indices, fixed):
            moved = {axis: index_of(high) * low.extent + index_of(low)}
            if sum(index.substitute(moved).divisions - index.divisions for index in indices) < 0:
                outer, inner = (_replace_axis(axes, axis, high, low) for axes in (loop.outer, loop.inner))
                loop = loop.rewritten(axes=moved, outer=outer, inner=inner)
                break
        else:
            break
    return loop


def _runs(axes: Sequence[Axis], indices: Sequence[Index]) -> list[list[Axis]]:
    """Groups of axes, innermost first, that can be merged into one because every index is contiguous across them."""
    steps = {axis: tuple(index.coefficient(axis) for index in indices) for axis in axes}
    runs = [[axis] for axis in axes]
    for axis in axes:
        wanted = tuple(canon(step * axis.extent) for step in steps[axis])
        own = next(run for run in runs if axis in run)
        outer = next((run for run in runs if run is not own and steps[run[0]] == wanted), None)
        if outer and own[-1] == axis:
            runs.remove(outer)
            own += outer
    return runs


def unit_stride_votes(loop: Loop, hints: Hints) -> dict[Axis, int]:
    """For each axis, the bytes of the accesses that have unit stride along it. Every atomic goes to the cache."""
    votes = dict.fromkeys(loop.axes, 0)
    for access in (*loop.loads, *loop.stores):
        is_atomic = access.op == "store" and access.data[1]
        moved = hints(volume(access.axes)) * access.dtype.itemsize if is_atomic else access_bytes(access, hints)
        for axis, step in access.indices[0].terms:
            if step in (1, -1) and axis in votes:
                votes[axis] += moved + (access.op == "store")  # type: ignore[index]
    return votes


def _by_stride(loop: Loop, hints: Hints) -> dict[Axis, tuple[float, ...]]:
    """Sort keys that put the axes in the memory order of the largest accesses, outermost first."""
    accesses = sorted((*loop.stores, *loop.loads), key=lambda access: -access_bytes(access, hints))[:3]
    return {
        axis: tuple(-abs(hints(a.indices[0].coefficient(axis))) or -(2**62) for a in accesses) for axis in loop.axes
    }


def normalize(loop: Loop, hints: Hints) -> Loop:
    if any(node.op == "read" for node in loop.loads):
        loop = loop.rewritten(_flat_load, inlinable=False)
    loop = split_divided_axes(loop, loop.inner if loop.has("scan") else ())
    indices = used_indices(loop)
    keys = _by_stride(loop, hints) if len(loop.axes) > 1 else dict.fromkeys(loop.axes, ())
    outer, inner = (sorted(_runs(axes, indices), key=lambda run: keys[run[0]]) for axes in (loop.outer, loop.inner))
    moved: dict[Axis, Index] = {}
    merged: list[Axis] = []
    for run in outer + inner:
        extent = 1
        for axis in run:
            extent, moved[axis] = canon(extent * axis.extent), ZERO
        merged.append(Axis(len(outer + inner) - 1 - len(merged), extent))
        moved[run[0]] = index_of(merged[-1])
    changes = {"outer": tuple(merged[: len(outer)]), "inner": tuple(merged[len(outer) :])}
    if all(index == index_of(axis) for axis, index in moved.items()):
        return replace(loop, **changes)  # type: ignore[arg-type]
    return loop.rewritten(axes=moved, **changes)  # type: ignore[arg-type]
