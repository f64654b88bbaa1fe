"""The link model, rough times for the work beside it, and how much of each collective that work hides.

One link carries one collective at a time, as a ring of many ranks would.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusegen.ir.index import volume
from fusegen.ir.program import Call, Loop, Operation, views_in
from fusegen.ir.sizes import Hints
from fusegen.scheduler.collectives.ties import is_start, is_wait, reached
from fusegen.scheduler.cost.counts import buffer_bytes, traffic
from fusegen.scheduler.loops.dependencies import predecessors, reversed_edges
from fusegen.scheduler.plans import Choice, Context, Exchange, Launch, Schedule, Work


def _products(operation: Operation, hints: Hints) -> float:
    """Multiply-adds. Attention is taken to be causal, and a convolution counts only by its bytes."""
    loop = operation if isinstance(operation, Loop) else operation.as_loop
    if loop:
        dots = sum(hints(volume(dot.axes | dot.combined_axes)) for dot in loop.dots)
        return dots if not loop.walks else dots * (1 + 1 / max(len(loop.dots), 1)) / 2
    assert isinstance(operation, Call)
    heads = [view.shape for view in views_in(operation.args) if len(view.shape) == 4]
    if operation.kind != "library" or "scaled_dot_product" not in operation.name or len(heads) < 3:
        return 0
    return math.prod(map(hints, heads[0])) * hints(heads[2][2]) * (2.5 if "backward" in operation.name else 1)


def microseconds(operation: Operation, hints: Hints, context: Context) -> float:
    """Of a collective's start: its time on the link."""
    if is_wait(operation) or not operation.writes or (isinstance(operation, Call) and operation.kind == "support"):
        return 0
    target = context.target_of(operation.writes[0].device)
    read, written = (
        sum(buffer_bytes(buffer, hints) for buffer in each) for each in (operation.reads, operation.writes)
    )
    if isinstance(operation, Call) and is_start(operation):
        rounds = 1 + ("all_reduce" in operation.name)
        return target.link_microseconds + rounds * max(read, written) / target.link_bytes_per_microsecond
    moved = traffic(operation, hints) if isinstance(operation, Loop) else read + written
    return max(moved / target.bytes_per_microsecond, _products(operation, hints) / target.products_per_microsecond)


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
