"""Brings collectives into the form that the later stages expect: eager's layouts, and one wait for each result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusegen.capture.boundary.global_state import modules_in
from fusegen.capture.nodes import hint
from fusegen.torch_internals.collectives import functional_ops, stands_for_all_reduce, waits_for_collective
from fusegen.torch_internals.operators import tree_leaves, tree_map_only


def _on_contiguous(op: Any, sent: Any, *args: Any, **kwargs: Any) -> Any:
    """Their results are contiguous, but tracing predicts the strides of their inputs."""
    if all(tensor.is_contiguous() for tensor in tree_leaves(sent)):
        return NotImplemented
    return op(tree_map_only(Tensor, Tensor.contiguous, sent), *args, **kwargs)


def _wait_for_each(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [functional_ops.wait_tensor(tensor) for tensor in tensors]


def collective_decompositions() -> dict[Any, Callable[..., Any]]:
    if not torch.distributed.is_available():
        return {}
    mispredicted = functional_ops.broadcast.default, functional_ops.all_reduce_coalesced.default
    table: dict[Any, Callable[..., Any]] = {op: functools.partial(_on_contiguous, op) for op in mispredicted}
    if hasattr(functional_ops, "wait_tensors"):
        table[functional_ops.wait_tensors.default] = _wait_for_each
    return table


def reduce_in_memory_order(graph: fx.Graph) -> None:
    """`dist.all_reduce` sends a tensor's elements as they lie in memory. What Dynamo puts in its place sends them
    row by row, so a transposed tensor would not line up with that of a rank in eager."""
    for module in modules_in(graph.owning_module):
        for start in filter(stands_for_all_reduce, module.graph.nodes):
            tensor, (wait,) = start.args[0], start.users
            if (traced := tensor.meta["example_value"]).is_contiguous():
                continue
            order = sorted(range(traced.dim()), key=lambda dim: -hint(traced.stride(dim)))
            start.update_arg(0, _permuted(tensor, order, start))
            for copy in list(wait.users):
                copy.replace_input_with(wait, _permuted(wait, [order.index(dim) for dim in range(len(order))], copy))
            module.recompile()


def _permuted(node: fx.Node, order: list[int], before: fx.Node) -> fx.Node:
    with node.graph.inserting_before(before):
        return node.graph.call_function(torch.permute, (node, order))


def drop_second_waits(graph: fx.Graph) -> None:
    """Tracing waits for each collective, also where the user does."""
    for node in graph.nodes:
        if waits_for_collective(node.target) and getattr(node.args[0], "target", None) is node.target:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
