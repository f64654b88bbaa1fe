"""What each stage made of one graph."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from fusegen.codegen.wrapper import Generated
from fusegen.ir.program import Program
from fusegen.scheduler.costs import traffic
from fusegen.scheduler.plans import Choice, Launch, Schedule, Step


class Resources(NamedTuple):
    """What a kernel takes on a GPU."""

    registers: int  # of each thread
    spilled: int  # bytes of each thread
    shared: int  # bytes of each program

    def __str__(self) -> str:
        return f"{self.registers} registers, {self.spilled} bytes spilled, {self.shared} bytes of shared memory"


def launches_of(step: Step) -> tuple[Launch, ...]:
    return (step.at_most, step.beyond) if isinstance(step, Choice) else (step,) if isinstance(step, Launch) else ()


@dataclass
class Stages:
    """Filled in as the compiler goes, so a failed compile leaves what it reached."""

    name: str  # of the user's function, with Dynamo's numbers for the frame and the recompile
    role: str  # "inference", "forward" or "backward"
    graph: fx.GraphModule
    program: Program | None = None
    schedule: Schedule | None = None
    generated: Generated | None = None
    # By kernel, where they were asked for:
    resources: dict[str, Resources] = field(default_factory=dict)
    microseconds: dict[str, float] = field(default_factory=dict)

    def moved(self, steps: Iterable[Step]) -> Counter[str]:
        """Bytes that each kernel moves in these steps, at the example's sizes."""
        assert self.program and self.generated
        hints, totals = self.program.hints, Counter[str]()
        for step in steps:
            if isinstance(step, Choice):
                step = step.at_most if hints(step.size) <= step.limit else step.beyond
            if isinstance(step, Launch):
                totals[self.generated.kernel_of[step]] += sum(traffic(nest, hints) for nest in step.nests)
        return totals
