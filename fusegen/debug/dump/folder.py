"""Writes a folder for each graph, with every stage as text and the code that runs."""

import itertools
import operator
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fusegen.codegen.kernels import describe
from fusegen.debug import samples
from fusegen.debug.check.cases import Cases, whole_reference
from fusegen.debug.dump import edits
from fusegen.debug.exchanges import exchanges_of
from fusegen.debug.page.site import write_pages
from fusegen.debug.stages import Stages
from fusegen.ir.kernel.printer import format_kernel
from fusegen.ir.printer import format_operation, format_program
from fusegen.ir.program import Call
from fusegen.lowering.nodes import example_of, hints_of
from fusegen.runtime.loader import CONSTANTS_FILE
from fusegen.scheduler.kernels import kernel_of
from fusegen.scheduler.plans import Allocate, Free, Launch, Step

MAIN = """

if __name__ == "__main__":
    from fusegen.debug import main

    main(__file__)  # compares with eager, and times
"""


def command(folder: str | Path, script: str) -> str:
    return f"python {shlex.quote(os.path.join(folder, script))}"


def _rank() -> str:
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = str(torch.distributed.get_rank()) if is_joined else os.environ.get("RANK", "")
    return f"rank{rank}" if rank.isdecimal() else ""


def new_folder(root: str, stages: Stages, purpose: str = "") -> Path:
    """A folder that was not there before, so nothing is overwritten."""
    (parent := Path(root).expanduser().absolute()).mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^\w.-]", "_", "_".join(filter(None, (stages.name, stages.role, _rank(), purpose))))
    for run in itertools.count(1):
        try:
            (folder := parent / (stem if run == 1 else f"{stem}_run{run}")).mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError


def write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")


def _step_lines(step: Step, names: dict[Launch, str]) -> Iterator[str]:
    if isinstance(step, Allocate):
        yield f"allocate {step.buffer}" + (f" in the memory of {step.reuses}" if step.reuses else "")
    elif isinstance(step, Free):
        yield f"free {', '.join(map(str, step.buffers))}"
    elif isinstance(step, Call):
        yield from format_operation(step)
    else:
        if step.if_short:
            yield "if {} <= {}, in place of the next launch:".format(*step.if_short)
            yield from (f"  {line}" for line in _step_lines(step.if_short[2], names))
        yield f"launch {names.get(step, '')}" + (f"  # {step.note}" if step.note else "")
        for part in step.parts:
            yield f"  {describe(part)}, tiled {part.tiling}"
            yield from (f"    candidate: {taken:.1f} us predicted, {tiling}" for taken, tiling in part.candidates)
            yield from (f"    {line}" for line in format_operation(part.nest))
        for member in step.table.members if step.table else ():
            yield f"  member writing {', '.join(map(str, member.nest.writes))}: {member.programs} programs"


def _schedule_text(stages: Stages) -> str:
    assert stages.schedule
    names = stages.generated.kernel_of if stages.generated else {}
    lines = [line for step in stages.schedule.steps for line in _step_lines(step, names)]
    lines = lines or format_program(stages.schedule.program).splitlines()
    lines += [f"product {origin.node} is {verdict}" for origin, verdict in stages.schedule.verdicts]
    lines += [
        f"collective {start.origins[0].node} is predicted to take {taken:.0f} us, of which {exposed:.0f} us are exposed"
        for start, taken, exposed, *_ in exchanges_of(stages)
    ]
    lines += [f"not fused: {a.node} and {b.node}, because {reason}" for a, b, reason in stages.schedule.refusals]
    return "\n".join(lines) + "\n"


def _kernels_text(names: Mapping[Launch, str]) -> str:
    """The kernel IR of each kernel's parts."""
    launches = {name: launch for launch, name in names.items()}
    parts = ((name, kernel_of(part, launch)) for name, launch in launches.items() for part in launch.parts)
    return "".join("\n  ".join([f"{name}:", *format_kernel(kernel)]) + "\n" for name, kernel in parts)


def _graph_text(module: fx.GraphModule) -> str:
    return module.print_readable(print_output=False, include_stride=True, include_device=True)


def latest_text(stages: Stages) -> str:
    """The furthest form that the graph has reached."""
    if stages.schedule:
        return _schedule_text(stages)
    return format_program(stages.program) if stages.program else _graph_text(stages.graph)


def _pass_files(stages: Stages) -> dict[str, str]:
    """The passes that ran, and the result of each that changed something."""
    lines, files, last = [], {}, ""
    for number, (name, _, result, _) in enumerate(stages.passes):
        path = f"passes/{number:02}_{name.removeprefix('the ').replace(' ', '_')}.txt"
        lines.append(f"{name:24}  {'no change' if result == last else path}\n")
        if result != last:
            files[path] = last = result
    return files | {"passes.txt": "".join(lines)}


def write_stages(folder: Path, stages: Stages) -> None:
    write(folder, _pass_files(stages) | {"graph.txt": _graph_text(stages.graph)})
    if program := stages.program:
        write(folder, {"ir.txt": format_program(program)})
        if tensors := {name: c for name, c in program.constants.items() if isinstance(c, torch.Tensor)}:
            torch.save(tensors, folder / CONSTANTS_FILE)
    if stages.schedule:
        write(folder, {"schedule.txt": _schedule_text(stages)})
    if generated := stages.generated:
        (folder / "kernels").mkdir(exist_ok=True)
        write(folder, {"kernels.txt": text} if (text := _kernels_text(generated.kernel_of)) else {})
        write(folder, {path: text + MAIN * path.endswith(".py") for path, text in generated.files.items()})


def _case_files(stages: Stages) -> dict[str, str]:
    """For each kernel, the smallest case that launches it."""
    cases, files = Cases(stages), {}
    for case in sorted(cases.all(), key=lambda case: len(case.steps)):
        for name in cases.kernels(case):
            if (path := f"cases/{name}.py") not in files:
                files[path] = f"{cases.wrapper(case)}\n\n# The same in eager.\n{cases.reference(case)}"
    return files


class Dump:
    """The graph is written at once, so that even a compile that hangs leaves it."""

    def __init__(self, root: str, stages: Stages) -> None:
        self.stages, self.folder = stages, new_folder(root, stages)
        module = stages.graph
        write(self.folder, {"graph.txt": _graph_text(module)})
        hints, constants = hints_of(module.graph), module.graph.find_nodes(op="get_attr")
        self.constants = [samples.from_value(operator.attrgetter(node.target)(module), True) for node in constants]
        self._save([samples.from_example(example_of(n), hints) for n in module.graph.find_nodes(op="placeholder")])

    def _save(self, inputs: list[Any]) -> None:
        torch.save(inputs + self.constants, self.folder / samples.FILE)

    def record(self, inputs: Sequence[Any]) -> None:
        """Replaces what tracing knew of the inputs by what a call shows."""
        self._save([samples.from_value(value) for value in inputs])

    def write_companions(self, unedited: Mapping[str, str]) -> None:
        """Writes the eager reference, the cases, the manifest of edits and the report."""
        assert self.stages.generated
        files = {edits.MANIFEST: edits.manifest(unedited, self.stages.generated.files)}
        files |= {"eager.py": whole_reference(self.stages)}
        write(self.folder, files | _case_files(self.stages))
        self.write_page()

    def write_page(self) -> None:
        """Again, once the graph has been measured."""
        write_pages(self.folder, self.stages)
