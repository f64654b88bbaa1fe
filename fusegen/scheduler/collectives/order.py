"""Starts each collective as early, and waits for it as late, as its effects and a bound on memory allow.

It is list scheduling. An operation may run ahead of its turn only if all the others could still follow in their own
order within the bound, so there is always a way on.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, Constant, Operation, Program
from fusegen.scheduler.collectives.ties import is_start, is_wait
from fusegen.scheduler.collectives.times import Timeline
from fusegen.scheduler.cost.counts import buffer_bytes
from fusegen.scheduler.loops.dependencies import Edges, predecessors, reversed_edges
from fusegen.scheduler.plans import Context, Schedule

ADDED_MEMORY = 0.1  # of the peak in the traced order, inputs included
LEAST_ADDED_BYTES = 8 * 2**20
TRIES = 8  # ready operations that are asked in turn whether they fit


class Memory:
    """The bytes that will be live at each operation, if those that are left run in their order."""

    def __init__(self, program: Program) -> None:
        self.program, operations = program, program.operations
        # A wait returns its argument, and allocates nothing.
        same = {op.writes[0]: op.reads[0].storage for op in operations if is_wait(op) and op.writes}
        touched = ((b for own in (*op.reads, *op.writes) for b in (own, *own.aliases)) for op in operations)
        self.storages = [dict.fromkeys(same.get(b.storage, b.storage) for b in buffers) for buffers in touched]
        self.kept = {same.get(b.storage, b.storage) for b in program.returned} | (program.given - program.saved)
        self.users: dict[Buffer, list[int]] = {storage: [] for storage in program.given}
        for number, storages in enumerate(self.storages):
            for storage in storages:
                self.users.setdefault(storage, []).append(number)
        self.allocated, self.live = set(program.given), np.zeros(len(operations))
        for storage, users in self.users.items():
            self._add(self.live, storage, users, storage in self.allocated)
        self.now = sum(self._bytes(each) for each in self.allocated if self.users[each] or each in self.kept)

    def _bytes(self, storage: Buffer) -> int:
        return buffer_bytes(storage, self.program.hints)

    def _add(self, live: np.ndarray, storage: Buffer, users: Sequence[int], exists: bool, sign: int = 1) -> None:
        stop = len(live) if storage in self.kept else users[-1] + 1 if users else 0
        live[0 if exists else users[0] : stop] += sign * self._bytes(storage)

    def run(self, number: int, first_left: int, limit: float) -> bool:
        """Runs the operation now, unless that would take more than the limit, now or later."""
        live, storages = self.live.copy(), self.storages[number]
        left = {storage: [user for user in self.users[storage] if user != number] for storage in storages}
        for storage in storages:
            self._add(live, storage, self.users[storage], storage in self.allocated, -1)
            self._add(live, storage, left[storage], exists=True)
        now = self.now + sum(self._bytes(storage) for storage in storages if storage not in self.allocated)
        if max(now, live[first_left:].max()) > limit:
            return False
        self.now = now - sum(self._bytes(s) for s in storages if not left[s] and s not in self.kept)
        self.live, self.allocated = live, self.allocated.union(storages)
        self.users |= left
        return True


def _is_collective(call: Call) -> bool:
    return is_start(call) or is_wait(call)


def _needs(operations: Sequence[Operation], is_recorded: bool) -> Edges:
    def divides_recording(call: Call) -> bool:
        return is_recorded and not _is_collective(call) and call.effects.waits != "no"

    def may_communicate(call: Call) -> bool:
        """A custom op may hold a collective of its own."""
        return call.effects.is_fence or (not is_wait(call) and (call.effects.is_opaque or divides_recording(call)))

    def has_effects(call: Call) -> bool:
        passes_objects = any(isinstance(each, Constant) for each in (*call.args, *(r for _, r in call.results)))
        return not _is_collective(call) and (call.effects.must_run or passes_objects)

    edges, waits = predecessors(operations, chains=(may_communicate, has_effects)), list[Operation]()
    for call in (operation for operation in operations if isinstance(operation, Call)):
        if is_wait(call):
            waits.append(call)
        elif divides_recording(call):  # a CUDA graph cannot end with a collective in flight
            edges[call] |= dict.fromkeys(waits)
            waits.clear()
    return edges


def _beyond_waits(needs: Edges) -> Edges:
    """The same edges, with each wait replaced by what it needs. They lead to earlier operations."""
    found: Edges = {}
    for operation, others in needs.items():
        found[operation] = {each: None for other in others for each in (found[other] if is_wait(other) else [other])}
    return found


class _Scheduler:
    """A wait runs only when something needs it, so an operation is ready if only waits stand before it."""

    def __init__(self, program: Program, context: Context) -> None:
        self.operations, self.memory = program.operations, Memory(program)
        self.number = {operation: number for number, operation in enumerate(self.operations)}
        self.timeline, peak = Timeline(self.operations, program.hints, context.target_of), self.memory.live.max()
        self.limit = peak + max(ADDED_MEMORY * peak, LEAST_ADDED_BYTES)
        self.needs = _needs(self.operations, context.options.cuda_graphs)
        beyond_waits = _beyond_waits(self.needs)
        self.after, self.missing = reversed_edges(beyond_waits), {op: len(needs) for op, needs in beyond_waits.items()}
        self.ready = [self.number[op] for op in self.operations if not (self.missing[op] or is_wait(op))]
        self.starts = [operation for operation in reversed(self.operations) if is_start(operation)]
        self.done: dict[Operation, None] = {}
        self.first_left, self.feeders = 0, self._feeders()

    def _feeders(self) -> set[Operation]:
        """The next collective, and all that it still needs."""
        found, pending = set(self.starts[-1:]), self.starts[-1:]
        while pending:
            new = [other for other in self.needs[pending.pop()] if other not in self.done and other not in found]
            found.update(new)
            pending += new
        return found

    def _run(self, operation: Operation, limit: float) -> bool:
        """With the waits that it needs. Those only free memory."""
        for wait in (other for other in self.needs[operation] if other not in self.done):
            self._run(wait, np.inf)
        if not self.memory.run(number := self.number[operation], self.first_left, limit):
            return False
        self.done[operation] = None
        self.timeline.run(operation)
        if not is_wait(operation):
            self.ready.remove(number)
        for other in self.after[operation]:
            self.missing[other] -= 1
            if not (self.missing[other] or is_wait(other)):
                bisect.insort(self.ready, self.number[other])
        if is_start(operation):
            self.starts.pop()
            self.feeders = self._feeders()
        return True

    def _candidates(self) -> Iterator[Operation]:
        """Those that would not stall. What feeds the next collective goes first, if the link would soon be idle."""
        timeline, ready = self.timeline, (self.operations[number] for number in self.ready)
        free = [op for op in ready if not any(timeline.stall(wait) for wait in self.needs[op] if is_wait(wait))]
        if free and timeline.link_free <= timeline.now + timeline.time[free[0]]:
            yield from itertools.islice((operation for operation in free if operation in self.feeders), 1)
        yield from free[:TRIES]

    def order(self) -> list[Operation]:
        while self.first_left < len(self.operations):
            if (first := self.operations[self.first_left]) in self.done:
                self.first_left += 1
                continue
            has_run = any(self._run(op, np.inf if op is first else self.limit) for op in self._candidates())
            if not has_run and first not in self.done:
                self._run(first, np.inf)
        return list(self.done)


def overlap_collectives(schedule: Schedule, context: Context) -> Schedule:
    if not (context.options.overlap_collectives and any(map(is_start, schedule.program.operations))):
        return schedule
    order = _Scheduler(schedule.program, context).order()
    return schedule.with_operations(replace(operation, position=position) for position, operation in enumerate(order))
