"""Checkpointing, autocast, inference mode, deterministic algorithms, flex_attention and mixed devices."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusegen
from tests.compare import assert_matches_eager, assert_no_fallbacks


def saved_bytes(fn, *args):
    sizes = {}

    def pack(tensor):
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        fn(*args)
    return sum(sizes.values())


@pytest.mark.parametrize("eager_random", [False, True])
def test_checkpointed_dropout_repeats_its_mask(eager_random, device):
    def fn(x, w):
        for _ in range(2):
            x = checkpoint(lambda x: F.dropout(x @ w, 0.25), x, use_reentrant=False)
        return x

    compiled = torch.compile(fn, backend="fusegen", fullgraph=True, options={"eager_random": eager_random})
    x, w = torch.ones(64, 32, device=device, requires_grad=True), torch.eye(32, device=device, requires_grad=True)
    results = []
    for _ in range(2):
        results.append(compiled(x, w))
        grad_x, grad_w = torch.autograd.grad(results[-1].sum(), (x, w))
        torch.testing.assert_close(grad_x, results[-1])
        torch.testing.assert_close(grad_w.diagonal(), 2 * results[-1].sum(0))
        assert abs((results[-1] != 0).float().mean() - 0.75**2) < 0.05  # the two masks are independent
    assert not torch.equal(*results)


@pytest.mark.parametrize("read", [torch.cos, lambda b: b.T @ b], ids=["pointwise", "product"])
@pytest.mark.parametrize("is_also_outside", [False, True])
def test_a_checkpoint_is_not_rerun_on_an_overwritten_input(read, is_also_outside, device):
    def fn(x, b):
        inside = checkpoint(lambda x, b: x + read(b) if is_also_outside else x * read(b), x, b, use_reentrant=False)
        result = inside + x * read(b) if is_also_outside else inside
        b.add_(1)
        return result

    x, b = torch.randn(8, 8, device=device, requires_grad=True), torch.randn(8, 8, device=device)
    want = read(b) + int(is_also_outside)
    torch.compile(fn, backend="fusegen")(x, b).sum().backward()
    torch.testing.assert_close(x.grad, want)


def test_checkpointing_saves_memory(device):
    def block(x, w):
        return (F.dropout((x @ w).tanh(), 0.1) @ w).sigmoid() @ w

    def keep_products(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(keep_products)

    x, w = torch.randn(256, 8, device=device, requires_grad=True), torch.randn(8, 8, device=device, requires_grad=True)
    whole, selective, plain = (
        saved_bytes(torch.compile(fn, backend="fusegen", fullgraph=True), x, w) // x.nbytes
        for fn in (
            lambda x, w: checkpoint(block, x, w, use_reentrant=False),
            lambda x, w: checkpoint(block, x, w, use_reentrant=False, context_fn=contexts),
            block,
        )
    )
    assert whole == 1 and selective == 3 and plain >= 3


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside, device):
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 8)).to(device)
    x, labels = torch.randn(6, 16, device=device), torch.arange(6, device=device)

    def forward(x):
        logits = model(x)
        return logits, F.cross_entropy(logits, labels)

    def run(wrap):
        cast = torch.autocast(device, torch.bfloat16)
        logits, loss = (wrap(cast(forward)) if inside else cast(wrap(forward)))(x)
        gradients = torch.autograd.grad(loss, model.parameters())
        assert {gradient.dtype for gradient in gradients} == {torch.float32}
        return logits, loss, torch.cat([gradient.flatten() for gradient in gradients])

    for got, want in zip(run(lambda fn: torch.compile(fn, backend="fusegen")), run(lambda fn: fn), strict=True):
        assert got.dtype == want.dtype
        assert (got - want).norm() <= torch.finfo(torch.bfloat16).eps * want.norm()


def test_inference_mode(device):
    weight = torch.randn(4, 4, device=device, requires_grad=True)

    def fn(x, cache):
        cache[1][:2] = (x @ weight).softmax(-1)
        return cache.sum(0), cache[1]

    with torch.inference_mode():
        assert_matches_eager(fn, lambda: (torch.ones(2, 4, device=device), torch.zeros(3, 5, 4, device=device)))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


SCATTERS = {
    "index_add": lambda base, index, rows: base.index_add(0, index, rows),
    "index_put": lambda base, index, rows: base.index_put((index,), rows, accumulate=True),
    "scatter_add": lambda base, index, rows: base.scatter_add(0, index[:, None].expand_as(rows), rows),
    "overwrite": lambda base, index, rows: base.index_put((index,), rows),
    "embedding": lambda base, index, rows: torch.ops.aten.embedding_dense_backward(rows, index, 4, -1, False),
}


def assert_as_accurate_as_eager(compiled, fn, args):
    exact = fn(*(arg.double() if arg.is_floating_point() else arg for arg in args))
    assert (compiled(*args) - exact).norm() <= 2 * (fn(*args) - exact).norm()


@pytest.mark.parametrize("name", SCATTERS)
def test_deterministic_algorithms(name, deterministic, device):
    fn = SCATTERS[name]
    args = torch.randn(4, 8, device=device), torch.randint(4, (2000,), device=device), torch.randn(2000, 8).to(device)
    assert not any("atomic" in kernel.source for kernel in fusegen.explain(fn)(*args).kernels)
    compiled = torch.compile(fn, backend="fusegen")
    assert all(torch.equal(compiled(*args), compiled(*args)) for _ in range(3))
    assert_as_accurate_as_eager(compiled, fn, args)


def test_deterministic_algorithms_turned_on_after_compiling(device, request):
    fn = SCATTERS["index_add"]
    args = torch.randn(4, 8, device=device), torch.randint(4, (2000,), device=device), torch.randn(2000, 8).to(device)
    compiled = torch.compile(fn, backend="fusegen")
    compiled(*args)
    request.getfixturevalue("deterministic")
    sorted_first = torch.compile(lambda *args: fn(*args), backend="fusegen")
    assert torch.equal(compiled(*args), sorted_first(*args))
    assert_as_accurate_as_eager(compiled, fn, args)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.gpu)])  # it has no CPU backward
def test_flex_attention(grad, device):
    slopes = torch.tensor([0.1, 0.3], device=device)
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 24, 24, device=device)

    def fn(q, k, v):
        out = flex_attention(q * 2, k, v, lambda s, b, h, i, j: s.tanh() + slopes[h] * (j - i), block_mask=mask) + 1
        return out.square().mean() if grad else out

    def make():
        torch.manual_seed(0)
        return [torch.randn(1, 2, 24, 16, device=device, requires_grad=grad) for _ in range(3)]

    assert_matches_eager(fn, make)


def both_devices(on_cpu, on_gpu, scale):
    return (on_cpu * 2).cuda() + on_gpu * scale, (on_gpu + 1).cpu() * on_cpu, on_cpu.sum() * on_gpu


def index_from_the_cpu(on_cpu, on_gpu, scale):
    return on_gpu[on_cpu.argmax(1)] + 1


def writes_across(on_cpu, on_gpu, scale):
    scale.add_(1)
    on_cpu.copy_(on_gpu * scale)
    on_gpu[0] = on_cpu[1] + 1


def mixed(grad=False):
    values = torch.arange(16.0).view(4, 4)
    return values.clone().requires_grad_(grad), values.t().cuda().requires_grad_(grad), torch.tensor(3.0)


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [both_devices, index_from_the_cpu, writes_across])
def test_mixed_devices(fn):
    assert_matches_eager(fn, mixed)


@pytest.mark.gpu
def test_gradients_across_devices():
    assert_matches_eager(lambda *args: sum(part.sum().cpu() for part in both_devices(*args)), lambda: mixed(True))


@pytest.mark.gpu
def test_a_transfer_is_no_fallback():
    assert_no_fallbacks(both_devices, mixed(), options={"cpu_target": "interpreter"})
