"""Each piece of torch's global state is traced, guarded, or switched off for the call."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.graph_bytecode_inputs import reset_user_object_tracking
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.boundary.helpers import assert_agrees, compiled
from tests.fuzz.surroundings import deterministic

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_region_without_autocast_keeps_its_precision(mode, device):
    def fn(x, w):
        with torch.autocast(device, enabled=False):
            return (x @ w).sin()

    x, w = torch.randn(4, 8, device=device), torch.randn(8, 8, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16), mode():
        assert_agrees(fn, lambda f: f(x, w))


def test_a_backward_pass_under_autocast_keeps_the_forwards_precision(device):
    def fn(x, w):
        return (x.sin() @ w).sin()

    args = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]
    loss = compiled(fn)(*args).sum()
    with torch.autocast(device, torch.bfloat16):
        got = torch.autograd.grad(loss, args)
    torch.testing.assert_close(got, torch.autograd.grad(fn(*args).sum(), args))


@pytest.mark.parametrize("is_first_call", [True, False])
def test_forward_mode_tangents_are_carried(is_first_call, device):
    fast, x = compiled(lambda x: x.sin() * 2), torch.randn(4, device=device)
    if not is_first_call:
        fast(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    torch.testing.assert_close(tangent, x.cos() * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.bool])
def test_deterministic_mode_fills_empty_tensors(dtype, device):
    x = torch.ones(5, dtype=dtype, device=device)
    fast = compiled(lambda x: torch.empty_like(x) * x)
    fast(x)
    with deterministic():
        torch.testing.assert_close(fast(x), torch.empty_like(x), equal_nan=True)


def test_the_choice_of_attention_kernel_is_guarded(device):
    fast = compiled(lambda q: F.scaled_dot_product_attention(q, q, q))
    q = torch.randn(1, 2, 8, 16, device=device, dtype=torch.float64)
    fast(q)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(Exception, match=r"No (available|viable)"):
        fast(q)


@pytest.mark.gpu
def test_a_function_that_switches_streams_runs_in_eager():
    def fn(x):
        with torch.cuda.stream(side):
            y = x * 2
        torch.cuda.current_stream().wait_stream(side)
        return y + 1

    side, x = torch.cuda.Stream(), torch.zeros(2**20, device="cuda")
    fast = compiled(fn)
    with pytest.warns(UserWarning, match="switches streams"):
        fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
    assert fast(x).eq(3).all()
    reset_user_object_tracking()  # torch 2.11 would leave a dangling weak reference to the stream


def test_a_system_that_cannot_fork():
    code = (
        "import os, torch._dynamo, concurrent.futures.thread; del os.register_at_fork;"
        "assert torch.compile(lambda x: x + 1, backend='fusegen')(torch.ones(1)) == 2"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"FUSEGEN_CPU_TARGET": "aten"})
