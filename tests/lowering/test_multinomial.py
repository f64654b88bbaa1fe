"""Sampling from categories: the distribution, seeding, weights of zero, and eager's errors."""

import itertools
import math

import pytest
import torch

import fusegen
from tests.compare import assert_bounds_error
from tests.gpu_code import plan

ROWS = 20_000
LIMIT = math.sqrt(math.log(2e6) / (2 * ROWS))  # a right share is further off once in a million draws
WEIGHTS = [0.0, 4.0, 1.0, 0.0, 3.0, 2.0]


def sample(weights, count=1, **options):
    return torch.multinomial(weights, count, **options)


def next_token(logits):
    return torch.multinomial((logits / 0.5).softmax(-1), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_softmax_and_its_sample_are_one_kernel(dtype, device):
    logits = torch.tensor(WEIGHTS, dtype=dtype, device=device).log().repeat(ROWS, 1)
    report = fusegen.explain(next_token, fullgraph=True)(logits)
    assert sum(kernel.launches for kernel in report.kernels) == 1 and not report.fallbacks, report
    assert (report.result.shape, report.result.dtype) == ((ROWS, 1), torch.int64)
    shares = report.result.flatten().bincount(minlength=len(WEIGHTS)) / ROWS
    assert shares.tolist() == pytest.approx((logits[0] / 0.5).softmax(-1).tolist(), abs=LIMIT)
    assert shares[0] == shares[3] == 0


def test_a_vocabulary_on_a_gpu():
    planned = plan(next_token, torch.empty(256, 50_257))
    assert len(planned.launches) == len(planned.binaries()) == 1


def test_several_samples_without_replacement(device):
    report = fusegen.explain(sample, fullgraph=True)(torch.tensor(WEIGHTS, device=device).repeat(ROWS, 1), 2)
    assert "multinomial" not in str(report.fallbacks)
    shares = (report.result[:, 0] * len(WEIGHTS) + report.result[:, 1]).bincount(minlength=len(WEIGHTS) ** 2) / ROWS
    total, pairs = sum(WEIGHTS), itertools.product(enumerate(WEIGHTS), repeat=2)
    wanted = [a / total * b / (total - a) * (i != j) for (i, a), (j, b) in pairs]
    assert shares.tolist() == pytest.approx(wanted, abs=LIMIT)
    assert [share > 0 for share in shares.tolist()] == [share > 0 for share in wanted]


def test_the_seed_decides(device):
    compiled, weights = torch.compile(sample, backend="fusegen"), torch.ones(64, 10, device=device)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(torch.stack([compiled(weights), compiled(weights)]))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2]) and not torch.equal(*runs[0])


def test_the_least_weight_beats_zero():
    weights = torch.tensor([0, 0, 1e-45, 0]).repeat(500, 1)
    assert torch.compile(sample, backend="fusegen")(weights).unique().tolist() == [2]


def test_a_draw_of_zero(monkeypatch):
    """Our ops run by their definitions in PyTorch here, so their random bits can be replaced."""
    draws = []
    monkeypatch.setattr(
        "fusegen.capture.own_ops._words", lambda *args: draws.append(args) or torch.zeros_like(args[-1]).long()
    )
    compiled = torch.compile(sample, backend="fusegen", options={"cpu_target": "aten"})
    assert compiled(torch.tensor(WEIGHTS)).tolist() == [1] and draws


@pytest.mark.parametrize("shape", [(7,), (1,), (3, 1), (0, 4), (4, 300)])
def test_shapes(shape, device):
    weights = torch.zeros(shape[::-1], device=device).t()
    weights[..., -1] = 1
    got, want = torch.compile(sample, backend="fusegen", dynamic=True)(weights), sample(weights)
    torch.testing.assert_close(got, want)
    assert got.is_contiguous()


@pytest.mark.parametrize(("target", "count"), [("interpreter", 1), ("interpreter", 2), ("cpp", 1)])
def test_invalid_weights_raise(target, count):
    """On the CPU, because a failed check on a GPU ends the process's use of it."""
    compiled = torch.compile(lambda weights: sample(weights, count), backend="fusegen", options={"cpu_target": target})
    for row in ([1, -1e-9, 1], [1, 1, math.nan], [math.inf, 1, 1], [1, -math.inf, 1], [0, 0, 0]):
        weights = torch.tensor([[1.0, 2.0, 3.0], row])
        with pytest.raises(RuntimeError):
            sample(weights, count)
        assert_bounds_error(compiled, [weights])


def test_too_many_samples_raise():
    with pytest.raises(RuntimeError, match="cannot sample"):
        torch.compile(sample, backend="fusegen")(torch.ones(3), 4)


@pytest.mark.parametrize(
    ("count", "replacement", "options"), [(3, True, {}), (1, False, {"eager_random": True})], ids=["replaced", "eager"]
)
def test_what_stays_in_aten(count, replacement, options, device):
    weights = torch.rand(8, 10, device=device)
    torch.manual_seed(1)
    report = fusegen.explain(sample, options=options)(weights, count, replacement=replacement)
    torch.manual_seed(1)
    assert torch.equal(report.result, sample(weights, count, replacement=replacement))
    assert "multinomial" in str(report.fallbacks)


def test_a_generator_gives_eagers_samples():
    weights, compiled = torch.rand(8, 10), torch.compile(sample, backend="fusegen")
    assert torch.equal(*(fn(weights, generator=torch.Generator().manual_seed(1)) for fn in (compiled, sample)))
