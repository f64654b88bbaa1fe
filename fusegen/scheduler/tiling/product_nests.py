"""Arranges a loop with dots as a nest: the left operands' axes become its rows, and the right ones' its columns."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fusegen.ir.expr import Expr, node, walk
from fusegen.ir.index import Axis, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.counts import access_bytes, is_plain_product
from fusegen.scheduler.loops.normal_form import normalize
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


def _oriented(loop: Loop, rows: Axes, cols: Axes, hints: Hints) -> Nest | None:
    def turn(old: Expr) -> Expr | None:
        if old.op != "dot" or _sides(old, loop) != (cols, rows):
            return None
        return node("dot", old.dtype, (old.args[1], old.args[0], *old.args[2:]), old.indices, old.data)

    loop, batch = loop.rewritten(turn), frozenset(loop.axes) - rows - cols
    if any(_sides(dot, loop) != (rows, cols) or not all(b.axes <= batch for b in dot.args[2:]) for dot in loop.dots):
        return None
    left, right = loop.dots[0].args[:2]
    row_axes, col_axes = _in_memory_order(rows, left, hints), _in_memory_order(cols, right, hints)
    layout = Layout.ALONG if loop.inner else Layout.ROWS
    nest = nest_of(loop, row_axes, col_axes, layout, _in_memory_order(batch, left, hints))
    segments = [n for n in nest.nodes if n.op == "segment"]
    if segments and (segments[1:] or batch or [i.terms for i in segments[0].args[1].indices] != [((nest.rows, 1),)]):
        return None
    return None if segments and segments[0].args[1].indices[0].const != 0 else nest


def _orientations(loop: Loop, hints: Hints) -> Iterator[Nest | None]:
    """Only a left operand goes from registers to the tensor cores, so a right one that is computed may change sides."""
    rows, cols = _sides(first := loop.dots[0], loop)
    if not rows or not cols:
        return
    if not loop.inner or set(loop.inner) == cols:
        yield _oriented(loop, rows, cols, hints)
    if set(loop.inner) == rows or (not loop.inner and first.args[1].op != "load"):
        yield _oriented(loop, cols, rows, hints)


def product_nests(loop: Loop, hints: Hints) -> list[Nest]:
    """The ways to arrange the loop. There are none if no kernel has its form."""
    loop = unpacked(normalize(loop, hints))
    is_by_rows = not loop.has("scan") and all(n.combined_axes == {*loop.inner} for n in loop.nodes if n.op == "reduce")
    return [nest for nest in _orientations(loop, hints) if nest] if loop.dots and is_by_rows else []


def on_tensor_cores(loop: Loop, hints: Hints, target: Target) -> Loop:
    """With its float32 dots in split precision, where the card is known to gain by that."""

    def split(old: Expr) -> Expr | None:
        if old.op != "dot" or not is_plain_product(old.args[0].dtype, old.data):
            return None
        is_long = hints(volume(old.combined_axes)) >= LEAST_SPLIT_TERMS
        return node("dot", old.dtype, old.args, old.indices, "split") if is_long else None

    return loop.rewritten(split) if isinstance(target, Gpu) and target.has_product_rates else loop


def fastest(nests: Iterable[Nest], hints: Hints, gpu: Gpu) -> Nest | None:
    """With its candidates."""
    timed = (replace(nest, candidates=tuple(ranked(nest, hints, gpu))) for nest in nests)
    return min((nest for nest in timed if nest.candidates), key=lambda n: n.candidates[0].microseconds, default=None)
