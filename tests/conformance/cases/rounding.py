"""Arithmetic that must match eager bit for bit."""

import torch

from tests.conformance.inputs import randn
from tests.conformance.registry import case


@case
def exact_float32_arithmetic(device):
    """Separate ops are contracted into an FMA, or divide approximately."""

    def fn(a, b, c):
        return a * b + c, a / b, (a - c) / b.abs().amax(1, keepdim=True)

    return fn, lambda: tuple(randn(device, 17, 93, seed=i) for i in range(3))


@case
def exact_half_precision_chain(device):
    """A fused chain skips the roundings that eager makes between its ops."""

    def fn(a, b, c):
        return ((a * b + c) * a - b) / c, (a.half() + b.half()) * c.half()

    return fn, lambda: tuple(randn(device, 17, 93, seed=i, dtype=torch.bfloat16) for i in range(3))
