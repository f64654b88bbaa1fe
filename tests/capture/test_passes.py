"""Rewrites of the traced graph. Those meant for GPUs are pointed at the CPU where there is none."""

from unittest import mock

import pytest
import torch
from torch import nn

import fusegen
from tests.gpu_code import plan, with_gpu_passes
from tests.lowering.checks import assert_generated


def gradients(result, leaves):
    return result, torch.autograd.grad(result.float().square().sum(), leaves)


def assert_near(got, want):
    """In bfloat16 another order of summation moves single elements, so whole tensors are compared."""
    for a, b in zip((got[0], *got[1]), (want[0], *want[1])):
        assert (a.shape, a.stride()) == (b.shape, b.stride())
        assert (a.float() - b.float()).norm() <= 2e-2 * b.float().norm()


@pytest.mark.parametrize("sizes", [(16, 24, 21), (13, 19, 21)])
def test_misaligned_matmuls_are_padded(sizes, device):
    layer = nn.Linear(*sizes[1:]).to(device, torch.bfloat16)
    x = torch.randn(sizes[:2], device=device, dtype=torch.bfloat16, requires_grad=True)
    with (
        with_gpu_passes(),
        mock.patch("fusegen.capture.passes.matmul_padding.OPERATIONS_PER_BYTE", 0),
    ):
        report = fusegen.explain(layer)(x)
    assert any("constant_pad_nd" in kernel.ops for kernel in report.kernels)
    assert_near(*(gradients(y, [x, *layer.parameters()]) for y in (report.result, layer(x))))


def test_convolutions_run_in_channels_last_without_copies_between_them(device):
    convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3)).to(device, torch.bfloat16)
    x = torch.randn(2, 8, 6, 6, device=device, dtype=torch.bfloat16, requires_grad=True)

    def fn(x):
        for conv in convs:
            x = x + conv(x).tanh()
        return x

    with with_gpu_passes():
        report = fusegen.explain(fn)(x)
    assert_near(*(gradients(y, [x, *convs.parameters()]) for y in (report.result, fn(x))))
    forward = [kernel for kernel in report.kernels if kernel.graph == "forward" and "tanh" in kernel.ops]
    assert sum(kernel.launches for kernel in forward) == 3


def test_equal_work_is_done_once_and_idle_copies_go():
    def fn(x, w):
        return (x @ w).clone() @ w + (x @ w).sin()

    planned = plan(fn, torch.empty(8, 8), torch.empty(8, 8), products="library")
    calls = [step.name for step in planned.graphs[0].schedule.steps if hasattr(step, "name")]
    assert (calls, len(planned.launches)) == (["aten.mm.default"] * 2, 1)


def test_kernels_use_the_users_names(device, library_products):
    def fn(logits, weight):
        probabilities = logits.softmax(-1)
        return probabilities @ weight

    (kernel,) = fusegen.explain(fn)(torch.randn(4, 8, device=device), torch.randn(8, 8, device=device)).kernels
    assert "(logits_ptr, probabilities_out_ptr)" in kernel.source


@pytest.mark.parametrize("conv", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("learns", [("weight", "bias"), ("bias",), ("weight",)])
def test_a_convolutions_bias_joins_the_kernel_after_it(conv, learns, device):
    layer = conv(4, 6, 3).to(device, torch.float64).requires_grad_(False)
    leaves = [getattr(layer, name).requires_grad_() for name in learns]
    x = torch.randn(2, 4, *[5] * (layer.weight.dim() - 2), device=device, dtype=torch.float64)
    with with_gpu_passes():
        report = fusegen.explain(lambda x: layer(x).tanh())(x)
    torch.testing.assert_close(*(gradients(y, leaves) for y in (report.result, layer(x).tanh())))
    assert {"add", "tanh"} <= set(report.kernels[0].ops)
    assert any("sum" in kernel.ops for kernel in report.kernels) == ("bias" in learns)


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("zeros", [0, 0.2])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_cumprod_is_two_scans(dim, zeros, dynamic, device):
    x = torch.rand(5, 12, 7, device=device) + 0.5
    x = x.masked_fill(torch.rand_like(x) < zeros, 0).requires_grad_()
    assert_generated(lambda x: torch.cumprod(x, dim=dim), x, kernels=None if dynamic else 3, dynamic=dynamic)


def test_cumprod_keeps_autocasts_type(device):
    x = (torch.rand(4, 9, device=device, dtype=torch.bfloat16) + 0.5).requires_grad_()

    def fn(x):
        with torch.autocast(device):
            return x.cumprod(1)

    got, want = (gradients(call(x), [x]) for call in (torch.compile(fn, backend="fusegen"), fn))
    assert got[0].dtype is want[0].dtype
    assert_near(got, want)


EMPTY_CONVOLUTIONS = {
    "no_input_channels": (torch.conv2d, (2, 0, 6, 6), (4, 0, 3, 3)),
    "on_one_axis": (torch.conv1d, (2, 0, 6), (4, 0, 3)),
    "no_batch": (torch.conv2d, (0, 2, 6, 6), (4, 2, 3, 3)),
    "neither": (torch.conv2d, (0, 0, 6, 6), (4, 0, 3, 3)),
    "transposed_with_no_batch": (torch.conv_transpose2d, (0, 2, 6, 6), (2, 4, 3, 3)),
}


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("name", EMPTY_CONVOLUTIONS)
def test_an_empty_convolution(name, learns, device):
    conv, *shapes = EMPTY_CONVOLUTIONS[name]
    args = [torch.randn(shape, device=device, requires_grad=learns) for shape in (*shapes, (4,))]
    with with_gpu_passes():
        assert_generated(lambda *args: conv(*args).relu(), *args)
