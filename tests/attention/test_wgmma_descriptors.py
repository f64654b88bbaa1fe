"""ptxas can miscompile operands of two layouts at one shared address, such as keys and values of unlike widths."""

import re
import subprocess

import pytest
import torch
import triton
from torch.nn.attention.flex_attention import flex_attention

from fusegen.runtime.triton.worker import _with_descriptors_in_halves
from tests.gpu_code import plan, with_tilings
from tests.products.checks import randn

# Batch, length and the two widths. A loop of one turn becomes straight code, as does the rest after the whole blocks.
SHAPES = [(512, 64, 32, 16), (512, 64, 64, 32), (256, 102, 64, 16), (2, 2342, 32, 16)]


def operands(device, batch, length, key_width, value_width):
    widths = key_width, key_width, value_width
    return [randn(device, batch, 1, length, width, dtype=torch.float16, grad=True) for width in widths]


def sums_of_one_register(code):
    """A descriptor's two halves are added to in turn. The miscompiled code takes both from the same register."""
    low_halves, found = {}, []  # by the carry's predicate
    for op, result, rest in re.findall(r"\*/\s+(U[\w.]+) (UR\d+), (.*?) ?;", code):
        first, second, *others = *rest.split(", "), None
        if op == "UIADD3.X" and first != "URZ" and low_halves.get(others[1]) == first:
            found.append(rest)
        if op == "UIADD3" and first.startswith("UP"):
            low_halves[first] = second
        low_halves = {carry: source for carry, source in low_halves.items() if source != result}
    return found


def descriptors_not_yet_set(code):
    """Or it takes them from registers that only later code sets, if any does."""
    known, found = set(), []  # the uniform registers that are set, and only from others that were
    for op, rest in re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]+) (.*?) ?;", code):
        if multiply := re.match(r"\w+, (R\d+, )?gdesc\[UR(\d+)", rest):  # a left operand in registers needs none
            first = int(multiply[2])
            if not known.issuperset(range(first + 2 * bool(multiply[1]), first + 4)):
                found.append(rest)
        elif re.match(r"(U?P\w, )?UR\d+,", rest):
            result, *sources = map(int, re.findall(r"UR(\d+)", rest))
            for half in range(2 if ".64" in op or ".WIDE" in op else 1):
                is_known = known.issuperset(source + half * (".64" in op) for source in sources)
                (known.add if is_known else known.discard)(result + half)
    return found


def assert_sound_descriptors(planned, path):
    cubins = [binary.asm["cubin"] for binary in planned.binaries().values() if "wgmma" in binary.asm["ptx"]]
    assert cubins
    for cubin in cubins:
        path.write_bytes(cubin)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, path], text=True)
        assert (sums_of_one_register(code), descriptors_not_yet_set(code)) == ([], [])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_descriptor_has_two_halves(shape, tmp_path):
    planned = plan(lambda *qkv: flex_attention(*qkv).sum(), *operands("cpu", *shape), backward=True)
    assert_sound_descriptors(planned, tmp_path / "cubin")


@pytest.fixture
def tall_tiles():
    with with_tilings(
        lambda tilings: [each for each in tilings if (each.row_block, each.warps) == (256, 8)] or tilings
    ):
        yield


def gated(a, b, c, d):
    return (a.T @ b).relu() * (c @ d)


TALL_SHAPES = (31, 65537), (31, 64), (65537, 31), (31, 64)


def test_left_operands_that_two_warp_groups_divide(tall_tiles, tmp_path):
    """Their addresses are computed in another way. Unaligned, they are not pipelined, and so take turns too."""
    args = [torch.empty(shape, dtype=torch.float16) for shape in TALL_SHAPES]
    assert_sound_descriptors(plan(gated, *args, products="generated"), tmp_path / "cubin")


@pytest.mark.gpu
def test_results_of_two_warp_groups(tall_tiles, device):
    args = [randn(device, *shape, dtype=torch.float16) for shape in TALL_SHAPES]
    got = torch.compile(gated, backend="fusegen", options={"products": "generated"})(*args)
    want = gated(*(arg.double() for arg in args))
    assert (got - want).norm() / want.norm() < 1e-3


def test_only_descriptors_are_rewritten():
    """A float64 sine calls a function, which numbers its registers afresh."""
    function = ".func reduce() {\nld.param.b64 %rd1, [x];\nadd.s64 %rd2, %rd1, 1;\n}\n"
    index = "and.b32 %r3, %r4, 16383;\ncvt.u64.u32 %rd4, %r3;\nadd.s64 %rd4, %rd4, 1;\n"
    kernel = f""".entry kernel() {{
        bfe.u32 %r1, %r2, 4, 14;
        cvt.u64.u32 %rd1, %r1;
        or.b64 %rd2, %rd1, {1 << 62};
        add.s64 %rd3, %rd1, {2 - (1 << 63)};
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r5,%r6,%r7,%r8}}, %rd2, %rd3, 0, 1, 1, 0, 0;
        {index}}}
    """
    rewritten = _with_descriptors_in_halves(function + kernel + function)
    assert rewritten.count(function) == rewritten.count("{low, high}") == 2 and index in rewritten


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_results_and_gradients(shape, device):
    args = operands(device, *shape)
    got = torch.compile(flex_attention, backend="fusegen")(*args)
    q, k, v = (arg.float() for arg in args)
    want, grad = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v, torch.randn_like(got)
    pairs = zip((got, *torch.autograd.grad(got, args, grad)), (want, *torch.autograd.grad(want, args, grad.float())))
    assert max((ours - theirs).float().norm() / theirs.float().norm() for ours, theirs in pairs) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("shape", SHAPES[:3])
def test_keys_and_values_that_are_converted_first(shape, dtype, device):
    def fn(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k.to(q.dtype), v.to(q.dtype))

    q, k, v = (arg.detach() for arg in operands(device, *shape))
    q, k, v = q[:, :, :64], k.to(dtype), v.to(dtype)
    got, want = torch.compile(fn, backend="fusegen", options={"attention": "generated"})(q, k, v), fn(q.float(), k, v)
    assert (got - want).norm() / want.norm() < 1e-3
