"""Puts a value in the place of the loads of its buffer."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import replace

import torch

from fusegen.ir.buffers import Buffer, dense_buffer
from fusegen.ir.dtypes import limits
from fusegen.ir.expr import INNER, Expr, combine, load, rewrite, store, substitute, value_of, walk, where
from fusegen.ir.index import Axis, Index, Loaded, index_of, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints, Size, canon
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.loops.unrolling import can_unroll, unrolled

SHORT_AXIS = 8
DEPTH = 10  # between the ids of the axes that the dots of a chain bind


def joined(loops: Sequence[Loop], like: Loop, stores: Sequence[Expr]) -> Loop:
    """A loop on the axes of `like` that stands for all of the loops."""
    origins = dict.fromkeys(o for loop in sorted(loops, key=lambda loop: loop.position) for o in loop.origins)
    position, fences = max(loop.position for loop in loops), max(loop.fences for loop in loops)
    return Loop(like.outer, like.inner, tuple(stores), tuple(origins), position, fences)


def coords_at(place: Index, span: Size, offset: Index, hints: Hints) -> dict[Axis, Index] | None:
    """The point of a loop at which `place` is the given offset. None unless it takes each of `span` offsets once."""
    coords, stride = {}, 1
    for axis, step in sorted(place.terms, key=lambda term: hints(term[1])):
        if not isinstance(axis, Axis) or step != stride:
            return None
        stride = canon(step * axis.extent)
        coords[axis] = offset // step if stride == span else offset // step % axis.extent
    return coords if stride == span and place.const == 0 else None


def stored_values(source: Expr, loads: Sequence[Expr], hints: Hints) -> dict[Expr, Expr] | None:
    """What the store wrote where each load reads."""
    places = [coords_at(source.indices[0], source.buffer.span, each.indices[0], hints) for each in loads]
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
    return coords_at(place, loads[0].buffer.span, place, hints) is not None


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


def _hand_over(other: Loop, whole: Expr, loop: Loop, turn: int) -> tuple[list[Expr], Loop] | None:
    """Where another loop only gathers from the rows: the stores of those elements, and that loop reading them."""
    stores, loads = [], {}
    for number, gather in enumerate(each for each in other.loads if each.buffer is whole.buffer):
        if len(gather.axes) != 1 or len(loop.outer) != 1 or volume(gather.axes) != volume(loop.outer):
            return None
        (theirs,), (row,) = gather.axes, loop.outer
        moved = substitute(gather, {theirs: index_of(row)})
        if (value := _picked(moved, whole, loop)) is None:
            return None
        name = f"_{whole.buffer.name}_picked_{turn}_{number}"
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
    handed = [pair for n, other in enumerate(others or ()) if (pair := _hand_over(other, wholes[0], reader, n))]
    if others is not None and len(handed) == len(others):
        stores += [each for own, _ in handed for each in own]
    elif covers(wholes, hints):
        stores, handed = [*(store(result.buffer, each.indices[0], each) for each in wholes), *stores], []
    else:
        return None
    return joined([product, reader], reader, rewrite(stores, known=values)), [loop for _, loop in handed]


def _reduces_rows(loop: Loop) -> bool:
    combining = [node for node in loop.nodes if node.op in ("reduce", "scan")]
    is_plain = len(loop.inner) == 1 and type(loop.inner[0].extent) is int and not loop.dots
    return is_plain and all(node.op == "reduce" and node.combined_axes == set(loop.inner) for node in combining)


def _on_shared_axis(
    writer: Loop, stores: Sequence[Expr], reader: Loop, hints: Hints
) -> tuple[Sequence[Expr], Loop] | None:
    """The stores and the reader, with one inner axis for the reductions of both.

    A pointwise reader gains that axis, if it reads each row's result once. Any other has it already, and then the
    writer's only row is repeated beside each of its own.
    """
    if not _reduces_rows(writer) or reader.dots:
        return None
    (old,), loads = writer.inner, [load for load in reader.loads if load.buffer in writer.writes]
    if reader.inner:
        is_as_long = _reduces_rows(reader) and reader.inner[0].extent == old.extent
        moved = rewrite(stores, axes={old: index_of(reader.inner[0])}) if is_as_long else ()
        written = {(store.buffer, store.indices[0]) for store in moved}
        is_alike = all((load.buffer, load.indices[0]) in written and not load.mask for load in loads)
        return (moved, reader) if moved and is_alike and volume(writer.outer) == 1 and reader.outer else None
    is_plain = all(load.axes == set(reader.axes) and not (load.mask or load.indices[0].values) for load in loads)
    if stores[1:] or old in stores[0].axes or not (writer.outer and loads and is_plain and covers(loads, hints)):
        return None
    inner = Axis(max(axis.id for axis in (*reader.axes, *writer.axes)) + 1, old.extent)
    return rewrite(stores, axes={old: index_of(inner)}), replace(reader, inner=(inner,))


def _unrolled_for(stores: Sequence[Expr], reader: Loop) -> Loop:
    """Where a reduction repeats the stored values along a short outer axis, each of its points takes all of that."""
    used = [load.axes for load in reader.loads if any(load.buffer is source.buffer for source in stores)]
    others = set(reader.axes).difference(*used)
    if len(others) != 1 or not reader.inner or reader.dots or reader.is_unrolled or not can_unroll(reader):
        return reader
    (axis,), is_new = others, not any(buffer.previous for buffer in reader.writes)
    is_short = type(axis.extent) is int and axis.extent <= SHORT_AXIS and axis in reader.outer
    return unrolled(reader, axis, axis.extent) if is_short and is_new else reader


def placed(writer: Loop, stores: Sequence[Expr], reader: Loop, hints: Hints) -> Loop | None:
    """The reader, computing what those of the writer's stores would have left in memory."""
    combines = any(node.op in ("reduce", "scan") for node in walk(stores))
    shared = _on_shared_axis(writer, stores, reader, hints) if combines else (stores, reader)
    if not shared or any(each.mask or each.data[1] for each in stores):
        return None
    (stores, reader), known = shared, dict[Expr, Expr]()
    reader = reader if combines else _unrolled_for(stores, reader)
    everywhere = set(reader.axes)
    for source in stores:
        loads = [load for load in reader.loads if load.buffer is source.buffer]
        # Outside a dot's operands, a value that is broadcast or masked is better stored.
        is_once = all(not load.axes <= everywhere or (load.axes == everywhere and not load.mask) for load in loads)
        if not (is_once or combines) or (values := stored_values(source, loads, hints)) is None:
            return None
        known |= values
    loop = joined([writer, reader], reader, rewrite(reader.stores, known=known))
    return loop if loop.dots else normalize(loop, hints)


def beneath(writer: Loop, readers: Sequence[Loop]) -> Loop:
    """With other axes for its dots than any that the readers' bind."""
    shift = max((axis.id for reader in readers for axis in reader.dot_axes), default=INNER) + DEPTH - INNER
    return writer.rewritten(axes={axis: index_of(Axis(axis.id + shift, axis.extent)) for axis in writer.dot_axes})


def chained(writer: Loop, reader: Loop, kept: Container[Buffer], hints: Hints) -> Loop | None:
    """The reader, whose dots work out the writer's rows as they need them. It stores those results that are `kept`."""
    loads = [each for each in reader.loads if each.buffer in writer.writes]
    whole = next((each for each in loads if each.axes & reader.dot_axes and covers([each], hints)), None)
    if not whole or writer.is_unrolled or any(s.mask or s.data[1] or s.buffer.previous for s in writer.stores):
        return None
    writer = beneath(writer, [reader])
    (source,), inner = (s for s in writer.stores if s.buffer is whole.buffer), whole.axes & reader.dot_axes
    place = coords_at(source.indices[0], whole.buffer.span, whole.indices[0], hints)
    if (
        not place
        or place.keys() != {*writer.axes}
        or [place[a] for a in writer.inner] not in ([], [*map(index_of, inner)])
    ):
        return None
    elsewhere = (*reader.stores, *(arg for dot in reader.dots if dot.combined_axes != inner for arg in dot.args))
    if not set(loads).isdisjoint(walk(elsewhere, reader.dots)):
        return None
    moved = rewrite(writer.stores, axes=place)
    values = {(each.buffer, each.indices[0]): each.args[0] for each in moved}
    if not all((each.buffer, each.indices[0]) in values and not each.mask for each in loads):
        return None
    stores = rewrite(reader.stores, known={each: values[each.buffer, each.indices[0]] for each in loads})
    loop = joined([writer, reader], reader, (*(each for each in moved if each.buffer in kept), *stores))
    # A kernel makes each of those where it holds the inner axis.
    stored = (each for each in moved if each.buffer in kept and not each.axes & loop.dot_axes)
    return loop if all(any(n.op == "reduce" for n in walk([each], loop.dots)) for each in stored) else None
