"""A kernel's statements. They bind axes and place values; the values themselves are expressions.

An axis has one of three roles, by the statement that binds it: `Tile` with a size holds a block of its positions at
once, `Tile` without one fixes it, and `For` steps through it. A binding lasts to the end of the body that it is in.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr, walk
from fusegen.ir.index import Axis, Index
from fusegen.ir.sizes import Size

UNBOUNDED = 2**62  # the extent of a counter whose range only the running kernel knows
# These are bound from the start: the program's number, and how many programs there are.
PROGRAM, PROGRAMS = GRID = Axis(-4, UNBOUNDED), Axis(-6, UNBOUNDED)


class Tile(NamedTuple):
    """The axis takes `size` positions from `first` on, or just `first`. Lanes from `stop` on touch no memory.

    A variable has a value for each lane, so it outlasts a new block of the same size.
    """

    name: str
    axis: Axis
    first: Expr
    size: Size | None = None
    stop: Expr | None = None
    gap: tuple[Expr, Expr] | None = None  # from the first of these lanes on, positions are later by the second
    is_aligned: bool = False  # `first` is a multiple of the size, and lies before the stop
    vector: int | None = None  # the most neighbouring lanes that one thread may take
    is_reread: bool | None = None  # whether what is loaded for it is worth keeping in the cache, if that is known


class Let(NamedTuple):
    """The value is computed here, once. Without this it is computed in each body that needs it."""

    value: Expr
    name: str = ""


class Fetch(NamedTuple):
    """The loads that the values need are made here."""

    values: tuple[Expr, ...]
    rows: Size = 0  # if the loop around it has at most so many turns, they are made for all of those at once


class Unpack(NamedTuple):
    """Binds variables with no axes to the results of one of the runtime's functions."""

    results: tuple[Expr, ...]
    function: str
    args: tuple[Expr, ...]


class Descriptor(NamedTuple):
    """A strided array that the copy engine moves tiles of. As a statement, it sets the engine up."""

    buffer: Buffer
    start: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[Size, ...]  # a tile's shape. Only its last two extents are not 1


class Prefetch(NamedTuple):
    """Each of the first `programs` programs has the cache load its share of the buffer's bytes, from `start` on."""

    buffer: Buffer
    start: int
    share: int
    programs: int


class Barrier(NamedTuple):
    """The program's threads wait for each other's loads and stores."""


class Carry(NamedTuple):
    """`var` is `start` in a body's first turn, and then what `next` came to. `result` is its value after the last."""

    var: Expr
    start: Expr
    next: Expr
    result: Expr


class For(NamedTuple):
    name: str
    axis: Axis
    start: Expr
    stop: Expr
    step: Expr
    body: Body = ()
    carries: tuple[Carry, ...] = ()
    stages: Size | None = None  # of the pipeline that prefetches the body's loads. None leaves it to the launch
    unroll: int = 1
    is_flat: bool = False  # it shares one pipeline with the loop inside it
    # Its likely turns, for the cost model: a share of its axis's blocks, plus one of those that a tile's rows span.
    likely: tuple[float, float] = (1, 0)


class If(NamedTuple):
    condition: Expr  # a scalar
    body: Body
    otherwise: Body = ()
    carries: tuple[Carry, ...] = ()  # through `body`, as through a loop of one turn or none
    note: str = ""  # for the reader
    is_rare: bool = False  # so the cost model counts `otherwise` in place of the body


Statement: TypeAlias = (
    Tile | Let | Fetch | Unpack | Descriptor | Prefetch | Barrier | For | If | Expr
)  # an Expr is a store
Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Kernel:
    order: tuple[Axis, ...]  # of the axes that are held. Of any two in a tile, the earlier runs down its rows
    body: Body
    rank: int = 2  # the most axes that a tile has
    is_column_major: bool = False  # neighbouring threads take neighbouring rows
    looked_up: frozenset[Expr] = frozenset()  # loads that each thread makes for itself, once for each address
    overlapping: frozenset[Expr] = frozenset()  # loads whose lanes share sectors, and so want the first-level cache
    ragged: frozenset[Axis] = frozenset()  # axes that indices divide by a size which is likely to be odd
    zipped: Mapping[Expr, Sequence[Expr]] = field(default_factory=dict)  # interleaved loads, which are made as one

    @cached_property
    def nodes(self) -> list[Expr]:
        return walk(value for statement in statements_in(self.body) for value in values_of(statement))

    @cached_property
    def multiplies(self) -> bool:
        return any(node.op == "matmul" for node in self.nodes)

    def leading(self, offset: Index, axes: Sequence[Axis]) -> list[Axis]:
        """Those along which neighbouring threads should make an access.

        Beside a matmul even short steps count, since its tiles must be converted from their own layout anyway.
        """
        runs = [axis for axis in axes if offset.runs_along(axis)]
        return runs or [axis for axis in axes if self.multiplies and offset.has_short_steps_along(axis)]


def statements_in(body: Iterable[Statement]) -> Iterator[Statement]:
    """At any depth."""
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from statements_in(statement.body + getattr(statement, "otherwise", ()))


def values_of(statement: Statement) -> tuple[Expr, ...]:
    """Those that the statement itself reads."""
    carried = (value for carry in getattr(statement, "carries", ()) for value in (carry.start, carry.next))
    match statement:
        case Tile():
            return statement.first, *filter(None, [statement.stop]), *(statement.gap or ())
        case Let():
            return (statement.value,)
        case Fetch():
            return statement.values
        case Unpack():
            return statement.args
        case For():
            return statement.start, statement.stop, statement.step, *carried
        case If():
            return statement.condition, *carried
        case Expr():
            return (statement,)
    return ()
