"""A key that is masked out has no effect, whatever it or its value holds. A BlockMask's lists mask keys out too."""

import math

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import fusegen
from tests.products.checks import randn, strategies

FORCED = {"attention": "generated", "target": "tiny"}
STORED = {"attention": "library"}
TARGETS = pytest.mark.parametrize("options", [FORCED, STORED, {"cpu_target": "cpp"}], ids=["tiny", "stored", "cpp"])
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
N = 48


def heads(device, rows=N, cols=N, batch=2, grad=False):
    return [randn(device, batch, 2, n, 16, dtype=torch.float32, grad=grad) for n in (rows, cols, cols)]


def dense(q, k, v, allowed, change=lambda scores: scores):
    """A row with no keys gives zeros."""
    return (change(q @ k.mT / 4).masked_fill(~allowed, -1e30).softmax(-1) * allowed) @ v


def grid(device, rows=N, cols=N):
    return torch.arange(rows, device=device)[:, None], torch.arange(cols, device=device)


def with_gradients(result, leaves):
    return result, *torch.autograd.grad(result, leaves, torch.ones_like(result).cumsum(-1).cos())


def as_bias(mask):
    return torch.zeros(mask.shape, device=mask.device).masked_fill(~mask, -math.inf)


def softcap(scores, *_):
    return (scores / 2).tanh() * 2


SPELLINGS = {
    "boolean": lambda q, k, v, mask, bias: F.scaled_dot_product_attention(q, k, v, mask),
    "added": lambda q, k, v, mask, bias: F.scaled_dot_product_attention(q, k, v, as_bias(mask)),
    "given_bias": lambda q, k, v, mask, bias: F.scaled_dot_product_attention(q, k, v, bias),
    "logarithm": lambda q, k, v, mask, bias: (q @ k.mT / 4 + mask.float().log()).softmax(-1) @ v,
    "filled": lambda q, k, v, mask, bias: (q @ k.mT / 4).masked_fill(~mask, -math.inf).softmax(-1) @ v,
    "least_of_two": lambda q, k, v, mask, bias: F.scaled_dot_product_attention(q, k, v, bias.minimum(bias.exp())),
    "subtracted": lambda q, k, v, mask, bias: (q @ k.mT / 4 - bias.abs()).softmax(-1) @ v,
    "scaled_sum": lambda q, k, v, mask, bias: torch.add(bias, q @ k.mT, alpha=0.25).softmax(-1) @ v,
    "temperature": lambda q, k, v, mask, bias: ((q @ k.mT + bias) / (bias.amax() + 4)).softmax(-1) @ v,
    "filled_from_a_tensor": lambda q, k, v, mask, bias: torch.where(mask, q @ k.mT / 4, bias.amin()).softmax(-1) @ v,
    "xor": lambda q, k, v, mask, bias: F.scaled_dot_product_attention(q, k, v, (mask.int() ^ 1) == 0),
}


def spoilt(tensor, is_real, poison):
    return tensor.detach().masked_fill(~is_real[..., None], poison).requires_grad_()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("fn", SPELLINGS.values(), ids=SPELLINGS)
def test_padding_inside_a_block(fn, poison, device):
    (q, k, v), (_, j) = heads(device, grad=True), grid(device)
    is_real = ((j < torch.tensor([[21], [43]], device=device)) & (j % 7 != 3))[:, None]
    mask, args = is_real[:, :, None], (q, spoilt(k, is_real, poison), spoilt(v, is_real, poison))
    report = fusegen.explain(fn, options=FORCED)(*args, mask, as_bias(mask))
    assert "attention" in strategies(report)
    want = with_gradients(dense(q, k, v, mask), (q, k, v))
    torch.testing.assert_close(with_gradients(report.result, args), want, **TOLERANCE)


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e38])
@pytest.mark.parametrize("name", ["boolean", "filled"])
def test_padded_values_beside_finite_keys(name, poison, device):
    """Only the scores' gradient is then spoilt, which the first walk does not mask a second time."""
    (q, k, v), (_, j) = heads(device, grad=True), grid(device)
    is_real = (j % 7 != 3).expand(2, 1, N)
    mask, args = is_real[:, :, None], (q, k, spoilt(v, is_real, poison))
    got = torch.compile(SPELLINGS[name], backend="fusegen", options=FORCED)(*args, mask, None)
    want = with_gradients(dense(q, k, v, mask), (q, k, v))
    torch.testing.assert_close(with_gradients(got, args), want, **TOLERANCE)


@pytest.mark.parametrize("shape", [(2, 2, N, N), (1, 2, N, N), (2, 1, 1, N)], ids=["stored", "over_batch", "over_rows"])
def test_the_gradient_of_a_bias_beside_padding(shape, device):
    def fn(q, k, v, bias, mask):
        return F.scaled_dot_product_attention(q, k, v, bias + as_bias(mask))

    (q, k, v), bias = heads(device, grad=True), randn(device, *shape, dtype=torch.float32, grad=True)
    is_real = (grid(device)[1] < torch.tensor([[21], [43]], device=device))[:, None]
    args = q, spoilt(k, is_real, math.nan), spoilt(v, is_real, math.nan), bias
    got = torch.compile(fn, backend="fusegen", options=FORCED)(*args, is_real[:, :, None])
    want = dense(q, k, v, is_real[:, :, None], lambda scores: scores + bias)
    torch.testing.assert_close(with_gradients(got, args), with_gradients(want, (q, k, v, bias)), **TOLERANCE)


@TARGETS
def test_flex_with_a_score_function_over_unwritten_keys(options, device):
    (q, k, v), is_real = heads(device, grad=True), grid(device)[1] % 5 != 2
    blocks = create_block_mask(lambda b, h, i, j: is_real[j], None, None, N, N, device, BLOCK_SIZE=16)
    args = q, spoilt(k, is_real, math.nan), spoilt(v, is_real, math.nan)
    got = torch.compile(flex_attention, backend="fusegen", options=options)(*args, softcap, blocks)
    want = dense(q, k, v, is_real, softcap)
    torch.testing.assert_close(with_gradients(got, args), with_gradients(want, (q, k, v)), **TOLERANCE)


@TARGETS
def test_a_mask_in_the_score_function(options, device):
    def masked_softcap(score, b, h, i, j):
        return torch.where(is_real[j], softcap(score), -math.inf)

    (q, k, v), is_real = heads(device, grad=True), grid(device)[1] % 5 != 2
    args = q, spoilt(k, is_real, math.nan), spoilt(v, is_real, math.nan)
    got = torch.compile(flex_attention, backend="fusegen", options=options)(*args, masked_softcap)
    want = dense(q, k, v, is_real, softcap)
    torch.testing.assert_close(with_gradients(got, args), with_gradients(want, (q, k, v)), **TOLERANCE)


@TARGETS
def test_a_score_function_that_has_no_value_at_zero(options, device):
    (q, k, v), (i, j), power = heads(device), grid(device), torch.ones(2, device=device, requires_grad=True)
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, N, N, device)
    compiled = torch.compile(flex_attention, backend="fusegen", options=options)
    got = compiled(q, k, v, lambda score, b, h, i, j: power[h] * (score * score).log(), blocks)
    want = dense(q, k, v, j <= i, lambda scores: power[:, None, None] * (scores * scores).log())
    torch.testing.assert_close(with_gradients(got, [power]), with_gradients(want, [power]), atol=1e-3, rtol=1e-3)


@TARGETS
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_value_reaches_just_the_rows_that_see_it(poison, options, device):
    (q, k, v), (i, j) = heads(device), grid(device)
    want = dense(q, k, v, j <= i)
    v[:, :, 20, 3] = want[:, :, 20:, 3] = v[:, :, 30, 7] = want[:, :, 30:, 7] = poison
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, N, N, device)
    got = torch.compile(flex_attention, backend="fusegen", options=options)(q, k, v, block_mask=blocks)
    torch.testing.assert_close(got, want, equal_nan=True, **TOLERANCE)


def test_a_cache_that_is_split_between_programs(device):
    def fn(q, k, v, filled):
        return F.scaled_dot_product_attention(q, k, v, grid(device, 1, 600)[1][None] < filled)

    (q, k, v), filled = heads(device, 1, 600, batch=1), torch.tensor(333, device=device)
    want = fn(q, k, v, filled)
    k[:, :, 333:] = v[:, :, 333:] = math.nan
    report = fusegen.explain(fn, options={"target": "sm_90"})(q, k, v, filled)
    assert strategies(report)[0] == "attention" and len(report.kernels) == 2
    torch.testing.assert_close(report.result, want)


def test_with_no_mask_a_nan_reaches_every_row(device):
    q, k, v = heads(device)
    v[:, :, 5, 2] = math.nan
    got = torch.compile(F.scaled_dot_product_attention, backend="fusegen", options=FORCED)(q * 100, k, v)
    assert torch.equal(got.isnan(), v.isnan().any(2, keepdim=True).expand_as(got))


def listed(device, rows):
    """Counts and indices. What lies beyond a row's count is no block at all."""
    counts = torch.tensor([len(row) for row in rows], dtype=torch.int32, device=device)
    indices = torch.tensor([row + [99] * (len(rows) - len(row)) for row in rows], dtype=torch.int32, device=device)
    return counts[None, None], indices[None, None]


def spread(device, rows, block, length):
    table = torch.tensor([[col in row for col in range(-(-length // block[1]))] for row in rows], device=device)
    return table.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)


@TARGETS
@pytest.mark.parametrize("block", [(16, 16), (32, 8)], ids=str)
def test_lists_choose_the_blocks_and_full_ones_ignore_the_function(block, options, device):
    partial, full, rows, cols = [[2, 0], [], [1]], [[1], [], [2]], 3 * block[0] - 5, 3 * block[1] - 3
    mask = BlockMask.from_kv_blocks(
        *listed(device, partial),
        *listed(device, full),
        BLOCK_SIZE=block,
        mask_mod=lambda b, h, i, j: (i + j) % 3 != 0,
        seq_lengths=(rows, cols),
    )
    args, (i, j) = heads(device, rows, cols, grad=True), grid(device, rows, cols)
    in_partial, in_full = (spread(device, each, block, cols)[:rows, :cols] for each in (partial, full))
    got = torch.compile(flex_attention, backend="fusegen", options=options)(*args, block_mask=mask)
    want = dense(*args, in_full | in_partial & ((i + j) % 3 != 0))
    torch.testing.assert_close(with_gradients(got, args), with_gradients(want, args), **TOLERANCE)


@pytest.mark.parametrize("dynamic", [None, True])
def test_each_head_has_its_own_lists_and_they_may_change(dynamic, device):
    compiled = torch.compile(flex_attention, backend="fusegen", options=FORCED, dynamic=dynamic)
    for count in (3, 3, 4):
        order = torch.rand(2, 2, count, count, device=device).argsort().int()
        mask = BlockMask.from_kv_blocks(torch.randint(3, (2, 2, count), device=device).int(), order, BLOCK_SIZE=16)
        args = heads(device, 16 * count, 16 * count)
        allowed = mask.to_dense().bool().repeat_interleave(16, -1).repeat_interleave(16, -2)
        torch.testing.assert_close(compiled(*args, block_mask=mask), dense(*args, allowed), **TOLERANCE)


def test_lists_count_in_a_call_that_runs_in_eager(device):
    rows, args, gain = [[0], [1], [2]], heads(device), torch.ones(16, device=device)
    mask = BlockMask.from_kv_blocks(*listed(device, rows), BLOCK_SIZE=16)
    want = dense(*args, spread(device, rows, (16, 16), N))
    compiled = torch.compile(lambda gain: flex_attention(*args, block_mask=mask) * gain, backend="fusegen")
    compiled(gain)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="in eager"):
        torch.testing.assert_close([*forward_ad.unpack_dual(compiled(forward_ad.make_dual(gain, gain)))], [want] * 2)

    def beside_tangents(gain):
        return flex_attention(*args, block_mask=mask) * torch.func.jvp(torch.clone, (gain,), (gain,))[1]

    torch.testing.assert_close(torch.compile(beside_tangents, backend="fusegen")(gain), want)


def test_lists_are_searched_a_block_at_a_time(device):
    """Nothing but attention itself does work for each score."""
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 256, 256, device, BLOCK_SIZE=64)
    report = fusegen.explain(flex_attention, options={"target": "sm_90"})(*heads(device, 256, 256), block_mask=blocks)
    others = [k.source for k in report.kernels if k.strategy != "attention" and "partial_ptr" not in k.source]
    assert others and not any("256" in source for source in others)  # a merge of split keys works on each result
