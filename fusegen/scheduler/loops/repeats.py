"""Stores once what a loop would work out again and again, as a resize does with its weights and its source rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import Expr, load, rebuild, rewrite, store, substitute, walk
from fusegen.ir.index import Axis, Loaded, flatten, index_of, volume
from fusegen.ir.ops import OPS
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.counts import instructions

ROW_REPEATS = 4  # of the work on each source row; no more than these cost less than a trip through memory
LOOKUP_REPEATS = 8
LOAD_COST = 5  # instructions of arithmetic on a coordinate that take a CPU longer than a load
_ARITHMETIC = {*OPS, "const", "scalar", "index", "negative", "cast", "bitcast"}


def _stored(value: Expr, axes: Sequence[Axis], like: Loop, name: str, label: str) -> tuple[Loop, Expr]:
    """A loop that stores the value, and the load that then stands for it."""
    buffer = dense_buffer(name, value.dtype, like.device, [axis.extent for axis in axes], label)
    first = Loop(tuple(axes), (), (store(buffer, flatten(axes), value),), like.origins, like.position, like.fences)
    return first, load(buffer, flatten(axes))


def _may_raise(node: Expr) -> bool:
    return node.op in ("int_div", "int_rem") and (node.args[1].op != "const" or node.args[1].is_const(0))


def with_lookups(loop: Loop, name: str, hints: Hints) -> list[Loop]:
    """Tables for the costly values of one coordinate. Conditions are left out, because later passes analyse them."""
    size, simple = hints(volume(loop.axes)), set[Expr]()
    for node in loop.nodes:
        repeats = len(node.axes) <= 1 and hints(volume(node.axes)) * LOOKUP_REPEATS <= size
        if repeats and node.op in _ARITHMETIC and not _may_raise(node) and simple.issuperset(node.inputs):
            simple.add(node)
    outermost = dict.fromkeys(s for node in loop.nodes if node not in simple for s in node.inputs if s in simple)
    costly = (n for n in outermost if n.axes and n.dtype is not torch.bool and instructions(walk([n])) >= LOAD_COST)
    tables = {value: _stored(value, [*value.axes], loop, f"{name}_{n}", "lookup") for n, value in enumerate(costly)}
    loads = {value: entry for value, (_, entry) in tables.items()}
    return [*(first for first, _ in tables.values()), replace(loop, stores=rewrite(loop.stores, known=loads))]


def _by_source_row(loop: Loop, position: Loaded, axis: Axis, row: Axis) -> dict[Expr, Expr]:
    """The largest computed values that depend on the axis only through the position, each as a function of `row`."""
    found: dict[Expr, Expr] = {}
    for node in loop.nodes:
        if node.op == "load" and (step := node.indices[0].coefficient(position)) != 0:
            general = load(node.buffer, node.indices[0] + (index_of(row) - index_of(position)) * step, node.mask)
        elif not node.indices and any(arg in found for arg in node.args):
            general = rebuild(node, tuple(found.get(arg, arg) for arg in node.args), ())
        else:
            continue
        if axis not in general.axes:
            found[node] = general
    used = {source for node in loop.nodes if node not in found for source in node.inputs}
    return {node: general for node, general in found.items() if node in used and node.op not in ("load", "cast")}


def separated(loop: Loop, name: str, hints: Hints) -> list[Loop] | None:
    """Of a separable gather: a loop that does the work on each source row once, and one that combines those rows."""
    atoms = dict.fromkeys(atom for node in loop.loads for atom, _ in node.indices[0].terms)
    positions = [atom for atom in atoms if isinstance(atom, Loaded) and len(atom.value.axes) == 1]
    if loop.inner or len(positions) < 2:
        return None
    fresh = loop.fresh_id
    uses: dict[Expr, tuple[Expr, Axis, Axis, Loaded]] = {}
    for position in positions:
        (axis,), row = position.value.axes, Axis(fresh, position.extent)
        for node, shared in _by_source_row(loop, position, axis, row).items():
            uses[node] = shared, axis, row, position
    for (shared, axis, row), count in Counter(use[:3] for use in uses.values()).most_common(1):
        if row in shared.axes and count * hints(axis.extent) > ROW_REPEATS * hints(row.extent):
            axes = [own for own in (row if other == axis else other for other in loop.axes) if own in shared.axes]
            first, entry = _stored(shared, axes, loop, name, "rows")
            places = {node: index_of(use[3]) for node, use in uses.items() if use[:3] == (shared, axis, row)}
            loads = {node: substitute(entry, {row: place}) for node, place in places.items()}
            return [first, replace(loop, stores=rewrite(loop.stores, known=loads))]
    return None
