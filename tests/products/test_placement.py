"""Programs that nearly qualify for a placement, and that it would get wrong."""

import pytest
import torch

from tests.compare import assert_matches_eager


def alternate_rows(x, w, v, rows, target):
    out = x.new_zeros(2 * len(x), w.shape[1])
    out[2 * rows] = x @ w
    out[2 * rows + 1] = x @ v
    return out


def added_to_a_sibling(x, w, v, rows, target):
    return (x @ w).relu().index_add(0, rows, x @ v)


def overlapping_slices(x, w, v, rows, target):
    target[:, :48] = x @ w
    target[:, 16:64] = x @ v


def picked_by_its_own_pick(x, w, v, rows, target):
    y = x @ w
    return y.amax(1) - y.gather(1, y.gather(1, rows[:, None]).abs().long() % 48)[:, 0]


def picked_by_the_parts_of_a_cat(x, w, v, rows, target):
    y = x @ w
    parts = (y.gather(1, at[:, None]).expand(-1, width) for at, width in ((rows, 16), (rows.flip(0), 32)))
    return y.amax(1), torch.cat([*parts], 1)


@pytest.mark.parametrize(
    "fn", [alternate_rows, added_to_a_sibling, overlapping_slices, picked_by_its_own_pick, picked_by_the_parts_of_a_cat]
)
def test_beside_products(fn, device):
    def make_args():
        torch.manual_seed(0)
        x, w, v = (torch.randint(-3, 4, shape, device=device).float() for shape in ((48, 32), (32, 48), (32, 48)))
        return x, w, v, torch.randperm(48, device=device), torch.ones(48, 80, device=device)

    assert_matches_eager(fn, make_args, exact=True, options={"products": "generated"})


def test_a_value_that_indexes_itself(device):
    def fn(x):
        order = (x * 7 + 3) % 64
        return order[order]

    assert_matches_eager(fn, lambda: (torch.arange(64, device=device),), exact=True)
