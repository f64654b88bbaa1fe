"""Saves the order of a vector of positions, if both passes would sort it for their scatters."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from fusegen.capture.nodes import example, insert, is_view
from fusegen.capture.own_ops import own

aten = torch.ops.aten

WouldSort = Callable[[Sequence[fx.Node]], bool]  # asks the scheduler about a graph of just those nodes
_BROADCASTS = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.expand.default)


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
    base, vector = scatter.vector, example(scatter.vector)
    while is_view(base):
        base = base.args[0]
    extent = example(scatter.nodes[-1]).shape[scatter.dim]
    return base, str((vector.dtype, vector.storage_offset(), vector.stride(), vector.shape, extent))


def _order_for(scatter: _Scatter) -> fx.Node:
    """Of a scatter in the forward pass. A negative position sorts with the one that it stands for."""
    user = scatter.nodes[-1]
    extent = example(user).shape[scatter.dim]
    is_small = type(extent) is int and extent < 2**31
    extent = extent if type(extent) is int else insert(user, aten.sym_size.int, user.args[0], scatter.dim)
    keys = insert(user, aten.remainder.Scalar, scatter.vector, extent)
    keys = insert(user, aten._to_copy.default, keys, dtype=torch.int32) if is_small else keys
    return insert(user, own.order_of.default, keys)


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
