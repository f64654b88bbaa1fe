"""The link model, and how much of each collective the work beside it hides.

One link carries one collective at a time, as a ring of many ranks would.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusegen.ir.program import Call, Operation
from fusegen.ir.sizes import Hints
from fusegen.scheduler.collectives.ties import is_start, is_wait, reached
from fusegen.scheduler.cost.counts import buffer_bytes
from fusegen.scheduler.cost.untiled import least_microseconds_of
from fusegen.scheduler.loops.dependencies import predecessors, reversed_edges
from fusegen.scheduler.plans import Choice, Context, Exchange, Launch, Schedule, Work
from fusegen.scheduler.target import Target


def on_the_link(start: Call, hints: Hints, target: Target) -> float:
    size = max(sum(buffer_bytes(buffer, hints) for buffer in each) for each in (start.reads, start.writes))
    return target.link_microseconds + (1 + ("all_reduce" in start.name)) * size / target.link_bytes_per_microsecond


def microseconds(operation: Operation, hints: Hints, context: Context) -> float:
    if is_wait(operation) or not operation.writes or (isinstance(operation, Call) and operation.kind == "support"):
        return 0
    target = context.target_of(operation.writes[0].device)
    if isinstance(operation, Call) and is_start(operation):
        return on_the_link(operation, hints, target)
    return least_microseconds_of(operation, hints, target)


class Timeline:
    """The clocks of the processor and of the link, as operations run one after the other."""

    def __init__(self, operations: Sequence[Operation], hints: Hints, context: Context) -> None:
        self.time = {operation: microseconds(operation, hints, context) for operation in operations}
        starts = {buffer: operation for operation in operations if is_start(operation) for buffer in operation.writes}
        self.start_of = {op: starts.get(op.reads[0]) for op in operations if is_wait(op)}
        self.now = self.link_free = 0.0
        self.ends: dict[Operation | None, float] = {}

    def stall(self, wait: Operation) -> float:
        return max(self.ends.get(self.start_of[wait], 0) - self.now, 0)

    def run(self, operation: Operation) -> None:
        if is_start(operation):
            self.ends[operation] = self.link_free = max(self.link_free, self.now) + self.time[operation]
        else:
            self.now += self.stall(operation) if is_wait(operation) else self.time[operation]


def _operations(work: Work) -> Iterable[Operation]:
    return work.beyond.nests if isinstance(work, Choice) else work.nests if isinstance(work, Launch) else [work]


def time_collectives(schedule: Schedule, context: Context) -> Schedule:
    """For reports: what the model predicts of the final order."""
    steps = [step for step in schedule.steps if isinstance(step, Work)]
    operations = [operation for step in steps for operation in _operations(step)]
    if not (starts := list(filter(is_start, operations))):
        return schedule
    timeline, edges = Timeline(operations, schedule.program.hints, context), predecessors(operations, chains=())
    later, earlier = reached(operations, edges, is_start), reached(operations[::-1], reversed_edges(edges), is_start)
    work = [operation for operation in operations if not is_start(operation) and timeline.time[operation]]
    behind: dict[Operation, list[Work]] = {}
    pending: list[Operation] = []
    stalls = []  # when the processor began to wait, and when it went on
    for step in steps:
        for start in pending if not (is_start(step) or is_wait(step)) else ():
            behind[start] += [step] * (timeline.ends[start] > timeline.now)
        before = timeline.now
        for operation in _operations(step):
            timeline.run(operation)
        if isinstance(step, Call) and is_start(step):
            behind[step], pending = [], [*(start for start in pending if timeline.ends[start] > timeline.now), step]
        elif is_wait(step) and timeline.now > before:
            stalls.append((before, timeline.now))
    exchanges = []
    for number, start in enumerate(starts):
        assert isinstance(start, Call)
        taken, end = timeline.time[start], timeline.ends[start]
        exposed = sum(max(min(stop, end) - max(begin, end - taken), 0) for begin, stop in stalls)
        free = (op for op in work if not (later[op] >> number & 1 or earlier[op] >> len(starts) - 1 - number & 1))
        exchanges.append(Exchange(start, taken, exposed, sum(timeline.time[op] for op in free), tuple(behind[start])))
    return replace(schedule, exchanges=tuple(exchanges))
