"""Finds what two steps of an unrolled loop have in common, and matches other steps against that."""

import heapq
import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from fusegen.capture.attention.calls import example_of, name_of
from fusegen.capture.recurrences.slices import Stride, cut_of, stride_between
from fusegen.torch_internals.operators import FakeTensor, tree_leaves

LEAST_STEPS = 8  # fewer fuse well as they are
MOST_NODES = 256  # in one step
_PROMOTING = "add sub mul div truediv maximum minimum".split()

Instance = dict[fx.Node, Any]  # for each node of the template: what one step has in its place


def leaves_of(node: fx.Node) -> tuple[str, list[Any]]:
    """How its arguments nest, and what is in them."""
    leaves: list[Any] = []
    return repr(fx.node.map_aggregate((node.args, node.kwargs), leaves.append)), leaves


def type_of(value: Any) -> Hashable:
    def of(leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            return type(leaf) is FakeTensor, leaf.dtype, leaf.device, repr(leaf.shape)
        return repr(leaf)

    return tuple(map(of, tree_leaves(example_of(value))))


def _callee(node: fx.Node) -> Hashable:
    """Each call of an autograd function has subgraphs of its own."""
    if node.op == "get_attr" and isinstance(
        body := getattr(node.graph.owning_module, node.target, None), fx.GraphModule
    ):
        numbers = {each: number for number, each in enumerate(body.graph.nodes)}
        calls = [
            (n.op, n.op == "placeholder" or _callee(n), fx.map_arg((n.args, n.kwargs), numbers.get)) for n in numbers
        ]
        return repr(calls)
    return node.target


def is_part(node: fx.Node) -> bool:
    """Of a tuple of results."""
    return node.target is operator.getitem and isinstance(example_of(node.args[0]), tuple | list)


@dataclass
class Template:
    """One step, as the nodes of one of its instances."""

    nodes: list[fx.Node] = field(default_factory=list)  # in the graph's order
    slices: dict[fx.Node, Stride] = field(default_factory=dict)
    # By the earlier step's value that the step reads: the node, the slice or the other carry that takes its place next.
    carries: dict[fx.Node, fx.Node] = field(default_factory=dict)
    others: dict[fx.Node, None] = field(default_factory=dict)  # what every step reads


class Matcher:
    """For a graph that does not change meanwhile."""

    def __init__(self, graph: fx.Graph, kinds: dict[fx.Node, Hashable]) -> None:
        self.position, self.kinds = {node: number for number, node in enumerate(graph.nodes)}, kinds
        cuts, places = {node: cut for node in graph.nodes if (cut := cut_of(node))}, defaultdict[fx.Node, set[str]](set)
        for cut in cuts.values():
            places[cut.base].add(repr(cut.entries))
        self.sliced = {node: cut for node, cut in cuts.items() if len(places[cut.base]) >= LEAST_STEPS}

    def kind(self, node: fx.Node) -> Hashable:
        """Equal for the nodes that may stand in one place in different steps."""
        if node not in self.kinds:
            self.kinds[node] = node.op, _callee(node), type_of(node)
        return self.kinds[node]

    def _source(self, node: fx.Node) -> fx.Node:
        """A slice or a part goes with what it is taken from, wherever it stands."""
        while node in self.sliced or is_part(node):
            node = self.sliced[node].base if node in self.sliced else node.args[0]
        return node

    def _own_nodes(self, later: fx.Node, earlier: fx.Node) -> set[fx.Node] | None:
        """What `later` needs and `earlier` does not. None if that has an input of the graph, as a layer's weight is."""
        is_shared, own = {later: False} | {earlier: True}, set[fx.Node]()
        heap = sorted((-self.position[node], node) for node in is_shared)
        while not all(is_shared[node] for _, node in heap):
            node = heapq.heappop(heap)[1]
            own.update([node] * (not is_shared[node]))
            is_rare = (
                each.op == "placeholder" and len(each.users) < LEAST_STEPS for each in (node, *node.all_input_nodes)
            )
            if len(is_shared) > 8 * MOST_NODES or (node in own and any(is_rare)):
                return None
            for source in map(self._source, node.all_input_nodes):
                if source not in is_shared:
                    heapq.heappush(heap, (-self.position[source], source))
                is_shared[source] = is_shared.get(source, False) or is_shared[node]
        return own

    def _pairs(self, node: fx.Node, other: Any) -> list[tuple[fx.Node, Any]] | None:
        """Each input of the node, with what the other has in its place. None unless they are the same call."""
        if not isinstance(other, fx.Node) or self.kind(node) != self.kind(other):
            return None
        (nesting, ours), (their_nesting, theirs) = leaves_of(node), leaves_of(other)
        literals = ((a, b) for a, b in zip(ours, theirs) if not isinstance(a, fx.Node))
        if nesting != their_nesting or any(type(a) is not type(b) or repr(a) != repr(b) for a, b in literals):
            return None
        return [(a, b) for a, b in zip(ours, theirs) if isinstance(a, fx.Node)]

    def template(self, later: fx.Node, earlier: fx.Node) -> Template | None:
        """Of the step that ends in `later`, if the one that ends in `earlier` is like it."""
        if later is earlier or (own := self._own_nodes(self._source(later), self._source(earlier))) is None:
            return None
        found, before, pending = Template(), Instance(), [(later, earlier)]
        for node, other in pending:
            if node in before or not isinstance(other, fx.Node):
                if before.get(node) is not other:
                    return None
                continue
            before[node], stride = other, stride_between(*map(self.sliced.get, (other, node)))
            if node is other:
                found.others[node] = None
            elif stride and self.kind(node) == self.kind(other):
                found.slices[node] = stride
            elif self._source(node) not in own and self._source(node) is not self._source(other):
                found.carries[node] = node
            elif (pairs := self._pairs(node, other)) is None or len(found.nodes) == MOST_NODES:
                return None
            else:
                found.nodes.append(node)
                pending += pairs
        after = {other: node for node, other in before.items() if node not in found.others}
        for carry in found.carries:
            source = after.get(carry) or _sibling(carry, after, found)
            if source is None or not isinstance(example_of(carry), Tensor):
                return None
            found.carries[carry] = source
        found.nodes.sort()
        return found

    def match(self, template: Template, roots: Mapping[fx.Node, Any], later: Instance | None) -> Instance | None:
        """The step in which those nodes of the template have these values. It comes just before `later`."""
        found, pending = Instance(), [*roots.items()]
        for node, other in pending:
            if node in found or node in template.others:
                if found.get(node, node) is not other:
                    return None
                continue
            found[node] = other
            if node in template.slices:
                is_alike = isinstance(other, fx.Node) and type_of(node) == type_of(other)
                if not is_alike or (
                    later and stride_between(*map(self.sliced.get, (other, later[node]))) != template.slices[node]
                ):
                    return None
            elif node not in template.carries:
                if (pairs := self._pairs(node, other)) is None:
                    return None
                pending += pairs
        is_whole = all(node in found for node in (*template.slices, *template.carries))
        return found if is_whole and all(_may_start(template, c, found[c]) for c in template.carries) else None


def _sibling(carry: fx.Node, after: Mapping[Any, fx.Node], template: Template) -> fx.Node | None:
    """The same part of this step's tuple, which nothing in the step itself reads. The last step may lack it."""
    if not is_part(carry) or (whole := after.get(carry.args[0])) not in template.nodes:
        return None
    assert whole
    part = next((user for user in whole.users if is_part(user) and user.args[1] == carry.args[1]), None)
    if part is None:
        with whole.graph.inserting_after(whole):
            part = whole.graph.call_function(operator.getitem, (whole, carry.args[1]))
        part.meta = whole.meta | {"example_value": example_of(whole)[carry.args[1]]}
    template.nodes.append(part)
    return part


def _may_start(template: Template, carry: fx.Node, start: Any) -> bool:
    """A start of a smaller type or shape will do, if each op that reads it first converts it to the carry's own."""
    if isinstance(start, fx.Node) and type_of(start) == type_of(carry):
        return True
    like, given = example_of(carry), example_of(start)
    users = [user for user in carry.users if user in template.nodes]
    is_promoted = all(name_of(user) in _PROMOTING and type_of(user) == type_of(carry) for user in users)
    if type(given) is FakeTensor:
        is_exact = given.dtype is like.dtype or (
            given.is_floating_point() and given.element_size() < like.element_size()
        )
        is_exact &= given.device == like.device
    else:
        is_exact = type(start) in (int, float) and repr(start) in ("0", "1", "0.0", "1.0")
    is_exact &= all(type(extent) is int for extent in like.shape)
    return is_promoted and is_exact and like.is_floating_point() and carry not in template.carries.values()
