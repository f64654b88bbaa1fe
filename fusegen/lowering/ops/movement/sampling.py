"""Grid sampling: reads an image or a volume at fractional positions. Half types are computed in float32."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from fusegen.ir import dtypes
from fusegen.ir.buffers import Buffer, coords_of
from fusegen.ir.expr import TRUE, Expr, apply, const, value_of, where
from fusegen.ir.index import ZERO, Index, Loaded, index_of
from fusegen.ir.sizes import Size
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.reducing.reductions import fold
from fusegen.lowering.registry import Unsupported, aten, lowers
from fusegen.lowering.values import Value, as_value

# ATen's numbers for the modes of interpolation and of padding.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SHARPNESS = -0.75  # of the cubic kernel


class _Tap(NamedTuple):
    """A neighbour of a position along one axis."""

    pixel: Expr  # it may lie outside
    weight: Expr
    slope: Expr  # of the weight, by the grid's value


class _Axis(NamedTuple):
    extent: Size
    padding: int
    align_corners: bool

    def size(self, like: Expr) -> Expr:
        return value_of(self.extent).to(like.dtype)

    def position(self, normalised: Expr) -> tuple[Expr, Expr]:
        """In pixels, with its derivative."""
        size = self.size(normalised)
        if self.align_corners:
            return (normalised + 1) * 0.5 * (size - 1), (size - 1) * 0.5
        return apply("fma", normalised + 1, size, -1) * 0.5, size * 0.5

    def padded(self, position: Expr, slope: Expr) -> tuple[Expr, Expr]:
        """With zeros, a position that is not finite or is far outside becomes one that has no neighbour inside."""
        size = self.size(position)
        if self.padding == _ZEROS:
            return where(position > -2, apply("minimum", position, size), -2), slope
        if self.padding == _REFLECTION:
            first, span = (0.0, size - 1) if self.align_corners else (-0.5, size)
            along = apply("fmod", abs(position - first), span * 2)
            is_returning = along >= span
            slope = where(is_returning ^ (position < first), -slope, slope)
            position = where(is_returning, span * 2 - along, along) + first
        is_free = (position > 0) & (position < size - 1)
        return where(position > 0, apply("minimum", position, size - 1), 0), where(is_free, slope, 0)

    def located(self, pixel: Expr) -> tuple[Index, Expr]:
        """A coordinate that is safe to read, and whether it is the pixel's."""
        nearest = apply("minimum", apply("maximum", pixel, 0), value_of(self.extent - 1).to(pixel.dtype))
        return index_of(Loaded(nearest.to(torch.int64), self.extent)), nearest.eq(pixel)


def _linear(axis: _Axis, normalised: Expr) -> list[_Tap]:
    position, slope = axis.padded(*axis.position(normalised))
    floor = apply("floor", position)
    below = floor.to(torch.int32)
    return [_Tap(below, floor + 1 - position, -slope), _Tap(below + 1, position - floor, slope)]


def _nearest(axis: _Axis, normalised: Expr) -> list[_Tap]:
    position, _ = axis.padded(*axis.position(normalised))
    return [_Tap(apply("rint", position).to(torch.int32), const(1, position.dtype), const(0, position.dtype))]


def _cubic(axis: _Axis, normalised: Expr) -> list[_Tap]:
    """Here each neighbour is padded, and not the position."""
    (position, slope), a = axis.position(normalised), _SHARPNESS
    floor, taps = apply("floor", position), []
    for step in (-1, 0, 1, 2):
        d = position - floor - step if step <= 0 else step - (position - floor)
        if step in (0, 1):
            weight, change = ((a + 2) * d - (a + 3)) * d * d + 1, (3 * (a + 2) * d - 2 * (a + 3)) * d
        else:
            weight, change = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, (3 * a * d - 10 * a) * d + 8 * a
        pixel = axis.padded(floor + step, slope)[0].to(torch.int32)
        taps.append(_Tap(pixel, weight, change * (slope if step <= 0 else -slope)))
    return taps


_MODES: dict[int, Callable[[_Axis, Expr], list[_Tap]]] = {_LINEAR: _linear, _NEAREST: _nearest, _CUBIC: _cubic}


def _product(factors: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.mul, reversed(list(factors)))


def _one_of(options: Sequence[Expr], which: Index) -> Expr:
    chosen = options[0]
    for number, option in enumerate(options[1:], 1):
        chosen = where(value_of(which).eq(number), option, chosen)
    return chosen


class _Sampler:
    def __init__(self, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> None:
        is_valid = grid.dtype is x.dtype and x.dtype.is_floating_point and mode in _MODES and padding in range(3)
        if not is_valid or (mode == _CUBIC and x.rank != 4) or 0 in (x.numel, grid.numel):
            raise Unsupported
        self.x, self.grid, self.mode = x.widen(), grid.widen(), mode
        self.axes = [_Axis(extent, padding, align_corners) for extent in x.shape[2:]]

    def normalised(self, batch: Index, place: Sequence[Index]) -> list[Expr]:
        """The grid lists the axes last first."""
        return [self.grid.at([batch, *place, index_of(part)]) for part in reversed(range(len(self.axes)))]

    def taps(self, batch: Index, place: Sequence[Index]) -> list[list[_Tap]]:
        return list(map(_MODES[self.mode], self.axes, self.normalised(batch, place)))

    def located(self, corner: Sequence[_Tap]) -> tuple[list[Index], Expr]:
        found = [axis.located(tap.pixel) for axis, tap in zip(self.axes, corner, strict=True)]
        return [coord for coord, _ in found], functools.reduce(operator.and_, (inside for _, inside in found), TRUE)

    def interpolated(self, at: Sequence[Index], factor: Expr | None = None, by: int | None = None) -> Expr:
        """An element of the result, or its derivative by one axis, with the pixels inside multiplied by the factor."""
        total = const(0, self.x.dtype)
        for corner in itertools.product(*self.taps(at[0], at[2:])):
            coords, is_inside = self.located(corner)
            pixel = self.x.at([*at[:2], *coords])
            pixel = where(is_inside, pixel if factor is None else pixel * factor, 0)
            if self.mode == _NEAREST:
                return pixel
            weight = _product(tap.slope if dim == by else tap.weight for dim, tap in enumerate(corner))
            total = apply("fma", pixel, weight, total)
        return total

    def input_gradient(self, builder: Builder, grad: Value) -> Value | Buffer:
        """One loop, with an axis for the neighbours along each of the image's."""
        if torch.are_deterministic_algorithms_enabled():  # eager then raises on a GPU
            raise Unsupported
        spec, rank = builder.out[0], len(self.axes)
        target = builder.writable(as_value(0, grad.dtype), spec._replace(dtype=dtypes.widened(spec.dtype)))
        shape = (*grad.shape[:2], *[len(self.taps(ZERO, [ZERO] * rank)[0])] * rank, *grad.shape[2:])
        batch, channel, *rest = coords_of(shape)
        corner = [
            _Tap(*(_one_of(options, which) for options in zip(*taps, strict=True)))
            for taps, which in zip(self.taps(batch, rest[rank:]), rest[:rank], strict=True)
        ]
        coords, is_inside = self.located(corner)
        shares = Value(shape, grad.at([batch, channel, *rest[rank:]]) * _product(tap.weight for tap in corner))
        target = builder.scatter(target, target.offset([batch, channel, *coords]), shares, is_inside, "sum")
        return target if target.dtype is spec.dtype else Value.of(target)

    def grid_gradient(self, builder: Builder, grad: Value) -> Value:
        if self.mode == _NEAREST:
            return as_value(0, grad.dtype)
        at = coords_of(grad.shape)
        terms = [Value(grad.shape, self.interpolated(at, grad.expr, by)) for by in reversed(range(len(self.axes)))]
        sums = [fold(builder, "sum", term, [1]) for term in terms]
        batch, *place, part = coords_of(self.grid.shape)
        return Value(self.grid.shape, _one_of([total.at([batch, ZERO, *place]) for total in sums], part))


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sampler(builder: Builder, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    sampler, at = _Sampler(x, grid, mode, padding, align_corners), coords_of(builder.out.shape)
    element = sampler.interpolated(at)
    if (builder.device.type, x.rank, mode, padding) == ("cpu", 4, _LINEAR, _ZEROS):
        for normalised in sampler.normalised(at[0], at[2:]):  # eager's kernel multiplies its zeros by weights of NaN
            element = where(abs(normalised) < math.inf, element, math.nan)
    return Value(builder.out.shape, element)


@lowers(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sampler_backward(
    builder: Builder, grad: Value, x: Value, grid: Value, mode: int, padding: int, align_corners: bool, wanted: Any
) -> list[Any]:
    sampler, grad = _Sampler(x, grid, mode, padding, align_corners), grad.widen()
    of_input = None if builder.out[0] is None else sampler.input_gradient(builder, grad)
    return [of_input, sampler.grid_gradient(builder, grad)]


@lowers(aten.cudnn_grid_sampler.default)
def cudnn_grid_sampler(builder: Builder, x: Value, grid: Value) -> Value:
    return grid_sampler(builder, x, grid, _LINEAR, _ZEROS, align_corners=True)


@lowers(aten.cudnn_grid_sampler_backward.default)
def cudnn_grid_sampler_backward(builder: Builder, x: Value, grid: Value, grad: Value) -> list[Any]:
    return grid_sampler_backward(builder, grad, x, grid, _LINEAR, _ZEROS, align_corners=True, wanted=(True, True))
