"""Nested compile regions, `scan` and `map`: each body is compiled once, and called many times."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows
from torch.compiler import nested_compile_region
from torch.utils.checkpoint import checkpoint

from fusegen.backend import compile_graph
from fusegen.debug.summary import summarize
from tests.compare import assert_same, observe


def watched(fn, **compile_kwargs):
    """The compiled function, and the graphs that it has been compiled to."""
    graphs = []

    def backend(graph, inputs):
        return compile_graph(graph, inputs, observer=graphs.append)

    return torch.compile(fn, backend=backend, fullgraph=True, **compile_kwargs), graphs


def compare(fn, make_args, reference=None, **compile_kwargs):
    """Asserts eager's results with no fallback. Returns the graphs."""
    compiled, graphs = watched(fn, **compile_kwargs)
    for rows in (3, 6) if compile_kwargs.get("dynamic") else (3,):
        torch.manual_seed(rows)
        got = observe(compiled, make_args(rows))
        torch.manual_seed(rows)
        assert_same(got, observe(reference or fn, make_args(rows)))
    assert not summarize(graphs).fallbacks
    return graphs


def arguments(device, grad):
    return lambda rows: [torch.randn(n, 4, device=device, requires_grad=grad) for n in (rows, 4, 4, 4)]


@nested_compile_region
def block(x, weight):
    return x + F.gelu(F.layer_norm(x, [4]) @ weight) * 0.5


def layers(x, *weights):
    for weight in weights:
        x = block(x, weight)
    return x.sin().mean()


@pytest.mark.parametrize(("grad", "dynamic"), [(False, False), (True, False), (True, True)])
def test_a_region_is_compiled_once(grad, dynamic, device):
    graphs = compare(layers, arguments(device, grad), dynamic=dynamic)
    regions = [stages for stages in graphs if "subgraph" in stages.name]
    # On torch 2.11 Dynamo gives the first call a body of its own, with one more size as an argument.
    bodies = 2 if dynamic and torch.__version__ < "2.12" else 1
    assert [stages.role for stages in regions] == (
        ["forward"] * bodies + ["backward"] * bodies if grad else ["inference"]
    )
    assert 1 <= len(summarize(regions[:1]).kernels) <= 2  # the norm, and all that follows the product
    assert "drop_clones" in " ".join(run.name for run in regions[0].passes)


@pytest.mark.gpu
def test_regions_are_recorded_with_their_graph(replays):
    compiled = torch.compile(layers, backend="fusegen", mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        before, args = replays.call_count, arguments("cuda", True)(3)
        assert_same(observe(compiled, args), observe(layers, args))
    assert replays.call_count - before == 2


def test_a_region_within_a_region(device):
    @nested_compile_region
    def pair(x, weight):
        return block(block(x, weight).tanh(), weight)

    graphs = compare(lambda x, a, b, c: pair(pair(x, a), b + c).mean(), arguments(device, grad=True))
    assert len(graphs) == 4


def test_a_region_is_compiled_once_whatever_the_layouts_of_its_gradients(device):
    def fn(x, a, b, c):
        expanded, transposed = block(x, a).sum(), (block(x, b).t() * x.t().contiguous()).sum()
        return expanded + transposed + torch.stack([x, block(x, c)]).square().sum()

    assert len(compare(fn, arguments(device, grad=True))) == 4


def test_a_region_writes_to_its_operand_in_place(device):
    @nested_compile_region
    def step(x, cache):
        cache[1].add_(x.sum(0))
        return x * cache.mean(0)

    with torch.no_grad():
        graphs = compare(lambda x, a, b, c: step(step(step(x, a), b), a) + c[0], arguments(device, grad=False))
    assert len(graphs) == 2


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_each_call_of_a_region_draws_its_own_numbers_and_its_gradient_sees_them(is_checkpointed, device):
    @nested_compile_region
    def drop(x):
        return F.dropout(x, 0.5)

    call = (lambda x: checkpoint(drop, x, use_reentrant=False)) if is_checkpointed else drop
    x = torch.ones(2, 200, device=device, requires_grad=True)
    y = watched(lambda x: torch.stack([call(x[0] * 1), call(x[1] * 1)]))[0](x)
    assert not torch.equal(y[0], y[1]) and torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("has_body", [False, True])
@pytest.mark.parametrize(("grad", "dynamic"), [(False, True), (True, False)])
def test_scan(grad, dynamic, has_body, device, monkeypatch):
    """Its slices have gaps, and the gradient of its carry arrives transposed. It has a body if it is no recurrence."""
    if has_body:
        monkeypatch.setattr("fusegen.capture.recurrences.passes._SCANS", {})

    def step(state, column, weight):
        return (state * weight + column.sum()).tanh(), state[0] * column[0]

    def fn(x, state, weight, other):
        last, ys = scan(lambda state, column: step(state, column, weight), state, x.t().contiguous().t())
        return (last.t() @ other).sum() + ys.cumsum(0).sum()

    def unrolled(x, state, weight, other):
        ys = []
        for column in x.t().contiguous().t():
            state, y = step(state, column, weight)
            ys.append(y)
        return (state.t() @ other).sum() + torch.stack(ys).cumsum(0).sum()

    assert len(compare(fn, arguments(device, grad), unrolled, dynamic=dynamic)) == (1 + grad) * (1 + has_body)


def test_map(device):
    def fn(x, a, b, c):
        return map_rows(lambda row: (row * a).softmax(-1) * b, x).square().sum() + c.sum()

    def broadcast(x, a, b, c):
        return ((x[:, None] * a).softmax(-1) * b).square().sum() + c.sum()

    assert len(compare(fn, arguments(device, grad=True), broadcast)) == 4


def test_the_report_counts_a_region_for_each_time_that_it_runs(device):
    graphs = compare(layers, arguments(device, grad=False))
    assert {each.calls for each in summarize(graphs).ranking} == {1, 3}
