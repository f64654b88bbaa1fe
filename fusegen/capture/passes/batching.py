"""Runs independent products of one shape as one batched product, as for an optimizer's matrices or an ensemble.

The pointwise ops between two such batches are batched too, so a tensor is stacked only once.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import fx

from fusegen.capture.nodes import (
    bytes_of,
    example,
    following,
    hint,
    insert,
    is_elementwise,
    is_tensor,
    late_sources,
    shape_of,
    with_sources,
)
from fusegen.torch_internals.aot_autograd import tangents_of

aten = torch.ops.aten

Members = tuple[fx.Node, ...]

LEAST_MEMBERS = 4  # fewer, such as attention's projections, are better served by one kernel that reads them in place
THINNEST = 8  # a thinner product is a reduction or a pointwise op, and those share launches anyway
MOST_BYTES = 2**27  # of a batch's results. A program may have divided its work to save memory
MOST_MULTIPLIES = 2**34  # of one member. Beside more, a launch costs nothing
MAX_DEPTH = 32  # of the pointwise ops between two batches
SAVED_LAUNCHES = 2  # for each member: its own, and as much again in processors that idle at its start and its end

_BATCHED = {aten.mm.default: aten.bmm.default, aten.addmm.default: aten.baddbmm.default}


def _form(node: fx.Node) -> Hashable:
    """Equal for calls that differ only in which tensors they take."""

    def facts(arg: fx.Node) -> object:
        return (shape_of(arg), example(arg).dtype, example(arg).device) if is_tensor(arg) else arg.name

    return node.op, node.target, repr(fx.map_arg((node.args, node.kwargs), facts))


def _is_transpose(node: fx.Node) -> bool:
    is_permuted = node.target is aten.permute.default and [*node.args[1]] == [1, 0]
    is_swapped = node.target is aten.transpose.int and (node.args[1] - node.args[2]) % 2 == 1
    return (is_permuted or is_swapped or node.target is aten.t.default) and example(node).dim() == 2


def _operands(members: Members) -> Iterator[Members]:
    """Those that differ between the members."""
    given = (node.args[:1] if _is_transpose(node) else (*node.args, *node.kwargs.values()) for node in members)
    for column in zip(*given, strict=True):
        if is_tensor(column[0]) and len(set(column)) > 1:
            yield column


def _can_batch(members: Members) -> bool:
    first, result = members[0], example(members[0])
    if len({*map(_form, members)}) > 1 or any("recompute" in node.meta for node in members):
        return False
    if _is_transpose(first) or not is_elementwise(first):
        return _is_transpose(first)
    # A tensor with no dimensions takes part in type promotion only once it is stacked, and some ops take no other.
    scalars = [example(each[0]) for each in _operands(members) if not example(each[0]).dim()]
    is_promoted = any((x.dtype, x.device) != (result.dtype, result.device) for x in scalars)
    is_refused = bool(scalars) and first.target in (aten.masked_fill.Tensor, aten.fill.Tensor)
    return not (is_promoted or is_refused) and all(example(node).is_contiguous() for node in members)


class _Batcher:
    def __init__(self) -> None:
        self.stacks: dict[Members, fx.Node] = {}
        self.followed: dict[Members, bool] = {}
        self.replaced: list[tuple[fx.Node, fx.Node]] = []

    def _follows_batch(self, members: Members, depth: int = 0) -> bool:
        """True if pointwise ops and transposes lead to them from tensors that are stacked already."""
        if members not in self.stacks and members not in self.followed:
            operands = [*_operands(members)] if depth < MAX_DEPTH and _can_batch(members) else []
            self.followed[members] = any(self._follows_batch(each, depth + 1) for each in operands)
        return members in self.stacks or self.followed[members]

    def _is_opened(self, members: Members) -> bool:
        return self._follows_batch(members) or all(map(_is_transpose, members))

    def copied(self, products: Members) -> set[Members]:
        """What would have to be stacked for them."""
        found, pending, seen = set(), [*_operands(products)], set(self.stacks)
        while pending:
            if (members := pending.pop()) not in seen:
                seen.add(members)
                if self._is_opened(members):
                    pending += _operands(members)
                else:
                    found.add(members)
        return found

    def _stacked(self, members: Members, rank: int, anchor: fx.Node) -> fx.Node:
        """With the members along a new first dimension, before so many others."""
        if members not in self.stacks:
            if len(set(members)) == 1:
                stack = insert(anchor, aten.unsqueeze.default, members[0], 0)
                stack = insert(anchor, aten.expand.default, stack, [len(members), *[-1] * example(members[0]).dim()])
            elif not self._is_opened(members):
                stack = insert(anchor, aten.stack.default, list(members))
            elif _is_transpose(members[0]):
                stack = self._stacked(tuple(node.args[0] for node in members), 2, anchor)
                stack = insert(anchor, aten.transpose.int, stack, 1, 2)
            else:
                stack = self.batch(members, members[0].target, anchor)
            self.stacks[members] = stack
        stack = self.stacks[members]
        for late in with_sources([stack], lambda node: node > anchor):  # it was made for a batch that runs later
            anchor.prepend(late)
        while example(stack).dim() <= rank:
            stack = insert(anchor, aten.unsqueeze.default, stack, 1)
        return stack

    def batch(self, members: Members, op: object, anchor: fx.Node) -> fx.Node:
        """Later readers of each member get a copy of its part, which pointwise readers never make."""
        first = members[0]

        def operand(*column: object) -> object:
            is_broadcast = len({*map(id, column)}) == 1 and op is first.target
            if not is_tensor(column[0]) or is_broadcast:
                return column[0]
            return self._stacked(column, example(first).dim(), anchor)  # type: ignore[arg-type]

        args = [operand(*column) for column in zip(*(node.args for node in members), strict=True)]
        kwargs = {name: operand(*(node.kwargs[name] for node in members)) for name in first.kwargs}
        batch, parts = insert(anchor, op, *args, **kwargs), []
        for number, node in enumerate(members):
            part = insert(anchor, aten.select.int, batch, 0, number)
            parts.append(insert(anchor, aten.clone.default, part, memory_format=torch.contiguous_format))
            self.replaced.append((node, parts[-1]))
        self.stacks[tuple(parts)] = batch
        return batch

    def replace(self, products: Members, anchor: fx.Node) -> None:
        self.replaced.clear()
        self.stacks[products] = self.batch(products, _BATCHED[products[0].target], anchor)
        for old, new in self.replaced:
            old.replace_all_uses_with(new, lambda user: user >= anchor)
        self.followed.clear()


def _groups(graph: fx.Graph) -> list[Members]:
    """Products with as many others before them on their longest paths cannot depend on each other."""
    depth, groups, backward = dict[fx.Node, int](), defaultdict(list), following(tangents_of(graph))
    for node in graph.nodes:
        depth[node] = max((depth[source] for source in node.all_input_nodes), default=0) + (node.target in _BATCHED)
        if node.target in _BATCHED and "recompute" not in node.meta and example(node).is_floating_point():
            groups[depth[node], node in backward, _form(node)].append(node)
    return [tuple(groups[key]) for key in sorted(groups, key=lambda key: key[0]) if len(groups[key]) >= LEAST_MEMBERS]


def batch_products(graph: fx.Graph, launch_bytes: Callable[[torch.device], float]) -> None:
    """`launch_bytes` gives what a device could move in the time of one launch."""
    batcher, old = _Batcher(), list[fx.Node]()
    for products in _groups(graph):
        first = products[0]
        sides = [*map(hint, (*example(first).shape, example(first.args[-1]).shape[0]))]
        is_small = sides[0] * sides[1] * sides[2] <= MOST_MULTIPLIES and len(products) * bytes_of(first) <= MOST_BYTES
        if not is_small or min(sides) < THINNEST:
            continue
        saved = SAVED_LAUNCHES * (len(products) - 1) * launch_bytes(example(first).device)
        copied = sum(2 * bytes_of(node) for members in batcher.copied(products) for node in members)
        if saved > copied and (late := late_sources(products, products)) is not None:
            anchor = min(products)
            for node in late:
                anchor.prepend(node)
            batcher.replace(products, anchor)
            old += products
    for node in sorted(old, reverse=True):
        graph.erase_node(node)
