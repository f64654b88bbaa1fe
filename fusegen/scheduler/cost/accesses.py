"""How a load or a store moves through memory as the axes of its tile advance."""

import functools
import math
from typing import NamedTuple

from fusegen.ir.expr import Expr, walk
from fusegen.ir.index import Axis, Div, Index, Loaded, Mod, index_of
from fusegen.ir.sizes import Hints


class Stride(NamedTuple):
    step: int  # in elements, from one position of the axis to the next
    run: int  # for how many positions that holds


@functools.lru_cache(maxsize=1024)  # each step of a binary search depends on all those before it
def stride_of(index: Index, axis: Axis, hints: Hints) -> Stride:
    """The innermost loaded position is taken to advance by one."""
    step, run, loaded = 0, max(hints(axis.extent), 1), list[int]()  # a dynamic size may be 0 in the example
    for atom, factor in index.terms:
        if isinstance(atom, Div | Mod) and axis in atom.index.axes:
            inner = stride_of(atom.index, axis, hints)
            run = min(run, inner.run, max(hints(atom.by) // max(abs(inner.step), 1), 1))
            step += inner.step * hints(factor) if isinstance(atom, Mod) else 0
        elif isinstance(atom, Loaded) and axis in atom.value.axes:
            sources = [stride_of(i, axis, hints) for n in walk([atom.value]) for i in n.indices if axis in i.axes]
            run = min(run, *(source.run for source in sources))
            loaded += [hints(factor)] * any(source.step for source in sources)
        elif atom == axis:
            step += hints(factor)
    return Stride(step + min(loaded, default=0), run)


def alignment_of(offset: Index, mask: Expr | None, axis: Axis, length: int, hints: Hints) -> int:
    """In elements: a power of two that divides the start and the length of each run along the axis."""
    bounds = [n.indices[0] for n in walk([mask] if mask else []) if n.op == "negative" and axis in n.axes]
    numbers = [length]
    for part in (part for index in (offset, *bounds) for part in index.parts() if axis in part.axes):
        numbers += [part.const, *(step for atom, step in part.terms if step != 1 or axis not in index_of(atom).axes)]
        numbers += [atom.by for atom, _ in part.terms if isinstance(atom, Div | Mod) and axis in atom.index.axes]
    return math.gcd(*map(hints, numbers), 2**30)
