"""Keeps a valid order of the operations while loops and products are merged."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, Loop, Operation
from fusegen.scheduler.loops.dependencies import users_of


def _with_aliases(buffers: Sequence[Buffer]) -> list[Buffer]:
    return [buffer for read in buffers for buffer in (read, *read.aliases)]


class Order:
    """Only what is merged moves. It must then fit between all that it needs and all that needs it."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.rank = {operation: Fraction(number) for number, operation in enumerate(operations)}
        self.writers, self.readers = users_of(operations)
        self.later_versions: dict[Buffer | None, set[Buffer]] = defaultdict(set)
        for buffer in self.writers:
            self.later_versions[buffer.previous].add(buffer)
        self.fences = [op for op in operations if isinstance(op, Call) and op.effects.is_fence]

    def operations(self) -> list[Operation]:
        return sorted(self.rank, key=self.rank.__getitem__)

    def just_before(self, operation: Operation) -> Fraction:
        own = self.rank[operation]
        return (max((rank for rank in self.rank.values() if rank < own), default=own - 1) + own) / 2

    def place(self, old: Sequence[Operation], new: Operation) -> Fraction | None:
        """A rank for an operation that replaces the old ones, as near to the last of those as can be."""
        reads = _with_aliases(new.reads)
        for member in old:  # one may overwrite only what it alone touches, in the way that it did before
            overwritten = {buffer.storage for buffer in member.writes if buffer.previous}
            others = (b.storage for op in old if op is not member for b in (*_with_aliases(op.reads), *op.writes))
            if not overwritten.isdisjoint(others):
                return None
        if not set(reads).isdisjoint(new.writes):
            return None
        before = [writer for buffer in reads for writer in self.writers[buffer]] + self.fences[: new.fences][-1:]
        for buffer in new.writes:
            if buffer.previous:
                before += self.writers[buffer.previous] + self.readers[buffer.previous]
        after = [reader for buffer in new.writes for reader in self.readers[buffer]]
        after += [op for b in (*reads, *new.writes) for later in self.later_versions[b] for op in self.writers[later]]
        earliest = max((self.rank[op] for op in before if op not in old), default=Fraction(-1))
        wanted = max(self.rank[op] for op in old)
        latest = min((self.rank[op] for op in after if op not in old), default=max(wanted, earliest) + 1)
        if earliest >= latest:
            return None
        return wanted if earliest < wanted < latest else (max(earliest, latest - 1) + latest) / 2

    def replace(self, old: Sequence[Operation], new: dict[Loop, Fraction]) -> None:
        for operation in old:
            del self.rank[operation]
            for users in self._users(operation):
                users.remove(operation)
        for operation, rank in new.items():
            self.rank[operation] = rank
            for users in self._users(operation):
                users.append(operation)

    def _users(self, operation: Operation) -> list[list[Operation]]:
        """The lists that it belongs in."""
        reads = dict.fromkeys(_with_aliases(operation.reads))
        return [*(self.writers[buffer] for buffer in operation.writes), *(self.readers[buffer] for buffer in reads)]
