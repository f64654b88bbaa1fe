"""Tiling for CPUs. A program is one thread's task. Vectors run along the columns, or the rows if Layout.ACROSS."""

import math
from dataclasses import replace

from fusegen.ir.expr import rewrite
from fusegen.ir.index import Axis, Div, Index, index_of
from fusegen.ir.sizes import Hints, ceil_quotient, next_power_of_2
from fusegen.scheduler.plans import COL, ROW, Layout, Nest, Part, Tiling
from fusegen.scheduler.target import Cpu

TOO_SHORT = 6  # for vectors to run along, if the other axis is longer
LEAST_ACROSS = 64  # rows to a program, so that it reads whole cache lines


def _turned(nest: Nest, hints: Hints) -> Nest:
    """The nest vectorised along its other axis, if the first is too short to fill a vector."""
    rows, cols = hints(nest.rows.extent), hints(nest.cols.extent)
    if nest.row_span or (nest.layout is Layout.ACROSS and rows <= TOO_SHORT and cols > rows and not nest.recurs):
        return replace(nest, layout=Layout.ALONG)
    if cols > TOO_SHORT or rows <= cols:
        return nest
    if nest.combines:
        return replace(nest, layout=Layout.ACROSS)
    down, along = Axis(ROW, nest.cols.extent), Axis(COL, nest.rows.extent)
    stores = rewrite(nest.stores, axes={nest.rows: index_of(along), nest.cols: index_of(down)})
    return replace(nest, outer=(down, along), stores=stores, rows=down, cols=along)


def _pointwise(nest: Nest, hints: Hints, target: Cpu) -> Part:
    cols = max(hints(nest.cols.extent), 1)
    if nest.layout is Layout.TRANSPOSED:
        side = next_power_of_2(int(target.tile**0.5))
        return Part(nest, Tiling(side // 2, side * 2))
    is_whole = type(nest.cols.extent) is int and cols <= 2 * target.tile
    return Part(nest, Tiling(max(target.tile // cols, 1), cols if is_whole else target.tile))


def _combining(nest: Nest, hints: Hints, target: Cpu) -> Part:
    rows, cols = max(hints(nest.rows.extent), 1), max(hints(nest.col_span or nest.cols.extent), 1)
    row_block = max(target.tile // cols, 1)
    if nest.layout is Layout.ACROSS:
        most = target.looped_tile // 4
        share = most if nest.col_span else next_power_of_2(-(-rows // target.processors))
        row_block = min(max(share, LEAST_ACROSS), most)
    # A held row keeps costly values from one pass for the next.
    is_held = nest.layout is Layout.ALONG and cols <= target.held
    return Part(nest, Tiling(row_block, target.tile, is_looped=not is_held))


def _owner(offset: Index, axis: Axis) -> int | None:
    """A count such that points with different `axis // count` never have the same offset."""
    for atom, step in offset.terms:
        count = atom.by if isinstance(atom, Div) else 1
        if type(count) is not int or type(step) is not int or step <= 0:
            continue
        group = index_of(axis) // count
        if index_of(atom) == group == offset // step % ceil_quotient(axis.extent, count):
            return count
    return None


def _kept_apart(part: Part, target: Cpu) -> Part | None:
    """A tiling in which no two programs scatter to one address, as where a scatter stays within rows or images."""
    nest = part.nest
    rows, cols = nest.rows.extent, nest.cols.extent
    if nest.combines or nest.layout is Layout.TRANSPOSED or type(rows) is not int or type(cols) is not int:
        return None
    for axis in (nest.rows, nest.cols):
        counts = [count for store in nest.merges if (count := _owner(store.indices[0], axis))]
        if len(counts) < len(nest.merges):
            continue
        unit = math.lcm(*counts)
        if axis == nest.rows:
            return part.resized(row_block=unit * max(target.tile // (unit * cols), 1), col_block=cols)
        unit = math.lcm(unit, LEAST_ACROSS)
        return part.resized(row_block=rows, col_block=unit * ceil_quotient(cols, unit * target.processors))
    return None


def tile(nest: Nest, hints: Hints, target: Cpu) -> Part:
    if nest.walks:
        return Part(nest, nest.candidates[0].tiling, candidates=nest.candidates)
    nest = _turned(nest, hints)
    part = (_combining if nest.combines else _pointwise)(nest, hints, target)
    if not nest.merges:
        return part
    return _kept_apart(part, target) or replace(part, has_collisions=True)
