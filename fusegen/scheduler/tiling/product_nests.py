"""Arranges a loop with dots as a nest: the left operands' axes become its rows, and the right ones' its columns."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from fusegen.ir.expr import WALKED, Expr, atoms_of, node, walk
from fusegen.ir.index import Axis, Div, Mod, index_of, volume
from fusegen.ir.kernel.values import as_load
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.counts import access_bytes
from fusegen.scheduler.kernels.products import fits_a_tile
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.loops.unrolling import divided
from fusegen.scheduler.plans import Layout, Nest
from fusegen.scheduler.target import Gpu, Target
from fusegen.scheduler.tiling.nests import nest_of
from fusegen.scheduler.tiling.ranking import ranked
from fusegen.scheduler.weights.packing import unpacked

Axes = frozenset[Axis]
LEAST_SPLIT_TERMS = 32  # with fewer, a plain sum has far less error than the tensor cores' truncation


def _axes_of(operand: Expr, loop: Loop) -> Axes:
    """Those of the loop on which it depends, other than through a segment."""
    nodes = walk([operand], {n for n in walk([operand]) if n.op == "segment"})
    atoms = (atom for n in nodes for index in n.indices for part in index.parts() for atom, _ in part.terms)
    return frozenset(loop.axes).intersection(atoms)


def _sides(dot: Expr, loop: Loop) -> tuple[Axes, Axes]:
    left, right = (_axes_of(operand, loop) for operand in dot.args[:2])
    return left - right, right - left


def _in_memory_order(axes: Axes, operand: Expr, hints: Hints) -> list[Axis]:
    loads = [n for n in walk([operand]) if n.op == "load"]
    offsets = [load.indices[0] for load in sorted(loads, key=lambda load: -access_bytes(load, hints))]
    return sorted(axes, key=lambda axis: ([-abs(hints(offset.coefficient(axis))) for offset in offsets], -axis.id))


def _in_phases(loop: Loop, hints: Hints) -> Loop:
    """Divides an axis of which a right operand needs only the remainder, as in a strided transpose, or of which the
    operands need only the quotient. The quotient is then a row."""
    operands = loop.outer_dots[0].args[:2]
    for atom in (a for a in atoms_of(walk(operands)) if isinstance(a, Div | Mod) and type(a.by) is int):
        for axis in (axis for axis in loop.outer if axis in atom.index.axes and hints(axis.extent) > hints(atom.by)):
            phased, high, low = divided(loop, axis, hints(atom.by))
            left, right = (_axes_of(operand, phased) for operand in phased.outer_dots[0].args[:2])
            if (low in right and high in left - right) or low not in left | right:
                return _in_phases(normalize(phased, hints), hints)
    return loop


def _is_link(dot: Expr, loop: Loop, has_only_rows: bool) -> bool:
    """A chain runs through left operands. Each tile in it has the rows, and the inner axis of the next dot."""
    (left, right, *bounds), cols = dot.args, dot.axes & loop.dot_axes
    if bounds or left.dtype.itemsize < 2 or any(each.op in ("dot", "reduce") for each in walk([right])):
        return False
    return not cols or (has_only_rows and len(cols) == 1 and cols.isdisjoint(left.axes))


def _is_by_rows(reduction: Expr, loop: Loop) -> bool:
    """Along the loop's columns, or along a whole tile between two dots."""
    (axis, *others) = reduction.combined_axes or [None]
    is_between = axis in loop.dot_axes and not others and loop.is_chain
    return reduction.combined_axes == {*loop.inner} or bool(is_between and axis and fits_a_tile(axis))


def _oriented(loop: Loop, rows: Axes, cols: Axes, hints: Hints) -> Nest | None:
    """The other axes become the batch."""
    batch = frozenset(loop.axes) - rows - cols

    def sides(dot: Expr) -> tuple[Axes, ...]:
        return tuple(side - batch for side in _sides(dot, loop))

    def turn(old: Expr) -> Expr | None:
        if old.op != "dot" or sides(old) not in ((cols, rows), (frozenset(), rows)):
            return None
        return node("dot", old.dtype, (old.args[1], old.args[0], *old.args[2:]), old.indices, old.data)

    loop = loop.rewritten(turn)
    if any(sides(dot) != (rows, cols) or not all(b.axes <= batch for b in dot.args[2:]) for dot in loop.outer_dots):
        return None
    if loop.is_chain and not all(_is_link(dot, loop, sides(dot) == (rows, frozenset())) for dot in loop.dots):
        return None
    left, right = loop.outer_dots[0].args[:2]
    row_axes, col_axes = _in_memory_order(rows, left, hints), _in_memory_order(cols, right, hints)
    layout = Layout.ALONG if loop.inner else Layout.ROWS
    nest = nest_of(loop, row_axes, col_axes, layout, _in_memory_order(batch, left, hints))
    segments = [n for n in nest.nodes if n.op == "segment"]
    if segments and (segments[1:] or batch or [i.terms for i in segments[0].args[1].indices] != [((nest.rows, 1),)]):
        return None
    return None if segments and segments[0].args[1].indices[0].const != 0 else nest


def _orientations(loop: Loop, hints: Hints) -> Iterator[Nest | None]:
    """Only a left operand goes from registers to the tensor cores, so a right one that is computed may change sides.
    Packed weights always do.

    The axes of a reduction become the columns.
    """
    (rows, cols), inner = _sides(first := loop.outer_dots[0], loop), frozenset(loop.inner)
    if not rows or not cols:
        return
    may_turn = inner <= rows and (inner or not as_load(first.args[1]))
    turned = _oriented(loop, cols, inner or rows, hints) if may_turn else None
    if inner <= cols and not (turned and any(n.op == "scaled_field" for n in walk(first.args[1:2]))):
        yield _oriented(loop, rows, inner or cols, hints)
    yield turned


def _with_own_ids(chain: Loop) -> Loop:
    """A chain holds the inner axes of all its dots at once."""
    axes = sorted(chain.dot_axes, key=lambda axis: (axis.id, str(axis.extent)))
    twins = [axis for earlier, axis in itertools.pairwise(axes) if earlier.id == axis.id]
    first_id = max(axes[-1].id, WALKED) + 1
    return chain.rewritten(axes={axis: index_of(Axis(first_id + n, axis.extent)) for n, axis in enumerate(twins)})


def product_nests(loop: Loop, hints: Hints) -> list[Nest]:
    """The ways to arrange the loop. There are none if no kernel has its form."""
    loop = unpacked(normalize(loop, hints))
    loop = _in_phases(_with_own_ids(loop) if loop.is_chain else loop, hints) if loop.dots else loop
    is_by_rows = not loop.has("scan") and all(_is_by_rows(n, loop) for n in loop.nodes if n.op == "reduce")
    return [nest for nest in _orientations(loop, hints) if nest] if loop.dots and is_by_rows else []


def on_tensor_cores(loop: Loop, hints: Hints, target: Target) -> Loop:
    """With its float32 dots in split precision, where the card is known to gain by that."""

    def split(old: Expr) -> Expr | None:
        if old.op != "dot" or old.args[0].dtype is not torch.float32 or old.data != "exact":
            return None
        is_long = hints(volume(old.combined_axes)) >= LEAST_SPLIT_TERMS
        return node("dot", old.dtype, old.args, old.indices, "split") if is_long else None

    return loop.rewritten(split) if isinstance(target, Gpu) and target.has_product_rates else loop


def fastest(nests: Iterable[Nest], hints: Hints, gpu: Gpu) -> Nest | None:
    """With its candidates."""
    timed = (replace(nest, candidates=tuple(ranked(nest, hints, gpu))) for nest in nests)
    return min((nest for nest in timed if nest.candidates), key=lambda n: n.candidates[0].microseconds, default=None)
