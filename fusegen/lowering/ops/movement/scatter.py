"""Writes into part of a tensor. They work in place when nothing else needs the old contents."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusegen.capture.own_ops import own
from fusegen.ir import dtypes
from fusegen.ir.buffers import Buffer, coords_of
from fusegen.ir.expr import Expr, apply, in_range, value_of, where
from fusegen.ir.index import Index, dot, unflatten
from fusegen.ir.sizes import Size, canon, contiguous_strides, is_nonnegative
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.attention.formulas import as_scattered
from fusegen.lowering.ops.elementwise.arithmetic import floor_divide
from fusegen.lowering.ops.movement.indexing import advanced_index, clamped, position
from fusegen.lowering.ops.movement.views import diagonal_coords, reshaped, slice_start, wrapped
from fusegen.lowering.registry import Unsupported, aten, lowers
from fusegen.lowering.values import Value, as_value, replaced

SPARSE = 4  # rows of a table for each update, beyond which few of its rows get a gradient
_ATOMIC_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


def _atomic_copy(builder: Builder, base: Value) -> Buffer:
    """A buffer that holds the base in a type on which atomics work."""
    if base.dtype in _ATOMIC_TYPES:
        return builder.writable(base)
    if base.dtype.itemsize >= 4:
        raise Unsupported
    wide = torch.float32 if base.dtype.is_floating_point else torch.int32
    return builder.writable(base, builder.out._replace(dtype=wide))


def _as_result(builder: Builder, buffer: Buffer) -> Value | Buffer:
    return buffer if buffer.dtype is builder.out.dtype else Value.of(buffer)


def scattered(
    builder: Builder,
    base: Value,
    coords: Sequence[Index],
    source: Value,
    mode: str | None = None,
    mask: Expr | None = None,
) -> Value | Buffer:
    """`base` with each element of `source` written, or with a mode combined, at its coordinates."""
    target = builder.writable(base) if mode is None else _atomic_copy(builder, base)
    offset, source = target.offset(coords), source.to(base.dtype)
    if mode == "sum" and not mask and not torch.are_deterministic_algorithms_enabled():
        offset, source = as_scattered(builder, offset, source, target.numel)
    return _as_result(builder, builder.scatter(target, offset, source, mask, mode))


@lowers(own.with_order)
def with_order(builder: Builder, positions: Value, order: Value) -> Buffer:
    buffer = builder.define(positions, builder.out)
    builder.orders |= {buffer: order.expr.buffer} if order.expr.op == "read" else {}
    return buffer


@lowers(aten.index_put.default)
def index_put(
    builder: Builder,
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
    trusted: bool = False,
) -> Value | Buffer:
    (first, mask), *others = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    if not others and mask.dtype is torch.bool and values.numel == 1:
        chosen = reshaped(mask, [*mask.shape, *[1] * (x.rank - first - mask.rank)]).broadcast(x.shape).expr
        value = reshaped(values, ()).expr.to(x.dtype)
        return Value(
            x.shape, where(chosen, (x.expr.widen() + value.widen()).to(x.dtype) if accumulate else value, x.expr)
        )
    shape, coords = advanced_index(x.shape, indices, trusted)
    if values.rank > len(shape):
        values = reshaped(values, values.shape[values.rank - len(shape) :])
    return scattered(builder, x, coords, values.broadcast(shape), "sum" if accumulate else None)


lowers(aten._unsafe_index_put)(functools.partial(index_put, trusted=True))


@lowers(aten.put.default)
def put(builder: Builder, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value | Buffer:
    if index.numel == 0:
        return x
    coords = unflatten(position(index.expr, x.numel, wraps=True), x.shape)
    return scattered(builder, x, coords, reshaped(source, index.shape), "sum" if accumulate else None)


def along(x: Value, dim: int, index: Value, source: Any) -> tuple[list[Index], Value]:
    """The coordinates and the elements that scatter(dim, index, source) writes."""
    coords = coords_of(index.shape or [1])
    source = as_value(source, x.dtype)
    element = source.at(coords) if source.rank else source.expr
    target = position(index.expr, x.shape[dim] if x.rank else 1)
    return replaced(coords, x.dim(dim), target) if x.rank else [], Value(index.shape, element)


def _one_hot(builder: Builder, x: Value, dim: int, index: Value, source: Any, adds: bool) -> Value | None:
    """One write to each row of a constant, as in the gradient of a gather, is a select. The rest is never stored."""
    fill = builder.computed.get(x.expr.buffer, x.expr) if x.expr.op == "read" else x.expr
    if fill.op != "const" or not x.rank or tuple(index.shape) != tuple(replaced(x.shape, x.dim(dim), 1)):
        return None
    if x.dtype is torch.bool or x.dtype in dtypes.FP8 or not is_nonnegative(x.shape[dim] - 2):
        return None
    (places, written), dim = along(x, dim, index, source), x.dim(dim)
    element = written.to(x.dtype).expr
    element = (fill.widen() + element.widen()).to(x.dtype) if adds else element
    if element is fill:  # no select would be left to hold the check
        return None
    for place in places[dim].values:  # a sum along the row drops the comparison, and must not drop the check with it
        element = where(place >= 0, element, fill)
    return Value(x.shape, where(value_of(coords_of(x.shape)[dim]).eq(value_of(places[dim])), element, fill))


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(builder: Builder, x: Value, dim: int, index: Value, source: Any, reduce: str | None = None) -> Any:
    if reduce not in (None, "add"):
        raise Unsupported
    if index.numel == 0:
        return x
    selected = _one_hot(builder, x, dim, index, source, adds=bool(reduce))
    return selected or scattered(builder, x, *along(x, dim, index, source), reduce and "sum")


@lowers(aten.scatter_add.default)
def scatter_add(builder: Builder, x: Value, dim: int, index: Value, source: Value) -> Any:
    return scatter(builder, x, dim, index, source, "add")


def _counts(builder: Builder, shape: Sequence[Size], coords: Sequence[Index], source_shape: Sequence[Size]) -> Value:
    """How many elements of a source go to each position."""
    counts = builder.temporary(shape, torch.int32, "count")
    builder.fill(counts, as_value(0, torch.int32))
    ones = as_value(1, torch.int32).broadcast(source_shape)
    return Value.of(builder.scatter(counts, counts.offset(coords), ones, mode="sum"))


def _reduced_at(
    builder: Builder, x: Value, coords: Sequence[Index], source: Value, reduce: str, include_self: bool
) -> Value | Buffer:
    mode = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}.get(reduce)
    if mode is None:
        raise Unsupported  # there is no atomic product
    target = _atomic_copy(builder, x)
    if not include_self:
        neutral = 0 if mode == "sum" else dtypes.limits(x.dtype)[mode == "min"]
        target = builder.scatter(target, target.offset(coords), as_value(neutral, x.dtype).broadcast(source.shape))
    target = builder.scatter(target, target.offset(coords), source, mode=mode)
    if reduce != "mean":
        return _as_result(builder, target)
    total = Value.of(target).to(x.dtype).widen().expr
    count = apply("maximum", _counts(builder, x.shape, coords, source.shape).expr + int(include_self), 1).to(
        total.dtype
    )
    return Value(x.shape, total / count if x.dtype.is_floating_point else floor_divide(total, count))


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    builder: Builder, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Any:
    return x if index.numel == 0 else _reduced_at(builder, x, *along(x, dim, index, source), reduce, include_self)


def _rows(x: Value, dim: int, index: Value, source: Value) -> list[Index]:
    """The coordinates that index_add and index_copy write."""
    coords = coords_of(source.shape or [1])
    target = position(index.at([coords[x.dim(dim)]] * index.rank), x.shape[dim] if x.rank else 1)
    return replaced(coords, x.dim(dim), target) if x.rank else []


@lowers(aten.index_add.default)
def index_add(builder: Builder, x: Value, dim: int, index: Value, source: Value, alpha: Any = 1) -> Any:
    scaled = source.widen().map(lambda element: element * as_value(alpha, element.dtype).expr)
    return scattered(builder, x, _rows(x, dim, index, source), scaled, "sum")


@lowers(aten.index_reduce.default)
def index_reduce(
    builder: Builder, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Any:
    return _reduced_at(builder, x, _rows(x, dim, index, source), source, reduce, include_self)


@lowers(aten.index_copy.default)
def index_copy(builder: Builder, x: Value, dim: int, index: Value, source: Value) -> Any:
    return scattered(builder, x, _rows(x, dim, index, source), source)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(builder: Builder, x: Value, dim: int, index: Value, value: Any) -> Any:
    if index.numel == 0:
        return x
    dim = x.dim(dim)
    shape = replaced(x.shape, dim, index.numel)
    coords = coords_of(shape)
    chosen = position(index.at([coords[dim]] * index.rank), x.shape[dim] if x.rank else 1, wraps=True)
    # Repeated positions all get the same value, so their order cannot matter.
    target = builder.writable(x)
    offset = target.offset(replaced(coords, dim, chosen) if x.rank else [])
    return builder.scatter(target, offset, as_value(value, x.dtype).broadcast(shape))


def _sums_by_row(builder: Builder, grad: Value, ids: Value, count: Size, mask: Expr | None) -> Value:
    """For each update, the sum of all that have its row. They meet at one of their own numbers, so that the wide
    copy for the atomics is as large as the updates, and not as the table."""
    owners, coords = builder.temporary([count], torch.int64, "owner"), coords_of(grad.shape)
    numbers = Value(ids.shape, value_of(dot(coords_of(ids.shape), contiguous_strides(ids.shape))))
    builder.fill(owners, as_value(0, torch.int64))
    owners = builder.scatter(owners, position(ids.expr, count), numbers)
    sums = builder.temporary([ids.numel, grad.shape[-1]], torch.float32, "sums")
    builder.fill(sums, as_value(0, torch.float32))
    place = [clamped(Value.of(owners).at([position(ids.at(coords[:-1]), count)]), ids.numel), coords[-1]]
    return Value(grad.shape, Value.of(builder.scatter(sums, sums.offset(place), grad, mask, "sum")).at(place))


@lowers(aten.embedding_dense_backward)
def embedding_backward(
    builder: Builder, grad: Value, ids: Value, count: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> Any:
    coords = coords_of(grad.shape)
    row = ids.at(coords[:-1]).to(torch.int64)
    mask = None if padding_idx == -1 else row.ne(value_of(padding_idx))
    if scale_grad_by_freq:
        uses = _counts(builder, [count], [position(ids.expr, count)], ids.shape).at([position(row, count)])
        grad = grad.map(lambda g: (g.widen() / uses.to(g.widen().dtype)).to(g.dtype))
    zeros, place = as_value(0, grad.dtype).broadcast(builder.out.shape), [position(row, count), coords[-1]]
    is_sparse = is_nonnegative(ids.numel - 1) and SPARSE * builder.hints(ids.numel) <= builder.hints(count)
    if is_sparse and grad.dtype not in _ATOMIC_TYPES:
        target, sums = builder.writable(zeros), _sums_by_row(builder, grad, ids, count, mask)
        return builder.scatter(target, target.offset(place), sums, mask, may_collide=False)
    return scattered(builder, zeros, place, grad, "sum", mask)


def _with_slice(builder: Builder, x: Value, source: Value, dim: int, start: Size, step: Size) -> Value | Buffer:
    length = source.shape[dim]
    source = source.to(x.dtype)
    if x in builder.spare:
        coords = coords_of(source.shape)
        return scattered(builder, x, replaced(coords, dim, coords[dim] * step + start), source)
    coords = coords_of(x.shape)
    inside = in_range(coords[dim] - start, 0, canon(length * step))
    if step != 1:
        inside &= value_of((coords[dim] - start) % step) < 1
    element = source.at(replaced(coords, dim, (coords[dim] - start) // step), inside)
    return Value(x.shape, where(inside, element, x.expr))


@lowers(aten.slice_scatter)
def slice_scatter(
    builder: Builder, x: Value, source: Value, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Value | Buffer:
    return _with_slice(builder, x, source, x.dim(dim), slice_start(start, x.shape[dim]), step)


@lowers(aten.select_scatter)
def select_scatter(builder: Builder, x: Value, source: Value, dim: int, index: Size) -> Value | Buffer:
    slab = reshaped(source, replaced(x.shape, x.dim(dim), 1))
    return _with_slice(builder, x, slab, x.dim(dim), wrapped(index, x.shape[dim]), 1)


@lowers(aten.slice_backward)
def slice_backward(builder: Builder, grad: Value, shape: Any, dim: int, start: Size, end: Size, step: Size) -> Any:
    return slice_scatter(builder, as_value(0, grad.dtype).broadcast(builder.out.shape), grad, dim, start, end, step)


@lowers(aten.select_backward)
def select_backward(builder: Builder, grad: Value, shape: Any, dim: int, index: Size) -> Any:
    return select_scatter(builder, as_value(0, grad.dtype).broadcast(builder.out.shape), grad, dim, index)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(builder: Builder, x: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    return scattered(builder, x, diagonal_coords(coords_of(source.shape), x.rank, offset, dim1, dim2), source)


@lowers(aten.as_strided_scatter)
def as_strided_scatter(
    builder: Builder, x: Value, source: Value, size: Any, stride: Sequence[Size], storage_offset: Size = None
) -> Buffer:
    target = builder.writable(x)
    offset = dot(
        coords_of(source.shape), stride, 0 if storage_offset is None else canon(storage_offset - builder.out.offset)
    )
    # The write must stay among the elements that `x` itself covers.
    if target.span != target.numel or target.strides != builder.out.strides or not offset.is_within(target.span):
        raise Unsupported
    return builder.scatter(target, offset, source)


@lowers(own.add_if)
def add_if(builder: Builder, total: Value, term: Value, flag: Value) -> Buffer:
    target = builder.writable(total)
    added = Value(total.shape, Value.of(target).expr.widen() + term.expr.widen())
    return builder.scatter(target, target.offset(coords_of(total.shape)), added, apply("rarely", flag.expr))
