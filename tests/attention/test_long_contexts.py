"""Masks with holes, sinks, wide heads, gathered biases, and keys and values that are read in place."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import fusegen
from tests.attention.test_kernels import FORCED, heads, planned
from tests.gpu_code import plan
from tests.products.checks import BF16, assert_accurate, randn, strategies

attention = F.scaled_dot_product_attention
GENERATED = {"attention": "generated"}


@pytest.fixture
def short_runs():
    with mock.patch("fusegen.scheduler.attention.nests.LONG", 256):
        yield


def positions(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)


def takes_runs(report):
    return any("scan" in strategy for strategy in strategies(report))


HOLES = {
    "sinks and a window": lambda i, j: (j <= i) & ((j < 4) | (i - j < 100)),
    "global tokens": lambda i, j: ((i - j < 40) & (j - i < 40)) | (i < 2) | (j >= 590),
    "every third block": lambda i, j: (i // 128 + j // 128) % 3 == 0,
    "small blocks": lambda i, j: (i // 64 - j // 32) % 7 == 0,
    "shifted blocks": lambda i, j: (((j + 128) // 256 == 1) | (i // 128 == j // 128)) & (j // 128 != 3),
    "not in a band": lambda i, j: ~((i - j > 10) & (i - j < 400)),
}


@pytest.mark.parametrize("keep", HOLES.values(), ids=HOLES)
def test_a_mask_with_holes(keep, short_runs, device):
    def fn(q, k, v):
        return attention(q, k, v, keep(*positions(q, k)))

    q, k, v = (randn(device, 1, 1, n, 16, dtype=torch.float32, grad=True) for n in (550, 600, 600))
    assert takes_runs(assert_accurate(fn, q, k, v, times=4, **GENERATED))


def test_holes_at_dynamic_lengths(device):
    def fn(q, k, v):
        return attention(q, k, v, HOLES["sinks and a window"](*positions(q, k)))

    compiled = torch.compile(fn, backend="fusegen", dynamic=True, options=GENERATED)
    for length in (300, 40, 515):
        args = heads(device, (1, 1, length, 16), grad=False)
        torch.testing.assert_close(compiled(*args), fn(*args))


@pytest.mark.parametrize("block", [64, 128, 256])
def test_a_block_mask_with_holes_and_poisoned_keys(block, short_runs, device):
    is_open = torch.rand(2, 1, 512 // block, 512 // block, device=device) < 0.5
    is_open[..., 1], is_open[0, 0, 0] = False, False

    def keep(b, h, i, j):
        return is_open[b, 0, i // block, j // block] & (j - i < 200)

    blocks = create_block_mask(keep, 2, None, 512, 512, device, BLOCK_SIZE=block)
    q, k, v = heads(device, (2, 1, 512, 16), grad=False)
    want = flex_attention(q, k, v, block_mask=blocks)
    k[:, :, block : 2 * block] = v[:, :, block : 2 * block] = math.nan
    report = fusegen.explain(lambda *args: flex_attention(*args, block_mask=blocks), options=GENERATED)(q, k, v)
    torch.testing.assert_close(report.result, want)
    assert takes_runs(report)


@pytest.mark.gpu
def test_time_follows_the_listed_blocks(device):
    def microseconds(length):
        torch._dynamo.reset()
        rows = torch.arange(length // 128, dtype=torch.int32, device=device)
        lists = F.pad(torch.stack([0 * rows, rows], 1), (0, len(rows) - 2))
        blocks = BlockMask.from_kv_blocks((1 + (rows > 0)).int()[None, None], lists[None, None])
        args = heads(device, (1, 8, length, 64), BF16, grad=False)
        report = fusegen.explain(lambda *args: flex_attention(*args, block_mask=blocks), measure=True)(*args)
        return sum(kernel.microseconds for kernel in report.kernels)

    assert microseconds(65536) < 24 * microseconds(8192)


def with_sink(cut=slice(None, -1), is_first=False, shift=lambda z: z):
    def fn(q, k, v, sinks):
        i, j = positions(q, k)
        scores = (q @ k.mT / 4).masked_fill(j >= i, -math.inf)  # the first row sees only its sink
        sink = sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        logits = torch.cat([sink, scores] if is_first else [scores, sink], dim=-1)
        return F.softmax(shift(logits), dim=-1, dtype=logits.dtype)[..., cut].to(v.dtype) @ v

    return fn


SINKS = {
    "last": (with_sink(), True),
    "first": (with_sink(slice(1, None), is_first=True), True),
    "stabilised": (with_sink(shift=lambda z: z - z.max(dim=-1, keepdim=True).values), True),
    "stabilised by amax": (with_sink(shift=lambda z: z - z.amax(-1, keepdim=True).detach()), True),
    "detached by keyword": (with_sink(shift=lambda z: z - torch.detach(input=z.amax(-1, keepdim=True))), False),
    "the wrong column dropped": (with_sink(slice(1, None)), False),
    "less each column's peak": (with_sink(shift=lambda z: z - z.amax(-2, keepdim=True).clamp(min=0)), False),
    "scaled with its sink": (with_sink(shift=lambda z: z * 2), False),
}


@pytest.mark.parametrize(("fn", "is_attention"), SINKS.values(), ids=SINKS)
def test_a_sink_column(fn, is_attention, device):
    sinks = randn(device, 12, dtype=torch.float32, grad=True)  # enough that eager is not exact by luck
    report = assert_accurate(fn, *heads(device, (2, 12, 40, 16)), sinks, times=4, **FORCED)
    assert ("attention" in strategies(report)) == is_attention


@pytest.mark.parametrize("sink", [math.inf, -math.inf, math.nan, 1e30])
def test_a_sink_that_is_not_finite(sink, device):
    args = *heads(device, grad=False), torch.tensor([sink, 0.5], device=device)
    got = torch.compile(with_sink(), backend="fusegen", options=FORCED)(*args)
    torch.testing.assert_close(got, with_sink()(*args), equal_nan=True)


def test_a_sink_in_a_wider_type(device):
    args = *heads(device, dtype=BF16), randn(device, 2, dtype=torch.float32, grad=True)
    assert "attention" in strategies(assert_accurate(with_sink(), *args, times=4, **FORCED))


def test_a_softmax_that_is_stabilised_by_hand(device):
    def fn(q, k, v):
        scores = q @ k.mT
        return (scores - scores.amax(dim=-1, keepdim=True)).softmax(-1) @ v

    assert "attention" in strategies(assert_accurate(fn, *heads(device), times=4, **FORCED))


@pytest.mark.parametrize("width", [320, 576])
def test_a_wide_head(width, device):
    def fn(q, k, v):
        return flex_attention(q, k, v[..., :64], lambda s, b, h, i, j: torch.where(j <= i, s, -math.inf))

    def exact(q, k, v):
        return attention(q, k, v[..., :64], is_causal=True)

    args = heads(device, (1, 1, 40, width), BF16, grad=device != "cpu")
    assert "attention" in strategies(assert_accurate(fn, *args, exact=exact))


def pages_of(pool, table):
    return pool[table].flatten(1, 2).transpose(1, 2)


CACHES = {
    "pages": lambda pool, scale, table: pages_of(pool, table),
    "int8 pages": lambda pool, scale, table: pages_of(pool, table).float() * pages_of(scale, table),
    "fp8 pages": lambda pool, scale, table: pages_of(pool, table).float() / 64,
    "old and new": lambda pool, scale, table: torch.cat(
        [pages_of(pool, table)[:, :, 1:], pool[:2, :1].transpose(1, 2)], 2
    ),
}


def decoding(read):
    def fn(q, keys, values, scale, table, lengths):
        k, v = (read(pool, scale, table) for pool in (keys, values))
        mask = torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None]
        return attention(q, k, v, mask, enable_gqa=True)

    return fn


def cache_arguments(name, device):
    dtype = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(name.split()[0], torch.float32)
    pools = [(torch.randn(20, 16, 2, 32, device=device) * (1 + 30 * (dtype.itemsize == 1))).to(dtype) for _ in "kv"]
    table = torch.randperm(20, device=device)[:16].view(2, 8) - 4  # some count from the end
    scale, lengths = torch.rand(20, 16, 2, 1, device=device) / 30, torch.tensor([5, 100], device=device)
    return torch.randn(2, 4, 1, 32, device=device), *pools, scale, table, lengths


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CACHES)
def test_a_cache_is_read_in_place(name, dynamic, device):
    args, fn = cache_arguments(name, device), decoding(CACHES[name])
    report = fusegen.explain(fn, dynamic=dynamic, options=GENERATED)(*args)
    torch.testing.assert_close(report.result, fn(*args))
    (stages,) = (planned := plan(fn, *(arg.cpu() for arg in args), runs=False)).graphs
    assert max(buffer.numel for launch in planned.launches for buffer in launch.writes) < 2 * 128 * 2 * 32
    assert planned.binaries() and stages.role == "inference"


@pytest.mark.parametrize(
    ("width", "quantised", "dtype"), [(20, "kv", BF16), (40, "k", BF16), (80, "v", torch.float16), (18, "kv", BF16)]
)
def test_an_int8_cache_is_unpacked_from_words(width, quantised, dtype, device):
    """It starts at an odd address, and the scales of its unwritten keys are NaN."""

    def fn(q, keys, values, scale, lengths):
        scale = scale if torch.compiler.is_compiling() else scale.nan_to_num()  # which eager would let through
        k, v = (x if x.is_floating_point() else x.to(scale.dtype) * scale for x in (keys, values))
        return attention(q, k, v, torch.arange(150, device=q.device) < lengths.view(2, 1, 1, 1), enable_gqa=True)

    def cache(name):
        whole = torch.randint(-128, 128, (1 + 600 * width,), dtype=torch.int8, device=device)[1:].view(2, 2, 150, -1)
        return whole if name in quantised else randn(device, *whole.shape, dtype=dtype)

    args = randn(device, 2, 4, 1, width, dtype=dtype), cache("k"), cache("v")
    scale, lengths = randn(device, 2, 2, 150, 1, dtype=dtype) / 64, torch.tensor([37, 90], device=device)
    report = assert_accurate(fn, *args, scale, lengths, **GENERATED)
    assert any("pointer_type(tl.int16)" in kernel.source for kernel in report.kernels) == (width % 4 == 0)
    scale[:, :, 90:] = math.nan
    assert_accurate(fn, *args, scale, lengths, **GENERATED)


def test_keys_that_are_selected_by_the_mask_itself(device):
    def fn(q, k, v, is_real):
        return attention(q[:, :, :2], k.masked_fill(~is_real[:, None], 7), v, is_real[None])

    assert_accurate(fn, *heads(device, grad=False), torch.arange(40, device=device) < 35, times=4, **FORCED)


def test_a_page_that_is_out_of_range_is_refused_though_no_row_sees_it():
    *args, table, lengths = cache_arguments("pages", "cpu")
    table[0, -1] = 20
    with pytest.raises(Exception, match="out of range"):
        torch.compile(decoding(CACHES["pages"]), backend="fusegen", options=FORCED)(*args, table, lengths)


def test_a_cache_that_is_overwritten_before_attention(device):
    def fn(q, pool, table):
        k = pages_of(pool, table)
        pool.mul_(2)
        return attention(q, k, pages_of(pool, table), torch.arange(128, device=q.device)[None] < 99, enable_gqa=True)

    q, pool, _, _, table, _ = cache_arguments("pages", device)
    got = torch.compile(fn, backend="fusegen", options=GENERATED)(q, pool.clone(), table)
    torch.testing.assert_close(got, fn(q, pool, table))


def relative(q, k, v, table):
    length = q.shape[2]
    return flex_attention(
        q, k, v, lambda s, b, h, i, j: torch.where(j <= i + 3, s + table[h, i - j + length], -math.inf)
    )


@pytest.mark.parametrize("batch", [1, 2])
def test_a_learned_relative_bias(batch, device):
    def plain(q, k, v, table):
        i, j = positions(q, k)
        return attention(q, k, v, table[:, i - j + 40].masked_fill(j > i + 3, -math.inf))

    args = *heads(device, (batch, 2, 40, 16)), randn(device, 2, 80, dtype=torch.float32, grad=True)
    with (
        mock.patch("fusegen.lowering.ops.attention.formulas.LARGE_BYTES", 0),
        mock.patch("fusegen.lowering.ops.attention.walks.PROGRAMS", 1),
    ):
        report = fusegen.explain(relative, options=FORCED)(*args)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), args) for y in (report.result, plain(*args))))
    assert any("index_put" in k.ops and k.strategy in ("product", "attention") for k in report.kernels)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_learned_relative_bias_takes_linear_memory(batch):
    def stored(length):
        torch._dynamo.reset()
        table = torch.empty(4, 2 * length, requires_grad=True)
        return planned(relative, *heads("cpu", (batch, 4, length, 64), BF16), table)[1]

    assert stored(16384) < 5 * stored(4096)
