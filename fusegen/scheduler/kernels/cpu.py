"""Builds a CPU's kernel. It holds one axis, in a block of any length, and steps through the other one by one."""

from collections.abc import Sequence
from dataclasses import replace

from fusegen.ir.expr import Expr, apply, walk
from fusegen.ir.index import index_of
from fusegen.ir.kernel.statements import Fetch, For, Kernel
from fusegen.ir.kernel.values import position, tile
from fusegen.ir.ops import cost_of
from fusegen.scheduler.kernels.lanes import Lanes, run_length
from fusegen.scheduler.kernels.rows import RowBuilder
from fusegen.scheduler.kernels.tiles import Columns, in_primitives
from fusegen.scheduler.plans import Launch, Layout, Part, Tiling

WORTH_KEEPING = 6  # instructions, from which a value is kept for a later pass and not computed again
MAX_STAGED = 4  # transposed tiles, which live on the stack


class CpuBuilder(RowBuilder):
    turns_back = False  # eager goes forwards, so that the last of several writes to one place stays

    def __init__(self, part: Part, launch: Launch) -> None:
        self.is_across, self.keeps = part.nest.layout is Layout.ACROSS, not part.tiling.is_looped
        nest, (rows, cols, *_) = in_primitives(part.nest, is_widened=True), part.tiling
        super().__init__(replace(part, nest=nest), launch)
        self.tiling = Tiling(rows, 1, is_looped=True) if self.is_across else Tiling(1, cols)
        self.rows = (self.nest.rows,) * self.is_across

    def kernel(self) -> Kernel:
        nest, number, block = self.nest, self.find_tile(), position(self.part.tiling.row_block)
        if nest.row_span is not None:
            self.sum_over_rows(number)
        elif self.is_across or nest.rows.extent == 1 or (block.is_const(1) and nest.layout is not Layout.TRANSPOSED):
            self.hold_rows(number * block)
            self.each_pass()
        else:
            first = self.named("first_row", number * block)
            with self.nested() as body:
                self.each_pass()
            stop = self.named("stop_row", apply("minimum", first + block, position(nest.rows.extent)))
            self.body.append(For("row", nest.rows, first, stop, position(1), tuple(body)))
        return Kernel((nest.rows if self.is_across else nest.cols,), tuple(self.body), 1, self.is_across)

    def guard_in(self, cols: Columns | None) -> None:
        return None

    def early_loads(self) -> list[Expr]:
        return []

    # Vectors along the columns

    def columns(self, first: Expr, segment: int = 0, is_reread: bool | None = None) -> Columns:
        nest, cols = self.nest, self.nest.cols
        if self.is_across or cols.extent == 1:
            return super().columns(first)
        block = tile("col", cols, nest.col_span or cols.extent if nest.combines else self.tiling.col_block, first)
        self.hold(block._replace(stop=position(cols.extent)) if nest.col_span else block)
        if nest.layout is Layout.TRANSPOSED:
            self.body.append(Fetch(tuple(self._running_down()[:MAX_STAGED]), self.part.tiling.row_block))
        return Columns((cols,), index_of(cols), {}, first)

    def _running_down(self) -> list[Expr]:
        """The loads whose tiles are worth transposing, so that a sweep finds their elements side by side."""
        nodes, rows = self.nest.nodes, self.nest.rows
        down, along = Lanes(nodes, rows, run_length(nodes, rows)), Lanes(nodes, self.nest.cols)
        plain = (load for load in self.nest.loads if load.mask is None and not load.indices[0].values)
        return [n for n in plain if down.step(n.indices[0]) == 1 and along.step(n.indices[0]) not in (None, 0, 1)]

    def whole_row(self) -> list[Columns]:
        return [self.columns(self.col_program * position(self.nest.col_span or 0))]

    def keep(self, roots: Sequence[Expr], later: Sequence[Expr], cols: Columns) -> None:
        costs, here = dict[Expr, int](), walk(roots, self.known) if self.keeps else []
        for node in (node for node in here if self.nest.cols in node.axes and node.op not in ("scan", "store")):
            beneath = sum(costs.get(source, 0) for source in set(node.inputs))
            costs[node] = min(cost_of(node.op) + beneath, WORTH_KEEPING)
        costly = {node for node, cost in costs.items() if cost == WORTH_KEEPING}
        sources = (source for node in walk(later, costly.union(roots, self.known)) for source in node.inputs)
        for value in self.at([source for source in dict.fromkeys(sources) if source in costly], cols):
            self.let(value)

    # Vectors along the rows, each of which has its own state

    def fetch(self, loads: Sequence[Expr]) -> None:
        """A sweep makes all its loads first anyway. One lane needs none."""
        for load in loads if self.nest.rows.extent == 1 else ():
            self.let(load)

    def turns(self) -> Expr:
        length, span = position(self.nest.cols.extent), position(self.nest.col_span or 0)
        left = length - self.col_program * span
        return self.named("turns", apply("minimum", span, left)) if self.nest.col_span else length
