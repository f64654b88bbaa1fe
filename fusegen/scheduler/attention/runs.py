"""Finds the holes in a mask. For each block of rows, a table lists the runs of blocks that may count."""

import functools
import itertools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

import torch

from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import RUN, TRUE, Expr, apply, combine, grain_of, is_negative, load, store, substitute, value_of
from fusegen.ir.index import Axis, Index, Loaded, flatten, index_of, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import ceil_quotient
from fusegen.lowering.ops.attention.masks import conjuncts
from fusegen.scheduler.plans import Layout, Nest
from fusegen.scheduler.tiling.nests import nest_of
from fusegen.scheduler.tiling.proposals import LARGEST_SCORES as BLOCK

MOST_POINTS = 16  # at which a condition is tried in one block

Blocks = Mapping[Axis, Axis]  # for the rows and then the columns of the scores: the axis that counts their blocks


class Runs(NamedTuple):
    """For each row: how many runs it has, and the positions at which run number `RUN` starts and stops."""

    total: Expr
    first: Expr
    stop: Expr


def blocks_of(rows: Axis, cols: Axis) -> Blocks:
    return {axis: Axis(number, ceil_quotient(axis.extent, BLOCK)) for axis, number in ((rows, 1), (cols, 0))}


def _points(condition: Expr, blocks: Blocks) -> list[range]:
    """For each axis: the offsets in a block between which the condition stays the same."""
    grains = (grain_of(condition, axis) if axis in condition.axes else BLOCK for axis in blocks)
    return [range(0, BLOCK, math.gcd(grain, BLOCK)) for grain in grains]


def is_by_blocks(condition: Expr, blocks: Blocks) -> bool:
    return math.prod(map(len, _points(condition, blocks))) == 1


def _half_plane(condition: Expr, blocks: Blocks) -> Index | None:
    """An index that is linear in the rows and columns, and negative just where the condition holds."""
    test = condition.args[0] if condition.op == "not" else condition
    if test.op != "negative":
        return None
    index = test.indices[0] if test is condition else -test.indices[0] - 1
    is_linear = all(index_of(a).axes.isdisjoint(blocks) or (a in blocks and type(c) is int) for a, c in index.terms)
    return index if is_linear else None


def somewhere(condition: Expr, blocks: Blocks) -> Expr:
    """False only for a block in which the condition holds nowhere."""
    if is_by_blocks(condition, blocks):  # this must be exact, since no range tests it again
        return substitute(condition, {axis: index_of(block) * BLOCK for axis, block in blocks.items()})
    if len(parts := conjuncts(condition)) > 1:
        return functools.reduce(operator.and_, (somewhere(part, blocks) for part in parts))
    if condition.op == "or" or len(conjuncts(~condition)) > 1:
        sides = condition.args if condition.op == "or" else [~miss for miss in conjuncts(~condition)]
        return functools.reduce(operator.or_, (somewhere(side, blocks) for side in sides))
    if index := _half_plane(condition, blocks):
        corner = {a: index_of(b) * BLOCK + (BLOCK - 1) * (index.coefficient(a) < 0) for a, b in blocks.items()}
        return is_negative(index.substitute(corner))
    if math.prod(map(len, points := _points(condition, blocks))) > MOST_POINTS:
        return TRUE
    found = []
    for offsets in itertools.product(*points):
        place = {axis: index_of(blocks[axis]) * BLOCK + offset for axis, offset in zip(blocks, offsets, strict=True)}
        is_inside = functools.reduce(operator.and_, (is_negative(at - axis.extent) for axis, at in place.items()))
        found.append(is_inside & substitute(condition, place, is_inside))
    return functools.reduce(operator.or_, found)


def has_holes(is_open: Expr, blocks: Blocks) -> bool:
    """Half planes leave each row one range."""
    (_, along), own = blocks.values(), {axis: axis for axis in blocks.values()}
    return any(along in part.axes and not _half_plane(part, own) for part in conjuncts(is_open))


def listed(is_open: Expr, blocks: Blocks, name: str, like: Loop) -> tuple[Nest, Runs]:
    """The nest that fills the table, and the loads of it."""
    (rows, row_blocks), (cols, along) = blocks.items()
    outer, here = sorted(is_open.axes - {along}, key=lambda axis: -axis.id), index_of(along)
    neighbours = (here - 1, ~is_negative(here - 1)), (here + 1, is_negative(here + 1 - along.extent))
    starts, ends = (is_open & ~(exists & substitute(is_open, {along: at}, exists)) for at, exists in neighbours)
    (number,), (total,) = (combine(op, "sum", [starts.to(torch.int32)], [along]) for op in ("scan", "reduce"))
    most = ceil_quotient(along.extent, 2)
    counts = dense_buffer(f"{name}_count", torch.int32, like.device, [volume(outer)], "runs")
    stores, back = [store(counts, flatten(outer), total)], {row_blocks: index_of(rows) // BLOCK}
    loads = [load(counts, flatten(outer).substitute(back))]
    for label, mask, edge in (("run_first", starts, here), ("run_stop", ends, here + 1)):
        table = dense_buffer(f"{name}_{label}", torch.int32, like.device, [volume(outer), most], label)
        place = flatten(outer) * most + index_of(Loaded(apply("maximum", number - 1, 0).to(torch.int64), most))
        position = apply("minimum", value_of(edge * BLOCK), value_of(cols.extent))
        stores.append(store(table, place, position.to(torch.int32), mask))
        loads.append(load(table, (flatten(outer) * most).substitute(back) + index_of(Loaded(RUN, most))))
    loop = Loop(tuple(outer), (along,), tuple(stores), like.origins, like.position, like.fences)
    return nest_of(loop, outer, [along], Layout.ALONG), Runs(*loads)
