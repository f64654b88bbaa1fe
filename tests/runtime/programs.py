"""Ways of calling compiled functions that put shared memory at risk."""

import copy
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


def shuffled_calls(seed, weight, functions, steps):
    """Calls and backward passes in a habitual order with lapses, while results are held for a while and checked."""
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
        for _, got, want in (entry for entry in pending if entry[0] == step):
            grads = (torch.autograd.grad(y, weight, torch.ones_like(y))[0] for y in (got, want))
            held.append((step + rng.choice([0] * 20 + [1, 5]), *grads))
        assert all(torch.equal(got, want) for _, got, want in held), f"step {step}"
        held, pending = ([entry for entry in entries if entry[0] > step] for entries in (held, pending))
        del got, want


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
