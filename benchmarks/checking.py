"""Turn a workload into a step to time, and compare what the step computes with eager."""

import time
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.timing import synchronize

# These catch a benchmark of the wrong computation. Finer checks are the tests' job.
LARGEST_ERROR = 0.1
LARGEST_ERROR_WITH_DROPOUT = 0.3


class WrongResult(Exception):
    pass


@dataclass
class Outcome:
    first_s: float  # how long the first call took
    tensors: list[torch.Tensor]  # outputs, gradients and changes of state


def build_seeded(build, setup):
    torch.manual_seed(0)
    return build(setup)


def make_step(work, fn):
    """One call of `fn` on the workload's inputs, with the backward pass if the workload trains."""
    if not work.train:
        return lambda: work.before() or fn(*work.args)
    leaves = [t for t in tree_leaves(work.args) if t.requires_grad] + list(work.wrt)
    tangents = []

    def step():
        outputs = tree_leaves(fn(*work.args))
        if not tangents:
            device = outputs[0].device
            rng = torch.Generator(device).manual_seed(1)
            tangents.extend(
                torch.empty_like(o).copy_(torch.randn(o.shape, device=device, generator=rng)) for o in outputs
            )
        return [o.detach() for o in outputs], torch.autograd.grad(outputs, leaves, tangents, allow_unused=True)

    return step


def first_calls(work, step):
    """Call a new step once, or three times if it updates state."""
    initial = [t.detach().clone() for t in work.state]
    synchronize()
    start = time.perf_counter()
    outputs = step()
    synchronize()
    first_s = time.perf_counter() - start
    for _ in range(2 if work.state else 0):
        step()
    changes = [t.detach() - old for t, old in zip(work.state, initial)]
    seen = [t for t in tree_leaves((outputs, changes)) if t is not None]
    return Outcome(first_s, [t.float().norm() for t in seen] if work.random else seen)


def check_against_eager(outcome, build, setup):
    """The worst relative L2 distance from eager on a workload built afresh. Raises WrongResult if it is large."""
    work = build_seeded(build, setup)
    eager = first_calls(work, make_step(work, work.fn))
    errors = [
        (got.float() - want.float()).norm() / want.float().norm().clamp(min=1e-20)
        for got, want in zip(outcome.tensors, eager.tensors, strict=True)
    ]
    error = torch.stack(errors).max().item()
    if not error < (work.tolerance or (LARGEST_ERROR_WITH_DROPOUT if work.random else LARGEST_ERROR)):
        raise WrongResult(f"{error:.2g} from eager")
    return error
