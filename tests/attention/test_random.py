"""Random masks, score functions and shapes, in each spelling of attention, against float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.products.checks import BF16, assert_accurate, randn, strategies

# Each is a function of the batch, head, row and column, and of what it captures.
MASKS = [
    lambda b, h, i, j, c: j <= i + c["shift"],
    lambda b, h, i, j, c: i - j < c["window"],
    lambda b, h, i, j, c: (i - j).abs() < c["window"] + h,
    lambda b, h, i, j, c: j < c["lengths"][b],
    lambda b, h, i, j, c: j >= c["lengths"][b] // 2,
    lambda b, h, i, j, c: i < c["lengths"][b],
    lambda b, h, i, j, c: c["documents"][i] == c["documents"][j],
    lambda b, h, i, j, c: (j <= i) | (j < c["window"]),
    lambda b, h, i, j, c: (i + j) % 3 != 0,
    lambda b, h, i, j, c: c["table"][i, j],
]
SCORES = [
    lambda s, b, h, i, j, slopes, bias: s,
    lambda s, b, h, i, j, slopes, bias: s + slopes[h] * (j - i) / 16,
    lambda s, b, h, i, j, slopes, bias: (s / 2).tanh() * 2,
    lambda s, b, h, i, j, slopes, bias: s + bias[h, i, j],
    lambda s, b, h, i, j, slopes, bias: s * slopes[h] + bias[0, 0, (i - j).abs() % 7],
    lambda s, b, h, i, j, slopes, bias: torch.where(s > 0, s, s * 0.5),
]


class Case:
    def __init__(self, seed, device):
        rng = random.Random(seed)
        self.spelling, dtype = ("flex", "scaled", "written")[seed % 3], rng.choice([BF16, BF16, torch.float32])
        batch, self.groups, kv_heads = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([1, 2])
        rows, cols = (rng.choice([16, 23, 48, 70]) for _ in range(2))
        width, heads, longest = rng.choice([16, 24, 40]), kv_heads * self.groups, max(rows, cols)
        self.captured = {
            "shift": rng.choice([0, 5]),
            "window": rng.choice([3, 40]),
            "lengths": torch.randint(1, longest + 1, (batch,), device=device),
            "documents": torch.randint(3, (longest,), device=device).sort().values,
            "table": torch.rand(rows, cols, device=device) < 0.8,
        }
        self.masks = rng.sample(MASKS, rng.choice([1, 1, 2, 3]))
        self.score = rng.choice(SCORES[:1] if self.spelling == "scaled" and seed % 2 else SCORES)
        q = randn(device, batch, rows, heads, width, dtype=dtype).transpose(1, 2)
        k, v = (randn(device, batch, kv_heads, cols, n, dtype=dtype) for n in (width, rng.choice([width, 16])))
        learnt = randn(device, heads, dtype=dtype), randn(device, heads, rows, cols, dtype=dtype)
        self.args = [tensor.requires_grad_() for tensor in (q, k, v, *learnt)]
        self.blocks = create_block_mask(lambda b, h, i, j: self.keeps(b, h, i, j), batch, heads, rows, cols, device)
        self.settings = {"target": rng.choice(["tiny", "auto"]), "dynamic": seed % 5 == 4 or None}

    def keeps(self, b, h, i, j):
        kept = j >= 0
        for mask in self.masks:
            kept = kept & mask(b, h, i, j, self.captured)
        return kept | (j == 0) if self.spelling == "written" else kept  # an empty row's softmax is NaN

    def _grid(self, q, k):
        sizes = (*q.shape[:3], k.shape[2])
        return [torch.arange(n, device=q.device).view(-1, *[1] * (3 - dim)) for dim, n in enumerate(sizes)]

    def _used(self, result, *learnt):
        return result + 0 * sum(tensor.sum() for tensor in learnt)

    def scaled(self, q, k, v, *learnt):
        grid = self._grid(q, k)
        mask = self.keeps(*grid)
        if self.score is not SCORES[0]:
            mask = torch.where(mask, self.score(grid[-1] % 3 - 1.0, *grid, *learnt).to(q.dtype), -math.inf)
        mask = mask.expand(*q.shape[:3], k.shape[2])
        return self._used(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True), *learnt)

    def written(self, q, k, v, *learnt, is_safe=False):
        k, v = (tensor.repeat_interleave(self.groups, 1) for tensor in (k, v))
        grid, scores = self._grid(q, k), q @ k.mT * q.shape[-1] ** -0.5
        scores = self.score(scores, *grid, *learnt).to(q.dtype).masked_fill(~self.keeps(*grid), -math.inf)
        return self._used((torch._safe_softmax(scores, -1) if is_safe else scores.softmax(-1)) @ v, *learnt)

    def flex(self, q, k, v, *learnt):
        if not torch.compiler.is_compiling():  # eager has no gradient for it on the CPU
            return (
                torch.empty_like(q[..., :1].expand(*q.shape[:3], v.shape[3]))
                .copy_(self.written(q, k, v, *learnt, is_safe=True))
                .contiguous()
            )
        result = flex_attention(q, k, v, lambda *args: self.score(*args, *learnt), self.blocks, enable_gqa=True)
        return self._used(result, *learnt).contiguous()


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), *range(1, 36)])
def test_it_is_as_accurate_as_eager(seed, device):
    case = Case(seed, device)
    # The factor of the models' tests. As in flash attention, the backward pass starts from the rounded result.
    report = assert_accurate(getattr(case, case.spelling), *case.args, times=4, attention="generated", **case.settings)
    assert "attention" in strategies(report)
