"""Products whose inner axis is split, and the loops after them that add up the chunks."""

import pytest
import torch
import torch.nn.functional as F

from tests.gpu_code import plan
from tests.products.checks import BF16, assert_accurate, randn

FORCED = {"products": "generated", "target": "sm_90"}


def is_added_up_by_readers(report):
    split = [index for index, kernel in enumerate(report.kernels) if "chunk_k" in kernel.source]
    readers = report.kernels[split[0] + 1 :] if len(split) == 1 else []
    return readers and not any("mm" in kernel.ops for kernel in readers)


def unpacked(w):
    return torch.stack((w & 15, w >> 4), -1).flatten(1).to(BF16) - 8


def normed(x, w, residual):
    return (total := F.linear(x, w) + residual), F.rms_norm(total, total.shape[-1:])


# Each needs whole rows, which are wider than a tile, so no epilogue can take it in.
READERS = {
    "a norm": normed,
    "two loops": lambda x, w, other: ((y := F.linear(x, w)).softmax(-1), y.t().contiguous() * other.t()),
    "after a bias": lambda x, w, other: F.linear(x, w, other[0]).softmax(-1),
    "two products": lambda x, w, other: (F.linear(x, w) * F.linear(x, w.flip(0))).sin().cumsum(-1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("inner", [4096, 4400])
@pytest.mark.parametrize("fn", READERS.values(), ids=READERS)
def test_readers_add_up_the_chunks(fn, inner, dynamic, device):
    x, w, other = randn(device, 5, inner) / inner**0.5, randn(device, 272, inner), randn(device, 5, 272)
    for tensor in (x, other) if dynamic else ():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    assert is_added_up_by_readers(assert_accurate(fn, x, w, other, **FORCED))


@pytest.mark.quick
def test_packed_weights_are_split_for_a_norm(device):
    x, w = randn(device, 5, 4096) / 256, torch.randint(256, (272, 2048), device=device, dtype=torch.uint8)

    def fn(x, w, residual):
        return normed(x, unpacked(w).to(x.dtype), residual)

    assert is_added_up_by_readers(assert_accurate(fn, x, w, randn(device, 5, 272), check=True, **FORCED))


def test_an_epilogue_does_not_move_past_a_write_to_what_it_reads(device):
    def fn(x, w, bias):
        y = F.linear(x, w, bias)
        return (y * bias.mul_(y.float().square().mean().sqrt())).softmax(-1)

    x, w, bias = (randn(device, *shape, dtype=torch.float32) / 8 for shape in ((5, 2048), (272, 2048), (272,)))
    torch.testing.assert_close(torch.compile(fn, backend="fusegen", options=FORCED)(x, w, bias.clone()), fn(x, w, bias))


def test_a_few_rows_and_their_norm_take_two_launches():
    x, w, residual = (torch.empty(shape, dtype=BF16) for shape in ((24, 6144), (1536, 6144), (24, 1536)))
    product, norm = plan(normed, x, w, residual, cuda_graphs=True).launches
    assert product.nests[0].batch.extent > 1 and product.parts[0].programs >= 128 and norm.nests[0].combines


@pytest.mark.quick
def test_the_loops_that_serve_attention_are_no_products():
    def fn(x, w, mask):
        q = F.linear(x, w).view(2, 64, 2, 64).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q, mask[:, None, None])

    x, w = (torch.empty(shape, dtype=BF16) for shape in ((2, 64, 128), (128, 128)))
    launches = plan(fn, x, w, torch.ones(2, 64, dtype=torch.bool)).launches
    assert [bool(launch.nests[0].walks) for launch in launches][-2:] == [False, True]
