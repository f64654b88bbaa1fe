"""How indices and values differ between the lanes of a CPU's vector."""

import functools
import math
from collections.abc import Sequence

from fusegen.ir.expr import Expr, divisors_of
from fusegen.ir.index import Atom, Axis, Index, Loaded, Mod, index_of
from fusegen.ir.sizes import Size, canon, divides

SHORTEST_RUN = 16


def run_length(nodes: Sequence[Expr], axis: Axis) -> Size | None:
    """A flattened axis is walked in runs of this length, within which its quotients stay the same."""
    found = divisors_of(nodes, axis)
    divisors = [by for by in dict.fromkeys(found) if type(by) is not int or by >= SHORTEST_RUN or by == 8]
    if divisors and all(type(by) is int for by in divisors):
        common = functools.reduce(math.gcd, divisors)
        return common if common >= 8 else min(divisors)
    return max(divisors, key=lambda run: sum(divides(run, by) for by in divisors), default=None)


class Lanes:
    """Lanes take consecutive points of `axis`, and no vector crosses a multiple of `run`."""

    def __init__(self, nodes: Sequence[Expr], axis: Axis, run: Size | None = None) -> None:
        self.axis, self.run = axis, run
        self.varying: set[Expr] = set()
        for node in nodes:
            is_own = any(self.step(index) != 0 for index in node.indices)
            if node.op != "fold" and (is_own or not self.varying.isdisjoint(node.inputs)):
                self.varying.add(node)

    def step(self, index: Index) -> Size | None:
        """From one lane to the next, or None if that is not the same for all."""
        steps = [self.atom_step(atom) for atom, _ in index.terms]
        if None in steps:
            return None
        return canon(sum(c for (_, c), step in zip(index.terms, steps, strict=True) if step))

    def atom_step(self, atom: Atom) -> int | None:
        if isinstance(atom, Axis):
            return int(atom.id == self.axis.id)
        if isinstance(atom, Loaded):
            return None if atom.value in self.varying else 0
        if self.run and atom.index == index_of(self.axis) and divides(self.run, atom.by):
            return int(isinstance(atom, Mod))
        return 0 if self.step(atom.index) == 0 else None
