"""Products that are forced into generated kernels: their results, and what fuses with them."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusegen
from tests.compare import assert_bounds_error, assert_matches_eager
from tests.products.checks import BF16, assert_accurate, randn, strategies

FORCED = {"products": "generated"}
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["tiny", "auto"])
def generated(request):
    def check(fn, *args, **settings):
        report = assert_accurate(fn, *args, target=request.param, **FORCED, **settings)
        assert not report.library_calls, report
        return report

    return check


def products_in(report):
    return sum(strategy.startswith("product") for strategy in strategies(report))


LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "gapped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("sizes", [(40, 136, 24), (37, 19, 23)], ids=["aligned", "ragged"])
def test_any_layout_and_size(generated, layout, sizes, device):
    generated(torch.mm, layout(randn(device, *sizes[:2])), layout(randn(device, *sizes[1:])))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_a_linear_layer_trains(generated, dtype, device):
    x, weight, bias = (randn(device, *shape, dtype=dtype, grad=True) for shape in [(2, 20, 72), (24, 72), (24,)])
    generated(lambda *args: F.gelu(F.linear(*args)), x, weight, bias)


def test_sizes_may_change(device):
    def fn(x, w, bias):
        return (x @ w + bias).relu(), (x @ w).amax(1)

    def make_args(step):
        rows, inner, cols = [(40, 24, 32), (3, 150, 17), (70, 8, 90)][step]
        whole = torch.Generator().manual_seed(step)
        return [
            torch.randint(-2, 3, s, generator=whole).to(device, BF16) for s in [(rows, inner), (inner, cols), [cols]]
        ]

    make_args.steps = 3
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_matches_eager(fn, make_args, exact=True, dynamic=True, options={"target": "tiny", **FORCED})


def test_batches(generated, device):
    q, k, bias = randn(device, 2, 3, 20, 16), randn(device, 2, 3, 24, 16), randn(device, 20, 24)
    assert strategies(generated(lambda q, k, b: torch.einsum("bhid,bhjd->bhij", q, k) + b, q, k, bias)) == ["product"]
    generated(lambda b, q, k: torch.baddbmm(b, q, k.mT, beta=0.5, alpha=2), bias, q[0], k[0])


def test_an_unread_bias_may_be_nan(generated, device):
    bias = torch.full((8,), math.nan, device=device, dtype=BF16)
    generated(lambda *args: torch.addmm(*args, beta=0), bias, randn(device, 8, 16), randn(device, 16, 8))


ADDING = {
    "addmm": (torch.addmm, (16,), (8, 16), (16, 16)),
    "one_row": (torch.addmm, (16,), (1, 16), (16, 16)),
    "baddbmm": (torch.baddbmm, (16,), (2, 8, 16), (2, 16, 16)),
    "addbmm": (torch.addbmm, (16,), (2, 8, 16), (2, 16, 16)),
    "addmv": (torch.addmv, (8,), (8, 16), (16,)),
    "addr": (torch.addr, (16,), (8,), (16,)),
}


@pytest.mark.parametrize("name", ADDING)
def test_a_factor_of_zero_hides_nan_where_it_does_in_eager(name, device):
    op, *shapes = ADDING[name]

    def fn(bias, a, b):
        return op(bias, a * math.nan, b, alpha=0, beta=2), op(bias * math.nan, a, b, alpha=2, beta=0)

    args = [randn(device, *shape, dtype=torch.float32) for shape in shapes]
    assert_matches_eager(fn, lambda: args, options=FORCED)


@pytest.mark.parametrize("rows", [1, 8])
def test_a_dynamic_factor_may_become_zero(rows, device):
    def fn(bias, a, b, factor):
        return torch.addmm(bias, a * math.nan, b, alpha=factor), torch.addmm(bias * math.nan, a, b, beta=factor)

    args = [randn(device, *shape, dtype=torch.float32) for shape in ((16,), (rows, 16), (16, 16))]
    compiled = torch.compile(fn, backend="fusegen", dynamic=True, options=FORCED)
    for factor in (2, 3, 0):
        torch.testing.assert_close(compiled(*args, factor), fn(*args, factor), equal_nan=True)


def test_integers_are_exact(generated, device):
    x, w = (torch.randint(-128, 128, (n, 160), device=device, dtype=torch.int8) for n in (40, 32))
    generated(lambda x, w: torch._int_mm(x, w.t()) + 1, x, w)


@pytest.mark.parametrize("is_rowwise", [False, True])
def test_fp8_with_its_scales_and_the_next_cast(generated, is_rowwise, device):
    def exact(x, w, x_scale, w_scale):
        return (x * x_scale) @ (w.t() * w_scale)

    def fn(x, w, x_scale, w_scale):
        return torch._scaled_mm(x, w.t(), x_scale, w_scale, out_dtype=BF16).half()

    scales = (torch.rand(shape if is_rowwise else (), device=device) + 0.5 for shape in [(32, 1), (1, 48)])
    x, w = randn(device, 32, 288, dtype=FP8), randn(device, 48, 288, dtype=FP8)
    assert products_in(generated(fn, x, w, *scales, exact=exact)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_follows_torchs_setting(precision, device):
    x, w = (torch.rand(256, 256, device=device) for _ in range(2))  # truncating positive numbers would show a bias
    torch.set_float32_matmul_precision(precision)
    try:
        (kernel,) = assert_accurate(torch.mm, x, w, **FORCED).kernels
    finally:
        torch.set_float32_matmul_precision("highest")
    assert ("tf32" in kernel.source) == (precision == "high")


def _log_prob(x, w, target):
    return F.linear(x, w).float().log_softmax(-1).gather(-1, target[:, None])


REDUCED = {
    "nearest": lambda x, w, _: (w.float().square().sum(-1) - 2 * (x @ w.t()).float()).amin(-1),
    "log_prob": _log_prob,
    "loss": lambda x, w, target: F.cross_entropy(F.linear(x, w).float(), target, ignore_index=3),
    "columns": lambda x, w, _: (x @ w.t()).relu().sum(0),
}


@pytest.mark.parametrize("fn", REDUCED.values(), ids=REDUCED)
def test_a_reduced_product_is_never_stored(generated, fn, device):
    x, w, target = randn(device, 40, 72), randn(device, 300, 72) / 8, torch.arange(40, device=device) * 3
    report = generated(fn, x, w, target)
    assert products_in(report) == 1 and not any("[40, 300]" in kernel.source for kernel in report.kernels)


def test_ties_and_nan_in_a_reduction(device):
    def make_args():
        x, w = (torch.randint(2, (n, 16), generator=torch.Generator().manual_seed(n)).to(device, BF16) for n in (9, 70))
        x[2, 3] = math.nan
        return x, w

    assert_matches_eager(lambda x, w: (x @ w.t()).min(-1), make_args, exact=True, options={"target": "tiny", **FORCED})


def test_a_picked_column_is_checked():
    compiled = torch.compile(_log_prob, backend="fusegen", options=FORCED)
    assert_bounds_error(compiled, (randn("cpu", 4, 16), randn("cpu", 20, 16), torch.tensor([0, 20, 1, 2])))


def test_a_short_row_is_held_for_its_softmax(generated, device):
    report = generated(lambda x, w: (x @ w).softmax(-1), randn(device, 40, 72) / 8, randn(device, 72, 12))
    assert strategies(report) == ["product with a held reduction"]


def _gated(x, w):
    both = x @ w
    gate, value = both.chunk(2, -1)
    return F.silu(gate) * value, both


ONE_KERNEL = {
    "two_weights": lambda x, w: F.silu(x @ w[:, :24]) * (x @ w[:, 24:]),
    "two_halves": _gated,
    "a_slice": lambda x, w: (x @ w)[:, :21] + 1,
    "siblings": lambda x, w: [x @ part for part in w.chunk(3, 1)],
    "dequantised": lambda x, w: x @ ((w * 4).to(torch.int8).to(x.dtype) * w[:1]),
    "turned": lambda x, w: (x @ w).t().contiguous(),
}


@pytest.mark.parametrize("fn", ONE_KERNEL.values(), ids=ONE_KERNEL)
def test_neighbours_join_the_kernel(generated, fn, device):
    assert strategies(generated(fn, randn(device, 40, 72), randn(device, 72, 48))) == ["product"]


def test_gathered_rows_are_not_copied(generated, device):
    x, w, rows = randn(device, 10, 72), randn(device, 72, 24), torch.randint(-10, 10, (40,), device=device)
    assert strategies(generated(lambda x, w, rows: x[rows] @ w, x, w, rows)) == ["product"]
    assert strategies(generated(lambda x, w, rows: x[rows].t() @ w[:40], x, w, rows)) == ["product"]


def test_lanes_beyond_the_inner_axis_add_nothing(generated, device):
    """Their loads give 0, of which a prologue may make infinity."""
    generated(lambda x, w: (1 / (x.abs() + 1)).log() @ (1 / w), randn(device, 20, 24), randn(device, 24, 16).abs() + 1)


def test_a_long_inner_axis_is_split(device):
    x, w = randn(device, 8, 16000), randn(device, 16000, 16)
    report = assert_accurate(lambda x, w: x @ w + 1, x, w, target="sm_90", **FORCED)
    assert len(report.kernels) == 2 and "chunk_k" in report.kernels[0].source


UPDATES = {
    "its_operand": lambda x, w: x.add_(x @ w),
    "an_operand_meanwhile": lambda x, w: (x @ w) + w.mul_(2)[0],
    "a_prologues_source": lambda x, w: (x * 2) @ w + x.zero_(),
}


@pytest.mark.parametrize("fn", UPDATES.values(), ids=UPDATES)
def test_a_product_reads_what_was_there_before_an_update(fn, device):
    def make_args():
        return [
            torch.randint(-2, 3, (40, 40), generator=torch.Generator().manual_seed(n)).to(device, BF16) for n in (1, 2)
        ]

    assert_matches_eager(fn, make_args, exact=True, options={"target": "tiny", **FORCED})


def _by_group(x, w, ends):
    return torch.cat([part @ each.t() for part, each in zip(x.tensor_split(ends[:-1].tolist()), w)])


@pytest.mark.parametrize("ends", [(8, 8, 48, 56), (0, 0, 0, 56), (56, 56, 56, 56), (3, 20, 21, 56)])
def test_experts_train(generated, ends, device):
    x, w = randn(device, 56, 72, grad=True), randn(device, 4, 24, 72, grad=True)
    ends = torch.tensor(ends, device=device, dtype=torch.int32)
    exact = lambda *args: _by_group(*args).tanh()  # noqa: E731
    assert products_in(generated(lambda x, w, e: torch._grouped_mm(x, w.mT, e).tanh(), x, w, ends, exact=exact)) == 3


def test_one_groups_nan_stays_in_it(device):
    x, grad, ends = randn(device, 48, 16), randn(device, 48, 24), torch.tensor([10, 30, 48], device=device).int()
    x[10:30] = grad[10:30] = math.nan
    result = fusegen.explain(lambda x, g, e: torch._grouped_mm(x.t(), g, e), options=FORCED)(x, grad, ends).result
    assert result.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [272, 33, 1])
def test_fp8_with_a_scale_for_each_row(rows):
    w, w_scale = randn("cuda", 1040, 2064).to(torch.float8_e4m3fn), torch.rand(1, 1040, device="cuda") / 45 + 0.01

    def fn(x, bias):
        scale = x.abs().amax(1, keepdim=True).float() / 256
        return F.gelu(torch._scaled_mm((x / scale).to(w.dtype), w.T, scale, w_scale, bias, out_dtype=BF16))

    args = randn("cuda", rows, 2064), randn("cuda", 1040)
    torch.testing.assert_close(torch.compile(fn, backend="fusegen")(*args), fn(*args), atol=0.05, rtol=0.02)


HOPPER = {"target": "auto" if torch.cuda.is_available() else "sm_90", **FORCED}


@pytest.mark.parametrize("inner", [32, 40, 200, 1000])
@pytest.mark.parametrize("narrow", [0, 1, 2])
def test_float32_in_split_precision(inner, narrow, device):
    """So many of the operands were bfloat16, and need only one piece."""
    dtypes = [BF16] * narrow + [torch.float32] * (2 - narrow)
    args = (randn(device, *shape, dtype=dtype) for shape, dtype in zip([(70, inner), (inner, 50)], dtypes))
    report = assert_accurate(lambda a, b: a.float() @ b.float(), *args, exact=torch.mm, **HOPPER)
    assert "tl.bfloat16" in report.kernels[0].source or not is_hopper()


def test_split_precision_keeps_special_values(device):
    a, b = torch.randint(-2, 3, (2, 64, 64), device=device).float()
    a[1, 3], a[2, 4], a[3, 5], b[6, 7], b[5] = math.inf, math.nan, torch.finfo().max, -math.inf, b[5] / 4
    a[4, 6] = torch.tensor(0x7F800001, dtype=torch.int32).view(torch.float32)  # a NaN whose high half is infinite
    torch.testing.assert_close(torch.compile(torch.mm, backend="fusegen", options=HOPPER)(a, b), a @ b, equal_nan=True)


def is_hopper():
    return not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9
