"""Complex arithmetic between real tensors is generated, and the rest keeps working through ATen."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import view_as_complex, view_as_real
from torch.utils.checkpoint import checkpoint

import fusegen
from tests.compare import assert_matches_eager, assert_same, observe
from tests.gpu_code import plan
from tests.lowering.checks import assert_generated


def rope(x, turns):
    pairs = view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return view_as_real(pairs * turns.view(1, x.shape[1], 1, -1)).flatten(3).type_as(x)


def complex_randn(*shape, device):
    return torch.randn(shape, dtype=torch.complex64, device=device)


TURNS = {
    "sliced": lambda table, angles, positions: table[2 : 2 + len(positions)],
    "indexed": lambda table, angles, positions: table[positions],
    "conjugated": lambda table, angles, positions: table.conj()[positions],
    "polar": lambda table, angles, positions: torch.polar(torch.ones_like(angles), angles),
    "complex": lambda table, angles, positions: torch.complex(angles, 1 - angles),
}
# Small kernels that store the turns: those gathered for the backward pass, and sines, which each head would repeat.
TABLES = {"indexed": 1, "conjugated": 1, "polar": 2}


@pytest.mark.parametrize(
    ("name", "dtype", "dynamic"),
    [*((name, torch.bfloat16, False) for name in TURNS), ("sliced", torch.float32, True)],
)
def test_rope_is_one_kernel_each_way(name, dtype, dynamic, device):
    x = torch.randn(2, 5, 3, 8, dtype=dtype, device=device, requires_grad=True)
    sources = complex_randn(9, 4, device=device), torch.randn(5, 4, device=device), torch.randperm(5, device=device)
    kernels = 2 + TABLES.get(name, 0)
    assert_generated(lambda x, *rest: rope(x, TURNS[name](*rest)), x, *sources, kernels=kernels, dynamic=dynamic)


def test_rope_of_queries_and_keys_on_a_gpu():
    q, k = (torch.empty(4, 512, heads, 128, dtype=torch.bfloat16) for heads in (32, 8))
    table = torch.empty(2048, 64, dtype=torch.complex64)
    planned = plan(lambda q, k, table: (rope(q, table[:512]), rope(k, table[:512])), q, k, table)
    assert 1 <= len(planned.launches) == len(planned.binaries()) <= 2
    assert planned.moved_bytes < 1.1 * 2 * (q.nbytes + k.nbytes)


GENERATED = {
    "sums": lambda z, w, x: view_as_real(torch.add(-z, w, alpha=2) - x + (1 - 2j)),
    "real factors": lambda z, w, x: view_as_real(x * z * 0.5 + x.bfloat16().detach() * w),
    "parts": lambda z, w, x: (z * w.conj()).real * (z * z).imag,
    "transposed": lambda z, w, x: view_as_real(z.t() * w[:, None]),
    "reshaped": lambda z, w, x: view_as_real((z.t() * 2).reshape(2, -1)),
    "moved": lambda z, w, x: view_as_real(torch.cat([z[1:], w.expand(2, -1)]).sum(0) * z[0]),
    "broadcast": lambda z, w, x: view_as_real(torch.complex(x[:, :1], x[0]) * z),
    "polar": lambda z, w, x: view_as_real(torch.polar(x.abs(), x[0])[torch.arange(3, device=x.device) // 2] * z),
    "widened": lambda z, w, x: view_as_real(z.to(torch.complex128) * w).float(),
}


@pytest.mark.parametrize("name", GENERATED)
def test_values_and_gradients(name, device):
    def fn(z, w, x):
        return GENERATED[name](view_as_complex(z), view_as_complex(w), x) + 0 * (z.sum() + w.sum() + x.sum())

    assert_generated(fn, *(torch.randn(s, device=device, requires_grad=True) for s in ((3, 4, 2), (4, 2), (3, 4))))


def test_special_values(device):
    values = torch.tensor([*itertools.product([0.0, -2.0, math.inf, math.nan], repeat=2)], device=device)
    z = view_as_complex(values)
    assert_generated(lambda z, w, x: [view_as_real(r) for r in (z * w, z * x, z + w, z - x)], z, z[:, None], z.real)


def test_an_input_with_the_conjugate_bit(device):
    def fn(z, w):
        return view_as_real(z * w), view_as_real(z.conj() * w)

    z, w = complex_randn(3, 4, device=device).conj(), complex_randn(4, device=device)
    report = fusegen.explain(fn, fullgraph=True)(z, w)
    torch.testing.assert_close(report.result, fn(z, w))
    assert not report.fallbacks


def returned_with_its_view(z, w):
    product = z * w
    return product, view_as_real(product), view_as_real(product * w)


def two_views(z, w):
    product = z * w
    return view_as_real(product), view_as_real(product.t())


def both_parts(z, w):
    product = z.t() * w[:, None]
    return product.real, product.imag


def overwritten(z, w):
    before = view_as_real(z * w) + 1
    z.mul_(w)
    return before, view_as_real(z * w)


OTHERS = {
    "returned with its view": returned_with_its_view,
    "two views": two_views,
    "both parts": both_parts,
    "overwritten": overwritten,
    "view of an input": lambda z, w: (view_as_real(z[1:]), view_as_real(z.clone())),
    "slice of a result": lambda z, w: view_as_real((z * w)[1:, ::2]),
    "negative bit": lambda z, w: (z * w).conj().imag * 2,
    "around a transform": lambda z, w: view_as_real(torch.fft.fft(z * w) * w),
    "after a solver": lambda z, w: view_as_real(torch.linalg.solve(z[:, :3], z[:, 1:], left=False) * w[1:]),
    "no rule": lambda z, w: (z / w).abs() + (z * w).real,
    "complex number": lambda z, w: view_as_real(z * 2j + z.real * 1j),
    "no dimensions": lambda z, w: view_as_real((z * w).sum() * w[0]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_layouts_and_aliasing_are_eagers(name, device):
    z, w = complex_randn(3, 4, device=device), complex_randn(4, device=device)
    assert_matches_eager(OTHERS[name], lambda: (z.clone(), w.clone()))


def test_the_gradient_of_a_complex_parameter(device):
    def loss(x, turns):
        return rope(x, turns).square().mean()

    args = torch.randn(2, 5, 3, 8, device=device).requires_grad_(), complex_randn(5, 4, device=device).requires_grad_()
    assert_same(observe(torch.compile(loss, backend="fusegen", fullgraph=True), args), observe(loss, args))


TRAINED = {
    "complex number": lambda x, turns: view_as_real(view_as_complex(x.unflatten(-1, (4, 2))) * 2j * turns[:, None]),
    "checkpointed": lambda x, turns: checkpoint(rope, x, turns, use_reentrant=False),
    "attention": lambda x, turns: F.scaled_dot_product_attention(*[rope(x, turns).transpose(1, 2)] * 3, is_causal=True),
    "turns overwritten": lambda x, turns: (rope(x, turns * 2), turns.mul_(1j))[0],
}


@pytest.mark.parametrize("name", TRAINED)
def test_gradients_in_other_surroundings(name, device):
    x, turns = torch.randn(2, 5, 3, 8, device=device, requires_grad=True), complex_randn(5, 4, device=device)
    assert_matches_eager(lambda *args: TRAINED[name](*args).square().mean(), lambda: (x, turns.clone()))
