"""Spells out the ops that would mix a product's rows, as ops that each work either along a row or across the rows."""

import functools
import math
import operator
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import fx

from fusegen.capture.nodes import Add, contiguous, example, is_elementwise, shape_of
from fusegen.capture.own_ops import own
from fusegen.capture.passes.chunks.rows import Rows, dims_of, picks_one
from fusegen.ir.dtypes import NARROW_FLOATS, widened
from fusegen.ir.sizes import product

aten = torch.ops.aten

_NONE, _MEAN = 0, 1
_MEANS = (aten.mean.default, aten.mean.dim)
_FOLDS = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, *_MEANS), aten.sum.dim_IntList),
    **dict.fromkeys((aten.amax.default, aten.max.default), aten.amax.default),
    **dict.fromkeys((aten.amin.default, aten.min.default), aten.amin.default),
    aten.logsumexp.default: aten.logsumexp.default,
}


def cast(add: Add, x: fx.Node, dtype: torch.dtype | None = None) -> fx.Node:
    """By default to the type that it is computed in."""
    dtype = dtype or widened(example(x).dtype)
    return x if example(x).dtype is dtype else add(aten._to_copy.default, x, dtype=dtype)


def filled(add: Add, like: fx.Node, value: Any, shape: Any = None) -> fx.Node:
    shape, facts = shape_of(like) if shape is None else shape, example(like)
    return add(aten.full.default, list(shape), value, dtype=facts.dtype, device=facts.device)


def _targets(add: Add, x: fx.Node, target: fx.Node, weight: Any, ignored: int) -> tuple[fx.Node, ...]:
    """For each: whether it is ignored, its class as an index along dimension 1, and its weight, negated."""
    label = cast(add, target, torch.int64)
    is_ignored = add(aten.eq.Scalar, label, ignored)
    chosen = add(aten.masked_fill.Scalar, label, is_ignored, 0)
    share = add(aten.index.Tensor, weight, [chosen]) if weight else filled(add, x, 1, shape_of(target))
    return is_ignored, add(aten.unsqueeze.default, chosen, 1), add(aten.neg.default, cast(add, share))


def _likelihood(add: Add, x: fx.Node, target: fx.Node, weight: Any, reduction: int, ignored: int) -> list[fx.Node]:
    is_ignored, chosen, share = _targets(add, x, target, weight, ignored)
    picked = cast(add, add(aten.squeeze.dim, add(aten.gather.default, x, 1, chosen), 1))
    loss = add(aten.masked_fill.Scalar, add(aten.mul.Tensor, picked, share), is_ignored, 0)
    if reduction == _NONE:
        return [cast(add, loss, example(x).dtype), filled(add, x, 0, ())]
    total = add(aten.sum.default, add(aten.masked_fill.Scalar, add(aten.neg.default, share), is_ignored, 0))
    loss = add(aten.sum.default, loss)
    loss = add(aten.div.Tensor, loss, total) if reduction == _MEAN else loss
    return [cast(add, each, example(x).dtype) for each in (loss, total)]


def _likelihood_gradient(add: Add, grad: fx.Node, x: fx.Node, *args: Any) -> fx.Node:
    target, weight, reduction, ignored, total = args
    is_ignored, chosen, share = _targets(add, x, target, weight, ignored)
    scale = add(aten.div.Tensor, cast(add, grad), cast(add, total)) if reduction == _MEAN else cast(add, grad)
    slope = cast(add, add(aten.masked_fill.Scalar, add(aten.mul.Tensor, share, scale), is_ignored, 0), example(x).dtype)
    return add(aten.scatter.src, filled(add, x, 0), 1, chosen, add(aten.unsqueeze.default, slope, 1))


def _picked(add: Add, x: fx.Node, dim: int, index: fx.Node, rows: Rows, wide: Container[fx.Node]) -> fx.Node:
    """One element of each line. It is taken before any pointwise op, so that it needs none of the line's statistics.

    Unlike a gather, a masked maximum shares a pass over a row, and lets the gradient overwrite the logits.
    """
    shape = shape_of(x)
    places = add(aten.arange.default, shape[dim], dtype=torch.int32, device=example(x).device)
    places = add(aten.view.default, places, [size if n == dim else 1 for n, size in enumerate(shape)])
    is_other = add(aten.bitwise_not.default, add(aten.eq.Tensor, places, cast(add, index, torch.int32)))

    @functools.cache
    def picked(node: fx.Node) -> fx.Node:
        own_shape = shape_of(node) if isinstance(example(node), torch.Tensor) else ()
        if len(own_shape) < len(shape) - dim or own_shape[dim - len(shape)] == 1:
            return node
        if node in wide and is_elementwise(node) and own_shape == shape:
            return add(node.target, *fx.map_arg(node.args, picked), **fx.map_arg(node.kwargs, picked))
        whole = node if own_shape == shape else add(aten.expand.default, node, list(shape))
        if node not in wide or dim in rows.dims or not example(node).is_floating_point():
            (gather := add(aten.gather.default, whole, dim, index)).meta["is_spelled"] = True
            return gather
        masked = add(aten.masked_fill.Scalar, cast(add, whole), is_other, -math.inf)
        return cast(add, add(aten.amax.default, masked, [dim], True), example(node).dtype)

    return add(own.if_in_range.default, picked(x), index, shape[dim] - 1)


def _in_two_folds(add: Add, node: fx.Node, rows: Rows) -> fx.Node:
    """First along each row, and then across them."""
    (x, *_), dims, dtype = node.args, dims_of(node), example(node).dtype
    count, total = product(shape_of(x)[dim] for dim in dims), cast(add, cast(add, x, dtype))
    for some in ([dim for dim in dims if dim not in rows.dims], [dim for dim in dims if dim in rows.dims]):
        if some:
            (total := add(_FOLDS[node.target], total, some, True)).meta["is_spelled"] = True
    total = add(aten.div.Tensor, total, count) if node.target in _MEANS else total
    return add(aten.view.default, cast(add, total, dtype), list(shape_of(node)))


def _softmax(add: Add, x: fx.Node, dim: int, is_widened: bool) -> fx.Node:
    statistics = add(own.softmax_stats.default, x, dim)
    peak, log_total = (add(operator.getitem, statistics, n) for n in range(2))
    shares = add(own.quick_exp.default, add(aten.sub.Tensor, cast(add, x), peak))
    shares = add(aten.mul.Tensor, shares, add(aten.exp.default, add(aten.neg.default, log_total)))
    return shares if is_widened else cast(add, shares, example(x).dtype)


def _softmax_gradient(add: Add, grad: fx.Node, y: fx.Node, dim: int, dtype: torch.dtype) -> fx.Node:
    grad, y = cast(add, grad), cast(add, y)
    total = add(aten.sum.dim_IntList, add(aten.mul.Tensor, grad, y), [dim], True)
    return cast(add, add(aten.mul.Tensor, add(aten.sub.Tensor, grad, total), y), dtype)


def _log_softmax_gradient(add: Add, grad: fx.Node, y: fx.Node, dim: int, dtype: torch.dtype) -> fx.Node:
    total = add(aten.sum.dim_IntList, grad := cast(add, grad), [dim], True)
    shares = add(aten.mul.Tensor, add(own.quick_exp.default, cast(add, y)), total)
    return cast(add, add(aten.sub.Tensor, grad, shares), dtype)


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.nll_loss_forward.default, aten.nll_loss2d_forward.default), _likelihood),
    **dict.fromkeys((aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), _likelihood_gradient),
    aten._softmax.default: _softmax,
    aten._softmax_backward_data.default: _softmax_gradient,
    aten._log_softmax_backward_data.default: _log_softmax_gradient,
}


def spelled_out(add: Add, node: fx.Node, rows: Rows, wide: Container[fx.Node], has_step: bool) -> Any:
    """What stands for a node that reads a tensor with those rows, or None if it should stay."""
    op, (x, *args) = node.target, node.args
    if op is aten.new_zeros.default:
        return filled(add, node, 0)
    if not any(source in wide for source in node.all_input_nodes):
        return None
    if isinstance(example(node), torch.Tensor) and not example(node).is_contiguous():
        return None
    if op in _SPELLINGS and all(len(shape_of(source)) > 1 for source in node.all_input_nodes if source in wide):
        return contiguous(add, _SPELLINGS[op](add, *node.args))  # views rely on the old result's strides
    if op is aten.gather.default and x in wide and picks_one(node):
        (dim,) = dims_of(node)
        return contiguous(add, _picked(add, x, dim, args[1], rows, wide))
    if op not in _FOLDS or has_step:
        return None
    is_spelled = op is _FOLDS[op] and node.args[2:] == (True,) and set(dims_of(node)) <= set(rows.dims)
    return None if is_spelled and example(node).dtype not in NARROW_FLOATS else _in_two_folds(add, node, rows)
