"""Pooling: eager's values and indices, one kernel each way, and gradients that gather."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.checks import assert_generated, uses_atomics

GEOMETRIES = {
    "resnet": {"kernel_size": 3, "stride": 2, "padding": 1},
    "disjoint": {"kernel_size": 2},
    "gaps": {"kernel_size": 2, "stride": 3, "ceil_mode": True},
    "uneven": {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 0), "ceil_mode": True},
    "large": {"kernel_size": 7, "stride": 1, "padding": 3},
}
DILATED = {"kernel_size": 3, "stride": (2, 1), "padding": 1, "dilation": (3, 2)}


def image(device, dtype=torch.float32):
    return torch.randn(2, 3, 9, 10, device=device).to(dtype).requires_grad_()


@pytest.mark.parametrize("geometry", [*GEOMETRIES.values(), DILATED], ids=[*GEOMETRIES, "dilated"])
def test_max_pool(geometry, device):
    report = assert_generated(lambda x: F.max_pool2d(x, **geometry), image(device), exact=True)
    assert not uses_atomics(report)


@pytest.mark.parametrize("name", ["resnet", "large"])
def test_max_pool_breaks_ties_as_eager_does(name, device):
    x = torch.randint(3, (1, 2, 9, 10), device=device).float()
    x[0, 0, :5, :5], x[0, 1, 4:6, 4:6] = -math.inf, math.nan
    assert_generated(lambda x: F.max_pool2d(x, **GEOMETRIES[name], return_indices=True), x, exact=True)


def test_max_pool_saves_one_byte_for_each_output(device):
    x = image(device, torch.bfloat16).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_generated(lambda x: F.max_pool2d(x, 3, 2, 1), x, kernels=2, exact=True)
    result = torch.compile(lambda x: F.max_pool2d(x, 3, 2, 1), backend="fusegen")(x)
    assert [(t.dtype, t.shape) for t in result.grad_fn.saved_tensors] == [(torch.uint8, result.shape)]


def test_our_pooling_ops_also_run_in_aten():
    def pool(x):
        return F.max_pool2d(x, **DILATED, ceil_mode=True, return_indices=True)

    x = image("cpu")
    got, want = torch.compile(pool, backend="fusegen", options={"cpu_target": "aten"})(x), pool(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), x) for result, _ in (got, want)))


@pytest.mark.parametrize("counts_padding", [True, False])
@pytest.mark.parametrize("name", ["resnet", "uneven", "large"])
def test_average_pool(name, counts_padding, device):
    report = assert_generated(
        lambda x: F.avg_pool2d(x, **GEOMETRIES[name], count_include_pad=counts_padding), image(device)
    )
    assert not uses_atomics(report)


@pytest.mark.parametrize("pool", [F.adaptive_avg_pool2d, F.adaptive_max_pool2d])
@pytest.mark.parametrize(("size", "dynamic"), [((1, 1), False), ((4, 5), False), ((18, 13), False), ((4, 3), True)])
def test_adaptive_pool(pool, size, dynamic, device):
    assert not uses_atomics(assert_generated(lambda x: pool(x, size), image(device), dynamic=dynamic))


@pytest.mark.parametrize("pool", [F.max_pool3d, F.avg_pool3d])
def test_volumes_of_any_size(pool, device):
    x = torch.randn(2, 3, 5, 6, 7, device=device, requires_grad=True)
    assert_generated(lambda x: pool(x, (2, 3, 2), 2, (0, 1, 1)), x, dynamic=True)
