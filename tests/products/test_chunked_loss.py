"""A wide product and the work on each of its rows, in chunks of rows."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusegen
from fusegen.ir.program import Call
from fusegen.scheduler.plans import Launch
from tests.gpu_code import plan, with_gpu_passes
from tests.products.checks import BF16, assert_accurate, randn

ROWS, WIDTH, CLASSES = 50, 16, 41


@pytest.fixture(autouse=True)
def small_chunks():
    with (
        mock.patch.multiple("fusegen.capture.passes.chunks.choice", LEAST_ROWS=4, LEAST_BYTES=1, TIME_WEIGHT=0),
        mock.patch("fusegen.capture.passes.chunks.writing.ROW_TILE", 2),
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


def way_of(fn, *args, **options):
    """How the backward pass gets the logits' gradient, or else whether the logits are made in chunks."""
    graphs = plan(fn, *args, runs=False, **options).graphs
    made = [[step for step in stages.schedule.steps if isinstance(step, Launch | Call)] for stages in graphs]
    is_whole = [any(b.numel >= 0.8 * len(args[0]) * CLASSES for step in steps for b in step.writes) for steps in made]
    if not graphs[1:] or is_whole[-1]:
        return "whole" if is_whole[-1] else "chunks"
    calls = any(isinstance(step, Call) for step in made[1])
    is_guarded = all(nest.guard for step in made[1] if not calls for nest in step.nests if nest.dots)
    return "kept" if is_whole[0] else "early" if is_guarded and not calls else "again"


def is_chunked(report):
    return any("add_if" in kernel.ops for kernel in report.kernels)


def capped(x, w, target):
    logits = (F.linear(x.view(2, -1, WIDTH), w, w[:, 0]) / 3).tanh() * 3
    return F.cross_entropy(logits.view(-1, CLASSES), target)


def wide(x, w):
    return F.linear(x, w).to(torch.promote_types(x.dtype, torch.float32))


def with_z_loss(logits, target):
    return F.cross_entropy(logits, target) + 0.01 * logits.logsumexp(-1).square().mean()


def log_probs(x, w, target):
    logits = wide(x.view(2, -1, WIDTH), w) / 0.9
    return logits.log_softmax(-1).gather(-1, target.clamp(min=0).view(2, -1, 1))[..., 0]


def clipped_ratios(x, w, target):
    ratio, advantage = (log_probs(x, w, target) + 4).exp(), x.detach()[:2, :1]
    return -torch.minimum(ratio * advantage, ratio.clamp(max=1e3) * advantage).mean()


def distilled(x, w, target):
    teacher = wide(x.detach().flip(1), w.detach()).softmax(-1)
    return F.kl_div(wide(x, w).log_softmax(-1), teacher, reduction="batchmean")


def shifted(x, w, target):
    logits = wide(x.view(2, -1, WIDTH), w)[:, :-1]
    return with_z_loss(logits.reshape(-1, CLASSES), target.view(2, -1)[:, 1:].flatten())


LOSSES = {
    "mean": plain,
    "sum": lambda *args: plain(*args, reduction="sum"),
    "ignoring_a_class": lambda x, w, t: plain(x, w, t.clamp(min=0), ignore_index=0),
    "weighted": lambda x, w, t: F.cross_entropy(F.linear(x, w), t, w.detach()[:, 0].abs()),
    "frozen": lambda x, w, t: plain(x, w.detach(), t) + w.sum(),
    "biased_and_capped": capped,
    "smoothed": lambda *args: plain(*args, label_smoothing=0.1),
    "with_a_z_loss": lambda x, w, t: with_z_loss(wide(x, w), t),
    "weighted_by_token": lambda x, w, t: (F.cross_entropy(wide(x, w), t, reduction="none") * x.detach()[:, 0]).sum(),
    "clipped_ratios": clipped_ratios,
    "distilled": distilled,
    "shifted_against_labels": shifted,
    "classes_in_the_middle": lambda x, w, t: F.cross_entropy(wide(x.view(5, -1, WIDTH), w).mT, t.view(5, -1)),
    "learned_temperature": lambda x, w, t: F.cross_entropy(wide(x, w) * w[0, 0].exp(), t),
    "scaled_by_row": lambda x, w, t: F.cross_entropy(F.linear(x, w) * x.detach()[:, :1], t),
    "squared": lambda x, w, t: F.cross_entropy(F.linear(x, w) ** 2, t),
    "with_a_padded_class": lambda x, w, t: F.cross_entropy(F.pad(F.linear(x, w), (1, 0)), t),
    "entropy": lambda x, w, t: -(wide(x, w).softmax(-1) * wide(x, w).log_softmax(-1)).sum(-1).mean(),
    "binary": lambda x, w, t: F.binary_cross_entropy_with_logits(
        wide(x, w), (x.detach() @ w.detach().T).sigmoid().to(wide(x, w).dtype)
    ),
}


@pytest.mark.parametrize("scale", [1.0, 0.3])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_gradients_are_as_accurate_as_eagers(loss, scale, device):
    assert is_chunked(assert_accurate(loss, *inputs(device), scale=scale))


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_no_product_runs_twice_and_nothing_wide_is_stored(loss):
    assert way_of(loss, *inputs("cpu")) == "early"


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
def test_after_a_cast_to_another_range_no_gradient_is_formed_early(dtypes, device):
    def loss(x, w, target):
        return F.cross_entropy(functools.reduce(torch.Tensor.to, dtypes, F.linear(x, w)), target)

    assert not is_chunked(assert_accurate(loss, *inputs(device, torch.float32), exact=plain, scale=1024.0))


def with_logits(x, w, target):
    logits = F.linear(x, w)
    return F.cross_entropy(logits, target), logits


def contrastive(x, w, target):
    logits, target = wide(x[-CLASSES:], w), torch.arange(CLASSES, device=x.device)
    return F.cross_entropy(logits, target) + F.cross_entropy(logits.t(), target)


def preferred(x, w, target):
    sums = log_probs(x, w, target)
    chosen, rejected = torch.stack([sums[:, :9].sum(-1), sums[:, 9:].sum(-1)], -1)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.clamp(-0.01, 0.01))


WAYS = {
    "mean": (plain, BF16, "early"),
    "float16": (plain, torch.float16, "again"),
    "checkpointed": (lambda *args: checkpoint(plain, *args, use_reentrant=False), BF16, "again"),
    "for_each_token": (log_probs, BF16, "again"),
    "preferred": (preferred, BF16, "again"),
    "contrastive": (contrastive, BF16, "again"),
    "gradient_clipped": (lambda x, w, t: F.cross_entropy(Clipped.apply(wide(x, w)), t), BF16, "again"),
    "logits_returned": (with_logits, BF16, "kept"),
    "rows_mixed": (lambda x, w, t: F.cross_entropy(F.linear(x, w).cumsum(0), t), BF16, "whole"),
    "rows_centred": (lambda x, w, t: F.cross_entropy(wide(x, w) - wide(x, w).mean(0), t), BF16, "whole"),
    "a_layer": (lambda x, w, t: (F.linear(x, w).relu() @ w).sum(), BF16, "whole"),
}


@pytest.mark.parametrize(("loss", "dtype", "way"), WAYS.values(), ids=WAYS)
def test_each_way_to_the_gradients(loss, dtype, way, device):
    assert way_of(loss, *inputs(device, dtype)) == way
    assert_accurate(loss, *inputs(device, dtype), scale=1024.0)


def sinkhorn(logits, x, target):
    shares = (shares := logits.detach().exp()) / shares.sum(0, keepdim=True)
    return F.cross_entropy(logits, shares / shares.sum(1, keepdim=True))


def square(logits, x, target):
    return F.cross_entropy(logits + logits.T @ (x @ x.T), target, reduction="none")


NEAR_MISSES = {
    "less each column's peak": lambda z, x, t: F.cross_entropy(z - z.amax(0, keepdim=True), t),
    "columns normalised": sinkhorn,
    "less a mixture of rows": lambda z, x, t: F.cross_entropy(z - x[:, :1].T @ z, t),
    "through a narrow product": lambda z, x, t: F.cross_entropy(z + x @ (x.T @ z.softmax(1)), t),
    "rows mixed late": lambda z, x, t: z.amax(1).sum() + F.cross_entropy(z + x @ x.T @ z.tanh(), t),
    "transposed into a product": square,
    "as weights": lambda z, x, t: z.softmax(-1) @ x,
    "averaged soft targets": lambda z, x, t: F.cross_entropy(z, (x @ x.T).sigmoid()[:, None].mean(1)),
    "counted in int32": lambda z, x, t: (F.cross_entropy(z, t), (z > 0).sum(0, keepdim=True, dtype=torch.int32)),
    "with a tiny scale": lambda z, x, t: (z / 1000 + 79).exp().sum().log(),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("loss", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses(loss, grad, device):
    x, w, target = inputs(device, torch.float32, rows=CLASSES)
    args = x.detach().requires_grad_(grad), w.detach().requires_grad_(grad), target.clamp(min=0)
    assert_accurate(lambda x, w, t: loss(F.linear(x * 1e4, w / 1e4), x / 4, t), *args, times=8)


def test_halves_of_a_dynamic_batch(device):
    def loss(x, w):
        student, teacher = (F.linear(half, w) for half in x.chunk(2))
        return F.kl_div(student.log_softmax(1), teacher.softmax(1), reduction="batchmean")

    assert_accurate(loss, *inputs(device, torch.float32)[:2], dynamic=True, times=8)


def test_returned_logits_pass_their_own_gradient_on(device):
    args = inputs(device, torch.float32)
    results = torch.compile(with_logits, backend="fusegen")(*args), with_logits(*args)
    got, want = (torch.autograd.grad(loss + logits.square().mean(), args[:2]) for loss, logits in results)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("loss", [clipped_ratios, shifted, distilled, contrastive, preferred], ids=lambda f: f.__name__)
def test_any_loss_at_dynamic_sizes(loss, device):
    compiled = torch.compile(loss, backend="fusegen", dynamic=True)
    for rows in (50, 62):
        args = inputs(device, torch.float32, rows)
        got, want = ((y, *torch.autograd.grad(y, args[:2])) for y in (compiled(*args), loss(*args)))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("fn", "products"), [(log_probs, 1), (distilled, 10), (lambda x, w, t: wide(x, w).topk(3)[0], 5)]
)
def test_inference_takes_chunks_unless_one_epilogue_will_do(fn, products, device):
    args = [each.detach() for each in inputs(device)]
    (stages,) = plan(fn, *args, runs=False).graphs
    assert sum(node.target is torch.ops.aten.mm.default for node in stages.graph.graph.nodes) == products
    assert way_of(fn, *args) == "chunks"
    assert_accurate(fn, *args)


def test_a_small_share_of_the_memory_is_not_worth_a_second_product(device):
    def loss(x, w, target, other):
        return plain(x, w, target) + other.sum()

    with mock.patch("fusegen.capture.passes.chunks.choice.TIME_WEIGHT", 2):
        x, w, target = inputs(device, torch.float16, rows=400)
        ways = [way_of(loss, x[:, :4], w[:, :4], target, torch.empty(n, device=device)) for n in (1, 10**5)]
    assert ways == ["again", "whole"]


def test_a_llamas_own_loss_is_found(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=48, use_cache=False, **sizes)).to(device)
    ids = torch.randint(48, (2, 20), device=device)
    report = fusegen.explain(lambda ids: model(input_ids=ids, labels=ids).loss)(ids)
    got, want = (torch.autograd.grad(y, [*model.parameters()]) for y in (report.result, model(ids, labels=ids).loss))
    torch.testing.assert_close(got, want)
    assert sum(call.op == "aten.addmm_.default" for call in report.library_calls) == 4
