"""Trains a transformer block under fusegen, checks it against eager, and shows the kernels. A GPU is optional."""

import copy
import importlib.util
import logging
import time
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fusegen

DUMP = Path("fusegen_debug")


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        normed = self.attention_norm(x)
        q, k, v = self.qkv(normed).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        hidden = F.silu(self.gate(normed)) * self.up(normed)
        return x + self.down(hidden)


def trainer(block, options=None):
    """A function that does one training step: compiled with these options, or in eager if there are none."""
    optimizer = torch.optim.AdamW(block.parameters(), lr=1e-3, eps=1e-5, foreach=True)

    def loss_of(x, target):
        return F.mse_loss(block(x), target)

    def update():
        optimizer.step()

    if options is not None:
        loss_of, update = (torch.compile(f, backend="fusegen", options=options) for f in (loss_of, update))

    def step(x, target):
        optimizer.zero_grad()
        loss = loss_of(x, target)
        loss.backward()
        update()
        return loss.detach()

    return step


def train_and_compare(device, shape, options):
    """Returns the eager step, the compiled step and their inputs."""
    torch.compiler.reset()
    torch.manual_seed(0)
    ours = Block(shape[-1], heads=4).to(device)
    theirs = copy.deepcopy(ours)
    batch = torch.randn(2, *shape, device=device).unbind()
    eager, compiled = trainer(theirs), trainer(ours, options)
    for number in (1, 2):
        expected, loss = eager(*batch), compiled(*batch)
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-5)
        print(f"  step {number}: loss {loss:.6f}, in eager {expected:.6f}")
    for mine, reference in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, reference.grad, rtol=1e-3, atol=1e-5)
        torch.testing.assert_close(mine, reference, rtol=1e-3, atol=1e-5)
    print("  Losses, gradients and updated weights agree with eager.")
    return eager, compiled, batch


def race(eager, compiled, batch):
    times = {eager: [], compiled: []}
    for _ in range(10):
        for step, taken in times.items():
            start = time.perf_counter()
            step(*batch).item()
            taken.append((time.perf_counter() - start) * 1e3)
    slow, fast = min(times[eager]), min(times[compiled])
    print(f"  A step takes {fast:.2f} ms, and {slow:.2f} ms in eager: {slow / fast:.2f} times the speed.")


def main():
    warnings.filterwarnings("ignore", message=".*interpreter")
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)  # it remarks on the optimizer's profiler hook
    earlier = set(DUMP.glob("*/*/"))
    if torch.cuda.is_available():
        device, shape, options = "cuda", (32, 512, 256), {}
        print(f"Training on {torch.cuda.get_device_name()}")
        race(*train_and_compare(device, shape, {"debug_dir": DUMP / "triton"}))
    else:
        device, shape, options = "cpu", (2, 16, 64), {"cpu_target": "auto"}
        print("No GPU. Training on the CPU, with C++ kernels")
        race(*train_and_compare(device, (128, 64, 64), {**options, "debug_dir": DUMP / "cpp"}))
        if importlib.util.find_spec("triton"):  # it is installed only on Linux
            options = {"cpu_target": "interpreter"}
            print("Training a small block with the Triton kernels, under Triton's interpreter")
            train_and_compare(device, shape, {**options, "debug_dir": DUMP / "triton"})

    report = fusegen.explain(Block(shape[-1], heads=4).to(device), options=options)(torch.randn(shape, device=device))
    print(f"\nWhat the block compiles to:\n\n{report}")
    shown = next((kernel for kernel in report.kernels if "silu" in kernel.name), report.kernels[0])
    print(f"\nThe kernel {shown.name}:\n\n{shown.source}")
    print("Each graph has a folder with its kernels. Open a report, or run the wrapper.py beside it:")
    for folder in sorted(set(DUMP.glob("*/*/")) - earlier):
        print(f"  {folder.resolve() / 'index.html'}  ({len(list(folder.glob('kernels/*')))} kernels)")


if __name__ == "__main__":
    main()
