"""Kinds of memory-bound program on which compilers fall far below the floor, at shapes that are drawn from `--seed`."""

import math

import torch
import torch.nn.functional as F

from benchmarks.workload import Workload
from benchmarks.workloads.drawn import family_of

family = family_of("cliff")
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
FOLDS = (torch.sum, torch.amax, torch.var, torch.logsumexp)


def any_shape(draw):
    """Of 1 to 5 dimensions and 1 MB to 2 GB. Half of its axes are short."""
    elements, shape = max(int(draw.elements * 2 ** draw.uniform(-7, 2.7)), 64), []
    for left in range(draw.randint(0, 4), 0, -1):
        most = max(int((elements / math.prod(shape)) ** (2 / (left + 2))), 2)
        shape.append(min(draw.size(2, 9) if draw.random() < 0.5 else draw.size(2, most), most))
    shape.append(max(elements // math.prod(shape), 2))
    return draw.sample(shape, len(shape))


def any_strides(draw, shape):
    """Dense, or with its dimensions in another order, or a slice of a wider tensor."""
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.4 else range(len(shape))
    margin, sides = draw.choice([0, 0, 0, 1, 8]), [shape[dim] for dim in order]
    stored = draw.randn(*sides[:-1], sides[-1] + margin)[..., margin:]
    return stored.permute([[*order].index(dim) for dim in range(len(shape))])


@family
def strided(draw):
    x = any_strides(draw, shape := any_shape(draw))
    other = any_strides(draw, [extent if draw.random() < 0.6 else 1 for extent in shape])
    return Workload(lambda x, y: (x * y).relu() + 1, (x, other), (2 * x.numel() + other.numel()) * x.itemsize)


@family
def some_axes(draw):
    x, fold = any_strides(draw, any_shape(draw)), draw.choice(FOLDS)
    dims = sorted(draw.sample(range(x.ndim), draw.randint(1, max(x.ndim - 1, 1))))
    results = x.numel() // math.prod(x.shape[dim] for dim in dims)
    return Workload(lambda x: fold(x, dims), (x,), (x.numel() + results) * x.itemsize)


@family
def normalised_axis(draw):
    x = any_strides(draw, any_shape(draw))
    fn, dim = draw.choice([torch.softmax, lambda x, dim: F.normalize(x, dim=dim)]), draw.randrange(x.ndim)
    return Workload(lambda x: fn(x, dim), (x,), 2 * x.numel() * x.itemsize)


@family
def middle_axis(draw):
    x = draw.main(draw.size(500, 5000), draw.size(500, 5000) | draw.choice([0, 1]))
    fold = draw.choice([lambda x: x.max(1)[0], lambda x: x.argmin(1), lambda x: x.sum(1), lambda x: x.var(1)])
    return Workload(fold, (x,), x.nbytes)


@family
def window(draw):
    rank = draw.randint(1, 3)
    sides = [draw.size(*[(500, 20000), (14, 192), (8, 40)][rank - 1]) for _ in range(rank)]
    x = draw.main(draw.size(8, 128), *sides)
    x = x.contiguous(memory_format=CHANNELS_LAST[x.ndim]) if rank > 1 and draw.random() < 0.4 else x
    x = x.float() if rank == 3 and x.device.type == "cpu" else x  # eager has no half types for those
    pool, taps = getattr(F, f"{draw.choice(['avg', 'max'])}_pool{rank}d"), draw.choice([2, 3, 4, 8][: 7 - 2 * rank + 1])
    geometry = taps, draw.choice([1, 2]), taps // 2
    return Workload(lambda x: pool(x, *geometry), (x,), x.nbytes + pool(x.to("meta"), *geometry).nbytes)


@family
def grouped_norm(draw):
    side = draw.size(32, 512)
    x = draw.main(draw.choice([64, 128, 320, 512]), side, side).contiguous(memory_format=torch.channels_last)

    def fn(x, weight):
        return F.silu(F.group_norm(x, 32, weight)).contiguous(memory_format=torch.channels_last)

    return Workload(fn, (x, draw.randn(x.shape[1])), 3 * x.nbytes)


@family
def shifts(draw):
    x, steps = draw.main(draw.size(256, 16384)), draw.randint(1, 4)

    def fn(u):
        for _ in range(steps):
            u = u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)
        return u

    return Workload(fn, (x,), 2 * x.nbytes)


@family
def messages_train(draw):
    """A graph network's gather and scatter. Some graphs have nodes that take far more edges than the others."""
    width, degree, skew = draw.size(16, 256), draw.randint(4, 30), draw.randint(1, 4)
    nodes = max(draw.elements // (width * degree), 4)
    source, target = (torch.rand(2, nodes * degree, device=draw.on.device) ** skew * nodes).long()
    x, weight = (draw.on.randn(*shape, dtype=torch.float32, grad=True) for shape in ((nodes, width), (len(source), 1)))

    def fn(x, weight, source, target):
        return torch.zeros_like(x).index_add(0, target, x[source] * weight.sigmoid())

    return Workload(fn, (x, weight, source, target), train=True)
