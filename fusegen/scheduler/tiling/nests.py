"""Flattens each loop's axes into rows and columns, by the axes along which its accesses are contiguous."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusegen.ir.expr import rewrite
from fusegen.ir.index import Axis, Index, flatten, index_of, unflatten, volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.counts import access_bytes, least_microseconds, traffic
from fusegen.scheduler.loops.factoring import factored
from fusegen.scheduler.loops.normal_form import normalize, unit_stride_votes
from fusegen.scheduler.loops.repeats import separated, with_lookups
from fusegen.scheduler.plans import BATCH, COL, ROW, Context, Layout, Nest, Schedule
from fusegen.scheduler.structure import pattern_of
from fusegen.scheduler.target import Cpu, Gpu, Target
from fusegen.scheduler.tiling.ranking import ranked
from fusegen.scheduler.weights.packing import unpacking_loads, unpacks

MINORITY = 8  # a second direction gets a tile axis if it has more than this fraction of the first one's bytes
MODEL_ERROR = 1.1  # a nest keeps its usual arrangement unless another is predicted to be so many times faster
NEAR_PEAK = 1.12  # times the least for its bytes: no kernel is predicted to take less
LEAST_TILES = 4  # of a CPU's work, to repay the launch that fills lookup tables
LONG_CPU_ROW = 128  # elements; in a shorter one, the masked vector at the end costs too much


class Arrangement(NamedTuple):
    """Of a pointwise loop on a GPU. Every loop may take any, so a choice costs only time."""

    rows: tuple[Axis, ...] | None = None  # None for the usual nest
    has_scalar_lanes: bool = False


def _last(axes: Sequence[Axis], chosen: Axis | None) -> list[Axis]:
    return sorted(axes, key=lambda axis: axis == chosen)


def nest_of(
    loop: Loop, row_axes: Sequence[Axis], col_axes: Sequence[Axis], layout: Layout, batch_axes: Sequence[Axis] = ()
) -> Nest:
    rows, cols, batch = Axis(ROW, volume(row_axes)), Axis(COL, volume(col_axes)), Axis(BATCH, volume(batch_axes))
    moved: dict[Axis, Index] = {}
    for whole, axes in ((rows, row_axes), (cols, col_axes), (batch, batch_axes)):
        moved.update(zip(axes, unflatten(index_of(whole), [axis.extent for axis in axes]), strict=True))
    unchanged = all(index == index_of(axis) for axis, index in moved.items())
    stores = loop.stores if unchanged else rewrite(loop.stores, axes=moved)
    outer, inner = ((rows,), (cols,)) if loop.inner else ((rows, cols), ())
    place = loop.origins, loop.position, loop.fences
    return Nest(outer, inner, stores, *place, rows=rows, cols=cols, layout=layout, batch=batch)


def _by_votes(loop: Loop, hints: Hints) -> list[tuple[Axis, int]]:
    return sorted(unit_stride_votes(loop, hints).items(), key=lambda item: (-item[1], item[0].id))


def _fastest_last(loop: Loop, hints: Hints) -> list[Axis]:
    return _last(loop.axes, _by_votes(loop, hints)[0][0])


def usual_nest(loop: Loop, hints: Hints) -> Nest:
    """The columns of a pointwise loop are the one axis along which most bytes are contiguous."""
    if len(loop.axes) <= 1 and not loop.inner:
        return nest_of(loop, (), loop.axes, Layout.FLAT)
    (fastest, most), *others = _by_votes(loop, hints)
    if loop.inner:
        layout = Layout.ALONG if (fastest in loop.inner or loop.sorts) and not loop.recurs else Layout.ACROSS
        return nest_of(loop, _last(loop.outer, fastest), _last(loop.inner, fastest), layout)
    (*rows, cols), (second, votes) = _last(loop.axes, fastest), others[0]
    offsets = (access.indices[0] for access in (*loop.loads, *loop.stores))
    if votes * MINORITY > most and any(fastest in at.axes and at.coefficient(second) in (1, -1) for at in offsets):
        return nest_of(loop, _last(rows, second), [cols], Layout.TRANSPOSED)
    return nest_of(loop, rows, [cols], Layout.ROWS)


def _is_aligned(nest: Nest, hints: Hints, target: Target) -> bool:
    return hints(nest.cols.extent) % (target.vector_bytes // min(store.dtype.itemsize for store in nest.stores)) == 0


def _walks_flat(loop: Loop, order: Sequence[Axis], hints: Hints) -> bool:
    """Whether the large accesses are contiguous over the flattened loop, and no load depends on the row alone."""
    flat = flatten(order)
    accesses = (*loop.loads, *loop.stores)
    largest = max(access_bytes(access, hints) for access in accesses)
    large = (access for access in accesses if access_bytes(access, hints) * MINORITY > largest)
    per_row = any(load.axes and order[-1] not in load.axes for load in loop.loads)
    return not per_row and all(access.indices[0].terms == flat.terms for access in large)


def _for_atomics(nest: Nest, gpu: Gpu) -> Nest:
    """If a thread took more columns than fit in one atomic, each of its atomics would cover only part of a sector."""
    widest = max((store.dtype.itemsize for store in nest.merges), default=0)
    is_widened = any(load.dtype.itemsize < widest for load in nest.loads)
    return replace(nest, vector_limit=gpu.vector_bytes // widest) if is_widened else nest


def _for_unpacking(nest: Nest, gpu: Gpu) -> Nest:
    """A thread takes the weights for one vector of the other operand, so that the two have the same layout."""
    zipped, looked_up, _ = unpacking_loads(nest, nest.cols)
    loads = [load for load in nest.loads if nest.cols in load.axes and load not in looked_up]
    widest = max((load.dtype.itemsize * len(zipped.get(load, [load])) for load in loads), default=1)
    return replace(nest, vector_limit=max(gpu.vector_bytes // widest, 1)) if nest.layout is Layout.ALONG else nest


def _with_scalar_lanes(nest: Nest) -> list[Nest]:
    """Where vectors set a warp's lanes apart, each strided or gathered load touches more lines."""
    offsets = (load.indices[0] for load in nest.loads if load.axes >= nest.stores[0].axes | {nest.cols})
    is_strided = not all(offset.is_contiguous_along(nest.cols) for offset in offsets)
    return [nest, replace(nest, vector_limit=1)] if is_strided and nest.layout is not Layout.TRANSPOSED else [nest]


def _predicted(nest: Nest, hints: Hints, gpu: Gpu) -> float:
    return ranked(nest, hints, gpu)[0].microseconds


def _is_near_peak(nest: Nest, hints: Hints, gpu: Gpu) -> bool:
    return _predicted(nest, hints, gpu) < MODEL_ERROR * NEAR_PEAK * least_microseconds(traffic(nest, hints), gpu)


def _arranged(loop: Loop, rows: tuple[Axis, ...] | None, hints: Hints, gpu: Gpu) -> list[Nest]:
    """With vectors, and with scalar lanes where those may be faster."""
    if rows is None:
        return _with_scalar_lanes(_for_atomics(usual_nest(loop, hints), gpu))
    cols = [axis for axis in _fastest_last(loop, hints) if axis not in rows]
    return _with_scalar_lanes(_for_atomics(nest_of(loop, rows, cols, Layout.ROWS if rows else Layout.FLAT), gpu))


def _best_arrangement(loop: Loop, hints: Hints, gpu: Gpu) -> Arrangement:
    """Other axes may join the columns. That lengthens odd rows, and a tile's rows share what only the columns need."""
    first, *others = usual = _arranged(loop, None, hints, gpu)
    order, is_aligned = _fastest_last(loop, hints) if loop.axes else [], _is_aligned(first, hints, gpu)
    row_axes: list[tuple[Axis, ...]] = [()] * (len(order) > 2 or (len(order) == 2 and not is_aligned))
    if row_axes and not first.merges:  # the model does not see which atomics collide
        row_axes += [*(tuple(order[:count]) for count in range(1, len(order) - 1)), *((axis,) for axis in order[1:-1])]
    if not (others or row_axes) or (is_aligned and _is_near_peak(first, hints, gpu)):
        return Arrangement()
    ways = {None: usual} | {rows: _arranged(loop, rows, hints, gpu) for rows in row_axes}
    nests = {Arrangement(rows, bool(n)): nest for rows, each in ways.items() for n, nest in enumerate(each)}
    trust = MODEL_ERROR if is_aligned else 1
    return min(nests, key=lambda way: _predicted(nests[way], hints, gpu) * (1 if nests[way] is first else trust))


def _in_steps(loop: Loop, whole: Nest, name: str, hints: Hints, gpu: Gpu) -> list[Nest]:
    """The whole loop's nest, or those of two loops that do its work clearly faster."""
    ways = [loops for divide in (separated, factored) if (loops := divide(loop, name, hints))]
    if not ways or _is_near_peak(whole, hints, gpu):
        return [whole]
    apart = ([_fastest(normalize(step, hints), hints, gpu) for step in loops] for loops in ways)
    return min(
        [whole], *apart, key=lambda nests: sum(_predicted(n, hints, gpu) for n in nests) * MODEL_ERROR ** len(nests)
    )


def estimate_loop(loop: Loop, hints: Hints, gpu: Gpu) -> float:
    """Microseconds, for a loop in normal form."""
    nests = (
        _in_steps(loop, _fastest(loop, hints, gpu), "_step", hints, gpu) if loop.inner else [usual_nest(loop, hints)]
    )
    return sum(_predicted(nest, hints, gpu) for nest in nests)


def _fastest(loop: Loop, hints: Hints, gpu: Gpu, winners: dict[Hashable, Arrangement] | None = None) -> Nest:
    """`winners` keeps the choices made so far, so that the many slices of one tensor are compared only once."""
    if loop.inner:
        usual = usual_nest(loop, hints)
        return _for_unpacking(usual, gpu) if unpacks(usual) else _for_atomics(usual, gpu)
    winners = {} if winners is None else winners
    if (key := pattern_of(loop)) not in winners:
        winners[key] = _best_arrangement(loop, hints, gpu)
    rows, has_scalar_lanes = winners[key]
    return _arranged(loop, rows, hints, gpu)[-1 if has_scalar_lanes else 0]


def _for_cpu(loop: Loop, hints: Hints, cpu: Target) -> Nest:
    usual = usual_nest(loop, hints)
    if usual.layout is not Layout.ROWS or _is_aligned(usual, hints, cpu):
        return usual
    order = _fastest_last(loop, hints)
    is_long = hints(usual.cols.extent) >= LONG_CPU_ROW
    return usual if is_long and not _walks_flat(loop, order, hints) else nest_of(loop, (), order, Layout.FLAT)


def _nests_of(loop: Loop, name: str, hints: Hints, target: Target, winners: dict[Hashable, Arrangement]) -> list[Nest]:
    if isinstance(target, Cpu):
        is_large = hints(volume(loop.axes)) >= LEAST_TILES * target.tile
        return [_for_cpu(each, hints, target) for each in (with_lookups(loop, name, hints) if is_large else [loop])]
    assert isinstance(target, Gpu)
    return _in_steps(loop, _fastest(loop, hints, target, winners), name, hints, target)


def arrange_nests(schedule: Schedule, context: Context) -> Schedule:
    hints, numbers = schedule.program.hints, {op: n for n, op in enumerate(schedule.program.operations)}
    winners: dict[Hashable, Arrangement] = {}  # of this graph alone, whose source must not depend on earlier ones

    def nests_of(loop: Loop) -> list[Nest]:
        return _nests_of(loop, f"_repeated_{numbers[loop]}", hints, context.target_of(loop.device), winners)

    return schedule.with_each_loop("tiling", nests_of)
