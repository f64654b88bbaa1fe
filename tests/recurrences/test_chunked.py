"""What the chunked forms of recurrences are made of: triangular solves, and products that are spelled as sums."""

import itertools

import pytest
import torch

import fusegen
from fusegen.capture.passes import summed_products
from tests.fuzz.vocabulary import substituted
from tests.lowering.checks import assert_generated


def randn(device, *shape, grad=True):
    return torch.randn(shape, dtype=torch.float64, device=device).div_(4).requires_grad_(grad)


@pytest.mark.parametrize(("upper", "left", "unitriangular"), [*itertools.product([False, True], repeat=3)])
def test_a_small_triangular_solve_is_generated(upper, left, unitriangular, device):
    def fn(a, b):
        a = a + 2 * torch.eye(5, device=device)
        return torch.linalg.solve_triangular(a, b, upper=upper, left=left, unitriangular=unitriangular)

    assert_generated(fn, randn(device, 3, 1, 5, 5), randn(device, 2, *[5, 7][:: 1 if left else -1]))


def test_a_solve_never_reads_the_other_triangle(device):
    a = randn(device, 6, 6, grad=False).tril() + torch.full((6, 6), torch.nan, device=device).triu()
    solve = torch.linalg.solve_triangular
    report = assert_generated(
        lambda a, b: solve(a, b, upper=False, unitriangular=True), a, randn(device, 6, 3).detach()
    )
    assert report.result.isfinite().all()


@pytest.mark.parametrize("prepare", [lambda x: -x.tril(-1), lambda x: x.tril(), lambda x: x * 1])
def test_a_substitution_row_by_row_becomes_a_solve(prepare, device):
    report = assert_generated(lambda x: substituted(prepare(x)), randn(device, 2, 9, 9))
    assert "became a triangular solve" in report.loops[0].verdict


def test_a_substitution_that_skips_a_row_stays_as_it_is(device):
    assert not assert_generated(lambda x: substituted(x * 1, skipped=4), randn(device, 9, 9, grad=False)).loops


def products_in(report):
    return len(report.library_calls) + sum(k.launches for k in report.kernels if "product" in k.strategy)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("left", "right", "dims", "products"),
    [
        ((2, 17, 1, 18), (2, 1, 16, 18), -1, 3),
        ((17, 18, 3, 1), (18, 3, 16), 1, 3),
        ((4, 5, 17, 1), (4, 5, 1, 16), (0, 1), 3),
        ((2, 17, 1, 3), (2, 1, 16, 3), -1, 0),  # too few terms
        ((16, 17, 18), (16, 1, 18), -1, 0),  # no columns
        ((17, 1, 18), (1, 16, 18), (0, 2), 0),  # its rows are summed too
    ],
)
def test_a_summed_broadcast_is_a_product(left, right, dims, products, dynamic, device, monkeypatch):
    monkeypatch.setattr(summed_products, "LEAST_TERMS", 1)
    args = randn(device, *left), randn(device, *right)
    assert products_in(assert_generated(lambda a, b: (a * b).sum(dims), *args, dynamic=dynamic)) == products


def test_tf32_is_not_used_for_what_was_not_written_as_a_product(device, monkeypatch):
    monkeypatch.setattr(summed_products, "LEAST_TERMS", 1)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    x = torch.randn(16, 16, device=device)
    assert not products_in(fusegen.explain(lambda x: (x[:, None] * x).sum(-1))(x))
