"""Every use of a private PyTorch interface that may differ between releases."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners

__all__ = ["aot_autograd", "frame_name", "input_position", "min_cut_partition", "tracing_settings"]


@contextlib.contextmanager
def tracing_settings(eager_backward: bool) -> Iterator[None]:
    # Without the first, gradients that arrive transposed are copied before the backward pass.
    settings = {"guess_tangent_strides_as_outputs": True}
    if eager_backward:
        settings["force_non_lazy_backward_lowering"] = True
    with torch._functorch.config.patch(settings):
        yield


def frame_name() -> str:
    """The user's function, with Dynamo's numbers for the frame and for the recompile."""
    context = torch._guards.TracingContext.try_get()
    code = context.traced_code[0].co_name if context and context.traced_code else "graph"
    number = torch._guards.CompileContext.current_compile_id()
    return f"{code.strip('<>')}_{number.frame_id}_{number.frame_compile_id}" if number else code


def input_position(placeholder: fx.Node) -> int | None:
    """Which input of Dynamo's graph this input of an ATen graph is."""
    description = placeholder.meta.get("desc")
    return description.idx if type(description).__name__ == "PlainAOTInput" else None


def min_cut_partition(
    joint: fx.GraphModule,
    inputs: Sequence[Any],
    choose_saved: Callable[[fx.Graph, set[fx.Node], set[fx.Node], set[fx.Node]], list[fx.Node]],
    **settings: Any,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's partitioner, with our choice of what to save, unless the user has set a memory budget.

    `choose_saved` gets the graph, the forward's nodes, those that depend on a gradient, and the backward's results.
    """
    stock = partitioners.choose_saved_values_set

    def choose(graph: fx.Graph, facts: Any, memory_budget: float = 1) -> list[fx.Node]:
        if memory_budget != 1:
            return stock(graph, facts, memory_budget=memory_budget)
        return choose_saved(
            graph, set(facts.required_fw_nodes), set(facts.tangents_closure), set(facts.required_bw_nodes)
        )

    with mock.patch.object(partitioners, "choose_saved_values_set", choose):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)
