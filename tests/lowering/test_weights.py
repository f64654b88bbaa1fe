"""What training does to weights: fake quantisation and weight norm."""

import pytest
import torch

from tests.compare import assert_bounds_error
from tests.lowering.checks import assert_generated

QUANTIZERS = {
    "numbers": lambda x, scale, zero: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, -8, 7),
    "tensors": lambda x, scale, zero: torch.fake_quantize_per_tensor_affine(x, scale[1], zero[1], -8, 7),
    "channels": lambda x, scale, zero: torch.fake_quantize_per_channel_affine(x, scale, zero, 1, -8, 7),
    "float zero": lambda x, scale, zero: torch.fake_quantize_per_channel_affine(x, scale, zero / 4, 1, -8, 7),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_fake_quantization(name, device):
    """The sixteenths include ties, and values beyond both ends."""
    dtype = torch.bfloat16 if name == "tensors" else torch.float32
    x = (torch.arange(-60, 60, device=device) / 16).view(3, 40).t().to(dtype).requires_grad_()
    scale, zero = torch.tensor([0.37, 0.11, 0.25], device=device), torch.tensor([0, 3, -2], device=device).int()
    report = assert_generated(QUANTIZERS[name], x, scale, zero, exact=True)
    assert len(report.kernels) == 2


def test_fake_quantization_of_values_that_are_not_finite():
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -0.01], requires_grad=True)
    assert_generated(QUANTIZERS["numbers"], x, None, None, exact=True)


def test_a_zero_point_out_of_range_raises():
    compiled = torch.compile(QUANTIZERS["channels"], backend="fusegen")
    assert_bounds_error(compiled, (torch.ones(2, 2), torch.ones(2), torch.tensor([0, 8], dtype=torch.int32)))


@pytest.mark.parametrize(("shape", "dim"), [((4, 3, 5), 0), ((4, 3, 5), 2), ((6,), 0)])
def test_weight_norm(shape, dim, device):
    direction = (torch.rand(shape, device=device) + 0.5).requires_grad_()
    length = torch.randn([n if d == dim else 1 for d, n in enumerate(shape)], device=device, requires_grad=True)
    assert_generated(lambda v, g: torch._weight_norm(v, g, dim), direction, length)
