"""Lets a reduction over many rows, such as a product with one vector, take in the small loops on either side of it.

Each would take longer to launch than to run. The loop before it is then repeated by every program.
"""

from collections.abc import Sequence
from dataclasses import replace

from fusegen.errors import blame
from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr, rewrite
from fusegen.ir.index import Axis, index_of, volume
from fusegen.ir.program import Loop, Operation
from fusegen.scheduler.cost.counts import arguments, traffic
from fusegen.scheduler.cost.model import least_microseconds
from fusegen.scheduler.fusion.vertical import MAX_NODES
from fusegen.scheduler.loops.normal_form import normalize
from fusegen.scheduler.plans import Context, Schedule
from fusegen.scheduler.products.merges import covers, joined, stored_values
from fusegen.scheduler.products.placement import Order
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.nests import estimate_loop


def _reduces_rows(operation: Operation) -> bool:
    if type(operation) is not Loop or len(operation.inner) != 1 or type(operation.inner[0].extent) is not int:
        return False
    combining = [node for node in operation.nodes if node.op in ("reduce", "scan")]
    return all(node.op == "reduce" and node.combined_axes == set(operation.inner) for node in combining)


class _Merger:
    def __init__(self, schedule: Schedule, context: Context) -> None:
        self.program, self.hints, self.context = schedule.program, schedule.program.hints, context
        self.order = Order(self.program.operations)

    def _is_small(self, loop: Loop) -> bool:
        gpu = self.context.target_of(loop.device)
        return isinstance(gpu, Gpu) and least_microseconds(traffic(loop, self.hints), gpu) < 1.5 * least_microseconds(
            0, gpu
        )

    def _readers(self, loop: Loop) -> list[Operation]:
        """Of all that the loop writes. There are none if anything else needs that too."""

        def is_private(buffer: Buffer) -> bool:
            is_alone = self.order.writers[buffer] == [loop] and not self.order.later_versions[buffer]
            return is_alone and not (self.program.is_visible(buffer) or buffer.previous)

        if not all(map(is_private, loop.writes)) or loop.is_unrolled or any(store.mask for store in loop.stores):
            return []
        return list(dict.fromkeys(reader for buffer in loop.writes for reader in self.order.readers[buffer]))

    def _replace_if_faster(self, writer: Loop, merged: dict[Loop, Loop]) -> None:
        gpu, limit = self.context.target_of(writer.device), self.context.options.max_kernel_args
        assert isinstance(gpu, Gpu)
        for reader, loop in merged.items():
            is_large = len(loop.nodes) > MAX_NODES or len(arguments(loop)) > limit
            # Other programs may still need what it overwrites.
            overwrites = not {b.storage for own in writer.reads for b in (own, *own.aliases)}.isdisjoint(
                buffer.storage for buffer in loop.writes
            )
            is_stale = not set(writer.writes).isdisjoint(b for own in loop.reads for b in (own, *own.aliases))
            if is_large or overwrites or is_stale or loop.device != writer.device:
                return
            if self.order.place([reader], loop) != self.order.rank[reader]:
                return
        before, after = (
            sum(estimate_loop(n, self.hints, gpu) for n in each) for each in ([writer, *merged], merged.values())
        )
        if after < before + gpu.overlapped_cycles / gpu.cycles_per_microsecond:  # too short a kernel hides no launch
            ranks = {loop: self.order.rank[reader] for reader, loop in merged.items()}
            for old in (writer, *merged):
                self.order.remove(old)
            for loop, rank in ranks.items():
                self.order.add(loop, rank)

    def take_in_reader(self, writer: Loop) -> None:
        """One that needs several rows' results at each point, as a rotary embedding does."""
        readers = self._readers(writer) if writer.outer and len(writer.stores) == 1 else []
        if len(readers) != 1 or type(reader := readers[0]) is not Loop or reader.inner or not self._is_small(reader):
            return
        (result,), (old,) = writer.stores, writer.inner
        loads = [load for load in reader.loads if load.buffer is result.buffer]
        is_plain = all(load.axes == set(reader.axes) and not (load.mask or load.indices[0].values) for load in loads)
        if old in result.axes or not (loads and is_plain and covers(loads, self.hints)):
            return
        inner = Axis(max(axis.id for axis in (*reader.axes, *writer.axes)) + 1, old.extent)
        if values := stored_values(rewrite([result], axes={old: index_of(inner)})[0], loads, self.hints):
            loop = joined([writer, reader], replace(reader, inner=(inner,)), rewrite(reader.stores, known=values))
            self._replace_if_faster(writer, {reader: normalize(loop, self.hints)})

    def repeat_in_readers(self, writer: Loop) -> None:
        """A loop over one row, such as a norm of one token."""
        readers = self._readers(writer) if volume(writer.outer) == 1 and self._is_small(writer) else []
        merged = {reader: _with_row(writer, reader) for reader in readers if type(reader) is Loop and reader.outer}
        if readers and len(merged) == len(readers) and all(merged.values()):
            self._replace_if_faster(writer, {reader: loop for reader, loop in merged.items() if loop})


def _with_row(writer: Loop, reader: Loop) -> Loop | None:
    if not _reduces_rows(reader) or reader.inner[0].extent != writer.inner[0].extent:
        return None
    moved = {writer.inner[0]: index_of(reader.inner[0])}
    stores: Sequence[Expr] = rewrite(writer.stores, axes=moved)
    stored = {(store.buffer, store.indices[0]): store.args[0] for store in stores}
    values = {n: stored[key] for n in reader.loads if (key := (n.buffer, n.indices[0])) in stored}
    return joined([writer, reader], reader, rewrite(reader.stores, known=values))


def take_in_neighbours(schedule: Schedule, context: Context) -> Schedule:
    if not any(map(_reduces_rows, schedule.program.operations)):
        return schedule
    merger = _Merger(schedule, context)
    for visit in (merger.take_in_reader, merger.repeat_in_readers):
        for loop in merger.order.operations():
            if isinstance(loop, Loop) and loop in merger.order.rank and _reduces_rows(loop):
                with blame("fusion", loop.origins):
                    visit(loop)
    return schedule.with_operations(merger.order.operations())
