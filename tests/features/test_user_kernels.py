"""The user's own Triton kernels are launched as they are, on the caller's memory."""

import pytest
import torch
import triton
import triton.language as tl

import fusegen
from tests.compare import assert_matches_eager

pytestmark = pytest.mark.gpu


@triton.jit
def scaled_sum(x_ptr, y_ptr, out_ptr, scale, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=inside) + scale * tl.load(y_ptr + at, mask=inside), mask=inside)


@triton.jit
def increment(x_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + at, tl.load(x_ptr + at, mask=at < n) + 1, mask=at < n)


tuned_sum = triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 256)], key=[])(scaled_sum)


def launch_sum(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    scaled_sum[(triton.cdiv(x.numel(), 128),)](x, y, out, 2, x.numel(), BLOCK=128)
    return out


def launch_increment(x):
    increment[(triton.cdiv(x.numel(), 128),)](x, x.numel(), BLOCK=128)


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return launch_sum(x, y)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        return grad, launch_sum(torch.zeros_like(grad), grad)


def between_generated_kernels(x, y):
    return launch_sum(launch_sum(x * 2, y), y + 1).relu() + x


def tuned(x, y):
    out, n = torch.empty_like(x), x.numel()
    tuned_sum[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x + 1, y, out, 3, n)
    return out * 2


def on_an_input(x, y):
    launch_increment(x)
    launch_increment(x)
    return x * y


def on_a_view(x, y):
    launch_increment(x[1])
    return x * y


def on_a_value_that_is_still_needed(x, y):
    product = x * y
    copy = product.clone()
    launch_increment(copy)
    return product, copy


def arguments(device, grad=False, grows=False):
    def make(step):
        values = torch.arange((3 + step * grows) * 100.0, device=device).view(-1, 100) % 7
        return (values - 3).requires_grad_(grad), (values * 2).requires_grad_(grad)

    make.steps = 2
    return make


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn", [between_generated_kernels, tuned, on_an_input, on_a_view, on_a_value_that_is_still_needed]
)
def test_matches_eager(fn, dynamic, device):
    assert_matches_eager(fn, arguments(device, grows=dynamic), dynamic=dynamic)


def test_gradients(device):
    assert_matches_eager(lambda x, y: Sum.apply(x * 2, y).square().sum(), arguments(device, grad=True))


def test_an_input_is_not_copied(device):
    report = fusegen.explain(lambda x, y: launch_increment(x))(*arguments(device)(0))
    assert not report.kernels and not report.fallbacks and len(report.library_calls) == 1


@pytest.mark.parametrize("fn", [between_generated_kernels, tuned])
def test_under_cuda_graphs(fn, replays):
    compiled = torch.compile(fn, backend="fusegen", mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        x, y = torch.randn(2, 300, device="cuda").unbind()
        torch.testing.assert_close(compiled(x.clone(), y.clone()), fn(x, y))
    assert replays.call_count >= 3
