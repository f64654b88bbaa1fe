"""Builds the kernel of a nest with dots. Each program takes tile after tile, and treats each as any other nest does."""

from collections.abc import Sequence

import torch

from fusegen.ir.combiners import State
from fusegen.ir.expr import SEGMENT, Expr, apply, as_index, const, rewrite, walk
from fusegen.ir.index import Axis, volume
from fusegen.ir.kernel.statements import PROGRAM, PROGRAMS, Carry, Descriptor, For, If, Tile, Unpack
from fusegen.ir.kernel.values import copy, count_of, fill, matmul, position, quotient, rounded, spread, tile
from fusegen.ir.row_passes import picked_column
from fusegen.ir.sizes import Size, divides, is_nonnegative, next_power_of_2
from fusegen.scheduler.cost.blocks import block_of
from fusegen.scheduler.cost.product_profile import inner_block_of, inner_loops, is_bounded, tile_of
from fusegen.scheduler.kernels.rows import RowBuilder
from fusegen.scheduler.kernels.tiles import Columns
from fusegen.scheduler.plans import Launch, Looped, Part


def _chunk(dot: Expr) -> Size | None:
    """The length of each program's share, if the inner axis is split."""
    start, stop = map(as_index, dot.args[2:]) if dot.args[2:] else (None, None)
    return start and stop and (stop - start).const


class ProductBuilder(RowBuilder):
    def __init__(self, part: Part, launch: Launch) -> None:
        super().__init__(part, launch)
        assert part.multiply
        self.multiply, self.loops = part.multiply, list(inner_loops(part.nest).values())
        self.steps = {dot: inner_block_of(dot, part.multiply.inner_block) for dot in part.nest.dots}
        self.copies: dict[Expr, Expr] = {}  # by access: the copy engine's form of it
        self.kept: set[Expr] = set()  # the dots whose left operand stays in place for all the tiles of its rows

    def build(self) -> None:
        nest, is_persistent = self.nest, len(self.launch.parts) == 1  # beside others, it has a program for each tile
        self._describe_all()
        rows, cols = count_of(nest.rows.extent, self.part.row_block), self.col_programs()
        rows, *tables = self._segment_tables(nest.segment) if nest.segment else (rows,)
        counter = self.counter() if is_persistent else PROGRAM
        with self.nested() as body:
            self._take_tile(position(counter), rows, cols, tables)
            self.each_pass()
        count = rows * cols * position(nest.batch.extent)
        is_flat = self.multiply.is_flat and not isinstance(self.part.kind, Looped)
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
        ends, sizes = spread(segment.args[0], [axis]), (count, self.nest.rows.extent, self.part.row_block)
        return self._unpack("segment_tables", "row_tiles numbers starts stops tiles", ends, *map(position, sizes))

    def _take_tile(self, number: Expr, rows: Expr, cols: Expr, tables: Sequence[Expr]) -> None:
        nest, block = self.nest, position(self.part.row_block)
        if nest.batch.extent != 1:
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
        return self.nest.col_span is not None and type(cols) is int and cols % self.part.col_block == 0

    def tuned(self, loop: For) -> For:
        if all(map(self._is_one_step, self.nest.dots)):  # a pipeline then also prefetches what the epilogue loads
            return super().tuned(loop)
        return loop._replace(is_flat=self.multiply.is_flat)

    # Descriptors

    def _describe(self, access: Expr, axes: tuple[Axis, Axis], sides: tuple[Size, Size]) -> None:
        if access not in self.copies and (block := block_of(self.nest, access, axes)):
            box = tuple(sides[axes.index(atom)] if atom in axes else 1 for atom in block.atoms)
            descriptor = Descriptor(block.buffer.storage, block.start, block.shape, block.strides, box)
            self.body += [descriptor] * (descriptor not in self.body)
            self.copies[access] = copy(descriptor, block.atoms, access.args[0] if access.op == "store" else None)

    def _describe_all(self) -> None:
        nest, rows, cols = self.nest, self.part.row_block, self.part.col_block
        for dot in (dot for dot in nest.dots if self.multiply.copies_loads and not is_bounded(dot)):
            for side, box in enumerate([(rows, self.steps[dot]), (self.steps[dot], cols)]):
                for load in (node for node in walk([dot.args[side]]) if node.op == "load"):
                    self._describe(load, tile_of(nest, dot, side), box)
        for store in nest.stores if self.multiply.copies_stores else ():
            self._describe(store, (nest.rows, nest.cols), (rows, cols))

    def as_made(self, store: Expr) -> Expr:
        return self.copies.get(store, store)

    # Dots

    def columns(self, first: Expr, segment: int = 0, is_reread: bool | None = None) -> Columns:
        cols = super().columns(self.named("first_col", first))
        for dots in self.loops:
            cols.known.update(zip(dots, self._multiply(dots, cols), strict=True))
        return cols

    def _is_one_step(self, dot: Expr) -> bool:
        return not dot.args[2:] and is_nonnegative(self.steps[dot] - volume(dot.combined_axes))

    def hoist(self, roots: Sequence[Expr]) -> None:
        super().hoist(roots)
        inner_axes = [dots[0].combined_axes for dots in self.loops]
        for dots in self.loops if isinstance(self.part.kind, Looped) and not self.kept else ():
            if self._is_one_step(dots[0]) and inner_axes.count(dots[0].combined_axes) == 1:
                self._hold_inner(dots[0], position(0), self._stop(dots[0]))
                for dot in dots:
                    self.let(rounded(self._operand(dot, 0), dot.data), "left")
                self.kept.update(dots)

    def _stop(self, dot: Expr) -> Expr | None:
        """Where the inner axis ends, if that may be inside a step."""
        extent = volume(dot.combined_axes)
        if is_bounded(dot):
            return self.named("stop", apply("minimum", self.at(dot.args[3:])[0].to(torch.int64), position(extent)))
        return None if divides(_chunk(dot) or self.steps[dot], extent) else position(extent)

    def _hold_inner(self, dot: Expr, first: Expr, stop: Expr | None) -> None:
        (inner,) = dot.combined_axes
        self.hold(Tile("k", inner, first, self.steps[dot], stop, is_aligned=not is_bounded(dot)))

    def _operand(self, dot: Expr, side: int) -> Expr:
        (inner,), value = dot.combined_axes, dot.args[side]
        (made,) = self.at(rewrite([value], known={} if is_bounded(dot) else self.copies))
        filled = made if made.op == "copy" else fill(made, 0, [inner])
        return spread(filled, [self.nest.cols] if side else self.rows)

    def _product(self, dot: Expr, total: Expr) -> Expr:
        (inner,), left, right = dot.combined_axes, self._operand(dot, 0), self._operand(dot, 1)
        if dot.args[0].dtype is torch.float32 and dot.data == "exact" and not self._is_one_step(dot):
            # A sum in blocks is the more accurate. Triton would fold a plain add into the dot.
            return self.let(apply("fma", matmul(left, right, inner), 1.0, total), "product")
        return self.let(matmul(left, right, inner, total, dot.data), "product")

    def _multiply(self, dots: Sequence[Expr], cols: Columns) -> list[Expr]:
        """The dots that share one loop over their inner axis."""
        first, (inner,), outer = dots[0], dots[0].combined_axes, set(self.nest.axes)
        users = (n for dot in dots for n in walk(dot.args[:2], self.known | self.copies) if inner in n.axes)
        for value in self.at([*dict.fromkeys(s for n in users for s in n.inputs if s.axes <= outer)]):
            self.let(value)
        if self._is_one_step(first):
            if first not in self.kept:
                self._hold_inner(first, position(0), self._stop(first))
            return [self._product(dot, const(0, dot.dtype)) for dot in dots]
        counter, stop = self.counter(), self._stop(first)
        sums = [self.carry("product", const(0, dot.dtype), (*self.rows, *cols.axes)) for dot in dots]
        start, end = position(0), position(_chunk(first) or inner.extent)
        if is_bounded(first):
            start, end = apply("maximum", self.at(first.args[2:3])[0].to(torch.int64), 0), stop or end
        with self.nested() as body:
            is_split = first.args[2:] and not is_bounded(first)
            at = self.named("chunk_k", first.args[2] + position(counter)) if is_split else position(counter)
            self._hold_inner(first, at, stop)
            sums = [carry._replace(next=self._product(dot, carry.var)) for dot, carry in zip(dots, sums, strict=True)]
        self.body.append(For("first_k", counter, start, end, position(self.steps[first]), tuple(body), tuple(sums)))
        return [carry.result for carry in sums]

    # Reductions

    def is_per_lane(self, whole: Expr) -> bool:
        """A tile's row lies in four lanes, so it is cheap to reduce, and registers are scarce."""
        return False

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
        self.body.append(If(self.any_lane((place >= 0) & (place < self.part.col_block)), (*body,), (), (*carries,)))
        return [carry.result for carry in carries]
