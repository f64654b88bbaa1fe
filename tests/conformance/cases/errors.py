"""Programs on which eager raises."""

import torch

from tests.conformance.inputs import randn, tensor_of
from tests.conformance.registry import error_case


@error_case
def index_past_the_end(device):
    """An out-of-range row is read silently because the flat offset is still in bounds."""

    def fn(x, rows):
        return x[:4][rows] + 1

    return fn, lambda: (randn(device, 8, 5), tensor_of(device, [0, 4], torch.int64))


@error_case
def negative_index_in_gather(device):
    """gather wraps a negative index as plain indexing does."""

    def fn(x, cols):
        return x.gather(1, cols) + 1

    return fn, lambda: (randn(device, 2, 5), tensor_of(device, [[1], [-2]], torch.int64))
