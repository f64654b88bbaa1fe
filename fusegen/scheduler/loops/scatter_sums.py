"""Combines a scatter's updates before they reach the atomics, as in the gradient of an embedding.

Atomics move fewer bytes than memory does, those on one line run one after the other, and in real data a few rows take
many of the updates. Each way here proposes loops with a predicted time, and the fastest is taken.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fusegen.ir.buffers import Buffer, View, axes_of, coords_of, dense_buffer
from fusegen.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    apply,
    combine,
    const,
    is_negative,
    read,
    store,
    substitute,
    value_of,
    where,
)
from fusegen.ir.index import Axis, Index, Loaded, flatten, index_of, unflatten, volume
from fusegen.ir.program import Call, Loop, Operation
from fusegen.ir.sizes import Hints, Size, ceil_quotient
from fusegen.scheduler.cost.counts import buffer_bytes, traffic
from fusegen.scheduler.cost.model import microseconds
from fusegen.scheduler.cost.untiled import spread_out
from fusegen.scheduler.plans import Context, Schedule
from fusegen.scheduler.target import Gpu, Target
from fusegen.scheduler.tiling.rows import power_below

FEW_ROWS = 8  # each takes a register for every element of a thread
PASSES_OVER_COPIES = 4  # clearing them and adding them up, each of which also costs the cache an eviction
CACHE_SHARE = 0.25  # of the second-level cache: it keeps data in both halves, and the updates stream through it too
RUN = 16  # sorted updates that one thread adds up
SORT_LAUNCHES = 16  # of the library's radix sort, with the loop that makes its keys


class _Proposal(NamedTuple):
    microseconds: float
    operations: Callable[[], list[Operation]]


@dataclass(frozen=True)
class _Scatter:
    loop: Loop
    row: Loaded  # the position that decides where an update goes
    hints: Hints
    gpu: Gpu

    @property
    def update(self) -> Expr:
        return self.loop.stores[0]

    def offset(self, row: Index) -> Index:
        offset = self.update.indices[0]
        return offset + (row - index_of(self.row)) * offset.coefficient(self.row)

    @functools.cached_property
    def kept(self) -> tuple[Axis, ...]:
        """The axes within a row."""
        return tuple(axis for axis in self.loop.axes if axis in self.offset(Index()).axes)

    @functools.cached_property
    def summed(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.loop.axes if axis not in self.kept)

    def temporary(self, label: str, dtype: torch.dtype, *shape: Size) -> Buffer:
        return dense_buffer(f"_{label}_{self.update.buffer.name}", dtype, self.loop.device, shape, label)

    def microseconds(self, atomics: float, collisions: float, launches: int, extra_bytes: float = 0) -> float:
        """With these shares of the plain scatter's atomics and of its collisions."""
        gpu, hints = self.gpu, self.hints
        moved = hints(volume(self.loop.axes)) * self.update.dtype.itemsize
        hottest = hints(volume(self.summed)) / (1 + math.log(hints(self.row.extent)))  # by Zipf's law
        events = {"bytes": traffic(self.loop, hints), "atomic_bytes": atomics * moved}
        usage = spread_out(events, {"launches": launches, "scanned_bytes": extra_bytes}, gpu)
        queueing = collisions * hottest * gpu.atomic_cycles / gpu.cycles_per_microsecond
        return float(microseconds(usage, gpu)[0]) + queueing


def _by_reductions(scatter: _Scatter) -> _Proposal | None:
    """One masked sum for each of a few rows."""
    loop, update, count = scatter.loop, scatter.update, scatter.row.extent
    if type(count) is not int or count > FEW_ROWS or not scatter.summed:
        return None

    def operations() -> list[Operation]:
        place, row = [*map(index_of, scatter.kept)], Axis(max(axis.id for axis in loop.axes) + 1, count)
        sums, total = [], const(0, update.dtype)
        for number in range(count):
            buffer = scatter.temporary(f"row{number}", update.dtype, *(axis.extent for axis in scatter.kept))
            term = where(scatter.row.value.eq(number) & (update.mask or TRUE), update.args[0], 0)
            sums.append(store(buffer, buffer.offset(place), combine("reduce", "sum", [term], scatter.summed)[0]))
            total = where(value_of(index_of(row)).eq(number), read(buffer, place), total)
        axes = (row, *scatter.kept)
        added = store(update.buffer, scatter.offset(index_of(row)), total, total.ne(0), "sum", axes)  # -0.0 stays
        return [
            replace(loop, outer=scatter.kept, inner=scatter.summed, stores=tuple(sums)),
            replace(loop, outer=axes, stores=(added,)),
        ]

    return _Proposal(scatter.microseconds(0, 0, launches=3), operations)


def _by_copies(scatter: _Scatter) -> _Proposal | None:
    """Privatisation: as many copies of a small target as stay in the cache and cost little beside the updates."""
    loop, update, hints, result = scatter.loop, scatter.update, scatter.hints, scatter.update.buffer
    moved, size = hints(volume(loop.axes)) * update.dtype.itemsize, max(buffer_bytes(result, hints), 1)
    count = power_below(min(CACHE_SHARE * scatter.gpu.cache_bytes, moved / PASSES_OVER_COPIES) // size)
    if count < 2 or result.span != result.numel or type(result.span) is not int:  # a later one could be far larger
        return None

    def operations() -> list[Operation]:
        assert result.previous
        shape, place, copies = (count, *result.shape), coords_of(result.shape), Axis(len(result.shape), count)
        empty = replace(scatter.temporary("copies", result.dtype, *shape), strides=(result.span, *result.strides))
        filled, cleared = empty.next_version(f"{empty.name}_filled"), const(0, empty.dtype)
        # Neighbouring updates run at the same time, so they go to different copies.
        copy = flatten(scatter.summed) % count
        spread = store(filled, update.indices[0] + copy * result.span, update.args[0], update.mask, "sum", loop.axes)
        (total,) = combine("reduce", "sum", [read(filled, coords_of(shape))], [copies])
        old = read(result.previous, place)
        merged = store(result, result.offset(place), where(total.eq(0), old, old + total))  # -0.0 stays
        outer = tuple(axis for axis in axes_of(result.shape) if axis.extent != 1)
        return [
            replace(loop, outer=(copies, *outer), stores=(store(empty, empty.offset(coords_of(shape)), cleared),)),
            replace(loop, stores=(spread,)),
            replace(loop, outer=outer, inner=(copies,), stores=(merged,)),
        ]

    return _Proposal(scatter.microseconds(1, 1 / count, 3, PASSES_OVER_COPIES * count * size), operations)


def _clamped(value: Expr, extent: Size) -> Index:
    """Valid even beyond the last update, and on the scratch tensors that a kernel is timed with."""
    inside = apply("minimum", apply("maximum", value, 0), value_of(extent - 1).to(value.dtype))
    return index_of(Loaded(inside.to(torch.int64), extent))


def _sums_of_runs(scatter: _Scatter, keys: Buffer, order: Buffer, bias: int) -> Loop:
    """Each point takes RUN sorted updates, and adds the sum of each run of equal rows with one atomic."""
    update, count = scatter.update, keys.numel
    group = Axis(max(axis.id for axis in scatter.loop.axes) + 1, ceil_quotient(count, RUN))
    axes, places = (group, *scatter.kept), [index_of(group) * RUN + step for step in range(RUN)]
    valid = [is_negative(place - count) for place in places]
    rows = [read(keys, [place], inside).to(torch.int32) + bias for place, inside in zip(places, valid, strict=True)]
    goes_on = [*(valid[step + 1] & rows[step].eq(rows[step + 1]) for step in range(RUN - 1)), FALSE]
    term, total, stores = where(update.mask or TRUE, update.args[0], 0), const(0, update.dtype), []
    for step, (place, inside) in enumerate(zip(places, valid, strict=True)):
        source = _clamped(read(order, [place], inside), count)
        coords = unflatten(source, [axis.extent for axis in scatter.summed])
        value = substitute(term, dict(zip(scatter.summed, coords, strict=True)))
        total = where(goes_on[step - 1], total + value, value)
        row = _clamped(rows[step], scatter.row.extent)
        stores.append(store(update.buffer, scatter.offset(row), total, inside & ~goes_on[step], "sum", axes))
    return replace(scatter.loop, outer=tuple(axis for axis in axes if axis.extent != 1), stores=tuple(stores))


def _by_sorting(scatter: _Scatter) -> _Proposal | None:
    loop, extent, count = scatter.loop, scatter.row.extent, volume(scatter.summed)
    if not scatter.kept or not scatter.row.value.axes.isdisjoint(scatter.kept) or scatter.hints(extent) >= 2**30:
        return None
    dtype, bias = (torch.int16, 2**15) if type(extent) is int and extent <= 2**16 else (torch.int32, 0)

    def operations() -> list[Operation]:
        keys, in_order = (scatter.temporary(label, dtype, count) for label in ("keys", "sorted"))
        order = scatter.temporary("order", torch.int64, count)
        place = flatten(scatter.summed)
        sort = Call(
            *("aten.sort.default", "torch.sort", (View.whole(keys),), {}, (((0,), in_order), ((1,), order)), "library"),
            *(loop.origins, loop.position, loop.fences),
            trusted_layout=True,
        )
        keyed = replace(loop, outer=scatter.summed, stores=(store(keys, place, (scatter.row.value - bias).to(dtype)),))
        return [keyed, sort, _sums_of_runs(scatter, in_order, order, bias)]

    updates = scatter.hints(count)
    runs = min(1 / RUN + scatter.hints(extent) / max(updates, 1), 1)
    sorted_bytes = (dtype.itemsize + 2) * 2 * updates * (dtype.itemsize + torch.int64.itemsize)  # a pass for each byte
    return _Proposal(scatter.microseconds(runs, 1 / RUN, 1 + SORT_LAUNCHES, sorted_bytes), operations)


def _combined(loop: Loop, hints: Hints, target: Target) -> list[Operation]:
    update = loop.stores[0]
    rows = [atom for atom, _ in update.indices[0].terms if isinstance(atom, Loaded)]
    if not isinstance(target, Gpu) or update.data[1] != "sum" or not len(rows) == len(update.indices[0].values) == 1:
        return [loop]
    scatter = _Scatter(loop, rows[0], hints, target)
    plain = _Proposal(scatter.microseconds(1, 1, launches=1), lambda: [loop])
    others = filter(None, (way(scatter) for way in (_by_reductions, _by_copies, _by_sorting)))
    return min([plain, *others], key=lambda proposal: proposal.microseconds).operations()


def combine_scatter_sums(schedule: Schedule, context: Context) -> Schedule:
    hints = schedule.program.hints
    return schedule.with_each_loop("scatter sums", lambda loop: _combined(loop, hints, context.target_of(loop.device)))
