"""Backward passes."""

import torch
import torch.nn.functional as F

from tests.conformance.inputs import ints, randn
from tests.conformance.registry import case


@case
def gradients_of_norm_and_loss(device):
    """Row and column reductions in one backward pass; ignored and smoothed labels."""

    def fn(x, weight, bias, labels):
        logits = F.layer_norm(x, x.shape[1:], weight, bias)
        return F.cross_entropy(logits, labels, ignore_index=3, label_smoothing=0.1)

    def make_args():
        leaves = [randn(device, *s, seed=i).requires_grad_() for i, s in enumerate([(37, 51), (51,), (51,)])]
        return *leaves, ints(device, 0, 6, 37)

    return fn, make_args


@case
def gradient_of_dropout(device):
    """The backward pass draws another mask than the forward pass did."""

    # The gradient is the backward's mask plus one minus the forward's: all ones if they agree.
    class Agrees(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kept):
            ctx.save_for_backward(kept)
            return x.sum()

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 - ctx.saved_tensors[0]), None

    def fn(x):
        kept = F.dropout(x, 0.5)
        return (kept.sum() - kept.detach().sum()) + Agrees.apply(x, kept.detach())

    return fn, lambda: (torch.ones(700, device=device, requires_grad=True),)
