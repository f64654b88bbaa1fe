"""Hold a compiled function to eager: values, dtypes, strides, storage sharing, inputs and gradients."""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

LARGEST_COMPARED_STORAGE = 2**20


@dataclass
class Observation:
    """All that a caller can see after one call."""

    tensors: dict[str, torch.Tensor]
    sharing: list[int]  # for each input and then each output, the first of them that has the same storage


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def observe(fn, args):
    """Call `fn(*args)`. If any input requires a gradient, the outputs must be scalars, and are differentiated."""
    outputs, inputs = tensors_in(fn(*args)), tensors_in(args)
    seen = {f"out{i}": t.detach() for i, t in enumerate(outputs)}
    for i, t in enumerate(inputs):
        seen[f"in{i}"] = t.detach()
        if t.untyped_storage().nbytes() < LARGEST_COMPARED_STORAGE:
            seen[f"storage{i}"] = t.new_empty(0).set_(t.untyped_storage())
    if leaves := [t for t in inputs if t.requires_grad]:
        seen |= {f"grad{i}": grad for i, grad in enumerate(torch.autograd.grad(outputs, leaves))}
    owners = [t.untyped_storage()._cdata for t in inputs + outputs]
    return Observation(seen, [owners.index(owner) for owner in owners])


def significant_strides(t):
    return [stride for stride, size in zip(t.stride(), t.shape) if size > 1 and t.numel()]


def assert_same(got, want, *, exact=False):
    """Compare two observations, at `assert_close`'s default tolerance or at none. NaN equals NaN."""
    assert got.tensors.keys() == want.tensors.keys(), f"saw {list(got.tensors)}, eager has {list(want.tensors)}"
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    for key, expected in want.tensors.items():
        actual = got.tensors[key]
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=f"{key}: {{}}".format, **tolerance)
        assert significant_strides(actual) == significant_strides(expected), (
            f"{key}: strides {actual.stride()}, eager has {expected.stride()}"
        )
    assert got.sharing == want.sharing, f"storage sharing {got.sharing}, eager has {want.sharing}"


def assert_matches_eager(fn, make_args, *, exact=False, backend="fusegen", **compile_kwargs):
    """Compile `fn` as one graph and compare it with eager, each on fresh arguments from `make_args()`.

    If `make_args.steps` exists, the one compiled function is called on `make_args(0)`, `make_args(1)` and so on.
    """
    compiled = torch.compile(fn, backend=backend, fullgraph=True, **compile_kwargs)
    steps = [(step,) for step in range(make_args.steps)] if hasattr(make_args, "steps") else [()]
    for step in steps:
        assert_same(observe(compiled, make_args(*step)), observe(fn, make_args(*step)), exact=exact)


def assert_no_fallbacks(fn, args, *, allowed=(), **compile_kwargs):
    """Assert that fusegen leaves no op of `fn` to ATen, but those whose names contain one of `allowed`."""
    import fusegen

    torch._dynamo.reset()
    fallbacks = [str(op) for op in fusegen.explain(fn, **compile_kwargs)(*args).fallbacks]
    unexpected = [op for op in fallbacks if not any(name in op for name in allowed)]
    assert not unexpected, f"fell back: {unexpected}"


def assert_bounds_error(compiled, args):
    """Assert that the call fails on an index while it runs. On CUDA, the process cannot use the GPU afterwards."""
    on_gpu = any(t.is_cuda for t in tensors_in(args))
    try:
        compiled(*args)
        if on_gpu:
            torch.cuda.synchronize()
    except Exception as error:
        assert not isinstance(error, torch._dynamo.exc.TorchDynamoException), error
        assert any(words in str(error) for words in ("out of", "device-side assert")), error
    else:
        raise AssertionError("no bounds error")
