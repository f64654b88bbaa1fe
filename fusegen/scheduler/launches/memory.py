"""Adds the steps that allocate each buffer before its first use and free it after its last, and reuses memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import walk
from fusegen.ir.index import Axis
from fusegen.ir.program import Call, Program, views_in
from fusegen.scheduler.cost.counts import buffer_bytes
from fusegen.scheduler.plans import Allocate, Context, Free, Launch, Nest, Part, Schedule, Step, Work

KEPT_BYTES = 2**20  # a dead buffer this small is kept for the next of the same layout, to save an allocation
LARGE_SAVED_BYTES = 2**24  # to find out whether a saved tensor is free takes longer than to allocate a smaller one
WIDEST_WARP = 64


def _every_axis(nest: Nest) -> set[Axis]:
    return {axis for axis in (nest.rows, nest.cols) if axis.extent != 1}


def _overwritable(nest: Nest, dying: set[Buffer]) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs of a new buffer and a dying one, each element of which is read only to compute its replacement."""
    places: dict[Buffer, set[object]] = {}
    for access in (*nest.loads, *nest.stores):
        places.setdefault(access.buffer.storage, set()).add(access.indices[0])
    for store in nest.stores:
        new, place = store.buffer, store.indices[0]
        is_filled_once = places[new.storage] == {place} and place.axes == _every_axis(nest) and not place.values
        if new.previous or not is_filled_once or new.span != new.numel:
            continue
        for old in dict.fromkeys(node.buffer.storage for node in walk([store]) if node.op == "load"):
            is_alike = (old.dtype, old.device, old.span) == (new.dtype, new.device, new.span)
            if is_alike and old in dying and places[old] == {place}:
                yield new, old


def _reuses(launch: Launch, dying: set[Buffer], writers: Counter[Buffer]) -> dict[Buffer, Buffer]:
    """For each output that can be written in place over a dying input, that input. All its writers must be here."""
    reuses: dict[Buffer, Buffer] = {}
    pairs = (
        {nest: list(_overwritable(nest, dying)) for nest in launch.nests}
        if dying and not (launch.table or launch.steps)
        else {}
    )
    for new, old in (pair for found in pairs.values() for pair in found):
        is_whole = sum(new in nest.writes for nest in pairs) == writers[new]
        readers = (nest for nest in pairs if any(buffer.storage is old for buffer in nest.reads))
        is_free = new not in reuses and old not in reuses.values()
        if is_whole and is_free and all((new, old) in pairs[nest] for nest in readers):
            reuses[new] = old
    return reuses


def _may_race(part: Part) -> bool:
    """Whether an in-place kernel needs a barrier: one thread may load an element that another overwrites."""
    nest, elements = part.nest, part.tiling.row_block * part.tiling.col_block
    if part.tiling.warps != 1 and type(elements) is int and elements < part.tiling.warps * WIDEST_WARP:
        return True
    for store in nest.stores:
        loads = [load for load in nest.loads if load.buffer.storage is store.buffer.storage]
        if loads and (store.axes != _every_axis(nest) or not set(loads) <= set(walk([store]))):
            return True
    return False


def with_barrier(launch: Launch) -> Launch:
    return replace(launch, needs_barrier=launch.in_place and any(map(_may_race, launch.parts)))


def _in_place(launch: Launch, reuses: bool) -> Launch:
    overwrites = reuses or not {b.storage for b in launch.writes}.isdisjoint(b.storage for b in launch.reads)
    return launch.with_each(lambda each: with_barrier(replace(each, in_place=overwrites)))


def _layout(buffer: Buffer) -> object:
    return buffer.shape, buffer.strides, buffer.dtype, buffer.device


def _keeping_small_buffers(steps: Sequence[Step], small: set[Buffer]) -> Iterator[Step]:
    """Each of those, once it is dead, becomes the next buffer of its layout."""
    dead, handed_on = defaultdict[object, list[Buffer]](list), dict[Buffer, Buffer]()
    small = small - {step.reuses for step in steps if isinstance(step, Allocate)}
    for step in steps:
        for buffer in (buffer for buffer in step.buffers if buffer in small) if isinstance(step, Free) else ():
            dead[_layout(buffer)].append(buffer)
        if isinstance(step, Allocate) and not step.reuses and dead[_layout(step.buffer)]:
            handed_on[step.buffer] = dead[_layout(step.buffer)].pop()
    kept = set(handed_on.values())
    for step in steps:
        if isinstance(step, Allocate) and step.buffer in handed_on:
            yield from (Allocate(step.buffer, handed_on[step.buffer]), Free((handed_on[step.buffer],)))
        elif not isinstance(step, Free):
            yield step
        elif freed := tuple(buffer for buffer in step.buffers if buffer not in kept):
            yield Free(freed)


def _storages(works: Iterable[Work]) -> dict[Buffer, Work]:
    """Those that they touch, each with the last one that does."""
    return {buffer.storage: work for work in works for buffer in (*work.reads, *work.writes)}


def _with_lifetimes(works: Sequence[Work], program: Program, overwritable: set[Buffer]) -> Iterator[Step]:
    last_use, live, returned = _storages(works), set(program.given), {buffer.storage for buffer in program.returned}
    writers = Counter(buffer.storage for operation in program.operations for buffer in operation.writes)
    made = {buffer.storage for work in works for buffer in work.writes if not buffer.previous}

    def allocations(buffers: Iterable[Buffer], reuses: dict[Buffer, Buffer]) -> list[Step]:
        live.update(new := dict.fromkeys(buffer.storage for buffer in buffers if buffer.storage not in live))
        return [Allocate(buffer, reuses.get(buffer)) for buffer in new]

    for work in works:
        touched = _storages([work])
        dying = [buffer for buffer in touched if last_use[buffer] is work and buffer not in returned]
        yield from allocations((buffer for buffer in touched if buffer not in made), {})  # no launch fills an empty one
        if isinstance(work, Call):
            live.update(touched)
            yield work
        else:
            reuses = _reuses(work, overwritable & {*dying}, writers)
            yield from (*allocations(work.writes, reuses), _in_place(work, bool(reuses)))
        if freed := tuple(buffer for buffer in dying if buffer not in program.constant_buffers):
            yield Free(freed)
    yield from allocations((view.buffer for view in views_in(program.outputs)), {})


def plan_memory(schedule: Schedule, _: Context) -> Schedule:
    program, works = schedule.program, [step for step in schedule.steps if isinstance(step, Work)]
    retained = _storages(work for work in works if isinstance(work, Call) and work.effects.may_retain)
    # Only what kernels touch is surely as tracing predicted it: attention's random state is often on the CPU.
    private = _storages(work for work in works if not isinstance(work, Call)).keys() - retained
    sizes = {b: buffer_bytes(b, program.hints) for b in private - {buffer.storage for buffer in program.returned}}
    own, large_saved = sizes.keys() - program.given, {b for b in program.saved if sizes.get(b, 0) > LARGE_SAVED_BYTES}
    steps = [*_with_lifetimes(works, program, own | large_saved)]
    return replace(schedule, steps=tuple(_keeping_small_buffers(steps, {b for b in own if sizes[b] <= KEPT_BYTES})))
