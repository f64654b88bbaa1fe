"""Ways of calling compiled functions that put shared memory at risk."""

import copy
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.runtime.helpers import replayed


def two_graphs(device):
    """Layers with a graph break among them, whose activations outweigh all else."""
    torch.manual_seed(0)
    model = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(12)).to(device)

    def half(layers, x):
        for layer in layers:
            x = layer(x).sin()
        return x

    def loss_of(x):
        x = half(model[:6], x)
        torch._dynamo.graph_break()
        return half(model[6:], x).square().mean()

    return model, loss_of


class Residual(torch.nn.Module):
    """With only a bias, its backward pass is given no parameter."""

    def __init__(self, has_weights):
        super().__init__()
        self.mix = torch.nn.Sequential(*(torch.nn.LayerNorm(16), torch.nn.Linear(16, 16)) * has_weights)
        self.bias = torch.nn.Parameter(torch.randn(16))
        self.register_buffer("offset", torch.rand(16))

    def forward(self, x, shift):
        return x + (self.mix(x) + self.bias + self.offset + shift).softmax(-1)


def layer_by_layer(device, has_weights=True, depth=16):
    """A model whose layers share one compiled graph, and its twin in eager. Each comes with its function."""
    model = torch.nn.ModuleList(Residual(has_weights) for _ in range(depth)).to(device, torch.float64)
    twin = copy.deepcopy(model)
    for layer in model:
        layer.compile(backend="fusegen", mode="reduce-overhead")

    def through(layers, x, shift):
        for layer in layers:
            x = layer(x, shift)
        return x

    return [(layers, functools.partial(through, layers)) for layers in (model, twin)]


def check_layers_in_inference(device, captures, replays):
    (model, compiled), (_, plain) = layer_by_layer(device)
    for number, (x, shift) in enumerate(torch.randn(8, 2, 4, 16, device=device, dtype=torch.float64)):
        if number == 5:
            captures.reset_mock()
            replays.reset_mock()
        with torch.no_grad():
            result = compiled(x, shift)  # held during the next pass
            torch.testing.assert_close(result, plain(x, shift))
    assert not captures.called and replays.call_count == 3 * len(model)


def check_layers_in_training(device, has_weights, step, captures, replays):
    twins = layer_by_layer(device, has_weights)
    for number, (x, shift) in enumerate(torch.randn(10, 2, 4, 16, device=device, dtype=torch.float64)):
        if number == 8:
            captures.reset_mock()
            replays.reset_mock()
        losses = [step(model, lambda x, fn=fn, shift=shift: fn(x, shift).square().mean(), x) for model, fn in twins]
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*([p.grad for p in model.parameters()] for model, _ in twins))
    passes = 4 if step is accumulating else 2
    assert not captures.called and replays.call_count == 2 * passes * len(twins[0][0])


def zeroing_first(model, loss_of, x):
    model.zero_grad()
    (loss := loss_of(x)).backward()
    return loss


def zeroing_after_the_forward_pass(model, loss_of, x):
    loss = loss_of(x)
    model.zero_grad()
    loss.backward()
    return loss


def accumulating(model, loss_of, x):
    model.zero_grad()
    loss_of(x).backward()
    (loss := loss_of(x)).backward()
    return loss


STEPS = [zeroing_first, zeroing_after_the_forward_pass, accumulating]


def small_integers(rows, bound, device):
    """Drawn on the CPU: on torch 2.11, a draw on the GPU raises while another thread captures."""
    return torch.randint(-bound, bound + 1, (rows, 64)).to(device, torch.float64)


def shuffled_steps(seed, weight, functions, steps):
    """Calls and backward passes in a habitual order with lapses, while results are held for a while and checked.

    It yields wherever another caller may take its turn.
    """
    rng, held, pending = random.Random(seed), [], []
    inputs = [small_integers(rows, 2, weight.device) for rows in (8, 3000, 50_000 if weight.is_cuda else 5000)]
    habit = [(rng.choice(functions), rng.choice(inputs)) for _ in range(4)]
    for step in range(steps):
        (plain, compiled), x = habit[step % 4] if rng.random() < 0.9 else (rng.choice(functions), rng.choice(inputs))
        x = x.roll(step, 0)
        got, want = compiled(x, weight), plain(x, weight)
        held.append((step + rng.choice([0] * 20 + [1, 2, 9]), got.detach(), want.detach()))
        if got.requires_grad:
            pending.append((step + rng.choice([0] * 20 + [1, 2]), got, want))
        yield
        for _, got, want in (entry for entry in pending if entry[0] == step):
            grads = (torch.autograd.grad(y, weight, torch.ones_like(y))[0] for y in (got, want))
            held.append((step + rng.choice([0] * 20 + [1, 5]), *grads))
        assert all(torch.equal(got, want) for _, got, want in held), f"step {step}"
        held, pending = ([entry for entry in entries if entry[0] > step] for entries in (held, pending))
        del got, want
        yield


def shuffled_calls(*args, **kwargs):
    for _ in shuffled_steps(*args, **kwargs):
        pass


def exact_functions():
    """On small integers in float64, any order of summing gives the same bits."""
    functions = [
        lambda x, w: ((x @ w).relu() @ w).square(),
        lambda x, w: ((x @ w.detach()) * x @ w.detach().T)[:, :7] + 1,
        lambda x, w: ((x @ w) * (x @ w.T)).sum(1),
    ]
    return [(fn, replayed(fn, dynamic=True)) for fn in functions]


def shuffled_calls_in_threads(weight, streams):
    functions = exact_functions()
    shuffled_calls(0, weight, functions, steps=40)

    def work(seed, stream):
        with torch.cuda.stream(stream):
            shuffled_calls(seed, copy.deepcopy(weight), functions, steps=60)

    with ThreadPoolExecutor(len(streams)) as threads:
        list(threads.map(work, range(len(streams)), streams))
