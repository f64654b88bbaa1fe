"""Vertical fusion: merges loops that share memory, wherever that is legal and pays."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from fusegen.errors import blame
from fusegen.ir.index import volume
from fusegen.ir.program import Loop, Operation
from fusegen.ir.sizes import Hints
from fusegen.scheduler.collectives.ties import Ties
from fusegen.scheduler.cost.counts import access_bytes, arguments, buffer_bytes, traffic
from fusegen.scheduler.fusion.groups import Group, Refused, joined
from fusegen.scheduler.fusion.payoff import Deferred, check_rows
from fusegen.scheduler.loops.dependencies import in_order, predecessors, users_of, without_dead_code
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.plans import Context, Refusal, Schedule

MAX_MEMBERS = 48
MAX_NODES = 1000
NEAREST_READERS = 4
NEAR = 64  # operations; fusing readers that lie further apart keeps a result live for too long
ROUNDS = 5


@dataclass(eq=False)
class _Vertex:
    """An operation, or several that have been merged."""

    operation: Operation
    group: Group | None
    rank: tuple[int, ...]  # in a topological order
    before: dict[_Vertex, None] = field(default_factory=dict)
    after: dict[_Vertex, None] = field(default_factory=dict)
    merged_into: _Vertex | None = None

    def root(self) -> _Vertex:
        vertex = self
        while vertex.merged_into:
            vertex = vertex.merged_into
        return vertex


def _is_epilogue(first: Loop, second: Loop) -> bool:
    """It only finishes a reduction's results. Merged first, it no longer stands between that and their readers."""
    is_pointwise_over_results = bool(first.inner) and not second.inner and volume(second.axes) == volume(first.outer)
    return is_pointwise_over_results and set(second.reads) <= set(first.writes)


def _candidates(loops: list[Loop], hints: Hints) -> list[tuple[Loop, Loop]]:
    """Producers with their consumers, and each buffer's nearby readers, by the bytes that fusing them saves."""
    writers, readers = users_of(loops)
    loaded = {loop: {load.buffer: load for load in loop.loads} for loop in loops}
    saved: dict[tuple[Operation, Operation], int] = {}
    for buffer, users in readers.items():
        users = [user for user in users if buffer in loaded[user]]  # type: ignore[index]
        pairs = list(itertools.product(writers[buffer], users)) if len(writers[buffer]) <= NEAREST_READERS else []
        whole = [user for user in users if user.axes and len(loaded[user][buffer].axes) == len(user.axes)]  # type: ignore[index, union-attr]
        for number, first in enumerate(whole):
            for second in whole[number + 1 : number + 1 + NEAREST_READERS]:
                grows = sum(buffer_bytes(result, hints) for result in second.writes if not result.previous)
                if second.position - first.position <= NEAR or 4 * grows <= buffer_bytes(buffer, hints):
                    pairs.append((first, second))
        for pair in pairs:
            saved[pair] = saved.get(pair, 0) + access_bytes(loaded[pair[1]][buffer], hints)  # type: ignore[index]

    def rank(pair: Any) -> tuple[int, ...]:
        first, second = pair
        return not _is_epilogue(first, second), -saved[pair], second.position, -first.position

    return sorted(saved, key=rank)  # type: ignore[arg-type]


def _check_size(group: Group, max_arguments: int) -> None:
    loops = [member.loop for member in group.members]
    if len(loops) > MAX_MEMBERS or sum(len(loop.nodes) for loop in loops) > MAX_NODES:
        raise Refused("the kernel would grow too large")
    may_be_many = sum(len(loop.reads) + len(loop.writes) for loop in loops) * 4 > max_arguments
    if may_be_many and len(set().union(*map(arguments, loops))) > max_arguments:
        raise Refused("the kernel would take too many arguments")


def _check_ties(first: Group, second: Group, ties: Ties) -> None:
    if ties.waits:
        ours, theirs = ([member.loop for member in group.members] for group in (first, second))
        if ties.delays(ours, theirs) or ties.delays(theirs, ours):
            raise Refused("one would have to wait for a collective that only the other needs")


class _Graph:
    def __init__(self, operations: list[Operation]) -> None:
        self.vertices = {
            operation: _Vertex(operation, Group.of(operation) if type(operation) is Loop else None, (rank,))
            for rank, operation in enumerate(operations)
        }
        for operation, others in predecessors(operations).items():
            for other in others:
                self.vertices[operation].before[self.vertices[other]] = None
                self.vertices[other].after[self.vertices[operation]] = None
        self._batches = itertools.count(1)

    def between(self, early: _Vertex, late: _Vertex) -> list[_Vertex]:
        """What depends on `early` and is ranked before `late`. Refuses if `late` needs any of that."""
        found: dict[_Vertex, None] = {}
        pending = [early]
        while pending:
            for vertex in pending.pop().after:
                if vertex.rank < late.rank and vertex not in found:
                    if late in vertex.after:
                        raise Refused(f"{vertex.operation.origins[-1].op} must run between them")
                    found[vertex] = None
                    pending.append(vertex)
        return list(found)

    def merge(self, early: _Vertex, late: _Vertex, group: Group, between: list[_Vertex]) -> None:
        batch = next(self._batches)
        for number, vertex in enumerate(sorted(between, key=lambda vertex: vertex.rank)):
            vertex.rank = (*late.rank, -batch, number)  # straight after `late`
        for vertex in early.before:
            del vertex.after[early]
            vertex.after[late] = late.before[vertex] = None
        for vertex in early.after:
            del vertex.before[early]
            if vertex is not late:
                vertex.before[late] = late.after[vertex] = None
        late.group, early.merged_into = group, late


def fuse(schedule: Schedule, context: Context) -> Schedule:
    program, hints, max_arguments = schedule.program, schedule.program.hints, context.options.max_kernel_args
    operations: list[Operation] = []
    for position, operation in enumerate(program.operations):
        with blame("fusion", operation.origins):
            is_loop = type(operation) is Loop
            operations.append(replace(normalize(operation, hints) if is_loop else operation, position=position))  # type: ignore[arg-type]
    graph, ties = _Graph(operations), Ties(operations, context.options.overlap_collectives)
    pairs = _candidates([op for op in operations if type(op) is Loop and traffic(op, hints)], hints)
    refused: dict[tuple[Loop, Loop], tuple[str, Group | None, Group | None]] = {}
    for number in range(ROUNDS):  # a merge can make a refused pair legal
        for pair in pairs:
            early, late = sorted((graph.vertices[loop].root() for loop in pair), key=lambda vertex: vertex.rank)
            last = refused.pop(pair, None)
            if early is late or pair[0].device != pair[1].device:
                continue
            if last and last[1] is early.group and last[2] is late.group:
                refused[pair] = last
                continue
            assert early.group and late.group
            with blame("fusion", pair[0].origins + pair[1].origins):
                try:
                    _check_ties(early.group, late.group, ties)
                    group = joined(early.group, late.group)
                    _check_size(group, max_arguments)
                    if group.broadcasts or group.sums_rows:
                        target = context.target_of(pair[0].device)
                        check_rows(group, (early.group, late.group), hints, target, is_first_round=number == 0)
                    graph.merge(early, late, group, graph.between(early, late))
                except Deferred:
                    refused[pair] = ("", None, None)
                except Refused as reason:
                    refused[pair] = (str(reason), early.group, late.group)
        pairs = list(refused)

    fused: list[Operation] = []
    for vertex in graph.vertices.values():
        if not vertex.merged_into:
            with blame("fusion", vertex.operation.origins):
                fused.append(vertex.group.as_loop() if vertex.group else vertex.operation)
    refusals = (
        Refusal(first.origins[-1], second.origins[-1], reason)
        for (first, second), (reason, _, _) in refused.items()
        if graph.vertices[first].root() is not graph.vertices[second].root()
    )
    program = without_dead_code(program.with_operations(in_order(fused)))
    return Schedule(program, refusals=tuple(dict.fromkeys(refusals)))
