"""Removes repeated work and needless copies from a graph."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from fusegen.capture.effects import effects_of
from fusegen.capture.nodes import base_of, is_pure, is_view
from fusegen.torch_internals.operators import HigherOrderOperator

aten = torch.ops.aten


def _exposed(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that must keep their own memory: those that are returned or mutated."""
    exposed = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and (isinstance(node.target, HigherOrderOperator) or node.is_impure()):
            exposed.update(node.all_input_nodes)
        elif node in exposed and (is_view(node) or node.target is operator.getitem):
            exposed.add(node.args[0])
    return exposed


def _key(arg: Any) -> Hashable:
    if isinstance(arg, list | tuple):
        return tuple(map(_key, arg))
    return arg if isinstance(arg, fx.Node) else repr(arg)  # which tells 1 from True, and 0.0 from -0.0


def _copied(node: fx.Node, exposed: set[fx.Node]) -> fx.Node | None:
    """The clone's source, if it has the same layout and can replace the clone."""
    if node.target is not aten.clone.default:
        return None
    owner = base_of(source := node.args[0])
    maker = owner.args[0] if owner.target is operator.getitem else owner
    # An input or a custom op's result may start at any address, and the clone may be there to align it.
    is_aligned = maker.op == "call_function" and not effects_of(maker).is_opaque
    layouts = [str((n.meta["val"].stride(), n.meta["val"].storage_offset())) for n in (node, source)]
    return source if is_aligned and layouts[0] == layouts[1] and owner not in exposed else None


def drop_clones(graph: fx.Graph) -> None:
    """Those that change nothing."""
    exposed = _exposed(graph)
    for node in [node for node in graph.nodes if node not in exposed]:
        if source := _copied(node, exposed):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def merge_repeats(graph: fx.Graph) -> None:
    """Eliminates common subexpressions, between one mutation and the next."""
    exposed, seen = _exposed(graph), dict[Hashable, fx.Node]()
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        if not is_pure(node):
            if node.is_impure() and ((effects := effects_of(node)).writes or effects.is_opaque):
                seen.clear()
        elif node not in exposed:
            key = node.target, _key(node.args), _key([*node.kwargs.items()]), node.meta.get("recompute")
            twin = seen.setdefault(key, node)
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)
