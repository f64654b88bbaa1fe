"""Reduces in two steps, so that the first reads long, aligned runs of memory. Halide calls it rfactor."""

import math
from dataclasses import replace

from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import Expr, combine, load, pick, rewrite, store, walk
from fusegen.ir.index import Axis, flatten, index_of, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.counts import access_bytes
from fusegen.scheduler.target import VECTOR_BYTES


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


def factored(loop: Loop, name: str, hints: Hints) -> list[Loop] | None:
    """For a loop whose reductions are needed only once all their elements have been seen."""
    wholes = [node for node in loop.nodes if node.op in ("reduce", "scan")]
    needed = {n for node in loop.nodes if node.axes.intersection(loop.inner) for n in node.inputs}
    is_one_pass = not any(node in wholes for node in walk(needed))
    is_plain = all(whole.op == "reduce" and whole.combined_axes == set(loop.inner) for whole in wholes)
    if not (wholes and loop.loads and is_one_pass and is_plain and (found := _with_late_axis(loop, hints))):
        return None
    loop, late, place = found
    kept, early = (*loop.outer[:place], late, *loop.outer[place:]), tuple(axis for axis in loop.inner if axis != late)
    stores, results = [each for each in loop.stores if each.axes.intersection(loop.inner)], dict[Expr, Expr]()
    finishing = [each for each in loop.stores if each not in stores]
    for whole in (node for node in loop.nodes if node.op == "reduce"):
        partials = []
        for part in combine("reduce", whole.data, whole.args, early):
            buffer = dense_buffer(f"{name}_{len(stores)}", part.dtype, loop.device, [volume(kept)], "partial")
            stores.append(store(buffer, flatten(kept), part))
            partials.append(load(buffer, flatten(kept)))
        results |= {pick(whole, n): part for n, part in enumerate(combine("reduce", whole.data, partials, [late]))}
    return [
        replace(loop, outer=kept, inner=early, stores=tuple(stores)),
        replace(loop, inner=(late,), stores=rewrite(finishing, known=results)),
    ]
