"""Generated sorts and top-k, against eager's stable sort."""

import math

import pytest
import torch

import fusegen
from fusegen.backend import compile_graph
from fusegen.lowering.ops.reducing import sorting

TRITON = {"cpu_target": "interpreter"}
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def awkward(device, dtype, *shape):
    """Mostly ties, with every kind of extreme."""
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        pool = [
            0.0,
            -0.0,
            math.nan,
            -math.nan,
            math.inf,
            -math.inf,
            limits.max,
            limits.min,
            limits.tiny / 2,
            1,
            -1,
            2.5,
        ]
    else:
        pool = [0, 1, 2, torch.iinfo(dtype).max, torch.iinfo(dtype).min, torch.iinfo(dtype).min + 1]
    special = torch.tensor(pool, dtype=dtype)[torch.randint(len(pool), shape)]
    return torch.where(torch.rand(shape) < 0.5, special, (torch.randn(shape) * 9).abs().to(dtype)).to(device)


def generated(fn, *args, **settings):
    report = fusegen.explain(fn, options=TRITON, fullgraph=True, **settings)(*args)
    assert not report.fallbacks and not report.library_calls
    return report


def assert_sorted(result, x, dim, descending):
    """The CPU's stable sort is the reference, since a GPU's puts some NaNs first."""
    values, positions = (tensor.cpu() for tensor in result)
    wanted = x.cpu().sort(dim=dim, descending=descending, stable=True)
    wanted = [tensor.narrow(dim, 0, values.shape[dim]) for tensor in wanted]
    torch.testing.assert_close([values, positions], wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values.signbit()[values == 0], wanted[0].signbit()[values == 0])


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(sorting, "HELD", 32)
    monkeypatch.setattr(sorting, "QUICK", 32)
    monkeypatch.setattr(sorting, "ROOM", 8)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_a_row_sorts_as_in_eager(dtype, descending, device):
    x = awkward(device, dtype, 5, 45)
    assert_sorted(generated(lambda x: x.sort(descending=descending), x).result, x, -1, descending)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("count", "k"), [(30, 1), (45, 1), (25, 6), (32, 32), (100, 3), (250, 4), (200, 7), (333, 8), (1500, 3)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_top_k(count, k, dtype, device, short_chunks):
    x, largest = awkward(device, dtype, 3, count), count % 2 == 0
    assert_sorted(generated(lambda x: x.topk(k, largest=largest), x).result, x, -1, largest)


@pytest.mark.parametrize("k", [50, 200, 500])
def test_top_k_of_a_vocabulary(k, device):
    x = torch.randn(1, 128256, device=device).bfloat16()
    assert_sorted(generated(lambda x: x.topk(k), x).result, x, -1, True)


def test_the_least_integer_is_not_taken_for_padding(device, short_chunks):
    x = torch.full((2, 101), -(2**31), dtype=torch.int32, device=device)
    assert_sorted(generated(lambda x: x.topk(3), x).result, x, -1, True)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("count", "dtype"), [(70, torch.bfloat16), (250, torch.float32)])
def test_a_long_row_after_top_ks_mask(count, dtype, descending, device, short_chunks):
    """The mask leaves few of the first rows, but ties or NaN keep most of the others."""

    def masked(x):
        return x.masked_fill(x < x.topk(3).values[:, -1:], -math.inf)

    x = torch.cat([torch.randn(2, count, device=device).to(dtype), awkward(device, dtype, 2, count)])
    x = torch.cat([x, x[:1].clamp(max=0), x[:1].sign(), torch.full_like(x[:1], -math.inf)])
    assert_sorted(generated(lambda x: masked(x).sort(descending=descending), x).result, masked(x), -1, descending)


CUTS = {
    "min-p": lambda x: x.softmax(-1) < 0.05 * x.softmax(-1).amax(-1, keepdim=True),
    "a least probability": lambda x: x.softmax(-1) < 0.001,
    "a margin": lambda x: x < x.max(-1, keepdim=True).values - 5,
}


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("is_dropped", CUTS.values(), ids=CUTS)
def test_a_long_row_after_any_cut_below_its_peak(is_dropped, descending, device, short_chunks):
    def masked(x):
        return x.masked_fill(is_dropped(x), -math.inf) / 2

    kept = torch.tensor([1, 8, 9, 32, 33, 100], device=device)[:, None]  # on either side of each room
    x = torch.rand(6, 100, device=device) - 50 * (torch.randperm(100, device=device) >= kept)
    assert_sorted(generated(lambda x: masked(x).sort(descending=descending), x).result, masked(x), -1, descending)


@pytest.mark.parametrize("is_dropped", [lambda x: x < 0, lambda x: x < x.mean(-1, keepdim=True)])
def test_a_mask_that_may_leave_many_keeps_the_librarys_sort(is_dropped, device):
    sort = fusegen.explain(lambda x: x.masked_fill(is_dropped(x), -math.inf).sort(), options=TRITON)
    assert [str(call) for call in sort(torch.randn(2, 5000, device=device)).fallbacks] == ["aten.sort.default"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32], ids=str)
def test_whole_numbers_that_come_from_a_cut_row(dtype, device):
    def fn(x):
        return x.masked_fill(CUTS["a margin"](x), -math.inf).clamp(min=0).to(dtype).sort(stable=True)

    x = torch.randn(2, 5000, device=device) * 3
    torch.testing.assert_close(tuple(torch.compile(fn, backend="fusegen", options=TRITON)(x)), tuple(fn(x)))


@pytest.mark.parametrize(("experts", "dtype"), [(256, torch.uint8), (257, torch.int16)])
@pytest.mark.parametrize("choose", [lambda x: x.topk(2)[1], lambda x: x.argmax(1), lambda x: x.T.min(0)[1][1:]])
def test_positions_are_sorted_as_narrow_keys(choose, experts, dtype, device):
    def fn(x):
        return choose(x).flatten().sort(stable=True)

    x, graphs = torch.randn(4100, experts, device=device), []
    got = torch.compile(fn, backend=lambda *args: compile_graph(*args, observer=graphs.append))(x)
    torch.testing.assert_close(tuple(got), tuple(fn(x)))
    (sort,) = graphs[0].graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sort.stable)
    assert sort.args[0].meta["val"].dtype is dtype


@pytest.mark.parametrize("dim", [0, 1])
def test_any_dimension_and_layout(dim, device):
    x = awkward(device, torch.float32, 6, 9, 20).permute(2, 0, 1)
    result = generated(lambda x: x.sort(dim=dim, stable=True), x).result
    assert_sorted(result, x, dim, False)
    assert [tensor.stride() for tensor in result] == [tensor.stride() for tensor in x.sort(dim=dim, stable=True)]


def test_a_sort_fuses_with_the_work_on_its_row(device):
    def nucleus(logits):
        ordered, order = (logits / 0.7).sort(descending=True)
        return ordered.softmax(-1).cumsum(-1), order

    x = torch.randn(4, 100, device=device)
    report = generated(nucleus, x)
    torch.testing.assert_close(report.result, nucleus(x))
    assert sum(kernel.launches for kernel in report.kernels) == 1


def test_gradients_and_dynamic_rows(device):
    def route(x):
        return x.softmax(-1).topk(2).values.log().sum() + x.sort().values[:, 1].sum()

    x = torch.randn(7, 12, device=device, requires_grad=True)
    torch._dynamo.mark_dynamic(x, 0)
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (generated(route, x).result, route(x))))


def test_sampling_picks_eagers_tokens(device, short_chunks):
    def sample(logits, noise):
        logits = logits.masked_fill(logits < logits.topk(3).values[:, -1:], -math.inf)
        ordered, order = logits.sort(stable=True)
        drop = ordered.softmax(-1).cumsum(-1) <= 0.2
        return (logits.masked_fill(drop.scatter(1, order, drop), -math.inf).softmax(-1) / noise).argmax(-1)

    args = torch.randn(9, 150, device=device), torch.empty(9, 150, device=device).exponential_()
    assert torch.equal(generated(sample, *args).result, sample(*args))


@pytest.mark.parametrize(("count", "dynamic"), [(9, True), (5000, False)])
def test_a_dynamic_or_long_row_falls_back_visibly(count, dynamic, device):
    report = fusegen.explain(lambda x: x.sort().values, options=TRITON, dynamic=dynamic)(
        torch.randn(3, count, device=device)
    )
    assert [str(call) for call in report.fallbacks] == ["aten.sort.default"]
