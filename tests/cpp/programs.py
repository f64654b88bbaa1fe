"""Programs that between them reach every kind of plan and every way to touch memory.

Each takes no arguments and returns a function and its inputs. `python -m tests.cpp.programs` checks them all.
"""

import torch
import torch.nn.functional as F

from tests.compare import assert_matches_eager


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def pointwise():
    def fn(x, turned, bias, image, channels, wide):
        joined = torch.cat([F.pad(x, (1, 2)), turned.t()[:, ::2], bias.expand(37, -1).flip(1)], 1)
        return x * turned.t() + bias, joined, image.permute(0, 2, 3, 1).contiguous() * 2, image + channels, wide.t() + x

    halves = (randn(*shape, dtype=torch.bfloat16) for shape in ((37, 45), (45, 37), (45,)))
    return fn, (*halves, randn(2, 19, 5, 7), randn(19, 1, 1), randn(45, 37, dtype=torch.float64))


def reductions():
    def fn(x, tall, image, long):
        along = x.softmax(1), x.argmax(1), x.var(1), (x > 2).any(1), x.half().amin(1)
        across = x.softmax(0), tall.sum(0), tall.argmin(0), tall.var(0), tall[:, :3].logsumexp(1)
        whole = long.var(), long.logsumexp(0), long.argmax()
        return along, across, torch.var_mean(image, (0, 2, 3)), whole

    return fn, (randn(13, 77), randn(301, 11) / 8, randn(3, 4, 5, 7), randn(1003))


def scans():
    def fn(x, long, counts):
        return x.cumsum(1), x.cumsum(0), x.cummax(1), x.logcumsumexp(1), x.cumprod(1), long.cumsum(0), counts.cumsum(1)

    return fn, (randn(9, 21), randn(1003), torch.randint(9, (3, 50)))


def column_sums():
    def fn(x, grad):
        centred = grad - (grad * x).mean(1, keepdim=True)
        return centred, (grad * x).sum(0), grad.sum(0)

    return fn, (randn(43, 19), randn(43, 19))


def indexing():
    def fn(x, rows, cols):
        added = torch.zeros(5, 21).index_add(0, rows % 5, x[rows])
        return x[rows], x.gather(1, cols), added, x.scatter_reduce(1, cols, x * 2, "amax"), F.max_pool1d(x, 3, 2, 1)

    return fn, (randn(9, 21), torch.randint(9, (12,)), torch.randint(21, (9, 10)))


def partial_vectors():
    """Masks, tails and short runs, for each size of element."""

    def fn(tensors, positions):
        return [(F.pad(x, (3, 18)), F.pad(x, (5, 20), "replicate"), x[:, positions]) for x in tensors]

    types = (torch.uint8, torch.int8, torch.float16, torch.float32, torch.int64)
    return fn, ([torch.randint(99, (3, 53)).to(dtype) for dtype in types], torch.randint(53, (70,)).sort().values)


def resampling():
    """Sources and weights that come from lookup tables."""

    def fn(x, channels_last):
        resized = [F.interpolate(x, (20, 38), mode=mode) for mode in ("nearest", "bilinear")]
        return resized, F.interpolate(channels_last, scale_factor=1.5), F.pad(x, (3, 2, 1, 1), "reflect")

    return fn, (randn(2, 3, 10, 19), randn(2, 5, 7, 24).permute(0, 3, 1, 2))


def lists():
    def fn(xs, ys):
        return torch._foreach_add(xs, ys, alpha=2), torch._foreach_mul(xs, [n / 4 for n in range(9, 18)])

    return fn, tuple([randn(n * n + 2) for n in range(9, 18)] for _ in range(2))


PROGRAMS = (pointwise, reductions, scans, column_sums, indexing, partial_vectors, resampling, lists)


def check(program, dynamic=False, **options):
    fn, args = program()
    assert_matches_eager(fn, lambda: args, dynamic=dynamic, options={"cpu_target": "cpp", **options})


if __name__ == "__main__":
    for program in PROGRAMS:
        for target in ("auto", "tiny"):
            check(program, target=target)
