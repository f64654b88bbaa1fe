"""The tilings that a nest of attention proposes, and their ranking. A tile is a block of scores."""

import functools
import itertools

from fusegen.scheduler.cost.attention import SMALLEST, WalkProfile, padded, resident_walkers, walk_microseconds
from fusegen.scheduler.cost.products import GROUP_ROWS, GROUP_WARPS
from fusegen.scheduler.plans import Candidate, Tiling, Walked
from fusegen.scheduler.target import Gpu
from fusegen.scheduler.tiling.candidates import KEPT, powers

LARGEST = 128
STAGES = (2, 3)
MOST_CHUNKS, PROGRAMS_PER_PROCESSOR = 64, 8  # of a split walk


def proposals(profile: WalkProfile) -> list[Tiling]:
    """A warp group takes 64 rows. With more it would wait longer for each of its multiplies."""
    sides = (powers(SMALLEST, min(padded(extent), LARGEST)) for extent in (profile.rows, profile.cols))
    return [
        Tiling(Walked(), rows, cols, GROUP_WARPS * max(rows // GROUP_ROWS, 1), stages)
        for rows, cols, stages in itertools.product(*sides, STAGES)
    ]


def _splits(profile: WalkProfile, tiling: Tiling, gpu: Gpu) -> list[Tiling]:
    """Chunks of the walk, where whole walks would leave processors idle."""
    programs, steps = profile.batch * -(-profile.rows // tiling.row_block), -(-profile.length // tiling.col_block)
    counts = powers(2, min(steps, MOST_CHUNKS, PROGRAMS_PER_PROCESSOR * gpu.processors // programs))
    return [tiling._replace(span=-(-steps // count) * tiling.col_block) for count in counts if count > 1]


@functools.lru_cache(maxsize=1024)
def ranked_walks(profile: WalkProfile, gpu: Gpu, may_split: bool) -> list[Candidate]:
    fitting = [tiling for tiling in proposals(profile) if resident_walkers(profile, tiling, gpu)]
    tilings = fitting or [Tiling(Walked(), SMALLEST, SMALLEST, GROUP_WARPS)]
    tilings += [split for tiling in tilings if may_split for split in _splits(profile, tiling, gpu)]
    timed = (Candidate(walk_microseconds(profile, tiling, gpu), tiling) for tiling in tilings)
    return sorted(timed, key=lambda candidate: candidate.microseconds)[:KEPT]
