"""A linear layer and its cross entropy, in chunks of rows."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusegen
from tests.gpu_code import with_gpu_passes
from tests.products.checks import BF16, assert_accurate, randn

ROWS, WIDTH, CLASSES = 50, 16, 41


@pytest.fixture(autouse=True)
def small_chunks():
    with (
        mock.patch.multiple("fusegen.capture.passes.chunked_loss", LEAST_ROWS=4, LEAST_BYTES=1, ROW_TILE=2),
        with_gpu_passes(),
    ):
        yield


def inputs(device, dtype=BF16, rows=ROWS):
    target = torch.randint(CLASSES, (rows,), device=device)
    target[::7] = -100
    x, w = randn(device, rows, WIDTH, dtype=dtype), randn(device, CLASSES, WIDTH, dtype=dtype) / 4
    return x.requires_grad_(), w.requires_grad_(), target


def plain(x, w, target, **settings):
    logits = F.linear(x, w)
    return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target, **settings)


def is_chunked(report):
    """The backward pass is then left with no product."""
    graphs = [call.graph for call in report.library_calls] + [k.graph for k in report.kernels if "mm" in k.ops]
    return set(graphs) == {"forward"}


def capped(x, w, target):
    logits = (F.linear(x.view(2, -1, WIDTH), w, w[:, 0]) / 3).tanh() * 3
    return F.cross_entropy(logits.view(-1, CLASSES), target)


LOSSES = {
    "mean": plain,
    "sum": lambda *args: plain(*args, reduction="sum"),
    "ignoring_a_class": lambda x, w, t: plain(x, w, t.clamp(min=0), ignore_index=0),
    "weighted": lambda x, w, t: F.cross_entropy(F.linear(x, w), t, w.detach()[:, 0].abs()),
    "frozen": lambda x, w, t: plain(x, w.detach(), t) + w.sum(),
    "biased_and_capped": capped,
}


@pytest.mark.parametrize("scale", [1.0, 0.3])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_gradients_are_as_accurate_as_eagers(loss, scale, device):
    assert is_chunked(assert_accurate(loss, *inputs(device), scale=scale))


@pytest.mark.quick
def test_float32_with_dynamic_rows(device):
    compiled = torch.compile(plain, backend="fusegen")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (50, 83, 31):
            args = inputs(device, torch.float32, rows)
            for tensor in (args[0], args[2]):
                torch._dynamo.mark_dynamic(tensor, 0)
            got, want = ((y, *torch.autograd.grad(y, args[:2])) for y in (compiled(*args), plain(*args)))
            torch.testing.assert_close(got, want)


def test_a_padded_vocabulary(device):
    with mock.patch("fusegen.capture.passes.matmul_padding.OPERATIONS_PER_BYTE", 0):
        report = assert_accurate(plain, *inputs(device), scale=1.0)
    assert is_chunked(report) and any("constant_pad_nd" in kernel.ops for kernel in report.kernels)


def test_the_backward_pass_can_run_twice(device):
    args = inputs(device)
    loss = torch.compile(plain, backend="fusegen")(*args)
    first, second = (torch.autograd.grad(loss, args[:2], torch.full_like(loss, n), retain_graph=True) for n in (2, 4))
    torch.testing.assert_close([2 * grad for grad in first], list(second), rtol=0, atol=0)


def test_a_batch_with_no_target_has_no_gradient(device):
    x, w, target = inputs(device)
    loss = torch.compile(plain, backend="fusegen")(x, w, torch.full_like(target, -100))
    assert loss.isnan() and not any(grad.any() for grad in torch.autograd.grad(loss, (x, w)))


SPOILT = {name: LOSSES[name] for name in ("mean", "sum", "biased_and_capped")} | {
    "weighted": lambda x, w, t: plain(x, w, t, weight=torch.linspace(0.1, 2, CLASSES, device=x.device)),
    "weighted_by_zero": lambda x, w, t: plain(x, w, t, weight=(torch.arange(CLASSES, device=x.device) > 3).float()),
    "transposed_and_negated": lambda x, w, t: F.cross_entropy(-(x @ w.t().contiguous()), t),
}


@pytest.mark.parametrize("loss", SPOILT.values(), ids=SPOILT)
def test_any_gradient_of_the_loss_gives_eagers(loss, device):
    """A column of x that has one sign gives infinities, and any other NaN. Ignored rows stay zero."""
    x, w, target = inputs(device, torch.float32)
    x.detach()[:, :2] = x.detach()[:, :2].abs() * torch.tensor([1, -1], device=device)
    assert is_chunked(fusegen.explain(loss)(x, w, target))
    compiled = torch.compile(loss, backend="fusegen")
    for labels in (target, torch.full_like(target, -100), torch.where(target == target[1], target, -100)):
        results = compiled(x, w, labels), loss(x, w, labels)
        for scale in (0.0, 2.0**-60, -(2.0**100), math.inf, -math.inf, math.nan):
            unit = scale if scale and math.isfinite(scale) else 1
            got, want = (torch.autograd.grad(y, (x, w), torch.full_like(y, scale), retain_graph=True) for y in results)
            torch.testing.assert_close([g / unit for g in got], [g / unit for g in want], equal_nan=True)


def test_a_slope_that_overflows_spoils_only_its_own_row(device):
    def loss(x, w, target, weight):
        return plain(x, w, target, weight=weight, reduction="sum")

    (x, w, target), weight = inputs(device, torch.float32), torch.ones(CLASSES, device=device)
    weight[target[1]] = 1e20
    results = (call(x, w, target, weight) for call in (torch.compile(loss, backend="fusegen"), loss))
    got, want = ([g / 1e20 for g in torch.autograd.grad(y * 1e20, (x, w))] for y in results)
    torch.testing.assert_close(got, want, equal_nan=True)


def test_a_sum_over_a_count_of_no_targets(device):
    def loss(x, w, target):
        return plain(x, w, target, reduction="sum") / (target != -100).sum()

    x, w, target = inputs(device)
    report = fusegen.explain(loss)(x, w, torch.full_like(target, -100))
    assert is_chunked(report) and not any(grad.any() for grad in torch.autograd.grad(report.result, (x, w)))


def test_it_is_generated_in_deterministic_mode(device):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert is_chunked(assert_accurate(plain, *inputs(device), scale=1.0))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtypes", [[torch.float16], [torch.float16, torch.float32], [torch.float64]], ids=str)
def test_a_cast_to_another_range_keeps_the_loss_whole(dtypes, device):
    def loss(x, w, target):
        return F.cross_entropy(functools.reduce(torch.Tensor.to, dtypes, F.linear(x, w)), target)

    assert not is_chunked(assert_accurate(loss, *inputs(device, torch.float32), exact=plain, scale=1024.0))


def with_logits(x, w, target):
    logits = F.linear(x, w)
    return F.cross_entropy(logits, target), logits


WHOLE = {
    "logits_returned": (with_logits, BF16),
    "logits_used_again": (
        lambda *args: (lambda loss, logits: loss + logits.square().mean())(*with_logits(*args)),
        BF16,
    ),
    "rows_mixed": (lambda x, w, t: F.cross_entropy(F.linear(x, w).cumsum(0), t), BF16),
    "scaled_by_row": (lambda x, w, t: F.cross_entropy(F.linear(x, w) * x.detach()[:, :1], t), BF16),
    "squared": (lambda x, w, t: F.cross_entropy(F.linear(x, w) ** 2, t), BF16),
    "shifted": (lambda x, w, t: F.cross_entropy(F.pad(F.linear(x, w), (1, 0)), t), BF16),
    "smoothed": (lambda *args: plain(*args, label_smoothing=0.1), BF16),
    "float16": (plain, torch.float16),
}


@pytest.mark.parametrize(("loss", "dtype"), WHOLE.values(), ids=WHOLE)
def test_other_losses_stay_whole(loss, dtype, device):
    assert not is_chunked(assert_accurate(loss, *inputs(device, dtype), scale=1.0))


def test_a_llamas_own_loss_is_found(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=48, use_cache=False, **sizes)).to(device)
    ids = torch.randint(48, (2, 20), device=device)
    report = fusegen.explain(lambda ids: model(input_ids=ids, labels=ids).loss)(ids)
    got, want = (torch.autograd.grad(y, [*model.parameters()]) for y in (report.result, model(ids, labels=ids).loss))
    torch.testing.assert_close(got, want)
    assert sum(call.op == "aten.addmm_.default" for call in report.library_calls) == 4
