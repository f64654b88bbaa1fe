"""Each way of combining a scatter's updates gives eager's sums, and is chosen where it pays."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusegen.backend import compile_graph
from fusegen.scheduler.loops import scatter_sums
from tests.compare import assert_matches_eager
from tests.fuzz.surroundings import deterministic
from tests.gpu_code import plan
from tests.lowering.checks import assert_generated

MARKS = {"_by_reductions": "row0", "_by_copies": "copies", "hottest": "hot_rows", "_by_sorting": "order"}


@pytest.fixture(params=MARKS)
def way(request):
    """Makes one way the fastest, wherever it is possible."""
    name = "_by_copies" if request.param == "hottest" else request.param
    propose = getattr(scatter_sums, name)

    def for_free(scatter, *args):
        if request.param == "hottest":  # fewer slots than rows, so that rows compete for them
            return [scatter_sums._Proposal(0, lambda: scatter_sums._with_copies(scatter, 2, 4))]
        return [proposal._replace(microseconds=0) for proposal in propose(scatter, *args)]

    with mock.patch.object(scatter_sums, name, for_free):
        yield MARKS[request.param]


def check(way, fn, *args, **settings):
    report = assert_generated(fn, *args, exact=True, **settings)
    assert way is None or any(way in kernel.source for kernel in report.kernels)


def whole_numbers(*shape, device, dtype=torch.float32):
    return torch.randint(-1, 2, shape, device=device).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("count", [96, 75])
def test_adding_rows(way, dtype, count, device):
    table, rows = torch.full([5, 6], -0.0, device=device).to(dtype), torch.randint(4, [count], device=device)
    updates = whole_numbers(count, 6, device=device, dtype=dtype)
    check(way, lambda t, r, u: t.index_add(0, r, u * 2), table, rows, updates)
    assert torch.compile(torch.index_add, backend="fusegen")(table, 0, rows, updates)[4].signbit().all() == (
        dtype is not torch.int64
    )


@pytest.mark.parametrize("settings", [{}, {"padding_idx": 1}])
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_embeddings_gradient(way, settings, dynamic, device):
    table, ids = torch.nn.Parameter(torch.randn(3, 8, device=device)), torch.randint(3, [5, 14], device=device)
    is_possible = way in ("order", "hot_rows") or not dynamic  # the other ways must know the table's size
    check(way if is_possible else None, lambda t, ids: F.embedding(ids, t, **settings), table, ids, dynamic=dynamic)


@pytest.mark.parametrize("rows", [15, 64, 300])
def test_a_table_that_may_grow_gets_a_bounded_number_of_copied_rows(rows):
    args = torch.empty(rows, 12), torch.empty(2**20, dtype=torch.int64), torch.empty(2**20, 12)
    launches = plan(lambda t, r, u: t.index_add(0, r, u), *args, dynamic=True).launches
    (count, slots, width), *_ = (b.shape for launch in launches for b in launch.reads if b.label == "copies")
    assert count.subs(width, 12) * slots == scatter_sums.HOT_ROWS * scatter_sums.HOT_COPIES
    assert count.subs(width, 10**6) == 1


@pytest.mark.parametrize("way", ["_by_copies"], indirect=True)
@pytest.mark.parametrize("axis", [0, 1])
def test_copies_serve_a_table_that_shrinks_and_grows(way, axis, device):
    sources = []
    backend = functools.partial(compile_graph, observer=lambda stages: sources.append(stages.generated.files))
    compiled = torch.compile(lambda t, r, u: t.index_add(0, r, u), backend=backend)
    for size, count in ((3, 2100), (2, 5), (37, 700)):
        shape = (size, 6) if axis == 0 else (4, size)
        table, rows = whole_numbers(*shape, device=device), torch.randint(shape[0], [count], device=device)
        updates = whole_numbers(count, shape[1], device=device)
        for tensor, dims in ((table, axis), (rows, 0), (updates, [0, axis])):
            torch._dynamo.mark_dynamic(tensor, dims)
        assert torch.equal(compiled(table, rows, updates), table.index_add(0, rows, updates))
    assert len(sources) == 1 and way in str(sources[0])


def test_the_checker_and_the_dump_accept_the_added_steps(way, device, tmp_path):
    table, rows = whole_numbers(5, 6, device=device), torch.randint(5, [96], device=device)
    options = {"check": True, "debug_dir": tmp_path}
    check(way, lambda t, r, u: t.index_add(0, r, u), table, rows, whole_numbers(96, 6, device=device), options=options)


def test_adding_columns_in_place(way, device):
    def fn(table, columns, updates):
        return table[1:].index_add_(1, columns, updates)

    table, columns = whole_numbers(7, 4, device=device), torch.randint(4, [70], device=device)
    check(way, fn, table, columns, whole_numbers(6, 70, device=device))


def test_an_infinity_stays_in_its_row(way, device):
    table, rows = torch.zeros(4, 2, device=device), torch.arange(64, device=device) % 4
    updates = whole_numbers(64, 2, device=device)
    updates[5, 0], updates[6, 1] = torch.inf, torch.nan
    check(way, lambda t, r, u: t.index_add(0, r, u), table, rows, updates)


STARTS = {
    "input": lambda t: t,
    "constant": lambda t: torch.full_like(t, -0.0),
    "cleared": torch.zeros_like,
    "cleared in part": lambda t: torch.cat([t.new_zeros(1), *t.flatten()[1:].split(1)]).view_as(t),
}


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 6001), (torch.float64, 300), (torch.bfloat16, 70)])
@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_sum_of_zeros_has_eagers_sign(way, start, dtype, count, device):
    """The last row gets no update."""
    table, rows = torch.full([4, 3], -0.0, device=device, dtype=dtype), torch.arange(count, device=device) % 3
    updates = torch.full([count, 3], -0.0, device=device, dtype=dtype)
    updates[4, 0], updates[2, 1], updates[5, 1], updates[3, 2] = 0.0, 1.0, -1.0, -2.0
    report = assert_generated(lambda t, r, u: start(t).index_add(0, r, u), table, rows, updates, exact=True)
    assert any(way in kernel.source for kernel in report.kernels)
    wanted = start(table.cpu()).index_add(0, rows.cpu(), updates.cpu())
    assert torch.equal(report.result.signbit().cpu(), wanted.signbit())


@pytest.mark.parametrize("rows", [2, 300])
def test_a_cleared_target_takes_plain_sums(rows):
    """Only those can be fused as the column sums of another loop."""

    def folds(start):
        args = (
            torch.empty(rows, 12).bfloat16(),
            torch.empty(2**20, dtype=torch.int64),
            torch.empty(2**20, 12).bfloat16(),
        )
        launches = plan(lambda t, r, u: start(t).index_add(0, r, u), *args).launches
        return {node.data for launch in launches for nest in launch.nests for node in nest.nodes if node.op == "reduce"}

    assert folds(STARTS["cleared"]) == {"sum"} and folds(STARTS["input"]) == {"signed_sum"}


def test_a_position_for_each_element(way, device):
    table, rows = whole_numbers(4, 3, device=device), torch.randint(4, [50, 3], device=device)
    updates = whole_numbers(50, 3, device=device)
    check(None if way == "order" else way, lambda t, r, u: t.scatter_add(0, r, u), table, rows, updates)


@pytest.mark.parametrize(
    ("rows", "width", "count", "wanted"),
    [
        (2, 768, 16384, {"row0"}),
        (300, 12, 2**20, {"copies"}),
        (200000, 32, 2**21, {"copies", "hot_rows"}),
        (2000, 2048, 2**17, {"order"}),
        (50000, 1024, 1024, set()),
    ],
)
def test_the_way_follows_the_sizes(rows, width, count, wanted):
    args = torch.empty(rows, width), torch.empty(count, dtype=torch.int64), torch.empty(count, width).bfloat16()
    launches = plan(lambda t, r, u: t.index_add(0, r, u.float()), *args).launches
    assert {buffer.label for launch in launches for buffer in launch.reads} & set(MARKS.values()) == wanted


ORDERED = {
    "rows": lambda t, r, u: t.index_add(0, r, u),
    "columns": lambda t, r, u: t.T.index_add(1, r, u.T),
    "each element": lambda t, r, u: t.scatter_add(0, (r[:, None] + torch.arange(6, device=r.device)) % 5, u),
    "two positions": lambda t, r, u: t.index_put((r, r.flip(0)), u[:, 0], accumulate=True),
    "the last write stays": lambda t, r, u: t.index_put((r,), u),
    "flat": lambda t, r, u: t.put(r * 5, u[:, 1], accumulate=True),
    "one position": lambda t, r, u: t.index_put((r[:1],), u[:1], accumulate=True),
    "means": lambda t, r, u: t.scatter_reduce(0, r[:, None].expand_as(u), u, "mean", include_self=False),
}


@pytest.mark.parametrize("kind", ORDERED)
@pytest.mark.parametrize("options", [{}, {"target": "tiny"}, {"cpu_target": "cpp"}], ids=str)
def test_deterministic_scatters_are_generated(kind, options, device):
    table, rows = whole_numbers(5, 6, device=device), torch.randint(5, [301], device=device)
    updates = whole_numbers(301, 6, device=device)
    updates[5, :2], updates[6, :2] = torch.inf, torch.nan
    with deterministic():
        assert_generated(ORDERED[kind], table, rows, updates, options=options)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_deterministic_gradient_leaves_the_padding_out(dynamic, device):
    table, ids = torch.nn.Parameter(torch.randn(7, 8, device=device)), torch.randint(7, [5, 14], device=device)
    with deterministic():
        check("order", lambda t, ids: F.embedding(ids, t, padding_idx=1), table, ids, dynamic=dynamic)


def test_positions_that_two_scatters_share_are_sorted_once(device):
    def fn(wide, narrow, rows, updates):
        return wide.index_add(0, rows, updates), narrow.index_add(0, rows, updates[:, :2])

    args = [whole_numbers(*shape, device=device) for shape in ((5, 6), (5, 2), (40, 6))]
    with deterministic():
        report = assert_generated(fn, *args[:2], torch.randint(5, [40], device=device), args[2], exact=True)
    assert len(report.library_calls) == 1


@pytest.mark.gpu
def test_deterministic_sums_repeat_bit_for_bit():
    table, updates = torch.zeros(1000, 40, device="cuda"), torch.randn(10**6, 40, device="cuda")
    rows = (torch.rand(10**6, device="cuda") ** 4 * 1000).long()
    with deterministic():
        compiled = torch.compile(lambda *args: torch.index_add(args[0], 0, *args[1:]), backend="fusegen")
        first, *others = (compiled(table, rows, updates) for _ in range(4))
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(
        first.double(), table.double().index_add(0, rows, updates.double()), atol=1e-2, rtol=1e-5
    )


def test_adding_into_a_window_of_dynamic_length(device):
    def fn(table, rows, updates, length):
        table[:length].index_add_(0, rows, updates)
        return table

    compiled, rows = torch.compile(fn, backend="fusegen"), torch.randint(5, [400], device=device)
    for length in (10, 12):
        got, want = (
            call(torch.zeros(50, 6, device=device), rows, torch.ones(400, 6, device=device), length)
            for call in (compiled, fn)
        )
        assert torch.equal(got, want)


@pytest.mark.parametrize("options", [{}, {"target": "tiny"}, {"cpu_target": "cpp"}], ids=str)
def test_a_deterministic_sum_of_zeros_has_eagers_sign(options, device):
    table, rows = torch.full([3, 2], -0.0, device=device), torch.arange(900, device=device) % 3
    updates = torch.full([900, 2], -0.0, device=device)
    updates[4, 0], updates[2, 1], updates[5, 1] = 0.0, 1.0, -1.0
    with deterministic():
        report = assert_generated(lambda t, r, u: t.index_add(0, r, u), table, rows, updates, options=options)
    assert report.result.signbit().tolist() == [[True, True], [False, True], [True, False]]


BOTH_PASSES = {
    "index_add": lambda x, ids: torch.zeros_like(x).index_add(0, ids, x[ids] * 2),
    "negative": lambda x, ids: torch.zeros_like(x).index_put((ids := ids - 3,), x[ids], accumulate=True),
    "expanded": lambda x, ids: x.scatter_add(0, ids.view(-1, 1).expand(-1, x.shape[1]), x.index_select(0, ids)),
    "padded": lambda x, ids: x.index_add(0, ids, F.embedding(ids, x, padding_idx=2)),
}


def sorts_in(planned):
    calls = (op for stages in planned.graphs for op in stages.schedule.program.operations if hasattr(op, "function"))
    return sum("sort" in call.name or "order_of" in call.name for call in calls)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", BOTH_PASSES)
def test_both_passes_share_one_sort(name, dynamic, device):
    x, ids = whole_numbers(7, 5, device=device).requires_grad_(), torch.randint(7, (40,), device=device)
    weights = whole_numbers(7, 5, device=device)

    def fn(x, ids):
        return (BOTH_PASSES[name](x, ids) * weights).sum()

    with deterministic():
        assert_matches_eager(fn, lambda: (x, ids), exact=True, dynamic=dynamic)
        torch._dynamo.reset()
        assert sorts_in(plan(fn, x, ids, backward=True, dynamic=dynamic)) == 1


def test_passes_that_scatter_by_other_positions_sort_their_own(device):
    x, edges = whole_numbers(7, 5, device=device).requires_grad_(), torch.randint(7, (2, 40), device=device)

    def fn(x, edges):
        return torch.zeros_like(x).index_add(0, edges[0], x[edges[1]]).square().sum()

    with deterministic():
        assert_matches_eager(fn, lambda: (x, edges), exact=True)
        torch._dynamo.reset()
        assert sorts_in(plan(fn, x, edges, backward=True)) == 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("settings", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}], ids=str)
def test_few_updates_of_a_large_table_need_no_wide_copy_of_it(settings, dynamic, device):
    table = torch.randn(200, 12, device=device, dtype=torch.bfloat16, requires_grad=True)
    ids = torch.tensor([[2, 199, 7, 7], [0, 7, 2, 7]], device=device)
    report = assert_generated(lambda t, ids: F.embedding(ids, t, **settings), table, ids, dynamic=dynamic)
    assert sum(kernel.moved_bytes for kernel in report.kernels) < 4 * table.nbytes
