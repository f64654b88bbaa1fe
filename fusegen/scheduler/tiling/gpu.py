"""Tiling for GPUs: takes the cost model's first candidate, and makes it hold for every size that a call may have."""

from collections.abc import Sequence
from dataclasses import replace

from fusegen.ir.combiners import COMBINERS, PRIMITIVE
from fusegen.ir.expr import Expr, combine, value_of
from fusegen.ir.index import Index, index_of
from fusegen.ir.sizes import Hints, clamp, if_at_most, known_factor, larger, next_power_of_2, quotient
from fusegen.scheduler.cost.counts import access_bytes
from fusegen.scheduler.cost.profile import COLS, ROWS, Profile, profile_of
from fusegen.scheduler.plans import Candidate, Held, Layout, Nest, Part, Peel, Tiling
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.candidates import held_limit, narrowest_row_block, ranked
from fusegen.scheduler.weights.packing import unpacks


def peel_of(nest: Nest, hints: Hints, gpu: Gpu) -> Peel | None:
    """How to peel the rows' edges, if an unaligned width or start would keep the largest access from vectorising."""
    runs = [a for a in (*nest.stores, *nest.loads) if a.indices[0].coefficient(nest.cols) == 1 and not a.mask]
    if not runs or nest.layout in (Layout.ACROSS, Layout.TRANSPOSED) or nest.row_span or nest.has("scan"):
        return None
    if nest.vector_limit == 1 or unpacks(nest):
        return None
    widest = max(runs, key=lambda access: access_bytes(access, hints) / access.dtype.itemsize)
    start: Index = widest.indices[0] - index_of(nest.cols)
    width = gpu.vector_bytes // min(a.dtype.itemsize for a in runs if a.indices == widest.indices)
    sizes = (nest.cols.extent, start.const, *(step for _, step in start.terms))
    if all(hints(size) % width == 0 for size in sizes) or nest.cols in start.axes or start.values:
        return None
    return Peel(start, width) if hints(nest.cols.extent) >= 2 * width and not nest.exact_chunks else None


def _in_primitives(nest: Nest) -> Nest:
    """Expands compound reductions into sums and maxima. On a held row, the extra passes load nothing."""

    def fold(combiner: str, element: Expr) -> Expr:
        if combiner == "sum" and element.is_const(1):
            return value_of(nest.cols.extent).to(element.dtype)
        return combine("reduce", combiner, [element], [nest.cols])[0]

    def expand(node: Expr) -> Expr | None:
        whole = node.args[0] if node.op == "pick" else None
        if whole is None or whole.op != "reduce" or whole.data in PRIMITIVE:
            return None
        return COMBINERS[whole.data].collapse(whole.args, fold)[node.data]

    return nest.rewritten(expand)  # type: ignore[return-value]


def part_of(nest: Nest, tiling: Tiling, peel: Peel | None, candidates: Sequence[Candidate] = ()) -> Part:
    kind, row_block, col_block, warps, stages, is_peeled, _, multiply = tiling
    return Part(
        _in_primitives(nest) if isinstance(kind, Held) else nest,
        *(row_block, col_block, warps, kind, peel if is_peeled else None, stages),
        unexpanded=nest,
        candidates=tuple(candidates),
        multiply=multiply,
    )


def profile_on(gpu: Gpu, nest: Nest, hints: Hints, company: int = 0) -> Profile:
    """`company` counts the elements of all that is launched with the nest."""
    copies = next_power_of_2(company // max(hints(nest.rows.extent) * hints(nest.cols.extent), 1))
    return profile_of(nest, hints, peel_of(nest, hints, gpu), copies)


def _filling_its_warps(nest: Nest, tiling: Tiling, gpu: Gpu) -> Tiling:
    """A tile that was cut down to a small example grows back along a dynamic axis, which may be long next time."""
    growth = max(2 * tiling.warps * gpu.warp_size // (tiling.row_block * tiling.col_block), 1)
    if type(nest.rows.extent) is not int:
        return tiling._replace(row_block=tiling.row_block * growth)
    return tiling if type(nest.cols.extent) is int else tiling._replace(col_block=tiling.col_block * growth)


def _as_it_was_split(nest: Nest, peel: Peel | None) -> Part:
    """The tiling for which the span was chosen. The members of a table may have had several spans."""
    tiling, others = nest.candidates[0].tiling, [c for c in nest.candidates if c.tiling.span]
    if nest.col_span is not None:  # a block must not reach into the next program's columns
        factor = known_factor(nest.col_span)
        tiling = tiling._replace(col_block=min(tiling.col_block, factor & -factor))
        others = [c for c in others if factor % c.tiling.col_block == 0]
    return part_of(nest, tiling, peel, others)


def tile(nest: Nest, hints: Hints, gpu: Gpu, company: int = 0) -> Part:
    """A plan that is right for every size."""
    if nest.multiplies:
        best = nest.candidates[0].tiling
        return part_of(nest, best, None, [c for c in nest.candidates if c.tiling.span == best.span])
    peel, is_fixed = peel_of(nest, hints, gpu), type(nest.cols.extent) is int
    if nest.col_span is not None or (nest.row_span is not None and is_fixed):
        return _as_it_was_split(nest, peel)
    profile = profile_on(gpu, nest, hints, company)
    if nest.combines and not is_fixed:  # a loop is for long rows, however short the example's are
        profile = profile.with_cols(max(profile.extents[COLS], gpu.schedulers * gpu.warp_size * gpu.vector_bytes))
    candidates = ranked(profile, gpu, may_hold=is_fixed)
    tiling = candidates[0].tiling
    return part_of(nest, tiling if nest.combines else _filling_its_warps(nest, tiling, gpu), peel, candidates)


def held_at_any_length(nest: Nest, hints: Hints, gpu: Gpu) -> tuple[Part, int] | None:
    """For a dynamic length: a plan whose blocks each call picks, and the longest row that it is for."""
    profile, peel = profile_on(gpu, nest, hints), peel_of(nest, hints, gpu)
    limit, length = held_limit(profile, gpu), profile.extents[COLS]
    if length > limit and profile.passes == 1 and not profile.column_sums:
        return None
    # The tile and the elements of a thread are those that suit the example, and stay as the length changes.
    example = profile.with_cols(min(length, limit))
    if not (candidates := ranked(example, gpu, may_loop=False)):
        return None
    best = candidates[0].tiling
    if length <= limit and ranked(profile, gpu, may_hold=False)[0].microseconds < candidates[0].microseconds:
        limit = max(next_power_of_2(length) // 2, 2)
    elements, peel = best.row_block * best.col_block, peel if best.is_peeled else None
    col_block = larger(
        next_power_of_2(quotient(nest.cols.extent, peel.width) * peel.width if peel else nest.cols.extent), 2
    )
    most_rows = max(next_power_of_2(profile.extents[ROWS] // gpu.processors), best.row_block)
    row_block = (
        1
        if nest.rows.extent == 1
        else clamp(quotient(elements, col_block), narrowest_row_block(profile, gpu), most_rows)
    )
    per_warp = max(elements // best.warps, gpu.warp_size * gpu.vector_bytes)
    warps = clamp(quotient(row_block * col_block, per_warp), 1, gpu.max_warps)
    room = gpu.shared_bytes // (best.stages * max(sum(load.dtype.itemsize for load in nest.loads), 1))
    stages = if_at_most(row_block * col_block, room, best.stages, 1) if best.stages > 1 else 1
    part = part_of(nest, best, peel, candidates)
    return replace(part, row_block=row_block, col_block=col_block, warps=warps, stages=stages), limit
