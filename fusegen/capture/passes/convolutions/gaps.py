"""A strided transpose with one tap gives mostly zeros. It gets a stride of 1, and its readers fill in the gaps.

The input gradient of a strided 1x1 convolution is such a transpose.
"""

from torch import fx

from fusegen.capture.nodes import IsGpu, can_spell, example, insert, insert_with_sizes, shape_of
from fusegen.capture.own_ops import own
from fusegen.capture.passes.convolutions.calls import FORWARD, convolutions_in, tensors_of


def _leave_gaps(call: fx.Node, result: fx.Node) -> None:
    source, *_, weights = tensors = tensors_of(call)
    stride, padding, _, _, _, groups = call.args[len(tensors) + 1 :][:6]
    sides = shape_of(result)[2:]
    stride, padding = ([*each] * (len(sides) // len(each)) for each in (stride, padding))
    is_fixed = all(type(n) is int for n in (*stride, *padding)) and can_spell(call.graph, sides)
    if not is_fixed or max(stride) == 1 or any(taps != 1 for taps in shape_of(weights)[2:]):
        return
    ones, zeros = [1] * len(sides), [0] * len(sides)
    dense = insert(call, FORWARD, source, weights, None, ones, zeros, ones, True, zeros, groups)
    new = insert_with_sizes(call, own.spread.default, dense, [*sides], stride, padding)
    new.meta["val"] = example(result)  # with its layout
    result.replace_all_uses_with(new)
    for old in dict.fromkeys((result, call)):
        call.graph.erase_node(old)


def leave_gaps(graph: fx.Graph, is_gpu: IsGpu) -> None:
    for call in convolutions_in(graph, is_gpu):
        is_transposed = call.args[len(tensors_of(call)) + 4]
        if call.target is FORWARD and is_transposed:
            _leave_gaps(call, call)
        elif call.target is not FORWARD and not is_transposed and call.args[-1][0]:
            _leave_gaps(call, *call.users)
