"""Mutation and aliasing."""

import torch
import torch.nn.functional as F

from tests.conformance.inputs import randn, whole
from tests.conformance.registry import case


@case
def read_before_and_after_mutation(device):
    """A lazily computed value is evaluated after its input has been overwritten."""

    def fn(x):
        early, early_total = x.cos(), x.sum(0)
        x.mul_(3).sub_(1)
        return early, early_total, x.cos()

    return fn, lambda: (whole(device, 19, 33),)


@case
def inplace_from_own_transpose(device):
    """The write-back is fused with a transposed read of the same buffer."""

    def fn(x):
        x.sub_(x.t() * 0.5)
        return x.sum(1)

    return fn, lambda: (whole(device, 61, 61),)


@case
def inplace_from_shifted_self(device):
    """The temporary that separates overlapping source and destination is removed."""

    def fn(history, newest):
        history[:, 3:] = history[:, :-3].clone()
        history[:, :3] = newest
        return history.amax(1)

    return fn, lambda: (randn(device, 3, 1301), randn(device, 3, 3, seed=1))


@case
def swap_two_inputs(device):
    """Two write-backs each need the other's old contents, so one needs a temporary."""

    def fn(a, b):
        held = a.clone()
        a.copy_(b)
        b.copy_(held)

    return fn, lambda: (randn(device, 515), randn(device, 515, seed=1))


@case
def overlapping_input_views(device):
    """A write through one input must show in another input that overlaps it."""

    def fn(left, right):
        before = right * 2
        left.neg_()
        return before, right * 2

    def make_args():
        base = randn(device, 300)
        return base[10:210], base[90:290]

    return fn, make_args


@case
def same_tensor_passed_twice(device):
    """Two parameters are assumed to be different tensors."""

    def fn(a, b):
        a.add_(4)
        b.mul_(b)
        return a - 1

    return fn, lambda: (whole(device, 130),) * 2


@case
def mutate_gapped_view(device):
    """A write-back to a non-dense input touches the elements between its own."""

    def fn(x):
        x.clamp_(min=0).add_(10)
        x.diagonal().zero_()

    return fn, lambda: (randn(device, 30, 50)[1::2, 3::4],)


@case
def identity_ops_return_fresh_storage(device):
    """Removing a no-op makes an output share storage with the input."""

    def fn(x):
        return x * 1, x - 0, x.clone(), F.pad(x, (0, 0)), torch.cat([x]), x.repeat(1, 1)

    return fn, lambda: (randn(device, 6, 11),)


@case
def output_aliasing_pattern(device):
    """Equal outputs must stay separate, and views of one result must stay shared."""

    def fn(x, state):
        first, second = x.tanh(), x.tanh()
        state.copy_(second)
        return first, second, first.t(), first[2:, 1], x[1], state

    return fn, lambda: (randn(device, 7, 9), randn(device, 7, 9, seed=1))
