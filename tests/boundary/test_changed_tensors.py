"""Tensors that differ from the traced ones in ways that Dynamo does not guard."""

from unittest import mock

import pytest
import torch
from torch import nn

from fusegen.capture.boundary.aliasing import Aliasing
from tests.boundary.helpers import assert_agrees, compiled

pytestmark = pytest.mark.quick

HOOKS = {
    "contiguous": torch.Tensor.contiguous,
    "transposed": lambda t: t.mT.contiguous().mT if t.dim() > 1 else t,
    "wider": torch.Tensor.double,
    "negative bit": lambda t: torch._neg_view(-t),
}


def layer(x, w):
    return (x.sin() @ w).tanh() * x


def leaves(device):
    return [torch.randn(6, 6, device=device).t().requires_grad_() for _ in range(2)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("hook", HOOKS)
def test_saved_tensors_come_back_changed(hook, dynamic, device):
    args, fast = leaves(device), compiled(layer, dynamic=dynamic)
    want = torch.autograd.grad(layer(*args).sum(), args)
    for unpack in (torch.Tensor.detach, HOOKS[hook], torch.Tensor.detach):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            loss = fast(*args).sum()
        torch.testing.assert_close(torch.autograd.grad(loss, args), want)


def test_a_saved_tensor_of_another_shape_is_named(device):
    x, w = (torch.randn(6, 6, device=device, requires_grad=True) for _ in range(2))
    loss = compiled(layer)(x, w).sum()
    x.data = torch.zeros(2, 2, device=device)
    with pytest.raises(RuntimeError, match=r"saved tensor 'x' reached the backward pass with shape \(2, 2\)"):
        loss.backward()


@pytest.mark.parametrize(
    "change", [nn.Module.bfloat16, lambda model: setattr(model[0].weight, "data", model[0].weight.data.t().clone().t())]
)
def test_a_module_changed_after_the_first_call(change, device):
    model = nn.Sequential(nn.Embedding(100, 8), nn.ReLU()).to(device)
    fast, ids = compiled(model), torch.arange(6, device=device)
    fast(ids)
    change(model)
    torch.testing.assert_close(fast(ids), model(ids))


def test_a_gradient_that_is_a_zero_tensor(device):
    x = torch.randn(4, device=device, requires_grad=True)
    assert_agrees(lambda x: x.sin() * 2, lambda f: torch.autograd.grad(f(x).sgn().sum(), x)[0] + 0)


@pytest.mark.parametrize("view", [lambda y: y.unfold(0, 4, 2), lambda y: y.expand(3, 8)], ids=["unfold", "expand"])
def test_the_gradient_of_an_output_whose_elements_overlap(view, device):
    x = torch.randn(8, device=device, requires_grad=True)
    seed = torch.randn(view(x).shape, device=device)
    assert_agrees(lambda x: view(x * 2), lambda f: torch.autograd.grad(f(x), x, seed))


def test_inputs_that_overlap_only_in_a_later_call(device):
    fast, x = compiled(lambda a, b: a.copy_(b.flip(0))), torch.randn(5000, device=device)
    fast(x.clone(), x.clone())
    want = x.flip(0)
    with pytest.warns(UserWarning, match="overlap in memory"):
        fast(x, x[:])
    torch.testing.assert_close(x, want)


def test_overlaps_are_found_as_inputs_move_one_at_a_time():
    memory, lengths, starts, written = torch.zeros(90), [4, 9, 1, 6, 12], [0, 10, 20, 30, 40], {0, 3}

    def views(starts):
        return [memory[start : start + length] for start, length in zip(starts, lengths)]

    aliasing = Aliasing(views(starts), views(starts), written)
    for _ in range(600):
        moved = list(starts)
        moved[torch.randint(5, ()).item()] = torch.randint(70, ()).item()
        covered = [set(range(start, start + length)) for start, length in zip(moved, lengths)]
        is_clear = not any(covered[a] & covered[b] for a in written for b in range(5) if a != b)
        assert aliasing.holds(views(moved)) == is_clear
        starts = moved if is_clear else starts


def test_a_step_with_a_new_input_and_count_sorts_no_addresses(device):
    fast, cache = compiled(lambda cache, x, n: cache.add_(x * n), dynamic=True), torch.zeros(8, device=device)
    first, *others = (torch.ones(8, device=device) for _ in range(6))
    fast(cache, first, 2)
    with mock.patch.object(Aliasing, "_overlaps", side_effect=AssertionError):
        for n, x in enumerate(others, 3):
            fast(cache, x, n)
    assert cache.tolist() == [27] * 8


def test_a_cached_graph_meets_another_base(device):
    def run(f, length):
        base = torch.arange(float(length), device=device, requires_grad=True) * 1
        return f(base[0:4], base[2:6]), base

    for length in (8, 4096):
        torch.compiler.reset()
        assert_agrees(lambda a, b: a.add_(1) + b, lambda f: run(f, length))  # noqa: B023


@torch.library.custom_op("fusegen_tests::low_bits", mutates_args=())
def low_bits(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.data_ptr() % 16, device=x.device)


low_bits.register_fake(lambda x: x.new_empty((), dtype=torch.int64))


def test_a_clone_realigns_an_input(device):
    flat = torch.randn(65, device=device)
    assert_agrees(lambda x: low_bits(x.clone()), lambda f: (f(flat[:64]), f(flat[1:])))


def test_a_jagged_input(device, tmp_path):
    x = torch.nested.nested_tensor([torch.randn(n, 8, device=device) for n in (3, 5)], layout=torch.jagged)
    got = compiled(lambda x: x.sin() * 2, options={"debug_dir": tmp_path})(x)
    torch.testing.assert_close(got.values(), x.values().sin() * 2)


def test_a_sparse_gradient(device, tmp_path):
    table, ids = nn.Embedding(20, 8, sparse=True, device=device), torch.tensor([1, 2], device=device)
    calls = compiled(lambda: table(ids).sin(), options={"debug_dir": tmp_path}), lambda: table(ids).sin()
    got, want = (torch.autograd.grad(call().sum(), table.weight)[0] for call in calls)
    assert got.is_sparse
    torch.testing.assert_close(got.to_dense(), want.to_dense())
