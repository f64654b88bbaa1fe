"""Rematerialisation: drops a stored value if its readers can recompute it from memory that they mostly load anyway."""

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr, divisions_in, substitute, walk
from fusegen.ir.index import MAX_DIVISIONS, Axis, Index
from fusegen.ir.program import Loop, Operation
from fusegen.ir.sizes import Hints, canon
from fusegen.scheduler.cost.counts import access_bytes, arguments, instructions, loaded_bytes
from fusegen.scheduler.loops.dependencies import drop_dead_code, in_order, users_of
from fusegen.scheduler.plans import Context, Schedule

MAX_INSTRUCTIONS = 48


def coords_at(store: Expr, offset: Index, hints: Hints) -> dict[Axis, Index] | None:
    """The point of its loop at which a store that fills a dense buffer writes the given offset."""
    place, coords, stride = store.indices[0], {}, 1
    for axis, step in sorted(place.terms, key=lambda term: hints(term[1])):
        if not isinstance(axis, Axis) or step != stride:
            return None
        stride = canon(step * axis.extent)
        coords[axis] = offset // step if stride == store.buffer.span else offset // step % axis.extent
    return coords if stride == store.buffer.span and place.const == 0 else None


def _recomputed(store: Expr, reader: Loop, hints: Hints) -> Loop | None:
    values: dict[Expr, Expr] = {}
    for load in reader.loads:
        if load.buffer is store.buffer:
            coords = coords_at(store, load.indices[0], hints)
            if coords is None or load.mask or len(load.axes) < len(reader.axes) or values:
                return None
            values[load] = substitute(store.args[0], coords)
    return reader.rewritten(values.get)


def recompute(schedule: Schedule, context: Context) -> Schedule:
    program, hints, max_arguments = schedule.program, schedule.program.hints, context.options.max_kernel_args
    writers, readers = users_of(program.operations)
    overwritten = {buffer.previous for operation in program.operations for buffer in operation.writes}
    current: dict[Operation, Operation] = {operation: operation for operation in program.operations}

    def is_free_to_drop(buffer: Buffer) -> bool:
        is_private = not (program.is_visible(buffer) or buffer.previous or buffer in overwritten)
        return is_private and len(writers[buffer]) == 1 and all(type(r) is Loop for r in readers[buffer])

    for operation in program.operations:
        writer = current[operation]
        if type(writer) is not Loop:
            continue
        for store in writer.stores:
            if not is_free_to_drop(store.buffer) or not readers[store.buffer]:
                continue
            nodes = walk(store.args)
            sources = [node.buffer for node in nodes if node.op == "load"]
            if instructions(nodes) > MAX_INSTRUCTIONS or any(node.op in ("reduce", "scan") for node in nodes):
                continue
            if divisions_in(nodes) > MAX_DIVISIONS:
                continue
            if any(b in overwritten or b.aliases or b.device != writer.device for b in sources):  # type: ignore[union-attr]
                continue
            old: list[Loop] = [current[reader] for reader in readers[store.buffer]]  # type: ignore[misc]
            new = [
                loop for reader in old if reader.device == writer.device and (loop := _recomputed(store, reader, hints))
            ]  # type: ignore[union-attr]
            if len(new) < len(old) or any(len(arguments(loop)) > max_arguments for loop in new):
                continue
            extra = sum(loaded_bytes(n.loads, hints) - loaded_bytes(o.loads, hints) for n, o in zip(new, old))
            if extra < 0.75 * access_bytes(store, hints):
                for reader, loop in zip(readers[store.buffer], new):
                    current[reader] = loop
                    for source in sources:
                        readers[source] += [reader] * (reader not in readers[source])
    if all(new is old for old, new in current.items()):
        return schedule
    return drop_dead_code(schedule.with_operations(in_order(list(current.values()))), context)
