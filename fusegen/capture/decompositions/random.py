"""Decompositions of random ops into a seed, and a draw that is a pure function of it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fusegen.capture.decompositions.refusals import overflows
from fusegen.capture.own_ops import PRECISION, own

aten = torch.ops.aten

RANDOM: dict[Any, Callable[..., Any]] = {}
MAX_INTEGER_RANGE = 2**48  # a wider one would be visibly biased
MAX_CATEGORIES = 2**24  # eager refuses more


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        def unless_special(
            *args: Any, generator: Any = None, pin_memory: Any = None, layout: Any = None, **kwargs: Any
        ) -> Any:
            is_special = generator is not None or pin_memory or layout not in (None, torch.strided)
            return NotImplemented if is_special else rule(*args, **kwargs)

        RANDOM.update(dict.fromkeys(ops, unless_special))
        return rule

    return register


def _draw(op: Any, like: Tensor, dtype: torch.dtype, *parameters: Any) -> Tensor:
    """In the layout of `like`. The draws are numbered later, when they come to share one seed."""
    order = list(range(like.dim())) if like.is_contiguous() else list(like.dim_order())
    return op(own.seed(like.device), 0, like.shape, order, dtype, *parameters)


def _floats(op: Any, like: Tensor) -> Tensor:
    return _draw(op, like, like.dtype) if like.dtype in PRECISION else NotImplemented


for _op, _new, _like in ((own.uniform, aten.rand, aten.rand_like), (own.normal, aten.randn, aten.randn_like)):
    _decomposes(_new.default)(lambda size, op=_op, **options: _floats(op, torch.empty(size, **options)))
    _decomposes(_like.default)(lambda x, op=_op, **options: _floats(op, torch.empty_like(x, **options)))


def _integers(like: Tensor, *bounds: Any) -> Tensor:
    low, high = (0, *bounds)[-2:]
    if not 0 < high - low <= MAX_INTEGER_RANGE or like.is_complex():
        return NotImplemented
    if overflows(low, like.dtype) or overflows(high - 1, like.dtype):
        return NotImplemented
    if not like.dtype.is_signed and (low < 0 or (like.dtype is torch.bool and high > 2)):
        return NotImplemented
    return _draw(own.integers, like, like.dtype, low, high)


@_decomposes(aten.randint.default, aten.randint.low)
def randint(*args: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return _integers(torch.empty(args[-1], dtype=dtype or torch.int64, **options), *args[:-1])


@_decomposes(aten.randint_like.default, aten.randint_like.low_dtype)
def randint_like(x: Tensor, *bounds: Any, **options: Any) -> Tensor:
    return _integers(torch.empty_like(x, **options), *bounds)


def _transformed(op: Any, x: Tensor, formula: Callable[[Tensor], Tensor], is_valid: bool) -> Tensor:
    """A formula of a draw in at least 32 bits. Invalid parameters are left to ATen, which raises."""
    if not is_valid or x.dtype not in PRECISION:
        return NotImplemented
    return formula(_draw(op, torch.empty_like(x), torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


@_decomposes(aten.uniform.default)
def uniform(x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    fits = not any(n in (math.inf, -math.inf) or overflows(n, x.dtype) for n in (low, high, high - low))
    drawn = _transformed(own.uniform, x, lambda u: u * (high - low) + low, fits and low <= high)
    return drawn if drawn is NotImplemented else torch.where(drawn == high, low, drawn)  # rounding may reach `high`


@_decomposes(aten.normal_functional.default)
def normal(x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    return _transformed(own.normal, x, lambda z: z * std + mean, std >= 0)


@_decomposes(aten.normal.Tensor_float)
def normal_around(mean: Tensor, std: float = 1) -> Tensor:
    noise = normal(mean.contiguous(), 0, std)
    return noise if noise is NotImplemented else noise + mean


@_decomposes(aten.normal.float_float)
def normal_of_size(mean: float, std: float, size: Sequence[int], **options: Any) -> Tensor:
    return normal(torch.empty(size, **options), mean, std)


def _unit_exponential(fraction: Tensor) -> Tensor:
    """Never zero, because samplers divide by it."""
    return -torch.log1p(-fraction.clamp_min(2.0 ** -(PRECISION[fraction.dtype] + 1)))


@_decomposes(aten.exponential.default)
def exponential(x: Tensor, lambd: float = 1) -> Tensor:
    return _transformed(own.uniform, x, lambda u: _unit_exponential(u) / lambd, lambd > 0)


@_decomposes(aten.multinomial.default)
def multinomial(weights: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """A race: each category arrives after an exponential time whose rate is its weight, and the first ones win."""
    if weights.dim() not in (1, 2) or weights.dtype not in PRECISION or (replacement and num_samples != 1):
        return NotImplemented
    count = weights.shape[-1]
    if not guard_or_false((num_samples > 0) & (num_samples <= count) & (count <= MAX_CATEGORIES)):
        return NotImplemented
    rates = weights.to(torch.promote_types(weights.dtype, torch.float32))
    speeds = rates / exponential(rates.new_empty(rates.shape))
    # A weight of zero loses even to a quotient that underflows. An invalid one becomes NaN, which beats everything.
    speeds = torch.where(rates == 0, -1, torch.where((rates > 0) & (rates < math.inf), speeds, math.nan))
    best, picked = speeds.max(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples)
    return own.if_in_range(picked, best[..., :1].clamp_max(1), 1)  # so the winner tells whether its row was valid


@_decomposes(aten.geometric.default)
def geometric(x: Tensor, p: float) -> Tensor:
    return _transformed(own.uniform, x, lambda u: (_unit_exponential(u) / -math.log1p(-p)).ceil(), 0 < p < 1)


@_decomposes(aten.cauchy.default)
def cauchy(x: Tensor, median: float = 0, sigma: float = 1) -> Tensor:
    return _transformed(own.uniform, x, lambda u: ((u - 0.5) * math.pi).tan() * sigma + median, sigma > 0)


@_decomposes(aten.log_normal.default)
def log_normal(x: Tensor, mean: float = 1, std: float = 2) -> Tensor:
    return _transformed(own.normal, x, lambda z: (z * std + mean).exp(), std > 0)


@_decomposes(aten.rrelu_with_noise_functional.default)
def rrelu(x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Any:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x <= 0, uniform(x, lower, upper), 1)
    return x * slopes, slopes


@_decomposes(aten.bernoulli.p)
def bernoulli_with_number(x: Tensor, p: float = 0.5) -> Tensor:
    return _draw(own.keep_mask, torch.empty_like(x), x.dtype, float(p)) if 0 <= p <= 1 else NotImplemented


@_decomposes(aten.bernoulli.default, aten.bernoulli.Tensor)
def bernoulli(x: Tensor, p: Tensor | None = None) -> Tensor:
    like = torch.empty_like(x, memory_format=torch.contiguous_format if p is None else torch.preserve_format)
    if not (p := x if p is None else p).is_floating_point():
        return NotImplemented
    return own.if_in_range(_draw(own.uniform, like, torch.float32) < p, p, 1).to(x.dtype)


@_decomposes(aten.native_dropout.default)
def dropout(x: Tensor, p: float, train: bool | None) -> Sequence[Tensor]:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not (x.is_floating_point() and 0 <= p <= 1):
        return NotImplemented
    kept = _draw(own.keep_mask, torch.empty_like(x), torch.bool, 1 - float(p))
    result = aten.native_dropout_backward(x, kept, 0.0 if p == 1 else 1 / (1 - p))  # the same formula, but not layout
    return result if x.is_contiguous() else aten.copy(torch.empty_like(x), result), kept
