"""What eager refuses, compiled code refuses."""

import math
import operator
import warnings

import pytest
import torch
import torch.nn.functional as F

import fusegen
from tests.gpu_code import plan, with_gpu_passes
from tests.lowering.checks import assert_generated

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def assert_refused(fn, args, **options):
    with pytest.raises((RuntimeError, IndexError)):
        fn(*args)
    with pytest.raises((RuntimeError, IndexError)) as caught:
        torch.compile(lambda *args: fn(*args), backend="fusegen", options=options)(*args)
    assert "CompileError" not in f"{caught.type} {caught.value}"


def first_two(like):
    return torch.arange(2, device=like.device)


# Each operand in turn is float32 among operands in bfloat16.
ALIKE = {
    "folded": (torch.matmul, (2, 16, 16), (16, 16)),
    "one_row": (F.linear, (1, 16), (16, 16), (16,)),
    "one_column": (torch.matmul, (16, 16), (16, 1)),
    "bias": (F.linear, (16, 16), (16, 16), (16,)),
    "batches": (torch.baddbmm, (16,), (2, 16, 16), (2, 16, 16)),
    "mv": (torch.mv, (16, 16), (16,)),
    "dot": (torch.dot, (16,), (16,)),
    "depthwise": (lambda *args: F.conv2d(*args, groups=4), (1, 4, 5, 5), (4, 1, 3, 3), (4,)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (4,), w, b), (2, 4), (4,), (4,)),
    "class_weights": (lambda x, w: F.cross_entropy(x, first_two(x), w), (2, 4), (4,)),
    "binary_cross_entropy": (F.binary_cross_entropy, (4,), (4,)),
    "index_add": (lambda x, y: x.index_add(0, first_two(x), y), (4,), (2,)),
    "index_put": (lambda x, y: x.index_put((first_two(x),), y), (4,), (2,)),
    "cross": (torch.linalg.cross, (3,), (3,)),
}


@pytest.mark.parametrize("name", ALIKE)
def test_unlike_dtypes(name, device):
    fn, *shapes = ALIKE[name]
    for wide in range(len(shapes)):
        torch._dynamo.reset()
        args = [torch.rand(shape, device=device, dtype=FP32 if n == wide else BF16) for n, shape in enumerate(shapes)]
        with with_gpu_passes():
            assert_refused(lambda *args: fn(*args) + 1, args, products="generated")


def test_a_norm_of_a_half_type_may_have_wide_parameters(device):
    x, (weight, bias) = torch.randn(8, 4, device=device, dtype=BF16), torch.randn(2, 4, device=device)
    assert_generated(lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), x, weight, bias)


SETTINGS = {
    "fill": lambda x: x.half().masked_fill(x > 0, -1e9),
    "full": lambda x: torch.full_like(x, 300, dtype=torch.uint8),
    "pad": lambda x: F.pad(x.half(), (1, 1), value=1e9),
    "negative_power": lambda x: x.long() ** -1,
    "negative_beta": lambda x: F.smooth_l1_loss(x, x * 2, beta=-1.0),
    "softmax_of_integers": lambda x: x.long().softmax(-1),
    "deviation_of_integers": lambda x: x.long().std(),
    "gelu_of_integers": lambda x: F.gelu(x.long()),
    "argmax_of_bools": lambda x: (x > 0).argmax(),
    "narrow_classes": lambda x: F.cross_entropy(x, first_two(x).int()),
    "larger_weight": lambda x: F.binary_cross_entropy_with_logits(x[0], x[1], x),
    "integer_target": lambda x: F.binary_cross_entropy_with_logits(x, x.long()),
    "short_source": lambda x: x.index_add(0, first_two(x), x[:, 0]),
    "dropout": lambda x: torch.native_dropout(x.cpu(), 1.5, True),
    "uniform": lambda x: x.half().uniform_(0, 1e6),
    "randint": lambda x: torch.randint_like(x, 300, dtype=torch.uint8),
    "negative_deviation": lambda x: torch.normal(x.cpu(), -x.cpu()),
}


@pytest.mark.parametrize("fn", SETTINGS.values(), ids=SETTINGS)
def test_settings(fn, device):
    assert_refused(fn, [torch.rand(2, 4, device=device)])


GEOMETRIES = {
    "output_padding": lambda x, w: F.conv_transpose2d(x, w, stride=2, output_padding=2),
    "no_dilation": lambda x, w: F.conv2d(x, w, dilation=0),
    "depthwise": lambda x, w: F.conv2d(x, w[:, :1], dilation=0, groups=8),
    "taller_gradient": lambda x, w: torch.nn.grad.conv2d_weight(x, w.shape, x[:, :, :4, :4]),
    "more_items": lambda x, w: torch.nn.grad.conv2d_weight(x, w.shape, w.repeat(1, 1, 1, 2)[..., :4]),
}


@pytest.mark.parametrize("fn", GEOMETRIES.values(), ids=GEOMETRIES)
def test_convolutions_of_no_valid_geometry(fn):
    args = [torch.randn(shape) for shape in ((2, 8, 5, 6), (8, 8, 3, 3))]
    assert_refused(fn, args, target="sm_90", products="generated")


def test_the_largest_numbers_that_fit_are_generated(device):
    def fn(x):
        filled = [x.masked_fill(x > 0, value) for value in (torch.finfo(FP16).min, -math.inf, math.nan)]
        return *filled, torch.full_like(x, 255, dtype=torch.uint8), torch.full_like(x, -128, dtype=torch.int8)

    assert_generated(fn, torch.randn(8, device=device, dtype=FP16))


PROBABILITIES = (1.5, -1e-9, math.nan)
# Each has a valid value, and then invalid ones.
VALUES = {
    "bernoulli": (torch.bernoulli, 1.0, *PROBABILITIES),
    "bernoulli_in_place": (lambda p: torch.empty(2, 3).bernoulli_(p), 0.0, *PROBABILITIES),
    "prediction": (lambda p: F.binary_cross_entropy(p, torch.ones(3)), 1.0, *PROBABILITIES),
    "target": (lambda p: F.binary_cross_entropy(torch.ones(3) / 2, p), 1.0, *PROBABILITIES),
    "one_category": (lambda p: torch.multinomial(p[1:2], 1), 2.0, 0.0, math.nan),
    "one_hot": (lambda labels: F.one_hot(labels, 5), 4, 5, -1),
    "one_hot_of_a_size": (lambda labels: F.one_hot(labels, num_classes=len(labels)), 2, 3),
    "one_class": (lambda labels: F.cross_entropy(labels[:, None].float(), labels), 0, 1, -1),
    "unpooling": (lambda places: F.max_unpool1d(torch.ones(1, 1, 3), places.view(1, 1, 3), 2), 5, 6, -1),
}


@pytest.mark.parametrize("target", ["interpreter", "cpp"])
@pytest.mark.parametrize("name", VALUES)
def test_values_out_of_range(name, target):
    """On the CPU, because a failed check on a GPU ends the process's use of it."""
    fn, *values = VALUES[name]
    valid, *invalid = (torch.tensor([0, value, 0]) for value in values)
    compiled = torch.compile(lambda x: fn(x), backend="fusegen", dynamic=True, options={"cpu_target": target})
    compiled(valid)
    for x in invalid:
        with pytest.raises((RuntimeError, IndexError)) as eagers:
            fn(x)
        with pytest.raises(eagers.type) as ours:
            compiled(x)
        assert not isinstance(ours.value, torch._dynamo.exc.TorchDynamoException)


def test_a_check_joins_its_neighbours_kernel(device):
    def fn(x, target):
        return F.binary_cross_entropy(x.sigmoid(), target, reduction="none") + torch.bernoulli(target.round())

    x, target = torch.randn(5, 7, device=device), torch.rand(5, 7, device=device)
    assert_generated(fn, x, target, kernels=1)
    (binary,) = plan(fn, x.cpu(), target.cpu()).binaries().values()
    assert "assertfail" in binary.asm["ptx"]


@pytest.mark.parametrize(
    "update",
    [
        lambda x: x.mul_(1.5),
        lambda x: x.div_(2),
        lambda x: operator.itruediv(x, x),
        lambda x: torch._foreach_mul_([x], 0.5),
    ],
    ids=["mul_", "div_", "/=", "foreach"],
)
def test_integers_take_no_fractions_in_place(update, device):
    """Newer releases of torch refuse a division while they trace it. The rest runs in eager, which refuses it."""
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="can't be cast"):
        torch.compile(update, backend="fusegen")(torch.arange(1, 4, device=device))


def test_integers_are_still_updated_in_place_by_a_kernel(device):
    report = fusegen.explain(lambda x: x.mul_(3).div_(2, rounding_mode="floor"))(torch.arange(4, device=device))
    assert report.kernels and report.result.tolist() == [0, 1, 3, 4]
