"""Prints a launch only if no earlier one had the same kernel, as those of equal layers do."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from fusegen.codegen.kernels import Draw, Printed
from fusegen.scheduler.plans import Launch
from fusegen.scheduler.structure import structure_of

_IN_STRUCTURE = {"parts", "nest", "stores"}
_NOT_PRINTED = {"origins", "position", "fences", "candidates", "note", "if_short"}


def _settings(plan: Any) -> Hashable:
    names = (field.name for field in dataclasses.fields(plan))
    return tuple(getattr(plan, name) for name in names if name not in _IN_STRUCTURE and name not in _NOT_PRINTED)


def _key_and_arguments(launch: Launch) -> tuple[Hashable, list[Any]]:
    """With the arguments in which launches of that key may differ."""
    key, buffers = structure_of(launch.nests)
    nodes = [node for nest in launch.nests for node in nest.nodes]
    draws = [Draw(node.args[1].data) for node in nodes if node.op == "random"]
    constants = (arg for node in nodes if node.op != "random" for arg in node.inputs if arg.op == "const")
    settings = (_settings(plan) for plan in (launch, *launch.parts, *launch.nests))
    return (key, *map(draws.index, draws), *constants, *settings), [*buffers, *draws]


class Repeats:
    def __init__(self, print_kernel: Callable[[Launch], Printed]) -> None:
        self.print_kernel, self.earlier = print_kernel, dict[Hashable, tuple[Printed, list[Any]]]()

    def printed(self, launch: Launch) -> Printed:
        reads_host = any(buffer.device != nest.device for nest in launch.nests for buffer in nest.reads)
        if launch.table or launch.steps or reads_host:  # each has arguments of other kinds
            return self.print_kernel(launch)
        key, own = _key_and_arguments(launch)
        if key not in self.earlier:
            self.earlier[key] = self.print_kernel(launch), own
        printed, theirs = self.earlier[key]
        renamed = {(type(old), old): new for old, new in zip(theirs, own, strict=True)}
        return printed._replace(arguments=tuple(renamed.get((type(each), each), each) for each in printed.arguments))
