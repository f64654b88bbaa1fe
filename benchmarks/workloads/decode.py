"""Token-by-token decoding. Race it with CUDA graphs."""

import torch
import torch.nn.functional as F

from benchmarks.workload import Workload, workload
from benchmarks.workloads.models import SMALL_TRANSFORMER, modeling

INT4_GROUP = 128  # consecutive weights that share a scale


def matrix_shape(on):
    """A projection of a 70B Llama. Even in int4 it is over twice the size of an H100's second-level cache."""
    return on.size((28672, 8192), small=(32, 512))


def matvec(fn, x, weight, scales):
    output_bytes = len(weight) * x.element_size()
    return Workload(fn, (x, weight, scales), x.nbytes + weight.nbytes + scales.nbytes + output_bytes)


@workload("decode")
def int8_matvec(on):
    def fn(x, weight, scales):
        return F.linear(x, weight.to(x.dtype)) * scales

    rows, width = matrix_shape(on)
    weight = torch.randint(-128, 128, (rows, width), device=on.device, dtype=torch.int8)
    return matvec(fn, on.randn(1, width), weight, on.randn(rows) / 128)


@workload("decode")
def int4_matvec(on):
    def fn(x, packed, scales):
        nibbles = torch.stack((packed & 15, packed >> 4), -1).view(*scales.shape, INT4_GROUP)
        weight = (nibbles.to(x.dtype) - 8) * scales.unsqueeze(-1)
        return F.linear(x, weight.flatten(1))

    rows, width = matrix_shape(on)
    packed = torch.randint(0, 256, (rows, width // 2), device=on.device, dtype=torch.uint8)
    return matvec(fn, on.randn(1, width), packed, on.randn(rows, width // INT4_GROUP) / 8)


def resident(tensors):
    """These stay at one address, as parameters do."""
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor)
    return tensors


def skinny(on, rows, out, bits):
    """Eight layers' weights, so that none stays in the cache."""
    out, width = on.size((out, 4096), small=(16, 256))

    def unpack(w, scale):
        if bits == 4:
            w = torch.stack((w & 15, w >> 4), -1).flatten(1).to(scale.dtype) - 8
            return (w.unflatten(1, (-1, INT4_GROUP)) * scale[..., None]).flatten(1)
        return w.to(scale.dtype) * scale if bits == 8 else w

    def stored():
        if bits == 16:
            return on.randn(out, width) / width**0.5
        packed = torch.randint(256, (out, width * bits // 8), device=on.device, dtype=torch.uint8)
        return packed.view(torch.int8) if bits == 8 else packed

    weights = resident([stored() for _ in range(8)])
    scales = resident([on.randn(out, width // INT4_GROUP if bits == 4 else 1) / 256 for _ in weights])
    return Workload(
        lambda x, weights, scales: [F.silu(F.linear(x, unpack(*each))) for each in zip(weights, scales)],
        (on.randn(rows, width), weights, scales),
        sum(tensor.nbytes for tensor in weights + scales),
    )


@workload("token")
def bf16_1_row(on):
    return skinny(on, 1, 4096, 16)


@workload("token")
def int8_1_row(on):
    return skinny(on, 1, 14336, 8)


@workload("token")
def int4_1_row(on):
    return skinny(on, 1, 14336, 4)


@workload("token")
def int4_16_rows(on):
    return skinny(on, 16, 14336, 4)


@workload("token")
def cached_attention(on):
    batch, heads, shared, width, room, filled = on.size((8, 32, 8, 128, 4096, 3000), small=(2, 4, 2, 16, 32, 20))

    def fn(q, keys, values, position):
        mask = (torch.arange(room, device=q.device) <= position)[None]
        for pair in zip(keys, values):
            q = q + F.scaled_dot_product_attention(q, *(t.repeat_interleave(heads // shared, 1) for t in pair), mask)
        return q

    keys, values = (resident([on.randn(batch, shared, room, width) for _ in range(4)]) for _ in range(2))
    args = on.randn(batch, heads, 1, width), keys, values, torch.tensor([filled - 1], device=on.device)
    return Workload(fn, args, 8 * keys[0].nbytes * filled // room)


def without_tail(logits):
    """Top-p, with p = 0.9."""
    ordered, order = logits.sort()
    drop = ordered.softmax(-1).cumsum(-1) <= 0.1
    return logits.masked_fill(drop.scatter(1, order, drop), float("-inf"))


def draw_from(on, filtered):
    """A temperature, the filter, and then a draw by given noise."""
    logits = on.randn(*on.size((8, 128256), small=(2, 200)), dtype=torch.float32) * 3
    noise = torch.empty_like(logits).exponential_()
    return Workload(lambda logits, noise: (filtered(logits / 0.8).softmax(-1) / noise).argmax(-1), (logits, noise))


@workload("token")
def sampling_8_rows(on):
    return draw_from(on, lambda x: without_tail(x.masked_fill(x < x.topk(50).values[:, -1:], float("-inf"))))


@workload("token")
def top_p_8_rows(on):
    return draw_from(on, without_tail)


def llama_step(on, batch):
    """One token from eight layers of a 1B Llama, with a static cache that is three quarters full."""
    from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8, "num_attention_heads": 32}
    sizes = on.choose(sizes | {"num_key_value_heads": 8}, small=SMALL_TRANSFORMER | {"intermediate_size": 176})
    with torch.device(on.device):
        model = (
            AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16).eval().requires_grad_(False)
        )
    cache = StaticCache(model.config, max_cache_len=(room := on.size(1024, small=32)))
    model(torch.randint(1000, (batch, room * 3 // 4), device=on.device), past_key_values=cache, logits_to_keep=1)
    lengths = [layer.cumulative_length for layer in cache.layers]
    starts = [length.clone() for length in lengths]
    read = sum(parameter.nbytes for name, parameter in model.named_parameters() if "embed" not in name)
    return Workload(
        lambda ids: model(ids, past_key_values=cache).logits,
        (torch.randint(1000, (batch, 1), device=on.device),),
        read + sum(layer.keys.nbytes for layer in cache.layers) * 3 // 2,
        before=lambda: torch._foreach_copy_(lengths, starts) and None,
    )


@workload("token", imports=modeling("llama"))
def llama_decode_1(on):
    return llama_step(on, 1)


@workload("token", imports=modeling("llama"))
def llama_decode_16(on):
    return llama_step(on, 16)
