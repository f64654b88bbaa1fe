"""PyTorch's two scan operators. The right answer is the plain loop's, since torch 2.11's own gradient can be wrong."""

import pytest
import torch
from torch._higher_order_ops import associative_scan, scan

import fusegen
from tests.fuzz.vocabulary import plain_associative_scan, plain_scan
from tests.recurrences.test_rolling import launches, operands


def gated(scan, a, b, w, **how):
    def step(h, own):
        h = own[0] * h + own[1] * w[0]
        return h, h.clone()

    last, states = scan(step, torch.ones_like(b[0]) * w[1], (a.sigmoid(), b), **how)
    return states + last


def mixing(scan, a, b, w, **how):
    def step(h, own):
        h = (h @ w / 4 + own[0]).tanh()
        return h, (h * own[1]).sum(1)

    return scan(step, b[0] * 2, (a, b), **how)[1]


def linear(scan, a, b, w, dim=0, **how):
    a, b = a.sigmoid().movedim(0, dim), (b * w[0]).movedim(0, dim)
    return scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (a, b), dim, **how)[1]


def of_matrices(scan, a, b, w, **how):
    return scan(lambda x, y: (x[0] @ y[0],), ((a.mT @ b + w) / 4,), 0, **how)[0]


def checked(fn, operator, plain, args, dynamic=None, **how):
    report = fusegen.explain(lambda *own: fn(operator, *own, **how), fullgraph=True, dynamic=dynamic)(*args)
    got, want = report.result, fn(plain, *args, **how)
    torch.testing.assert_close(got, want)
    if want.requires_grad:
        incoming = torch.randn_like(want)
        torch.testing.assert_close(*(torch.autograd.grad(each, args, incoming) for each in (got, want)))
    assert not report.fallbacks, str(report)
    return report


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_a_pointwise_scan_is_a_loop_in_a_kernel(trains, reverse, dynamic, device):
    report = checked(gated, scan, plain_scan, operands(device, trains, 21), dynamic, reverse=reverse)
    assert sum(kernel.strategy == "recurrence" for kernel in report.kernels) == 1 + trains, str(report)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_a_scan_with_a_product(trains, dynamic, device):
    checked(mixing, scan, plain_scan, operands(device, trains, 7), dynamic)


@pytest.mark.parametrize("shape", [(1000,), (1000, 2)], ids=str)
def test_a_running_sum_beside_a_recurrence_stays_accurate(shape, device):
    def step(h, total):
        h = (h + total).tanh()
        return h, h.clone()

    def fn(x):
        totals = x.cumsum(0)
        return totals, scan(step, torch.zeros_like(x[0]), totals)[1]

    x = torch.full(shape, 0.1, device=device)
    with torch.no_grad():
        totals, _ = torch.compile(fn, backend="fusegen", fullgraph=True)(x)
    torch.testing.assert_close(totals, x.double().cumsum(0).float())


@pytest.mark.parametrize("mode", ["generic", pytest.param("pointwise", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("steps", "dim", "reverse"), [(16, 0, False), (13, 2, False), (10, 1, True)])
@pytest.mark.parametrize("trains", [False, True])
def test_an_associative_scan_is_a_loop_in_a_kernel(trains, steps, dim, reverse, mode, device):
    how = {"dim": dim, "reverse": reverse, "combine_mode": mode}
    report = checked(linear, associative_scan, plain_associative_scan, operands(device, trains, steps), **how)
    assert any(kernel.strategy == "recurrence" for kernel in report.kernels), str(report)
    assert launches(report) <= 2 + 4 * trains, str(report)


@pytest.mark.parametrize("trains", [False, True])
def test_an_associative_scan_of_products_keeps_its_tree(trains, device):
    args = operands(device, trains, 6)
    report = checked(of_matrices, associative_scan, plain_associative_scan, args, combine_mode="generic")
    assert "not pointwise" in report.loops[0].verdict
