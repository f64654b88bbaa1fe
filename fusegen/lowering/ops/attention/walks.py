"""Attention's ops; see capture/attention/ops.py. Each takes the formula of its scores in, with the dots beneath it."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fusegen.capture.attention.ops import LOG2_E, own
from fusegen.ir.buffers import Buffer, axes_of, coords_of
from fusegen.ir.expr import (
    INNER,
    WALKED,
    Expr,
    apply,
    combine,
    const,
    dot_product,
    node,
    store,
    where,
)
from fusegen.ir.index import ZERO, Axis, Index, index_of, unflatten
from fusegen.ir.sizes import canon, product
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.attention.finite_masks import finite_mask_of, in_any_of_block
from fusegen.lowering.ops.attention.formulas import (
    MAX_DOTS,
    TILE,
    dots_in,
    formula_of,
    in_memory,
    is_tiled,
    operand_of,
    with_scores,
)
from fusegen.lowering.ops.attention.masks import is_unmasked
from fusegen.lowering.ops.movement.views import reshaped
from fusegen.lowering.ops.reducing.reductions import fold
from fusegen.lowering.registry import LOWERINGS, Unsupported, aten, lowers
from fusegen.lowering.values import Value, combine_values

LARGEST_MERGED_PEAK = 2.0**9  # in base 2. Rounding it then moves a weight by no more than 2^-16
PROGRAMS = 1024  # a sum over the batch is divided to give about so many


def _walked(builder: Builder, weights: Sequence[Value], values: Value) -> tuple[list[Expr], Expr, Axis]:
    """The elements of a product's operands at the result's coordinates, and the axis that they have in common."""
    walked, shape = Axis(WALKED, weights[0].shape[-1]), weights[0].shape
    *leading, row, col = coords_of((*shape[:-1], values.shape[-1]))
    elements = [formula_of(builder, each.broadcast(shape)).at([*leading, row, index_of(walked)]) for each in weights]
    return elements, operand_of(builder, values, [*leading, index_of(walked), col], shape[-2]), walked


def _emit(builder: Builder, results: dict[Buffer, Expr], mask: Expr | None = None) -> None:
    stores = (store(b, b.offset(coords_of(b.shape)), element.to(b.dtype), mask) for b, element in results.items())
    builder.emit(axes_of(next(iter(results)).shape), (), list(stores))


def _precision(builder: Builder, dtype: torch.dtype) -> str:
    """Of a dot, where one may be generated at all."""
    if not builder.generates_attention:
        raise Unsupported
    return "tf32" if dtype is torch.float32 and builder.uses_tf32(builder.device) else "exact"


@lowers(own.scores)
def scores(builder: Builder, left: Value, right: Value) -> Buffer:
    result, inner = builder.result_buffer(builder.out), Axis(INNER, left.shape[-1])
    *leading, row, col = coords_of(result.shape)

    def operand(side: Value, at: Index, other: Value) -> Expr:
        """One whose rows are all the same memory is copied, so that the dot has a side for each of its axes."""
        element = operand_of(builder, side, coords := [*leading, at, index_of(inner)], other.shape[-2])
        if at.axes <= element.axes:
            return element
        return in_memory(builder.fill(builder.temporary(side.shape, side.dtype, "rows"), side).at(coords))

    element = dot_product(operand(left, row, right), operand(right, col, left), inner, _precision(builder, left.dtype))
    if builder.runs_triton(builder.device):
        _emit(builder, {result: element})
    else:  # which multiplies tiles only inside a walk
        (total,) = combine("reduce", "sum", [element.args[0].widen() * element.args[1].widen()], [inner])
        builder.emit(axes_of(result.shape), [inner], [store(result, result.offset(coords_of(result.shape)), total)])
    builder.computed[result] = element
    builder.scored.add(result)
    return result


@lowers(own.weights)
def weights(builder: Builder, logits: Value, peak: Value, exponent: Value, scale: float = 1.0) -> Buffer:
    """A walk takes it in even where the logits were stored, and so sees which of them are masked out."""
    rate, logits = scale * LOG2_E, logits.widen()
    # Not a plain subtraction, in which a peak of +inf would be taken for a mask.
    below_peak = combine_values(lambda logit, top: apply("fma", top, -1.0, logit), logits, peak)
    power = combine_values(lambda logit, rest: apply("fma", logit, rate, rest), below_peak, exponent)
    if scale != 1:  # no bias has moved the logits, so they are rarely so large that they need their own subtraction

        def merged(top: Expr, rest: Expr) -> Expr:
            return where(abs(top * rate) < LARGEST_MERGED_PEAK, rest - top * rate, math.nan)

        def either(logit: Expr, shift: Expr, exact: Expr) -> Expr:
            return where(apply("rarely", shift.ne(shift)), exact, apply("fma", logit, rate, shift))

        power = combine_values(either, logits, builder.named(combine_values(merged, peak, exponent), "shift"), power)
    shares = power.map(lambda x: apply("quick_exp2", x))
    if mask := finite_mask_of(builder, logits, scale):
        counts = mask.keep | in_any_of_block(builder, peak.map(mask.is_void))
        shares = shares.map(lambda share: where(counts, share, 0))
    builder.scored.add(result := builder.define(shares, builder.out))
    return result


@lowers(own.unless_masked)
def unless_masked(builder: Builder, logits: Value, grad: Value) -> Buffer:
    """Only a gradient that is stored needs the select. A walk leaves out masked scores itself."""
    is_kept = formula_of(builder, logits).map(is_unmasked)
    result = builder.define(combine_values(lambda kept, x: where(kept, x, 0), is_kept, grad), builder.out)
    builder.computed[result] = grad.broadcast(result.shape).expr
    return result


def _factored(weight: Expr) -> tuple[Expr, Expr]:
    """As a formula and a constant, which can then be applied once for each result, and not for each score."""
    if weight.op == "mul" and weight.args[1].op == "const" and math.isfinite(weight.args[1].data):
        rest, factor = _factored(weight.args[0])
        return rest, factor * weight.args[1].to(torch.float32)
    if weight.op == "cast" and weight.args[0].dtype.is_floating_point:
        rest, factor = _factored(weight.args[0])
        is_rounded = rest.op == "cast" and rest.args[0].dtype is weight.dtype  # already, and once is enough
        if is_rounded or weight.dtype.itemsize > rest.dtype.itemsize:
            return rest.to(weight.dtype), factor
    if weight.op == "where" and weight.args[2].is_const(0):
        rest, factor = _factored(weight.args[1])
        return where(weight.args[0], rest, weight.args[2]), factor
    return weight, const(1, torch.float32)


@lowers(own.mix)
def mix(builder: Builder, shares: Value, values: Value, order: Any) -> Buffer:
    (weight,), value, walked = _walked(builder, [shares], values)
    (rest, factor), result = _factored(weight), builder.result_buffer(builder.out)
    # The weights are rounded to the values' dtype, and float16 has little range to spare.
    is_movable = value.dtype is not torch.float16 or (factor.op == "const" and 1 / 16 <= abs(factor.data) <= 1)
    weight, factor = (rest, factor) if is_movable else (weight, const(1, torch.float32))
    args, precision = (weight.to(value.dtype), value), _precision(builder, value.dtype)
    _emit(builder, {result: node("mix", torch.float32, args, (index_of(walked),), precision) * factor})
    return result


@lowers(own.attend)
def attend(
    builder: Builder,
    logits: Value,
    factors: Value | None,
    values: Value,
    order: Any,
    empty: float,
    is_offset: bool,
    scale: float = 1.0,
) -> list[Buffer]:
    (logit, factor), value, walked = _walked(builder, [logits, factors or Value((), const(1, torch.float32))], values)
    along, logit, rate = (index_of(walked),), logit.widen(), const(scale, torch.float32)

    def outputs(logit: Expr) -> tuple[Expr, Expr, Expr]:
        mixed = node("attend", torch.float32, (logit, value, factor, rate), along, _precision(builder, value.dtype))
        peak, total = (node(op, torch.float32, (logit, rate), along) for op in ("peak", "total"))
        normalized = node("where", torch.float32, (total.eq(0), const(empty, torch.float32), mixed * (1 / total)))
        return normalized, peak, apply("log", total)

    results = [builder.result_buffer(spec) for spec in builder.out]
    if not (mask := finite_mask_of(builder, logits, scale)):
        _emit(builder, dict(zip(results, outputs(logit), strict=True)))
        return results
    # The kept keys come first. A second loop redoes, with all their keys, the rows in which the others may count.
    keep = Value(logits.shape, mask.keep).at([*coords_of(results[0].shape)[:-1], *along])
    _, peak, log_total = of_kept = outputs(where(keep, logit, -math.inf))
    flags = builder.temporary(results[1].shape, torch.bool, "is_void")
    _emit(builder, dict(zip(results, of_kept, strict=True)) | {flags: mask.is_void(peak) | ~(log_total > -math.inf)})
    is_void, results = in_memory(Value.of(flags).expr), [builder.next_version(result) for result in results]
    _emit(builder, dict(zip(results, outputs(where(is_void, logit, -math.inf)), strict=True)), apply("rarely", is_void))
    return results


def _terms(element: Expr) -> list[Expr]:
    """The gradient of a bias that several layers share is a sum with a term for each."""
    inside = element
    while inside.op == "cast":
        inside = inside.args[0]
    if inside.op == "add" and len(dots_in(inside)) > MAX_DOTS and all(map(dots_in, inside.args)):
        return [term for side in inside.args for term in _terms(side)]
    return [element]


def _added_up(builder: Builder, sums: Value, dims: Sequence[int]) -> Value:
    """A sweep that leaves nothing to add stays a plain read, by which a later walk can take it over."""
    return sums if all(sums.shape[dim] == 1 for dim in dims) else fold(builder, "sum", sums, dims)


def _sum_along(builder: Builder, x: Value, dim: int) -> Value:
    """Over the last dimension or the one before it. The result has size 1 there."""
    walked, shape = Axis(WALKED, x.shape[dim]), [1 if d == dim else n for d, n in enumerate(x.shape)]
    element = x.at([index_of(walked) if d == dim else coord for d, coord in enumerate(coords_of(shape))])
    result = builder.temporary(shape, torch.float32, "sum")
    _emit(builder, {result: node("sweep", torch.float32, (element,), (index_of(walked),))})
    return Value.of(result)


def _sum_over_batch(builder: Builder, x: Value, dims: Sequence[int]) -> Value:
    """Each program adds up one tile over a chunk of the batch."""
    shape, summed = [1 if d in dims else n for d, n in enumerate(x.shape)], [x.shape[dim] for dim in dims]
    count, tiles = product(summed), -(-builder.hints(product(shape)) // TILE**2)
    divisors = (n for n in range(1, PROGRAMS // tiles + 1) if type(count) is int and count % n == 0 and n < count)
    chunks = max(divisors, default=1)
    walked, result = Axis(WALKED, canon(count // chunks)), builder.temporary([chunks, *shape], torch.float32, "sum")
    chunk, *coords = coords_of(result.shape)
    places: dict[int, Index] = dict(zip(dims, unflatten(chunk * walked.extent + index_of(walked), summed), strict=True))
    element = x.at([places.get(dim, coord if shape[dim] != 1 else ZERO) for dim, coord in enumerate(coords)])
    _emit(builder, {result: (total := node("sweep", torch.float32, (element,), (index_of(walked),)))})
    builder.batch_sums |= {result: total} if chunks == 1 else {}
    return reshaped(_added_up(builder, Value.of(result), [0]), shape)


_plain_sum = LOWERINGS[aten.sum.dim_IntList].rule


@lowers(aten.sum.default, aten.sum.dim_IntList)
def sum_of_scores(builder: Builder, x: Value, dim: Any = None, *args: Any, **kwargs: Any) -> Value:
    """The gradient of a bias, or of another tensor that the scores' formula has captured."""
    dims = [d for d in x.dims(dim) if x.shape[d] != 1]
    if builder.is_scored(x.expr) and dims and x.rank > 1 and 1 not in x.shape[-2:] and x.dtype.is_floating_point:
        terms = _terms(with_scores(builder, x.expr))
        if all(dots_in(term) and is_tiled(term, axes_of(x.shape)[-2:]) for term in terms):
            values = [Value(x.shape, in_memory(term.to(torch.float32))) for term in terms]
            is_along = dims[-1] >= x.rank - 2
            sums = [_sum_along(builder, v, dims[-1]) if is_along else _sum_over_batch(builder, v, dims) for v in values]
            total = combine_values(lambda *each: sum(each[1:], each[0]), *sums)
            return reshaped(_added_up(builder, total, dims), builder.out.shape)
    return _plain_sum(builder, x, dim, *args, **kwargs)
