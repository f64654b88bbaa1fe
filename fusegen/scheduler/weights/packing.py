"""Weights that lie several to a byte or a word. A sum takes all of them at one point, so each is loaded once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusegen.ir.buffers import dense_buffer
from fusegen.ir.expr import Expr, grain_of, load, node, store, substitute, walk
from fusegen.ir.index import Axis, Div, Index, Loaded, Mod, flatten, index_of, volume
from fusegen.ir.program import Loop, Origin
from fusegen.ir.sizes import divides
from fusegen.scheduler.loops.unrolling import dot_in_parts, unrolled
from fusegen.scheduler.plans import Context, Schedule
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.weights.integers import with_quick_integers

PACKINGS = (8, 4, 2)
LARGEST_TABLE = 256


def is_quantised(load: Expr) -> bool:
    return load.dtype is not torch.bool and load.dtype.itemsize <= (1 if load.dtype.is_floating_point else 4)


def unpacks(loop: Loop) -> bool:
    """Whether it sums products of a quantised matrix."""
    if loop.walks or loop.is_chain or not any(map(is_quantised, loop.loads)):
        return False
    terms = [(arg, dot) for dot in loop.dots for arg in dot.args[:2] if arg.op != "load"]
    sums = (n for n in loop.nodes if n.op == "reduce" and n.data == "sum" and n.dtype is torch.float32)
    terms += [(whole.args[0], whole) for whole in sums if whole.args[0].op in ("mul", "fma") and not loop.dots]
    return any(
        each.op == "load" and is_quantised(each) and len(each.axes) > 1 and whole.combined_axes & each.axes
        for term, whole in terms
        for each in walk([term])
    )


def _packing(dot: Expr, inner: Axis) -> int | None:
    """How many neighbours along the inner axis share an element of memory, if any do."""
    offsets = [n.indices[0] for n in walk(dot.args) if n.op == "load" and is_quantised(n)]
    for count in (count for count in PACKINGS if inner.extent % count == 0 and inner.extent > count):
        short = Axis(inner.id, inner.extent // count)
        if any(at.substitute({inner: index_of(short) * count + 1}).coefficient(short) == 1 for at in offsets):
            return count
    return None


def _dot_for_each_field(dot: Expr) -> Expr | None:
    if dot.op != "dot" or dot.args[2:] or type(volume(dot.combined_axes)) is not int:
        return None
    return dot_in_parts(dot, count, is_interleaved=True) if (count := _packing(dot, *dot.combined_axes)) else None


def _is_even(offset: Index) -> bool:
    return all(divides(2, n) for n in (offset.const, *(step for _, step in offset.terms)))


def _fills_words(values: Sequence[Expr], axis: Axis) -> bool:
    """True if their bytes are scaled fields that lie in 16-bit words along the axis. Two words fill a register just as
    the tensor cores take it, where bytes would have to be shuffled."""
    reads = [(n, arg) for n in walk(values) for arg in n.inputs if arg.op == "load" and arg.dtype.itemsize == 1]
    is_aligned = all(_is_even(rest := x.indices[0] - index_of(axis)) and axis not in rest.axes for _, x in reads)
    is_scaled = all(user.op == "scaled_field" and not x.mask for user, x in reads)
    return bool(reads) and is_aligned and is_scaled and type(axis.extent) is int and axis.extent % 4 == 0


def _dot_for_each_byte(dot: Expr) -> Expr | None:
    is_packed = dot.op == "dot" and not dot.args[2:] and _fills_words(dot.args, *dot.combined_axes)
    return dot_in_parts(dot, 2, is_interleaved=True) if is_packed else None


def _cached_values(loop: Loop) -> list[Expr]:
    return [each.args[1] for each in loop.walks if each.op == "attend"]


def has_quantised_cache(loop: Loop) -> bool:
    return any(each.dtype in (torch.int8, torch.uint8) for each in walk([*loop.dots, *_cached_values(loop)]))


def with_unpacked_cache(loop: Loop, features: Axis) -> Loop:
    """For attention. The even and the odd features of quantised values each get a sum of their own."""
    loop = with_quick_integers(loop).rewritten(_dot_for_each_byte)
    return unrolled(loop, features, 2) if _fills_words(_cached_values(loop), features) else loop


def from_words(field: Expr) -> Expr | None:
    """The same scaled field, from a load of the word that its byte is half of."""
    if field.op != "scaled_field" or (byte := field.args[0]).op != "load" or byte.mask:
        return None
    offset, (shift, *rest) = byte.indices[0], field.data
    if type(offset.const) is not int or not _is_even(start := offset - offset.const % 2):
        return None
    if not divides(2, byte.buffer.storage.span):  # the last word would reach past the end
        return None
    word = node("load", torch.int16, (), (start // 2,), byte.buffer)
    return node(field.op, field.dtype, (word, field.args[1]), data=(shift + 8 * (offset.const % 2), *rest))


def unpacked(loop: Loop) -> Loop:
    if not unpacks(loop):
        return loop
    return with_quick_integers(loop.rewritten(_dot_for_each_field)).rewritten(_dot_for_each_byte)


def unpack_weights(schedule: Schedule, context: Context) -> Schedule:
    return schedule.with_each_loop(
        "unpacking", lambda loop: [unpacked(loop) if isinstance(context.target_of(loop.device), Gpu) else loop]
    )


def _interleaved(loads: Sequence[Expr], axis: Axis) -> dict[Expr, Sequence[Expr]]:
    """For each load that takes every n-th element along the axis, the n that together take them all, in order."""
    at = {(load.buffer, load.indices[0]): load for load in loads if not load.mask}
    found: dict[Expr, Sequence[Expr]] = {}
    for buffer, offset in at:
        step = offset.coefficient(axis)
        if step in PACKINGS and axis not in (offset - index_of(axis) * step).axes:
            group = [at[key] for field in range(step) if (key := (buffer, offset + field)) in at]
            if len(group) == step and found.keys().isdisjoint(group):
                found |= dict.fromkeys(group, group)
    return found


def _is_looked_up(load: Expr, axis: Axis) -> bool:
    """Whether it is a group's scale, which stays the same along a run of the axis, or an entry of a small table."""

    def is_coarse(atom: object) -> bool:
        if isinstance(atom, Loaded):
            return type(atom.extent) is int and atom.extent <= LARGEST_TABLE
        inside = atom.index.terms if isinstance(atom, Mod) else ()
        return isinstance(atom, Div) or (
            bool(inside) and all(is_coarse(a) for a, _ in inside if axis in index_of(a).axes)
        )

    moving = [atom for atom, _ in load.indices[0].terms if axis in index_of(atom).axes]
    return bool(moving) and all(map(is_coarse, moving)) and load.dtype is not torch.bool and load.dtype.itemsize <= 4


class Unpacking(NamedTuple):
    """The loads beside quantised weights that must keep to the weights' layout in the registers, since to convert
    that would cost more than to unpack them."""

    interleaved: dict[Expr, Sequence[Expr]]
    looked_up: set[Expr]
    scales: dict[Expr, int]  # with the length of their groups. A dot loads each once, and repeats it


def unpacking_loads(loop: Loop, axis: Axis) -> Unpacking:
    loads = [load for load in loop.loads if load.buffer.device == loop.device] if unpacks(loop) else []
    written = {buffer.storage for buffer in loop.writes}
    coarse = {x: grain_of(x, axis) for x in loads if _is_looked_up(x, axis) and x.buffer.storage not in written}
    # Triton unpacks in the tensor cores' own layout only if the operand is made of plain loads alone.
    is_plain = loop.dots and all(n > 1 and n.bit_count() == 1 and not x.mask for x, n in coarse.items())
    return Unpacking(_interleaved(loads, axis), *((set(), coarse) if is_plain else ({*coarse}, {})))


def interleaved_operands(product: Loop) -> tuple[Expr, ...]:
    """Those that the fields of its packed weights take in turns."""
    sides = ((side, dot) for dot in product.dots for side in dot.args[:2]) if unpacks(product) else ()
    plain = {
        side: dot for side, dot in sides if side.op == "load" and len(side.axes) == 2 and not side.indices[0].values
    }
    return tuple(side for side, dot in plain.items() if side in _interleaved([*plain], *dot.combined_axes))


def staged(operands: Sequence[Expr], product: Loop, origins: Sequence[Origin]) -> tuple[Loop, dict[Expr, Expr]]:
    """A loop that gives each operand a buffer of its own, and their loads from those. These need no registers."""
    (inner,), (outer,) = operands[0].axes & product.dot_axes, operands[0].axes - product.dot_axes
    axes, name = (Axis(1, outer.extent), Axis(0, inner.extent)), f"_{product.writes[0].name}_fields"
    shape, moved = [axis.extent for axis in axes], dict(zip((outer, inner), map(index_of, axes), strict=True))
    buffers = {x: dense_buffer(f"{name}_{n}", x.dtype, product.device, shape, "fields") for n, x in enumerate(operands)}
    stores = tuple(store(buffer, flatten(axes), substitute(x, moved)) for x, buffer in buffers.items())
    loop = Loop(axes, (), stores, tuple(origins), product.position, product.fences)
    return loop, {x: load(buffer, flatten((outer, inner))) for x, buffer in buffers.items()}
