"""What in Dynamo's graph may keep a loop's work from moving to one place: writes in place, and changes of mode."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx

from fusegen.capture.attention.calls import example_of, name_of
from fusegen.capture.recurrences.steps import Unrolled
from fusegen.torch_internals.operators import FakeTensor, tree_leaves
from fusegen.torch_internals.tensors import is_overwritten, storage_id_of

_IN_PLACE = re.compile(
    r".*[^_]_|(__)?(setitem|setattr|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift|matmul))(__)?"
)
# These write to arguments other than their first, or change what autograd does with one.
_TOUCH_ALL = re.compile(r"_foreach.*_|_fused.*_|.*(batch|instance)_norm.*|rrelu.*|register_.*hook|retain_grad|backward")


def memory_of(nodes: Iterable[Any]) -> set[int]:
    examples = tree_leaves([example_of(node) for node in nodes])
    return {storage_id_of(each) for each in examples if type(each) is FakeTensor and not each.is_sparse}


def is_view(node: fx.Node) -> bool:
    """Also of the part of a tuple."""
    source = node.args[0] if name_of(node) == "getitem" and isinstance(example_of(node.args[0]), tuple | list) else node
    return not memory_of([node]).isdisjoint(memory_of(source.all_input_nodes))


def written_by(node: fx.Node) -> list[Any]:
    """The arguments that it may write to. Of a function that is not torch's own, all that anything writes to."""
    name = name_of(node)
    if _TOUCH_ALL.fullmatch(name):
        return node.all_input_nodes
    if _IN_PLACE.fullmatch(name) and name not in ("and_", "or_", "not_", "is_"):
        return tree_leaves(node.args[:1]) if any(memory_of(tree_leaves(node.args[:1]))) else []
    is_plain = (
        name and node.kwargs.get("out") is None and not (is_view(node) and True in (*node.args, *node.kwargs.values()))
    )
    is_plain = is_plain and not (name.startswith("embedding") and node.args[3:4] != (None,)) and "apply" not in name
    return [] if is_plain else [each for each in node.all_input_nodes if is_overwritten(example_of(each))]


def has_effects(node: fx.Node) -> bool:
    return node.op.startswith("call") and (example_of(node) is None or not name_of(node) or bool(written_by(node)))


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while first is not last.next:
        yield first
        first = first.next


def check_unwritten(read: Iterable[Any], first: fx.Node, last: fx.Node) -> None:
    memory = memory_of(read)
    if any(not memory.isdisjoint(memory_of(written_by(node))) for node in between(first, last)):
        raise Unrolled("a tensor that it works on is updated in place, or given a hook")


def check_one_mode(first: fx.Node, last: fx.Node) -> None:
    """A call with no result and no tensor sets something, such as autocast or the mode of autograd."""
    calls = (node for node in between(first, last) if node.op == "call_function" and example_of(node) is None)
    if any(all(example_of(each) is None for each in node.all_input_nodes) for node in calls):
        raise Unrolled("autocast or the mode of autograd changes inside it")


def live_nodes(graph: fx.Graph) -> set[fx.Node]:
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or not live.isdisjoint(node.users) or has_effects(node):
            live.add(node)
    return live
