"""Tensors while they are being lowered, and the rules of broadcasting and type promotion."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from fusegen.ir.buffers import Buffer, axes_of, coords_of
from fusegen.ir.expr import Expr, const, read, scalar, substitute, value_of
from fusegen.ir.index import ZERO, Index
from fusegen.ir.sizes import Size, product


class Spec(NamedTuple):
    """What eager would give: everything about a tensor but its values."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    offset: Size = 0


@dataclass(frozen=True)
class Value:
    """A tensor as a formula: `expr` is the element at `coords_of(shape)`. A view is a read at other coordinates."""

    shape: tuple[Size, ...]
    expr: Expr

    @staticmethod
    def of(buffer: Buffer) -> Value:
        return Value(buffer.shape, read(buffer, coords_of(buffer.shape)))

    @staticmethod
    def build(shape: Sequence[Size], element: Callable[[list[Index]], Expr]) -> Value:
        return Value(tuple(shape), element(list(coords_of(shape))))

    @property
    def dtype(self) -> torch.dtype:
        return self.expr.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def at(self, coords: Sequence[Index], mask: Expr | None = None) -> Expr:
        """The element at these coordinates, which need be in range only where the mask holds."""
        return substitute(self.expr, dict(zip(axes_of(self.shape), coords, strict=True)), mask)

    def reindex(self, shape: Sequence[Size], source: Callable[[list[Index]], Sequence[Index]]) -> Value:
        """The tensor of `shape` whose element at some coordinates is ours at `source(coordinates)`."""
        return Value.build(shape, lambda coords: self.at(source(coords)))

    def broadcast(self, shape: Sequence[Size]) -> Value:
        tail = shape[len(shape) - self.rank :]
        if all(own == 1 or own == wanted for own, wanted in zip(self.shape, tail, strict=True)):
            return Value(tuple(shape), self.expr)
        # Sizes can be equal without being spelled alike.
        return self.reindex(shape, lambda c: [ZERO if n == 1 else i for n, i in zip(self.shape, c[-self.rank :])])

    def map(self, formula: Callable[[Expr], Expr]) -> Value:
        return Value(self.shape, formula(self.expr))

    def to(self, dtype: torch.dtype) -> Value:
        return Value(self.shape, self.expr.to(dtype))

    def widen(self) -> Value:
        return Value(self.shape, self.expr.widen())

    def dim(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def dims(self, dims: int | Iterable[int] | None) -> tuple[int, ...]:
        """Dimensions to reduce, counted from the left. None or an empty list means all."""
        listed = [dims] if isinstance(dims, int) else list(dims or range(self.rank))
        return tuple(sorted({self.dim(dim) for dim in listed})) if self.rank else ()


def broadcast_shape(values: Iterable[Value]) -> tuple[Size, ...]:
    shape: list[Size] = []
    for value in values:
        shape[:0] = [1] * (value.rank - len(shape))
        for back, extent in enumerate(reversed(value.shape), 1):
            if shape[-back] == 1:
                shape[-back] = extent
    return tuple(shape)


def combine_values(formula: Callable[..., Expr], *values: Value) -> Value:
    """Apply a formula to the elements of tensors that broadcast together."""
    shape = broadcast_shape(values)
    return Value(shape, formula(*(value.broadcast(shape).expr for value in values)))


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def is_number(arg: Any) -> bool:
    return isinstance(arg, bool | int | float | sympy.Basic)


def number_dtype(arg: Any) -> torch.dtype:
    if isinstance(arg, bool) or (isinstance(arg, sympy.Basic) and not isinstance(arg, sympy.Expr)):
        return torch.bool
    return torch.int64 if isinstance(arg, int) or getattr(arg, "is_integer", None) is True else torch.float64


def number(arg: Any, dtype: torch.dtype) -> Expr:
    """A Python or symbolic number as an element of `dtype`."""
    if not isinstance(arg, sympy.Basic):
        return const(arg, dtype)
    own = number_dtype(arg)
    if own is torch.int64:
        return value_of(arg).to(dtype)
    return (scalar(arg, torch.int64).ne(0) if own is torch.bool else scalar(arg, own)).to(dtype)


def as_value(arg: Any, dtype: torch.dtype) -> Value:
    return arg.to(dtype) if isinstance(arg, Value) else Value((), number(arg, dtype))


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def promoted_dtype(args: Iterable[Any]) -> torch.dtype:
    """Eager's common type: 0-dim tensors, and then numbers, count only if they are of a higher category."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for arg in args:
        if isinstance(arg, Value):
            tiers[arg.rank == 0].append(arg.dtype)
        elif is_number(arg):
            tiers[2].append(torch.get_default_dtype() if number_dtype(arg) is torch.float64 else number_dtype(arg))
    winners = [functools.reduce(torch.promote_types, tier) for tier in tiers if tier]
    return functools.reduce(lambda held, new: new if _category(new) > _category(held) else held, winners)
