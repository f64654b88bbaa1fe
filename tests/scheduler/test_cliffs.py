"""Memory-bound programs that need a rewrite to come near the floor: each is right, and is planned without waste."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusegen.scheduler.cost.counts import traffic
from fusegen.scheduler.tiling import nests
from tests.gpu_code import plan
from tests.lowering.checks import assert_generated

HALF = torch.bfloat16


def moved(planned):
    return sum(traffic(nest, planned.graphs[0].program.hints) for launch in planned.launches for nest in launch.nests)


@pytest.fixture
def two_steps():
    """Reductions take two steps wherever they can."""

    def in_steps(loop, whole, name, hints, gpu):
        steps = nests.factored(loop, name, hints)
        return [nests.usual_nest(nests.normalize(step, hints), hints) for step in steps] if steps else [whole]

    with mock.patch.object(nests, "_in_steps", in_steps):
        yield


FOLDS = {
    "sum": lambda x, dims: x.sum(dims),
    "variance": lambda x, dims: x.var(dims),
    "logsumexp": lambda x, dims: x.logsumexp(dims),
    "two, and the terms": lambda x, dims: (x.amax(dims) - x.amin(dims), x * 2),
}


@pytest.mark.parametrize("fold", FOLDS)
@pytest.mark.parametrize(("shape", "dims"), [((3, 24, 7), (1,)), ((2, 30, 8, 3), (1, 3)), ((12, 2, 5), (0, 2))])
def test_a_reduction_in_two_steps(two_steps, fold, shape, dims, device):
    report = assert_generated(lambda x: FOLDS[fold](x, dims), torch.randn(shape, device=device))
    assert any("partial" in kernel.source for kernel in report.kernels)


def test_the_first_of_equal_maxima_wins_in_two_steps(two_steps, device):
    x = torch.randint(2, (3, 40, 7), device=device).float()
    x[0, 21:, 3] = torch.nan
    assert_generated(lambda x: x.max(1), x, exact=True, kernels=2)


@pytest.mark.parametrize("fn", [lambda x: x.softmax(1), lambda x: x[:, 1:].sum(1), lambda x: x.cumsum(1)])
def test_what_cannot_take_two_steps(two_steps, fn, device):
    assert_generated(fn, torch.randn(3, 24, 7, device=device))


@pytest.mark.parametrize("fn", [lambda x: x.sum(1), lambda x: x.max(1)[0]])
def test_rows_of_odd_width_are_read_as_whole_vectors(fn):
    first, _ = plan(fn, torch.empty(64, 4096, 4095, dtype=torch.int8), runs=False).launches
    assert first.nests[0].rows.extent == 64 * 16 * 4095


def test_a_channels_last_group_norm_reads_along_the_channels():
    def fn(x, y):
        grouped = (x + y).contiguous().view(4, 32, 4, -1)
        variance, mean = torch.var_mean(grouped, (2, 3), keepdim=True)
        return ((grouped - mean) * variance.rsqrt()).view(x.shape).contiguous(memory_format=torch.channels_last)

    x = torch.empty(4, 128, 256, 256, dtype=HALF, memory_format=torch.channels_last)
    planned = plan(fn, x, torch.empty_like(x), runs=False)
    assert planned.launches[0].nests[0].rows.extent == 4 * 128 and moved(planned) < 5.1 * x.nbytes
    assert not any("transposed" in part.strategy for launch in planned.launches for part in launch.parts)


def forces(x, mass):
    delta = x[None] - x[:, None]
    return (delta * (mass / (delta.square().sum(-1) + 0.1) ** 1.5)[..., None]).sum(1)


@pytest.mark.parametrize("dims", [2, 3])
def test_all_pairs_are_never_stored(dims, device):
    assert moved(plan(forces, torch.empty(4096, dims), torch.empty(4096), runs=False)) < 2**20
    assert_generated(forces, torch.randn(70, dims, device=device), torch.rand(70, device=device), kernels=1)


JOINS = {
    "a zero before a scan": lambda x: torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1),
    "two scans": lambda x: torch.cat([x.cumsum(1), x[:, :40].cummax(1)[0]], 1),
    "down the rows": lambda x: torch.cat([x[:2], x.cumsum(1)]),
    "padded": lambda x: F.pad(x.cumsum(1), (2, 1), value=3),
    "also returned": lambda x: (y := x.cumsum(1), torch.cat([x[:, :3], y], 1)),
    "twice": lambda x: torch.cat([y := x.cumsum(1), y.flip(1)], 1),
    "of row sums": lambda x: torch.cat([x.sum(1), x[0]]),
    "beside its sum": lambda x: torch.cat([x.sum(1, keepdim=True), x], 1),
}


@pytest.mark.parametrize("kind", JOINS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_join_around_a_scan(kind, dynamic, device):
    assert_generated(JOINS[kind], torch.randint(9, (6, 50), device=device).float(), exact=True, dynamic=dynamic)


def test_a_scan_stores_into_its_part_of_a_join():
    x = torch.empty(4096, 4096)
    assert moved(plan(JOINS["a zero before a scan"], x, runs=False)) < 2.1 * x.nbytes


def test_the_steps_of_a_periodic_stencil_share_their_loads():
    def fn(u):
        for _ in range(2):
            u = u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)
        return u

    ((nest,),) = (launch.nests for launch in plan(fn, torch.empty(4096, 4096), runs=False).launches)
    assert len(nest.loads) <= 7 * len(nest.stores)


def test_gathered_rows_are_not_saved_for_the_backward_pass():
    x, weight = torch.empty(1000, 64, requires_grad=True), torch.empty(20000, 1, requires_grad=True)
    source, target = torch.zeros(2, 20000, dtype=torch.int64)
    planned = plan(lambda x, w: torch.zeros_like(x).index_add(0, target, x[source] * w).sum(), x, weight, backward=True)
    assert max(buffer.numel for buffer in planned.graphs[0].program.returned) <= x.numel()


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("terms", [1, 3, 4])
def test_a_product_of_few_terms_is_pointwise(dtype, terms, device):
    x, w, b = (torch.randint(-4, 5, shape, device=device).to(dtype) for shape in ((2, 9, terms), (12, terms), (12,)))
    x[0, 0, 0] = torch.inf
    report = assert_generated(lambda *args: F.linear(*args).relu(), x, w, b, exact=True, kernels=1)
    assert not report.library_calls and "tl.dot" not in report.kernels[0].source


def test_a_smoothed_losss_gradient_needs_no_pass_for_its_row_sums(device):
    x, labels = (
        torch.randn(6, 40, device=device, requires_grad=True),
        torch.tensor([1, 0, -100, 39, 5, 5], device=device),
    )
    report = assert_generated(lambda x, labels: F.cross_entropy(x, labels, label_smoothing=0.2), x, labels)
    assert not any("tl.sum" in kernel.source for kernel in report.kernels if "backward" in kernel.name)


def test_a_table_with_no_gradient_may_change_before_the_backward_pass(device):
    bank, rows = torch.randn(10, 8, device=device), torch.randint(10, (200,), device=device)
    weight, wanted = torch.randn(200, 8, device=device, requires_grad=True), bank[rows]
    loss = torch.compile(lambda *args: (args[0][args[1]] * args[2]).sum(), backend="fusegen")(bank, rows, weight)
    bank.add_(1), rows.zero_()
    loss.backward()
    assert torch.equal(weight.grad, wanted)


TOTALS = {
    "divergence": lambda p, q: F.kl_div(p.log_softmax(-1), q.softmax(-1), reduction="sum"),
    "for each item": lambda p, q: (F.normalize(p, dim=-1) - q).square().mean((1, 2)),
    "largest": lambda p, q: (p.softmax(-1) * q).argmax(),
    "variance": lambda p, q: (p - p.amax(-1, keepdim=True) + q).var(),
}


@pytest.mark.parametrize("fn", TOTALS.values(), ids=TOTALS)
def test_a_total_shares_the_pass_over_its_rows(fn, device):
    assert_generated(fn, torch.randn(3, 5, 40, device=device), torch.randn(3, 5, 40, device=device))
    p, q = torch.empty(8, 512, 2048), torch.empty(8, 512, 2048)
    assert moved(plan(fn, p, q, runs=False)) < 2.1 * p.nbytes


def test_atomics_into_copies_run_along_their_rows():
    def fn(x, weight, source, target):
        return torch.zeros_like(x).index_add(0, target, x[source] * weight)

    edges = [torch.empty(2**20, dtype=torch.int64) for _ in range(2)]
    planned = plan(fn, torch.empty(40000, 16), torch.empty(2**20, 1), *edges, runs=False)
    (nest,) = (nest for launch in planned.launches for nest in launch.nests if nest.merges[1:])
    assert all(store.indices[0].coefficient(nest.cols) == 1 for store in nest.merges)
