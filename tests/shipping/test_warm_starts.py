"""Graphs with checkpointing or custom ops are cached, and a change in the code behind them is a miss."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSEGEN_CPU_TARGET", "interpreter")


def hits(fn, device, requires_grad=True, dynamic=None):
    """Compiles afresh, compares with eager, and says whether the cache served the graph."""
    torch._dynamo.reset()
    before = counters["aot_autograd"]["autograd_cache_hit"]
    x = torch.randn(4, 4, device=device, requires_grad=requires_grad)
    found, wanted = torch.compile(fn, backend="fusegen", fullgraph=True, dynamic=dynamic)(x), fn(x)
    torch.testing.assert_close(found, wanted)
    if requires_grad:
        torch.testing.assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(wanted.sum(), x))
    return counters["aot_autograd"]["autograd_cache_hit"] > before


def checkpointed(inner, policy=None):
    settings = {"context_fn": functools.partial(create_selective_checkpoint_contexts, policy)} if policy else {}
    return lambda x: checkpoint(inner, x, use_reentrant=False, **settings)


def test_checkpointing(device):
    sine, cosine = checkpointed(lambda x: x.sin()), checkpointed(lambda x: x.cos())
    assert [hits(fn, device) for fn in (sine, sine, cosine)] == [False, True, False]


def test_selective_checkpointing_is_cached_only_if_its_policy_is_data(device):
    def inner(x):
        return x.sin().exp()

    sine, exp = (checkpointed(inner, [op.default]) for op in (torch.ops.aten.sin, torch.ops.aten.exp))
    code = checkpointed(inner, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)
    assert [hits(fn, device) for fn in (sine, sine, exp, code, code)] == [False, True, False, False, False]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def test_an_autograd_function(device):
    assert [hits(lambda x: Doubled.apply(x), device) for _ in range(2)] == [False, True]


@pytest.fixture
def behind():
    """Settings that custom ops read, which no digest of their source would see."""
    behind, library = {"kernel": 2, "slope": 2, "dtype": torch.float32}, torch.library.Library("warm", "FRAGMENT")
    for name in ("opaque", "composite"):
        library.define(f"{name}(Tensor x) -> Tensor")
    library.impl("opaque", lambda x: (x * behind["kernel"]).to(behind["dtype"]), "CompositeExplicitAutograd")
    library.impl("composite", lambda x: x * behind["kernel"], "CompositeImplicitAutograd")
    torch.library.register_fake("warm::opaque", lambda x: torch.empty_like(x, dtype=behind["dtype"]), lib=library)
    torch.library.register_autograd("warm::opaque", lambda _, gradient: gradient * behind["slope"], lib=library)
    yield behind
    library._destroy()


def test_a_custom_op_misses_when_tracing_would_differ(behind, device):
    found = []
    for change in ({}, {}, {"kernel": 3}, {"slope": 3}, {"dtype": torch.float64}):
        behind |= change
        found.append(hits(lambda x: torch.ops.warm.opaque(x) + 1, device, dynamic=True))
    assert found == [False, True, True, False, False]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_custom_op_that_tracing_takes_apart(mode, behind, device):
    found = []
    for change in ({}, {}, {"kernel": 3}):
        behind |= change
        with mode():
            found.append(hits(lambda x: torch.ops.warm.composite(x), device, requires_grad=False))
    assert found == [False, True, False]


@torch.library.custom_op("warm_starts::fill", mutates_args=["out"])
def fill(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x * 2)


def test_a_custom_op_that_mutates(device):
    def fn(x):
        fill(x, out := torch.empty_like(x))
        return out + 1

    assert [hits(fn, device, requires_grad=False) for _ in range(2)] == [False, True]
