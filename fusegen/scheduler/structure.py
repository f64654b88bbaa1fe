"""What the loops of equal layers have in common, so that they are priced, tiled and printed once."""

import weakref
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr
from fusegen.ir.index import Atom, Axis, Index, Loaded
from fusegen.ir.program import Loop
from fusegen.scheduler.cost.counts import LINE_BYTES


class Structure(NamedTuple):
    key: Hashable  # equal for loops that differ only in their buffers' names, and in the values of their constants
    buffers: tuple[Buffer, ...]  # with their storages. Where keys are equal, these correspond in order


class _Parts(NamedTuple):
    pattern: Hashable  # whose offsets count from the starts
    starts: tuple[int, ...]  # of the cache line of each buffer's first access
    buffers: tuple[Buffer, ...]


_known: weakref.WeakKeyDictionary[Loop, _Parts] = weakref.WeakKeyDictionary()


def _parts_of(loop: Loop) -> _Parts:
    if loop in _known:
        return _known[loop]
    starts: dict[Buffer, int] = {}
    numbers = {node: number for number, node in enumerate(loop.nodes)}
    used = dict.fromkeys(each for buffer in (*loop.reads, *loop.writes) for each in (buffer, buffer.storage))
    places = {buffer: place for place, buffer in enumerate(used)}

    def of_atom(atom: Atom) -> object:
        if isinstance(atom, Loaded):
            return numbers[atom.value], atom.extent
        return atom if isinstance(atom, Axis) else (type(atom), of_index(atom.index), atom.by)

    def of_index(index: Index, start: int = 0) -> Hashable:
        terms = tuple((of_atom(atom), step) for atom, step in index.terms) if index.values else index.terms
        return index.const - start if start else index.const, terms

    def of_node(node: Expr) -> Hashable:
        data, start = None if node.op in ("const", "state") else node.data, 0
        if node.op in ("read", "load", "store"):
            data = places[node.buffer], node.op == "store" and node.data[1]
        if node.op in ("load", "store") and len(node.indices) == 1 and type(offset := node.indices[0].const) is int:
            start = starts.setdefault(node.buffer, offset - offset % (LINE_BYTES // node.dtype.itemsize))
        indices = (of_index(index, start) for index in node.indices)
        return node.op, node.dtype, data, *indices, *map(numbers.get, node.args)

    layouts = ((b.dtype, b.device, b.shape, b.strides, places[b.storage]) for b in used)
    stores = tuple(map(numbers.get, loop.stores))
    pattern = loop.outer, loop.inner, stores, *layouts, *map(of_node, loop.nodes)
    return _known.setdefault(loop, _Parts(pattern, tuple(starts.values()), tuple(used)))


def pattern_of(loop: Loop) -> Hashable:
    """Like its structure's key, but also equal for slices that lie whole cache lines apart."""
    return _parts_of(loop).pattern


def structure_of(loops: Iterable[Loop]) -> Structure:
    keys, places = [], dict[Buffer, int]()
    for loop in loops:
        pattern, starts, buffers = _parts_of(loop)
        keys.append((pattern, starts, *(places.setdefault(buffer, len(places)) for buffer in buffers)))
    return Structure(tuple(keys), tuple(places))
