"""What each stage made of one graph."""

import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from fusegen.capture.recurrences.loops import Note
from fusegen.codegen.wrapper import Generated
from fusegen.errors import blame
from fusegen.ir.program import Call, Program
from fusegen.scheduler.cost.counts import traffic
from fusegen.scheduler.plans import Launch, Schedule, Step
from fusegen.scheduler.target import Target


class Resources(NamedTuple):
    """What a kernel takes on a GPU."""

    registers: int  # of each thread
    spilled: int  # bytes of each thread
    shared: int  # bytes of each program

    def __str__(self) -> str:
        return f"{self.registers} registers, {self.spilled} bytes spilled, {self.shared} bytes of shared memory"


def launches_of(step: Step) -> tuple[Launch, ...]:
    return (*(step.if_short or ())[2:], step) if isinstance(step, Launch) else ()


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
    notes: tuple[Note, ...] = ()


@dataclass
class Stages:
    """Filled in as the compiler goes, so a failed compile leaves what it reached."""

    name: str  # of the user's function, with Dynamo's numbers for the frame and the recompile
    role: str  # one of those in capture/passes
    graph: fx.GraphModule
    passes: list[PassRun] = field(default_factory=list)  # those of Dynamo's and the joint graph included
    printer: Callable[["Stages"], str] | None = None  # gives each pass's result
    runs: int = 1  # in one call of the user's function
    program: Program | None = None
    schedule: Schedule | None = None
    target_of: Callable[[torch.device], Target] | None = None
    generated: Generated | None = None
    # Where they were asked for:
    resources: dict[str, Resources] = field(default_factory=dict)  # by kernel
    microseconds: dict[str | Call, float] = field(default_factory=dict)  # by kernel and by call

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[list[Note]]:
        """Around each pass and stage: it blames faults on it, times it, and notes its result."""
        start, notes = time.perf_counter(), list[Note]()
        with blame(name):
            yield notes
        taken = time.perf_counter() - start
        self.passes.append(PassRun(name, taken, self.printer(self) if self.printer else "", tuple(notes)))

    def works(self, steps: Iterable[Step]) -> Iterator[Launch | Call]:
        """What runs in these steps at the example's sizes, without the calls that only support it."""
        assert self.program
        for step in steps:
            if isinstance(step, Launch):
                yield step.at(self.program.hints)
            elif isinstance(step, Call) and step.kind != "support":
                yield step

    def moved(self, steps: Iterable[Step]) -> Counter[str]:
        """Bytes that each kernel moves in these steps."""
        assert self.program and self.generated
        totals = Counter[str]()
        for launch in (work for work in self.works(steps) if isinstance(work, Launch)):
            totals[self.generated.kernel_of[launch]] += sum(traffic(nest, self.program.hints) for nest in launch.nests)
        return totals
