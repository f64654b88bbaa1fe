"""Softmax, norms, losses, sums and scans."""

import torch
import torch.nn.functional as F

from benchmarks.workload import Workload, workload


def rms_norm(x, w):
    h = x.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


def softmax(on, shape):
    x = on.randn(*shape)
    return Workload(lambda x: x.softmax(-1), (x,), 2 * x.nbytes)


@workload("reduction")
def softmax_4k(on):
    return softmax(on, (on.size(32768, small=8), 4096))


@workload("reduction")
def softmax_32k(on):
    return softmax(on, (on.size(4096, small=2), 32768))


@workload("reduction")
def softmax_128k(on):
    return softmax(on, (on.size(1024, small=2), 131072))


@workload("reduction")
def rmsnorm_train(on):
    rows, width = on.size((32768, 4096), small=(16, 512))
    x = on.randn(rows, width, grad=True)
    return Workload(rms_norm, (x, on.randn(width, grad=True)), 5 * x.nbytes, train=True)


@workload("reduction")
def layernorm_train(on):
    x = on.randn(on.size(65536, small=16), 768, grad=True)
    w, b = on.randn(768, grad=True), on.randn(768, grad=True)
    return Workload(lambda x, w, b: F.layer_norm(x, (768,), w, b), (x, w, b), 5 * x.nbytes, train=True)


@workload("reduction")
def dropout_add_layernorm_train(on):
    def fn(x, skip, w, b):
        return F.layer_norm(F.dropout(x, 0.1) + skip, (1024,), w, b)

    x, skip = (on.randn(on.size(65536, small=16), 1024, grad=True) for _ in range(2))
    w, b = on.randn(1024, grad=True), on.randn(1024, grad=True)
    return Workload(fn, (x, skip, w, b), 8 * x.nbytes, train=True, random=True)


def cross_entropy(on, rows, vocabulary):
    x = on.randn(rows, vocabulary, grad=True)
    target = torch.randint(vocabulary, (rows,), device=on.device)
    return Workload(lambda x, t: F.cross_entropy(x.float(), t), (x, target), 3 * x.nbytes, train=True)


@workload("reduction")
def cross_entropy_50257_train(on):
    return cross_entropy(on, on.size(8192, small=2), 50257)


@workload("reduction")
def cross_entropy_128256_train(on):
    return cross_entropy(on, on.size(4096, small=2), 128256)


@workload("reduction")
def column_sum(on):
    x = on.randn(*on.size((131072, 1024), small=(512, 64)))
    return Workload(lambda x: x.sum(0), (x,), x.nbytes)


@workload("reduction")
def mse_to_scalar(on):
    x, y = (on.randn(on.size(16384, small=8), 4096, dtype=torch.float32) for _ in range(2))
    return Workload(lambda x, y: (x - y).square().mean(), (x, y), 2 * x.nbytes)


@workload("reduction")
def batchnorm_relu_train(on):
    def fn(x, w, b):
        return F.batch_norm(x, None, None, w, b, True).relu()

    shape = on.size((128, 256, 56, 56), small=(4, 32, 8, 8))
    x = on.randn(*shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    w, b = (on.randn(shape[1], dtype=torch.float32, grad=True) for _ in range(2))
    # A channel does not fit on the chip, so each pass must read its inputs twice.
    return Workload(fn, (x, w, b), 8 * x.nbytes, train=True)


@workload("reduction")
def groupnorm_silu(on):
    shape = on.size((32, 320, 64, 64), small=(2, 64, 8, 8))
    x, w, b = on.randn(*shape), on.randn(shape[1]), on.randn(shape[1])
    return Workload(lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), (x, w, b), 2 * x.nbytes)


@workload("reduction")
def rmsnorm_fp8_quantize(on):
    def fn(x, w):
        h = rms_norm(x, w).float()
        scale = h.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 448
        return (h / scale).to(torch.float8_e4m3fn), scale

    rows, width = on.size((32768, 4096), small=(16, 512))
    x = on.randn(rows, width)
    return Workload(fn, (x, on.randn(width)), x.nbytes * 3 // 2)


@workload("reduction")
def cumsum_rows(on):
    x = on.randn(*on.size((8192, 8192), small=(8, 512)), dtype=torch.float32)
    return Workload(lambda x: x.sigmoid().cumsum(-1), (x,), 2 * x.nbytes)
