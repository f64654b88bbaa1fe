"""Runs a linear layer and the cross entropy after it in chunks of rows, so that the logits never exist all at once.

The forward pass forms each chunk's gradients while its logits are live, as if the loss's own gradient were 1. The
backward pass only scales them. So no product is computed twice.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusegen.capture.nodes import IsGpu, example, hint, insert, is_view, with_sources
from fusegen.capture.own_ops import own

aten = torch.ops.aten

Add = Callable[..., fx.Node]  # adds a node

# Each chunk rounds the weight's gradient once more. With this many, its error is still under twice eager's.
MAX_CHUNKS = 5
LEAST_ROWS = 1024  # of a chunk, for its products to hide the traffic of adding to that gradient
LEAST_BYTES = 2**27  # of a chunk's logits
ROW_TILE = 128

_NONE, _MEAN = 0, 1
# These share float32's range. In float16, gradients could overflow or vanish before a loss scale has reached them.
_DTYPES = (torch.bfloat16, torch.float32)
_LARGEST = torch.finfo(torch.float32).max
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_LOSS, _LOSS_GRAD = aten.nll_loss_forward.default, aten.nll_loss_backward.default
_RESHAPES = {op.default for op in (aten.view, aten._unsafe_view, aten.alias, aten.detach, aten.clone)}
_ELEMENTWISE = {aten._to_copy.default}
# Ops that work along one dimension, with the position of that argument.
_ALONG = {own.softmax_stats.default: 1, aten._log_softmax_backward_data.default: 2, aten.slice.Tensor: 1}
# Ops that are linear in their first argument.
_LINEAR = {*_RESHAPES, *_ELEMENTWISE, *_ALONG, aten.constant_pad_nd.default, aten.t.default, aten.neg.default}
_SCALINGS = {aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar}
_LINEAR |= {*_SCALINGS, aten.tanh_backward.default}
_LINEAR -= {own.softmax_stats.default}


def _keeps_range(node: fx.Node) -> bool:
    value = example(node)
    return not isinstance(value, torch.Tensor) or value.dtype in (*_DTYPES, torch.bool)


class _Region:
    """All that is computed from the logits, as far as it keeps their rows apart."""

    def __init__(self, product: fx.Node, loss: fx.Node) -> None:
        self.product, self.loss = product, loss
        self.nodes: dict[fx.Node, None] = {product: None}
        self.gradients: set[fx.Node] = set()  # those that are linear in the loss's gradient
        self.exits: list[fx.Node] = []  # the products and sums that take gradients out
        self.loss_grads: list[fx.Node] = []
        self.earlier: set[fx.Node] = set()  # than the loss

    def _is_shared_by_rows(self, node: fx.Node) -> bool:
        value = example(node)
        return node in self.earlier and (not isinstance(value, torch.Tensor) or value.dim() <= 1)

    def _keeps_rows_apart(self, node: fx.Node) -> bool:
        first, op = node.args[0], node.target
        if op is operator.getitem or op is aten.t.default:
            return True
        if op in _RESHAPES:
            return example(node).dim() > 1 and str(example(node).shape[-1]) == str(example(first).shape[-1])
        if op in _ALONG:
            return (node.args[_ALONG[op]] + 1) % example(first).dim() == 0
        if op is aten.constant_pad_nd.default:  # only a gradient's, at the end, so that each class keeps its column
            return first in self.gradients and not any((node.args[1][0], *node.args[1][2:], *node.args[2:]))
        is_pointwise = op in _ELEMENTWISE or torch.Tag.pointwise in getattr(op, "tags", ())
        ranks = {example(source).dim() for source in node.all_input_nodes if source in self.nodes}
        return is_pointwise and len(ranks) == 1 and example(node).device == example(self.product).device

    def _can_make_early(self, node: fx.Node) -> bool:
        late = with_sources([node], lambda source: source not in self.earlier)
        return all(is_view(each) or each.target in (aten.constant_pad_nd.default, *_ELEMENTWISE) for each in late)

    def _is_exit(self, node: fx.Node, inside: list[fx.Node]) -> bool:
        if len(inside) != 1 or inside[0] not in self.gradients:
            return False
        if node.target is aten.sum.dim_IntList:
            rank = example(inside[0]).dim()
            is_over_rows = sorted(dim % rank for dim in node.args[1] or ()) == list(range(rank - 1))
            return is_over_rows and inside[0].target is not aten.t.default
        others = [source for source in node.args if source is not inside[0]]
        is_product = node.target is aten.mm.default and len(others) == 1 and self._can_make_early(others[0])
        return is_product and (node.args[0] is inside[0] or inside[0].target is not aten.t.default)

    def _takes(self, node: fx.Node, inside: list[fx.Node]) -> bool:
        if self._is_exit(node, inside):
            self.exits.append(node)
            return True
        if any(source.target is aten.t.default for source in inside):
            return False
        if node.target is _LOSS_GRAD:
            self.loss_grads.append(node)
            self.gradients.add(node)
            is_rowwise = inside == [node.args[1]] and node.args[2:6] == self.loss.args[1:5]
        else:
            outside = (source for source in node.all_input_nodes if source not in self.nodes)
            is_rowwise = node.op == "call_function" and self._keeps_rows_apart(node)
            is_rowwise = is_rowwise and (node.target in _RESHAPES or all(map(self._is_shared_by_rows, outside)))
        if passed_on := [source for source in inside if source in self.gradients]:
            self.gradients.add(node)
            is_rowwise = is_rowwise and node.target in _LINEAR and passed_on == [node.args[0]] != [*node.args[1:2]]
            is_rowwise = is_rowwise and (node.target not in _SCALINGS or inside == passed_on)  # alike for all rows
        self.nodes[node] = None
        return is_rowwise and _keeps_range(node) and "recompute" not in node.meta

    def is_closed(self) -> bool:
        """Whether nothing but the loss and its gradients comes out."""
        is_early = True
        for node in self.product.graph.nodes:
            is_early &= node is not self.loss
            inside = [source for source in node.all_input_nodes if source in self.nodes]
            if is_early and not inside:
                self.earlier.add(node)
            if inside and node is not self.loss and not self._takes(node, inside):
                return False
        return len(self.loss_grads) == 1 and bool(self.exits) and self.loss.args[0] in self.nodes


class _Chunks:
    """Writes the region anew for each chunk, ahead of the loss."""

    def __init__(self, region: _Region) -> None:
        self.region, self.loss, self.early = region, region.loss, dict[fx.Node, fx.Node]()
        log_probs, self.target, weight, self.reduction, ignored = self.loss.args
        self.dtype, size = example(log_probs).dtype, example(log_probs).shape[1]
        rows = example(self.target).shape[0]
        self.rows = rows if type(rows) is int else self.add(aten.sym_size.int, self.target, 0)
        self.one = self.add(aten.new_ones.default, self.target, [], dtype=self.dtype)
        everywhere = self.add(aten.expand.default, self.one, [self.rows, size])
        # Each row's weight in the loss, negated.
        shares = self.add(operator.getitem, self.add(_LOSS, everywhere, self.target, weight, _NONE, ignored), 0)
        self.shares = _wide(self.add, shares)
        self.total = self.add(aten.neg.default, self.add(aten.sum.default, self.shares))
        self.total_weight = self.add(aten._to_copy.default, self.total, dtype=self.dtype)
        self.classes = self.add(aten.arange.default, size, dtype=torch.int32, device=example(self.target).device)

    def add(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return insert(self.loss, op, *args, **kwargs)

    def made_early(self, node: fx.Node) -> fx.Node:
        for late in with_sources([node], lambda source: source not in self.region.earlier and source not in self.early):
            args, kwargs = fx.map_arg((late.args, late.kwargs), lambda source: self.early.get(source, source))
            self.early[late] = self.add(late.target, *args, **kwargs)
        return self.early.get(node, node)

    def bounds(self, count: int) -> list[tuple[Any, Any]]:
        if type(rows := self.rows) is int:
            step = -(-rows // (count * ROW_TILE)) * ROW_TILE
            starts: list[Any] = list(range(0, rows, step))
        else:
            step = self.add(operator.floordiv, rows, count)
            starts = [0, *(self.add(operator.mul, step, number) for number in range(1, count))]
        return list(zip(starts, [*starts[1:], rows], strict=True))

    def cut(self, node: fx.Node, dim: int, bounds: tuple[Any, Any]) -> fx.Node:
        return self.add(aten.slice.Tensor, node, dim, *bounds)

    def replay(self, bounds: tuple[Any, Any]) -> dict[fx.Node, fx.Node]:
        """Each of the region's nodes for these rows, as a matrix."""
        product = self.region.product
        *bias, left, right = product.args
        chunk = {product: self.add(product.target, *bias, self.cut(left, 0, bounds), right, **product.kwargs)}
        for node in list(self.region.nodes)[1:]:
            args, kwargs = fx.map_arg((list(node.args), node.kwargs), lambda source: chunk.get(source, source))
            args = list(args)
            if node.target in _ALONG:
                args[_ALONG[node.target]] = 1
            if node.target is _LOSS_GRAD:
                args[0], args[2], args[6] = self.one, self.cut(self.target, 0, bounds), self.total_weight
            chunk[node] = args[0] if node.target in _RESHAPES else self.add(node.target, *args, **kwargs)
        return chunk

    def picked(self, log_probs: fx.Node, bounds: tuple[Any, Any]) -> fx.Node:
        """Each target's log-probability. Unlike a gather, a masked maximum lets the gradient overwrite the logits."""
        target = self.cut(self.target, 0, bounds)
        column = self.add(aten.unsqueeze.default, self.add(aten._to_copy.default, target, dtype=torch.int32), 1)
        is_other = self.add(aten.bitwise_not.default, self.add(aten.eq.Tensor, self.classes, column))
        wide = _wide(self.add, log_probs)
        picks = self.add(aten.amax.default, self.add(aten.masked_fill.Scalar, wide, is_other, -math.inf), [1])
        return self.add(aten.masked_fill.Scalar, picks, self.add(aten.eq.Scalar, target, self.loss.args[4]), 0)

    def leave(
        self, exit_: fx.Node, chunk: dict[fx.Node, fx.Node], bounds: tuple[Any, Any], parts: list[fx.Node]
    ) -> None:
        """Adds the chunk's share of a gradient to `parts`: its own rows, or a new running sum."""
        if exit_.target is not aten.mm.default:
            total = self.add(exit_.target, chunk[exit_.args[0]], [0], dtype=torch.float32)
            parts[:] = [self.add(aten.add.Tensor, parts[0], total) if parts else total]
            return
        left, right = exit_.args
        if left in chunk and left.target is not aten.t.default:
            parts.append(self.add(aten.mm.default, chunk[left], self.made_early(right)))
            return
        left = chunk.get(left) or self.cut(self.made_early(left), 1, bounds)
        right = chunk.get(right) or self.cut(self.made_early(right), 0, bounds)
        parts[:] = [self.add(aten.addmm.default if parts else aten.mm.default, *parts, left, right)]

    def write(self, count: int) -> None:
        region, picks = self.region, []
        gradients: dict[fx.Node, list[fx.Node]] = {exit_: [] for exit_ in region.exits}
        for bounds in self.bounds(count):
            chunk = self.replay(bounds)
            picks.append(self.picked(chunk[self.loss.args[0]], bounds))
            for exit_, parts in gradients.items():
                self.leave(exit_, chunk, bounds, parts)
        loss = self.add(aten.sum.default, self.add(aten.mul.Tensor, self.add(aten.cat.default, picks), self.shares))
        loss = self.add(aten.div.Tensor, loss, self.total) if self.reduction == _MEAN else loss
        results = self.add(aten._to_copy.default, loss, dtype=self.dtype), self.total_weight
        for item in list(self.loss.users):
            item.replace_all_uses_with(results[item.args[1]])
            item.graph.erase_node(item)
        scaling = _Scaling(self)
        for exit_, parts in gradients.items():
            exit_.replace_all_uses_with(scaling.of(exit_, parts))
        for node in (*region.exits, self.loss, *reversed(region.nodes)):
            node.graph.erase_node(node)


class _Scaling:
    """Writes the backward pass, which scales the saved gradients by the loss's own.

    Eager gives each row that has a target a slope, which may be infinite or NaN. Such a row spoils its own gradient,
    its target's, and each sum that it adds to. An ignored row spoils nothing. So the factor here is kept finite, and
    the spoilt elements are marked apart.
    """

    def __init__(self, chunks: _Chunks) -> None:
        self.chunks, loss_grad = chunks, chunks.region.loss_grads[0]
        add = functools.partial(insert, loss_grad)
        grad = _wide(add, loss_grad.args[0])
        bounded = add(aten.clamp.default, grad, -_LARGEST, _LARGEST)
        self.factor = add(aten.masked_fill.Scalar, bounded, add(aten.isnan.default, grad), 0)
        unit = add(aten.div.Tensor, grad, chunks.total) if chunks.reduction == _MEAN else grad
        slopes = add(aten._to_copy.default, add(aten.mul.Tensor, chunks.shares, unit), dtype=chunks.dtype)
        self.target = add(aten._to_copy.default, chunks.target, dtype=torch.int64)
        is_finite = add(aten.lt.Scalar, add(aten.abs.default, slopes), math.inf)
        self.is_sound = add(aten.bitwise_or.Tensor, is_finite, add(aten.eq.Scalar, self.target, chunks.loss.args[4]))
        self.spoilers = _wide(add, add(aten.masked_fill.Scalar, slopes, self.is_sound, 0))  # 0, an infinity or NaN

    def _by_row(self, add: Add) -> fx.Node:
        factors = add(aten.add.Tensor, add(aten.mul.Tensor, self.spoilers, 0), self.factor)
        return add(aten.unsqueeze.default, factors, 1)

    def _by_class(self, add: Add, count: int) -> fx.Node:
        """NaN for the targets of the spoilt rows, and otherwise 1. The other rows write to a spare place."""
        places = add(aten.masked_fill.Scalar, self.target, self.is_sound, count)
        marks = add(aten.scatter.value, add(aten.new_ones.default, self.factor, [count + 1]), 0, places, math.nan)
        return add(aten.slice.Tensor, marks, 0, 0, count)

    def _by_sum(self, add: Add, terms: fx.Node, dim: int) -> fx.Node:
        """Infinite if the spoilt terms all have one sign, which the saved sum then has too. NaN if they differ."""
        total = add(aten.abs.default, add(aten.sum.dim_IntList, terms, [dim], True))
        return add(aten.mul.Tensor, add(aten.add.Tensor, total, 1), self.factor)

    def _factors(self, add: Add, exit_: fx.Node) -> list[fx.Node]:
        if exit_.target is not aten.mm.default:
            return [self._by_sum(add, self.spoilers, 0), self._by_class(add, example(exit_).shape[-1])]
        left, right = exit_.args
        if left in self.chunks.region.nodes and left.target is not aten.t.default:
            return [self._by_row(add)]
        # The result has its classes along the dimension along which the other operand has its rows.
        other, dim = (right, 0) if left in self.chunks.region.nodes else (left, 1)
        terms = add(aten.mul.Tensor, _wide(add, other), add(aten.unsqueeze.default, self.spoilers, 1 - dim))
        classes = add(aten.unsqueeze.default, self._by_class(add, example(exit_).shape[dim]), 1 - dim)
        return [self._by_sum(add, terms, dim), classes]

    def of(self, exit_: fx.Node, parts: list[fx.Node]) -> fx.Node:
        add, rows = functools.partial(insert, exit_), self.chunks.rows
        for part in parts:
            part.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        # The view hands the backward pass a dynamic number of rows, which it could not work out from the parts'.
        scaled = _wide(add, add(aten.view.default, add(aten.cat.default, parts), [rows, -1]) if parts[1:] else parts[0])
        for factor in self._factors(add, exit_):
            scaled = add(aten.mul.Tensor, scaled, factor)
        scaled = add(aten._to_copy.default, scaled, dtype=example(exit_).dtype)
        return scaled if exit_.target is aten.mm.default else add(aten.view.default, scaled, [*example(exit_).shape])


def _wide(add: Add, node: fx.Node) -> fx.Node:
    return add(aten._to_copy.default, node, dtype=torch.float32)


def _product_before(loss: fx.Node) -> fx.Node | None:
    node = loss.args[0]
    while isinstance(node, fx.Node) and node.target not in _PRODUCTS and node.target is not _LOSS:
        node = node.args[0] if node.op == "call_function" and node.args else None
    return node if isinstance(node, fx.Node) and node.target in _PRODUCTS else None


def _chunk_count(product: fx.Node, loss: fx.Node) -> int:
    logits, log_probs = example(product), example(loss.args[0])
    if logits.dtype not in _DTYPES:
        return 0
    if (
        log_probs.dim() != 2
        or type(log_probs.shape[1]) is not int
        or loss.args[3] == _NONE
        or "recompute" in product.meta
    ):
        return 0
    if product.target is aten.addmm.default and example(product.args[0]).dim() != 1:
        return 0
    rows, cols = map(hint, logits.shape)
    return min(MAX_CHUNKS, rows // LEAST_ROWS, rows * cols * logits.element_size() // LEAST_BYTES)


def chunk_losses(graph: fx.Graph, is_gpu: IsGpu) -> None:
    for loss in graph.find_nodes(op="call_function", target=_LOSS):
        product = _product_before(loss) if is_gpu(example(loss.args[0]).device) else None
        if product and (count := _chunk_count(product, loss)) > 1 and (region := _Region(product, loss)).is_closed():
            _Chunks(region).write(count)
