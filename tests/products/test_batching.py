"""Independent products of one shape run as one batch."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.gpu_code import plan
from tests.products.checks import BF16, assert_accurate, randn


def products_of(report, graph):
    kernels = sum(k.launches for k in report.kernels if k.graph == graph and k.strategy.startswith("product"))
    return kernels + sum(call.graph == graph for call in report.library_calls)


def orthogonalised(*gradients):
    results = []
    for gradient in gradients:
        x = gradient / gradient.norm()
        for _ in range(2):
            square = x @ x.mT
            x = torch.addmm(x, torch.addmm(square, square, square, beta=-4.7, alpha=2.0), x, beta=3.4)
        results.append(x)
    return results


def ensemble(x, *weights):
    members = zip(weights[::3], weights[1::3], weights[2::3], strict=True)
    return torch.stack(
        [F.linear(F.linear(x, first, bias).tanh() * first[0, 0], second) for first, bias, second in members]
    )


def test_an_optimizers_matrices(device):
    report = assert_accurate(orthogonalised, *(randn(device, 16, 40) for _ in range(5)), target="sm_90")
    assert products_of(report, "inference") <= 6
    assert len({result.untyped_storage().data_ptr() for result in report.result}) == 5


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_ensemble_in_both_passes(dynamic, device):
    weights = [randn(device, *shape, grad=True) for _ in range(4) for shape in ((24, 12), (24,), (10, 24))]
    report = assert_accurate(ensemble, randn(device, 20, 12, grad=True), *weights, target="sm_90", dynamic=dynamic)
    assert products_of(report, "forward") <= 2 and products_of(report, "backward") <= 4


def one_transposed(*xs):
    sums = [(x.T if n == 2 else x) + x @ x for n, x in enumerate(xs)]
    return [total @ x for total, x in zip(sums, xs, strict=True)], sums


NEAR_MISSES = {
    "each needs the last": lambda *xs: xs[0] @ xs[1] @ xs[2] @ xs[3] @ xs[0] @ xs[1],
    "returned": lambda *xs: [x @ x for x in xs] + [(x @ x.T).T for x in xs],
    "in another order": lambda *xs: [a.relu() @ b for a, b in zip([x @ x for x in xs], [x.T @ x for x in xs][::-1])],
    "other factors": lambda *xs: [(x @ x * n) @ x for n, x in enumerate(xs)],
    "scaled by a wider number": lambda *xs: [(x @ x * x.float().mean()) @ x for x in xs],
    "read between": lambda *xs: [(lambda y, x: (y.sum(), y @ x))((x @ x).sin(), x) for x in xs],
    "by strides": lambda *xs: [(x @ x).as_strided((4, 4), (16, 1), 3) + 1 for x in xs],
    "transposed in other words": lambda a, b, c, d: [F.linear(a, b), F.linear(b, c), F.linear(c, d), d @ a.T],
    "filled with a tensor": lambda *xs: [(x @ x).masked_fill(x > 0, x.mean()) @ x for x in xs],
    "one in another layout": one_transposed,
    "a shared one": lambda *xs: [x @ xs[0] for x in xs] + [(xs[1] @ x).cos() @ xs[2].T for x in xs],
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("fn", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses(fn, grad, device):
    def summed(*xs):
        return sum(leaf.sum() for leaf in torch.utils._pytree.tree_leaves(fn(*xs)))

    xs = [(randn(device, 16, 16, dtype=torch.float32) / 4).requires_grad_(grad) for _ in range(4)]
    assert_accurate(summed if grad else fn, *xs, target="sm_90", times=4)


def test_a_long_way_between_two_batches(device):
    def fn(*xs):
        return [functools.reduce(lambda h, _: h.sin(), range(400), x @ x) @ x for x in xs]

    assert_accurate(fn, *(randn(device, 16, 16, dtype=torch.float32) for _ in range(4)), target="sm_90", times=4)


def test_large_weights_are_not_copied():
    def fn(x, *weights):
        return [x @ weight for weight in weights]

    args = torch.empty(16, 4096, dtype=BF16), *(torch.empty(4096, 4096, dtype=BF16) for _ in range(6))
    assert (
        not plan(fn, *args, runs=False)
        .graphs[0]
        .graph.graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default)
    )
