"""Equal layers are printed once, and those that only look equal are not."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusegen.codegen import wrapper
from fusegen.runtime.cpp import toolchain
from tests.gpu_code import plan

pytestmark = pytest.mark.quick


def printed_and_launched(step):
    def fn(x, *biases):
        for number, bias in enumerate(biases):
            x = torch.linalg.matrix_exp(step(x, bias, number))  # a call keeps the layers apart
        return x

    printer = mock.Mock(wraps=wrapper.PRINTERS["triton"])
    with mock.patch.dict(wrapper.PRINTERS, triton=printer):
        planned = plan(fn, torch.empty(8, 8), *torch.empty(4, 8).unbind(), runs=False)
    return printer.call_count, len(planned.launches)


def test_equal_layers_are_printed_once_whatever_they_draw():
    printed, launched = printed_and_launched(lambda x, bias, _: F.dropout(x.T + bias, 0.25))
    assert printed <= 2 and launched == 4  # only the first may not overwrite its input


@pytest.mark.parametrize("cpu_target", ["interpreter", "cpp"] if toolchain.compiler() else ["interpreter"])
def test_equal_layers_draw_their_own_numbers(cpu_target, device):
    def fn(x, weight):
        results = []
        for _ in range(4):
            results.append(x := F.dropout((x + 1) @ weight, 0.5))
        return results

    args = torch.ones(32, 32, device=device), torch.ones(32, 32, device=device)
    results = torch.compile(fn, backend="fusegen", options={"cpu_target": cpu_target})(*args)
    assert all(0.4 < ((a == 0) == (b == 0)).float().mean() < 0.6 for a, b in itertools.combinations(results, 2))


STEPS = {
    "constants": lambda x, y, n: x * (n + 2) + y,
    "signs of zero": lambda x, y, n: 1 / torch.where(x > y, x, [0.0, -0.0][n % 2]),
    "operands": lambda x, y, n: x - y if n % 2 else y - x,
    "one buffer twice": lambda x, y, n: x * (x if n % 2 else y),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_layers_that_differ_keep_their_own_kernels(step, device):
    def fn(x, *others):
        results = []
        for number, y in enumerate(others):
            results.append(x := step(x, y, number))
            x = torch.kthvalue(x.nan_to_num(0, 3, -3).expand(2, -1), 1, 0).values  # a call keeps the layers apart
        return results

    args = [torch.randn(40, device=device) for _ in range(5)]
    torch.testing.assert_close(torch.compile(fn, backend="fusegen")(*args), fn(*args), rtol=0, atol=0)
