"""The ways in which a product takes in its neighbours. Each puts a value in the place of the loads of its buffer."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusegen.ir.buffers import dense_buffer
from fusegen.ir.dtypes import limits
from fusegen.ir.expr import Expr, combine, divisions_in, load, rewrite, store, substitute, value_of, walk, where
from fusegen.ir.index import MAX_DIVISIONS, Axis, Loaded, index_of, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints, canon
from fusegen.scheduler.loops.recompute import coords_at

MAX_PROLOGUE_NODES = 64


def joined(loops: Sequence[Loop], like: Loop, stores: Sequence[Expr]) -> Loop:
    """A loop on the axes of `like` that stands for all of the loops."""
    origins = dict.fromkeys(o for loop in sorted(loops, key=lambda loop: loop.position) for o in loop.origins)
    position, fences = max(loop.position for loop in loops), max(loop.fences for loop in loops)
    return Loop(like.outer, like.inner, tuple(stores), tuple(origins), position, fences)


def stored_values(source: Expr, loads: Sequence[Expr], hints: Hints) -> dict[Expr, Expr] | None:
    """What the store wrote where each load reads."""
    places = [coords_at(source, each.indices[0], hints) for each in loads]
    if None in places:
        return None
    return {each: substitute(source.args[0], place or {}, each.mask) for each, place in zip(loads, places, strict=True)}


def covers(loads: Sequence[Expr], hints: Hints) -> bool:
    """Whether they read each element of their buffer once. Several may be its equal parts, as after `chunk`."""
    offsets = sorted((each.indices[0] for each in loads), key=lambda offset: hints(offset.const))
    gaps = {canon(later.const - earlier.const) for earlier, later in itertools.pairwise(offsets)}
    if len(gaps) > 1 or any(offset.terms != offsets[0].terms for offset in offsets):
        return False
    place = offsets[0] + index_of(Axis(-1, len(offsets))) * next(iter(gaps), 0)
    return coords_at(store(loads[0].buffer, place, loads[0]), place, hints) is not None


def _picked(gather: Expr, whole: Expr, loop: Loop) -> Expr | None:
    """One element of each row, as the reduction of a row that is masked everywhere else."""
    positions = [atom for atom, _ in gather.indices[0].terms if isinstance(atom, Loaded)]
    if len(positions) != 1 or len(loop.inner) != 1 or not gather.axes <= set(loop.outer):
        return None
    (position,), (col,) = positions, loop.inner
    if position.extent != col.extent or whole.indices[0].substitute({col: index_of(position)}) != gather.indices[0]:
        return None
    is_there = value_of(index_of(col)).to(torch.int32).eq(position.value.to(torch.int32))
    element = where(is_there, whole.widen(), limits(whole.widen().dtype)[0])
    return combine("reduce", "max", [element], [col])[0].to(gather.dtype)


def _hand_over(other: Loop, whole: Expr, loop: Loop) -> tuple[list[Expr], Loop] | None:
    """Where another loop only gathers from the rows: the stores of those elements, and that loop reading them."""
    stores, loads = [], {}
    for number, gather in enumerate(each for each in other.loads if each.buffer is whole.buffer):
        if len(gather.axes) != 1 or len(loop.outer) != 1 or volume(gather.axes) != volume(loop.outer):
            return None
        (theirs,), (row,) = gather.axes, loop.outer
        moved = substitute(gather, {theirs: index_of(row)})
        if (value := _picked(moved, whole, loop)) is None:
            return None
        name = f"_{whole.buffer.name}_picked_{other.position}_{number}"
        picks = dense_buffer(name, gather.dtype, loop.device, [row.extent], "picked")
        stores.append(store(picks, index_of(row), value))
        loads[gather] = load(picks, index_of(theirs))
    return stores, replace(other, stores=rewrite(other.stores, known=loads))


def with_epilogue(
    product: Loop, reader: Loop, others: Sequence[Loop] | None, hints: Hints
) -> tuple[Loop, list[Loop]] | None:
    """The reader with the product inside it. `others` also read the product; None says that it must be stored.

    If those are served without storing it, their new forms come back too.
    """
    (result,) = product.stores
    loads = [each for each in reader.loads if each.buffer is result.buffer]
    wholes = [each for each in loads if each.axes == set(reader.axes) and not each.mask and not each.indices[0].values]
    if not wholes or (values := stored_values(result, wholes, hints)) is None:
        return None
    picks = {each: _picked(each, wholes[0], reader) for each in loads if each not in wholes}
    if not all(picks.values()):
        return None
    stores = list(rewrite(reader.stores, known=picks))  # type: ignore[arg-type]
    handed = [pair for other in others or () if (pair := _hand_over(other, wholes[0], reader))]
    if others is not None and len(handed) == len(others):
        stores += [each for own, _ in handed for each in own]
    elif covers(wholes, hints):
        stores, handed = [*(store(result.buffer, each.indices[0], each) for each in wholes), *stores], []
    else:
        return None
    return joined([product, reader], reader, rewrite(stores, known=values)), [loop for _, loop in handed]


def with_prologue(source: Expr, writer: Loop, product: Loop, hints: Hints) -> Loop | None:
    """The product with operands that compute what the writer's store would have left in memory."""
    nodes = walk(source.args)
    if len(nodes) > MAX_PROLOGUE_NODES or any(node.op in ("reduce", "scan", "dot") for node in nodes):
        return None
    loads = [each for each in product.loads if each.buffer is source.buffer]
    if source.mask or source.data[1] or any(each.axes <= set(product.axes) for each in loads):
        return None
    if (values := stored_values(source, loads, hints)) is None or divisions_in(walk(values.values())) > MAX_DIVISIONS:
        return None
    return joined([writer, product], product, rewrite(product.stores, known=values))
