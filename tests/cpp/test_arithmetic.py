"""Number formats, integers, transcendentals and random bits."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusegen.ir.dtypes import NARROW_FLOATS
from fusegen.runtime.cpp import toolchain
from tests.compare import assert_matches_eager


@pytest.fixture(params=["", "-DFG_VECTOR_BYTES=32", "-DFG_VECTOR_BYTES=16"], ids=["native", "8 lanes", "portable"])
def any_width(request, monkeypatch):
    monkeypatch.setenv("CXX", f"{toolchain.compiler()[0]} {request.param}")


def assert_identical(got, want):
    """Signs of zeros count, and those of NaNs do not."""
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == theirs.dtype
        ours, theirs = (t.float().nan_to_num(12345.678, math.inf, -math.inf).view(torch.int32) for t in (ours, theirs))
        assert torch.equal(ours, theirs)


@pytest.mark.usefixtures("any_width")
def test_every_narrow_float_converts_as_in_eager():
    def fn(x, narrow):
        return [x.to(dtype) for dtype in NARROW_FLOATS] + [t.float() for t in narrow]

    patterns = torch.arange(2**16 + 3, dtype=torch.int32)
    narrow = [patterns.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype) for dtype in NARROW_FLOATS]
    ties = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
    x = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    assert_identical(torch.compile(fn, backend="fusegen")(x, narrow), fn(x, narrow))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_integers_wrap_as_in_eager(dtype):
    def fn(a, b):
        divisor = torch.where((b == 0) | (b == -1), 3, b)
        quotients = a // divisor, a % divisor, a // 7
        return (a * b + a) > b, (-a).float(), a.abs() >> 2, (~a << 3).long(), a.to(torch.int8) < 0, quotients

    edges = torch.tensor([0, 1, 2, 127, torch.iinfo(dtype).min, torch.iinfo(dtype).max, -1, -7, 100]).to(dtype)
    assert_matches_eager(fn, lambda: (edges[:, None], edges), exact=True)


def test_large_and_small_integers_convert_to_floats_and_back():
    def fn(x, n):
        return x.long(), x.double().long(), n.float(), n.double()

    x = torch.cat([torch.randn(16) * 1e4, torch.tensor([2.0**31, -(2.0**31), 3e9, 1.5]), torch.randn(16) * 1e15])
    assert_matches_eager(fn, lambda: (x, x.long() + 1), exact=True)


@pytest.mark.usefixtures("any_width")
def test_float_remainders_are_exact():
    """Also just beside a multiple, and on either side of the largest quotient that takes the quick way."""

    def fn(a, b):
        return [a.fmod(b)]

    powers = torch.tensor([-3, 0, 5, 23, 27, 28, 29, 60]).repeat_interleave(4096)
    b = (torch.rand(len(powers)) + 1) * torch.tensor([1, -1e-42, 1e-20, 1e12]).repeat(len(powers) // 4)
    multiples = (torch.rand(len(powers)).double() * 2.0**powers).ceil() * b
    a = torch.cat(
        [multiples.float().nextafter(torch.tensor(to)) for to in (-math.inf, math.inf)] + [-multiples.float()]
    )
    special = torch.tensor([0.0, -0.0, 1, -3, 3e38, math.inf, -math.inf, math.nan])
    x, y = torch.cartesian_prod(special, special).repeat_interleave(16, 0).t()
    a, b = torch.cat([a, x]), torch.cat([b.repeat(3), y])
    assert_identical(torch.compile(fn, backend="fusegen")(a, b), [a.double().fmod(b.double()).float()])


def test_division_by_zero_raises():
    compiled = torch.compile(lambda a, b: a // b, backend="fusegen")
    a = torch.tensor([7, -(2**63), 9])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(a, torch.tensor([1, 2, 0]))
    assert compiled(a, torch.tensor([2, -1, -2])).tolist() == [3, -(2**63), -5]


def test_padding_divides_by_nothing():
    def fn(a, b):
        return F.pad(a // b[1:4], (1, 1)), torch.cat([a % b[1:4], a]).sum()

    assert_matches_eager(fn, lambda: (torch.tensor([7, 8, 9]), torch.tensor([0, 2, 3, 4, 0])), exact=True)


@pytest.mark.usefixtures("any_width")
def test_inlined_functions_are_accurate():
    def fn(x):
        return x.tanh(), x.erf(), x.sigmoid()

    sizes = torch.cat([torch.linspace(0, 10, 10**6), torch.logspace(-30, math.log10(85), 10**5)])
    x = torch.cat([sizes, -sizes])
    compiled = torch.compile(fn, backend="fusegen", dynamic=True)
    for got, want in zip(compiled(x), fn(x.double()), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=5e-7, atol=0)
        assert got.abs().max() == 1
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 200, -200, 3e38, -3e38])
    assert_identical(compiled(special), fn(special))


@pytest.mark.usefixtures("any_width")
def test_softmax_reaches_the_subnormals():
    def fn(x):
        return x.softmax(-1)

    gaps = torch.cat([torch.linspace(20, 200, 10**4), torch.tensor([1e4, 3e38, math.inf])])
    x = torch.stack([torch.zeros_like(gaps), -gaps], -1)
    got, want = torch.compile(fn, backend="fusegen")(x), fn(x.double())
    torch.testing.assert_close(got.double(), want, rtol=5e-7, atol=2.0**-150)
    assert torch.equal(got == 0, fn(x) == 0)


def test_library_functions_match_eager():
    names = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh asinh acosh atanh erfc lgamma"

    def fn(x):
        return [getattr(torch, name)(x) for name in names.split()], x.atan2(x + 1), x.hypot(x + 1), x.pow(x + 1)

    x = torch.cat([torch.randn(50) * 2, torch.tensor([0, 1, -1, 88.5, -100, 1e30, math.inf, -math.inf, math.nan])])
    assert_matches_eager(lambda x, y: (fn(x), fn(y)), lambda: (x, x.double()))


@pytest.mark.usefixtures("any_width")
def test_random_bits_are_those_of_the_triton_kernels():
    pytest.importorskip("triton")

    def fn(x):
        return torch.rand_like(x), torch.rand(41, 19).t() + x

    results = []
    for target in ("cpp", "interpreter"):
        torch.manual_seed(1)
        results.append(torch.compile(fn, backend="fusegen", options={"cpu_target": target})(torch.zeros(19, 41)))
    assert_identical(*results)
