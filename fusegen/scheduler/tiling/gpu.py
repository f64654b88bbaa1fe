"""Tiling for GPUs: takes the cost model's first candidate, and makes it hold for every size that a call may have."""

from collections.abc import Sequence
from dataclasses import replace

from fusegen.ir.expr import divisors_of
from fusegen.ir.sizes import (
    Hints,
    Size,
    ceil_quotient,
    clamp,
    if_at_most,
    known_factor,
    larger,
    next_power_of_2,
    quotient,
    split_size,
)
from fusegen.scheduler.cost.counts import least_microseconds
from fusegen.scheduler.plans import Candidate, Nest, Part, Tiling
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.proposals import peel_of
from fusegen.scheduler.tiling.ranking import ranked, span_step
from fusegen.scheduler.tiling.rows import held_limit, narrowest_row_block, row_shape

USUAL_ELEMENTS = 16  # of a thread
ROOMY = 0.75  # of a processor's threads: with no more, each may have over 32 registers


def part_of(nest: Nest, tiling: Tiling, hints: Hints, gpu: Gpu, candidates: Sequence[Candidate] = ()) -> Part:
    part = Part(nest, tiling, peel_of(nest, hints, gpu) if tiling.is_peeled else None, candidates=tuple(candidates))
    runs = ((axis, run) for axis in (nest.rows, nest.cols) for run in divisors_of(nest.nodes, axis))
    odd = (axis for axis, run in runs if type(run) is not int and (hints(run) % 2 or split_size(run)[2] % 2))
    part = replace(part, ragged=frozenset(odd))
    if type(part.programs) is not int or not tiling.is_looped or nest.multiplies:
        return part
    each = -(-part.programs // gpu.processors)
    is_roomy = each * tiling.warps * gpu.warp_size <= ROOMY * gpu.max_threads and each <= gpu.max_programs
    return replace(part, resident=each * is_roomy)


def _filling_its_warps(nest: Nest, tiling: Tiling, gpu: Gpu) -> Tiling:
    """A tile that was cut down to a small example grows back along a dynamic axis, which may be long next time."""
    growth = max(2 * tiling.warps * gpu.warp_size // (tiling.row_block * tiling.col_block), 1)
    if type(nest.rows.extent) is not int:
        return tiling._replace(row_block=tiling.row_block * growth)
    return tiling if type(nest.cols.extent) is int else tiling._replace(col_block=tiling.col_block * growth)


def _as_ranked(nest: Nest, hints: Hints, gpu: Gpu) -> Part:
    """With the tiling for which it was generated or split. The members of a table may have had several spans."""
    best = nest.candidates[0].tiling
    others = [c for c in nest.candidates if bool(c.tiling.span) == bool(best.span)]
    if nest.col_span is not None:  # a block must not reach into the next program's columns
        factor = known_factor(nest.col_span)
        best = best._replace(col_block=min(best.col_block, factor & -factor))
        others = [c for c in others if factor % c.tiling.col_block == 0]
    elif nest.multiplies and best.span:
        others = [c for c in others if span_step(nest, best) % span_step(nest, c.tiling) == 0]
    return part_of(nest, best, hints, gpu, others)


def tile(nest: Nest, hints: Hints, gpu: Gpu, other_elements: int = 0, warps: Size = 0) -> Part:
    """A plan that is right for every size.

    `other_elements` is the size of the nests that may share its launch, which they can if it takes their `warps`.
    """
    is_fixed, (rows, cols, *_) = type(nest.cols.extent) is int, row_shape(nest, hints)
    if nest.multiplies or nest.col_span is not None or (nest.row_span is not None and is_fixed):
        return _as_ranked(nest, hints, gpu)
    copies, settings = next_power_of_2(other_elements // (rows * cols)), {} if nest.column_sums else {"span": 0}
    settings |= {"is_looped": True} if nest.combines and not is_fixed and not nest.sorts else {}
    candidates = ranked(nest, hints, gpu, copies, **settings)
    sharing = ranked(nest, hints, gpu, copies, **settings, warps=warps) if warps else []
    if warps and not sharing and rows * cols <= warps * gpu.warp_size * gpu.vector_bytes:  # some warps then idle
        sharing = [Candidate(candidates[0].microseconds, candidates[0].tiling._replace(warps=warps))]
    if sharing and sharing[0].microseconds - candidates[0].microseconds < copies * least_microseconds(0, gpu):
        candidates = sharing
    tiling = candidates[0].tiling
    return part_of(nest, tiling if nest.combines else _filling_its_warps(nest, tiling, gpu), hints, gpu, candidates)


def at_any_length(looped: Part, hints: Hints, gpu: Gpu) -> tuple[Part, int, Part] | None:
    """For a dynamic length: a held plan whose blocks each call picks, the longest row for it, and a looped plan.

    The one that the example does not suit has no timing to go by, and takes a tile of the usual size.
    """
    nest, shape = looped.nest, row_shape(looped.nest, hints)
    limit, least = held_limit(shape, gpu), narrowest_row_block(shape, gpu)
    if nest.recurs or (shape.cols > limit and shape.passes == 1 and not shape.column_sums):
        return None
    warps, is_peeled = min(2 * gpu.schedulers, gpu.max_warps), bool(peel_of(nest, hints, gpu))
    usual = Tiling(least, max(warps * gpu.warp_size * USUAL_ELEMENTS // least, 2), warps, is_peeled=is_peeled)
    settings = {} if shape.along else {"segments": 1}  # with unknown strides, each element's address takes registers
    candidates = ranked(nest, hints, gpu, is_looped=False, **settings) if shape.cols <= limit else []
    if candidates and looped.candidates[0].microseconds < candidates[0].microseconds:
        limit = max(next_power_of_2(shape.cols) // 2, 2)
    if shape.cols <= limit:
        looped = part_of(nest, usual._replace(is_looped=True), hints, gpu)
    # The tile and the elements of a thread stay as the length changes.
    part = part_of(nest, best := candidates[0].tiling if candidates else usual, hints, gpu, candidates)
    elements, width = best.row_block * best.col_block, part.peel.width if part.peel else 1
    length = quotient(nest.cols.extent, width) * width if part.peel else nest.cols.extent
    col_block = larger(next_power_of_2(ceil_quotient(length, best.segments)), 2)
    most = max(next_power_of_2(shape.rows // gpu.processors), best.row_block)
    is_one_row = nest.rows.extent == 1 or (part.peel and best.row_block == 1)  # a block of rows widens the edges' tile
    row_block = 1 if is_one_row else clamp(quotient(elements, col_block), least, most)
    per_warp = max(elements // best.warps, gpu.warp_size * gpu.vector_bytes // next_power_of_2(best.segments))
    warps = clamp(quotient(row_block * col_block, per_warp), 1, gpu.max_warps)
    room = gpu.shared_bytes // (best.stages * best.segments * max(sum(load.dtype.itemsize for load in nest.loads), 1))
    stages = if_at_most(row_block * col_block, room, best.stages, 1) if best.stages > 1 else 1
    return part.resized(row_block=row_block, col_block=col_block, warps=warps, stages=stages), limit, looped
