"""Each program asks the cache for a later one's input, so that memory stays busy while few programs are resident."""

from collections.abc import Iterator

from fusegen.ir.buffers import Buffer
from fusegen.ir.expr import Expr
from fusegen.ir.index import Axis
from fusegen.ir.kernel.statements import Prefetch
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.accesses import offset_at
from fusegen.scheduler.plans import Nest, Part
from fusegen.scheduler.target import VECTOR_BYTES

AHEAD_BYTES = 5 * 2**20  # of all inputs together. From twice that on, Hopper's cache drops lines before their use
NEAR_BYTES = 2 * 2**20  # how far a program's loads may lie from its share of their buffer


def _sweeps(load: Expr, rows: Axis, cols: Axis) -> bool:
    span, itemsize, points, hints = load.buffer.span, load.dtype.itemsize, rows.extent * cols.extent, Hints({})
    if type(span) is not int or span * itemsize < 3 * AHEAD_BYTES or 16 * points < span:
        return False
    samples = (points * n // 17 for n in (2, 7, 12, 16))
    offsets = {n: offset_at(load.indices[0], {rows: n // cols.extent, cols: n % cols.extent}, hints) for n in samples}
    return all(abs(offset - span * n // points) * itemsize < NEAR_BYTES for n, offset in offsets.items())


def swept_bytes(nest: Nest) -> dict[Buffer, int]:
    """The large inputs that the nest goes through from start to end, row by row."""
    loads = {load.buffer.storage: load for load in nest.loads if type(nest.rows.extent * nest.cols.extent) is int}
    return {b: b.span * b.dtype.itemsize for b, load in loads.items() if _sweeps(load, nest.rows, nest.cols)}


def prefetches(part: Part) -> Iterator[Prefetch]:
    for buffer, size in (sizes := swept_bytes(part.nest)).items():
        start = AHEAD_BYTES * size // sum(sizes.values())
        share = -(-size // (part.programs * VECTOR_BYTES)) * VECTOR_BYTES
        yield Prefetch(buffer, start, share, (size - start) // share)
