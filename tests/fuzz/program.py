"""A drawn program as data: sizes, the expressions that make its inputs, and lines of Python."""

import ast
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tests.fuzz import vocabulary


class Size(NamedTuple):
    name: str
    value: int
    least: int = 1  # to which it may shrink
    growth: int = 0  # in the second call of a dynamic program


class Line(NamedTuple):
    name: str
    code: str
    reference: str | None = (
        None  # what eager runs, if the code has no float64 form or eager's answer is not the right one
    )


@dataclass(frozen=True)
class Program:
    sizes: tuple[Size, ...]
    inputs: tuple[Line, ...]
    lines: tuple[Line, ...]
    outputs: tuple[str, ...]
    dynamic: bool = False
    options: tuple = ()
    dtype: torch.dtype | None = None  # that the lines call WORK. With none, the arithmetic is exact
    trains: bool = False

    def source(self, is_reference=False):
        body = [f"{line.name} = {(is_reference and line.reference) or line.code}" for line in self.lines]
        head = f"def fn({', '.join(given.name for given in self.inputs)}):\n"
        return head + "".join(f"    {line}\n" for line in [*body, f"return [{', '.join(self.outputs)}]"])

    def scope(self, device, is_grown=False, dtype=None):
        """The globals. In float64, WIDE is float64 too."""
        work = dtype or self.dtype
        wide = torch.float64 if work is torch.float64 else torch.float32
        sizes = {size.name: size.value + size.growth * is_grown for size in self.sizes}
        words = {name: thing for name, thing in vars(vocabulary).items() if not name.startswith("_")}
        return {**words, **sizes, "WORK": work, "WIDE": wide, "DEVICE": device}

    def function(self, device="cpu", is_grown=False, dtype=None, is_reference=False):
        exec(self.source(is_reference), scope := self.scope(device, is_grown, dtype))
        return scope["fn"]

    def arguments(self, device, is_grown=False):
        """Each has a seed of its own, so that it stays the same while the program shrinks."""
        scope = self.scope(device, is_grown)
        for given in self.inputs:
            torch.manual_seed(zlib.crc32(given.name.encode()))
            with torch.device(device):
                scope[given.name] = eval(given.code, scope)
        return [scope[given.name] for given in self.inputs]

    def __str__(self):
        sizes = [
            f"{size.name} = {size.value}" + f"  # then {size.value + size.growth}" * self.grows(size)
            for size in self.sizes
        ]
        settings = f"# WORK = {self.dtype}, dynamic={self.dynamic}, trains={self.trains}, options={dict(self.options)}"
        return "\n".join([settings, *sizes, *(f"{given.name} = {given.code}" for given in self.inputs), self.source()])

    def grows(self, size):
        return bool(self.dynamic and size.growth)

    def pruned(self):
        """Without the lines, inputs and sizes that nothing needs. A line that writes in place is needed."""
        needed, kept = set(self.outputs), set()
        for line in reversed((*self.inputs, *self.lines)):
            if line.name in needed or (line in self.lines and "_(" in line.code):
                kept.add(line.name)
                needed.update(*(_names_in(text) for text in (line.code, line.reference) if text))
        inputs, lines = (tuple(line for line in some if line.name in kept) for some in (self.inputs, self.lines))
        return replace(
            self, sizes=tuple(size for size in self.sizes if size.name in needed), inputs=inputs, lines=lines
        )


def _names_in(text):
    return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
