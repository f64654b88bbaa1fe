"""Drives AOTAutograd with our decompositions and our choice of what to save."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import fx

from fusegen.capture.attention.matching import follow_block_lists
from fusegen.capture.boundary.cache_key import graph_store
from fusegen.capture.boundary.eager_calls import (
    as_written,
    call_checks,
    refuse_streams,
    refuses_collectives,
    refuses_inputs,
    refuses_promotion,
)
from fusegen.capture.boundary.global_state import settings_read_by
from fusegen.capture.boundary.precompiled import Precompiled, entry_store, globals_of
from fusegen.capture.decompositions.table import OpSupport, decompositions
from fusegen.capture.saving import choose_saved, with_unrepeatable_saved
from fusegen.config import Options
from fusegen.errors import blame
from fusegen.runtime.artifact import Artifact
from fusegen.runtime.collector import without_garbage_collection
from fusegen.torch_internals import aot_autograd
from fusegen.torch_internals.aot_cache import is_precompiling
from fusegen.torch_internals.aot_export import compile_inference
from fusegen.torch_internals.dynamo import guard_every_tensor, guard_settings
from fusegen.torch_internals.naming import attribute_name, frame_name, optimizer_names


class Compiler(Protocol):
    """What is done with each graph that tracing meets. `name` is that of the user's function."""

    def improve(self, graph: fx.GraphModule, role: str, name: str) -> None:
        """Runs the graph passes on Dynamo's graph, or on the joint graph."""

    def compile(self, graph: fx.GraphModule, role: str, name: str) -> Artifact | Callable[[list[Any]], Any]:
        """Compiles an inference, forward or backward graph."""


def _user_name(placeholder: fx.Node) -> str:
    """`self.fc.weight` becomes "fc.weight", and `params[3]` becomes "params_3"."""
    words = [word for word in str(placeholder.target).split("_") if word]
    words = [word for word in words[1:] if word not in ("self", "modules")] if words[:1] in (["L"], ["G"]) else words
    return "_".join(words).replace("parameters_", ".").replace("buffers_", ".").replace("_.", ".").strip(".")


def _description(placeholder: fx.Node) -> str:
    """An input of a backward graph, as an error names it."""
    if name := placeholder.meta.get("user_name"):
        return f"the saved tensor {name!r}"
    if placeholder.name.startswith("tangents"):
        return f"the gradient of an output ({placeholder.name})"
    return f"the saved result {placeholder.name!r}"


def trace(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Compiler,
    ops: OpSupport,
    options: Options,
    cache_salt: str | None,
) -> Callable[..., Any]:
    name = frame_name()
    refuse_streams(graph, name)
    in_eager = as_written(graph, follow_block_lists)
    if refuses_inputs(example_inputs, name) or refuses_collectives(graph, name) or refuses_promotion(graph, name):
        return in_eager
    guard_every_tensor(graph)
    guard_settings(settings_read_by(graph))
    compiler.improve(graph, "dynamo", name)
    known, placeholders = optimizer_names(), graph.graph.find_nodes(op="placeholder")
    input_names = [known.get(id(example)) or _user_name(node) for node, example in zip(placeholders, example_inputs)]
    attribute_names = {key: known.get(id(tensor)) for key, tensor in aot_autograd.attributes_of(graph).items()}
    obstacles: list[str] = []  # to saving the graphs

    @without_garbage_collection()  # a backward graph comes later, in the first backward pass
    def compile_as(module: fx.GraphModule, role: str) -> Any:
        for node in module.graph.find_nodes(op="placeholder"):
            if (position := aot_autograd.input_position(node)) is not None and position < len(input_names):
                node.meta["user_name"] = input_names[position]
            elif known_as := attribute_names.get(attribute_name(node) or ""):
                node.meta["user_name"] = known_as
            if role == "backward":
                node.meta["description"] = _description(node)
        if not isinstance(compiled := compiler.compile(module, role, name), Artifact):
            return compiled, None
        obstacles.extend(filter(None, [compiled.obstacle]))
        with blame("loading the generated code"):
            return compiled.load(), compiled if compiled.is_portable else None

    def partition(joint: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        compiler.improve(joint, "joint", name)
        choose = functools.partial(choose_saved, ops=ops)
        return aot_autograd.min_cut_partition(joint, inputs, choose, with_unrepeatable_saved, **settings)

    table, store = decompositions(ops, options.eager_random), graph_store(cache_salt) if cache_salt else None
    entries: list[bytes] = []
    if is_precompiling():
        store = entry_store(entries)
    # Tracing makes millions of objects that stay alive, and the collector would walk them again and again.
    with without_garbage_collection():
        compiled, mutated = aot_autograd.run_aot_autograd(
            graph, example_inputs, compile_as, store, partition_fn=partition, decompositions=table
        )
    inputs = [*aot_autograd.attributes_of(graph).values(), *example_inputs]
    checks = call_checks(graph, inputs, mutated, name)
    call = checks.around(compiled, in_eager)
    return (
        Precompiled(call, entries, checks, globals_of(graph, example_inputs), obstacles) if is_precompiling() else call
    )


def trace_whole(
    graph: fx.GraphModule, fakes: Sequence[Any], compiler: Compiler, ops: OpSupport, options: Options, name: str
) -> tuple[Artifact, list[int]]:
    """An exported graph as one artifact for inference, and the positions of the inputs that it mutates."""
    compiler.improve(graph, "dynamo", name)
    names = [node.name for node in graph.graph.find_nodes(op="placeholder")]

    def compile_named(module: fx.GraphModule) -> Any:
        for node, user_name in zip(module.graph.find_nodes(op="placeholder"), names, strict=True):
            node.meta["user_name"] = user_name
        return compiler.compile(module, "inference", name)

    with without_garbage_collection():
        return compile_inference(graph, fakes, compile_named, decompositions=decompositions(ops, options.eager_random))
