"""Which accesses a tensor descriptor can make, so that the copy engine moves their tiles."""

from typing import NamedTuple

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr
from fusegen.ir.index import Atom, Axis, Loaded, index_of
from fusegen.ir.sizes import Size, canon, divides, is_nonnegative

ALIGNMENT = 16  # bytes, of a descriptor's address and of its strides
MAX_RANK = 5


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


def block_of(access: Expr, tile: tuple[Axis, Axis]) -> Block | None:
    offset = access.indices[0]
    slow, fast = sorted(tile, key=lambda axis: offset.coefficient(axis) == 1)
    leading = [atom for atom, _ in offset.terms if atom not in tile]
    if access.mask or offset.coefficient(fast) != 1 or len(leading) + 2 > MAX_RANK or access.buffer.dtype.itemsize > 4:
        return None
    if not all(_is_uniform(atom, tile) and index_of(atom).bounds[1] is not None for atom in leading):
        return None
    atoms = (*leading, slow, fast)
    strides, width = tuple(map(offset.coefficient, atoms)), ALIGNMENT // access.dtype.itemsize
    if not (divides(width, offset.const) and all(divides(width, n) and is_nonnegative(n - 1) for n in strides[:-1])):
        return None
    shape = tuple(canon(index_of(atom).bounds[1] + 1) for atom in atoms)  # type: ignore[operator]
    return Block(access.buffer, offset.const, atoms, shape, strides)
