"""Runs in eager, with a warning, the calls for which compiled code would not give eager's answer."""

import functools
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusegen.capture.boundary.aliasing import Aliasing
from fusegen.capture.boundary.global_state import modules_in, nodes_in, stream_use
from fusegen.torch_internals.collectives import writes_in_flight
from fusegen.torch_internals.dynamo import SkipFrame
from fusegen.torch_internals.operators import overload_of, tree_leaves
from fusegen.torch_internals.tensors import has_tangent, is_zero_tensor

_ARITHMETIC_IN_PLACE = re.compile(r"i(mul|truediv)|(_foreach_)?(add|sub|mul|multiply|div|divide|true_divide|pow)_")


def _warn(subject: str, reason: str) -> None:
    warnings.warn(f"fusegen runs {subject} in eager, because {reason}", stacklevel=2)


def refuse_streams(graph: fx.GraphModule, name: str) -> None:
    """Dynamo then runs the function as it is, and still compiles the functions that it calls."""
    if stream_use(graph) is not None:
        reason = "it switches streams or uses events. Compile the work on each stream as a function of its own"
        _warn(name, reason)
        raise SkipFrame(f"fusegen does not compile {name}, because {reason}")


def refuses_inputs(inputs: Sequence[Any], name: str) -> bool:
    """Tracing takes a ZeroTensor for an ordinary one. Dynamo's guards do tell the two apart."""
    if is_refused := any(isinstance(example, torch.Tensor) and is_zero_tensor(example) for example in inputs):
        _warn(name, "one of its inputs is a ZeroTensor, which has no memory")
    return is_refused


def refuses_collectives(graph: fx.GraphModule, name: str) -> bool:
    """Tracing takes a write to be complete when its op returns, and does not know that a receive writes at all."""
    if op := next((node.target for node in nodes_in(graph) if writes_in_flight(overload_of(node.target))), None):
        _warn(name, f"{op} works in place while it is in flight")
    return op is not None


def _is_fractional(arg: Any) -> bool:
    example = arg.meta.get("example_value") if isinstance(arg, fx.Node) else arg
    if isinstance(example, torch.Tensor):
        return example.is_floating_point() or example.is_complex()
    return isinstance(example, float | torch.SymFloat)


def _writes_fractions_into_integers(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target) if node.op.startswith("call") else ""
    if not node.args or not _ARITHMETIC_IN_PLACE.fullmatch(name):
        return False
    targets, operands = tree_leaves(node.args[0]), tree_leaves(node.args[1:])
    is_true_division = "div" in name and node.kwargs.get("rounding_mode") is None
    is_tensor = all(isinstance(getattr(x, "meta", {}).get("example_value"), torch.Tensor) for x in targets)
    return (
        is_tensor and not any(map(_is_fractional, targets)) and (is_true_division or any(map(_is_fractional, operands)))
    )


def refuses_promotion(graph: fx.GraphModule, name: str) -> bool:
    """Eager raises there, and tracing would truncate."""
    if is_refused := any(map(_writes_fractions_into_integers, nodes_in(graph))):
        _warn(name, "it updates a tensor of integers in place with a floating-point result")
    return is_refused


def as_written(module: fx.GraphModule, correct: Callable[[fx.Graph], None]) -> Callable[..., Any]:
    """Runs the graph as it is now, whatever passes do to it later. Few are ever called, so its code is made then.

    `correct` replaces the ops whose eager form is not the right answer.
    """
    graphs = {each: fx.Graph() for each in modules_in(module)}
    for original, copy in graphs.items():
        copy.output(copy.graph_copy(original.graph, {}))

    @functools.cache
    def rebuilt(original: fx.GraphModule) -> fx.GraphModule:
        correct(graphs[original])
        copy = fx.GraphModule(original, graphs[original])
        for name, child in list(copy.named_children()):
            setattr(copy, name, rebuilt(child) if child in graphs else child)
        return copy

    return lambda *args: rebuilt(module).forward(*args)


class CallChecks(NamedTuple):
    name: str
    aliasing: Aliasing | None
    attributes: tuple[Any, ...]  # the tensors that Dynamo keeps on the module, which come before the arguments

    def around(self, compiled: Callable[..., Any], eager: Callable[..., Any] | None) -> Callable[..., Any]:
        name, attributes = self.name, self.attributes
        overlaps_as_traced = self.aliasing.holds if self.aliasing else None

        def call(*args: Any) -> Any:
            if has_tangent(attributes + args):
                reason = "its inputs carry tangents of forward-mode AD"
            elif overlaps_as_traced and not overlaps_as_traced(attributes + args):
                reason = "it mutates inputs that overlap in memory otherwise than when it was compiled"
            else:
                return compiled(*args)
            if eager is None:
                raise RuntimeError(f"fusegen cannot run this call of the loaded {name}, because {reason}")
            _warn(f"a call of {name}", reason)
            return eager(*args)

        return call


def call_checks(graph: fx.GraphModule, inputs: Sequence[Any], mutated: Collection[int], name: str) -> CallChecks:
    """`inputs` and `mutated` count the tensors that Dynamo keeps on the module."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    attributes = tuple(inputs[: len(inputs) - len(placeholders)])
    traced = [*attributes, *(node.meta.get("example_value") for node in placeholders)]
    aliasing = Aliasing(inputs, traced, mutated) if mutated else None
    return CallChecks(name, aliasing if aliasing and len(aliasing.positions) > 1 else None, attributes)
