"""Foreach ops and optimizers."""

import torch

from tests.conformance.inputs import ints, randn, tensor_of, whole
from tests.conformance.registry import case


@case
def foreach_ragged_mixed_list(device):
    """One kernel has to serve members of different dtype, rank and layout, some empty."""

    def fn(xs):
        scaled = torch._foreach_mul(xs, 1.5)
        return scaled, torch._foreach_add(xs, [1, 2, 3, 4, 5, 6]), torch._foreach_norm(scaled, 1)

    def make_args():
        shaped = [whole(device, 1025), whole(device, 0, 3), tensor_of(device, 2.0), whole(device, 6, 9).t()]
        return (shaped + [whole(device, 7).half(), ints(device, -5, 5, 13, dtype=torch.int32)],)

    return fn, make_args


@case
def foreach_keywords_and_broadcast(device):
    """alpha= or value= is ignored, or a broadcast operand is indexed at full size."""

    def fn(xs, ys, scale):
        keyed = torch._foreach_sub(xs, ys, alpha=3), torch._foreach_addcmul(xs, xs, ys, value=-0.5)
        return keyed, torch._foreach_mul(xs, scale), [t.amax() for t in torch._foreach_neg(xs)]

    return fn, lambda: (
        [whole(device, 8, 5), whole(device, 300, seed=1), whole(device, 4, 4, seed=2)],
        [whole(device, 5, seed=3), whole(device, 300, seed=4), whole(device, 4, 1, seed=5)],
        tensor_of(device, 0.25),
    )


@case
def foreach_aliased_lists(device):
    """Members are slices of one flat buffer, and one list is passed as both operands."""

    def fn(parts, flat):
        torch._foreach_mul_(parts, parts)
        return flat.sum()

    def make_args():
        flat = whole(device, 200)
        return [flat[1:36].view(5, 7), flat[36:39], flat[50:199]], flat

    return fn, make_args


@case
def adamw_two_steps(device):
    """0-dim step counters and moment buffers are read at the wrong point in the update."""

    def fn(params, grads, means, squares, steps, lr):
        for _ in range(2):
            torch._foreach_add_(steps, 1)
            torch._foreach_mul_(params, 1 - lr * 0.1)
            torch._foreach_lerp_(means, grads, 0.2)
            torch._foreach_mul_(squares, 0.9)
            torch._foreach_addcmul_(squares, grads, grads, value=0.1)
            denoms = torch._foreach_sqrt(torch._foreach_div(squares, [1 - 0.9**t for t in steps]))
            torch._foreach_add_(denoms, 1e-6)
            moves = torch._foreach_mul(means, [-lr / (1 - 0.8**t) for t in steps])
            torch._foreach_addcdiv_(params, moves, denoms)

    def make_args():
        shapes = [(33, 17), (17,), (1,), (2, 3, 4)]
        p, g, m, v = ([randn(device, *s, seed=10 * k + i) for i, s in enumerate(shapes)] for k in range(4))
        steps = [tensor_of(device, float(i)) for i in range(len(shapes))]
        return p, g, m, [t.abs() for t in v], steps, tensor_of(device, 0.05)

    return fn, make_args
