"""Decides which nests to split, and gives each program its share."""

from collections.abc import Sequence
from dataclasses import replace

from fusegen.errors import blame
from fusegen.ir.program import Loop, Operation, Program
from fusegen.ir.sizes import Hints, Size, canon, ceil_quotient, larger, next_power_of_2
from fusegen.scheduler.fusion.templates import pattern_of
from fusegen.scheduler.loops.dependencies import in_order, predecessors
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.plans import Context, Nest, Schedule
from fusegen.scheduler.target import Cpu, Gpu, Target
from fusegen.scheduler.tiling import cpu_reductions
from fusegen.scheduler.tiling.nests import usual_nest
from fusegen.scheduler.tiling.ranking import ranked, span_step
from fusegen.scheduler.tiling.split import Workspace, split, split_axis, with_own_origins

FAMILY = 4  # this many independent reductions of one structure are divided alike, so that they can share launches


def span_of(nest: Nest, hints: Hints) -> tuple[Size, int]:
    """Of its first candidate: each program's share, and the number of chunks, which stays as a dynamic size changes."""
    tiling, axis = nest.candidates[0].tiling, split_axis(nest)
    assert axis
    count, step = max(-(-hints(axis.extent) // tiling.span), 1), span_step(nest, tiling)
    grown = canon(larger(ceil_quotient(axis.extent, count * step), 1) * step)
    return tiling.span if type(axis.extent) is int else grown, count


def split_as_ranked(nest: Nest, name: str, hints: Hints) -> list[Loop]:
    if not nest.candidates[0].tiling.span:
        return [nest]
    span, count = span_of(nest, hints)
    return split(nest, span, Workspace(name, nest.device), count)


def _split(nests: Sequence[Nest], name: str, hints: Hints, target: Target) -> list[list[Loop]]:
    """The steps of each nest. They have one structure, and share their partial states' buffers."""
    largest = max(nests, key=lambda nest: hints(nest.cols.extent))
    if isinstance(target, Cpu):
        span = cpu_reductions.span_of(nests, largest, hints, target)
    else:
        assert isinstance(target, Gpu)
        copies = next_power_of_2(sum(hints(nest.cols.extent) for nest in nests) // max(hints(largest.cols.extent), 1))
        may_hold = (type(largest.cols.extent) is int and not nests[1:]) or largest.column_sums
        settings = {} if may_hold else {"is_looped": True}
        candidates = largest.candidates or tuple(ranked(largest, hints, target, copies, **settings))
        if span := candidates[0].tiling.span:
            nests = [replace(nest, candidates=candidates) for nest in nests]
            if not nests[1:]:
                return [split_as_ranked(nests[0], name, hints)]
    if not span:
        return [[nest] for nest in nests]
    size = canon(sum(replace(nest, col_span=span).col_chunks.extent for nest in nests)) if nests[1:] else None
    workspace = Workspace(name, largest.device, size)
    return [split(nest, span, workspace) for nest in nests]


def _families(program: Program) -> list[list[Nest]]:
    """Reductions of one structure at one depth of the graph, which therefore do not depend on each other."""
    depths: dict[Operation, int] = {}
    levels: dict[int, list[Nest]] = {}
    for operation, before in predecessors(program.operations).items():
        depths[operation] = 1 + max((depths[other] for other in before), default=0)
        if isinstance(operation, Nest) and not operation.walks and split_axis(operation):
            levels.setdefault(depths[operation], []).append(operation)
    families: list[list[Nest]] = []
    for level in levels.values():
        alike: dict[object, list[Nest]] = {}
        for nest in level:
            is_plain = len(level) >= FAMILY and nest.rows.extent == 1 and not (nest.has("scan") or nest.dots)
            alike.setdefault((pattern_of(nest).key, nest.fences) if is_plain else nest, []).append(nest)
        for nests in alike.values():
            families += [nests] if len(nests) >= FAMILY else [[nest] for nest in nests]
    return families


def split_reductions(schedule: Schedule, context: Context) -> Schedule:
    program, hints = schedule.program, schedule.program.hints
    steps: dict[Operation, list[Loop]] = {}
    for number, nests in enumerate(_families(program)):
        with blame("tiling", nests[0].origins):
            found = _split(nests, f"_partial_{number}", hints, context.target_of(nests[0].device))
            for nest, loops in zip(nests, found, strict=True):
                own = [loop if isinstance(loop, Nest) else usual_nest(normalize(loop, hints), hints) for loop in loops]
                steps[nest] = with_own_origins(own, program.combining)
    operations = [step for operation in program.operations for step in steps.get(operation, [operation])]
    return schedule.with_operations(in_order(operations))
