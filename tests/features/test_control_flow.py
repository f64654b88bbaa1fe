"""Branches, loops, sizes that depend on data, and graph breaks."""

import pytest
import torch
from torch._higher_order_ops import while_loop

import fusegen
from tests.compare import assert_matches_eager, assert_no_fallbacks, assert_same, observe

CAPTURE = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}


def branch(x, y):
    return torch.cond(x.sum() > 0, lambda a: (a @ y).relu() + 1, lambda a: a.softmax(-1) * y[0], (x * 2,)).square()


def nested_branch(x, y):
    def inner(a):
        return torch.cond(a[0, 0] > 1, lambda b: b + y[0], lambda b: b - y[1], (a,))

    return torch.cond(x.sum() > 0, inner, lambda a: a.cos(), (x,))


def branch_on_a_size(x, y):
    return torch.cond(x.shape[0] > 3, lambda: x.sum(0) + x.shape[0], lambda: y[0] * 2)


def loop(x, y):
    count = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda i, a: a.sum() < 0, lambda i, a: (i + 1, a / 2 + y[0].abs()), (count, x + 1))


def steps(device, grad=False, grows=False):
    def make(step):
        torch.manual_seed(step)
        x = torch.rand(3 + step * grows, 5, device=device) + (2, -9, 0)[step]
        return x.requires_grad_(grad), torch.randn(5, 5, device=device)

    make.steps = 3
    return make


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [branch, nested_branch, branch_on_a_size, loop])
def test_control_flow(fn, dynamic, device):
    assert_matches_eager(fn, steps(device, grows=dynamic), dynamic=dynamic)


def test_gradient_of_a_branch(device):
    assert_matches_eager(lambda x, y: branch(x, y).mean(), steps(device, grad=True))


def nonzero(x):
    places = (x > 0).nonzero()
    return places * 2 + 1, x[places[:, 0]].sum(0)


def masked(x):
    chosen = x[x > 0]
    return chosen.exp(), chosen.sum(), torch.cat([chosen, chosen + 1])


def item_as_number(x):
    return x * (x > 0).sum().item() + x.max().item()


def item_as_size(x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return torch.arange(count, device=x.device) * 2, x.new_ones(count, 3).sum(0)


def item_as_bound(x):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    return x[:count] * 2


def item_as_truth(x):
    return x * (x.sum() > 0).item()


def split_by_counts(x):
    positive = (x[:, 0] > 0).sum()
    first, second = x.split(torch.stack([positive, x.shape[0] - positive]).tolist())
    return first * 2, second.sum(0)


def unique(x):
    values, counts = torch.unique(x.round(), return_counts=True)
    return values * counts


def repeated(x):
    return x.repeat_interleave((x[:, 0] > 0) * 2, dim=0) + 1


def test_positions_that_a_decomposition_reads_from_a_tensor(device):
    def fn(x, positions):
        return torch.tensor_split(x, positions, 1)

    compiled, x = torch.compile(fn, backend="fusegen", dynamic=True), torch.randn(5, 6, device=device)
    with torch._dynamo.config.patch(CAPTURE):
        for positions in torch.tensor([[1, 2, 4], [0, 3, 3]]):
            torch.testing.assert_close(compiled(x, positions), fn(x, positions))


def test_a_piece_whose_length_happens_to_be_one_stays_a_view(device):
    def make():
        return torch.arange(250.0, device=device).view(5, 5, 5, 2)[..., 1], (2, 4)

    assert_matches_eager(lambda x, cuts: torch.tensor_split(x, cuts), make, dynamic=True)


DATA_DEPENDENT = [nonzero, masked, item_as_number, item_as_size, item_as_bound, item_as_truth]
DATA_DEPENDENT += [split_by_counts, unique, repeated]


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("fn", DATA_DEPENDENT)
def test_sizes_that_depend_on_data(fn, captured, device):
    compiled = torch.compile(fn, backend="fusegen", fullgraph=captured)
    one = -torch.ones(6, 4, device=device)
    one[2, 0] = 1
    with torch._dynamo.config.patch(CAPTURE if captured else {}):
        for x in (torch.randn(6, 4, device=device), -torch.rand(6, 4, device=device), one):
            assert_same(observe(compiled, (x,)), observe(fn, (x,)))


@torch._dynamo.config.patch(CAPTURE)
def test_gradient_through_a_size_that_depends_on_data(device):
    def make(step):
        return ((torch.linspace(-1, 1, 12, device=device) + step - 1).requires_grad_(),)

    make.steps = 3
    assert_matches_eager(lambda x: x[x > 0].sin().square().sum(), make)


@torch._dynamo.config.patch(CAPTURE)
def test_a_failed_check_raises(device):
    def fn(x, count):
        n = count.sum().item()
        torch._check(n >= 0)
        torch._check(n <= 4)
        return x[:n] * 2

    compiled, x = torch.compile(fn, backend="fusegen", fullgraph=True), torch.ones(4, device=device)
    assert compiled(x, torch.tensor(3)).shape == (3,)
    with pytest.raises(RuntimeError, match="assertion failed"):
        compiled(x, torch.tensor(9))


def test_graph_breaks(device):
    def fn(x, state):
        y = x.sin().t()
        state.add_(1)
        torch._dynamo.graph_break()
        y = y * state if y.sum() > 0 else y - state
        return y.softmax(0)[0].sum()

    compiled = torch.compile(fn, backend="fusegen")
    for sign in (1, -1):
        x = torch.rand(3, 4, device=device) * sign
        got, want = (observe(f, (x.clone().requires_grad_(), torch.ones(3, device=device))) for f in (compiled, fn))
        torch.testing.assert_close(got.tensors, want.tensors)  # a gradient changes layout where it crosses a break
    report = fusegen.explain(fn)(x, torch.ones(3, device=device))
    assert len(report.kernels) >= 3 and not report.fallbacks


@pytest.mark.parametrize("fn", [nested_branch, loop])
def test_bodies_are_compiled(fn, device):
    assert_no_fallbacks(fn, steps(device)(0), fullgraph=True)
