"""Finds the masks that lower a score by a finite number, and the rows in which they surely give a weight of zero.

That holds where the row's largest logit lies far above a bound on its masked ones. Other rows need all their keys.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from fusegen.ir.buffers import axes_of, coords_of
from fusegen.ir.expr import FALSE, TRUE, Expr, apply, const, rewrite, substitute, value_of, walk
from fusegen.ir.index import ZERO, Axis, index_of, volume
from fusegen.ir.sizes import Size, ceil_quotient, product
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.attention.formulas import dots_in, formula_of, in_memory
from fusegen.lowering.ops.attention.masks import conjuncts, is_unmasked
from fusegen.lowering.ops.movement.indexing import clamped
from fusegen.lowering.values import Value

LEAST_SCORES = 2**20  # of one head. With fewer, skipping does not repay the launches that check it
HIGHEST_MASK = -(2.0**13)  # a higher number is taken for a bias
LOWEST = torch.finfo(torch.bfloat16).min  # only an infinite score, or one as large as this, outweighs it
HUGE_SCORE = 2.0**90  # what a score under that mask is taken to be
UNDERFLOW = 128  # so far below the peak, a weight is exactly zero in float32
BLOCK = 128  # rows, as in the tables of a mask's holes

_FOLDS: dict[str, Callable[..., float]] = {"add": operator.add, "mul": operator.mul, "div": operator.truediv}
_FOLDS |= {"maximum": max, "minimum": min, "fma": lambda a, b, c: a * b + c}

Bound = Callable[[Expr], Expr | None]


class FiniteMask(NamedTuple):
    keep: Expr
    ceiling: Expr  # for each row: no logit that is not kept lies above it

    def is_void(self, peak: Expr) -> Expr:
        """For a row with that largest logit: whether the masked keys may count."""
        return ~((peak - self.ceiling > UNDERFLOW) & (peak < math.inf))


def _applied(op: str, *args: Expr | None) -> Expr | None:
    known = [arg for arg in args if arg and not (arg.op == "const" and math.isnan(arg.data))]
    if len(known) < len(args):
        return None
    is_constant = all(arg.op == "const" for arg in known)
    return const(_FOLDS[op](*(arg.data for arg in known)), known[0].dtype) if is_constant else apply(op, *known)


def _upper_bound(logit: Expr, of_term: Bound, bounds: dict[Expr, Expr]) -> Expr | None:
    """From the bounds of its terms, which are dots and biases. Rounding is monotonic, so the same ops bound it."""

    @functools.cache
    def upper(value: Expr) -> Expr | None:
        if value in bounds:
            return bounds[value]
        op, args = value.op, value.args[::-1] if value.op == "mul" and value.args[0].op == "const" else value.args
        if op in ("const", "tanh"):
            return value if op == "const" else const(1, value.dtype)
        if op == "cast" and all(x.dtype.is_floating_point and x.dtype.itemsize > 1 for x in (value, *args)):
            return (inside := upper(args[0])) and inside.to(value.dtype)
        if op in ("add", "maximum", "minimum"):
            return _applied(op, *map(upper, args))
        if op == "where":
            larger = _applied("maximum", *((bound := upper(arg)) and bound.widen() for arg in args[1:]))
            return larger and larger.to(value.dtype)
        if op in ("mul", "div", "fma") and args[1].op == "const" and 0 < args[1].data < math.inf:
            return _applied(op, *map(upper, args))
        if op == "sub" and dots_in(args[0]) and not dots_in(args[1]):
            return _applied("add", upper(args[0]), upper(-args[1]))
        return of_term(value) if op == "dot" or not dots_in(value) else None

    return upper(logit)


def _reduced(builder: Builder, combiner: str, value: Value, dims: Iterable[int]) -> Value:
    shape = tuple(axis.extent if axis in value.expr.axes else 1 for axis in axes_of(value.shape))
    return builder.reduce(combiner, [Value(shape, value.expr.widen())], [*dims], ["bound"])[0].map(in_memory)


def _bound_in_row(builder: Builder, shape: tuple[Size, ...], term: Expr) -> Expr | None:
    """A score is at most the sum of its query's magnitudes, times the largest magnitude among the keys."""
    col, last = axes_of(shape)[-1], len(shape) - 1
    if term.op == "dot":
        (inner,), bound = term.combined_axes, const(2, term.dtype)  # which leaves room for any rounding
        *coords, feature = coords_of(longer := (*shape, inner.extent))
        for side in term.args:
            sizes = Value(longer, abs(substitute(Value(shape, side).at(coords), {inner: feature}).widen()))
            combiner, dims = ("max", [last, last + 1]) if col in side.axes else ("sum", [last + 1])
            bound *= _reduced(builder, combiner, sizes, dims).at([*coords_of(shape), ZERO])
        return bound
    if term.op == "load" and builder.hints(term.buffer.numel) < builder.hints(volume(term.axes)):
        return _reduced(builder, "max", Value.of(term.buffer), range(len(term.buffer.shape))).expr.to(term.dtype)
    if term.op == "load" and volume(term.axes) == product(shape):  # to read it again costs more than skipping saves
        return None
    return _reduced(builder, "max", Value(shape, term), [last]).expr.to(term.dtype)


def _threshold(builder: Builder, shape: tuple[Size, ...], term: Expr) -> float | None:
    """For a term whose values only a tensor shows. It is searched for a mask if heads or queries share it."""
    (*_, col), nodes = axes_of(shape), walk([term])
    is_shared = any(axis.extent != 1 and axis not in term.axes for axis in axes_of(shape)[-3:-1])
    if term.op == "dot" or col not in term.axes or not is_shared:
        return None
    if term.op == "load" and builder.hints(term.buffer.numel) >= builder.hints(volume(term.axes)):
        return max(torch.finfo(term.dtype).min, LOWEST)
    sizes = [abs(n.data) for n in nodes if n.op == "const" and n.dtype.is_floating_point and math.isfinite(n.data)]
    return max(-max(sizes), LOWEST) if sizes and any(n.op == "load" for n in nodes) else None


def _cases(builder: Builder, logits: Value) -> Iterator[tuple[Expr, Expr, dict[Expr, Expr]]]:
    """Each test that may be a mask. Where it fails: the logit, and the bounds that some of its terms have."""
    dots, terms = {dot: dot for dot in dots_in(logits.expr)}, list[Expr]()
    tests = (n.args[0] for n in walk([logits.expr], dots) if n.op in ("where", "cast") and n.dtype.is_floating_point)
    for test in dict.fromkeys(test for test in tests if test.dtype is torch.bool):
        for keep, failed in ((test, FALSE), (~test, TRUE)):
            yield keep, rewrite([logits.expr], known=dots | {test: failed})[0], {}
    _upper_bound(logits.expr, terms.append, {})
    for term in terms:
        if threshold := _threshold(builder, logits.shape, term):
            yield ~(term.widen() <= threshold), logits.expr, {term: const(threshold, term.dtype)}


def _ceiling(masked: Expr, bounds: dict[Expr, Expr], in_row: Bound) -> Expr | None:
    """None unless it lies far below its score. Under the lowest number, no score needs to be measured."""
    huge = {dot: const(HUGE_SCORE, dot.dtype) for dot in dots_in(masked)}
    usual, worst = (_upper_bound(masked, lambda term: const(0, term.dtype), b) for b in (bounds, bounds | huge))
    if worst and worst.data <= LOWEST:
        ceiling = _upper_bound(masked, in_row, bounds | huge)
        return ceiling and _applied("maximum", ceiling.to(torch.float32), const(-HUGE_SCORE, torch.float32))
    ceiling = _upper_bound(masked, in_row, bounds) if usual and usual.data <= HIGHEST_MASK else None
    return ceiling and ceiling.to(torch.float32)


def finite_mask_of(builder: Builder, logits: Value, scale: float) -> FiniteMask | None:
    """It may emit the reductions that bound the logits."""
    is_long = builder.hints(product(logits.shape[-2:])) >= LEAST_SCORES
    if not (is_long and scale == 1 and builder.runs_triton(builder.device)):
        return None
    logits, masks = formula_of(builder, logits), list[FiniteMask]()
    known = {*conjuncts(is_unmasked(logits.expr, reads_biases=False))}
    in_row = functools.cache(functools.partial(_bound_in_row, builder, logits.shape))
    for keep, masked, bounds in _cases(builder, logits) if dots_in(logits.expr) else ():
        found = {test for mask in masks for test in (mask.keep, ~mask.keep)}
        is_new = found.isdisjoint(walk(bounds)) and not known.issuperset(conjuncts(keep))
        is_plain = all(n.op not in ("dot", "random") for n in walk([keep]))
        if is_new and is_plain and (ceiling := _ceiling(masked, bounds, in_row)):
            masks.append(FiniteMask(keep, ceiling))
    return functools.reduce(_both, masks) if masks else None


def _both(a: FiniteMask, b: FiniteMask) -> FiniteMask:
    return FiniteMask(a.keep & b.keep, a.ceiling if a.ceiling is b.ceiling else apply("maximum", a.ceiling, b.ceiling))


def in_any_of_block(builder: Builder, flags: Value) -> Expr:
    """For each row: whether the flag holds anywhere in its block. A table of a mask's holes can then follow it."""
    *leading, rows, _ = flags.shape
    shape = *leading, ceil_quotient(rows, BLOCK), BLOCK
    *coords, block, within = coords_of(shape)
    element = flags.at([*coords, clamped(value_of(block * BLOCK + within), rows), ZERO])
    (found,) = builder.reduce("max", [Value(shape, element.to(torch.int32))], [len(shape) - 1], ["is_void"])
    return in_memory(found.at([*coords, index_of(Axis(1, rows)) // BLOCK, ZERO])).ne(0)
