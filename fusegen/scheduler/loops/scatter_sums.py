"""Spreads out a scatter's colliding sums, as in the gradient of an embedding.

Atomics on one line run one after the other, and in real data a few rows take many of the updates. Each way here
proposes loops with a predicted time, and the fastest is taken.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fusegen.ir.buffers import Buffer, dense_buffer
from fusegen.ir.dtypes import SIGNED_OF_SIZE
from fusegen.ir.expr import TRUE, Expr, bitcast, combine, const, is_negative, read, store, substitute, value_of, where
from fusegen.ir.index import Axis, Index, Loaded, flatten, index_of, unflatten, volume
from fusegen.ir.program import Loop, Operation, Program
from fusegen.ir.sizes import Hints, Size, clamp, larger, next_power_of_2, quotient
from fusegen.scheduler.cost.counts import buffer_bytes, traffic
from fusegen.scheduler.cost.untiled import spread_microseconds
from fusegen.scheduler.loops.sorted_scatters import RUN, SortedScatter, Sorts, clamped
from fusegen.scheduler.plans import Context, Schedule
from fusegen.scheduler.target import Gpu, Target
from fusegen.scheduler.tiling.rows import power_below

FEW_ROWS = 8  # each takes a register for every element of a thread
PASSES_OVER_COPIES = 4  # clearing them and adding them up, each of which also costs the cache an eviction
CACHE_SHARE = 0.25  # of the second-level cache: it keeps data in both halves, and the updates stream through it too
HOT_ROWS, HOT_COPIES = 128, 16  # the most rows of a target that get copies by a sample, and how many each then gets
PAIRS = 2**17  # of updates that are compared. They find a row that takes 1 in 200
NEIGHBOURS = 32  # in each run of those pairs
STRIDES = (524287, 324031)  # primes, by which the runs of each side of the pairs go round the updates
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
    has_signed_zeros: bool  # the target may hold a -0.0, which any update but -0.0 replaces

    @property
    def nothing(self) -> Expr:
        """A term that leaves the target as it is."""
        return const(-0.0 if self.has_signed_zeros else 0, self.update.dtype)

    def total(self, term: Expr, axes: Sequence[Axis]) -> Expr:
        return combine("reduce", "signed_sum" if self.has_signed_zeros else "sum", [term], axes)[0]

    def adding(self, row: Index, total: Expr, axes: Sequence[Axis]) -> Expr:
        is_needed = total.ne(0)
        if self.has_signed_zeros:
            is_needed |= bitcast(total, SIGNED_OF_SIZE[total.dtype.itemsize]).eq(0)
        return store(self.update.buffer, self.offset(row), total, is_needed, "sum", axes)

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

    def microseconds(self, atomics: float, collisions: float, launches: float, extra_bytes: float = 0) -> float:
        """With these shares of the plain scatter's atomics and of its collisions."""
        gpu, hints = self.gpu, self.hints
        moved = hints(volume(self.loop.axes)) * self.update.dtype.itemsize
        hottest = hints(volume(self.summed)) / (1 + math.log(hints(self.row.extent)))  # by Zipf's law
        misses = max(1 - gpu.cache_bytes / max(2 * buffer_bytes(self.update.buffer, hints), 1), 0)  # each moves twice
        events = {"bytes": traffic(self.loop, hints) + 2 * misses * atomics * moved, "atomic_bytes": atomics * moved}
        serial = {"launches": launches, "scanned_bytes": extra_bytes, "queued_atomics": collisions * hottest}
        return spread_microseconds(events, serial, gpu)


def _by_reductions(scatter: _Scatter) -> Iterator[_Proposal]:
    """One masked sum for each of a few rows."""
    loop, update, count = scatter.loop, scatter.update, scatter.row.extent

    def operations() -> list[Operation]:
        place, row = [*map(index_of, scatter.kept)], Axis(loop.fresh_id, count)
        sums, total = [], const(0, update.dtype)
        for number in range(count):
            buffer = scatter.temporary(f"row{number}", update.dtype, *(axis.extent for axis in scatter.kept))
            term = where(scatter.row.value.eq(number) & (update.mask or TRUE), update.args[0], scatter.nothing)
            sums.append(store(buffer, buffer.offset(place), scatter.total(term, scatter.summed)))
            total = where(value_of(index_of(row)).eq(number), read(buffer, place), total)
        axes = (row, *scatter.kept)
        return [
            replace(loop, outer=scatter.kept, inner=scatter.summed, stores=tuple(sums)),
            replace(loop, outer=axes, stores=(scatter.adding(index_of(row), total, axes),)),
        ]

    if type(count) is int and count <= FEW_ROWS:
        yield _Proposal(scatter.microseconds(0, 0, launches=3), operations)


def _sampling(scatter: _Scatter, table: Buffer, slot: Index) -> Loop:
    """Where two updates at random places have one row, notes that in its slot. So a hot row likely keeps the slot.

    A slot that stays unwritten may name any row, which is then merely added up by way of the copies.
    """
    axes = [axis for axis in scatter.loop.axes if axis in scatter.row.value.axes]
    runs, lane = (
        Axis(1, max(min(PAIRS, scatter.hints(count := volume(axes)) // 4) // NEIGHBOURS, 2)),
        Axis(0, NEIGHBOURS),
    )
    starts = (index_of(runs) * stride + index_of(lane) + NEIGHBOURS * n for n, stride in enumerate(STRIDES))
    places = (dict(zip(axes, unflatten(at % larger(count, 1), [a.extent for a in axes]))) for at in starts)
    first, second = (substitute(scatter.row.value, place, is_negative(-index_of(count))) for place in places)
    noted = store(table, slot.substitute({}, {scatter.row.value: first}), first, first.eq(second))
    return replace(scatter.loop, outer=(runs, lane), stores=(noted,))


def _with_copies(scatter: _Scatter, rows: int, count: Size) -> list[Operation]:
    """So many rows get so many copies each, which are added to the target at the end."""
    loop, update, row, is_all = scatter.loop, scatter.update, index_of(scatter.row), rows == scatter.row.extent
    fresh, table = loop.fresh_id, scatter.temporary("hot_rows", scatter.row.value.dtype, rows)
    axes = copies, slots, *_ = Axis(fresh + 1, count), Axis(fresh, rows), *scatter.kept
    empty = scatter.temporary("copies", update.dtype, *(axis.extent for axis in axes))
    filled, slot = empty.next_version(f"{empty.name}_filled"), row % rows
    is_hot, mask = TRUE if is_all else read(table, [slot]).eq(scatter.row.value), update.mask or TRUE
    # Neighbouring updates run at the same time, so they go to different copies.
    place = flatten(axes).substitute({copies: flatten(scatter.summed) % count, slots: slot})
    spread = store(filled, place, update.args[0], mask & is_hot, "sum", loop.axes)
    others = store(update.buffer, update.indices[0], update.args[0], mask & ~is_hot, "sum", loop.axes)
    total = scatter.total(read(filled, [*map(index_of, axes)]), [copies])
    own = index_of(slots) if is_all else clamped(read(table, [index_of(slots)]), scatter.row.extent)
    return [
        replace(loop, outer=axes, stores=(store(empty, flatten(axes), scatter.nothing),)),
        *([] if is_all else [_sampling(scatter, table, slot)]),
        replace(loop, stores=(spread,) if is_all else (others, spread)),
        replace(loop, outer=axes[1:], inner=(copies,), stores=(scatter.adding(own, total, axes[1:]),)),
    ]


def _by_copies(scatter: _Scatter) -> Iterator[_Proposal]:
    """Privatisation, of a small target, or of the hottest rows of a large or growing one. The copies stay in cache."""
    extent, row_bytes = scatter.row.extent, volume(scatter.kept) * scatter.update.dtype.itemsize
    size, budget = scatter.hints(row_bytes), CACHE_SHARE * scatter.gpu.cache_bytes
    room = min(budget / max(size, 1), scatter.hints(volume(scatter.summed)) / 4)
    hot = min(power_below(room / (4 * HOT_COPIES)), HOT_ROWS)
    is_fixed = type(extent) is type(scatter.update.buffer.span) is int
    ways = [(extent, power_below(room / max(extent, 1)))] if is_fixed else []
    if not is_fixed or hot < extent:  # so many copied rows in all, however far the target grows
        slots = min(hot, next_power_of_2(scatter.hints(extent)))
        ways.append((slots, hot * HOT_COPIES // slots))
    for rows, count in ways:
        if rows > 1 and count > 1:  # the copies are cleared beside the target
            taken = scatter.microseconds(1, 1 / count, 2.5, PASSES_OVER_COPIES * rows * count * size)
            # Rows that turn out wider than the example's get fewer copies.
            fitting = quotient(int(budget) // rows, larger(row_bytes, 1))
            yield _Proposal(taken, functools.partial(_with_copies, scatter, rows, clamp(fitting, 1, count)))


def _by_sorting(scatter: _Scatter, sorts: Sorts) -> Iterator[_Proposal]:
    if (in_order := SortedScatter(scatter.loop)).kept:
        updates, key_bytes = max(scatter.hints(in_order.count), 1), in_order.key.dtype.itemsize
        runs = min(1 / RUN + scatter.hints(in_order.extent) / updates, 1)
        sorted_bytes = (key_bytes + 2) * 2 * updates * (key_bytes + torch.int64.itemsize)  # a pass for each byte
        share = 0 if in_order.given_order(sorts) else 1 / max(sorts.users[in_order.job], 1)
        taken = scatter.microseconds(runs, 1 / RUN, 1 + SORT_LAUNCHES * share, sorted_bytes * share)
        yield _Proposal(taken, lambda: in_order.by_runs(sorts))


def _cleared(program: Program) -> set[Buffer]:
    """The buffers that hold only +0.0, as a gradient does at first."""
    found: set[Buffer] = set()
    for loop in (op for op in program.operations if type(op) is Loop):
        buffer, value = loop.writes[0], loop.stores[0].args[0]
        value = value.args[0] if value.op == "cast" else value
        is_whole = not buffer.previous and volume(loop.outer) == buffer.numel  # and not one piece of a cat
        if is_whole and (value is const(0, value.dtype) or (value.op == "read" and value.buffer in found)):
            found.add(buffer)
    return found


def _combined(loop: Loop, sorts: Sorts, cleared: set[Buffer], hints: Hints, target: Target) -> list[Operation]:
    if loop.is_ordered:
        return SortedScatter(loop).once_each(sorts)
    update = loop.stores[0]
    rows = [atom for atom, _ in update.indices[0].terms if isinstance(atom, Loaded)]
    if not isinstance(target, Gpu) or update.data[1] != "sum" or not len(rows) == len(update.indices[0].values) == 1:
        return [loop]
    has_signed_zeros = update.dtype.is_floating_point and update.buffer.previous not in cleared
    scatter = _Scatter(loop, rows[0], hints, target, has_signed_zeros)
    plain = _Proposal(scatter.microseconds(1, 1, launches=1), lambda: [loop])
    others = (*_by_reductions(scatter), *_by_copies(scatter), *_by_sorting(scatter, sorts)) if scatter.summed else ()
    return min([plain, *others], key=lambda proposal: proposal.microseconds).operations()


def combine_scatter_sums(schedule: Schedule, context: Context) -> Schedule:
    program, hints, cleared = schedule.program, schedule.program.hints, _cleared(schedule.program)
    adding = (op for op in program.operations if type(op) is Loop and op.stores[0].data[1] == "sum")
    sorts = Sorts(program.orders, Counter(each.job for each in map(SortedScatter, adding) if each.kept), {})
    return schedule.with_each_loop(
        "scatters", lambda loop: _combined(loop, sorts, cleared, hints, context.target_of(loop.device))
    )
