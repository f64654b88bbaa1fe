"""Depthwise convolutions and their gradients. They arrive as ops of our own, from capture/passes/convolutions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from fusegen.capture.own_ops import own
from fusegen.ir.buffers import Buffer, axes_of, coords_of
from fusegen.ir.dtypes import widened
from fusegen.ir.expr import FALSE, Expr, apply, combine, const, in_range, is_negative, store, substitute, where
from fusegen.ir.index import ZERO, Axis, Index, index_of
from fusegen.ir.sizes import Size
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.movement.views import reshaped
from fusegen.lowering.ops.reducing.reductions import fold
from fusegen.lowering.ops.reducing.windows import MAX_UNROLLED_TAPS, Sliding, locate, points_of
from fusegen.lowering.registry import Unsupported, lowers
from fusegen.lowering.values import Value

Coords = Sequence[Index]
Factors = Callable[[Coords, Coords], tuple[Expr, Expr] | None]  # of a result's coordinates and the numbers of a tap
MAX_UNROLLED_ROW, PIECE = 32, 16  # taps


def _windows(x: Value, result: Sequence[int], weight: Value, geometry: Sequence[Sequence[int]]) -> list[Sliding]:
    return [Sliding(*facts) for facts in zip(x.shape[2:], result[2:], weight.shape[2:], *geometry, strict=True)]


def _by_tap(builder: Builder, weight: Value) -> Value:
    """The weights as [*taps, channel] in memory, so that neighbouring channels load theirs as one vector."""
    turned = weight.reindex([*weight.shape[2:], weight.shape[0]], lambda c: [c[-1], ZERO, *c[:-1]])
    return builder.fill(builder.temporary(turned.shape, turned.dtype, "taps"), turned)


def _padded(x: Value, coords: Coords, valid: Expr) -> Expr:
    return where(valid, x.at(coords, valid), 0).widen()


def _source(x: Value, windows: Sequence[Sliding], coords: Coords, taps: Coords) -> Expr:
    return _padded(x, *locate(coords, map(Sliding.source, windows, coords[2:], taps)))


def _count_looped(counts: Sequence[Size]) -> int:
    """A large window is a loop over its leading dimensions. The others are unrolled."""
    limits = [MAX_UNROLLED_TAPS] * (len(counts) - 1) + [MAX_UNROLLED_ROW, 1]
    return next(n for n, limit in enumerate(limits) if math.prod(counts[n:]) <= limit)


def _in_pieces(counts: Sequence[Size], factors: Factors) -> tuple[list[Size], Factors]:
    """With two numbers for a tap of the last dimension, so that a long row is unrolled piece by piece."""

    def of_piece(coords: Coords, numbers: Coords) -> tuple[Expr, Expr] | None:
        tap = numbers[-2] * PIECE + numbers[-1]
        is_tap, pair = is_negative(tap - counts[-1]), factors(coords, [*numbers[:-2], tap])
        return pair and tuple(where(is_tap, substitute(each, {}, is_tap), 0) for each in pair)  # type: ignore[return-value]

    return [*counts[:-1], -(-counts[-1] // PIECE), PIECE], of_piece


def _weighted_sum(builder: Builder, counts: Sequence[Size], factors: Factors) -> Value:
    shape, looped = builder.out.shape, _count_looped(counts)
    if counts[-1] > MAX_UNROLLED_ROW:
        return _weighted_sum(builder, *_in_pieces(counts, factors))

    def total(coords: Coords) -> Expr:
        found = const(0, widened(builder.out.dtype))
        for point in points_of(counts[looped:]):
            if pair := factors(coords[: len(shape)], [*coords[len(shape) :], *point]):
                found = apply("fma", pair[0], pair[1].widen(), found)
        return found

    terms = Value.build([*shape, *counts[:looped]], total)
    return reshaped(fold(builder, "sum", terms, range(len(shape), terms.rank)), shape) if looped else terms


@lowers(own.depthwise)
def depthwise(builder: Builder, x: Value, weight: Value, *geometry: Sequence[int]) -> Value:
    windows, weights = _windows(x, builder.out.shape, weight, geometry), _by_tap(builder, weight)
    return _weighted_sum(
        builder, weight.shape[2:], lambda at, taps: (_source(x, windows, at, taps), weights.at([*taps, at[1]]))
    )


@lowers(own.depthwise_input_grad)
def depthwise_input_grad(builder: Builder, grad: Value, x: Value, weight: Value, *geometry: Sequence[int]) -> Value:
    windows, weights = _windows(x, grad.shape, weight, geometry), _by_tap(builder, weight)

    def factors(coords: Coords, numbers: Coords) -> tuple[Expr, Expr] | None:
        output, valid = locate(coords, map(Sliding.reader, windows, coords[2:], numbers))
        taps = list(map(Sliding.tap_of, windows, coords[2:], numbers))
        is_tap = functools.reduce(operator.and_, (in_range(tap, 0, w.taps) for tap, w in zip(taps, windows)))
        return None if valid is FALSE else (_padded(grad, output, valid), _padded(weights, [*taps, coords[1]], is_tap))

    return _weighted_sum(builder, [window.readers for window in windows], factors)


@lowers(own.depthwise_weight_grad)
def depthwise_weight_grad(builder: Builder, grad: Value, x: Value, weight: Value, *geometry: Sequence[int]) -> Buffer:
    """One loop with a sum for each tap that is unrolled, so that those share their loads of the gradient."""
    windows, coords, axes = _windows(x, grad.shape, weight, geometry), coords_of(grad.shape), axes_of(grad.shape)
    result, inner, counts = builder.result_buffer(builder.out), [axes[0], *axes[2:]], weight.shape[2:]
    if all(axis.extent == 1 for axis in inner):
        raise Unsupported
    looped, stores = [Axis(len(axes) + n, count) for n, count in enumerate(counts[: _count_looped(counts)])], []
    for point in points_of(counts[len(looped) :]):
        taps = [*map(index_of, looped), *point]
        (total,) = combine("reduce", "sum", [grad.expr.widen() * _source(x, windows, coords, taps)], inner)
        stores.append(store(result, result.offset([coords[1], ZERO, *taps]), total.to(result.dtype)))
    builder.emit([*looped, axes[1]], inner, stores)
    return result
