"""NaN, infinity and signed zero."""

import torch

from tests.conformance.inputs import INF, NAN, all_pairs, randn, tensor_of, whole
from tests.conformance.registry import case


@case
def nan_in_pointwise_min_max(device):
    """Hardware min and max discard a NaN that eager passes on."""

    def fn(a, b):
        clamped = a.clamp(-1, 1), a.clamp(min=b), a.clamp(2, -2), a.relu()
        return torch.maximum(a, b), torch.minimum(a, b), torch.fmax(a, b), clamped, ~(a < b)

    values = [NAN, -INF, -2.0, 0.5, INF]
    return fn, lambda: all_pairs(device, values, values)


@case
def nan_in_reductions(device):
    """Max, min and their indices skip NaN or mishandle rows made only of infinities."""

    def fn(x):
        return x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), tuple(x.max(1)), x.nansum(1)

    def make_args():
        x = whole(device, 6, 45)
        x[0, 0] = x[1, 44] = x[2, 20] = NAN
        x[2, 3], x[3], x[4] = INF, -INF, INF
        return (x,)

    return fn, make_args


@case
def signed_zero(device):
    """The sign of zero is lost; reciprocals turn that into infinities of the wrong sign."""

    def fn(x):
        constants = 1 / torch.full_like(x, -0.0), 1 / torch.full_like(x, 0.0)
        changed = 1 / (-x), 1 / (x + 0.0), 1 / x.abs(), 1 / x.ceil()
        return constants, changed, x.signbit(), torch.copysign(torch.ones_like(x), x)

    return fn, lambda: (tensor_of(device, [0.0, -0.0, -0.25, 0.25]),)


@case
def stable_sort_with_nan(device):
    """Sorting misplaces NaN, reorders ties, or lets padding lanes into the result."""

    def fn(x):
        up, down = x.sort(dim=1, stable=True), x.sort(dim=1, stable=True, descending=True)
        return tuple(up), tuple(down), x.topk(4, dim=1).values

    def make_args():
        x = whole(device, 4, 27)
        x[0, 5] = x[0, 19] = x[1, 26] = NAN
        x[1, 0], x[2, 26], x[2, 1] = INF, INF, -INF
        return (x,)

    return fn, make_args


@case
def softmax_masked_rows(device):
    """A running max of -inf poisons partly masked rows; fully masked rows must be NaN."""

    def fn(x, hidden):
        scores = x.masked_fill(hidden, -INF)
        return scores.softmax(1), scores.log_softmax(1), scores.logsumexp(1)

    def make_args():
        hidden = torch.zeros(3, 2100, dtype=torch.bool, device=device)
        hidden[0], hidden[1, :2090], hidden[2, 7:] = True, True, True
        return randn(device, 3, 2100), hidden

    return fn, make_args
