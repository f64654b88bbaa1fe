"""Reductions and scans as monoids on tuples.

Merging states is associative, so one definition serves a row that is held, looped over, or split between programs.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from fusegen.ir.dtypes import NARROW_FLOATS, SIGNED_OF_SIZE, Number, limits
from fusegen.ir.expr import Expr, apply, bitcast, const, where

State: TypeAlias = Sequence[Expr]
Fold: TypeAlias = Callable[[str, Expr], Expr]  # a primitive reduction (sum, prod, max or min) of a block


class Combiner(NamedTuple):
    identity: Callable[[State], Sequence[Number]]
    merge: Callable[[State, State], State]  # the earlier state comes first
    collapse: Callable[[State, Fold], State]  # merges a whole block of states, in terms of primitive reductions


def identity(name: str, like: State) -> tuple[Expr, ...]:
    return tuple(const(value, part.dtype) for value, part in zip(COMBINERS[name].identity(like), like, strict=True))


def _primitive(name: str, op: str, neutral: Callable[[torch.dtype], Number]) -> Combiner:
    return Combiner(
        lambda state: [neutral(state[0].dtype)],
        lambda a, b: [apply(op, a[0], b[0])],
        lambda state, fold: [fold(name, state[0])],
    )


def add_term(total: Expr, term: Expr) -> Expr:
    """The product of two half-precision numbers is exact in float32, so to fuse it with the add changes nothing."""
    if term.op in ("mul", "fma") and all(a.op == "cast" and a.args[0].dtype in NARROW_FLOATS for a in term.args[:2]):
        return apply("fma", *term.args[:2], add_term(total, term.args[2]) if term.op == "fma" else total)
    return total + term


def _merge_moments(a: State, b: State) -> State:
    count = a[2] + b[2]
    share = b[2] / apply("maximum", count, 1)
    delta = b[0] - a[0]
    spread = where((a[2] * b[2]).eq(0), 0, delta * delta * a[2] * share)
    return [a[0] + delta * share, a[1] + b[1] + spread, count]


def _collapse_moments(state: State, fold: Fold) -> State:
    means, squares, counts = state
    count = fold("sum", counts)
    mean = fold("sum", means * counts) / apply("maximum", count, 1)
    spread = (means - mean) * (means - mean)
    if not counts.is_const(1):
        spread = squares + where(counts.eq(0), 0, spread * counts)
    return [mean, fold("sum", spread), count]


def add_observation(state: State, value: Expr, count: Expr) -> State:
    """Welford's update of moments by their `count`-th value: cheaper than a merge where lanes share the count."""
    delta = value - state[0]
    mean = apply("fma", delta, apply("quick_div", 1, count), state[0])
    return [mean, apply("fma", delta, value - mean, state[1]), count]


def exp_below(value: Expr, peak: Expr) -> Expr:
    """exp(value - peak), which is 0 and not NaN where both are -inf."""
    return apply("quick_exp", value - where(peak.eq(-math.inf), 0, peak))


def flushed(term: Expr) -> Expr:
    """A cheaper form for a term of a total of exponentials. The peak's own is 1, so a subnormal one may be 0."""
    is_exponential = term.op == "quick_exp" and term.dtype is torch.float32
    return apply("quick_exp2", term.args[0] * math.log2(math.e)) if is_exponential else term


def _merge_exponentials(a: State, b: State) -> State:
    peak = apply("maximum", a[0], b[0])
    return [peak, a[1] * flushed(exp_below(a[0], peak)) + b[1] * flushed(exp_below(b[0], peak))]


def _collapse_exponentials(state: State, fold: Fold) -> State:
    peak = fold("max", state[0])
    return [peak, fold("sum", state[1] * exp_below(state[0], peak))]


def _is_nan(value: Expr) -> Expr:
    return value.ne(value) if value.dtype.is_floating_point else const(False, torch.bool)


def _extreme(name: str, last_wins: bool) -> Combiner:
    """(value, position) of the largest or smallest element. NaN beats everything."""

    def merge(a: State, b: State) -> State:
        beats = (b[0] > a[0] if name == "max" else b[0] < a[0]) | (_is_nan(b[0]) & ~_is_nan(a[0]))
        tied = b[0].eq(a[0]) | (_is_nan(a[0]) & _is_nan(b[0]))
        wins = beats | (tied & (b[1] > a[1] if last_wins else b[1] < a[1]))
        return [where(wins, b[0], a[0]), where(wins, b[1], a[1])]

    def neutral(state: State) -> list[Number]:
        return [limits(state[0].dtype)[name == "min"], -1 if last_wins else limits(state[1].dtype)[1]]

    def collapse(state: State, fold: Fold) -> State:
        best = fold(name, state[0])
        candidates = where(state[0].eq(best) | _is_nan(state[0]), state[1], neutral(state)[1])
        return [best, fold("max" if last_wins else "min", candidates)]

    return Combiner(neutral, merge, collapse)


def add_later(name: str, state: State, element: State) -> State:
    """The merge of argmax or argmin where the element is known to come later, so that a tie never goes to it."""
    no_better = element[0] <= state[0] if name == "argmax" else element[0] >= state[0]
    wins = ~no_better & ~_is_nan(state[0])
    return [where(wins, element[0], state[0]), where(wins, element[1], state[1])]


def log_add_exp(a: Expr, b: Expr) -> Expr:
    high, low = apply("maximum", a, b), apply("minimum", a, b)
    return where(a.eq(b) & abs(a).eq(math.inf), a, high + apply("log1p", apply("exp", low - high)))


def _collapse_log_sum(state: State, fold: Fold) -> State:
    peak, total = _collapse_exponentials([state[0], const(1, state[0].dtype)], fold)
    return [where(peak.eq(math.inf), peak, peak + apply("log", total))]


def _merge_runs(a: State, b: State) -> State:
    key = apply("maximum", a[1], b[1])
    return [where(a[1].eq(key), a[0], -0.0) + where(b[1].eq(key), b[0], -0.0), key]


def _collapse_signed_sum(state: State, fold: Fold) -> State:
    total = fold("sum", terms := state[0])
    if terms.dtype.is_floating_point:  # a fold may start from +0.0, but a sum of negative zeros is negative
        bits = bitcast(terms, SIGNED_OF_SIZE[terms.dtype.itemsize])
        total = where(total.eq(0) & (fold("max", bits) < 0), -0.0, total)
    return [total]


def _collapse_runs(state: State, fold: Fold) -> State:
    key = fold("max", state[1])
    return [*_collapse_signed_sum([where(state[1].eq(key), state[0], -0.0)], fold), key]


def _undivided(*_: object) -> State:
    raise AssertionError("a sort's row cannot be divided")


PRIMITIVE = {
    "sum": _primitive("sum", "add", lambda dtype: 0),
    "prod": _primitive("prod", "mul", lambda dtype: 1),
    "max": _primitive("max", "maximum", lambda dtype: limits(dtype)[0]),
    "min": _primitive("min", "minimum", lambda dtype: limits(dtype)[1]),
}

COMBINERS: dict[str, Combiner] = {
    **PRIMITIVE,
    # A sum that is -0.0 if all its terms are, as it is where they are added to a target one by one.
    "signed_sum": Combiner(lambda state: [-0.0], PRIMITIVE["sum"].merge, _collapse_signed_sum),
    # (mean, sum of squared deviations, count); an element is (x, 0, 1)
    "moments": Combiner(lambda state: [0, 0, 0], _merge_moments, _collapse_moments),
    # (max, sum of exp(x - max)); an element is (x, 1)
    "exponentials": Combiner(lambda state: [-math.inf, 0], _merge_exponentials, _collapse_exponentials),
    "argmax": _extreme("max", last_wins=False),
    "argmin": _extreme("min", last_wins=False),
    "last_argmax": _extreme("max", last_wins=True),
    "last_argmin": _extreme("min", last_wins=True),
    # (sum of the values that have the largest key, that key). Along sorted keys, its scan starts anew with each run.
    "last_run": Combiner(lambda state: [0, limits(state[1].dtype)[0]], _merge_runs, _collapse_runs),
    # Only a scan, and no monoid: (key, how many are needed) gives the keys from the largest down. Its row is held.
    "sort": Combiner(lambda state: [limits(state[0].dtype)[0], 0], _undivided, _undivided),
    "log_sum": Combiner(lambda state: [-math.inf], lambda a, b: [log_add_exp(a[0], b[0])], _collapse_log_sum),
}
