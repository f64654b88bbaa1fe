"""Why each kernel or call of a graph is apart from those that it shares memory with, and what a user could try."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusegen.codegen.kernels import short_op
from fusegen.debug.ranking import predicted
from fusegen.debug.stages import Stages, places
from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, Operation, Origin
from fusegen.lowering.nodes import is_users
from fusegen.scheduler.plans import Launch, Refusal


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
    kernels: tuple[str, str]  # of the first op, and of the second. A call stands here by its op
    advice: str  # empty if the user can do nothing about it
    microseconds: tuple[float, float] = (0, 0)  # predicted, for one run of each

    def __str__(self) -> str:
        first, second = (
            f"{short_op(origin)} ({places([origin[2:4]])})" if origin.file else short_op(origin)
            for origin in (self.first, self.second)
        )
        return f"{first} and {second} stay apart, because {self.reason}. {self.advice}".rstrip()


Step = Launch | Call
_SPLIT_LABELS = ("partial", "total", "running")


def _advice(reason: str, flows: bool, fallbacks: Iterable[str]) -> str:
    if fallback := next((op for op in fallbacks if reason.startswith(f"{op} must")), None):
        return f"Replace {fallback}, which is a fallback, with ops that fusegen generates."
    return next((each.advice for each in REMEDIES if each.phrase in reason and (flows or not each.needs_flow)), "")


def _multiplies(step: Step) -> bool:
    return bool(step.as_loop) if isinstance(step, Call) else step.nests[0].multiplies


class _Boundaries:
    def __init__(self, stages: Stages) -> None:
        assert stages.program and stages.schedule
        self.stages, self.program, self.schedule = stages, stages.program, stages.schedule
        self.steps = [*stages.works(stages.schedule.steps)]
        self.verdicts, self.prices = dict(self.schedule.verdicts), dict(self.schedule.stored)
        self.makers = {b.name: op.origins[-1] for op in self.program.operations for b in op.writes}
        self.users: dict[str, list[Operation]] = defaultdict(list)
        for operation in self.program.operations:
            for buffer in operation.reads:
                self.users[buffer.name].append(operation)
        self.passed: dict[tuple[Step, Step], Buffer] = {}  # the first buffer that goes from one step to the other
        writers: dict[Buffer, list[Step]] = defaultdict(list)
        for step in self.steps:
            for buffer in step.reads:
                for writer in (each for each in writers[buffer] if Launch in (type(each), type(step))):
                    self.passed.setdefault((writer, step), buffer)
            for buffer in step.writes:
                writers[buffer].append(step)

    def _launches_by_origin(self) -> dict[Origin, list[Launch]]:
        """Several kernels may compute one op. The one that stores its result comes first."""
        found: dict[Origin, list[Launch]] = defaultdict(list)
        for launch in (step for step in self.steps if isinstance(step, Launch)):
            for nest in launch.nests:
                made = {self.makers.get(buffer.name) for buffer in nest.writes}
                for origin in nest.origins:
                    found[origin].insert(0 if origin in made else len(found[origin]), launch)
        return found

    def refused(self) -> Iterator[tuple[Step, Step, Refusal]]:
        """The merges that fusion has turned down, unless a later pass has brought the two together."""
        launches = self._launches_by_origin()
        for refusal in (each for each in self.schedule.refusals if launches[each.first] and launches[each.second]):
            early, others = launches[refusal.first][0], launches[refusal.second]
            late = next((launch for launch in others if (early, launch) in self.passed), others[0])
            if late is not early:
                yield early, late, refusal

    def ops_at(self, early: Step, late: Step) -> tuple[Origin, Origin]:
        """The op that made the buffer which passes between them, and the one that reads it."""
        name, own = self.passed[early, late].name, set(late.origins)
        maker = self.makers[name] if self.makers.get(name) in early.origins else early.origins[-1]
        readers = list(self.users[name])
        for reader in readers:  # an op may end in a loop that only passes its result on, and that the second took in
            if reader.origins[-1] == maker:
                readers += [user for buffer in reader.writes for user in self.users[buffer.name]]
            elif reader.origins[-1] in own:
                return maker, reader.origins[-1]
        return maker, late.origins[0]

    def _of_call(self, call: Call) -> str:
        name, verdict = call.name.removesuffix(".default"), self.verdicts.get(call.origins[0], "")
        if call.kind == "fallback":
            return f"{name} is a fallback, and runs in ATen as it is"
        if not call.as_loop:
            return f"{name} is a library call that no generated kernel can replace"
        return "" if " us" in verdict else f"the product stays in the library: {verdict.partition(': ')[2]}"

    def reason(self, early: Step, late: Step) -> str:
        """For a result that fusion was not asked about."""
        buffer = self.passed[early, late]
        nests = [nest for step in (early, late) if isinstance(step, Launch) for nest in step.nests]
        reasons = {
            self.prices.get(buffer, ""): True,
            **{self._of_call(step): True for step in (early, late) if isinstance(step, Call)},
            "the first is split between programs to fill the device, and the second merges what they find": (
                buffer.name not in self.makers and buffer.label in _SPLIT_LABELS
            ),
            "attention's kernels take in only the ops between its two products": any(nest.walks for nest in nests),
            "the first prepares values that are cheaper to store than to work out again": buffer.name
            not in self.makers,
            "the second overwrites memory, or the first does, so the result must be complete": buffer.previous,
            "both multiply matrices, and no kernel feeds one product into the next": all(
                map(_multiplies, (early, late))
            ),
            "the second does not take the product's result tile by tile": _multiplies(early),
            "the result is returned, or saved for the backward pass, so it is stored anyway": (
                _multiplies(late) and self.program.is_visible(buffer)
            ),
            "the product needs the whole result, which a reduction must finish or other steps read": _multiplies(late),
            "the second needs elements that other programs of the first compute": True,
        }
        return next(reason for reason, holds in reasons.items() if reason and holds)


def boundaries_of(stages: Stages) -> list[tuple[Step, Step, RefusalInfo]]:
    """One for each reason that keeps two steps apart, however many of their ops it concerns. One is a kernel."""
    assert stages.generated
    graph, names, times = (
        _Boundaries(stages),
        stages.generated.kernel_of,
        functools.cache(lambda s: predicted(s, stages)),
    )
    fallbacks = {step.origins[-1].op for step in graph.steps if isinstance(step, Call) and step.kind == "fallback"}
    found: dict[tuple[Step, Step, str], tuple[Origin, Origin]] = {}
    for early, late, (first, second, reason) in graph.refused():
        found.setdefault(
            (early, late, reason), graph.ops_at(early, late) if (early, late) in graph.passed else (first, second)
        )
    explained = {key[:2] for key in found}
    found |= {(*pair, graph.reason(*pair)): graph.ops_at(*pair) for pair in graph.passed if pair not in explained}
    boundaries = []
    for (early, late, reason), (first, second) in found.items():
        advice = _advice(reason, stages.role != "backward" and (early, late) in graph.passed, fallbacks)
        advice *= is_users(first.file) or is_users(second.file)
        one, other = (s.name.removesuffix(".default") if isinstance(s, Call) else names[s] for s in (early, late))
        refusal = RefusalInfo(first, second, reason, stages.role, (one, other), advice, (times(early), times(late)))
        boundaries.append((early, late, refusal))
    return boundaries


def actionable(refusals: Sequence[RefusalInfo]) -> list[tuple[RefusalInfo, int]]:
    """Those with advice. Equal layers give equal refusals, so each comes once, with its count."""
    alike = defaultdict(list)
    for refusal in refusals:
        if refusal.advice:
            alike[refusal.graph, str(refusal)].append(refusal)
    return [(some[0], len(some)) for some in alike.values()]
