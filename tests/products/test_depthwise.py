"""Depthwise convolutions as loops."""

import pytest
import torch
import torch.nn.functional as F

from tests.gpu_code import plan, with_gpu_passes
from tests.products.checks import assert_accurate, randn

CONVOLUTIONS = {
    "same": ((2, 8, 8, 12), (3, 3), {"padding": 1}),
    "odd": ((1, 5, 7, 11), (3, 3), {}),
    "strided": ((2, 8, 12, 9), (3, 3), {"stride": 2, "padding": 1}),
    "wide": ((2, 4, 8, 8), (5, 5), {"padding": 2}),
    "dilated": ((2, 4, 9, 8), (2, 3), {"dilation": 2, "stride": (3, 1), "padding": (1, 2)}),
    "causal": ((2, 8, 21), (4,), {"padding": 3}),
    "large": ((2, 8, 9, 14), (7, 7), {"padding": 3}),
    "large and strided": ((1, 4, 13, 12), (9, 7), {"stride": 2, "padding": 4, "dilation": (1, 2)}),
    "long": ((2, 8, 50), (35,), {"padding": 17}),
    "long and strided": ((1, 4, 90), (70,), {"padding": 30, "stride": 2}),
    "far apart": ((1, 8, 14, 15), (3, 3), {"padding": 6, "dilation": 6}),
    "volume": ((1, 4, 4, 5, 6), (3, 1, 3), {"padding": 1}),
}


def layer(x, weight, bias, **settings):
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    return F.silu(convolve(x, weight, bias, groups=x.shape[1], **settings))


def inputs(device, shape, window, is_channels_last=True, **settings):
    x = randn(device, *shape, **settings)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
    others = randn(device, shape[1], 1, *window, **settings), randn(device, shape[1], **settings)
    return [tensor.requires_grad_() for tensor in (x, *others)]


@pytest.fixture(autouse=True)
def on_any_device():
    with with_gpu_passes():
        yield


@pytest.mark.parametrize("is_channels_last", [True, False])
@pytest.mark.parametrize(("shape", "window", "settings"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_it_trains_with_no_library_call(shape, window, settings, is_channels_last, device):
    args = inputs(device, shape, window, is_channels_last)
    assert not assert_accurate(lambda *args: layer(*args, **settings), *args).library_calls


def test_dynamic_sizes(device):
    x, weight, bias = inputs(device, (3, 8, 10, 12), (3, 3), dtype=torch.float32)
    for dim in (0, 2, 3):
        torch._dynamo.maybe_mark_dynamic(x, dim)
    assert not assert_accurate(lambda *args: layer(*args, padding=1), x, weight, bias).library_calls


def test_a_dilated_gradient_visits_only_its_taps():
    args = inputs("cpu", (2, 64, 64, 64), (3, 3))
    planned = plan(lambda *args: layer(*args, padding=36, dilation=36), *args, runs=False)
    gradients = [nest for launch in planned.launches for nest in launch.nests if "input_grad" in nest.origins[-1].op]
    assert gradients and not any(nest.combines for nest in gradients)


def test_neighbouring_results_share_their_loads():
    args = [tensor.detach() for tensor in inputs("cpu", (8, 64, 32, 32), (3, 3))]
    (nest,) = plan(lambda *args: layer(*args, padding=1), *args).launches[-1].nests
    assert (len(nest.stores), sum(load.buffer.numel == args[0].numel() for load in nest.loads)) == (4, 6 * 3)


@pytest.mark.parametrize("is_channels_last", [True, False])
def test_a_norms_sums_stay_whole_inside_the_sums_of_the_taps(is_channels_last, device):
    def block(x, weight, scale):
        convolved = F.conv2d(x, weight, padding=1, groups=len(weight))
        return F.batch_norm(convolved, None, None, scale, training=True).sin()

    assert_accurate(block, *inputs(device, (2, 6, 8, 12), (3, 3), is_channels_last, dtype=torch.float32))
