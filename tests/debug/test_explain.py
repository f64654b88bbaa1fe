import torch

import fusegen
from tests.debug.helpers import arguments, line_of, two_kernels


def test_a_line_leads_to_its_kernel(device):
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
    assert "mm" in refusal.reason and "stay apart, because" in str(report)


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
