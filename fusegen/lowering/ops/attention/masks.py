"""Derives from a score's formula the conditions under which it counts.

A score that is masked out counts as nothing, even if it is NaN or infinite beneath its mask.
"""

import functools
import math
import operator
from collections.abc import Sequence

import torch

from fusegen.ir.expr import FALSE, SOFTMAX_WALKS, TRUE, Expr, apply, rewrite, walk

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
    """Its conjuncts, but for tests of the scores themselves and of random draws."""
    return tuple(part for part in conjuncts(condition) if not _has(part, "dot", "random"))


def _without_hashes(conditions: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """A weight that dropout has set to zero is not masked out."""
    return tuple(part for part in conditions if not any(n.op == "xor" and n.dtype is torch.int32 for n in walk([part])))


def _all(conditions: Conditions) -> Expr:
    return FALSE if conditions is None else functools.reduce(operator.and_, conditions, TRUE)


def _may_be_infinite(value: Expr) -> bool:
    """True for a bias that holds data, a logarithm or an infinite constant."""
    is_given = _has(value, "load", "log", "quick_log")
    is_given = is_given or any(n.op == "const" and abs(n.data) == math.inf for n in walk([value]))
    return is_given and not _has(value, "dot")


def _scaled(conditions: Conditions, factor: Expr) -> Conditions:
    """-inf stays so under a factor that is positive and finite."""
    if not conditions or _has(factor, "dot"):
        return ()
    return (_all(conditions) | ~((factor.widen() > 0) & (factor.widen() < math.inf)),)


@functools.lru_cache(maxsize=4096)
def _above_minus_infinity(value: Expr, reads_biases: bool) -> Conditions:
    """With `reads_biases`, a -inf that is loaded or computed counts as a mask too."""
    op, args, above = value.op, value.args, functools.partial(_above_minus_infinity, reads_biases=reads_biases)
    is_scaled = op in ("mul", "div", "fma") and args[1].op == "const"
    if op == "const":
        return None if value.data == -math.inf else ()
    if op == "where":
        yes, no = _either(_masks_in(args[0]), above(args[1])), _either(_masks_in(~args[0]), above(args[2]))
        is_partial = reads_biases and yes and no and above(args[1]) != above(args[2])
        return _either(_both(yes, no), (_all(yes) | _all(no),) if is_partial else ())
    if op in ("add", "minimum"):
        return _either(*map(above, args))
    if op == "sub":
        is_bias = reads_biases and _may_be_infinite(args[1])
        return _either(above(args[0]), (args[1].widen().ne(math.inf),) if is_bias else ())
    if op == "fma":
        return _either(above(args[0]) if is_scaled and args[1].data > 0 else (), above(args[2]))
    if (is_scaled and args[1].data > 0) or (op == "cast" and args[0].dtype.is_floating_point):
        return above(args[0])
    if reads_biases and _may_be_infinite(value):
        return (value.widen().ne(-math.inf),)
    if reads_biases and op in ("mul", "div") and not is_scaled:
        return _either(_scaled(above(args[0]), args[1]), _scaled(above(args[1]), args[0]) if op == "mul" else ())
    return ()


@functools.lru_cache(maxsize=4096)
def _nonzero(value: Expr, reads_biases: bool) -> Conditions:
    op, args = value.op, value.args
    if op == "const":
        return None if value.data == 0 else ()
    if op == "where":
        yes, no = (_without_hashes(_masks_in(test)) for test in (args[0], ~args[0]))
        return _both(_either(yes, _nonzero(args[1], reads_biases)), _either(no, _nonzero(args[2], reads_biases)))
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


def is_unmasked(logit: Expr, reads_biases: bool = True) -> Expr:
    return _all(_above_minus_infinity(logit, reads_biases))


def kept_by(each: Expr) -> Expr:
    """Where no mask rules the walk's score out. Of weights that were stored, only their zeros are left to show it."""
    conditions, formula = _conditions(each, reads_biases=True), each.args[0]
    if each.op == "mix" and not conditions and not _has(formula, "dot"):
        return formula.widen().ne(0)
    return _all(conditions)


def _is_softmax_gradient(value: Expr) -> bool:
    """Weights times a difference, and constants. A score function's slope may well be infinite beneath the mask."""
    varying = [arg for arg in value.args if arg.op != "const"]
    if value.op in ("cast", "mul") and len(varying) == 1 and value.dtype.is_floating_point:
        return _is_softmax_gradient(varying[0])
    return value.op == "mul" and {arg.op for arg in varying} == {"quick_exp2", "sub"}


@functools.lru_cache(maxsize=4096)
def _masked_once(value: Expr) -> Expr:
    """A gradient masks weights that are already zero or NaN there. The ops that follow must pass a NaN on."""
    op, args = value.op, value.args
    if not value.dtype.is_floating_point:
        return value
    if op == "where" and args[2].is_const(0):
        inner = _masked_once(args[1])
        is_repeated = set(conjuncts(args[0])) <= set(_nonzero(inner, reads_biases=False) or ())
        return inner if is_repeated and _is_softmax_gradient(inner) else value
    if op == "cast":
        return _masked_once(args[0]).to(value.dtype)
    return apply(op, *map(_masked_once, args)) if op in ("mul", "neg", "div", "quick_div") else value


def usual_form(formula: Expr) -> Expr:
    """Without its branches for what rarely holds. Wherever it differs from the formula, this form must give NaN."""
    dots = {node: node for node in walk([formula]) if node.op == "dot"}
    return _masked_once(rewrite([formula], lambda node: FALSE if node.op == "rarely" else None, known=dots)[0])
