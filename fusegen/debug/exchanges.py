"""How much of each collective the work beside it hides in the final order, by the link model."""

from collections.abc import Iterable
from typing import NamedTuple

from fusegen.debug.stages import Stages
from fusegen.ir.program import Call, Operation
from fusegen.scheduler.collectives.ties import is_start, is_wait, reached
from fusegen.scheduler.collectives.times import Timeline
from fusegen.scheduler.loops.dependencies import predecessors, reversed_edges
from fusegen.scheduler.plans import Launch, Work


class Exchange(NamedTuple):
    """A collective, with the microseconds that the link model predicts."""

    start: Call
    on_the_link: float
    exposed: float  # for which the processor waits meanwhile
    independent: float  # of all the work that neither feeds it nor needs it
    hidden_by: tuple[Work, ...]


def _operations(work: Work) -> Iterable[Operation]:
    return work.nests if isinstance(work, Launch) else [work]


def exchanges_of(stages: Stages) -> list[Exchange]:
    schedule = stages.schedule
    assert schedule and stages.target_of
    steps = [step for step in schedule.steps if isinstance(step, Work)]
    operations = [operation for step in steps for operation in _operations(step)]
    if not (starts := list(filter(is_start, operations))):
        return []
    timeline, edges = (
        Timeline(operations, schedule.program.hints, stages.target_of),
        predecessors(operations, chains=()),
    )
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
    return exchanges
