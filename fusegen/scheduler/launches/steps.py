"""Runs all the steps of a loop in one launch. Its programs share each nest, and then wait for each other."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr, node
from fusegen.ir.program import Call, Program, Steps
from fusegen.scheduler.cost.untiled import least_microseconds_of
from fusegen.scheduler.fusion.horizontal import launch_of, tile
from fusegen.scheduler.plans import Context, Launch, Nest, Part, Schedule
from fusegen.scheduler.target import GROUP_WARPS, Gpu, Target
from fusegen.scheduler.weights.packing import unpacks


def _inside_a_kernel(target: Target) -> Gpu:
    """All nests have the same warps. The copy engine would not see what the step before has stored."""
    assert isinstance(target, Gpu)
    narrow = replace(target, max_warps=min(GROUP_WARPS, target.max_warps), max_product_warps=GROUP_WARPS)
    start = min(target.meeting_cycles, target.launch_cycles)
    return replace(narrow, has_descriptors=False, launch_cycles=start, overlapped_cycles=0)


def _can_meet(target: Target) -> bool:
    """Only NVIDIA's driver is asked to keep all programs resident, without which they could wait for ever."""
    return isinstance(target, Gpu) and (target.card is None or target.card.backend == "cuda")


def _microseconds(nest: Nest, program: Program, target: Target) -> float:
    return nest.candidates[0].microseconds if nest.candidates else least_microseconds_of(nest, program.hints, target)


def plan_step(
    step: Program, context: Context, passes: Sequence[Callable[[Schedule, Context], Schedule]]
) -> Program | None:
    """As nests. None if it needs a call, or is so long that the host keeps up with its launches."""
    if not _can_meet(target := context.target_of(step.operations[0].writes[0].device)):
        return None
    gpu, schedule = _inside_a_kernel(target), Schedule(step)
    for run in passes:
        schedule = run(schedule, Context(context.options, lambda _: gpu, has_library=False))
    nests = [each for each in schedule.program.operations if isinstance(each, Nest)]
    if len(nests) < len(schedule.program.operations) or any(nest.sorts or unpacks(nest) for nest in nests):
        return None
    taken = sum(_microseconds(nest, step, gpu) for nest in nests) * gpu.cycles_per_microsecond
    return schedule.program if taken <= gpu.host_cycles * len(nests) else None


def _storages(buffers: Iterable[Buffer]) -> set[Buffer]:
    return {buffer.storage for buffer in buffers}


def _waits(nests: Sequence[Nest]) -> frozenset[int]:
    """After the last nest, and before each that touches what another has written since, or the other way round."""
    found, read, written = {len(nests) - 1}, set[Buffer](), set[Buffer]()
    for number, nest in enumerate(nests):
        if written & _storages((*nest.reads, *nest.writes)) or read & _storages(nest.writes):
            found.add(number - 1)
            read, written = set(), set()
        read, written = read | _storages(nest.reads), written | _storages(nest.writes)
    return frozenset(found)


def _in_its_place(part: Part, call: Call, steps: Steps) -> Part:
    def moved(old: Expr) -> Expr | None:
        if old.op not in ("load", "store"):
            return None
        buffer, start = steps.places[old.buffer.storage]
        data = (buffer, old.data[1]) if old.op == "store" else buffer.previous if buffer in call.mutates else buffer
        return node(old.op, old.dtype, old.args, (old.indices[0] + start, *old.indices[1:]), data)

    origins = tuple(origin._replace(node=call.origins[0].node) for origin in part.nest.origins)
    return replace(part, nest=part.nest.rewritten(moved, origins=origins))


def _launch(call: Call, steps: Steps, context: Context) -> Launch:
    gpu = _inside_a_kernel(context.target_of(steps.arrivals.device))
    nests = [nest for nest in steps.program.operations if isinstance(nest, Nest)]
    parts = [_in_its_place(tile(nest, steps.program.hints, gpu), call, steps) for nest in nests]
    parts = [part.resized(warps=max(each.tiling.warps for each in parts)) for part in parts]
    note = f"its {len(parts)} parts run in turn, in each of {steps.axis.extent} steps"
    return launch_of(parts, [part.nest for part in parts], gpu, steps=steps, waits_after=_waits(nests), note=note)


def launch_steps(schedule: Schedule, context: Context) -> Schedule:
    works = (_launch(s, s.steps, context) if isinstance(s, Call) and s.steps else s for s in schedule.steps)
    return replace(schedule, steps=tuple(works))
