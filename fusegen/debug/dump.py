"""Writes a folder for each graph, with every stage as text and the code that runs."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from fusegen.codegen.kernels import describe
from fusegen.debug.stages import Stages
from fusegen.ir.printer import format_operation, format_program
from fusegen.ir.program import Call
from fusegen.runtime.folder import CONSTANTS_FILE
from fusegen.scheduler.plans import Allocate, Choice, Free, Launch, Step


def _new_folder(root: Path, wish: str) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^\w.-]", "_", wish, flags=re.ASCII)
    for run in itertools.count(1):
        try:
            (folder := root / (stem if run == 1 else f"{stem}_run{run}")).mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError


def _step_lines(step: Step, kernel_of: dict[Launch, str]) -> Iterator[str]:
    if isinstance(step, Allocate):
        yield f"allocate {step.buffer}" + (f" in the memory of {step.reuses}" if step.reuses else "")
    elif isinstance(step, Free):
        yield f"free {', '.join(map(str, step.buffers))}"
    elif isinstance(step, Call):
        yield from format_operation(step)
    elif isinstance(step, Choice):
        for condition, launch in ((f"if {step.size} <= {step.limit}:", step.at_most), ("else:", step.beyond)):
            yield condition
            yield from (f"  {line}" for line in _step_lines(launch, kernel_of))
    else:
        yield f"launch {kernel_of.get(step, '')}" + (f"  # {step.note}" if step.note else "")
        for part in step.parts:
            yield f"  {describe(part)}, in blocks of {part.row_block} x {part.col_block} with {part.warps} warps"
            yield from (f"    {line}" for line in format_operation(part.nest))
        for member in step.table.members if step.table else ():
            yield f"  member writing {', '.join(map(str, member.nest.writes))}: {member.programs} programs"


def _schedule_text(stages: Stages) -> str:
    assert stages.schedule
    kernel_of = stages.generated.kernel_of if stages.generated else {}
    lines = [line for step in stages.schedule.steps for line in _step_lines(step, kernel_of)]
    lines += [f"not fused: {a.node} and {b.node}, because {reason}" for a, b, reason in stages.schedule.refusals]
    return "\n".join(lines) + "\n"


class Dump:
    def __init__(self, root: str | None, stages: Stages) -> None:
        self.stages = stages
        self.folder = root and str(_new_folder(Path(root).expanduser(), f"{stages.name}_{stages.role}"))

    def write(self) -> None:
        if not self.folder:
            return
        stages, folder = self.stages, Path(self.folder)
        files = {"graph.txt": stages.graph.print_readable(print_output=False, include_stride=True, include_device=True)}
        if stages.program:
            files["ir.txt"] = format_program(stages.program)
            if tensors := {name: c for name, c in stages.program.constants.items() if isinstance(c, torch.Tensor)}:
                with torch._subclasses.fake_tensor.unset_fake_temporarily():
                    torch.save(tensors, folder / CONSTANTS_FILE)
        if stages.schedule:
            files["schedule.txt"] = _schedule_text(stages)
        if stages.generated:
            files |= stages.generated.files
        (folder / "kernels").mkdir(exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
