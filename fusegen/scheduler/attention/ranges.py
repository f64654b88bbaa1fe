"""Finds for each row of scores the range of positions where its mask's conditions hold."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import (
    TRUE,
    Expr,
    apply,
    as_index,
    combine,
    grain_of,
    load,
    rewrite,
    store,
    substitute,
    value_of,
    where,
)
from fusegen.ir.index import Axis, Index, flatten, index_of, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Size, ceil_quotient
from fusegen.lowering.ops.attention.masks import conjuncts
from fusegen.scheduler.attention import runs
from fusegen.scheduler.plans import Layout
from fusegen.scheduler.tiling.nests import nest_of


class Range(NamedTuple):
    """For each row: no position outside it counts, and if it is solid, every position inside does."""

    first: Expr
    stop: Expr
    is_solid: Expr


def _int(index: Index | Size) -> Expr:
    return value_of(index).to(torch.int32)


def _beside(bound: Expr, is_before: bool, walked: Axis) -> Range:
    """The positions before the bound, or else the others."""
    bound = apply("minimum", apply("maximum", bound, 0), value_of(walked.extent)).to(torch.int32)
    return Range(_int(0), bound, TRUE) if is_before else Range(bound, _int(walked.extent), TRUE)


def _compared(test: Expr, holds: bool, walked: Axis) -> Range | None:
    """For a comparison of the position with a number that a tensor holds, such as how full a cache is."""
    for side, (position, limit) in enumerate((test.args, test.args[::-1])):
        if as_index(position) == index_of(walked) and walked not in limit.axes:
            is_inclusive = (test.op == "le") == (side == 0)
            bound = apply("minimum", limit, value_of(walked.extent)) + 1 if is_inclusive else limit
            return _beside(bound, holds == (side == 0), walked)
    return None


def _solved(condition: Expr, walked: Axis) -> Range | None:
    """For a condition that is the same all along a row, or that compares the position with something."""
    zero, length = _int(0), _int(walked.extent)
    if walked not in condition.axes:
        return Range(zero, where(condition, length, zero), TRUE)
    test = condition.args[0] if condition.op == "not" else condition
    if test.op in ("lt", "le") and test.args[0].dtype is torch.int64:
        return _compared(test, test is condition, walked)
    if test.op != "negative":
        return None
    index = test.indices[0] if test is condition else -test.indices[0] - 1  # the condition says that it is negative
    rest = index - index_of(walked) * (step := index.coefficient(walked))
    if step not in (1, -1) or walked in rest.axes:
        return None
    return _beside(value_of(-rest if step == 1 else rest + 1), step == 1, walked)


def _intersection(ranges: Sequence[Range]) -> Range:
    firsts, stops, solids = (dict.fromkeys(each) for each in zip(*ranges, strict=True))
    first = functools.reduce(functools.partial(apply, "maximum"), firsts)
    stop = functools.reduce(functools.partial(apply, "minimum"), stops)
    return Range(first, stop, functools.reduce(operator.and_, solids))


def _union(a: Range, b: Range, walked: Axis) -> Range:
    """It is solid if a solid one covers the other, or if both are and they touch."""
    first = apply("minimum", *(where(each.first < each.stop, each.first, _int(walked.extent)) for each in (a, b)))
    stop = apply("maximum", *(where(each.first < each.stop, each.stop, 0) for each in (a, b)))
    by_a, by_b = (each.is_solid & (each.first <= first) & (each.stop >= stop) for each in (a, b))
    return Range(first, stop, by_a | by_b | (a.is_solid & b.is_solid & (a.first <= b.stop) & (b.first <= a.stop)))


def _in_order(along: Axis, test: Expr) -> Expr | None:
    """A symmetric mask then reads the same along the queries as along the keys."""
    is_turned = test.op in ("eq", "ne") and along in test.args[0].axes - test.args[1].axes
    return apply(test.op, *test.args[::-1]) if is_turned else None


class RangeFinder:
    """Where conditions cannot be solved, a loop tries them everywhere. Layers that share a mask share that loop."""

    def __init__(self) -> None:
        self.found: dict[tuple[object, ...], list[Expr]] = {}
        self.runs: dict[tuple[object, ...], runs.Runs] = {}
        self.loops: list[Loop] = []  # for the caller to take

    def _searched(self, holds: Expr, walked: Axis, like: Loop) -> Range:
        """A condition on whole blocks is tried once for each block."""
        axes = [*sorted(holds.axes - {walked}, key=lambda axis: -axis.id), walked]
        grains = {axis: grain_of(holds, axis) for axis in axes}
        runs = {axis: Axis(len(axes) - 1 - n, ceil_quotient(axis.extent, grains[axis])) for n, axis in enumerate(axes)}
        holds = substitute(holds, {axis: index_of(run) * grains[axis] for axis, run in runs.items()})
        (*outer, along), back = runs.values(), {run: index_of(axis) // grains[axis] for axis, run in runs.items()}
        (holds,) = rewrite([holds], functools.partial(_in_order, along))
        if (key := (holds, *runs.values(), like.fences)) not in self.found:
            self.found[key] = self._tried(holds, outer, along, like)
        (first, stop, count), grain = rewrite(self.found[key], axes=back), grains[walked]
        end = stop if grain == 1 else apply("minimum", stop * grain, _int(walked.extent))
        return Range(first * grain, end, count.eq(stop - first))

    def _tried(self, holds: Expr, outer: Sequence[Axis], along: Axis, like: Loop) -> list[Expr]:
        """Adds the loop, and gives the loads of where the condition first holds, where it stops, and how often."""
        position, stores = _int(index_of(along)), []
        elements = where(holds, position, _int(along.extent)), where(holds, position + 1, 0), holds.to(torch.int32)
        for combiner, element, label in zip(("min", "max", "sum"), elements, ("first", "stop", "count"), strict=True):
            buffer = dense_buffer(f"_{label}_{len(self.found)}", torch.int32, like.device, [volume(outer)], label)
            stores.append(store(buffer, flatten(outer), combine("reduce", combiner, [element], [along])[0]))
        loop = Loop(tuple(outer), (along,), tuple(stores), like.origins, like.position, like.fences)
        self.loops.append(nest_of(loop, outer, [along], Layout.ALONG))
        return [load(each.buffer, flatten(outer)) for each in stores]

    def range_of(self, conditions: Sequence[Expr], walked: Axis, like: Loop, within: Sequence[Range] = ()) -> Range:
        """Conditions are searched together only if they vary alike, which keeps the loops small."""
        ranges, unsolved = [*within], dict[frozenset[tuple[Axis, int]], Expr]()
        for condition in conditions:
            if solved := _solved(condition, walked):
                ranges.append(solved)
            elif len(misses := conjuncts(~condition)) > 1:  # it is an "or"
                sides = (self.range_of(conjuncts(~miss), walked, like, within) for miss in misses)
                ranges.append(functools.reduce(lambda a, b: _union(a, b, walked), sides))
            else:
                kind = frozenset((axis, grain_of(condition, axis)) for axis in condition.axes)
                unsolved[kind] = unsolved.get(kind, TRUE) & condition
        return _intersection(ranges + [self._searched(holds, walked, like) for holds in unsolved.values()])

    def ranges_of(self, conditions: Sequence[Expr], rows: Axis, walked: Axis, like: Loop) -> Sequence[Expr]:
        """If the mask may have holes: the range within each run of blocks, and the number of runs."""
        blocks = runs.blocks_of(rows, walked)
        is_open = runs.somewhere(functools.reduce(operator.and_, conditions), blocks)
        if not runs.has_holes(is_open, blocks):
            return self.range_of(conditions, walked, like)
        if (key := (is_open, rows, walked, like.fences)) not in self.runs:
            nest, self.runs[key] = runs.listed(is_open, blocks, f"_runs_{len(self.runs)}", like)
            self.loops.append(nest)
        total, first, stop = self.runs[key]
        others = [condition for condition in conditions if not runs.is_by_blocks(condition, blocks)]
        return *self.range_of(others, walked, like, [Range(first, stop, TRUE)]), total
