"""Random ops: their distributions, seeding, independence, and eager's own stream on request."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions

import fusegen

COUNT = 20_000
# A right distribution exceeds this Kolmogorov-Smirnov distance once in a million draws.
LIMIT = math.sqrt(math.log(2e6) / (2 * COUNT))

CONTINUOUS = {
    "rand": (torch.rand_like, distributions.Uniform(0, 1)),
    "uniform": (lambda x: x.clone().uniform_(-2, 3), distributions.Uniform(-2, 3)),
    "randn": (torch.randn_like, distributions.Normal(0, 1)),
    "normal": (lambda x: torch.normal(x + 1, 3.0), distributions.Normal(1, 3)),
    "exponential": (lambda x: x.clone().exponential_(2), distributions.Exponential(2)),
    "cauchy": (lambda x: x.clone().cauchy_(1, 2), distributions.Cauchy(1, 2)),
    "log_normal": (lambda x: x.clone().log_normal_(0.5, 0.7), distributions.LogNormal(0.5, 0.7)),
    "rrelu": (lambda x: -F.rrelu(x - 1, 0.25, 0.5, training=True), distributions.Uniform(0.25, 0.5)),
}
DISCRETE = {
    "randint": (lambda x: torch.randint(-1, 3, x.shape, device=x.device), dict.fromkeys(range(-1, 3), 0.25)),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.3), {0: 0.7, 1: 0.3}),
    "bernoulli_": (lambda x: x.clone().bernoulli_(0.9), {0: 0.1, 1: 0.9}),
    "dropout": (lambda x: F.dropout(x + 3, 0.25), {0: 0.25, 4: 0.75}),
    "geometric": (lambda x: x.clone().geometric_(0.5), {0: 0, 1: 0.5, 2: 0.25, 3: 0.125}),
}


def drawn(fn, device, dtype=torch.float32):
    report = fusegen.explain(fn, fullgraph=True)(torch.zeros(COUNT, dtype=dtype, device=device))
    assert len(report.kernels) == 1 and not report.fallbacks, report
    return report.result


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in CONTINUOUS), ("rand", torch.float64), ("randn", torch.bfloat16)],
)
def test_continuous_distribution(name, dtype, device):
    fn, law = CONTINUOUS[name]
    levels = law.cdf(drawn(fn, device, dtype).double().cpu().sort().values)
    assert (levels - torch.linspace(0, 1, COUNT)).abs().max() < LIMIT


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distribution(name, device):
    fn, shares = DISCRETE[name]
    values = drawn(fn, device)
    assert {value: (values == value).sum().item() / COUNT for value in shares} == pytest.approx(shares, abs=LIMIT)


def test_narrow_uniforms_stay_below_one(device):
    assert drawn(torch.rand_like, device, torch.bfloat16).max() < 1


def test_draws_are_independent(device):
    first, second = drawn(lambda x: (torch.rand_like(x), torch.rand_like(x)), device)
    correlations = torch.corrcoef(torch.stack([first, second, first.roll(1), first.roll(4)]))
    assert correlations.triu(1).abs().max() < 5 / math.sqrt(COUNT)


def test_the_seed_decides(device):
    compiled, x = torch.compile(lambda x: torch.randn_like(x), backend="fusegen"), torch.zeros(64, device=device)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(torch.stack([compiled(x), compiled(x)]))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2]) and not torch.equal(*runs[0])


def test_the_backward_pass_drops_the_same_elements(device):
    x = torch.ones(1000, device=device, requires_grad=True)
    result = torch.compile(lambda x: F.dropout(x, 0.5), backend="fusegen")(x)
    assert torch.equal(*torch.autograd.grad(result.sum(), x), result)


def mixed(x):
    return F.dropout(x, 0.3), torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 9)


@pytest.mark.parametrize("options", [{"eager_random": True}, {"cpu_target": "aten"}], ids=["eager", "our ops in ATen"])
def test_other_ways_to_the_same_stream(options):
    reference = mixed if "eager_random" in options else torch.compile(mixed, backend="fusegen")
    results = []
    for fn in (torch.compile(mixed, backend="fusegen", options=options), reference):
        torch.manual_seed(3)
        results.append(fn(torch.ones(5, 20)))
    torch.testing.assert_close(*results)


def test_invalid_parameters_raise():
    with pytest.raises(RuntimeError, match="lambda"):
        torch.compile(lambda x: x.clone().exponential_(-1), backend="fusegen")(torch.zeros(3))
