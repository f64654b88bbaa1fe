"""The refused fusions of a graph as its user sees them: between which kernels, and with what to try."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusegen.codegen.kernels import short_op
from fusegen.debug.stages import Stages, launches_of, places
from fusegen.ir.program import Call, Origin
from fusegen.lowering.nodes import is_users
from fusegen.scheduler.plans import Launch


class Remedy(NamedTuple):
    phrase: str  # of the scheduler's reason
    advice: str
    needs_flow: bool = False  # it is about the user's own code between a result and its reader


_REORDER = "Move the transpose, slice or indexing between them to before the first."
_NOT_IN_PLACE = "Write into a new tensor, not in place."
# Other reasons leave nothing to try: a product lies between the two, or two kernels are faster than one.
REMEDIES = (
    Remedy("too many arguments", "Raise the option max_kernel_args."),
    Remedy("known only at the call", "Make the reduced sizes static, or flatten them into one dimension."),
    Remedy("needs other elements of the result", _REORDER, needs_flow=True),
    Remedy("in orders that cannot be matched", _REORDER, needs_flow=True),
    Remedy("overwrites what the other wrote", _NOT_IN_PLACE, needs_flow=True),
    Remedy("may read through a view", _NOT_IN_PLACE),
    Remedy("still reads other elements", _NOT_IN_PLACE),
)


@dataclass(frozen=True)
class RefusalInfo:
    """Two ops that share memory, and why they do not share a kernel."""

    first: Origin
    second: Origin
    reason: str
    graph: str
    kernels: tuple[str, str]  # of the first op, and of the second
    advice: str  # empty if the user can do nothing about it

    def __str__(self) -> str:
        first, second = (
            f"{short_op(origin)} ({places([origin[2:4]])})" if origin.file else short_op(origin)
            for origin in (self.first, self.second)
        )
        return f"{first} and {second} stay apart, because {self.reason}. {self.advice}".rstrip()


def _feeds(first: Launch, second: Launch) -> bool:
    return not {b.storage for b in first.writes}.isdisjoint(b.storage for b in second.reads)


def _launches_by_origin(stages: Stages) -> dict[Origin, list[Launch]]:
    """Several kernels may compute one op. The one that stores its result comes first."""
    assert stages.program and stages.schedule
    made = {(origin, b.name) for op in stages.program.operations for origin in op.origins for b in op.writes}
    found: dict[Origin, list[Launch]] = defaultdict(list)
    for launch in (launch for step in stages.schedule.steps for launch in launches_of(step)[:1]):
        for nest in launch.nests:
            for origin in nest.origins:
                stores = any((origin, buffer.name) in made for buffer in nest.writes)
                found[origin].insert(0 if stores else len(found[origin]), launch)
    return found


def _advice(reason: str, flows: bool, fallbacks: Iterable[str]) -> str:
    if fallback := next((op for op in fallbacks if reason.startswith(f"{op} ")), None):
        return f"Replace {fallback}, which is a fallback, with ops that fusegen generates."
    return next((each.advice for each in REMEDIES if each.phrase in reason and (flows or not each.needs_flow)), "")


def _every_refusal(stages: Stages) -> Iterator[tuple[tuple[Launch, Launch], RefusalInfo]]:
    assert stages.schedule and stages.generated
    launches, kernel_of = _launches_by_origin(stages), stages.generated.kernel_of
    calls = (step for step in stages.schedule.steps if isinstance(step, Call))
    fallbacks = {call.origins[-1].op for call in calls if call.kind == "fallback"}
    for first, second, reason in stages.schedule.refusals:
        if not (launches[first] and launches[second]):
            continue
        early = launches[first][0]
        late = next((launch for launch in launches[second] if _feeds(early, launch)), launches[second][0])
        if late is not early:  # else a later pass has brought them together
            advice = _advice(reason, stages.role != "backward" and _feeds(early, late), fallbacks)
            advice *= is_users(first.file) or is_users(second.file)
            kernels = kernel_of[early], kernel_of[late]
            yield (early, late), RefusalInfo(first, second, reason, stages.role, kernels, advice)


def refusals_of(stages: Stages) -> list[RefusalInfo]:
    """One for each reason that keeps two launches apart, however many of their ops it concerns."""
    found: dict[object, RefusalInfo] = {}
    for (early, late), refusal in _every_refusal(stages):
        found.setdefault((id(early), id(late), refusal.reason, refusal.advice), refusal)
    return list(found.values())


def actionable(refusals: Sequence[RefusalInfo]) -> list[tuple[RefusalInfo, int]]:
    """Those with advice. Equal layers give equal refusals, so each comes once, with its count."""
    alike = defaultdict(list)
    for refusal in refusals:
        if refusal.advice:
            alike[refusal.graph, str(refusal)].append(refusal)
    return [(some[0], len(some)) for some in alike.values()]
