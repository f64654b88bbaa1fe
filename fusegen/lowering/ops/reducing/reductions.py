"""Reductions and scans over any dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusegen.capture.own_ops import own
from fusegen.ir import dtypes
from fusegen.ir.buffers import coords_of
from fusegen.ir.expr import apply, const, value_of, where
from fusegen.ir.index import dot
from fusegen.ir.sizes import Size, contiguous_strides, product
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.elementwise.arithmetic import is_nan, power
from fusegen.lowering.ops.movement.views import reshaped
from fusegen.lowering.registry import aten, lowers, prims
from fusegen.lowering.values import Value, as_value, combine_values, number

Dims = int | Sequence[int] | None


def accumulable(x: Value) -> Value:
    """The tensor in a type that reductions work in: at least 32 bits wide."""
    return x.widen() if x.dtype.is_floating_point or x.dtype.itemsize >= 4 else x.to(torch.int32)


def count_of(x: Value, dims: Sequence[int]) -> Size:
    return product(x.shape[dim] for dim in dims)


def fold(builder: Builder, combiner: str, x: Value, dims: Sequence[int], label: str = "") -> Value:
    """A primitive reduction that keeps the reduced dimensions, with size 1."""
    return builder.reduce(combiner, [accumulable(x)], dims, [label or combiner])[0]


def mean_of(builder: Builder, x: Value, dims: Sequence[int], label: str = "") -> Value:
    return fold(builder, "sum", x, dims, label).map(lambda total: total / number(count_of(x, dims), total.dtype))


def moments(builder: Builder, x: Value, dims: Sequence[int], correction: Any = 0) -> tuple[Value, Value]:
    """The mean and the variance."""
    x = x.widen()
    state = [x, as_value(0, x.dtype), as_value(1, x.dtype)]
    mean, squares, _ = builder.reduce("moments", state, dims, ["mean", "squares", "count"])
    count = number(count_of(x, dims), x.dtype)
    freedom = apply("maximum", count - number(correction, x.dtype), 0)
    return mean.map(lambda m: where(count.eq(0), math.nan, m)), squares.map(lambda total: total / freedom)


def exponentials(builder: Builder, x: Value, dims: Sequence[int]) -> tuple[Value, ...]:
    """The maximum, and the sum of exp(x - maximum)."""
    x = x.widen()
    return builder.reduce("exponentials", [x, as_value(1, x.dtype)], dims, ["peak", "total"])


def positions(x: Value, dims: Sequence[int]) -> Value:
    """Each element's position among those that are reduced with it."""
    count, coords = count_of(x, dims), coords_of(x.shape)
    flat = value_of(dot([coords[dim] for dim in dims], contiguous_strides(x.shape[dim] for dim in dims)))
    return Value(x.shape, flat.to(torch.int32) if type(count) is int and count < 2**31 else flat)


def _shaped(builder: Builder, *results: Value) -> Any:
    if isinstance(builder.out, list):
        return [reshaped(result, spec.shape) for result, spec in zip(results, builder.out, strict=True)]
    return reshaped(results[0], builder.out.shape)


def _primitive(combiner: str) -> Callable[..., Value]:
    def rule(builder: Builder, x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
        return _shaped(builder, fold(builder, combiner, x.to(builder.out.dtype), x.dims(dim)))

    return rule


lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum)(_primitive("sum"))
lowers(aten.prod.default, aten.prod.dim_int, prims.prod)(_primitive("prod"))
lowers(aten.amax, aten.max.default, prims.amax)(_primitive("max"))
lowers(aten.amin, aten.min.default, prims.amin)(_primitive("min"))


def _quantifier(combiner: str) -> Callable[..., Value]:
    def rule(builder: Builder, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        dims = () if isinstance(dim, list | tuple) and not dim else x.dims(dim)  # here an empty list means none
        return _shaped(builder, fold(builder, combiner, x.to(torch.bool), dims).map(lambda found: found > 0))

    return rule


lowers(aten.any.default, aten.any.dim, aten.any.dims)(_quantifier("max"))
lowers(aten.all.default, aten.all.dim, aten.all.dims)(_quantifier("min"))


@lowers(aten.mean.default, aten.mean.dim)
def mean(builder: Builder, x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    return _shaped(builder, mean_of(builder, x.to(builder.out.dtype), x.dims(dim)))


@lowers(aten.nansum)
def nansum(builder: Builder, x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    numbers = x.widen().map(lambda element: where(is_nan(element), 0, element))
    return _shaped(builder, fold(builder, "sum", numbers.to(builder.out.dtype), x.dims(dim)))


def _spread(root: bool, with_mean: bool) -> Callable[..., Any]:
    def rule(builder: Builder, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Any:
        mean, variance = moments(builder, x, x.dims(dim), 1 if correction is None else correction)
        spread = variance.map(lambda v: apply("sqrt", v)) if root else variance
        return _shaped(builder, spread, mean) if with_mean else _shaped(builder, spread)

    return rule


lowers(aten.var.correction, prims.var)(_spread(root=False, with_mean=False))
lowers(aten.std.correction)(_spread(root=True, with_mean=False))
lowers(aten.var_mean.correction)(_spread(root=False, with_mean=True))
lowers(aten.std_mean.correction)(_spread(root=True, with_mean=True))


def _extreme(combiner: str) -> Callable[..., Any]:
    def rule(builder: Builder, x: Value, dim: Dims = None, keepdim: bool = False) -> Any:
        dims = x.dims(dim)
        best, at = builder.reduce(combiner, [accumulable(x), positions(x, dims)], dims, ["best", "position"])
        return _shaped(builder, best, at) if isinstance(builder.out, list) else _shaped(builder, at)

    return rule


lowers(aten.argmax, aten.max.dim)(_extreme("argmax"))
lowers(aten.argmin, aten.min.dim)(_extreme("argmin"))


@lowers(aten.logsumexp.default)
def logsumexp(builder: Builder, x: Value, dim: Dims, keepdim: bool = False) -> Value:
    peak, total = exponentials(builder, x.to(builder.out.dtype), x.dims(dim))
    return _shaped(builder, combine_values(lambda m, s: where(m.eq(math.inf), m, m + apply("log", s)), peak, total))


@lowers(aten.linalg_vector_norm)
def vector_norm(builder: Builder, x: Value, ord: Any = 2, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    dims, dtype = x.dims(dim), dtypes.widened(builder.out.dtype)
    x = x.to(builder.out.dtype).widen()
    if ord in (math.inf, -math.inf):
        extreme = fold(builder, "max" if ord > 0 else "min", x.map(abs), dims)
        return _shaped(builder, extreme.map(lambda found: apply("maximum", found, 0)))
    if ord == 0:
        return _shaped(builder, fold(builder, "sum", x.map(lambda element: element.ne(0).to(dtype)), dims))
    exponent = number(ord, dtype)
    total = fold(builder, "sum", x.map(lambda element: power(element if ord == 2 else abs(element), exponent)), dims)
    return _shaped(builder, total.map(lambda t: power(t, const(1, dtype) / exponent)))


@lowers(aten.cumsum.default)
def cumsum(builder: Builder, x: Value, dim: int, **_: Any) -> Value:
    terms, dim = accumulable(x.to(builder.out.dtype)), x.dim(dim)
    if not (terms.dtype.is_floating_point and x.shape):
        return builder.scan("sum", [terms], dim)[0]
    # Eager starts from +0.0, which leaves no -0.0. Only a lone row on a GPU starts from its first element.
    if builder.device.type == "cuda" and product(x.shape) == x.shape[dim]:
        return builder.scan("signed_sum", [terms], dim)[0]
    return builder.scan("sum", [terms.map(lambda term: term + 0.0)], dim)[0]


@lowers(aten.cumprod.default, own.cumprod.default)
def cumprod(builder: Builder, x: Value, dim: int, **_: Any) -> Value:
    return builder.scan("prod", [accumulable(x.to(builder.out.dtype))], x.dim(dim))[0]


@lowers(aten.logcumsumexp.default, aten._logcumsumexp)
def logcumsumexp(builder: Builder, x: Value, dim: int) -> Value:
    # Eager's CPU kernel accumulates in float64, and the gradient magnifies any last bit in which we differ from it.
    x = x.to(torch.float64) if builder.device.type == "cpu" else x.widen()
    return builder.scan("log_sum", [x], x.dim(dim))[0]


def _running_extreme(combiner: str) -> Callable[..., Any]:
    def rule(builder: Builder, x: Value, dim: int) -> Any:
        return builder.scan(combiner, [accumulable(x), positions(x, x.dims(dim))], x.dim(dim))

    return rule


lowers(aten.cummax.default)(_running_extreme("last_argmax"))
lowers(aten.cummin.default)(_running_extreme("last_argmin"))
