"""A product whose rows fit a tile feeds the next one in registers."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.gpu_code import plan
from tests.products.checks import BF16, assert_accurate, randn, strategies

BETWEEN = {
    "nothing": lambda h: h,
    "relu": torch.relu,
    "layer norm": lambda h: F.layer_norm(h, h.shape[-1:]).tanh(),
    "softmax": lambda h: h.softmax(-1),
    "rms norm": lambda h: h * h.float().square().mean(-1, keepdim=True).rsqrt().to(h.dtype),
}


def layers(device, *widths, dtype=BF16, grad=False):
    weights = (randn(device, made, given, dtype=dtype) * given**-0.5 for given, made in itertools.pairwise(widths))
    return [weight.requires_grad_(grad) for weight in weights]


def network(between):
    def fn(x, *weights):
        for weight in weights[:-1]:
            x = between(F.linear(x, weight))
        return F.linear(x, weights[-1])

    return fn


def generated(fn, *args, **settings):
    report = assert_accurate(fn, *args, products="generated", target="sm_90", **settings)
    assert not report.library_calls, report
    return report


@pytest.mark.parametrize("widths", [(32, 64, 64, 16), (19, 40, 23, 7)], ids=["aligned", "ragged"])
@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_narrow_layers_are_one_kernel(between, widths, device):
    assert strategies(generated(network(between), randn(device, 150, widths[0]), *layers(device, *widths))) == [
        "product"
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types(dtype, device):
    args = randn(device, 70, 40, dtype=dtype), *layers(device, 40, 48, 24, dtype=dtype)
    assert strategies(generated(network(F.gelu), *args)) == ["product"]


@pytest.mark.parametrize("widths", [(48, 300, 24), (300, 24, 40), (300, 280, 16), (24, 16, 300)], ids=str)
def test_a_wide_layer_is_taken_in_steps(widths, device):
    assert strategies(generated(network(F.silu), randn(device, 70, widths[0]), *layers(device, *widths))) == ["product"]


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_a_chain_stores_what_the_gradients_need(between, device):
    report = generated(network(between), randn(device, 90, 24, grad=True), *layers(device, 24, 32, 40, 16, grad=True))
    assert [kernel.launches for kernel in report.kernels if kernel.graph == "forward"] == [1]


def test_the_backward_pass_is_a_chain_too():
    args = torch.empty(2**20, 32, dtype=BF16, requires_grad=True), *layers("cpu", 32, 64, 64, 16, grad=True)
    graphs = plan(network(torch.relu), *args, runs=False).graphs
    assert [max(len(getattr(op, "dots", ())) for op in each.schedule.program.operations) for each in graphs] == [3, 3]


def test_a_gated_layer(device):
    def fn(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down) + x

    weights = *layers(device, 32, 200), *layers(device, 32, 200, 32)
    assert strategies(generated(fn, randn(device, 70, 32), *weights)) == ["product"]


def test_a_batch_with_its_own_weights(device):
    args = randn(device, 3, 40, 24), randn(device, 3, 24, 32) / 4, randn(device, 3, 32, 20) / 4
    assert strategies(generated(lambda x, a, b: (x @ a).relu() @ b, *args)) == ["product"]


def test_an_experts_two_layers(device):
    def fn(x, up, down, ends):
        return torch._grouped_mm(torch._grouped_mm(x, up.mT, ends).relu(), down.mT, ends)

    def exact(x, up, down, ends):
        return torch.cat([(rows @ a.T).relu() @ b.T for rows, a, b in zip(x.tensor_split([10, 10]), up, down)])

    ends = torch.tensor([10, 10, 56], dtype=torch.int32, device=device)
    report = generated(fn, randn(device, 56, 32), randn(device, 3, 48, 32), randn(device, 3, 16, 48), ends, exact=exact)
    assert strategies(report) == ["product"]


def test_a_reduction_after_the_chain(device):
    args = randn(device, 70, 24), *layers(device, 24, 32, 600)
    report = generated(lambda *args: network(torch.tanh)(*args).float().logsumexp(-1), *args)
    assert len(strategies(report)) == 1


def test_dynamic_rows(device):
    compiled = torch.compile(network(torch.relu), backend="fusegen", dynamic=True, options={"products": "generated"})
    weights = layers(device, 24, 32, 16, dtype=torch.float32)
    for rows in (70, 3, 300):
        x = randn(device, rows, 24, dtype=torch.float32)
        torch.testing.assert_close(compiled(x, *weights), network(torch.relu)(x, *weights))


NEAR_MISSES = {
    "rows summed": lambda x, a, b: (x @ a).relu().T @ x,
    "on the right": lambda x, a, b: b @ (x @ a).relu().T,
    "both operands": lambda x, a, b: (x @ a) @ (x @ b).T,
    "rows shifted": lambda x, a, b: (x @ a).roll(1, 0) @ b,
    "columns flipped": lambda x, a, b: (x @ a).softmax(-1).flip(1) @ b,
    "half of the columns": lambda x, a, b: (x @ a).softmax(-1)[:, :16] @ b[:16],
    "regrouped": lambda x, a, b: (x @ a).relu().view(-1, 64) @ torch.cat([a, b]),
    "centred over the rows": lambda x, a, b: ((h := x @ a) - h.mean(0)) @ b,
    "scanned": lambda x, a, b: (x @ a).cumsum(1) @ b,
    "read again": lambda x, a, b: (h := (x @ a).relu()) @ b + h,
    "returned": lambda x, a, b: ((h := (x @ a).relu()) @ b, h, h.amax(1)),
    "scaled by its own sum": lambda x, a, b: (h := (x @ a).sigmoid()) @ b / h.sum(1, keepdim=True),
    "beside a longer product": lambda x, a, b: (x @ a).relu() @ b + torch.cat([x, x], 1).exp() @ torch.cat([a, b]),
    "beside a shorter chain": lambda x, a, b: (x @ a).relu() @ b + (x[:, :16] @ a[:16, :16]).relu() @ b[:16],
    "with another row's mean": lambda x, a, b: ((h := x @ a) * h.sum(1, keepdim=True) - x.mean(1, keepdim=True)) @ b,
    "overwritten": lambda x, a, b: x.clone().copy_((x @ a).relu() @ b),
}


@pytest.mark.parametrize("fn", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses(fn, device):
    generated(fn, randn(device, 64, 32), *layers(device, 32, 32, 32))


def test_an_adapter_beside_its_narrow_layer_builds():
    shapes = (2**18, 64), (64, 64), (64, 16), (16, 64)
    planned = plan(lambda x, w, a, b: x @ w + x @ a @ b, *(torch.empty(s, dtype=BF16) for s in shapes), runs=False)
    assert [launch.nests[0].is_chain for launch in planned.launches] == [True] and planned.binaries()


def test_only_narrow_layers_are_chained_by_default():
    def longest(*widths):
        weights = [torch.empty(made, given, dtype=BF16) for given, made in itertools.pairwise(widths)]
        launches = plan(network(torch.relu), torch.empty(2**16, widths[0], dtype=BF16), *weights, runs=False).launches
        return max(len(nest.dots) for launch in launches for nest in launch.nests)

    assert longest(32, 64, 64, 16) == 3 and longest(1024, 4096, 1024) <= 1
