"""What the loops of equal layers have in common, so that they are priced, tiled and printed once."""

import weakref
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr
from fusegen.ir.index import Atom, Axis, Index, Loaded
from fusegen.ir.program import Loop


class Structure(NamedTuple):
    key: Hashable  # equal for loops that differ only in their buffers' names, and in the values of their constants
    buffers: tuple[Buffer, ...]  # with their storages. Where keys are equal, these correspond in order


_known: weakref.WeakKeyDictionary[Loop, Structure] = weakref.WeakKeyDictionary()


def _of_one(loop: Loop) -> Structure:
    numbers = {node: number for number, node in enumerate(loop.nodes)}
    used = dict.fromkeys(each for buffer in (*loop.reads, *loop.writes) for each in (buffer, buffer.storage))
    places = {buffer: place for place, buffer in enumerate(used)}

    def of_atom(atom: Atom) -> object:
        if isinstance(atom, Loaded):
            return numbers[atom.value], atom.extent
        return atom if isinstance(atom, Axis) else (type(atom), of_index(atom.index), atom.by)

    def of_index(index: Index) -> Hashable:
        return (index.const, *((of_atom(atom), step) for atom, step in index.terms)) if index.values else index

    def of_node(node: Expr) -> Hashable:
        data = None if node.op in ("const", "state") else node.data
        if node.op in ("read", "load", "store"):
            data = places[node.buffer], node.op == "store" and node.data[1]
        return node.op, node.dtype, data, *map(of_index, node.indices), *map(numbers.get, node.args)

    layouts = ((b.dtype, b.device, b.shape, b.strides, places[b.storage]) for b in used)
    stores = tuple(map(numbers.get, loop.stores))
    return Structure((loop.outer, loop.inner, stores, *layouts, *map(of_node, loop.nodes)), tuple(used))


def structure_of(loops: Iterable[Loop]) -> Structure:
    keys, places = [], dict[Buffer, int]()
    for loop in loops:
        key, buffers = _known.get(loop) or _known.setdefault(loop, _of_one(loop))
        keys.append((key, *(places.setdefault(buffer, len(places)) for buffer in buffers)))
    return Structure(tuple(keys), tuple(places))
