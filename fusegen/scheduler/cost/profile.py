"""What a nest does, whatever its tiling: its accesses and its arithmetic, as plain numbers at the example's sizes."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr, walk
from fusegen.ir.index import Axis, Div, Index, Loaded, Mod, index_of
from fusegen.ir.ops import cost_of, special_cost_of
from fusegen.ir.row_passes import passes_before, picked_column
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.counts import access_bytes, buffer_bytes
from fusegen.scheduler.plans import Layout, Nest, Peel
from fusegen.scheduler.weights.packing import unpacking_loads

ROWS, COLS = 0, 1  # positions in the pairs below
CONSTANT_DIVISION, VARIABLE_DIVISION = 3, 20  # instructions: a multiply and two shifts, or an emulated divide
PARTIAL_MOMENTS = "partial moments"  # merging states with counts of their own costs more than adding an element
NEIGHBOURS = 8  # earlier loads among which the nearest is sought


class Access(NamedTuple):
    """A load or a store."""

    is_store: bool
    itemsize: int
    bytes: int  # that it moves to or from memory
    steps: tuple[int | None, int | None]  # elements from one row, and one column, to the next; None if it is the same
    runs: tuple[int, int]  # for how many rows, and columns, those steps hold
    axis: int  # the one with the smallest step
    alignment: int = 1  # elements: a power of two that divides the start and the length of each run on that axis
    is_peelable: bool = False  # peeling the rows aligns it
    is_vectorisable: bool = True
    # Instructions for the quotients and remainders that its address is the first to need: on that axis, and the other.
    divisions: tuple[int, int] = (0, 0)
    passes: int = 1  # over a looped row, in which it is made
    distance: int = 0  # in elements, to the nearest earlier load of the same buffer, whose lines it shares
    atomic_share: float = 0  # if it is an atomic: how often it is made. Of several with masks, about one is
    is_looked_up: bool = False  # each thread makes it for itself, once for each address that it needs


class Work(NamedTuple):
    """Instructions for each element of a tile, for each of its rows, and for each of its columns."""

    element: float = 0
    row: float = 0
    col: float = 0
    special: float = 0  # of those for each element, the ones on the special function units


class Profile(NamedTuple):
    layout: Layout
    extents: tuple[int, int]
    accesses: tuple[Access, ...]
    held: Work = Work()  # if each value is computed once
    looped: Work = Work()  # if each pass computes what it needs
    combiners: tuple[str, ...] = ()  # of the reductions over the columns
    scans: tuple[str, ...] = ()
    column_sums: int = 0
    passes: int = 1
    kept_words: int = 0  # the registers of each element that a held row keeps from one pass for the next
    dependent_loads: int = 1  # the longest chain of loads in which each gives the next one's address
    peel_width: int = 0  # of the vectors that peeling gains, if it does
    copies: int = 1  # how many such nests share the launch
    storing_passes: int = 0  # loads cannot move ahead of stores, so unrolling these passes hides no latency
    loads_first: bool = False  # all of its loads are in flight at once

    @property
    def combines(self) -> bool:
        return self.layout in (Layout.ALONG, Layout.ACROSS)

    def with_cols(self, cols: int) -> "Profile":
        """The same nest, with rows of another length."""
        rows, old = self.extents
        accesses = (
            a._replace(bytes=a.bytes * cols // old, runs=(a.runs[ROWS], cols if a.runs[COLS] == old else a.runs[COLS]))
            if a.steps[COLS] is not None
            else a
            for a in self.accesses
        )
        return self._replace(extents=(rows, cols), accesses=tuple(accesses))


def _power_in(n: int) -> int:
    return n & -n if n else 1 << 30


@functools.lru_cache(maxsize=1024)  # each step of a binary search depends on all those before it
def _walk(index: Index, axis: Axis, hints: Hints) -> tuple[int, int]:
    """The index's step along the axis, and for how long that holds. The innermost loaded position advances by one."""
    step, run, loaded = 0, max(hints(axis.extent), 1), list[int]()  # a dynamic size may be 0 in the example
    for atom, factor in index.terms:
        if isinstance(atom, Div | Mod) and axis in atom.index.axes:
            inner, inner_run = _walk(atom.index, axis, hints)
            run = min(run, inner_run, max(hints(atom.by) // max(abs(inner), 1), 1))
            step += inner * hints(factor) if isinstance(atom, Mod) else 0
        elif isinstance(atom, Loaded) and axis in atom.value.axes:
            sources = [_walk(i, axis, hints) for n in walk([atom.value]) for i in n.indices if axis in i.axes]
            run = min(run, *(length for _, length in sources))
            loaded += [hints(factor)] * any(moves for moves, _ in sources)
        elif atom == axis:
            step += hints(factor)
    return step + min(loaded, default=0), run


def alignment_of(node: Expr, axis: Axis, hints: Hints) -> int:
    offset = node.indices[0]
    bounds = [n.indices[0] for n in walk([node.mask] if node.mask else []) if n.op == "negative" and axis in n.axes]
    numbers = [axis.extent]
    for part in (part for index in (offset, *bounds) for part in index.parts() if axis in part.axes):
        numbers += [
            part.const,
            *(factor for atom, factor in part.terms if factor != 1 or axis not in index_of(atom).axes),
        ]
        numbers += [atom.by for atom, _ in part.terms if isinstance(atom, Div | Mod) and axis in atom.index.axes]
    return _power_in(math.gcd(*map(hints, numbers)))


def _division_cost(atom: Div | Mod) -> int:
    return VARIABLE_DIVISION if type(atom.by) is not int else 1 if atom.by == _power_in(atom.by) else CONSTANT_DIVISION


def _distance(offset: Index, other: Index, hints: Hints) -> int:
    """Two loaded positions in one dimension are taken to be neighbours."""
    difference = offset - other
    return max(abs(hints(size)) for size in (difference.const, *(factor for _, factor in difference.terms)))


def _accesses(nest: Nest, hints: Hints, peel: Peel | None, passes: Counter[Expr]) -> Iterator[Access]:
    axes, seen, unread = (nest.rows, nest.cols), set[object](), {b: buffer_bytes(b, hints) for b in nest.reads}
    earlier: dict[Buffer, list[Index]] = {}
    zipped, looked_up = unpacking_loads(nest, nest.cols)
    for node in (node for node in (*nest.loads, *nest.stores) if not node.axes.isdisjoint(axes)):
        offset, moved = node.indices[0], access_bytes(node, hints)
        if node in zipped:  # as good as contiguous
            offset = Index(offset.terms) - index_of(nest.cols) * (len(zipped[node]) - 1)
        distance, share = 0, (node in nest.merges) / (len(nest.merges) if node.mask and nest.merges else 1)
        if node.op == "load":
            neighbours = earlier.setdefault(node.buffer, [])
            if moved > unread[node.buffer]:
                moved = unread[node.buffer]
                distance = min((_distance(offset, other, hints) for other in neighbours[-NEIGHBOURS:]), default=0)
            neighbours.append(offset)
            unread[node.buffer] -= moved
        walks = [_walk(offset, axis, hints) for axis in axes]
        rows, cols = (abs(step) if axis in node.axes else None for axis, (step, _) in zip(axes, walks))
        fastest = ROWS if cols is None or (rows == 1 != cols) else COLS
        atoms = {a for part in offset.parts() for a, _ in part.terms if isinstance(a, Div | Mod)} - seen
        seen |= atoms
        divisions = sum(map(_division_cost, atoms))
        alignment = _power_in(hints(nest.cols.extent)) if node in zipped else alignment_of(node, axes[fastest], hints)
        yield Access(
            node.op == "store",
            node.dtype.itemsize,
            int(moved * (share or 1)),
            (rows, cols),
            (walks[ROWS][1], walks[COLS][1]),
            fastest,
            min(alignment, nest.vector_limit or alignment),
            peel is not None and offset - index_of(nest.cols) == peel.row_start,
            offset.is_contiguous_along(axes[fastest]),
            (along := sum(_division_cost(a) for a in atoms if axes[fastest] in a.index.axes), divisions - along),
            passes[node] or 1,
            distance,
            share,
            node in looked_up,
        )


def _work(nest: Nest, counts: Counter[Expr]) -> Work:
    totals = [0.0] * 4
    for node, count in counts.items():
        has_rows, has_cols = (axis in node.axes or axis.extent == 1 for axis in (nest.rows, nest.cols))
        if node.op not in ("load", "store", "reduce", "scan") and node.axes:
            is_broadcast_division = node.op == "div" and node.args[1].axes < node.axes
            cost = cost_of("broadcast_div" if is_broadcast_division else node.op) * (1 + (node.dtype.itemsize == 8))
            totals[0 if has_rows and has_cols else 1 if has_rows else 2] += count * cost
            totals[3] += count * special_cost_of(node.op) * (has_rows and has_cols and not is_broadcast_division)
    return Work(*totals)


def _passes(nest: Nest) -> list[list[Expr]]:
    """The nodes that each pass over the columns evaluates, if nothing is kept from the pass before."""
    before = passes_before(nest.nodes, nest.cols)
    reductions = {node for node in nest.nodes if node.op == "reduce" and nest.cols in node.combined_axes}
    roots: dict[int, list[Expr]] = {}
    for node in nest.nodes:
        if node in reductions:
            roots.setdefault(before[node] - 1, []).extend(node.args)
        elif node.op == "store" and (nest.cols in node.axes or not nest.combines):
            roots.setdefault(before[node], []).append(node)
    return [walk(roots[number], reductions) for number in sorted(roots)]


def _kept_words(nest: Nest, passes: list[list[Expr]]) -> int:
    most, done = 0, set[Expr]()
    for number, nodes in enumerate(passes[:-1]):
        done.update(nodes)
        later = {node for rest in passes[number + 1 :] for node in rest if node not in done}
        kept = {source for node in later for source in node.inputs if source in done and len(source.axes) > 1}
        most = max(most, sum(1 + (node.dtype is torch.float64) for node in kept), nest.rows.extent == 1)
    return most


def _combiner(reduction: Expr) -> str:
    return PARTIAL_MOMENTS if reduction.data == "moments" and not reduction.args[2].is_const(1) else reduction.data


def profile_of(nest: Nest, hints: Hints, peel: Peel | None, copies: int = 1) -> Profile:
    passes = _passes(nest)
    counts = Counter(node for nodes in passes for node in nodes)
    depths: dict[Expr, int] = {}
    for node in nest.nodes:
        depths[node] = max((depths[s] for s in node.inputs), default=0) + (node.op == "load" and bool(node.axes))
    reductions = [node for node in nest.nodes if node.op == "reduce"]
    reductions = [node for node in reductions if not picked_column(node, nest.cols)] or reductions
    return Profile(
        nest.layout,
        (max(hints(nest.rows.extent), 1), max(hints(nest.cols.extent), 1)),
        tuple(_accesses(nest, hints, peel, counts)),
        _work(nest, Counter(nest.nodes)),
        _work(nest, counts),
        tuple(_combiner(node) for node in reductions if nest.cols in node.combined_axes),
        tuple(node.data for node in nest.nodes if node.op == "scan"),
        sum(nest.rows in node.combined_axes for node in reductions),
        max(len(passes), 1),
        _kept_words(nest, passes),
        max(*depths.values(), 1),
        peel.width if peel else 0,
        copies,
        sum(any(node.op == "store" for node in nodes) for nodes in passes),
        nest.is_unrolled,
    )
