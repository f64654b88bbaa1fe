"""The expressions that only a kernel has. Each works on the block of an axis that is held where it is computed.

| op           | args                   | indices                    | data                  |
|--------------|------------------------|----------------------------|-----------------------|
| spread       | a value                | axes to repeat it along    |                       |
| fill         | a value, another       | axes                       |                       |
| inside, lane |                        | an axis                    |                       |
| fold         | a value                | the axis that it binds     | sum, prod, max or min |
| scan, pick   | as in a loop, but over the block that is held       |                       |
| matmul       | left, right, a total?  | the axis that it binds     | the precision         |
| relabel      | a value, the new axis  | the axis that it binds     |                       |
| tf32         | a value                |                            |                       |
| truncated    | a value, to bfloat16   |                            |                       |
| copy         |                        | a descriptor's coordinates | the descriptor        |
| copy_out     | a value                | likewise                   | likewise              |
| narrow       | a position             |                            |                       |
| ceil_div     | two positions          |                            |                       |

Beyond an axis's stop, lanes hold anything. A fold, a scan or a matmul takes them all, so its operands are filled first.
A load of a wider type than its buffer's counts its offset in that type.
To fill a load with zero also fills the lanes that its own mask rules out.
A *position* is an int64 that says where a tile lies. It is computed in the kernel's index type, which may be narrower.
"""

from collections.abc import Iterable, Sequence

import torch

from fusegen.ir.dtypes import Number
from fusegen.ir.expr import Expr, apply, const, node, value_of, where
from fusegen.ir.index import Atom, Axis, Index, index_of
from fusegen.ir.kernel.statements import Descriptor, Tile
from fusegen.ir.sizes import Size, divides


def position(index: Index | Size | Axis) -> Expr:
    return value_of(index_of(index))


def narrow(value: Expr) -> Expr:
    """The position as a value that a Let can place."""
    return node("narrow", torch.int64, (value,))


def quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Of two positions that are not negative."""
    if dividend.op == divisor.op == "const":
        return position(dividend.data // divisor.data)
    return dividend if divisor.is_const(1) else apply("int_div", dividend, divisor)


def count_of(extent: Size, block: Size) -> Expr:
    """How many blocks cover the extent. The kernel works that out, so that it needs no further argument."""
    if type(extent) is int and type(block) is int:
        return position(-(-extent // block))
    return position(extent) if block == 1 else node("ceil_div", torch.int64, (position(extent), position(block)))


def tile(name: str, axis: Axis, size: Size, first: Expr | None = None) -> Tile:
    """`first` must be a multiple of the size. The block has a stop if it may overhang the axis's end."""
    return Tile(name, axis, first or position(0), size, None if divides(size, axis.extent) else position(axis.extent))


def spread(value: Expr, axes: Iterable[Axis]) -> Expr:
    missing = tuple(index_of(axis) for axis in axes if axis not in value.axes)
    return node("spread", value.dtype, (value,), missing) if missing else value


def fill(value: Expr, otherwise: Expr | Number, axes: Iterable[Axis]) -> Expr:
    """The value along these axes, with `otherwise` in the lanes beyond their stops."""
    otherwise = otherwise if isinstance(otherwise, Expr) else const(otherwise, value.dtype)
    indices = tuple(map(index_of, axes))
    return node("fill", value.dtype, (value, otherwise), indices) if indices else value


def as_load(value: Expr) -> Expr | None:
    """The load that it is, if its only arithmetic is to give zero where that is masked."""
    for load in (arg for arg in value.args[1:] if value.op == "where" and arg.op == "load"):
        for mask in value.args[0], ~value.args[0]:
            if where(mask, load, 0) is value:
                both = mask if load.mask in (None, mask) else mask & load.mask
                return node("load", load.dtype, (both,), load.indices, load.buffer)
    return value if value.op == "load" else None


def inside(axis: Axis) -> Expr:
    """True in the lanes before the axis's stop."""
    return node("inside", torch.bool, indices=(index_of(axis),))


def lane(axis: Axis) -> Expr:
    """Each lane's number within the block."""
    return node("lane", torch.int32, indices=(index_of(axis),))


def fold(combiner: str, value: Expr, *axes: Axis) -> Expr:
    for axis in axes:
        value = node("fold", value.dtype, (spread(value, [axis]),), (index_of(axis),), combiner)
    return value


def matmul(left: Expr, right: Expr, axis: Axis, total: Expr | None = None, precision: str = "exact") -> Expr:
    """total + the sum of left * right over the axis. Each operand has that axis, and one of its own.

    The precision is one of `dot_product`'s, or "infinite": that adds up only the terms whose right factor is not
    finite, and whose left one is no NaN.
    """
    if precision == "split":
        return _in_split_precision(left, right, axis, total)
    left, right = (rounded(operand, precision) for operand in (left, right))
    dtype = torch.float32 if left.dtype.is_floating_point else torch.int32
    return node("matmul", dtype, (left, right, total) if total else (left, right), (index_of(axis),), precision)


def _pieces(value: Expr) -> list[Expr]:
    """Of bfloat16, which add up to the float32. The first is the largest, and is truncated so as not to overflow."""
    bare = value
    while bare.op in ("fill", "spread"):
        bare = bare.args[0]
    if bare.op == "cast" and bare.args[0].dtype is torch.bfloat16:
        return [value.to(torch.bfloat16)]
    high = node("truncated", value.dtype, (value,))
    middle = (value - high).to(torch.bfloat16)
    return [high.to(torch.bfloat16), middle, (value - high - middle.widen()).to(torch.bfloat16)]


def _in_split_precision(left: Expr, right: Expr, axis: Axis, total: Expr | None) -> Expr:
    """The products of pieces that float32 would notice, from the smallest on. An infinity leaves NaN in all but one."""
    pairs = {(i, j): (a, b) for i, a in enumerate(_pieces(left)) for j, b in enumerate(_pieces(right)) if i + j <= 2}
    *small, largest = sorted(pairs, key=sum, reverse=True)
    for place in small:
        total = matmul(*pairs[place], axis, total)
    return matmul(*pairs[largest], axis, where(total.ne(total), 0, total) if small and total else total)


def rounded(operand: Expr, precision: str) -> Expr:
    """As a matmul of that precision takes it."""
    return node("tf32", operand.dtype, (operand,)) if precision == "tf32" else operand


def relabel(value: Expr, old: Axis, new: Axis) -> Expr:
    """Its lanes along one axis, taken as those of another. If that has a longer block, each lane is repeated."""
    return value if old == new else node("relabel", value.dtype, (value, position(new)), (index_of(old),))


def copy(descriptor: Descriptor, atoms: Sequence[Atom], value: Expr | None = None) -> Expr:
    """A load of the tile at these coordinates, which gives zeros beyond the array. With a value, a store."""
    op, args = ("copy_out", (value,)) if value else ("copy", ())
    return node(op, descriptor.buffer.dtype, args, tuple(map(index_of, atoms)), descriptor)
