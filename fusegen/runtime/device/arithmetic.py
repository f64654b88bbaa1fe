"""Scalar functions, and the combiners of reductions."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusegen.runtime.device.assembly import on_nvidia


@triton.jit
def _exp2(x):
    return tl.exp2(x)


@triton.jit
def _log(x):
    return tl.log(x)


@triton.jit
def _reciprocal(x):
    return 1.0 / x


quick_log = on_nvidia({1: "lg2.approx.f32 $0, $1; mul.f32 $0, $0, 0f3F317218;"}, _log)
# These take subnormals for zero.
quick_exp2 = on_nvidia({1: "ex2.approx.ftz.f32 $0, $1;"}, _exp2)
quick_reciprocal = on_nvidia({1: "rcp.approx.ftz.f32 $0, $1;"}, _reciprocal)


@triton.jit
def exp_or_zero(x):
    return quick_exp2(x * 1.4426950408889634)


@triton.jit
def exp(x):
    """Squaring a root gives the subnormal results too, in fewer instructions than scaling does."""
    root = quick_exp2(x * 0.7213475204444817)
    return root * root


@triton.jit
def _div_rn(a, b, reciprocal):
    return tl.div_rn(a, b)


# A product and two fused multiply-adds give the correctly rounded quotient (Brisebarre, Muller and Raina, 2004), if
# all stay in the normal range. A quotient under 2^-60 or a NaN shows that they may not have.
_QUOTIENT = """
    mul.f32 q{0}, ${1}, ${3}; neg.f32 r, ${1}; fma.rn.f32 r, q{0}, ${2}, r; neg.f32 r, r;
    fma.rn.f32 q{0}, r, ${3}, q{0}; abs.f32 r, q{0}; setp.neu.f32 odd, ${1}, 0f00000000;
    setp.ltu.and.f32 odd, r, 0f21800000, odd; or.pred any, any, odd;
"""


def _division(count):
    """The operands are `count` results, and as many dividends, divisors and reciprocals of those."""
    lines = (
        "{ .reg .f32 q<4>, r; .reg .pred odd, any; setp.ne.u32 any, 0, 0;",
        *(f"setp.eq.or.f32 any, ${3 * count + n}, 0f00000000, any;" for n in range(count)),
        *(_QUOTIENT.format(n, count + n, 2 * count + n, 3 * count + n) for n in range(count)),
        "@!any bra DONE;",
        *(f"div.rn.f32 q{n}, ${count + n}, ${2 * count + n};" for n in range(count)),
        "DONE:",
        *(f"mov.f32 ${n}, q{n};" for n in range(count)),
        "}",
    )
    return " ".join(lines)


divide_with_reciprocal = on_nvidia({count: _division(count) for count in (2, 4)}, _div_rn)


@triton.jit
def divide_by_broadcast(a, b):
    """tl.div_rn, for a divisor that many elements share. One that is negative or extreme takes the usual way."""
    reciprocal = tl.where((b >= 2.0**-40) & (b <= 2.0**100), tl.div_rn(1.0, b), 0.0)
    return divide_with_reciprocal(a, b, reciprocal)


@triton.jit
def sigmoid(x):
    """The denominator is scaled down, so that a result which is subnormal, or nearly, is not flushed to zero."""
    return quick_reciprocal(0.25 + quick_exp2(tl.fma(x, -1.4426950408889634, -2.0))) * 0.25


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def max(block, axis: tl.constexpr, keep_dims: tl.constexpr = False):
    """Unlike tl.max, this passes NaN on."""
    return tl.reduce(block, axis, maximum, keep_dims=keep_dims)


@triton.jit
def min(block, axis: tl.constexpr, keep_dims: tl.constexpr = False):
    return tl.reduce(block, axis, minimum, keep_dims=keep_dims)


@triton.jit
def prod(block, axis: tl.constexpr, keep_dims: tl.constexpr = False):
    return tl.reduce(block, axis, multiply, keep_dims=keep_dims)


@triton.jit
def log_add_exp(a, b):
    high, low = maximum(a, b), minimum(a, b)
    return tl.where((a == b) & (tl.abs(a) == float("inf")), a, high + libdevice.log1p(libdevice.exp(low - high)))


@triton.jit
def add_in_run(total, key, value, own_key):
    """Keys never fall, but for those of the lanes beyond a row's end."""
    return tl.where(key == own_key, total + value, tl.where(key < own_key, value, total)), tl.maximum(key, own_key)


@triton.jit
def later_max(best, best_at, value, at):
    tied = (value == best) | ((value != value) & (best != best))
    wins = (value > best) | ((value != value) & (best == best)) | (tied & (at > best_at))
    return tl.where(wins, value, best), tl.where(wins, at, best_at)


@triton.jit
def later_min(best, best_at, value, at):
    tied = (value == best) | ((value != value) & (best != best))
    wins = (value < best) | ((value != value) & (best == best)) | (tied & (at > best_at))
    return tl.where(wins, value, best), tl.where(wins, at, best_at)


@triton.jit
def _with_nan_sign(value, negative: tl.constexpr):
    """Float atomics compare bit patterns, by which a positive NaN is the largest and a negative NaN the smallest."""
    if value.dtype == tl.float64:
        nan = tl.full([], -1 if negative else 2**63 - 1, tl.int64).to(tl.float64, bitcast=True)
    else:
        nan = tl.full([], -1 if negative else 2**31 - 1, tl.int32).to(tl.float32, bitcast=True)
    return tl.where(value != value, nan, value)


@triton.jit
def atomic_max(pointer, value, mask=None):
    if value.dtype.is_floating():
        value = _with_nan_sign(value, False)
    tl.atomic_max(pointer, value, mask=mask, sem="relaxed")


@triton.jit
def atomic_min(pointer, value, mask=None):
    if value.dtype.is_floating():
        value = _with_nan_sign(value, True)
    tl.atomic_min(pointer, value, mask=mask, sem="relaxed")


@triton.jit
def floor_mod(a, b):
    rest = a % b
    return tl.where(rest < 0, rest + b, rest)


@triton.jit
def floor_div(a, b):
    return (a - floor_mod(a, b)) // b


@triton.jit
def random_bits(seed, draw, counter):
    """Four neighbouring counters share one Philox call. The compiler notices, and makes that call once a thread."""
    group = counter // 4
    low = group.to(tl.uint32)
    high = (group >> 32).to(tl.uint32) if counter.dtype == tl.int64 else low * 0
    a, b, c, d = tl.philox(seed, low, high, low * 0 + tl.cast(draw, tl.uint32), low * 0)
    odd = (counter & 1) != 0
    return tl.where((counter & 2) != 0, tl.where(odd, d, c), tl.where(odd, b, a))
