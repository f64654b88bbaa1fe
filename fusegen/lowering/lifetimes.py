"""Liveness and alias analysis of a functional graph, which finds the updates that may run in place."""

import operator
from typing import Any, NamedTuple

from torch import fx

from fusegen.capture.effects import effects_of, shares_memory
from fusegen.lowering.nodes import SYMBOLIC, example_of, is_mutating_region, op_name, results_of, spec_of, to_sympy
from fusegen.lowering.registry import LOWERINGS, aten
from fusegen.torch_internals.aot_autograd import input_views
from fusegen.torch_internals.operators import OpOverload, schema_of

# Each scatter op, with the view op that it inverts and the default arguments of both.
_PUTS_BACK = {
    aten.select_scatter.default: (aten.select.int, ()),
    aten.slice_scatter.default: (aten.slice.Tensor, (0, None, None, 1)),
}
_UPDATES = {
    *_PUTS_BACK,
    *(op.default for op in (aten.index_put, aten.index_copy, aten.index_add, aten.scatter_add)),
    aten.scatter.src,
    aten.scatter.value,
}
_RESHAPES = {aten.view.default, aten.alias.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims}


class Nested(NamedTuple):
    """An update of a view, as in `cache[layer][:, position] = key`."""

    old: fx.Node  # the whole tensor before it
    update: fx.Node
    links: tuple[fx.Node, ...]  # these put the updated view back, level by level; the last is the new whole


def _plain(arg: Any) -> Any:
    return to_sympy(example_of(arg)) if isinstance(arg, fx.Node) and isinstance(example_of(arg), SYMBOLIC) else arg


def _same(a: Any, b: Any) -> bool:
    """Whether two arguments are equal, or are equal views of one tensor."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, fx.Node) and isinstance(b, fx.Node) and a is not b and shares_memory(a):
        return a.target is b.target and a.kwargs == b.kwargs and _same(a.args, b.args)
    return bool(_plain(a) == _plain(b))


def _undoes(link: fx.Node, view: fx.Node) -> bool:
    """Whether `link` turns a changed `view` into a changed version of the tensor that the view was taken from."""
    if link.kwargs or view.kwargs:
        return False
    if link.target in _PUTS_BACK:
        taker, defaults = _PUTS_BACK[link.target]
        put, taken = ((*args, *defaults[len(args) :]) for args in (link.args[2:], view.args[1:]))
        return view.target is taker and _same(put, taken) and _same(link.args[0], view.args[0])
    if link.target in _RESHAPES:
        return view.target in _RESHAPES and spec_of(example_of(link)).shape == spec_of(example_of(view.args[0])).shape
    if link.target is not view.target:
        return False
    if link.target is aten.permute.default:
        rank = len(view.args[1])
        return [view.args[1][dim] % rank for dim in link.args[1]] == list(range(rank))
    return link.target in (aten.t.default, aten.transpose.int) and link.args[1:] == view.args[1:]


def _nested(update: fx.Node) -> Nested | None:
    old, new, links = update.args[0], update, []
    while shares_memory(old):
        link, *others = new.users or [new]
        if others or link is new or not _undoes(link, old) or link.args[link.target in _PUTS_BACK] is not new:
            return None
        old, new = old.args[0], link
        links.append(link)
    same_layout = spec_of(example_of(old))[:3] == spec_of(example_of(new))[:3]
    return Nested(old, update, tuple(links)) if links and same_layout else None


def overwritten_arguments(node: fx.Node) -> dict[Any, fx.Node]:
    """For the functional form of a mutating custom op, Triton kernel or region: which result updates which argument."""
    name = op_name(node.target)
    if name == "triton_kernel_wrapper_functional":
        return {key: node.kwargs["kwargs"][key] for key in node.kwargs["tensors_to_clone"]}
    if name == "auto_functionalized_v2" and isinstance(node.args[0], OpOverload):
        return dict(enumerate(node.kwargs.get("_all_bases", ()), max(len(schema_of(node.args[0]).returns), 1)))
    if is_mutating_region(node):
        bases = node.kwargs["_all_bases"]
        return dict(enumerate(bases, len(example_of(node)) - len(bases)))
    return {}


class Lifetimes:
    """Which node owns the memory under each node, and which node is the last to need it."""

    def __init__(self, graph: fx.Graph) -> None:
        self.owner: dict[fx.Node, fx.Node] = {}
        self.last_user: dict[fx.Node, fx.Node] = {}
        self.written_back: dict[fx.Node, fx.Node] = {}  # input -> the node that is finally copied over it
        self.nested: dict[fx.Node, Nested] = {}  # by the update, and by each of its links
        self.escaping: set[fx.Node] = set()  # their memory is handed to the caller
        self.held: set[fx.Node] = set()  # a call may still be reading their memory after it has returned
        self._chains: dict[fx.Node, set[fx.Node]] = {}
        for node in graph.nodes:
            if node.target in _UPDATES and node not in self.nested and (nested := _nested(node)):
                self.nested |= dict.fromkeys((node, *nested.links), nested)
            is_link = node in self.nested and self.nested[node].update is not node
            self.owner[node] = self.owner[node.args[0]] if shares_memory(node) and not is_link else node
            if not is_link:  # a link reads only what its update has left as it was
                self.last_user |= {self.owner[source]: node for source in self._needs(node)}
            if node.target not in LOWERINGS and node.op == "call_function" and effects_of(node).holds_inputs:
                self.held.update(self.owner[source] for source in node.all_input_nodes)

    def _needs(self, node: fx.Node) -> list[fx.Node]:
        if node.op == "output":
            remade = input_views(node)
            results = [(n, result) for n, result in enumerate(results_of(node)) if isinstance(result, fx.Node)]
            self.escaping = {self.owner[result] for position, result in results if position not in remade}
            return [result for _, result in results if self._is_handed_over(result)]
        if node.target is aten.copy_.default and node.args[0].op == "placeholder":
            self.written_back[node.args[0]] = node.args[1]
            return [node.args[1]]
        asks_size = isinstance(example_of(node), SYMBOLIC) and "sym_" in op_name(node.target)
        return [] if shares_memory(node) or asks_size else node.all_input_nodes

    def _is_handed_over(self, result: fx.Node) -> bool:
        """An output that is an input, or a view of it, shows the input's final contents."""
        while shares_memory(result):
            if result.target is aten.copy_.default:
                return False
            result = result.args[0]
        return True

    def is_last_use(self, owner: fx.Node, node: fx.Node) -> bool:
        """Whether `node` may overwrite the owner's memory: nothing later needs it, and only one argument lies there."""
        mentions: list[fx.Node] = []
        fx.map_arg((node.args, node.kwargs), mentions.append)
        alone = sum(self.owner[mention] is owner for mention in mentions) == 1
        return alone and owner not in self.held and self.last_user.get(owner) is node

    def _step_back(self, new: fx.Node) -> tuple[Any, fx.Node]:
        """What `new` may be an update of, and the node that makes the update."""
        if new in self.nested:
            return self.nested[new].old, self.nested[new].update
        if new.target is operator.getitem:
            return overwritten_arguments(new.args[0]).get(new.args[1]), new.args[0]
        return new.args[0] if new.args else None, new

    def ends_up_in(self, owner: fx.Node, given: fx.Node) -> bool:
        """Whether the input is going to be overwritten anyway, by updates of what `owner` holds."""
        if given not in self._chains:
            chain = self._chains[given] = set()
            new = self.written_back.get(given)
            while new is not None and self.owner[new] not in self.escaping:
                old, update = self._step_back(new)
                new = old if isinstance(old, fx.Node) and self.last_user.get(old) is update else None
                chain.add(new)
        return owner in self._chains[given]
