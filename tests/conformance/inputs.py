"""Seeded inputs that hold the same values on every device."""

import torch

NAN, INF = float("nan"), float("inf")


def randn(device, *shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(device=device, dtype=dtype)


def ints(device, low, high, *shape, seed=0, dtype=torch.int64):
    """Whole numbers in [low, high)."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, shape, generator=generator).to(device=device, dtype=dtype)


def whole(device, *shape, seed=0):
    """Small whole numbers as floats, which sum exactly in any order."""
    return ints(device, -8, 9, *shape, seed=seed, dtype=torch.float32)


def tensor_of(device, values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device)


def all_pairs(device, left, right, dtype=torch.float32):
    """Two vectors that between them pair each of `left` with each of `right`."""
    a, b = tensor_of(device, left, dtype), tensor_of(device, right, dtype)
    return a.repeat_interleave(len(right)), b.repeat(len(left))


def in_steps(build, settings):
    """A `make_args` for several calls of one compiled function: call `i` gets `build(settings[i])`."""

    def make_args(step=0):
        return build(settings[step])

    make_args.steps = len(settings)
    return make_args
