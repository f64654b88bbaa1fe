"""Prints a part that walks along its scores. A program takes one block of rows, and one block of scores at a time.

The blocks that its mask empties are skipped. Those that it leaves whole get a loop of their own, with no masks.
A masked-out NaN would still spoil a sum, as a weight of zero times NaN. So a program that ends with NaN walks its
blocks again. This time it leaves each masked-out term out, and takes a formula's rare branches too.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from fusegen.codegen.triton import spelling
from fusegen.codegen.triton.spelling import COMPARE, PRODUCT, SUM, type_name
from fusegen.codegen.triton.values import Code, Dims, Emitter, Scope, all_of, function, infix
from fusegen.ir.expr import FALSE, INNER, SOFTMAX_WALKS, TRUE, WALKS, Expr, rewrite, substitute, walk, where
from fusegen.ir.index import Axis, index_of, volume
from fusegen.ir.sizes import ceil_quotient, divides
from fusegen.lowering.ops.reducing.masks import conditions_of, kept_by
from fusegen.scheduler.attention.ranges import divisions_of, grain_of
from fusegen.scheduler.cost.attention import SMALLEST, formulas_of, padded, ranges_of, score_cols
from fusegen.scheduler.plans import BATCH, Part

_TILE: Dims = frozenset({"row", "col"})
_ROW: Dims = frozenset({"row"})
BAND_BYTES = 16 * 2**20  # of the operands of those heads whose programs run together, which the cache should hold


class AttentionBody:
    def __init__(self, part: Part, emit: Emitter) -> None:
        self.part, self.nest, self.emit, self.lines = part, part.nest, emit, emit.lines
        (self.walked,), self.cols = part.nest.walks[0].combined_axes, score_cols(part.nest)
        self.formulas = formulas_of(part.nest)
        # One number for each block, such as its kind. Triton would pass it through shared memory, between barriers.
        varying = (load for load in part.nest.loads if self.walked in load.axes and load.dtype.itemsize <= 4)
        emit.looked_up |= {load for load in varying if grain_of(load, self.walked) % part.col_block == 0}
        self.first_col = Code("0")  # of the current block of scores
        self.sums: dict[Expr | str, Code] = {}  # by walk, and a softmax's by "peak" and "total"

    def write(self, program: Code) -> None:
        scope = Scope(shape={"row": "1", "col": "1"})
        row_tile, col_tile = self._find_tile(program, scope)
        first_row = self.emit.assign("first_row", self._scaled(row_tile, self.part.row_block))
        if self.cols == self.walked:
            self._write_rows(scope, first_row)
        else:
            self._write_tile(scope, first_row, col_tile)
        self.lines.drop_unused(r"tl\.arange")  # each scope binds its coordinates, whether it needs them or not

    def _write_tile(self, scope: Scope, first_row: Code, col_tile: Code) -> None:
        """One tile of scores, summed over the batch."""
        scope = self._along(scope, self.nest.rows, "row", self.part.row_block, first_row)
        self.first_col = self.emit.assign("first_col", self._scaled(col_tile, self.part.col_block))
        scope = self._along(scope, self.nest.cols, "col", self.part.col_block, self.first_col)
        self._hoist(scope)
        self._start_sums(scope)
        with self._loop(self.emit.size(self.walked.extent).text, "item", self.part.stages) as item:
            inside = scope.child()
            inside.known[self.walked.id] = item
            self._step(inside, {})
        self._store(scope, self.sums)

    def _write_rows(self, scope: Scope, first_row: Code) -> None:
        nest, (rows, results) = self.nest, self._start_rows(scope, first_row, self.part.row_block)
        limits, sums = self._walk_along_rows(rows), self.sums
        if all(kept_by(each) is TRUE and self.formulas[each.args[0]] is each.args[0] for each in nest.walks):
            return self._store(results, sums)
        checked = [sums[each] for each in nest.walks if each in sums] or [sums["total"]]
        with self.lines.block(f"if fg.has_nan({' + '.join(total.text for total in checked)}):"):
            self.lines.add("# It may have come from beneath the mask, or from huge scores.")
            self._walk_again(scope, first_row, limits)
        with self.lines.block("else:"):
            return self._store(results, sums)

    def _start_rows(self, scope: Scope, first_row: Code, block: int) -> tuple[Scope, Scope]:
        """The scopes of a block of rows, and of its results."""
        rows, width = self._along(scope, self.nest.rows, "row", block, first_row), self.nest.cols.extent
        results = rows if width == 1 else self._along(rows, self.nest.cols, "col", padded(width))
        self._hoist(rows)
        self._start_sums(results)
        return rows, results

    def _store(self, results: Scope, sums: Mapping[Expr | str, Code]) -> None:
        for each in self.nest.walks:
            total = sums.get(each) or sums[each.op]
            finite = Code(f'tl.where({total.text} == float("-inf"), 0.0, {total.text})', _ROW)
            results.known[each] = finite if each.op == "peak" else total
        for store in self.nest.stores:
            self.emit.store(store, results)

    # Coordinates

    def _scaled(self, number: Code, block: int) -> Code:
        return infix(number, "*", Code(str(block)), PRODUCT)

    def _tiles(self, axis: Axis, block: int) -> Code:
        count = ceil_quotient(axis.extent, block)
        return Code(str(count)) if type(count) is int else Code(f"tl.cdiv({self.emit.size(axis.extent).text}, {block})")

    def _find_tile(self, program: Code, scope: Scope) -> tuple[Code, Code]:
        """Under a causal mask the last queries and the first keys have the most to do, so those start first."""
        nest, emit, col_tile = self.nest, self.emit, Code("0")
        if self.cols != self.walked:
            count = self._tiles(nest.cols, self.part.col_block)
            col_tile, program = infix(program, "%", count, PRODUCT), infix(program, "//", count, PRODUCT)
        row_bytes = sum(volume(dot.combined_axes) * dot.args[0].dtype.itemsize for dot in nest.dots) * 2 or 1
        band = Code(f"tl.maximum({BAND_BYTES // row_bytes} // {emit.size(self.cols.extent).within(PRODUCT + 1)}, 1)")
        band = Code(str(max(BAND_BYTES // row_bytes // self.cols.extent, 1))) if type(self.cols.extent) is int else band
        count, names = self._tiles(nest.rows, self.part.row_block), [emit.names.fresh(n) for n in ("batch", "row_tile")]
        args = program, emit.size(nest.batch.extent), count, band
        self.lines.add_call(f"{', '.join(names)} = fg.place_in_bands(", [arg.text for arg in args], ")")
        scope.known[BATCH], row_tile = Code(names[0]), Code(names[1])
        has_queries = nest.walks[0].op in SOFTMAX_WALKS or len(nest.walks) == 1
        return Code(f"{count.text} - 1 - {row_tile.text}", binds=SUM) if has_queries else row_tile, col_tile

    def _along(
        self, parent: Scope, axis: Axis, dim: str, block: int, first: Code | None = None, is_inside: bool = False
    ) -> Scope:
        """A scope in which a block of the axis lies along the dim."""
        emit, scope = self.emit, parent.child()
        lanes = f"tl.arange(0, {block})" + f".to({emit.index_type})" * (emit.index_type != "tl.int32")
        at = Code(lanes + ("[:, None]" if dim == "row" else "[None, :]"), frozenset({dim}))
        wish = {self.nest.rows: "row", self.cols: "col"}.get(axis, "feature")
        scope.known[axis.id] = at = emit.assign(wish, infix(first, "+", at, SUM) if first else at)
        for division in divisions_of(self.nest.nodes, axis) if first else ():
            if first and divides(block, division.by):  # it is the same all over the block
                scope.known[division] = infix(first, "//", Code(str(division.by)), PRODUCT)
        scope.shape[dim] = str(block)
        scope.masks.pop(dim, None)
        if not is_inside and not divides(block, axis.extent):
            scope.masks[dim] = emit.assign(f"{wish}_ok", infix(at, "<", emit.size(axis.extent), COMPARE))
        return scope

    # Dots

    def _operand(self, value: Expr, inner: Axis, precision: str, scope: Scope, along: Scope) -> Code:
        """A block of rows of the queries, keys, values or gradients. `along` has those rows on its row dim."""
        if (key := (value, precision)) not in scope.known:
            block = self._along(along, inner, "col", padded(inner.extent))
            is_plain = value.op == "load" and not value.mask and inner in value.axes
            code = self.emit.value(value, block.child(fills_zero=is_plain))
            for mask in () if is_plain else block.masks.values():
                code = function("tl.where", mask, code, Code(spelling.constant(0, value.dtype)))
            code = block.spread(code, _TILE)
            scope.known[key] = self.emit.assign("block", function("fg.to_tf32", code) if precision == "tf32" else code)
        return scope.known[key]

    def _sides(self, dot: Expr) -> tuple[Expr, Expr]:
        left, right = dot.args
        return (left, right) if self.cols in right.axes else (right, left)

    def _hoist(self, scope: Scope) -> None:
        for dot in self.nest.dots:
            if self.walked not in (left := self._sides(dot)[0]).axes:
                (inner,) = dot.combined_axes
                self._operand(left, inner, dot.data, scope, scope)
        varying = [n for n in walk(self.formulas.values(), set(self.nest.dots)) if self.walked in n.axes]
        fixed = (source for n in varying for source in n.inputs if self.walked not in source.axes)
        self.emit.hoist(
            [source for source in dict.fromkeys(fixed) if not any(n.op == "dot" for n in walk([source]))], scope
        )

    def _turned(self, scope: Scope) -> Scope:
        """A scope with the scores' columns on its row dim. It knows nothing that lies along either."""
        turned = Scope(shape={"row": scope.shape["col"], "col": "1"})
        turned.known.update({key: code for key, code in scope.known.items() if not code.dims})
        return self._along(turned, self.cols, "row", int(scope.shape["col"]), self.first_col, "col" not in scope.masks)

    def _dot(self, operands: Sequence[str], like: Expr) -> str:
        dtype = like.args[1].dtype
        precision = [f'input_precision="{"tf32" if like.data == "tf32" else "ieee"}"'] * (dtype is torch.float32)
        return f"tl.dot({', '.join([*operands, *precision])})"

    # The walk

    def _start_sums(self, results: Scope) -> None:
        """A softmax needs its peak and its total even where nothing stores them."""

        def start(key: Expr | str, wish: str, dims: Dims, value: float = 0) -> None:
            self.sums[key] = self.emit.assign(
                wish, Code(spelling.constant(value, torch.float32, results.block(dims)), dims)
            )

        self.sums = {}
        for each in self.nest.walks:
            if each.op in ("attend", "mix"):
                start(each, "mixed", _TILE)
            elif each.op == "sweep":
                start(each, "sweep", _ROW if self.cols == self.walked else _TILE)
        if self.nest.walks[0].op in SOFTMAX_WALKS:
            start("peak", "peak", _ROW, -math.inf)
            start("total", "total", _ROW)

    @contextlib.contextmanager
    def _loop(self, limits: str, wish: str, stages: int) -> Iterator[Code]:
        name = self.emit.names.fresh(wish)
        with self.lines.block(f"for {name} in tl.range({limits}, num_stages={stages}):"):
            yield (
                Code(name)
                if self.emit.index_type == "tl.int32"
                else self.emit.as_tensor(Code(name), self.emit.index_type)
            )

    def _walk_along_rows(self, scope: Scope) -> str:
        """Returns the limits of the positions that it visits."""
        emit, block, stages = self.emit, self.part.col_block, self.part.stages
        length, ranges = emit.size(self.walked.extent), ranges_of(self.nest)
        if ranges:
            names = [emit.names.fresh(wish) for wish in ("first", "first_whole", "stop_whole", "stop")]
            row_ok = scope.masks.get("row", Code("True"))
            args = [scope.spread(code, _ROW).text for code in emit.values(ranges, scope)]
            self.lines.add_call(f"{', '.join(names)} = fg.block_ranges(", [*args, row_ok.text, str(block)], ")")
            first, first_whole, stop_whole, stop = names
        else:
            whole = self.walked.extent // block * block if type(self.walked.extent) is int else None
            first, first_whole, stop = "0", "0", length.text
            stop_whole = f"{length.within(PRODUCT)} // {block} * {block}" if whole is None else str(whole)
        if stop_whole != "0":
            with self._loop(f"{first_whole}, {stop_whole}, {block}", "first_col", stages) as start:
                self._step(
                    self._columns(scope, start, block, is_inside=True), self._unmasked() if ranges else self.formulas
                )
        if ranges:
            gap = emit.assign("gap", Code(f"{stop_whole} - {first_whole}")).text
            with self._loop(f"{first}, {stop} - {gap}, {block}", "edge", stages) as edge:
                start = emit.assign("first_col", Code(f"{edge.text} + tl.where({edge.text} < {first_whole}, 0, {gap})"))
                self._step(self._columns(scope, start, block), self.formulas)
        elif not divides(block, self.walked.extent):
            is_sure = type(self.walked.extent) is int
            with contextlib.nullcontext() if is_sure else self.lines.block(f"if {stop_whole} < {stop}:"):
                self._step(self._columns(scope, Code(stop_whole, binds=PRODUCT), block), self.formulas)
        return f"{first}, {stop}"

    def _unmasked(self) -> dict[Expr, Expr]:
        """Each formula as it reads where all the conditions hold."""
        conditions = conditions_of(self.nest.walks)
        held = {c.args[0] if c.op == "not" else c: FALSE if c.op == "not" else TRUE for c in conditions}
        return dict(zip(self.formulas, rewrite([*self.formulas.values()], known=held), strict=True))

    def _walk_again(self, scope: Scope, first_row: Code, limits: str) -> None:
        """In the smallest tiles and with no pipeline. With larger ones, ptxas gives the whole kernel more registers."""
        masked = {
            each.args[0]: where(kept_by(each), each.args[0], -math.inf if each.op in SOFTMAX_WALKS else 0)
            for each in self.nest.walks
        }
        stop_row = f"tl.minimum({first_row.text} + {self.part.row_block}, {self.emit.size(self.nest.rows.extent).text})"
        with self._loop(f"{first_row.text}, {stop_row}, {SMALLEST}", "first_row", stages=1) as start_row:
            rows, results = self._start_rows(scope, start_row, SMALLEST)
            with self._loop(f"{limits}, {SMALLEST}", "first_col", stages=1) as start:
                self._step(self._columns(rows, start, SMALLEST), masked, is_careful=True)
            self._store(results, self.sums)

    def _columns(self, scope: Scope, first: Code, block: int, is_inside: bool = False) -> Scope:
        self.first_col = first
        return self._along(scope, self.walked, "col", block, first, is_inside)

    def _step(self, scope: Scope, formulas: Mapping[Expr, Expr], is_careful: bool = False) -> None:
        """`formulas` has those that read otherwise in this block."""
        emit, nest, turned = self.emit, self.nest, self._turned(scope)
        for dot in nest.dots:
            (left, right), (inner,) = self._sides(dot), dot.combined_axes
            sides = (
                self._operand(value, inner, dot.data, scope, along) for value, along in ((left, scope), (right, turned))
            )
            scope.known[dot] = emit.assign(
                "scores", Code(self._dot([next(sides).text, f"tl.trans({next(sides).text})"], dot), _TILE)
            )
        if (first := nest.walks[0]).op in SOFTMAX_WALKS:
            shares = self._softmax_step(formulas.get(first.args[0], first.args[0]), first, scope)
        for each in nest.walks:
            formula = formulas.get(each.args[0], each.args[0])
            if each.op == "sweep":
                self._add_up(each, formula, scope)
            elif each.op == "mix":
                weights = self._masked(emit.value(formula, scope), 0, formula.dtype, scope)
                self._mix(each, weights, scope, turned, is_careful)
            elif each.op == "attend":
                factor = formulas.get(each.args[2], each.args[2])
                weights = shares if factor.is_const(1) else infix(shares, "*", emit.value(factor, scope), PRODUCT)
                self._mix(each, weights.to(type_name(each.args[1].dtype)), scope, turned, is_careful)

    def _masked(self, code: Code, otherwise: float, dtype: torch.dtype, scope: Scope) -> Code:
        code = scope.spread(code, _TILE)
        beyond = Code(spelling.literal(otherwise, dtype) or spelling.constant(otherwise, dtype))
        return function("tl.where", scope.masks["col"], code, beyond) if "col" in scope.masks else code

    def _add_up(self, each: Expr, formula: Expr, scope: Scope) -> None:
        term = self._masked(self.emit.value(formula, scope), 0, formula.dtype, scope).text
        self.lines.add(
            f"{self.sums[each].text} += {term if self.cols != self.walked else f'tl.sum({term}, 1, keep_dims=True)'}"
        )

    def _softmax_step(self, logit: Expr, like: Expr, scope: Scope) -> Code:
        """Rescales what has been summed to the new peak, and gives this block's weights."""
        peak, total, scale = self.sums["peak"].text, self.sums["total"].text, like.args[WALKS[like.op] - 1]
        block = self._masked(self.emit.value(logit, scope), -math.inf, torch.float32, scope)
        weights, rescale = (self.emit.names.fresh(wish) for wish in ("weights", "rescale"))
        args = [
            block.text,
            peak,
            total,
            spelling.literal(scale.data, scale.dtype) or self.emit.value(scale, scope).text,
        ]
        self.lines.add_call(f"{weights}, {rescale}, {peak}, {total} = fg.online_softmax(", args, ")")
        self.lines.add(*(f"{self.sums[each].text} *= {rescale}" for each in self.nest.walks if each.op == "attend"))
        return Code(weights, _TILE)

    def _mix(self, each: Expr, weights: Code, scope: Scope, turned: Scope, is_careful: bool) -> None:
        inner = Axis(INNER, self.nest.cols.extent)  # so that a block which a score's dot has loaded serves here too
        values = self._operand(
            substitute(each.args[1], {self.nest.cols: index_of(inner)}), inner, each.data, scope, turned
        )
        weights = self.emit.assign("weights", function("fg.to_tf32", weights) if each.data == "tf32" else weights)
        total = self.sums[each].text
        if is_careful:
            is_kept = all_of([*scope.mask(frozenset({"col"})), self.emit.value(kept_by(each), scope)])
            assert is_kept
            self.lines.add_call(f"{total} += fg.infinite_product(", [weights.text, is_kept.text, values.text], ")")
            values = function("fg.finite_part", values)
        self.lines.add(f"{total} = {self._dot([weights.text, values.text, total], each)}")
