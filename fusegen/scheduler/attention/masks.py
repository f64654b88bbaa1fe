"""Derives from a score's formula the conditions under which it counts, and for each row the range where they hold.

A score that is masked out counts as nothing, even if it is NaN or infinite beneath its mask.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import TRUE, Expr, apply, as_index, combine, load, store, substitute, value_of, walk, where
from fusegen.ir.index import Axis, Index, flatten, index_of, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Size
from fusegen.scheduler.plans import Layout
from fusegen.scheduler.tiling.nests import nest_of

# Unless all of them hold, a value is zero, or -inf. None says that it always is.
Conditions = tuple[Expr, ...] | None


def _either(a: Conditions, b: Conditions) -> Conditions:
    """For a value that vanishes if one of two does."""
    return None if a is None or b is None else tuple(dict.fromkeys((*a, *b)))


def _both(a: Conditions, b: Conditions) -> Conditions:
    return b if a is None else a if b is None else tuple(condition for condition in a if condition in b)


def _parts(condition: Expr) -> tuple[Expr, ...]:
    """Those of its conjuncts that need no dot."""
    if condition.op == "and":
        return tuple(part for side in condition.args for part in _parts(side))
    if condition.op == "not" and condition.args[0].op == "or":
        return tuple(part for side in condition.args[0].args for part in _parts(~side))
    return () if any(node.op in ("dot", "random") for node in walk([condition])) else (condition,)


def _selected(select: Expr, of: Callable[[Expr], Conditions]) -> Conditions:
    test, yes, no = select.args
    return _both(_either(_parts(test), of(yes)), _either(_parts(~test), of(no)))


@functools.lru_cache(maxsize=4096)
def above_minus_infinity(value: Expr) -> Conditions:
    op, args = value.op, value.args
    if op == "const":
        return None if value.data == -math.inf else ()
    if op == "where":
        return _selected(value, above_minus_infinity)
    if op == "add":
        return _either(*map(above_minus_infinity, args))
    is_scaled = op in ("mul", "div", "fma") and args[1].op == "const" and args[1].data > 0
    is_widened = op == "cast" and args[0].dtype.is_floating_point
    return above_minus_infinity(args[0]) if op == "sub" or is_scaled or is_widened else ()


@functools.lru_cache(maxsize=4096)
def nonzero(value: Expr) -> Conditions:
    op, args = value.op, value.args
    if op == "const":
        return None if value.data == 0 else ()
    if op == "where":
        return _selected(value, nonzero)
    if op in ("mul", "add", "sub"):
        return (_either if op == "mul" else _both)(*map(nonzero, args))
    if op == "quick_exp2":
        return above_minus_infinity(args[0])
    return nonzero(args[0]) if op in ("cast", "neg", "div", "quick_div") else ()


def conditions_of(walks: Sequence[Expr]) -> tuple[Expr, ...]:
    """Those that all of a loop's walks share. Dropout's hash would skip nothing."""
    each = ((above_minus_infinity if w.op in ("attend", "peak", "total") else nonzero)(w.args[0]) for w in walks)
    shared = functools.reduce(_both, each) or ()
    return tuple(c for c in shared if not any(n.op == "xor" and n.dtype is torch.int32 for n in walk([c])))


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


class RangeFinder:
    """Where conditions cannot be solved, a loop tries them everywhere. Layers that share a mask share that loop."""

    def __init__(self) -> None:
        self.found: dict[tuple[Expr, int], Range] = {}
        self.loops: list[Loop] = []  # for the caller to take

    def _searched(self, holds: Expr, walked: Axis, like: Loop) -> Range:
        if (key := (holds, like.fences)) in self.found:
            return self.found[key]
        outer = sorted(holds.axes - {walked}, key=lambda axis: -axis.id)
        along = Axis(max((axis.id for axis in outer), default=0) + 1, walked.extent)
        holds, position = substitute(holds, {walked: index_of(along)}), _int(index_of(along))
        elements = where(holds, position, _int(along.extent)), where(holds, position + 1, 0), holds.to(torch.int32)
        stores, loads = [], []
        for combiner, element, label in zip(("min", "max", "sum"), elements, ("first", "stop", "count"), strict=True):
            buffer = dense_buffer(f"_{label}_{len(self.found)}", torch.int32, like.device, [volume(outer)], label)
            stores.append(store(buffer, flatten(outer), combine("reduce", combiner, [element], [along])[0]))
            loads.append(load(buffer, flatten(outer)))
        loop = Loop(tuple(outer), (along,), tuple(stores), like.origins, like.position, like.fences)
        self.loops.append(nest_of(loop, outer, [along], Layout.ALONG))
        first, stop, count = loads
        self.found[key] = Range(first, stop, count.eq(stop - first))
        return self.found[key]

    def range_of(self, conditions: Sequence[Expr], walked: Axis, like: Loop) -> Range:
        """Conditions are searched together only if they have the same axes, which keeps the loops small."""
        ranges, unsolved = [], dict[frozenset[Axis], Expr]()
        for condition in conditions:
            if solved := _solved(condition, walked):
                ranges.append(solved)
            else:
                unsolved[condition.axes] = unsolved.get(condition.axes, TRUE) & condition
        ranges += [self._searched(holds, walked, like) for holds in unsolved.values()]
        firsts, stops, solids = (dict.fromkeys(each) for each in zip(*ranges, strict=True))
        first, stop = (
            functools.reduce(functools.partial(apply, op), of) for op, of in (("maximum", firsts), ("minimum", stops))
        )
        return Range(first, stop, functools.reduce(operator.and_, solids))
