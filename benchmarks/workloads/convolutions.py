"""A convolution and a few ops after it, in any geometry and either layout, at shapes that are drawn from `--seed`."""

import math

import torch
import torch.nn.functional as F

from benchmarks.workload import Workload
from benchmarks.workloads.drawn import family_of

family = family_of("convolution")
SIDES = {1: (400, 24000), 2: (12, 224), 3: (8, 48)}  # by the number of dimensions


def pooled(y):
    return getattr(F, f"max_pool{y.ndim - 2}d")(y.tanh(), 2, ceil_mode=True)


AFTER = (
    F.relu,
    F.gelu,
    pooled,
    lambda y: y.softmax(1),
    lambda y: y.amax(1).sigmoid(),
    lambda y: F.silu(y).flatten(2).mean(2),
    lambda y: F.group_norm(y, 4).relu(),
)


def convolution(
    draw, rank, groups=1, is_transposed=False, train=False, widths=(3, 8, 16, 32, 64, 128), dtype=None, window=None
):
    """`window` gives the taps and the stride."""
    draw.dtype = dtype or draw.choice([torch.bfloat16, torch.bfloat16, torch.float16])
    taps, stride = window or (draw.choice([1, 3, 3, 3, 5]), draw.choice([1, 1, 2]))
    given, made = (draw.on.choose(n, small=min(n, 8)) for n in (draw.choice(widths), max(draw.choice(widths), 16)))
    sides = [draw.on.choose(draw.size(*SIDES[rank]), small=6) for _ in range(rank)]
    growth = stride ** (rank if is_transposed else -rank)
    batch = max(int(draw.elements / math.prod(sides) / groups / max(given, made * growth)), 2)
    x = draw.randn(batch, *sides, groups * given).movedim(-1, 1)
    x = (x if rank > 1 and draw.random() < 0.4 else x.contiguous()).requires_grad_(train)
    channels = (groups * given, made) if is_transposed else (groups * made, given)
    weight = (draw.randn(*channels, *[taps] * rank) / (given * taps**rank) ** 0.5).requires_grad_(train)
    convolve, after = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d"), draw.choice(AFTER)
    settings = {"stride": stride, "padding": draw.choice([0, taps // 2]), "groups": groups}
    y = convolve(x.to("meta"), weight.to("meta"), **settings)
    return Workload(
        lambda *args: after(convolve(*args, **settings)),
        (x, weight, draw.randn(groups * made, grad=train)),
        (1 + 2 * train) * (x.nbytes + after(y).nbytes),
        train=train,
        tolerance=0.2 * train,  # a maximum's gradient goes elsewhere if its rounded candidates differ
    )


@family
def sequence_convolution(draw):
    return convolution(draw, 1)


@family
def image_convolution(draw):
    return convolution(draw, 2)


@family
def volume_convolution(draw):
    return convolution(draw, 3)


@family
def grouped_convolution(draw):
    return convolution(
        draw, draw.choice([1, 2, 2, 3]), groups=draw.choice([2, 4, 4, 16]), widths=(3, 8, 16, 24, 32, 64)
    )


@family
def transposed_convolution(draw):
    return convolution(draw, draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 1, 4]), is_transposed=True)


@family
def convolution_train(draw):
    return convolution(draw, draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 1, 4]), draw.random() < 0.25, train=True)
