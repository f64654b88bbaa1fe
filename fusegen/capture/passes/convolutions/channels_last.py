"""Runs half-precision convolutions in channels-last, which cuDNN would otherwise convert to and from on every call.

The conversions are pointwise, so between two convolutions they cancel inside the kernel that joins them.
"""

import operator

import torch
from torch import fx

from fusegen.capture.decompositions.refusals import is_refused
from fusegen.capture.nodes import IsGpu, example, insert

aten = torch.ops.aten

_IMAGES = {aten.convolution.default: 2, aten.convolution_backward.default: 3}  # the number of leading 4D arguments


def _is_ordinary(call: fx.Node, is_gpu: IsGpu) -> bool:
    """An empty convolution has rules of its own: with no input channels, its result has none either."""
    images = [example(arg) for arg in call.args[: _IMAGES[call.target]]]
    is_empty = any(type(size) is int and size == 0 for image in images for size in image.shape)
    return is_gpu(images[0].device) and not is_empty and not is_refused(call)


def convolutions_in(graph: fx.Graph, op: object, is_gpu: IsGpu) -> list[fx.Node]:
    """The calls of the convolution, or of its backward, that the passes for a GPU may rewrite."""
    return [call for call in graph.find_nodes(op="call_function", target=op) if _is_ordinary(call, is_gpu)]


def _is_wanted(node: fx.Node, is_gpu: IsGpu) -> bool:
    images = [example(arg) for arg in node.args[: _IMAGES[node.target]]]
    is_half = _is_ordinary(node, is_gpu) and images[0].dtype in (torch.float16, torch.bfloat16)
    if not is_half or images[0].dim() != 4 or any(type(size) is not int for image in images for size in image.shape):
        return False
    return not any(
        image.is_contiguous(memory_format=torch.channels_last) and not image.is_contiguous() for image in images
    )


def _in_old_layout(new: fx.Node, old: fx.Node) -> None:
    if example(old) is not None and example(new).stride() != example(old).stride():
        new = insert(old, aten.clone.default, new, memory_format=torch.contiguous_format)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def convolve_channels_last(graph: fx.Graph, is_gpu: IsGpu) -> None:
    convolutions = [node for node in graph.nodes if node.target in _IMAGES and _is_wanted(node, is_gpu)]
    converted: dict[fx.Node, fx.Node] = {}
    for node in convolutions if len(convolutions) > 2 else ():  # with so few, the conversions would not cancel
        count = _IMAGES[node.target]
        for image in node.args[:count]:
            if image not in converted:
                converted[image] = insert(node, aten.clone.default, image, memory_format=torch.channels_last)
        new = insert(node, node.target, *(converted[image] for image in node.args[:count]), *node.args[count:])
        if node.target is aten.convolution.default:
            _in_old_layout(new, node)
            continue
        for item in list(node.users):
            with graph.inserting_before(item):
                part = graph.call_function(operator.getitem, (new, item.args[1]))
            part.meta = item.meta | {"val": example(new)[item.args[1]]}
            _in_old_layout(part, item)
        graph.erase_node(node)
