"""Products of few rows with quantised weights, which must never be unpacked into memory."""

import re

import pytest
import torch
import torch.nn.functional as F

from fusegen.ir.program import Call
from tests.gpu_code import plan
from tests.products.checks import BF16, assert_accurate, randn, strategies

GROUP = 32
TILED = {"target": "tiny", "products": "generated"}
AS_ON_A_GPU = {"target": "auto" if torch.cuda.is_available() else "sm_90", "products": "generated"}
WORDS = "tl.pointer_type(tl.int16)"
NF4 = [
    -1,
    -0.6962,
    -0.5251,
    -0.3949,
    -0.2844,
    -0.1848,
    -0.0911,
    0,
    0.0796,
    0.1609,
    0.2461,
    0.3379,
    0.4407,
    0.5626,
    0.723,
    1,
]


def grouped(values, scale):
    return (values.unflatten(1, (-1, GROUP)) * scale[..., None]).flatten(1)


def nibbles(w):
    return torch.stack((w & 15, w >> 4), -1).flatten(1)


def fields(w, bits):
    shifts = torch.arange(0, 8 * w.element_size(), bits, device=w.device, dtype=w.dtype)
    return (w[..., None] >> shifts & 2**bits - 1).flatten(1)


def scaled_apart(w, scale, table):
    """As torchao spells it."""
    halves = [
        table[half.long()].view(-1, GROUP // 2) * scale.view(-1, 1) for half in (w.flatten() >> 4, w.flatten() & 15)
    ]
    return torch.stack(halves, -1).view(len(w), -1)


# By name: the stored type, the weights in each element, and the unpacking.
FORMATS = {
    "int8": (torch.int8, 1, lambda w, scale, _: w.to(scale.dtype) * scale[:, :1]),
    "uint8_groups": (torch.uint8, 1, lambda w, scale, _: grouped((w.int() - 128).to(scale.dtype), scale)),
    "fp8_groups": (torch.float8_e4m3fn, 1, lambda w, scale, _: grouped(w.to(scale.dtype), scale)),
    "int4": (torch.uint8, 2, lambda w, scale, _: grouped(nibbles(w).to(scale.dtype) - 8, scale)),
    "signed_int4": (torch.int8, 2, lambda w, s, _: grouped(torch.stack((w << 4 >> 4, w >> 4), -1).flatten(1) * 1, s)),
    "int4_in_words": (torch.int32, 8, lambda w, scale, _: grouped((fields(w, 4) - 8).to(scale.dtype), scale)),
    "int2": (torch.uint8, 4, lambda w, scale, _: grouped(fields(w, 2).to(scale.dtype) - 1.5, scale)),
    "nf4_scaled_apart": (torch.uint8, 2, scaled_apart),
    "nf4": (torch.uint8, 2, lambda w, scale, table: grouped(table[nibbles(w).long()], scale)),
}


def layer(name, device, rows, width, out, dtype=BF16):
    stored, packing, unpack = FORMATS[name]
    w = torch.randint(256, (out, width // packing * stored.itemsize), dtype=torch.uint8, device=device).view(stored)
    w = torch.randn(w.shape, device=device).to(stored) if stored.is_floating_point else w
    args = randn(device, rows, width, dtype=dtype), w, randn(device, out, width // GROUP, dtype=dtype) / 16
    return lambda x, *w: F.silu(F.linear(x, unpack(*w))), (*args, torch.tensor(NF4, dtype=dtype, device=device))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", FORMATS)
def test_results(name, rows, device):
    fn, args = layer(name, device, rows, 160, 40)
    assert_accurate(fn, *args, target="tiny", products="generated")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width", "out"), [(1, 4096, 1000), (1, 1376, 4096), (16, 4096, 1024), (40, 1376, 3000)]
)
@pytest.mark.parametrize("name", FORMATS)
def test_results_at_full_size(name, rows, width, out):
    fn, args = layer(name, "cuda", rows, width, out, torch.float16 if width % 512 else BF16)
    assert_accurate(fn, *args, products="generated")


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["int8", "int4", "signed_int4", "int4_in_words", "nf4"])
def test_each_weight_is_rounded_as_in_eager(name, dtype, device):
    """A one-hot vector picks one column of the weights."""
    _, (x, *w) = layer(name, device, 1, 64, 24, dtype)
    compiled = torch.compile(
        lambda x, *w: F.linear(x, FORMATS[name][2](*w)), backend="fusegen", options={"target": "tiny"}
    )
    for column in (0, 1, 6, 63):
        assert torch.equal(
            compiled(F.one_hot(torch.tensor([column]), 64).to(x), *w)[0], FORMATS[name][2](*w)[:, column]
        )


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["int8", "uint8_groups", "int4"])
def test_weights_that_are_scaled_in_pairs_are_eagers(name, dtype, rows):
    _, (_, w, scale, table) = layer(name, "cuda", rows, 2048, 4096, dtype)
    scale[:4] = torch.tensor([0, -0.0, torch.finfo(dtype).tiny / 8, -100], device="cuda")[:, None]
    compiled = torch.compile(
        lambda x, *w: F.linear(x, FORMATS[name][2](*w)), backend="fusegen", options={"products": "generated"}
    )
    for first in (0, 1, 2, 3, 1029):
        columns = first + 5 * torch.arange(rows, device="cuda")
        got = compiled(F.one_hot(columns, 2048).to(dtype), w, scale, table)
        assert torch.equal(got, FORMATS[name][2](w, scale, table)[:, columns].T)


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_packed(name, rows):
    fn, args = layer(name, "cpu", rows, 2048, 3072)
    result = plan(fn, *args)
    operations = result.graphs[0].schedule.program.operations
    assert not any(isinstance(operation, Call) for operation in operations)
    assert all(buffer.numel < 2048 * 3072 / 4 for operation in operations for buffer in operation.writes)
    ptx = "".join(binary.asm["ptx"] for binary in result.binaries().values())
    assert not re.search(r"cvt\.rn\.\w+\.[su](8|16|32)|assertfail", ptx)


@pytest.mark.parametrize("name", ["uint8_groups", "int4"])
def test_narrow_weights_in_a_loop_over_columns(name, device):
    """The rows' operand is loaded ahead of that loop, where the weights' scales cannot be."""
    fn, args = layer(name, device, 70, 64, 600)
    report = assert_accurate(lambda *args: fn(*args).float().logsumexp(-1), *args, **TILED)
    assert "product with a looped reduction" in strategies(report)


def source_of(report):
    return "".join(kernel.source for kernel in report.kernels)


@pytest.mark.parametrize("width", [128, 544, 4128])
@pytest.mark.parametrize("name", ["int8", "uint8_groups", "int4", "int2"])
def test_words_and_repeated_scales(name, width, device):
    """In one step, in several with a ragged end, and in chunks."""
    fn, args = layer(name, device, 16, width, 40)
    source = source_of(assert_accurate(fn, *args, **AS_ON_A_GPU))
    assert (WORDS in source, "fg.repeat" in source) == (name != "int2", name != "int8")


@pytest.mark.parametrize(("start", "gap"), [(1, 0), (2, 2), (0, 1)])
def test_weights_at_odd_addresses(start, gap, device):
    fn, (x, w, *rest) = layer("int4", device, 16, 256, 48)
    moved = w.new_empty(start + 48 * (128 + gap))[start:].view(48, -1)[:, :128].copy_(w)
    assert (WORDS in source_of(assert_accurate(fn, x, moved, *rest, **AS_ON_A_GPU))) == (gap % 2 == 0)


def test_an_operand_is_staged_once_for_each_of_its_versions(device):
    def fn(x, up, gate, scale, table):
        first, second = (product(x, w, scale, table) for w in (up, gate))
        return first, second, product(x.mul_(3), up, scale, table)

    product, (x, up, *rest) = layer("int4", device, 16, 256, 48)
    args, changed = (up, up.flip(0), *rest), x.clone()
    got = torch.compile(fn, backend="fusegen", options=AS_ON_A_GPU)(changed, *args)
    torch.testing.assert_close((got, changed), (fn(x, *args), x))
    torch._dynamo.reset()
    launches = plan(fn, *(arg.cpu() for arg in (x, *args)), products="generated").launches
    assert sum(buffer.numel for each in launches for buffer in each.writes if buffer.label == "fields") == 2 * x.numel()


def test_no_word_reaches_past_the_last_byte(device):
    fn, (x, w, *rest) = layer("int8", device, 16, 128, 48)
    gapped = w.new_empty_strided(w.shape, (256, 2)).copy_(w)
    assert WORDS not in source_of(assert_accurate(fn, x, gapped, *rest, **AS_ON_A_GPU))


def test_the_kernels_compile_for_amd():
    fn, args = layer("nf4", "cpu", 1, 2048, 512)
    assert plan(fn, *args, target="gfx942").binaries()


def test_the_chosen_experts_are_read_in_place(device):
    def experts(x, router, up, down):
        share, chosen = F.linear(x, router).softmax(-1).topk(2)
        hidden = F.silu(torch.einsum("ti,teoi->teo", x, up[chosen]))
        return (torch.einsum("teo,teio->tei", hidden, down[chosen]) * share[..., None]).sum(1)

    args = [randn(device, *shape, dtype=torch.float32) / 4 for shape in ((3, 32), (8, 32), (8, 48, 32), (8, 32, 48))]
    assert_accurate(experts, *args, target="tiny")
    torch._dynamo.reset()
    operations = plan(experts, *(arg.cpu() for arg in args)).graphs[0].schedule.program.operations
    assert all(buffer.numel < 48 * 32 for operation in operations for buffer in operation.writes)
