"""Padding, upsampling and unfolding, with their gradients."""

import pytest
import torch
import torch.nn.functional as F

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
