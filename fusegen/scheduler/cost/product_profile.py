"""What a nest with dots does, whatever its tiling, as plain numbers at the example's sizes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from fusegen.ir.expr import Expr, walk
from fusegen.ir.index import Axis, volume
from fusegen.ir.ops import special_cost_of
from fusegen.ir.row_passes import pass_count, picked_column
from fusegen.ir.sizes import Hints, next_power_of_2
from fusegen.scheduler.cost.blocks import SMALLEST_BLOCK, block_of
from fusegen.scheduler.cost.counts import access_bytes, instructions, traffic
from fusegen.scheduler.cost.profile import alignment_of
from fusegen.scheduler.cost.usage import SCALAR_ACCESS, VECTOR_ACCESS, WORD_BYTES, combining_cost
from fusegen.scheduler.plans import Nest
from fusegen.scheduler.weights.packing import unpacking_loads

TRANSPOSING = 6  # instructions for each element: tensor cores transpose only 16-bit operands themselves
TO_TF32 = 4


class Access(NamedTuple):
    """One that has an element for each of a tile's."""

    itemsize: int
    instructions: float  # for each element, if it is made through pointers
    has_block: bool  # a descriptor can make it
    is_atomic: bool = False


class Operand(NamedTuple):
    side: int  # 0 for the left
    itemsize: int
    loads: tuple[Access, ...]
    instructions: float  # for each element. If there are any, it passes through registers
    is_along_inner: bool = True  # in memory
    is_gathered: bool = False  # its addresses wait for a load at each step


class Steps(NamedTuple):
    """The dots that share one loop over their inner axis."""

    length: int
    dots: int
    operands: tuple[Operand, ...]
    precision: str
    is_bounded: bool  # by loaded positions, so that each step needs masks


class ProductProfile(NamedTuple):
    batch: int
    rows: int
    cols: int
    segments: int  # of the rows
    loops: tuple[Steps, ...]
    bytes: int  # to and from memory
    loads: tuple[Access, ...] = ()  # of the epilogue
    stores: tuple[Access, ...] = ()
    instructions: float = 0  # of the epilogue, for each element
    special: float = 0
    folds: int = 0
    needs_whole_rows: bool = False
    is_static: bool = True  # its columns are


def inner_loops(nest: Nest) -> dict[tuple[object, ...], list[Expr]]:
    """The dots, by the range of their inner axis and the size of their operands' type."""
    loops: dict[tuple[object, ...], list[Expr]] = {}
    # A sum that is finished would take up registers during a later loop, so those of one step come last.
    for dot in sorted(
        nest.dots, key=lambda dot: -size if type(size := volume(dot.combined_axes)) is int else -math.inf
    ):
        loops.setdefault((*dot.combined_axes, *dot.args[2:], dot.args[0].dtype.itemsize), []).append(dot)
    return loops


def tile_of(nest: Nest, dot: Expr, side: int) -> tuple[Axis, Axis]:
    (inner,) = dot.combined_axes
    return (inner, nest.cols) if side else (nest.rows, inner)


def is_bounded(dot: Expr) -> bool:
    return any(node.op == "load" for node in walk(dot.args[2:]))


def _spanning(nodes: Iterable[Expr], tile: tuple[Axis, Axis]) -> list[Expr]:
    return [node for node in nodes if node.axes.issuperset(tile)]


def _access(nest: Nest, node: Expr, tile: tuple[Axis, Axis], hints: Hints, may_copy: bool) -> Access:
    along = next((axis for axis in tile if node.indices[0].is_contiguous_along(axis)), None)
    vector = min(alignment_of(node, along, hints), 16 // node.dtype.itemsize) if along else 1
    cost = VECTOR_ACCESS / vector if vector > 1 else SCALAR_ACCESS
    is_atomic = node.op == "store" and bool(node.data[1])
    return Access(node.dtype.itemsize, cost, may_copy and block_of(nest, node, tile) is not None, is_atomic)


def _operand(nest: Nest, dot: Expr, side: int, counted: set[Expr], hints: Hints) -> Operand:
    """Without what it shares with earlier operands."""
    value, tile = dot.args[side], tile_of(nest, dot, side)
    nodes, inner = _spanning(walk([value], counted), tile), tile[1 - side]
    counted.update(nodes)
    zipped, looked_up = unpacking_loads(nest, inner)
    loads = [node for node in nodes if node.op == "load" and node not in looked_up]
    accesses = tuple(_access(nest, load, tile, hints, not is_bounded(dot)) for load in loads if load not in zipped)
    accesses += tuple(
        Access(n.dtype.itemsize, VECTOR_ACCESS * n.dtype.itemsize / 16, False) for n in loads if n in zipped
    )
    work: float = instructions(node for node in nodes if node.op != "load") + TO_TF32 * (dot.data == "tf32")
    work += sum(node in zipped or bool(node in looked_up and node.indices[0].values) for node in nodes)
    loads = [load for load in loads if load not in zipped]
    work += sum(access.instructions == SCALAR_ACCESS and access.itemsize < WORD_BYTES for access in accesses)
    is_along_inner = all(load.indices[0].is_contiguous_along(inner) for load in loads)
    uses_tensor_cores = value.dtype is not torch.float32 or dot.data == "tf32"
    work += TRANSPOSING * (value.dtype.itemsize != 2 and uses_tensor_cores and not is_along_inner)
    is_gathered = any(inner in position.axes for load in loads for position in load.indices[0].values)
    return Operand(side, value.dtype.itemsize, accesses, work, is_along_inner, is_gathered)


def _steps(nest: Nest, dots: list[Expr], hints: Hints) -> Steps:
    first = dots[0]
    sides, counted = {(side, dot.args[side]): dot for dot in dots for side in range(2)}, (set[Expr](), set[Expr]())
    operands = tuple(_operand(nest, dot, side, counted[side], hints) for (side, _), dot in sides.items())
    length = hints(volume(first.combined_axes)) // (hints(nest.batch.extent) if first.args[2:] else 1)
    precision = first.data if first.dtype.is_floating_point else "fast"
    return Steps(max(length, 1), len(dots), operands, precision, is_bounded(first))


def product_profile(nest: Nest, hints: Hints) -> ProductProfile:
    tile, segment = (nest.rows, nest.cols), nest.segment
    # Most tiles skip these.
    picks = {node for node in nest.nodes if node.op == "reduce" and picked_column(node, nest.cols)}
    epilogue = _spanning(walk(nest.stores, {*nest.dots, *picks}), tile)
    arithmetic = [node for node in epilogue if node.op not in ("load", "store")]
    reductions = [combining_cost(node.data) for node in nest.nodes if node.op == "reduce" and node not in picks]
    segments = hints(volume(segment.combined_axes)) if segment else 1
    batch, rows, cols = (max(hints(axis.extent), 1) for axis in (nest.batch, *tile))
    return ProductProfile(
        batch,
        rows,
        cols,
        segments,
        tuple(_steps(nest, dots, hints) for dots in inner_loops(nest).values()),
        traffic(nest, hints) + sum(access_bytes(store, hints) for store in nest.merges),
        tuple(_access(nest, node, tile, hints, False) for node in epilogue if node.op == "load"),
        tuple(_access(nest, node, tile, hints, True) for node in epilogue if node.op == "store"),
        instructions(arithmetic) + sum(cost for _, cost, _ in reductions),
        sum(special_cost_of(node.op) for node in arithmetic) + sum(special for _, _, special in reductions),
        max(sum(folds for folds, _, _ in reductions), nest.combines),
        nest.combines and pass_count(nest.nodes, nest.cols) > 1,
        type(nest.cols.extent) is int,
    )


def step_of(length: int | None, itemsize: int, most: int) -> int:
    return max(min(most, next_power_of_2(length or most)), SMALLEST_BLOCK * (2 if itemsize == 1 else 1))


def inner_block_of(dot: Expr, most: int) -> int:
    """A short inner axis takes one step, of no less than the tensor cores need."""
    length = volume(dot.combined_axes)
    return step_of(length if type(length) is int else None, dot.args[0].dtype.itemsize, most)
