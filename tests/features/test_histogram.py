"""Small histograms are generated, and put every element in eager's bin."""

import pytest
import torch

from tests.compare import assert_matches_eager, assert_no_fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, pytest.param(torch.int32, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("bins, low, high", [(8, 0, 7), (1, -2, 2), (30, -1, 2)])
def test_histc(bins, low, high, dtype, device):
    values = torch.arange(-30, 90, dtype=torch.float64) / 10  # many lie on an edge
    if dtype.is_floating_point:
        values[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    args = (values.to(device, dtype).view(10, 12).t(),)

    def fn(x):
        return torch.histc(x, bins, low, high)

    assert_matches_eager(fn, lambda: args, exact=True)
    assert_no_fallbacks(fn, args)
