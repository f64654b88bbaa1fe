"""Softmax and the normalisations. Forward norms arrive as `norm_stats` and `normalize`; see capture/own_ops.py."""

import math
from collections.abc import Sequence
from typing import Any

from fusegen.capture.own_ops import own
from fusegen.ir.combiners import exp_below
from fusegen.ir.expr import Expr, apply, where
from fusegen.ir.sizes import Size, quotient
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.movement.views import reshaped
from fusegen.lowering.ops.reducing.reductions import count_of, exponentials, fold, mean_of, moments
from fusegen.lowering.registry import aten, lowers
from fusegen.lowering.values import Value, combine_values, number


def _times(a: Value, b: Value | None) -> Value:
    return a if b is None else combine_values(lambda x, y: x * y.to(x.dtype), a, b)


def _softmax(builder: Builder, x: Value, dim: int) -> tuple[Value, Value]:
    peak, total = exponentials(builder, x, x.dims(dim))
    return combine_values(lambda element, m, s: exp_below(element, m) * (1 / s), x.widen(), peak, total), peak


@lowers(aten._softmax)
def softmax(builder: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    return _softmax(builder, x, dim)[0]


@lowers(aten._safe_softmax)
def safe_softmax(builder: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    result, peak = _softmax(builder, x.to(builder.out.dtype), dim)
    return combine_values(lambda y, m: where(m.eq(-math.inf), 0, y), result, peak)


@lowers(aten._softmax_backward_data)
def softmax_backward(builder: Builder, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    weighted = _times(grad.widen(), y)
    total = fold(builder, "sum", weighted, y.dims(dim))
    return combine_values(lambda g, p, t: (g - t) * p.to(g.dtype), grad.widen(), y, total)


@lowers(own.softmax_stats)
def softmax_stats(builder: Builder, x: Value, dim: int) -> list[Value]:
    peak, total = exponentials(builder, x, x.dims(dim))
    return [peak, total.map(lambda s: apply("log", s))]


@lowers(own.quick_exp)
def quick_exp(builder: Builder, x: Value) -> Value:
    return x.map(lambda power: apply("quick_exp", power))


@lowers(aten._log_softmax_backward_data)
def log_softmax_backward(builder: Builder, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    total = fold(builder, "sum", grad, y.dims(dim))
    return combine_values(lambda g, p, t: g - apply("quick_exp", p.to(g.dtype)) * t, grad.widen(), y, total)


@lowers(own.norm_stats)
def norm_stats(builder: Builder, x: Value, dims: Sequence[int], eps: Any) -> list[Value]:
    mean, variance = moments(builder, x, x.dims(dims))
    return [mean, variance.map(lambda v: apply("rsqrt", v + number(eps, v.dtype))), variance]


@lowers(own.normalize)
def normalize(builder: Builder, x: Value, mean: Value, rstd: Value, weight: Value | None, bias: Value | None) -> Value:
    centred = combine_values(lambda element, m: element.widen() - m, x, mean)
    scale = _times(rstd, weight)
    if bias is None:
        return _times(centred, scale)
    return combine_values(lambda c, s, b: apply("fma", c, s, b.to(c.dtype)), centred, scale, bias)


def _standardized(x: Value, mean: Value | None, rstd: Value) -> Value:
    centred = x.widen() if mean is None else combine_values(lambda a, m: a - m.to(a.dtype), x.widen(), mean)
    return _times(centred, rstd)


def _input_gradient(grad: Value, unit: Value, mean_grad: Value | None, mean_product: Value, scale: Value) -> Value:
    """The gradient of a norm's input. `unit` is the standardized input; the means are over what was normalised."""

    def along_unit(g: Expr, u: Expr, p: Expr) -> Expr:
        return apply("fma", u, -p, g)

    centred = grad if mean_grad is None else combine_values(lambda g, m: g - m, grad, mean_grad)
    return _times(combine_values(along_unit, centred, unit, mean_product), scale)


def _wanted(builder: Builder, mask: Sequence[bool], gradients: Sequence[Value]) -> list[Value | None]:
    """The gradients that the output mask asks for. The loops of the others are dead code."""
    return [
        reshaped(gradient, spec.shape) if wanted and spec is not None else None
        for wanted, gradient, spec in zip(mask, gradients, builder.out, strict=True)
    ]


def _row_norm_gradients(
    builder: Builder, grad: Value, x: Value, rank: int, mean: Value | None, rstd: Value, weight: Value | None
) -> list[Value]:
    rows, cols = range(x.rank - rank), range(x.rank - rank, x.rank)
    per_row = [*x.shape[: len(rows)], *[1] * rank]
    rstd = reshaped(rstd, per_row)
    unit, grad = _standardized(x, mean and reshaped(mean, per_row), rstd), grad.widen()
    weighted = _times(grad, weight)
    mean_grad = mean and mean_of(builder, weighted, cols, "grad_sum")
    mean_product = mean_of(builder, _times(weighted, unit), cols, "product_sum")
    return [
        _input_gradient(weighted, unit, mean_grad, mean_product, rstd),
        fold(builder, "sum", _times(grad, unit), rows, "weight_grad"),
        fold(builder, "sum", grad, rows, "bias_grad"),
    ]


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(
    builder: Builder, grad: Value, x: Value, shape: Any, mean: Value, rstd: Value, weight: Any, bias: Any, mask: Any
) -> list[Value | None]:
    return _wanted(builder, mask, _row_norm_gradients(builder, grad, x, len(shape), mean, rstd, weight))


@lowers(aten._fused_rms_norm_backward)
def rms_norm_backward(
    builder: Builder, grad: Value, x: Value, shape: Any, rstd: Value, weight: Any, mask: Any
) -> list[Value | None]:
    return _wanted(builder, mask, _row_norm_gradients(builder, grad, x, len(shape), None, rstd, weight)[:2])


@lowers(aten.native_batch_norm_backward)
def batch_norm_backward(
    builder: Builder,
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_var: Value,
    saved_mean: Value,
    saved_rstd: Value,
    training: bool,
    eps: Any,
    mask: Sequence[bool],
) -> list[Value | None]:
    dims, per_channel = [0, *range(2, x.rank)], [x.shape[1], *[1] * (x.rank - 2)]
    if training:
        mean, rstd = saved_mean, saved_rstd.widen()
    else:
        mean = running_mean
        rstd = builder.named(running_var.widen().map(lambda v: apply("rsqrt", v + number(eps, v.dtype))), "rstd")
    rstd, grad = reshaped(rstd, per_channel), grad.widen()
    unit = _standardized(x, reshaped(mean, per_channel), rstd)
    scale = _times(rstd, weight and reshaped(weight, per_channel))
    sums = fold(builder, "sum", _times(grad, unit), dims, "weight_grad"), fold(builder, "sum", grad, dims, "bias_grad")
    mean_product, mean_grad = (s.map(lambda t: t * (1 / number(count_of(x, dims), t.dtype))) for s in sums)
    input_grad = _input_gradient(grad, unit, mean_grad, mean_product, scale) if training else _times(grad, scale)
    return _wanted(builder, mask, [input_grad, *sums])


@lowers(aten.native_group_norm_backward)
def group_norm_backward(
    builder: Builder,
    grad: Value,
    x: Value,
    mean: Value,
    rstd: Value,
    weight: Value | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: Size,
    mask: Sequence[bool],
) -> list[Value | None]:
    members = quotient(channels, groups)
    x, grad = (reshaped(t, [batch, groups, members, area]).widen() for t in (x, grad))
    mean, rstd = (reshaped(t, [batch, groups, 1, 1]).widen() for t in (mean, rstd))
    weight = weight and reshaped(weight, [groups, members, 1])
    unit = _standardized(x, mean, rstd)
    # Sums over the area serve all three gradients.
    sums = fold(builder, "sum", _times(grad, unit), [3], "product_sum"), fold(builder, "sum", grad, [3], "grad_sum")
    mean_product, mean_grad = (
        mean_of(builder, _times(s, weight), [2]).map(lambda t: t * (1 / number(area, t.dtype))) for s in sums
    )
    input_grad = _input_gradient(_times(grad, weight), unit, mean_grad, mean_product, rstd)
    return _wanted(builder, mask, [input_grad, *(fold(builder, "sum", s, [0]) for s in sums)])
