"""Builds the kernel of a nest with dots. Each program takes tile after tile, and treats each as any other nest does."""

import functools
import math
from collections import Counter
from collections.abc import Sequence

import torch

from fusegen.ir.combiners import PRIMITIVE, State
from fusegen.ir.expr import SEGMENT, Expr, apply, as_index, const, divisors_of, rewrite, substitute, walk
from fusegen.ir.index import Axis, index_of, volume
from fusegen.ir.kernel.statements import PROGRAM, PROGRAMS, Carry, Descriptor, For, If, Tile, Unpack
from fusegen.ir.kernel.values import (
    as_load,
    copy,
    count_of,
    fill,
    matmul,
    position,
    quotient,
    relabel,
    rounded,
    spread,
    tile,
)
from fusegen.ir.row_passes import picked_column
from fusegen.ir.sizes import Size, ceil_quotient, divides, is_nonnegative, next_power_of_2
from fusegen.scheduler.cost.counts import SECTOR_BYTES
from fusegen.scheduler.kernels.descriptors import SMALLEST_BLOCK, block_of
from fusegen.scheduler.kernels.rows import RowBuilder
from fusegen.scheduler.kernels.tiles import Columns
from fusegen.scheduler.plans import Launch, Nest, Part
from fusegen.scheduler.target import WIDEST_TILE
from fusegen.scheduler.weights.packing import from_words, unpacking_loads, unpacks

CACHED_WEIGHTS = 2**21  # elements


def inner_loops(dots: Sequence[Expr]) -> list[list[Expr]]:
    """The dots, by the range of their inner axis and the size of their operands' type."""
    loops: dict[tuple[object, ...], list[Expr]] = {}
    # A sum that is finished would take up registers during a later loop, so those of one step come last.
    for dot in sorted(dots, key=lambda dot: -n if type(n := volume(dot.combined_axes)) is int else -math.inf):
        loops.setdefault((*dot.combined_axes, *dot.args[2:], dot.args[0].dtype.itemsize), []).append(dot)
    return list(loops.values())


def fits_a_tile(axis: Axis, most: int = WIDEST_TILE) -> bool:
    return type(axis.extent) is int and axis.extent <= most


def _whole_axes(nest: Nest) -> dict[Axis, int]:
    """In a chain: the inner axes that take one step, with their blocks. More steps would each repeat the dots beneath.

    The last dot has the choice, unless its operand has reductions. Its steps then take a wide layer piece by piece.
    """
    reduced = {axis for node in nest.nodes if node.op == "reduce" for axis in node.combined_axes}
    return {
        axis: max(next_power_of_2(axis.extent), SMALLEST_BLOCK)
        for dot in (nest.dots if nest.is_chain else ())
        for axis in dot.combined_axes
        if fits_a_tile(axis, WIDEST_TILE // (2 if dot in nest.outer_dots and axis not in reduced else 1))
    }


def is_bounded(dot: Expr) -> bool:
    """True if its range is loaded, so that each step needs masks."""
    return any(node.op == "load" for node in walk(dot.args[2:]))


def _overlaps_itself(operand: Expr, axes: Sequence[Axis]) -> bool:
    """True for a window over few channels: neighbouring rows of its tile lie in the same sector."""
    if operand.op != "load" or not any(divisors_of([operand], axis) for axis in axes):
        return False
    steps = (operand.indices[0].coefficient(axis) for axis in axes)
    return all(type(step) is int and 0 < step * operand.dtype.itemsize <= SECTOR_BYTES for step in steps)


def _step_of(dot: Expr, most: int) -> int:
    """A short inner axis takes one step, of no less than the tensor cores need."""
    length, least = volume(dot.combined_axes), SMALLEST_BLOCK * (2 if dot.args[0].dtype.itemsize == 1 else 1)
    return max(min(most, next_power_of_2(length)) if type(length) is int else most, least)


def _chunk(dot: Expr) -> Size | None:
    """The length of each program's share, if the inner axis is split."""
    start, stop = map(as_index, dot.args[2:]) if dot.args[2:] else (None, None)
    return start and stop and (stop - start).const


def _added_up(dots: Sequence[Expr], nest: Nest) -> dict[Expr, list[Expr]]:
    """By their total: the dots that are only added to each other, and so can share their registers."""
    uses, totals = Counter(source for each in nest.nodes for source in each.inputs), {dot: [dot] for dot in dots}
    for each in nest.nodes:
        if each.op == "add" and all(arg in totals and uses[arg] == 1 for arg in each.args):
            totals[each] = [dot for arg in each.args for dot in totals.pop(arg)]
    return totals


class ProductBuilder(RowBuilder):
    def __init__(self, part: Part, launch: Launch) -> None:
        super().__init__(part, launch)
        nest, self.whole = self.nest, _whole_axes(self.nest)
        self.loops, self.unpacks = inner_loops(nest.outer_dots), unpacks(nest)
        self.steps = {
            d: self.whole.get(next(iter(d.combined_axes))) or _step_of(d, part.tiling.inner_block) for d in nest.dots
        }
        self.copies: dict[Expr, Expr] = {}  # by access: the copy engine's form of it
        self.kept: dict[tuple[Expr, int], Expr] = {}  # by dot and side: the operands that outlast a loop around it
        self.all_cols: Columns | None = None  # if one block has them for every tile
        # By a dot's axis: the stores of what lies between that dot and those beneath it.
        self.between = {axis: [s for s in nest.stores if self._axis_of(s) == axis] for axis in nest.dot_axes}
        self.stores = [store for store in nest.stores if not self._axis_of(store)]

    def _axis_of(self, store: Expr) -> Axis | None:
        """A row's statistics are stored where the row is reduced."""
        if not self.nest.is_chain:
            return None
        reductions = (node for node in walk([store], self.nest.dots) if node.op == "reduce")
        axes = (*store.axes, *(axis for node in reductions for axis in node.combined_axes))
        return next((axis for axis in axes if axis in self.nest.dot_axes), None)

    def _cols_of(self, dot: Expr) -> Axis:
        return next((axis for axis in dot.axes if axis in self.nest.dot_axes), self.nest.cols)

    def _beneath(self, axis: Axis) -> list[Expr]:
        """The dots whose columns it is."""
        return [dot for dot in self.nest.dots if axis in dot.axes]

    def _keep_weights(self) -> None:
        """A chain loads the right operands that all its tiles share just once."""
        for axis, size in self.whole.items():
            self.hold(tile("hidden", axis, size))
        if self.whole and self.part.col_programs == 1 and not self.tiling.is_looped:
            self.all_cols = super().columns(position(0))
        held = {*self.whole, *(self.all_cols.axes if self.all_cols else ())}
        for dot in (dot for dot in self.nest.dots if dot.args[1].axes <= held):
            self._keep(dot, 1)

    def _keep(self, dot: Expr, side: int) -> None:
        self.kept[dot, side] = self._operand(dot, side)
        self.let(rounded(self.kept[dot, side], dot.data), "right" if side else "left")

    def build(self) -> None:
        nest, is_persistent = self.nest, self.launch.is_alone  # beside others, it has a program for each tile
        self._describe_all()
        self._keep_weights()
        rows, cols = count_of(nest.rows.extent, self.tiling.row_block), self.col_programs()
        rows, *tables = self._segment_tables(nest.segment) if nest.segment else (rows,)
        counter = self.counter() if is_persistent else PROGRAM
        with self.nested() as body:
            self._take_tile(position(counter), rows, cols, tables)
            self.each_pass()
        count = rows * cols * position(nest.batch.extent)
        is_flat = self.tiling.is_flat and not self.tiling.is_looped
        loop = For("tile", counter, position(PROGRAM), count, position(PROGRAMS), tuple(body), is_flat=is_flat)
        self.body += [loop] if is_persistent else body

    # Tiles

    def _unpack(self, function: str, names: str, *args: Expr) -> list[Expr]:
        self.body.append(Unpack(results := tuple(map(self.variable, names.split())), function, args))
        return list(results)

    def _segment_tables(self, segment: Expr) -> list[Expr]:
        """How many tiles the rows take, and the vectors in which a tile finds its segment."""
        count = volume(segment.combined_axes)
        axis = self.hold(tile("number", Axis(SEGMENT, count), next_power_of_2(count)))
        ends, sizes = spread(segment.args[0], [axis]), (count, self.nest.rows.extent, self.tiling.row_block)
        return self._unpack("segment_tables", "row_tiles numbers starts stops tiles", ends, *map(position, sizes))

    def _interleaves(self) -> bool:
        """True if the batch runs fastest. Groups and phases then share cache lines, and their weights all stay."""
        dot, count = self.nest.dots[0], self.nest.batch.extent
        sides = ([n.buffer.span for n in walk([side]) if n.op == "load"] for side in dot.args[:2])
        has_weights = any(all(type(n) is int and n <= CACHED_WEIGHTS for n in spans) for spans in sides)
        return count != 1 and type(count) is int and has_weights and not dot.args[2:]

    def _take_tile(self, number: Expr, rows: Expr, cols: Expr, tables: Sequence[Expr]) -> None:
        nest, block = self.nest, position(self.tiling.row_block)
        if self._interleaves():
            self.body.append(Tile("batch", nest.batch, apply("int_rem", number, position(nest.batch.extent))))
            number = quotient(number, position(nest.batch.extent))
        elif nest.batch.extent != 1:
            each = self.named("batch_tiles", rows * cols)
            self.body.append(Tile("batch", nest.batch, quotient(number, each)))
            number = apply("int_rem", number, each)
        row_tile, col_tile = self._unpack("place_tile", "row_tile col_tile", number, rows, cols)
        self.fix_col_program(col_tile if self.part.col_programs != 1 else position(0))
        if nest.segment:
            found = self._unpack("find_segment", "segment first_row stop_row", row_tile, *tables, block)
            self.known[nest.segment] = found[0]
            self.hold_rows(*found[1:])
        else:
            self.hold_rows(self.named("first_row", row_tile * block))

    def ends_early(self) -> bool:
        cols = self.nest.cols.extent
        return self.nest.col_span is not None and type(cols) is int and cols % self.tiling.col_block == 0

    def tuned(self, loop: For) -> For:
        if all(map(self._is_one_step, self.nest.dots)):  # a pipeline then also prefetches what the epilogue loads
            return super().tuned(loop)
        return loop._replace(is_flat=self.tiling.is_flat)

    # Descriptors

    def _describe(self, access: Expr, axes: tuple[Axis, Axis], sides: tuple[Size, Size]) -> None:
        if access not in self.copies and (block := block_of(self.nest, access, axes)):
            box = tuple(sides[axes.index(atom)] if atom in axes else 1 for atom in block.atoms)
            descriptor = Descriptor(block.buffer.storage, block.start, block.shape, block.strides, box)
            self.body += [descriptor] * (descriptor not in self.body)
            self.copies[access] = copy(descriptor, block.atoms, access.args[0] if access.op == "store" else None)

    def _describe_all(self) -> None:
        nest, rows = self.nest, self.tiling.row_block
        blocks = {nest.cols: self.tiling.col_block} | {a: n for d, n in self.steps.items() for a in d.combined_axes}
        for dot in (dot for dot in nest.dots if self.tiling.copies_loads and not is_bounded(dot)):
            (inner,), step = dot.combined_axes, self.steps[dot]
            own = self._cols_of(dot)
            shapes = ((nest.rows, inner), (rows, step)), ((inner, own), (step, blocks[own]))
            for operand, (axes, sides) in zip(dot.args, shapes):
                for load in (each for each in walk([operand], nest.dots) if each.op == "load"):
                    self._describe(load, axes, sides)
        for store in nest.stores if self.tiling.copies_stores else ():
            self._describe(store, (nest.rows, own := self._axis_of(store) or nest.cols), (rows, blocks[own]))

    def as_made(self, store: Expr) -> Expr:
        return self.copies.get(store, store)

    # Dots

    def columns(self, first: Expr, segment: int = 0, is_reread: bool | None = None) -> Columns:
        cols = self.all_cols or super().columns(self.named("first_col", first))
        for dots in self.loops:
            cols.known.update(self._multiply(dots, cols.axes))
        return cols

    def _is_one_step(self, dot: Expr) -> bool:
        return not dot.args[2:] and is_nonnegative(self.steps[dot] - volume(dot.combined_axes))

    def hoist(self, roots: Sequence[Expr]) -> None:
        super().hoist(roots)
        inner_axes = [dots[0].combined_axes for dots in self.loops]
        for dots in self.loops if self.tiling.is_looped else ():
            if (dots[0], 0) not in self.kept and inner_axes.count(dots[0].combined_axes) == 1:
                self._keep_left(dots)

    def _keep_left(self, dots: Sequence[Expr]) -> None:
        """Ahead of a loop over their columns, if they take one step."""
        if self._is_one_step(dots[0]):
            self._hold_inner(dots[0], position(0), self._stop(dots[0]))
            self._hold_scales(dots, position(0), [0])
            for dot in dots:
                self._keep(dot, 0)

    def _stop(self, dot: Expr) -> Expr | None:
        """Where the inner axis ends, if that may be inside a step."""
        extent = volume(dot.combined_axes)
        if is_bounded(dot):
            return self.named("stop", apply("minimum", self.at(dot.args[3:])[0].to(torch.int64), position(extent)))
        return None if divides(_chunk(dot) or self.steps[dot], extent) else position(extent)

    def _hold_inner(self, dot: Expr, first: Expr, stop: Expr | None) -> None:
        """And works out there the dots and reductions that its left operand is made from."""
        (inner,) = dot.combined_axes
        if inner not in self.whole:
            self.hold(Tile("k", inner, first, self.steps[dot], stop, is_aligned=not is_bounded(dot)))
        for dots in inner_loops(self._beneath(inner)):
            self.known.update(self._multiply(dots, [inner]))
        for whole in (node for node in self.nest.nodes if node.op == "reduce" and inner in node.combined_axes):
            self._finish(whole, [self._collapse(whole.data, self._made(whole.args), [inner])])
        self.body += self._made([*map(self.as_made, self.between[inner])])

    def _hold_scales(self, dots: Sequence[Expr], first: Expr, sides: Sequence[int] = (0, 1)) -> None:
        """Where a step spans several groups, their scales are a short block, which a pipeline can load ahead."""
        (inner,), step = dots[0].combined_axes, self.steps[dots[0]]
        needed = set(walk(dot.args[side] for dot in dots for side in sides if (dot, side) not in self.kept))
        for scale, length in unpacking_loads(self.nest, inner).scales.items() if self.unpacks else ():
            if scale in needed and length < step and not is_bounded(dots[0]):
                groups = Axis(self.counter().id, ceil_quotient(inner.extent, length))
                self.hold(tile("group", groups, step // length, quotient(first, position(length))))
                (short,) = self.at([substitute(scale, {inner: index_of(groups) * length})])
                self.known[scale] = self.let(relabel(short, groups, inner), "scales")

    def _made(self, values: Sequence[Expr]) -> Sequence[Expr]:
        loads = {access: made for access, made in self.copies.items() if access.op == "load"}
        return self.at(rewrite(values, known=loads | {value: value for value in self.known}))

    def _operand(self, dot: Expr, side: int) -> Expr:
        if (dot, side) in self.kept:
            return self.kept[dot, side]
        (inner,), value = dot.combined_axes, dot.args[side]
        (made,) = self.at([value]) if is_bounded(dot) else self._made([value])
        made = rewrite([made], from_words)[0] if self.unpacks else as_load(made) or made
        cols = self._cols_of(dot)
        self.overlapping.update([made] * _overlaps_itself(made, (inner, cols if side else self.nest.rows)))
        filled = made if made.op == "copy" else fill(made, 0, [inner])
        return spread(filled, [cols] if side else self.rows)

    def _product(self, dot: Expr, total: Expr) -> Expr:
        (inner,), left, right = dot.combined_axes, self._operand(dot, 0), self._operand(dot, 1)
        if dot.args[0].dtype is torch.float32 and dot.data != "tf32" and not self._is_one_step(dot):
            # A sum in blocks is the more accurate. Triton would fold a plain add into the dot.
            return self.let(apply("fma", matmul(left, right, inner, None, dot.data), 1.0, total), "product")
        return self.let(matmul(left, right, inner, total, dot.data), "product")

    def _multiply(self, dots: Sequence[Expr], cols: Sequence[Axis]) -> dict[Expr, Expr]:
        """The dots that share one loop over their inner axis."""
        first, (inner,), outer = dots[0], dots[0].combined_axes, set(self.nest.axes)
        apart = {*self.known, *self.copies, *self.nest.dots}
        users = (n for dot in dots for n in walk(dot.args[:2], apart) if inner in n.axes)
        fixed = dict.fromkeys(s for n in users for s in n.inputs if s.axes <= outer and not self.is_chained(s))
        for value in self.at([*fixed]):
            self.let(value)
        if self._is_one_step(first):
            if (first, 0) not in self.kept:
                self._hold_inner(first, position(0), self._stop(first))
            self._hold_scales(dots, position(0))
            return {dot: self._product(dot, const(0, dot.dtype)) for dot in dots}
        for beneath in inner_loops(self._beneath(inner)):
            self._keep_left(beneath)
        counter, stop = self.counter(), self._stop(first)
        terms = _added_up(dots, self.nest)
        sums = {total: self.carry("product", const(0, total.dtype), (*self.rows, *cols)) for total in terms}
        start, end = position(0), position(_chunk(first) or inner.extent)
        if is_bounded(first):
            start, end = apply("maximum", self.at(first.args[2:3])[0].to(torch.int64), 0), stop or end
        with self.nested() as body:
            is_split = first.args[2:] and not is_bounded(first)
            at = self.named("chunk_k", first.args[2] + position(counter)) if is_split else position(counter)
            self._hold_inner(first, at, stop)
            self._hold_scales(dots, at)
            for total, carry in sums.items():
                new = functools.reduce(lambda sum, dot: self._product(dot, sum), terms[total], carry.var)
                sums[total] = carry._replace(next=new)
        loop = For("first_k", counter, start, end, position(self.steps[first]), tuple(body), (*sums.values(),))
        groups = self.nest.batch.extent  # which share the axis out, if the dot has bounds
        self.body.append(loop._replace(likely=(1 / groups, 0)) if first.args[2:] and type(groups) is int else loop)
        return {total: carry.result for total, carry in sums.items()}

    # Reductions

    def is_per_lane(self, whole: Expr) -> bool:
        """A tile's row lies in four lanes, so it is cheap to reduce, and registers are scarce. But where the epilogue
        loads along the rows, Triton lays the tile out that way, and each row is then spread over all the warps."""
        nest, is_plain = self.nest, whole.data in PRIMITIVE and picked_column(whole, self.nest.cols) is None
        loads = (node for node in walk(self.stores, nest.dots) if node.op == "load" and nest.cols in node.axes)
        return is_plain and any(load.indices[0].is_contiguous_along(nest.rows) for load in loads)

    def update(self, reduction: Expr, old: State, cols: Columns, turn: Axis, backwards: bool) -> State:
        """A reduction that picks one column of each row skips the tiles that hold none of those."""
        if (column := picked_column(reduction, self.nest.cols)) is None:
            return super().update(reduction, old, cols, turn, backwards)
        column, value = self.at([column, reduction.args[0].args[1]], cols)
        self.let(value)  # outside the branch, since others need it too
        place = self.let(column - cols.first.to(column.dtype), "place")
        carries: list[Carry] = [self.carry("picked", part, self.rows) for part in old]
        with self.nested() as body:
            nexts = super().update(reduction, [carry.var for carry in carries], cols, turn, backwards)
        carries = [carry._replace(next=new) for carry, new in zip(carries, nexts, strict=True)]
        is_here = self.any_lane((place >= 0) & (place < self.tiling.col_block))
        self.body.append(If(is_here, tuple(body), carries=tuple(carries), is_rare=True))
        return [carry.result for carry in carries]
