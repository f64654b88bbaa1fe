"""Prints how a wrapper's numbers follow from its inputs: its sizes, and those that may change under one CUDA graph."""

from collections.abc import Iterator
from typing import Any

from fusegen.codegen.kernels import InMemory
from fusegen.codegen.text import Lines, Names, python_of
from fusegen.ir.buffers import Buffer, View
from fusegen.ir.program import Loop, Path, Program
from fusegen.ir.sizes import canon, symbols_in
from fusegen.scheduler.plans import Schedule


def follow(name: str, path: Path) -> str:
    for step in path:
        name += f".{step[0]}({', '.join(map(python_of, step[1:]))})" if isinstance(step, tuple) else f"[{step!r}]"
    return name


def binding_lines(program: Program) -> Iterator[str]:
    """Statements that work out the size symbols from the inputs."""
    for symbol, name, path, size in program.bindings:
        source = follow(name, path)
        if size != symbol:
            slope, rest = canon(size.diff(symbol)), canon(size.subs(symbol, 0))
            source = f"({source} - ({python_of(rest)})) // ({python_of(slope)})"
        yield f"{symbol} = {source}"


def _value(number: Any) -> str:
    return f"{number.buffer.storage.name}.item()" if isinstance(number, View) else python_of(number)


class FreeNumbers:
    """Gathers each use that a wrapper makes of its free inputs, for the function that a replay calls in its place."""

    def __init__(self, schedule: Schedule, names: Names) -> None:
        self.program, self.free, self.names = schedule.program, schedule.free, names
        self.loaded: dict[InMemory, str] = {}
        self.recorded: dict[Any, None] = {}

    def _varies(self, thing: Any) -> bool:
        return bool(self.free) and not self.free.isdisjoint(symbols_in([thing]))

    def note_recorded(self, size: Any) -> None:
        """The size goes into a call, a grid or a kernel's variant."""
        if self._varies(size):
            self.recorded[size] = None

    def name_of(self, argument: InMemory) -> str:
        if argument not in self.loaded:
            self.loaded[argument] = self.names.fresh("number")
        return self.loaded[argument]

    def _is_free(self, value: Any) -> bool:
        if isinstance(value, Buffer):
            return value in self.free
        return self._varies(value) and symbols_in([value]) <= self.free

    def function(self) -> list[str]:
        """Once the steps have been printed."""
        if not (self.free or self.loaded):
            return []
        program, lines = self.program, Lines()
        needed = {name for _, name, _, _ in program.bindings}
        needed |= {each.number.buffer.storage.name for each in self.loaded if isinstance(each.number, View)}
        fields = {
            "inputs=[": [str(n) for n, given in enumerate(program.inputs) if self._is_free(given.value)],
            "loaded=[": [f"({_value(each.number)}, {each.dtype})" for each in self.loaded],
            "recorded=[": list(map(python_of, self.recorded)),
            "returned={": [f"{n}: {python_of(each)}" for n, each in enumerate(program.outputs) if self._varies(each)],
        }
        with lines.block("def numbers_of(args):"):
            lines.add(*(f"{given.name} = args[{n}]" for n, given in enumerate(program.inputs) if given.name in needed))
            lines.add(*binding_lines(program))
            with lines.block("return runtime.Numbers("):
                for head, items in fields.items():
                    if items:
                        lines.add_call(head, items, "]," if head.endswith("[") else "},")
                if self.loaded:
                    device = next(op.device for op in program.operations if isinstance(op, Loop))
                    lines.add(f"device={str(device)!r},")
            lines.add(")")
        return [*lines.lines, "", ""]
