"""Spares the zeros that autograd would make for a large result that gets no gradient, such as returned logits."""

import torch
from torch import fx

from fusegen.capture.nodes import bytes_of, example, hint, is_elementwise, is_tensor
from fusegen.torch_internals.aot_autograd import has_plain_inputs, tangents_of
from fusegen.torch_internals.operators import base_name

LEAST_BYTES = 2**22
_REINDEXING = "view _unsafe_view permute t transpose slice select squeeze unsqueeze expand alias detach".split()


def _is_read_by_element(node: fx.Node) -> bool:
    """Other views, and library calls, would take it to have the strides that were traced."""
    views = [user for user in node.users if base_name(user.target) in _REINDEXING]
    is_reindexed = all(example(view).dtype is example(node).dtype and _is_read_by_element(view) for view in views)
    return is_reindexed and all(is_elementwise(user) for user in node.users if user not in views)


def _can_repeat(tangent: fx.Node) -> bool:
    """Whether one row of zeros, repeated, may stand for it."""
    tensor = example(tangent)
    strides = [hint(stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if hint(size) > 1]
    has_rows = strides[1:] and strides.count(1) == 1 and all(strides)
    is_large = bytes_of(tangent) >= LEAST_BYTES
    return bool(has_rows and is_large and not tensor.is_complex() and _is_read_by_element(tangent))


def expect_missing_gradients(graph: fx.Graph, is_replayed: bool) -> None:
    """A CUDA graph needs inputs of one layout."""
    tangents = [node for node in tangents_of(graph) if is_tensor(node)]
    is_plain = has_plain_inputs() and all(example(node).layout is torch.strided for node in tangents)
    if tangents[1:] and is_plain and not is_replayed and (repeated := [*filter(_can_repeat, tangents)]):
        for node in tangents:
            node.meta["if_missing"] = "row" if node in repeated else "zeros"
