"""Python loops that Dynamo has unrolled."""

import pytest
import torch

import fusegen
from tests.fuzz.vocabulary import looped
from tests.gpu_code import plan
from tests.lowering.checks import assert_generated
from tests.recurrences import programs
from tests.recurrences.programs import MIXING, NEAR_MISSES, POINTWISE


def operands(device, trains, steps=20, dtype=torch.float64):
    shapes = (steps, 3, 4), (steps, 3, 4), (4, 4)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=trains) for shape in shapes]


def using_all(fn):
    return lambda a, b, w: fn(a, b, w) + 0 * (a[0, 0, 0] + b[0, 0, 0] + w[0, 0])


def launches(report):
    return sum(kernel.launches for kernel in report.kernels) + len(report.library_calls)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("fn", POINTWISE)
def test_a_step_that_is_pointwise_in_its_carries_runs_in_one_kernel(fn, trains, device):
    report = assert_generated(using_all(fn), *operands(device, trains))
    assert any("recurrence" in kernel.strategy for kernel in report.kernels), str(report)
    assert launches(report) < 16, str(report)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("fn", MIXING)
def test_a_step_that_mixes_its_carries_is_compiled_once(fn, trains, device):
    report = assert_generated(using_all(fn), *operands(device, trains))
    assert any("rolled into" in loop.verdict for loop in report.loops), str(report)
    assert launches(report) < 36, str(report)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("fn", NEAR_MISSES)
def test_near_misses(fn, trains, device):
    assert_generated(using_all(fn), *operands(device, trains))


@pytest.mark.parametrize("fn", [programs.state_space, programs.lstm])
def test_the_kernels_do_not_grow_with_the_steps(fn, device):
    def kernels(steps):
        torch._dynamo.reset()
        return launches(fusegen.explain(fn)(*operands(device, True, steps)))

    assert kernels(64) <= kernels(16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fn", [programs.returns, programs.state_space, programs.elman, programs.chain_of_tags])
def test_errors_are_at_most_twice_eagers(fn, dtype, device):
    def results(call, dtype):
        args = [x.to(dtype).requires_grad_() for x in given]
        made = call(*args)
        grads = torch.autograd.grad(made, args, torch.ones_like(made), materialize_grads=True)
        return torch.cat([x.double().flatten() for x in (made, *grads)])

    given = operands(device, False, 48, dtype)
    truth, eager = results(fn, torch.float64), results(fn, dtype)
    assert (results(torch.compile(fn, backend="fusegen"), dtype) - truth).norm() <= 2 * (eager - truth).norm()


@pytest.mark.parametrize(("flaw", "reason"), [("in place", "in place"), ("random", "rand_like")])
def test_explain_says_why_a_loop_stays_unrolled(flaw, reason, device):
    def fn(a, b, w):
        return looped(lambda h, x: h / 2 + x, b[0], (a,), 0, lambda before, h, x: h, flaw)

    report = assert_generated(fn, *operands(device, False, 10))
    assert reason in report.loops[0].verdict
    assert f"vocabulary.py:{report.loops[0].line}: " in str(report)


def test_each_step_draws_its_own_numbers(device):
    def walk(x):
        places = [x]
        for _ in range(12):
            places.append(places[-1] + torch.randn_like(x))
        return torch.stack(places)

    moves = torch.compile(walk, backend="fusegen")(torch.zeros(64, device=device)).diff(dim=0)
    assert (torch.corrcoef(moves).fill_diagonal_(0).abs() < 0.7).all()


@pytest.mark.parametrize("fn", [programs.returns, programs.elman])
def test_other_sizes_may_be_dynamic(fn, device):
    compiled = torch.compile(fn, backend="fusegen", dynamic=True)
    for batch in (3, 7):
        a, b, w = (torch.randn(shape, dtype=torch.float64, device=device) for shape in [(12, batch, 5)] * 2 + [(5, 5)])
        torch.testing.assert_close(compiled(a, b, w), fn(a, b, w))


def filtered(x, taps):
    return sum(tap * x[..., k : k + x.shape[-1] - len(taps)] for k, tap in enumerate(taps)).sum()


def layered(x, weights):
    for weight in weights:
        x = (x @ weight).relu()
    return x.sum()


@pytest.mark.parametrize(
    ("fn", "shapes", "trains"),
    [
        (filtered, [(8, 64), (12,)], False),
        (filtered, [(8, 64), (30,)], True),
        (layered, [(2**14, 64), (8, 64, 64)], False),
    ],
)
def test_loops_that_are_faster_unrolled_stay_so(fn, shapes, trains):
    graphs = plan(fn, *(torch.zeros(shape, requires_grad=trains) for shape in shapes)).graphs
    assert not any("recur" in str(node.target) for stages in graphs for node in stages.graph.graph.nodes)


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [programs.returns, programs.elman])
def test_under_cuda_graphs(fn):
    compiled = torch.compile(using_all(fn), backend="fusegen", mode="reduce-overhead")
    for _ in range(4):
        args = operands("cuda", True)
        got, want = (torch.autograd.grad(call(*args).sin().sum(), args) for call in (compiled, using_all(fn)))
        torch.testing.assert_close(got, want)
