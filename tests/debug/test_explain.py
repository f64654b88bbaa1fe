from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusegen
from fusegen.debug.refusals import REMEDIES
from fusegen.scheduler import fusion
from tests.debug.helpers import arguments, line_of, two_kernels


def test_a_line_leads_to_its_kernel(device, library_products):
    report = fusegen.explain(two_kernels)(*arguments(device))
    line = line_of(two_kernels, "softmax")
    assert [kernel.ops for kernel in report.kernels_at(line, "helpers.py")] == [("mul", "softmax")]
    assert report.kernels_at(line, "other.py") == []
    assert f"helpers.py:{line}" in str(report) and "bandwidth" not in str(report)


def test_a_refusal_is_put_in_words(device):
    def around_a_matmul(x, weight):
        before = x.sin()
        return before * (before @ weight)

    report = fusegen.explain(around_a_matmul)(*arguments(device))
    (refusal,) = report.refusals
    assert refusal.first.line == line_of(around_a_matmul, "sin")
    assert "mm" in refusal.reason and "stay apart, because" in str(refusal)
    assert not refusal.advice and "Not fused" not in str(report)  # nothing can be done about a product


def around_a_fallback(x):
    before = F.layer_norm(x, x.shape[-1:])
    return before * torch.histc(before, x.shape[-1])


def against_its_own_shift(x):
    running = x.cumsum(-1)
    return running, running * running.roll(1, -1)


@pytest.mark.parametrize(
    ("fn", "advice"), [(around_a_fallback, "Replace aten.histc"), (against_its_own_shift, "Move the transpose")]
)
def test_not_fused_says_once_what_to_try(device, fn, advice):
    report = fusegen.explain(fn)(torch.randn(4, 16, device=device))
    (refusal,) = report.refusals
    assert refusal.kernels == tuple(kernel.name for kernel in report.kernels)
    assert refusal.advice.startswith(advice) and str(report).count("stay apart") == 1


def test_every_remedy_answers_a_reason_that_the_scheduler_gives():
    source = "".join(path.read_text() for path in Path(fusion.__file__).parent.glob("*.py"))
    assert [remedy.phrase for remedy in REMEDIES if remedy.phrase not in source] == []


def library(x):
    """It compiles for itself, and on a thread of its own."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.compile(lambda x: x.cos(), backend="fusegen"), x).result()


@pytest.mark.quick
def test_a_block_sees_what_is_compiled_inside_it(device):
    def grow(x):
        return x.exp()

    x, own = torch.randn(8, device=device, requires_grad=True), torch.compile(grow, backend="fusegen")
    own(library(x))  # warms Dynamo's cache and ours
    with fusegen.explain() as outer:
        result = library(x)
        assert [kernel.graph for kernel in outer.kernels] == ["forward", "backward"]
        with fusegen.explain() as inner:
            own(x.detach())
    torch.compile(lambda x: x.tanh(), backend="fusegen")(x.detach())
    torch.testing.assert_close(result, x.cos())
    assert [kernel.ops[0] for kernel in outer.kernels] == ["cos", "sin", "exp"]
    assert [kernel.ops for kernel in inner.kernels] == [("exp",)]
    assert "grow_0_0" in str(outer) and "region" not in str(inner)


def test_a_block_measures_and_keeps_its_report_after_an_error(device):
    with pytest.raises(KeyError), fusegen.explain(measure=True) as report:
        library(torch.randn(8, device=device))
        raise KeyError
    (kernel,) = report.kernels
    assert kernel.microseconds > 0
    library(torch.randn(3, 3, device=device))
    assert report.kernels == [kernel]


def test_a_block_takes_no_options():
    with pytest.raises(TypeError, match=r"pass mode to torch\.compile"):
        fusegen.explain(mode="reduce-overhead")


def test_measuring_times_both_passes_and_changes_nothing(either_device):
    def noisy(x, steps):
        steps.add_(1)
        return (x * torch.rand_like(x)).tanh()

    x, steps = torch.randn(64, device=either_device, requires_grad=True), torch.zeros(3, device=either_device)
    reports = []
    for measure in (False, True):
        torch.manual_seed(0)
        reports.append(fusegen.explain(noisy, measure=measure)(x, steps))
    assert torch.equal(reports[0].result, reports[1].result)
    assert x.grad is None and steps.tolist() == [2, 2, 2]
    assert {kernel.graph for kernel in reports[1].kernels} == {"forward", "backward"}
    assert all(kernel.microseconds > 0 and kernel.bandwidth_share > 0 for kernel in reports[1].kernels)
    assert "bandwidth" in str(reports[1])
