"""Corrections for ops whose fake implementation predicts other strides or dtypes than eager gives, or checks less."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusegen.capture.own_ops import own
from fusegen.torch_internals.operators import suggest_memory_format

aten = torch.ops.aten
Rule = Callable[..., Any]


def _contiguous(result: Tensor, *_: Any) -> Tensor:
    return result.contiguous()


def _channels_last_on_cpu(result: Tensor, x: Tensor, *_: Any) -> Tensor:
    layout = suggest_memory_format(x) if x.device.type == "cpu" else torch.contiguous_format
    return result.contiguous(memory_format=layout)


def _group_norm_gradients(results: Sequence[Any], grad: Tensor, x: Tensor, *_: Any) -> tuple[Any, ...]:
    return results[0] if results[0] is None else _channels_last_on_cpu(results[0], x), *results[1:]


def _elementwise(result: Tensor, a: Tensor, b: Any) -> Tensor:
    """Tracing decomposes these ops, and each step picks its own strides. Eager uses those of one elementwise op."""
    return aten.copy(torch.empty_like(a == b, dtype=result.dtype), result)


def _scaled_by_power(result: Tensor, x: Tensor, power: Tensor) -> Tensor:
    return _elementwise(result, x, power.contiguous())


def _rolled(result: Tensor, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """On the CPU eager joins two slices for each dimension, which keeps a channels-last layout unless one is empty."""
    is_cut = x.is_cpu and dims and x.numel() > 0 and all(shift % x.shape[dim] != 0 for shift, dim in zip(shifts, dims))
    return _channels_last_on_cpu(result, x) if is_cut else result


# Each takes the result and the op's arguments, and returns the result in eager's layout.
_LAYOUTS: dict[Rule, Sequence[Any]] = {
    _group_norm_gradients: (aten.native_group_norm_backward.default,),
    _contiguous: (aten.normal.Tensor_Tensor, aten.normal.float_Tensor, aten.pow.Scalar),
    _channels_last_on_cpu: (
        *(aten.pixel_shuffle.default, aten.pixel_unshuffle.default, aten.channel_shuffle.default),
        *(aten.reflection_pad2d.default, aten.reflection_pad3d.default),
        *(aten.replication_pad2d.default, aten.replication_pad3d.default),
    ),
    _elementwise: (
        *(aten.copysign.Tensor, aten.div.Tensor_mode, aten.floor_divide.default, aten.heaviside.default),
        *(aten.logaddexp.default, aten.logaddexp2.default),
        *(aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default),
    ),
    _scaled_by_power: (aten.ldexp.Tensor,),
    _rolled: (aten.roll.default,),
}


def _laid_out(op: Any, rule: Rule | None, layout: Rule, *args: Any, **kwargs: Any) -> Any:
    """Runs the op on contiguous copies, and converts the result to eager's layout. The copies fuse with the op."""
    if all(arg.is_contiguous() for arg in args if isinstance(arg, Tensor)):
        return rule(*args, **kwargs) if rule else NotImplemented
    return layout(op(*(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args), **kwargs), *args)


def _power(x: Tensor, exponent: Any) -> Any:
    """Eager's power of two bools is a bool."""
    if x.dtype is not torch.bool or not isinstance(exponent, bool):
        return NotImplemented
    return x.clone() if exponent else torch.ones_like(x)


def _powers(tensors: Sequence[Tensor], exponent: Any) -> Any:
    return [aten.pow.Tensor_Scalar(x, exponent) for x in tensors] if isinstance(exponent, bool) else NotImplemented


def _batch_norm_gradients(grad: Tensor, x: Tensor, *args: Any) -> Any:
    """Eager lays the input's gradient out like the input, and tracing lays it out like the output's gradient."""
    layout, is_training = suggest_memory_format(x), args[5]
    if grad.is_contiguous(memory_format=layout) or (x.is_cuda and not is_training):
        return NotImplemented
    return aten.native_batch_norm_backward(grad.contiguous(memory_format=layout), x, *args)


# Eager gives these the dtype of the prediction, however wide the target is.
_UNPROMOTED_LOSSES = (aten.huber_loss.default, aten.soft_margin_loss.default)


def _unpromoted(rule: Rule, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return rule(x, *args, **kwargs).to(x.dtype)


_UNPOOLINGS = (aten.max_unpool2d.default, aten.max_unpool3d.default)


def _unpooled(rule: Rule, x: Tensor, indices: Tensor, size: Sequence[int], *args: Any) -> Tensor:
    result = rule(x, own.if_in_range(indices, indices, math.prod(size) - 1), size, *args)
    return _channels_last_on_cpu(result, x) if len(size) == 2 else result


def corrections(table: Mapping[Any, Rule]) -> dict[Any, Rule]:
    """Decompositions to use in place of those in the table."""
    layouts = {
        op: functools.partial(_laid_out, op, table.get(op), layout) for layout, ops in _LAYOUTS.items() for op in ops
    }
    losses = {op: functools.partial(_unpromoted, table[op]) for op in _UNPROMOTED_LOSSES}
    others = {aten.pow.Tensor_Scalar: _power, aten._foreach_pow.Scalar: _powers}
    others |= {op: functools.partial(_unpooled, table[op]) for op in _UNPOOLINGS}
    return layouts | losses | others | {aten.native_batch_norm_backward.default: _batch_norm_gradients}
