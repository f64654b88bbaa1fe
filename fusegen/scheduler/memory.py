"""Adds the steps that allocate each buffer before its first use, and free it after its last."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusegen.ir.buffers import Buffer
from fusegen.ir.program import Call, Program, views_in
from fusegen.scheduler.plans import Allocate, Choice, Free, Launch, Nest, Step, Work


def _overwritable(nest: Nest, dying: set[Buffer]) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs of a new buffer and a dying one that the nest reads at just the places where it writes the new one."""
    every = {axis for axis in (nest.rows, nest.cols) if axis.extent != 1}
    places: dict[Buffer, set[object]] = {}
    for access in (*nest.loads, *nest.stores):
        places.setdefault(access.buffer.storage, set()).add(access.indices[0])
    for store in nest.stores:
        new, place = store.buffer, store.indices[0]
        if new.previous or places[new] != {place} or place.axes != every or place.values or new.span != new.numel:
            continue
        for old in dict.fromkeys(buffer.storage for buffer in nest.reads):
            is_alike = (old.dtype, old.device, old.span) == (new.dtype, new.device, new.span)
            if is_alike and old in dying and places[old] == {place}:
                yield new, old


def _in_place(work: Launch | Choice, reuses: bool) -> Launch | Choice:
    overwrites = reuses or not {b.storage for b in work.writes}.isdisjoint(b.storage for b in work.reads)
    if isinstance(work, Choice):
        return replace(
            work, at_most=replace(work.at_most, in_place=overwrites), beyond=replace(work.beyond, in_place=overwrites)
        )
    return replace(work, in_place=overwrites)


def plan_memory(program: Program, works: Sequence[Work]) -> tuple[Step, ...]:
    last_use = {b.storage: work for work in works for b in (*work.writes, *work.reads)}
    returned = {buffer.storage for buffer in program.returned}
    calls = [work for work in works if isinstance(work, Call)]
    # Memory that an unknown op has seen may live on in its result, or in the op.
    shared = {
        b.storage
        for call in calls
        if call.kind != "library" or not call.name.startswith("aten.")
        for b in (*call.reads, *call.writes)
    }
    shared |= returned | program.given
    writers: dict[Buffer, int] = {}
    for operation in program.operations:
        for buffer in operation.writes:
            writers[buffer.storage] = writers.get(buffer.storage, 0) + 1

    live = set(program.given)
    # Empty buffers have no launch, but may be returned or passed on.
    made = {buffer.storage for work in works for buffer in work.writes if not buffer.previous}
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
            reuses: dict[Buffer, Buffer] = {}
            nests = (work.beyond if isinstance(work, Choice) else work).nests
            for new, old in _overwritable(nests[0], set(dying) - shared) if len(nests) == 1 else ():
                if new not in reuses and old not in reuses.values() and writers[new] == 1:
                    reuses[new] = old
            allocate(work.writes, reuses)
            steps.append(_in_place(work, bool(reuses)))
        if freed := tuple(buffer for buffer in dying if buffer not in program.constant_buffers):
            steps.append(Free(freed))
    allocate([view.buffer for view in views_in(program.outputs)], {})
    return tuple(steps)
