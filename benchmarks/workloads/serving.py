"""Other parts of a decoding step: paged caches, and more ways to sample. Race them with CUDA graphs."""

import math

import torch
import torch.nn.functional as F

from benchmarks.workload import Workload, workload
from benchmarks.workloads.decode import draw_from, resident, without_tail

PAGE = 16  # tokens


def paged(on, is_quantised):
    """Sequences from an eighth full to full, whose pages lie anywhere in the pool."""
    batch, heads, shared, width, room = on.size((32, 32, 8, 128, 4096), small=(2, 4, 2, 16, 64))
    shape = batch * room // PAGE, PAGE, shared, width

    def pool():
        if is_quantised:
            return torch.randint(-127, 128, shape, device=on.device, dtype=torch.int8), on.randn(*shape[:3], 1) / 64
        return (on.randn(*shape),)

    def gathered(table, pages, scales=None):
        tokens = pages[table] if scales is None else pages[table].to(scales.dtype) * scales[table]
        return tokens.view(batch, room, shared, width).transpose(1, 2)

    def fn(q, keys, values, table, lengths):
        is_written = torch.arange(room, device=q.device) < lengths.view(batch, 1, 1, 1)
        k, v = gathered(table, *keys), gathered(table, *values)
        return F.scaled_dot_product_attention(q, k, v, is_written, enable_gqa=True)

    keys, values = resident(pool()), resident(pool())
    table = torch.randperm(shape[0], device=on.device).view(batch, -1)
    lengths = torch.linspace(room // 8, room, batch, device=on.device).long()
    written_bytes = sum(tensor.nbytes for tensor in keys + values) * int(lengths.sum()) // (batch * room)
    return Workload(fn, (on.randn(batch, heads, 1, width), keys, values, table, lengths), written_bytes)


@workload("serving")
def paged_attention(on):
    return paged(on, is_quantised=False)


@workload("serving")
def paged_int8_attention(on):
    return paged(on, is_quantised=True)


@workload("serving")
def min_p_8_rows(on):
    def filtered(logits):
        chances = logits.softmax(-1)
        return without_tail(logits.masked_fill(chances < 0.05 * chances.amax(-1, keepdim=True), -math.inf))

    return draw_from(on, filtered)


@workload("serving", imports=("transformers.generation.logits_process",))
def processors_8_rows(on):
    import transformers

    processors = (
        transformers.TopKLogitsWarper(50),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.05),
    )

    def filtered(logits):
        for processor in processors:
            logits = processor(None, logits)
        return logits

    return draw_from(on, filtered)
