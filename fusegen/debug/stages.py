"""What each stage made of one graph."""

import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from fusegen.codegen.wrapper import Generated
from fusegen.errors import blame
from fusegen.ir.program import Program
from fusegen.scheduler.cost.counts import traffic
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


def places(lines: Iterable[tuple[str, int]], most: int = 6) -> str:
    """Such as "model.py:12,14 loss.py:3"."""
    by_file, known = defaultdict(list), sorted({place for place in lines if place[0]})
    for file, line in known[:most]:
        by_file[os.path.basename(file)].append(str(line))
    return " ".join(f"{file}:{','.join(numbers)}" for file, numbers in by_file.items()) + ",..." * (len(known) > most)


class PassRun(NamedTuple):
    name: str
    seconds: float
    result: str  # the graph or the schedule after it, if a dump is wanted


@dataclass
class Stages:
    """Filled in as the compiler goes, so a failed compile leaves what it reached."""

    name: str  # of the user's function, with Dynamo's numbers for the frame and the recompile
    role: str  # one of those in capture/passes
    graph: fx.GraphModule
    passes: list[PassRun] = field(default_factory=list)  # those of Dynamo's and the joint graph included
    printer: Callable[["Stages"], str] | None = None  # gives each pass's result
    program: Program | None = None
    schedule: Schedule | None = None
    generated: Generated | None = None
    # By kernel, where they were asked for:
    resources: dict[str, Resources] = field(default_factory=dict)
    microseconds: dict[str, float] = field(default_factory=dict)

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Around each pass and stage: it blames faults on it, times it, and notes its result."""
        start = time.perf_counter()
        with blame(name):
            yield
        self.passes.append(PassRun(name, time.perf_counter() - start, self.printer(self) if self.printer else ""))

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
