"""Pointwise chains, with broadcasts, views and concatenation."""

import torch
import torch.nn.functional as F

from benchmarks.workload import Workload, workload


@workload("pointwise")
def bias_gelu(on):
    rows, width = on.size((16384, 4096), small=(16, 512))
    x = on.randn(rows, width)
    return Workload(lambda x, b: F.gelu(x + b), (x, on.randn(width)), 2 * x.nbytes)


@workload("pointwise")
def swiglu_train(on):
    def fn(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    x = on.randn(*on.size((8192, 22016), small=(8, 688)), grad=True)
    return Workload(fn, (x,), 4 * x.nbytes, train=True)


@workload("pointwise")
def rope_train(on):
    def turn(t, cos, sin):
        t = t.transpose(1, 2)
        a, b = t.chunk(2, -1)
        return t * cos + torch.cat((-b, a), -1) * sin

    def fn(q, k, cos, sin):
        return turn(q, cos, sin), turn(k, cos, sin)

    batch, length, heads, width = on.size((8, 2048, 32, 128), small=(2, 16, 8, 32))
    q, k = (on.randn(batch, length, count, width, grad=True) for count in (heads, heads // 4))
    cos, sin = on.randn(length, width), on.randn(length, width)
    return Workload(fn, (q, k, cos, sin), 4 * (q.nbytes + k.nbytes), train=True)


@workload("pointwise")
def transpose_add(on):
    rows, width = on.size((8192, 8192), small=(128, 128))
    x, y = on.randn(rows, width), on.randn(width, rows)
    return Workload(lambda x, y: x + y.t(), (x, y), 3 * x.nbytes)


@workload("pointwise")
def odd_width_bias_relu(on):
    rows, width = on.size((16384, 4099), small=(16, 515))
    x = on.randn(rows, width)
    return Workload(lambda x, b: (x + b).relu(), (x, on.randn(width)), 2 * x.nbytes)


@workload("pointwise")
def concat_scaled(on):
    xs = tuple(on.randn(on.size(32768, small=4), width) for width in (1024, 512, 256, 2048))
    return Workload(lambda *xs: torch.cat([x * 0.5 for x in xs], -1).tanh(), xs, 2 * sum(x.nbytes for x in xs))
