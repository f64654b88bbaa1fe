"""Fake quantisation, for training: rounds to a grid of integers and scales back. Its gradient is a plain mask."""

from typing import Any

import torch

from fusegen.ir.buffers import coords_of
from fusegen.ir.expr import Expr, apply, checked, where
from fusegen.ir.index import ZERO
from fusegen.lowering.builder import Builder
from fusegen.lowering.registry import Unsupported, aten, lowers
from fusegen.lowering.values import Value, number

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)  # eager computes float64 partly in float32


def _require(x: Value, low: Any, high: Any, *conditions: bool) -> None:
    """What eager refuses is left to it."""
    if x.dtype not in _FLOATS or type(low) is not int or type(high) is not int or low > high or not all(conditions):
        raise Unsupported


def _quantized(x: Value, scale: Expr, zero: Expr, low: int, high: int) -> list[Value]:
    """The result, and whether it was within range. NaN goes to the lower end."""
    element, step, shift = x.expr.widen(), scale.to(torch.float32), zero.to(torch.float32)
    if zero.dtype.is_floating_point:
        level = apply("rint", apply("fma", element, 1 / step, shift))
    else:
        level = apply("rint", element * (1 / step)) + shift
    bounded = where(level >= low, apply("minimum", level, high), low)
    return [Value(x.shape, (bounded - shift) * step), Value(x.shape, (level >= low) & (level <= high))]


@lowers(aten.fake_quantize_per_tensor_affine_cachemask.default)
def per_tensor(builder: Builder, x: Value, scale: Any, zero: Any, low: int, high: int) -> list[Value]:
    _require(x, low, high, type(zero) is int and low <= zero <= high)
    return _quantized(x, number(scale, torch.float32), number(zero, torch.int32), low, high)


@lowers(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def per_tensor_from_tensors(
    builder: Builder, x: Value, scale: Value, zero: Value, is_on: Value, low: int, high: int
) -> list[Value]:
    has_eager_types = builder.device.type == "cpu" or (scale.dtype, zero.dtype) == (torch.float32, torch.int32)
    _require(x, low, high, has_eager_types, scale.numel == zero.numel == is_on.numel == 1)
    step, shift, switch = (value.at([ZERO] * value.rank) for value in (scale, zero, is_on))
    result, is_within = _quantized(x, step, shift.to(torch.int32), low, high)
    is_off = switch.eq(0)
    return [result.map(lambda r: where(is_off, x.expr.widen(), r)), is_within.map(lambda within: within | is_off)]


@lowers(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(builder: Builder, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int) -> list[Value]:
    has_eager_types = scale.dtype is torch.float32 and zero.dtype in (torch.int32, torch.float32, torch.float16)
    _require(x, low, high, has_eager_types, 0 <= axis < x.rank and scale.shape == zero.shape == (x.shape[axis],))
    channel = [coords_of(x.shape)[axis]]
    shift = zero.at(channel)
    if zero.dtype is torch.int32:  # eager waits for the device to check this
        shift = (checked(shift.to(torch.int64) - low, high - low + 1) + low).to(torch.int32)
    return _quantized(x, scale.at(channel), shift, low, high)
