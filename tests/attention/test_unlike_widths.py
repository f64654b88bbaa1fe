"""Keys and values of unlike widths take turns in shared memory, in two layouts. ptxas can miscompile that."""

import re
import subprocess

import pytest
import torch
import triton
from torch.nn.attention.flex_attention import flex_attention

from tests.gpu_code import plan
from tests.products.checks import randn

# Batch, length and the two widths. A loop of one turn becomes straight code, as does the rest after the whole blocks.
SHAPES = [(512, 64, 32, 16), (512, 64, 64, 32), (256, 102, 64, 16), (2, 2342, 32, 16)]


def operands(device, batch, length, key_width, value_width):
    widths = key_width, key_width, value_width
    return [randn(device, batch, 1, length, width, dtype=torch.float16, grad=True) for width in widths]


def sums_of_one_register(binary, path):
    """A descriptor's two halves are added to in turn. The miscompiled code takes both from the same register."""
    path.write_bytes(binary.asm["cubin"])
    code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, path], text=True)
    low_halves, found = {}, []  # by the carry's predicate
    for op, result, rest in re.findall(r"\*/\s+(U[\w.]+) (UR\d+), (.*?) ?;", code):
        first, second, *others = *rest.split(", "), None
        if op == "UIADD3.X" and first != "URZ" and low_halves.get(others[1]) == first:
            found.append(rest)
        if op == "UIADD3" and first.startswith("UP"):
            low_halves[first] = second
        low_halves = {carry: source for carry, source in low_halves.items() if source != result}
    return found


@pytest.mark.parametrize("shape", SHAPES)
def test_a_descriptor_has_two_halves(shape, tmp_path):
    planned = plan(lambda *qkv: flex_attention(*qkv).sum(), *operands("cpu", *shape), backward=True)
    binaries = [binary for binary in planned.binaries().values() if "wgmma" in binary.asm["ptx"]]
    assert binaries and not any(sums_of_one_register(binary, tmp_path / "cubin") for binary in binaries)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_results_and_gradients(shape, device):
    args = operands(device, *shape)
    got = torch.compile(flex_attention, backend="fusegen")(*args)
    q, k, v = (arg.float() for arg in args)
    want, grad = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v, torch.randn_like(got)
    pairs = zip((got, *torch.autograd.grad(got, args, grad)), (want, *torch.autograd.grad(want, args, grad.float())))
    assert max((ours - theirs).float().norm() / theirs.float().norm() for ours, theirs in pairs) < 5e-3
