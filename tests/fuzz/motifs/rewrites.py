"""What the other passes rewrite, and memory-bound work at the sizes where reductions and scans are split."""

import torch

IMAGES = (None, "channels_last", "channels_last", "gapped")


def _matrix(d):
    """Its rows and columns: many short rows, a few long ones, or neither."""
    small, large = d.pick(
        (((20, 300), (2, 20)), ((5000, 400000), (2, 64))),
        (((2, 6), (200, 3000)), ((2, 40), (8000, 400000))),
        (((4, 40), (10, 200)), ((100, 5000), (100, 6000))),
    )
    return [d.size(*bounds) for bounds in zip(small, large)]


def reductions(d):
    m, n = _matrix(d)
    x, dim = d.operand(m, n), d.pick(0, 1, 1)
    forms = (
        *(f"{x}.{op}({dim})" for op in ("sum", "mean", "logsumexp", "softmax", "log_softmax", "std")),
        *(f"{x}.detach().amax({dim})", f"{x}.to(WIDE).cumsum({dim})", f"{x}.to(WIDE).logcumsumexp({dim})"),
        *(f"{x}.square().sum().reshape(1)", f"{x} / {x}.norm(dim={dim}, keepdim=True)", f"{x}.T * {x}.sum(1)"),
        f"({x} * F.one_hot({d.indices(n, m)}, {n})).sum(1)",
    )
    return [d.let(form) for form in d.rng.sample(forms, 3)]


def middle_axes(d):
    """Odd widths and short groups, which are reduced in two steps."""
    b, n, groups = d.size((2, 3), (2, 12)), d.size((16, 40), (800, 6000), multiple=d.pick(1, 8, 8)), d.pick(1, 8, 32)
    width = d.size((2, 9), (2, 12) if groups > 1 else (100, 900))
    x, dims = d.tensor(b, n, groups, width, layouts=[None] * 5 + ["offset"]), d.pick(1, (1, 3), (1, 3), (0, 1))
    forms = (
        *(f"{x}.{op}({dims})" for op in ("sum", "var", "logsumexp")),
        *(f"{x}.detach().max(1)[0]", f"{x} - {x}.mean({dims}, keepdim=True)", f"{x}.cumsum(1, dtype=WIDE)[:, :-1]"),
    )
    return [d.let(form) for form in d.rng.sample(forms, 2)]


def slices(d):
    """Equal work on each part of a tensor, whose kernels share plans. The rows just overhang a block."""
    d.placements, count = ("plain",), d.pick(3, 4)
    rows = d.size((16, 32), (16, 512), multiple=d.pick(1, 16, 16, 16))
    width = d.pick(64, 2048, 2048, 4096) + d.pick(1, 2, 4, 4, 6)
    x = d.tensor(count, rows, width, layouts=[None] * 5 + ["offset"])
    form = d.pick("{0}.softmax(-1)", "{0} - {0}.mean(-1, keepdim=True)", "{0}.log_softmax(-1)", "{0}.cumsum(-1)")
    return [d.let(form.format(f"{x}[{n}].to(WIDE)")) for n in range(count)]


def pairs(d):
    """Sums over all pairs of points in a few dimensions, and products with as few terms."""
    dims = d.pick(2, 3, 3, 4, 5)
    x, y = (d.tensor(d.size((5, 60), (200, 2000)), dims, dtype="WIDE") for _ in range(2))
    delta = d.let(f"{x}[:, None] - {y}")
    weight = d.let(f"({delta}.square().sum(-1, keepdim=True) + 1) ** {d.pick(-1.5, -1.5, -1, -0.7)}")
    return [d.let(f"({delta} * {weight}).{d.pick('sum', 'mean')}({d.pick(0, 1)})"), d.activated(d.let(f"{x} @ {y}.T"))]


def norms(d):
    m, n = d.size((2, 60), (64, 20000)), d.size((8, 200), (16, 6000), least=8)
    x, w, b = d.let(f"{d.tensor(m, n)} + {d.tensor(m, n)}"), d.tensor(n), d.tensor(n)
    y = d.let(d.pick(f"F.layer_norm({x}, [{n}], {w}, {b})", f"F.rms_norm({x}, [{n}], {w}, 1e-5)"))
    return [(x, (m, n)), (d.activated(y), (m, n))]


def dropout(d):
    """Whatever is drawn, the result is twice the input, provided that both passes see the same draw."""
    x = d.let(f"{d.tensor(*_matrix(d))}.sigmoid()")
    dropped = [d.let(f"F.dropout({x}, 0.5)") for _ in range(2)]
    return [d.let(f"torch.where({each} == 0, {x} * 2, {each})") for each in dropped]


def cumprod(d):
    m, n = d.size((2, 20), (8, 3000)), d.size((2, 200), (8, 3000))
    is_kept = d.given(f"torch.rand({m}, {n}) >= {d.pick(0, 0.01)}")
    x = d.let(f"(1 + {d.tensor(m, n)}.to(WIDE) / 64) * {is_kept}")
    return [d.let(d.pick(f"{x}.cumprod(-1)", f"torch.cumprod({x}, dim=0)", f"{x}.cumprod(1, dtype=WIDE).flip(1)"))]


def complex_rotation(d):
    m, half = d.size((2, 40), (100, 20000)), d.size((2, 30), (16, 128))
    pairs, angles = d.tensor(m, half, 2, layouts=[None]), d.tensor(m, half, dtype="WIDE")
    z = d.let(f"torch.view_as_complex({pairs}.to(WIDE)) * torch.polar(torch.ones_like({angles}), {angles})")
    forms = f"torch.view_as_real({z}).flatten(1)", f"({z}.conj() + {z} * {z}).imag", f"{z}.abs()", f"{z}[:, 1:].real"
    return [d.let(f"{form}.to(WORK)") for form in d.rng.sample(forms, 2)]


def _image(d, channels):
    sides = [d.size((8, 14), (8, 70), least=8) for _ in range(2)]
    return d.tensor(d.pick(1, 2, 2 + 14 * d.is_large), channels, *sides, layouts=IMAGES)


def convolutions(d):
    """With a norm and a ReLU between two. The second is depthwise, or nearly."""
    inputs, channels, side = d.pick(3, 8), d.pick(4, 8, 8 + 56 * d.is_large), d.pick(1, 3, 3, 5)
    w = d.weight(channels, inputs, 3, 3, inner=9 * inputs, layouts=IMAGES[:2])
    y = d.let(f"F.conv2d({_image(d, inputs)}, {w}, {d.pick(None, d.tensor(channels))}, padding=1)")
    running = [d.given(f"torch.ones({channels}, dtype=WORK)") for _ in range(2)]
    affine = d.tensor(channels), d.tensor(channels)
    norm = d.pick(f"F.batch_norm({y}, {', '.join((*running, *affine))}, {d.chance(0.8)})", f"F.group_norm({y}, 2)", y)
    z, each = d.let(f"{d.pick('F.relu', 'F.relu', 'F.silu')}({norm})"), d.pick(1, 1, 1, 2)
    geometry = f"stride={d.pick(1, 1, 2)}, padding={d.pick(0, side // 2)}, groups={channels // each}"
    w = d.weight(channels, each, side, side, inner=side * side, layouts=[None])
    return [z, d.let(f"F.conv2d({z}, {w}, {d.pick(None, d.tensor(channels))}, {geometry})")]


def windows(d):
    x = _image(d, d.pick(3, 16))
    size = f"({x}.shape[2] * {d.pick(2, 5)}, {x}.shape[3] * {d.pick(2, 3)} + {d.pick(0, 1)})"
    # No two whole numbers in a window are equal, so its maximum is the same in any precision.
    distinct = f"({x} * 0 + torch.arange({x}[0, 0].numel(), device=DEVICE).view({x}.shape[2:]) * 37 % 251)"
    forms = (
        f"F.max_pool2d({distinct} + ({x} - {x}.detach()), {d.pick('2', '3, 2, 1')})",
        f"F.avg_pool2d({x}.contiguous(), {d.pick('2', '3, 1, 1')})",
        f"F.interpolate({x}.to(WIDE), {size}, mode={d.pick('nearest', 'bilinear', 'bicubic')!r})",
        f"F.pad({x}, (1, 2, 2, 1), mode={d.pick('reflect', 'replicate')!r})",
        f"{x}.roll(1, 2) + {x}.roll(-1, 2) + {x}.roll(1, 3) - 3 * {x}",
        f"{x}[:, :, 2:] + {x}[:, :, 1:-1] * 2 + {x}[:, :, :-2]",
    )
    return [d.let(form) for form in d.rng.sample(forms, 2)]


def lookups(d):
    """Their gradients are sums at the indices, which have several forms."""
    d.dtype, rows = torch.float32, d.size((2, 60), (2, 100000))
    count, width = d.size((10, 300), (1000, 300000)), d.size((1, 20), (1, 128), least=1)
    table, at = d.tensor(rows, width), d.indices(rows, count)
    forms = (
        f"F.embedding({at}, {table})",
        f"{table}[{at}].sin()",
        f"{table}.index_add(0, {at}, {table}[{d.pick(at, at, f'{at}.flip(0)')}] / 4)",
        f"{table}.index_add(0, {at}, {d.tensor(count, width)})",
        f"{d.tensor(count, width)}.log_softmax(1).gather(1, {d.indices(width, count, d.pick(1, 1, 2))})",
    )
    return [d.let(form) for form in d.rng.sample(forms, 2)]


def sorting(d):
    d.trains, m, n = False, d.size((1, 6), (1, 64), least=1), d.size((10, 200), (64, 200000), least=10)
    x, k = d.tensor(m, n), d.pick(1, 5, 10)
    best = d.let(f"{x}.topk({k})")
    least = d.pick(f"{best}[0][:, -1:]", f"{x}.amax(1, keepdim=True).floor() - {d.pick(0, 2, 4)}")
    masked = d.let(f"{x}.masked_fill({x} < {least}, -math.inf)")
    chosen = f"{x}.reshape(-1, 1).mul(torch.tensor([1, -1], device=DEVICE)).argmax(1)"
    forms = (
        f"{x}.sort(descending={d.chance(0.5)})[0]",
        f"{masked}.sort(descending=True)[0][:, :{k}]",
        f"torch.stack({chosen}.sort(stable=True))",
    )
    return [d.let(f"{best}[0]"), d.let(f"{x}.gather(1, {best}[1])"), d.let(d.pick(*forms))]


def lists(d):
    """Members that share a body are launched from a table."""
    d.trains, sizes = False, [d.size((1, 300), (1, 1000000), least=1) for _ in range(d.pick(3, 9, 12))]
    params, grads = (d.shape(*(d.tensor(n, layouts=[None] * 6 + ["offset"]) for n in sizes)) for _ in range(2))
    norms = d.let(f"torch.stack(torch._foreach_norm({grads}))")
    return [d.let(f"(torch._foreach_add_({params}, torch._foreach_mul({grads}, {norms}.norm().rsqrt())), {norms})[1]")]


def host_constants(d):
    """Made on the CPU only to be copied, or also returned there."""
    m, n = d.size((2, 40), (2, 4000)), d.size((2, 40), (2, 4000))
    x, steps = d.tensor(m, n), d.let(f"torch.arange({n}) % 7 * 0.5 + torch.ones({n}).cumsum(0) % {d.pick(2, 3)}")
    forms = (
        f"{x} * {steps}.to(DEVICE, WORK)",
        f"{x}[:, torch.arange({n}).flip(0)]",
        f"{x}.clone().T.clone() + {x}.T.clone()",
    )
    return [d.let(form) for form in d.rng.sample(forms, 2)]


def regions(d):
    m, n = d.size((2, 20), (64, 4000)), d.size((2, 100), (64, 2000))
    x, w = d.tensor(m, n, layouts=[None]), d.tensor(n, layouts=[None])
    forms = (
        f"region(region({x}, {w}), {w})",
        f"outer_region({x}, {w})",
        f"checkpoint(lambda x, w: F.layer_norm(x * w, [x.shape[1]]).sin(), {x}, {w}, use_reentrant=False)",
    )
    return [(d.let(d.pick(*forms)), (m, n))]


def casts(d):
    """To fp8, at any number of elements for a thread."""
    d.dtype, d.trains, (m, n) = torch.bfloat16, False, _matrix(d)
    x, form = d.tensor(m, n, scale=d.pick(1, 200, 30000)), d.pick("FP8", "torch.float8_e5m2")
    scaled = d.pick(x, f"({x}.float() / {x}.abs().amax(1, keepdim=True).float() * 256)")
    small = d.let(f"{scaled}.to({form})")
    return [d.let(f"{small}.view(torch.uint8)"), d.let(f"{small}.view(torch.uint8).int().sum(1)")]


MOTIFS = {reductions: 5, norms: 2, convolutions: 3, windows: 2, lookups: 2, casts: 2, middle_axes: 2, pairs: 1}
MOTIFS |= dict.fromkeys((slices, dropout, cumprod, complex_rotation, sorting, lists, host_constants, regions), 1)
