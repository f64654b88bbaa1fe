"""Attention in its three spellings, forward and backward."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.workload import Workload, workload


def heads(on, batch, count, length, width, shared_count=None):
    """Queries, keys and values as projections leave them, with the heads inside the tokens in memory."""
    length, width = on.size(length, small=32), on.choose(width, small=16)
    counts = on.choose((count, *[shared_count or count] * 2), small=(2, *[1 if shared_count else 2] * 2))
    return tuple(on.randn(on.choose(batch, small=2), length, n, width).transpose(1, 2).requires_grad_() for n in counts)


def causal_mask(query):
    return torch.ones(query.shape[2], query.shape[2], dtype=torch.bool, device=query.device).tril()


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@workload("attention")
def causal_64_train(on):
    return Workload(causal, heads(on, 8, 16, 2048, 64, 4), train=True)


@workload("attention")
def causal_128_train(on):
    return Workload(causal, heads(on, 2, 32, 4096, 128, 8), train=True)


def real_tokens(on, batch, length):
    """Sequences from half of the length to all of it."""
    return torch.arange(length, device=on.device) < torch.linspace(0.5, 1, batch, device=on.device)[:, None] * length


@workload("attention")
def padded_causal_train(on):
    def fn(q, k, v, real):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v, causal_mask(q) & real[:, None, None, :])

    q, k, v = heads(on, 8, 16, 2048, 64, 4)
    return Workload(fn, (q, k, v, real_tokens(on, len(q), q.shape[2])), train=True)


@workload("attention")
def written_with_bias_train(on):
    def fn(q, k, v, bias):
        return (q * q.shape[-1] ** -0.5 @ k.mT + bias).softmax(-1) @ v

    q, k, v = heads(on, 32, 12, 512, 64)
    return Workload(fn, (q, k, v, on.randn(*q.shape[1:3], q.shape[2], grad=True)), train=True)


@workload("attention")
def written_with_softcap_train(on):
    def fn(q, k, v):
        scores = (q @ k.mT * q.shape[-1] ** -0.5 / 50).tanh() * 50
        return scores.masked_fill(~causal_mask(q), float("-inf")).softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    return Workload(fn, heads(on, 4, 8, 2048, 128), train=True)


def flex(on, tensors, keep, score=None):
    """On the CPU, torch refuses to differentiate it."""
    length, train = tensors[0].shape[2], on.device != "cpu"
    blocks = create_block_mask(keep, None, None, length, length, on.device)
    tensors = tuple(tensor.detach().requires_grad_(train) for tensor in tensors)
    return Workload(lambda q, k, v: flex_attention(q, k, v, score, blocks), tensors, train=train)


@workload("attention")
def flex_window_alibi_train(on):
    tensors, window = heads(on, 2, 8, 4096, 128), on.size(1024, small=8)
    slopes = 0.5 ** torch.linspace(1, 8, tensors[0].shape[1], device=on.device)
    return flex(
        on, tensors, lambda b, h, i, j: (j <= i) & (i - j < window), lambda s, b, h, i, j: s + slopes[h] * (j - i)
    )


@workload("attention")
def flex_documents_train(on):
    tensors = heads(on, 2, 8, 4096, 64)
    document = (torch.linspace(0, 0.999, tensors[0].shape[2], device=on.device) ** 2 * 6).long()
    return flex(on, tensors, lambda b, h, i, j: (j <= i) & (document[i] == document[j]))
