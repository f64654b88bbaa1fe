"""Reductions and scans."""

import torch
import torch.nn.functional as F

from tests.conformance.inputs import ints, randn, tensor_of, whole
from tests.conformance.registry import case


@case
def argmax_ties(device):
    """The first of several equal extremes must win, across lanes and across blocks."""

    def fn(x):
        return x.argmax(1), x.argmin(1), x.argmax(0), x.argmax(), x.float().min(1).indices

    def make_args():
        x = ints(device, 0, 3, 3, 1500, dtype=torch.int32)
        x[0, :1100], x[1] = 1, 1
        return (x,)

    return fn, make_args


@case
def reduction_tail_lanes(device):
    """Lanes past the end feed a non-neutral value into the reduction."""

    def fn(x, i):
        sums = (x + 1).sum(1), (x * 0.0).exp().sum(1), torch.ones_like(x).sum(1)
        return sums, x.amax(1), (-x).amin(1), (x < 0).all(1), x.sign().prod(1), i.amax(1)

    return fn, lambda: (
        ints(device, -9, -1, 5, 131, dtype=torch.float32),
        ints(device, -(2**62), -(2**61), 5, 131),
    )


@case
def reductions_over_different_axes(device):
    """Equal axis lengths let row and column reductions be fused as if they were alike."""

    def fn(x):
        rows, cols = x.sum(1), x.sum(0)
        return x - rows[:, None] - cols, x - rows, torch.where(cols > 0, cols, x).amax(1)

    return fn, lambda: (whole(device, 33, 33),)


@case
def variance_with_large_mean(device):
    """E[x^2] - E[x]^2 cancels; results are cast to bf16 so any stable method passes."""

    def fn(x):
        normed = F.layer_norm(x, x.shape[1:]) + 8
        return x.var(1).bfloat16(), x.std(correction=0).bfloat16(), normed.bfloat16()

    return fn, lambda: (whole(device, 4, 601) + 30000,)


@case
def empty_tensors(device):
    """Zero-length loops must give identities, and must not launch an empty grid."""

    def fn(none, x, no_rows):
        reduced = none.sum(1), none.prod(1), none.mean(1), (none > 0).all(1), none.sum(0)
        return reduced, none.exp(), torch.cat([none, x, none], 1), F.pad(none, (2, 1)), x[no_rows]

    return fn, lambda: (randn(device, 5, 0), randn(device, 5, 3), tensor_of(device, [], torch.int64))


@case
def cumsum_carry_and_axis(device):
    """A scan loses its carry between blocks, or breaks on a broadcast or outer axis."""

    def fn(long_row, x, bias):
        backwards = x.flip(1).cumsum(1).flip(1)
        return long_row.cumsum(0), (x * bias).cumsum(0), backwards - x.sum(1, keepdim=True)

    return fn, lambda: (whole(device, 4099), whole(device, 141, 7), whole(device, 7, seed=1))
