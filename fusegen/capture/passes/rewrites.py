"""Small rewrites of Dynamo's graph, of the joint forward and backward graph, or of an inference graph."""

import operator
import re
from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusegen.capture.attention.calls import example_of, name_of
from fusegen.capture.own_ops import DRAWS, own
from fusegen.torch_internals.operators import FakeTensor, tree_leaves
from fusegen.torch_internals.tensors import storage_id_of

aten = torch.ops.aten


def _calls(graph: fx.Graph, target: object) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=target)


def _behind_aliases(node: fx.Node) -> fx.Node:
    while node.target in (aten.alias.default, aten.detach.default):
        node = node.args[0]
    return node


def check_one_hot(graph: fx.Graph) -> None:
    """Eager checks the classes. Older releases trace a bare comparison, which gives zeros for a wrong one."""
    for node in _calls(graph, torch.nn.functional.one_hot):
        given = dict(zip(("input", "num_classes"), node.args, strict=False)) | node.kwargs
        labels, count = given.get("input"), given.get("num_classes", -1)
        example, size = example_of(labels), example_of(count)
        if type(example) is FakeTensor and isinstance(size, int | torch.SymInt) and statically_known_true(size > 0):
            with graph.inserting_before(node):
                last = graph.call_function(operator.sub, (count, 1))
                checked = graph.call_function(own.if_in_range.default, (labels, labels, last))
            last.meta, checked.meta = (node.meta | {"example_value": value} for value in (size - 1, example))
            node.replace_input_with(labels, checked)
            graph.owning_module.recompile()


def _memory_of(arg: object) -> set[int]:
    examples = map(example_of, tree_leaves(arg))
    return {storage_id_of(x) for x in examples if type(x) is FakeTensor and x.layout is torch.strided}


def _member(call: fx.Node, n: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a foreach op for just that member."""

    def share(arg: Any) -> Any:
        return [arg[n]] if isinstance(arg, list | tuple) else arg

    return tuple(map(share, call.args)), {name: share(arg) for name, arg in call.kwargs.items()}


def order_overlapping_members(graph: fx.Graph) -> None:
    """An in-place foreach op is traced as if all its members ran at once. Eager runs them in order, which shows if
    one writes what another uses. Each member then gets a call of its own."""
    for node in list(graph.nodes):
        if (
            not re.fullmatch(r"_foreach_\w+_", name_of(node))
            or not node.args
            or not isinstance(node.args[0], list | tuple)
        ):
            continue
        targets = node.args[0]
        members = [_member(node, n) for n in range(len(targets))]
        users = Counter(memory for member in members for memory in _memory_of(member))
        has_vector = any(getattr(example_of(arg), "ndim", 0) for arg in node.args)  # of scalars, on the host
        if not has_vector and any(users[memory] > 1 for memory in _memory_of(targets)):
            with graph.inserting_before(node):
                for member in members:
                    graph.call_function(node.target, *member).meta = node.meta | {"example_value": None}
            node.target, node.args, node.kwargs = list, (targets,), {}
            graph.owning_module.recompile()


def share_seeds(graph: fx.Graph) -> None:
    """Keeps one seed for each device, and numbers the draws so that each gets its own Philox stream."""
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
    """Recomputes the mask of a ReLU that follows a norm. The norm's backward loads that norm's input anyway."""
    for node in _calls(graph, aten.threshold_backward.default):
        source = _behind_aliases(node.args[1])
        if source.target is aten.relu.default and source.args[0].target is own.normalize.default and node.args[2] == 0:
            node.update_arg(1, source.args[0])


def drop_unread_statistics(graph: fx.Graph) -> None:
    """In training, batch norm's backward is handed the running statistics but does not read them."""
    for node in _calls(graph, aten.native_batch_norm_backward.default):
        if node.args[7]:
            node.args = (*node.args[:3], None, None, *node.args[5:])


def route_by_offsets(graph: fx.Graph) -> None:
    """Passes the window offsets of max pooling to its backward. The indices are then usually never computed."""
    for node in _calls(graph, own.max_pool_backward.default):
        places = _behind_aliases(node.args[1])
        if places.target is own.pool_indices.default and places.args[2:] == node.args[4:]:
            node.update_arg(1, places.args[0])
