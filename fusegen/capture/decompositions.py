"""The decomposition table: ours for norms and random ops, and PyTorch's for what has no lowering."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._prims_common import suggest_memory_format

from fusegen.capture.mispredicted import corrections
from fusegen.capture.ops import own
from fusegen.capture.pooling import POOLING
from fusegen.capture.random import RANDOM
from fusegen.capture.support import OpSupport

aten = torch.ops.aten

# Beyond those that lead to core ATen.
_ALSO = [
    "_log_softmax_backward_data", "_softmax_backward_data", "addcdiv", "addcmul", "addr", "aminmax", "dot", "elu",
    "elu_backward", "gelu_backward", "hardtanh_backward", "leaky_relu_backward", "linspace", "logspace",
    "native_dropout_backward", "nll_loss2d_backward", "nll_loss2d_forward", "round", "special_log_ndtr", "vdot",
    "as_strided_copy", "narrow_copy", "permute_copy", "unbind_copy", "batch_norm_backward", "dist",
    "rrelu_with_noise_backward", "tril_indices", "triu_indices", "upsample_trilinear3d",
]  # fmt: skip
# Taking these apart would be slower than calling them, or would change the result.
_KEPT_WHOLE = ["embedding_dense_backward", "_scaled_dot_product_fused_attention_overrideable"]

_OURS: dict[Any, Callable[..., Any]] = {}


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        def unless_complex(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return rule(x, *args, **kwargs) if x.is_floating_point() else NotImplemented

        _OURS.update(dict.fromkeys(ops, unless_complex))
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


@functools.cache
def decompositions(ops: OpSupport, eager_random: bool) -> dict[Any, Callable[..., Any]]:
    def named(names: Sequence[str]) -> list[Any]:
        return [getattr(aten, name) for name in names if hasattr(aten, name)]

    stock = {**core_aten_decompositions(), **get_decompositions(named([*_ALSO, "_fused_rms_norm"]))}
    whole = ops.lowered | ops.library | {getattr(op, name) for op in named(_KEPT_WHOLE) for name in op.overloads()}
    table = {
        op: rule for op, rule in stock.items() if op not in whole and torch.Tag.nondeterministic_seeded not in op.tags
    }
    table |= _OURS | POOLING | ({} if eager_random else RANDOM)
    return table | corrections(table)
