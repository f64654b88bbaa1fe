"""Builds the kernel IR of attention. A program takes one block of rows, and one block of scores at a time.

The blocks that its mask empties are skipped. Those that it leaves whole get a loop of their own, with no masks.
A masked-out NaN would still spoil a sum, as a weight of zero times NaN. So a program that ends with NaN goes over its
blocks again. This time it leaves each masked-out term out, and takes a formula's rare branches too.
"""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence

import torch

from fusegen.ir.expr import (
    FALSE,
    RUN,
    SOFTMAX_WALKS,
    TRUE,
    WALKS,
    Expr,
    apply,
    const,
    grain_of,
    rewrite,
    substitute,
    var,
    walk,
    where,
)
from fusegen.ir.index import Axis, Loaded, index_of, volume
from fusegen.ir.kernel.statements import PROGRAM, UNBOUNDED, Carry, Fetch, For, If, Kernel, Let, Statement, Tile, Unpack
from fusegen.ir.kernel.values import count_of, fill, fold, inside, matmul, narrow, position, quotient, spread, tile
from fusegen.ir.sizes import divides, next_power_of_2
from fusegen.lowering.ops.attention.masks import conditions_of, kept_by, usual_form
from fusegen.scheduler.kernels.descriptors import SMALLEST_BLOCK
from fusegen.scheduler.kernels.tiles import COUNTERS, held_rows
from fusegen.scheduler.plans import Nest, Part
from fusegen.scheduler.weights.packing import from_words

BAND_BYTES = 16 * 2**20  # of the operands of those heads whose programs run together, which the cache should hold
FEATURES = 2000  # added to a head's width, the id of its axis
COL_START, ROW_START, RUN_NUMBER = (Axis(COUNTERS + n, UNBOUNDED) for n in range(3))  # the loops' counters

Sums = dict[Expr | str, Expr]  # by walk, and a softmax's by "peak" and "total"


def _scalars(*names: str) -> tuple[Expr, ...]:
    return tuple(var(name, torch.int64) for name in names)


def score_cols(nest: Nest) -> Axis:
    """The axis that the scores have beside the nest's rows."""
    first = nest.walks[0]
    return nest.cols if first.op == "sweep" and nest.cols.extent != 1 else next(iter(first.combined_axes))


def ranges_of(walk: Expr) -> tuple[Expr, ...]:
    return walk.args[WALKS[walk.op] :]


class AttentionBuilder:
    def __init__(self, part: Part) -> None:
        self.tiling, self.nest, nest, self.numbers = part.tiling, part.nest, part.nest, itertools.count()
        formulas = (arg for w in nest.walks for arg in (w.args[:3:2] if w.op == "attend" else w.args[:1]))
        self.formulas = {formula: usual_form(formula) for formula in formulas}  # what is worked out for each score
        self.ranges = ranges_of(nest.walks[0])
        (self.walked,), self.cols = nest.walks[0].combined_axes, score_cols(nest)
        self.rows = held_rows(nest.rows)
        self.features = {nest.cols.extent: nest.cols} if nest.cols.extent != 1 and nest.cols != self.cols else {}
        operands = {dot: self._operands(dot) for dot in nest.dots}
        self.scores = {
            dot: matmul(*sides, self.features[volume(dot.combined_axes)], precision=dot.data)
            for dot, sides in operands.items()
        }

    def kernel(self) -> Kernel:
        features = [tile("feature", axis, max(next_power_of_2(n), SMALLEST_BLOCK)) for n, axis in self.features.items()]
        body = self._sum_over_batch() if self.cols != self.walked else self._along_rows()
        # One number for each block, such as its kind. Triton would pass it through shared memory, between barriers.
        varying = (load for load in self.nest.loads if self.walked in load.axes and load.dtype.itemsize <= 4)
        positions = set(walk(value for load in self.nest.loads for value in load.indices[0].values))  # pipelined
        varying = (load for load in varying if load.dtype is not torch.bool and load not in positions)
        uniform = frozenset(load for load in varying if grain_of(load, self.walked) % self.tiling.col_block == 0)
        return Kernel((self.rows, self.cols, *self.features.values()), (*features, *body), looked_up=uniform)

    # Tiles

    def _find_rows(self, program: Expr) -> tuple[list[Statement], Expr]:
        """Under a causal mask the last queries and the first keys have the most to do, so those start first."""
        nest, block, (batch, row_tile) = self.nest, self.tiling.row_block, _scalars("batch", "row_tile")
        row_bytes = sum(volume(dot.combined_axes) * dot.args[0].dtype.itemsize for dot in nest.dots) * 2 or 1
        band = quotient(position(BAND_BYTES // row_bytes), position(self.cols.extent))
        band = position(max(band.data, 1)) if band.op == "const" else apply("maximum", band, 1)
        count = count_of(nest.rows.extent, block)
        place = Unpack((batch, row_tile), "place_in_bands", (program, position(nest.batch.extent), count, band))
        has_queries = nest.walks[0].op in SOFTMAX_WALKS or len(nest.walks) == 1
        first = narrow((count - 1 - row_tile if has_queries else row_tile) * block)
        return [place, Tile("batch", nest.batch, batch), Let(first, "first_row")], first

    def _hold_rows(self, first: Expr, block: int) -> Tile:
        return tile("row", self.nest.rows, block, first)._replace(axis=self.rows)

    def _operands(self, dot: Expr) -> tuple[Expr, Expr]:
        """A block of the rows' queries, keys, values or gradients, and one of the columns'."""
        (inner,), sides = dot.combined_axes, dot.args if self.cols in dot.args[1].axes else dot.args[::-1]
        feature = self.features.setdefault(inner.extent, Axis(FEATURES + inner.extent, inner.extent))
        left, right = rewrite([substitute(side, {inner: index_of(feature)}) for side in sides], from_words)
        return fill(left, 0, (self.rows, feature)), fill(right, 0, (self.cols, feature))

    def _invariants(self) -> list[Statement]:
        lefts = [score.args[0] for score in self.scores.values() if self.walked not in score.args[0].axes]
        varying = [n for n in walk(self.formulas.values(), set(self.nest.dots)) if self.walked in n.axes]
        fixed = (source for n in varying for source in n.inputs if self.walked not in source.axes)
        plain = (source for source in fixed if source.op != "const" and all(n.op != "dot" for n in walk([source])))
        return [Let(value) for value in dict.fromkeys((*lefts, *plain))]

    # One step

    def _empty_sums(self) -> Sums:
        """A softmax needs its peak and its total even where nothing stores them."""
        starts: dict[Expr | str, float] = {each: 0.0 for each in self.nest.walks if each.op not in ("peak", "total")}
        starts |= {"peak": -math.inf, "total": 0.0} if self.nest.walks[0].op in SOFTMAX_WALKS else {}
        return {key: const(start, torch.float32) for key, start in starts.items()}

    def _variable(self, key: Expr | str) -> Expr:
        name = key if isinstance(key, str) else "sweep" if key.op == "sweep" else "mixed"
        axes = [self.rows] if isinstance(key, str) else [self.rows, self.nest.cols]
        return var(f"{name}.{next(self.numbers)}", torch.float32, axes)

    def _softmax_step(self, logit: Expr, sums: Sums) -> tuple[list[Statement], Expr, Sums]:
        """This block's weights, and the sums rescaled to the new peak.

        The scale is not fused into the subtraction: the peak's own exponent must be zero, however large the logits are.
        """
        like = self.nest.walks[0]
        rate = like.args[WALKS[like.op] - 1].data / math.log(2)
        logits = fill(spread(logit, (self.rows, self.cols)), -math.inf, [self.cols])
        peak = apply("maximum", sums["peak"], fold("max", logits, self.cols))
        shift = where(peak.eq(-math.inf), 0, peak)
        weights, rescale = (apply("quick_exp2", (value - shift) * rate) for value in (logits, sums["peak"]))
        total = apply("fma", sums["total"], rescale, fold("sum", weights, self.cols))
        named = {"logits": logits, "new_peak": peak, "shift": shift, "weights": weights, "rescale": rescale}
        placed: list[Statement] = [Let(value, name) for name, value in (named | {"new_total": total}).items()]
        return placed, weights, {key: sum * rescale for key, sum in sums.items()} | {"peak": peak, "total": total}

    def _mixed(self, each: Expr, weights: Expr, total: Expr, is_careful: bool) -> Expr:
        values = fill(rewrite(each.args[1:2], from_words)[0], 0, (self.cols, self.nest.cols))
        if is_careful:
            kept = fill(spread(where(kept_by(each), weights, math.nan), [self.rows]), math.nan, [self.cols])
            total = matmul(kept, values, self.cols, total, "infinite")
            values = where(abs(values.widen()) < math.inf, values, const(0, values.dtype))
        return matmul(weights, values, self.cols, total, each.data)

    def _step(self, formulas: Mapping[Expr, Expr], sums: Sums, is_careful: bool) -> tuple[list[Statement], Sums]:
        """`formulas` has each as it reads in this block."""
        scores, first = (self.rows, self.cols), self.nest.walks[0]
        formula = dict(zip(formulas, rewrite([*formulas.values()], known=self.scores), strict=True))
        # No pipeline takes the values' scales, and no load passes the barriers of a fold.
        beside = walk(each.args[1] for each in self.nest.walks if each.op == "attend")
        scales = tuple(n for n in beside if n.op == "load" and self.cols in n.axes and self.nest.cols not in n.axes)
        body: list[Statement] = [Fetch(scales)] if scales and self.tiling.stages > 1 else []
        body += [Let(score, "scores") for score in self.scores.values()]
        if first.op in SOFTMAX_WALKS:
            placed, shares, sums = self._softmax_step(formula[first.args[0]], sums)
            body += placed
        sums = dict(sums)
        for each in (each for each in self.nest.walks if each in sums):
            if each.op == "attend":
                weights = (shares * formula[each.args[2]]).to(each.args[1].dtype)
            else:
                weights = fill(spread(formula[each.args[0]], scores), 0, [self.cols])
            if each.op == "sweep":
                sums[each] += fold("sum", weights, self.cols) if self.cols == self.walked else weights
            else:
                body.append(Let(weights, "weights"))
                sums[each] = self._mixed(each, weights, sums[each], is_careful)
        return body, sums

    # Loops

    def _loop(self, head: For, formulas: Mapping[Expr, Expr], sums: Sums, is_careful: bool = False) -> tuple[For, Sums]:
        """The loop with a step added to its body, and the sums after it."""
        before, after = ({key: self._variable(key) for key in sums} for _ in range(2))
        body, nexts = self._step(formulas, before, is_careful)
        carries = tuple(Carry(before[key], sums[key], nexts[key], after[key]) for key in sums)
        return head._replace(body=(*head.body, *body), carries=carries), after

    def _over_columns(self, start: Expr, stop: Expr, block: int, stages: int, is_inside: bool = False) -> For:
        cols = tile("col", self.cols, block, position(COL_START))
        cols = cols._replace(stop=None) if is_inside else cols
        return For("first_col", COL_START, start, stop, position(block), (cols,), stages=stages)

    def _stores(self, sums: Sums) -> tuple[Statement, ...]:
        totals = {each: sums.get(each) or sums[each.op] for each in self.nest.walks}
        finite = {each: where(peak.eq(-math.inf), 0, peak) for each, peak in totals.items() if each.op == "peak"}
        return rewrite(self.nest.stores, known=totals | finite)

    def _sum_over_batch(self) -> list[Statement]:
        """For one tile of scores."""
        block, program = self.tiling.col_block, position(PROGRAM)
        count = count_of(self.cols.extent, block)
        head, first_row = self._find_rows(quotient(program, count))
        cols = tile("col", self.cols, block, apply("int_rem", program, count) * block)
        items = For(
            "item", self.walked, position(0), position(self.walked.extent), position(1), (), (), self.tiling.stages
        )
        loop, sums = self._loop(items, self.formulas, self._empty_sums())
        rows = self._hold_rows(first_row, self.tiling.row_block)
        again, careful = self._loop(items._replace(stages=1), self._masked(), self._empty_sums())
        return [*head, rows, cols, *self._invariants(), loop, *self._unless_nan(sums, again, *self._stores(careful))]

    def _unmasked(self) -> dict[Expr, Expr]:
        """Each formula as it reads where all the conditions hold."""
        conditions, dots = conditions_of(self.nest.walks), {dot: dot for dot in self.scores}
        held = {c.args[0] if c.op == "not" else c: FALSE if c.op == "not" else TRUE for c in conditions}
        return dict(zip(self.formulas, rewrite([*self.formulas.values()], known=held | dots), strict=True))

    def _within_ranges(self, ranges: Sequence[Expr], sums: Sums) -> tuple[list[Statement], Sums, tuple[Expr, Expr]]:
        """The whole blocks, and then those on either side of them. Also where the first starts and the last stops."""
        block, stages = self.tiling.col_block, self.tiling.stages
        first, first_whole, stop_whole, stop = limits = _scalars("first", "first_whole", "stop_whole", "stop")
        args = *(spread(value, [self.rows]) for value in ranges), inside(self.rows), position(block)
        whole = self._over_columns(first_whole, stop_whole, block, stages, is_inside=True)
        # A range that moves with the row is taken to be causal, and one that moves with the batch to be padded.
        axes = {axis for value in self.ranges for axis in value.axes}
        share = 0.5 if self.nest.rows in axes else 0.75 if self.nest.batch in axes else 1
        whole, sums = self._loop(whole._replace(likely=(share, -0.5)), self._unmasked(), sums)
        gap, edge = narrow(stop_whole - first_whole), position(COL_START)
        start = narrow(edge + where(edge < first_whole, 0, gap))
        cols = Let(start, "first_col"), tile("col", self.cols, block, start)
        edges = For("edge", COL_START, first, stop - gap, position(block), cols, stages=stages, likely=(0, 1))
        edges, sums = self._loop(edges, self.formulas, sums)
        return [Unpack(limits, "block_ranges", args), whole, Let(gap, "gap"), edges], sums, (first, stop)

    def _in_runs(self, first_row: Expr) -> tuple[list[Statement], Sums, tuple[Expr, Expr]]:
        """All the rows of a tile have the same runs."""
        *ranges, total = rewrite(self.ranges, known={RUN: position(RUN_NUMBER)})
        total = substitute(total, {self.nest.rows: index_of(Loaded(first_row, self.nest.rows.extent))})
        starts = self._empty_sums()
        before, after = ({key: self._variable(key) for key in starts} for _ in range(2))
        body, nexts, _ = self._within_ranges(ranges, before)
        carries = tuple(Carry(before[key], starts[key], nexts[key], after[key]) for key in starts)
        loop = For("run", RUN_NUMBER, position(0), total, position(1), tuple(body), carries, stages=1)
        return [loop], after, (position(0), position(self.cols.extent))

    def _everywhere(self) -> tuple[list[Statement], Sums, tuple[Expr, Expr]]:
        """The whole blocks, and then what is left."""
        block, length, sums = self.tiling.col_block, position(self.cols.extent), self._empty_sums()
        stop_whole = length if divides(block, self.cols.extent) else quotient(length, position(block)) * block
        loops: list[Statement] = []
        for start, stop, stages in ((position(0), stop_whole, self.tiling.stages), (stop_whole, length, 1)):
            if start is not stop:
                head = self._over_columns(start, stop, block, stages, is_inside=stop is stop_whole)
                loop, sums = self._loop(head, self.formulas, sums)
                loops.append(loop._replace(likely=(0, 0)) if loops else loop)  # the first stands for both
        return loops, sums, (position(0), length)

    def _masked(self) -> dict[Expr, Expr]:
        return {formula: formula for formula in self.formulas} | {
            each.args[0]: where(kept_by(each), each.args[0], -math.inf if each.op in SOFTMAX_WALKS else 0)
            for each in self.nest.walks
        }

    def _again(self, first_row: Expr, limits: tuple[Expr, Expr]) -> For:
        """In the smallest tiles and with no pipeline. With larger ones, ptxas gives the whole kernel more registers."""
        head = self._over_columns(*limits, SMALLEST_BLOCK, 1)
        loop, sums = self._loop(head, self._masked(), self._empty_sums(), is_careful=True)
        stop_row = apply("minimum", first_row + self.tiling.row_block, position(self.nest.rows.extent))
        body = self._hold_rows(position(ROW_START), SMALLEST_BLOCK), *self._invariants(), loop, *self._stores(sums)
        return For("first_row", ROW_START, first_row, stop_row, position(SMALLEST_BLOCK), body, stages=1)

    def _along_rows(self) -> list[Statement]:
        body, first_row = self._find_rows(position(PROGRAM))
        if self.ranges[3:]:
            loops, sums, limits = self._in_runs(first_row)
        else:
            loops, sums, limits = (
                self._within_ranges(self.ranges, self._empty_sums()) if self.ranges else self._everywhere()
            )
        work = *self._invariants(), *loops, *self._unless_nan(sums, self._again(first_row, limits))
        if guard := self.nest.guard:
            is_needed = fill(spread(guard, [self.rows]).to(torch.int32), 0, [self.rows])
            work = (If(fold("max", is_needed, self.rows).ne(0), work),)
        return [*body, self._hold_rows(first_row, self.tiling.row_block), *work]

    def _unless_nan(self, sums: Sums, *again: Statement) -> Sequence[Statement]:
        """Stores the sums, or else walks again."""
        nest = self.nest
        is_exact = all(usual is formula for formula, usual in self.formulas.items())
        if is_exact and all(kept_by(each) is TRUE for each in nest.walks):
            return self._stores(sums)
        total = functools.reduce(operator.add, [sums[each] for each in nest.walks if each in sums] or [sums["total"]])
        for axis in (axis for axis in (nest.cols, self.rows) if axis in total.axes):
            total = fold("sum", total, axis)
        note = "a NaN may have come from beneath the mask, or from huge scores"
        return [If(total.ne(total), again, self._stores(sums), note=note, is_rare=True)]
