"""Spells out the values that attention works out for itself: its scores, and keys or values that it reads only once."""

import functools
from collections.abc import Callable, Sequence

import torch

from fusegen.capture.attention.relative import LARGE_BYTES
from fusegen.ir.buffers import Buffer, axes_of
from fusegen.ir.expr import TRUE, Expr, as_index, load, node, rewrite, substitute, value_of, walk, where
from fusegen.ir.index import Axis, Index, index_of, magnitude, volume
from fusegen.ir.ops import cost_of
from fusegen.ir.sizes import Size, is_nonnegative
from fusegen.lowering.builder import Builder
from fusegen.lowering.ops.attention.masks import kept_by
from fusegen.lowering.values import Value

MAX_DEPTH = 48  # of the ops that are taken in, one beneath the other
MAX_INSTRUCTIONS = 32  # of a mask, a bias or an operand that is computed and not loaded
MAX_DOTS = 3
TILE = 64  # about the side of a tile of scores
FEW = 8  # times fewer queries than keys, as in decoding


def _at(read: Expr, definition: Expr) -> Expr:
    return substitute(definition, dict(zip(axes_of(read.buffer.shape), read.indices, strict=True)), read.mask)


def _separated(old: Expr) -> Expr | None:
    """A distance between a row and a column as the sum of two floats, so that no score needs a conversion."""
    index = as_index(old.args[0]) if old.op == "cast" and old.dtype is torch.float32 else None
    if index is None or not index.is_affine or len(index.terms) != 2 or not is_nonnegative(2**24 - magnitude(index)):
        return None
    first, second = (
        value_of(part).to(old.dtype) for part in (Index(index.terms[:1], index.const), Index(index.terms[1:]))
    )
    return first + second


def in_memory(value: Expr) -> Expr:
    """With loads for its reads, so that no later pass inlines anything into it."""
    return rewrite([value], lambda n: load(n.buffer, n.buffer.offset(n.indices), n.mask) if n.op == "read" else None)[0]


def _definition(builder: Builder, buffer: Buffer) -> Expr | None:
    """Its element at its own coordinates, if that can still be worked out."""
    element = None if buffer in builder.successor else builder.computed.get(buffer)
    return element if element and _is_intact(builder, element) else None


def _is_intact(builder: Builder, element: Expr) -> bool:
    return all(builder.successor.keys().isdisjoint((n.buffer, *n.buffer.aliases)) for n in _reads(element))


def _reads(element: Expr) -> list[Expr]:
    return [n for n in walk([element]) if n.op in ("read", "load")]


def dots_in(element: Expr) -> list[Expr]:
    return [n for n in walk([element]) if n.op == "dot"]


def _share_read(builder: Builder, buffer: Buffer, element: Expr) -> float:
    """The bytes that the element reads, as a share of the buffer's own. Infinite unless it is cheap to work out."""
    nodes, reads, hints = walk([element]), _reads(element), builder.hints
    is_cheap = sum(cost_of(n.op) for n in nodes if len(n.axes) > 1) <= MAX_INSTRUCTIONS
    is_here = all(n.buffer.device == buffer.device == builder.device for n in reads)
    if not (is_cheap and is_here) or any(n.op == "random" for n in nodes):
        return float("inf")
    read = sum(min(hints(volume(n.axes)), hints(n.buffer.numel)) * n.dtype.itemsize for n in reads)
    return read / max(hints(buffer.numel) * buffer.dtype.itemsize, 1) if buffer.numel != 1 else 0


def _as_part_of_scores(builder: Builder, buffer: Buffer, element: Expr) -> Expr | None:
    """A mask or a bias is worked out if it comes from much less memory than its own."""
    positions = walk([value for n in _reads(element) for index in n.indices for value in index.values])
    is_gathered = any(n.op == "read" and {0, 1} <= {a.id for a in n.axes} for n in positions)
    is_taken = buffer in builder.scored or (not is_gathered and _share_read(builder, buffer, element) <= 0.5)
    return element if is_taken else None


def _checked_ahead(builder: Builder, shape: Sequence[Size], check: Expr) -> Expr | None:
    """By a loop of its own. That sees the positions in blocks that attention skips, and an assert stalls a pipeline."""
    if check.op != "checked":
        return None
    if check not in builder.checked:
        own = Value(tuple(axis.extent if axis in check.axes else 1 for axis in axes_of(shape)), check)
        builder.checked[check] = builder.fill(builder.temporary(own.shape, torch.int32, "position"), own).expr
    return builder.checked[check].to(check.dtype)


def _as_operand(builder: Builder, buffer: Buffer, element: Expr) -> Expr | None:
    """Pages, a quantised cache or a cat are read in place, if their rows lie in one piece and nothing stores them."""
    features = Axis(0, buffer.shape[-1]) if buffer.shape else None
    along = (n for n in _reads(element) if features in n.axes)
    has_rows = all(n.op == "read" and n.buffer.strides[-1] == 1 and features in n.indices[-1].axes for n in along)
    if not has_rows or buffer in builder.scored or buffer in builder.returned:
        return None
    checks = (n for n in walk([element]) if n.op == "checked")
    if _share_read(builder, buffer, element) > 1.25 or any(features in check.axes for check in checks):
        return None
    return rewrite([element], functools.partial(_checked_ahead, builder, buffer.shape))[0]


def _spelled_out(builder: Builder, element: Expr, taken: Callable[[Builder, Buffer, Expr], Expr | None]) -> Expr:
    """With the definitions that are `taken` in the place of their buffers' reads."""
    known: dict[Buffer, Expr | None] = {}

    def of(element: Expr, depth: int) -> Expr:
        def defined(read: Expr) -> Expr | None:
            if read.op != "read" or (read.mask and read.buffer in builder.scored):
                return None
            if (buffer := read.buffer) not in known and depth < MAX_DEPTH:
                found = _definition(builder, buffer)
                known[buffer] = found and taken(builder, buffer, of(found, depth + 1))
            return (found := known.get(buffer)) and _at(read, found)

        return rewrite([element], defined)[0]

    return of(element, 0)


def with_scores(builder: Builder, element: Expr) -> Expr:
    return _spelled_out(builder, element, _as_part_of_scores)


def is_tiled(element: Expr, tile: Sequence[Axis]) -> bool:
    """Whether each dot in it has one operand for the tile's rows, and one for its columns."""
    sides = [{frozenset(operand.axes.intersection(tile)) for operand in dot.args} for dot in dots_in(element)]
    return len(sides) <= MAX_DOTS and all(side == {index_of(axis).axes for axis in tile} for side in sides)


def formula_of(builder: Builder, value: Value) -> Value:
    (element,) = rewrite([with_scores(builder, value.expr)], _separated)
    return Value(value.shape, in_memory(element if is_tiled(element, axes_of(value.shape)[-2:]) else value.expr))


def operand_of(builder: Builder, side: Value, coords: Sequence[Index], other_rows: Size) -> Expr:
    """Read where it lies, if it is only a copy, as of grouped heads. If it meets few rows, it is worked out too."""
    element, rows = side.at(coords), builder.hints(other_rows)
    if rows <= TILE and FEW * rows <= builder.hints(side.shape[-2]):
        spelled = _spelled_out(builder, element, _as_operand)
        element = spelled if spelled.axes == element.axes else element
    while element.op == "read" and (source := _definition(builder, element.buffer)) and source.op == "read":
        copied = _at(element, source)
        if source.mask or any(index.values for index in source.indices) or source.buffer.strides[-1:] != (1,):
            break
        if copied.indices[-1] != element.indices[-1] or source.buffer.device != builder.device:
            break
        element = copied
    return in_memory(element)


def _gradient_beneath(builder: Builder, element: Expr, passes: Expr = TRUE) -> tuple[Expr, Expr, Expr] | None:
    """Through views, casts and masks: the read of a gradient of the scores or of its sum over the batch, its formula,
    and where the masks let it pass."""
    while element.op == "cast" and element.dtype.is_floating_point and element.dtype.itemsize > 1:
        element = element.args[0]
    if element.op == "where":
        test, yes, no = element.args
        for holds, kept, other in ((test, yes, no), (~test, no, yes)):
            if with_scores(builder, other).is_const(0):
                return _gradient_beneath(builder, kept, passes & holds)
    if element.op != "read" or element.mask or element.buffer in builder.successor:
        return None
    if total := builder.batch_sums.get(element.buffer):
        return (element, total, passes) if _is_intact(builder, total) else None
    if element.buffer not in builder.scored:
        found = _definition(builder, element.buffer)
        return _gradient_beneath(builder, _at(element, found), passes) if found else None
    term = formula_of(builder, Value.of(element.buffer)).expr.to(torch.float32)
    return (element, where(kept_by(node("sweep", term.dtype, (term,))), term, 0), passes) if dots_in(term) else None


def as_scattered(builder: Builder, offset: Index, source: Value, count: Size) -> tuple[Index, Value]:
    """The same sum at the scores' coordinates and with their formula, if the source is the large gradient of a bias.

    The bias was gathered from `count` numbers. With few of them, a tile's atomics would collide.
    """
    is_large = builder.hints(source.numel) * source.dtype.itemsize > LARGE_BYTES and builder.scored
    if not (is_large and builder.runs_triton(builder.device)) or not (found := _gradient_beneath(builder, source.expr)):
        return offset, source
    (read, element, passes), shape = found, found[0].buffer.shape
    own = {index: index_of(axis) for index, axis in zip(read.indices, axes_of(shape), strict=True) if axis.extent != 1}
    moved = {axis: own.pop(index_of(axis), None) for axis in axes_of(source.shape) if axis.extent != 1}
    if own or None in moved.values() or builder.hints(count) < builder.hints(shape[-1]):
        return offset, source
    spelled = (in_memory(with_scores(builder, each)) for each in (value_of(offset), passes))
    position, passes = rewrite([*spelled], axes=moved)  # type: ignore[arg-type]
    place = None if dots_in(passes) else as_index(position)
    return (place, Value(shape, where(passes, element, 0))) if place else (offset, source)
