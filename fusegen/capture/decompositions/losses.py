"""Decompositions of the binary cross entropies, with eager's dtypes and its checks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusegen.capture.own_ops import own
from fusegen.ir.dtypes import widened

aten = torch.ops.aten

_NONE, _MEAN = 0, 1
_LEAST_LOGARITHM = -100


def _weighted(loss: Tensor, weight: Tensor | None) -> Tensor:
    """Eager multiplies in place, so a wider weight does not widen the loss."""
    return loss if weight is None else (loss * weight).to(loss.dtype)


def _reduced(loss: Tensor, reduction: int) -> Tensor:
    return loss if reduction == _NONE else loss.mean() if reduction == _MEAN else loss.sum()


def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    p, y = (t.to(widened(x.dtype)) for t in (x, target))
    loss = (-p).log1p().clamp_min(_LEAST_LOGARITHM) * (y - 1) - p.log().clamp_min(_LEAST_LOGARITHM) * y
    checked = own.if_in_range(own.if_in_range(loss.to(x.dtype), x, 1), target, 1)
    return _reduced(_weighted(checked, weight), reduction)


def binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    """Eager builds the loss in place on `1 - target`, so it has the target's dtype."""
    log_p = _weighted(aten.log_sigmoid(x), None if pos_weight is None else (pos_weight - 1) * target + 1)
    loss = (_weighted(1 - target, x) - log_p).to(target.dtype)
    return _reduced(_weighted(loss, weight), reduction)


LOSSES: dict[Any, Callable[..., Any]] = {
    aten.binary_cross_entropy.default: binary_cross_entropy,
    aten.binary_cross_entropy_with_logits.default: binary_cross_entropy_with_logits,
}
