"""Kernels that are written directly in the kernel IR, and that no part of the compiler would build yet."""

import re

import pytest
import torch

from fusegen.codegen.cpp.spelling import type_name
from fusegen.codegen.cpp.tiles import TilePrinter
from fusegen.codegen.expressions import Code
from fusegen.codegen.kernels import Parameters
from fusegen.codegen.text import Lines, Names
from fusegen.codegen.triton.spelling import signature_name
from fusegen.codegen.triton.statements import KernelPrinter
from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import apply, const, load, store, var
from fusegen.ir.index import Axis, Loaded, flatten, index_of
from fusegen.ir.kernel.printer import format_kernel
from fusegen.ir.kernel.statements import PROGRAM, Carry, For, If, Kernel, Let, Tile
from fusegen.ir.kernel.values import fill, fold, matmul, position, relabel, spread, tile
from fusegen.ir.kernel.verify import verify_kernel
from fusegen.ir.verify import InvalidProgram
from fusegen.runtime.cpp import toolchain
from fusegen.runtime.cpp.library import Library
from fusegen.runtime.loader import load_kernel

pytestmark = pytest.mark.quick

ZERO = const(0, torch.float32)
HEAD = """
import triton
import triton.language as tl
from triton.language.extra import libdevice
from fusegen.runtime import device as fg
from fusegen.runtime import kernel

@kernel("{}", warps=4)
@triton.jit
def written({}):
"""
CPP = """
#include "fusegen.h"
using namespace fg;
FG_PROGRAM void compute(Index program, {}) {{
{}}}
struct Arguments {{ Launch launch; {}; }};
FG_ENTRY Fault launch_written(const Arguments& args) {{
    return fg::run(args.launch, fg::ONE_THREAD, [&](Index program) {{ compute(program, {}); }});
}}
"""


@pytest.fixture(params=["triton", "cpp"])
def language(request):
    if request.param == "cpp" and toolchain.compiler() is None:
        pytest.skip("needs a C++ compiler")
    return request.param


@pytest.fixture
def place(language, device):
    return "cpu" if language == "cpp" else device


class Memory:
    """Dense tensors by name, each addressed by one axis for each of its dimensions."""

    def __init__(self, **tensors):
        self.tensors = tensors
        self.buffers = {name: dense_buffer(name, x.dtype, x.device, list(x.shape), name) for name, x in tensors.items()}

    def load(self, name, *axes):
        return load(self.buffers[name], flatten(axes))

    def store(self, name, value, *axes):
        return store(self.buffers[name], flatten(axes), value)

    def run(self, kernel, programs, language):
        getattr(self, f"run_{language}")(verify_kernel(kernel), programs)

    def run_cpp(self, kernel, programs):
        lines, names = Lines(1), [f"{name}_ptr" for name in self.tensors]
        TilePrinter(kernel, lines, Parameters(Names()), torch.int32).write()
        fields = [f"{type_name(x.dtype)}* {name}" for name, x in zip(names, self.tensors.values())]
        source = CPP.format(", ".join(fields), lines, "; ".join(fields), ", ".join(f"args.{name}" for name in names))
        Library().add("written", source).launch(None, (programs,), *self.tensors.values())

    def run_triton(self, kernel, programs):
        lines, (device,) = Lines(1), {x.device for x in self.tensors.values()}
        printer = KernelPrinter(kernel, lines, Parameters(Names()), "tl.int32")
        printer.write(Code("tl.program_id(0)"), device)
        signature = " ".join(f"*{signature_name(x.dtype)}" for x in self.tensors.values())
        source = HEAD.format(signature, ", ".join(f"{name}_ptr" for name in self.tensors)) + str(lines)
        stream = torch.cuda.current_stream().cuda_stream if device.type == "cuda" else None
        load_kernel("written", source).launch(stream, (programs,), *self.tensors.values())


def randn(device, *shape):
    return torch.randn(shape, device=device) / shape[-1] ** 0.5


def unwritten(device, *shape):
    return torch.full(shape, torch.nan, device=device)


def carrying(name, axes, start, step):
    """`step` gives the next value from the current one."""
    current, result = (var(f"{name}.{when}", torch.float32, axes) for when in ("in", "after"))
    return Carry(current, start, step(current), result)


def blocks_of(name, axis, size, body, carries):
    counter = Axis(100 + axis.id, axis.extent)
    block = tile(name, axis, size, position(counter))
    return For(
        f"first_{name}", counter, position(0), position(axis.extent), position(size), (block, *body), carries, stages=2
    )


def test_two_chained_products(place, language):
    """The hidden layer is never stored. Each block of it has a loop of its own, and feeds the second product."""
    rows, inner, hidden, cols = (Axis(n, extent) for n, extent in enumerate((50, 40, 70, 24)))
    x, up, down = randn(place, 50, 40), randn(place, 40, 70), randn(place, 24, 70)
    memory = Memory(x=x, up=up, down=down, out=unwritten(place, 50, 24))

    def operand(name, *axes):
        return fill(memory.load(name, *axes), 0, axes)

    first = carrying(
        "hidden",
        (rows, hidden),
        ZERO,
        lambda sum: matmul(operand("x", rows, inner), operand("up", inner, hidden), inner, sum),
    )
    activated = fill(apply("sigmoid", first.result), 0, [hidden])
    second = carrying(
        "out", (rows, cols), ZERO, lambda sum: matmul(activated, operand("down", cols, hidden), hidden, sum)
    )
    body = (
        tile("row", rows, 16, position(PROGRAM) * 16),
        tile("col", cols, 32),
        blocks_of("hidden", hidden, 32, [blocks_of("k", inner, 16, [], (first,))], (second,)),
        memory.store("out", second.result, rows, cols),
    )
    memory.run(Kernel((rows, inner, hidden, cols), body), 4, language)
    torch.testing.assert_close(memory.tensors["out"], (x @ up).sigmoid() @ down.T)


def test_a_loop_that_carries_a_matrix(place, language):
    """state = tanh(state @ weight + x[t]), with each step's sums and the last state stored."""
    steps, rows, cols, mixed = (Axis(n, extent) for n, extent in enumerate((9, 20, 24, 24)))
    x, weight, state = randn(place, 9, 20, 24), randn(place, 24, 24), randn(place, 20, 24)
    memory = Memory(x=x, weight=weight, start=state, sums=unwritten(place, 9, 20), last=unwritten(place, 20, 24))
    weights = fill(memory.load("weight", cols, mixed), 0, (cols, mixed))

    def step(current):
        product = matmul(fill(current, 0, [cols]), weights, cols)
        return apply("tanh", relabel(product, mixed, cols) + memory.load("x", steps, rows, cols))

    carry = carrying("state", (rows, cols), memory.load("start", rows, cols), step)
    each_step = Let(carry.next), memory.store("sums", fold("sum", fill(carry.next, 0, [cols]), cols), steps, rows)
    body = (
        *(tile("row", rows, 16, position(PROGRAM) * 16), tile("col", cols, 32), tile("mixed", mixed, 32)),
        Let(weights),
        For("step", steps, position(0), position(9), position(1), each_step, (carry,)),
        memory.store("last", carry.result, rows, cols),
    )
    memory.run(Kernel((rows, cols, mixed), body), 2, language)
    states = [state := (state @ weight + each).tanh() for each in x]
    torch.testing.assert_close((memory.tensors["sums"], memory.tensors["last"]), (torch.stack(states).sum(-1), state))


def test_a_loop_over_a_table_of_blocks(place, language):
    """A block-sparse product. The blocks that are not listed hold NaN, and one row of blocks has none."""
    listed, (band, entry) = [[3, 0], [], [1, 2, 3]], (Axis(10, 3), Axis(11, 4))
    rows, inner, cols = (Axis(n, extent) for n, extent in enumerate((48, 60, 16)))
    is_listed = torch.tensor([[n in row for n in range(4)] for row in listed], device=place)
    is_listed = is_listed.repeat_interleave(16, 0).repeat_interleave(16, 1)[:, :60]
    left, right = randn(place, 48, 60).masked_fill(~is_listed, torch.nan), randn(place, 60, 16)
    table = torch.tensor([row + [99] * (4 - len(row)) for row in listed], device=place)
    counts = torch.tensor([len(row) for row in listed], dtype=torch.int32, device=place)
    memory = Memory(left=left, right=right, table=table, counts=counts, out=unwritten(place, 48, 16))
    operands = [
        fill(memory.load(name, *axes), 0, axes) for name, axes in (("left", (rows, inner)), ("right", (inner, cols)))
    ]
    carry = carrying("sum", (rows, cols), ZERO, lambda sum: matmul(*operands, inner, sum))
    block = tile("k", inner, 16, position(index_of(Loaded(memory.load("table", band, entry), 4)) * 16))
    body = (
        Tile("band", band, position(PROGRAM)),
        *(tile("row", rows, 16, position(band) * 16), tile("col", cols, 16)),
        For("entry", entry, position(0), memory.load("counts", band), position(1), (block,), (carry,)),
        memory.store("out", carry.result, rows, cols),
    )
    memory.run(kernel := Kernel((rows, inner, cols), body), 3, language)
    torch.testing.assert_close(memory.tensors["out"], left.where(is_listed, 0) @ right)
    assert re.search(
        r"for \w+ in range\(0, v\d+, 1\) carrying sum.in = 0.0:  # entry\n(  .*\n)+  yield",
        "\n".join(format_kernel(kernel)),
    )


def test_a_result_that_two_loops_start_from(device):
    cols, turn, memory = Axis(0, 16), Axis(1, 3), Memory(out=unwritten(device, 16))
    first = carrying("first", [cols], ZERO, lambda x: x + 1)
    later = [carrying(name, [cols], first.result, lambda x: x * 2) for name in ("second", "third")]
    loops = (For("turn", turn, position(0), position(3), position(1), (), (carry,)) for carry in (first, *later))
    body = tile("col", cols, 16), *loops, memory.store("out", later[0].result + later[1].result, cols)
    memory.run(Kernel((cols,), body), 1, "triton")
    assert memory.tensors["out"].tolist() == [48] * 16


A, B, C = (Axis(n, 16) for n in range(3))
HELD = tuple(tile("lane", axis, 16) for axis in (A, B, C))
CARRY = carrying("sum", [A], ZERO, lambda sum: sum + 1)
LOOP = For("turn", Axis(9, 2), position(0), position(2), position(1), (), (CARRY,))
FAULTS = {
    "nothing binds [Axis": (Let(position(A)),),
    "nothing binds sum.in": (*HELD, LOOP, Let(CARRY.var)),
    "nothing binds sum.after": (*HELD, LOOP, tile("lane", A, 8), Let(CARRY.result)),
    "more axes than a tile": (*HELD, Let(spread(ZERO, (A, B, C)))),
    "axis is not held": (Tile("one", A, position(0)), Let(fold("sum", position(A), A))),
    "must share its axis": (*HELD, Let(matmul(spread(ZERO, (A, B)), spread(ZERO, (A, B)), B))),
    "is not a scalar": (*HELD, If(position(A) < 3, ())),
    "changes its type or its axes": (*HELD, LOOP._replace(carries=(CARRY._replace(next=spread(ZERO, (A, B))),))),
    "cannot be held": (tile("lane", A, 12),),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_verifier_names_a_fault(fault):
    with pytest.raises(InvalidProgram, match=re.escape(fault)):
        verify_kernel(Kernel((A, B, C), FAULTS[fault]))
