"""The ops that communicate, and the patches that make AOTAutograd send just what eager would, in eager's order.

Left alone, it drops unused collectives, merges equal ones, and moves or repeats them across the partition. A rank that
runs in eager, or has a graph break, would then disagree with the others.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import fx
from torch._functorch import partitioners
from torch._functorch.autograd_function import AutogradFunctionApply
from torch._higher_order_ops import wrap
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.checkpoint import CheckpointPolicy

from fusegen.torch_internals.operators import (
    HigherOrderOperator,
    base_name,
    overload_of,
    tree_leaves,
    written_arguments,
)

functional_ops = torch.ops._c10d_functional

_NAMESPACES = ("_c10d_functional", "c10d_functional", "_c10d_functional_autograd")
_WAITS = ("wait_tensor", "wait_tensors")
_POINT_TO_POINT = ("isend", "irecv", "batch_p2p_ops")
_ignore_saved_tensor_hooks = torch._C._autograd._saved_tensors_hooks_set_tracing  # returns the earlier setting


def waits_for_collective(op: Any) -> bool:
    return getattr(op, "namespace", "") in _NAMESPACES and base_name(op) in _WAITS


def starts_collective(op: Any) -> bool:
    """Whether the op returns while its results are still in flight."""
    return getattr(op, "namespace", "") in _NAMESPACES and base_name(op) not in (*_WAITS, "_wrap_tensor_autograd")


def writes_in_flight(op: Any) -> bool:
    """Whether it may go on writing an argument after it has returned. A send counts, as the half of an exchange."""
    return starts_collective(op) and (base_name(op) in _POINT_TO_POINT or bool(written_arguments(op)))


def stands_for_all_reduce(node: fx.Node) -> bool:
    """Whether Dynamo made this node of a call of `dist.all_reduce`. Its result is waited for, and copied back."""
    op = overload_of(node.target)
    return starts_collective(op) and "in all_reduce_inplace" in (node.stack_trace or "")


def _sends(op: Any) -> bool:
    return starts_collective(op) or base_name(op) == "shard_dim_alltoall"  # DTensor's, which waits inside


def _communicates(node: fx.Node) -> bool:
    """Whether it sends, or has a body that does."""
    if not isinstance(node.target, HigherOrderOperator):
        return _sends(node.target)
    # The answer is kept, because the partitioner's copies of the graph have no module.
    if "communicates" not in node.meta and (module := node.graph.owning_module):
        bodies = (getattr(module, arg.target, None) for arg in node.all_input_nodes if arg.op == "get_attr")
        inner = (each for body in bodies if isinstance(body, fx.GraphModule) for each in body.graph.nodes)
        node.meta["communicates"] = any(map(_communicates, inner))
    return node.meta.get("communicates", False)


def _with_results(node: fx.Node) -> list[fx.Node]:
    """The node, and then those that unpack and wait for its results."""
    users = (user for user in node.users if user.target is operator.getitem or waits_for_collective(user.target))
    return [node, *(each for user in users for each in _with_results(user))]


def _is_forward(node: fx.Node) -> bool:
    """All of the forward pass is tagged. An `autograd.Function`'s backward is not."""
    return node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")


def _repeat(start: fx.Node) -> None:
    """Appends a copy of the collective and its waits, which stands in for them in the backward pass."""
    copies: dict[fx.Node, fx.Node] = {}
    for node in _with_results(start):
        copies[node] = start.graph.node_copy(node, lambda arg: copies.get(arg, arg))
        copies[node].meta |= {"repeats": node.name, "partitioner_tag": "is_backward", "recompute": None}


class _Checkpoint:
    """Traces the collectives that eager's checkpoint sends again in the backward pass.

    Eager reruns a region when the first of its saved tensors is read, and stops once the last has been saved again.
    """

    def __init__(self, graph: fx.Graph, outer: "_Checkpoint | None") -> None:
        self.graph, self.outer = graph, outer
        self.first = self.stop = len(graph.nodes)
        if outer:  # which saves this region's inputs
            outer.pack(None)

    def tag_the_rest(self, body: fx.Graph) -> None:
        """Torch 2.11 tags only the body's own nodes, and so misses those inside an `autograd.Function`."""
        traced = list(itertools.islice(self.graph.nodes, self.first, None))
        number = next((node.meta["ac_graph_id"] for node in body.nodes if "ac_graph_id" in node.meta), None)
        if number is not None and any(_sends(node.target) for node in traced):
            for node in traced:
                node.meta = {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": number} | node.meta

    def pack(self, tensor: Any) -> Any:
        self.stop = len(self.graph.nodes)
        return tensor

    def pack_for(self, results: Any) -> None:
        """As if the op that gave these results had saved a tensor, which it reads as soon as a gradient arrives."""
        for step in filter(None, (getattr(result, "grad_fn", None) for result in tree_leaves(results))):
            self.pack(None)
            step.register_prehook(self.unpack)

    def unpack(self, tensor: Any) -> Any:
        if self.outer:
            self.outer.unpack(None)
        if self.stop > self.first:
            rerun, self.stop = list(itertools.islice(self.graph.nodes, self.first, self.stop)), self.first
            for node in rerun:
                if _sends(node.target) and partitioners.must_recompute(node):
                    _repeat(node)
        return tensor


def _may_send(body: fx.GraphModule) -> bool:
    """Of one of Dynamo's graphs, in which the collectives of a DTensor do not show yet."""
    nodes = (node for module in body.modules() if isinstance(module, fx.GraphModule) for node in module.graph.nodes)
    return any(
        _sends(overload_of(node.target)) or is_traceable_wrapper_subclass(node.meta.get("example_value"))
        for node in nodes
    )


def _watching_checkpoints(stock: Callable[..., Any]) -> Callable[..., Any]:
    entered: list[_Checkpoint] = []

    def apply_function(*args: Any, apply: Any = AutogradFunctionApply.__call__, **kwargs: Any) -> Any:
        """What a traced `autograd.Function` saves does not pass through the hooks."""
        results = apply(*args, **kwargs)
        if kwargs["saved_for_backward_idx"]:
            entered[-1].pack_for(results)
        return results

    def checkpoint(body: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        if not (mode := get_proxy_mode()) or not _may_send(body):
            return stock(body, *args, **kwargs)
        entered.append(region := _Checkpoint(mode.tracer.graph, entered[-1] if entered else None))
        were_ignored = _ignore_saved_tensor_hooks(False)
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(region.pack, region.unpack),
                mock.patch.object(torch.utils.checkpoint, "_checkpoint_hook", contextlib.nullcontext),
                mock.patch.object(AutogradFunctionApply, "__call__", apply_function),
            ):
                results = stock(body, *args, **kwargs)
        finally:
            _ignore_saved_tensor_hooks(were_ignored)
            entered.pop()
        region.tag_the_rest(body.graph)
        if kwargs.get("use_reentrant"):
            region.pack_for(results)
        elif kwargs.get("early_stop") is False:
            region.pack(None)
        return results

    return checkpoint


@contextlib.contextmanager
def tracing_every_collective() -> Iterator[None]:
    """No collective is dead code, and the joint graph holds those that checkpoints repeat."""
    is_impure = fx.Node.is_impure
    with (
        mock.patch.object(fx.Node, "is_impure", lambda n, *a, **k: _communicates(n) or is_impure(n, *a, **k)),
        mock.patch.object(
            wrap, "tag_activation_checkpoint_impl", _watching_checkpoints(wrap.tag_activation_checkpoint_impl)
        ),
    ):
        yield


def _save(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _pin(joint: fx.Graph) -> None:
    """Keeps each collective in the pass that traced it. Only one with a repeat in the backward pass is recomputed."""
    repeated, received = {node.meta.get("repeats") for node in joint.nodes}, set[fx.Node]()
    for node in filter(_communicates, joint.nodes):
        if not _is_forward(node):
            node.meta["partitioner_tag"] = "must_be_in_backward"
        elif node.name in repeated:
            received.add(node)
        elif _sends(node.target) or not partitioners.must_recompute(node):
            node.meta["partitioner_tag"] = "must_be_in_forward"
            for each in _with_results(node):
                _save(each)
    # What leaves a checkpoint is read before the checkpoint is rerun, so it must not depend on a repeat.
    for node in filter(partitioners.must_recompute, joint.nodes):
        if node in received or not received.isdisjoint(node.all_input_nodes):
            received.add(node)
            users = (user for user in node.users if user.target is not operator.getitem)
            if any(_is_forward(u) and u.meta.get("ac_graph_id") != node.meta.get("ac_graph_id") for u in users):
                _save(node)


def _in_traced_order(backward: fx.GraphModule) -> fx.GraphModule:
    """The backward pass's own nodes keep their order, and a recomputed one stands before the first that needs it.

    PyTorch's version puts off, or drops, whatever precedes the first use of a gradient.
    """
    graph, output = backward.graph, backward.graph.output_node()
    placed = set(graph.find_nodes(op="placeholder"))
    nodes = [node for node in graph.nodes if node not in placed]
    originals = {node.name: node for node in nodes}
    for node in nodes:
        if original := originals.pop(node.meta.get("repeats", ""), None):
            original.replace_all_uses_with(node)
    own = (node for node in reversed(nodes) if not _is_forward(node))
    pending = [node for node in own if node.meta.get("partitioner_tag") or node.is_impure()]
    while pending:
        if missing := [source for source in pending[-1].all_input_nodes if source not in placed]:
            pending += reversed(missing)
        elif (node := pending.pop()) not in placed:
            placed.add(node)
            if node is not output:
                output.prepend(node)
    for node in reversed(nodes):
        if node not in placed:
            graph.erase_node(node)
    backward.recompile()
    return backward


@contextlib.contextmanager
def partitioning_around_collectives(joint: fx.Graph) -> Iterator[None]:
    """The partitioner then neither moves nor repeats them."""
    if not any(map(_communicates, joint.nodes)):
        yield
        return
    _pin(joint)
    with mock.patch.object(partitioners, "reordering_to_mimic_autograd_engine", _in_traced_order):
        yield
