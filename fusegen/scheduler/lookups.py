"""Works out once what a large loop computes from a single coordinate, such as a resized image's sources and weights."""

from collections.abc import Callable
from dataclasses import replace

import torch

from fusegen.errors import blame
from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import Expr, load, rewrite, store, walk
from fusegen.ir.index import Axis, index_of, volume
from fusegen.ir.ops import OPS
from fusegen.ir.program import Loop, Operation, Program
from fusegen.ir.sizes import Hints
from fusegen.scheduler.costs import instructions
from fusegen.scheduler.target import Target

LEAST_TILES = 4  # of work, to repay another launch
LEAST_REPEATS = 8
_ARITHMETIC = {*OPS, "const", "scalar", "index", "negative", "cast", "bitcast"}


def _may_raise(node: Expr) -> bool:
    return node.op in ("int_div", "int_rem") and (node.args[1].op != "const" or node.args[1].is_const(0))


def _worth_looking_up(loop: Loop, hints: Hints, least_cost: int) -> list[Expr]:
    """Conditions stay as they are, because later passes reason about them."""
    size = hints(volume(loop.axes))
    simple: set[Expr] = set()
    for node in loop.nodes:
        repeats = len(node.axes) <= 1 and hints(volume(node.axes)) * LEAST_REPEATS <= size
        if repeats and node.op in _ARITHMETIC and not _may_raise(node) and simple.issuperset(node.inputs):
            simple.add(node)
    outermost = dict.fromkeys(s for node in loop.nodes if node not in simple for s in node.inputs if s in simple)
    return [n for n in outermost if n.axes and n.dtype is not torch.bool and instructions(walk([n])) >= least_cost]


def _with_lookups(loop: Loop, name: str, hints: Hints, target: Target) -> list[Loop]:
    if target.lookup_cost is None or hints(volume(loop.axes)) < LEAST_TILES * target.tile:
        return [loop]
    fills: dict[Axis, list[Expr]] = {}
    loads: dict[Expr, Expr] = {}
    for value in _worth_looking_up(loop, hints, target.lookup_cost):
        (axis,) = value.axes
        buffer = dense_buffer(f"{name}_{len(loads)}", value.dtype, loop.device, [axis.extent], "lookup")
        fills.setdefault(axis, []).append(store(buffer, index_of(axis), value))
        loads[value] = load(buffer, index_of(axis))
    first = [Loop((axis,), (), tuple(fill), loop.origins, loop.position, loop.fences) for axis, fill in fills.items()]
    return [*first, replace(loop, stores=rewrite(loop.stores, known=loads))] if loads else [loop]


def add_lookups(program: Program, target_of: Callable[[torch.device], Target]) -> Program:
    operations: list[Operation] = []
    for number, op in enumerate(program.operations):
        if isinstance(op, Loop):
            with blame("tiling", op.origins):
                operations += _with_lookups(op, f"_lookup_{number}", program.hints, target_of(op.device))
        else:
            operations.append(op)
    return program.with_operations(operations)
