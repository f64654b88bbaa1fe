"""The tilings that a nest with dots proposes, their ranking, and the time that the library would take instead."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from fusegen.ir.sizes import next_power_of_2
from fusegen.scheduler.cost.blocks import SMALLEST_BLOCK
from fusegen.scheduler.cost.product_profile import ProductProfile
from fusegen.scheduler.cost.products import (
    GROUP_ROWS,
    GROUP_WARPS,
    product_microseconds,
    resident_programs,
    tile_count,
)
from fusegen.scheduler.plans import Candidate, Held, Kind, Looped, Multiply, Pointwise, Tiling
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.candidates import KEPT, powers

SMALLEST, LARGEST = SMALLEST_BLOCK, 256  # sides of a tile: what tensor cores and descriptors take
BUSY_TILE = GROUP_WARPS * 16 * 8  # elements: in a smaller tile, some warps have no multiply of their own
STEP_BYTES = 128  # of each row of an operand: the widest that shared memory is swizzled for
STAGES = (3, 4, 5)
TILES_KEPT = 3  # the best of a first sample, which are then tried with every setting
THIN_SIDES = 192  # a tile whose sides add up to a share of this may take steps that are longer by as much
LEAST_STEPS = 4  # in each chunk of a split inner axis


def _kind(profile: ProductProfile, col_block: int) -> Kind | None:
    if not profile.folds:
        return Pointwise()
    return Held() if profile.is_static and profile.cols <= col_block else None if profile.needs_whole_rows else Looped()


def _tiles(profile: ProductProfile, gpu: Gpu) -> Iterator[Tiling]:
    longest = max(profile.loops, key=lambda steps: steps.length)
    step = STEP_BYTES // longest.operands[0].itemsize
    # In one step, a row's left operand stays for all of its tiles.
    step *= 2 if profile.folds and longest.length <= 2 * step else 1
    sides = [powers(SMALLEST, min(max(next_power_of_2(n), SMALLEST), LARGEST)) for n in (profile.rows, profile.cols)]
    least = min(BUSY_TILE, math.prod(map(max, sides)))
    for rows, cols, warps in itertools.product(*sides, (GROUP_WARPS, 2 * GROUP_WARPS)):
        is_busy = rows * cols >= least and (warps == GROUP_WARPS or rows >= 2 * GROUP_ROWS)
        if is_busy and (kind := _kind(profile, cols)):
            # A thin tile needs longer steps to have enough bytes on their way.
            longer = powers(1, min(THIN_SIDES // (rows + cols), longest.length // (LEAST_STEPS * step)))
            yield from (Tiling(kind, rows, cols, warps, multiply=Multiply(step * n, 0)) for n in longer)


def _may_flatten(profile: ProductProfile, step: int) -> bool:
    """Triton pipelines a flattened loop well only if it has one dot, whose operands go straight to shared memory."""
    first, *others = profile.loops
    is_plain = first.dots == 1 and not any(operand.instructions for operand in first.operands)
    return is_plain and not first.is_bounded and all(steps.length <= step for steps in others)


def _settings(
    profile: ProductProfile, tiling: Tiling, gpu: Gpu, stages: Sequence[int] = STAGES, are_all: bool = True
) -> Iterator[Tiling]:
    assert tiling.multiply
    can_store = are_all and gpu.has_descriptors and any(store.has_block for store in profile.stores)
    copying = dict.fromkeys([(False, False), (gpu.has_descriptors, False), (gpu.has_descriptors, can_store)])
    stages = stages if any(steps.length > tiling.multiply.inner_block for steps in profile.loops) else stages[:1]
    may_flatten = _may_flatten(profile, tiling.multiply.inner_block)
    for count, is_flat, copied in itertools.product(
        stages, sorted({may_flatten, may_flatten and not are_all}), copying
    ):
        yield tiling._replace(stages=count, multiply=Multiply(tiling.multiply.inner_block, 0, is_flat, *copied))


def _spans(profile: ProductProfile, tiling: Tiling, gpu: Gpu) -> Iterator[int | None]:
    """None, and shares of the reduced axis that give each program one or a few pieces of work."""
    assert tiling.multiply
    yield None
    items, (steps, *others) = tile_count(profile, tiling), profile.loops
    if profile.batch > 1 or profile.segments > 1 or isinstance(tiling.kind, Held):
        return
    if profile.folds:
        items, length, step = items // -(-profile.cols // tiling.col_block), profile.cols, tiling.col_block
    elif others or steps.is_bounded:
        return
    else:
        length, step = steps.length, tiling.multiply.inner_block * LEAST_STEPS
    for turns in (1, 4) if profile.folds else (1,):
        if (chunks := turns * tiling.multiply.resident * gpu.processors // items) > 1 and length > step:
            yield -(-length // (chunks * step)) * step


def _timed(profile: ProductProfile, tiling: Tiling, gpu: Gpu, must_fit: bool) -> Iterator[Candidate]:
    assert tiling.multiply
    if resident := resident_programs(profile, tiling, gpu) or int(not must_fit):
        multiply = tiling.multiply._replace(resident=resident)
        for span in dict.fromkeys(_spans(profile, tiling._replace(multiply=multiply), gpu)):
            # The chunks of an inner axis give each program one tile, so there is nothing to flatten.
            is_flat = multiply.is_flat and bool(profile.folds or not span)
            split = tiling._replace(span=span, multiply=multiply._replace(is_flat=is_flat))
            yield Candidate(product_microseconds(profile, split, gpu), split)


def _ranked(profile: ProductProfile, tilings: Iterable[Tiling], gpu: Gpu, must_fit: bool = True) -> list[Candidate]:
    timed = dict.fromkeys(candidate for tiling in tilings for candidate in _timed(profile, tiling, gpu, must_fit))
    return sorted(timed, key=lambda candidate: candidate.microseconds)


def _shape(tiling: Tiling) -> tuple[object, ...]:
    return *tiling[1:4], tiling.multiply and tiling.multiply.inner_block


@functools.lru_cache(maxsize=4096)
def ranked_products(profile: ProductProfile, gpu: Gpu) -> list[Candidate]:
    """The best few, fastest first. There are none if a row must be held and is too long."""
    tiles = list(_tiles(profile, gpu))
    samples = (tiling for tile in tiles for tiling in _settings(profile, tile, gpu, STAGES[::2], are_all=False))
    best = dict.fromkeys(_shape(tiling) for _, tiling in _ranked(profile, samples, gpu))
    varied = (
        tiling for tile in tiles if _shape(tile) in [*best][:TILES_KEPT] for tiling in _settings(profile, tile, gpu)
    )
    smallest = (tiling for tile in tiles[:1] for tiling in _settings(profile, tile, gpu))
    return (_ranked(profile, varied, gpu) or _ranked(profile, smallest, gpu, must_fit=False))[:KEPT]
