"""Sums and means of bags of embeddings, and their gradients.

Bags of one length, which a 2-D input makes, are a plain reduction. Others are cut into pieces of a fixed length, so
that every program has the same work however uneven the bags are. One atomic then adds each piece to its bag.
"""

from typing import Any, NamedTuple

import torch

from fusegen.ir.buffers import coords_of
from fusegen.ir.expr import TRUE, Expr, apply, as_index, checked, value_of, where
from fusegen.ir.index import Index, index_of
from fusegen.ir.sizes import Size, canon, ceil_quotient, exact_quotient, next_power_of_2
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.movement.indexing import clamped, count_at_most, position, read_checked
from fusegen.lowering.ops.movement.scatter import embedding_backward
from fusegen.lowering.ops.movement.views import reshaped
from fusegen.lowering.ops.reducing.reductions import fold
from fusegen.lowering.registry import Unsupported, aten, lowers
from fusegen.lowering.values import Value, as_value

_SUM, _MEAN = 0, 1  # ATen's numbers for the modes
LONGEST_PIECE = 32


def _stored(builder: Builder, value: Value, label: str) -> Value:
    """Worked out once, and not again for each feature."""
    return builder.fill(builder.temporary(value.shape, value.dtype, label), value)


class _EvenBags(NamedTuple):
    bags: Size
    length: Size

    def lengths(self) -> Value:
        return as_value(self.length, torch.int64).broadcast([self.bags])

    def owners(self, total: Size) -> Value:
        return Value.build([total], lambda at: value_of(at[0] // self.length))

    def sums(self, builder: Builder, rows: Value) -> Value:
        terms = reshaped(rows, [self.bags, self.length, rows.shape[1]])
        return reshaped(fold(builder, "sum", terms, [1], "bag"), [self.bags, rows.shape[1]])


class _RaggedBags(NamedTuple):
    starts: Value
    ends: Value

    def lengths(self) -> Value:
        return Value(self.starts.shape, self.ends.expr - self.starts.expr)

    def owners(self, total: Size) -> Value:
        return Value.build([total], lambda at: count_at_most(self.starts, value_of(at[0])) - 1)

    def sums(self, builder: Builder, rows: Value) -> Value:
        (total, width), (bags,) = rows.shape, self.starts.shape
        usual = -(-builder.hints(total) // builder.hints(bags))
        length = min(next_power_of_2(max(usual, 2)), LONGEST_PIECE)
        # A bag's first piece. This leaves room for the pieces of all earlier bags, and needs no running sum.
        firsts = Value.build([bags], lambda at: value_of(at[0]) + (self.starts.at(at) >> (length.bit_length() - 1)))
        pieces = canon(bags + ceil_quotient(total, length))
        owners = _stored(builder, Value.build([pieces], lambda at: count_at_most(firsts, value_of(at[0])) - 1), "bag")

        def place(piece: Index, step: Any) -> tuple[Index, Expr, Expr]:
            """The piece's bag, one of its rows, and whether the bag reaches that far."""
            bag = clamped(owners.at([piece]), bags)
            row = self.starts.at([bag]) + (value_of(piece) - firsts.at([bag])) * length + step
            return bag, row, row < self.ends.at([bag])

        def term(at: list[Index]) -> Expr:
            bag, row, is_inside = place(at[0], value_of(at[1]))
            # Beyond its bag, a piece reads the bag's last row again, which is in the cache.
            last = self.ends.at([bag]) - 1
            return where(is_inside, rows.at([clamped(apply("minimum", row, last), total), at[2]]), 0)

        parts = reshaped(
            fold(builder, "sum", Value.build([pieces, length, width], term), [1], "piece"), [pieces, width]
        )
        builder.fill(sums := builder.temporary([bags, width], parts.dtype, "sums"), as_value(0, parts.dtype))
        piece, feature = coords_of(parts.shape)
        bag, _, is_used = place(piece, 0)
        return Value.of(builder.scatter(sums, sums.offset([bag, feature]), parts, is_used, "sum"))


def _ragged(builder: Builder, offsets: Value, bags: Size, total: Size) -> _RaggedBags:
    """On a GPU, eager takes the bags to cover the whole input, whatever the first and the closing offset say."""
    (bag,), is_cpu = coords_of([bags]), builder.device.type == "cpu"
    number, start = value_of(bag), offsets.at([bag]).to(torch.int64)
    start = where(number.eq(0), -abs(start) if is_cpu else 0, start)  # on the CPU it must be 0
    end = offsets.at([clamped(number + 1, offsets.numel)]).to(torch.int64)
    if not is_cpu or offsets.numel == bags:
        end = where(number.eq(value_of(bags - 1)), value_of(total), end)
    limit = canon(total + 1)
    start, end = checked(start, limit), checked(where(end < start, -1, end), limit)
    return _RaggedBags(_stored(builder, Value((bags,), start), "start"), _stored(builder, Value((bags,), end), "end"))


def _even(builder: Builder, offsets: Value, bags: Size, total: Size) -> _EvenBags | None:
    """If the offsets are an `arange` that divides the input."""
    is_whole = offsets.expr.op == "read" and offsets == Value.of(offsets.expr.buffer)
    formula = builder.computed.get(offsets.expr.buffer) if is_whole else None
    length = exact_quotient(total, bags)
    if formula is None or length is None:
        return None
    start = as_index(formula.args[0] if formula.op == "cast" else formula)
    return _EvenBags(bags, length) if start == coords_of(offsets.shape)[0] * length else None


def _is_counted(ids: Value, padding_idx: Size) -> Value:
    return ids.map(lambda row: TRUE if padding_idx == -1 else row.to(torch.int64).ne(value_of(padding_idx)))


def _embedded(weight: Value, ids: Value) -> Value:
    def element(at: list[Index]) -> Expr:
        return read_checked(weight, [position(ids.at(at[:1]), weight.shape[0]), at[1]]).widen()

    return Value.build([ids.numel, weight.shape[1]], element)


def _times(rows: Value, factors: Value | None) -> Value:
    return rows if factors is None else rows.map(lambda r: r * factors.at(coords_of(rows.shape)[:1]).to(r.dtype))


def _averaged(sums: Value, sizes: Value) -> Value:
    """An empty bag gives zeros."""
    return sums.map(lambda total: total / apply("maximum", sizes.at(coords_of(sums.shape)[:1]), 1).to(total.dtype))


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    builder: Builder,
    weight: Value,
    ids: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: Size = -1,
) -> list[Value]:
    """The result, each row's bag, each bag's size, and a tensor that only the mode "max" fills."""
    result, owners_spec, sizes_spec, _ = builder.out
    is_valid = (weight.rank, ids.rank, offsets.rank) == (2, 1, 1) and (
        per_sample_weights or weight
    ).dtype is weight.dtype
    if mode not in (_SUM, _MEAN) or not is_valid or 0 in (*result.shape, ids.numel):
        raise Unsupported
    count, total = result.shape[0], ids.numel
    even = _even(builder, offsets, count, total)
    bags, is_counted = even or _ragged(builder, offsets, count, total), _is_counted(ids, padding_idx)
    rows = _times(_embedded(weight, ids), per_sample_weights)
    sums = bags.sums(builder, rows.map(lambda element: where(is_counted.at(coords_of(rows.shape)[:1]), element, 0)))
    ones = reshaped(is_counted, [total, 1]).to(torch.int32)
    sizes = bags.lengths() if padding_idx == -1 else reshaped(bags.sums(builder, ones), [count])
    nothing = as_value(0, torch.int64)
    return [
        _averaged(sums, sizes) if mode == _MEAN else sums,
        nothing if 0 in owners_spec.shape else bags.owners(total),
        sizes.reindex(sizes_spec.shape, lambda at: [clamped(value_of(at[0]), count)]),  # may have one for each offset
        nothing,
    ]


def _spread(builder: Builder, grad: Value, ids: Value, offsets: Value, owners: Value) -> Value:
    """For each row of the input, the gradient of its bag."""
    if ids.rank != 1 or 0 in (*grad.shape, ids.numel):
        raise Unsupported
    if owners.numel == 0:  # on the CPU, the forward pass may leave them out
        owners = _stored(builder, _RaggedBags(offsets.to(torch.int64), offsets).owners(ids.numel), "bag")
    rows = grad.reindex([ids.numel, grad.shape[1]], lambda at: [clamped(owners.at(at[:1]), grad.shape[0]), at[1]])
    if builder.device.type != "cpu" or offsets.numel == grad.shape[0]:
        return rows
    closing = offsets.at([index_of(grad.shape[0])]).to(torch.int64)
    return rows.map(lambda element: where(value_of(coords_of(rows.shape)[0]) < closing, element, 0))


@lowers(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    builder: Builder,
    grad: Value,
    ids: Value,
    offsets: Value,
    owners: Value,
    sizes: Value,
    maximum_ids: Value,
    count: Size,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    padding_idx: Size = -1,
) -> Any:
    if mode not in (_SUM, _MEAN) or sparse or scale_grad_by_freq:
        raise Unsupported
    shares = _averaged(grad.widen(), sizes) if mode == _MEAN else grad.widen()
    rows = _times(_spread(builder, shares, ids, offsets, owners), per_sample_weights)
    return embedding_backward(builder, rows.to(grad.dtype), ids, count, padding_idx, scale_grad_by_freq=False)


@lowers(aten._embedding_bag_per_sample_weights_backward.default)
def per_sample_weights_backward(
    builder: Builder,
    grad: Value,
    weight: Value,
    ids: Value,
    offsets: Value,
    owners: Value,
    mode: int,
    padding_idx: Size = -1,
) -> Value:
    rows = _spread(builder, grad.widen(), ids, offsets, owners)
    products = reshaped(fold(builder, "sum", rows.map(lambda g: g * _embedded(weight, ids).expr), [1]), ids.shape)
    return products.map(lambda total: where(_is_counted(ids, padding_idx).expr, total, 0))
