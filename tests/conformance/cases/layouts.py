"""Strides, stacked views and alignment."""

from tests.conformance.inputs import in_steps, randn, whole
from tests.conformance.registry import case


@case
def output_strides_follow_inputs(device):
    """Results come back contiguous where eager keeps a permuted layout."""

    def fn(nhwc, bias, col_major, row_major):
        return (nhwc + bias).relu(), col_major * row_major, row_major * col_major, col_major.double()

    return fn, lambda: (
        randn(device, 2, 5, 7, 3).permute(0, 3, 1, 2),
        randn(device, 3, 1, 1, seed=1),
        randn(device, 9, 14, seed=2).t(),
        randn(device, 14, 9, seed=3),
    )


@case
def chained_reshape_indexing(device):
    """Div/mod index expressions from stacked views are simplified wrongly."""

    def fn(x):
        y = (x + 1).permute(2, 0, 1).reshape(14, 15).flip(1)[1::3, ::2]
        windows = y.reshape(-1).roll(-7).unfold(0, 6, 4)
        return windows * 2, windows.sum(0), y.repeat(2, 3).t() - 1

    return fn, lambda: (whole(device, 5, 6, 7),)


@case
def misaligned_on_later_call(device):
    """A kernel built for 16-byte aligned pointers is reused on an offset input."""

    def fn(x, acc):
        acc.add_(x.float())
        return x * 2, x[1:].float().sum()

    def build(offset):
        x = whole(device, 1040).half()[offset : offset + 1024]
        return x, whole(device, 1040, seed=1)[offset : offset + 1024]

    return fn, in_steps(build, [0, 1, 3, 8])
