"""Joins small collectives of one group, each of which would spend most of its time on latency.

All ranks must form the same buckets. So they follow only from the collectives' order, from their own static sizes,
and from which of them needs which: never from the sizes of other tensors, or from a predicted time.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import fx

from fusegen.capture.effects import effects_of
from fusegen.capture.nodes import example, insert
from fusegen.ir.effects import Effects

aten = torch.ops.aten

SMALL_BYTES, BUCKET_BYTES = 2**21, 2**24  # of a member, and of a bucket, as all the ranks' parts together
_REDUCE, _GATHER, _SCATTER = (
    f"_c10d_functional.{name}.default" for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
)


def _effects(node: fx.Node) -> Effects | None:
    return effects_of(node) if node.op == "call_function" and hasattr(node.target, "namespace") else None


def _bytes(start: fx.Node) -> int:
    return max(example(node).numel() for node in (start, start.args[0])) * example(start).itemsize


def _kind(start: fx.Node) -> Hashable | None:
    """Equal for those that can share a bucket."""
    if str(start.target) not in (_REDUCE, _GATHER, _SCATTER) or start.kwargs or len(start.users) != 1:
        return None
    sent, is_waited = example(start.args[0]), effects_of(next(iter(start.users))).is_wait
    is_small = all(type(size) is int for size in sent.shape) and 0 < _bytes(start) <= SMALL_BYTES
    is_plain = sent.layout is torch.strided and (sent.dim() > 0 or str(start.target) == _REDUCE)
    return (start.target, start.args[1:], sent.dtype, sent.device) if is_waited and is_small and is_plain else None


def _buckets(graph: fx.Graph) -> list[list[fx.Node]]:
    """Gathers move up to their first member, and reductions down to their last. None passes a collective that it
    needs or that needs it, or an op with effects."""
    numbers: dict[fx.Node, int] = {}  # of the collectives
    needed: dict[fx.Node, int] = {}  # a bit for each collective
    buckets: list[list[fx.Node]] = []
    still_open: dict[Hashable, list[fx.Node]] = {}
    for node in graph.nodes:
        needed[node] = 0
        for source in node.all_input_nodes:
            needed[node] |= needed[source]
        effects = _effects(node)
        if effects and effects.holds_inputs:
            kind, before = _kind(node), needed[node]
            for key, bucket in list(still_open.items()):
                if str(bucket[0].target) == _GATHER:
                    is_blocked = key == kind and before >> numbers[bucket[0]] != 0
                else:
                    is_blocked = any(before >> numbers[member] & 1 for member in bucket)
                if is_blocked or (key == kind and sum(map(_bytes, (*bucket, node))) > BUCKET_BYTES):
                    del still_open[key]
            numbers[node] = len(numbers)
            needed[node] |= 1 << numbers[node]
            if kind is not None:
                (bucket := still_open.setdefault(kind, [])).append(node)
                buckets += [bucket] * (len(bucket) == 2)
        elif effects and (
            (effects.is_opaque and not effects.is_wait) or effects.writes or effects.draws or effects.is_fence
        ):
            still_open.clear()
    return buckets


def _between(
    ends: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]], span: Sequence[fx.Node]
) -> list[fx.Node]:
    """Those of the span that can be reached from the ends, in order."""
    inside, found, pending = set(span), set[fx.Node](), list(ends)
    while pending:
        new = [node for node in neighbours(pending.pop()) if node in inside and node not in found]
        found.update(new)
        pending += new
    return [node for node in span if node in found]


def _gather_members(bucket: Sequence[fx.Node]) -> fx.Node:
    """Moves nodes so that all the members can start at one place, and gives the member that stands there."""
    first, last = bucket[0], bucket[-1]
    span = list(
        itertools.takewhile(
            lambda node: node is not last, itertools.dropwhile(lambda node: node is not first, first.graph.nodes)
        )
    )
    if str(first.target) == _GATHER:
        for node in _between(bucket[1:], lambda node: node.all_input_nodes, span):
            first.prepend(node)
        return first
    for node in reversed(_between(bucket[:-1], lambda node: node.users, span)):
        last.append(node)
    return last


def _join(bucket: Sequence[fx.Node]) -> None:
    """A bucket has a row for each rank's part, in which the members lie side by side."""
    place, name = _gather_members(bucket), str(bucket[0].target)
    sent_rows, rows = place.args[2] if name == _SCATTER else 1, place.args[1] if name == _GATHER else 1

    def reshaped(node: fx.Node, shape: Sequence[int], before: fx.Node) -> fx.Node:
        copy = insert(before, aten.clone.default, node, memory_format=torch.contiguous_format)
        return insert(before, aten.view.default, copy, list(shape))

    parts = [reshaped(member.args[0], [sent_rows, -1], place) for member in bucket]
    sent = insert(place, aten.view.default, insert(place, aten.cat.default, parts, 1), [-1])
    waits = [next(iter(member.users)) for member in bucket]
    received = insert(place, waits[0].target, insert(place, place.target, sent, *place.args[1:]))
    received, start = insert(place, aten.view.default, received, [rows, -1]), 0
    for wait, part in zip(waits, parts, strict=True):
        like, stop = example(wait), start + example(part).shape[1]
        piece = reshaped(insert(wait, aten.slice.Tensor, received, 1, start, stop), like.shape, wait)
        if not like.is_contiguous():
            settings = {"dtype": like.dtype, "device": like.device}
            piece = insert(
                wait,
                aten.copy.default,
                insert(wait, aten.empty_strided.default, like.shape, like.stride(), **settings),
                piece,
            )
        wait.replace_all_uses_with(piece)
        start = stop
    for node in (*waits, *bucket):
        node.graph.erase_node(node)


def bucket_collectives(graph: fx.Graph) -> None:
    """A join moves nodes, so the buckets are found anew after each."""
    if not any("c10d" in getattr(node.target, "namespace", "") for node in graph.nodes):
        return
    while buckets := _buckets(graph):
        _join(buckets[0])
