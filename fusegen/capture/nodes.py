"""Reads the examples of a traced graph, and adds nodes to it."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusegen.ir.sizes import Size, canon, symbols_in
from fusegen.torch_internals.operators import FloorDiv, OpOverload, base_name, detect_fake_mode

aten = torch.ops.aten

IsGpu = Callable[[torch.device], bool]  # true also for a CPU whose tensors stand in for a named GPU's
Add = Callable[..., fx.Node]  # adds a call of an op to a graph

_ARITHMETIC = {sympy.Add: operator.add, sympy.Mul: operator.mul, sympy.Pow: operator.pow, FloorDiv: operator.floordiv}
_COPIES = (
    aten._to_copy.default,
    aten.clone.default,
    aten.masked_fill.Scalar,
    aten.masked_fill.Tensor,
    aten.rsub.Scalar,
)
_UNTAGGED = ("zeros_like", "ones_like", "full_like", "gelu", "gelu_backward", "silu_backward", "softplus_backward")
_INHERITED = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id", "seq_nr")


def example(node: fx.Node) -> Any:
    return node.meta["val"]


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.args[0]
    return node


def is_pure(node: fx.Node) -> bool:
    """True if it may be moved, repeated or dropped."""
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims", "fusegen")
    is_plain = is_aten and torch.Tag.nondeterministic_seeded not in node.target.tags and not node.is_impure()
    return (is_plain or node.target is operator.getitem) and not node.meta.get("unbacked_bindings")


def is_tensor(arg: object) -> bool:
    return isinstance(arg, fx.Node) and isinstance(arg.meta.get("val"), torch.Tensor)


def is_elementwise(node: fx.Node) -> bool:
    """Its tensors broadcast, and each element of its one result needs only those at its place."""
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in _COPIES
    is_tagged = is_tagged or base_name(node.target) in _UNTAGGED
    return is_tagged and is_tensor(node) and is_pure(node)


def bytes_of(node: fx.Node) -> int:
    """At the example's sizes. 0 unless it is a tensor."""
    return hint(example(node).numel()) * example(node).element_size() if is_tensor(node) else 0


def contiguous(add: Add, x: Any) -> Any:
    """A copy, unless it is so already or is a number."""
    is_so = not isinstance(x, fx.Node) or example(x).is_contiguous()
    return x if is_so else add(torch.ops.aten.clone.default, x, memory_format=torch.contiguous_format)


def shape_of(node: fx.Node) -> tuple[Size, ...]:
    """Of its first result."""
    tensor = example(node) if isinstance(example(node), torch.Tensor) else example(node)[0]
    return tuple(size if isinstance(size, int) else canon(size.node.expr) for size in tensor.shape)


def readers_of(node: fx.Node) -> list[fx.Node]:
    """Its users, looking through views."""
    found, pending = [], list(node.users)
    while pending:
        if is_view(user := pending.pop()):
            pending += user.users
        else:
            found.append(user)
    return found


def with_sources(nodes: Iterable[fx.Node], admits: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The nodes and all that they are computed from, in the graph's order. The search stops at any not admitted."""
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found and admits(node):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def following(sources: Sequence[fx.Node]) -> set[fx.Node]:
    """Those nodes, and all that are computed from them."""
    found = set(sources)
    for node in sources[0].graph.nodes if sources else ():
        found.update([node] * (not found.isdisjoint(node.all_input_nodes)))
    return found


def late_sources(needed: Sequence[fx.Node], results: Sequence[fx.Node]) -> list[fx.Node] | None:
    """What must move ahead of the first result, for all the needed nodes to be computed there.

    None if that cannot be done, as where one needs something that follows from a result.
    """
    inside, first = set(needed), min(results)
    read = (source for node in needed for source in node.all_input_nodes if source not in inside)
    late = with_sources(read, lambda node: node >= first)
    can_move = all(is_pure(node) or node.op == "get_attr" or isinstance(example(node), torch.SymInt) for node in late)
    return late if can_move and set(results).isdisjoint(late) else None


def hint(size: int | torch.SymInt) -> int:
    """The example's value, or 0 if it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 0


def may_be_one(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint == 1


def extents(tensor: torch.Tensor) -> list[int | torch.SymInt]:
    """Its shape, with a plain 1 wherever it broadcasts. A formula such as `n // 2` may be guarded to equal 1."""
    return [1 if may_be_one(n) and statically_known_true(n == 1) else n for n in tensor.shape]


def insert(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A call, placed ahead of the node that it helps to replace, with its example result worked out."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, args, kwargs, base_name(target) or None)
    node.meta.update({key: before.meta[key] for key in _INHERITED if key in before.meta})
    examples, keywords = fx.map_arg((args, kwargs), example)
    with detect_fake_mode([before.meta.get("val"), *map(example, (*node.all_input_nodes, *before.all_input_nodes))]):
        node.meta["val"] = target(*examples, **keywords)
    return node


def _symbol_sources(graph: fx.Graph) -> dict[Size, tuple[fx.Node, int | None]]:
    """For each symbol: the input that it is, or an input and the dimension whose size it is."""
    found: dict[Size, tuple[fx.Node, int | None]] = {}
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(value := node.meta.get("val"), torch.SymInt):
            found[value.node.expr] = node, None
        elif isinstance(value, torch.Tensor) and not node.name.startswith("tangents"):
            found = {size: (node, dim) for dim, size in enumerate(shape_of(node)) if type(size) is not int} | found
    return found


def can_spell(graph: fx.Graph, sizes: Iterable[Size]) -> bool:
    """Whether `insert_with_sizes` takes them."""
    symbolic = [size for size in sizes if type(size) is not int]
    parts = (part for size in symbolic for part in sympy.preorder_traversal(size))
    is_arithmetic = all(part.is_Symbol or part.is_Integer or part.func in _ARITHMETIC for part in parts)
    return not symbolic or (is_arithmetic and symbols_in(symbolic) <= _symbol_sources(graph).keys())


def insert_with_sizes(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """As `insert`. Symbolic sizes among the arguments are worked out from the graph's inputs."""

    def spelled(arg: Any) -> Any:
        if not isinstance(arg, sympy.Expr) or arg.is_Integer:
            return int(arg) if isinstance(arg, sympy.Expr) else arg
        if arg.is_Symbol:
            source, dim = _symbol_sources(before.graph)[arg]
            return source if dim is None else insert(before, aten.sym_size.int, source, dim)
        return functools.reduce(functools.partial(insert, before, _ARITHMETIC[arg.func]), map(spelled, arg.args))

    return insert(before, target, *fx.node.map_aggregate(args, spelled), **kwargs)
