"""The report that `fusegen.explain` returns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fusegen.codegen.kernels import short_op
from fusegen.debug.stages import Stages
from fusegen.ir.program import Call
from fusegen.scheduler.plans import Choice, Launch


@dataclass(frozen=True)
class KernelInfo:
    name: str
    source: str = field(repr=False)
    graph: str
    launches: int  # in one call of its graph
    strategy: str
    ops: tuple[str, ...]


@dataclass(frozen=True)
class CallInfo:
    op: str
    graph: str
    file: str
    line: int

    def __str__(self) -> str:
        return self.op

    __repr__ = __str__


@dataclass(frozen=True)
class Report:
    kernels: list[KernelInfo]
    library_calls: list[CallInfo]
    fallbacks: list[CallInfo]
    result: Any = field(repr=False)  # what the function returned

    def __str__(self) -> str:
        rows = [("graph", "kind", "name", "calls", "what")]
        rows += [
            (k.graph, "kernel", k.name, str(k.launches), f"{k.strategy}: {', '.join(k.ops)}") for k in self.kernels
        ]
        for kind, calls in (("library", self.library_calls), ("fallback", self.fallbacks)):
            counts = Counter((call.graph, call.op) for call in calls)
            rows += [(graph, kind, op, str(count), "") for (graph, op), count in counts.items()]
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        lines = ["  ".join([*map(str.ljust, row, widths), row[4]]).rstrip() for row in rows]
        totals = (
            f"{len(self.kernels)} kernels, {len(self.library_calls)} library calls, {len(self.fallbacks)} fallbacks"
        )
        return "\n".join([*lines, totals])


def summarize(graphs: Sequence[Stages], result: Any) -> Report:
    report = Report([], [], [], result)
    for stages in graphs:
        assert stages.schedule and stages.generated
        launches: dict[str, list[Launch]] = {}
        for step in stages.schedule.steps:
            if isinstance(step, Call) and step.kind != "support":
                calls = report.library_calls if step.kind == "library" else report.fallbacks
                calls.append(CallInfo(step.name, stages.role, step.origins[0].file, step.origins[0].line))
            elif isinstance(step, Launch | Choice):
                for launch in (step.at_most, step.beyond) if isinstance(step, Choice) else (step,):
                    launches.setdefault(stages.generated.kernel_of[launch], []).append(launch)
        for name, (first, *others) in launches.items():
            strategy = " + ".join(dict.fromkeys(part.strategy for part in first.parts))
            if len(first.nests) > 1:
                strategy += f", {'table' if first.table else 'partition'} of {len(first.nests)}"
            source = stages.generated.files[stages.generated.path_of[name]]
            ops = tuple(dict.fromkeys(map(short_op, first.origins)))
            report.kernels.append(KernelInfo(name, source, stages.role, 1 + len(others), strategy, ops))
    return report
