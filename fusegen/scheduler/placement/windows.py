"""Unroll-and-jam for a dot over a window: neighbouring results then share the tiles of their left operands.

A convolution loads its input again for each tap, which bounds it when it has few columns. Each result here is a sum of
dots, one for each of the window's outer taps. A strided transpose also loses the taps that its phases would mask.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fusegen.ir.expr import Expr, atoms_of, divisors_of, load, walk
from fusegen.ir.index import Axis, Div, Index, Mod, index_of, volume
from fusegen.ir.kernel.values import as_load
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints, exact_quotient
from fusegen.scheduler.cost.counts import SECTOR_BYTES
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.loops.unrolling import can_unroll, divided, dot_in_parts, unrolled
from fusegen.scheduler.plans import Nest

MOST_DOTS, MOST_SUMS = 27, 8  # in one kernel
MOST_COLUMNS = 256  # of all the sums together, which must fit in the registers
FACTORS, THIN = (2, 4), 32  # neighbours to a point, and the most columns with which a plain convolution gains by them
LOADS_LEFT = 0.8  # the share of its left operands' elements that it may still load


def _in_runs(length: int, dot: Expr) -> Expr | None:
    return dot_in_parts(dot, volume(dot.combined_axes) // length, is_interleaved=False) if dot.op == "dot" else None


def _with_shared_loads(loop: Loop) -> Loop:
    """Loads of one place become one, which is made wherever any of them is."""
    alike = defaultdict[tuple[object, Index], list[Expr]](list)
    for each in (node for node in walk(arg for dot in loop.dots for arg in dot.args) if node.op == "load"):
        alike[each.buffer, each.indices[0]].append(each)
    shared: dict[Expr, Expr] = {}
    for first, *others in alike.values():
        masks = [each.mask for each in (first, *others) if each.mask]
        mask = functools.reduce(operator.or_, masks) if len(masks) > len(others) else None
        shared |= dict.fromkeys((first, *others), load(first.buffer, first.indices[0], mask))
    return loop.rewritten(shared.get)


def _run_lengths(left: Expr, inner: Axis, loop: Loop) -> list[int]:
    """For each of the window's dimensions, from the outermost on: how much of the inner axis one tap takes."""
    lengths = {n for n in (*divisors_of(walk([left]), inner), inner.extent) if type(n) is int}
    # Without padding, the innermost taps and the channels are one run of memory.
    steps = (left.indices[0].coefficient(axis) for axis in loop.axes)
    lengths.update(step for step in steps if type(step) is int and 0 < step < min(lengths))
    is_long = (n for n in lengths if n * left.dtype.itemsize >= SECTOR_BYTES and inner.extent % n == 0)
    return sorted((n for n in is_long if n != inner.extent), reverse=True)


def _phases(loop: Loop, hints: Hints) -> list[Axis]:
    """The axes that choose the right operand's taps, from the outermost on."""
    left, right = loop.dots[0].args
    nodes = walk([right])
    indices = [atom.index for atom in atoms_of(nodes) if isinstance(atom, Div | Mod)]
    indices += [node.indices[0] for node in nodes if node.op == "negative"]
    choosing = {axis for index in indices for axis in index.axes & left.axes}
    short = (axis for axis in loop.outer if axis in choosing and type(axis.extent) is int and axis.extent <= MOST_SUMS)
    return sorted(short, key=lambda axis: -max(hints(s.indices[0].coefficient(axis)) for s in loop.stores))


def _jammed(loop: Loop, axes: Sequence[Axis]) -> Loop:
    return functools.reduce(lambda each, axis: unrolled(each, axis, axis.extent), axes, loop)


def _neighbours(loop: Loop, left: Expr, length: int, hints: Hints) -> Iterator[Loop]:
    """Each point takes several results along the axis that moves the window as its outermost taps do."""
    (inner,), offset = loop.dots[0].combined_axes, left.indices[0]
    tap = offset.substitute({inner: index_of(length)}) - offset.substitute({inner: index_of(0)})
    taps = {axis: exact_quotient(offset.coefficient(axis), tap.const) for axis in loop.outer if tap.const != 0}
    for axis in (axis for axis, count in taps.items() if type(count) is int and 0 < count < inner.extent // length):
        for factor in (factor for factor in FACTORS if hints(axis.extent) >= 4 * factor):
            whole, _, low = divided(loop, axis, factor)
            yield _jammed(whole, [low])


def _left_elements(loop: Loop, hints: Hints) -> int:
    lefts = {as_load(dot.args[0]) for dot in loop.dots}
    return len(lefts) * hints(volume((*loop.axes, *loop.dot_axes)))


def sharing_windows(product: Nest, hints: Hints) -> Iterator[Loop]:
    """The forms of a product that load clearly less."""
    cols = hints(product.cols.extent)
    left, (inner, *others) = as_load(product.dots[0].args[0]), product.dot_axes
    is_plain = all(as_load(arg) and not dot.args[2:] for dot in product.dots for arg in dot.args)
    is_plain &= not (others or any(buffer.previous for buffer in product.writes))
    if not (left and is_plain and type(inner.extent) is int and can_unroll(product)) or 2 * cols > MOST_COLUMNS:
        return
    right = (as_load(product.dots[0].args[1]) or left).indices[0]
    if not (left.indices[0].is_contiguous_along(inner) and any(map(right.is_contiguous_along, (inner, product.cols)))):
        return  # no pipeline would take its tiles
    loop = normalize(product.plain(), hints)
    left, phases = as_load(loop.dots[0].args[0]) or left, _phases(loop, hints)
    for number, length in enumerate(_run_lengths(left, inner, loop)):
        if phases or loop.dots[1:]:
            forms = [_jammed(loop, phases[: number + 1])]
        else:
            forms = [*_neighbours(loop, left, length, hints)] if number == 0 and cols <= THIN else []
        for form in (f for f in forms if len(f.dots) <= min(MOST_SUMS, MOST_COLUMNS // cols)):
            form = _with_shared_loads(form.rewritten(functools.partial(_in_runs, length)))
            if len(form.dots) <= MOST_DOTS and _left_elements(form, hints) <= LOADS_LEFT * _left_elements(loop, hints):
                yield form
