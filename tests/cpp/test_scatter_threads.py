"""Scatters that merge run on several threads only where no two programs can meet."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import fusegen
from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import const, store
from fusegen.ir.index import Axis, dot, index_of, unflatten
from fusegen.ir.sizes import Hints
from fusegen.scheduler.plans import COL, ROW, Launch, Layout, Nest
from fusegen.scheduler.target import TINY_CPU
from fusegen.scheduler.tiling import cpu
from tests.ir.test_index import evaluate


def random_scatter(rng):
    shape = [rng.choice((1, 2, 3, 5, 8, 70)) for _ in range(3)]
    split = rng.randrange(3)
    rows, cols = (Axis(id_, torch.Size(part).numel()) for id_, part in ((ROW, shape[:split]), (COL, shape[split:])))
    coords = [*unflatten(index_of(rows), shape[:split]), *unflatten(index_of(cols), shape[split:])]
    coords = [rng.choice((c, c, c // 2, c % 3, -c + n - 1)) for c, n in zip(coords, shape)]
    strides, step = [0] * 3, 1
    for dim in rng.sample(range(3), 3):
        strides[dim], step = step, max(step * shape[dim] + rng.choice((0, 0, 0, -1, 1)), 1)
    buffer = dense_buffer("sums", torch.float32, torch.device("cpu"), [10**6], "sums")
    merge = store(buffer, dot(coords, strides), const(1, torch.float32), mode="sum", axes=(rows, cols))
    return Nest((rows, cols), (), (merge,), (), 0, rows=rows, cols=cols, layout=Layout.ROWS)


@pytest.mark.quick
def test_no_two_programs_share_an_address():
    rng, divided = random.Random(0), 0
    for _ in range(600):
        part = cpu.tile(random_scatter(rng), Hints({}), TINY_CPU)
        nest, owners = part.nest, {}
        if part.has_collisions or nest.rows.extent * nest.cols.extent > 5000:
            continue
        divided += part.programs > 1
        for row, col in itertools.product(range(nest.rows.extent), range(nest.cols.extent)):
            program = row // part.tiling.row_block, col // part.tiling.col_block
            address = evaluate(nest.stores[0].indices[0], {ROW: row, COL: col}, {})
            assert owners.setdefault(address, program) == program, nest.stores[0].indices[0]
    assert divided > 30


def test_parts_that_merge_into_one_buffer_share_a_thread():
    rng = random.Random(0)
    parts = (cpu.tile(random_scatter(rng), Hints({}), TINY_CPU) for _ in range(100))
    part = next(part for part in parts if not part.has_collisions)
    assert not Launch((part,), 10**6, "cpp").needs_one_thread
    assert Launch((part, part), 10**6, "cpp").needs_one_thread


def within_rows(x, index):
    return x.scatter_add(1, index, x)


def within_columns(x, index):
    return x.index_add(0, index[:, 0], x)


def anywhere(x, index):
    return x.flatten().scatter_add(0, index.flatten(), x.flatten())


def from_a_join(x, index):
    return x.scatter_add(1, index, torch.cat([x[:, :128] * 2, x[:, 128:] + 1], 1))


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(
    ("fn", "on_one_thread"), [(within_rows, False), (within_columns, False), (anywhere, True), (from_a_join, False)]
)
def test_no_addition_is_lost(fn, on_one_thread):
    args = torch.randint(9, (3001, 256)).float(), torch.randint(3, (3001, 256))
    assert any("ONE_THREAD" in kernel.source for kernel in fusegen.explain(fn)(*args).kernels) == on_one_thread
    assert torch.equal(torch.compile(fn, backend="fusegen")(*args), fn(*args))


@pytest.mark.usefixtures("three_threads")
def test_images_of_an_upsampling_gradient_go_to_different_threads():
    def fn(x):
        return F.interpolate(x, scale_factor=2)

    x, weights = torch.randn(5, 7, 29, 31, requires_grad=True), torch.randint(9, (5, 7, 58, 62)).float()
    assert not any("ONE_THREAD" in kernel.source for kernel in fusegen.explain(fn)(x).kernels)
    assert torch.equal(*(torch.autograd.grad(f(x), x, weights)[0] for f in (torch.compile(fn, backend="fusegen"), fn)))
