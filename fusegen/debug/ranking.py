"""Where a graph's time goes: to which kernels and calls, and how far each is from what the hardware allows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fusegen.debug.stages import Stages
from fusegen.ir.program import Call, Operation, views_in
from fusegen.ir.sizes import Hints
from fusegen.scheduler.collectives import times as collectives
from fusegen.scheduler.collectives.ties import is_start, is_wait
from fusegen.scheduler.cost.counts import least_microseconds
from fusegen.scheduler.cost.untiled import events_of, least_microseconds_of, library_events, spread_microseconds
from fusegen.scheduler.plans import Launch
from fusegen.scheduler.target import Cpu, Gpu, Target
from fusegen.scheduler.tiling.product_nests import product_nests


@dataclass(frozen=True)
class TimeInfo:
    """A kernel, or the calls of one op at one line and one shape. Figures are for all its runs in one call."""

    name: str
    kind: str  # "kernel", "library" or "fallback"
    region: str
    graph: str
    calls: int
    lines: tuple[tuple[str, int], ...]
    shapes: str  # of a call's tensors
    moved_bytes: int
    predicted: float  # microseconds
    measured: float | None
    floor: float  # what its bytes or its multiply-adds take at the device's peak rate
    bound: str  # which of those two: "bytes" or "arithmetic"

    @property
    def microseconds(self) -> float:
        return self.predicted if self.measured is None else self.measured


def _operations(work: Launch | Call) -> Sequence[Operation]:
    return [nest for nest in work.nests if not nest.is_rare] if isinstance(work, Launch) else [work]


def _target(work: Launch | Call, stages: Stages) -> Target | None:
    assert stages.target_of
    return stages.target_of(work.writes[0].device) if work.writes else None


def _of_call(call: Call, hints: Hints, target: Target) -> float:
    if is_start(call) or is_wait(call):
        return collectives.on_the_link(call, hints, target) if is_start(call) else 0
    if isinstance(target, Gpu) and call.as_loop and (bare := product_nests(call.as_loop, hints)):
        return spread_microseconds(*library_events(bare[0], call.function, call.args, hints, target), target)
    return least_microseconds_of(call, hints, target)


def predicted(work: Launch | Call, stages: Stages) -> float:
    assert stages.program
    hints, target = stages.program.hints, _target(work, stages)
    if target is None or isinstance(work, Call):
        return _of_call(work, hints, target) if target and isinstance(work, Call) else 0
    start, first = least_microseconds(0, target) if isinstance(target, Gpu) else 0, work.parts[0]
    if not _operations(work):
        return start
    if work.steps:
        return hints(work.steps.axis.extent) * sum(part.candidates[0].microseconds for part in work.parts)
    is_ranked = first.candidates and math.isfinite(first.candidates[0].microseconds)
    if is_ranked and (len(work.nests) == 1 or first.nest.multiplies):
        times = [part.candidates[0].microseconds - start * bool(part.tiling.span) for part in work.parts]  # no merge
    else:  # their tilings were ranked for a whole launch of equals
        times = [least_microseconds_of(nest, hints, target) for nest in work.nests]
    return start + sum(max(taken - start, 0) for taken in times)


def _floors(work: Launch | Call, stages: Stages) -> tuple[int, float, float]:
    """Its bytes, the microseconds that those take, and those of its multiply-adds."""
    assert stages.program
    if (target := _target(work, stages)) is None or is_wait(work):
        return 0, 0, 0
    counts = [events_of(operation, stages.program.hints, target) for operation in _operations(work)]
    moved, tensor, plain = (
        sum(each.get(name, 0) for each in counts) for name in ("bytes", "products", "plain_products")
    )
    if isinstance(target, Gpu):
        arithmetic = (tensor / target.tensor_products + plain) / (target.processors * target.cycles_per_microsecond)
    else:
        assert isinstance(target, Cpu)
        arithmetic = (tensor + plain) / target.instructions_per_microsecond
    return int(moved), moved / target.bytes_per_microsecond, arithmetic


def _shapes(call: Call) -> str:
    return " ".join(str(list(view.shape)) for view in views_in(call.args))


def grouped(stages: Stages) -> dict[str, list[Launch | Call]]:
    """By a kernel's name, or a key for equal calls."""
    assert stages.schedule and stages.generated
    groups, keys = defaultdict[str, list[Launch | Call]](list), dict[object, str]()
    for work in stages.works(stages.schedule.steps):
        if isinstance(work, Launch):
            groups[stages.generated.kernel_of[work]].append(work)
        else:
            key = work.kind, work.name, _shapes(work), *work.origins[0][2:4]
            groups[keys.setdefault(key, f"call-{len(keys)}")].append(work)
    return dict(groups)


def times_of(stages: Stages) -> dict[str, TimeInfo]:
    """With the keys of `grouped`."""
    found = {}
    for key, works in grouped(stages).items():
        call = works[0] if isinstance(works[0], Call) else None
        measured = [stages.microseconds.get(work) for work in works if isinstance(work, Call)]
        measured = measured or [stages.microseconds.get(key)]
        floors = zip(*(_floors(work, stages) for work in works), strict=True)
        moved, by_bytes, by_arithmetic = (sum(each) * stages.runs for each in floors)
        found[key] = TimeInfo(
            call.name.removesuffix(".default") if call else key,
            call.kind if call else "kernel",
            stages.name,
            stages.role,
            len(works) * stages.runs,
            tuple(sorted({(o.file, o.line) for work in works for o in work.origins if o.file})),
            _shapes(call) if call else "",
            moved,
            sum(predicted(work, stages) for work in works) * stages.runs,
            None if None in measured else sum(filter(None, measured)) * stages.runs,
            max(by_bytes, by_arithmetic),
            "arithmetic" if by_arithmetic > by_bytes else "bytes",
        )
    return found
