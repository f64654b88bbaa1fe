"""What takes the place of each spelling of attention. AOTAutograd traces through these functions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusegen.capture.attention import ops
from fusegen.capture.own_ops import composite, own

# Of MurmurHash3's finalizer, as int32.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)


def _alike(*tensors: Tensor) -> list[Tensor]:
    """With their leading dimensions broadcast. A kernel holds whole rows, so their length becomes a constant."""
    leading = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in tensors))
    return [tensor.expand(*leading, tensor.shape[-2], int(tensor.shape[-1])) for tensor in tensors]


def _per_query_head(heads: Tensor, query: Tensor) -> Tensor:
    if heads.shape[-3] == query.shape[-3]:
        return heads
    *leading, count, length, width = heads.shape
    return heads.unsqueeze(-3).expand(*leading, count, query.shape[-3] // count, length, width).flatten(-4, -3)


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
    return own.scores(*_alike(query.to(dtype), turned_key.mT.to(dtype))).to(dtype)


@composite("(Tensor logits, Tensor value, float dropout, ScalarType dtype) -> Tensor")
def softmax_product(logits: Tensor, value: Tensor, dropout: float, dtype: torch.dtype) -> Tensor:
    """Its softmax, its dropout and its second product."""
    value = value.to(dtype).expand(*logits.shape[:-2], value.shape[-2], int(value.shape[-1]))
    return own.attend(logits, _dropout_factors(logits, dropout), value, [*range(logits.dim())], math.nan, True)[0]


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
    key, value = (_per_query_head(heads.to(dtype), query) for heads in (key, value))
    query, key, value = _alike(query.to(dtype), key, value)
    logits = own.scores(query, key) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).tril()
    if mask is not None and mask.dtype is torch.bool:
        logits = torch.where(mask, logits, -math.inf)
    elif mask is not None:
        logits = logits + (mask.to(dtype) if torch.is_autocast_enabled(query.device.type) else mask)
    is_offset = mask is not None and mask.is_floating_point()
    return own.attend(logits, _dropout_factors(logits, dropout), value, order, 0.0, is_offset)[0]


class _IndexingByTensors(TorchFunctionMode):
    """`table[i]` would read a 0-dim index on the host, which vmap cannot do."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(index, Tensor | int) for index in indices) and any(map(torch.is_tensor, indices)):
                whole = [i if torch.is_tensor(i) else args[0].new_full((), i, dtype=torch.int64) for i in indices]
                return torch.ops.aten.index(args[0], whole)
        return function(*args, **kwargs or {})


def _everywhere(function: Callable[..., Tensor], like: Tensor, scores: Sequence[Tensor], captured: Any) -> Tensor:
    """A function of a score, if one is given, and of its batch, head, row and column, at all of those."""

    def at(*args: Tensor) -> Tensor:
        return function(*args, *captured)

    for dim in reversed(range(4)):
        at = torch.vmap(at, (*[0] * len(scores), *(0 if other == dim else None for other in range(4))))
    with _IndexingByTensors():
        return at(*scores, *(torch.arange(size, device=like.device) for size in like.shape))


def flex(
    tensors: Sequence[Tensor],
    score_mod: tuple[Any, Any],
    mask_mod: tuple[Any, Any],
    scale: float,
    dtype: torch.dtype,
    order: Sequence[int],
    is_generated: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each mod comes with what it has captured. As in eager, only the mask's function counts, and not its blocks."""
    query, key, value = (tensor.to(dtype) for tensor in tensors)
    query, key, value = _alike(query, _per_query_head(key, query), _per_query_head(value, query))
    is_changed = any(node.op.startswith("call") for node in score_mod[0].graph.nodes)
    source: Any = own if is_generated else ops
    with torch.autocast(query.device.type, enabled=False):
        logits = source.scores(query, key) * scale
        changed = _everywhere(score_mod[0], logits, [logits], score_mod[1]).to(logits.dtype)
        logits = torch.where(_everywhere(mask_mod[0], logits, [], mask_mod[1]), changed, -math.inf)
        result, peak, log_total = source.attend(logits, None, value, order, 0.0, is_changed)
    largest = peak.masked_fill(log_total == -math.inf, -math.inf)
    return result, (peak + log_total).squeeze(-1) / math.log(2), largest.squeeze(-1) / math.log(2)
