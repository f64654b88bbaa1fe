"""Which of a product's accesses a tensor descriptor can make, so that the copy engine moves their tiles."""

import math
from typing import NamedTuple

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr, as_index
from fusegen.ir.index import Atom, Axis, Loaded, index_of
from fusegen.ir.sizes import Size, canon, divides, is_nonnegative, known_factor
from fusegen.runtime.triton.descriptors import Copy, broken_rule
from fusegen.scheduler.plans import Nest

SMALLEST_BLOCK = 16  # it divides each side of a product's tile, and each step along its inner axis


class Block(NamedTuple):
    """An access as a tile of a strided array. The last two atoms are the tile's axes, and the last has stride 1."""

    buffer: Buffer
    start: Size
    atoms: tuple[Atom, ...]
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


def _is_uniform(atom: Atom, tile: tuple[Axis, Axis]) -> bool:
    """Whether it is the same all over a tile."""
    if isinstance(atom, Loaded) and atom.value.op == "segment":
        return True
    return index_of(atom).axes.isdisjoint(tile) and index_of(atom).is_at_least(0) and not index_of(atom).values


def _start_factor(nest: Nest, axis: Axis) -> int:
    """A number that divides the coordinate at which any tile starts along the axis."""
    if axis == nest.rows:
        return 1 if nest.segment else SMALLEST_BLOCK  # a segment's first tile starts where the segment does
    if axis == nest.cols:
        return math.gcd(SMALLEST_BLOCK, known_factor(nest.col_span or 0))
    factor = SMALLEST_BLOCK
    for dot in (dot for dot in nest.dots if dot.args[2:] and axis in dot.combined_axes):
        start = as_index(dot.args[2])
        parts = [start.const, *(step for _, step in start.terms)] if start else [1]
        factor = math.gcd(factor, *map(known_factor, parts))
    return factor


def _has_own_aligned_memory(nest: Nest, access: Expr) -> bool:
    """New memory is aligned. An input that is not gets copied at the launch, which would lose any write to it."""
    if access.op == "store":
        return not access.buffer.previous
    return all(written.storage is not access.buffer.storage for written in nest.writes)


def block_of(nest: Nest, access: Expr, tile: tuple[Axis, Axis]) -> Block | None:
    """None unless the access is sure to keep every rule of the copy engine."""
    offset, is_store = access.indices[0], access.op == "store"
    # The engine has no masks and no atomics, and a store would run on into the next segment.
    is_whole = not (access.mask or (is_store and (access.data[1] or nest.segment)))
    if not (is_whole and access.dtype.itemsize <= 4 and _has_own_aligned_memory(nest, access)):
        return None
    leading = [atom for atom, _ in offset.terms if atom not in tile]
    if not all(_is_uniform(atom, tile) and index_of(atom).bounds[1] is not None for atom in leading):
        return None
    slow, fast = sorted(tile, key=lambda axis: offset.coefficient(axis) == 1)
    atoms = (*leading, slow, fast)
    strides = tuple(map(offset.coefficient, atoms))
    shape = tuple(canon(index_of(atom).bounds[1] + 1) for atom in atoms)  # type: ignore[operator]
    copy = Copy(
        access.dtype.itemsize, offset.const, shape, strides, _start_factor(nest, fast), SMALLEST_BLOCK, is_store
    )
    if broken_rule(copy, divides) or not all(is_nonnegative(stride - 1) for stride in strides):
        return None
    return Block(access.buffer, offset.const, atoms, shape, strides)
