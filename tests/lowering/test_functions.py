"""Pointwise functions that are composed here, over their whole range and at their edges."""

import math

import pytest
import torch

from tests.lowering.checks import assert_generated

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.0, math.inf, -math.inf, math.nan]


def sweep(low, high, dtype, device):
    """Even steps from low to high, every magnitude, and the special values."""
    magnitudes = torch.logspace(-30, 30, 121, dtype=torch.float64)
    parts = [torch.linspace(low, high, 997, dtype=torch.float64), magnitudes, -magnitudes, torch.tensor(EDGES)]
    return torch.cat([*parts, 1 - magnitudes]).to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "low", "high"), [("erfinv", -1, 1), ("ndtri", 0, 1), ("erfcx", -9, 40), ("digamma", -9.3, 40)]
)
def test_special_function(name, low, high, dtype, device):
    function, x = getattr(torch.special, name), sweep(low, high, dtype, device)
    got = torch.compile(lambda x: function(x), backend="fusegen", fullgraph=True)(x)
    # Eager's own float32 results are too far off to serve as the reference.
    torch.testing.assert_close(got, function(x.double()).to(dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_frexp(dtype, device):
    x = torch.cat(
        [sweep(-4, 4, dtype, device), torch.tensor([torch.finfo(dtype).tiny / 8], dtype=dtype, device=device)]
    )
    assert_generated(torch.frexp, x, kernels=1, exact=True)


def test_ldexp_reaches_every_exponent(device):
    x, power = torch.tensor([2.0**-140, 3.0, 2.0**120, 0.0, 1.0]), torch.tensor([250, -7, -260, 10**6, 200])
    got = torch.compile(torch.ldexp, backend="fusegen")(x.to(device), power.to(device))
    assert got.tolist() == [2.0**110, 3 / 128, 2.0**-140, 0.0, math.inf]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8])
def test_integer_powers_wrap_as_in_eager(dtype, device):
    bases = torch.arange(-4, 8, device=device).to(dtype)
    exponents = torch.tensor([-3, -2, 0, 1, 2, 7, 63, 64, 2**40 + 1], device=device).to(dtype)
    assert_generated(torch.pow, bases[:, None], exponents, kernels=1, exact=True)


def test_unpacking_int4_is_one_kernel(device):
    def unpack(packed, scale):
        return torch.stack([packed & 15, packed >> 4], -1).flatten(-2).sub(8).view(torch.int8) * scale

    packed = torch.randint(256, (4, 16), dtype=torch.uint8, device=device)
    assert_generated(unpack, packed, torch.randn(4, 1, device=device), kernels=1, exact=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_nextafter_steps_in_its_own_type(dtype, device):
    x = torch.tensor(EDGES, dtype=dtype, device=device)
    assert_generated(torch.nextafter, x[:, None], x, kernels=1, exact=True)
