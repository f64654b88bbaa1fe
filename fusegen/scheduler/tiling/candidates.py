"""The tilings that each kind of kernel proposes for a nest, and their ranking by the cost model.

A proposal needs only to be legal. The ranges here bound the search, and so the compile time.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator

from fusegen.ir.sizes import next_power_of_2
from fusegen.scheduler.cost.model import least_microseconds, microseconds
from fusegen.scheduler.cost.profile import COLS, ROWS, Profile
from fusegen.scheduler.cost.usage import SECTOR_BYTES, WORD_BYTES, merge_usage, usage_of
from fusegen.scheduler.plans import Candidate, Held, Layout, Looped, Pointwise, Tiling
from fusegen.scheduler.target import Gpu

MAX_SEGMENTS = 12  # each adds a copy of the body, which takes time to build
STAGES = 3  # of a software pipeline: one tile in use, and two on their way
KEPT = 8  # candidates, for the dump and the tuner
SAMPLED = 3  # an estimate times one in so many
STARVED = 2  # a long reduction with so many times fewer programs than processors is split in any case
SPLIT_TILES = 3  # the best of a split reduction, which are tried at each number of programs
PROGRAMS_PER_PROCESSOR = (1, 2, 3, 4, 6, 8, 12, 16, 32)


def powers(least: int, most: int) -> list[int]:
    return [1 << n for n in range(max(min(least, most), 1).bit_length() - 1, max(most, 1).bit_length())]


def _peelings(profile: Profile) -> tuple[bool, ...]:
    return (False, True) if profile.peel_width and not profile.column_sums else (False,)


def _vector(profile: Profile, gpu: Gpu) -> int:
    """Elements of the narrowest type in one vector."""
    return gpu.vector_bytes // min((access.itemsize for access in profile.accesses), default=WORD_BYTES)


def _can_pipeline(profile: Profile, is_peeled: bool) -> bool:
    """Copies to shared memory move whole words."""
    loads = [a for a in profile.accesses if not a.is_store and a.is_vectorisable and None not in a.steps[COLS:]]
    return is_peeled or any(a.alignment * a.itemsize >= WORD_BYTES for a in loads)


def narrowest_row_block(profile: Profile, gpu: Gpu) -> int:
    """Where the rows are the contiguous axis, a tile takes at least a sector of them."""
    if profile.layout is not Layout.ACROSS:
        return 1
    run = max((access.runs[ROWS] for access in profile.accesses if access.axis == ROWS), default=1)
    return min(next_power_of_2(run), _vector(profile, gpu) * SECTOR_BYTES // gpu.vector_bytes, gpu.warp_size)


def held_limit(profile: Profile, gpu: Gpu) -> int:
    """The longest row, as a power of two, that leaves half of a processor's registers for working on it."""
    words = max(profile.kept_words, 1) + profile.column_sums
    return max(powers(1, gpu.registers // (2 * words * narrowest_row_block(profile, gpu)))[-1], 2)


def _pointwise(profile: Profile, gpu: Gpu) -> Iterator[Tiling]:
    """A warp for each scheduler, so that pointwise nests can share a kernel. A transpose needs a larger tile."""
    rows, cols = map(next_power_of_2, profile.extents)
    scale = 2 if profile.layout is Layout.TRANSPOSED else 1
    warps = min(scale * gpu.schedulers, gpu.max_warps)
    for per_thread in powers(2, 16 * scale):
        tile = warps * gpu.warp_size * per_thread
        for col_block in powers(max(tile // rows, _vector(profile, gpu)), min(cols, tile)):
            for is_peeled in _peelings(profile):
                yield Tiling(Pointwise(), min(tile // col_block, rows), col_block, warps, is_peeled=is_peeled)


def _shapes(profile: Profile, col_block: int, least: int, most: int, gpu: Gpu) -> Iterator[tuple[int, int]]:
    """Row blocks and warps that give each thread from `least` to `most` elements of a tile."""
    narrowest = narrowest_row_block(profile, gpu)
    for row_block in powers(narrowest, next_power_of_2(profile.extents[ROWS])):
        # More warps than schedulers are needed only for a row that is too long for fewer.
        for warps in powers(1, gpu.max_warps if row_block <= 4 * narrowest else min(2 * gpu.schedulers, gpu.max_warps)):
            per_thread = row_block * col_block / (warps * gpu.warp_size)
            is_all_there_is = warps == 1 and (row_block == narrowest or row_block >= profile.extents[ROWS])
            if per_thread <= most and (per_thread >= least or is_all_there_is):
                yield row_block, warps


def _segmentations(profile: Profile, length: int, gpu: Gpu) -> Iterator[tuple[int, int]]:
    """Blocks and how many a row takes. More are proposed if they leave fewer lanes idle, follow the row's runs, or
    put several short rows in a warp where vectors cannot."""
    runs, padded = [access.runs[COLS] for access in profile.accesses if access.runs[COLS] < length], float("inf")
    is_scalar = length % 2 and length < 2 * gpu.warp_size and profile.layout is Layout.ALONG
    for block in reversed(powers(2, max(next_power_of_2(length), 2))):
        segments = -(-length // block)
        if segments > (1 if profile.scans else MAX_SEGMENTS):
            return
        if segments * block < padded or is_scalar or any(run % block == 0 and run < 4 * block for run in runs):
            padded = segments * block
            yield block, segments


def _held(profile: Profile, gpu: Gpu) -> Iterator[Tiling]:
    # Looping is so much slower for column sums that a few spills are the lesser cost.
    cols, longest = profile.extents[COLS], held_limit(profile, gpu) * (4 if profile.column_sums else 2)
    for is_peeled in _peelings(profile):
        length = cols // profile.peel_width * profile.peel_width if is_peeled else cols
        stages = STAGES if profile.column_sums and _can_pipeline(profile, False) else 1
        for block, segments in _segmentations(profile, length, gpu) if length <= longest else ():
            for row_block, warps in _shapes(profile, block, max(8 // segments, 2), max(96 // segments, 8), gpu):
                yield Tiling(Held(segments), row_block, block, warps, stages, is_peeled)


def _looped(profile: Profile, gpu: Gpu) -> Iterator[Tiling]:
    is_along = profile.layout is Layout.ALONG
    # A pipeline pays where a loop only waits for its loads, or for its carry.
    is_streaming = not is_along and (bool(profile.scans) or not profile.storing_passes)
    # Several long rows in one program gain nothing, unless they share a load.
    most_rows = 4 if any(access.steps[ROWS] is None for access in profile.accesses) else 1
    # A row that is too long to hold keeps few programs busy for long, so each needs a warp on every scheduler.
    is_reread = is_along and profile.passes > 1 and profile.extents[COLS] > held_limit(profile, gpu)
    least_warps = min(gpu.schedulers, gpu.max_warps) if is_reread else 1
    for col_block in powers(gpu.warp_size if is_along else 2, max(next_power_of_2(profile.extents[COLS]) // 2, 2)):
        for (row_block, warps), is_peeled in itertools.product(
            _shapes(profile, col_block, 4, 32, gpu), _peelings(profile)
        ):
            if (row_block > 1 and profile.column_sums) or (
                row_block > most_rows if is_along else warps > gpu.schedulers
            ):
                continue
            if warps < least_warps:
                continue
            per_thread = row_block * col_block // (warps * gpu.warp_size)
            for unroll in powers(8 // max(per_thread, 4), min(32 // max(per_thread, 1), 4)):
                yield Tiling(Looped(unroll), row_block, col_block, warps, 1, is_peeled)
            if per_thread >= 8 and is_streaming and _can_pipeline(profile, is_peeled):
                yield Tiling(Looped(), row_block, col_block, warps, STAGES, is_peeled)


def _sorting(profile: Profile, gpu: Gpu) -> Iterator[Tiling]:
    """The network is unrolled, so more keys for a thread would take long to build."""
    block = next_power_of_2(profile.extents[COLS])
    for row_block, warps in list(_shapes(profile, block, 2, 16, gpu)) or [(1, gpu.max_warps)]:
        yield Tiling(Held(), row_block, block, warps)


def step_of(profile: Profile, tiling: Tiling) -> int:
    """A program's share of a split axis is a multiple of this."""
    unroll = tiling.kind.unroll if isinstance(tiling.kind, Looped) else 1
    return tiling.row_block if profile.column_sums else tiling.col_block * unroll


def _split(profile: Profile, tiling: Tiling, per_processor: int, gpu: Gpu) -> Tiling:
    """The tiling with its reduction divided between so many programs for each processor, if that is a division."""
    (rows, cols), step, programs = profile.extents, step_of(profile, tiling), per_processor * gpu.processors
    if profile.column_sums:
        return tiling._replace(span=-(-rows // (programs * step)) * step)
    count = programs // (-(-rows // tiling.row_block) * profile.copies)
    if count < 2 or not isinstance(tiling.kind, Looped) or (span := -(-cols // (count * step)) * step) >= cols:
        return tiling
    return tiling._replace(span=span)


def _microseconds(profile: Profile, tiling: Tiling, gpu: Gpu) -> float:
    """With the launches that a split adds."""
    usage = usage_of(profile, tiling, gpu)
    total = microseconds(usage, gpu)
    if tiling.span:
        total += microseconds(merge_usage(profile, tiling, usage.programs, gpu), gpu)
    if tiling.span and profile.scans:  # a first kernel reads everything, for each chunk's total
        loads = tuple(access for access in profile.accesses if not access.is_store)
        total += microseconds(
            usage_of(profile._replace(accesses=loads, combiners=profile.scans, scans=()), tiling, gpu), gpu
        )
    return total


def _least(profile: Profile, gpu: Gpu) -> float:
    return least_microseconds(sum(access.bytes for access in profile.accesses) * profile.copies, gpu)


def _best(profile: Profile, tilings: Iterable[Tiling], gpu: Gpu) -> list[Candidate]:
    timed = (Candidate(_microseconds(profile, tiling, gpu), tiling) for tiling in dict.fromkeys(tilings))
    return sorted(timed, key=lambda candidate: candidate.microseconds)[:KEPT]


def _proposals(profile: Profile, gpu: Gpu, may_hold: bool, may_loop: bool) -> list[Tiling]:
    if not profile.combines:
        return list(_pointwise(profile, gpu))
    if "sort" in profile.scans:
        return list(_sorting(profile, gpu))
    # A plan that may not loop is for a dynamic length, which cannot be divided into segments either.
    held = [tiling for tiling in _held(profile, gpu) if may_loop or tiling.kind == Held()] if may_hold else []
    is_settled = held and profile.column_sums and profile.extents[COLS] <= held_limit(profile, gpu)
    return held if is_settled or not may_loop else [*held, *_looped(profile, gpu)]


def _best_splits(profile: Profile, tilings: list[Tiling], gpu: Gpu, tiles: int) -> list[Candidate]:
    """Tiles are ranked at the number of programs that half fills a processor, and only the best are tried at others."""
    filling = (_split(profile, t, max(gpu.max_threads // (2 * t.warps * gpu.warp_size), 1), gpu) for t in tilings)
    best = [tiling for _, tiling in _best(profile, (tiling for tiling in filling if tiling.span), gpu)]
    others = (_split(profile, t._replace(span=None), n, gpu) for t in best[:tiles] for n in PROGRAMS_PER_PROCESSOR)
    return _best(profile, (tiling for tiling in (*best, *others) if tiling.span), gpu)


@functools.lru_cache(maxsize=4096)
def _ranked(profile: Profile, gpu: Gpu, may_hold: bool, may_loop: bool, may_split: bool, step: int) -> list[Candidate]:
    tilings = _proposals(profile, gpu, may_hold, may_loop)[::step]
    if profile.column_sums:
        return _best_splits(profile, tilings, gpu, SPLIT_TILES // step + 1)
    if not may_split:
        return _best(profile, tilings, gpu)
    is_starved = profile.extents[ROWS] * profile.copies * STARVED < narrowest_row_block(profile, gpu) * gpu.processors
    is_long = _least(profile, gpu) > STARVED * least_microseconds(0, gpu)
    whole = [] if is_starved and is_long else _ranked(profile, gpu, may_hold, may_loop, False, step)
    if whole and whole[0].microseconds < _least(profile, gpu) + least_microseconds(0, gpu):  # a split adds a launch
        return whole
    found = whole + _best_splits(profile, tilings, gpu, SPLIT_TILES // step + 1)
    return sorted(found, key=lambda candidate: candidate.microseconds)[:KEPT] or _best(profile, tilings, gpu)


def ranked(
    profile: Profile, gpu: Gpu, may_hold: bool = True, may_loop: bool = True, may_split: bool = False
) -> list[Candidate]:
    """The best few, fastest first. A nest with column sums is always split, by its rows."""
    return _ranked(profile, gpu, may_hold, may_loop, may_split, 1)


def estimate(profile: Profile, gpu: Gpu, may_split: bool = False) -> float:
    """Microseconds, from a sample of the tilings. That is close enough to decide on a merge."""
    return _ranked(profile, gpu, True, True, may_split, SAMPLED)[0].microseconds
