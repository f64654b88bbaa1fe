"""Updates of a cache touch only the new elements, however they are spelled."""

import pytest
import torch

from tests.compare import assert_matches_eager, assert_no_fallbacks
from tests.gpu_code import plan

LAYERS, HEADS, WIDTH = 3, 2, 8


def by_tensor(cache, new, at):
    cache[1][:, at] = new


def by_number(cache, new, at):
    cache[1][:, 5] = new[:, 0]


def by_slice(cache, new, at):
    cache[1, :, 3:5] = new


def index_copy(cache, new, at):
    cache[2].index_copy_(1, at, new)


def whole_index(cache, new, at):
    cache[:, :, at] = new


def accumulated(cache, new, at):
    cache[0][:, 3:5] += new


def flattened(cache, new, at):
    cache.view(-1, WIDTH)[at] = new[0]


def transposed(cache, new, at):
    cache[1].transpose(0, 1)[at] = new.transpose(0, 1)


def every_layer(cache, new, at):
    for layer in range(LAYERS):
        cache[layer][:, at] = new
        new = cache[layer][:, :2] + new
    return new


def returns_a_view(cache, new, at):
    cache[1][:, at] = new
    return cache[1, :, :4]


def reads_before(cache, new, at):
    old = cache[1][:, at]
    cache[1][:, at] = new
    return old + 1


def keeps_the_old_contents(cache, new, at):
    old = cache.clone()
    cache[1][:, at] = new
    return old, cache * 2


def shifts_within_itself(cache, new, at):
    cache[1][:, at] = cache[0][:, 1:3]
    cache[2][:, 1:] = cache[2][:, :-1].clone()


def functional_only(cache, new, at):
    return cache.select_scatter(cache[1].index_copy(1, at, new), 0, 1)


def put_back_elsewhere(cache, new, at):
    cache[0] = cache[1].index_copy(1, at, new)


def updates_a_product(cache, new, at):
    product = cache @ cache[0, 0, :WIDTH]
    before = product[1].sum()
    product[1][:, at] = new
    return product, before


SMALL = [by_tensor, by_number, by_slice, index_copy, whole_index, accumulated, flattened, transposed]
SMALL += [every_layer, returns_a_view, reads_before]
OTHERS = [keeps_the_old_contents, shifts_within_itself, functional_only, put_back_elsewhere, updates_a_product]


def arguments(length, device="cpu"):
    torch.manual_seed(0)
    cache, new = torch.randn(LAYERS, HEADS, length, WIDTH), torch.randn(HEADS, 2, WIDTH)
    return (cache * 4).round().to(device), new.to(device), torch.tensor([6, 1], device=device)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("update", SMALL + OTHERS)
def test_matches_eager(update, dynamic, device):
    assert_matches_eager(update, lambda: arguments(9, device), dynamic=dynamic)


@pytest.mark.parametrize("update", SMALL)
def test_moves_only_the_new_elements(update):
    cache, new, at = arguments(4096)
    planned = plan(update, cache, new, at)
    assert 0 < planned.moved_bytes <= 20 * new.nbytes < cache.nbytes / 100
    assert "Fallback" not in planned.graphs[0].generated.files["wrapper.py"]


def test_a_position_that_changes_from_call_to_call(device):
    def update(cache, new, at):
        cache[1][:, at : at + 2] = new

    def step(number):
        return *arguments(9 + number, device)[:2], number + 2

    step.steps = 3
    assert_matches_eager(update, step, dynamic=True)
    assert_no_fallbacks(update, step(0), dynamic=True)
    cache, new, _ = arguments(4096)
    assert plan(update, cache, new, 7, dynamic=True).moved_bytes <= 4 * new.nbytes


def test_the_backward_pass_sees_the_cache_as_it_was_read(device):
    def fn(weight, cache, new, at):
        before = (cache[1].clone() * weight).sum()
        cache[1][:, at] = new
        return before + (cache[1].clone() * weight).square().sum()

    def make():
        cache, new, at = arguments(9, device)
        return torch.ones(WIDTH, device=device, requires_grad=True), cache, new.round(), at

    assert_matches_eager(fn, make)


def overlapping_members(x, y):
    torch._foreach_add_([x, x], 1)
    torch._foreach_mul_([y[:3], y[2:]], [2, 3])
    torch._foreach_add_([x, y], [y, x], alpha=2)
    return x * y


def test_members_of_a_list_that_overlap_are_updated_in_order():
    got, want = ([torch.arange(5.0), torch.ones(5)] for _ in range(2))
    result = torch.compile(overlapping_members, backend="fusegen")(*got)
    torch.testing.assert_close([result, *got], [overlapping_members(*want), *want])
