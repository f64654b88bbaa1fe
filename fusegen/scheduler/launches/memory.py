"""Adds the steps that allocate each buffer before its first use and free it after its last, and reuses memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import walk
from fusegen.ir.index import Axis
from fusegen.ir.program import Call, Program, views_in
from fusegen.scheduler.cost.counts import buffer_bytes
from fusegen.scheduler.plans import Allocate, Choice, Context, Free, Launch, Nest, Part, Schedule, Step, Work

KEPT_BYTES = 2**20  # a dead buffer this small is kept for the next of the same layout, to save an allocation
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
        if (
            new.previous
            or places[new] != {place}
            or place.axes != _every_axis(nest)
            or place.values
            or new.span != new.numel
        ):
            continue
        for old in dict.fromkeys(node.buffer.storage for node in walk([store]) if node.op == "load"):
            is_alike = (old.dtype, old.device, old.span) == (new.dtype, new.device, new.span)
            if is_alike and old in dying and places[old] == {place}:
                yield new, old


def _reuses(launch: Launch, dying: set[Buffer], writers: Counter[Buffer]) -> dict[Buffer, Buffer]:
    """For each output that can be written in place over a dying input, that input. All its writers must be here."""
    reuses: dict[Buffer, Buffer] = {}
    pairs = {nest: list(_overwritable(nest, dying)) for nest in launch.nests} if dying and not launch.table else {}
    for new, old in (pair for found in pairs.values() for pair in found):
        is_whole = sum(new in nest.writes for nest in pairs) == writers[new]
        readers = (nest for nest in pairs if any(buffer.storage is old for buffer in nest.reads))
        if (
            is_whole
            and new not in reuses
            and old not in reuses.values()
            and all((new, old) in pairs[n] for n in readers)
        ):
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


def _in_place(work: Launch | Choice, reuses: bool) -> Launch | Choice:
    if isinstance(work, Choice):
        return replace(work, at_most=_in_place(work.at_most, reuses), beyond=_in_place(work.beyond, reuses))  # type: ignore[arg-type]
    overwrites = reuses or not {b.storage for b in work.writes}.isdisjoint(b.storage for b in work.reads)
    return with_barrier(replace(work, in_place=overwrites))


def _layout(buffer: Buffer) -> object:
    return buffer.shape, buffer.strides, buffer.dtype, buffer.device


def _keeping_small_buffers(steps: list[Step], program: Program, own: set[Buffer]) -> Iterator[Step]:
    dead: dict[object, list[Buffer]] = {}
    handed_on: dict[Buffer, Buffer] = {}
    recycled = {step.reuses for step in steps if isinstance(step, Allocate)}
    for step in steps:
        if isinstance(step, Free):
            for buffer in step.buffers:
                if buffer in own and buffer not in recycled and buffer_bytes(buffer, program.hints) <= KEPT_BYTES:
                    dead.setdefault(_layout(buffer), []).append(buffer)
        elif isinstance(step, Allocate) and not step.reuses and dead.get(_layout(step.buffer)):
            handed_on[step.buffer] = dead[_layout(step.buffer)].pop()
    kept = set(handed_on.values())
    for step in steps:
        if isinstance(step, Allocate) and step.buffer in handed_on:
            yield from (Allocate(step.buffer, handed_on[step.buffer]), Free((handed_on[step.buffer],)))
        elif not isinstance(step, Free):
            yield step
        elif freed := tuple(buffer for buffer in step.buffers if buffer not in kept):
            yield Free(freed)


def plan_memory(schedule: Schedule, _: Context) -> Schedule:
    program, works = schedule.program, [step for step in schedule.steps if isinstance(step, Work)]
    last_use = {b.storage: work for work in works for b in (*work.writes, *work.reads)}
    returned = {buffer.storage for buffer in program.returned}
    retaining = (work for work in works if isinstance(work, Call) and work.effects.may_retain)
    seen = {buffer.storage for call in retaining for buffer in (*call.reads, *call.writes)} | returned
    recyclable = last_use.keys() - seen - (program.given - program.saved)
    writers = Counter(buffer.storage for operation in program.operations for buffer in operation.writes)
    # Empty buffers have no launch, but may be returned or passed on.
    made = {buffer.storage for work in works for buffer in work.writes if not buffer.previous}
    live = set(program.given)
    steps: list[Step] = []

    def allocate(buffers: Sequence[Buffer], reuses: dict[Buffer, Buffer]) -> None:
        for buffer in dict.fromkeys(b.storage for b in buffers if b.storage not in live):
            steps.append(Allocate(buffer, reuses.get(buffer)))
            live.add(buffer)

    for work in works:
        touched = dict.fromkeys(buffer.storage for buffer in (*work.reads, *work.writes))
        dying = [buffer for buffer in touched if last_use[buffer] is work and buffer not in returned]
        allocate([buffer for buffer in touched if buffer not in made], {})
        if isinstance(work, Call):
            live.update(touched)
            steps.append(work)
        else:
            # Finding out whether a saved tensor is free takes longer than allocating a small one.
            free = {
                b
                for b in dying
                if b in recyclable and (b not in program.saved or buffer_bytes(b, program.hints) > 16 * KEPT_BYTES)
            }
            reuses = _reuses(work.beyond if isinstance(work, Choice) else work, free, writers)
            allocate(work.writes, reuses)
            steps.append(_in_place(work, bool(reuses)))
        if freed := tuple(buffer for buffer in dying if buffer not in program.constant_buffers):
            steps.append(Free(freed))
    allocate([view.buffer for view in views_in(program.outputs)], {})
    # A result that no kernel reads may not be what tracing said: attention's random state is often on the CPU.
    trusted = {b.storage for work in works if not isinstance(work, Call) for b in (*work.reads, *work.writes)}
    return replace(schedule, steps=tuple(_keeping_small_buffers(steps, program, trusted - seen - program.given)))
