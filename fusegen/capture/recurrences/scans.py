"""PyTorch's `scan` and `associative_scan`. The latter's generic mode reaches the graph as a tree of slices."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusegen.capture.attention.calls import example_of, is_plain_tensor
from fusegen.capture.nodes import hint
from fusegen.capture.recurrences.bodies import function_of
from fusegen.capture.recurrences.hazards import between
from fusegen.capture.recurrences.hoisting import is_pointwise
from fusegen.capture.recurrences.loops import Planned, Run, add_call, add_loop, copy_like, plan_loop
from fusegen.capture.recurrences.steps import Shape, Unrolled
from fusegen.torch_internals.aot_cache import cacheable
from fusegen.torch_internals.operators import VMAP_CALLS, faking, native_pad, scan_as_tree

aten = torch.ops.aten
ENTER, BATCH, UNBATCH, EXIT = VMAP_CALLS

# An associative scan goes step by step if that takes no longer than its tree's launches, or if its lanes fill the card.
FEW_STEPS, MANY_LANES = 4096, 4096


def _body_of(call: fx.Node) -> Callable[..., Any]:
    graph = call.graph.owning_module.get_submodule(call.args[0].target).graph
    return function_of(graph.nodes, graph.find_nodes(op="placeholder"), graph.output_node().args[0])


def _parts_of(call: fx.Node) -> list[fx.Node | None]:
    if example_of(call) is None:
        raise Unrolled("the graph is an exported one")
    if call.kwargs or any(user.target is not operator.getitem for user in call.users):
        raise Unrolled("its body updates a tensor in place")
    parts = {user.args[1]: user for user in call.users}
    return [parts.get(number) for number in range(len(example_of(call)))]


def _length(slices: Sequence[fx.Node]) -> Any:
    if not slices or not all(map(is_plain_tensor, slices)) or hint(example_of(slices[0]).shape[0]) < 2:
        raise Unrolled("it has fewer than two steps, or no plain tensor to step through")
    return example_of(slices[0]).shape[0]


def _replace(results: Sequence[fx.Node | None], planned: Planned, like: fx.Node, operands: Sequence[Any]) -> None:
    call = add_loop(planned, like, None, operands)
    for number, result in enumerate(results):
        if result:
            part = add_call(like.graph, like, planned.examples[number], operator.getitem, call, number)
            result.replace_all_uses_with(copy_like(part, result))
    for result in filter(None, results):
        like.graph.erase_node(result)


def replace_scan(call: fx.Node) -> None:
    (_, starts, slices, others), results = call.args, _parts_of(call)
    operands, run = [*starts, *slices, *others], Run(Shape(len(starts), len(slices)), tuple(map(bool, results)), False)
    planned = plan_loop(_body_of(call), [*map(example_of, operands)], call, _length(slices), run)
    with call.graph.inserting_before(call):
        _replace(results, planned, call, operands)
    call.graph.erase_node(call)


@cacheable
def _first(x: Tensor) -> Tensor:
    return x[0].detach()


@cacheable
def _is_first(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0], device=x.device) == 0


def _is_worth_stepping(leaves: Sequence[fx.Node]) -> bool:
    steps, *lanes = example_of(leaves[0]).shape
    return type(steps) is not int or steps <= FEW_STEPS or math.prod(map(hint, lanes)) >= MANY_LANES


def _step_by_step(combine: Any, leaves: Sequence[fx.Node], others: Sequence[Any], results: Any, place: fx.Node) -> None:
    """There is no identity, so the first step takes its slices as they are. No gradient passes its combination."""
    count, length = len(leaves), _length(leaves)

    def step(*args: Any) -> list[Tensor]:
        carries, is_first, own = args[:count], args[count], args[count + 1 : 2 * count + 1]
        rest = (
            torch.where(is_first, x.detach(), x) if getattr(x, "requires_grad", False) else x for x in args[count + 1 :]
        )
        later = combine(*carries, *rest)
        return [torch.where(is_first, x, new) for x, new in zip(own, later, strict=True)] * 2

    with faking(examples := [*map(example_of, leaves)]):
        firsts = [*map(_first, examples), _is_first(examples[0])]
    run = Run(Shape(count, count + 1), (False,) * count + tuple(map(bool, results)), False)
    planned = plan_loop(step, [*firsts, *examples, *map(example_of, others)], place, length, run)
    if not is_pointwise(planned.steps.forward):
        raise Unrolled("its combination is not pointwise")
    with place.graph.inserting_before(place):
        makers = [*((_first, leaf) for leaf in leaves), (_is_first, leaves[0])]
        made = [add_call(place.graph, place, like, *maker) for like, maker in zip(firsts, makers, strict=True)]
        _replace([None] * count + results, planned, place, [*made, *leaves, *others])


def _as_tree(combine: Any, leaves: Sequence[Tensor], others: Sequence[Any]) -> Sequence[Tensor]:
    return [x.contiguous() for x in scan_as_tree(torch.vmap(lambda *args: combine(*args, *others)), [*leaves])]


def replace_associative_scan(call: fx.Node) -> None:
    (_, leaves, others), results = call.args, _parts_of(call)
    if _is_worth_stepping(leaves):
        _step_by_step(_body_of(call), leaves, others, results, call)
        call.graph.erase_node(call)
    else:
        call.target = _as_tree


class _Block(NamedTuple):
    """One call of the combination, under vmap."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    body: list[fx.Node]
    outputs: list[fx.Node]

    def spelling(self) -> object:
        numbers = {node: number for number, node in enumerate((*self.inputs, *self.body))}
        calls = [(node.op, node.target, node.args, node.kwargs) for node in self.body]
        return repr(fx.map_arg((calls, [node.args[0] for node in self.outputs]), lambda node: numbers.get(node, node)))


def _block_at(first: fx.Node) -> _Block:
    last = first
    while last.target is not EXIT and last.op != "output":
        last = last.next
    nodes = [*between(first, last)]
    inputs, outputs = ([node for node in nodes if node.target is target] for target in (BATCH, UNBATCH))
    return _Block(nodes, inputs, [node for node in nodes[1:-1] if node not in (*inputs, *outputs)], outputs)


class _Tree:
    """Follows the graph through the recursion of Blelloch's scan. A step that is not there raises StopIteration."""

    def __init__(self, first: _Block) -> None:
        self.first, self.nodes = first, set[fx.Node]()

    def _user(self, node: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        found = next(user for user in node.users if (user.target, user.args, user.kwargs) == (target, args, kwargs))
        self.nodes.add(found)
        return found

    def _slices(self, nodes: Sequence[fx.Node], *bounds: int | None) -> list[fx.Node]:
        return [self._user(node, aten.slice, node, 0, *bounds) for node in nodes]

    def _combined(self, operands: Sequence[fx.Node]) -> list[fx.Node]:
        block = _block_at(next(user for user in operands[0].users if user.target is BATCH).prev)
        is_plain = all(node.args[1] == 0 for node in block.inputs) and all(node.args[3] == 0 for node in block.outputs)
        if not is_plain or [n.args[0] for n in block.inputs] != operands or block.spelling() != self.first.spelling():
            raise StopIteration
        self.nodes.update(block.nodes)
        return block.outputs

    def scanned(self, leaves: Sequence[fx.Node]) -> Sequence[fx.Node]:
        if (length := example_of(leaves[0]).shape[0]) < 2:
            return leaves
        odd = self.scanned(self._combined([*self._slices(leaves, 0, -1, 2), *self._slices(leaves, 1, None, 2)]))
        even = self._combined([*(odd if length % 2 else self._slices(odd, 0, -1)), *self._slices(leaves, 2, None, 2)])
        results = []
        for head, left, right in zip(self._slices(leaves, 0, 1), even, odd, strict=True):
            left = self._user(head, torch.cat, [head, left], dim=0) if length > 2 else head
            if length % 2:
                pad = [0] * (2 * example_of(right).dim() - 1) + [1]
                right = self._user(right, native_pad, right, pad, "constant", None)
            pairs = self._user(left, torch.stack, [left, right], dim=1)
            flat = self._user(pairs, torch.flatten, pairs, start_dim=0, end_dim=1)
            results += self._slices([flat], 0, length) if length % 2 else [flat]
        return results


def replace_tree(enter: fx.Node) -> bool:
    """False unless this vmap is the first of an associative scan's."""
    block = _block_at(enter)
    sources = [node.args[0] for node in block.inputs[: len(block.outputs)]]
    if not sources or any(node.target is not aten.slice or node.args[1:] != (0, 0, -1, 2) for node in sources):
        return False
    leaves, tree = [node.args[0] for node in sources], _Tree(block)
    if type(_length(leaves)) is not int or not _is_worth_stepping(leaves) or any(n.target is ENTER for n in block.body):
        return False
    try:
        results = tree.scanned(leaves)
    except StopIteration:
        return False
    if any(user not in tree.nodes for node in tree.nodes.difference(results) for user in node.users):
        return False
    own = {*block.inputs, *block.body}
    others = [*dict.fromkeys(each for node in block.body for each in node.all_input_nodes if each not in own)]
    combine = function_of(block.body, [*block.inputs, *others], [node.args[0] for node in block.outputs])
    # torch hands each result on through a view, even if the user drops it.
    wanted = [node if any(user.users or user.op == "output" for user in node.users) else None for node in results]
    _step_by_step(combine, leaves, others, wanted, min(results))
    for node in sorted(tree.nodes.difference(wanted), reverse=True):
        for dead in (*node.users, node):
            enter.graph.erase_node(dead)
    return True
