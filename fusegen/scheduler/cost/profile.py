"""Reads from a kernel's IR what each of its bodies does, as plain numbers at the example's sizes.

The sizes of the tiles are left open, and so is whether an access that has a descriptor uses it. One profile then serves
all the tilings that differ only in those.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fusegen.ir.buffers import Buffer
from fusegen.ir.combiners import COMBINERS
from fusegen.ir.expr import Expr, as_index, atoms_of, var, walk
from fusegen.ir.index import Axis, Div, Index, Mod, dot, index_of, volume
from fusegen.ir.kernel.statements import (
    PROGRAM,
    UNBOUNDED,
    Body,
    Descriptor,
    For,
    If,
    Kernel,
    Prefetch,
    Tile,
    values_of,
)
from fusegen.ir.ops import cost_of
from fusegen.ir.sizes import Hints, next_power_of_2
from fusegen.scheduler.cost.accesses import FAR, Stride, alignment_of, stride_of
from fusegen.scheduler.cost.counts import WORD_BYTES, buffer_bytes, instructions, is_plain_product, kind_of

Dims = tuple[int, ...]  # positions in a profile's list of the axes that tiles hold
Loops = tuple[tuple[int | None, tuple[float, float]], ...]  # the dim that each steps through, and its `likely`
# By a tile's name: the field of a tiling that gives its size.
SETTINGS = {"row": "row_block", "col": "col_block", "lane": "col_block", "k": "inner_block"}
CONSTANT_DIVISION, VARIABLE_DIVISION = 3, 20  # instructions: a multiply and two shifts, or an emulated divide
_LOADS = ("load", "copy")
_ACCESSES = (*_LOADS, "store", "copy_out")


class Dim(NamedTuple):
    setting: str  # empty if its size is fixed
    most: int  # that size, or a limit to the setting
    extent: int


class Access(NamedTuple):
    is_load: bool
    has_descriptor: bool  # so the copy engine makes it, if the tiling says so
    itemsize: int
    dims: Dims  # the one with unit stride comes first
    strides: tuple[Stride, ...]
    alignment: int  # in elements, along the first
    is_contiguous: bool  # along the first, so that it takes vectors as far as they are aligned
    leads: bool  # neighbouring threads take its first dim, whatever the other accesses do
    table_bytes: int  # of its buffer, if a tensor says where in that it goes
    is_looked_up: bool
    is_operand: bool  # of a matmul
    is_direct: bool  # an operand as it is, which never passes through registers
    bytes: int  # that no other access has moved
    is_reread: bool  # an earlier loop has made it
    atomic_share: float  # how often it is made, if it is an atomic. Of several with masks, about one is


class Combine(NamedTuple):
    op: str  # fold, scan or sort
    dims: Dims  # the one that it combines comes first
    words: int


class Matmul(NamedTuple):
    dims: Dims  # the rows, the inner axis and the columns
    itemsize: int
    kind: str  # "tensor"; "promoted", which moves each step's sums to float32; or "plain", without tensor cores
    is_computed: tuple[bool, ...]  # for each operand
    is_along_inner: tuple[bool, ...]  # in memory
    shares_right: bool  # an earlier matmul has that operand too


@dataclass
class Stretch:
    """Statements that run equally often, with no loop between them."""

    loops: Loops
    innermost: For | None = None  # the loop whose whole body it is
    is_first_only: bool = False  # only the first program along a row runs it
    is_setup: bool = False  # a persistent program runs it once, before all its tiles
    accesses: list[Access] = field(default_factory=list)
    work: dict[tuple[str, Dims], float] = field(default_factory=lambda: defaultdict(float))  # instructions, by kind
    combines: list[Combine] = field(default_factory=list)
    matmuls: list[Matmul] = field(default_factory=list)
    chain: int = 0  # the most loads of which each needs the one before


@dataclass
class Profile:
    is_column_major: bool
    dims: list[Dim] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    live: set[frozenset[tuple[Dims, float]]] = field(default_factory=set)  # words, wherever whole tiles must be ready
    batch: int = 1  # programs for each tile
    descriptors: dict[Descriptor, bool] = field(default_factory=dict)  # with whether each is for loads
    prefetches: int = 0


@dataclass
class _Value:
    dims: Dims
    words: float
    stretch: Stretch
    chain: int
    born: int
    last_use: int = 0


class _Scope(NamedTuple):
    tiles: dict[Axis, Tile]
    values: dict[Expr, _Value]
    divisions: set[Div | Mod]


def _beneath_fills(value: Expr) -> Expr:
    return _beneath_fills(value.args[0]) if value.op in ("fill", "spread") else value


def _multiple_of(stop: Expr | None) -> int | None:
    """A peeled row stops at a whole number of vectors."""
    stop = stop.args[0] if stop and stop.op == "narrow" else stop
    return stop.args[1].data if stop and stop.op == "mul" else stop.data if stop and stop.op == "const" else None


class _Reader:
    def __init__(self, kernel: Kernel, hints: Hints) -> None:
        self.kernel, self.hints, self.profile = kernel, hints, Profile(kernel.is_column_major)
        self.numbers, self.accesses = dict[Axis, int](), dict[Expr, Access]()
        self.values, self.pauses = list[_Value](), list[int]()  # with the times at which whole tiles must be ready
        self.outlasting: list[tuple[int, list[_Value]]] = []  # for each open loop: its start, and earlier values in use
        self.loaded, self.unread = dict[tuple[Buffer, Index], Stretch](), dict[Buffer, int]()
        matmuls = {node for node in kernel.nodes if node.op == "matmul"}
        sides = [side for node in matmuls for side in node.args[:2]]
        self.loads_of = {side: [n for n in walk([side], matmuls) if n.op in _ACCESSES] for side in sides}
        self.first_users: dict[Expr, Expr] = {}  # the matmuls, by their right operands
        self.operands = {load for loads in self.loads_of.values() for load in loads}
        # Each is worked out once for a vector.
        self.masks = {
            n for load in self.operands if load.op == "load" for n in walk(load.args) if n.dtype is torch.bool
        }
        plain = ((side, load) for side in sides if (load := _beneath_fills(side)).op in _ACCESSES)
        self.direct = {n for side, load in plain if load not in kernel.zipped for n in (side, load)}
        self.atomics = sum(node.op == "store" and bool(node.data[1]) for node in kernel.nodes)

    def read(self) -> Profile:
        self._begin(Stretch(()))
        self._body(self.kernel.body, _Scope({}, {}, set()))
        held = [value for value in self.values if value.words]
        for time in self.pauses:
            live = defaultdict[Dims, float](float)
            for value in (value for value in held if value.born <= time < value.last_use):
                live[value.dims] += value.words
            self.profile.live.add(frozenset(live.items()))
        return self.profile

    # Statements

    def _begin(self, stretch: Stretch) -> None:
        self.stretch = stretch
        self.profile.stretches.append(stretch)

    def _number(self, tile: Tile) -> int:
        if tile.axis not in self.numbers:
            setting, extent = SETTINGS.get(tile.name, ""), max(self.hints(tile.axis.extent), 1)
            size = self.hints(tile.size)
            most = max(next_power_of_2(extent), size) if tile.name == "k" else UNBOUNDED if setting else size
            extent -= extent % (_multiple_of(tile.stop) or 1) * (tile.name == "lane")
            self.numbers[tile.axis] = len(self.profile.dims)
            self.profile.dims.append(Dim(setting, most, max(extent, 1) if setting else most))
        return self.numbers[tile.axis]

    def _body(self, body: Body, scope: _Scope) -> None:
        for statement in body:
            if isinstance(statement, For | If):
                self._nested(statement, scope)
                continue
            self._use(values_of(statement), scope)
            self.profile.prefetches += isinstance(statement, Prefetch)
            if isinstance(statement, Tile) and statement.size:
                self._number(statement)
                scope.tiles[statement.axis] = statement
                for stale in [node for node in scope.values if statement.axis in node.axes and node.op != "var"]:
                    del scope.values[stale]
            elif isinstance(statement, Tile) and statement.name == "batch":
                self.profile.batch *= max(self.hints(statement.axis.extent), 1)

    def _nested(self, owner: For | If, scope: _Scope) -> None:
        self._use([*values_of(owner._replace(carries=())), *(carry.start for carry in owner.carries)], scope)
        inside, outer = _Scope(dict(scope.tiles), dict(scope.values), set(scope.divisions)), self.stretch.loops
        if isinstance(owner, If) and owner.condition.op != "eq":
            return self._body(owner.otherwise if owner.is_rare else owner.body, inside)
        if isinstance(owner, If):
            self._begin(Stretch(outer, is_first_only=True))
        else:
            blocks = (each for each in owner.body if isinstance(each, Tile) and each.size)
            tiles = [each for each in blocks if owner.axis in each.first.axes]
            turns = (
                (self._number(tiles[0]), owner.likely)
                if tiles
                else (None, (self.hints(count.const if (count := as_index(owner.stop)) else 1), 0))
            )
            is_grid = PROGRAM in owner.start.axes  # a persistent program's tiles count as programs
            self.stretch.is_setup = is_grid
            is_innermost = not any(isinstance(each, For) for each in owner.body)
            self._begin(Stretch(outer + (turns,) * (bool(tiles) or not is_grid), owner if is_innermost else None))
        self.outlasting.append((len(self.values), []))
        self._use([carry.var for carry in owner.carries], inside)
        self.pauses += [len(self.values)] * isinstance(owner, For)
        self._body(owner.body, inside)
        self._use([carry.next for carry in owner.carries], inside)
        for value in (*self.outlasting.pop()[1], *(inside.values[carry.next] for carry in owner.carries)):
            value.last_use = len(self.values) + 1
        self._begin(Stretch(outer))
        return self._use([carry.result for carry in owner.carries], scope)

    # Values

    def _dims(self, axes: Iterable[Axis], scope: _Scope) -> Dims:
        return tuple(sorted(self.numbers[axis] for axis in axes if axis in scope.tiles))

    def _use(self, roots: Iterable[Expr], scope: _Scope) -> None:
        for node in walk(roots, scope.values):
            sources, now = [scope.values[source] for source in node.inputs], len(self.values) + 1
            for value in sources:
                value.last_use = now
                next((used for start, used in self.outlasting if value.born <= start), []).append(value)
            dims, is_load = self._dims(node.axes, scope), node.op in _LOADS and bool(node.axes)
            chain = max((value.chain for value in sources if value.stretch is self.stretch), default=0) + is_load
            is_in_registers = dims and node not in self.direct and node.dtype is not torch.bool
            words = max(node.dtype.itemsize, 2) / WORD_BYTES if is_in_registers else 0
            self.values.append(value := _Value(dims, words, self.stretch, chain, now))
            scope.values[node], self.stretch.chain = value, max(self.stretch.chain, chain)
            self.pauses += [now] * (node.op in ("fold", "scan", "matmul"))
            self._count(node, dims, scope)

    def _count(self, node: Expr, dims: Dims, scope: _Scope) -> None:
        stretch, vector, along = self.stretch, 1, None
        is_unmasked = node.op == "fill" and not any(scope.tiles[axis].stop for axis in node.combined_axes)
        if node.op in _ACCESSES and dims:
            stretch.accesses.append(access := self._access(node, scope))
            vector, along = min(access.alignment, 16 // access.itemsize) ** access.is_contiguous, access.dims[0]
        elif node.op == "matmul":
            stretch.matmuls.append(self._matmul(node, scope))
        elif node.op in ("fold", "scan"):
            (own,), op = self._dims(node.combined_axes, scope), "sort" if node.data == "sort" else node.op
            words = len(node.args) if op == "scan" else max(node.dtype.itemsize // WORD_BYTES, 1)
            stretch.combines.append(Combine(op, (own, *(dim for dim in dims if dim != own)), words))
            if op == "scan":
                states = ([var(f"{name}{n}", part.dtype) for n, part in enumerate(node.args)] for name in "ab")
                stretch.work["floats", dims] += 2 * instructions(walk(COMBINERS[node.data].merge(*states)))
        elif (dims or stretch.loops) and not is_unmasked and node not in self.direct:
            op = "broadcast_div" if node.op == "div" and node.args[1].axes < node.axes else node.op
            kind = "window_masks" if node in self.masks else kind_of(node)
            stretch.work[kind, dims] += cost_of(op) * (1 + (node.dtype.itemsize == 8))
        for atom in (atom for atom in atoms_of([node]) if isinstance(atom, Div | Mod) and atom not in scope.divisions):
            if varying := self._dims(atom.index.axes, scope):
                scope.divisions.add(atom)
                cost = VARIABLE_DIVISION if type(atom.by) is not int else CONSTANT_DIVISION ** (atom.by.bit_count() > 1)
                if node in self.operands and varying[1:]:  # no part of it can move out of the product's loop
                    stretch.work["operand_divisions", varying] += cost
                stretch.work["other_arithmetic", varying] += cost / (vector if along in varying else 1)

    def _matmul(self, node: Expr, scope: _Scope) -> Matmul:
        (inner,), sides, dtype = self._dims(node.combined_axes, scope), node.args[:2], node.args[0].dtype
        rows, cols = (next(dim for dim in self._dims(side.axes, scope) if dim != inner) for side in sides)
        is_promoted = dtype.itemsize == 1 and dtype.is_floating_point and node.data == "exact"
        kind = "plain" if is_plain_product(dtype, node.data) else "promoted" if is_promoted else "tensor"
        loads = ([a for load in self.loads_of[side] if (a := self.accesses.get(load)) and a.dims[1:]] for side in sides)
        is_along_inner = tuple(all(access.dims[0] == inner for access in some) for some in loads)
        is_computed = tuple(side not in self.direct for side in sides)
        shares_right = self.first_users.setdefault(sides[1], node) is not node
        return Matmul((rows, inner, cols), dtype.itemsize, kind, is_computed, is_along_inner, shares_right)

    def _new_bytes(self, node: Expr, buffer: Buffer, offset: Index) -> int:
        """A window's loads share their buffer's bytes. A later pass moves the same ones again."""
        extents = (axis for axis in offset.axes if axis.extent != UNBOUNDED)
        whole, itemsize = self.hints(buffer.span), node.dtype.itemsize
        count = min(self.hints(volume(extents)), whole)
        if node.op in _LOADS and self.loaded.setdefault((buffer, offset), self.stretch) is self.stretch:
            count = min(count, unread := self.unread.get(buffer, whole))
            self.unread[buffer] = unread - count
        return count * itemsize

    def _access(self, node: Expr, scope: _Scope) -> Access:
        hints, is_copy = self.hints, node.op.startswith("copy")
        buffer = node.data.buffer if is_copy else node.buffer
        offset, mask = (dot(node.indices, node.data.strides), None) if is_copy else (node.indices[0], node.mask)
        axes = sorted((axis for axis in node.axes if axis in scope.tiles), key=self.kernel.order.index, reverse=True)
        if zipped := self.kernel.zipped.get(node):  # as good as contiguous
            axis = next(axis for axis in axes if offset.coefficient(axis) == len(zipped))
            offset = Index(offset.terms) - index_of(axis) * (len(zipped) - 1)
        strides = {axis: stride_of(offset, axis, hints) for axis in axes}
        leading = self.kernel.leading(offset, axes)
        first, *_ = axes = sorted(axes, key=lambda axis: (abs(strides[axis].step) != 1, axis not in leading))
        tile, is_edge = scope.tiles[first], any(scope.tiles[axis].gap for axis in axes)
        length = 1 if is_edge else math.gcd(_multiple_of(tile.stop) or hints(first.extent), tile.vector or 0)
        earlier, is_atomic = self.loaded.get((buffer, offset)), node.op == "store" and bool(node.data[1])
        was_streamed = bool(earlier and earlier.innermost and earlier is not self.stretch)
        self.profile.descriptors |= {node.data: node.op in _LOADS} if is_copy else {}
        self.accesses[node] = Access(
            node.op in _LOADS,
            is_copy,
            node.dtype.itemsize,
            tuple(self.numbers[axis] for axis in axes),
            tuple(strides[axis]._replace(step=abs(strides[axis].step)) for axis in axes),
            alignment_of(index_of(first) if zipped else offset, mask, first, length, hints),
            offset.is_contiguous_along(first),
            offset.is_contiguous_along(first) or first in leading,
            buffer_bytes(buffer, hints) * any(stride.step > FAR // 2 for stride in strides.values()),
            node in self.kernel.looked_up,
            node in self.operands,
            node in self.direct,
            0 if is_edge else self._new_bytes(node, buffer, offset),
            was_streamed and node.op == "load" and node not in self.operands,
            is_atomic / (self.atomics if is_atomic and mask else 1),
        )
        return self.accesses[node]


def profile_of(kernel: Kernel, hints: Hints) -> Profile:
    return _Reader(kernel, hints).read()
