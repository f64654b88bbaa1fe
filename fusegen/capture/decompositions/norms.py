"""Decompositions of norms and log-softmax into their statistics, and a normalisation that is cheap to recompute."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusegen.capture.own_ops import own
from fusegen.ir.dtypes import widened
from fusegen.torch_internals.operators import suggest_memory_format

aten = torch.ops.aten

NORMS: dict[Any, Callable[..., Any]] = {}


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        def unless_complex(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return rule(x, *args, **kwargs) if x.is_floating_point() else NotImplemented

        NORMS.update(dict.fromkeys(ops, unless_complex))
        return rule

    return register


@_decomposes(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = x.contiguous()
    peak, log_total = own.softmax_stats(x, dim)
    return (x.to(peak.dtype) - peak - log_total).to(peak.dtype if half_to_float else x.dtype)


def _statistics_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """On the CPU eager keeps a norm's statistics in the type of its parameters."""
    if x.device.type == "cpu":
        return next((parameter for parameter in parameters if parameter is not None), x).dtype
    return torch.promote_types(x.dtype, torch.float32)


@_decomposes(aten.native_layer_norm.default)
def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    x = x.contiguous()
    mean, rstd, _ = own.norm_stats(x, range(x.dim() - len(shape), x.dim()), eps)
    dtype = _statistics_dtype(x, weight, bias)
    return own.normalize(x, mean, rstd, weight, bias), mean.to(dtype), rstd.to(dtype)


@_decomposes(aten.native_group_norm.default)
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    layout = suggest_memory_format(x) if x.device.type == "cpu" else torch.contiguous_format
    grouped = x.contiguous(memory_format=layout).view(batch, groups, channels // groups, area)
    mean, rstd, _ = own.norm_stats(grouped, [2, 3], eps)
    scale, shift = (p if p is None else p.reshape(groups, channels // groups, 1) for p in (weight, bias))
    dtype = _statistics_dtype(x, weight, bias) if x.device.type == "cpu" else x.dtype
    result = own.normalize(grouped, mean, rstd, scale, shift).view(x.shape)
    return result, mean.view(batch, groups).to(dtype), rstd.view(batch, groups).to(dtype)


def _slice_sums(x: Tensor, dim: int) -> Tensor:
    others = [other for other in range(x.dim()) if other != dim % x.dim()]
    return x.sum(others, keepdim=True) if others else x


@_decomposes(aten._weight_norm_interface.default)
def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Any:
    wide = direction.contiguous().to(widened(direction.dtype))
    norm = _slice_sums(wide * wide, dim).sqrt()
    return (wide * (length.reshape(norm.shape) / norm)).to(direction.dtype), norm.view(length.shape)


@_decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(grad: Tensor, direction: Tensor, length: Tensor, norm: Tensor, dim: int) -> Any:
    wide = direction.to(widened(direction.dtype))
    projection = _slice_sums(wide * grad, dim)
    size, norm = (t.reshape(projection.shape).to(wide.dtype) for t in (length, norm))
    of_length = projection / norm
    of_direction = (grad - wide * (of_length / norm)) * (size / norm)
    return of_direction.to(direction.dtype).contiguous(), of_length.view(length.shape).to(length.dtype)


def _per_channel(x: Tensor, values: Tensor | None) -> Tensor | None:
    return values if values is None else values.view(-1, *[1] * (x.dim() - 2))


def _batch_normalized(x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x.contiguous(memory_format=suggest_memory_format(x)) if x.device.type == "cpu" else x
    return own.normalize(x, mean, rstd, _per_channel(x, weight), _per_channel(x, bias))


@_decomposes(aten._native_batch_norm_legit_no_training.default)
def batch_norm_inference(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Any:
    wide = torch.promote_types(x.dtype, torch.float32)
    rstd = (variance.to(wide) + eps).rsqrt()
    result = _batch_normalized(x, _per_channel(x, mean.to(wide)), _per_channel(x, rstd), weight, bias)
    if x.device.type == "cpu":
        return result, mean.new_zeros(0), mean.new_zeros(0)
    return result, mean.to(wide, copy=True), rstd


def _batch_norm_training(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Any:
    mean, rstd, variance = own.norm_stats(x, [0, *range(2, x.dim())], eps)
    result = _batch_normalized(x, mean, rstd, weight, bias)
    return (result, mean.view(-1).to(dtype), rstd.view(-1).to(dtype)), mean.view(-1), variance.view(-1)


@_decomposes(aten._native_batch_norm_legit.no_stats)
def batch_norm_untracked(x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    return _batch_norm_training(x, weight, bias, eps, _statistics_dtype(x, weight, bias))[0]


@_decomposes(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    old_mean: Tensor,
    old_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training:
        results = batch_norm_inference(x, weight, bias, old_mean, old_variance, momentum, eps)
        return *results, old_mean.clone(), old_variance.clone()
    results, mean, variance = _batch_norm_training(x, weight, bias, eps, _statistics_dtype(x, weight, bias, old_mean))
    count = x.numel() // x.shape[1]
    unbiased = variance * (count / (count - 1))
    updated = (
        old.to(new.dtype).lerp(new, momentum).to(old.dtype) for old, new in ((old_mean, mean), (old_variance, unbiased))
    )
    return *results, *updated


def _no_reserve(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.uint8)  # only cuDNN's backward would read it


@_decomposes(aten._batch_norm_with_update_functional.default)
def batch_norm_with_update(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *settings: float) -> Any:
    results = batch_norm(x, weight, bias, mean, variance, True, *settings)
    return *results[:3], _no_reserve(x), *results[3:]


@_decomposes(aten._batch_norm_no_update.default)
def batch_norm_no_update(x: Tensor, *args: Any) -> Any:
    return *batch_norm_inference(x, *args), _no_reserve(x)
