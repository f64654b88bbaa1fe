"""Horizontal fusion: partitions under the argument limit, and tables."""

import random

import pytest
import torch

import fusegen
from fusegen.codegen.triton.kernel import print_kernel
from fusegen.scheduler.fusion.horizontal import partition
from fusegen.scheduler.plans import Layout
from tests.compare import assert_matches_eager
from tests.gpu_code import plan


@pytest.mark.quick
def test_partitions_hold_each_member_once_within_the_limit():
    rng = random.Random(0)
    for _ in range(500):
        limit = rng.randint(1, 40)
        needs = [(n, set(rng.sample(range(60), rng.randint(0, 12)))) for n in range(rng.randint(0, 50))]
        runs = list(partition(needs, limit))
        assert [member for run in runs for member in run] == list(range(len(needs)))
        for run in runs:
            assert run and (len(run) == 1 or len(set().union(*(needs[n][1] for n in run))) <= limit)


@pytest.mark.parametrize("seed", range(6))
def test_no_kernel_exceeds_the_argument_limit(seed):
    rng = random.Random(seed)
    limit, shapes = rng.randint(10, 40), [(rng.randint(2, 70), rng.randint(2, 70)) for _ in range(rng.randint(5, 20))]
    xs = [torch.empty(shape) for shape in shapes]
    ys = [torch.empty(shape[::-1]).t() if rng.random() < 0.3 else torch.empty(shape) for shape in shapes]
    planned = plan(torch._foreach_add, xs, ys, max_kernel_args=limit, foreach_tables=False, dynamic=seed % 2 == 1)
    written = [buffer for launch in planned.launches for nest in launch.nests for buffer in nest.writes]
    assert len(written) == len(set(written)) == len(xs)
    for launch in planned.launches:
        assert len(print_kernel(launch).arguments) <= limit
        assert len({part.nest.layout is Layout.TRANSPOSED for part in launch.parts}) == 1


def ragged(device, count=10):
    torch.manual_seed(0)
    sizes = [1030, 7, 64, 333, 0, 2, 4099, 16, 95, 1200][:count]
    flat = torch.randn(sum(sizes) + 1, device=device)[1:]
    return [torch.randn(size, device=device) for size in sizes], list(flat.split(sizes))


def update(xs, ys):
    torch._foreach_addcmul_(xs, ys, ys, [0.5 + n for n in range(len(xs))])
    return torch._foreach_norm(xs), torch._foreach_sqrt(torch._foreach_abs(ys))


@pytest.mark.parametrize("tables", [True, False])
@pytest.mark.parametrize("dynamic", [False, True])
def test_ragged_misaligned_lists(tables, dynamic, device):
    options = {"foreach_tables": tables, "target": "tiny"}
    assert_matches_eager(update, lambda: ragged(device), dynamic=dynamic, options=options)


def test_a_python_loop_is_packed_too(device):
    def fn(xs, ys):
        for x, y in zip(xs, ys):
            x.add_(y * y, alpha=-0.1)

    (kernel,) = fusegen.explain(fn)(*ragged(device)).kernels
    assert (kernel.launches, kernel.strategy) == (1, "1D, table of 9")


def test_a_table_kernel_does_not_grow_with_the_list():
    def code(count):
        xs = [torch.empty(1001 + 2 * n) for n in range(count)]
        torch._dynamo.reset()
        return print_kernel(*plan(torch._foreach_neg, xs).launches).code

    assert code(40).count("\n") == code(10).count("\n")


def test_tables_follow_addresses_that_change(device):
    compiled = torch.compile(lambda xs, ys: torch._foreach_add_(xs, ys), backend="fusegen")
    xs, kept = [torch.zeros(10 + n, device=device) for n in range(12)], []
    for step in range(7):
        kept.append([torch.full((x.numel() + 1,), 2.0**step, device=device)[step % 2 :][: x.numel()] for x in xs])
        compiled(xs, kept[-1])
    compiled(xs, kept[0])
    assert all(x.eq(128).all() for x in xs)


@pytest.mark.gpu
def test_tables_on_several_streams_and_in_a_captured_graph():
    compiled = torch.compile(lambda xs, ys: torch._foreach_add_(xs, ys), backend="fusegen")
    xs, ones, tens = ([torch.full((5000 + n,), v, device="cuda") for n in range(12)] for v in (0.0, 1.0, 10.0))
    compiled(xs, ones)
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            compiled(xs, ones)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compiled(xs, tens)
    for _ in range(6):  # enough other tables to push out any that is merely cached
        compiled(xs, [torch.zeros_like(x) for x in xs])
        graph.replay()
    assert all(x.eq(63).all() for x in xs)


def test_reductions_that_also_store_their_rows_are_not_packed_side_by_side():
    planned = plan(update, *ragged("cpu"), foreach_tables=False)
    packed = [part.nest for launch in planned.launches if len(launch.parts) > 1 for part in launch.parts]
    assert not any(nest.combines and nest.cols in store.axes for nest in packed for store in nest.stores)


def test_a_number_that_follows_from_several_of_a_members_own(device):
    """The edges of a peeled row depend on where each member's slice starts in both its source and its target."""

    def fn(x, weight, rest):
        y = torch.nn.functional.conv2d(x, weight, padding=1).relu()
        rest = rest.cos()
        parts = [rest[: -y.shape[-1] % 16 + 16], *[rest[8:16]] * 8]
        return torch.cat([y, *(part.expand(*y.shape[:-1], -1) for part in parts)], -1)

    def make_args():
        torch.manual_seed(0)
        shapes = (1, 8, 37, 19), (64, 8, 3, 3)
        images = [torch.randint(-2, 3, shape, device=device).float() for shape in shapes]
        return *(x.contiguous(memory_format=torch.channels_last) for x in images), torch.randn(64, device=device)

    assert_matches_eager(fn, make_args, dynamic=True, options={"target": "sm_90"})


def test_a_small_reduction_takes_the_warps_of_the_one_beside_it():
    large, small = torch.empty(64, 8192), torch.empty(16, 16)
    alone = [plan(lambda x: x.sum(1), x, dynamic=False).launches[0].parts[0].tiling.warps for x in (large, small)]
    (launch,) = plan(lambda x, y: (x.sum(1), y.sum(1)), large, small).launches
    assert alone[0] != alone[1] and len(launch.parts) == 2
