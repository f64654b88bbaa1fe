"""Matrix products with the work around them, written as users write it."""

import torch
import torch.nn.functional as F

from benchmarks.workload import Workload, workload
from benchmarks.workloads.reduction import rms_norm


def weight(on, *shape, grad=False, dtype=torch.bfloat16):
    return (on.randn(*shape, dtype=dtype) / shape[-1] ** 0.5).requires_grad_(grad)


@workload("matmul")
def gelu_mlp_train(on):
    def fn(x, up, up_bias, down, down_bias):
        return x + F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)

    tokens, width = on.size((12608, 768), small=(12, 16))
    shapes = (4 * width, width), (4 * width,), (width, 4 * width), (width,)
    return Workload(fn, (on.randn(tokens, width, grad=True), *(weight(on, *s, grad=True) for s in shapes)), train=True)


def swiglu_mlp(on, sizes, train):
    def fn(x, norm, gate, up, down):
        h = rms_norm(x, norm)
        return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)

    tokens, width, hidden = on.size(sizes, small=(12, 16, 24))
    weights = (weight(on, *shape, grad=train) for shape in ((hidden, width), (hidden, width), (width, hidden)))
    return Workload(fn, (on.randn(tokens, width, grad=train), on.randn(width, grad=train), *weights), train=train)


@workload("matmul")
def swiglu_mlp_train(on):
    return swiglu_mlp(on, (16384, 1024, 2816), train=True)


@workload("matmul")
def swiglu_mlp_prefill(on):
    return swiglu_mlp(on, (4096, 2048, 8192), train=False)


@workload("matmul")
def lora_train(on):
    def fn(x, frozen, down, up):
        return F.linear(x, frozen) + F.linear(F.linear(x, down), up) * 2.0

    tokens, width, rank = on.size((16384, 2048, 16), small=(12, 32, 4))
    weights = weight(on, width, width), weight(on, rank, width, grad=True), weight(on, width, rank, grad=True)
    return Workload(fn, (on.randn(tokens, width, grad=True), *weights), train=True)


def language_head(on, sizes, grad):
    tokens, width, vocabulary = on.size(sizes, small=(12, 16, 40))
    target = torch.randint(vocabulary, (tokens,), device=on.device)
    return on.randn(tokens, width, grad=grad), weight(on, vocabulary, width, grad=grad), target


@workload("matmul")
def linear_cross_entropy_train(on):
    x, head, target = language_head(on, (8192, 1024, 128256), grad=True)
    target[::7] = -100
    return Workload(lambda x, w, t: F.cross_entropy(F.linear(x, w).float(), t), (x, head, target), train=True)


@workload("matmul")
def token_log_probs(on):
    def fn(x, head, target):
        return F.linear(x, head).float().log_softmax(-1).gather(-1, target[:, None])

    return Workload(fn, language_head(on, (4096, 896, 151936), grad=False))


@workload("matmul")
def nearest_centroid(on):
    def fn(x, centroids):
        return (centroids.float().square().sum(-1) - 2 * (x @ centroids.t()).float()).min(-1)

    points, width, count = on.size((131072, 128, 4096), small=(12, 16, 24))
    return Workload(fn, (on.randn(points, width), on.randn(count, width)))


@workload("matmul")
def fp8_linear(on):
    def fn(x, w, w_scale, bias):
        scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-8) / 448
        y = torch._scaled_mm((x / scale).to(w.dtype), w.t(), scale, w_scale, out_dtype=x.dtype)
        return F.silu(y + bias)

    tokens, width, out = on.size((8192, 4096, 4096), small=(16, 32, 16))
    w, w_scale = on.randn(out, width).to(torch.float8_e4m3fn), torch.full((1, out), 0.02, device=on.device)
    return Workload(fn, (on.randn(tokens, width), w, w_scale, on.randn(out)))


@workload("matmul")
def experts_train(on):
    tokens, width, hidden, count, chosen = on.size((8192, 1024, 512, 64, 8), small=(16, 16, 8, 4, 2))

    def fn(x, router, up, down):
        share, expert = F.linear(x.float(), router).softmax(-1).topk(chosen)
        order = expert.flatten().argsort(stable=True)
        sizes = order.new_zeros(count).scatter_add(0, expert.flatten(), torch.ones_like(order))
        ends, token = sizes.cumsum(0, dtype=torch.int32), order // chosen
        gate, value = torch._grouped_mm(x[token], up.mT, ends).chunk(2, -1)
        y = torch._grouped_mm(F.silu(gate) * value, down.mT, ends) * share.flatten()[order, None].to(x.dtype)
        return torch.zeros_like(x).index_add(0, token, y)

    router = weight(on, count, width, grad=True, dtype=torch.float32)
    experts = weight(on, count, 2 * hidden, width, grad=True), weight(on, count, width, hidden, grad=True)
    return Workload(fn, (on.randn(tokens, width, grad=True), router, *experts), train=True)


@workload("matmul")
def depthwise_train(on):
    x = on.randn(*on.size((128, 144, 56, 56), small=(2, 8, 8, 8))).contiguous(memory_format=torch.channels_last)
    channels = x.shape[1]
    args = x.requires_grad_(), weight(on, channels, 1, 3, 3, grad=True), on.randn(channels, grad=True)
    return Workload(lambda *args: F.silu(F.conv2d(*args, padding=1, groups=channels)), args, 5 * x.nbytes, train=True)


@workload("product")
def product_4096_cubed(on):
    """Alone, it goes to cuBLAS. The option `products` makes fusegen generate it."""
    side = on.choose(4096, small=32)
    return Workload(lambda a, b: a @ b.t(), (on.randn(on.size(side, small=side), side), on.randn(side, side)))
