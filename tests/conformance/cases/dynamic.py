"""Sizes and Python scalars that change between calls."""

import torch
import torch.nn.functional as F

from tests.conformance.inputs import in_steps, randn, whole
from tests.conformance.registry import case


@case
def dynamic_reduction_length(device):
    """Block size, missing mask or divisor chosen for one length is reused for another."""

    def fn(x):
        return x.mean(1), x.amax(1), x - x.sum(1, keepdim=True)

    return fn, in_steps(lambda s: (whole(device, *s),), [(4, 32), (8, 64), (3, 65), (2, 2051), (7, 3)])


@case
def dynamic_zero_and_one(device):
    """Code built for general sizes meets a size of 1 (a broadcast) or 0."""

    def fn(x, y):
        total = x + y
        return total, total.sum(0)

    def build(rows):
        return whole(device, rows[0], 6), whole(device, rows[1], 6, seed=1)

    return fn, in_steps(build, [(5, 5), (9, 9), (9, 1), (1, 1), (0, 0), (4, 4)])


@case
def dynamic_formula_that_is_one(device):
    """A size such as `n // 2` is 1 and broadcasts, but is indexed as if it were as long as the other."""

    def fn(x):
        pooled = F.avg_pool1d(x[None], 4)[0]
        return pooled * x, x - x[:, ::8], pooled.expand(-1, 3) + 1

    return fn, in_steps(lambda width: (whole(device, 3, width),), [4, 5, 7, 6])


@case
def dynamic_one_in_replaced_symbols(device):
    """The size that broadcasts was guarded before its symbol turned out to be another input's."""

    def fn(x, y):
        return x[:, ::8] * x + y, y[:, ::8] * y

    return fn, in_steps(lambda width: (whole(device, 3, width), whole(device, 3, width, seed=1)), [4, 5, 7, 8])


@case
def python_scalar_changes_between_calls(device):
    """A Python float or int from an earlier call stays baked into the kernel."""

    def fn(x, limit, count):
        return (x * limit).clamp(max=limit), x + count, F.leaky_relu(x, limit)

    settings = [(0.5, 2), (0.75, 3), (1.25, 1), (-2.0, 2**33)]
    return fn, in_steps(lambda s: (randn(device, 60), *s), settings)


@case
def dynamic_positions_wrap_around(device):
    """Arithmetic on positions is taken for exact where int64 overflows, because a symbol hides the large factor."""

    def fn(x):
        return torch.arange(x.shape[0], device=x.device) * x.shape[0] * 2**30 * 2**30 >= 0

    return fn, in_steps(lambda length: (randn(device, length),), [5, 7, 9])
