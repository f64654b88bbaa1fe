"""Python loops that Dynamo has unrolled."""

import pytest
import torch

from tests.lowering.checks import assert_generated
from tests.recurrences.programs import MIXING, NEAR_MISSES, POINTWISE


def operands(device, trains, steps=20, dtype=torch.float64):
    shapes = (steps, 3, 4), (steps, 3, 4), (4, 4)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=trains) for shape in shapes]


def using_all(fn):
    return lambda a, b, w: fn(a, b, w) + 0 * (a[0, 0, 0] + b[0, 0, 0] + w[0, 0])


def launches(report):
    return sum(kernel.launches for kernel in report.kernels) + len(report.library_calls)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("fn", POINTWISE)
def test_a_step_that_is_pointwise_in_its_carries_runs_in_one_kernel(fn, trains, device):
    report = assert_generated(using_all(fn), *operands(device, trains))
    assert any("recurrence" in kernel.strategy for kernel in report.kernels), str(report)
    assert launches(report) < 16, str(report)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("fn", MIXING)
def test_a_step_that_mixes_its_carries_is_compiled_once(fn, trains, device):
    report = assert_generated(using_all(fn), *operands(device, trains))
    assert any("rolled into" in loop.verdict for loop in report.loops), str(report)
    assert launches(report) < 36, str(report)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("fn", NEAR_MISSES)
def test_near_misses(fn, trains, device):
    assert_generated(using_all(fn), *operands(device, trains))
