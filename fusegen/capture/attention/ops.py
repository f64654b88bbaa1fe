"""Attention as ops of our own. Between them stand the program's own pointwise ops, on tensors of the scores' size.

Autograd differentiates those as usual. No such tensor is ever stored, because the lowering of `attend` and `mix` takes
its formula in, and the partitioner recomputes it. Where that fails it is stored, and the result is still right.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusegen.capture.nodes import hint
from fusegen.capture.own_ops import define, own
from fusegen.ir.dtypes import widened

LOG2_E = 1 / math.log(2)


def order_of(tensor: Tensor) -> list[int]:
    """Its dimensions from the outermost in memory to the innermost. Those that it is expanded along go first."""
    strides = [hint(stride) or math.inf for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(widened(tensor.dtype))


def _mixed(weights: Tensor, values: Tensor, order: Sequence[int]) -> Tensor:
    shape = (*weights.shape[:-1], values.shape[-1])
    return torch.empty_permuted(shape, order, dtype=values.dtype, device=values.device)


def scores(left: Tensor, right: Tensor) -> Tensor:
    """Each row of the one with each row of the other, in float32. Their leading dimensions are equal."""
    with torch.autocast(left.device.type, enabled=False):
        return _wide(left) @ _wide(right).mT


def mix(weights: Tensor, values: Tensor, order: Sequence[int]) -> Tensor:
    """weights @ values, with its dimensions in that order in memory."""
    return _mixed(weights, values, order).copy_(weights.to(values.dtype) @ values)


def weights(logits: Tensor, peak: Tensor | None, exponent: Tensor) -> Tensor:
    """exp(logits - peak) * 2 ** exponent"""
    return ((logits if peak is None else logits - peak) * LOG2_E + exponent).exp2().contiguous()


def attend(
    logits: Tensor, factors: Tensor | None, values: Tensor, order: Sequence[int], empty: float, is_offset: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """(softmax(logits) * factors) @ values, each row's largest logit, and the logarithm of its sum of exponentials.

    A row whose logits are all -inf gives `empty`, 0 and -inf. `is_offset` says that a row's logits may all be so large
    that the logarithm would vanish if it were added to the largest.
    """
    peak = _wide(logits).detach().amax(-1, keepdim=True)
    is_empty = peak == -math.inf
    peak = peak.masked_fill(is_empty, 0)
    shares = (logits - peak).exp()
    total = shares.sum(-1, keepdim=True).masked_fill(is_empty, 1)
    mixed = mix(shares / total if factors is None else shares / total * factors, values, order)
    mixed = torch.empty_like(mixed).copy_(mixed.masked_fill(is_empty, empty))
    return mixed, peak.contiguous(), total.log().masked_fill(is_empty, -math.inf).contiguous()


def _fake_scores(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty((*left.shape[:-1], right.shape[-2]), dtype=widened(left.dtype))


def _fake_attend(logits: Tensor, _: Any, values: Tensor, order: Sequence[int], *__: Any) -> tuple[Tensor, ...]:
    statistics = (logits.new_empty((*logits.shape[:-1], 1), dtype=widened(logits.dtype)) for _ in range(2))
    return _mixed(logits, values, order), *statistics


define("(Tensor left, Tensor right) -> Tensor", _fake_scores)(scores)
define("(Tensor weights, Tensor values, int[] order) -> Tensor", _mixed)(mix)
define("(Tensor logits, Tensor? peak, Tensor exponent) -> Tensor", lambda x, _, like: like.new_empty(x.shape))(weights)
_ATTEND = "(Tensor logits, Tensor? factors, Tensor values, int[] order, float empty, bool is_offset)"
define(f"{_ATTEND} -> (Tensor, Tensor, Tensor)", _fake_attend)(attend)
KERNELS = frozenset((own.scores.default, own.mix.default, own.attend.default))  # their operands must be in memory


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _scores_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    left, right = ctx.saved_tensors
    return own.mix(grad, right, order_of(left)), own.mix(grad.mT, left, order_of(right))


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.is_offset = inputs[-1]
    ctx.save_for_backward(*inputs[:3], *output)


def _attend_gradient(ctx: Any, grad: Tensor | None, _: Any, log_total_grad: Tensor | None) -> tuple[Any, ...]:
    logits, factors, values, result, peak, log_total = ctx.saved_tensors
    grad = torch.zeros_like(result) if grad is None else grad
    shift = log_total.masked_fill(log_total == -math.inf, 0) + (0 if ctx.is_offset else peak)
    shares = own.weights(logits, peak if ctx.is_offset else None, shift * -LOG2_E)
    mean = (_wide(grad) * result).sum(-1, keepdim=True)  # of the weights' gradients, under those weights
    mean = mean if log_total_grad is None else mean - log_total_grad
    kept, weights_grad = shares, own.scores(grad, values)
    if factors is not None:
        kept, weights_grad = shares * factors, weights_grad * factors
    logits_grad = (shares * (weights_grad - mean)).to(logits.dtype)
    return logits_grad, None, own.mix(kept.mT, grad, order_of(values)), None, None, None


torch.library.register_autograd(own.scores.default, _scores_gradient, setup_context=_save_operands)
torch.library.register_autograd(own.attend.default, _attend_gradient, setup_context=_save_softmax)
