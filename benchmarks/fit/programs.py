"""The programs whose nests are timed: the benchmarks' workloads, and products and attention at drawn shapes."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan

from benchmarks.workload import Setup, Workload
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.convolutions import convolution
from benchmarks.workloads.decode import skinny
from benchmarks.workloads.drawn import Draw

GROUPS = ("pointwise", "reduction", "reported", "matmul", "product", "attention", "decode", "token")
OTHERS = ("bert_infer_batch1", "vit_train", "advantages", "scan_train", "associative_scan_train")
# Seeds, each with what it divides the sizes by.
DRAWN = (
    *((seed, 1) for seed in (601, 602, 603, 801, 802, 803, 7001, 7002, 7003, 7006, 7007, 7008, 7009)),
    (7004, 8),
    (7005, 128),
)


@dataclass(frozen=True)
class Unfilled(Setup):
    """Nothing runs, so the large tensors need no values."""

    def randn(self, *shape, dtype=torch.bfloat16, grad=False):
        return torch.empty(shape, dtype=dtype, requires_grad=grad)


def product(draw):
    m = n = k = 2**20
    while not 2**22 < m * n * k < 2**37 or m * max(n, k) > 2**27:
        m, n, k = (max(draw.size(*limits) // 16 * 16, 16) for limits in ((16, 65536), (16, 16384), (16, 16384)))
    k += draw.choice([0] * 9 + [3])
    dtype = draw.choice([torch.bfloat16] * 6 + [torch.float32, torch.int8, torch.float8_e4m3fn])
    x, w = (torch.empty(size, k // 16 * 16 if dtype.itemsize == 1 else k, dtype=dtype) for size in (m, n))
    if dtype.itemsize == 1:
        one = torch.ones(())
        scaled = functools.partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
        return Workload(lambda x, w: (torch._int_mm if dtype is torch.int8 else scaled)(x, w.t()) * 3, (x, w))
    x, w = (t if draw.random() < 0.7 else t.t().contiguous().t() for t in (x, w))
    bias, other, second = (torch.empty(shape, dtype=dtype) for shape in (n, (m, n), w.shape))
    fn = draw.choice(
        [
            lambda x, w: x @ w.t(),
            lambda x, w: F.linear(x, w, bias).relu(),
            lambda x, w: F.gelu(F.linear(x, w, bias)),
            lambda x, w: x @ w.t() + other,
            lambda x, w: (x @ w.t()) * other.sigmoid(),
            lambda x, w: F.silu(x @ w.t()) * (x @ second.t()),
            lambda x, w: F.silu(x) @ w.t(),
            lambda x, w: (x @ w.t()).float().logsumexp(1),
            lambda x, w: (x @ w.t()).argmax(1),
            lambda x, w: F.layer_norm(x @ w.t(), (n,)),
        ]
    )
    return Workload(fn, (x, w))


def grouped(draw):
    """With its gradients, in which the groups divide the inner axis."""
    count, tokens = draw.choice([8, 16, 64]), draw.size(4096, 65536) // 16 * 16
    width, hidden = (draw.size(256, 2048) // 64 * 64 for _ in range(2))
    x, w = (
        torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
        for shape in ((tokens, width), (count, hidden, width))
    )
    ends = torch.arange(1, count + 1, dtype=torch.int32) * (tokens // count)
    return Workload(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), (x, w, ends), train=True)


def tf32_product(draw):
    m, n, k = (draw.size(256, 8192) // 16 * 16 for _ in range(3))
    x, w = (torch.empty(size, k) if draw.random() < 0.5 else torch.empty(k, size).t() for size in (m, n))
    return Workload(lambda x, w: (x @ w.t()).relu(), (x, w))


def odd_product(draw):
    """Its rows are not aligned, which the library takes far longer for."""
    m, n, k = draw.size(256, 16384), draw.size(256, 8192) | 1, draw.size(64, 4096) | draw.choice([0, 1])
    return Workload(
        lambda x, w: (x @ w.t()).relu(), tuple(torch.empty(size, k, dtype=torch.bfloat16) for size in (m, n))
    )


def feed_forward(draw):
    """A transformer's layer with its gradients, whose epilogues gain little or nothing."""
    tokens, width = draw.size(2048, 16384) // 64 * 64, draw.choice([512, 768, 1024, 2048])
    act, shapes = (
        draw.choice([F.gelu, F.silu, F.relu]),
        ((tokens, width), (4 * width, width), (4 * width,), (width, 4 * width)),
    )
    args = tuple(torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    return Workload(lambda x, up, bias, down: x + F.linear(act(F.linear(x, up, bias)), down), args, train=True)


def attention(draw):
    width, is_decoding = draw.choice([32, 64, 64, 128, 128]), draw.random() < 0.3
    length = draw.size(512, 16384) if is_decoding else draw.size(128, 4096)
    batch = max(draw.size(1, 32) if is_decoding else draw.size(2**10, 2**14) // length, 1)
    dtype, train = draw.choice([torch.bfloat16] * 7 + [torch.float32]), not is_decoding and draw.random() < 0.5
    shapes = [(16, 1), (4, length), (4, length)] if is_decoding else [(8, length)] * 3
    args = tuple(torch.empty(batch, *shape, width, dtype=dtype, requires_grad=train) for shape in shapes)
    bias = torch.empty(8, length, length, dtype=dtype) if not is_decoding and length <= 1024 else None
    is_causal = not is_decoding and bias is None and draw.random() < 0.7
    fn = functools.partial(F.scaled_dot_product_attention, attn_mask=bias, is_causal=is_causal, enable_gqa=is_decoding)
    return Workload(lambda q, k, v: fn(q, k, v), args, train=train)


def vector_product(draw):
    """As in decoding."""
    x, w = draw.randn(1, width := draw.size(512, 8192) // 64 * 64), draw.randn(draw.size(512, 32768), width)
    return Workload(lambda x, w: F.silu((F.rms_norm(x, (width,)).float() * w).sum(1)), (x, w))


def quantised(draw):
    workload = skinny(
        draw.on, draw.choice([1, 1, 4, 16, 16, 32]), draw.size(2048, 16384) // 64 * 64, draw.choice([4, 4, 8])
    )
    return replace(workload, args=(workload.args[0], *(layers[:1] for layers in workload.args[1:])))


def quantised_rows(draw):
    workload = skinny(
        draw.on, draw.choice([2, 8, 16, 32, 64]), draw.size(2048, 32768) // 64 * 64, draw.choice([4, 4, 8])
    )
    return replace(workload, args=(workload.args[0], *(layers[:1] for layers in workload.args[1:])))


def quantised_cache(draw):
    """A step of decoding, with a scale for each key and each value."""
    batch, length, width = draw.size(4, 32), draw.choice([2048, 4096, 8192]), draw.choice([64, 128, 128])
    caches = (torch.empty(batch, length, 8, width, dtype=torch.int8) for _ in range(2))
    scales = (torch.empty(batch, length, 8, 1, dtype=torch.bfloat16) for _ in range(2))

    def fn(q, *stored):
        k, v = ((cache.to(q.dtype) * scale).transpose(1, 2) for cache, scale in zip(stored, stored[2:]))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return Workload(fn, (torch.empty(batch, 32, 1, width, dtype=torch.bfloat16), *caches, *scales))


def depthwise(draw):
    side, channels = draw.size(14, 112), draw.size(32, 512) // 16 * 16
    x = draw.main(channels, side, side).contiguous(memory_format=torch.channels_last).requires_grad_()
    args = x, draw.randn(channels, 1, 3, 3, grad=True), draw.randn(channels, grad=True)
    return Workload(lambda *args: F.silu(F.conv2d(*args, padding=1, groups=channels)), args, train=True)


def pooled_depthwise(draw):
    """As before a squeeze-and-excite block."""
    side, channels, taps = draw.choice([7, 14, 28]), draw.size(64, 1024) // 8 * 8, draw.choice([3, 5, 5])
    x = draw.randn(2**24 // (side * side * channels), channels, side, side).contiguous(
        memory_format=torch.channels_last
    )

    def fn(x, weight, scale):
        y = F.hardswish(F.conv2d(x, weight, padding=taps // 2, groups=channels) * scale)
        return y, y.mean((2, 3))

    return Workload(fn, (x, draw.randn(channels, 1, taps, taps), draw.randn(channels, 1, 1)))


def broadcast_product(draw):
    """A product that is spelled as a sum, whose operands stay in the cache."""
    batch, rows, heads, width = (
        draw.size(2, 4),
        draw.choice([128, 256]),
        draw.choice([12, 16, 24]),
        draw.choice([32, 64]),
    )
    shapes = (
        (batch, rows, rows, heads),
        (batch, heads, width, rows) if draw.random() < 0.5 else (batch, rows, heads, width),
    )
    weights, values = (torch.empty(shape, requires_grad=True) for shape in shapes)

    def fn(weights, values):
        values = values if values.shape[1] == rows else values.permute(0, 3, 1, 2)
        return (weights[..., None] * F.silu(values)[:, None]).sum(2)

    return Workload(fn, (weights, values), train=True)


def log_probabilities(draw):
    tokens, classes, width = (
        draw.size(1024, 16384) // 64 * 64,
        draw.size(8192, 65536) // 64 * 64,
        draw.choice([512, 2048]),
    )
    keeps_logits = draw.random() < 0.5

    def fn(x, w):
        logits = x @ w.t()
        return (logits.float().logsumexp(1), *[logits] * keeps_logits)

    return Workload(fn, tuple(torch.empty(size, width, dtype=torch.bfloat16) for size in (tokens, classes)))


def dropped_attention(draw):
    """With a learned bias, as T5 has."""
    length = draw.choice([256, 512, 1024])
    shapes = [(8192 // length, 12, length, 64)] * 3 + [(12, length, length)]
    args = tuple(torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    return Workload(lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias, 0.1), args, train=True)


def narrow_attention(draw):
    """Short rows, with biases that are added op by op, as in a protein model."""
    length, width = draw.choice([128, 256, 384, 512]), draw.choice([16, 32, 32, 64])
    shapes = [(draw.size(2**24, 2**26) // length**2, 4, length, width)] * 3 + [(4, length, length)]
    args = tuple(torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    mask = torch.empty(shapes[0][0], 1, 1, length, dtype=torch.bfloat16)
    return Workload(lambda q, k, v, bias: (q @ k.mT * 0.2 + bias + mask).softmax(-1) @ v, args, train=True)


def chain(draw):
    widths = [draw.choice([16, 32, 64, 64, 128]) for _ in range(draw.choice([3, 4, 5]))]
    shapes = (draw.size(2**17, 2**21), widths[0]), *itertools.pairwise(widths)
    act, args = draw.choice([F.relu, F.gelu]), tuple(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)
    return Workload(lambda x, *weights: functools.reduce(lambda y, w: act(y @ w), weights, x), args)


def long_rows(draw):
    x = draw.main(draw.size(2**14, 2**20))
    norm = functools.partial(F.layer_norm, normalized_shape=x.shape[1:])
    return Workload(
        draw.choice([lambda x: x.softmax(1), lambda x: x / x.norm(dim=1, keepdim=True), lambda x: norm(x)]), (x,)
    )


def sorted_rows(draw):
    x = draw.randn(math.ceil(2**23 / (width := draw.size(16, 4096))), width)
    return Workload(lambda x: x.sort().values, (x,))


def recurrence(draw):
    """From a few lanes to many, with time along any axis."""
    steps, dim = (
        draw.size(16, 96) if (is_loop := draw.random() < 0.4) else draw.size(64, 4096),
        draw.choice([0, 0, 1, 2]),
    )
    lanes = [draw.size(2, 32), max(draw.size(2**18, 2**25) // steps // 16 // 8 * 8, 8)]
    train = draw.random() < 0.6
    a, b = (draw.randn(*lanes[:dim], steps, *lanes[dim:], grad=train) for _ in range(2))
    update = draw.choice([lambda h, a, b: a.sigmoid() * h + b, lambda h, a, b: (h * a + b).tanh()])

    def step(h, own):
        h = update(h, *own)
        return h, h.clone()

    def fn(a, b):
        slices, h = (a.movedim(dim, 0), b.movedim(dim, 0)), a.new_zeros(lanes)
        if not is_loop:
            return scan(step, h, slices)[1]
        return torch.stack([h := update(h, *own) for own in zip(*slices)], dim)

    return Workload(fn, (a, b), train=train)


def triangular_solve(draw):
    size, cols = draw.choice([8, 16, 32, 64, 64]), draw.choice([16, 64, 128])
    batch, upper = draw.size(2**20, 2**24) // (size * cols), draw.random() < 0.5
    args = torch.empty(batch, size, size), torch.empty(batch, size, cols)
    return Workload(lambda a, b: torch.linalg.solve_triangular(a, b, upper=upper, unitriangular=True), args)


def any_convolution(draw):
    rank, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 1, 1, 2, 4, 4, 16])
    draw.elements //= draw.choice([1, 1, 2, 4])
    return convolution(draw, rank, groups, draw.random() < 0.25, train=draw.random() < 0.3)


def thin_convolution(draw):
    """With so few columns that neighbouring results gain by sharing their window."""
    rank, is_transposed = draw.choice([1, 2, 2, 2, 2, 3]), draw.random() < 0.5
    window = (draw.choice([3, 3, 4, 5]), 2) if is_transposed else (draw.choice([3, 3, 5]), 1)
    draw.elements //= 2
    return convolution(
        draw, rank, draw.choice([1, 1, 1, 4]), is_transposed, widths=(16, 32, 64, 64, 128), window=window
    )


def _channels_last_operands(batch, sides, given, made, taps, groups, train):
    """A convolution's input and its weights."""
    return tuple(
        torch.empty(size, *extents, width, dtype=torch.bfloat16).movedim(-1, 1).requires_grad_(train)
        for size, extents, width in ((batch, sides, given), (made, [taps] * len(sides), given // groups))
    )


def network_layer(draw):
    """A wide convolution of an image model, whose neighbours are channels-last too."""
    given, side, taps = (
        draw.choice([64, 128, 256, 512, 1024]),
        draw.choice([7, 14, 28, 56, 64, 128]),
        draw.choice([1, 3]),
    )
    made, groups = int(given * draw.choice([0.25, 1, 1, 2, 4])), draw.choice([1] * 5 + [given // 16]) if taps > 1 else 1
    batch, train = max(draw.size(2**17, 2**26) // (max(given, made) * side * side), 1), draw.random() < 0.4
    made, stride = made if groups == 1 else given, draw.choice([1, 1, 1, 2])
    x, w = _channels_last_operands(batch, (side, side), given, made, taps, groups, train)
    scale = torch.empty(made, 1, 1, dtype=torch.bfloat16)
    other = torch.empty(batch, *[(side - 1) // stride + 1] * 2, made, dtype=torch.bfloat16).movedim(-1, 1)
    after = draw.choice([lambda y: (y * scale + 1).relu(), lambda y: (y * scale + other).relu(), F.silu])
    return Workload(lambda x, w: after(F.conv2d(x, w, None, stride, taps // 2, 1, groups)), (x, w), train=train)


def _bare_layer(draw, batch, sides, given, made, taps, stride, padding, groups=1):
    train = draw.random() < 0.3
    x, w = _channels_last_operands(batch, sides, given, made, taps, groups, train)
    convolve = getattr(F, f"conv{len(sides)}d")
    return Workload(lambda x, w: convolve(x, w, None, stride, padding, 1, groups), (x, w), train=train)


def narrow_group_layer(draw):
    """As in ResNeXt and RegNet."""
    width, side = draw.choice([2, 4, 4, 8, 8, 16, 24, 32, 48]), draw.choice([7, 14, 28, 56])
    channels = width * (groups := draw.choice([2, 4, 6, 9, 16, 32, 32, 64]))
    batch = max(draw.size(2**22, 2**25) // (channels * side * side), 1)
    return _bare_layer(draw, batch, (side, side), channels, channels, 3, draw.choice([1, 1, 2]), 1, groups)


def large_window_layer(draw):
    """Over a whole image, as in VGG's head, over patches, or sliding."""
    taps, given = draw.choice([3, 5, 6, 7, 7, 8, 11, 14]), draw.choice([16, 64, 128, 256, 512])
    side, stride, padding = draw.choice([(taps, 1, 0), (taps, 1, 0), (4 * taps, taps, 0), (16, 1, taps // 2)])
    made = draw.choice([256, 1024, 4096] if side == taps else [32, 128, 512])
    return _bare_layer(draw, draw.choice([1, 8, 32, 64, 256]), (side, side), given, made, taps, stride, padding)


def few_volumes_layer(draw):
    """As in 3-d segmentation."""
    given, made, side = draw.choice([16, 32, 64, 128]), draw.choice([16, 32, 64, 128]), draw.choice([16, 32, 48])
    return _bare_layer(draw, draw.choice([1, 2, 4]), [side] * 3, given, made, 3, draw.choice([1, 1, 2]), 1)


def summed_epilogue(draw):
    """A short product in a backward pass, with the sums over its rows that a bias or a batch norm needs."""
    inner, width = draw.choice([64, 96, 128, 192, 256, 512]), draw.choice([64, 128, 256, 384, 768, 1024])
    rows = draw.size(2**24, 2**27) // width // 64 * 64
    args = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((rows, inner), (inner, width), *[(rows, width)] * 2))

    def before_gelu(grad, weight, x, _):
        return (y := torch.ops.aten.gelu_backward(grad @ weight, x)), y.sum(0)

    def before_norm(grad, weight, x, other):
        y = (grad @ weight + other) * (x > 0)
        return y, y.float().sum(0), (y.float() * x).sum(0)

    def after_norm(x, weight, *_):
        return (y := x @ weight), torch.var_mean(y.float(), 0)

    return Workload(draw.choice([before_gelu, before_norm, after_norm]), tuple(args))


def large_depthwise(draw):
    side, taps = draw.choice([7, 14, 28, 56, 64, 96]), draw.choice([7, 7, 7, 9, 13])
    channels = draw.size(64, 1024) // 32 * 32
    x = draw.randn(2**25 // (side * side * channels), side, side, channels).movedim(-1, 1).requires_grad_()
    args = x, draw.randn(channels, 1, taps, taps, grad=True), draw.randn(channels, grad=True)
    return Workload(lambda *args: F.conv2d(*args, padding=taps // 2, groups=channels), args, train=True)


def tf32_convolution(draw):
    draw.elements //= 4
    return convolution(draw, 2, train=draw.random() < 0.4, widths=(3, 16, 64, 128, 256), dtype=torch.float32)


def float32_product(draw):
    """From a batch of small ones, as in chunked recurrences, to one that is large."""
    sides = [draw.choice([32, 64, 64, 128, 128, 256]) for _ in range(3)]
    batch = draw.choice([1, 1, 16, 64, 64, 512, 2048])
    m, n, k = (side * draw.choice([1, 4, 32]) for side in sides) if batch == 1 else sides
    x, w = (torch.empty(batch, a, k) if draw.random() < 0.6 else torch.empty(batch, k, a).mT for a in (m, n))
    other, scale = torch.empty(batch, m, n), torch.empty(batch, m, 1)
    fn = draw.choice([lambda x, w: x @ w.mT, lambda x, w: other - x @ w.mT, lambda x, w: (x * scale) @ w.mT * other])
    return Workload(fn, (x, w))


def programs():
    """Each with its name, a function that builds it, and whether its products and its attention are all generated."""
    for name, entry in WORKLOADS.items():
        if (entry.group in GROUPS and name != "llama_decode_16") or name in OTHERS:  # whose prefill takes a CPU minutes
            yield name, functools.partial(entry.build, Unfilled("cpu")), False
        for seed, shrink in DRAWN * (entry.group in ("drawn", "cliff")):
            yield f"{name}_{seed}", functools.partial(entry.build, Unfilled("cpu", shrink=shrink, seed=seed)), False
    counts = {product: 80, grouped: 8, tf32_product: 10, odd_product: 6, feed_forward: 4, attention: 28}
    counts |= {vector_product: 8, quantised: 12, depthwise: 4, long_rows: 10, sorted_rows: 4, pooled_depthwise: 12}
    counts |= {broadcast_product: 6, log_probabilities: 6, dropped_attention: 3, recurrence: 24, triangular_solve: 6}
    counts |= {any_convolution: 70, network_layer: 40, tf32_convolution: 8, float32_product: 36, large_depthwise: 8}
    counts |= {summed_epilogue: 20, narrow_attention: 8, chain: 8, quantised_rows: 12, quantised_cache: 6}
    counts |= {thin_convolution: 40, narrow_group_layer: 48, large_window_layer: 48, few_volumes_layer: 16}
    for family, count in counts.items():
        for name in (f"{family.__name__}_{number}" for number in range(count)):
            yield name, functools.partial(family, Draw(name, Unfilled("cpu"))), True
    for name in (f"shared_window_{number}" for number in range(48)):  # whose inputs the cost model lays out first
        yield name, functools.partial(thin_convolution, Draw(name, Unfilled("cpu"))), False
