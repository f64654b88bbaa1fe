"""Loops whose steps reduce or multiply their carries, and still run in one launch."""

import pytest
import torch

import fusegen
from tests.gpu_code import plan
from tests.lowering.checks import assert_generated
from tests.products.checks import assert_accurate
from tests.recurrences import programs
from tests.recurrences.test_rolling import operands, using_all

GENERATED = {"products": "generated"}


def stepping(report):
    return [kernel for kernel in report.kernels if "in each of" in kernel.strategy]


@pytest.mark.parametrize("target", ["tiny", "auto"])
@pytest.mark.parametrize("steps", [13, 20])
@pytest.mark.parametrize("fn", [fn for fn in programs.MIXING if fn is not programs.in_chunks])
def test_each_pass_takes_one_launch(fn, steps, target, device):
    args = operands(device, True, steps, torch.float32)
    report = assert_generated(using_all(fn), *args, options={"target": target, **GENERATED})
    assert {kernel.graph for kernel in stepping(report)} == {"forward", "backward"}, str(report)


def elman(xs, weight):
    state, states = xs[0], []
    for x in xs:
        states.append(state := (state @ weight + x).tanh())
    return torch.stack(states), state


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_program_sees_what_the_others_stored(dtype, device):
    batch, width = (200, 328) if device == "cuda" else (20, 40)
    xs, weight = torch.randn(15, batch, width, device=device), torch.randn(width, width, device=device) / width**0.5
    assert (
        len(stepping(assert_accurate(elman, *(x.to(dtype).requires_grad_() for x in (xs, weight)), **GENERATED))) == 2
    )


def test_the_steps_and_the_batch_may_change(device):
    def fn(xs, weight):
        return torch._higher_order_ops.scan(lambda h, x: (h := (h @ weight + x).tanh(), h.clone()), xs[0] * 1, xs)

    compiled = torch.compile(fn, backend="fusegen", dynamic=True, options=GENERATED)
    weight = torch.randn(8, 8, device=device) / 3
    for shape in (9, 3, 8), (12, 21, 8), (2, 5, 8):
        xs = torch.randn(shape, device=device)
        torch.testing.assert_close(compiled(xs, weight), elman(xs, weight)[::-1])


@pytest.mark.parametrize("options", [GENERATED, {}])
def test_the_batch_may_be_a_product_of_dynamic_sizes(options, device):
    def fn(xs, weight):
        xs = xs.flatten(1, 2)
        return torch._higher_order_ops.scan(lambda h, x: (h := (h @ weight + x).tanh(), h.clone()), xs[0] * 1, xs)

    compiled = torch.compile(fn, backend="fusegen", dynamic=True, options=options)
    weight = (torch.randn(5, 5, device=device) / 3).requires_grad_()
    for shape in (4, 2, 3, 5), (7, 3, 6, 5):
        xs = torch.randn(shape, device=device)
        got, wanted = compiled(xs, weight)[1], elman(xs.flatten(1, 2), weight)[0]
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(x.mean(), weight) for x in (got, wanted)))


def test_a_step_that_the_host_keeps_up_with_stays_a_loop_of_launches():
    def is_one_launch(batch, width):
        torch._dynamo.reset()
        args = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(30, batch, width), (width, width)])
        return any(launch.steps for launch in plan(elman, *args, runs=False).launches)

    assert is_one_launch(64, 256) and not is_one_launch(1024, 4096)


def test_it_builds_with_a_barrier_for_each_dependence():
    args = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(30, 64, 256), (256, 256)])
    assert sum(b.asm["ptx"].count("red.release.gpu") for b in plan(elman, *args).binaries().values()) == 1


def test_check_compares_it_with_eager(device):
    args = torch.randn(12, 5, 8, device=device), torch.randn(8, 8, device=device) / 3
    report = fusegen.explain(elman, options={"check": True, **GENERATED})(*args)
    assert stepping(report)
    torch.testing.assert_close(report.result, elman(*args))


def test_states_that_dwarf_their_inputs_are_not_saved(device, monkeypatch):
    def fn(x, rate, gain):
        state, ys = 0, []
        for step, own in zip(x, gain):
            state = state * rate.sigmoid() + step[..., None] * own
            ys.append(state.square().sum(-1))
        return torch.stack(ys)

    def largest_saved():
        torch._dynamo.reset()
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
            result = torch.compile(fn, backend="fusegen")(*args)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), args) for y in (result, fn(*args))))
        return max(sizes)

    shapes = (24, 40), (40, 16), (24, 16)
    args = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    monkeypatch.setattr("fusegen.capture.saving.LEAST_STATES", 0)
    assert largest_saved() < 24 * 40 * 16 / 4


def test_the_report_counts_every_step_of_a_loop_on_the_host(device):
    def in_loop(steps):
        torch._dynamo.reset()
        xs, weight = torch.randn(steps, 3, 8, device=device), torch.randn(8, 8, device=device)
        ranking = fusegen.explain(elman, options={"products": "library"})(xs, weight).ranking
        return max((each for each in ranking if each.kind == "library"), key=lambda each: each.calls)

    few, many = in_loop(30), in_loop(60)
    assert (few.calls, many.calls) == (30, 60) and many.predicted == pytest.approx(2 * few.predicted)
