"""CUDA graphs and tuning."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusegen import runtime
from fusegen.runtime import tensors
from fusegen.runtime.cuda_graphs import segments
from tests.runtime.helpers import replayed, reserved

gpu = pytest.mark.gpu


def test_a_graph_that_cannot_be_captured_says_why():
    with pytest.warns(UserWarning, match="without CUDA graphs, because it does not run on exactly one GPU"):
        assert replayed(lambda x: x + 1)(torch.zeros(3)).tolist() == [1, 1, 1]


@gpu
def test_results_that_the_caller_holds_are_never_overwritten(replays):
    compiled = replayed(lambda x: (y := x * 2, y[1:], x[2:]))
    for _ in range(4):  # at first nothing is held
        compiled(torch.zeros(8, device="cuda"))
    inputs = [torch.full((8,), float(n), device="cuda") for n in range(8)]
    results = [compiled(x) for x in inputs]
    for x, (doubled, tail, view) in zip(inputs, results):
        assert torch.equal(doubled, x * 2) and tail.data_ptr() == doubled[1:].data_ptr()
        assert view.data_ptr() == x[2:].data_ptr()
    assert replays.call_count >= 10


@gpu
def test_mutated_inputs_moving_or_not(replays):
    compiled = replayed(lambda x, total: (x.add_(1), total.add_(x.sum())))
    total, xs = torch.zeros((), device="cuda"), [torch.zeros(2, 6, device="cuda")[:, ::2] for _ in range(6)]
    for x in xs * 2:
        compiled(x, total)
    assert total.item() == 6 * 6 * 3 and all(x.eq(2).all() for x in xs) and replays.call_count >= 10


KEPT = []


@torch.library.custom_op("replay_test::scaled_on_host", mutates_args=("calls",))
def scaled_on_host(x: torch.Tensor, calls: torch.Tensor, keeps: int) -> torch.Tensor:
    KEPT.append((None, x, x[1:])[keeps])
    return x * calls.add_(1).item()


scaled_on_host.register_fake(lambda x, calls, keeps: torch.empty_like(x))


@pytest.mark.parametrize("keeps", range(3))
def test_the_warm_up_notices_an_argument_that_is_kept(keeps):
    with segments.observing(outcomes := [], records_collectives=False):
        segments.custom(torch.ops.replay_test.scaled_on_host.default, torch.ones(4), torch.zeros(()), keeps)
    assert [(each.waited, bool(each.keeper)) for each in outcomes] == [(True, keeps > 0)]


def test_an_expanded_result_reaches_its_place():
    x = torch.zeros(3)
    with segments.observing(outcomes := [], records_collectives=False):
        segments.custom(lambda x: ((x + 1).expand(2, 3), x.sum()), x)
    with (
        mock.patch("torch.cuda.CUDAGraph"),
        mock.patch.object(segments, "empty_cuda", runtime.empty_cpu),
        (parts := segments.Segments()).capturing(mock.MagicMock(), outcomes),
    ):
        rows, total = segments.custom(lambda x: ((x + 1).expand(2, 3), x.sum()), x)
    x.fill_(2)
    parts.replay()
    assert rows.tolist() == [[3] * 3] * 2 and total == 6


@gpu
def test_a_custom_op_runs_between_recorded_parts(replays):
    compiled = replayed(lambda x, calls: scaled_on_host(x + 1, calls, 0) * 2)
    calls = torch.zeros((), device="cuda")
    results = [compiled(torch.full((8,), float(n), device="cuda"), calls) for n in range(6)]
    assert [y[0].item() for y in results] == [2 * (n + 1) ** 2 for n in range(6)] and replays.call_count >= 4


@gpu
def test_an_argument_that_a_custom_op_keeps_is_not_overwritten():
    compiled, calls = replayed(lambda x, calls: scaled_on_host(x + 1, calls, 2) * 2), torch.zeros((), device="cuda")
    with pytest.warns(UserWarning, match="scaled_on_host.default keeps"):
        for n in range(5):
            compiled(torch.full((8,), float(n), device="cuda"), calls)
    assert [kept[0].item() for kept in KEPT[-5:]] == [1, 2, 3, 4, 5]


@gpu
def test_random_numbers_advance_and_follow_the_seed():
    compiled, x = replayed(lambda x: F.dropout(x, 0.5)), torch.ones(4096, device="cuda")
    draws = [compiled(x) for _ in range(6)]
    assert len({tuple(draw.tolist()) for draw in draws}) == 6
    again = [(torch.manual_seed(3), compiled(x))[1] for _ in range(2)]
    assert torch.equal(*again)


@gpu
@pytest.mark.filterwarnings("ignore:fusegen runs a graph without")
def test_changing_shapes_keep_memory_bounded():
    compiled, used = replayed(lambda x: x.softmax(-1), dynamic=True), []
    for rows in range(2, 60):
        x = torch.randn(rows, 4096, device="cuda")
        for _ in range(3):
            torch.testing.assert_close(compiled(x), x.softmax(-1))
        used.append(reserved())
    assert max(used) - used[0] < 24 * 60 * 4096 * 4


@gpu
@pytest.mark.parametrize("accumulate", [False, True])
def test_training_with_a_compiled_optimizer(accumulate, replays):
    layers = (layer for _ in range(3) for layer in (torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.GELU()))
    original = torch.nn.Sequential(*layers).cuda().double()

    def train(wrap):
        torch.manual_seed(1)
        model = copy.deepcopy(original)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        loss_of, step, losses = wrap(lambda x: model(x).square().mean()), wrap(lambda: optimizer.step()), []
        for number in range(12):
            if number == 7:  # the parameters move
                for param in model.parameters():
                    param.data = param.data.clone()
            for _ in range(1 + accumulate):
                losses.append(loss_of(torch.randn(16, 32, device="cuda", dtype=torch.float64)))
                losses[-1].backward()
            step()
            optimizer.zero_grad()
        return losses, list(model.parameters())

    torch.testing.assert_close(train(replayed), train(lambda fn: fn))
    assert replays.call_count >= 24


@gpu
def test_default_mode_runs_inside_the_users_own_graph():
    compiled, x = torch.compile(lambda x: x.softmax(-1) * 2, backend="fusegen"), torch.zeros(4, 99, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, x.softmax(-1) * 2)


@gpu
def test_tuning_touches_nothing_and_is_remembered(capsys):
    def fn(x, rows):
        return x.mul_(2)[rows - 5].softmax(-1)

    for is_first in (True, False):
        torch._dynamo.reset()
        x, rows = torch.randn(512, 3000, device="cuda"), torch.randint(5, 500, (256,), device="cuda")
        want, state = fn(x.clone(), rows), torch.cuda.get_rng_state()
        with torch._functorch.config.patch(enable_autograd_cache=False):
            got = torch.compile(fn, backend="fusegen", mode="max-autotune-no-cudagraphs")(x, rows)
        torch.testing.assert_close(got, want)
        assert torch.equal(torch.cuda.get_rng_state(), state)
        assert ("tuned launch" in capsys.readouterr().err) == is_first


def test_saved_tensors_are_overwritten_only_in_the_last_backward_pass(device, library_products):
    x = torch.randn(2100, 8, device=device, requires_grad=True)
    w = torch.randn(8, 2048, device=device) / 256
    want = torch.autograd.grad((x @ w).sin().sum(), x)[0]
    loss = torch.compile(lambda x: (x @ w).sin().sum(), backend="fusegen")(x)
    with mock.patch.object(tensors, "recycle", wraps=tensors.recycle) as recycle:
        for retain_graph in (True, True, False):
            torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=retain_graph)[0], want)
            assert recycle.call_count == (not retain_graph)


def test_a_write_in_place_is_seen_by_autograd(device):
    x, w = torch.ones(4, device=device), torch.ones(4, device=device, requires_grad=True)
    for _ in range(2):  # compiled, then from the cache
        torch._dynamo.reset()
        loss = (x * w).sum()
        torch.compile(lambda x: x.mul_(2).sum(), backend="fusegen")(x)
        assert torch.is_grad_enabled()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
