"""The facts about compiled graphs that `fusegen.explain` returns and a dump's page shows."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusegen.codegen.kernels import short_op
from fusegen.debug.ranking import TimeInfo, times_of
from fusegen.debug.refusals import RefusalInfo, actionable, boundaries_of
from fusegen.debug.stages import PassRun, Resources, Stages, launches_of, places
from fusegen.debug.timing import bandwidth_share
from fusegen.ir.program import Call
from fusegen.lowering.nodes import line_in
from fusegen.scheduler.plans import Launch


@dataclass(frozen=True)
class KernelInfo:
    name: str
    source: str = field(repr=False)
    graph: str
    launches: int  # in one call of its graph
    strategy: str
    ops: tuple[str, ...]
    lines: tuple[tuple[str, int], ...]  # the user's files and lines that it computes
    moved_bytes: int  # by all of its launches, and so is the time
    microseconds: float | None = None
    bandwidth_share: float | None = None
    resources: Resources | None = None
    region: str = ""  # the module or function that was compiled, as a dump names it


@dataclass(frozen=True)
class CallInfo:
    op: str
    graph: str
    file: str
    line: int
    region: str = ""

    def __str__(self) -> str:
        return self.op

    __repr__ = __str__


@dataclass(frozen=True)
class LoopInfo:
    file: str
    line: int
    verdict: str
    region: str = ""

    def __str__(self) -> str:
        return f"{places([(self.file, self.line)])}: {self.verdict}"


def _table(rows: Sequence[dict[str, str]]) -> list[str]:
    heads = "region graph kind name calls share predicted measured floor bandwidth registers lines what".split()
    shown = [head for head in heads if any(row.get(head) for row in rows)]
    if len({row["region"] for row in rows}) == 1:
        shown = [head for head in shown if head != "region"]
    cells = [shown, *([row.get(head, "") for head in shown] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells] if rows else []


def _row(time: TimeInfo, total: float, kernel: KernelInfo | None) -> dict[str, str]:
    row = {"region": time.region, "graph": time.graph, "kind": time.kind, "name": time.name, "calls": str(time.calls)}
    row |= {"share": f"{time.microseconds / total:.0%}", "predicted": f"{time.predicted:.1f} us"}
    row |= {"floor": f"{time.floor:.1f} us ({time.bound})", "lines": places(time.lines), "what": time.shapes}
    if time.measured is not None:
        row["measured"] = f"{time.measured:.1f} us"
    if kernel and kernel.bandwidth_share is not None:
        row["bandwidth"] = f"{kernel.bandwidth_share:.0%}"
    if kernel and (used := kernel.resources):
        row["registers"] = f"{used.registers}" + f" (spills {used.spilled} bytes)" * bool(used.spilled)
    return row | ({"what": f"{kernel.strategy}: {', '.join(kernel.ops)}"} if kernel else {})


@dataclass
class Report:
    """It grows as graphs are compiled."""

    kernels: list[KernelInfo] = field(default_factory=list)
    library_calls: list[CallInfo] = field(default_factory=list)
    fallbacks: list[CallInfo] = field(default_factory=list)
    refusals: list[RefusalInfo] = field(default_factory=list)
    loops: list[LoopInfo] = field(default_factory=list)
    result: Any = field(default=None, repr=False)  # what the function returned
    pass_seconds: dict[str, float] = field(default_factory=dict, repr=False)  # compile time, over all the graphs
    _runs: set[PassRun] = field(default_factory=set, repr=False)
    # By the id of a graph's stages: its places in `kernels` and in `_times`.
    _starts: dict[int, tuple[int, int]] = field(default_factory=dict, repr=False)
    _times: list[Iterable[TimeInfo]] = field(default_factory=list, repr=False)  # for each graph

    @property
    def ranking(self) -> list[TimeInfo]:
        """Kernels and calls, the slowest first: as measured, or else as predicted."""
        return sorted((each for own in self._times for each in own), key=lambda t: -t.microseconds)

    def add(self, stages: Stages) -> None:
        assert stages.schedule
        self._starts[id(stages)] = len(self.kernels), len(self._times)
        self._times.append([*times_of(stages).values()])
        self.kernels += _kernels(stages)
        self.refusals += (refusal for *_, refusal in boundaries_of(stages))
        for step in stages.schedule.steps:
            if isinstance(step, Call) and step.kind != "support":
                calls = self.library_calls if step.kind == "library" else self.fallbacks
                calls.append(CallInfo(step.name, stages.role, *step.origins[0][2:4], stages.name))
        # A forward and a backward graph both list the passes that ran before they were partitioned.
        for run in (run for run in stages.passes if run not in self._runs):
            self.pass_seconds[run.name] = self.pass_seconds.get(run.name, 0) + run.seconds
            self.loops += (LoopInfo(*line_in(note.stack_trace)[:2], note.text, stages.name) for note in run.notes)
        self._runs.update(stages.passes)

    def add_times(self, stages: Stages) -> None:
        """Of a graph that was added earlier, and has since been measured."""
        kernels, (start, number) = list(_kernels(stages)), self._starts[id(stages)]
        self.kernels[start : start + len(kernels)] = kernels
        self._times[number] = [*times_of(stages).values()]

    def kernels_at(self, line: int, file: str = "") -> list[KernelInfo]:
        """The kernels that compute a line of the user's. `file` is the end of its path."""
        return [k for k in self.kernels if any(n == line and path.endswith(file) for path, n in k.lines)]

    def __str__(self) -> str:
        ranking, kernels = self.ranking, {(k.region, k.graph, k.name): k for k in self.kernels}
        total = sum(each.microseconds for each in ranking) or 1
        lines = _table([_row(each, total, kernels.get((each.region, each.graph, each.name))) for each in ranking])
        if refusals := actionable(self.refusals):
            lines += ["", "Not fused:"]
            for refusal, count in refusals:
                text = f"{refusal.graph}: {refusal}" + f" ({count} times)" * (count > 1)
                lines += textwrap.wrap(text, 120, initial_indent="  ", subsequent_indent="    ")
            lines.append("")
        if self.loops:
            lines += [*[""] * (not refusals), "Loops:", *(f"  {loop}" for loop in self.loops), ""]
        totals = f"{len(self.kernels)} kernels, {len(self.library_calls)} library calls, "
        return "\n".join([*lines, f"{totals}{len(self.fallbacks)} fallbacks"])


def launches_by_kernel(stages: Stages) -> dict[str, list[Launch]]:
    assert stages.schedule and stages.generated
    found = defaultdict(list)
    for step in stages.schedule.steps:
        for launch in launches_of(step):
            found[stages.generated.kernel_of[launch]].append(launch)
    return found


def _kernels(stages: Stages) -> Iterable[KernelInfo]:
    assert stages.schedule and stages.generated
    moved = stages.moved(stages.schedule.steps)
    for name, launches in launches_by_kernel(stages).items():
        first, taken = launches[0], stages.microseconds.get(name)
        strategy = " + ".join(dict.fromkeys(part.strategy for part in first.parts))
        if first.steps:
            strategy += f", in each of {first.steps.axis.extent} steps"
        elif len(first.nests) > 1:
            strategy += f", {'table' if first.table else 'partition'} of {len(first.nests)}"
        yield KernelInfo(
            name,
            stages.generated.files[stages.generated.path_of[name]],
            stages.role,
            len(launches),
            strategy,
            tuple(dict.fromkeys(map(short_op, first.origins))),
            tuple(sorted({(o.file, o.line) for launch in launches for o in launch.origins if o.file})),
            moved[name],
            taken,
            taken and bandwidth_share(moved[name], taken, first.parts[0].nest.device),
            stages.resources.get(name),
            stages.name,
        )


def summarize(graphs: Sequence[Stages], result: Any = None) -> Report:
    report = Report(result=result)
    for stages in graphs:
        report.add(stages)
    return report
