"""A long product leaves the checks of its indices to loops of their own, and so has no call among its multiplies."""

import math
from unittest import mock

import pytest
import torch

from fusegen.scheduler.placement import checks
from tests.compare import assert_bounds_error
from tests.gpu_code import plan
from tests.products.checks import BF16, assert_accurate, randn

GENERATED = {"products": "generated", "target": "auto" if torch.cuda.is_available() else "sm_90"}
PROGRAMS = {
    "picked": lambda x, w, at: (x @ w).float().log_softmax(1).gather(1, at[:, None]),
    "gathered rows": lambda x, w, at: x[at - 3] @ w,
    "gathered twice": lambda x, w, at: x @ w + w[0, at[at]][:, None],
}


@pytest.fixture
def at_any_size():
    with mock.patch.multiple(checks, SHARE=math.inf, GROUP_ROWS=1):
        yield


def arguments(device):
    return randn(device, 90, 16), randn(device, 16, 24), torch.randint(24, (90,), device=device)


def asserting(sources):
    """For each kernel that has a check: whether it multiplies."""
    return {"tl.dot" in source for source in sources if "device_assert" in source}


@pytest.mark.parametrize("fn", PROGRAMS.values(), ids=PROGRAMS)
def test_the_result_is_the_same(fn, at_any_size, device):
    report = assert_accurate(fn, *arguments(device), **GENERATED)
    assert asserting(kernel.source for kernel in report.kernels) == {False}


@pytest.mark.parametrize("fn", PROGRAMS.values(), ids=PROGRAMS)
def test_an_index_out_of_range_is_still_refused(fn, at_any_size):
    *args, at = arguments("cpu")
    at[77] = 10**5
    options = {"products": "generated", "target": "sm_90", "cpu_target": "interpreter"}
    assert_bounds_error(torch.compile(fn, backend="fusegen", options=options), (*args, at))


@pytest.mark.parametrize(("words", "multiplies"), [(100_000, False), (512, True)])
def test_only_a_product_that_takes_time_gives_up_its_checks(words, multiplies):
    args = torch.empty(4096, 512, dtype=BF16), torch.empty(512, words, dtype=BF16), torch.zeros(4096, dtype=torch.int64)
    (graph,) = plan(PROGRAMS["picked"], *args, runs=False, products="generated").graphs
    assert asserting(graph.generated.files.values()) == {multiplies}
