"""Finds the convolutions that the passes for a GPU may rewrite, and gives each result a call of its own."""

import operator

import torch
from torch import fx

from fusegen.capture.decompositions.refusals import is_refused
from fusegen.capture.nodes import IsGpu, example, insert

aten = torch.ops.aten

FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default
_BIAS = 2  # its position among the forward's arguments, and among the backward's results


def tensors_of(call: fx.Node) -> tuple[fx.Node, ...]:
    """The gradient if there is one, the input, and the weights."""
    return call.args[: 2 if call.target is FORWARD else 3]  # type: ignore[return-value]


def _is_ordinary(call: fx.Node, is_gpu: IsGpu) -> bool:
    """An empty convolution has rules of its own: with no input channels, its result has none either."""
    tensors = [*map(example, tensors_of(call))]
    is_empty = any(type(size) is int and size == 0 for tensor in tensors for size in tensor.shape)
    return is_gpu(tensors[0].device) and not is_empty and not is_refused(call)


def convolutions_in(graph: fx.Graph, is_gpu: IsGpu, *ops: object) -> list[fx.Node]:
    calls = (call for op in ops or (FORWARD, BACKWARD) for call in graph.find_nodes(op="call_function", target=op))
    return sorted(call for call in calls if _is_ordinary(call, is_gpu))


def gradient(before: fx.Node, args: tuple[object, ...], number: int, like: torch.Tensor) -> fx.Node:
    """That of the input or of the weights, from a call that gives no other. `args` lack the last one."""
    with before.graph.inserting_before(before):
        call = before.graph.node_copy(before)
        call.args = (*args, [n == number for n in range(3)])  # type: ignore[assignment]
        item = before.graph.call_function(operator.getitem, (call, number))
    call.meta = before.meta | {"val": tuple(like if n == number else None for n in range(3))}
    item.meta = before.meta | {"val": like}
    return item


def split_convolutions(graph: fx.Graph, is_gpu: IsGpu) -> None:
    """Eager adds the bias, and sums its gradient, in kernels of their own. Ours fuse."""
    for call in convolutions_in(graph, is_gpu, FORWARD):
        if (bias := call.args[_BIAS]) is not None:
            plain = insert(call, call.target, *call.args[:_BIAS], None, *call.args[_BIAS + 1 :])
            shaped = insert(call, aten.view.default, bias, [-1, *[1] * (example(call).dim() - 2)])
            call.replace_all_uses_with(insert(call, aten.add.Tensor, plain, shaped))
            graph.erase_node(call)
    for call in convolutions_in(graph, is_gpu, BACKWARD):
        grad, wanted = call.args[0], call.args[-1]
        for item in [*call.users]:
            if not wanted[number := item.args[1]]:
                new = None
            elif number == _BIAS:
                new = insert(call, aten.sum.dim_IntList, grad, [0, *range(2, example(grad).dim())])
            else:
                new = gradient(call, (*call.args[:3], None, *call.args[4:-1]), number, example(item))
            item.replace_all_uses_with(new)
            graph.erase_node(item)
        graph.erase_node(call)
