"""Tensors that a program makes on the CPU for the GPU's use. Without a GPU, the meta device stands in for one."""

import math
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusegen
from fusegen.capture.passes.host_constants import make_constants_on_the_gpu
from tests.runtime.helpers import replayed


def last_tokens(x):
    return x[torch.arange(x.shape[0]), x.argmax(-1)]


def causal(x):
    return x.masked_fill(torch.ones(x.shape).tril().to(x.device) == 0, 0)


def frequencies(x):
    return (x * torch.exp(-math.log(100) * torch.arange(x.shape[1]).float() / 8)[None].to(x.device)).cos()


def listed(x):
    return x[:, torch.tensor([0, 2, 3])] * torch.tensor([0.5, 2, 3]).to(x.device)


def assigned(x):
    y = x * 2
    y[torch.arange(3), 1] = 5
    y[3] = torch.arange(x.shape[1])
    return y


MOVABLE = [last_tokens, causal, frequencies, listed, assigned]


def on_the_host(fn, *args, mode="fake"):
    """The ops that still give a CPU tensor after the pass."""
    module = make_fx(torch.func.functionalize(fn), tracing_mode=mode)(*args)
    make_constants_on_the_gpu(module.graph)
    module.graph.eliminate_dead_code()
    module.graph.lint()
    values = {node: node.meta.get("val") for node in module.graph.nodes if node.op == "call_function"}
    return [str(node.target) for node, value in values.items() if isinstance(value, torch.Tensor) and value.is_cpu]


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("fn", MOVABLE)
def test_nothing_is_left_on_the_host(fn, mode):
    assert not on_the_host(fn, torch.empty(6, 8, device="meta"), mode=mode)


def test_a_chain_longer_than_the_recursion_limit():
    def fn(x):
        schedule = torch.zeros(8)
        for _ in range(sys.getrecursionlimit() // 2):
            schedule = schedule * 0.5 + 1
        return x * schedule.to(x.device)

    assert not on_the_host(fn, torch.empty(6, 8, device="meta"))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, given: x + (given * torch.arange(8)).to(x.device), ["aten.arange.default", "aten.mul.Tensor"]),
        (lambda x, given: x + torch.rand(8).to(x.device), ["aten.rand.default"]),
        (lambda x, given: (x + (n := torch.arange(8)).to(x.device), n), ["aten.arange.default"]),
    ],
    ids=["from an input", "random", "returned"],
)
def test_what_needs_the_host_stays_there(fn, expected):
    assert on_the_host(fn, torch.empty(6, 8, device="meta"), torch.ones(8)) == expected


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:fusegen runs a graph without")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", MOVABLE)
def test_such_a_program_is_replayed(fn, dynamic, replays):
    x, compiled = torch.randn(6, 8, device="cuda", requires_grad=True), replayed(fn, dynamic=dynamic)
    for _ in range(3):
        torch.testing.assert_close(*((y := each(x), torch.autograd.grad(y.sum(), x)) for each in (compiled, fn)))
    assert replays.call_count == 4 and not fusegen.explain(fn, dynamic=dynamic)(x).fallbacks
