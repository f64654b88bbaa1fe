"""One token through a decoder: attention over a cache, what its products take in, and overlapped launches."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusegen
from fusegen.scheduler.plans import Launch
from tests.gpu_code import plan
from tests.products.checks import BF16, assert_accurate, randn, strategies

# Planned for a card with many processors, so that even small caches are split.
HOPPER = {"target": "sm_90"}
pytestmark = pytest.mark.filterwarnings("ignore:fusegen runs a graph without CUDA graphs")


def cached(q, k, v, filled):
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
    last = filled[:, None, None, None] + torch.arange(q.shape[2], device=q.device)[:, None]
    return F.scaled_dot_product_attention(q, k, v, torch.arange(k.shape[2], device=q.device) < last)


def written(q, k, v, filled):
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
    hidden = torch.arange(k.shape[2], device=q.device) >= filled[:, None, None, None]
    return (q @ k.mT / 4 - 300).masked_fill(hidden, -math.inf).softmax(-1) @ v


def cache_of(device, heads, shared, queries, room, dtype=BF16):
    k, v = (randn(device, 2, shared, room, 16, dtype=dtype) for _ in range(2))
    return (
        randn(device, 2, heads, queries, 16, dtype=dtype),
        k,
        v,
        torch.tensor([room // 3, room - queries], device=device),
    )


@pytest.mark.quick
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("fn", "sizes"),
    [(cached, (4, 2, 1, 700)), (cached, (2, 2, 1, 512)), (cached, (6, 1, 3, 1500)), (written, (4, 1, 1, 640))],
)
def test_attention_over_a_cache(fn, sizes, dynamic, device):
    args = cache_of(device, *sizes, dtype=torch.float32 if fn is written else BF16)
    report = assert_accurate(fn, *args, dynamic=dynamic, times=4, **HOPPER)
    assert strategies(report).count("attention") == 1 and len(strategies(report)) >= 2 and not report.library_calls


def test_only_the_filled_part_is_read_and_an_empty_row_gives_zeros(device):
    q, k, v, _ = cache_of(device, 4, 2, 1, 1024)
    filled = torch.tensor([0, 256], device=device)
    wanted = cached(q.float(), k.float(), v.float(), filled).nan_to_num()
    k[:, :, 256:] = v[:, :, 256:] = math.nan
    result = torch.compile(cached, backend="fusegen", options=HOPPER)(q, k, v, filled)
    torch.testing.assert_close(result.float(), wanted, atol=4e-3, rtol=1.6e-2)


def test_grouped_heads_share_a_tile_and_the_keys_are_split():
    q, k, v = (torch.empty(1, heads, length, 128, dtype=BF16) for heads, length in ((32, 1), (8, 8192), (8, 8192)))
    walking, _ = plan(cached, q, k, v, torch.tensor([5])).launches
    assert walking.nests[0].rows.extent == 4 and walking.parts[0].programs >= 128


def test_flex_attention_decodes_with_its_log_sum(device):
    q, k, v, _ = cache_of(device, 4, 2, 1, 600, torch.float32)
    blocks = create_block_mask(lambda b, h, i, j: j % 7 != 0, None, None, 1, 600, device)

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + h * j / 500, blocks, enable_gqa=True, return_lse=True)

    torch.testing.assert_close(torch.compile(fn, backend="fusegen", options=HOPPER)(q, k, v), fn(q, k, v))


def llama(device, batch, width=64, dtype=torch.float32, layers=2):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=layers, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device, dtype).eval().requires_grad_(False)
    prompt = torch.randint(96, (batch, 5), device=device)

    def stepper():
        model(prompt, past_key_values=(cache := transformers.StaticCache(config, max_cache_len=64)))
        return lambda ids: model(ids, past_key_values=cache).logits

    return stepper, prompt[:, :1].clone()


@pytest.mark.parametrize("batch", [1, 3])
def test_a_llama_decodes_as_in_eager(batch, device):
    stepper, ids = llama(device, batch)
    eager, compiled = stepper(), torch.compile(stepper(), backend="fusegen", options={"cuda_graphs": True, **HOPPER})
    for _ in range(4):
        torch.testing.assert_close(compiled(ids), logits := eager(ids))
        ids = logits.argmax(-1)


def test_a_layer_takes_few_launches_and_no_fusion_is_slower_than_its_parts():
    counts = []
    for layers in (1, 2):
        torch._dynamo.reset()
        stepper, ids = llama("cpu", 1, 1024, BF16, layers)
        result = plan(stepper(), ids, cuda_graphs=True)
        assert not any(nest.row_span for launch in result.launches for nest in launch.nests)
        counts.append(len(result.launches))
    assert counts[1] - counts[0] <= 7


def normed(x, scale, weight):
    return F.linear(F.rms_norm(x, x.shape[-1:], scale), weight)


def test_a_product_takes_in_its_norm_and_its_rotation(device):
    def fn(x, scale, weight, cos, sin):
        first, second = (q := normed(x, scale, weight).view(4, 16)).chunk(2, -1)
        return q * cos + torch.cat((-second, first), -1) * sin

    args = (randn(device, *shape, dtype=torch.float32) for shape in ((1, 200), (200,), (64, 200), (16,), (16,)))
    assert len(strategies(assert_accurate(fn, *args, **HOPPER))) == 1


def test_a_norm_is_not_repeated_by_a_product_that_overwrites_its_input(device):
    def fn(x, scale, weight):
        return x.copy_(normed(x, scale, weight))

    x, *others = (randn(device, *shape, dtype=torch.float32) for shape in ((1, 64), (64,), (64, 64)))
    torch.testing.assert_close(torch.compile(fn, backend="fusegen", options=HOPPER)(x.clone(), *others), fn(x, *others))


def test_thin_products_share_a_launch(device):
    def fn(x, *weights):
        return [F.linear(x, weight) for weight in weights]

    args = [randn(device, rows, 96) for rows in (5, 64, 48, 16)]
    assert len(strategies(assert_accurate(fn, *args, products="generated", **HOPPER))) == 1


def chain(x, first, second):
    return F.linear(F.linear(x, first).relu(), second)


def test_an_overlapped_kernel_waits_before_it_touches_memory():
    result = plan(chain, *(torch.empty(rows, 2048, dtype=BF16) for rows in (1, 2048, 2048)), cuda_graphs=True)
    assert [launch.starts_early for launch in result.launches] == [True, True]
    for binary in result.binaries().values():
        assert re.search(r"griddepcontrol\.wait|(ld|st)\.global", binary.asm["ptx"])[0] == "griddepcontrol.wait"


@pytest.mark.parametrize("settings", [{}, {"cuda_graphs": True, "target": "gfx942"}], ids=str)
def test_launches_overlap_only_in_cuda_graphs_on_hopper(settings):
    steps = plan(chain, *(torch.empty(rows, 64) for rows in (1, 64, 64)), **settings).graphs[0].schedule.steps
    assert {step.starts_early for step in steps if isinstance(step, Launch)} == {False}


@pytest.mark.gpu
def test_overlapped_launches_see_what_earlier_ones_wrote():
    def fn(x, weights):
        for weight in weights:
            x = x + F.linear(F.rms_norm(x, x.shape[-1:]), weight)
        return x

    x, weights = torch.randn(1, 2048, device="cuda"), [torch.randn(2048, 2048, device="cuda") / 45 for _ in range(6)]
    step, shrink = (torch.compile(f, backend="fusegen", mode="reduce-overhead") for f in (fn, lambda w: w.mul_(-0.99)))
    for _ in range(30):
        shrink(weights[1])
        torch.testing.assert_close(step(x, weights), fn(x, weights), atol=1e-4, rtol=1e-4)
    assert not fusegen.explain(fn)(x, weights).library_calls
