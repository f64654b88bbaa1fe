"""Nested compile regions. AOTAutograd traces and partitions each once, and calls it through `invoke_subgraph`."""

import operator

from torch import fx

from fusegen.capture.boundary.global_state import modules_in, nodes_in
from fusegen.capture.effects import effects_of
from fusegen.torch_internals.operators import HigherOrderOperator

_WITH_BODIES = ("invoke_subgraph", "cond", "while_loop", "scan", "map_impl")


def _calls(graph: fx.Graph, *names: str) -> list[fx.Node]:
    return [n for n in graph.nodes if isinstance(n.target, HigherOrderOperator) and n.target.name() in names]


def inline_inner_regions(graph: fx.Graph) -> None:
    """A region in another's body, or in a branch's or a loop's, would be neither decomposed nor partitioned."""
    bodies = [
        outer.get_submodule(arg.target)
        for outer in modules_in(graph.owning_module)
        for call in _calls(outer.graph, *_WITH_BODIES)
        for arg in call.all_input_nodes
        if arg.op == "get_attr" and isinstance(getattr(outer, arg.target, None), fx.GraphModule)
    ]
    for module in (module for body in bodies for module in modules_in(body)):
        for call in _calls(module.graph, "invoke_subgraph"):
            with module.graph.inserting_before(call):
                inlined = module.graph.call_module(call.args[0].target, call.args[2:])
            call.replace_all_uses_with(inlined, propagate_meta=True)
            module.graph.erase_node(call)
            module.recompile()


def expose_regions(graph: fx.Graph) -> None:
    """Tells the whole graph's partitioner what the calls hide."""
    for call in _calls(graph, "invoke_subgraph"):
        body = graph.owning_module.get_submodule(call.args[0].target)
        results = [user for user in call.users if user.target is operator.getitem]
        # A checkpoint would repeat the call, but not its random numbers.
        if any(node.op == "call_function" and effects_of(node).draws for node in nodes_in(body)):
            for node in (call, *results):
                node.meta.pop("recompute", None)
        # A region saves an operand by returning it. That would pass for a new tensor, which may be overwritten.
        operands = dict(zip(body.graph.find_nodes(op="placeholder"), call.args[2:], strict=True))
        for result in results:
            returned = body.graph.output_node().args[0][result.args[1]]
            if isinstance(operand := operands.get(returned), fx.Node):
                result.replace_all_uses_with(operand)
                graph.erase_node(result)
