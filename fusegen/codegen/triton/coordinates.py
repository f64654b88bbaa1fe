"""Finds a program's tile of a part, and binds the coordinates and the masks of its rows and columns."""

from collections.abc import Sequence

from fusegen.codegen.triton.spelling import AND, COMPARE, PRODUCT, SUM
from fusegen.codegen.triton.values import Code, Emitter, Scope, function, infix
from fusegen.ir.index import Axis, index_of
from fusegen.ir.sizes import Size, canon, divides
from fusegen.scheduler.plans import (
    COL,
    COL_CHUNK,
    ROW,
    Held,
    Layout,
    Part,
)

LANE, EDGE = 2, 3  # the ids of the axes that stand in for the columns of a peeled row


class Coordinates:
    def __init__(self, part: Part, emit: Emitter, blocks: Sequence[str]) -> None:
        self.part, self.nest, self.emit, self.lines = part, part.nest, emit, emit.lines
        self.row_block, self.col_block, self.stages = blocks
        self.segments = part.kind.segments if isinstance(part.kind, Held) else 1
        self.has_row_block = part.row_block != 1
        self.col_program = Code("0")

    def _count(self, size: Size, extent: Size, step: Code) -> Code:
        """How many steps cover the extent: a literal if `size` is one."""
        return self.emit.size(size) if type(size) is int else function("tl.cdiv", self.emit.size(extent), step)

    def _scaled(self, number: Code, block: str) -> Code:
        return number if block == "1" else infix(number, "*", Code(block), PRODUCT)

    def _find_tile(self, program: Code, y: Code | None, scope: Scope) -> Code | None:
        nest, emit = self.nest, self.emit
        row_program: Code | None = y or program
        if self.part.col_programs == 1:
            row_program = None if nest.rows.extent == 1 else row_program
        elif y or nest.rows.extent == 1:
            self.col_program, row_program = program, y
        else:
            count = self._count(
                self.part.col_programs,
                nest.cols.extent,
                emit.size(nest.col_span) if nest.col_span else Code(self.col_block),
            )
            if nest.col_span and type(self.part.col_programs) is not int:
                count = function("tl.maximum", count, Code("2"))
            # Programs that follow each other touch memory that lies side by side.
            if nest.layout is Layout.ACROSS:
                count = self._count(self.part.row_programs, nest.rows.extent, Code(self.row_block))
            count = emit.assign("tiles", count) if not count.text.isdigit() else count
            fast, slow = infix(program, "%", count, PRODUCT), infix(program, "//", count, PRODUCT)
            row_program, col_program = (fast, slow) if nest.layout is Layout.ACROSS else (slow, fast)
            self.col_program = emit.assign("chunk" if nest.combines else "col_tile", col_program)
        scope.known[COL_CHUNK] = self.col_program
        return row_program

    def _lanes(self, dim: str, block: str) -> Code:
        text = f"tl.arange(0, {block})"
        if dim == "col" and (limit := self.part.vector_limit):  # Triton's vectors are as wide as the known alignment
            text = f"tl.max_contiguous(tl.multiple_of({text}, {limit}), {max(limit, 2)})"
        text += "" if self.emit.index_type == "tl.int32" else f".to({self.emit.index_type})"
        is_2d = self.has_row_block and self.nest.cols.extent != 1
        return Code(text + ("" if not is_2d else "[:, None]" if dim == "row" else "[None, :]"), frozenset({dim}))

    def _find_rows(self, scope: Scope, first: Code | None, stop: Code | None = None) -> None:
        extent = self.nest.rows.extent
        if extent == 1:
            return
        row = first or Code("0")
        if self.has_row_block:
            lanes = self._lanes("row", self.row_block)
            row = lanes if first is None else infix(first, "+", lanes, SUM)
            if self.nest.cols.extent != 1:
                scope.shape["col"] = "1"
        scope.known[ROW] = row = self.emit.assign("row", row)
        is_exact = all(divides(self.part.row_block, size) for size in (extent, self.nest.row_span or extent))
        if self.has_row_block and not is_exact:
            scope.masks["row"] = self.emit.assign("row_ok", infix(row, "<", stop or self.emit.size(extent), COMPARE))

    def _find_peel(self, scope: Scope) -> None:
        """Bind `head`, the columns before the first whole vector, and `body`, those in whole vectors."""
        assert self.part.peel
        (start, width), emit = self.part.peel, self.emit
        self.head = (start + (width - 1)) // width * width - start
        rest = emit.index(-self.head + self.nest.cols.extent, scope)
        if type(self.nest.cols.extent) is not int and self.head.terms:
            rest = function("tl.maximum", rest, Code("0"))
        whole = infix(infix(rest, "//", Code(str(width)), PRODUCT), "*", Code(str(width)), PRODUCT)
        self.body_width = emit.assign("body", whole)

    def _columns(self, parent: Scope, first: Code | None, eviction: str = "") -> Scope:
        """A scope for the block of columns that starts at `first`."""
        nest, emit, part = self.nest, self.emit, self.part
        scope = parent.child(eviction=eviction)
        if nest.cols.extent == 1:
            return scope
        scope.shape["col"] = self.col_block
        lanes = self._lanes("col", self.col_block)
        col = emit.assign("lane" if part.peel else "col", lanes if first is None else infix(first, "+", lanes, SUM))
        if part.peel:
            scope.known[LANE] = col
            scope.masks["col"] = emit.assign("lane_ok", infix(col, "<", self.body_width, COMPARE))
            return scope.child(moved={nest.cols: self.head + index_of(Axis(LANE, nest.cols.extent))})
        scope = scope.child(run=(nest.cols, "col", first or Code("0")))
        scope.known[COL] = col
        if first and nest.col_span is None and type(part.col_block) is int:
            scope = scope.child(block_start=(index_of(nest.cols), part.col_block, first))
        if nest.col_span is not None and not self._ends_early():
            is_exact = canon(nest.col_span * nest.col_chunks.extent) == nest.cols.extent
        else:
            is_exact = divides(part.col_block, nest.cols.extent)
            is_exact |= self.segments > 1 and int(first.text) + part.col_block <= nest.cols.extent  # type: ignore[union-attr]
        if not is_exact:
            scope.masks["col"] = emit.assign("col_ok", infix(col, "<", emit.size(nest.cols.extent), COMPARE))
        return scope

    def _segments(self, parent: Scope) -> list[Scope]:
        """A scope for each block of a held row."""
        starts = [Code(str(n * self.part.col_block)) for n in range(self.segments)] if self.segments > 1 else [None]
        return [self._columns(parent, start) for start in starts]

    def _edges(self, parent: Scope) -> Scope:
        """A scope for the few columns on either side of a peeled row's whole vectors."""
        assert self.part.peel
        emit, block = self.emit, str(2 * self.part.peel.width)
        scope = parent.child(moved={self.nest.cols: index_of(Axis(EDGE, self.nest.cols.extent))}, is_strided=True)
        scope.shape["col"] = block
        lane = self._lanes("col", block)
        col = infix(lane, "+", self.body_width, SUM)
        if self.head != index_of(0):
            lane = emit.assign("edge_lane", lane)
            is_head = infix(lane, "<", emit.index(self.head, parent), COMPARE)
            col = function("tl.where", is_head, lane, infix(lane, "+", self.body_width, SUM))
        scope.known[EDGE] = col = emit.assign("edge", col)
        inside = infix(col, "<", emit.size(self.nest.cols.extent), COMPARE)
        if self.nest.col_span is not None:
            inside = infix(inside, "&", Code(f"({self.col_program.text} == 0)"), AND)
        scope.masks["col"] = emit.assign("edge_ok", inside)
        return scope

    def _ends_early(self) -> bool:
        """Whether the last chunk of a split row takes fewer turns, so that none needs a mask."""
        return False
