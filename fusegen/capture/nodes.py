"""Reads the examples of a traced graph, and adds nodes to it."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusegen.torch_internals.operators import base_name, detect_fake_mode

IsGpu = Callable[[torch.device], bool]  # true also for a CPU whose tensors stand in for a named GPU's

_INHERITED = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id", "seq_nr")


def example(node: fx.Node) -> Any:
    return node.meta["val"]


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def with_sources(nodes: Iterable[fx.Node], admits: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The nodes and all that they are computed from, in the graph's order. The search stops at any not admitted."""
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found and admits(node):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def hint(size: int | torch.SymInt) -> int:
    """The example's value, or 0 if it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 0


def may_be_one(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint == 1


def extents(tensor: torch.Tensor) -> list[int | torch.SymInt]:
    """Its shape, with a plain 1 wherever it broadcasts. A formula such as `n // 2` may be guarded to equal 1."""
    return [1 if may_be_one(n) and statically_known_true(n == 1) else n for n in tensor.shape]


def insert(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A call, placed ahead of the node that it helps to replace, with its example result worked out."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, args, kwargs, base_name(target) or None)
    node.meta.update({key: before.meta[key] for key in _INHERITED if key in before.meta})
    examples, keywords = fx.map_arg((args, kwargs), example)
    with detect_fake_mode([before.meta.get("val"), *map(example, (*node.all_input_nodes, *before.all_input_nodes))]):
        node.meta["val"] = target(*examples, **keywords)
    return node
