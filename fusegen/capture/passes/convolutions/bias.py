"""Takes the bias out of GPU convolutions. Eager adds it, and sums its gradient, in kernels of their own; ours fuse."""

import torch
from torch import fx

from fusegen.capture.nodes import IsGpu, example, insert
from fusegen.capture.passes.convolutions.channels_last import convolutions_in

aten = torch.ops.aten
_BIAS = 2  # its position among the forward's arguments, and among the backward's results


def split_convolution_bias(graph: fx.Graph, is_gpu: IsGpu) -> None:
    for call in convolutions_in(graph, aten.convolution.default, is_gpu):
        if (bias := call.args[_BIAS]) is not None:
            plain = insert(call, call.target, *call.args[:_BIAS], None, *call.args[_BIAS + 1 :])
            shaped = insert(call, aten.view.default, bias, [-1, *[1] * (example(call).dim() - 2)])
            call.replace_all_uses_with(insert(call, aten.add.Tensor, plain, shaped))
            graph.erase_node(call)
    for call in convolutions_in(graph, aten.convolution_backward.default, is_gpu):
        grad, wanted = call.args[0], call.args[-1]
        for item in [item for item in call.users if item.args[1] == _BIAS and wanted[_BIAS]]:
            item.replace_all_uses_with(insert(call, aten.sum.dim_IntList, grad, [0, *range(2, example(grad).dim())]))
            graph.erase_node(item)
        call.update_arg(len(call.args) - 1, [*wanted[:_BIAS], False])
        call.meta["val"] = (*example(call)[:_BIAS], None)
        if not call.users:
            graph.erase_node(call)
