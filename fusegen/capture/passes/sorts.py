"""Makes the library's sorts of positions cheaper: narrow keys, and one sort for the scatters of both passes."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from fusegen.capture.nodes import base_of, example, hint, insert, is_view
from fusegen.capture.own_ops import own

aten = torch.ops.aten

WouldSort = Callable[[Sequence[fx.Node]], bool]  # asks the scheduler about a graph of just those nodes
_BROADCASTS = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.expand.default)

_NARROW = {torch.uint8: 2**8, torch.int16: 2**15, torch.int32: 2**31}  # with the number of positions that each holds
# The ops whose last result is positions along a dimension, each with the place and the default of that argument.
_GIVE_POSITIONS = {
    aten.topk.default: (2, -1),
    aten.max.dim: (1, None),
    aten.min.dim: (1, None),
    aten.argmax.default: (1, None),
}
LEAST_NARROWED = 4096  # keys. Fewer are sorted by one program, whatever their type


def _narrowed(before: fx.Node, positions: fx.Node, extent: int | torch.SymInt | None) -> fx.Node:
    """A radix sort takes a pass for each byte of its keys."""
    dtype = next((dtype for dtype, most in _NARROW.items() if type(extent) is int and extent <= most), None)
    return insert(before, aten._to_copy.default, positions, dtype=dtype) if dtype else positions


def _extent_of(positions: fx.Node) -> int | torch.SymInt | None:
    """Of the dimension along which they were chosen, if that is where they come from."""
    while (is_view(positions) and positions.target is not aten.view.dtype) or positions.target is aten.clone.default:
        positions = positions.args[0]
    call = positions.args[0] if positions.target is operator.getitem and positions.args[1] == 1 else positions
    if call.target not in _GIVE_POSITIONS or not (shape := example(call.args[0]).shape):
        return None
    place, default = _GIVE_POSITIONS[call.target]
    dim = call.args[place] if call.args[place:] else call.kwargs.get("dim", default)
    return shape.numel() if dim is None else shape[dim]


def narrow_sorts(graph: fx.Graph) -> None:
    """Of the experts that tokens were routed to, for one."""
    for call in (node for node in graph.nodes if node.target in (aten.sort.default, aten.sort.stable)):
        given = example(wide := call.args[0])
        if given.dtype is not torch.int64 or given.dim() != 1 or hint(given.numel()) < LEAST_NARROWED:
            continue
        if (keys := _narrowed(call, wide, _extent_of(wide))) is not wide:
            new = insert(call, call.target, keys, *call.args[1:], **call.kwargs)
            for old in [*call.users]:
                item = insert(call, operator.getitem, new, old.args[1])
                old.replace_all_uses_with(
                    item if old.args[1] else insert(call, aten._to_copy.default, item, dtype=torch.int64)
                )
                graph.erase_node(old)
            graph.erase_node(call)


class _Scatter(NamedTuple):
    vector: fx.Node
    nodes: list[fx.Node]  # the views that broadcast the vector, and then the scatter
    dim: int  # that it indexes


def _scatter(node: fx.Node) -> _Scatter | None:
    if node.target in (aten.index_add.default, aten.scatter_add.default, aten.scatter_reduce.two):
        indices = {node.args[1]: node.args[2]}
    elif node.target in (aten.index_put.default, aten._unsafe_index_put.default):
        indices = {dim: index for dim, index in enumerate(node.args[1]) if index is not None}
    else:
        indices = {0: node.args[1]} if node.target is aten.embedding_dense_backward.default else {}
    if len(indices) != 1 or not example(node).dim():
        return None
    ((dim, vector),), nodes = indices.items(), [node]
    while vector.target in _BROADCASTS and example(vector).dim() > 1:
        nodes, vector = [vector, *nodes], vector.args[0]
    is_plain = example(vector).dim() == 1 and example(vector).dtype in (torch.int32, torch.int64)
    return _Scatter(vector, nodes, dim) if is_plain else None


def _identity(scatter: _Scatter) -> Hashable:
    """Equal for views of the same elements."""
    base, vector = base_of(scatter.vector), example(scatter.vector)
    extent = example(scatter.nodes[-1]).shape[scatter.dim]
    return base, str((vector.dtype, vector.storage_offset(), vector.stride(), vector.shape, extent))


def _order_for(scatter: _Scatter) -> fx.Node:
    """Of a scatter in the forward pass. A negative position sorts with the one that it stands for."""
    user = scatter.nodes[-1]
    extent = example(user).shape[scatter.dim]
    size = extent if type(extent) is int else insert(user, aten.sym_size.int, user.args[0], scatter.dim)
    keys = insert(user, aten.remainder.Scalar, scatter.vector, size)
    return insert(user, own.order_of.default, _narrowed(user, keys, extent))


def _give_order(scatter: _Scatter, order: fx.Node) -> None:
    *views, user = scatter.nodes
    index = insert(user, own.with_order.default, scatter.vector, order)
    for view in views:
        index = insert(user, view.target, index, *view.args[1:])
    user.replace_input_with((scatter.vector, *views)[-1], index)


def share_sorts(graph: fx.Graph, would_sort: WouldSort) -> None:
    alike = defaultdict[Hashable, list[_Scatter]](list)
    for scatter in filter(None, map(_scatter, graph.nodes)):
        alike[_identity(scatter)].append(scatter)

    def spans_both_passes(scatters: Sequence[_Scatter]) -> bool:
        return len({each.nodes[-1].meta.get("partitioner_tag") == "is_backward" for each in scatters}) == 2

    for scatters in filter(spans_both_passes, alike.values()):
        if spans_both_passes(scatters := [each for each in scatters if would_sort(each.nodes)]):
            order = _order_for(scatters[0])
            for scatter in scatters:
                _give_order(scatter, order)
