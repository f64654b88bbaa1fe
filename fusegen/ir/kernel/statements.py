"""A kernel's statements. They bind axes and place values; the values themselves are expressions.

An axis has one of three roles, by the statement that binds it: `Tile` with a size holds a block of its positions at
once, `Tile` without one fixes it, and `For` steps through it. A binding lasts to the end of the body that it is in.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from fusegen.ir.expr import Expr, walk
from fusegen.ir.index import Axis

UNBOUNDED = 2**31  # the extent of a counter whose range only the running kernel knows
PROGRAM = Axis(-4, UNBOUNDED)  # the program's number, which is bound from the start


class Tile(NamedTuple):
    """The axis takes `size` positions from `first` on, or just `first`. Lanes from `stop` on touch no memory."""

    name: str
    axis: Axis
    first: Expr
    size: int | None = None
    stop: Expr | None = None


class Let(NamedTuple):
    """The value is computed here, once. Without this it is computed in each body that needs it."""

    value: Expr
    name: str = ""


class Unpack(NamedTuple):
    """Binds scalar variables to the results of one of the runtime's functions."""

    results: tuple[Expr, ...]
    function: str
    args: tuple[Expr, ...]


class Carry(NamedTuple):
    """`var` is `start` in a loop's first turn, and then what `next` came to. `result` is its value after the loop."""

    var: Expr
    start: Expr
    next: Expr
    result: Expr


class For(NamedTuple):
    name: str
    axis: Axis
    start: Expr
    stop: Expr
    step: int
    body: Body
    carries: tuple[Carry, ...] = ()
    stages: int = 1  # of the software pipeline that prefetches the body's loads


class If(NamedTuple):
    condition: Expr  # a scalar
    then: Body
    otherwise: Body = ()
    note: str = ""  # for the reader


Statement: TypeAlias = Tile | Let | Unpack | For | If | Expr  # an Expr is a store
Body: TypeAlias = tuple[Statement, ...]


class Kernel(NamedTuple):
    order: tuple[Axis, ...]  # of the axes that are held in blocks. Of any two, the later is the one along a tile's rows
    body: Body
    looked_up: frozenset[Expr] = frozenset()  # loads that have one value for a whole block

    @property
    def nodes(self) -> list[Expr]:
        return walk(value for statement in statements_in(self.body) for value in values_of(statement))


def statements_in(body: Iterable[Statement]) -> Iterator[Statement]:
    """At any depth."""
    for statement in body:
        yield statement
        if isinstance(statement, For):
            yield from statements_in(statement.body)
        elif isinstance(statement, If):
            yield from statements_in(statement.then + statement.otherwise)


def values_of(statement: Statement) -> tuple[Expr, ...]:
    """Those that the statement itself reads."""
    match statement:
        case Tile():
            return (statement.first, statement.stop) if statement.stop else (statement.first,)
        case Let():
            return (statement.value,)
        case Unpack():
            return statement.args
        case For():
            carried = (value for carry in statement.carries for value in (carry.start, carry.next))
            return statement.start, statement.stop, *carried
        case If():
            return (statement.condition,)
    return (statement,)
