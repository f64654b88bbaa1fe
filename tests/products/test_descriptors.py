"""The copy engine's rules: the scheduler keeps them, and the interpreter raises where a kernel does not."""

from unittest import mock

import pytest
import torch

import fusegen
from fusegen.runtime.triton.descriptors import Copy, broken_rule
from tests.gpu_code import with_tilings
from tests.products.checks import BF16, randn

OPTIONS = {"products": "generated", "target": "sm_90"}


@pytest.fixture(autouse=True)
def descriptors_wherever_they_may_be():
    with with_tilings(lambda tilings: [tiling._replace(copies_loads=True, copies_stores=True) for tiling in tilings]):
        yield


def uses(report, access):
    return any(f"_tiles.{access}(" in kernel.source for kernel in report.kernels)


def into_a_cat(x, w, rest):
    h = x.sin()
    return torch.cat([(h @ w.T).relu(), h, rest[:, : -w.shape[0] % 8], *rest.split(8, 1)], 1)


def cat_arguments(device, cols):
    return randn(device, 48, 32), randn(device, cols, 32), randn(device, 48, 56)


def grouped(x, w, ends, is_turned):
    return torch._grouped_mm(x.T.contiguous() if is_turned else x, w.mT, ends).relu()


def group_arguments(device, is_turned):
    return randn(device, 48, 48), randn(device, 3, 32, 48), torch.tensor([3, 21, 48], device=device).int(), is_turned


@pytest.mark.parametrize("cols", [30, 32])
def test_a_store_into_a_slice_spares_its_neighbour(cols, device):
    report = fusegen.explain(into_a_cat, options=OPTIONS)(*(args := cat_arguments(device, cols)))
    assert uses(report, "store") == (cols % 8 == 0)
    torch.testing.assert_close(report.result, into_a_cat(*args), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_group_starts_at_any_row(is_turned, device):
    x, w, ends, _ = args = group_arguments(device, is_turned)
    report = fusegen.explain(grouped, options=OPTIONS)(*args)
    assert uses(report, "load")
    pieces = (x.T if is_turned else x).tensor_split(ends[:-1].tolist())
    torch.testing.assert_close(
        report.result, torch.cat([a @ b.T for a, b in zip(pieces, w)]).relu(), atol=0.05, rtol=0.02
    )


def test_an_unaligned_input_that_is_also_written(device):
    def fn(x, w):
        x[:, :32] = x[:, 32:] @ w
        return x + 1

    flat, w = randn(device, 48 * 64 + 1), randn(device, 32, 32)
    ours, eagers = (each[1:].view(48, 64) for each in (flat, flat.clone()))
    got = torch.compile(fn, backend="fusegen", options=OPTIONS)(ours, w)
    torch.testing.assert_close((got, ours), (fn(eagers, w), eagers), atol=0.05, rtol=0.02)


@pytest.mark.parametrize(
    ("fn", "args", "rule"),
    [
        (into_a_cat, cat_arguments("cpu", 30), "end on a piece"),
        (grouped, group_arguments("cpu", True), "starts on a piece"),
    ],
    ids=["store", "load"],
)
def test_the_interpreter_raises_without_the_proof(fn, args, rule):
    def only_the_layout(copy, divides):
        return broken_rule(copy._replace(first=0, is_store=False), divides)

    with (
        mock.patch("fusegen.scheduler.kernels.descriptors.broken_rule", only_the_layout),
        pytest.raises(Exception, match=rule),
    ):
        torch.compile(fn, backend="fusegen", options=OPTIONS)(*args)


@pytest.mark.parametrize(
    "change",
    [
        {"start": 4},
        {"strides": (36, 1)},
        {"strides": (64, 2)},
        {"strides": (0, 1)},
        {"shape": (2**31, 32)},
        {"width": 4},
    ],
    ids=str,
)
def test_each_rule_can_be_broken(change):
    copy = Copy(BF16.itemsize, 8, (48, 32), (64, 1), 16, 16, is_store=True)
    assert broken_rule(copy) is None and broken_rule(copy._replace(**change))
