import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusegen
from fusegen.debug.refusals import REMEDIES
from fusegen.debug.summary import summarize
from fusegen.scheduler import fusion
from tests.debug.helpers import arguments, line_of, two_kernels
from tests.gpu_code import plan


def test_a_line_leads_to_its_kernel(device, library_products):
    report = fusegen.explain(two_kernels)(*arguments(device))
    line = line_of(two_kernels, "softmax")
    assert [kernel.ops for kernel in report.kernels_at(line, "helpers.py")] == [("mul", "softmax")]
    assert report.kernels_at(line, "other.py") == []
    assert f"helpers.py:{line}" in str(report) and "bandwidth" not in str(report)


def test_a_refusal_is_put_in_words(device, library_products):
    def around_a_matmul(x, weight):
        before = x.sin()
        return before * (before @ weight)

    report = fusegen.explain(around_a_matmul)(*arguments(device))
    (refusal,) = (each for each in report.refusals if "aten.mm" not in each.kernels)
    assert refusal.first.line == line_of(around_a_matmul, "sin")
    assert "mm" in refusal.reason and "stay apart, because" in str(refusal)
    assert not refusal.advice and "Not fused" not in str(report)  # nothing can be done about a product


def test_every_boundary_has_a_reason_with_both_times_and_lines(device, library_products):
    report = fusegen.explain(two_kernels)(*arguments(device))
    first, second = (kernel.name for kernel in report.kernels)
    relu, product, scaled = (line_of(two_kernels, text) for text in ("relu", "@", "softmax"))
    found = [(each.kernels, each.first.line, each.second.line) for each in report.refusals]
    assert found == [((first, "aten.mm"), relu, product), (("aten.mm", second), product, scaled)]
    assert all('products is "library"' in each.reason and min(each.microseconds) > 0 for each in report.refusals)


def test_a_product_that_was_weighed_gives_the_prices():
    def fn(x, weight):
        return (x @ weight).sin().cos().lgamma().tan()

    planned = plan(fn, *torch.empty(2, 4096, 4096, dtype=torch.bfloat16), runs=False)
    (refusal,) = summarize(planned.graphs).refusals
    assert re.fullmatch(r"fused they would take [\d.]+ us or more, against [\d.]+ us apart", refusal.reason)


def test_a_refusal_over_a_transpose_names_the_op_that_reads_it(device):
    def fn(x):
        running = x.cumsum(-1)
        mixed = running + running.t()
        return mixed.tanh() * 2

    (refusal,) = fusegen.explain(fn)(torch.randn(16, 16, device=device)).refusals
    assert (refusal.first.line, refusal.second.line) == (line_of(fn, "cumsum"), line_of(fn, "running.t()"))


def test_the_ranking_has_calls_too_and_starts_with_the_slowest():
    def fn(x, weight, small):
        return x @ weight, x.softmax(-1), small.exp()

    x, weight = torch.empty(2, 4096, 4096, dtype=torch.bfloat16)
    report = summarize(plan(fn, x, weight, torch.empty(64), products="library", runs=False).graphs)
    product, softmax, small = report.ranking
    assert (product.name, product.bound, product.moved_bytes) == ("aten.mm", "arithmetic", 3 * x.nbytes)
    assert (softmax.kind, softmax.bound, softmax.moved_bytes) == ("kernel", "bytes", 2 * x.nbytes)
    assert all(each.measured is None and each.floor < each.predicted < 2 * each.floor for each in (product, softmax))
    rows = str(report).splitlines()
    assert "predicted" in rows[0] and "aten.mm" in rows[1] and small.name in rows[3]


def test_measuring_times_library_calls_beside_their_predictions(either_device, library_products):
    report = fusegen.explain(two_kernels, measure=True)(*arguments(either_device))
    assert {each.kind for each in report.ranking} == {"kernel", "library"}
    assert all(each.measured > 0 and each.predicted > 0 for each in report.ranking)
    assert re.search("predicted +measured", str(report))


def test_a_preview_takes_the_passes_that_the_card_would():
    def fn(x, weight):
        return F.conv2d(x, weight, padding=1, groups=4)

    args = torch.randn(2, 4, 6, 6), torch.randn(4, 1, 3, 3)
    preview, plain = (fusegen.explain(fn, options={"target": target})(*args) for target in ("sm_90", "auto"))
    assert not preview.library_calls and plain.library_calls
    torch.testing.assert_close(preview.result, fn(*args))


def test_a_saved_tensor_keeps_its_name_in_the_backward_graph(device, library_products):
    def fn(x, weight):
        hidden = x @ weight
        return hidden.view(-1).sin()

    x, weight = arguments(device)
    forward, backward = fusegen.explain(fn)(x.requires_grad_(), weight).kernels
    assert "hidden_ptr" in forward.source and "hidden_ptr" in backward.source


def test_a_norms_statistics_do_not_take_the_name_of_its_result(device, library_products):
    def fn(x, weight):
        normed = F.layer_norm(x, x.shape[-1:])
        return normed @ weight

    forward, *_ = fusegen.explain(fn)(*(each.requires_grad_() for each in arguments(device))).kernels
    assert "normed float32[8, 16]" in forward.source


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
    (refusal,) = (each for each in report.refusals if "aten.histc" not in each.kernels)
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
