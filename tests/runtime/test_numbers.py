"""One recording serves every value of a number on which no size depends."""

import contextlib
import math
import re

import pytest
import torch
import torch.nn.functional as F

from tests.gpu_code import plan
from tests.runtime.helpers import replayed
from tests.runtime.simulation import simulated_gpu

pytestmark = pytest.mark.filterwarnings("error:fusegen runs a graph without")


@pytest.fixture(autouse=True)
def gpu_or_simulation(device):
    with simulated_gpu() if device == "cpu" else contextlib.nullcontext():
        yield


def check(fn, calls, **settings):
    compiled = replayed(fn, **settings)
    for args in calls:
        torch.testing.assert_close(compiled(*args), fn(*args), equal_nan=True)


def counted(x, position):
    return x * 2, position + 1


def shifted(x, position):
    return x + (torch.arange(8, device=x.device) + position), max(position - 4, 0) * 3


def selected(x, position):
    return x[position % 20].sin() * (position * position)


def windowed(x, position):
    keys = torch.arange(len(x), device=x.device)
    mask = (keys <= position) & (keys > position - 5)
    return F.scaled_dot_product_attention(x[None, None, :1], x[None, None], x[None, None], mask[None])


@pytest.mark.parametrize("fn", [counted, shifted, selected, windowed])
def test_a_position_advances_under_one_recording(fn, device, captures, replays):
    x = torch.randn(20, 8, device=device)
    check(fn, [(x, position) for position in (*range(2, 18), 5, 5)])
    assert captures.call_count == 1 and replays.call_count >= 16  # Dynamo may take the first value for a constant


@pytest.mark.quick
def test_a_number_outgrows_32_bits(device, captures):
    x = torch.zeros(8, dtype=torch.int64, device=device)
    check(shifted, [(x, start + n) for start in (2, 2**31 - 6, 2**40, 2**20) for n in range(4)])
    assert captures.call_count == 2


@pytest.mark.parametrize(
    "fn",
    [lambda x, n: x[:n].sum(0) + n, lambda x, n: (x[n], x + n), lambda x, n: x[n : n + 2] @ x.T],
    ids=["size", "returned view", "library call"],
)
def test_a_number_that_a_recording_holds_gets_one_for_each_value(fn, device):
    x = torch.randn(20, 8, device=device)
    check(fn, [(x, n) for n in (2, 3, 3, 3, 4, 4, 4, 3, 5, 4)])


def test_the_backward_pass_follows_the_number(device, captures):
    def loss(x, position):
        return (x * (torch.arange(8, device=x.device) + position)).sin().sum()

    x, compiled = torch.randn(8, device=device, requires_grad=True), replayed(loss)
    for position in range(2, 12):
        torch.testing.assert_close(*(torch.autograd.grad(fn(x, position), x) for fn in (compiled, loss)))
    assert captures.call_count == 2


def test_a_kernel_loads_its_number_after_the_kernel_before_has_finished():
    with simulated_gpu():  # on any machine, since the tensor is on the CPU
        result = plan(shifted, torch.empty(20, 8), 7, dynamic=True, cuda_graphs=True)
    (binary,) = result.binaries().values()
    assert "numbers_of" in result.graphs[0].generated.files["wrapper.py"]
    assert re.search(r"griddepcontrol\.wait|ld\.global", binary.asm["ptx"])[0] == "griddepcontrol.wait"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int32, torch.bool], ids=str)
def test_a_scalar_on_the_cpu_changes_under_one_recording(dtype, captures):
    values = [0.1, 0.0, -0.0, math.nan, -math.inf, 3.7] if dtype.is_floating_point else [1, 0, 7, 0, -3, 1]
    x = torch.randn(20, 8, device="cuda")
    check(lambda x, scale: 1 / (x * scale), [(x, torch.tensor(value).to(dtype)) for value in values * 2])
    assert captures.call_count == 1 + (dtype is torch.float64)  # Dynamo compiles again for a float64 that is NaN


@pytest.mark.gpu
def test_a_float_changes_under_one_recording(captures):
    x = torch.randn(20, 8, device="cuda")
    check(lambda x, temperature: (x / temperature).softmax(-1), [(x, 0.3 + n / 7) for n in range(12)])
    assert captures.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("window", [6, 64])
def test_a_model_with_a_sliding_window_replays_its_tokens(window, replays):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(vocab_size=96, num_hidden_layers=2, sliding_window=window, **sizes)
    model, ids = transformers.MistralForCausalLM(config).cuda().eval(), torch.randint(96, (1, 8), device="cuda")
    ours, theirs = (transformers.StaticCache(config, max_cache_len=32) for _ in range(2))
    step = replayed(lambda ids, cache: model(ids, past_key_values=cache).logits)
    with torch.no_grad():
        for cache in (ours, theirs):
            model(ids, past_key_values=cache)
        for token in torch.randint(96, (20, 1, 1), device="cuda"):
            torch.testing.assert_close(step(token, ours), model(token, past_key_values=theirs).logits)
    assert replays.call_count >= 16
