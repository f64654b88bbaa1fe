"""Arithmetic, comparisons, logic and casts.

A formula takes elements, already promoted and widened, and its result is rounded to the op's type, as eager does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from fusegen.ir import dtypes, ops
from fusegen.ir.buffers import Buffer
from fusegen.ir.combiners import log_add_exp
from fusegen.ir.expr import FALSE, Expr, apply, bitcast, const, where
from fusegen.lowering.builder import Builder
from fusegen.lowering.registry import Rule, Unsupported, aten, lowers, prims
from fusegen.lowering.values import Value, as_value, is_number, promoted_dtype


def is_host_scalar(builder: Builder, arg: Any) -> bool:
    """Whether eager hands this operand to its kernel as a number, which is then not rounded to a narrow type."""
    return is_number(arg) or (arg.rank == 0 and builder.devices.get(arg, builder.out.device) != builder.out.device)


def operand(builder: Builder, arg: Any, dtype: torch.dtype, round_scalars: bool = False) -> Any:
    """The element of an argument as arithmetic in `dtype` sees it. None and strings pass through."""
    if not (isinstance(arg, Value) or is_number(arg)):
        return arg
    if dtype.is_floating_point and not round_scalars and is_host_scalar(builder, arg):
        dtype = dtypes.widened(dtype)
    return as_value(arg, dtype).broadcast(builder.out.shape).expr.widen()


def pointwise(*targets: Any, compares: bool = False, round_scalars: bool = False) -> Callable[[Rule], Rule]:
    """Register a formula. It works in the result's type, or if it `compares`, in the operands' common type."""

    def register(formula: Rule) -> Rule:
        @lowers(*targets)
        def rule(builder: Builder, *args: Any, **kwargs: Any) -> Value:
            dtype = promoted_dtype(args) if compares else builder.out.dtype
            elements = [operand(builder, arg, dtype, round_scalars or compares) for arg in args]
            options = {name: operand(builder, arg, dtype) for name, arg in kwargs.items()}
            return Value(builder.out.shape, formula(*elements, **options))

        return formula

    return register


def call(op: str) -> Callable[..., Expr]:
    return lambda *args: apply(op, *args)


def is_float(x: Expr) -> bool:
    return x.dtype.is_floating_point


def is_nan(x: Expr) -> Expr:
    return x.ne(x) if is_float(x) else FALSE


def sign_bit(x: Expr) -> Expr:
    return (bitcast(x, dtypes.SIGNED_OF_SIZE[x.dtype.itemsize]) if is_float(x) else x) < 0


def _add_scaled(builder: Builder, a: Any, b: Any, alpha: Any, op: str) -> Value:
    dtype = builder.out.dtype
    rounds = builder.out.device.type == "cpu"  # eager's CPU kernel has no path for unrounded scalars
    left, right, scale = (operand(builder, arg, dtype, rounds) for arg in (a, b, alpha))
    if scale.is_const(1) or not is_float(left):
        return Value(builder.out.shape, apply(op, left, right * scale))
    return Value(builder.out.shape, apply("fma", right, scale if op == "add" else -scale, left))


@lowers(aten.add.Tensor, aten.add.Scalar, prims.add)
def add(builder: Builder, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _add_scaled(builder, a, b, alpha, "add")


@lowers(aten.sub.Tensor, aten.sub.Scalar, prims.sub)
def sub(builder: Builder, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _add_scaled(builder, a, b, alpha, "sub")


@lowers(aten.rsub)
def rsub(builder: Builder, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _add_scaled(builder, b, a, alpha, "sub")


def _signs_differ(remainder: Expr, divisor: Expr) -> Expr:
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


@pointwise(aten.fmod, prims.fmod, round_scalars=True)
def fmod(a: Expr, b: Expr) -> Expr:
    return apply("fmod" if is_float(a) else "int_rem", a, b)


@pointwise(aten.remainder, prims.remainder, round_scalars=True)
def remainder(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


@pointwise(aten.floor_divide)
def floor_divide(a: Expr, b: Expr) -> Expr:
    rest = fmod(a, b)
    if not is_float(a):
        return apply("int_div", a, b) - _signs_differ(rest, b).to(a.dtype)
    # floor(a / b) can land one too high, so divide what is exactly divisible.
    whole = (a - rest) / b - _signs_differ(rest, b).to(a.dtype)
    floor = apply("floor", whole)
    nearest = where(whole - floor > 0.5, floor + 1, floor)
    return where(b.eq(0), a / b, where(whole.eq(0), apply("copysign", 0, a / b), nearest))


def _bfloat16_quotient(a: Expr, b: Expr) -> Expr:
    """It rounds to the bfloat16 that a / b does, since no such quotient is near a tie. The scale keeps 1 / b normal."""
    scale = where(abs(b) < 2.0**-64, const(2.0**64, b.dtype), where(abs(b) > 2.0**64, const(2.0**-64, b.dtype), 1))
    return a * scale * (1 / (b * scale))


@lowers(aten.div, aten.true_divide)
def div(builder: Builder, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    left, right = (operand(builder, arg, builder.out.dtype) for arg in (a, b))
    if rounding_mode == "floor":
        result = floor_divide(left, right)
    elif not is_float(left):
        result = apply("int_div", left, right)
    else:
        # On a GPU eager multiplies by a scalar's reciprocal.
        by_scalar = builder.out.device.type != "cpu" and is_host_scalar(builder, b)
        is_shared = (
            builder.out.dtype is torch.bfloat16 and right.axes < left.axes and _is_half(left) and _is_half(right)
        )
        result = left * (1 / right) if by_scalar else _bfloat16_quotient(left, right) if is_shared else left / right
        if rounding_mode == "trunc":
            result = apply("trunc", result if by_scalar else result.to(builder.out.dtype).widen())
    return Value(builder.out.shape, result)


def integer_power(base: Expr, exponent: int) -> Expr:
    result = const(1, base.dtype)
    for bit in bin(exponent)[2:]:
        result = result * result * base if bit == "1" else result * result
    return result


def _times_root(x: Expr, power: int) -> Expr:
    """x ** (power + 0.5), with the results that pow gives for -inf and -0.0."""
    return where(x.eq(-math.inf), math.inf, integer_power(abs(x), power) * abs(apply("sqrt", x)))


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    **{n: lambda x, n=n: integer_power(x, n) for n in range(4)},  # type: ignore[misc]
    0.5: call("sqrt"),
    -0.5: call("rsqrt"),
    1.5: lambda x: _times_root(x, 1),
    2.5: lambda x: _times_root(x, 2),
    -1.5: lambda x: 1 / _times_root(x, 1),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@pointwise(aten.pow, prims.pow)
def power(base: Expr, exponent: Expr) -> Expr:
    known = exponent.data if exponent.op == "const" else None
    if is_float(base):
        return _POWERS[known](base) if known in _POWERS else apply("pow", base, exponent)
    if known is not None and known >= 0:
        return integer_power(base, known)
    result, square = const(1, base.dtype), base
    for bit in range(8 * base.dtype.itemsize - base.dtype.is_signed):
        result, square = where(((exponent >> bit) & 1).ne(0), result * square, result), square * square
    return where((exponent < 0) & abs(base).ne(1), 0, result)


@pointwise(aten.clamp, round_scalars=True)
def clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


@pointwise(aten.lerp)
def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    near_start = abs(weight) < 0.5 if weight.op != "const" else const(abs(weight.data) < 0.5, torch.bool)
    return apply("fma", where(near_start, weight, weight - 1), end - start, where(near_start, start, end))


def _plus_scaled(x: Expr, term: Expr, scale: Expr | None) -> Expr:
    if scale is None or scale.is_const(1):
        return x + term
    return apply("fma", scale, term, x) if is_float(x) else x + scale * term


@pointwise(aten.addcmul)
def addcmul(x: Expr, a: Expr, b: Expr, value: Expr | None = None) -> Expr:
    return _plus_scaled(x, a * b, value)


@pointwise(aten.addcdiv)
def addcdiv(x: Expr, a: Expr, b: Expr, value: Expr | None = None) -> Expr:
    return _plus_scaled(x, a / b, value)


@lowers(aten.nextafter, prims.nextafter)
def nextafter(builder: Builder, *args: Value) -> Value:
    dtype = builder.out.dtype
    a, b = (operand(builder, arg, dtype, round_scalars=True) for arg in args)
    if dtype not in dtypes.NARROW_FLOATS:
        return Value(builder.out.shape, apply("nextafter", a, b))
    # A step in float32 would be rounded away, so count in the narrow type's own bits.
    integer = dtypes.SIGNED_OF_SIZE[dtype.itemsize]
    start = bitcast(where(a.eq(0), apply("copysign", a, b), a).to(dtype), integer)
    stepped = bitcast(where(a.eq(0) | ((a < b) ^ (a < 0)), start + 1, start - 1), dtype).widen()
    return Value(builder.out.shape, where(is_nan(a) | is_nan(b), math.nan, where(a.eq(b), b, stepped)))


def sign(x: Expr) -> Expr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _is_half(x: Expr) -> bool:
    return x.op == "cast" and x.args[0].dtype in (torch.float16, torch.bfloat16)


def _log(x: Expr, result: torch.dtype) -> Expr:
    """No half-precision number is so near to 1 that the quick logarithm's error would show in such a result."""
    return apply("quick_log" if _is_half(x) and x.args[0].dtype is result else "log", x)


@lowers(aten.log.default, prims.log.default)
def log(builder: Builder, x: Value) -> Value:
    return Value(builder.out.shape, _log(operand(builder, x, builder.out.dtype), builder.out.dtype))


@lowers(aten.xlogy)
def xlogy(builder: Builder, a: Any, b: Any) -> Value:
    x, y = (operand(builder, arg, builder.out.dtype) for arg in (a, b))
    return Value(builder.out.shape, where(is_nan(y), math.nan, where(x.eq(0), 0, x * _log(y, builder.out.dtype))))


def _rounding(op: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(op, x) if is_float(x) else x


def _shift(op: str) -> Callable[[Expr, Expr], Expr]:
    def formula(x: Expr, count: Expr) -> Expr:
        bits = 8 * x.dtype.itemsize
        valid = (count >= 0) & (count < bits)
        if op == "shift_right" and x.dtype.is_signed:
            return x >> where(valid, count, bits - 1)
        return where(valid, apply(op, x, where(valid, count, 0)), 0)

    return formula


_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: call(name) for name in ops.MATH if name not in ("log", "pow", "fmod", "rint", "nextafter")},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    **{name: call(name) for name in ("mul", "neg", "abs", "sqrt")},
    "reciprocal": lambda x: 1 / x,
    "frac": lambda x: x - apply("trunc", x),
    "sign": sign,
    "sgn": sign,
    "logaddexp": log_add_exp,
    "bitwise_left_shift": _shift("shift_left"),
    "bitwise_right_shift": _shift("shift_right"),
    "__lshift__": _shift("shift_left"),
    "__rshift__": _shift("shift_right"),
}
_SELECTIONS: dict[str, Callable[..., Expr]] = {
    "maximum": call("maximum"),
    "minimum": call("minimum"),
    "clamp_min": call("maximum"),
    "clamp_max": call("minimum"),
    "fmax": lambda a, b: where(is_nan(b) | (a > b), a, b),
    "fmin": lambda a, b: where(is_nan(b) | (a < b), a, b),
}
_COMPARISONS: dict[str, Callable[..., Expr]] = {
    **{name: call(name) for name in ("eq", "ne", "lt", "le")},
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": is_nan,
    "isinf": lambda x: abs(x).eq(math.inf) if is_float(x) else FALSE,
    "signbit": sign_bit,
}


def _ops_named(name: str) -> list[Any]:
    return [getattr(space, name) for space in (aten, prims) if hasattr(space, name)]


for _name, _formula in _FORMULAS.items():
    pointwise(*_ops_named(_name))(_formula)
for _name, _formula in _SELECTIONS.items():
    pointwise(*_ops_named(_name), round_scalars=True)(_formula)
for _name, _formula in _COMPARISONS.items():
    pointwise(*_ops_named(_name), compares=True)(_formula)
pointwise(aten.round.default, prims.round)(_rounding("rint"))
pointwise(prims.div)(lambda a, b: a / b if is_float(a) else apply("int_div", a, b))


@lowers(*_ops_named("fma"))
def fma(builder: Builder, *args: Any) -> Value:
    a, b, c = (operand(builder, arg, builder.out.dtype) for arg in args)
    return Value(builder.out.shape, apply("fma", a, b, c) if is_float(a) else a * b + c)


def _logic(op: str) -> Callable[..., Value]:
    """Bitwise and logical ops differ only in their result's type, and both work in it."""

    def rule(builder: Builder, *args: Any) -> Value:
        shape, dtype = builder.out.shape, builder.out.dtype
        return Value(shape, apply(op, *(as_value(arg, dtype).broadcast(shape).expr for arg in args)))

    return rule


for _name in ("and", "or", "xor", "not"):
    lowers(*_ops_named(f"bitwise_{_name}"), *_ops_named(f"logical_{_name}"))(_logic(_name))


@lowers(aten.where.self, prims.where)
def select(builder: Builder, condition: Value, yes: Any, no: Any) -> Value:
    shape, dtype = builder.out.shape, builder.out.dtype
    branches = (as_value(arg, dtype).broadcast(shape).expr for arg in (yes, no))
    return Value(shape, where(condition.broadcast(shape).expr.to(torch.bool), *branches))


@lowers(aten.masked_fill)
def masked_fill(builder: Builder, x: Value, mask: Value, value: Any) -> Value:
    return select(builder, mask, value, x)


@lowers(aten.detach_copy, aten.clone, aten._to_copy, aten.lift_fresh_copy, prims.convert_element_type, prims.clone)
def convert(builder: Builder, x: Any, *_: Any, pin_memory: bool | None = None, **__: Any) -> Value:
    if pin_memory:
        raise Unsupported
    return x if isinstance(x, Value) else as_value(x, builder.out.dtype)  # under vmap, a number may be converted too


@lowers(aten.copy.default)
def copy(builder: Builder, target: Value, source: Any, non_blocking: bool = False) -> Value:
    return as_value(source, builder.out.dtype)


@lowers(aten.copy_.default, view=True)
def write_back(builder: Builder, target: Value, source: Value, non_blocking: bool = False) -> Value:
    assert builder.base is not None
    buffer = builder.base[0]
    if source == target:  # it was updated in place
        return target
    if (
        target != Value.of(buffer)
        or builder.devices[source] != buffer.device
        or not builder.generates_for(buffer.device, buffer.dtype)
    ):
        raise Unsupported
    finished: Buffer | None = source.expr.data if source.expr.op == "read" else None
    if finished not in builder.computed or source != Value.of(finished) or source.shape != target.shape:
        source = Value.of(builder.define(source, builder.out))
    return builder.fill(builder.next_version(buffer), source, writes_back=True)
