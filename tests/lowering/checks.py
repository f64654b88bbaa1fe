"""One compile that shows both whether a function is right and what it became."""

import torch

import fusegen
from tests.compare import assert_same, observe, significant_strides


def _copies(args):
    return [a.detach().clone().requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a for a in args]


def _with_gradients(call, args):
    result = call(*args)
    # Eighths add up exactly, in any order and any type.
    steps = torch.randint(-8, 9, result.shape, generator=torch.Generator().manual_seed(1))
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    return result, *torch.autograd.grad(result, leaves, torch.empty_like(result).copy_(steps / 8))


def assert_generated(fn, *args, kernels=None, exact=False, **compile_kwargs):
    """Assert eager's results with no fallback, in `kernels` launches if that is given. Returns the report.

    If an argument requires a gradient, `fn` must return one tensor, and the gradients are compared too.
    """
    reports = []

    def compiled(*inputs):
        reports.append(fusegen.explain(fn, fullgraph=True, **compile_kwargs)(*inputs))
        return reports[0].result

    if any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args):
        got, want = (_with_gradients(call, _copies(args)) for call in (compiled, fn))
        torch.testing.assert_close(got, want, equal_nan=True, **({"rtol": 0, "atol": 0} if exact else {}))
        assert significant_strides(got[0]) == significant_strides(want[0])
    else:
        assert_same(observe(compiled, _copies(args)), observe(fn, _copies(args)), exact=exact)
    (report,) = reports
    assert not report.fallbacks, report
    assert kernels is None or sum(kernel.launches for kernel in report.kernels) == kernels, report
    return report


def uses_atomics(report):
    return any("atomic_add(" in kernel.source for kernel in report.kernels)
