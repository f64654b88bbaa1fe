"""Programs that ask the cache for a later program's input."""

import pytest
import torch

from fusegen.ir.kernel.statements import Prefetch
from fusegen.scheduler.kernels import kernel_of
from tests.gpu_code import plan
from tests.lowering.checks import assert_generated


def smoothed(u):
    for _ in range(2):
        u = u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)
    return u


def prefetches_in(planned):
    bodies = (kernel_of(part, launch).body for launch in planned.launches for part in launch.parts)
    return [statement for body in bodies for statement in body if isinstance(statement, Prefetch)]


def test_a_stencil_prefetches_within_its_input():
    planned = plan(smoothed, torch.empty(4001, 3328))
    ((buffer, start, share, programs),) = prefetches_in(planned)
    assert share % 16 == 0 and 0 <= buffer.span * 4 - start - programs * share < share
    assert all("cp.async.bulk.prefetch.L2" in binary.asm["ptx"] for binary in planned.binaries().values())


@pytest.mark.parametrize(
    ("fn", "shape", "settings"),
    [
        (smoothed, (300, 3328), {}),  # it fits in the cache
        (smoothed, (4001, 3328), {"dynamic": True}),
        (smoothed, (4001, 3328), {"target": "gfx942"}),
        (lambda u: smoothed(u.flip(0)), (4001, 3328), {}),
        (lambda u: smoothed(u[:100]), (4001, 3328), {}),
    ],
)
def test_what_does_not_prefetch(fn, shape, settings):
    assert not prefetches_in(plan(fn, torch.empty(shape), **settings))


@pytest.mark.gpu
@pytest.mark.parametrize("start", [0, 1])
def test_an_input_at_any_address(start):
    u = torch.randn(start + 4001 * 3328, device="cuda")[start:].view(4001, 3328)
    assert_generated(smoothed, u, exact=True)
