"""A large bias that is looked up by relative position is a vector, and so is its gradient."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusegen
from tests.attention.test_kernels import FORCED, attention, planned
from tests.attention.test_long_contexts import positions
from tests.gpu_code import plan
from tests.products.checks import BF16, assert_accurate, randn


@pytest.fixture
def small():
    with (
        mock.patch("fusegen.capture.attention.relative.LARGE_BYTES", 0),
        mock.patch("fusegen.lowering.ops.attention.formulas.LARGE_BYTES", 0),
        mock.patch("fusegen.lowering.ops.attention.walks.PROGRAMS", 1),
        mock.patch("fusegen.lowering.ops.attention.finite_masks.LEAST_SCORES", 0),
    ):
        yield


def buckets(distance):
    far = 4 + (distance.abs().float().div(4).log() * 1.7).long()
    return (distance > 0) * 8 + torch.where(distance.abs() < 4, distance.abs(), far.minimum(torch.full_like(far, 7)))


def embedded(table, ids, **settings):
    return F.embedding(ids, table, **settings).permute(2, 0, 1)[None]


BIASES = {
    "buckets": lambda table, i, j: embedded(table, buckets(j - i)),
    "after a cache": lambda table, i, j: embedded(table, buckets((i + 7) - j)),
    "indexed": lambda table, i, j: table.T[:, (i - j).clamp(-8, 7)],
    "two differences": lambda table, i, j: table[((j - i)[None] % 4 + (2 * i - 2 * j).abs() % 12)].movedim(-1, 1),
    "with a padding row": lambda table, i, j: embedded(table, buckets(j - i), padding_idx=7),
}
NEAR_MISSES = {
    "a sum": lambda table, i, j: embedded(table, buckets(j + i - 40)),
    "unequal steps": lambda table, i, j: embedded(table, buckets(j - 2 * i)),
    "the row again": lambda table, i, j: embedded(table, (buckets(j - i) + i) % 16),
    "coarse positions": lambda table, i, j: embedded(table, buckets(j // 2 - i // 2)),
    "wrapped positions": lambda table, i, j: embedded(table, buckets((j * 8).char().long() - i * 8)),
    "rolled": lambda table, i, j: embedded(table, buckets(j - i).roll(1, 1)),
}


def layers(bias_of, join=lambda bias, keep: bias, count=2, wrap=lambda fn, *args: fn(*args)):
    def fn(q, k, v, table, real):
        i, j = positions(q, k)
        bias, keep = bias_of(table, i, j), real[:, None, None]
        for _ in range(count):
            q = wrap(lambda q, bias: attention(q, k, v, join(bias, keep).to(q.dtype)), q, bias)
        return q

    return fn


def arguments(device, batch=2, rows=40, cols=52, count=2, width=16, dtype=torch.float32):
    q, k, v = (randn(device, batch, count, n, width, dtype=dtype, grad=True) for n in (rows, cols, cols))
    real = torch.arange(cols, device=device) < torch.tensor([[cols // 2], [cols]], device=device)[:batch]
    return q, k, v, randn(device, 16, count, dtype=torch.float32, grad=True), real


def by_diagonal(report):
    return any("_unsafe_index_put" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize("name", [*BIASES, *NEAR_MISSES])
def test_a_bias_that_layers_share(name, small, device):
    # Some of these use few rows of the table. With two heads, eager's gradient of those can be exact by luck.
    report = assert_accurate(layers((BIASES | NEAR_MISSES)[name]), *arguments(device, count=8), times=4, **FORCED)
    assert by_diagonal(report) == (name in BIASES)


def causal(bias):
    return torch.ones(bias.shape[-2:], dtype=torch.bool, device=bias.device).tril()


JOINS = {
    "alone": lambda bias, keep: bias,
    "added padding": lambda bias, keep: bias + (1 - keep.float()) * torch.finfo(BF16).min,
    "selected padding": lambda bias, keep: torch.where(keep, bias, torch.finfo(BF16).min).contiguous(),
    "causal": lambda bias, keep: bias.masked_fill(~causal(bias), -math.inf),
    "replaced by zero": lambda bias, keep: torch.where(causal(bias), 0, bias),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_a_bias_with_a_mask(join, batch, small, device):
    assert by_diagonal(assert_accurate(layers(BIASES["buckets"], join), *arguments(device, batch), times=4, **FORCED))


def test_dynamic_lengths(small, device):
    fn = layers(BIASES["buckets"], JOINS["selected padding"])
    assert by_diagonal(assert_accurate(fn, *arguments(device), dynamic=True, times=4, **FORCED))


def test_checkpointed_layers(small, device):
    fn = layers(BIASES["buckets"], wrap=lambda *args: checkpoint(*args, use_reentrant=False))
    assert by_diagonal(assert_accurate(fn, *arguments(device), times=4, **FORCED))


def test_deterministic_mode(small, device):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        report = assert_accurate(layers(BIASES["buckets"]), *arguments(device), times=4, **FORCED)
    finally:
        torch.use_deterministic_algorithms(False)
    assert by_diagonal(report) and not any("atomic" in kernel.source for kernel in report.kernels)


def test_a_bias_that_is_also_returned(small, device):
    def fn(q, k, v, table, real):
        bias = BIASES["buckets"](table, *positions(q, k))
        return attention(q, k, v, bias) + bias[..., :16], bias

    assert by_diagonal(assert_accurate(fn, *arguments(device), times=4, **FORCED))


def test_positions_that_index_themselves(small, device):
    def bias_of(table, i, j):
        ids = buckets(j - i)
        return embedded(table, ids) + ids[ids].amax(-1) / 16

    assert by_diagonal(assert_accurate(layers(bias_of, count=1), *arguments(device), times=4, **FORCED))


def test_a_gradient_that_is_scaled_by_frequency(small, device):
    fn = layers(lambda table, i, j: embedded(table, buckets(j - i), scale_grad_by_freq=True))
    assert_accurate(fn, *arguments(device), times=4, **FORCED)


def test_a_bucket_that_is_out_of_range_is_refused(small):
    fn = layers(lambda table, i, j: embedded(table, buckets(j - i) + (j - i == 51)))
    with pytest.raises(Exception, match="out of range"):
        torch.compile(fn, backend="fusegen", options=FORCED)(*arguments("cpu"))


def largest_buffer(result):
    return max(
        graph.program.hints(b.numel)
        for graph in result.graphs
        for op in graph.schedule.program.operations
        for b in op.writes
    )


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_nothing_quadratic_is_stored(join, batch):
    args = arguments("cpu", batch, 4096, 4096, 4, 64, BF16)
    result, _, calls = planned(layers(BIASES["buckets"], join), *args)
    assert not calls and largest_buffer(result) < 4096**2 // 4


@pytest.mark.parametrize(("length", "is_stored"), [(2048, True), (2176, False)])
def test_a_bias_is_stored_up_to_128_mib(length, is_stored):
    result = planned(layers(BIASES["buckets"], count=1), *arguments("cpu", 2, length, length, 8, 16, BF16))[0]
    assert (largest_buffer(result) >= length**2) == is_stored


def t5(implementation, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 4}
    settings = {"use_cache": False, "decoder_start_token_id": 0, "attn_implementation": implementation}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **settings)).to(device)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_t5_stores_nothing_quadratic(implementation):
    model, ids = t5(implementation, "cpu").train(), torch.zeros(2, 4096, dtype=torch.int64)

    def fn(ids, real):
        with torch.autocast("cpu", BF16):
            return model(input_ids=ids, attention_mask=real, labels=ids).loss

    assert largest_buffer(plan(fn, ids, ids + 1, backward=True, products="generated")) < 4096**2 // 4


def test_t5_matches_eager(small, device):
    model, ids = t5("sdpa", device).eval(), torch.randint(50, (2, 24), device=device)
    real = (torch.arange(24) < torch.tensor([[9], [24]])).long().to(device)

    def fn(ids, real):
        return model(input_ids=ids, attention_mask=real, labels=ids).loss

    report = fusegen.explain(fn, options={"attention": "generated"})(ids, real)
    got, want = ((y, torch.autograd.grad(y, [*model.parameters()])) for y in (report.result, fn(ids, real)))
    torch.testing.assert_close(got, want)
    assert by_diagonal(report)
