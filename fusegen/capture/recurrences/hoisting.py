"""Runs a traced step over all steps. What lies on no cycle through the carries is done for all of them at once."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import networkx
import torch
from torch import Tensor, fx

from fusegen.capture.nodes import hint, is_view
from fusegen.capture.own_ops import own
from fusegen.torch_internals.operators import OpOverload, base_name, tree_leaves

aten = torch.ops.aten

# A sum over the steps passes through these to their first argument.
_LINEAR = "t transpose permute reshape squeeze unsqueeze clone _to_copy neg alias detach select_backward slice_backward"
_PRODUCTS = (aten.mm.default, aten.bmm.default)


def _elements(node: fx.Node) -> int:
    tensors = (each for each in tree_leaves(node.meta.get("val")) if isinstance(each, Tensor))
    return sum(math.prod(map(hint, tensor.shape)) for tensor in tensors)


def is_cheap(node: fx.Node) -> bool:
    """True if its readers can work it out for themselves."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is aten._to_copy.default
    return is_pointwise or is_view(node)


def is_pointwise(step: fx.GraphModule) -> bool:
    calls = (node for node in step.graph.nodes if node.op == "call_function")
    return all(is_cheap(node) or not node.all_input_nodes for node in calls)


def _type_in(user: fx.Node, operand: fx.Node) -> torch.dtype:
    """That which the user converts it to. A slice of no dimensions has less say in that than its stack would."""
    own, others = operand.meta["val"], (each.meta["val"] for each in user.all_input_nodes)
    if own.dim() or own.dtype is torch.bool or torch.Tag.pointwise not in getattr(user.target, "tags", ()):
        return own.dtype
    alike = [x for x in others if isinstance(x, Tensor) and x.dtype is not torch.bool]
    alike = [x for x in alike if x.is_floating_point() == own.is_floating_point()]
    return functools.reduce(torch.promote_types, [x.dtype for x in [x for x in alike if x.dim()] or alike])


def a_step_behind(values: Tensor, start: Tensor, is_reversed: bool) -> Tensor:
    """What each step takes, from what each gives. Unlike a cat, the backward pass works this out where it reads it."""
    count, rest = values.shape[0], [0, 0] * start.dim()
    moved = aten.constant_pad_nd(values, [*rest, -1, 1] if is_reversed else [*rest, 1, -1])
    is_first = torch.arange(count, device=values.device) == (count - 1 if is_reversed else 0)
    return torch.where(is_first.view(count, *[1] * start.dim()), start, moved)


def _source(cycle: Sequence[fx.Node], arguments: Iterable[fx.Node], results: Sequence[fx.Node]) -> str:
    """As a Python function. Its results share no memory with its arguments."""
    lines = [f"def step({', '.join(node.name for node in arguments)}):"]
    for node in (node for node in cycle if node.op != "placeholder"):
        given = [*map(repr, node.args), *(f"{name}={arg!r}" for name, arg in node.kwargs.items())]
        callee = f"ops.{node.target}" if isinstance(node.target, OpOverload) else "operator.getitem"
        lines.append(f"{node.name} = {callee}({', '.join(given)})")
    is_new = {node: node in cycle and node.op != "placeholder" and not is_view(node) for node in results}
    returned = (node.name if is_new[node] else f"{node.name}.clone()" for node in results)
    return "\n    ".join([*lines, f"return [{', '.join(returned)}]"])


class OverSteps:
    """The values of a step's nodes. One that varies has a first dimension of steps, in the order of the slices."""

    def __init__(self, module: fx.GraphModule, operands: Sequence[Any], carries: int, slices: int, steps: Any) -> None:
        self.nodes = [node for node in module.graph.nodes if node.op != "output"]
        self.results: Sequence[fx.Node | None] = module.graph.output_node().args[0]
        self.values: dict[fx.Node, Any] = dict(zip(self.nodes[carries:], operands[carries:]))
        self.starts, self.next_of = (dict(zip(self.nodes[:carries], each)) for each in (operands, self.results))
        self.steps, self.varying, self.finals = steps, set(self.nodes[: carries + slices]), dict[fx.Node, Tensor]()
        for node in self.nodes:
            self.varying.update([node] * (not self.varying.isdisjoint(node.all_input_nodes)))
        self.stored: list[Tensor] = []  # what running all steps at once keeps in memory

    def run(
        self, finals: Sequence[int], stacked: Sequence[fx.Node], summed: Sequence[fx.Node], is_reversed: bool
    ) -> Any:
        """Gives the last values of those carries, every value of some nodes, and the sums of the others."""
        self.is_reversed, self.wanted, self.added_up = is_reversed, set(stacked), set[fx.Node]()
        flow = self._flow([*(self.nodes[n] for n in finals), *stacked, *summed])
        for node in reversed([node for node in self.nodes if node in flow]):
            users, is_apart = [*flow.successors(node)], node not in self.wanted and node not in self.next_of.values()
            passed_on = all(user in self.added_up and self._terms_of(user) for user in users)
            if is_apart and passed_on and node in self.varying and self._terms_of(node) is not None:
                self.added_up.add(node)
        parts = networkx.condensation(flow)
        members = {part: sorted(parts.nodes[part]["members"]) for part in parts}
        for part in networkx.lexicographical_topological_sort(parts, lambda part: self.nodes.index(members[part][0])):
            self._evaluate(members[part], flow, summed)
        last = [self.finals[self.nodes[n]] for n in finals]
        return last, [*map(self._stacked, stacked)], [*map(self._total, summed)]

    def _flow(self, roots: Sequence[fx.Node]) -> networkx.DiGraph:
        """An edge leads to each user, and from a carry's next value to the carry. Edges that lead back keep a tuple
        with its parts, and keep a large broadcast beside its only user, so that it is not stored for all steps."""
        flow, sources = networkx.DiGraph(), dict[fx.Node, int]()
        flow.add_nodes_from(self.nodes)
        flow.add_edges_from((source, node) for node in self.nodes for source in node.all_input_nodes)
        flow.add_edges_from((new, carry) for carry, new in self.next_of.items())
        flow.remove_nodes_from(set(self.nodes).difference(roots, *(networkx.ancestors(flow, root) for root in roots)))
        for node in (node for node in self.nodes if node in flow):
            users, inputs = [*flow.successors(node)], node.all_input_nodes
            sources[node] = max(sources[each] for each in inputs) if inputs and is_cheap(node) else _elements(node)
            if node.target is operator.getitem:
                flow.add_edge(node, node.args[0])
            elif len(users) == 1 and _elements(node) > sources[node] and node in self.varying and node not in roots:
                flow.add_edges_from(
                    [(users[0], node)] * (users[0] not in self.starts and self._terms_of(users[0]) is None)
                )
        return flow

    def _evaluate(self, part: Sequence[fx.Node], flow: networkx.DiGraph, summed: Sequence[fx.Node]) -> None:
        carries = [node for node in part if node in self.starts]
        if carries and (part[1:] or flow.has_edge(part[0], part[0])):
            read = (n for n in part if n in (*self.wanted, *summed) or not set(flow.successors(n)) <= set(part))
            self._step_through(part, carries, [*read])
        elif carries:  # it is only a step behind
            new = self._stacked(self.next_of[carries[0]])
            self.values[carries[0]] = a_step_behind(new, self.starts[carries[0]], self.is_reversed)
            self.finals[carries[0]] = new[0 if self.is_reversed else -1]
        else:
            for node in (node for node in part if node not in self.values and node not in self.added_up):
                self.values[node] = self._at_once(node)

    def _stacked(self, node: fx.Node) -> Tensor:
        value = self.values[node]
        return value if node in self.varying else value.expand(self.steps, *value.shape)

    def _step_through(self, cycle: Sequence[fx.Node], carries: Sequence[fx.Node], read: Sequence[fx.Node]) -> None:
        nexts = [self.next_of[carry] for carry in carries]
        inputs = dict.fromkeys(each for node in cycle for each in node.all_input_nodes if each not in cycle)
        slices = [node for node in inputs if node in self.varying]
        others = [node for node in inputs if node not in self.varying and isinstance(self.values[node], Tensor)]
        # A shape may show only the product of two sizes, so the step gets every size.
        symbols = (n for n in self.nodes if n.op == "placeholder" and isinstance(self.values.get(n), torch.SymInt))
        sizes = [node for node in inputs | dict.fromkeys(symbols) if node not in (*slices, *others)]
        source = _source(cycle, (*carries, *slices, *others, *sizes), (*nexts, *read))
        starts = [self.starts[carry] for carry in carries]
        operands = ([self.values[node] for node in some] for some in (slices, others, sizes))
        made = own.recur(source, self.steps, self.is_reversed, starts, *operands)
        self.finals.update(zip(carries, made))
        self.values.update(zip(read, made[len(carries) :], strict=True))
        self.stored += made[len(carries) :]

    def _at_once(self, node: fx.Node) -> Any:
        varying = [each for each in node.all_input_nodes if each in self.varying]

        def call(*own: Any) -> Any:
            args, kwargs = fx.map_arg((node.args, node.kwargs), (self.values | dict(zip(varying, own))).__getitem__)
            return node.target(*args, **kwargs)

        if node.target is operator.getitem or not varying:
            return call()
        if node.target is aten.addmm.default and varying == [node.args[1]] and node.args[0].meta["val"].dim() < 2:
            result = call(self.values[node.args[1]].flatten(0, 1)).unflatten(0, (self.steps, -1))  # rounds only once
        else:
            present = torch.vmap(lambda *own: [n for n in tree_leaves(call(*own)) if n is not None])
            made, example = (
                iter(present(*(self.values[each].to(_type_in(node, each)) for each in varying))),
                node.meta["val"],
            )
            parts = [None if like is None else next(made).to(like.dtype) for like in tree_leaves(example)]
            result = parts[0] if isinstance(example, Tensor) else parts
        self.stored += [] if is_cheap(node) else [each for each in tree_leaves(result) if each is not None]
        return result

    # Sums over the steps, as a weight's gradient is

    def _terms_of(self, node: fx.Node) -> Sequence[fx.Node] | None:
        """The arguments whose sums give the node's. None if its sum needs its value at every step."""
        if node.target in _PRODUCTS or (node.target is aten.embedding_dense_backward.default and not node.args[4]):
            return ()
        if node.target is aten.add.Tensor and not node.kwargs and len(node.all_input_nodes) == 2:
            return node.args if all(arg.meta["val"].shape == node.meta["val"].shape for arg in node.args) else None
        return node.args[:1] if base_name(node.target) in _LINEAR.split() else None

    def _total(self, node: fx.Node) -> Tensor:
        if node not in self.added_up:
            return self._stacked(node).sum(0)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: self.values.get(arg))
        if terms := self._terms_of(node):
            return node.target(*map(self._total, terms), *args[len(terms) :], **kwargs)
        left, right = map(self._stacked, node.args[:2])
        if node.target in _PRODUCTS:  # the steps join the inner axis
            left, right = left.movedim(0, -2).flatten(-2), right.movedim(0, -3).flatten(-3, -2)
        return node.target(left, right, *args[2:])
