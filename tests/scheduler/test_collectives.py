"""Where collectives stand in a stages, with a fake process group. tests/features/rank.py runs real ones."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.collectives import predictions
from fusegen.backend import compile_graph
from fusegen.debug.exchanges import exchanges_of
from fusegen.ir.program import Call
from fusegen.scheduler.collectives.order import Memory
from fusegen.scheduler.launches.cuda_graphs import plan_replay
from fusegen.scheduler.plans import Work


@pytest.fixture
def group():
    dist.init_process_group("fake", store=FakeStore(), world_size=8, rank=0)
    yield
    dist.destroy_process_group()


def total(x, how="sum"):
    return collectives.all_reduce(x, how, dist.group.WORLD)


def stages_of(fn, *args, **options):
    graphs = []
    torch.compiler.reset()
    torch.compile(fn, backend=lambda *graph: compile_graph(*graph, options=options, observer=graphs.append))(*args)
    return graphs[0]


def names(stages):
    work = (step for step in stages.schedule.steps if isinstance(step, Work))
    return [step.name.split(".")[1] if isinstance(step, Call) else "kernel" for step in work]


def late_start_and_early_wait(x, w):
    first = w @ w
    return total(x * 2) + 1, first @ w


def test_what_feeds_a_collective_goes_first_and_its_wait_last(group):
    args = torch.ones(2**20), torch.ones(128, 128)  # whose products take less than the link
    traced = stages_of(late_start_and_early_wait, *args, overlap_collectives=False)
    assert names(traced)[:4] == ["mm", "kernel", "all_reduce", "wait_tensor"]
    stages = stages_of(late_start_and_early_wait, *args)
    assert names(stages) == ["kernel", "all_reduce", "mm", "mm", "wait_tensor", "kernel"]
    (before,), (after,) = exchanges_of(traced), exchanges_of(stages)
    assert before.exposed == pytest.approx(before.on_the_link) and not before.hidden_by
    assert after.exposed == pytest.approx(after.on_the_link - after.independent) and len(after.hidden_by) == 2


def test_no_fusion_ties_independent_work_to_a_wait(group):
    def fn(x, y):
        return total(x) * y, y.sin()

    args = torch.ones(2**20), torch.ones(2**20)
    assert names(stages_of(fn, *args, overlap_collectives=False)) == ["all_reduce", "wait_tensor", "kernel"]
    assert names(stages_of(fn, *args)) == ["all_reduce", "kernel", "wait_tensor", "kernel"]


@pytest.mark.parametrize("rows", [(2, 4096), (4096, 2)])
def test_the_order_of_collectives_does_not_follow_the_sizes_of_other_work(group, rows):
    def fn(a, b, w):
        return total((a @ w).sum(0), "max") * 2, total((b @ w).sum(0), "min") * 2, total(w, "sum") * 2

    stages = stages_of(fn, *(torch.ones(count, 64) for count in (*rows, 64)))
    assert [exchange.start.args[1] for exchange in exchanges_of(stages)] == ["max", "min", "sum"]


def test_a_buckets_copies_cost_no_kernels(group):
    def fn(*xs):
        return [total(x.sin()).cos() for x in xs]

    args = [torch.ones(n, 3) for n in range(2, 8)]
    assert names(stages_of(fn, *args, bucket_collectives=True)) == ["kernel", "all_reduce", "wait_tensor", "kernel"]
    assert len(exchanges_of(stages_of(fn, *args))) == len(args)


def test_each_result_of_a_coalesced_collective_is_waited_for_when_it_is_needed(group):
    def fn(x, w):
        first, second = collectives.all_reduce_coalesced([x, x * 2], "sum", dist.group.WORLD)
        return first + second, w @ w

    stages = stages_of(fn, torch.ones(2**20), torch.ones(256, 256))
    assert names(stages) == ["kernel", "all_reduce_coalesced", "mm", "wait_tensor", "wait_tensor", "kernel"]
    assert len(exchanges_of(stages)) == 1


def test_a_graph_that_waits_for_its_input_is_not_recorded(group):
    program = stages_of(lambda x: collectives.wait_tensor(x) + 1, torch.ones(4)).schedule.program
    assert "did not start" in plan_replay(program, False).obstacle


def test_gathers_run_ahead_only_as_far_as_memory_allows(group):
    def fn(x, *shards):
        for shard in shards:
            x = x @ collectives.wait_tensor(collectives.all_gather_tensor(shard, 0, dist.group.WORLD))
        return x

    args = torch.ones(1024, 1024), *(torch.ones(128, 1024) for _ in range(12))
    traced, moved = (stages_of(fn, *args, overlap_collectives=is_on) for is_on in (False, True))
    added = Memory(moved.schedule.program).live.max() - Memory(traced.schedule.program).live.max()
    assert 0 < added <= 8 * 2**20 and sum(bool(exchange.hidden_by) for exchange in exchanges_of(moved)) == 11


def test_the_dump_shows_what_hides_each_collective(group, tmp_path):
    stages_of(late_start_and_early_wait, torch.ones(2**20), torch.ones(256, 256), debug_dir=tmp_path)
    (page,) = tmp_path.glob("*/index.html")
    table = page.read_text().partition('id="collectives"')[2].partition("</table>")[0]
    assert "Exposed" in table and table.count("aten.mm") == 2 and table.count("all_reduce</a>") == 1
    assert "collective all_reduce is predicted to take" in page.with_name("schedule.txt").read_text()


def test_most_of_a_sharded_llama_layers_communication_is_hidden():
    traced_peak = predictions(overlap_collectives=False)[-1]
    _, hideable, hidden, peak = predictions()
    assert hidden >= 0.7 * hideable > 0 and peak <= 1.1 * traced_peak
