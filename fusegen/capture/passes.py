"""Rewrites of the joint forward and backward graph, or of an inference graph."""

import torch
from torch import fx

from fusegen.capture.layouts import convolve_channels_last
from fusegen.capture.ops import DRAWS, own
from fusegen.capture.padding import pad_matmuls
from fusegen.capture.pooling import route_by_offsets

aten = torch.ops.aten


def _calls(graph: fx.Graph, target: object) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=target)


def share_seeds(graph: fx.Graph) -> None:
    """One seed for each device. Every draw gets a number of its own, so no two are alike or can be merged."""
    seeds: dict[torch.device, fx.Node] = {}
    for node in _calls(graph, own.seed.default):
        first = seeds.setdefault(node.meta["val"].device, node)
        # A checkpointed region repeats its draws from the saved seed.
        first.meta.pop("recompute", None)
        if first is not node:
            node.replace_all_uses_with(first)
            graph.erase_node(node)
    for number, node in enumerate(node for node in graph.nodes if node.target in DRAWS):
        node.update_arg(1, number)


def mask_relu_from_norm(graph: fx.Graph) -> None:
    """A norm's backward reads the norm's input anyway, so the sign after it is cheaper recomputed than loaded."""
    for node in _calls(graph, aten.threshold_backward.default):
        source = node.args[1]
        while source.target in (aten.alias.default, aten.detach.default):
            source = source.args[0]
        if source.target is aten.relu.default and source.args[0].target is own.normalize.default and node.args[2] == 0:
            node.update_arg(1, source.args[0])


def drop_unread_statistics(graph: fx.Graph) -> None:
    """In training, batch norm's backward is handed the running statistics but does not read them."""
    for node in _calls(graph, aten.native_batch_norm_backward.default):
        if node.args[7]:
            node.args = (*node.args[:3], None, None, *node.args[5:])


def improve(module: fx.GraphModule) -> None:
    for rewrite in (
        share_seeds,
        mask_relu_from_norm,
        drop_unread_statistics,
        route_by_offsets,
        pad_matmuls,
        convolve_channels_last,
    ):
        rewrite(module.graph)
