"""Reads which part of a tensor a node of Dynamo's graph takes, and takes such parts of all steps at once."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fusegen.capture.attention.calls import arguments_of, example_of, is_plain_tensor, name_of
from fusegen.torch_internals.aot_cache import cacheable

_ALL = slice(None)
_DIVISIONS = {"unbind": ("input", "dim"), "split": ("tensor", "split_size", "dim"), "chunk": ("input", "chunks", "dim")}


class Cut(NamedTuple):
    """`base[entries]`. There is an entry for each dimension, and none counts from the end of a static one."""

    base: fx.Node
    entries: tuple[Any, ...]


class Stride(NamedTuple):
    """How a cut moves from step to step."""

    place: int  # of the entry that moves
    by: int


def _normal(entry: Any, extent: Any) -> Any:
    if type(extent) is not int:
        return entry
    if type(entry) is int:
        return entry % extent
    return slice(*entry.indices(extent)[:2]) if entry.step in (None, 1) else entry


def _cut(base: Any, index: Any) -> Cut | None:
    entries = [*index] if isinstance(index, tuple) else [index]
    bounds = [
        n for entry in entries for n in ((entry.start, entry.stop, entry.step) if isinstance(entry, slice) else [entry])
    ]
    if not is_plain_tensor(base) or not all(type(n) is int or n is None or n is ... for n in bounds):
        return None
    shape, at = example_of(base).shape, entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = [_ALL] * (len(shape) - sum(entry is not None and entry is not ... for entry in entries))
    extents = iter(shape)
    return Cut(base, tuple(None if entry is None else _normal(entry, next(extents)) for entry in entries))


def _along(base: Any, dim: Any, entry: Any) -> Cut | None:
    is_known = type(dim) is int and is_plain_tensor(base)
    return _cut(base, (*[_ALL] * (dim % example_of(base).dim()), entry)) if is_known else None


def _part(division: fx.Node, number: Any) -> Cut | None:
    names = _DIVISIONS.get(name_of(division), ())
    if not (names and (given := arguments_of(division, *names)) and division.args and type(number) is int):
        return None
    parts, dim = example_of(division), given.get("dim", 0)
    if name_of(division) == "unbind":
        return _along(division.args[0], dim, number)
    lengths: list[Any] = [part.shape[dim] for part in parts[: number % len(parts) + 1]] if type(dim) is int else [None]
    is_static = all(type(length) is int for length in lengths)
    return _along(division.args[0], dim, slice(sum(lengths[:-1]), sum(lengths))) if is_static else None


def cut_of(node: Any) -> Cut | None:
    """Of a read of a slice, or of a write to one."""
    name = name_of(node)
    if name in ("getitem", "setitem") and node.op == "call_function" and isinstance(base := node.args[0], fx.Node):
        return _cut(base, node.args[1]) if is_plain_tensor(base) else _part(base, node.args[1])
    if name == "select" and (given := arguments_of(node, "input", "dim", "index")):
        return _along(given["input"], given["dim"], given["index"])
    if name == "narrow" and (given := arguments_of(node, "input", "dim", "start", "length")):
        start, length = given["start"], given["length"]
        is_plain = type(start) is type(length) is int and start >= 0
        return _along(given["input"], given["dim"], slice(start, start + length)) if is_plain else None
    return None


def _extent(entry: Any) -> tuple[int, int | None] | None:
    """Its start, and its length unless it drops the dimension."""
    if type(entry) is int:
        return (entry, None) if entry >= 0 else None
    is_plain = (
        isinstance(entry, slice)
        and entry.step is None
        and (entry.start or 0) >= 0
        and (entry.stop or 0) > (entry.start or 0)
    )
    return (entry.start or 0, entry.stop - (entry.start or 0)) if is_plain else None


def stride_between(earlier: Cut | None, later: Cut | None) -> Stride | None:
    """None unless they differ only in where one entry starts."""
    if not (earlier and later and earlier.base is later.base and len(earlier.entries) == len(later.entries)):
        return None
    moved = [n for n, (a, b) in enumerate(zip(earlier.entries, later.entries)) if a != b]
    first, second = (_extent(cut.entries[moved[0]]) if len(moved) == 1 else None for cut in (earlier, later))
    is_alike = first and second and first[1] == second[1] and first[0] != second[0]
    return Stride(moved[0], second[0] - first[0]) if first and second and is_alike else None


def _spanning(entries: Sequence[Any], place: int, by: int, count: int) -> tuple[tuple[Any, ...], int, int | None]:
    """The index that takes the entries of all steps, the dimension that those then lie along, and each one's length."""
    start, length = _extent(entries[place]) or (0, None)
    low, high = sorted((start, start + by * (count - 1)))
    whole = slice(low, high + 1, abs(by)) if length is None else slice(low, high + length)
    dim = sum(type(entry) is not int for entry in entries[:place])
    return (*entries[:place], whole, *entries[place + 1 :]), dim, length


@cacheable
def slices(base: Tensor, entries: Sequence[Any], place: int, by: int, count: int) -> Tensor:
    """The slices of all steps, stacked. The entries are those of the first."""
    index, dim, length = _spanning(entries, place, by, count)
    part = base[index]
    if length is not None:
        tiles = abs(by) == length
        part = part.unflatten(dim, (count, length)) if tiles else part.unfold(dim, length, abs(by)).movedim(-1, dim + 1)
    return part.movedim(dim, 0).flip(0) if by < 0 else part.movedim(dim, 0)


def can_be_written(first: Cut, stride: Stride) -> bool:
    """True if the steps' slices neither overlap nor leave gaps between windows."""
    return (_extent(first.entries[stride.place]) or (0, 0))[1] in (None, abs(stride.by))


def stride_of_writes(cuts: Sequence[Cut]) -> Stride | None:
    """None unless they all move by one stride, with which one write can stand for them."""
    strides = {stride_between(*pair) for pair in itertools.pairwise(cuts)}
    stride = strides.pop() if len(strides) == 1 else None
    return stride if stride and can_be_written(cuts[0], stride) else None


@cacheable
def write_slices(base: Tensor, entries: Sequence[Any], place: int, by: int, stacked: Tensor) -> None:
    index, dim, length = _spanning(entries, place, by, stacked.shape[0])
    values = (stacked.flip(0) if by < 0 else stacked).movedim(0, dim)
    operator.setitem(base, index, values if length is None else values.flatten(dim, dim + 1))


@cacheable
def joined(pieces: Sequence[Tensor], are_stacked: Sequence[bool], dim: int, is_stack: bool) -> Tensor:
    """A stack or a cat, of which some pieces hold the operands of many steps."""
    dim %= pieces[0].dim() - are_stacked[0] + is_stack
    blocks = [(piece if many else piece[None]).movedim(0, dim) for piece, many in zip(pieces, are_stacked)]
    blocks = blocks if is_stack else [block.flatten(dim, dim + 1) for block in blocks]
    return torch.cat(blocks, dim) if blocks[1:] else blocks[0]
