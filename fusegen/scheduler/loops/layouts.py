"""Gives each intermediate buffer the dimension order of its largest input, unless a call or the caller sees it."""

from collections import defaultdict
from dataclasses import replace

from fusegen.ir.buffers import Buffer, axes_of, coords_of
from fusegen.ir.expr import Expr, read, store
from fusegen.ir.index import Index
from fusegen.ir.program import Call, Loop, Operation
from fusegen.ir.sizes import Hints, Size, contiguous_strides
from fusegen.scheduler.cost.counts import access_bytes
from fusegen.scheduler.plans import Context, Schedule


def _natural_strides(loop: Loop, hints: Hints) -> tuple[Size, ...]:
    buffer = loop.writes[0]
    whole = [x for x in loop.loads if x.op == "read" and len(x.axes) == len(loop.axes) and not x.mask]
    if not whole or len(loop.axes) < 2:
        return buffer.strides
    largest = max(whole, key=lambda load: access_bytes(load, hints))
    offset = largest.buffer.offset(largest.indices)
    if not offset.is_affine:
        return buffer.strides
    axes = axes_of(buffer.shape)
    order = sorted(range(len(axes)), key=lambda dim: -abs(hints(offset.coefficient(axes[dim]))))
    strides = dict(zip(order, contiguous_strides(buffer.shape[dim] for dim in order), strict=True))
    return tuple(strides[dim] if extent != 1 else buffer.strides[dim] for dim, extent in enumerate(buffer.shape))


def choose_layouts(schedule: Schedule, _: Context) -> Schedule:
    program = schedule.program
    pinned: set[Buffer | None] = set(program.returned)
    reshapes = defaultdict[Buffer, list[tuple[Index, ...]]](list)
    for operation in program.operations:
        pinned.update(buffer.previous for buffer in operation.writes)
        if isinstance(operation, Call) or operation.writes_back:
            pinned.update(operation.reads)
        else:
            pinned.update(x.buffer for x in operation.loads if x.op == "load")
            for reshaped in (x for x in operation.loads if any(index.divisions for index in x.indices)):
                reshapes[reshaped.buffer].append(reshaped.indices)
    moved: dict[Buffer, Buffer] = {}

    def redirect(node: Expr) -> Expr | None:
        return read(moved[node.buffer], node.indices, node.mask) if node.op == "read" and node.buffer in moved else None

    operations: list[Operation] = []
    for operation in program.operations:
        if isinstance(operation, Loop):
            operation = operation if moved.keys().isdisjoint(operation.reads) else operation.rewritten(redirect)
            old = operation.writes[0]
            is_free = operation.inlinable and old not in pinned
            new = replace(old, strides=_natural_strides(operation, program.hints)) if is_free else old
            # A reshape must stay as free as it is in eager's layout.
            if new.strides != old.strides and all(
                new.offset(at).divisions <= old.offset(at).divisions for at in reshapes[old]
            ):
                moved[old], value = new, operation.stores[0].args[0]
                operation = replace(operation, stores=(store(new, new.offset(coords_of(new.shape)), value),))
        operations.append(operation)
    return schedule.with_operations(operations)
