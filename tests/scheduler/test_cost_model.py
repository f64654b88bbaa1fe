"""The cost model follows the card's description, and the tuner times what it ranks first."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusegen
from fusegen.scheduler.target import H100, TARGETS
from fusegen.scheduler.tiling import nests, ranking
from fusegen.tuning import autotune
from tests.gpu_code import plan

ELEMENTS = 2**26


def first_part(fn, shape, **card):
    torch._dynamo.reset()
    with mock.patch.dict(TARGETS, sm_90=replace(H100, **card)):
        return plan(fn, torch.empty(shape, dtype=torch.bfloat16)).launches[0].parts[0]


def predicted(fn, **card):
    return first_part(fn, (ELEMENTS // 4096, 4096), **card).candidates[0].microseconds


def test_a_light_kernel_is_bound_by_memory_and_a_heavy_one_by_instructions():
    def light(x):
        return x + 1

    def heavy(x):
        return x.sin().cos().lgamma().tan()

    floor = 4 * ELEMENTS / H100.bytes_per_microsecond
    assert floor < predicted(light) < 1.2 * floor and predicted(heavy) > 3 * floor
    slow_memory, slow_clock = {"bytes_per_microsecond": 1.675e6}, {"cycles_per_microsecond": 990}
    assert predicted(light, **slow_memory) > 1.8 * predicted(light) > 1.3 * predicted(light, **slow_clock)
    assert predicted(heavy, **slow_clock) > 1.8 * predicted(heavy) > 1.6 * predicted(heavy, **slow_memory)


def test_a_row_is_held_only_if_the_registers_allow():
    assert not first_part(lambda x: x.softmax(-1), (8192, 8192)).tiling.is_looped
    assert first_part(lambda x: x.softmax(-1), (8192, 8192), registers=4096).tiling.is_looped


def test_a_reduction_is_split_only_if_processors_would_idle():
    assert first_part(lambda x: x.sum(-1), (32, 2**20)).nest.col_span
    assert not first_part(lambda x: x.sum(-1), (32, 2**20), processors=1, bytes_per_microsecond=2e4).nest.col_span


@pytest.mark.parametrize("width", [16, 100, 777, 3000, 20_000, 150_001])
@pytest.mark.parametrize("dim", [0, 1])
def test_candidates_are_ranked_and_the_first_is_taken(width, dim):
    part = first_part(lambda x: x.float().square().sum(dim), (ELEMENTS // width, width))
    times, best = [candidate.microseconds for candidate in part.candidates], part.candidates[0].tiling
    assert len(times) > 1 and times == sorted(times) and math.isfinite(times[-1])
    assert part.tiling == best


def test_a_held_row_wins_a_near_tie_with_a_loop_that_reads_it_twice():
    def fn(a, b):
        return (a.float().softmax(-1) * b.float().log_softmax(-1)).sum(-1)

    (launch,) = plan(fn, *(torch.empty(60000, 1403, dtype=torch.float16) for _ in range(2)), runs=False).launches
    best, *others = launch.parts[0].candidates
    looped = min(other.microseconds for other in others if other.tiling.is_looped)
    assert not best.tiling.is_looped and best.microseconds < looped * ranking.REREAD_MARGIN


@pytest.mark.parametrize(("fn", "rereads"), [(lambda x: x.softmax(-1), True), (lambda x: x.sum(-1), False)])
def test_the_margin_weighs_only_on_a_loop_that_reads_a_row_twice(fn, rereads, monkeypatch):
    def tiling_with(margin):
        torch._dynamo.reset()
        monkeypatch.setattr(ranking, "REREAD_MARGIN", margin)
        return first_part(fn, (4096, 4096)).tiling

    favoured, penalised = tiling_with(0.1), tiling_with(10)
    assert (favoured.is_looped and not penalised.is_looped) if rereads else favoured == penalised


def rankings_of_cat(count):
    torch._dynamo.reset()
    ranking._ranked.cache_clear()
    plan(lambda *pieces: torch.cat(pieces, 1), *(torch.empty(4, 33) for _ in range(count)), runs=False)
    return ranking._ranked.cache_info().misses


def test_slices_share_a_ranking_only_if_they_are_aligned_alike():
    """Each piece starts one element further into a cache line, which holds 32."""
    assert rankings_of_cat(16) < rankings_of_cat(32) == rankings_of_cat(80)


def test_slices_that_are_aligned_alike_choose_their_arrangement_once():
    with mock.patch.object(nests, "_best_arrangement", wraps=nests._best_arrangement) as choosing:
        rankings_of_cat(80)
    assert choosing.call_count == 32


def test_slices_that_share_a_ranking_keep_their_own_offsets(device):
    def fn(x):
        return [x[start : start + 256].softmax(0) for start in range(0, 768, 256)]

    x = torch.randn(768, device=device)
    compiled = torch.compile(fn, backend="fusegen", options={"cpu_target": "interpreter"})
    torch.testing.assert_close(compiled(x), fn(x))


@pytest.mark.parametrize("shape", [(16, 2052), (16, 4100), (64, 2054)], ids=str)
def test_a_slice_takes_no_tiling_that_only_its_neighbour_may(shape, device):
    """Only the first slice is loaded and stored at the same offsets, which lets its peeled edges be wider."""

    def fn(x):
        return [part.float().softmax(-1) for part in x.unbind()]

    x = torch.randn(2, *shape, device=device).half()
    compiled = torch.compile(fn, backend="fusegen", options={"cpu_target": "interpreter"})
    torch.testing.assert_close(compiled(x), fn(x))


def test_the_dump_shows_the_candidates(tmp_path):
    planned = plan(lambda x: x.softmax(-1), torch.empty(4096, 1000), debug_dir=tmp_path)
    text = "".join(path.read_text() for path in tmp_path.rglob("*schedule*"))
    candidates = planned.launches[0].parts[0].candidates
    assert candidates and all(f"{taken:.1f} us predicted, {tiling}" in text for taken, tiling in candidates)


@pytest.mark.gpu
def test_the_tuner_passes_over_a_failure_and_remembers_its_choice(capsys):
    def fn(table, rows):
        return F.layer_norm(table[rows], table.shape[1:])

    def compiled_kernel():
        torch._dynamo.reset()
        report = fusegen.explain(fn, options={"autotune": True})(table, rows)
        torch.testing.assert_close(report.result, fn(table, rows))
        return report.kernels[0].source

    table, rows = torch.randn(5000, 1000, device="cuda"), torch.randint(5000, [4000], device="cuda")
    timings = [9.0, RuntimeError("out of resources"), 5.0, *[8.0] * 8]
    with mock.patch.object(autotune, "_microseconds", side_effect=timings) as timer:
        tuned = compiled_kernel()
        calls = timer.call_count
        assert compiled_kernel() == tuned and timer.call_count == calls > 3
    assert "9.0 -> 5.0 us" in capsys.readouterr().err
    assert tuned != fusegen.explain(fn)(table, rows).kernels[0].source
