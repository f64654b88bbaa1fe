"""Builds that run in the background. Triton really builds them for sm_90, and nothing is launched."""

import queue
from unittest import mock

import pytest
from triton.runtime.errors import PTXASError

from fusegen.runtime.loader import load_kernel
from fusegen.runtime.triton import launch, worker
from fusegen.runtime.triton.worker import usage_of
from tests.gpu_code import CARDS

SOURCE = """
import triton
import triton.language as tl
from fusegen.runtime import kernel


@kernel("*fp64 *fp64", warps=1, stages=2)
@triton.jit
def centred(x_ptr, out_ptr):
    x = tl.load(x_ptr + tl.arange(0, {length}))
    tl.store(out_ptr + tl.arange(0, {length}), x - tl.sum(x))
"""


@pytest.mark.parametrize(
    ("length", "lacks_shared_memory", "expected"),
    [(64, False, [(1, 2)]), (64, True, [(1, 2), (1, 1)]), (8192, False, [(1, 2), (2, 2)])],
)
def test_a_variant_that_does_not_fit_is_replaced_before_any_launch(length, lacks_shared_memory, expected, monkeypatch):
    kernel, judged, replacement = (
        load_kernel("centred", SOURCE.format(length=length)),
        queue.Queue(),
        launch._replacement,
    )

    def noted(variant, *facts):
        judged.put((variant, facts[1], other := replacement(variant, *facts)))
        return other

    monkeypatch.setattr(launch, "card_of", lambda _: CARDS["sm_90"])
    monkeypatch.setattr(launch, "_lacks_shared_memory", lambda *_: lacks_shared_memory)
    monkeypatch.setattr(launch, "_replacement", noted)
    monkeypatch.setattr(launch, "MAX_SPILLED_BYTES", 1024)
    kernel.start(kernel.variant((0, 0)), 0)
    built, other = [], True
    while other:
        variant, spilled, other = judged.get(timeout=120)
        built.append((variant.warps, variant.stages))
        assert spilled == usage_of(kernel.build(variant, CARDS["sm_90"]).result().image)[1]
    assert built == expected


@pytest.mark.parametrize(
    ("registers", "shared_bytes", "spilled", "expected"),
    [(249, 66_000, 0, 168), (249, 66_000, 80, 249), (249, 98_000, 0, 249), (140, 40_000, 0, 128), (120, 0, 0, 120)],
)
def test_fewer_registers_must_add_a_program_and_not_spill(registers, shared_bytes, spilled, expected, monkeypatch):
    def assemble(ptx, _):
        return int(ptx.split()[1]), spilled

    monkeypatch.setattr(worker, "usage_of", lambda cubin: cubin)
    compiled = worker.Compiled({"cubin": (registers, 0), "ptx": ".reqntid 128"}, {"shared": shared_bytes})
    assert worker._squeezed(compiled, 128, assemble)[0] == expected


@pytest.mark.parametrize(("width", "tries"), [(256, 0), (128, 1)])
def test_a_limit_that_ptxas_cannot_meet_is_dropped(width, tries, monkeypatch):
    """A tile of 64 by 256 has 128 sums for each thread, so that limit is not even tried."""
    monkeypatch.setattr(worker, "usage_of", lambda cubin: cubin)
    ptx, assemble = f".reqntid 128 wgmma.mma_async.m64n{width}k16.f32", mock.Mock(side_effect=PTXASError("C7602"))
    compiled = worker.Compiled({"cubin": (160, 0), "ptx": ptx}, {"shared": 40_000})
    assert worker._squeezed(compiled, 128, assemble) == (160, 0) and assemble.call_count == tries
