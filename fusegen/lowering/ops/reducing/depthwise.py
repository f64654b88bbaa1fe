"""Depthwise convolutions and their gradients. They arrive as ops of our own, from capture/passes/convolutions."""

import functools
import operator
from collections.abc import Iterable, Sequence

from fusegen.capture.own_ops import own
from fusegen.ir.buffers import Buffer, axes_of, coords_of
from fusegen.ir.expr import FALSE, Expr, apply, combine, const, in_range, store, where
from fusegen.ir.index import ZERO, Index
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.reducing.windows import Sliding, locate, unrolled
from fusegen.lowering.registry import Unsupported, lowers
from fusegen.lowering.values import Value

Coords = Sequence[Index]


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


def _weighted_sum(pairs: Iterable[tuple[Expr, Expr]], like: Value) -> Expr:
    total = const(0, like.widen().dtype)
    for element, weight in pairs:
        total = apply("fma", element, weight.widen(), total)
    return total


@lowers(own.depthwise)
def depthwise(builder: Builder, x: Value, weight: Value, *geometry: Sequence[int]) -> Value:
    windows, weights = _windows(x, builder.out.shape, weight, geometry), _by_tap(builder, weight)
    coords, points = coords_of(builder.out.shape), unrolled(weight.shape[2:]) or ()
    pairs = ((_source(x, windows, coords, taps), weights.at([*taps, coords[1]])) for taps in points)
    return Value(builder.out.shape, _weighted_sum(pairs, x))


@lowers(own.depthwise_input_grad)
def depthwise_input_grad(builder: Builder, grad: Value, x: Value, weight: Value, *geometry: Sequence[int]) -> Value:
    windows, weights, coords = _windows(x, grad.shape, weight, geometry), _by_tap(builder, weight), coords_of(x.shape)
    pairs = []
    for numbers in unrolled([window.readers for window in windows]) or ():
        output, valid = locate(coords, map(Sliding.reader, windows, coords[2:], numbers))
        if valid is not FALSE:
            taps = list(map(Sliding.tap_of, windows, coords[2:], numbers))
            is_tap = functools.reduce(operator.and_, (in_range(tap, 0, w.taps) for tap, w in zip(taps, windows)))
            pairs.append((_padded(grad, output, valid), _padded(weights, [*taps, coords[1]], is_tap)))
    return Value(x.shape, _weighted_sum(pairs, grad))


@lowers(own.depthwise_weight_grad)
def depthwise_weight_grad(builder: Builder, grad: Value, x: Value, weight: Value, *geometry: Sequence[int]) -> Buffer:
    """One loop with a sum for each tap, so that the gradient is loaded once."""
    windows, coords, axes = _windows(x, grad.shape, weight, geometry), coords_of(grad.shape), axes_of(grad.shape)
    result, inner = builder.result_buffer(builder.out), [axes[0], *axes[2:]]
    if all(axis.extent == 1 for axis in inner):
        raise Unsupported
    stores = []
    for taps in unrolled(weight.shape[2:]) or ():
        (total,) = combine("reduce", "sum", [grad.expr.widen() * _source(x, windows, coords, taps)], inner)
        stores.append(store(result, result.offset([coords[1], ZERO, *taps]), total.to(result.dtype)))
    builder.emit(axes[1:2], inner, stores)
    return result
