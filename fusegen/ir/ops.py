"""The scalar operations. Operands share one type, except for the condition of `where`."""

from typing import NamedTuple


class Op(NamedTuple):
    cost: int  # roughly, instructions
    compares: bool = False  # the result is bool, not the operands' type


# Functions of C's math library, on float32 and float64, with their costs.
MATH = {
    "floor": 1, "ceil": 1, "trunc": 1, "rint": 1, "copysign": 1, "nextafter": 10, "fmod": 30, "hypot": 16,
    "exp": 8, "exp2": 4, "expm1": 16, "log": 16, "log2": 16, "log10": 16, "log1p": 20, "pow": 50, "rsqrt": 6,
    "sin": 24, "cos": 24, "tan": 30, "asin": 20, "acos": 20, "atan": 20, "atan2": 30,
    "sinh": 20, "cosh": 20, "tanh": 14, "asinh": 30, "acosh": 30, "atanh": 24,
    "erf": 20, "erfc": 30, "lgamma": 60,
}  # fmt: skip

OPS: dict[str, Op] = {
    **{name: Op(1) for name in ("add", "sub", "mul", "fma", "neg", "abs", "where")},
    **{name: Op(1) for name in ("minimum", "maximum")},  # both pass NaN on
    **{name: Op(1) for name in ("and", "or", "xor", "not", "shift_left", "shift_right")},
    **{name: Op(1, compares=True) for name in ("eq", "ne", "lt", "le")},
    **{name: Op(cost) for name, cost in MATH.items()},
    "div": Op(8),  # of floats, correctly rounded
    "sqrt": Op(8),  # correctly rounded
    "int_div": Op(20),  # rounds toward zero
    "int_rem": Op(20),  # takes the dividend's sign
    # For use inside compound ops. A target may trade the last bits for speed.
    "quick_div": Op(3),
    "quick_exp": Op(3),
    "quick_log": Op(4),  # with an absolute error of 2^-22 near 1
    "quick_exp2": Op(1),  # gives 0 for a subnormal
    "sigmoid": Op(4),
    "rarely": Op(0),  # a condition, with the hint that programs should test it before they do anything else
}

_STRUCTURAL_COSTS = {"const": 0, "scalar": 0, "var": 0, "pick": 0, "read": 2, "load": 2, "checked": 4, "random": 20}
_STRUCTURAL_COSTS |= dict.fromkeys("spread narrow relabel inside lane".split(), 0) | {"tf32": 4, "scaled_field": 2}
_STRUCTURAL_COSTS["broadcast_div"] = 6  # a division whose divisor's reciprocal serves many elements


def cost_of(op: str) -> int:
    return OPS[op].cost if op in OPS else _STRUCTURAL_COSTS.get(op, 1)
