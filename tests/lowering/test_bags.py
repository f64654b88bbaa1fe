"""Bags of embeddings, and the other ops that find their positions by counting."""

import functools

import pytest
import torch
import torch.nn.functional as F

import fusegen
from tests.compare import assert_bounds_error
from tests.lowering.checks import assert_generated, uses_atomics


def table(device, dtype=torch.float32):
    return (torch.randint(-8, 9, (11, 6), device=device) / 4).to(dtype).requires_grad_()


@pytest.mark.parametrize(
    ("mode", "is_weighted", "padding_idx", "is_closed", "dynamic"),
    [
        ("sum", False, None, True, False),
        ("sum", True, 3, False, False),
        ("mean", False, 3, True, False),
        ("mean", False, None, False, True),
    ],
)
def test_ragged_bags(mode, is_weighted, padding_idx, is_closed, dynamic, device):
    """Empty bags at both ends, one of only padding, and one of several pieces."""
    ids = torch.randint(11, (47,), device=device)
    ids[:2] = 3
    offsets = torch.tensor([0, 0, 2, 3, 3, 41, 47, 47][: 7 + is_closed], device=device)
    weights = torch.randn(47, device=device, requires_grad=True) if is_weighted else None

    def fn(table, ids, offsets, weights):
        options = {"per_sample_weights": weights, "include_last_offset": is_closed, "padding_idx": padding_idx}
        return F.embedding_bag(ids, table, offsets, mode=mode, **options)

    assert_generated(fn, table(device), ids, offsets, weights, dynamic=dynamic)


@pytest.mark.parametrize(
    ("mode", "padding_idx", "dtype", "dynamic"), [("mean", None, torch.int32, False), ("sum", 0, torch.int64, True)]
)
def test_bags_of_one_length_are_a_plain_reduction(mode, padding_idx, dtype, dynamic, device):
    def fn(table, ids):
        return F.embedding_bag(ids, table, mode=mode, padding_idx=padding_idx).relu()

    ids = torch.randint(4, (5, 7), device=device, dtype=dtype)
    report = assert_generated(fn, table(device, torch.bfloat16).detach(), ids, dynamic=dynamic)
    assert not uses_atomics(report) and (dynamic or len(report.kernels) == 1)


def test_gradients_of_weighted_bags_of_one_length(device):
    ids, weights = torch.randint(11, (5, 3), device=device), torch.randn(5, 3, device=device, requires_grad=True)
    assert_generated(
        lambda t, i, w: F.embedding_bag(i, t, mode="sum", per_sample_weights=w), table(device), ids, weights
    )


def test_a_sparse_gradient_follows_a_generated_forward_pass(device):
    weight, ids, offsets = table(device), torch.randint(11, (9,), device=device), torch.tensor([0, 4, 4], device=device)
    fn = functools.partial(F.embedding_bag, mode="mean", sparse=True)
    report = fusegen.explain(fn)(ids, weight, offsets)
    got, want = (torch.autograd.grad(y.square().sum(), weight)[0] for y in (report.result, fn(ids, weight, offsets)))
    torch.testing.assert_close(got.to_dense(), want.to_dense())
    assert got.is_sparse and not [call for call in report.fallbacks if "backward" not in str(call)]


def test_bad_bags_raise():
    compiled = torch.compile(F.embedding_bag, backend="fusegen")
    for last, offsets in ((3, [0, 1, 2]), (-1, [0, 1, 2]), (0, [1, 1, 2]), (0, [0, 3, 2]), (0, [0, 1, 5])):
        assert_bounds_error(compiled, (torch.tensor([0, 1, 2, last]), torch.ones(3, 2), torch.tensor(offsets)))


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.int32, False), (torch.int64, True)])
def test_repeats_from_a_tensor(dtype, dynamic, device):
    x, repeats = table(device), torch.tensor([0, 3, 1, 0, 0, 5, 1, 1, 2, 4, 0], device=device, dtype=dtype)
    assert_generated(lambda x, n, size: x.repeat_interleave(n, 0, output_size=size), x, repeats, 17, dynamic=dynamic)


def test_bad_repeats_raise():
    compiled = torch.compile(lambda repeats: torch.repeat_interleave(repeats, output_size=4), backend="fusegen")
    for repeats in ([1, 1, 1], [2, 2, 1], [3, -1, 2]):
        assert_bounds_error(compiled, (torch.tensor(repeats),))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradient_of_masked_scatter(dynamic, device):
    x, source = table(device), torch.randn(9, 8, device=device, requires_grad=True)
    mask = torch.rand(11, 1, device=device) > 0.5
    assert_generated(torch.masked_scatter, x, mask, source, exact=True, dynamic=dynamic)
