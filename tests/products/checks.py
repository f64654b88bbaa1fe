"""Holds a compiled function to float64: no further from it than a few times eager's distance."""

import torch
from torch.utils._pytree import tree_leaves

import fusegen
from tests.compare import significant_strides

BF16 = torch.bfloat16


def randn(device, *shape, dtype=BF16, grad=False):
    return torch.randn(shape, device=device).to(dtype).requires_grad_(grad)


def _in_double(arg):
    return arg.detach().double().requires_grad_(arg.requires_grad) if arg.is_floating_point() else arg


def _with_gradients(result, args, scale):
    results, leaves = tree_leaves(result), [arg for arg in args if arg.requires_grad]
    if not leaves:
        return results
    steps = torch.randint(-8, 9, results[0].shape, generator=torch.Generator().manual_seed(1)) / 8
    grad = torch.empty_like(results[0]).copy_(steps if scale is None else torch.tensor(scale))
    return [*results, *torch.autograd.grad(results[0], leaves, grad)]


def assert_accurate(fn, *args, exact=None, scale=None, dynamic=None, times=2, **options):
    """`exact` is the function for float64, if `fn` will not do. `scale` is a loss's gradient. Returns the report."""
    report = fusegen.explain(fn, fullgraph=True, dynamic=dynamic, options=options or None)(*args)
    doubles = [*map(_in_double, args)]
    results = (report.result, args), (fn(*args), args), ((exact or fn)(*doubles), doubles)
    for got, eager in zip(*(tree_leaves(result) for result, _ in results[:2]), strict=True):
        assert significant_strides(got) == significant_strides(eager)
    for got, eager, truth in zip(*(_with_gradients(*pair, scale) for pair in results), strict=True):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        ours, theirs = ((tensor.double() - truth).norm().item() for tensor in (got, eager))
        # Eager may be exact by luck, as a single number often is.
        one_rounding = torch.finfo(got.dtype).eps / 2 * truth.norm().item() if got.is_floating_point() else 0
        assert ours <= max(times * theirs, one_rounding), (
            f"{ours / truth.norm():.1e}, eager {theirs / truth.norm():.1e}"
        )
    assert not report.fallbacks, report
    return report


def strategies(report):
    return [kernel.strategy for kernel in report.kernels for _ in range(kernel.launches)]
