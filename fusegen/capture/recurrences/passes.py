"""The two graph passes: one finds the loops in Dynamo's graph, and one readies their steps for the lowering."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fusegen.capture.attention.calls import name_of
from fusegen.capture.boundary.global_state import makes_dual_tensors, nodes_in
from fusegen.capture.nodes import example
from fusegen.capture.own_ops import own, step_of
from fusegen.capture.recurrences import scans
from fusegen.capture.recurrences.hazards import rewrites_history
from fusegen.capture.recurrences.loops import Note, modes_at
from fusegen.capture.recurrences.rolling import Roller
from fusegen.capture.recurrences.steps import Unrolled
from fusegen.capture.recurrences.substitution import find_substitutions
from fusegen.torch_internals.operators import faking, traced

_SCANS: dict[str, Callable[[fx.Node], Any]] = {
    "scan": scans.replace_scan,
    "associative_scan": scans.replace_associative_scan,
}


def _compile_loops(graph: fx.Graph) -> list[Note]:
    notes, module, count = list[Note](), graph.owning_module, len(graph.nodes)
    for node in [*graph.nodes]:
        replace = scans.replace_tree if node.target is scans.ENTER else _SCANS.get(name_of(node))
        trace = node.meta.get("stack_trace") or ""
        if name_of(node) == "tag_activation_checkpoint":
            with modes_at(node):
                notes += _compile_loops(module.get_submodule(node.args[0].target).graph)
        elif replace and node in graph.find_nodes(op="call_function", target=node.target, sort=False):
            try:
                notes += [Note(trace, "a scan was compiled as a loop")] * (replace(node) is not False)
            except Unrolled as reason:
                notes.append(Note(trace, f"a scan was left as it is, because {reason}"))
    notes += find_substitutions(graph)
    notes += Roller(graph).run()
    if notes or len(graph.nodes) != count:
        for node in graph.find_nodes(op="get_attr"):
            if not node.users and isinstance(getattr(module, node.target, None), fx.GraphModule):
                graph.erase_node(node)
        used = {node.target for node in graph.nodes if node.op in ("get_attr", "call_module")}
        for name, child in [*module.named_children()]:
            if isinstance(child, fx.GraphModule) and name not in used:
                module.delete_submodule(name)
        module.recompile()
    return notes


def compile_loops(graph: fx.Graph) -> list[Note]:
    """A loop's gradient cannot be differentiated again, and it has no rule for forward-mode AD."""
    module = graph.owning_module
    return [] if any(map(rewrites_history, nodes_in(module))) or makes_dual_tensors(module) else _compile_loops(graph)


def _decompose(loop: fx.Node, table: Mapping[Any, Any]) -> None:
    step, (starts, slices, others, sizes) = step_of(loop.args[0]), fx.map_arg(loop.args[3:], example)
    stacks = example(loop)[len(starts) :]

    def returning(*args: Any) -> list[Tensor]:
        return [result.contiguous() for result in step(*args)]

    def storing(*args: Any) -> list[Tensor]:
        results = returning(*args[len(stacks) :])
        for place, result in zip(args, results[len(starts) :], strict=False):
            place.copy_(result)
        return results[: len(starts)]

    with faking(example(loop)), torch.no_grad():
        like = [*(x[0] for x in stacks), *(x.new_empty(x.shape) for x in starts), *(x[0] for x in slices), *others]
        args = [*(x.new_empty_strided(x.shape, x.stride()) for x in like), *sizes]
        loop.meta |= {"step": traced(returning, args[len(stacks) :], table), "body": traced(storing, args, table)}
    for node in (*loop.meta["step"].graph.nodes, *loop.meta["body"].graph.nodes):
        node.meta["stack_trace"] = loop.meta.get("stack_trace")


def decompose_steps(graph: fx.Graph, table: Mapping[Any, Any]) -> None:
    """Gives each loop its step as a graph, for dense carries and for the strides that its other operands have. The body
    for a loop of launches is the same step, which first takes the slices that it stores its other results in."""
    for loop in graph.find_nodes(op="call_function", target=own.recur.default):
        _decompose(loop, table)
