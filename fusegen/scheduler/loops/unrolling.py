"""Unroll-and-jam: each point of a loop takes several neighbours. In a stencil, those then share most of their loads."""

import functools
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fusegen.ir.combiners import PRIMITIVE, add_term
from fusegen.ir.expr import TRUE, Expr, combine, const, dot_product, is_negative, rebuild, rewrite, substitute
from fusegen.ir.index import Axis, index_of, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints, ceil_quotient
from fusegen.scheduler.loops.normal_form import normalize, unit_stride_votes
from fusegen.scheduler.plans import Context, Schedule
from fusegen.scheduler.target import Gpu

LEAST_TAPS = 3
FACTORS = (4, 3, 2, 7, 5)  # the first that divides an axis is taken. More would spill registers
FACTORS_AROUND_A_LOOP = (7, 8, 6, 5, 4, 3, 2)  # which holds only one row of its window at a time
SHORT_LOOP = 32  # turns
MAX_NODES = 1000
LOADS_LEFT = 0.7  # the share of its loads that an unrolled loop may keep at most


def _taps(loop: Loop) -> int:
    """The most loads of one buffer that differ only by constants, or by how they wrap around."""
    places = ((load.buffer, load.indices[0]) for load in loop.loads if len(load.axes) > 1)
    alike = Counter((buffer, at.axes if at.divisions and not at.values else at.terms) for buffer, at in places)
    return max(alike.values(), default=0)


def can_unroll(loop: Loop) -> bool:
    combining = (node for node in loop.nodes if node.op in ("reduce", "scan"))
    return all(n.op == "reduce" and n.data in PRIMITIVE and n.combined_axes == set(loop.inner) for n in combining)


def divided(loop: Loop, axis: Axis, by: int) -> tuple[Loop, Axis, Axis]:
    """With the quotient and the remainder for one axis, and those two. Points beyond the old end are masked."""
    high, low = Axis(loop.fresh_id, ceil_quotient(axis.extent, by)), Axis(loop.fresh_id + 1, by)
    place = index_of(high) * by + index_of(low)
    is_inside = is_negative(place - axis.extent)

    def masked(new: Expr) -> Expr | None:
        if new.op not in ("load", "checked", "store") or high not in new.axes:
            return None
        return rebuild(new, (*new.args[: new.op != "load"], (new.mask or TRUE) & is_inside), new.indices)

    return loop.rewritten(masked, {axis: place}, outer=(*(a for a in loop.outer if a != axis), high, low)), high, low


def unrolled(loop: Loop, axis: Axis, factor: int) -> Loop:
    short = Axis(axis.id, axis.extent // factor)
    places = [{axis: index_of(short) * factor + number} for number in range(factor)]
    outer, inner = (
        tuple(short if other == axis else other for other in axes if other != axis or short.extent != 1)
        for axes in (loop.outer, loop.inner)
    )
    known: dict[Expr, Expr] = {}  # a reduction inside another's term is the same whole one at every place
    for whole in loop.nodes:
        if whole.op == "reduce" and axis in whole.combined_axes:
            terms = (rewrite(whole.args, axes=place, known=known) for place in places)
            merge = (lambda a, b: [add_term(*a, *b)]) if whole.data == "sum" else PRIMITIVE[whole.data].merge
            known[whole] = combine("reduce", whole.data, functools.reduce(merge, terms), inner)[0].args[0]
    stores = dict.fromkeys(store for place in places for store in rewrite(loop.stores, axes=place, known=known))
    return replace(loop, outer=outer, inner=inner, stores=tuple(stores))


def dot_in_parts(dot: Expr, count: int, is_interleaved: bool) -> Expr:
    """As a sum of so many dots, over runs of its inner axis or in turns. One with both operands masked is left out."""
    (inner,) = dot.combined_axes
    short = Axis(inner.id, inner.extent // count)
    step, jump = (count, 1) if is_interleaved else (1, short.extent)
    pairs = ([substitute(arg, {inner: index_of(short) * step + n * jump}) for arg in dot.args] for n in range(count))
    terms = [dot_product(a, b, short, dot.data) for a, b in pairs if not (a.is_const(0) and b.is_const(0))]
    return functools.reduce(operator.add, terms) if terms else const(0, dot.dtype)


def _unrollings(loop: Loop, hints: Hints) -> Iterator[tuple[float, Loop]]:
    """Each with the loads that it makes for one point of the original. Vectors keep the contiguous axis."""
    votes = unit_stride_votes(loop, hints)
    has_tap_loop = bool(loop.inner) and hints(volume(loop.inner)) <= SHORT_LOOP
    for axis in loop.axes if has_tap_loop else loop.inner or loop.outer:
        factors = FACTORS_AROUND_A_LOOP if loop.inner and axis in loop.outer else FACTORS
        factor = next((n for n in factors if type(axis.extent) is int and axis.extent % n == 0), 0)
        vanishes = axis.extent == factor and (loop.inner == (axis,) or len(loop.axes) == 2)
        if factor and not vanishes and votes[axis] < max(votes.values()) and factor * len(loop.nodes) <= MAX_NODES:
            yield len((jammed := unrolled(loop, axis, factor)).loads) / factor, jammed


def _shared(loop: Loop, hints: Hints) -> Loop:
    if _taps(loop) < LEAST_TAPS or not can_unroll(loop) or any(store.buffer.previous for store in loop.stores):
        return loop
    loop = normalize(loop, hints)
    loads, best = min(_unrollings(loop, hints), key=lambda pair: pair[0], default=(len(loop.loads), loop))
    return best if _taps(best) * loads / len(best.loads) <= LOADS_LEFT * _taps(loop) else loop


def unroll_stencils(schedule: Schedule, context: Context) -> Schedule:
    def unroll(loop: Loop) -> list[Loop]:
        return [_shared(loop, schedule.program.hints) if isinstance(context.target_of(loop.device), Gpu) else loop]

    return schedule.with_each_loop("tiling", unroll)
