"""The first walk masks a gradient's scores only once, so what is not finite beneath a mask is left to the second."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.attention.test_masked_keys import FORCED, TOLERANCE, N, dense, grid, heads, spoilt, with_gradients
from tests.gpu_code import plan
from tests.products.checks import randn


@pytest.mark.parametrize(
    ("change", "is_masked_again"),
    [(None, False), (lambda score, b, h, i, j: score + (j - i), False), (lambda s, b, h, i, j: s / (i - j + 1), True)],
    ids=["plain", "added", "divided"],
)
def test_only_a_slope_that_varies_is_masked_again(change, is_masked_again):
    """Or finite inputs would take the second walk."""
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 512, 512, "cpu")
    args = heads("cpu", 512, 512, grad=True)
    planned = plan(lambda *qkv: flex_attention(*qkv, change, blocks).sum(), *args, backward=True, attention="generated")
    edges = re.findall(r"for edge in.*?if fold", "".join(planned.graphs[1].generated.files.values()), re.S)
    assert [bool(re.search(r"tl\.where\(\w+, [^\n]*exp2", loop)) for loop in edges] == [is_masked_again] * 2


def test_a_score_function_whose_slope_is_infinite_beneath_the_mask(device):
    """All inputs are finite. The divisor is zero just above the diagonal."""
    args, (i, j) = heads(device, batch=1, grad=True), grid(device)
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, N, N, device, BLOCK_SIZE=16)
    compiled = torch.compile(flex_attention, backend="fusegen", options=FORCED)
    got = compiled(*args, lambda score, b, h, i, j: score / (i - j + 1), blocks)
    want = dense(*args, j <= i, lambda scores: scores / (i - j + 1).clamp(min=1))
    torch.testing.assert_close(with_gradients(got, args), with_gradients(want, args), **TOLERANCE)


def test_rows_with_no_keys_ignore_their_own_gradient(device):
    args, (i, j) = heads(device, batch=1, grad=True), grid(device)
    is_real = i % 7 != 3
    mask = is_real & (j % 5 != 2)
    got = torch.compile(F.scaled_dot_product_attention, backend="fusegen", options=FORCED)(*args, mask)
    grad = torch.randn_like(got)
    want = torch.autograd.grad(dense(*args, mask), args, grad)
    torch.testing.assert_close(torch.autograd.grad(got, args, grad.where(is_real, math.inf)), want, **TOLERANCE)


def test_captured_tensors_beside_unwritten_values(device):
    """One gradient is summed over the batch, and the other along the rows."""
    (q, k, v), is_real = heads(device), grid(device)[1] % 5 != 2
    leaves = bias, gain = [randn(device, *shape, dtype=torch.float32, grad=True) for shape in ((N, N), (N,))]
    blocks = create_block_mask(lambda b, h, i, j: is_real[j], None, None, N, N, device, BLOCK_SIZE=16)
    compiled, unwritten = torch.compile(flex_attention, backend="fusegen", options=FORCED), spoilt(v, is_real, math.nan)
    got = compiled(q, k, unwritten.detach(), lambda score, b, h, i, j: score * gain[j] + bias[i, j], blocks)
    want = dense(q, k, v, is_real, lambda scores: scores * gain + bias)
    torch.testing.assert_close(with_gradients(got, leaves), with_gradients(want, leaves), **TOLERANCE)
