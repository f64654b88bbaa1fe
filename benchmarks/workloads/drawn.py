"""Thirteen families of memory-bound programs, twice each, at shapes and types that are drawn from `--seed`.

The main tensor holds 100 to 300 MB. Judge a change on seeds that it was not developed on.
"""

import functools
import math
import random

import torch
import torch.nn.functional as F

from benchmarks.workload import WORKLOADS, Entry, Workload
from benchmarks.workloads.reduction import rms_norm

SMALL_SIZE = 24


class Draw(random.Random):
    def __init__(self, name, on):
        super().__init__(f"{on.seed} {name}")
        self.on, self.dtype = on, self.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
        self.elements = on.size(self.randint(100, 300) * 2**20 // self.dtype.itemsize, small=2000)

    def size(self, least, most):
        """Log-uniform. Two in three are rounded to a multiple of 8 or 64."""
        step = self.choice([1, 8, 64])
        size = max(least, round(math.exp(self.uniform(math.log(least), math.log(most))) / step) * step)
        return self.on.choose(size, small=min(size, SMALL_SIZE))

    def randn(self, *shape, grad=False):
        return self.on.randn(*shape, dtype=self.dtype, grad=grad)

    def main(self, *inner, grad=False):
        return self.randn(max(2, self.elements // math.prod(inner)), *inner, grad=grad)


def family_of(group):
    """A decorator that registers two draws of a program."""

    def register(build):
        def drawn(number, on):
            return build(Draw(f"{build.__name__} {number}", on))

        for number in (1, 2):
            WORKLOADS[f"{build.__name__}_{number}"] = Entry(group, functools.partial(drawn, number), False, ())
        return build

    return register


family = family_of("drawn")


@family
def activation(draw):
    x = draw.main(draw.size(64, 16384))
    act = draw.choice([F.gelu, F.silu, F.mish, F.softplus, lambda t: F.gelu(t, approximate="tanh")])
    return Workload(lambda x, b: act(x + b), (x, draw.randn(x.shape[1])), 2 * x.nbytes)


@family
def biased_train(draw):
    x, act = draw.main(draw.size(256, 16384), grad=True), draw.choice([F.gelu, F.silu, torch.tanh])
    return Workload(lambda x, b: act(x + b), (x, draw.randn(x.shape[1], grad=True)), 5 * x.nbytes, train=True)


@family
def permute(draw):
    x = draw.main(draw.size(3, 512), draw.size(8, 512))
    order = draw.choice([(0, 2, 1), (2, 0, 1), (1, 0, 2), (2, 1, 0)])
    return Workload(lambda x: (x * 3).permute(order).contiguous(), (x,), 2 * x.nbytes)


@family
def softmax(draw):
    x = draw.main(draw.size(16, 32768))
    return Workload(lambda x: (x * 0.5).softmax(-1), (x,), 2 * x.nbytes)


@family
def scores(draw):
    length = draw.size(49, 700)
    x = draw.main(draw.choice([4, 6, 12]), length, length)
    return Workload(lambda x, b: (x + b).softmax(-1), (x, draw.randn(*x.shape[1:])), 2 * x.nbytes)


@family
def norm_train(draw):
    x = draw.main(draw.size(64, 8192), grad=True)
    norm = draw.choice([rms_norm, lambda x, w: F.layer_norm(x, w.shape, w)])
    return Workload(norm, (x, draw.randn(x.shape[1], grad=True)), 5 * x.nbytes, train=True)


@family
def loss_train(draw):
    x = draw.main(draw.size(1000, 150000), grad=True)
    target, smoothing = torch.randint(x.shape[1], x.shape[:1], device=x.device), draw.choice([0.0, 0.1])

    def fn(x, bias, target):
        return F.cross_entropy((x + bias).float(), target, label_smoothing=smoothing, reduction="sum")

    return Workload(fn, (x, draw.randn(x.shape[1], grad=True), target), 3 * x.nbytes, train=True)


@family
def two_rows(draw):
    def soft_cross_entropy(a, b):
        return -(a.float().softmax(-1) * b.float().log_softmax(-1)).sum(-1)

    a = draw.main(draw.size(256, 30000))
    return Workload(draw.choice([F.cosine_similarity, soft_cross_entropy]), (a, torch.randn_like(a)), 2 * a.nbytes)


@family
def one_axis(draw):
    x, axis = draw.main(draw.size(4, 2048), draw.size(4, 2048)), draw.choice([0, 1, 2, (0, 2)])
    fold = draw.choice([torch.mean, torch.amax, torch.var])
    return Workload(lambda x: fold(x, axis), (x,), x.nbytes + fold(x, axis).nbytes)


@family
def channel_norm(draw):
    side = draw.size(7, 64)
    x = draw.main(draw.size(16, 512), side, side)
    return Workload(lambda x: F.normalize(x, dim=1), (x,), 2 * x.nbytes)


@family
def scan(draw):
    x, axis = draw.main(draw.size(32, 2048), draw.size(32, 2048)), draw.choice([1, 2])
    return Workload(lambda x: x.float().abs().cumsum(axis).to(x.dtype), (x,), 2 * x.nbytes)


@family
def lookup_train(draw):
    """A few rows take most look-ups, as with token types, positions and real text. The floor leaves out the ids."""
    rows, width = draw.size(2, 50000), draw.size(8, 2048)
    ids = (torch.rand(draw.elements // width, device=draw.on.device) ** 4 * rows).long()
    table = draw.on.randn(rows, width, dtype=torch.float32, grad=True)
    floor = 2 * len(ids) * width * draw.dtype.itemsize + table.nbytes
    return Workload(lambda table, ids: F.embedding(ids, table).to(draw.dtype), (table, ids), floor, train=True)


@family
def image(draw):
    side = draw.size(14, 256)
    x = draw.main(draw.size(3, 256), side, side)
    x = x.contiguous(memory_format=draw.choice([torch.contiguous_format, torch.channels_last]))
    fn = draw.choice(
        [
            lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
            lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            lambda x: F.pad(x * 2, (1, 1, 1, 1), mode="reflect"),
            lambda x: F.avg_pool2d(x, 2),
        ]
    )
    return Workload(fn, (x,), x.nbytes + fn(x).nbytes)
