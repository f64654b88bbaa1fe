"""How a load or a store moves through memory as the axes of its tile advance."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from fusegen.ir.expr import Expr, walk
from fusegen.ir.index import Atom, Axis, Div, Index, Loaded, Mod, dot, index_of
from fusegen.ir.sizes import Hints

FAR = 2**30  # elements: the step between places that have nothing to do with each other


class Stride(NamedTuple):
    step: int  # in elements, from one position of the axis to the next
    run: int  # for how many positions that holds
    jump: int = FAR  # from the start of one run to that of the next


def offset_at(index: Index, point: Mapping[Axis, int], hints: Hints) -> int:
    """With every other axis, and every loaded position, at 0."""
    total = hints(index.const) + sum(hints(index.coefficient(axis)) * position for axis, position in point.items())
    for atom, factor in index.terms:
        if isinstance(atom, Div | Mod):
            parts = divmod(offset_at(atom.index, point, hints), max(hints(atom.by), 1))
            total += hints(factor) * parts[isinstance(atom, Mod)]
    return total


def _followed(atom: Atom) -> Index:
    """A position that is computed from one coordinate, as a resize's is, moves much as that does."""
    sources = [node for node in walk([atom.value]) if node.axes and node.indices] if isinstance(atom, Loaded) else []
    is_computed = all(node.op == "index" for node in sources) and len({node.indices[0].terms for node in sources}) == 1
    return sources[0].indices[0] if is_computed else index_of(atom)


@functools.lru_cache(maxsize=1024)  # each step of a binary search depends on all those before it
def stride_of(index: Index, axis: Axis, hints: Hints) -> Stride:
    """A position that a tensor holds may lie anywhere. The innermost of those that are computed advances by one."""
    index = dot([_followed(atom) for atom, _ in index.terms], [c for _, c in index.terms]) if index.values else index
    step, run, moves = 0, max(hints(axis.extent), 1), list[int]()  # a dynamic size may be 0 in the example
    for atom, factor in index.terms:
        if isinstance(atom, Div | Mod) and axis in atom.index.axes:
            inner = stride_of(atom.index, axis, hints)
            run = min(run, inner.run, max(hints(atom.by) // max(abs(inner.step), 1), 1))
            step += inner.step * hints(factor) if isinstance(atom, Mod) else 0
        elif isinstance(atom, Loaded) and axis in atom.value.axes:
            nodes = (node for node in walk([atom.value]) if axis in node.axes)
            sources = [
                (node, stride_of(own, axis, hints)) for node in nodes for own in node.indices if axis in own.axes
            ]
            run = min(run, *(source.run for _, source in sources))
            moving = [node for node, source in sources if source.step]
            is_data = atom.value.op != "segment" and any(
                n.op == "load" and not n.dtype.is_floating_point for n in moving
            )
            moves += [FAR if is_data else hints(factor)] * bool(moving)
        elif atom == axis:
            step += hints(factor)
    jump = offset_at(index, {axis: run}, hints) - offset_at(index, {}, hints)
    is_known = not any(axis in value.axes for value in index.values)
    return Stride(step + (FAR if FAR in moves else min(moves, default=0)), run, abs(jump) if is_known else FAR)


def alignment_of(offset: Index, mask: Expr | None, axis: Axis, length: int, hints: Hints) -> int:
    """In elements: a power of two that divides the start and the length of each run along the axis."""
    bounds = [n.indices[0] for n in walk([mask] if mask else []) if n.op == "negative" and axis in n.axes]
    numbers = [length]
    for part in (part for index in (offset, *bounds) for part in index.parts() if axis in part.axes):
        steps = (step for atom, step in part.terms if step != 1 or axis not in index_of(atom).axes)
        numbers += [part.const, *steps] * (part is offset or part.follows(axis))
        numbers += [atom.by for atom, _ in part.terms if isinstance(atom, Div | Mod) and atom.index.follows(axis)]
    return math.gcd(*map(hints, numbers), 2**30)
