"""Drives AOTAutograd with our decompositions, graph passes and choice of what to save."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fusegen.capture import compat
from fusegen.capture.attention import simplify_attention
from fusegen.capture.cleanup import remove_repeats
from fusegen.capture.decompositions import decompositions
from fusegen.capture.passes import improve
from fusegen.capture.saving import choose_saved
from fusegen.capture.support import OpSupport
from fusegen.config import Options
from fusegen.errors import blame

# Takes an ATen graph, its role and its name. Returns an Artifact, or a function of the list of inputs.
Compiler = Callable[[fx.GraphModule, str, str], Any]


def _user_name(placeholder: fx.Node) -> str:
    """`self.fc.weight` becomes "fc.weight", and `params[3]` becomes "params_3"."""
    words = [word for word in str(placeholder.target).split("_") if word]
    words = [word for word in words[1:] if word not in ("self", "modules")] if words[:1] in (["L"], ["G"]) else words
    return "_".join(words).replace("parameters_", ".").replace("buffers_", ".").replace("_.", ".").strip(".")


def trace(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Compiler,
    ops: OpSupport,
    options: Options,
    cache_salt: str | None,
) -> Callable[..., Any]:
    with blame("the attention pass"):
        simplify_attention(graph)
    name = compat.frame_name()
    input_names = [_user_name(node) for node in graph.graph.find_nodes(op="placeholder")]

    def compile_as(module: fx.GraphModule, role: str) -> Any:
        for node in module.graph.find_nodes(op="placeholder"):
            if (position := compat.input_position(node)) is not None and position < len(input_names):
                node.meta["user_name"] = input_names[position]
        with blame("the graph passes"):
            if role == "inference":
                improve(module)
            remove_repeats(module.graph, merges=role == "inference")  # the partitioner merges its own
        return compiler(module, role, name)

    def partition(joint: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        with blame("the graph passes"):
            improve(joint)
        return compat.min_cut_partition(joint, inputs, functools.partial(choose_saved, ops=ops), **settings)

    table = decompositions(ops, options.eager_random)
    return compat.run_aot_autograd(
        graph, example_inputs, compile_as, cache_salt, partition_fn=partition, decompositions=table
    )
