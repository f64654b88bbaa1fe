"""Finds a program's tile of a part, and holds its rows and its columns."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from fusegen.ir.combiners import COMBINERS
from fusegen.ir.expr import Expr, apply, combine, rewrite, value_of, var, where
from fusegen.ir.index import Axis, Index, index_of
from fusegen.ir.kernel.statements import GRID, PROGRAM, UNBOUNDED, Let, Statement, Tile
from fusegen.ir.kernel.values import count_of, narrow, position, quotient, tile
from fusegen.ir.sizes import Size, canon, divides
from fusegen.scheduler.plans import ROW, Launch, Layout, Nest, Part
from fusegen.scheduler.target import VECTOR_BYTES

LANE, EDGE, SEGMENTS = 2, 3, 4  # the ids of the axes that stand in for the columns of a row that is peeled or divided
COUNTERS = 3000  # and of the first loop's counter


class Columns(NamedTuple):
    """One block of a row's columns."""

    axes: tuple[Axis, ...]  # the one that is held, unless the nest has just one column
    column: Index  # the one in each of its lanes
    known: dict[Expr, Expr]  # what the nest's scans and dots come to in it
    first: Expr


def in_primitives(nest: Nest, is_widened: bool = False) -> Nest:
    """Expands compound reductions into sums and maxima. On a row that is held or cached, the extra passes cost little.

    On a CPU or beside a recurrence, one lane takes a whole row. Its sums and products of float32 are then widened to
    float64, because one long chain would be less accurate than eager.
    """

    def accumulated(op: str, combiner: str, element: Expr) -> Expr:
        if combiner == "sum" and op == "reduce" and element.is_const(1):
            left = value_of(index_of(nest.col_chunks) * -(nest.col_span or 0) + nest.cols.extent)
            own = apply("minimum", apply("maximum", left, 0), value_of(nest.col_span)) if nest.col_span else left
            return own.to(element.dtype)
        is_long_chain = combiner in ("sum", "signed_sum") or (op, combiner) == ("scan", "prod")
        wide = element.to(torch.float64) if is_widened and is_long_chain and element.dtype is torch.float32 else element
        return combine(op, combiner, [wide], [nest.cols])[0].to(element.dtype)

    def expand(node: Expr) -> Expr | None:
        if node.op != "pick" or not (whole := node.args[0]).combined_axes <= {nest.cols}:
            return None
        if not whole.indices:
            return whole.args[node.data]
        if whole.op == "reduce":
            return COMBINERS[whole.data].collapse(whole.args, functools.partial(accumulated, "reduce"))[node.data]
        return accumulated("scan", whole.data, whole.args[0]) if len(whole.args) == 1 else None

    return nest.rewritten(expand) if nest.combines else nest


def vector_limit(part: Part) -> int | None:
    """Triton spaces a warp's lanes by an access's alignment, even if its mask then allows only narrower vectors."""
    nest, cols = part.nest, part.nest.cols.extent
    if part.peel or type(cols) is not int or part.tiling.segments > 1:
        return nest.vector_limit
    width = cols & -cols
    for access in (*nest.stores, *(load for load in nest.loads if nest.rows in load.axes)):
        start = access.indices[0] - index_of(nest.cols)
        is_aligned = all(divides(2 * width, size) for size in (start.const, *(step for _, step in start.terms)))
        is_narrowed = cols > width > 0 and width * access.dtype.itemsize < VECTOR_BYTES
        if is_narrowed and is_aligned and nest.cols not in start.axes:
            return min(width, nest.vector_limit or width)
    return nest.vector_limit


class TileBuilder:
    def __init__(self, part: Part, launch: Launch) -> None:
        self.part, self.tiling, self.launch, self.body = part, part.tiling, launch, list[Statement]()
        recurs = part.nest.recurs  # one lane then adds up a whole row, which float32 would do badly
        self.nest = part.nest if part.tiling.is_looped and not recurs else in_primitives(part.nest, is_widened=recurs)
        self.numbers, self.order = itertools.count(), dict[Axis, None]()
        self.known: dict[Expr, Expr] = {}  # what the nest's reductions have come to
        self.segments, self.vector = part.tiling.segments, vector_limit(part)
        self.col_program = position(0)
        is_held = self.nest.dots or (self.nest.rows.extent != 1 and self.tiling.row_block != 1)
        self.rows: tuple[Axis, ...] = (held_rows(self.nest.rows),) if is_held else ()

    # Statements

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Statement]]:
        outer, self.body = self.body, []
        yield self.body
        self.body = outer

    def let(self, value: Expr, name: str = "") -> Expr:
        if value.op not in ("const", "var"):
            self.body.append(Let(value, name))
        return value

    def named(self, name: str, place: Expr) -> Expr:
        """A position that is worked out once."""
        is_plain = place.op in ("const", "var", "narrow") or place in map(position, GRID)
        return place if is_plain else self.let(narrow(place), name)

    def hold(self, block: Tile) -> Axis:
        self.body.append(block)
        self.order[block.axis] = None
        return block.axis

    def counter(self) -> Axis:
        return Axis(COUNTERS + next(self.numbers), UNBOUNDED)

    def variable(self, name: str, dtype: torch.dtype = torch.int64, axes: Iterable[Axis] = ()) -> Expr:
        return var(f"{name}.{next(self.numbers)}", dtype, axes)

    def at(self, values: Sequence[Expr], cols: Columns | None = None) -> Sequence[Expr]:
        """The nest's values as the kernel computes them: for whole rows, or in a block of columns."""
        known = self.known | cols.known if cols else self.known
        moved = {self.nest.cols: cols.column} if cols and cols.column != index_of(self.nest.cols) else {}
        return rewrite(values, axes=moved, known=known) if known or moved else values

    # Rows

    def col_programs(self) -> Expr:
        nest, programs = self.nest, self.part.col_programs
        if type(programs) is int:
            return position(programs)
        count = count_of(nest.cols.extent, nest.col_span or self.tiling.col_block)
        return apply("maximum", count, 2) if nest.col_span else count

    def fix_col_program(self, number: Expr) -> None:
        self.col_program = self.named("chunk" if self.nest.combines else "col_tile", number)
        self.body += [Tile("chunk", self.nest.col_chunks, self.col_program)] * (self.nest.col_span is not None)

    def find_tile(self) -> Expr:
        """Fixes the program's share of the columns, and gives its number along the rows."""
        nest, program = self.nest, position(PROGRAM)
        if self.part.col_programs == 1 or nest.rows.extent == 1:
            self.fix_col_program(position(0) if self.part.col_programs == 1 else program)
            return program if nest.rows.extent != 1 else position(0)
        # Programs that follow each other touch memory that lies side by side.
        is_across = nest.layout is Layout.ACROSS
        count = count_of(nest.rows.extent, nest.row_span or self.tiling.row_block) if is_across else self.col_programs()
        count = self.named("tiles", count)
        fast, slow = position(0) if count.is_const(1) else apply("int_rem", program, count), quotient(program, count)
        self.fix_col_program(slow if is_across else fast)
        return fast if is_across else slow

    def hold_rows(self, first: Expr, stop: Expr | None = None) -> None:
        rows, block = self.nest.rows, self.tiling.row_block
        if not self.rows:
            self.body += [Tile("row", rows, first)] * (rows.extent != 1)
            return
        is_exact = not self.nest.segment and all(divides(block, n) for n in (rows.extent, self.nest.row_span or block))
        self.hold(Tile("row", self.rows[0], first, block, None if is_exact else stop or position(rows.extent)))

    # Columns

    def find_peel(self) -> None:
        """`head` counts the columns before the first whole vector, and `width` those in whole vectors."""
        assert self.part.peel
        (start, vector), extent = self.part.peel, self.nest.cols.extent
        self.head = (start + (vector - 1)) // vector * vector - start
        rest = position(-self.head + extent)
        rest = apply("maximum", rest, 0) if type(extent) is not int and self.head.terms else rest
        self.width = self.named("body", quotient(rest, position(vector)) * vector)

    def _is_whole(self, first: Expr) -> bool:
        """True if the block of columns that starts there cannot overhang the row."""
        nest, block = self.nest, self.tiling.col_block
        if nest.col_span is not None and not self.ends_early():
            return bool(canon(nest.col_span * nest.col_chunks.extent) == nest.cols.extent)
        return divides(block, nest.cols.extent) or (
            self.segments > 1 and type(block) is int and first.data + block <= nest.cols.extent
        )

    def columns(self, first: Expr, segment: int = 0, is_reread: bool | None = None) -> Columns:
        nest, part = self.nest, self.part
        if nest.cols.extent == 1 or self.tiling.is_stepped:
            self.body += [Tile("col", nest.cols, first)] * (nest.cols.extent != 1)
            return Columns((), index_of(nest.cols), {}, first)
        axis = Axis(SEGMENTS + segment if segment else LANE if part.peel else nest.cols.id, nest.cols.extent)
        block = tile("lane" if part.peel else "col", axis, self.tiling.col_block, first)
        block = block._replace(vector=self.vector, is_reread=is_reread)
        if part.peel:
            return Columns((self.hold(block._replace(stop=self.width)),), self.head + index_of(axis), {}, first)
        stop = None if self._is_whole(first) else position(nest.cols.extent)
        is_aligned = nest.col_span is None and type(self.tiling.col_block) is int
        return Columns((self.hold(block._replace(stop=stop, is_aligned=is_aligned)),), index_of(axis), {}, first)

    def whole_row(self) -> list[Columns]:
        """The blocks of a row that is held."""
        return [self.columns(position(n and n * self.tiling.col_block), n) for n in range(self.segments)]

    def edges(self) -> Columns:
        """The few columns on either side of a peeled row's whole vectors."""
        assert self.part.peel
        axis, first, gap = Axis(EDGE, self.nest.cols.extent), position(0), (position(self.head), self.width)
        stop = position(axis.extent)
        stop = stop if self.nest.col_span is None else where(self.col_program.eq(0), stop, 0)
        size: Size = 2 * self.part.peel.width
        self.hold(Tile("edge", axis, first, size, stop, gap, vector=self.vector))
        return Columns((axis,), index_of(axis), {}, first)

    def ends_early(self) -> bool:
        """True if the last chunk of a split row takes fewer turns, so that none needs a mask."""
        return False


def held_rows(rows: Axis) -> Axis:
    """A product holds a block even of a single row. An index would drop an axis that has just one position."""
    return rows if rows.extent != 1 else Axis(ROW, 2)
