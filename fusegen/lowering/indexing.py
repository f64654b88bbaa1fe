"""Reads at positions that other tensors hold. Every position is checked, as eager checks it."""

from collections.abc import Sequence
from typing import Any

import torch

from fusegen.ir.buffers import coords_of
from fusegen.ir.expr import Expr, as_index, checked, value_of, where
from fusegen.ir.index import Index, Loaded, index_of
from fusegen.ir.sizes import Size
from fusegen.lowering.builder import Builder
from fusegen.lowering.registry import Unsupported, aten, lowers
from fusegen.lowering.values import Value, broadcast_shape, replaced


def position(value: Expr, extent: Size, wraps: bool = False, mask: Expr | None = None) -> Index:
    """An element of an index tensor as a coordinate. If it `wraps`, negative values count from the end."""
    if extent == 0:
        raise Unsupported  # no position is valid, so ATen raises
    value = value.to(torch.int64)
    if (known := as_index(value)) is not None and known.is_within(extent):
        return known
    if wraps:
        value = where(value < 0, value + value_of(extent), value)
    return index_of(Loaded(checked(value, extent, mask), extent))


def advanced_index(shape: Sequence[Size], indices: Sequence[Value | None]) -> tuple[tuple[Size, ...], list[Index]]:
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
    return result, [
        position(given[dim].broadcast(common).at(inside), extent, wraps=True) if dim in given else next(outside)
        for dim, extent in enumerate(shape)
    ]


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(builder: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    shape, coords = advanced_index(x.shape, indices)
    return Value(shape, x.at(coords))


@lowers(aten.gather.default)
def gather(builder: Builder, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if index.numel == 0:
        return Value((), index.expr)
    x = x if x.rank else x.broadcast([1])
    coords = coords_of(index.shape or [1])
    return Value(index.shape, x.at(replaced(coords, x.dim(dim), position(index.expr, x.shape[dim]))))


@lowers(aten.index_select.default)
def index_select(builder: Builder, x: Value, dim: int, index: Value) -> Value:
    x = x if x.rank else x.broadcast([1])
    dim, coords = x.dim(dim), coords_of(builder.out.shape or [1])
    chosen = position(index.at([coords[dim]] * index.rank), x.shape[dim])
    return Value(builder.out.shape, x.at(replaced(coords, dim, chosen)))


@lowers(aten.embedding)
def embedding(builder: Builder, weight: Value, ids: Value, *_: Any, **__: Any) -> Value:
    return weight.reindex(builder.out.shape, lambda c: [position(ids.at(c[:-1]), weight.shape[0]), c[-1]])
