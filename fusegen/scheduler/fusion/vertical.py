"""Vertical fusion: merges loops that share memory, wherever that is legal and pays."""

import itertools
from collections import Counter
from dataclasses import replace

from fusegen.errors import blame
from fusegen.ir.expr import Expr
from fusegen.ir.index import volume
from fusegen.ir.program import Loop, Operation
from fusegen.ir.sizes import Hints
from fusegen.scheduler.collectives.ties import Ties
from fusegen.scheduler.cost.counts import access_bytes, arguments, buffer_bytes, traffic
from fusegen.scheduler.fusion.groups import Group, Refused, joined
from fusegen.scheduler.fusion.payoff import Deferred, RowChecks
from fusegen.scheduler.loops.dependencies import in_order, predecessors, reversed_edges, users_of, without_dead_code
from fusegen.scheduler.loops.guards import rare_operations
from fusegen.scheduler.loops.inline import would_hold_memory
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.plans import Context, Refusal, Schedule

MAX_MEMBERS = 48
MAX_NODES = 1000
NEAREST_READERS = 4
NEAR = 64  # operations; fusing readers that lie further apart keeps a result live for too long
ROUNDS = 5


def _is_epilogue(first: Loop, second: Loop) -> bool:
    """It only finishes a reduction's results. Merged first, it no longer stands between that and their readers."""
    is_pointwise_over_results = bool(first.inner) and not second.inner and volume(second.axes) == volume(first.outer)
    return is_pointwise_over_results and set(second.reads) <= set(first.writes)


def _overlap(first: Expr, second: Expr, hints: Hints) -> bool:
    """False for loads of two chunks of a tensor, which share nothing."""
    (low, high), (other_low, other_high) = first.indices[0].bounds, second.indices[0].bounds
    ends = (low, other_high), (other_low, high)
    return not any(start is not None and end is not None and hints(start) > hints(end) for start, end in ends)


def _candidates(loops: list[Loop], hints: Hints) -> list[tuple[Loop, Loop]]:
    """Producers with their consumers, and each buffer's nearby readers, by the bytes that fusing them saves."""
    writers, readers = users_of(loops)
    loaded = {loop: {load.buffer: load for load in loop.loads} for loop in loops}
    saved = Counter[tuple[Loop, Loop]]()
    for buffer, users in readers.items():
        users = [user for user in users if buffer in loaded[user]]
        pairs = list(itertools.product(writers[buffer], users)) if len(writers[buffer]) <= NEAREST_READERS else []
        whole = [user for user in users if user.axes and len(loaded[user][buffer].axes) == len(user.axes)]
        for number, first in enumerate(whole):
            for second in whole[number + 1 : number + 1 + NEAREST_READERS]:
                grows = sum(buffer_bytes(result, hints) for result in second.writes if not result.previous)
                is_near = second.position - first.position <= NEAR or 4 * grows <= buffer_bytes(buffer, hints)
                if is_near and _overlap(loaded[first][buffer], loaded[second][buffer], hints):
                    pairs.append((first, second))
        for pair in pairs:
            saved[pair] += access_bytes(loaded[pair[1]][buffer], hints)
    return sorted(saved, key=lambda pair: (not _is_epilogue(*pair), -saved[pair], pair[1].position, -pair[0].position))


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
    """A group goes by the name of its last member."""

    def __init__(self, operations: list[Operation]) -> None:
        self.groups = {op: Group.of(op) for op in operations if type(op) is Loop}
        self.name, self.before = {loop: loop for loop in self.groups}, predecessors(operations)
        self.after, self.batches = reversed_edges(self.before), itertools.count(1)
        self.rank: dict[Operation, tuple[int, ...]] = {op: (op.position,) for op in operations}  # a topological order

    def _between(self, early: Loop, late: Loop) -> list[Operation]:
        """What depends on `early` and is ranked before `late`. Refuses if `late` needs any of that."""
        found, pending = dict[Operation, None](), list[Operation]([early])
        while pending:
            for other in (other for other in self.after[pending.pop()] if self.rank[other] < self.rank[late]):
                if late in self.after[other]:
                    raise Refused(f"{other.origins[-1].op} must run between them")
                pending += [other] * (other not in found)
                found[other] = None
        return sorted(found, key=self.rank.__getitem__)

    def merge(self, early: Loop, late: Loop, group: Group) -> None:
        batch = next(self.batches)
        self.rank |= {other: (*self.rank[late], -batch, n) for n, other in enumerate(self._between(early, late))}
        for edges, back in ((self.before, self.after), (self.after, self.before)):
            for other in edges.pop(early):
                del back[other][early]
                if other is not late:
                    back[other][late] = edges[late][other] = None
        self.name |= {member.loop: late for member in self.groups.pop(early).members}
        self.groups[late] = group


def fuse(schedule: Schedule, context: Context) -> Schedule:
    hints, max_arguments = schedule.program.hints, context.options.max_kernel_args
    normal = schedule.with_each_loop("fusion", lambda loop: [normalize(loop, hints)]).program.operations
    operations = [replace(operation, position=position) for position, operation in enumerate(normal)]
    graph, ties = _Graph(operations), Ties(operations, context.options.overlap_collectives)
    pairs = _candidates([loop for loop in graph.groups if traffic(loop, hints)], hints)
    rare = rare_operations(program := schedule.program.with_operations(operations), context.target_of)
    refused: dict[tuple[Loop, Loop], tuple[str, tuple[Group, ...]]] = {}
    rows = RowChecks(hints)
    for number in range(ROUNDS):  # a merge can make a refused pair legal
        for pair in pairs:
            early, late = sorted((graph.name[loop] for loop in pair), key=graph.rank.__getitem__)
            parts = graph.groups[early], graph.groups[late]
            if early is late or early.device != late.device or refused.get(pair, ("", ()))[1] == parts:
                continue
            with blame("fusion", pair[0].origins + pair[1].origins):
                try:
                    if pair[0] in rare and not pair[0].guard:
                        raise Refused("it rarely runs, and its readers should compute it without storing anything")
                    if would_hold_memory(early, late.position, program):
                        raise Refused("a large result would have to be kept for the few elements that it reads")
                    _check_ties(*parts, ties)
                    _check_size(group := joined(*parts), max_arguments)
                    if group.broadcasts or group.sums_rows:
                        rows.check(group, parts, context.target_of(late.device), is_first_round=number == 0)
                    graph.merge(early, late, group)
                except Refused as reason:
                    refused[pair] = str(reason), () if isinstance(reason, Deferred) else parts
        pairs = [pair for pair in refused if graph.name[pair[0]] is not graph.name[pair[1]]]
    kept = schedule.with_operations(graph.before)
    fused = kept.with_each_loop("fusion", lambda loop: [graph.groups[loop].as_loop()]).program.operations
    refusals = (Refusal(pair[0].origins[-1], pair[1].origins[-1], refused[pair][0]) for pair in pairs)
    program = without_dead_code(schedule.program.with_operations(in_order(fused)))
    return Schedule(program, refusals=tuple(dict.fromkeys(refusals)))
