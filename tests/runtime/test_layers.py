"""Layers that share a compiled graph get recordings of their own."""

import gc
import weakref

import pytest
import torch

from fusegen.runtime.cuda_graphs import replay
from tests.runtime.helpers import replayed
from tests.runtime.programs import STEPS, check_layers_in_inference, check_layers_in_training, zeroing_first
from tests.runtime.simulation import simulated_gpu

pytestmark = pytest.mark.filterwarnings("error:fusegen runs a graph without")


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.setenv("FUSEGEN_CPU_TARGET", "aten")
    with simulated_gpu():
        yield


def recordings():
    layers = [layer for replayer in replay._replayers for layer in replayer.layers.values()]
    return [site.recording for layer in layers for site in layer.sites.values() if site.recording]


def static(values):
    torch._dynamo.mark_static_address(cache := values.clone())
    return cache


def test_inference(simulation, captures, replays):
    check_layers_in_inference("cpu", captures, replays)
    places = {place.data_ptr() for recording in recordings() for place in recording.staged.values()}
    assert len(recordings()) == 16 and len(places) == 2  # for the first layer's input, and for every layer's shift


@pytest.mark.parametrize(("has_weights", "step"), [(False, zeroing_first), *((True, step) for step in STEPS)])
def test_training(has_weights, step, simulation, captures, replays):
    check_layers_in_training("cpu", has_weights, step, captures, replays)


@pytest.mark.gpu
def test_inference_on_a_gpu(captures, replays):
    check_layers_in_inference("cuda", captures, replays)


@pytest.mark.gpu
@pytest.mark.parametrize("has_weights", [False, True])
def test_training_on_a_gpu(has_weights, captures, replays):
    check_layers_in_training("cuda", has_weights, zeroing_first, captures, replays)


def test_a_graph_without_parameters_goes_by_the_layer_before_it(simulation, captures, replays):
    project, activate = replayed(lambda x, w: x @ w), replayed(lambda x: x.tanh() + 1)
    weights, start = [static(w) for w in torch.randn(16, 4, 4, dtype=torch.float64)], torch.ones(2, 4).double()
    for _ in range(4):
        got = want = start
        for w in weights:
            got, want = activate(project(got, w)), (want @ w).tanh() + 1
        torch.testing.assert_close(got, want)
    assert captures.call_count == 2 * 16 and replays.call_count == 3 * 2 * 16


def test_recordings_of_dead_caches_are_dropped(simulation, replays):
    """As in `generate`. The calls are short, but the caches of all layers count as one change."""
    compiled, x, earlier = replayed(lambda x, cache: x + cache), torch.ones(4), []
    memory = torch.randn(3, 16, 4)  # so that no address comes twice
    for rows in memory.numpy():
        caches = [torch.from_numpy(row) for row in rows]
        for cache in caches:
            torch._dynamo.mark_static_address(cache)
        assert all(torch.equal(compiled(x, cache), x + cache) for cache in caches * 3)
        gc.collect()
        assert len(recordings()) == 16 and not any(recording() for recording in earlier)
        earlier = list(map(weakref.ref, recordings()))
        del caches, cache
    assert replays.call_count == 3 * 16 * 2


def test_a_new_cache_at_the_old_address_needs_no_new_recording(simulation, captures):
    compiled, memory = replayed(lambda cache: cache * 2), torch.zeros(4).numpy()
    for number in range(5):
        torch._dynamo.mark_static_address(cache := torch.from_numpy(memory).fill_(number))
        assert compiled(cache).eq(2 * number).all()
    assert captures.call_count == 1


def test_an_input_that_only_seemed_to_stay_is_copied(simulation, replays):
    compiled, weight, memory = replayed(lambda x, w: x * w), static(torch.randn(4)), torch.randn(30, 4)
    for number, row in enumerate(memory.numpy()):
        x = torch.from_numpy(row)
        if number == 0:
            torch._dynamo.mark_static_address(x)
        assert torch.equal(compiled(x, weight), x * weight)
    assert replays.call_count == 28


def test_the_oldest_layers_make_room_until_that_proves_futile(simulation, monkeypatch):
    monkeypatch.setattr(replay, "MAX_LAYERS", 3)
    compiled, weights = replayed(lambda w: w * 2), [static(w) for w in torch.randn(5, 4)]
    for w in weights:
        assert all(torch.equal(compiled(w), w * 2) for _ in range(2))
    assert len(recordings()) == 3
    with pytest.warns(UserWarning, match="its parameters' addresses keep changing"):
        assert all(torch.equal(compiled(w), w * 2) for w in weights * 4)
    assert not recordings()
