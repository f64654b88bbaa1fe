"""Which operations need which collectives' results, so that no merge makes independent work wait."""

from collections.abc import Callable, Sequence

from fusegen.ir.program import Call, Operation
from fusegen.scheduler.loops.dependencies import Edges, predecessors, reversed_edges


def is_start(operation: object) -> bool:
    return isinstance(operation, Call) and operation.effects.holds_inputs


def is_wait(operation: object) -> bool:
    return isinstance(operation, Call) and operation.effects.is_wait


def reached(
    operations: Sequence[Operation], edges: Edges, is_marked: Callable[[Operation], bool]
) -> dict[Operation, int]:
    """For each operation, a bit for every marked one that its edges lead to. They lead to earlier operations."""
    bits = {operation: 1 << number for number, operation in enumerate(filter(is_marked, operations))}
    found: dict[Operation, int] = {}
    for operation in operations:
        found[operation] = bits.get(operation, 0)
        for other in edges[operation]:
            found[operation] |= found[other]
    return found


class Ties:
    def __init__(self, operations: Sequence[Operation], is_wanted: bool) -> None:
        edges = predecessors(operations, chains=()) if is_wanted and any(map(is_wait, operations)) else {}
        self.waits = reached(operations, edges, is_wait) if edges else {}
        self.after = reversed_edges(edges)

    def of(self, operations: Sequence[Operation]) -> int:
        bits = 0
        for operation in operations:
            bits |= self.waits.get(operation, 0)
        return bits

    def delays(self, ours: Sequence[Operation], theirs: Sequence[Operation]) -> bool:
        """Whether to merge ours with theirs holds back more than what only they, or others who wait too, would need."""
        if not (added := self.of(theirs) & ~self.of(ours)):
            return False
        users = [user for operation in ours for user in self.after[operation] if user not in ours]
        return not any(user in theirs for user in users) or any(added & ~self.waits[user] for user in users)
