"""Attention as ops of our own. Between them stand the program's own pointwise ops, on tensors of the scores' size.

Autograd differentiates those as usual. No such tensor is ever stored, because the lowering of `attend` and `mix` takes
its formula in, and the partitioner recomputes it. Where that fails it is stored, and the result is still right.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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


def _product_of_kept(weights: Tensor, is_kept: Tensor, values: Tensor) -> Tensor:
    """weights @ values, where a NaN or an infinity among the values reaches only the rows that keep it."""
    is_finite = values.isfinite()
    is_spoilt = is_kept.to(values.dtype) @ (~is_finite).to(values.dtype) != 0
    specials = torch.where(is_finite | ~is_kept.any(-2).unsqueeze(-1), 0, values).sum(-2, keepdim=True)
    return weights.to(values.dtype) @ torch.where(is_finite, values, 0) + torch.where(is_spoilt, specials, 0)


def mix(weights: Tensor, values: Tensor, order: Sequence[int]) -> Tensor:
    """weights @ values, with its dimensions in that order in memory. A weight of zero masks its value out."""
    return _mixed(weights, values, order).copy_(_product_of_kept(weights, weights != 0, values))


def weights(logits: Tensor, peak: Tensor | None, exponent: Tensor, scale: float = 1.0) -> Tensor:
    """exp((logits - peak) * scale) * 2 ** exponent"""
    return ((logits if peak is None else logits - peak) * (scale * LOG2_E) + exponent).exp2().contiguous()


def unless_masked(logits: Tensor, grad: Tensor) -> Tensor:
    """The gradient, or zero where the logit is -inf. There it is zero already, unless it is NaN."""
    return torch.where(logits == -math.inf, 0, grad).contiguous()


def attend(
    logits: Tensor,
    factors: Tensor | None,
    values: Tensor,
    order: Sequence[int],
    empty: float,
    is_offset: bool,  # not read, but stored dumps pass it
    scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """(softmax(logits * scale) * factors) @ values, each row's largest logit, and the logarithm of its sum of
    exp((logit - largest) * scale). The scale is positive, and comes after the subtraction so that this is exact.

    A logit of -inf masks its value out. A row that has no others gives `empty`, 0 and -inf.
    """
    peak = _wide(logits).amax(-1, keepdim=True)
    is_empty = peak == -math.inf
    peak = peak.masked_fill(is_empty, 0)
    shares = ((logits - peak) * scale).exp()
    total = shares.sum(-1, keepdim=True).masked_fill(is_empty, 1)
    mixed = _product_of_kept(
        shares / total if factors is None else shares / total * factors, logits != -math.inf, values
    )
    mixed = _mixed(logits, values, order).copy_(mixed.masked_fill(is_empty, empty))
    return mixed, peak.contiguous(), total.log().masked_fill(is_empty, -math.inf).contiguous()


def _fake_scores(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty((*left.shape[:-1], right.shape[-2]), dtype=widened(left.dtype))


def _fake_attend(logits: Tensor, _: Any, values: Tensor, order: Sequence[int], *__: Any) -> tuple[Tensor, ...]:
    statistics = (logits.new_empty((*logits.shape[:-1], 1), dtype=widened(logits.dtype)) for _ in range(2))
    return _mixed(logits, values, order), *statistics


def _fake_weights(logits: Tensor, peak: Any, exponent: Tensor, *_: Any) -> Tensor:
    return exponent.new_empty(logits.shape)


define("(Tensor left, Tensor right) -> Tensor", _fake_scores)(scores)
define("(Tensor weights, Tensor values, int[] order) -> Tensor", _mixed)(mix)
define("(Tensor logits, Tensor? peak, Tensor exponent, float scale=1.0) -> Tensor", _fake_weights)(weights)
define("(Tensor logits, Tensor grad) -> Tensor", lambda logits, grad: grad.new_empty(logits.shape))(unless_masked)
_ATTEND = "(Tensor logits, Tensor? factors, Tensor values, int[] order, float empty, bool is_offset, float scale=1.0)"
define(f"{_ATTEND} -> (Tensor, Tensor, Tensor)", _fake_attend)(attend)
KERNELS = frozenset((own.scores.default, own.mix.default, own.attend.default))  # their operands must be in memory


class Ops(NamedTuple):
    """Either the ops, or their definitions, which tracing takes apart. Both have the gradients below."""

    scores: Callable[..., Tensor]
    mix: Callable[..., Tensor]
    weights: Callable[..., Tensor]
    unless_masked: Callable[..., Tensor]
    attend: Callable[..., tuple[Tensor, Tensor, Tensor]]


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _scores_gradient(ops: Ops, ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    left, right = ctx.saved_tensors
    return ops.mix(grad, right, order_of(left)), ops.mix(grad.mT, left, order_of(right))


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.scale = inputs[-1]
    ctx.save_for_backward(*inputs[:3], *output)


def _attend_gradient(ops: Ops, ctx: Any, grad: Tensor | None, _: Any, log_total_grad: Tensor | None) -> tuple[Any, ...]:
    logits, factors, values, result, peak, log_total = ctx.saved_tensors
    exponent = log_total.masked_fill(log_total == -math.inf, 0) * -LOG2_E
    shares, surplus, values_grad = ops.weights(logits, peak, exponent, ctx.scale), log_total_grad, None
    if grad is not None:
        mean = (_wide(grad) * result).sum(-1, keepdim=True)  # of the weights' gradients, under those weights
        kept, weights_grad = shares, ops.scores(grad, values)
        if factors is not None:
            kept, weights_grad = shares * factors, weights_grad * factors
        surplus = weights_grad - (mean if log_total_grad is None else mean - log_total_grad)
        values_grad = ops.mix(kept.mT, grad, order_of(values))
    if surplus is None:
        return (None,) * 7
    logits_grad = ops.unless_masked(logits, shares * surplus) * ctx.scale
    return logits_grad.to(logits.dtype), None, values_grad, None, None, None, None


def _differentiable(definition: Callable[..., Any], save: Callable[..., None], gradient: Callable[..., Any]) -> Any:
    class Traced(torch.autograd.Function):
        forward, setup_context = staticmethod(definition), staticmethod(save)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            return gradient(TRACED, ctx, *grads)

    return Traced.apply


GENERATED = Ops(own.scores, own.mix, own.weights, own.unless_masked, own.attend)
TRACED = Ops(
    _differentiable(scores, _save_operands, _scores_gradient),
    mix,
    weights,
    unless_masked,
    _differentiable(attend, _save_softmax, _attend_gradient),
)
for _op, _save, _gradient in (
    (own.scores, _save_operands, _scores_gradient),
    (own.attend, _save_softmax, _attend_gradient),
):
    torch.library.register_autograd(_op.default, functools.partial(_gradient, GENERATED), setup_context=_save)
