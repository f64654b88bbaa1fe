"""Padding, upsampling and unfolding, with their gradients."""

import functools

import pytest
import torch
import torch.nn.functional as F

import fusegen
from tests.lowering.checks import assert_generated, uses_atomics


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize(
    ("shape", "pad", "dynamic"),
    [
        ((2, 3, 7), (6, 2), False),
        ((2, 3, 5, 6), (1, 1, 1, 1), False),
        ((3, 5, 6), (-1, 3, 4, -2), False),
        ((2, 3, 5, 6), (2, 0, 1, 3), True),
        ((1, 2, 3, 4, 5), (1, 2, 0, 1, 2, 2), False),
    ],
)
def test_padding(mode, shape, pad, dynamic, device):
    x = torch.randn(shape, device=device, requires_grad=True)
    report = assert_generated(
        lambda x: F.pad(x, pad, mode), x, kernels=None if dynamic else 2, exact=True, dynamic=dynamic
    )
    assert not uses_atomics(report)


def test_replicating_a_single_element(device):
    x = torch.randn(2, 3, 1, device=device, requires_grad=True)
    assert_generated(lambda x: F.pad(x, (2, 3), "replicate"), x, exact=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_upsampling(mode, device):
    x = torch.randn(2, 3, 5, 6, device=device, requires_grad=True)
    report = assert_generated(lambda x: F.interpolate(x, (8, 12), mode=mode), x)
    assert not any("device_assert" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize(("size", "step"), [(3, 1), (4, 3), (2, 5)])
def test_unfold(size, step, device):
    x = torch.randn(3, 11, 2, device=device, requires_grad=True)
    assert not uses_atomics(assert_generated(lambda x: x.unfold(1, size, step) * 2, x, kernels=2, exact=True))


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "corners", "dynamic"),
    [
        (2, "bilinear", "zeros", True, False),  # on a GPU, eager gives this one to cuDNN
        (2, "bilinear", "zeros", False, True),
        (2, "bilinear", "reflection", False, False),
        (2, "nearest", "border", False, False),
        (2, "bicubic", "reflection", True, False),
        (3, "bilinear", "border", True, False),
    ],
)
def test_grid_sampling(rank, mode, padding, corners, dynamic, device):
    x = torch.rand(2, 3, *[5, 6, 4][:rank], device=device, dtype=torch.float64, requires_grad=True)
    grid = (torch.rand(2, *[4, 7, 2][:rank], rank, device=device, dtype=torch.float64) * 4 - 2).requires_grad_()
    fn = functools.partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners)
    assert_generated(fn, x, grid, dynamic=dynamic)


def test_grid_sampling_in_half_precision_rounds_only_the_result(device):
    x, grid = torch.randn(2, 3, 5, 6, device=device).bfloat16(), torch.randn(2, 4, 9, 2, device=device).bfloat16()
    fn = functools.partial(F.grid_sample, align_corners=False)
    report = fusegen.explain(lambda x, grid: fn(x, grid).relu())(x, grid)
    torch.testing.assert_close(report.result, fn(x.float(), grid.float()).relu().bfloat16())
    assert len(report.kernels) == 1 and not report.fallbacks


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_grid_sampling_with_values_that_are_not_finite(padding, device):
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e30, -1, 1, 0.3, -1.2, 1.3], device=device)
    x, grid = torch.randn(1, 2, 4, 4, device=device), torch.cartesian_prod(odd, odd).view(1, 10, 10, 2)
    x[0, 0, 0, 0] = torch.inf
    assert_generated(lambda x, grid: F.grid_sample(x, grid, padding_mode=padding, align_corners=False), x, grid)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_bicubic_enlargement_takes_one_axis_at_a_time(layout, device):
    x = torch.randn(2, 3, 6, 8, device=device).contiguous(memory_format=layout)
    fn = functools.partial(F.interpolate, size=(25, 20), mode="bicubic")
    assert_generated(lambda x: fn(x) + 1, x, kernels=2, options={"target": "tiny"})
