"""Custom ops are called as they are, and those that mutate work on the caller's own memory."""

import pytest
import torch
from torch import Tensor

import fusegen
from tests.compare import assert_matches_eager
from tests.gpu_code import plan

SEEN = []


@torch.library.custom_op("features::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    SEEN.append(x.stride())
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("features::add_into", mutates_args=("target",))
def add_into(target: Tensor, source: Tensor, scale: float = 1.0) -> None:
    SEEN.append(target.data_ptr())
    target += source * scale


@torch.library.custom_op("features::write", mutates_args=("out",))
def write(x: Tensor, out: Tensor) -> None:
    out.copy_(x * 2)


@torch.library.custom_op("features::count", mutates_args=("counters", "extra"))
def count(x: Tensor, counters: list[Tensor], extra: Tensor | None) -> tuple[Tensor, Tensor]:
    for number, counter in enumerate([*counters, *([] if extra is None else [extra])]):
        counter += number + 1
    return x + 1, x - 1


count.register_fake(lambda x, counters, extra: (torch.empty_like(x), torch.empty_like(x)))


def test_gradients_and_eagers_strides(device):
    def fn(x):
        return cube((x + 1).t()).sin().sum()

    SEEN.clear()
    assert_matches_eager(fn, lambda: (torch.linspace(-1, 0, 12, device=device).view(3, 4).requires_grad_(),))
    assert SEEN == [(1, 4), (1, 4)]
    report = fusegen.explain(fn)(torch.randn(3, 4, device=device))
    assert [call.op for call in report.library_calls] == ["features.cube.default"] and not report.fallbacks


def whole(cache, x):
    add_into(cache, x, 2.0)


def row(cache, x):
    add_into(cache[2], x)


def rows(cache, x):
    add_into(cache[1:3], x)


def column(cache, x):
    add_into(cache.t()[1], x[0])


def twice(cache, x):
    add_into(cache[0], x)
    y = cache[0] * 2
    add_into(cache[1], y)
    return y + cache[1]


def after_a_scatter(cache, x):
    cache[0, 1:] = 5
    add_into(cache[3], x)


def keeps_the_old_contents(cache, x):
    old = cache.clone()
    add_into(cache, x)
    return old + cache


def on_a_copy(cache, x):
    copy = cache.clone()
    add_into(copy[1:], x)
    return copy


def reads_its_own_base(cache, x):
    add_into(cache[0], cache[1])


def fills_an_empty_tensor(cache, x):
    first, second = torch.empty_like(x), torch.empty_like(x)
    write(x + 1, first)
    write(first, second)
    return first - second


def lists_and_results(cache, x):
    return *count(x, [cache[0], cache[1]], None), *count(x, [cache[2]], x * 1), cache * 2


IN_PLACE = [whole, row, rows, column, twice, after_a_scatter]
OTHERS = [keeps_the_old_contents, on_a_copy, reads_its_own_base, fills_an_empty_tensor]


def arguments(device, length=5):
    return torch.arange(length * 6.0, device=device).view(length, 6), torch.arange(6.0, device=device)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fn", [*IN_PLACE, *OTHERS, lists_and_results])
def test_mutation_matches_eager(fn, dynamic, device):
    assert_matches_eager(fn, lambda: arguments(device), dynamic=dynamic)


@pytest.mark.parametrize("fn", [whole, row, rows])
def test_an_input_that_starts_inside_its_storage(fn, device):
    def inside():
        cache, x = arguments(device, 8)
        return cache[2:7].detach(), x

    assert_matches_eager(fn, inside)


@pytest.mark.parametrize("fn", IN_PLACE)
def test_mutation_needs_no_copy(fn):
    cache, x = arguments("cpu", 4096)
    SEEN.clear()
    assert plan(fn, cache, x).moved_bytes <= 10 * x.nbytes
    assert SEEN and all(0 <= address - cache.data_ptr() < cache.nbytes for address in SEEN)


def test_an_empty_output_is_not_filled_first():
    cache, x = arguments("cpu")
    assert plan(fills_an_empty_tensor, cache, x).moved_bytes == 5 * x.nbytes


def test_mutation_with_kernels_left_to_aten():
    assert_matches_eager(on_a_copy, lambda: arguments("cpu"), options={"cpu_target": "aten"})
    assert_matches_eager(keeps_the_old_contents, lambda: arguments("cpu"), options={"cpu_target": "aten"})


def test_effects_keep_their_order(device, capfd):
    def fn(x):
        torch.ops.aten._print("first")
        y = x + 1
        torch.ops.aten._print("second")
        return y

    torch.compile(fn, backend="fusegen", fullgraph=True)(torch.ones(2, device=device))
    assert capfd.readouterr().out.split() == ["first", "second"]
