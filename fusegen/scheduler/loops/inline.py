"""Inlines pointwise values into their readers, wherever recomputing them beats storing them."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from fusegen.errors import blame
from fusegen.ir.buffers import Buffer, axes_of, coords_of
from fusegen.ir.expr import Expr, divisions_in, substitute
from fusegen.ir.index import MAX_DIVISIONS, volume
from fusegen.ir.program import Call, Loop, Operation, Program
from fusegen.scheduler.cost.counts import buffer_bytes, instructions, loaded_bytes
from fusegen.scheduler.loops.dependencies import in_order, without_dead_code
from fusegen.scheduler.plans import Context, Schedule

MAX_NODES = 320  # of one inlined value, over all the places in one loop that use it
MAX_READS = 24
MAX_SCALAR_NODES = 80
CHEAP = 16  # instructions that are not worth a trip to memory
CHEAP_IN_ALL = 96  # and over all the places where one loop reads a value, such as a window's taps
LARGE_BYTES, FEW = 2**26, 256  # of a buffer, and how many times smaller a few of its elements are
REPEATS = 1.5  # evaluations for each element, beyond which a value counts as recomputed


@dataclass
class _Uses:
    """How a buffer's value would be used if everything between it and the stored values were inlined."""

    evaluations: dict[int, float] = field(default_factory=dict)  # by site: a loop and a path of index maps into it
    roots: set[Operation] = field(default_factory=set)
    must_be_stored: bool = False
    last_position: int = 0
    turns: int = 1  # of a loop over a window, in each of which a site is evaluated again
    is_single: bool = False  # one loop uses it, and would evaluate each element about once


def _find_uses(program: Program) -> dict[Buffer, _Uses]:
    uses: dict[Buffer, _Uses] = defaultdict(_Uses)
    sites: dict[Any, int] = defaultdict(itertools.count().__next__)
    for buffer in program.returned:
        uses[buffer].must_be_stored = True
    for operation in reversed(program.operations):
        for buffer in operation.writes:
            if buffer.previous:
                uses[buffer.previous].must_be_stored = True
        if isinstance(operation, Call) or operation.writes_back:
            for buffer in operation.reads:
                uses[buffer].must_be_stored = True
            continue
        size = max(program.hints(volume(operation.axes)), 1)
        own = uses[operation.writes[0]]
        if operation.inlinable and not own.must_be_stored and len(own.roots) == 1 and len(own.evaluations) <= 16:
            own.is_single = sum(own.evaluations.values()) <= REPEATS * size
        evaluations, roots = (own.evaluations, own.roots) if own.is_single else ({sites[operation]: size}, {operation})
        value = operation.stores[0].args[0]
        is_join = value.op == "where" and value.args[0].op == "negative"  # whose reads need no masks if it is a stack
        for load in operation.loads:
            used = uses[load.buffer]
            used.must_be_stored |= load.op == "load"
            used.roots |= roots
            used.last_position = max(used.last_position, operation.position, own.last_position)
            # A masked read is a part of a join or of a padded tensor, so it is needed only over its own range.
            reach = size if is_join else max(program.hints(volume(load.axes)), 1)
            share = min(1, program.hints(load.buffer.numel) / reach) if load.mask or is_join else 1
            if any(
                index.axes.intersection(operation.inner) and index.axes - {*operation.inner} for index in load.indices
            ):
                used.turns = max(used.turns, program.hints(volume(operation.inner)))
            used.turns = max(used.turns, own.turns if own.is_single else 1)
            is_direct = load.indices == coords_of(load.buffer.shape)
            for site, count in evaluations.items():
                used.evaluations[site if is_direct else sites[site, load.indices]] = count * share
    return uses


def _deadlines(program: Program) -> dict[Buffer, int]:
    """The position at which each buffer is overwritten. Final write-backs do not count: they wait for all readers."""
    followed = {buffer for op in program.operations for buffer in (*op.reads, *(b.previous for b in op.writes))}
    return {
        buffer.previous: operation.position
        for operation in program.operations
        for buffer in operation.writes
        if buffer.previous and (isinstance(operation, Call) or not operation.writes_back or buffer in followed)
    }


def would_hold_memory(loop: Loop, until: int, program: Program) -> bool:
    """True if it takes a little from a large result, which a call could reuse unless the loop runs that late."""
    least = FEW * program.hints(volume(loop.axes))
    large = (b for b in loop.reads if buffer_bytes(b, program.hints) >= LARGE_BYTES and program.hints(b.numel) >= least)
    calls = (op for op in program.operations if loop.position < op.position < until and isinstance(op, Call))
    return not all(map(program.is_visible, large)) and any(calls)


def _is_worth_inlining(loop: Loop, uses: _Uses, program: Program, max_reads: int) -> bool:
    buffer = loop.writes[0]
    if len(loop.reads) > max_reads or divisions_in(loop.nodes) > MAX_DIVISIONS:
        return False
    if buffer.numel == 1:  # recomputing a scalar in each program costs less than a launch
        return len(loop.nodes) <= MAX_SCALAR_NODES
    if would_hold_memory(loop, uses.last_position, program):
        return False
    if uses.is_single:
        return len(loop.nodes) * len(uses.evaluations) <= MAX_NODES
    # Nodes that do not depend on every axis are shared between elements, so they count for less.
    varying = [node for node in loop.nodes[:-1] if len(node.axes) == len(loop.axes)]
    if instructions(varying) + (instructions(loop.nodes[:-1]) - instructions(varying)) / 8 > CHEAP:
        return False
    turns = min(uses.turns, max(sum(uses.evaluations.values()) / max(program.hints(buffer.numel), 1), 1))
    if instructions(varying) * len(uses.evaluations) * turns > CHEAP_IN_ALL * len(uses.roots):
        return False
    read, own = loaded_bytes(loop.loads, program.hints), buffer_bytes(buffer, program.hints)
    if uses.must_be_stored:
        return read < 0.75 * own
    return len(uses.roots) == 1 or read <= 1.1 * own


def _inlined(loop: Loop, values: dict[Buffer, Loop]) -> Loop:
    def is_available(read: Expr) -> bool:
        source = values.get(read.buffer) if read.op == "read" else None
        # A GPU kernel gets CPU values as scalar arguments, so it can read them only at constant offsets.
        return source is not None and (
            source.device == loop.device or not (source.axes or any(i.values for n in source.nodes for i in n.indices))
        )

    def value_at(read: Expr) -> Expr | None:
        if not is_available(read):
            return None
        coords = dict(zip(axes_of(read.buffer.shape), read.indices, strict=True))
        return substitute(values[read.buffer].stores[0].args[0], coords, read.mask)

    sources = [values[read.buffer] for read in loop.loads if is_available(read)]
    if not sources or loop.writes_back:
        return loop
    origins = dict.fromkeys(origin for source in (*sources, loop) for origin in source.origins)
    return loop.rewritten(lambda node: value_at(node) if node.op == "read" else None, origins=tuple(origins))


def inline(schedule: Schedule, context: Context) -> Schedule:
    program = schedule.program
    uses, deadlines = _find_uses(program), _deadlines(program)
    max_reads = min(MAX_READS, max(1, (context.options.max_kernel_args - 1) // 3))
    values: dict[Buffer, Loop] = {}
    operations: list[Operation] = []
    for operation in program.operations:
        if isinstance(operation, Loop):
            with blame("inlining", operation.origins):
                operation = _inlined(operation, values)
            buffer = operation.writes[0]
            sources = (source for read in operation.reads for source in (read, *read.aliases))
            in_time = all(deadlines.get(source, 2**62) > uses[buffer].last_position for source in sources)
            if operation.inlinable and in_time and _is_worth_inlining(operation, uses[buffer], program, max_reads):
                values[buffer] = operation
        operations.append(operation)
    live = without_dead_code(replace(program, operations=tuple(operations)))
    return schedule.with_operations(in_order(live.operations))
