"""What generated attention does and does not compute, store and match."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import fusegen
from fusegen.scheduler.plans import Call
from tests.compare import assert_matches_eager
from tests.gpu_code import plan
from tests.products.checks import BF16, assert_accurate, randn, strategies

FORCED = {"attention": "generated", "target": "tiny"}
attention = F.scaled_dot_product_attention


def heads(device, shape=(2, 2, 40, 16), dtype=torch.float32, grad=True):
    return [randn(device, *shape, dtype=dtype, grad=grad) for _ in range(3)]


def causal(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).tril()


def padded(q, k, v, real):
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
    return attention(q, k, v, causal(q) & real[:, None, None, :])


def planned(fn, *args, **settings):
    """Forward and backward, with no kernel run."""
    result = plan(lambda *args: fn(*args).sum(), *args, backward=True, **settings)
    buffers = [b for graph in result.graphs for op in graph.schedule.program.operations for b in op.writes]
    calls = [step.name for graph in result.graphs for step in graph.schedule.steps if isinstance(step, Call)]
    return result, sum(buffer.numel * buffer.dtype.itemsize for buffer in buffers), calls


def window(q, k, v, slopes):
    at = torch.arange(q.shape[2])
    distance = at[:, None] - at
    scores = (q @ k.mT).tanh() - slopes[:, None, None] * distance
    return scores.masked_fill((distance < 0) | (distance > 500), -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("fn", [padded, window])
def test_memory_grows_linearly(fn):
    def stored(length):
        torch._dynamo.reset()
        last = torch.empty(1, length, dtype=torch.bool) if fn is padded else randn("cpu", 2, grad=True)
        _, size, calls = planned(fn, *heads("cpu", (1, 2, length, 64), BF16), last)
        assert not calls
        return size

    assert stored(20480) <= 10.01 * stored(2048)


def test_grouped_heads_are_read_in_place():
    q, (k, v, _) = randn("cpu", 2, 8, 256, 64, grad=True), heads("cpu", (2, 2, 256, 64), BF16)
    result, _, _ = planned(padded, q, k, v, torch.empty(2, 256, dtype=torch.bool))
    written = [b for op in result.graphs[0].schedule.program.operations for b in op.writes]
    assert sum(buffer.numel == q.numel() for buffer in written) == 1


def test_plain_and_causal_attention_stay_with_the_library():
    for settings in ({}, {"is_causal": True}):
        torch._dynamo.reset()
        result = plan(lambda *args: attention(*args, **settings), *heads("cpu", (1, 2, 64, 64), BF16, False))  # noqa: B023
        assert not result.launches


@pytest.mark.parametrize("width", [16, 80, 256])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_kernels_fit_the_card(width, dtype):
    def fn(q, k, v, bias):
        return attention(q, k, v, bias)

    args = *heads("cpu", (2, 2, 300, width), dtype), randn("cpu", 2, 300, 300, dtype=dtype, grad=True)
    for binary in planned(fn, *args, attention="generated")[0].binaries().values():
        assert binary.metadata["shared"] <= 227 * 2**10


def test_empty_blocks_are_not_read(device):
    """Their NaN would reach the result, as a weight of 0 times NaN."""
    q, k, v = heads(device, (2, 2, 96, 16), grad=False)
    real = torch.arange(96, device=device) < torch.tensor([[32], [64]], device=device)
    spoilt = (tensor.masked_fill(~real[:, None, :, None], math.nan) for tensor in (k, v))
    result = torch.compile(padded, backend="fusegen", options=FORCED)(q, *spoilt, real)
    torch.testing.assert_close(result, padded(q, k, v, real))


def test_rows_with_no_key_give_zero_or_nan_as_in_eager(device):
    def fn(q, k, v, mask):
        return attention(q, k, v, mask), (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1) @ v

    def make_args():
        torch.manual_seed(0)
        return *heads(device, grad=False), torch.ones(40, 40, dtype=torch.bool, device=device).tril(-20)

    assert_matches_eager(fn, make_args, options=FORCED)


def test_rows_that_are_masked_by_the_lowest_number_average_the_values(device):
    def fn(q, k, v):
        lowest = torch.where(causal(q).tril(-20), 0, torch.finfo(torch.float32).min).to(q.dtype)
        return (q @ k.mT / 4 + lowest).softmax(-1) @ v

    assert "attention" in strategies(assert_accurate(fn, *heads(device), **FORCED))


@pytest.mark.parametrize("is_written_out", [False, True])
def test_dropout_draws_one_fair_mask_for_both_passes(is_written_out, device):
    def fn(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.25) @ v if is_written_out else attention(q, k, v, dropout_p=0.25)

    q = torch.zeros(4, 2, 64, 64, device=device)
    v, compiled = (
        (q + torch.eye(64, device=device)).requires_grad_(),
        torch.compile(fn, backend="fusegen", options=FORCED),
    )
    weights = compiled(q, q, v)
    (grad,) = torch.autograd.grad(weights, v, v.detach())
    torch.testing.assert_close(grad, weights.mT)
    kept = (weights != 0).float()
    torch.testing.assert_close(weights, kept / 64 / 0.75)
    centred = (kept - 0.75) / math.sqrt(0.75 * 0.25)
    below, beside = (centred * centred.roll(1, dim) for dim in (2, 3))
    again = ((compiled(q, q, v) != 0).float() - 0.75) * centred
    for product in (centred, below, beside, below * below.roll(1, 3), centred * centred.roll(1, 1), again):
        assert product.mean().abs() < 4.5 / math.sqrt(kept.numel())


def test_eagers_dropout_is_kept_on_request(device):
    report = fusegen.explain(lambda *args: attention(*args, dropout_p=0.5), options={**FORCED, "eager_random": True})
    assert "attention" not in strategies(report(*heads(device, grad=False)))


def in_place(q, k, v):
    scores = torch.matmul(q, k.transpose(-1, -2))
    scores /= 4
    scores.masked_fill_(~causal(q), -math.inf)
    weights = F.softmax(scores, dim=-1, dtype=torch.promote_types(q.dtype, torch.float32)).type_as(v)
    return F.dropout(weights, 0.1, training=False).matmul(v)


def in_windows(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(2, 2, 40, 40) / 4 + k[:, :1, None, :, 0]
    return torch.bmm(scores.view(4, 40, 40).softmax(-1), v.flatten(0, 1))


MATCHED = {
    "in_place": in_place,
    "reshaped": in_windows,
    "one_matrix": lambda q, k, v: (q[0, 0] @ k[0, 0].t() / 4).softmax(1) @ v[0, 0],
    "shared_keys": lambda q, k, v: (q @ k[:, :1].mT / 4).softmax(-1) @ v[:, :1],
    "checkpointed": lambda *args: checkpoint(in_place, *args, use_reentrant=False),
}


@pytest.mark.parametrize("fn", MATCHED.values(), ids=MATCHED)
def test_ways_to_write_it_out(fn, device):
    report = assert_accurate(fn, *heads(device, dtype=BF16), **FORCED)
    assert "attention" in strategies(report) and not report.library_calls


UNMATCHED = {
    "weights_returned": lambda q, k, v: (lambda weights: (weights @ v, weights))((q @ k.mT).softmax(-1)),
    "along_columns": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "scores_summed": lambda q, k, v: (q @ k.mT).cumsum(-1).softmax(-1) @ v,
}


@pytest.mark.parametrize("fn", UNMATCHED.values(), ids=UNMATCHED)
def test_what_only_resembles_it_is_left_alone(fn, device):
    assert "attention" not in strategies(assert_accurate(fn, *heads(device), **FORCED))


def test_layers_share_a_bias_under_autocast(device):
    def fn(q, k, v, bias):
        with torch.autocast(device, BF16, enabled=q.dtype is torch.float32):
            for _ in range(3):
                q = attention(q, k, v, bias)
        return q

    report = assert_accurate(fn, *heads(device), randn(device, 2, 40, 40, dtype=torch.float32, grad=True), **FORCED)
    assert not any("[2, 2, 40, 40]" in kernel.source for kernel in report.kernels if "Writes: _" not in kernel.source)


@pytest.mark.parametrize("options", [FORCED, {"cpu_target": "cpp"}, {"attention": "library"}], ids=str)
def test_flex_gives_its_log_sum_exp_and_the_gradient_of_that(options, device):
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 40, 40, device)

    def fn(q, k, v):
        if torch.compiler.is_compiling():
            result, log_total = flex_attention(q, k, v, lambda s, b, h, i, j: s * 2, blocks, return_lse=True)
        else:
            scores = (q @ k.mT / 2).masked_fill(~causal(q), -math.inf)
            result, log_total = scores.softmax(-1) @ v, scores.logsumexp(-1)
        return result + log_total[..., None]

    assert_accurate(fn, *heads(device), **options)


def test_lengths_may_change(device):
    def make_args(step):
        torch.manual_seed(step)
        length = (40, 17, 64)[step]
        return *heads(device, (2, 3, length, 16), grad=False), torch.rand(2, length, device=device) < 0.9

    make_args.steps = 3
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_matches_eager(padded, make_args, dynamic=True, options=FORCED)


def test_the_backward_pass_uses_no_atomics(device):
    args = *heads(device), randn(device, 2, 40, 40, dtype=torch.float32, grad=True)
    assert not any("atomic" in kernel.source for kernel in assert_accurate(attention, *args, **FORCED).kernels)


@pytest.mark.parametrize("family", ["llama", "bert", "t5"])
def test_a_padded_batch_through_transformers(family, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2} if family == "t5" else sizes
    config = transformers.AutoConfig.for_model(family, vocab_size=50, use_cache=False, num_key_value_heads=1, **sizes)
    model = (
        transformers.T5EncoderModel(config) if family == "t5" else transformers.AutoModel.from_config(config)
    ).eval()
    ids, real = torch.randint(50, (2, 24), device=device), (torch.arange(24) < torch.tensor([[9], [24]])).to(device)
    model.to(device)

    def fn(ids, real):
        return (model(input_ids=ids, attention_mask=real.long()).last_hidden_state * real[..., None]).sin().mean()

    with mock.patch.dict(FORCED, target="auto"):
        report = fusegen.explain(fn, options=FORCED)(ids, real)
    results = (
        (y, torch.autograd.grad(y, [*model.parameters()], allow_unused=True)) for y in (report.result, fn(ids, real))
    )
    torch.testing.assert_close(*results)
    walks = [1 + strategy.endswith("of 2") for strategy in strategies(report) if strategy.startswith("attention")]
    assert sum(walks) >= 6 and not any("attention" in call.op for call in report.library_calls)


def test_a_mask_of_whole_blocks_builds():
    def fn(q, k, v, blocks):
        return F.scaled_dot_product_attention(q, k, v, blocks.repeat_interleave(128, 0).repeat_interleave(128, 1))

    heads = [torch.empty(1, 2, 1024, 64, dtype=torch.bfloat16) for _ in range(3)]
    binaries = plan(fn, *heads, torch.empty(8, 8, dtype=torch.bool), attention="generated").binaries()
    assert any("mma" in binary.asm["ptx"] for binary in binaries.values())
