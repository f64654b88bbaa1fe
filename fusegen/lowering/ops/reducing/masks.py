"""Derives from a score's formula the conditions under which it counts.

A score that is masked out counts as nothing, even if it is NaN or infinite beneath its mask.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch

from fusegen.ir.expr import FALSE, SOFTMAX_WALKS, TRUE, Expr, rewrite, walk

# Unless all of them hold, a value is zero, or -inf. None says that it always is.
Conditions = tuple[Expr, ...] | None


def _either(a: Conditions, b: Conditions) -> Conditions:
    """For a value that vanishes if one of two does."""
    return None if a is None or b is None else tuple(dict.fromkeys((*a, *b)))


def _both(a: Conditions, b: Conditions) -> Conditions:
    return b if a is None else a if b is None else tuple(condition for condition in a if condition in b)


def _has(value: Expr, *ops: str) -> bool:
    return any(node.op in ops for node in walk([value]))


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if condition.op == "and":
        return tuple(part for side in condition.args for part in conjuncts(side))
    if condition.op == "not" and condition.args[0].op == "or":
        return tuple(part for side in condition.args[0].args for part in conjuncts(~side))
    return (condition,)


def _masks_in(condition: Expr) -> tuple[Expr, ...]:
    """Its conjuncts, but for tests of the scores themselves, and for dropout's draws and hashes."""
    parts = (part for part in conjuncts(condition) if not _has(part, "dot", "random"))
    return tuple(part for part in parts if not any(n.op == "xor" and n.dtype is torch.int32 for n in walk([part])))


def _selected(select: Expr, of: Callable[[Expr, bool], Conditions], reads_biases: bool) -> Conditions:
    test, yes, no = select.args
    return _both(_either(_masks_in(test), of(yes, reads_biases)), _either(_masks_in(~test), of(no, reads_biases)))


@functools.lru_cache(maxsize=4096)
def _above_minus_infinity(value: Expr, reads_biases: bool) -> Conditions:
    """With `reads_biases`, a -inf that is loaded, or is the logarithm of a mask, counts as a mask too."""
    op, args = value.op, value.args
    if op == "const":
        return None if value.data == -math.inf else ()
    if op == "where":
        return _selected(value, _above_minus_infinity, reads_biases)
    if op == "add":
        return _either(*(_above_minus_infinity(arg, reads_biases) for arg in args))
    if op in ("load", "log") and reads_biases and not _has(value, "dot"):
        return (value.widen().ne(-math.inf),)
    is_scaled = op in ("mul", "div", "fma") and args[1].op == "const" and args[1].data > 0
    is_widened = op == "cast" and args[0].dtype.is_floating_point
    return _above_minus_infinity(args[0], reads_biases) if op == "sub" or is_scaled or is_widened else ()


@functools.lru_cache(maxsize=4096)
def _nonzero(value: Expr, reads_biases: bool) -> Conditions:
    op, args = value.op, value.args
    if op == "const":
        return None if value.data == 0 else ()
    if op == "where":
        return _selected(value, _nonzero, reads_biases)
    if op in ("mul", "add", "sub"):
        return (_either if op == "mul" else _both)(*(_nonzero(arg, reads_biases) for arg in args))
    if op == "quick_exp2":
        return _above_minus_infinity(args[0], reads_biases)
    return _nonzero(args[0], reads_biases) if op in ("cast", "neg", "div", "quick_div") else ()


def _conditions(each: Expr, reads_biases: bool) -> Conditions:
    return (_above_minus_infinity if each.op in SOFTMAX_WALKS else _nonzero)(each.args[0], reads_biases)


def conditions_of(walks: Sequence[Expr]) -> tuple[Expr, ...]:
    """Those that all of a loop's walks share, by which blocks are skipped. A bias is not searched for that."""
    return functools.reduce(_both, (_conditions(each, reads_biases=False) for each in walks)) or ()


def _all(conditions: Conditions) -> Expr:
    return FALSE if conditions is None else functools.reduce(operator.and_, conditions, TRUE)


def is_unmasked(logit: Expr) -> Expr:
    return _all(_above_minus_infinity(logit, True))


def kept_by(each: Expr) -> Expr:
    """Where no mask rules the walk's score out. Of weights that were stored, only their zeros are left to show it."""
    conditions, formula = _conditions(each, reads_biases=True), each.args[0]
    if each.op == "mix" and not conditions and not _has(formula, "dot"):
        return formula.widen().ne(0)
    return _all(conditions)


def usual_form(formula: Expr) -> Expr:
    """Without its branches for what rarely holds. Where that does hold, this form must give NaN."""
    return rewrite([formula], lambda node: FALSE if node.op == "rarely" else None)[0]
