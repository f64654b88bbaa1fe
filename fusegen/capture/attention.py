"""Simplifies calls of scaled_dot_product_attention in Dynamo's graph, before a kernel is chosen for them."""

from torch import fx


def simplify_attention(graph: fx.GraphModule) -> None:
    graph.recompile()
