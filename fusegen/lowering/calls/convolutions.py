"""A convolution and its gradients as dots. Each function gives an element of the result, before it is rounded.

All are told in terms of the plain convolution, which takes an *image* to a *map*. Its transpose goes the other way.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from fusegen.ir.buffers import View
from fusegen.ir.expr import INNER, TRUE, Expr, dot_product, in_range, load, where
from fusegen.ir.index import Axis, Index, dot, index_of, unflatten
from fusegen.ir.sizes import Size, exact_quotient, is_nonnegative, product
from fusegen.lowering.ops.reducing.windows import Window
from fusegen.lowering.registry import Unsupported

Coords = Sequence[Index]


def _element(view: View, coords: Coords, is_real: Expr = TRUE) -> Expr:
    """Zero in the padding."""
    inside = (in_range(place, 0, extent) for place, extent in zip(coords[2:], view.shape[2:], strict=True))
    mask = functools.reduce(operator.and_, inside, is_real)
    return where(mask, load(view.buffer, dot(coords, view.strides, view.offset), mask), 0)


def _inner(*extents: Size) -> tuple[Axis, Sequence[Index]]:
    axis = Axis(INNER, product(extents))
    if axis.extent == 1 or not is_nonnegative(axis.extent - 1):
        raise Unsupported
    return axis, unflatten(index_of(axis), extents)


def _to_map(at: Coords, image: View, weights: View, windows: Sequence[Window], each: Size) -> Expr:
    """Each group has so many of the map's channels."""
    axis, (*taps, channel) = _inner(*weights.shape[2:], width := weights.shape[1])
    places = map(Window.source, windows, at[2:], taps)
    left = _element(image, [at[0], at[1] // each * width + channel, *places])
    return dot_product(left, _element(weights, [at[1], channel, *taps]), axis, "exact")


def _to_image(at: Coords, map_: View, weights: View, windows: Sequence[Window], each: Size) -> Expr:
    axis, (*numbers, channel) = _inner(*(window.readers for window in windows), each)
    backwards = (-number + (window.readers - 1) for window, number in zip(windows, numbers))  # reads memory forwards
    places, taps, are_taps = zip(*map(Window.reader, windows, at[2:], backwards), strict=True)
    is_tap, channel = functools.reduce(operator.and_, are_taps), at[1] // weights.shape[1] * each + channel
    right = _element(weights, [channel, at[1] % weights.shape[1], *taps], is_tap)
    return dot_product(_element(map_, [at[0], channel, *places], is_tap), right, axis, "exact")


def _to_weights(at: Coords, image: View, map_: View, windows: Sequence[Window], each: Size, width: Size) -> Expr:
    axis, (item, *places) = _inner(map_.shape[0], *map_.shape[2:])
    left = _element(image, [item, at[0] // each * width + at[1], *map(Window.source, windows, places, at[2:])])
    return dot_product(left, _element(map_, [item, at[0], *places]), axis, "exact")


def _windows(x: View, weights: View, geometry: Sequence[Sequence[Size]], groups: Size) -> tuple[list[Window], Size]:
    count, each = len(weights.shape) - 2, exact_quotient(weights.shape[0], groups)
    stride, padding, dilation = ([*numbers] * (count // len(numbers)) for numbers in geometry)
    is_fixed = all(type(n) is int for n in (*stride, *dilation, *(weights.shape[2:] if max(stride) != 1 else ())))
    if (
        not is_fixed
        or each is None
        or x.buffer.dtype is not weights.buffer.dtype
        or not x.buffer.dtype.is_floating_point
    ):
        raise Unsupported
    return [*map(Window, weights.shape[2:], stride, padding, dilation)], each


def convolved(at: Coords, x: View, weights: View, bias: View | None, *settings: Any) -> Expr:
    *geometry, is_transposed, _, groups = settings
    total = (_to_image if is_transposed else _to_map)(at, x, weights, *_windows(x, weights, geometry, groups))
    return total if bias is None else total + _element(bias, at[1:2]).to(total.dtype)


def gradient(at: Coords, grad: View, x: View, weights: View, _: Any, *settings: Any) -> Expr:
    *geometry, is_transposed, _, groups, (of_input, of_weights, of_bias) = settings
    if of_bias or of_input == of_weights or grad.buffer.dtype is not x.buffer.dtype:
        raise Unsupported
    windows, each = _windows(x, weights, geometry, groups)
    if of_input:
        return (_to_map if is_transposed else _to_image)(at, grad, weights, windows, each)
    return _to_weights(at, *((grad, x) if is_transposed else (x, grad)), windows, each, weights.shape[1])
