"""What the scheduler hands to the printers: kernel plans, and the steps of the wrapper."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple, TypeAlias

import sympy
import torch

from fusegen.config import Options
from fusegen.errors import blame
from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr
from fusegen.ir.index import Axis, Index, volume
from fusegen.ir.program import Call, Loop, Operation, Origin, Program, Steps
from fusegen.ir.sizes import Hints, Size, canon, ceil_quotient, larger, largest
from fusegen.scheduler.target import Target

ROW, COL = 1, 0  # the ids of a nest's two axes
ROW_GROUP, COL_CHUNK = -2, -1  # and of the axes that count programs, which index partial results
BATCH = -3  # and of the axis on which both operands of a product depend
NO_BATCH = Axis(BATCH, 1)


class Layout(Enum):
    """How a nest's memory lies on its rows and columns."""

    FLAT = "1D"  # pointwise, with columns only
    ROWS = "2D"  # pointwise; the columns are contiguous
    TRANSPOSED = "2D transposed"  # pointwise; some accesses are contiguous along the columns, and some along the rows
    ALONG = "along"  # a reduction or scan whose reduction axis, the columns, is contiguous
    ACROSS = "across"  # one whose rows are contiguous instead


@dataclass(frozen=True, eq=False, kw_only=True)
class Nest(Loop):
    """A loop whose axes are flattened into rows and columns. Reductions and scans combine the columns."""

    rows: Axis
    cols: Axis
    layout: Layout
    # One program's share of the columns, where a reduction is split. Each program stores its partial state.
    col_span: Size | None = None
    # One program's share of the rows, where the nest also sums over rows. Each program stores its partial sums.
    row_span: Size | None = None
    exact_chunks: bool = False  # a scan goes on from the partial states, so each must cover just its own columns
    candidates: tuple[Candidate, ...] = ()  # those that decided its span, if it has one
    vector_limit: int | None = None  # the most neighbouring columns that one GPU thread takes
    batch: Axis = NO_BATCH  # of a nest with dots. Their left operands have the rows, and their right the columns

    @property
    def combines(self) -> bool:
        return self.layout in (Layout.ALONG, Layout.ACROSS)

    @property
    def column_sums(self) -> list[Expr]:
        return [node for node in self.nodes if node.op == "reduce" and self.rows in node.combined_axes]

    @property
    def merges(self) -> list[Expr]:
        """The atomic stores: those that combine their value with the memory's."""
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
        return self.rows, self.cols, self.row_groups, self.col_chunks, self.batch

    def plain(self) -> Loop:
        batch = (self.batch,) * (self.batch.extent != 1)
        return Loop((*batch, *self.outer), self.inner, self.stores, self.origins, self.position, self.fences)

    @property
    def multiplies(self) -> bool:
        """Such a nest is tiled when it is made, and has a launch to itself."""
        return bool(self.dots or self.walks)

    @property
    def segment(self) -> Expr | None:
        """What picks the right operand for each row of a grouped product. No tile spans two segments."""
        return next((node for node in self.nodes if node.op == "segment"), None) if self.dots else None


class Peel(NamedTuple):
    """Loop peeling for rows that start or end off a vector boundary: their edge columns get scalar accesses."""

    row_start: Index  # the offset of column 0 in the largest access
    width: int  # elements in a vector


class Tiling(NamedTuple):
    """How a nest runs. A size is symbolic if each call picks it."""

    row_block: Size
    col_block: Size
    warps: Size = 1
    stages: Size = 1  # of the software pipeline that prefetches a loop's loads into shared memory
    is_looped: bool = False  # a program steps through the columns that it combines, once for each pass
    segments: int = 1  # otherwise it holds them, in so many blocks
    unroll: int = 1
    is_peeled: bool = False
    inner_block: int = 0  # the step along a dot's axis
    is_flat: bool = False  # the next tile's loads start during this one's epilogue
    copies_loads: bool = False  # through tensor descriptors, where the layout allows
    copies_stores: bool = False
    prefetches: bool = False  # a later program's input, into the cache
    span: int = 0  # each program's share of the axis that is split, if one is

    @property
    def is_stepped(self) -> bool:
        """True if it holds no block of columns, but takes them one by one."""
        return self.is_looped and self.col_block == 1

    def __str__(self) -> str:
        settings = {name: value for name, value in self._asdict().items() if value != self._field_defaults.get(name)}
        facts = (f"{name} {value}".removeprefix("is_").removesuffix(" True") for name, value in settings.items())
        return ", ".join([f"{self.row_block} x {self.col_block}", *[*facts][2:]]).replace("_", " ")


class Candidate(NamedTuple):
    microseconds: float  # as the cost model predicts
    tiling: Tiling


@dataclass(frozen=True)
class Part:
    """A nest with its tiling: one kernel's work, or a share of it."""

    nest: Nest
    tiling: Tiling
    peel: Peel | None = None
    has_collisions: bool = False  # on a CPU: several programs may scatter to one address
    resident: int = 0  # on a GPU: the programs of each processor, if they loop and leave room for more
    ragged: frozenset[Axis] = frozenset()  # those of its axes whose runs had an odd length in the example
    candidates: tuple[Candidate, ...] = field(default=(), compare=False)  # the cost model's best, this one first

    def resized(self, **sizes: Size) -> Part:
        return replace(self, tiling=self.tiling._replace(**sizes))

    @property
    def row_programs(self) -> Size:
        return ceil_quotient(self.nest.rows.extent, self.nest.row_span or self.tiling.row_block)

    @property
    def col_programs(self) -> Size:
        nest, cols, block = self.nest, self.nest.cols.extent, self.tiling.col_block
        if nest.combines or (nest.walks and nest.walks[0].op != "sweep"):
            return nest.col_chunks.extent
        if self.peel and type(cols) is int and type(block) is int:  # the first tile also takes the edges
            cols = max(cols - cols % self.peel.width, 1)
        return ceil_quotient(cols, block)

    @property
    def programs(self) -> Size:
        """Of a product: the most that would have work. Its launch starts only as many as the card holds at once."""
        ragged = volume(segment.combined_axes) - 1 if (segment := self.nest.segment) else 0
        return canon((self.row_programs + ragged) * self.col_programs * self.nest.batch.extent)

    @property
    def strategy(self) -> str:
        nest = self.nest
        kind = "split" if nest.col_span else "looped" if self.tiling.is_looped else "held"
        if nest.multiplies:
            return "attention" if nest.walks else "product" + f" with a {kind} reduction" * nest.combines
        if nest.recurs or not nest.combines:
            return "recurrence" if nest.recurs else nest.layout.value
        return f"{kind} {'scan' if nest.has('scan') else 'reduction'}" + " with column sums" * bool(nest.row_span)


class Member(NamedTuple):
    """One row of a table: its own values for the template's buffers and numbers."""

    nest: Nest
    buffers: tuple[Buffer, ...]
    numbers: tuple[Size, ...]
    programs: Size


@dataclass(frozen=True)
class Table:
    buffers: tuple[Buffer, ...]  # of the template, which differ between members
    numbers: tuple[sympy.Symbol, ...]
    members: tuple[Member, ...]

    def columns_among(self, things: Iterable[object]) -> tuple[sympy.Expr, ...]:
        """Those of a body's parameters that are numbers which differ between members."""
        return tuple(n for n in things if isinstance(n, sympy.Expr) and not n.free_symbols.isdisjoint(self.numbers))

    def row_of(self, member: Member, columns: Iterable[sympy.Expr]) -> list[Size]:
        own = dict(zip(self.numbers, member.numbers, strict=True))
        return [
            own[n] if n in own else canon(n.xreplace({symbol: sympy.sympify(value) for symbol, value in own.items()}))
            for n in columns
        ]


@dataclass(frozen=True)
class Launch:
    """Parts side by side or in turn in one kernel, or one part that serves as the template of a table."""

    parts: tuple[Part, ...]
    reach: Size  # no index is larger
    language: str
    table: Table | None = None
    in_place: bool = False  # it overwrites memory that it reads
    needs_barrier: bool = False  # a thread may load what another one overwrites
    starts_early: bool = False  # before the kernel before it has finished, so it waits for that on the GPU
    free: frozenset[sympy.Symbol | Buffer] = frozenset()  # what follows from these inputs, it loads from memory
    note: str = ""  # why these parts are together
    steps: Steps | None = None  # its parts then run in turn, once for each of those
    waits_after: frozenset[int] = frozenset()  # the parts after which all its programs wait for each other
    if_short: tuple[Size, int, Launch] | None = None  # in a call where that size is within that limit, that one runs

    def with_each(self, rewrite: Callable[[Launch], Launch]) -> Launch:
        return rewrite(replace(self, if_short=self.if_short and (*self.if_short[:2], rewrite(self.if_short[2]))))

    def at(self, hints: Hints) -> Launch:
        """The one that runs at the example's sizes."""
        return self.if_short[2] if self.if_short and hints(self.if_short[0]) <= self.if_short[1] else self

    @property
    def nests(self) -> tuple[Nest, ...]:
        return tuple(item.nest for item in (self.table.members if self.table else self.parts))

    @property
    def starts(self) -> tuple[Size, ...]:
        """Each part's first program, and then how many there are."""
        return tuple(map(canon, itertools.accumulate((part.programs for part in self.parts), initial=0)))

    @property
    def programs(self) -> Size:
        return largest([part.programs for part in self.parts]) if self.steps else self.starts[-1]

    @property
    def is_alone(self) -> bool:
        """True if its one part is the whole kernel."""
        return not (self.table or self.steps or self.parts[1:])

    @property
    def needs_one_thread(self) -> bool:
        """Whether a CPU scatter has colliding programs. One thread is then faster than atomics, and deterministic."""
        targets = [store.buffer.storage for nest in self.nests for store in nest.merges]
        return len(set(targets)) < len(targets) or any(part.has_collisions for part in self.parts)

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for nest in self.nests for origin in nest.origins))

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for nest in self.nests for buffer in nest.reads))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        own = dict.fromkeys(buffer for nest in self.nests for buffer in nest.writes)
        return (*own, self.steps.arrivals) if self.steps else tuple(own)


@dataclass(frozen=True)
class Allocate:
    buffer: Buffer
    reuses: Buffer | None = None  # a buffer that is done with, or that the next launch reads for the last time


@dataclass(frozen=True)
class Free:
    buffers: tuple[Buffer, ...]


Work: TypeAlias = Launch | Call
Step: TypeAlias = Work | Allocate | Free
TargetOf: TypeAlias = Callable[[torch.device], Target]


class Refusal(NamedTuple):
    """Why two loops that share memory do not share a kernel."""

    first: Origin
    second: Origin
    reason: str


class Context(NamedTuple):
    """What every scheduler pass may consult."""

    options: Options
    target_of: TargetOf
    has_library: bool = True  # false inside a kernel, where a product must be generated


@dataclass(frozen=True)
class Schedule:
    program: Program
    steps: tuple[Step, ...] = ()  # empty until the operations have been ordered
    refusals: tuple[Refusal, ...] = ()
    verdicts: tuple[tuple[Origin, str], ...] = ()  # for each product, why it is generated or called
    stored: tuple[tuple[Buffer, str], ...] = ()  # results that were offered to their readers, and why they stay
    free: frozenset[sympy.Symbol | Buffer] = frozenset()  # the host's numbers that may change under one CUDA graph

    def with_operations(self, operations: Iterable[Operation]) -> Schedule:
        return replace(self, program=self.program.with_operations(list(operations)))

    def with_each_launch(self, rewrite: Callable[[Launch], Launch]) -> Schedule:
        return replace(self, steps=tuple(s.with_each(rewrite) if isinstance(s, Launch) else s for s in self.steps))

    def with_each_loop(self, stage: str, rewrite: Callable[[Loop], Iterable[Operation]]) -> Schedule:
        """Each loop replaced by those that `rewrite` gives for it. Nests are final."""
        operations: list[Operation] = []
        for operation in self.program.operations:
            with blame(stage, operation.origins):
                operations += rewrite(operation) if type(operation) is Loop else [operation]
        return self.with_operations(operations)
