"""Scatters, searches and losses: the ops whose positions come from data."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusegen
from tests.lowering.checks import assert_generated, uses_atomics


def whole_numbers(*shape, device, dtype=torch.float32):
    """Their sums are exact, in whatever order atomics arrive."""
    return torch.randint(-9, 10, shape, device=device).to(dtype)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_scatter_reduce(reduce, include_self, dtype, device):
    x, source = (whole_numbers(rows, 4, device=device, dtype=dtype) for rows in (5, 7))
    index = torch.randint(4, (7, 4), device=device)
    assert_generated(lambda x, i, s: x.scatter_reduce(0, i, s, reduce, include_self=include_self), x, index, source)


def test_index_reduce(device):
    x, source = whole_numbers(3, 5, device=device), whole_numbers(3, 7, device=device)
    index = torch.randint(4, (7,), device=device)
    assert_generated(lambda x, i, s: x.index_reduce(1, i, s, "mean", include_self=False), x, index, source)


def test_take_and_put(device):
    x, index = whole_numbers(4, 5, device=device).t().requires_grad_(), torch.tensor([[3, -1], [3, 7]], device=device)
    assert_generated(torch.take, x, index, exact=True)
    assert_generated(lambda x, i: x.put(i, i.float(), accumulate=True), x.detach(), index, exact=True)


def test_masked_scatter(device):
    x, mask = torch.randn(3, 4, 5, device=device), torch.rand(3, 4, 1, device=device) < 0.5
    assert_generated(torch.masked_scatter, x, mask, torch.randn(int(mask.sum()), 5, device=device), exact=True)


def test_masked_scatter_raises_if_the_source_runs_out():
    with pytest.raises(IndexError):
        torch.compile(torch.masked_scatter, backend="fusegen")(torch.zeros(4), torch.ones(4).bool(), torch.ones(3))


@pytest.mark.parametrize("options", [{"padding_idx": 2}, {"scale_grad_by_freq": True}])
def test_embedding_gradient(options, device):
    weight, ids = torch.randn(6, 8, device=device, requires_grad=True), torch.randint(5, (3, 7), device=device)
    assert_generated(lambda weight, ids: F.embedding(ids, weight, **options), weight, ids)


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("count", [0, 1, 8, 13])
def test_bucketize(count, right, device):
    edges, x = whole_numbers(count, device=device).sort().values, whole_numbers(40, device=device)
    x[:3] = torch.tensor([math.nan, math.inf, -math.inf])
    assert_generated(lambda x, edges: torch.bucketize(x, edges, right=right), x, edges, kernels=1)


def test_searchsorted_in_rows(device):
    edges, x = torch.randn(3, 9, device=device), torch.randn(3, 5, device=device)
    assert_generated(lambda e, x, s: torch.searchsorted(e, x, sorter=s, out_int32=True), edges, x, edges.argsort())


def test_one_hot_is_a_comparison(device):
    report = assert_generated(lambda labels: F.one_hot(labels, 7).float(), torch.randint(7, (5,), device=device))
    assert not any("scatter" in op for kernel in report.kernels for op in kernel.ops)


@pytest.mark.parametrize("options", [{}, {"ignore_index": 1, "reduction": "sum"}, {"label_smoothing": 0.1}])
def test_cross_entropy_never_scatters(options, device):
    x, labels = torch.randn(12, 7, device=device, requires_grad=True), torch.randint(7, (12,), device=device)
    assert not uses_atomics(assert_generated(lambda x, labels: F.cross_entropy(x, labels, **options), x, labels))


def test_deterministic_mode_sums_floats_without_atomics(device):
    x, index = torch.randn(5, device=device), torch.randint(5, (5,), device=device)
    torch.use_deterministic_algorithms(True)
    try:
        report = fusegen.explain(lambda x, i: x.scatter_reduce(0, i, x, "sum"))(x, index)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not uses_atomics(report)


def test_index_fill_in_place_on_a_strided_tensor(device):
    x, index = torch.randn(5, 4, device=device).t(), torch.tensor([-1, 0, 0], device=device)
    assert_generated(lambda x, index: x.index_fill_(1, index, 2) + 1, x, index, exact=True)


def test_assigning_a_number_under_a_mask_is_a_select(device):
    x, mask = torch.randn(3, 4, 5, device=device), torch.tensor([True, False, True, True], device=device)

    def assign(x, mask):
        x = x.clone()
        x[:, mask] = 7
        return x

    assert_generated(assign, x, mask, kernels=1, exact=True)


@pytest.mark.parametrize("read", [lambda x, i: x[i], lambda x, i: F.embedding(i, x), lambda x, i: x.index_select(0, i)])
def test_a_single_row_is_still_checked(read):
    with pytest.raises(IndexError):
        torch.compile(read, backend="fusegen")(torch.zeros(1, 4), torch.tensor([0, 1]))


def test_the_gradient_of_a_tokens_log_probability_is_no_scatter(device):
    def fn(logits, ids):
        return logits.float().log_softmax(-1).gather(-1, ids)

    logits, ids = torch.randn(16, 200, device=device, requires_grad=True), torch.randint(200, (16, 1), device=device)
    backward = [kernel for kernel in assert_generated(fn, logits, ids).kernels if kernel.graph == "backward"]
    assert len(backward) == 1 and backward[0].moved_bytes < 2.1 * logits.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
@pytest.mark.parametrize("dynamic", [False, True])
def test_one_write_to_each_row_of_a_constant_and_its_near_misses(dtype, dynamic, device):
    def fn(x, ids):
        one, changed = ids[:, :1], torch.zeros_like(x)
        changed[1] = 1
        return (
            torch.zeros_like(x).scatter(1, one, x),
            torch.full_like(x, 1).scatter_add(1, one, x * x),
            torch.zeros_like(x).scatter(-1, one, 1).sum(1),
            torch.zeros_like(x).t().scatter(0, one.t(), x.t()),
            torch.zeros_like(x).scatter_add(1, ids, x),  # several to a row
            torch.zeros_like(x).scatter(1, one[:3], x),  # not to every row
            changed.scatter_add(1, one, x),
            torch.zeros_like(x).scatter_(1, one, x).scatter_add_(1, ids[:, 1:2], x),
        )

    x, ids = torch.randint(-20, 20, (6, 9), device=device).to(dtype), torch.randint(9, (6, 4), device=device)
    assert_generated(fn, x, ids, exact=True, dynamic=dynamic)
