"""The expressions that only a kernel has. Each works on the block of an axis that is held where it is computed.

| op      | args                   | indices             | data          |
|---------|------------------------|---------------------|---------------|
| spread  | a value                | axes to repeat it on|               |
| fill    | a value, a constant    | axes                |               |
| inside  |                        | an axis             |               |
| fold    | a value                | the axis it binds   | sum, prod, max or min |
| matmul  | left, right, a total?  | the axis it binds   | the precision |
| relabel | a value, the new axis  | the axis it binds   |               |
| tf32    | a value                |                     |               |

Beyond an axis's stop, lanes hold anything. A fold or a matmul takes them all, so its operands are filled first.
"""

from collections.abc import Iterable

import torch

from fusegen.ir.dtypes import Number
from fusegen.ir.expr import Expr, const, node, value_of
from fusegen.ir.index import Axis, Index, index_of
from fusegen.ir.kernel.statements import Tile
from fusegen.ir.sizes import Size, divides

TILE_OPS = frozenset(("spread", "fill", "inside", "fold", "matmul", "relabel", "tf32"))


def position(index: Index | Size | Axis) -> Expr:
    """As an int32, for arithmetic on where a tile lies."""
    return value_of(index_of(index)).to(torch.int32)


def tile(name: str, axis: Axis, size: int, first: Expr | None = None) -> Tile:
    """A block that starts at a multiple of its size. It has a stop if it may overhang the axis's end."""
    return Tile(name, axis, first or position(0), size, None if divides(size, axis.extent) else position(axis.extent))


def spread(value: Expr, axes: Iterable[Axis]) -> Expr:
    missing = tuple(index_of(axis) for axis in axes if axis not in value.axes)
    return node("spread", value.dtype, (value,), missing) if missing else value


def fill(value: Expr, otherwise: Number, axes: Iterable[Axis]) -> Expr:
    """The value along these axes, with `otherwise` in the lanes beyond their stops."""
    return node("fill", value.dtype, (value, const(otherwise, value.dtype)), tuple(map(index_of, axes)))


def inside(axis: Axis) -> Expr:
    """True in the lanes before the axis's stop."""
    return node("inside", torch.bool, indices=(index_of(axis),))


def fold(combiner: str, value: Expr, axis: Axis) -> Expr:
    return node("fold", value.dtype, (spread(value, [axis]),), (index_of(axis),), combiner)


def matmul(left: Expr, right: Expr, axis: Axis, total: Expr | None = None, precision: str = "exact") -> Expr:
    """total + the sum of left * right over the axis. Each operand has that axis, and one of its own.

    The precision is "exact"; "tf32", which rounds float32 operands to that; or "infinite", which adds up only the
    terms whose right factor is not finite, and whose left one is no NaN.
    """
    if precision == "tf32":
        left, right = (node("tf32", operand.dtype, (operand,)) for operand in (left, right))
    dtype = torch.float32 if left.dtype.is_floating_point else torch.int32
    return node("matmul", dtype, (left, right, total) if total else (left, right), (index_of(axis),), precision)


def relabel(value: Expr, old: Axis, new: Axis) -> Expr:
    """Its lanes along one axis, taken as those of another that has a block of the same size."""
    return node("relabel", value.dtype, (value, value_of(index_of(new))), (index_of(old),))
