"""Dependencies between operations, their topological order, and dead code elimination."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, Operation, Program
from fusegen.scheduler.plans import Context, Schedule

User = TypeVar("User", bound=Operation)
Edges = dict[Operation, dict[Operation, None]]  # dicts, not sets, so that their order repeats


def users_of(operations: Iterable[User]) -> tuple[dict[Buffer, list[User]], dict[Buffer, list[User]]]:
    """The writers and the readers of each buffer. To read an opaque view is to read what it may be a view of."""
    writers, readers = defaultdict(list), defaultdict(list)
    for operation in operations:
        for buffer in operation.writes:
            writers[buffer].append(operation)
        for buffer in dict.fromkeys(b for read in operation.reads for b in (read, *read.aliases)):
            readers[buffer].append(operation)
    return writers, readers


def predecessors(
    operations: Sequence[Operation], chains: Sequence[Callable[[Call], bool]] = (lambda _: True,)
) -> Edges:
    """The calls of each chain keep their order. Random draws, collectives and other effects rely on that."""
    writers, readers = users_of(operations)
    calls = sorted((op for op in operations if isinstance(op, Call)), key=lambda call: call.position)
    fences = [call for call in calls if call.effects.is_fence]
    earlier_calls = [
        {later: earlier for earlier, later in itertools.pairwise(filter(chain, calls))} for chain in chains
    ]
    edges: Edges = {}
    for operation in operations:
        before: list[Operation] = [writer for buffer in operation.reads for writer in writers[buffer]]
        for buffer in operation.writes:
            if buffer.previous:  # loops that share one overwrite touch separate elements
                before += writers[buffer.previous]
                before += [reader for reader in readers[buffer.previous] if buffer not in reader.writes]
        if operation.fences:
            before.append(fences[operation.fences - 1])
        before += [earlier[operation] for earlier in earlier_calls if operation in earlier]
        edges[operation] = dict.fromkeys(other for other in before if other is not operation)
    return edges


def reversed_edges(edges: Edges) -> Edges:
    flipped: Edges = {operation: {} for operation in edges}
    for operation, others in edges.items():
        for other in others:
            flipped[other][operation] = None
    return flipped


def in_order(operations: Sequence[Operation]) -> list[Operation]:
    """An order that is valid to run, and as close to the program's own as that allows."""
    before = predecessors(operations)
    after, waiting = reversed_edges(before), {operation: len(others) for operation, others in before.items()}
    rank = {operation: (operation.position, number) for number, operation in enumerate(operations)}
    ready = sorted(rank[operation] for operation in operations if not waiting[operation])
    ordered = []
    while ready:
        ordered.append(operations[heapq.heappop(ready)[1]])
        for other in after[ordered[-1]]:
            waiting[other] -= 1
            if not waiting[other]:
                heapq.heappush(ready, rank[other])
    if len(ordered) < len(operations):
        raise AssertionError("the operations depend on each other in a cycle")
    return ordered


def without_dead_code(program: Program) -> Program:
    """Drops the stores and calls whose results are unused. Every reader must come after its writers."""
    needed: set[Buffer | None] = set(program.returned)
    kept: list[Operation] = []
    for operation in reversed(program.operations):
        live = {buffer for buffer in operation.writes if buffer in needed or buffer.storage in program.given}
        if not live and not (isinstance(operation, Call) and operation.effects.must_run):
            continue
        if not isinstance(operation, Call) and len(live) < len(operation.writes):
            operation = replace(operation, stores=tuple(store for store in operation.stores if store.buffer in live))
        needed.update(operation.reads, (buffer.previous for buffer in operation.writes))
        kept.append(operation)
    return program.with_operations(kept[::-1])


def drop_dead_code(schedule: Schedule, _: Context) -> Schedule:
    return replace(schedule, program=without_dead_code(schedule.program))
