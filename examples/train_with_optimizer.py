"""Trains with a compiled model and a compiled optimizer under a scheduler, and checks it against eager."""

import copy
import logging

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 10


def train(model, batches, wrap):
    """Returns each step's loss. `wrap` compiles a function, or leaves it as it is."""
    params = list(model.parameters())
    device, on_gpu = params[0].device, params[0].is_cuda
    # The scheduler updates a tensor rate in place, so the step is compiled once. PyTorch's foreach Adam takes one
    # only if it is capturable, which needs a GPU. fusegen packs the per-tensor form into the same kind of launch.
    rate = torch.tensor(0.01, device=device)
    optimizer = torch.optim.AdamW(params, lr=rate, foreach=on_gpu, capturable=on_gpu)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    @wrap
    def loss_of(x, labels):
        return F.cross_entropy(model(x), labels)

    @wrap
    def update():
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    losses = []
    for x, labels in batches:
        optimizer.zero_grad()
        loss = loss_of(x, labels)
        loss.backward()
        update()
        scheduler.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main():
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)  # it remarks on the optimizer's profiler hook
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.GELU())]
    ours = nn.Sequential(*layers, nn.Linear(32, 4)).to(device)
    theirs = copy.deepcopy(ours)
    batches = [(x, x[:, :4].argmax(1)) for x in torch.randn(STEPS, 256, 32, device=device)]

    losses = train(ours, batches, torch.compile(backend="fusegen"))
    expected = train(theirs, batches, lambda function: function)
    for number, (loss, reference) in enumerate(zip(losses.tolist(), expected.tolist(), strict=True), 1):
        print(f"step {number:2}: loss {loss:.6f}, in eager {reference:.6f}")
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)
    print("Losses and weights agree with eager.")


if __name__ == "__main__":
    main()
