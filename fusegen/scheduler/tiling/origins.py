"""Divides the ops of a split nest between its steps, so that each kernel is named after what it computes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from fusegen.ir.program import Loop, Operation, Origin, Program

Step = TypeVar("Step", bound=Loop)
Makers = dict[str, list[Operation]]


def makers_of(program: Program) -> Makers:
    """By the name of a buffer: what wrote it before anything was fused."""
    makers: Makers = {}
    for operation in program.lowered:
        for buffer in operation.writes:
            makers.setdefault(buffer.name, []).append(operation)
    return makers


def _combines(operation: Operation) -> bool:
    return not isinstance(operation, Loop) or bool(operation.inner or operation.dots)


def _behind(ends: Iterable[Operation], own: set[Origin], makers: Makers, stops: bool = False) -> set[Operation]:
    """The nest's own operations that lead to these. With `stops`, only back to the nearest reductions."""
    found, pending = set[Operation](), list(ends)
    while pending:
        if (operation := pending.pop()) not in found and not own.isdisjoint(operation.origins):
            found.add(operation)
            if not (stops and _combines(operation)):
                pending += [maker for buffer in operation.reads for maker in makers.get(buffer.name, ())]
    return found


def with_own_origins(steps: Sequence[Step], makers: Makers) -> list[Step]:
    """The first step computes what leads to the reductions, and the last what follows from them."""
    if len(steps) == 1:
        return list(steps)
    first, *middle, last = steps
    own = set(first.origins)
    early, late = ([m for buffer in step.writes for m in makers.get(buffer.name, ())] for step in (first, last))
    finishing = _behind(late, own, makers, stops=not middle)  # a scan's last step works out its input again
    if not (combining := set(filter(_combines, finishing))):  # a reduction that the scheduler itself has made
        return list(steps)
    starting, combined, finished = (
        {origin for operation in operations for origin in operation.origins}
        for operations in (_behind([*early, *combining], own, makers), combining, finishing)
    )
    shares = [starting | (own - finished), *[combined] * len(middle), finished]
    return [replace(step, origins=tuple(o for o in step.origins if o in share)) for step, share in zip(steps, shares)]
