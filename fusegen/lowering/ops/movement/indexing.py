"""Reads at positions that other tensors hold. Every position is checked, as eager checks it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusegen.capture.own_ops import own
from fusegen.ir import dtypes
from fusegen.ir.buffers import Buffer, axes_of, coords_of
from fusegen.ir.expr import VALUE_OUT_OF_RANGE, Expr, apply, as_index, checked, const, value_of, where
from fusegen.ir.index import Index, Loaded, index_of
from fusegen.ir.sizes import Size, canon
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.movement.views import reshaped
from fusegen.lowering.registry import Unsupported, aten, lowers
from fusegen.lowering.values import Value, as_value, broadcast_shape, promoted_dtype, replaced


def _from_start(value: Expr, extent: Size) -> Expr:
    value = value.to(torch.int64)
    return where(value < 0, value + value_of(extent), value)


def position(value: Expr, extent: Size, wraps: bool = False, mask: Expr | None = None) -> Index:
    """An element of an index tensor as a coordinate. If it `wraps`, negative values count from the end."""
    if extent == 0:
        raise Unsupported  # no position is valid, so ATen raises
    value = value.to(torch.int64)
    if (known := as_index(value)) is not None and known.is_within(extent):
        return known
    return index_of(Loaded(checked(_from_start(value, extent) if wraps else value, extent, mask), extent))


def clamped(value: Expr, extent: Size) -> Index:
    """A coordinate that is known to be valid wherever it matters, and so needs no check."""
    if extent == 0:
        raise Unsupported
    value = value.to(torch.int64)
    if (known := as_index(value)) is not None and known.is_within(extent):
        return known
    return index_of(Loaded(apply("minimum", apply("maximum", value, 0), value_of(extent - 1)), extent))


def read_checked(x: Value, coords: Sequence[Index]) -> Expr:
    """A dimension of size 1, or a broadcast one, ignores its coordinate. The check on it must still happen."""
    element = x.at(coords)
    for coord, axis in zip(coords, axes_of(x.shape), strict=True):
        for check in coord.values if axis not in x.expr.axes else ():
            element = where(check >= 0, element, 0)
    return element


@lowers(own.if_in_range)
def if_in_range(builder: Builder, result: Value, value: Value, limit: Size) -> Value:
    element = value.broadcast(result.shape).expr
    element = element.widen() if element.dtype.is_floating_point else element.to(torch.int64)
    is_outside = ~((element >= 0) & (element <= value_of(limit).to(element.dtype)))
    check = checked(is_outside, 1, fault=VALUE_OUT_OF_RANGE)
    never = const(dtypes.limits(result.dtype)[0], result.dtype)  # not 0, or a result of 0 would fold the check away
    return Value(result.shape, where(check >= 0, result.expr, never))


def advanced_index(
    shape: Sequence[Size], indices: Sequence[Value | None], trusted: bool = False
) -> tuple[tuple[Size, ...], list[Index]]:
    """The shape of x[indices], and the coordinates in x of each of its elements."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported
    common = broadcast_shape(given.values())
    others = [extent for dim, extent in enumerate(shape) if dim not in given]
    # The index tensors' dimensions replace the indexed ones if those are adjacent, and come first otherwise.
    at = min(given) if max(given) - min(given) == len(given) - 1 else 0
    result = (*others[:at], *common, *others[at:])
    coords = coords_of(result)
    inside, outside = coords[at : at + len(common)], iter(coords[:at] + coords[at + len(common) :])

    def coordinate(index: Value, extent: Size) -> Index:
        value = index.broadcast(common).at(inside)
        return clamped(_from_start(value, extent), extent) if trusted else position(value, extent, wraps=True)

    return result, [coordinate(given[dim], n) if dim in given else next(outside) for dim, n in enumerate(shape)]


@lowers(aten.index.Tensor)
def index(builder: Builder, x: Value, indices: Sequence[Value | None], trusted: bool = False) -> Value:
    shape, coords = advanced_index(x.shape, indices, trusted)
    return Value(shape, x.at(coords) if trusted else read_checked(x, coords))


# PyTorch takes upsampling apart into these, with positions that it has worked out itself.
lowers(aten._unsafe_index.Tensor)(functools.partial(index, trusted=True))


@lowers(aten.gather.default)
def gather(builder: Builder, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if index.numel == 0:
        return Value((), index.expr)
    x = x if x.rank else x.broadcast([1])
    coords = coords_of(index.shape or [1])
    return Value(index.shape, read_checked(x, replaced(coords, x.dim(dim), position(index.expr, x.shape[dim]))))


@lowers(aten.index_select.default)
def index_select(builder: Builder, x: Value, dim: int, index: Value) -> Value:
    x = x if x.rank else x.broadcast([1])
    dim, coords = x.dim(dim), coords_of(builder.out.shape or [1])
    chosen = position(index.at([coords[dim]] * index.rank), x.shape[dim])
    return Value(builder.out.shape, read_checked(x, replaced(coords, dim, chosen)))


@lowers(aten.embedding)
def embedding(builder: Builder, weight: Value, ids: Value, *_: Any, **__: Any) -> Value:
    *rows, column = coords_of(builder.out.shape)
    return Value(builder.out.shape, read_checked(weight, [position(ids.at(rows), weight.shape[0]), column]))


def _among_chosen(builder: Builder, chosen: Value, extent: Size) -> Index:
    """Each true element's number among the true ones."""
    (counts,) = builder.scan("sum", [reshaped(chosen, [chosen.numel]).to(torch.int64)], 0)
    return position(reshaped(counts, chosen.shape).expr - 1, extent, mask=chosen.expr)


@lowers(aten.masked_scatter)
def masked_scatter(builder: Builder, x: Value, mask: Value, source: Value) -> Value:
    shape = builder.out.shape
    chosen = mask.broadcast(shape).to(torch.bool)
    taken = _among_chosen(builder, chosen, source.numel)
    return Value(shape, where(chosen.expr, reshaped(source, [source.numel]).at([taken]), x.broadcast(shape).expr))


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(builder: Builder, grad: Value, mask: Value, sizes: Any) -> Buffer:
    shape = broadcast_shape([grad, mask])
    chosen = mask.broadcast(shape).to(torch.bool)
    target = builder.writable(as_value(0, grad.dtype))  # it is contiguous, so an element's number is its offset
    places = _among_chosen(builder, chosen, target.numel)
    return builder.scatter(target, places, grad.broadcast(shape), chosen.expr, may_collide=False)


def count_at_most(ascending: Value, value: Expr) -> Expr:
    """How many of these int64 elements are at most the value, by bisection. A dynamic length must be below 2**31."""
    length, count = ascending.numel, const(0, torch.int64)
    for bit in reversed(range(length.bit_length() if type(length) is int else 31)):
        more = count + 2**bit
        count = where((more <= value_of(length)) & (ascending.at([clamped(more - 1, length)]) <= value), more, count)
    return count


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(builder: Builder, repeats: Value, output_size: Size = None) -> Value:
    """Each number as often as it says. A negative count, or a sum that is not the size, fails a bounds check."""
    if repeats.rank != 1 or repeats.dtype not in (torch.int32, torch.int64) or 0 in (repeats.numel, output_size):
        raise Unsupported
    count, (size,) = repeats.numel, builder.out.shape
    (ends,) = builder.scan("sum", [repeats.map(lambda times: checked(times, canon(size + 1)))], 0)
    adds_up = ends.at([index_of(count - 1)]).eq(value_of(size))
    return Value.build([size], lambda at: checked(where(adds_up, count_at_most(ends, value_of(at[0])), -1), count))


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    builder: Builder,
    edges: Value,
    values: Any,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
    out_int32: bool = False,
) -> Value:
    """Eager's bisection, step for step, so that even unsorted edges and NaN give its answers."""
    count, dtype = edges.shape[-1], promoted_dtype([edges, values])
    if type(count) is not int:
        raise Unsupported  # the number of steps must be known
    value, rows = as_value(values, dtype).expr.widen(), coords_of(builder.out.shape)[: edges.rank - 1]
    low, high = const(0, torch.int64), value_of(count)
    for _ in range(count.bit_length()):
        middle = (low + high) >> 1
        at = clamped(middle, count)
        edge = edges.at([*rows, at if sorter is None else position(sorter.at([*rows, at]), count)]).to(dtype).widen()
        is_above = (edge > value if right or side == "right" else edge >= value) | low.eq(high)
        low, high = where(is_above, low, middle + 1), where(is_above, middle, high)
    return Value(builder.out.shape, low)


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(builder: Builder, values: Any, edges: Value, right: bool = False, out_int32: bool = False) -> Value:
    return searchsorted(builder, edges, values, right)
