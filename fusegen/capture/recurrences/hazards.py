"""What in Dynamo's graph may keep a loop's work from moving to one place: writes in place, and changes of mode."""

import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import fx

from fusegen.capture.attention.calls import example_of, is_plain_tensor, name_of
from fusegen.capture.attention.ops import order_of
from fusegen.capture.recurrences.steps import Unrolled
from fusegen.torch_internals.operators import FakeTensor, tree_leaves
from fusegen.torch_internals.tensors import is_overwritten, storage_id_of

_IN_PLACE = re.compile(
    r".*[^_]_|(__)?(setitem|setattr|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift|matmul))(__)?"
)
# These write to arguments other than their first.
_TOUCH_ALL = re.compile(r"_foreach.*_|_fused.*_|.*(batch|instance)_norm.*|rrelu.*")
# These change what autograd does with a tensor, or change an example's shape for its earlier readers too.
_REWRITE_HISTORY = re.compile(
    r"register_.*hook|retain_grad|backward|grad|(t|transpose|swap.*|(un)?squeeze|as_strided|resize.*|set|detach|requires_grad)_"
)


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
        targets = tree_leaves(node.args[:1]) or node.all_input_nodes
        return targets if memory_of(targets) else []
    is_in_place = is_view(node) and any(arg is True for arg in (*node.args, *node.kwargs.values()))  # `inplace=True`
    may_renormalise = name.startswith("embedding") and node.args[3:4] != (None,)
    is_plain = name and "apply" not in name and node.kwargs.get("out") is None and not (is_in_place or may_renormalise)
    return [] if is_plain else [each for each in node.all_input_nodes if is_overwritten(example_of(each))]


def rewrites_history(node: fx.Node) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return bool(_REWRITE_HISTORY.fullmatch(name.partition(".")[0]))


def has_own_gradient(node: fx.Node) -> bool:
    """That of an autograd function need not be linear, as when it clips. So the call must not be repeated."""
    return name_of(node) == "autograd_function_apply"


def has_effects(node: fx.Node) -> bool:
    return node.op.startswith("call") and (example_of(node) is None or not name_of(node) or bool(written_by(node)))


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while first is not last.next:
        yield first
        first = first.next


def check_unwritten(read: Iterable[Any], first: fx.Node, last: fx.Node) -> None:
    memory = memory_of(read)
    if any(not memory.isdisjoint(memory_of(written_by(node))) for node in between(first, last)):
        raise Unrolled("a tensor that it works on is updated in place")


def may_stand_for(value: fx.Node, copy: fx.Node) -> bool:
    """True if nothing that reads the copy could tell the two apart."""
    ours, theirs = example_of(value), example_of(copy)
    facts = {(x.dtype, x.device, repr(x.shape), x.requires_grad, *order_of(x)) for x in (ours, theirs)}
    only_read = all(is_plain_tensor(user) and not (is_view(user) or written_by(user)) for user in copy.users)
    return len(facts) == 1 and only_read and not is_overwritten(ours)


def check_one_mode(first: fx.Node, last: fx.Node, ignored: Container[Any] = ()) -> None:
    """A call with no result and no tensor sets something, such as autocast or the mode of autograd."""
    calls = (node for node in between(first, last) if node.op == "call_function" and example_of(node) is None)
    if any(n.target not in ignored and all(example_of(each) is None for each in n.all_input_nodes) for n in calls):
        raise Unrolled("autocast or the mode of autograd changes inside it")


def live_nodes(graph: fx.Graph) -> set[fx.Node]:
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or not live.isdisjoint(node.users) or has_effects(node):
            live.add(node)
    return live
