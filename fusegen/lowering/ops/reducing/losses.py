"""The negative log likelihood, which ends every cross entropy. Its gradient is a select, not a scatter."""

from typing import Any

import torch

from fusegen.ir.buffers import coords_of
from fusegen.ir.expr import Expr, const, value_of, where
from fusegen.ir.index import Index
from fusegen.ir.sizes import Size
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.movement.indexing import position, read_checked
from fusegen.lowering.ops.movement.views import reshaped
from fusegen.lowering.ops.reducing.reductions import fold
from fusegen.lowering.registry import aten, lowers
from fusegen.lowering.values import Value, as_value, combine_values

_NONE, _MEAN = 0, 1


def _class_of(x: Value, target: Value, weight: Value | None, ignore_index: Size) -> tuple[Expr, Index, Expr]:
    """For each target: whether it counts, its class, and its weight."""
    label = target.expr.to(torch.int64)
    counts = label.ne(value_of(ignore_index))
    chosen = position(label, x.shape[x.rank > 1], mask=counts)
    dtype = x.widen().dtype
    return counts, chosen, where(counts, const(1, dtype) if weight is None else weight.at([chosen]).to(dtype), 0)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(builder: Builder, x: Value, target: Value, weight: Any, reduction: int, ignore_index: Size) -> list[Value]:
    target = target if x.rank > 1 else reshaped(target, ())
    counts, chosen, share = _class_of(x, target, weight, ignore_index)
    coords = coords_of(target.shape)
    picked = read_checked(x, [*coords[:1], chosen, *coords[1:]])
    loss = Value(target.shape, where(counts, -picked.widen() * share, 0))
    if reduction == _NONE and x.rank > 1:
        return [loss, as_value(0, x.dtype)]
    total, total_weight = (
        reshaped(fold(builder, "sum", part, range(target.rank)), ()) for part in (loss, Value(target.shape, share))
    )
    return [combine_values(lambda a, b: a / b, total, total_weight) if reduction == _MEAN else total, total_weight]


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    builder: Builder,
    grad: Value,
    x: Value,
    target: Value,
    weight: Any,
    reduction: int,
    ignore_index: Size,
    total_weight: Value,
) -> Value:
    target = target if x.rank > 1 else reshaped(target, ())
    counts, chosen, share = _class_of(x, target, weight, ignore_index)
    scale = grad.widen().broadcast(target.shape).expr
    if reduction == _MEAN:
        scale = scale / total_weight.expr.widen()
    slope, label = Value(target.shape, where(counts, -(scale * share), 0)), Value(target.shape, value_of(chosen))
    coords = list(coords_of(x.shape))
    column = coords.pop(x.rank > 1)
    return Value(x.shape, where(value_of(column).eq(label.at(coords)), slope.at(coords), 0))
