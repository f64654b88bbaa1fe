"""What the scheduler hands to the printers: kernel plans, and the steps of the wrapper."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import sympy

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr
from fusegen.ir.index import Axis, Index
from fusegen.ir.program import Call, Loop, Origin, Program
from fusegen.ir.sizes import Size, canon, ceil_quotient, larger

ROW, COL = 1, 0  # the ids of a nest's two axes
ROW_GROUP, COL_CHUNK = -2, -1  # and of the axes that count programs, which index partial results


@dataclass(frozen=True, eq=False, kw_only=True)
class Nest(Loop):
    """A loop whose axes are flattened into rows and columns. Reductions and scans combine the columns.

    | style      | meaning                                                           |
    |------------|-------------------------------------------------------------------|
    | flat       | pointwise, with columns only                                      |
    | rows       | pointwise; memory runs along the columns                          |
    | transposed | pointwise; some memory runs along the columns and some along the rows |
    | along      | combines; memory runs along the columns                           |
    | across     | combines; memory runs along the rows                              |
    """

    rows: Axis
    cols: Axis
    style: str
    # One program's share of the columns, where a reduction is split. Each program stores its partial state.
    col_span: Size | None = None
    # One program's share of the rows, where the nest also sums over rows. Each program stores its partial sums.
    row_span: Size | None = None
    exact_chunks: bool = False  # a scan goes on from the partial states, so each must cover just its own columns

    @property
    def combines(self) -> bool:
        return self.style in ("along", "across")

    @property
    def merges(self) -> list[Expr]:
        """The stores that combine their value with what is there."""
        return [store for store in self.stores if store.data[1]]

    @property
    def col_chunks(self) -> Axis:
        if self.col_span is None:
            return Axis(COL_CHUNK, 1)
        # An empty second chunk gives a short member of a list the same structure as the long ones.
        return Axis(COL_CHUNK, larger(ceil_quotient(self.cols.extent, self.col_span), 2))

    @property
    def row_groups(self) -> Axis:
        return Axis(ROW_GROUP, 1 if self.row_span is None else ceil_quotient(self.rows.extent, self.row_span))

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.rows, self.cols, self.row_groups, self.col_chunks


class Peel(NamedTuple):
    """Rows start or end off a vector boundary, so the few columns at their edges are handled apart."""

    row_start: Index  # the offset of column 0 in the memory that matters most
    width: int  # elements in a vector


@dataclass(frozen=True)
class Part:
    """A nest with its tiling: one kernel's work, or a share of it. Blocks are symbolic if each call picks them."""

    nest: Nest
    row_block: Size
    col_block: Size
    warps: Size
    looped: bool = False  # a program walks its columns block by block, and does not hold them
    peel: Peel | None = None
    stages: Size = 1  # how many turns of a loop have their loads in flight, through shared memory
    unroll: int = 1
    segments: int = 1  # a held row may take several blocks
    meets_itself: bool = False  # several programs may merge into one address, without atomics
    unexpanded: Nest | None = None  # the nest before its compound reductions were spelled out for holding

    @property
    def row_programs(self) -> Size:
        return ceil_quotient(self.nest.rows.extent, self.nest.row_span or self.row_block)

    @property
    def col_programs(self) -> Size:
        return (
            self.nest.col_chunks.extent if self.nest.combines else ceil_quotient(self.nest.cols.extent, self.col_block)
        )

    @property
    def programs(self) -> Size:
        return canon(self.row_programs * self.col_programs)

    @property
    def strategy(self) -> str:
        nest = self.nest
        if not nest.combines:
            return {"flat": "1D", "rows": "2D", "transposed": "2D transposed"}[nest.style]
        kind = "split" if nest.col_span else "looped" if self.looped else "held"
        return f"{kind} {'scan' if nest.has('scan') else 'reduction'}" + " with column sums" * bool(nest.row_span)


class Member(NamedTuple):
    """One row of a table: what stands in for the template's buffers and numbers."""

    nest: Nest
    buffers: tuple[Buffer, ...]
    numbers: tuple[Size, ...]
    programs: Size


@dataclass(frozen=True)
class Table:
    buffers: tuple[Buffer, ...]  # of the template, which differ between members
    numbers: tuple[sympy.Symbol, ...]
    members: tuple[Member, ...]


@dataclass(frozen=True)
class Launch:
    """Parts side by side in one kernel, or one part that serves as the template of a table."""

    parts: tuple[Part, ...]
    reach: Size  # no index is larger
    language: str
    table: Table | None = None
    shares_y: bool = False  # the parts' rows lie on the grid's y axis
    in_place: bool = False  # it overwrites memory that it reads
    needs_barrier: bool = False  # a thread may load what another one overwrites
    note: str = ""  # why these parts are together

    @property
    def nests(self) -> tuple[Nest, ...]:
        return tuple(item.nest for item in (self.table.members if self.table else self.parts))

    @property
    def needs_one_thread(self) -> bool:
        """On a CPU, where that is faster than atomics, and repeats itself."""
        targets = [store.buffer.storage for nest in self.nests for store in nest.merges]
        return len(set(targets)) < len(targets) or any(part.meets_itself for part in self.parts)

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for nest in self.nests for origin in nest.origins))

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for nest in self.nests for buffer in nest.reads))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for nest in self.nests for buffer in nest.writes))


@dataclass(frozen=True)
class Choice:
    """Two plans for one nest, of which each call runs the one that suits its size."""

    size: Size
    limit: int
    at_most: Launch
    beyond: Launch

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.beyond.reads

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.beyond.writes


@dataclass(frozen=True)
class Allocate:
    buffer: Buffer
    reuses: Buffer | None = None  # a buffer that is done with, or that the next launch reads for the last time


@dataclass(frozen=True)
class Free:
    buffers: tuple[Buffer, ...]


Work: TypeAlias = Launch | Choice | Call
Step: TypeAlias = Work | Allocate | Free


class Refusal(NamedTuple):
    """Why two loops that share memory do not share a kernel."""

    first: Origin
    second: Origin
    reason: str


@dataclass(frozen=True)
class Schedule:
    program: Program
    steps: tuple[Step, ...]
    refusals: tuple[Refusal, ...]
