"""Windows along one dimension: which inputs an output reads, and which outputs read an input.

The second makes a gradient a gather, which needs no atomics and no zeroed buffer, and fuses with what follows.
"""

import functools
import itertools
import math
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


class Window(NamedTuple):
    """It takes an *image* to a *map*."""

    taps: Size
    stride: int
    padding: Size
    dilation: int

    def source(self, place: Index, tap: Index) -> Index:
        """In the image, for a place in the map."""
        return place * self.stride + tap * self.dilation - self.padding

    @property
    def period(self) -> int:
        """Only one tap in so many reaches a given place of the image."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def readers(self) -> Size:
        return self.taps if self.period == 1 else -(-self.taps // self.period)

    def reader(self, place: Index, number: Index) -> tuple[Index, Index, Expr]:
        """For a place in the image: one of the places in the map that read it, by which tap, and whether one does."""
        common, padded = self.stride // self.period, place + self.padding
        phase, reach = padded % self.stride, self.dilation // common
        first = phase // common * pow(reach, -1, self.period) % self.period
        tap, source = first + number * self.period, padded // self.stride - first * self.dilation // self.stride
        return source - number * reach, tap, is_negative(phase % common - 1) & is_negative(tap - self.taps)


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
    def window(self) -> Window:
        return Window(self.taps, self.stride, self.padding, self.dilation)

    @property
    def readers(self) -> Size:
        return self.window.readers

    def start(self, output: Index) -> Index:
        return output * self.stride - self.padding

    def source(self, output: Index, tap: Index) -> Tap:
        coord = self.window.source(output, tap)
        return Tap(coord, in_range(coord, 0, self.inputs))

    def reader(self, source: Index, number: Index) -> Tap:
        output, _, is_tap = self.window.reader(source, number)
        return Tap(output, is_tap & in_range(output, 0, self.outputs))

    def tap_of(self, source: Index, number: Index) -> Index:
        """Which of that reader's taps the source is."""
        return self.window.reader(source, number)[1]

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
