"""Results have eager's layout and type, also where tracing predicts others."""

import pytest
import torch
import torch.nn.functional as F

from tests.compare import assert_matches_eager, significant_strides
from tests.lowering.checks import assert_generated
from tests.products.checks import BF16, assert_accurate

BINARY = [torch.copysign, torch.floor_divide, torch.heaviside, torch.logaddexp, torch.logaddexp2, torch.ldexp]
BINARY += [torch.logical_and, torch.logical_or, torch.logical_xor, lambda a, b: a.div(b, rounding_mode="floor")]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rank", [4, 5])
def test_channels_last_survives_where_it_does_in_eager(rank, dynamic, device):
    def fn(x):
        padded = [F.pad(x, (1, 1) * dims, mode) for mode in ("reflect", "replicate") for dims in {rank - 2, 3}]
        pixels = [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)] if rank == 4 else []
        return *padded, *pixels, F.channel_shuffle(x, 2)

    assert_generated(fn, torch.randn(*(2, 4, 6, 3)[: rank - 1], 8, device=device).movedim(-1, 1), dynamic=dynamic)


@pytest.mark.parametrize(
    "layouts", [(((10, 5), (1, 10)), ((), ())), (((10, 1, 5), (5, 5, 1)), ((1, 10, 5), (50, 1, 10)))], ids=str
)
def test_binary_ops_that_tracing_takes_apart(layouts, device):
    a, b = (torch.randn(50, device=device).as_strided(*layout) for layout in layouts)
    assert_generated(lambda a, b: [op(a, b) for op in BINARY], a, b)


@pytest.mark.parametrize("rank", [2, 3])
def test_unpooling_a_channels_last_image(rank, device):
    pool, unpool = (getattr(F, f"max_{name}{rank}d") for name in ("pool", "unpool"))
    image = torch.randn(2, *[4] * rank, 3, device=device).movedim(-1, 1)
    pooled = [t.movedim(1, -1).contiguous().movedim(-1, 1) for t in pool(image, 2, return_indices=True)]
    assert_generated(lambda x, places: unpool(x, places, 2), *pooled)


def test_results_that_are_always_contiguous(device):
    def fn(x):
        return torch.pow(2.0, x), torch.normal(x, x), torch.normal(0.0, x)

    x = torch.rand(3, 4, 2, device=device).transpose(1, 2)
    got, want = ([significant_strides(t) for t in call(x)] for call in (torch.compile(fn, backend="fusegen"), fn))
    assert got == want


@pytest.mark.parametrize("exponent", [False, True])
def test_a_power_of_bools_is_a_bool(exponent, device):
    x = torch.tensor([[True, False]], device=device)
    assert_generated(lambda x: (x.pow(exponent), *torch._foreach_pow([x, x.long()], exponent)), x)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_wider_weight_does_not_widen_the_loss(reduction, device):
    x, target = torch.rand(2, 4, 5, device=device).clamp(0.1, 0.9)
    weight = torch.rand(5, device=device, dtype=torch.float64)
    assert_generated(lambda *args: F.binary_cross_entropy(*args, reduction=reduction).sin(), x, target, weight)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("wider", ["logits", "weight", "pos_weight"])
def test_a_loss_on_logits_has_its_targets_dtype(wider, reduction, device):
    def fn(x, target, weight, pos_weight):
        return F.binary_cross_entropy_with_logits(x, target, weight, pos_weight=pos_weight, reduction=reduction) * 2

    shapes = {"logits": (4, 6), "target": (4, 6), "weight": (6,), "pos_weight": (6,)}
    x, *others = (torch.rand(s, device=device).to(torch.float32 if n == wider else BF16) for n, s in shapes.items())
    assert assert_accurate(fn, x.requires_grad_(), *others).result.dtype is BF16


@pytest.mark.parametrize(
    "norm",
    [lambda x, w: F.batch_norm(x, None, None, w, w, training=True), lambda x, w: F.group_norm(x, 2, w, w)],
    ids=["batch", "group"],
)
def test_the_gradient_of_a_channels_last_norm(norm, device):
    def fn(x, w):
        return norm(x, w).flatten(1).sin().sum()

    x = torch.randn(2, 3, 5, 4, device=device).movedim(-1, 1).requires_grad_()
    w = torch.randn(4, device=device, requires_grad=True)
    got, want = (torch.autograd.grad(call(x, w), x)[0] for call in (torch.compile(fn, backend="fusegen"), fn))
    torch.testing.assert_close(got, want, check_stride=True)


@pytest.mark.parametrize("shift", [(1, 2), (0, 1), ((1, 2), (0, 3)), (1,)], ids=str)
def test_a_rolled_image_has_eagers_layout(shift, device):
    image = torch.randn(2, 4, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert_matches_eager(lambda x: x.roll(*shift) + 1, lambda: (image,))
