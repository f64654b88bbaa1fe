"""Indexing, padding and concatenation."""

import torch
import torch.nn.functional as F

from tests.conformance.inputs import ints, randn, tensor_of, whole
from tests.conformance.registry import case


@case
def negative_indices(device):
    """Negative indices, loaded or computed, must wrap once by the right axis length."""

    def fn(x, rows, cols):
        counted = torch.arange(-4, 3, device=x.device)
        marked = x.clone()
        marked[rows, cols] = 99.0
        return x[rows], x[:, cols], x[rows, cols], x[counted], x[-40:-1, -3:] * 2, marked

    return fn, lambda: (
        randn(device, 7, 12),
        tensor_of(device, [-1, -7, 3, -2], torch.int64),
        tensor_of(device, [-12, 11, -5, 0], torch.int32),
    )


@case
def duplicate_indices_accumulate(device):
    """Colliding updates are lost unless atomic; include_self must be honoured."""

    def fn(base, where, amounts):
        summed = base.index_put((where,), amounts, accumulate=True)
        peak = base.scatter_reduce(0, where, amounts - 20, "amax", include_self=False)
        return summed, peak, base.index_add(0, where, amounts, alpha=2)

    return fn, lambda: (whole(device, 9), ints(device, 0, 6, 777), whole(device, 777, seed=1))


@case
def pad_around_computed_values(device):
    """The fused producer runs on padding lanes, or the fill value is dropped."""

    def fn(x, single):
        around = F.pad(x.cos() + 2, (2, 3, 1, 0), value=-4.0), F.pad(x, (1, 1)).exp()
        nested = F.pad(F.pad(x, (1, -2), value=1.0), (-3, 2), value=2.0)
        return around, nested, F.pad(single, (4, 4)), F.pad(x.sum().reshape(1), (2, 0))

    return fn, lambda: (whole(device, 6, 13), tensor_of(device, [6.5]))


@case
def backward_of_slices_and_ties(device):
    """Gradients through strided slices, repeated gathers, diagonals and tied maxima."""

    # Inputs require grad: compare the gradients of the output as well as its value.
    def fn(x, diag, rows):
        patched = torch.diagonal_scatter(x, diag, 1)
        return patched.sum() + (x[1::2, ::3] ** 2).sum() + x[rows].sum() + x.amax(1).sum()

    return fn, lambda: (
        whole(device, 10, 10).requires_grad_(),
        whole(device, 9, seed=1).requires_grad_(),
        ints(device, 0, 4, 30),
    )
