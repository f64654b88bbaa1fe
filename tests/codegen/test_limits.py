"""What a card or the compiler cannot take: too much shared memory, types that it lacks, and runaway indices."""

import time
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention.flex_attention import flex_attention

import fusegen
from fusegen.backend import Compiler
from fusegen.capture.own_ops import own
from fusegen.config import Options
from fusegen.debug.dump.assembly import CARDS
from fusegen.runtime.triton.worker import Card
from fusegen.scheduler.target import H100, MI300, TARGETS
from tests import gpu_code
from tests.gpu_code import plan
from tests.lowering.checks import assert_generated

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def test_a_tile_that_overflows_shared_memory_shrinks():
    planned = plan(lambda *xs: sum(xs).sum(0), *(torch.empty(16384, 512, dtype=torch.float64) for _ in range(16)))
    assert max(binary.metadata["shared"] for binary in planned.binaries().values()) <= H100.shared_bytes


TURING = replace(H100, card=Card("cuda", 75, 32), shared_bytes=2**16, has_descriptors=False, has_product_rates=False)


def heads(dtype=torch.float16, length=1024, width=128, grad=False):
    return [torch.randn(1, 8, length, width, dtype=dtype, requires_grad=grad) for _ in range(3)]


def test_attention_is_planned_again_if_it_overflows_a_small_card():
    with mock.patch.dict(TARGETS, sm_90=TURING), mock.patch.dict(gpu_code.CARDS, sm_90=TURING.card):
        planned = plan(flex_attention, *heads())
        assert "attention" in [part.strategy for launch in planned.launches for part in launch.parts]
        assert max(binary.metadata["shared"] for binary in planned.binaries().values()) <= TURING.shared_bytes


def test_attention_that_cannot_fit_falls_back_visibly():
    def fn(q, k, v):
        return ((q @ k.mT).masked_fill(q[..., :1] > 1, -1).softmax(-1) @ v).sin().sum()

    args, options = heads(torch.float32, 32, 16, grad=True), {"target": "sm_90", "attention": "generated"}
    with mock.patch.dict(TARGETS, sm_90=replace(TURING, shared_bytes=512)), pytest.warns(match="shared memory"):
        report = fusegen.explain(fn, options=options)(*args)
    assert any("attend" in str(op) for op in report.fallbacks)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, args)) for y in (report.result, fn(*args))))


def test_a_product_that_does_not_build_goes_to_the_library():
    a, b = torch.randn(32, 32), torch.randn(32, 32)
    broken = mock.patch("fusegen.runtime.triton.launch.runnable", side_effect=RuntimeError("no such instruction"))
    with mock.patch.dict(TARGETS, sm_90=TURING), broken, pytest.warns(match="no such instruction"):
        report = fusegen.explain(lambda: (a @ b).relu(), options={"target": "sm_90", "products": "generated"})()
    assert report.library_calls
    torch.testing.assert_close(report.result, (a @ b).relu())


@pytest.mark.parametrize(
    ("card", "has_tf32"),
    [(Card("hip", "gfx90a", 64), False), (Card("hip", "gfx1100", 32), False), (MI300.card, True), (TURING.card, False)],
)
def test_tf32_is_used_only_where_the_card_has_it(card, has_tf32):
    """CUDA tensors are traced here with no GPU, and nothing runs."""
    graphs, gpu = [], replace(MI300, card=card, warp_size=card.warp_size)
    with FakeTensorMode(shape_env=ShapeEnv()):
        args = [torch.empty(1, 2, 64, 16, device="cuda:0") for _ in range(2)]
        graph = make_fx(lambda q, k: (own.scores(q, k),))(*args)
    with mock.patch.dict(TARGETS, gfx942=gpu), warnings.catch_warnings(action="error"):
        Compiler(Options(target="gfx942"), graphs.append, allows_tf32=True).compile(graph, "inference", "scores")
    assert any('"tf32"' in source for source in graphs[0].generated.files.values()) == has_tf32


@pytest.mark.parametrize(("arch", "lacked"), [(80, FP8), (89, FP8[1:]), (90, [])])
@pytest.mark.parametrize("dtype", FP8)
def test_fp8_falls_back_on_cards_that_cannot_round_to_it(dtype, arch, lacked):
    x = torch.randn(64)
    with mock.patch.dict(TARGETS, sm_90=replace(H100, card=CARDS["sm_90"]._replace(arch=arch))):
        report = fusegen.explain(lambda x: (x * 2).to(dtype), options={"target": "sm_90"})(x)
    assert torch.equal(report.result.float(), (x * 2).to(dtype).float())
    assert report.kernels and bool(report.fallbacks) == (dtype in lacked)


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_keeps_the_sign_of_nan_and_of_overflow(dtype, device):
    x = torch.tensor([torch.nan, torch.inf, 1e6, 500, 1, 0], device=device)
    x = torch.cat([x, x.copysign(-1)])
    assert_generated(lambda x: x.to(dtype).view(torch.uint8), x, exact=True)


@pytest.mark.parametrize("dtype", FP8)
def test_a_cast_from_fp8_keeps_every_sign(dtype, device):
    x = torch.arange(256, device=device).to(torch.uint8).view(dtype)
    assert torch.equal(torch.compile(lambda: x.float(), backend="fusegen")().signbit(), x.float().signbit())


def test_a_long_chain_of_reshapes_compiles_in_linear_time(device):
    def seconds(steps):
        def fn(x):
            for _ in range(steps):
                x = x.reshape(6, 35).t().reshape(10, 21).t().reshape(-1)
            return x + 1

        start = time.process_time()
        assert_generated(fn, torch.randn(210, device=device), exact=True)
        return time.process_time() - start

    assert seconds(16) < 12 * seconds(4)


def test_a_long_store_whose_value_starts_with_a_coordinate(device):
    def fn(buffer):
        part = buffer[1:, 1:, 1:, 1:, 1:, 1::2]
        part.copy_(torch.ones(part.shape[-2:], dtype=torch.bool, device=device).tril().expand(part.shape))

    buffers = [torch.zeros(5, 6, 7, 8, 9, 512, dtype=torch.bool, device=device) for _ in range(2)]
    torch.compile(fn, backend="fusegen", options={"target": "sm_90"})(buffers[0])
    fn(buffers[1])
    assert torch.equal(*buffers)
