"""Gives convolutions their tensors channels-last, with channels that fill whole vectors.

Tensor cores need that, in our kernels as in cuDNN's, which would convert on every call. The conversions are pointwise,
so the kernels around a convolution make them, and between two convolutions they cancel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fusegen.capture.boundary.global_state import convolves_in_tf32
from fusegen.capture.nodes import IsGpu, example, hint, insert
from fusegen.capture.own_ops import own
from fusegen.capture.passes.convolutions.calls import FORWARD, convolutions_in, gradient, tensors_of

aten = torch.ops.aten

VECTOR_BYTES = 16
SMALL_WINDOW = 27  # taps
_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _padded_width(width: int | None, itemsize: int) -> int | None:
    """One or two channels would grow too much, and four still make a vector."""
    if width is None or width <= 2:
        return width
    unit = 4 if width <= 4 else VECTOR_BYTES // itemsize
    return -(-width // unit) * unit


def _lies_as(x: Tensor, layout: torch.memory_format) -> bool:
    order = [*range(x.dim())] if layout is torch.contiguous_format else [0, *range(2, x.dim()), 1]
    step = 1
    for dim in reversed(order):
        if hint(x.shape[dim]) != 1 and hint(x.stride(dim)) != step:
            return False
        step *= hint(x.shape[dim])
    return True


def _suits_any_layout(call: fx.Node) -> bool:
    channels, width, *window = map(hint, (weights := example(tensors_of(call)[-1])).shape)
    fills_vectors = channels * weights.element_size() >= VECTOR_BYTES
    return width == 1 and _groups_of(call) != 1 and (math.prod(window) <= SMALL_WINDOW or not fills_vectors)


def _groups_of(call: fx.Node) -> Any:
    return call.args[-1 if call.target is FORWARD else -2]


# For each dimension of channels: its number, its groups, and their width.
Widths = tuple[tuple[int, int, int | None], ...]


def _regroup(before: fx.Node, x: fx.Node, widths: Widths) -> fx.Node:
    for dim, groups, width in widths:
        if width and hint(example(x).shape[dim]) != groups * width:
            x = insert(before, own.regrouped.default, x, dim, groups, width)
    return x


def _staged(x: fx.Node, widths: Widths) -> fx.Node:
    """Ahead of its first user, so that every later call can share it. A sequence becomes an image of one row."""
    before = min(x.users)
    x = _regroup(before, x, widths)
    x = insert(before, aten.unsqueeze.default, x, 2) if example(x).dim() == 3 else x
    layout = _LAST[example(x).dim()]
    return x if _lies_as(example(x), layout) else insert(before, aten.clone.default, x, memory_format=layout)


def _restore(new: fx.Node, old: fx.Node, widths: Widths) -> None:
    like = example(old)
    new = _regroup(old, insert(old, aten.squeeze.dim, new, 2) if like.dim() == 3 else new, widths)
    if like.dim() == 3 and not _lies_as(like, torch.contiguous_format):  # no memory format names this layout
        new = insert(old, aten.transpose.int, new, 1, 2)
        new = insert(old, aten.clone.default, new, memory_format=torch.contiguous_format)
        new = insert(old, aten.transpose.int, new, 1, 2)
    elif str(example(new).stride()) != str(like.stride()) or like.dim() == 3:
        layout = torch.contiguous_format if _lies_as(like, torch.contiguous_format) else _LAST[like.dim()]
        new = insert(old, aten.clone.default, new, memory_format=layout)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _channels_last(like: Tensor) -> Tensor:
    return torch.empty_like(like, memory_format=_LAST[like.dim()])


def _lay_out(call: fx.Node, staged: Callable[[fx.Node, Widths], fx.Node]) -> None:
    tensors, is_forward = tensors_of(call), call.target is FORWARD
    stride, padding, dilation, is_transposed, extra, groups = call.args[len(tensors) + 1 :][:6]
    weights = example(tensors[-1])
    sides = [n if type(n) is int else None for n in (weights.shape[0] // groups, weights.shape[1])]  # None if dynamic
    first, second = (_padded_width(width, weights.element_size()) for width in sides)

    def widths_of(first: int | None, second: int | None) -> list[Widths]:
        """Of the output, the input and the weights."""
        images = [((1, groups, width),) for width in ((second, first) if is_transposed else (first, second))]
        return [*images, ((0, groups, first), (1, 1, second))]

    wide, narrow = widths_of(first, second), widths_of(*sides)
    geometry = [
        [*each] * (weights.dim() - 2) if len(each) == 1 else each for each in (stride, padding, dilation, extra)
    ]
    if weights.dim() == 3:
        geometry = [[neutral, *each] for neutral, each in zip((1, 0, 1, 0), geometry, strict=True)]
    given = [*map(staged, tensors, wide[-len(tensors) :])]
    args = (*given, None, *geometry[:3], is_transposed, geometry[3], groups)
    if is_forward:
        new = insert(call, FORWARD, *args)
        new.meta["val"] = _channels_last(example(new))
        _restore(new, call, narrow[0])
        return
    for item in [*call.users]:
        number = item.args[1]
        _restore(gradient(call, args, number, _channels_last(example(given[1 + number]))), item, narrow[1 + number])
    call.graph.erase_node(call)


def _takes_tensor_cores(call: fx.Node) -> bool:
    dtype, groups = example(call.args[0]).dtype, _groups_of(call)
    is_narrow = dtype in (torch.float16, torch.bfloat16) or (dtype is torch.float32 and convolves_in_tf32())
    return is_narrow and type(groups) is int and example(call.args[0]).dim() <= 5


def lay_out_convolutions(graph: fx.Graph, is_gpu: IsGpu) -> None:
    """Depthwise ones with small windows run well in either layout, so they only follow the others."""
    calls, staged = [*filter(_takes_tensor_cores, convolutions_in(graph, is_gpu))], functools.cache(_staged)
    for call in calls if not all(map(_suits_any_layout, calls)) else ():
        _lay_out(call, staged)
