"""The C++ target runs attention's loop, and stores no scores."""

import math
import shutil

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusegen
from tests.attention import test_long_contexts as long_contexts
from tests.attention import test_masked_keys as masked_keys
from tests.attention.conftest import flex_gradients_on_the_cpu  # noqa: F401
from tests.attention.test_kernels import heads
from tests.attention.test_long_contexts import short_runs  # noqa: F401
from tests.products.checks import BF16, assert_accurate, randn, strategies


def window(b, h, i, j):
    return (j <= i) & (i - j < 70)


@pytest.mark.parametrize("compiler", ["g++", "g++ -DFG_VECTOR_BYTES=32", "g++ -DFG_VECTOR_BYTES=16", "clang++"])
def test_a_window_at_each_width_of_vector(compiler, monkeypatch, three_threads):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    blocks, args = create_block_mask(window, None, None, 300, 300, "cpu"), heads("cpu", (2, 2, 300, 24), grad=False)
    report = fusegen.explain(lambda *args: flex_attention(*args, block_mask=blocks))(*args)
    torch.testing.assert_close(report.result, flex_attention(*args, block_mask=blocks))
    assert "attention" in strategies(report) and not report.library_calls
    assert sum(kernel.moved_bytes for kernel in report.kernels) < 4 * 4 * 300**2


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients(dtype, dynamic):
    def fn(q, k, v, bias):
        i, j = long_contexts.positions(q, k)
        return (q @ k.mT / 4 + bias).masked_fill(j > i, -math.inf).softmax(-1) @ v

    args = *heads("cpu", (2, 2, 70, 16), dtype), randn("cpu", 2, 70, 70, dtype=dtype, grad=True)
    assert "attention" in strategies(assert_accurate(fn, *args, dynamic=dynamic, times=4, attention="generated"))


def test_holes(short_runs):  # noqa: F811
    long_contexts.test_a_block_mask_with_holes_and_poisoned_keys(128, short_runs, "cpu")


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_value_reaches_just_the_rows_that_see_it(poison):
    masked_keys.test_a_value_reaches_just_the_rows_that_see_it(poison, {"attention": "generated"}, "cpu")


def test_few_queries_stay_with_the_librarys_products():
    q, k, v = (torch.randn(1, 2, rows, 16) for rows in (1, 64, 64))
    report = fusegen.explain(flex_attention)(q, k, v)
    torch.testing.assert_close(report.result, flex_attention(q, k, v))
    assert "attention" not in strategies(report)
