"""The link model. One link carries one collective at a time, as a ring of many ranks would."""

from collections.abc import Sequence

from fusegen.ir.program import Call, Operation
from fusegen.ir.sizes import Hints
from fusegen.scheduler.collectives.ties import is_start, is_wait
from fusegen.scheduler.cost.counts import buffer_bytes
from fusegen.scheduler.cost.untiled import least_microseconds_of
from fusegen.scheduler.plans import TargetOf
from fusegen.scheduler.target import Target


def on_the_link(start: Call, hints: Hints, target: Target) -> float:
    size = max(sum(buffer_bytes(buffer, hints) for buffer in each) for each in (start.reads, start.writes))
    return target.link_microseconds + (1 + ("all_reduce" in start.name)) * size / target.link_bytes_per_microsecond


def microseconds(operation: Operation, hints: Hints, target_of: TargetOf) -> float:
    if is_wait(operation) or not operation.writes or (isinstance(operation, Call) and operation.kind == "support"):
        return 0
    target = target_of(operation.writes[0].device)
    if isinstance(operation, Call) and is_start(operation):
        return on_the_link(operation, hints, target)
    return least_microseconds_of(operation, hints, target)


class Timeline:
    """The clocks of the processor and of the link, as operations run one after the other."""

    def __init__(self, operations: Sequence[Operation], hints: Hints, target_of: TargetOf) -> None:
        self.time = {operation: microseconds(operation, hints, target_of) for operation in operations}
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
