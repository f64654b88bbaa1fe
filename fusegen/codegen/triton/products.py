"""Prints a part with dots. Each program takes tile after tile; the rest of a tile's work is printed as in any part."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch

from fusegen.codegen.triton import spelling
from fusegen.codegen.triton.body import Body
from fusegen.codegen.triton.spelling import COMPARE, PRODUCT, SUM, type_name
from fusegen.codegen.triton.values import Code, Dims, Emitter, Scope, function, infix
from fusegen.ir.buffers import Buffer
from fusegen.ir.dtypes import FP8
from fusegen.ir.expr import INNER, SEGMENT, Expr, as_index, walk
from fusegen.ir.index import Atom, Axis, index_of, volume
from fusegen.ir.row_passes import picked_column
from fusegen.ir.sizes import Size, divides, is_nonnegative, next_power_of_2
from fusegen.scheduler.cost.blocks import Block, block_of
from fusegen.scheduler.cost.product_profile import inner_block_of, inner_loops, is_bounded, tile_of
from fusegen.scheduler.plans import BATCH, COL_CHUNK, ROW, Launch, Looped, Part

_TILE: Dims = frozenset({"row", "col"})
_ROW: Dims = frozenset({"row"})
_INNER_DIMS = ("col", "row")  # the dim of a left and of a right operand that the inner axis takes


class ProductBody(Body):
    def __init__(self, part: Part, emit: Emitter, blocks: Sequence[str], launch: Launch) -> None:
        super().__init__(part, emit, blocks, launch)
        assert part.multiply
        self.multiply, self.loops = part.multiply, list(inner_loops(part.nest).values())
        self.steps = {dot: inner_block_of(dot, part.multiply.inner_block) for dot in part.nest.dots}
        self.descriptors: dict[tuple[Expr, tuple[Axis, Axis]], tuple[Block, Code]] = {}  # by access and tile
        self.is_persistent = len(launch.parts) == 1  # beside others, it has a program for each tile
        self.described_inputs: list[Buffer] = []
        self.starts: dict[Atom, Code] = {}  # of the current tile

    def write(self, program: Code, y: Code | None) -> None:
        nest, emit, scope = self.nest, self.emit, Scope(shape={"row": self.row_block})
        self._make_descriptors()
        rows = self._count(self.part.row_programs, nest.rows.extent, Code(self.row_block))
        cols = self._col_programs()
        if segment := nest.segment:
            rows, tables = self._load_segments(segment)
        count = self._times(self._times(emit.size(nest.batch.extent), rows), cols)
        tile = Code(emit.names.fresh("tile"))
        flatten = ", flatten=True" * (self.multiply.is_flat and not isinstance(self.part.kind, Looped))
        tiles = f"for {tile.text} in tl.range(tl.program_id(0), {count.text}, tl.num_programs(0){flatten}):"
        with self.lines.block(tiles) if self.is_persistent else nullcontext():
            tile = tile if self.is_persistent else program
            tile = tile if emit.index_type == "tl.int32" else emit.as_tensor(tile, emit.index_type)
            if nest.batch.extent != 1:
                each = emit.assign("batch_tiles", self._times(rows, cols))
                scope.known[BATCH] = emit.assign("batch", infix(tile, "//", each, PRODUCT))
                tile = infix(tile, "%", each, PRODUCT)
            row_tile, self.col_program = self._unpack("fg.place_tile", ["row_tile", "col_tile"], tile, rows, cols)
            scope.known[COL_CHUNK] = self.col_program
            if segment:
                names = ["segment", "first_row", "stop_row"]
                found, first, stop = self._unpack("fg.find_segment", names, row_tile, *tables, Code(self.row_block))
                scope.known[segment] = found
                self._find_rows(scope, first)
                scope.masks["row"] = emit.assign("in_segment", infix(scope.known[ROW], "<", stop, COMPARE))
            else:
                first = emit.assign("first_row", self._scaled(row_tile, self.row_block))
                self._find_rows(scope, first)
            self.starts[nest.rows] = first
            self._write_rows(scope)

    # Tiles

    def _times(self, left: Code, right: Code) -> Code:
        if left.text.isdigit() and right.text.isdigit():
            return Code(str(int(left.text) * int(right.text)))
        return right if left.text == "1" else left if right.text == "1" else infix(left, "*", right, PRODUCT)

    def _col_programs(self) -> Code:
        nest, programs = self.nest, self.part.col_programs
        count = self._count(programs, nest.cols.extent, self.emit.size(nest.col_span or self.part.col_block))
        return function("tl.maximum", count, Code("2")) if nest.col_span and type(programs) is not int else count

    def _unpack(self, name: str, wishes: Sequence[str], *args: Code) -> list[Code]:
        names = [self.emit.names.fresh(wish) for wish in wishes]
        self.lines.add_call(f"{', '.join(names)} = {name}(", [arg.text for arg in args], ")")
        return [Code(name) for name in names]

    def _load_segments(self, segment: Expr) -> tuple[Code, list[Code]]:
        """How many tiles the rows take, and the vectors in which a tile finds its segment."""
        emit, count = self.emit, volume(segment.combined_axes)
        scope = Scope(shape={"col": str(next_power_of_2(count))})
        number = emit.assign("number", Code(f"tl.arange(0, {scope.shape['col']})", frozenset({"col"})))
        scope.known[SEGMENT], scope.masks["col"] = number, infix(number, "<", Code(str(count)), COMPARE)
        args = emit.value(segment.args[0], scope), number, Code(str(count)), emit.size(self.nest.rows.extent)
        tables = self._unpack("fg.segment_tiles", ["starts", "stops", "tiles"], *args, Code(self.row_block))
        return emit.assign("row_tiles", Code(f"tl.max({tables[-1].text}, 0)")), [number, *tables]

    # Descriptors

    def _describe(self, access: Expr, tile: tuple[Axis, Axis], sides: tuple[Size, Size]) -> None:
        if (block := block_of(self.nest, access, tile)) is None:
            return
        emit, sizes = self.emit, dict[Atom, Size](zip(tile, sides, strict=True))
        pointer = Code(emit.parameter(block.buffer.storage))
        pointer = pointer if block.start == 0 else infix(pointer, "+", emit.size(block.start), SUM)
        box = [sizes.get(atom, 1) for atom in block.atoms]
        lists = (f"[{', '.join(emit.size(n).text for n in some)}]" for some in (block.shape, block.strides, box))
        name = emit.names.fresh(f"{block.buffer.label}_tiles")
        self.lines.add_call(f"{name} = tl.make_tensor_descriptor(", [pointer.text, *lists], ")")
        self.descriptors[access, tile] = block, Code(name)
        if access.op == "load":
            self.described_inputs.append(block.buffer.storage)

    def _make_descriptors(self) -> None:
        nest, sides = self.nest, (self.part.row_block, self.part.col_block)
        for dot in nest.dots if self.multiply.copies_loads else ():
            for side, box in enumerate([(sides[0], self.steps[dot]), (self.steps[dot], sides[1])]):
                for load in (node for node in walk([dot.args[side]]) if node.op == "load" and not is_bounded(dot)):
                    if (load, tile := tile_of(nest, dot, side)) not in self.descriptors:
                        self._describe(load, tile, box)
        for store in nest.stores if self.multiply.copies_stores else ():
            self._describe(store, (nest.rows, nest.cols), sides)

    def _corner(self, block: Block, scope: Scope) -> str:
        codes = (self.starts.get(atom) or self.emit.index(index_of(atom), scope) for atom in block.atoms)
        is_narrow = self.emit.index_type == "tl.int32"
        return f"[{', '.join(code.text if is_narrow else f'tl.cast({code.text}, tl.int32)' for code in codes)}]"

    def _copy_in(self, load: Expr, tile: tuple[Axis, Axis], scope: Scope) -> Code:
        block, descriptor = self.descriptors[load, tile]
        text, sides = f"{descriptor.text}.load({self._corner(block, scope)})", list(scope.shape.values())
        is_turned = block.atoms[-1] == tile[0]
        if len(block.atoms) > 2:
            text = f"tl.reshape({text}, [{', '.join(sides[::-1] if is_turned else sides)}])"
        return self.emit.assign(load.buffer.label, Code(f"tl.trans({text})" if is_turned else text, _TILE))

    def _store_one(self, store: Expr, scope: Scope) -> None:
        if (found := self.descriptors.get((store, (self.nest.rows, self.nest.cols)))) is None:
            return super()._store_one(store, scope)
        (block, descriptor), sides = found, list(scope.shape.values())
        text = scope.spread(self.emit.value(store.args[0], scope), _TILE).text
        if block.atoms[-1] == self.nest.rows:
            text, sides = f"tl.trans({text})", sides[::-1]
        if leading := len(block.atoms) - 2:
            text = f"tl.reshape({text}, [{', '.join(['1'] * leading + sides)}])"
        return self.lines.add_call(f"{descriptor.text}.store(", [self._corner(block, scope), text], ")")

    # Dots

    def _columns(self, parent: Scope, first: Code | None, eviction: str = "") -> Scope:
        self.starts[self.nest.cols] = first = (first and self.emit.assign("first_col", first)) or Code("0")
        scope = super()._columns(parent, None if first.text == "0" else first)
        for dots in self.loops:
            self._multiply(dots, scope)
        return scope

    def _is_one_step(self, dot: Expr) -> bool:
        return not dot.args[2:] and is_nonnegative(self.steps[dot] - volume(dot.combined_axes))

    def _hoist(self, roots: Sequence[Expr], scope: Scope) -> None:
        """A left operand that takes one step stays in place for all the tiles of its rows."""
        super()._hoist(roots, scope)
        for dot in self.nest.dots if isinstance(self.part.kind, Looped) else ():
            if self._is_one_step(dot):
                (inner,) = dot.combined_axes
                self.starts[inner] = Code("0")
                self._operand(dot, 0, scope, self._stop(dot, scope), {})

    def _stop(self, dot: Expr, scope: Scope) -> Code | None:
        """Where the inner axis ends, if that may be inside a step."""
        extent = volume(dot.combined_axes)
        if is_bounded(dot):
            return self.emit.assign(
                "stop", function("tl.minimum", self.emit.value(dot.args[3], scope), self.emit.size(extent))
            )
        return None if divides(self._chunk(dot) or self.steps[dot], extent) else self.emit.size(extent)

    def _chunk(self, dot: Expr) -> Size | None:
        """The length of each program's share, if the inner axis is split."""
        start, stop = map(as_index, dot.args[2:]) if dot.args[2:] else (None, None)
        return start and stop and (stop - start).const

    def _operand(self, dot: Expr, side: int, parent: Scope, stop: Code | None, sides: dict[object, Scope]) -> Code:
        """`sides` keeps the scopes of this step's operands, so that those on one side share their loads."""
        value, tile, dim = dot.args[side], tile_of(self.nest, dot, side), _INNER_DIMS[side]
        if (key := (value, tile, dot.data)) in parent.known:
            return parent.known[key]
        emit, inner, step = self.emit, tile[1 - side], self.steps[dot]
        start, is_plain = self.starts[inner], value.op == "load" and not value.mask
        if (scope := sides.get((tile, is_plain))) is None:
            block_start = None if is_bounded(dot) else (index_of(inner), step, start)
            run = None if is_bounded(dot) else (inner, dim, start)
            scope = parent.child(fills_zero=is_plain, block_start=block_start, run=run)
            scope.shape[dim] = str(step)
            scope.masks.pop(dim, None)
            sides[tile, is_plain] = scope
        copied = [node for node in walk([value], scope.known) if (node, tile) in self.descriptors]
        if copied != [value] and INNER not in scope.known:
            lanes = self._lanes(dim, str(step))
            scope.known[INNER] = at = emit.assign("k", lanes if start.text == "0" else infix(start, "+", lanes, SUM))
            if stop:
                scope.masks[dim] = emit.assign("k_ok", infix(at, "<", stop, COMPARE))
        scope.known.update({load: self._copy_in(load, tile, scope) for load in copied})
        code = emit.value(value, scope)
        if stop and not (is_plain and inner in value.axes):
            code = function("tl.where", scope.masks[dim], code, Code(spelling.constant(0, value.dtype)))
        code = scope.spread(code, _TILE)
        parent.known[key] = emit.assign(
            "right" if side else "left", function("fg.to_tf32", code) if dot.data == "tf32" else code
        )
        return parent.known[key]

    def _inner_range(self, dot: Expr, scope: Scope, stop: Code | None) -> tuple[str, Code | None]:
        """The arguments of the loop's range, and what is added to its counter."""
        emit, step = self.emit, self.steps[dot]
        if is_bounded(dot):
            assert stop
            return f"tl.maximum({emit.value(dot.args[2], scope).text}, 0), {stop.text}, {step}", None
        first = as_index(dot.args[2]) if dot.args[2:] else None
        length = emit.size(self._chunk(dot) or volume(dot.combined_axes))
        return f"0, {length.text}, {step}", emit.index(first, scope) if first else None

    def _multiply(self, dots: Sequence[Expr], scope: Scope) -> None:
        emit, first, (inner,) = self.emit, dots[0], dots[0].combined_axes
        is_one_step, stop = self._is_one_step(first), self._stop(first, scope)
        zeros = {dot: Code(f"tl.zeros({scope.block(_TILE)}, {type_name(dot.dtype)})", _TILE) for dot in dots}
        sums = {dot: emit.assign("product", zeros[dot]) for dot in dots}
        invariant = (s for dot in dots for n in walk(dot.args[:2], scope.known) if inner in n.axes for s in n.inputs)
        emit.hoist([source for source in dict.fromkeys(invariant) if source.axes <= set(self.nest.axes)], scope)
        counter, (limits, offset) = (
            Code("0" if is_one_step else emit.names.fresh("first_k")),
            self._inner_range(first, scope, stop),
        )
        with nullcontext() if is_one_step else self.lines.block(f"for {counter.text} in range({limits}):"):
            self.starts[inner] = emit.assign("chunk_k", infix(offset, "+", counter, SUM)) if offset else counter
            inside, sides = scope.child(), dict[object, Scope]()
            for dot, total in sums.items():
                operands = [self._operand(dot, side, inside, stop, sides).text for side in range(2)]
                if dot.args[0].dtype is torch.float32 and dot.data == "exact" and not is_one_step:
                    # A sum in blocks is the more accurate. Triton would fold a plain add into the dot.
                    step = f"tl.dot({', '.join([*operands, *self._precision(dot)])})"
                    self.lines.add(f"{total.text} = tl.fma({step}, 1.0, {total.text})")
                else:
                    self.lines.add_call(f"{total.text} = tl.dot(", [*operands, total.text, *self._precision(dot)], ")")
        scope.known.update(sums)

    def _precision(self, dot: Expr) -> list[str]:
        dtype = dot.args[0].dtype
        if dtype in FP8:  # tensor cores keep only 14 bits of such sums, so each step's is moved to float32
            return [f"max_num_imprecise_acc={self.steps[dot]}"] * (dot.data == "exact")
        return spelling.dot_settings(dtype, dot.data)

    def _is_per_lane(self, whole: Expr) -> bool:
        """A tile's row lies in four lanes, so it is cheap to reduce, and registers are scarce."""
        return False

    def _update(self, reduction: Expr, state: list[Code], scope: Scope, turn: Code, backwards: bool) -> None:
        """A reduction that picks one column of each row skips the tiles that hold none of those."""
        if (column := picked_column(reduction, self.nest.cols)) is None:
            return super()._update(reduction, state, scope, turn, backwards)
        self.emit.value(reduction.args[0].args[1], scope)  # outside the branch, since others need it too
        place = self.emit.assign("place", infix(self.emit.value(column, scope), "-", self.starts[self.nest.cols], SUM))
        is_here = scope.spread(Code(f"({place.text} >= 0) & ({place.text} < {self.col_block})", place.dims), _ROW)
        with self.lines.block(f"if tl.max(({is_here.text}).to(tl.int32)) != 0:"):
            return super()._update(reduction, state, scope.child(), turn, backwards)

    def _ends_early(self) -> bool:
        cols = self.nest.cols.extent
        return self.nest.col_span is not None and type(cols) is int and cols % self.part.col_block == 0

    def _loop_options(self, unroll: int) -> list[str]:
        if all(map(self._is_one_step, self.nest.dots)):  # this also prefetches what the epilogue loads
            return super()._loop_options(unroll)
        return ["flatten=True"] * self.multiply.is_flat
