"""What one tiling of a nest uses of the card: bytes, instructions, registers, and the waits that follow each other.

It follows how Triton lays a tile out: vectors along the contiguous axis, then a warp's lanes, and then the warps.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from fusegen.scheduler.cost.profile import COLS, PARTIAL_MOMENTS, ROWS, Access, Profile
from fusegen.scheduler.plans import Held, Layout, Looped, Tiling
from fusegen.scheduler.target import Gpu

WORD_BYTES, SECTOR_BYTES, LINE_BYTES = 4, 32, 128
# Instructions. These and the registers below were counted in SASS, and then fitted to timings on an H200.
VECTOR_ACCESS = 4  # the offset, the pointer, the mask and the access itself
SCALAR_ACCESS = 8  # as many, and those that move the element into its place
PROLOGUE = 9  # a program reads its arguments and finds its tile
LOOP = 13  # advancing a loop
RESCALING = 40  # merging one block's result into a compound reduction's state
SHUFFLE = 4.5  # one step of a reduction between lanes: the shuffle and the merge
EXCHANGE, EXCHANGED_VALUE = 14, 6  # a reduction between warps, through shared memory, and each of a thread's rows in it
EXCHANGED_SUM = 42  # a column's sum, for each halving of the warps that hold parts of it
EXCHANGED_TOTAL = 3  # a scan takes one other warp's total
COMPARE_AND_SWAP = 5  # for each key, in each stage of a sorting network
CONVERSION = 12  # a broadcast vector changes its layout, through shared memory
# Cycles of the first-level cache.
EXCHANGED_LINES = 4  # for a value on its way between warps
EDGE_LINES = 7  # for a warp's access to the edges of peeled rows
# Registers.
BASE_REGISTERS, LOOP_REGISTERS = 16, 8  # for addresses, sizes and counters
STREAMED_LIVE, CACHED_LIVE = (
    0.33,
    0.24,
)  # the share of its loads that ptxas has in flight, and of those that hit a cache
FOLDED_LIVE = 0.6  # for each further row of a thread, in each reduction
INSTRUCTIONS_PER_TEMPORARY, MAX_TEMPORARIES = 32, 1.6  # for each element


class _Combiner(NamedTuple):
    """What a reduction costs."""

    folds: int = 1  # the primitive reductions that it comes to
    instructions: int = 1  # for each element, as those folds
    merge: int = 1  # for each element, as a merge into a lane's own state
    special: int = 0
    words: int = 1  # of that state


_PRIMITIVE, _ARG = _Combiner(), _Combiner(2, 5, 7, 0, 2)
_COMBINERS = {
    "moments": _Combiner(2, 4, 4, 0, 2),
    PARTIAL_MOMENTS: _Combiner(3, 8, 30, 1, 3),
    "exponentials": _Combiner(2, 5, 16, 1, 2),
    "log_sum": _Combiner(2, 40, 40, 2, 1),
    **dict.fromkeys(("argmax", "argmin", "last_argmax", "last_argmin"), _ARG),
}
_MERGED = {"moments": _COMBINERS[PARTIAL_MOMENTS]}


@dataclass(slots=True)
class Usage:
    programs: float
    warps: int
    registers: float = BASE_REGISTERS  # of a thread
    is_pipelined: bool = False  # its loads go on while it computes
    # Of a program:
    shared_bytes: float = 0
    bytes: float = 0  # to and from memory
    pieces: float = 0  # the separate stretches of memory that those bytes lie in
    ragged_loads: float = 0  # those of them that start or end inside a sector
    ragged_stores: float = 0
    reread_bytes: float = 0  # by later passes, which find them in the cache if it is large enough
    cache_bytes: float = 0  # between the second-level cache and the processor, in whole sectors
    atomic_bytes: float = 0  # those of them that atomics move
    # Of a warp:
    instructions: float = 0
    code: float = 0  # those of them that differ, and so must be fetched
    special: float = 0
    lines: float = 0  # cycles of the first-level cache, which also serves shuffles and shared memory
    round_trips: float = 0  # waits for memory, one after the other
    barriers: float = 0
    shuffle_steps: float = 0


class _Spread(NamedTuple):
    """How a tile lies on the threads. Each is a pair for the rows and the columns."""

    vector: tuple[int, int]
    lanes: tuple[int, int]
    warps: tuple[int, int]
    per_thread: tuple[int, int]


@functools.lru_cache(maxsize=4096)
def _spread(block: tuple[int, int], axis: int, vector: int, warps: int, warp_size: int) -> _Spread:
    fast, slow = block[axis], block[1 - axis]
    vector = max(min(vector, fast, fast * slow // (warps * warp_size)), 1)
    lanes = min(warp_size, fast // vector)
    along = min(warps, fast // (vector * lanes))
    other_lanes = min(warp_size // lanes, slow)
    other_warps = max(min(warps // along, slow // other_lanes), 1)
    per_thread = fast // (lanes * along), max(slow // (other_lanes * other_warps), 1)
    pairs = (vector, 1), (lanes, other_lanes), (along, other_warps), per_thread
    return _Spread(*(pair if axis == ROWS else (pair[1], pair[0]) for pair in pairs))


def _footprint(access: Access, block: tuple[float, float], alignment: int) -> tuple[float, float, int]:
    """The stretches of memory that a block of elements touches: their number, their bytes and their alignment."""
    pieces, size = 1.0, float(access.itemsize)
    for axis in (access.axis, 1 - access.axis):
        if (step := access.steps[axis]) is not None:
            run = min(block[axis], access.runs[axis])
            is_adjacent = step * access.itemsize < size + SECTOR_BYTES
            pieces, size = (pieces, size + (run - 1) * step * access.itemsize) if is_adjacent else (pieces * run, size)
            pieces *= block[axis] / run
    return pieces, size, alignment * access.itemsize


def _touched(footprint: tuple[float, float, int], unit: int) -> float:
    """The sectors or lines that it touches, on average over its possible starts."""
    pieces, size, alignment = footprint
    return pieces * max((size + unit - min(alignment, unit, size)) / unit, 1)


class _Tally:
    """Adds up the usage of one program."""

    def __init__(self, profile: Profile, tiling: Tiling, gpu: Gpu) -> None:
        self.profile, self.tiling, self.gpu = profile, tiling, gpu
        self.block = rows, cols = tiling.row_block, tiling.col_block
        self.is_looped = isinstance(tiling.kind, Looped)
        self.segments = tiling.kind.segments if isinstance(tiling.kind, Held) else 1
        self.unroll = tiling.kind.unroll if isinstance(tiling.kind, Looped) else 1
        all_rows, all_cols = profile.extents
        all_cols -= all_cols % profile.peel_width if tiling.is_peeled and not profile.combines else 0
        row_span, col_span = (tiling.span, None) if profile.column_sums else (None, tiling.span)
        own_rows, own_cols = row_span or rows, col_span or (all_cols if self.is_looped else cols * self.segments)
        self.chunks = -(-all_cols // own_cols) if col_span or not profile.combines else 1
        self.programs = -(-all_rows // own_rows) * self.chunks
        self.row_turns, self.col_turns = -(-own_rows // rows), -(-own_cols // cols)
        self.tiles = self.row_turns * self.col_turns  # in each pass
        # The average tile, without its masked lanes.
        self.filled = all_rows / -(-all_rows // rows), all_cols / (self.chunks * self.col_turns)
        self.axis = ROWS if profile.layout is Layout.ACROSS else COLS
        self.spread = self._spread_along(self.axis)
        self.elements = math.prod(self.spread.per_thread)  # of a thread, in a tile
        edge_lanes = rows * 2 * profile.peel_width / (tiling.warps * gpu.warp_size)
        self.edges = max(edge_lanes, 1) * self.row_turns / self.chunks  # elements of a thread, beside peeled rows
        self.usage = Usage(self.programs * profile.copies, tiling.warps)

    def _alignment(self, access: Access) -> int:
        if self.tiling.is_peeled:
            return self.profile.peel_width if access.is_peelable else 1
        return access.alignment

    def _vector(self, access: Access) -> int:
        return min(self._alignment(access), self.gpu.vector_bytes // access.itemsize) if access.is_vectorisable else 1

    def _is_full(self, access: Access) -> bool:
        """Whether it has an element for each of the tile's."""
        (rows, cols), (row_block, col_block) = access.steps, self.block
        return (rows is not None or row_block == 1) and (cols is not None or col_block == 1)

    def _spread_along(self, axis: int) -> _Spread:
        vector = max([self._vector(a) for a in self.profile.accesses if a.axis == axis and self._is_full(a)], default=1)
        return _spread(self.block, axis, vector, self.tiling.warps, self.gpu.warp_size)

    def _count_traffic(self, access: Access, times: int, passes: int) -> bool:
        """Returns whether it streams through memory, and does not mostly hit a cache."""
        usage, own_bytes = self.usage, access.bytes / self.programs
        pieces, size, aligned = footprint = _footprint(access, self.filled, self._alignment(access))
        is_streamed = access.is_store or 2 * own_bytes > pieces * size * times
        usage.bytes += own_bytes
        if is_streamed:
            usage.pieces += pieces * times
            ragged = pieces * times * max(1 - aligned / SECTOR_BYTES, 0)
            usage.ragged_stores += ragged * access.is_store
            usage.ragged_loads += ragged * (not access.is_store)
            usage.reread_bytes += own_bytes * (passes - 1)
        if access.distance:  # only what lies beyond its neighbour's tile misses the first-level cache
            step, distance = access.steps[ROWS], access.distance
            by_rows = distance / (step * self.filled[ROWS]) if step and distance % step == 0 else 1
            misses = min(by_rows, distance * access.itemsize / size, 1)
        else:
            misses = is_streamed or 2 * access.bytes > self.gpu.shared_bytes
        sector_bytes = _touched(footprint, SECTOR_BYTES) * SECTOR_BYTES * times * passes
        usage.cache_bytes += misses * sector_bytes * (access.atomic_share or 1)
        usage.atomic_bytes += access.atomic_share * sector_bytes
        return is_streamed

    def _is_converted(self, access: Access) -> bool:
        """A broadcast vector with an element for each thread gets a layout of its own, and is then converted."""
        axis, threads = access.axis, self.tiling.warps * self.gpu.warp_size
        if self._is_full(access) or self.block[axis] < threads:
            return False
        widest = self.gpu.vector_bytes // access.itemsize
        vector = min(widest if self.segments > 1 else self._vector(access), self.block[axis] // threads)
        return (vector, threads) != (self.spread.vector[axis], self.spread.lanes[axis] * self.spread.warps[axis])

    def count_access(self, access: Access) -> None:
        usage, tiling, is_full = self.usage, self.tiling, self._is_full(access)
        is_turned = is_full and access.is_vectorisable and access.axis != self.axis
        vectors, lanes, _, (rows, cols) = self._spread_along(access.axis) if is_turned else self.spread
        has_cols = access.steps[COLS] is not None
        if access.steps[COLS] == 0 and access.runs[COLS] % self.block[COLS] == 0:  # one value serves a whole block
            cols = 1
        elif access.is_looked_up and access.steps[COLS] == 0:  # or a whole vector
            cols //= math.gcd(access.runs[COLS], vectors[COLS])
        has_rows = access.steps[ROWS] is not None or (has_cols and tiling.is_peeled)  # each row has its own start
        elements, vector = rows**has_rows * cols**has_cols, min(self._vector(access), vectors[access.axis])
        passes = access.passes if self.is_looped else 1
        times = self.row_turns ** (has_rows or not access.is_store) * self.col_turns**has_cols
        count = passes * times * elements / vector
        by_warp = (
            min(lanes[ROWS] * vectors[ROWS], self.filled[ROWS]),
            min(lanes[COLS] * vectors[COLS], self.filled[COLS]),
        )
        lines = min(_touched(_footprint(access, by_warp, self._alignment(access)), LINE_BYTES), self.gpu.warp_size)
        usage.instructions += count * (VECTOR_ACCESS if vector > 1 else SCALAR_ACCESS)
        own = rows * self.row_turns, cols * self.col_turns  # a thread's elements share the coordinates of their lines
        usage.instructions += passes * (access.divisions[0] * own[access.axis] / vector)
        usage.instructions += access.divisions[1] * own[1 - access.axis]
        usage.lines += count * lines * (access.atomic_share or 1)
        is_streamed, segments = self._count_traffic(access, times, passes), self.segments**has_cols
        tile_bytes = math.prod(self.block) * access.itemsize
        if is_turned:  # through shared memory
            usage.instructions += elements
            usage.lines += elements * access.itemsize / 2
            usage.barriers += 1
            usage.shared_bytes = max(usage.shared_bytes, tile_bytes)
            usage.registers += elements * STREAMED_LIVE
        elif self._is_converted(access):
            usage.instructions += passes * times * CONVERSION
            usage.barriers += passes * times * 2
        if tiling.stages > 1 and has_cols and not access.is_store and vector * access.itemsize >= WORD_BYTES:
            usage.is_pipelined = True  # by copies to shared memory
            usage.shared_bytes += (tiling.stages - 1) * tile_bytes * segments / (1 if has_rows else self.block[ROWS])
            usage.instructions += count * VECTOR_ACCESS
            usage.lines += count * 2 * lines
        elif not access.is_store:
            live = STREAMED_LIVE * (1 + self.unroll) / 2 if is_streamed else CACHED_LIVE
            live = max(live, self.profile.loads_first)
            usage.registers += live * segments * elements * max(access.itemsize / WORD_BYTES, 1 / vector)
        if access.divisions[0] or vector == 1:  # each access has its own address
            usage.registers += CACHED_LIVE * segments * self.unroll**has_cols * elements / vector
        if tiling.is_peeled and has_cols:  # the edges
            usage.instructions += passes * self.edges * SCALAR_ACCESS
            usage.lines += passes * self.edges * EDGE_LINES

    def _count_folds(self, folds: float) -> None:
        """Reductions of a tile's columns."""
        usage, steps, rows = self.usage, math.log2(self.spread.lanes[COLS]), self.spread.per_thread[ROWS]
        usage.instructions += folds * rows * steps * SHUFFLE
        usage.lines += folds * rows * steps
        usage.shuffle_steps += folds * steps
        if (warps := self.spread.warps[COLS]) > 1:
            usage.instructions += folds * (EXCHANGE + EXCHANGED_VALUE * rows)
            usage.lines += folds * (EXCHANGED_LINES * rows + 2)
            usage.barriers += folds * 2
            usage.shuffle_steps += folds * math.log2(warps)

    def _count_sorting(self) -> None:
        """A bitonic network. Its stages for one bit of the position stay in a thread, a warp or the program."""
        usage, spread, bits = self.usage, self.spread, math.log2(self.block[COLS])
        first, lanes, warps = (math.log2(each[COLS]) for each in (spread.vector, spread.lanes, spread.warps))
        shuffles, exchanges = (
            sum(bits - bit for bit in range(int(low), int(low + count)))
            for low, count in ((first, lanes), (first + lanes, warps))
        )
        usage.instructions += self.elements * (bits * (bits + 1) / 2 * COMPARE_AND_SWAP + 2 * shuffles)
        usage.instructions += self.elements * exchanges * EXCHANGE
        usage.lines += self.elements * 2 * (shuffles + EXCHANGED_LINES * exchanges)
        usage.barriers += 2 * exchanges
        usage.shuffle_steps += shuffles
        usage.registers += 4 * self.elements

    def count_combining(self) -> None:
        usage, spread, elements = self.usage, self.spread, self.elements * self.tiles
        for name in self.profile.combiners:
            cost = _COMBINERS.get(name, _PRIMITIVE)
            is_per_lane = self.is_looped and (self.axis == ROWS or cost.folds == 1 or name == "moments")
            usage.instructions += elements * (1 + (cost.merge if is_per_lane else cost.instructions))  # and the mask
            usage.special += elements * cost.special
            usage.instructions += RESCALING * self.tiles * (self.is_looped and not is_per_lane)
            usage.registers += cost.words * self.elements * is_per_lane
            usage.registers += FOLDED_LIVE * cost.folds * (spread.per_thread[ROWS] - 1)
            self._count_folds(cost.folds * (self.tiles if self.is_looped and not is_per_lane else self.row_turns))
            if self.tiling.is_peeled:
                steps = cost.folds * math.log2(2 * self.profile.peel_width)
                usage.instructions += steps * self.edges * SHUFFLE
                usage.instructions += RESCALING * self.edges * (self.is_looped and cost.folds > 1)
                usage.lines += steps * self.edges
                usage.shuffle_steps += steps * self.row_turns
        if "sort" in self.profile.scans:
            self._count_sorting()
        for name in (name for name in self.profile.scans if name != "sort"):
            cost = _COMBINERS.get(name, _PRIMITIVE)
            merges = 4 if self.is_looped else 2  # within the thread and after the others', and then with the carry
            usage.instructions += elements * (1 + merges * cost.merge)
            usage.special += elements * 2 * cost.special
            usage.registers += cost.words * self.elements
            runs = spread.per_thread[COLS] / spread.vector[COLS]
            self._count_folds(cost.words * self.tiles * (runs + self.is_looped))
            if spread.warps[COLS] > 1:  # each run's total goes through shared memory, and each warp adds them all up
                usage.instructions += EXCHANGED_TOTAL * self.tiles * runs * spread.per_thread[ROWS] * spread.warps[COLS]
        spans_rows = spread.lanes[ROWS] * spread.warps[ROWS] == 1  # then a thread adds its rows up at once
        sums = spread.per_thread[COLS] if spans_rows else self.elements
        exchanged = self.profile.column_sums * self.segments * spread.per_thread[COLS] * math.log2(spread.warps[ROWS])
        usage.instructions += self.profile.column_sums * elements + EXCHANGED_SUM * exchanged
        usage.lines += EXCHANGED_LINES * exchanged
        usage.registers += self.profile.column_sums * sums * self.segments

    def count_work(self) -> None:
        usage, profile, (rows, cols) = self.usage, self.profile, self.spread.per_thread
        work, passes = (profile.looped, profile.passes) if self.is_looped else (profile.held, 1)
        turns = waits = self.row_turns
        if self.is_looped:
            turns *= passes * (unrolled := -(-self.col_turns // self.unroll))
            waits = turns + self.row_turns * profile.storing_passes * (self.col_turns - unrolled)
        usage.instructions += self.tiles * (self.elements * work.element + cols * work.col)
        usage.instructions += PROLOGUE + LOOP * turns + self.row_turns * rows * work.row
        usage.special += self.tiles * self.elements * work.special
        usage.round_trips = max(waits / (self.tiling.stages if usage.is_pipelined else 1), passes)
        usage.round_trips *= profile.dependent_loads
        usage.barriers += turns * usage.is_pipelined
        if self.tiling.is_peeled:
            usage.instructions += self.edges * (work.element + PROLOGUE)
            usage.round_trips += self.row_turns / self.chunks * self.is_looped
        usage.registers += self.elements * min(work.element / INSTRUCTIONS_PER_TEMPORARY, MAX_TEMPORARIES)
        if not self.is_looped:  # a compound reduction then takes two passes over the registers
            is_compound = any(name in _COMBINERS for name in profile.combiners)
            usage.registers += self.elements * self.segments * max(profile.kept_words, is_compound)
        if self.is_looped or profile.column_sums:
            usage.registers += LOOP_REGISTERS + self.elements * STREAMED_LIVE
        usage.code = usage.instructions * passes / turns
        if self.tiling.span:
            usage.bytes += _partial_bytes(profile, self.tiling)


def _partial_bytes(profile: Profile, tiling: Tiling) -> int:
    """What each program of a split reduction stores."""
    words = sum(_MERGED.get(name, _COMBINERS.get(name, _PRIMITIVE)).words for name in profile.combiners)
    return WORD_BYTES * (profile.column_sums * profile.extents[COLS] or words * tiling.row_block)


def merge_usage(profile: Profile, tiling: Tiling, programs: float, gpu: Gpu) -> Usage:
    """Of the kernel that merges the partial results of so many programs. It has a program for each sector of them."""
    results = profile.extents[COLS if profile.column_sums else ROWS] * profile.copies
    mergers = min(-(-results * WORD_BYTES // SECTOR_BYTES), gpu.processors)
    loaded, warps = programs * _partial_bytes(profile, tiling) / mergers, min(4 * gpu.schedulers, gpu.max_warps)
    instructions = loaded / (WORD_BYTES * warps * gpu.warp_size) * SCALAR_ACCESS
    return Usage(mergers, warps, bytes=loaded, cache_bytes=loaded, instructions=instructions, round_trips=2)


def combining_cost(name: str) -> tuple[int, int, int]:
    """Of a reduction: its primitive folds, and for each element its instructions and the special ones among them."""
    cost = _COMBINERS.get(name, _PRIMITIVE)
    return cost.folds, cost.instructions, cost.special


def usage_of(profile: Profile, tiling: Tiling, gpu: Gpu) -> Usage:
    tally = _Tally(profile, tiling, gpu)
    for access in profile.accesses:
        tally.count_access(access)
    tally.count_combining()
    tally.count_work()
    return tally.usage
