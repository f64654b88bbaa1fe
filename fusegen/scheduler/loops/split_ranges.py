"""Index-set splitting: cuts a loop where a select on a coordinate flips, so each part of a cat gets its own loop."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fusegen.ir.expr import rewrite
from fusegen.ir.index import Axis, index_of
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints, Size, canon, is_nonnegative
from fusegen.scheduler.cost.counts import access_bytes, least_microseconds
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.loops.unrolling import can_unroll, unrolled
from fusegen.scheduler.plans import Context, Schedule
from fusegen.scheduler.target import Gpu, Target
from fusegen.scheduler.tiling.nests import estimate_loop
from fusegen.scheduler.tiling.proposals import FEW_LOADS
from fusegen.scheduler.weights.packing import is_quantised

MAX_PIECES = 8
MAX_CUT_NODES = 2000


def _cuts(loop: Loop) -> dict[Axis, dict[Size, None]]:
    cuts: dict[Axis, dict[Size, None]] = {}
    for node in loop.nodes:
        if node.op == "negative" and len(node.indices[0].terms) == 1:
            ((axis, step),), const = node.indices[0].terms, node.indices[0].const
            if isinstance(axis, Axis) and step in (1, -1):
                cuts.setdefault(axis, {})[canon(-const if step == 1 else const + 1)] = None
    return cuts


def cuts_of(loop: Loop, hints: Hints) -> Iterator[tuple[Axis, list[tuple[Size, Size]]]]:
    """Each axis along which it may be cut, with the start and the length of every piece."""
    for axis, cuts in _cuts(loop).items() if not loop.is_unrolled else ():  # a stencil's masks cost less than copies
        bounds = [0, *sorted(cuts, key=hints), axis.extent]
        ranges = [(start, canon(stop - start)) for start, stop in itertools.pairwise(bounds)]
        is_small = len(ranges) <= MAX_PIECES and len(ranges) * len(loop.nodes) <= MAX_CUT_NODES
        if is_small and all(is_nonnegative(length) for _, length in ranges):
            yield axis, ranges


def piece(loop: Loop, axis: Axis, starts: Iterable[Size], length: Size, hints: Hints) -> Loop:
    short = Axis(axis.id, length)
    stores = (each for start in starts for each in rewrite(loop.stores, axes={axis: index_of(short) + start}))
    outer = tuple(short if other == axis else other for other in loop.outer if other != axis or length != 1)
    return normalize(replace(loop, outer=outer, stores=tuple(stores)), hints)


def _is_better_whole(loop: Loop, pieces: Sequence[Loop], hints: Hints, target: Target) -> bool:
    """A stencil's interior keeps all of its loads, so a cut saves only masks. The pieces share one launch."""
    is_stencil = len(loop.loads) > FEW_LOADS and any(len(each.loads) == len(loop.loads) for each in pieces)
    if not is_stencil or not isinstance(target, Gpu):
        return False
    whole, *apart = (estimate_loop(each, hints, target) - least_microseconds(0, target) for each in (loop, *pieces))
    return whole < sum(apart)


def _pieces(loop: Loop, hints: Hints, target: Target) -> list[Loop]:
    """Those of one length share a loop, and with it the loads that they have in common."""
    for axis, ranges in cuts_of(loop, hints):
        # Programs that share a sector of memory would each write a part of it.
        step = min(abs(hints(store.indices[0].coefficient(axis))) * store.dtype.itemsize for store in loop.stores)
        if all(hints(length) * step >= 2 * target.vector_bytes for _, length in ranges):
            lengths = dict.fromkeys(length for _, length in ranges)
            pieces = [piece(loop, axis, (start for start, own in ranges if own == n), n, hints) for n in lengths]
            return [loop] if _is_better_whole(loop, pieces, hints, target) else pieces
    return [loop]


def _unroll_selected(loop: Loop, hints: Hints) -> Loop:
    """Unrolls a short reduction axis on which selects depend, or along which packed weights share their word."""
    if len(loop.inner) < 2 or not can_unroll(loop):
        return loop
    largest = max(loop.loads, key=lambda load: access_bytes(load, hints), default=None)
    packed = (axis for axis in loop.inner if largest and is_quantised(largest) and axis not in largest.axes)
    for axis in (*_cuts(loop), *packed):
        count = axis.extent if axis in loop.inner and not any(axis in store.axes for store in loop.stores) else None
        if type(count) is int and count <= MAX_PIECES and count * len(loop.nodes) <= MAX_CUT_NODES:
            return normalize(unrolled(loop, axis, count), hints)
    return loop


def _without_idle_axes(loop: Loop) -> Loop:
    """A loop whose reductions all turned out to be dead is pointwise."""
    is_idle = not (loop.has("reduce") or loop.has("scan")) and all(s.axes.issuperset(loop.axes) for s in loop.stores)
    return replace(loop, outer=loop.axes, inner=()) if loop.inner and is_idle else loop


def split_ranges(schedule: Schedule, context: Context) -> Schedule:
    def split(loop: Loop) -> list[Loop]:
        loop = normalize(_without_idle_axes(loop), hints)
        return [_unroll_selected(loop, hints)] if loop.inner else _pieces(loop, hints, context.target_of(loop.device))

    hints = schedule.program.hints
    return schedule.with_each_loop("tiling", split)
