"""What takes the place of written-out attention and of scaled_dot_product_attention. Tracing takes it apart."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusegen.capture.own_ops import composite, own

# Of MurmurHash3's finalizer, as int32.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)


def alike(*tensors: Tensor) -> list[Tensor]:
    """With their leading dimensions broadcast. A kernel holds whole rows, so their length becomes a constant."""
    leading = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in tensors))
    return [tensor.expand(*leading, tensor.shape[-2], int(tensor.shape[-1])) for tensor in tensors]


def per_query_head(heads: Tensor, query: Tensor) -> Tensor:
    if heads.shape[-3] == query.shape[-3]:
        return heads
    *leading, count, length, width = heads.shape
    return heads.unsqueeze(-3).expand(*leading, count, query.shape[-3] // count, length, width).flatten(-4, -3)


def scaled_scores(scores: Tensor, scale: float, is_changed: bool) -> tuple[Tensor, float]:
    """The logits, and the scale that is left to the softmax. It takes that for free, if only a mask comes between."""
    is_left = not is_changed and type(scale) is float and 2.0**-64 <= scale <= 2.0**64
    return (scores, scale) if is_left else (scores * scale, 1.0)


def _dropout_factors(like: Tensor, probability: float) -> Tensor | None:
    """A hash of one random word for each row and one for each column. Philox for each score would cost more than the
    rest of the kernel."""
    if probability == 0:
        return None
    *leading, rows, cols = like.shape
    draw = functools.partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, device=like.device)
    bits = (draw((*leading, rows, 1)) ^ draw((*leading, 1, cols))) * _MULTIPLIERS[0]
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * _MULTIPLIERS[1]
    is_kept = bits >= min(round(probability * 2**32), 2**32 - 1) - 2**31
    return torch.where(is_kept, like.new_full((), 1 / (1 - probability), dtype=torch.float32), 0.0)


@composite("(Tensor query, Tensor turned_key, ScalarType dtype) -> Tensor")
def score_product(query: Tensor, turned_key: Tensor, dtype: torch.dtype) -> Tensor:
    """The first product of attention that is written out."""
    return own.scores(*alike(query.to(dtype), turned_key.mT.to(dtype))).to(dtype)


@composite("(Tensor logits, Tensor value, float dropout, ScalarType dtype, Tensor? sink=None) -> Tensor")
def softmax_product(
    logits: Tensor, value: Tensor, dropout: float, dtype: torch.dtype, sink: Tensor | None = None
) -> Tensor:
    """Its softmax, its dropout and its second product. A sink is one more logit for each row, with a value of zero."""
    value = value.to(dtype).expand(*logits.shape[:-2], value.shape[-2], int(value.shape[-1]))
    factors, empty = _dropout_factors(logits, dropout), math.nan if sink is None else 0.0
    result, peak, log_total = own.attend(logits, factors, value, [*range(logits.dim())], empty, True)
    if sink is None:
        return result
    surplus = (peak - sink + log_total).masked_fill(sink == math.inf, math.nan)
    return (result * surplus.sigmoid()).to(dtype)


@composite(
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout, bool is_causal, float? scale, "
    "ScalarType dtype, int[] order) -> Tensor"
)
def scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    dtype: torch.dtype,
    order: Sequence[int],
) -> Tensor:
    key, value = (per_query_head(heads.to(dtype), query) for heads in (key, value))
    query, key, value = alike(query.to(dtype), key, value)
    is_biased = mask is not None and mask.is_floating_point()
    logits, scale = scaled_scores(
        own.scores(query, key), query.shape[-1] ** -0.5 if scale is None else scale, is_biased
    )
    if is_causal:
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).tril()
    if mask is not None and mask.dtype is torch.bool:
        logits = torch.where(mask, logits, -math.inf)
    elif mask is not None:
        logits = logits + (mask.to(dtype) if torch.is_autocast_enabled(query.device.type) else mask)
    return own.attend(logits, _dropout_factors(logits, dropout), value, order, 0.0, True, scale)[0]
