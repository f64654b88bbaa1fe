"""Finds all that is computed row by row from a wide product."""

import heapq
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from fusegen.capture.nodes import (
    Add,
    can_spell,
    example,
    hint,
    insert_with_sizes,
    is_pure,
    is_view,
    shape_of,
    with_sources,
)
from fusegen.capture.passes.chunks.rows import PRODUCTS, Rows, Step, step_of
from fusegen.capture.passes.chunks.spellings import spelled_out

WIDE_SHARE = 4  # a tensor is wide if it has at least the product's elements over this


def elements(node: fx.Node) -> int:
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    return hint(value.numel()) if isinstance(value, torch.Tensor) else 0


def is_product(node: fx.Node) -> bool:
    return node.target in PRODUCTS and all(example(bias).dim() <= 1 for bias in node.args[:-2])


class Edits:
    """Changes to a graph that can be taken back. A node that is replaced stays, unread, until the end."""

    def __init__(self) -> None:
        self.added: list[fx.Node] = []
        self.replaced: dict[fx.Node, list[tuple[fx.Node, Any, Any]]] = {}  # with its readers' former arguments

    def before(self, anchor: fx.Node) -> Add:
        def add(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
            self.added.append(insert_with_sizes(anchor, op, *args, **kwargs))
            return self.added[-1]

        return add

    def replace(self, old: fx.Node, new: fx.Node | Sequence[fx.Node]) -> None:
        self.replaced[old] = [(user, user.args, user.kwargs) for user in old.users]
        if isinstance(new, fx.Node):
            old.replace_all_uses_with(new)
        for item in () if isinstance(new, fx.Node) else list(old.users):
            self.replace(item, new[item.args[1]])

    def undo(self) -> None:
        for readers in reversed(self.replaced.values()):
            for user, args, kwargs in readers:
                user.args, user.kwargs = args, kwargs
        self.replaced.clear()
        self.finish(())

    def finish(self, others: Iterable[fx.Node]) -> None:
        for node in sorted({*self.added, *self.replaced, *others}, reverse=True):
            if not node.users:
                node.graph.erase_node(node)


class Region:
    def __init__(self, product: fx.Node, edits: Edits) -> None:
        self.products, self.edits, self.least = [product], edits, elements(product) // WIDE_SHARE
        while others := self._sweep():
            self.products += others

    def _sweep(self) -> list[fx.Node]:
        """Gives further products that it meets, such as a teacher's."""
        whole = Rows((0,), shape_of(self.products[0])[:1])
        self.rows, self.wide = dict.fromkeys(self.products, whole), set(self.products)
        self.steps = dict.fromkeys(self.products, Step(whole, whole))
        self.rim: list[fx.Node] = []  # narrow results of wide tensors
        self.escapes: list[tuple[fx.Node, fx.Node]] = []  # wide tensors, each with a reader that needs it whole
        pending, seen = sorted(user for product in self.products for user in product.users), set(self.products)
        while pending:
            node = heapq.heappop(pending)
            if node not in seen and node not in self.edits.replaced and any(map(self.rows.get, node.all_input_nodes)):
                seen.add(node)
                for later in self._visit(node):
                    heapq.heappush(pending, later)
        read = (source for node in self.wide for source in node.all_input_nodes if node not in self.products)
        outside = with_sources(read, lambda node: self._is_outside(node) and not is_product(node))
        found = {
            source for node in (*outside, *self.wide) for source in node.all_input_nodes if node not in self.products
        }
        return sorted(n for n in found if self._is_outside(n) and is_product(n) and shape_of(n)[:1] == whole.sizes)

    def _is_outside(self, node: fx.Node) -> bool:
        return elements(node) >= self.least and node not in self.rows

    def _visit(self, node: fx.Node) -> Sequence[fx.Node]:
        """Gives the nodes to visit next."""
        wide = [source for source in node.all_input_nodes if source in self.wide]
        is_sized = elements(node) and can_spell(node.graph, shape_of(node))
        step = step_of(node, self.rows) if is_sized else None
        count, rows = len(self.edits.added), next(filter(None, map(self.rows.get, wide or node.all_input_nodes)))
        may_spell = is_sized and is_pure(node) and not node.meta.get("is_spelled")
        if may_spell and (new := spelled_out(self.edits.before(node), node, rows, self.wide, bool(step))):
            self.edits.replace(node, new)
            return self.edits.added[count:]
        is_wide = elements(node) >= self.least and bool(step and step.made) and node.target not in PRODUCTS
        if step and wide and not is_wide:
            results = example(node) if isinstance(example(node), tuple | list) else [example(node)]
            is_own = node.target is not operator.getitem and not is_view(node)
            step = step if is_own and all(result.is_contiguous() for result in results) else None
            self.rim += [node] * bool(step)
        if not step:
            self.escapes += [(source, node) for source in wide]
            return ()
        self.steps[node] = step
        if not step.made or node.target in PRODUCTS:
            return ()
        self.rows[node] = step.made
        self.wide.update([node] * is_wide)
        return list(node.users)

    def needed(self, rim: Collection[fx.Node], whole: Collection[fx.Node]) -> list[fx.Node]:
        """What each chunk computes for these results. The `whole` nodes are read instead."""
        inside = with_sources(
            (source for node in rim for source in node.all_input_nodes), lambda n: n in self.rows and n not in whole
        )
        return sorted({*inside, *rim})
