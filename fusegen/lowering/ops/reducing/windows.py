"""Windows along one dimension: which inputs an output reads, and which outputs read an input.

The second makes a gradient a gather, which needs no atomics and no zeroed buffer, and fuses with what follows.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusegen.ir.expr import TRUE, Expr, apply, const, in_range, is_negative, value_of
from fusegen.ir.index import Index, index_of
from fusegen.ir.sizes import Size, canon, ceil_quotient, exact_quotient, product
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.movement.views import reshaped
from fusegen.lowering.ops.reducing.reductions import fold
from fusegen.lowering.values import Value

MAX_UNROLLED_TAPS = 27  # more become a reduction


class Tap(NamedTuple):
    coord: Index
    valid: Expr


@dataclass(frozen=True)
class Sliding:
    """The windows of a pooling layer."""

    inputs: Size
    outputs: Size
    taps: int
    stride: int
    padding: int
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def readers(self) -> Size:
        return ceil_quotient(self.span, self.stride)

    def start(self, output: Index) -> Index:
        return output * self.stride - self.padding

    def source(self, output: Index, tap: Index) -> Tap:
        coord = self.start(output) + tap * self.dilation
        return Tap(coord, in_range(coord, 0, self.inputs))

    def _reach(self, source: Index, number: Index) -> Index:
        return (source + self.padding) % self.stride + number * self.stride

    def reader(self, source: Index, number: Index) -> Tap:
        output, reach = (source + self.padding) // self.stride - number, self._reach(source, number)
        is_tap = is_negative(reach - self.span) & is_negative(reach % self.dilation - 1)
        return Tap(output, is_tap & in_range(output, 0, self.outputs))

    def tap_of(self, source: Index, number: Index) -> Index:
        """Which of that reader's taps the source is."""
        return self._reach(source, number) // self.dilation

    def length(self, output: Index, with_padding: bool = False) -> Expr:
        margin, start = self.padding * with_padding, self.start(output)
        before, beyond = -start - margin, start + self.taps - self.inputs - margin
        cuts = [apply("maximum", value_of(cut), 0) for cut in (before, beyond) if not cut.is_below(1)]
        return functools.reduce(operator.sub, cuts, value_of(self.taps))


@dataclass(frozen=True)
class Adaptive:
    """The windows of adaptive pooling. Swapping inputs and outputs gives the windows that read an input."""

    inputs: Size
    outputs: Size

    @property
    def taps(self) -> Size:
        exact = exact_quotient(self.inputs, self.outputs)
        if exact is not None:
            return exact
        return 1 if exact_quotient(self.outputs, self.inputs) else canon(ceil_quotient(self.inputs, self.outputs) + 1)

    @property
    def readers(self) -> Size:
        return Adaptive(self.outputs, self.inputs).taps

    def start(self, output: Index) -> Index:
        return output * self.inputs // self.outputs

    def _length(self, output: Index) -> Index:
        if exact_quotient(self.outputs, self.inputs):
            return index_of(1)
        return ((output + 1) * self.inputs + (self.outputs - 1)) // self.outputs - self.start(output)

    def source(self, output: Index, tap: Index) -> Tap:
        return Tap(self.start(output) + tap, is_negative(tap - self._length(output)))

    def reader(self, source: Index, number: Index) -> Tap:
        return Adaptive(self.outputs, self.inputs).source(source, number)

    def length(self, output: Index, with_padding: bool = False) -> Expr:
        return value_of(self._length(output))


def locate(coords: Sequence[Index], taps: Iterable[Tap]) -> tuple[list[Index], Expr]:
    """The coordinates with their last few replaced by the taps', and whether all of those are valid."""
    moved, valid = zip(*taps, strict=True)
    return [*coords[: -len(moved)], *moved], functools.reduce(operator.and_, valid, TRUE)


def points_of(counts: Sequence[Size]) -> list[tuple[Index, ...]]:
    """Every combination of tap numbers."""
    return list(itertools.product(*(map(index_of, range(count)) for count in counts)))


def unrolled(counts: Sequence[Size]) -> list[tuple[Index, ...]] | None:
    """Its points, if there are few."""
    total = product(counts)
    return points_of(counts) if type(total) is int and 0 < total <= MAX_UNROLLED_TAPS else None


def sum_taps(
    builder: Builder, counts: Sequence[Size], term: Callable[[Sequence[Index], Sequence[Index]], Expr]
) -> Value:
    """For each element of the result, the sum of `term(coordinates, tap numbers)` over all tap numbers."""
    shape, rank = builder.out.shape, len(builder.out.shape)
    if 0 in shape:
        return Value(shape, const(0, builder.out.dtype))
    if points := unrolled(counts):

        def total(coords: list[Index]) -> Expr:
            terms = [term(coords, point) for point in points]
            return functools.reduce(operator.add, [t for t in terms if not t.is_const(0)] or terms[:1])

        return Value.build(shape, total)
    terms = Value.build([*shape, *counts], lambda c: term(c[:rank], c[rank:]))
    return reshaped(fold(builder, "sum", terms, range(rank, terms.rank)), shape)
