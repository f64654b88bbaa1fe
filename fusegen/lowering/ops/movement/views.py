"""Views, and copies that only move elements about: each is a map from result coordinates to source coordinates."""

from collections.abc import Sequence
from typing import Any

import torch

from fusegen.ir.buffers import axes_of
from fusegen.ir.expr import bitcast, load
from fusegen.ir.index import ZERO, Index, dot, index_of, unflatten
from fusegen.ir.sizes import Size, canon, contiguous_strides, if_at_most, is_nonnegative, larger
from fusegen.lowering.builder import Builder
from fusegen.lowering.registry import Unsupported, aten, lowers, prims
from fusegen.lowering.values import Value, replaced


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    own, wanted = ([n for n in sizes if n != 1] for sizes in (x.shape, shape))
    if own == wanted:  # also right for sizes of which nothing can be proved

        def same(coords: list[Index]) -> list[Index]:
            moving = iter([coord for coord, n in zip(coords, shape, strict=True) if n != 1])
            return [ZERO if n == 1 else next(moving) for n in x.shape]

        return x.reindex(shape, same)
    return x.reindex(shape, lambda coords: unflatten(dot(coords, contiguous_strides(shape)), x.shape))


def permuted(x: Value, order: Sequence[int]) -> Value:
    order = [x.dim(dim) for dim in order]
    return x.reindex([x.shape[dim] for dim in order], lambda c: [c[order.index(dim)] for dim in range(x.rank)])


def sliced(x: Value, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
    return x.reindex(replaced(x.shape, dim, length), lambda c: replaced(c, dim, c[dim] * step + start))


def wrapped(position: Size, extent: Size) -> Size:
    """A position that counts from the end if it is negative."""
    if is_nonnegative(position):
        return position
    return (
        canon(position + extent)
        if is_nonnegative(-position - 1)
        else if_at_most(0, position, position, position + extent)
    )


def slice_start(start: Size | None, extent: Size) -> Size:
    if start is None:
        return 0
    start = wrapped(start, extent)
    # A start past the end belongs to an empty slice, which reads nothing.
    return start if is_nonnegative(start) else larger(start, 0)


@lowers(aten.alias, aten.detach, aten.lift_fresh, prims.view_of, view=True)
def alias(builder: Builder, x: Value) -> Value:
    return x


@lowers(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, view=True)
@lowers(prims.squeeze, prims.split_dim, prims.collapse_view, view=True)
def reshape(builder: Builder, x: Value, *_: Any) -> Value:
    return reshaped(x, builder.out.shape)


lowers(aten.view_copy.default)(reshape)  # unlike a view, it takes any strides


@lowers(aten.view.dtype, view=True)
def reinterpret(builder: Builder, x: Value, dtype: torch.dtype) -> Value:
    if dtype.itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype):
        raise Unsupported
    return x.map(lambda element: bitcast(element, dtype))


@lowers(aten.permute, prims.transpose, view=True)
def permute(builder: Builder, x: Value, order: Sequence[int]) -> Value:
    return permuted(x, order)


@lowers(aten.t, aten.transpose.int, view=True)
def transpose(builder: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {x.dim(first): x.dim(second), x.dim(second): x.dim(first)}
    return permuted(x, [swap.get(dim, dim) for dim in range(x.rank)])


@lowers(aten.expand, view=True)
def expand(builder: Builder, x: Value, *_: Any, **__: Any) -> Value:
    return x.broadcast(builder.out.shape)


@lowers(prims.broadcast_in_dim, view=True)
def broadcast_in_dim(builder: Builder, x: Value, shape: Sequence[Size], dims: Sequence[int]) -> Value:
    return x.reindex(builder.out.shape, lambda c: [ZERO if n == 1 else c[dim] for n, dim in zip(x.shape, dims)])


@lowers(aten.slice.Tensor, view=True)
def slice_(builder: Builder, x: Value, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1) -> Value:
    dim = x.dim(dim)
    return sliced(x, dim, slice_start(start, x.shape[dim]), builder.out.shape[dim], step)


@lowers(aten.select.int, view=True)
def select(builder: Builder, x: Value, dim: int, position: Size) -> Value:
    dim = x.dim(dim)
    fixed = index_of(wrapped(position, x.shape[dim]))
    return x.reindex(builder.out.shape, lambda c: [*c[:dim], fixed, *c[dim:]])


lowers(aten.select_copy.int)(select)  # the gradient of a `scan` uses it


@lowers(aten.split.Tensor, aten.split_with_sizes, view=True)
def split(builder: Builder, x: Value, _: Any, dim: int = 0) -> list[Value]:
    dim, start, parts = x.dim(dim), 0, []
    for spec in builder.out:
        parts.append(sliced(x, dim, start, spec.shape[dim]))
        start = canon(start + spec.shape[dim])
    return parts


@lowers(aten.unbind.int, view=True)
def unbind(builder: Builder, x: Value, dim: int = 0) -> list[Value]:
    return [reshaped(sliced(x, x.dim(dim), at, 1), spec.shape) for at, spec in enumerate(builder.out)]


def diagonal_coords(coords: Sequence[Index], rank: int, offset: int, first: int, second: int) -> list[Index]:
    others = iter(coords[:-1])
    along = {first % rank: coords[-1] + larger(-offset, 0), second % rank: coords[-1] + larger(offset, 0)}
    return [along[dim] if dim in along else next(others) for dim in range(rank)]


@lowers(aten.diagonal.default, view=True)
def diagonal(builder: Builder, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return x.reindex(builder.out.shape, lambda c: diagonal_coords(c, x.rank, offset, dim1, dim2))


@lowers(aten.unfold, view=True)
def unfold(builder: Builder, x: Value, dim: int, size: Size, step: Size) -> Value:
    if x.rank == 0:
        return x.broadcast(builder.out.shape)
    return x.reindex(builder.out.shape, lambda c: replaced(c[:-1], x.dim(dim), c[x.dim(dim)] * step + c[-1]))


@lowers(aten.as_strided.default, prims.as_strided, view=True)
def as_strided(builder: Builder, x: Value, size: Any, stride: Any, storage_offset: Size = None) -> Value:
    assert builder.base is not None
    (buffer, base), out = builder.base, builder.out
    # An input's own offset may differ from call to call, and a given offset counts from the storage's start.
    is_absolute = storage_offset is not None and buffer.storage not in builder.computed
    if is_absolute or buffer.strides != base.strides or buffer.dtype is not x.dtype:
        raise Unsupported
    return Value.build(out.shape, lambda c: load(buffer, dot(c, out.strides, canon(out.offset - base.offset))))


@lowers(aten.flip, prims.rev)
def flip(builder: Builder, x: Value, dims: Sequence[int]) -> Value:
    flipped = {x.dim(dim) for dim in dims}
    return x.reindex(x.shape, lambda c: [-i + (x.shape[d] - 1) if d in flipped else i for d, i in enumerate(c)])


@lowers(aten.roll)
def roll(builder: Builder, x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    if x.numel == 0:
        return x
    rolled = x if dims and x.rank else reshaped(x, [x.numel])
    coords = [index_of(axis) for axis in axes_of(rolled.shape)]
    for shift, dim in zip(shifts, map(rolled.dim, dims or [0]), strict=True):
        coords[dim] = (coords[dim] + index_of(-shift) % rolled.shape[dim]) % rolled.shape[dim]
    return reshaped(Value(rolled.shape, rolled.at(coords)), x.shape)


@lowers(aten.repeat)
def repeat(builder: Builder, x: Value, repeats: Sequence[Size]) -> Value:
    return x.reindex(builder.out.shape, lambda c: [i % n for i, n in zip(c[len(c) - x.rank :], x.shape, strict=True)])
