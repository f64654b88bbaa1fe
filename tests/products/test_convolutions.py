"""Convolutions as products: every geometry, both gradients, what fuses with them, and when the library stays."""

import functools
import math
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusegen.backend import compile_graph
from fusegen.ir.program import Call
from fusegen.scheduler.placement import prices
from fusegen.scheduler.placement.windows import sharing_windows
from fusegen.scheduler.tiling.product_nests import fastest
from tests.gpu_code import plan, with_gpu_passes
from tests.products.checks import BF16, assert_accurate, randn, strategies

GENERATED = {"products": "generated", "target": "auto" if torch.cuda.is_available() else "sm_90"}
# The input's shape, the weights', and the settings.
GEOMETRIES = {
    "same": ((2, 8, 7, 9), (10, 8, 3, 3), {"padding": 1}),
    "pointwise": ((2, 16, 5, 6), (8, 16, 1, 1), {}),
    "pointwise and strided": ((2, 16, 5, 6), (8, 8, 1, 1), {"stride": (2, 3), "padding": (1, 0), "groups": 2}),
    "patches": ((2, 3, 8, 12), (8, 3, 4, 4), {"stride": 4}),
    "strided": ((1, 5, 11, 9), (6, 5, 3, 2), {"stride": (2, 3), "padding": (1, 0)}),
    "dilated": ((2, 4, 12, 11), (8, 4, 3, 3), {"dilation": 2, "stride": (2, 3), "padding": 2}),
    "grouped": ((2, 9, 6, 7), (12, 3, 3, 3), {"groups": 3, "padding": 1}),
    "sequence": ((3, 8, 21), (6, 8, 5), {"stride": 2, "padding": 2}),
    "volume": ((1, 4, 5, 4, 6), (4, 4, 3, 2, 3), {"padding": 1}),
}


@pytest.fixture(autouse=True)
def on_any_device():
    with with_gpu_passes():
        yield


def channels_last(x):
    return x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(x.requires_grad)


def generated(fn, *args, **settings):
    report = assert_accurate(fn, *args, **GENERATED, **settings)
    assert not report.library_calls, report
    return report


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("shape", "weights", "settings"), GEOMETRIES.values(), ids=GEOMETRIES)
def test_it_trains_with_no_library_call(shape, weights, settings, is_last, is_transposed, device):
    convolve, groups = getattr(F, f"conv{'_transpose' * is_transposed}{len(shape) - 2}d"), settings.get("groups", 1)
    made = weights[0]
    weights = (shape[1], made // groups, *weights[2:]) if is_transposed else weights
    x, weight, bias = (randn(device, *each, grad=True) for each in (shape, weights, [made]))
    generated(
        lambda *args: convolve(*args, **settings).tanh(),
        channels_last(x) if is_last else x,
        (weight.detach() / 4).requires_grad_(),
        bias,
    )


@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
@pytest.mark.parametrize("channels", [1, 4])
def test_a_sequence_and_its_weights_may_have_their_channels_last(convolve, channels, device):
    shapes = (2, 7, channels), (8, 3, channels) if convolve is F.conv1d else (channels, 3, 8)
    assert_accurate(convolve, *(randn(device, *shape).mT.requires_grad_() for shape in shapes), **GENERATED)


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_the_batch_and_the_image_may_change(convolve, device):
    def fn(x, weight):
        return convolve(x, weight, None, 2, 1).relu()

    compiled, weight = torch.compile(fn, backend="fusegen", options=GENERATED), torch.randint(-1, 2, (8, 8, 3, 3))
    for number, (batch, *sides) in enumerate([(2, 9, 11), (3, 13, 7), (5, 15, 19)]):
        args = [x.to(device, BF16) for x in (torch.randint(-1, 2, (batch, 8, *sides)), weight)]
        torch._dynamo.mark_dynamic(args[0], [0, 2, 3])
        with torch._dynamo.config.patch(error_on_recompile=number > 0):
            assert torch.equal(compiled(*args), fn(*args))


@pytest.mark.parametrize(
    ("after", "strategy"),
    [
        (lambda y: F.gelu(y) + 1, "product"),
        (lambda y: y.softmax(1), "product with a held reduction"),
        (lambda y: y.relu().mean((2, 3)), "reduction"),
        (lambda y: F.max_pool2d(y, 2), "product"),
    ],
)
def test_what_follows_it_joins_its_kernel(after, strategy, device):
    x, weight = (channels_last(randn(device, *shape)) for shape in [(2, 8, 6, 8), (16, 8, 3, 3)])
    (found,) = strategies(generated(lambda x, weight: after(F.conv2d(x, weight, padding=1)), x, weight))
    assert found.startswith("product") and found.endswith(strategy)


def test_what_precedes_it_may_join_its_kernel(device):
    x, weight, scale = (channels_last(randn(device, *s)) for s in [(2, 8, 4, 5), (8, 8, 3, 3), (1, 8, 1, 1)])

    def fn(x, weight, scale):
        return F.conv2d(F.interpolate(F.silu(x * scale), scale_factor=2), weight, padding=1)

    assert strategies(generated(fn, x, weight, scale)) == ["product"]


def test_an_infinity_reaches_only_the_results_under_its_window(device):
    x, weight = torch.ones(1, 3, 7, 7, device=device, dtype=BF16), torch.ones(3, 3, 3, 3, device=device, dtype=BF16)
    x[0, 1, 3, 4] = math.inf
    for convolve in F.conv2d, F.conv_transpose2d:
        got = torch.compile(convolve, backend="fusegen", options=GENERATED)(x, weight, None, 2, 1)
        assert torch.equal(got.cpu().double(), convolve(x.cpu().double(), weight.cpu().double(), None, 2, 1))


def pooled(y):
    return getattr(F, f"max_pool{y.ndim - 2}d")(y, 2)


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("form", [0, -1])
@pytest.mark.parametrize(
    ("convolve", "sides", "taps", "settings", "after"),
    [
        (F.conv1d, (37,), 3, {}, F.relu),
        (F.conv2d, (19, 5), 3, {"padding": 1}, F.relu),
        (F.conv2d, (21, 7), 3, {"groups": 2}, lambda y: y),
        (F.conv2d, (35, 6), 5, {"stride": 2, "padding": 2}, lambda y: y.amax(1)),
        (F.conv2d, (9, 7), 3, {"padding": 1}, pooled),
        (F.conv_transpose1d, (9,), 5, {"stride": 3, "output_padding": 2}, F.relu),
        (F.conv_transpose2d, (5, 6), 3, {"stride": 2, "padding": 1}, F.relu),
        (F.conv_transpose2d, (5, 6), 4, {"stride": 2, "padding": 1}, F.relu),
        (F.conv_transpose2d, (5, 4), 5, {"stride": 2}, pooled),
        (F.conv_transpose3d, (3, 4, 3), 3, {"stride": 2, "padding": 1, "output_padding": 1}, pooled),
    ],
)
def test_neighbouring_results_share_their_window(convolve, sides, taps, settings, after, form, is_dynamic, device):
    groups, forms = settings.get("groups", 1), []
    x = torch.randint(-1, 2, (2, 16 * groups, *sides)).to(device, BF16)
    x[1, 3].view(-1)[5] = math.inf
    weight = torch.randint(2, (16 * groups, 16, *[taps] * len(sides))).to(device, BF16) * 2 - 1

    def fn(x, weight):
        return after(convolve(x, weight, **settings))

    def one_form(*args):
        forms[:] = sharing_windows(*args)
        return forms and [forms[form]]

    torch._dynamo.maybe_mark_dynamic(x := channels_last(x), [0] * is_dynamic)
    graphs = []
    backend = functools.partial(compile_graph, options=GENERATED, observer=graphs.append)
    with mock.patch.multiple(prices, sharing_windows=one_form, fastest=lambda nests, *rest: fastest(nests[-1:], *rest)):
        got = torch.compile(fn, backend=backend)(x, channels_last(weight))
    dots = [dot for work in graphs[0].schedule.steps for nest in getattr(work, "nests", ()) for dot in nest.dots]
    assert len(dots) == len(forms[form].dots) > len({dot.args[0] for dot in dots})
    assert torch.equal(got.cpu(), fn(x.cpu().double(), weight.cpu().double()).to(BF16))


def planned(convolve, shape, weights, products="auto", **settings):
    args = (channels_last(torch.empty(each, dtype=BF16)) for each in (shape, weights))
    return plan(lambda x, weight: convolve(x, weight, **settings), *args, runs=False, products=products)


def test_a_strided_transpose_multiplies_only_the_taps_of_each_phase():
    (nest,) = (
        planned(F.conv_transpose2d, (8, 32, 63, 63), (32, 256, 4, 4), "generated", stride=2, padding=1)
        .launches[-1]
        .nests
    )
    assert (nest.batch.extent, *(axis.extent for axis in nest.dots[0].combined_axes)) == (4, 2 * 2 * 32)


def test_a_strided_transpose_with_few_channels_masks_no_taps():
    (nest,) = planned(F.conv_transpose2d, (64, 64, 63, 63), (64, 32, 3, 3), stride=2).launches[-1].nests
    assert (nest.batch.extent, len(nest.dots), *(axis.extent for axis in nest.dot_axes)) == (1, 3 * 3, 64)


def test_neighbouring_threads_store_neighbouring_pixels_of_a_phase():
    args = torch.empty(64, 256, 10, 10, dtype=BF16), torch.empty(256, 256, 3, 3, dtype=BF16)
    (graph,) = plan(
        lambda x, weight: F.conv_transpose2d(x, weight, stride=2), *args, products="generated", runs=False
    ).graphs
    (source,) = (text for text in graph.generated.files.values() if "tl.dot" in text)
    assert re.findall(r"fg.strided\(\w+_out_ptr, .*, (\d)\)", source) == ["0"]


def test_a_strided_transpose_with_one_tap_stores_no_zeros_for_its_readers():
    (graph,) = planned(F.conv_transpose2d, (8, 32, 63, 63), (32, 16, 1, 1), "library", stride=2).graphs
    (call,) = (step for step in graph.schedule.steps if isinstance(step, Call))
    assert call.writes[0].shape == (8, 16, 63, 63)


@pytest.mark.parametrize(
    ("convolve", "shape", "weights", "settings"),
    [
        (F.conv2d, (32, 8, 99, 101), (32, 8, 3, 3), {"padding": 1}),
        (F.conv3d, (8, 128, 21, 20, 19), (64, 32, 3, 3, 3), {"groups": 4}),
        (F.conv_transpose3d, (32, 32, 9, 8, 24), (32, 16, 3, 3, 3), {"padding": 1}),
        (F.conv_transpose2d, (32, 32, 77, 77), (32, 16, 3, 3), {"stride": 2, "padding": 1}),
    ],
)
def test_its_operands_are_copied_in_whole_vectors(convolve, shape, weights, settings):
    (ptx,) = (
        binary.asm["ptx"] for binary in planned(convolve, shape, weights, "generated", **settings).binaries().values()
    )
    assert "cp.async.c" in ptx and "ld.global.b16" not in ptx


def test_the_library_keeps_wide_layers_and_loses_its_slow_paths():
    def is_generated(*args, convolve=F.conv2d, **settings):
        torch._dynamo.reset()
        return any(nest.dots for launch in planned(convolve, *args, **settings).launches for nest in launch.nests)

    assert not is_generated((128, 256, 28, 28), (256, 256, 3, 3), padding=1)
    assert is_generated((128, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3)
    assert is_generated((64, 64, 64, 64), (128, 16, 3, 3), groups=4)
    assert is_generated((64, 512, 7, 7), (4096, 512, 7, 7))
    assert is_generated((64, 256, 8, 16, 8), (256, 16, 5, 5, 5), convolve=F.conv_transpose3d, groups=4)
    assert not is_generated((8, 128, 16, 28, 28), (128, 4, 3, 3, 3), convolve=F.conv_transpose3d, groups=32)
    assert not is_generated((64, 128, 56, 56), (128, 4, 3, 3), padding=1, groups=32)


def test_the_library_gets_channels_last_and_whole_vectors():
    x, weight = torch.empty(4, 5, 300, dtype=BF16), torch.empty(13, 5, 3, dtype=BF16)
    (stages,) = plan(F.conv1d, x, weight, products="library", runs=False).graphs
    (call,) = (step for step in stages.schedule.steps if hasattr(step, "function"))
    assert [(view.shape[:2], view.strides[1]) for view in call.args[:2]] == [((4, 8), 1), ((16, 8), 1)]


@pytest.mark.gpu
def test_float32_follows_the_flag_of_cudnn():
    x, weight = (randn("cuda", *shape, dtype=torch.float32) for shape in [(4, 16, 20, 20), (32, 16, 3, 3)])
    compiled, truth = (
        torch.compile(F.conv2d, backend="fusegen", options=GENERATED),
        F.conv2d(x.double(), weight.double()),
    )
    for allowed in True, False, True:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            assert ((compiled(x, weight) - truth).norm() / truth.norm() > 1e-5) == allowed


@pytest.mark.gpu
def test_the_weights_gradient_repeats_bit_for_bit():
    x, weight = randn("cuda", 32, 16, 60, 60), randn("cuda", 32, 16, 3, 3, grad=True)
    compiled = torch.compile(lambda x, weight: F.conv2d(x, weight).tanh(), backend="fusegen")
    first, *later = (torch.autograd.grad(y := compiled(x, weight), weight, y.detach())[0] for _ in range(4))
    assert all(torch.equal(first, each) for each in later)
