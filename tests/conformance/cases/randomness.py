"""Random numbers. The cases return facts about the draws, so the generator need not match eager's."""

import torch
import torch.nn.functional as F

from tests.conformance.registry import case


@case
def random_draws_are_distinct(device):
    """Separate draws are merged by CSE, or blocks reuse the same counter values."""

    def fn(x):
        a, b = torch.rand_like(x), torch.rand_like(x)
        same_mask = (F.dropout(x, 0.5) == F.dropout(x, 0.5)).all()
        in_range = ((a >= 0) & (a < 1)).all() & ((a.mean() - 0.5).abs() < 0.1)
        return (a == b).all(), same_mask, (a[:2048] == a[2048:]).all(), in_range

    return fn, lambda: (torch.ones(4096, device=device),)
