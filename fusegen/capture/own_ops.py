"""Custom ops of our own, into which norms, log-softmax and random draws are decomposed.

They keep graphs small, and let the partitioner save the statistics or the seed and recompute the rest.
Each has a definition in PyTorch, which serves for tracing and wherever a graph runs uncompiled. Stored dumps
and saved programs call them, so a schema may only gain arguments that have defaults.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusegen.ir.dtypes import widened
from fusegen.ir.expr import VALUE_OUT_OF_RANGE

_library = torch.library.Library("fusegen", "DEF")
own = torch.ops.fusegen

STREAMS_PER_DRAW = 4  # a draw may take several words of random bits for each element
PRECISION = {torch.float16: 11, torch.bfloat16: 8, torch.float32: 24, torch.float64: 53}
_WORD = 2**32 - 1


def define(schema: str, fake: Callable[..., Any], tags: Sequence[Any] = ()) -> Callable[[Callable[..., Any]], None]:
    def register(definition: Callable[..., Any]) -> None:
        _library.define(f"{definition.__name__}{schema}", tags=tuple(tags))
        _library.impl(definition.__name__, definition, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fusegen::{definition.__name__}", fake, lib=_library)

    return register


def composite(schema: str) -> Callable[[Callable[..., Any]], None]:
    """An op that tracing takes apart. Unlike a plain function, it lets AOTAutograd cache a graph that calls it."""

    def register(definition: Callable[..., Any]) -> None:
        _library.define(f"{definition.__name__}{schema}")
        _library.impl(definition.__name__, definition, "CompositeImplicitAutograd")

    return register


def _statistics(count: int) -> Callable[..., tuple[Tensor, ...]]:
    def fake(x: Tensor, dims: int | Sequence[int], *_: Any) -> tuple[Tensor, ...]:
        reduced = {dim % max(x.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims)}
        shape = [1 if dim in reduced else size for dim, size in enumerate(x.shape)]
        return tuple(x.new_empty(shape, dtype=widened(x.dtype)) for _ in range(count))

    return fake


@define("(Tensor x, int[] dims, float eps) -> (Tensor, Tensor, Tensor)", _statistics(3))
def norm_stats(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, ...]:
    """The mean, the reciprocal of the standard deviation, and the variance."""
    variance, mean = torch.var_mean(x.to(widened(x.dtype)), dims, correction=0, keepdim=True)
    return mean.contiguous(), (variance + eps).rsqrt().contiguous(), variance.contiguous()


@define(
    "(Tensor x, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias) -> Tensor", lambda x, *_: torch.empty_like(x)
)
def normalize(x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    result = (x - mean) * (rstd if weight is None else rstd * weight)
    return torch.empty_like(x).copy_(result if bias is None else result + bias)


@define("(Tensor x, int dim) -> (Tensor, Tensor)", _statistics(2))
def softmax_stats(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The maximum, and the logarithm of the sum of exp(x - maximum)."""
    x = x.to(widened(x.dtype))
    peak = x.amax(dim, keepdim=True)
    return peak.contiguous(), (x - peak).exp().sum(dim, keepdim=True).log().contiguous()


@define("(Tensor x) -> Tensor", torch.empty_like, [torch.Tag.pointwise])
def quick_exp(x: Tensor) -> Tensor:
    """Only as accurate as a softmax needs it."""
    return x.exp()


@define("(Tensor x, int dim) -> Tensor", lambda x, _: x.new_empty(x.shape))
def cumprod(x: Tensor, dim: int) -> Tensor:
    """ATen's, under a name for which we can give the gradient."""
    return x.cumprod(dim)


@define(
    "(Tensor result, Tensor value, SymInt limit) -> Tensor", lambda x, *_: torch.empty_like(x), [torch.Tag.pointwise]
)
def if_in_range(result: Tensor, value: Tensor, limit: int) -> Tensor:
    """The result, if each value lies from 0 to the limit. Unlike an assertion, the check fuses with its neighbours."""
    torch.ops.aten._assert_async.msg(((value >= 0) & (value <= limit)).all(), VALUE_OUT_OF_RANGE)
    return result.clone()


@define("(Tensor total, Tensor term, Tensor flag) -> Tensor", lambda total, *_: torch.empty_like(total))
def add_if(total: Tensor, term: Tensor, flag: Tensor) -> Tensor:
    """The flag rarely holds. Kernels that only serve the term test it first."""
    return torch.empty_like(total).copy_(torch.where(flag, total + term, total))


@define("(Tensor keys) -> Tensor", lambda keys: keys.new_empty(keys.shape, dtype=torch.int64))
def order_of(keys: Tensor) -> Tensor:
    return keys.sort(stable=True)[1]


@define("(Tensor positions, Tensor order) -> Tensor", lambda x, _: x.new_empty(x.shape), [torch.Tag.pointwise])
def with_order(positions: Tensor, order: Tensor) -> Tensor:
    """The positions. A scatter that would sort them may take that order instead."""
    return positions.clone(memory_format=torch.contiguous_format)


def _fake_regrouped(x: Tensor, dim: int, groups: int, width: int) -> Tensor:
    return x.new_empty([groups * width if n == dim else size for n, size in enumerate(x.shape)])


@define("(Tensor x, int dim, int groups, int width) -> Tensor", _fake_regrouped)
def regrouped(x: Tensor, dim: int, groups: int, width: int) -> Tensor:
    """With each group of that dimension cut, or padded with zeros, to the width."""
    parts = x.unflatten(dim, (groups, -1))
    margins = [0, 0] * (x.dim() - dim - 1) + [0, width - parts.shape[dim + 1]]
    padded = torch.ops.aten.constant_pad_nd(parts, margins)
    return padded.flatten(dim, dim + 1).clone(memory_format=torch.contiguous_format)


def _fake_spread(x: Tensor, sides: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty([*x.shape[:2], *sides])


@define("(Tensor x, SymInt[] sides, int[] stride, int[] padding) -> Tensor", _fake_spread)
def spread(x: Tensor, sides: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """An image of zeros with those sides, in which pixel i of `x` stands at `i * stride - padding`."""
    padded = x.new_zeros([*x.shape[:2], *(side + 2 * margin for side, margin in zip(sides, padding, strict=True))])
    padded[..., *(slice(0, count * step, step) for count, step in zip(x.shape[2:], stride, strict=True))] = x
    image = padded[..., *(slice(margin, margin + side) for side, margin in zip(sides, padding, strict=True))]
    return torch.empty_permuted(image.shape, x.dim_order(), dtype=x.dtype, device=x.device).copy_(image)


@functools.lru_cache(maxsize=256)
def step_of(source: str) -> Callable[..., Sequence[Tensor]]:
    """The function `step` that the source defines, in ATen's ops."""
    scope = {"ops": torch.ops, "torch": torch, "device": torch.device, "operator": operator}
    scope |= {"inf": math.inf, "nan": math.nan}
    exec(source, scope)
    return scope["step"]  # type: ignore[return-value]


def _fake_recur(step: str, count: int, _: bool, starts: Any, slices: Any, others: Any, sizes: Any) -> list[Tensor]:
    made = step_of(step)(*(x.contiguous() for x in starts), *(x[0] for x in slices), *others, *sizes)
    return [x.new_empty(x.shape if n < len(starts) else (count, *x.shape)) for n, x in enumerate(made)]


@define(
    "(str step, SymInt count, bool reverse, Tensor[] starts, Tensor[] slices, Tensor[] others, SymInt[] sizes)"
    " -> Tensor[]",
    _fake_recur,
)
def recur(step: str, count: int, reverse: bool, starts: Any, slices: Any, others: Any, sizes: Any) -> list[Tensor]:
    """A loop. The step takes the carries, a slice of each of those tensors, and the rest. It gives the next carries,
    whose last values are returned, and further results, which are returned stacked in the order of the slices."""
    carries, made, order = starts, [], -1 if reverse else 1
    for number in range(count)[::order]:
        results = step_of(step)(*carries, *(x[number] for x in slices), *others, *sizes)
        carries = results[: len(starts)]
        made.append(results[len(starts) :])
    return [x.contiguous() for x in (*carries, *map(torch.stack, zip(*made[::order], strict=True)))]


def _fake_seed(device: torch.device) -> Tensor:
    return torch.empty((), dtype=torch.int64, device=device)


@define("(Device device) -> Tensor", _fake_seed, [torch.Tag.nondeterministic_seeded])
def seed(device: torch.device) -> Tensor:
    return _fake_seed(device).random_()


def _words(seed: Tensor, draw: int, stream: int, like: Tensor) -> Tensor:
    """Philox 4x32-10, as kernels compute it: element n takes word n % 4 of the block with counter n // 4."""
    offsets = torch.arange(like.numel(), device=seed.device).as_strided(like.shape, like.stride())
    a, b = offsets // 4 & _WORD, offsets // 4 >> 32
    c, d = torch.full_like(a, draw * STREAMS_PER_DRAW + stream), torch.zeros_like(a)
    low_key, high_key = seed & _WORD, seed >> 32 & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            second >> 32 & _WORD ^ b ^ low_key,
            second & _WORD,
            first >> 32 & _WORD ^ d ^ high_key,
            first & _WORD,
        )
        low_key, high_key = low_key + 0x9E3779B9 & _WORD, high_key + 0xBB67AE85 & _WORD
    return torch.where(offsets % 4 < 2, torch.where(offsets % 2 == 0, a, b), torch.where(offsets % 2 == 0, c, d))


def _fractions(seed: Tensor, draw: int, stream: int, like: Tensor) -> Tensor:
    precision, high = PRECISION[like.dtype], _words(seed, draw, stream, like)
    if precision > 32:
        high = high << precision - 32 | _words(seed, draw, stream + 1, like) >> 64 - precision
    return (high >> max(32 - precision, 0)).to(widened(like.dtype)) * 2.0**-precision


def _drawn(seed: Tensor, draw: int, size: Sequence[int], order: Sequence[int], dtype: torch.dtype, *_: Any) -> Tensor:
    return torch.empty_permuted(size, order, dtype=dtype, device=seed.device)


_DRAW = "(Tensor seed, int draw, SymInt[] size, int[] order, ScalarType dtype{}) -> Tensor"


@define(_DRAW.format(""), _drawn)
def uniform(seed: Tensor, draw: int, *layout: Any) -> Tensor:
    result = _drawn(seed, draw, *layout)
    return result.copy_(_fractions(seed, draw, 0, result))


@define(_DRAW.format(""), _drawn)
def normal(seed: Tensor, draw: int, *layout: Any) -> Tensor:
    result = _drawn(seed, draw, *layout)
    radius, turn = (_fractions(seed, draw, stream, result.to(widened(result.dtype))) for stream in (0, 2))
    return result.copy_(((1 - radius).log() * -2).sqrt() * (turn * math.tau).cos())


def keep_threshold(probability: float) -> int:
    return min(round(probability * 2**32), _WORD)


@define(_DRAW.format(", float probability"), _drawn)
def keep_mask(seed: Tensor, draw: int, size: Any, order: Any, dtype: torch.dtype, probability: float) -> Tensor:
    result = _drawn(seed, draw, size, order, dtype)
    return result.copy_(_words(seed, draw, 0, result) < keep_threshold(probability))


@define(_DRAW.format(", SymInt low, SymInt high"), _drawn)
def integers(seed: Tensor, draw: int, size: Any, order: Any, dtype: torch.dtype, low: int, high: int) -> Tensor:
    """From 63 random bits, so the range must be far smaller than that."""
    result = _drawn(seed, draw, size, order, dtype)
    return result.copy_((_words(seed, draw, 0, result) << 31 | _words(seed, draw, 1, result) >> 1) % (high - low) + low)


DRAWS = frozenset(op.default for op in (own.uniform, own.normal, own.keep_mask, own.integers))
