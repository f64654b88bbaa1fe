"""What takes the place of flex_attention. AOTAutograd traces through it."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex
from torch.overrides import TorchFunctionMode

from fusegen.capture.attention import ops
from fusegen.capture.attention.spellings import alike, per_query_head, scaled_scores

_UNLISTED, _PARTIAL, _FULL = range(3)
_WHOLE_MATRIX = 2**30  # the block size of the mask that stands for none


def _is_one_index(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dim() == 0 and index.dtype is not torch.bool


class _IndexingByTensors(TorchFunctionMode):
    """`table[i]` would read a 0-dim index on the host, which vmap cannot do. So the index gets a dimension."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            table, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(_is_one_index, indices)):
                shape = table[tuple(0 if _is_one_index(index) else index for index in indices)].shape
                return table[tuple(index[None] if _is_one_index(index) else index for index in indices)].reshape(shape)
        return function(*args, **kwargs or {})


def _everywhere(function: Callable[..., Tensor], like: Tensor, scores: Sequence[Tensor], captured: Any) -> Tensor:
    """A function of a score, if one is given, and of its batch, head, row and column, at all of those."""

    def at(*args: Tensor) -> Tensor:
        return function(*args, *captured)

    for dim in reversed(range(4)):
        at = torch.vmap(at, (*[0] * len(scores), *(0 if other == dim else None for other in range(4))))
    with _IndexingByTensors():
        return at(*scores, *(torch.arange(size, device=like.device) for size in like.shape))


def _block_kinds(lists: Sequence[Tensor | None], count: int) -> Tensor:
    """For each batch, head and block of queries, the kind of each of the `count` blocks of keys."""
    places, kinds = [], []
    for kind, (lengths, listed) in ((_PARTIAL, lists[:2]), (_FULL, lists[2:])):
        if lengths is not None and listed is not None:
            is_listed = torch.arange(listed.shape[-1], device=listed.device) < lengths[..., None]
            is_listed &= (listed >= 0) & (listed < count)
            places.append(torch.where(is_listed, listed, 0).long())
            kinds.append(torch.where(is_listed, kind, _UNLISTED).int())
    place, kind_there = torch.cat(places, -1), torch.cat(kinds, -1)
    table = kind_there.new_full((*place.shape[:-1], count), _UNLISTED).scatter_reduce(-1, place, kind_there, "amax")
    return table[(None,) * (4 - table.dim())]


def _for_each_score(table: Tensor, block: Sequence[int], shape: Sequence[int]) -> Tensor:
    for dim in (0, 1):  # a mask may have been made for other numbers of these
        if table.shape[dim] != 1 and table.shape[dim] != shape[dim]:
            table = table.index_select(dim, torch.arange(shape[dim], device=table.device) % table.shape[dim])
    *leading, rows, cols = table.shape
    spread = table[..., :, None, :, None].expand(*leading, rows, block[0], cols, block[1])
    return spread.reshape(*leading, rows * block[0], cols * block[1])[..., : shape[2], : shape[3]]


def _within_lists(allowed: Tensor, lists: Sequence[Tensor | None], block: Sequence[int]) -> Tensor:
    """Only listed blocks count, and in a full one the mask's function does not. Eager's unfused path reads no lists."""
    if all(side == _WHOLE_MATRIX for side in block):
        return allowed
    block = [int(side) for side in block]
    kinds = _for_each_score(_block_kinds(lists, (allowed.shape[3] + block[1] - 1) // block[1]), block, allowed.shape)
    return (kinds != _UNLISTED) & (allowed if lists[2] is None else (kinds == _FULL) | allowed)


def _modified(score_mod: tuple[Any, Any], logits: Tensor, allowed: Tensor, is_generated: bool) -> Tensor:
    """A masked-out NaN is kept from the function, whose gradient would be NaN too."""

    def of(scores: Tensor) -> Tensor:
        return _everywhere(score_mod[0], logits, [scores], score_mod[1]).to(logits.dtype)

    if is_generated or not torch.is_grad_enabled():  # a kernel leaves out masked scores, whatever their gradient is
        return of(torch.where(allowed, logits, 0))
    is_open = allowed & (of(logits.detach()) != -math.inf)
    return torch.where(is_open, of(torch.where(is_open | logits.isfinite(), logits, 1)), -math.inf)


@functools.cache
def _flash_gives_natural_logarithms() -> bool:
    """Later releases of torch take the statistics of that backend as they are, and convert all others from base 2."""
    return "stats_are_log2" in inspect.getsource(torch_flex.flex_attention)


def unit_of_statistics(kernel_options: Mapping[str, Any]) -> float:
    """The natural logarithm of the base in which the caller expects them."""
    return 1.0 if kernel_options.get("BACKEND") == "FLASH" and _flash_gives_natural_logarithms() else math.log(2)


def flex(
    tensors: Sequence[Tensor],
    score_mod: tuple[Any, Any],
    mask_mod: tuple[Any, Any],
    blocks: tuple[Sequence[Tensor | None], Sequence[int]],
    scale: float,
    dtype: torch.dtype,
    order: Sequence[int],
    unit: float,
    is_generated: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each mod comes with what it has captured. `blocks` has the mask's four lists for keys, and a block's sides."""
    query, key, value = (tensor.to(dtype) for tensor in tensors)
    query, key, value = alike(query, per_query_head(key, query), per_query_head(value, query))
    (result,) = score_mod[0].graph.output_node().all_input_nodes or (None,)
    is_changed = result is not score_mod[0].graph.find_nodes(op="placeholder")[0]
    source = ops.GENERATED if is_generated else ops.TRACED
    with torch.autocast(query.device.type, enabled=False):
        logits, scale = scaled_scores(source.scores(query, key), scale, is_changed)
        allowed = _within_lists(_everywhere(mask_mod[0], logits, [], mask_mod[1]), *blocks)
        if is_changed:
            logits = _modified(score_mod, logits, allowed, is_generated)
        logits = torch.where(allowed, logits, -math.inf)
        result, peak, log_total = source.attend(logits, None, value, order, 0.0, True, scale)
    largest = (peak * scale).masked_fill(log_total == -math.inf, -math.inf)
    return result, (largest + log_total).squeeze(-1) / unit, largest.squeeze(-1) / unit
