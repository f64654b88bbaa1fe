"""A mask of a very low number skips blocks, wherever that gives eager's result."""

import math
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from triton.runtime.interpreter import InterpreterBuilder as Builder

import fusegen
from fusegen.ir.expr import WALKS
from tests.attention.test_kernels import FORCED, attention, causal, heads, planned
from tests.attention.test_masked_keys import TOLERANCE, with_gradients
from tests.gpu_code import plan
from tests.products.checks import BF16, assert_accurate, randn

N = 48
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture
def short():
    with mock.patch("fusegen.lowering.ops.attention.finite_masks.LEAST_SCORES", 0):
        yield


def left_padded(device, length=N):
    """Under a causal mask, the first rows of the first sequence have no key."""
    return (torch.arange(length, device=device) >= torch.tensor([[length // 3], [0]], device=device))[:, None, None]


def written_out(change):
    return lambda q, k, v, real, low: change(q @ k.mT / 4, causal(q) & real, low).softmax(-1) @ v


def added(keep, low, like):
    return torch.where(keep, 0, low).to(like.dtype)


SPELLINGS = {
    "added": written_out(lambda s, keep, low: s + added(keep, low, s)),
    "multiplied": written_out(lambda s, keep, low: s + (1 - keep.to(s.dtype)) * low),
    "subtracted": written_out(lambda s, keep, low: s - (~keep).to(s.dtype) * -low),
    "filled": written_out(lambda s, keep, low: s.masked_fill(~keep, low)),
    "capped": written_out(lambda s, keep, low: (s / 8).tanh() * 8 + added(keep, low, s)),
    "passed": lambda q, k, v, real, low: attention(q, k, v, added(causal(q) & real, low, q)),
}


def only_padding(q, k, v, real):
    return attention(q, k, v, added(real, LOWEST, q))


def with_low(fn, low):
    return lambda *args: fn(*args, low)


def skips(report):
    """Whether all of attention's kernels have ranges."""
    kernels = [kernel for kernel in report.kernels if kernel.strategy == "attention"]
    assert kernels
    return all("block_ranges" in kernel.source for kernel in kernels)


def assert_as_eager(fn, *args, dynamic=None, options=FORCED):
    report, leaves = fusegen.explain(fn, dynamic=dynamic, options=options)(*args), [x for x in args if x.requires_grad]
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels lose the size of a row that keeps no key, in their gradients
        got, want = (with_gradients(y, leaves) if leaves else y for y in (report.result, fn(*args)))
    torch.testing.assert_close(got, want, equal_nan=True, **TOLERANCE)
    return report


@pytest.mark.parametrize("low", [LOWEST, -1e4])
@pytest.mark.parametrize("fn", SPELLINGS.values(), ids=SPELLINGS)
def test_a_left_padded_batch(fn, low, short, device):
    args = *heads(device, (2, 1, N, 16)), left_padded(device)
    assert skips(assert_as_eager(with_low(fn, low), *args) if low == LOWEST else accurate(with_low(fn, low), *args))


def accurate(fn, *args):
    return assert_accurate(fn, *args, times=4, **FORCED)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_half_precision(dtype, short, device):
    fn = with_low(SPELLINGS["filled"], torch.finfo(dtype).min)
    assert skips(accurate(fn, *heads(device, (2, 1, N, 16), dtype), left_padded(device)))


@pytest.mark.parametrize("shape", [(2, 1, 1, N), (2, 1, N, N)], ids=["for keys", "for scores"])
def test_a_mask_that_is_given_as_numbers(shape, short, device):
    keep = torch.rand(shape, device=device) < 0.7
    keep[0, 0, 0], keep[1, ..., 20:] = False, False
    mask = torch.randn(shape, device=device).masked_fill(~keep, LOWEST)
    assert skips(assert_as_eager(attention, *heads(device, (2, 2, N, 16)), mask))


def test_two_masks_and_a_learned_bias(short, device):
    def fn(q, k, v, real, bias):
        scores = q @ k.mT / 4 + bias + (1.0 - real.float()) * LOWEST
        return scores.masked_fill(~causal(q), LOWEST).softmax(-1) @ v

    bias = randn(device, 1, 2, N, N, dtype=torch.float32, grad=True)
    assert_as_eager(fn, *heads(device, (2, 2, N, 16)), left_padded(device).long(), bias)


def test_a_score_function_with_statistics(short, device):
    def fn(q, k, v):
        result, lse = flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(j < i, s, -1e9), return_lse=True)
        return result + lse.clamp(min=-9)[..., None]

    assert skips(assert_as_eager(fn, *heads(device, (1, 1, N, 16), grad=False)))


def test_dynamic_lengths_and_blocks_of_empty_rows(short, device):
    fn = with_low(SPELLINGS["added"], LOWEST)
    assert skips(
        assert_as_eager(
            fn,
            *heads(device, (2, 1, 400, 16)),
            left_padded(device, 400),
            dynamic=True,
            options={"attention": "generated"},
        )
    )


def test_few_queries_whose_keys_are_split(short, device):
    q, k, v = (randn(device, 2, 2, n, 16, dtype=torch.float32) for n in (1, 600, 600))
    real = torch.arange(600, device=device) < torch.tensor([0, 100], device=device).view(2, 1, 1, 1)
    assert skips(assert_as_eager(only_padding, q, k, v, real, options={"attention": "generated"}))


@pytest.mark.parametrize("low", [-1e4, -65504.0, -1e9])
def test_a_score_that_outweighs_its_mask(low, short, device):
    q, k, v = (x.round() for x in heads(device, (2, 1, N, 16), grad=False))  # so that huge scores are exact
    q[:, :, 5, 0], k[..., 0] = -8 * low, 0
    k[:, :, 40, 0] = 1
    args = *(x.requires_grad_(x is v) for x in (q, k, v)), left_padded(device)
    report = assert_as_eager(with_low(SPELLINGS["added"], low), *args)
    torch.testing.assert_close(report.result[:, :, 5], v[:, :, 40])


@pytest.mark.parametrize("low", [LOWEST, -1e4])
@pytest.mark.parametrize("kept", [-math.inf, LOWEST, -2e4])
def test_kept_scores_that_are_as_low_as_the_mask(kept, low, short, device):
    def fn(q, k, v, bias):
        return (q @ k.mT / 4 + bias).masked_fill(~causal(q), low).softmax(-1) @ v

    bias = torch.zeros(N, device=device).masked_fill(torch.arange(N, device=device) < 20, kept)
    q, k, v = heads(device, (1, 2, N, 16), grad=False)
    assert skips(assert_as_eager(fn, q.round(), k.round(), v.requires_grad_(), bias))


UNDONE = {
    "by a bias": lambda s, mask, other: s + (mask + other),
    "by itself": lambda s, mask, other: s + (mask - mask),
    "by a test of itself": lambda s, mask, other: torch.where(mask < -1, s, s + mask),
    "by a cap": lambda s, mask, other: (s + mask).tanh(),
    "by a clamp": lambda s, mask, other: (s + mask).clamp(min=-2),
    "by a factor": lambda s, mask, other: (s + mask) * 1e-38,
    "by a given factor": lambda s, mask, other: (s + mask) * (other == 0),
    "by its sign": lambda s, mask, other: s - mask,
}


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("change", UNDONE.values(), ids=UNDONE)
def test_a_mask_that_is_undone(change, is_given, short, device):
    def fn(q, k, v, mask, other):
        return change(q @ k.mT / 4, mask if is_given else added(causal(q), LOWEST, q), other).softmax(-1) @ v

    q, k, v = heads(device, (1, 2, N, 16), grad=False)
    assert_as_eager(fn, q, k, v.requires_grad_(), mask := added(causal(q), LOWEST, q), -mask)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_masked_key_counts_only_in_rows_that_keep_none(poison, short, device):
    q, k, v = heads(device, (2, 1, N, 16))
    real = torch.arange(N, device=device) < torch.tensor([0, 21], device=device).view(2, 1, 1, 1)
    args = q, *(x.detach().masked_fill(~real.mT, poison).requires_grad_() for x in (k, v))
    got = with_gradients(torch.compile(only_padding, backend="fusegen", options=FORCED)(*args, real), args)
    want = with_gradients(only_padding(q, k, v, real), (q, k, v))
    torch.testing.assert_close([x[1] for x in got], [x[1] for x in want], **TOLERANCE)
    assert got[0][0].isnan().all()


@pytest.mark.parametrize("name", ["added", "multiplied", "filled", "passed"])
def test_masked_blocks_are_not_visited(name, short):
    """The interpreter counts its products."""

    def products(low):
        torch._dynamo.reset()
        args, real = heads("cpu", (1, 1, 128, 16)), (torch.arange(128) < 32)[None, None, None]
        with mock.patch.object(Builder, "create_dot", autospec=True, side_effect=Builder.create_dot) as dot:
            result = torch.compile(with_low(SPELLINGS[name], low), backend="fusegen", options=FORCED)(*args, real)
            forward = dot.call_count
            result.sum().backward()
        return forward, dot.call_count - forward

    assert all(2 * few <= many for few, many in zip(products(LOWEST), products(-5.0), strict=True))


@pytest.mark.parametrize(("length", "is_skipped"), [(512, False), (4096, True)])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_the_plan_for_a_gpu(dtype, length, is_skipped):
    fn = with_low(SPELLINGS["added"], torch.finfo(dtype).min)
    result, stored, calls = planned(fn, *heads("cpu", (2, 4, length, 64), dtype), left_padded("cpu", length))
    walks = [each for launch in result.launches for nest in launch.nests for each in nest.walks]
    assert {len(each.args) > WALKS[each.op] for each in walks} == {is_skipped}
    assert not calls and stored < 16 * 2 * 4 * length * 64 * 2 and result.binaries()


def test_an_infinite_mask_needs_no_second_loop():
    args = *heads("cpu", (2, 4, 4096, 64), BF16, grad=False), left_padded("cpu", 4096)
    launches = plan(with_low(SPELLINGS["added"], -math.inf), *args, runs=False).launches
    assert sum(bool(nest.walks) for launch in launches for nest in launch.nests) == 1
