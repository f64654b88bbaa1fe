"""Traces one step of a loop, and its gradient, to ATen graphs."""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import networkx
import torch
from torch import Tensor, fx

from fusegen.capture.nodes import hint
from fusegen.torch_internals.operators import OpOverload, base_name, size_node, traced, tree_leaves, written_arguments

aten = torch.ops.aten

# Graph passes and layouts serve these better while they stand in the whole graph.
_KEPT_UNROLLED = re.compile(r"conv|attention|rnn|batch_norm|group_norm|pool|upsample|as_strided")
_UNTRACEABLE = (torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Unrolled(Exception):
    """The loop stays as it is. The message says why, in the user's terms."""


class Shape(NamedTuple):
    """A step takes its carries, then its slices, then what every step reads whole. It returns the next carries, and
    then its other results. Its gradient is a step of the same form, which runs the other way."""

    carries: int
    slices: int
    trained: tuple[int, ...] = ()  # the positions of the arguments that get gradients
    differentiable: tuple[int, ...] = ()  # and of the results that take them
    remembered: tuple[int, ...] = ()  # the carries that the gradient reads


class Steps(NamedTuple):
    forward: fx.GraphModule
    backward: fx.GraphModule | None
    shape: Shape


def _check_op(node: fx.Node) -> None:
    op = node.target
    if op is operator.getitem or node.op in ("placeholder", "output") or isinstance(node.meta.get("val"), torch.SymInt):
        return
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims"):
        raise Unrolled(f"its body has {'a constant tensor' if node.op == 'get_attr' else op}")
    if written_arguments(op):
        raise Unrolled("its body updates a tensor in place")
    if _KEPT_UNROLLED.search(base_name(op).replace("convert", "")) or any(tag in op.tags for tag in _UNTRACEABLE):
        raise Unrolled(f"its body has {op}")


def _portable(module: fx.GraphModule) -> fx.GraphModule:
    """The step for operands of any strides, with sizes that follow from its integer arguments alone."""
    graph, sizes = module.graph, [n for n in module.graph.nodes if isinstance(n.meta.get("val"), torch.SymInt)]
    symbols = {node.meta["val"].node.expr: node for node in sizes if node.op == "placeholder"}
    for node in (node for node in sizes if node.op != "placeholder" and node.users):
        with graph.inserting_before(node):
            size = size_node(node.meta["val"], symbols)
        for user in [*node.users]:
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda arg, n=node, s=size: s if arg is n else arg
            )  # type: ignore[misc]
    graph.eliminate_dead_code()
    for node in graph.nodes:
        if node.meta.get("val") is not None or isinstance(node.target, OpOverload):
            _check_op(node)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()
    return module


def _fresh(example: Any, is_trained: bool = False) -> Any:
    """Dense, and sharing memory with nothing."""
    if not isinstance(example, Tensor):
        return example
    return torch.empty(example.shape, dtype=example.dtype, device=example.device, requires_grad=is_trained)


def _gradient(step: Callable[..., Any], args: Sequence[Any], results: Sequence[Tensor], shape: Shape) -> Steps:
    """Its carries are the gradients of the trained carries. Its slices are the step's own carries and slices, and then
    the gradients of its other results."""
    carried = [n for n in shape.trained if n < shape.carries]
    given = [*carried, *(n for n in shape.differentiable if n >= shape.carries)]
    varying = shape.carries + shape.slices

    def gradient(*flat: Any) -> list[Tensor | None]:
        middle, last = len(carried) + varying, len(given) + varying
        own, incoming = [*flat[len(carried) : middle], *flat[last:]], [*flat[: len(carried)], *flat[middle:last]]
        made = step(*own)
        pairs = [(made[n], grad) for n, grad in zip(given, incoming, strict=True) if made[n].requires_grad]
        outputs, grads = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, [own[n] for n in shape.trained], grads, allow_unused=True)
        return [torch.zeros_like(own[n]) if g is None and n in carried else g for n, g in zip(shape.trained, found)]

    incoming = [_fresh(results[n]) for n in given]
    module = _portable(
        traced(gradient, [*incoming[: len(carried)], *args[:varying], *incoming[len(carried) :], *args[varying:]])
    )
    before = module.graph.find_nodes(op="placeholder")[len(carried) : len(carried) + shape.carries]
    return Steps(module, module, shape._replace(remembered=tuple(n for n, node in enumerate(before) if node.users)))


def _needed(forward: fx.GraphModule, carries: int, wanted: Sequence[bool]) -> set[int]:
    """The results that are wanted, and the carries that they depend on."""
    nodes, results = [*forward.graph.nodes], forward.graph.output_node().args[0]
    flow = networkx.DiGraph((source, node) for node in nodes[:-1] for source in node.all_input_nodes)
    flow.add_edges_from([*zip(results, itertools.count()), *enumerate(nodes[:carries])])
    roots = {n for n, is_wanted in enumerate(wanted) if is_wanted}
    return {n for n in roots.union(*(networkx.ancestors(flow, root) for root in roots)) if type(n) is int}


def _trained(step: Callable[..., Any], examples: Sequence[Any], carries: int) -> tuple[int, ...]:
    """The arguments that need a gradient in any step."""
    found, more = set[int](), {n for n, example in enumerate(examples) if getattr(example, "requires_grad", False)}
    while not more <= found:
        if (found := found | more).issuperset(range(carries)):
            break
        results = step(*(_fresh(example, n in found) for n, example in enumerate(examples)))
        more = {n for n in range(carries) if results[n].requires_grad}
    return tuple(sorted(found))


def trace_steps(step: Callable[..., Any], examples: Sequence[Any], shape: Shape, wanted: Sequence[bool]) -> Steps:
    carries, slices = shape[:2]
    trains = torch.is_grad_enabled() and any(getattr(example, "requires_grad", False) for example in examples)
    tensors = [example for example in examples if isinstance(example, Tensor)]
    if not all(isinstance(example, Tensor | int | torch.SymInt) for example in examples):
        raise Unrolled("its body reads a number that may change from call to call")
    if any(0 in map(hint, each.shape) or each.is_complex() or each.layout is not torch.strided for each in tensors):
        raise Unrolled("it works on empty, complex or sparse tensors, or on sizes that depend on data")
    trained = _trained(step, examples, carries) if trains else ()
    args, results = [_fresh(example, n in trained) for n, example in enumerate(examples)], list[Tensor]()

    def noted(*own: Any) -> list[Tensor]:
        results[:] = step(*own)
        return [*results]

    with torch.set_grad_enabled(trains):
        forward = _portable(traced(noted, args))
        values = tree_leaves([node.meta.get("val") for node in forward.graph.nodes if node.op != "placeholder"])
        if len({each.device for each in (*args[: carries + slices], *values) if isinstance(each, Tensor)}) > 1:
            raise Unrolled("its body works on several devices")
        if any(not isinstance(new, Tensor) for new in results) or any(
            (new.dtype, new.shape) != (old.dtype, old.shape) for new, old in zip(results, args[:carries])
        ):
            raise Unrolled("a carry changes its type or its shape")
        needed = _needed(forward, carries, wanted)
        trained = tuple(n for n in trained if n >= carries or n in needed)
        shape = Shape(carries, slices, trained, tuple(n for n in sorted(needed) if results[n].requires_grad))
        if not shape.differentiable:
            return Steps(forward, None, shape)
        return _gradient(step, args, results, shape)._replace(forward=forward)
