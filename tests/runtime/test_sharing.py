"""The rules by which recordings share memory, on a simulated GPU."""

import copy
import random

import pytest
import torch

from tests.runtime.helpers import replayed
from tests.runtime.programs import (
    STEPS,
    exact_functions,
    shuffled_calls,
    shuffled_calls_in_threads,
    shuffled_steps,
    small_integers,
    two_graphs,
)
from tests.runtime.simulation import simulated_gpu


@pytest.fixture(autouse=True)
def simulation(monkeypatch):
    monkeypatch.setenv("FUSEGEN_CPU_TARGET", "aten")
    with simulated_gpu():
        yield


@pytest.mark.parametrize("step", STEPS)
def test_a_training_loop_settles_into_replays(step, captures, replays):
    (model, loss_of), (twin, twin_loss_of) = two_graphs("cpu"), two_graphs("cpu")
    compiled = replayed(loss_of)
    for number, x in enumerate(torch.randn(12, 32, 256)):
        if number == 8:
            captures.reset_mock()
            replays.reset_mock()
        torch.testing.assert_close(step(model, compiled, x), step(twin, twin_loss_of, x))
        torch.testing.assert_close(*([p.grad for p in layers.parameters()] for layers in (model, twin)))
    assert not captures.called and replays.call_count >= 4 * 4


def test_saved_tensors_that_are_needed_again_are_spared():
    model, loss_of = two_graphs("cpu")
    compiled, x, weights = replayed(loss_of), torch.randn(32, 256), list(model.parameters())
    want = torch.autograd.grad(loss_of(x), weights)
    for passes in (1, 1, 1, 3, 1, 2):
        loss = compiled(x)
        for left in reversed(range(passes)):
            torch.testing.assert_close(torch.autograd.grad(loss, weights, retain_graph=left > 0), want)


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_calls_writes_over_what_is_held(seed, replays):
    shuffled_calls(seed, small_integers(64, 1, "cpu").requires_grad_(), exact_functions(), steps=120)
    assert replays.call_count > 60


@pytest.mark.filterwarnings("error:fusegen runs a graph without")
def test_callers_that_interleave_on_one_stream_keep_their_graphs(replays, monkeypatch):
    monkeypatch.setattr("fusegen.runtime.cuda_graphs.replay.MAX_WASTED", 2)
    rng, functions, weight = random.Random(0), exact_functions(), small_integers(64, 1, "cpu").requires_grad_()
    callers = [shuffled_steps(seed, copy.deepcopy(weight), functions, steps=100) for seed in range(4)]
    for _ in range(600):
        next(rng.choice(callers), None)
    assert replays.call_count > 300


def test_threads_share_a_pool(replays):
    shuffled_calls_in_threads(small_integers(64, 1, "cpu").requires_grad_(), [None] * 3)
    assert replays.call_count > 80
