"""Compares a random program with eager, and shrinks it if they differ."""

import os
import warnings
from dataclasses import replace
from unittest import mock

import torch

from tests.compare import assert_same, observe


def _failure(program, device, backend):
    torch._dynamo.reset()
    options = dict(program.options)
    if os.environ.get("FUSEGEN_CPU_TARGET") == "cpp":
        options["cpu_target"] = "cpp"
    settings = {"options": options} if backend == "fusegen" else {}
    compiled = torch.compile(program.function(), backend=backend, dynamic=program.dynamic, fullgraph=True, **settings)
    for growth in (0, 4) if program.dynamic else (0,):
        try:
            want = observe(program.function(), program.arguments(device, growth))
        except Exception:
            continue  # shrinking or growing has made it invalid
        try:
            assert_same(observe(compiled, program.arguments(device, growth)), want)
        except Exception as error:
            return f"{type(error).__name__}: {str(error).strip()[:400]}"
    return None


def failure(program, device):
    """How fusegen differs from eager, unless tracing alone differs too."""
    backwards = {
        "FUSEGEN_TEST_REVERSE_PROGRAMS": "1" * (len(program.lines) % 2)
    }  # races show in one order or the other
    no_cache = torch._functorch.config.patch(enable_autograd_cache=False)
    with warnings.catch_warnings(), mock.patch.dict(os.environ, backwards), no_cache:
        warnings.simplefilter("ignore")
        found = _failure(program, device, "fusegen")
        return found if found and not _failure(program, device, "aot_eager") else None


def _smaller(program):
    for name in program.outputs if len(program.outputs) > 1 else ():
        yield replace(program, outputs=tuple(other for other in program.outputs if other != name))
    for line in reversed(program.lines):
        name, lines = line.partition(" ")[0], tuple(other for other in program.lines if other != line)
        outputs = tuple(other for other in program.outputs if other != name) or tuple(
            x.partition(" ")[0] for x in lines[-1:]
        )
        yield replace(program, lines=lines, outputs=outputs)
    if program.dynamic:
        yield replace(program, dynamic=False)


def shrink(program, device):
    while (smaller := next((other for other in _smaller(program) if failure(other, device)), None)) is not None:
        program = smaller
    return program


def describe(program, device):
    settings = f"inputs {program.inputs}\ndynamic={program.dynamic}, options {dict(program.options)}"
    return f"{settings}\n{program.source}{failure(program, device)}"
