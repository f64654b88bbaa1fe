"""The Triton target's shorter instruction sequences keep to the numerical contract."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.gpu_code import plan
from tests.lowering.checks import assert_generated

SPECIAL = [0.0, 1e-45, 1e-39, 1.2e-38, 2.0**-60, 2.0**-40, 1.0, 1 - 2.0**-24, 2.0**100, 3.4e38, torch.inf, torch.nan]


def floats(count, exponents, device):
    """Of both signs, with random significands, after the special values."""
    drawn = torch.ldexp(torch.rand(count, dtype=torch.float64) + 1, torch.randint(*exponents, [count])).float()
    values = torch.cat([torch.tensor(SPECIAL), drawn])
    return torch.cat([values, -values]).to(device)


@pytest.mark.parametrize("exponents", [(-8, 8), (-150, 128)], ids=["ordinary", "extreme"])
@pytest.mark.parametrize("turned", [False, True])
def test_division_by_a_broadcast_value_has_eagers_bits(exponents, turned, device):
    count = 4084 if device == "cuda" else 52
    a, b = floats(count, exponents, device).repeat(count, 1), floats(count // 2 - 12, exponents, device)[:, None]
    a, b = (a.t().contiguous(), b.t()) if turned else (a, b)
    report = assert_generated(torch.div, a, b, exact=True, options={"target": "auto"})
    numbers = ~report.result.isnan()
    assert torch.equal(report.result.signbit() & numbers, (a / b).signbit() & numbers)


def test_softmax_keeps_subnormal_results(device):
    x = torch.tensor([[0.0, -90.0, -100.0, -torch.inf]], device=device)
    torch.testing.assert_close(assert_generated(lambda x: x.softmax(-1), x).result, x.softmax(-1), rtol=0.05, atol=0)


def test_a_looped_softmax_drops_subnormals_only_from_its_total(device):
    x = torch.tensor([-90.0, -100.0, -torch.inf, -200.0], device=device).repeat(2, 2**15)
    x[0, -5], x[1, 3] = 0, 1  # a peak that comes late, and one that comes early
    torch.testing.assert_close(assert_generated(lambda x: x.softmax(-1), x).result, x.softmax(-1), rtol=0.05, atol=0)
    (stages,) = plan(lambda x: x.softmax(-1), torch.empty(1024, 2**17)).graphs
    (source,) = (text for name, text in stages.generated.files.items() if name.startswith("kernels"))
    totals, results = source.split("for turn_1 in")
    assert "fg.exp(" not in totals and "fg.exp(" in results


def test_sigmoid_keeps_subnormal_results(device):
    x = torch.tensor([-88.5, -88.0, -87.0, 0.0, 20.0, torch.inf, -torch.inf], device=device)
    torch.testing.assert_close(assert_generated(torch.sigmoid, x).result, x.sigmoid(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("length", [16, 64, 300])
def test_arithmetic_on_small_positions(length, device):
    """LLVM does it in pairs of 16-bit numbers."""

    def fn(x):
        return (x * (torch.arange(x.numel(), device=device) * 5 % 9 - 4).view(x.shape)).sum()

    x = torch.randint(-4, 5, (2, 2, length, 8), device=device).float()
    assert_generated(fn, x, exact=True, options={"target": "auto"})
    torch._dynamo.reset()
    assert not any("16x2" in binary.asm["ptx"] for binary in plan(fn, x).binaries().values())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("shape", [(1, 2064), (33, 2064), (5, 130), (300, 64), (2, 8192)], ids=str)
def test_quantising_rows_at_any_number_of_elements_for_a_thread(shape, dtype, device):
    def fn(x):
        return (x / (x.abs().amax(1, keepdim=True).float() / 256)).to(dtype).view(torch.uint8)

    x = torch.randn(shape, device=device).bfloat16()
    assert_generated(fn, x, exact=True, options={"target": "sm_90"})
    torch._dynamo.reset()
    for binary in plan(fn, x).binaries().values():  # Triton's own conversion writes to a register of LLVM's
        assert not re.search(r"e\dm\dx2\.f32\s+%", binary.asm["ptx"])


def test_gelu_is_as_accurate_as_eagers(device):
    x = torch.cat([torch.linspace(-12, 12, 20001, device=device), floats(500, (-150, 127), device)])
    got, exact = torch.compile(F.gelu, backend="fusegen")(x), F.gelu(x.double())
    tame = x.abs() < 1e38  # eager's own kernels differ beyond that
    torch.testing.assert_close(got[tame].double(), exact[tame], rtol=4e-7, atol=4e-7)
    assert got[x == torch.inf] == torch.inf and got[x.isnan() | (x == -torch.inf)].isnan().all()


@pytest.mark.parametrize(
    "fn",
    [F.mish, F.softplus, lambda x: F.softplus(x, -0.3, 5), lambda x: F.softplus(x, 2, 200)],
    ids=["mish", "softplus", "negative beta", "high threshold"],
)
def test_smooth_activations_over_the_whole_range(fn, device):
    x = torch.cat([torch.linspace(-30, 30, 2001, device=device), floats(500, (-150, 127), device)])
    assert_generated(fn, x.requires_grad_(), options={"target": "auto"})
    tail = torch.linspace(-16, -1, 500, device=device)
    torch.testing.assert_close(torch.compile(fn, backend="fusegen")(tail), fn(tail), rtol=3e-6, atol=0)


def test_the_cast_to_e4m3_has_eagers_bits(device):
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float().to(device)
    x = torch.cat([every_half[torch.randperm(2**16)], floats(4084, (-12, 10), device)])
    assert_generated(lambda x: x.to(torch.float8_e4m3fn).view(torch.uint8), x, exact=True, options={"target": "auto"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("limit", "is_rounded"), [(6, False), (0.1, True)])
def test_a_selection_is_rounded_only_if_that_can_change_it(dtype, limit, is_rounded, device):
    x = floats(100, (-8, 8), device).to(dtype)
    report = assert_generated(lambda x: x.relu().float().clamp(max=limit).to(dtype).float() * 3, x, exact=True)
    body = report.kernels[0].source.split("\ndef ")[1]
    assert (str(dtype).removeprefix("torch.") in body) == is_rounded


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)


def test_a_bfloat16_division_by_a_broadcast_value_has_eagers_bits(device):
    """A GPU tries every divisor with every positive dividend."""
    values = every_value(torch.bfloat16, device)
    divisors = values if device == "cuda" else torch.cat([values[::2311], torch.tensor(SPECIAL).bfloat16()])
    compiled = torch.compile(torch.div, backend="fusegen")
    for some in divisors[:, None].split(4096):
        dividends = values[2**15 :].repeat(len(some), 1)
        got, want = compiled(dividends, some), dividends / some
        assert ((got.view(torch.int16) == want.view(torch.int16)) | (got.isnan() & want.isnan())).all()
    assert "divide_by_broadcast" not in assert_generated(torch.div, dividends[:4], some[:4]).kernels[0].source


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_logarithm_of_every_half_precision_number(dtype, device):
    x = every_value(dtype, device)
    report = assert_generated(lambda x: (x.log(), x.flip(0).xlogy(x)), x)
    assert "libdevice.log" not in report.kernels[0].source
    torch.testing.assert_close(
        report.result[0], x.double().log().to(dtype), rtol=torch.finfo(dtype).eps, atol=0, equal_nan=True
    )
    assert "libdevice.log" in assert_generated(lambda x: x.to(dtype).float().log(), x.float()).kernels[0].source


@pytest.mark.parametrize("exponent", [1.5, 2.5, -1.5])
def test_a_power_that_ends_in_a_half_takes_a_root(exponent, device):
    report = assert_generated(lambda x: x**exponent, x := floats(500, (-150, 128), device))
    assert "pow(" not in report.kernels[0].source.split("def ")[1].partition("\n")[2]
    assert torch.equal(report.result.nan_to_num().signbit(), (x**exponent).nan_to_num().signbit())


@pytest.mark.parametrize("options", [{"target": "tiny"}, {"target": "auto"}, {"cpu_target": "cpp"}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("fn", [lambda x: x.cumprod(1), lambda x: (-x).cummax(1)[0].neg()], ids=["cumprod", "cummax"])
def test_a_scan_carries_the_sign_of_a_zero(fn, dtype, options, device):
    x = torch.ones(3, 300, device=device, dtype=dtype)
    x[0, 3], x[1, 3], x[2, 3] = -0.0, 0.0, torch.nan
    result = assert_generated(fn, x, exact=True, options=options).result
    assert torch.equal(result[:2].signbit(), fn(x)[:2].signbit())


@pytest.mark.parametrize("options", [{"target": "auto"}, {"cpu_target": "cpp"}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 4, 64, 1000])
def test_a_sum_of_negative_zeros_is_positive(width, dtype, options, device):
    def fn(x):
        return torch.cat([x.sum(1), x.mean(1), x.nansum(1), x.sum(0), x.sum().view(1)])

    x = torch.full([4, width], -0.0, device=device, dtype=dtype)
    assert not fn(x).signbit().any()
    assert not assert_generated(fn, x, exact=True, options=options).result.signbit().any()


@pytest.mark.parametrize("options", [{"target": "tiny"}, {"target": "auto"}, {"cpu_target": "cpp"}], ids=str)
@pytest.mark.parametrize("shape", [(), (5,), (1, 3000), (4, 1), (4, 5), (40, 300)], ids=str)
def test_a_running_sum_of_negative_zeros_has_eagers_signs(shape, options, device):
    def fn(x):
        return torch.stack([x.cumsum(0), x.cumsum(-1)])

    x = torch.full(shape, -0.0, device=device)
    x.view(-1)[x.numel() // 2 + 1 :] = 1.0
    assert torch.equal(assert_generated(fn, x, exact=True, options=options).result.signbit(), fn(x).signbit())
