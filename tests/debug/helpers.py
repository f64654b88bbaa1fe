"""Small programs, and the things that a user does with a dump."""

import inspect
import re
import runpy
import sys
from unittest import mock

import torch


def two_kernels(x, weight):
    hidden = torch.relu(x + 1.5)
    mixed = hidden @ weight
    return (mixed * 2.5).softmax(-1)


def arguments(device):
    return torch.randn(8, 16, device=device), torch.randn(16, 16, device=device) / 8


def compiled(fn, dynamic=None, **options):
    torch._dynamo.reset()
    return torch.compile(fn, backend="fusegen", dynamic=dynamic, options=options)


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return first + next(number for number, line in enumerate(lines) if text in line)


def only(paths):
    (path,) = paths
    return path


def plant(root, old, new):
    """Edits the number `old` in the code of the kernel that has it, and returns the file."""
    pattern = re.compile(rf"(?m)^(\s+[^#/\s].*){re.escape(old)}")
    file = only(path for path in root.glob("*/kernels/*") if pattern.search(path.read_text()))
    file.write_text(pattern.sub(rf"\g<1>{new}", file.read_text()))
    return file


def run_script(path, *args):
    """Its exit status. In this process, because importing torch takes seconds."""
    with mock.patch.object(sys, "argv", [str(path), *args]):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            return stop.code
    return 0


def run_everything(folder):
    """The statuses of the wrapper, and of each kernel alone."""
    kernels = sorted(folder.glob("kernels/*"))
    scripts = [(path,) if path.suffix == ".py" else (folder / "wrapper.py", path.stem) for path in kernels]
    return {run_script(*script) for script in [(folder / "wrapper.py",), *scripts]}
