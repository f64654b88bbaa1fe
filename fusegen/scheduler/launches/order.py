"""Orders the operations for a low peak of memory, and gathers those that can be launched together."""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace

from fusegen.errors import blame
from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, Operation, Program
from fusegen.scheduler.collectives.ties import is_start, is_wait
from fusegen.scheduler.cost.counts import buffer_bytes, traffic
from fusegen.scheduler.fusion.horizontal import pack
from fusegen.scheduler.loops.dependencies import predecessors, reversed_edges
from fusegen.scheduler.plans import Context, Layout, Nest, Schedule, Work

SMALL_BYTES = 4 * 2**20  # a nest that moves less takes about as long as its launch
# How far running nests early or late may raise memory: a share of the inputs and outputs, or a fixed amount.
SLACK_SHARE, SLACK_BYTES = 0.01, 8 * 2**20


def _storages(operation: Operation) -> set[Buffer]:
    return {buffer.storage for buffer in (*operation.reads, *operation.writes)}


def _are_siblings(first: Nest, second: Nest) -> bool:
    """True if they reduce rows of one length against one vector, as a token's projections do."""
    vectors = [{load for load in nest.loads if load.axes == {nest.cols}} for nest in (first, second)]
    is_whole = not any(nest.col_span or nest.row_span or nest.has("scan") for nest in (first, second))
    is_alike = first.layout is second.layout is Layout.ALONG and type(first.cols.extent) is int
    return is_whole and is_alike and not vectors[0].isdisjoint(vectors[1])


class _Frontier:
    """The operations that are ready to run, and the memory that is live."""

    def __init__(self, program: Program) -> None:
        self.program = program
        before = predecessors(program.operations)
        self.after = reversed_edges(before)
        self.waiting = {operation: len(others) for operation, others in before.items()}
        self.storages = {operation: _storages(operation) for operation in program.operations}
        self.users = Counter(storage for storages in self.storages.values() for storage in storages)
        self.allocated = set(program.given)
        self.kept = {buffer.storage for buffer in program.returned} | program.given
        self.slack = max(SLACK_BYTES, SLACK_SHARE * sum(self.bytes(buffer) for buffer in self.kept))
        self.is_small = {op: isinstance(op, Nest) and traffic(op, program.hints) < SMALL_BYTES for op in before}
        self.calls = sorted((op.position for op in before if isinstance(op, Call)), reverse=True)
        self.multiplies = any(isinstance(op, Nest) and op.multiplies for op in before)
        self.collectives = sorted(op.position for op in before if is_start(op) or is_wait(op))
        self.ready: dict[Operation, None] = {}
        # Small nests that nothing depends on. They are deferred, so that they can share launches.
        self.put_off: dict[Operation, int] = {}
        for operation in program.operations:
            self._arrive(operation)

    def bytes(self, buffer: Buffer) -> int:
        return buffer_bytes(buffer, self.program.hints)

    def growth(self, operation: Operation, counts_results: bool = True) -> int:
        """The bytes that running it allocates, less those that it frees."""
        storages = self.storages[operation]
        new = (s for s in storages if s not in self.allocated and (counts_results or s not in self.kept))
        done = (s for s in storages if self.users[s] == 1 and s not in self.kept)
        return sum(map(self.bytes, new)) - sum(map(self.bytes, done))

    def _arrive(self, operation: Operation) -> None:
        if self.waiting[operation]:
            return
        held = sum(self.bytes(s) for s in self.storages[operation] if s not in self.kept)
        is_small_leaf = self.is_small[operation] and not self.after[operation] and held < SMALL_BYTES
        if is_small_leaf and (self.calls or self.multiplies):
            self.put_off[operation] = held
        else:
            self.ready[operation] = None

    def next(self) -> Operation | None:
        if not self.ready or sum(self.put_off.values()) > 4 * self.slack:
            self.ready.update(dict.fromkeys(self.put_off))
            self.put_off.clear()
        first = min(self.ready, key=lambda operation: operation.position, default=None)
        freeing = (op for op in self.ready if isinstance(op, Nest) and self.growth(op) < -SMALL_BYTES)
        return next((op for op in freeing if first and self._may_precede(op, first)), first)

    def _may_precede(self, nest: Nest, other: Operation) -> bool:
        """Work that hides a collective must not move ahead of its start, nor delay it."""
        return bisect_left(self.collectives, nest.position) <= bisect_left(self.collectives, other.position)

    def companions(self, first: Nest) -> list[Nest]:
        """Ready nests to launch with it, as far as running them early costs little memory."""
        chosen, spent = [first], 0
        others = (op for op in self.ready if isinstance(op, Nest) and op is not first and op.device == first.device)
        for nest in sorted(others, key=lambda nest: nest.position):
            if nest.combines != first.combines or not self._may_precede(nest, first):
                continue
            # Large reductions need the launch settings that suit them, unless they are members of one list.
            are_small = self.is_small[nest] and self.is_small[first]
            if nest.combines and not (are_small or nest.rows.extent == 1 or _are_siblings(first, nest)):
                continue
            is_due = not self.calls or nest.position < self.calls[-1]
            growth = max(self.growth(nest, counts_results=not is_due), 0)
            if spent + growth <= self.slack or not growth or set(nest.writes) & set(first.writes):
                chosen.append(nest)
                spent += growth
        return chosen

    def finish(self, operation: Operation) -> None:
        del self.ready[operation]
        if isinstance(operation, Call):
            self.calls.pop()
        self.allocated |= self.storages[operation]
        self.users.subtract(self.storages[operation])
        for other in self.after[operation]:
            self.waiting[other] -= 1
            self._arrive(other)


def order_and_pack(schedule: Schedule, context: Context) -> Schedule:
    frontier = _Frontier(schedule.program)
    steps: list[Work] = []
    while (first := frontier.next()) is not None:
        together: list[Operation] = [first]
        if isinstance(first, Call):
            steps.append(first)
        else:
            assert isinstance(first, Nest)
            together[:] = nests = frontier.companions(first)
            nonempty = [nest for nest in nests if nest.rows.extent != 0 and nest.cols.extent != 0]
            with blame("packing", first.origins):
                steps += pack(nonempty, context.options, schedule.program.hints, context.target_of(first.device))
        for operation in together:
            frontier.finish(operation)
    return replace(schedule, steps=tuple(steps))
