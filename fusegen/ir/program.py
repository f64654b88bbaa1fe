"""Programs: loops that we generate code for, and calls that run as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import sympy
import torch

from fusegen.ir.buffers import Buffer, View
from fusegen.ir.effects import NO_EFFECTS, Effects
from fusegen.ir.expr import WALKS, Expr, rewrite, walk
from fusegen.ir.index import Axis, Index
from fusegen.ir.sizes import Hints, Size


class Origin(NamedTuple):
    """Where an operation came from."""

    op: str
    node: str  # its name in the graph
    file: str = ""
    line: int = 0
    code: str = ""


@dataclass(frozen=True, eq=False)
class Loop:
    """Stores, done at every point of outer + inner. Reductions and scans combine over `inner`.

    After fusion a reduction may also combine over `outer`; then nothing in the loop broadcasts its result.
    In a chain of dots, reductions and stores may run along a dot's own axis.
    """

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Expr, ...]
    origins: tuple[Origin, ...]
    position: int  # in the program as it was lowered
    fences: int = 0  # how many fences must run first
    # It fills one buffer at that buffer's own axes, so readers may take the value in place of a load.
    inlinable: bool = False
    # It copies a finished value over an input. Keeping the two steps apart rules out cycles; fusion rejoins them.
    writes_back: bool = False
    is_ordered: bool = False  # it scatters, and its result must not depend on which of the colliding writes comes first

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.outer + self.inner

    @property
    def fresh_id(self) -> int:
        """From which on no axis has an id."""
        return max((axis.id for axis in self.axes), default=0) + 1

    @property
    def device(self) -> torch.device:
        return self.stores[0].buffer.device

    @cached_property
    def nodes(self) -> list[Expr]:
        return walk(self.stores)

    @cached_property
    def loads(self) -> list[Expr]:
        return [node for node in self.nodes if node.op in ("read", "load")]

    @cached_property
    def walks(self) -> list[Expr]:
        return [node for node in self.nodes if node.op in WALKS]

    @cached_property
    def dots(self) -> list[Expr]:
        return [node for node in self.nodes if node.op == "dot"]

    @cached_property
    def dot_axes(self) -> frozenset[Axis]:
        return frozenset(axis for dot in self.dots for axis in dot.combined_axes)

    @cached_property
    def outer_dots(self) -> list[Expr]:
        """The others are chained: they lie in an operand, and their columns are that dot's inner axis."""
        return [dot for dot in self.dots if self.dot_axes.isdisjoint(dot.axes)]

    @property
    def is_chain(self) -> bool:
        return len(self.outer_dots) < len(self.dots)

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(node.buffer for node in self.loads))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(node.buffer for node in self.stores))

    @property
    def is_unrolled(self) -> bool:
        """Whether each point stores several elements of one buffer."""
        return len(self.stores) > len(self.writes)

    @property
    def sorts(self) -> bool:
        return any(node.op == "scan" and node.data == "sort" for node in self.nodes)

    @property
    def recurs(self) -> bool:
        return self.has("state")

    @cached_property
    def guard(self) -> Expr | None:
        """A condition that rarely holds, and that every store needs."""

        def needs(mask: Expr | None, condition: Expr) -> bool:
            return mask is condition or (
                mask is not None and mask.op == "and" and any(needs(m, condition) for m in mask.args)
            )

        rare = (node for node in self.nodes if node.op == "rarely")
        return next((condition for condition in rare if all(needs(s.mask, condition) for s in self.stores)), None)

    @property
    def is_rare(self) -> bool:
        """True if one condition guards all of it."""
        return bool(self.guard and not self.guard.axes)

    def has(self, op: str) -> bool:
        return any(node.op == op for node in self.nodes)

    def rewritten(
        self,
        rule: Callable[[Expr], Expr | None] | None = None,
        axes: Mapping[Axis, Index] | None = None,
        **changes: Any,
    ) -> Self:
        return replace(self, stores=rewrite(self.stores, rule, axes), **changes)


@dataclass(frozen=True)
class Constant:
    """An object that has no spelling in source: the wrapper receives it ready-made."""

    name: str


Path: TypeAlias = tuple[Any, ...]  # steps into a result: an int or str subscripts it, and a tuple calls a method


@dataclass(frozen=True, eq=False)
class Steps:
    """A program that runs once for each point of the axis, on memory of the program around it."""

    axis: Axis
    program: Program
    places: Mapping[Buffer, tuple[Buffer, Index]]  # for each of its storages: the buffer that holds it, and where
    arrivals: Buffer  # a counter, by which the programs of a kernel wait for each other


@dataclass(frozen=True, eq=False)
class Call:
    """A call of a PyTorch function. Its arguments nest Views, sizes, Constants and literals."""

    name: str  # as reports show it
    function: str | Constant  # a dotted path from `torch`, `operator` or `runtime`
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[tuple[Path, Buffer | sympy.Symbol | Constant], ...]
    kind: str  # "library", "fallback", or "support" for asserts, seeds and the like
    origins: tuple[Origin, ...]
    position: int
    fences: int = 0
    effects: Effects = NO_EFFECTS
    # The buffers that its effects concern:
    mutates: tuple[Buffer, ...] = ()  # the versions that it makes
    awaits: tuple[Buffer, ...] = ()  # the inputs of earlier calls, which read them until this one returns
    random_state: tuple[Buffer, ...] = ()
    trusted_layout: bool = False  # its results surely have the strides that tracing predicted
    as_loop: Loop | None = None  # of a matrix product: the same as a loop, which the scheduler may take instead
    steps: Steps | None = None  # of a recurrence that is never called, but becomes one launch

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys((*(view.buffer for view in views_in((self.args, self.kwargs))), *self.awaits)))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return (*(result for _, result in self.results if isinstance(result, Buffer)), *self.mutates)


Operation: TypeAlias = Loop | Call


def views_in(tree: Any) -> Iterator[View]:
    if isinstance(tree, View):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from views_in(item)


@dataclass(frozen=True)
class Input:
    """One argument of the program: a tensor, a number that defines or repeats a size, or an opaque object."""

    name: str
    value: Buffer | Size | None
    description: str = ""  # in the user's terms, for errors
    # Of a gradient that may be None: "zeros" stand for it, or one "row" of them, and its other strides are then 0.
    if_missing: str = ""


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    operations: tuple[Operation, ...]  # in an order that is valid to run
    outputs: tuple[Any, ...]
    hints: Hints
    # How each symbol follows from the inputs: (symbol, input's name, path into the input, what that equals).
    bindings: tuple[tuple[sympy.Symbol, str, Path, Size], ...] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)  # by the name of their Buffer or Constant
    constant_buffers: tuple[Buffer, ...] = ()
    saved: frozenset[Buffer] = frozenset()  # inputs that the forward pass made for this program alone
    results: Mapping[str, str] = field(default_factory=dict)  # by graph node: the name of the buffer with its value
    lowered: tuple[Operation, ...] = ()  # the operations before any was fused, each with its own origin
    orders: Mapping[Buffer, Buffer] = field(default_factory=dict)  # that sort some vectors of positions

    @cached_property
    def combining(self) -> frozenset[Origin]:
        """The ops that reduce, scan or multiply."""
        found = (each for each in self.lowered if isinstance(each, Call) or each.inner or each.dots)
        return frozenset(origin for each in found for origin in each.origins)

    @cached_property
    def given(self) -> frozenset[Buffer]:
        """The buffers that exist before the program runs."""
        return frozenset((*(i.value for i in self.inputs if isinstance(i.value, Buffer)), *self.constant_buffers))

    @cached_property
    def returned(self) -> frozenset[Buffer]:
        return frozenset(view.buffer for view in views_in(self.outputs))

    def is_visible(self, buffer: Buffer) -> bool:
        """Whether the caller can see what is written there."""
        return buffer in self.returned or buffer.storage in self.given

    def with_operations(self, operations: list[Operation]) -> Program:
        return replace(self, operations=tuple(operations))
