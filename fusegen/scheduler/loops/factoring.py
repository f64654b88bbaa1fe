"""Reduces in two steps, which Halide calls rfactor.

The first step then reads long, aligned runs of memory, or shares a kernel with other reductions of the same rows.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import Expr, combine, load, pick, rewrite, store, walk
from fusegen.ir.index import Axis, flatten, index_of, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.counts import access_bytes
from fusegen.scheduler.plans import Context, Schedule
from fusegen.scheduler.target import VECTOR_BYTES

SHORTEST_ROW = 16


def _with_late_axis(loop: Loop, hints: Hints) -> tuple[Loop, Axis, int] | None:
    """An inner axis that makes the largest load's runs longer if it is reduced later. It may be cut off another.

    It is either the contiguous axis, as a group's channels are, or a few rows whose odd widths add up to whole vectors.
    The number is its place among the outer axes in memory's order.
    """
    largest = max(loop.loads, key=lambda each: access_bytes(each, hints))
    by_step = {step: axis for axis, step in largest.indices[0].terms if isinstance(axis, Axis)}
    if not (fastest := by_step.get(1)) or not (after := by_step.get(fastest.extent)):
        return None
    if fastest in loop.inner:
        return (loop, fastest, loop.outer.index(after) + 1) if after in loop.outer and loop.inner[1:] else None
    count = VECTOR_BYTES // math.gcd(VECTOR_BYTES, hints(fastest.extent) * largest.dtype.itemsize)
    if after not in loop.inner or type(after.extent) is not int or not 1 < count < after.extent or after.extent % count:
        return None
    early, late = Axis(after.id, after.extent // count), Axis(loop.fresh_id, count)
    inner = (*(early if axis == after else axis for axis in loop.inner), late)
    return (
        loop.rewritten(axes={after: index_of(early) * count + index_of(late)}, inner=inner),
        late,
        loop.outer.index(fastest),
    )


def _in_two_steps(loop: Loop, late: Sequence[Axis], place: int, name: str) -> list[Loop]:
    """`place` is that of the late axes among the outer ones, in the partial results."""
    kept, early = (*loop.outer[:place], *late, *loop.outer[place:]), tuple(a for a in loop.inner if a not in late)
    stores, results = [each for each in loop.stores if each.axes.intersection(loop.inner)], dict[Expr, Expr]()
    finishing = [each for each in loop.stores if each not in stores]
    for whole in (node for node in loop.nodes if node.op == "reduce"):
        partials = []
        for part in combine("reduce", whole.data, whole.args, early):
            buffer = dense_buffer(f"{name}_{len(stores)}", part.dtype, loop.device, [volume(kept)], "partial")
            stores.append(store(buffer, flatten(kept), part))
            partials.append(load(buffer, flatten(kept)))
        results |= {pick(whole, n): part for n, part in enumerate(combine("reduce", whole.data, partials, late))}
    return [
        replace(loop, outer=kept, inner=early, stores=tuple(stores)),
        replace(loop, inner=tuple(late), stores=rewrite(finishing, known=results)),
    ]


def _is_one_pass(loop: Loop) -> bool:
    """True if its reductions are needed only once all their elements have been seen."""
    wholes = [node for node in loop.nodes if node.op in ("reduce", "scan")]
    needed = {n for node in loop.nodes if node.axes.intersection(loop.inner) for n in node.inputs}
    is_plain = all(whole.op == "reduce" and whole.combined_axes == set(loop.inner) for whole in wholes)
    return bool(wholes and loop.loads and is_plain) and not any(node in wholes for node in walk(needed))


def factored(loop: Loop, name: str, hints: Hints) -> list[Loop] | None:
    found = _is_one_pass(loop) and _with_late_axis(loop, hints)
    return _in_two_steps(found[0], [found[1]], found[2], name) if found else None


def total_by_rows(schedule: Schedule, _: Context) -> Schedule:
    """A total of terms that need their row's statistics, as most losses are, first adds up each row."""
    program = schedule.program
    lengths = {b: volume(op.inner) for op in program.operations if type(op) is Loop and op.inner for b in op.writes}

    def steps(loop: Loop) -> list[Loop]:
        for read in loop.loads if loop.inner[1:] else ():
            late = [axis for axis in loop.inner if axis in read.axes]
            length = volume(axis for axis in loop.inner if axis not in late)
            is_statistic = lengths.get(read.buffer) == length and read.axes >= {*loop.outer}
            if late and is_statistic and program.hints(length) >= SHORTEST_ROW and _is_one_pass(loop):
                return _in_two_steps(loop, late, len(loop.outer), f"_{loop.writes[0].name}_rows")
        return [loop]

    return schedule.with_each_loop("totals", steps)
