"""Counts the events in one program of a kernel, for many tilings at once: each number is an array over them.

It follows how Triton lays a tile out: vectors along the contiguous axis, then a warp's lanes, and then the warps.
An event that a thread runs is counted for one thread, and any other for the program.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy import maximum, minimum, where

from fusegen.scheduler.cost.counts import LINE_BYTES, SECTOR_BYTES, WORD_BYTES
from fusegen.scheduler.cost.model import Numbers, Usage
from fusegen.scheduler.cost.profile import Access, Combine, Dims, Matmul, Profile, Stretch
from fusegen.scheduler.plans import Tiling
from fusegen.scheduler.target import GROUP_ROWS, GROUP_WARPS, Gpu

WARP_ROWS, ROW_LANES = GROUP_ROWS // GROUP_WARPS, 4  # of a matmul's result: a warp's rows, and the lanes that share one
CONVERTED_BYTES = 512  # of shared memory, times the square of the warps: the most that a matmul's result passes through
LOADS_IN_FLIGHT = 16  # of one access in one thread. ptxas makes further ones wait for these
HOISTED_LOADS = 32  # that ptxas moves ahead of the arithmetic, whatever registers they take
DRIFTING_TURNS = 16
SETUPS = 2  # persistent programs on a processor, as a rule
MOST_TEMPORARIES = 50  # instructions for an element, beyond which more take no more registers

Events = dict[str, Numbers]


class Side(NamedTuple):
    """How one axis of a tile lies on the threads."""

    vector: Numbers
    lanes: Numbers
    warps: Numbers
    count: Numbers  # of a thread


def _footprint(access: Access, block: Sequence[Numbers] | Mapping[int, Numbers]) -> tuple[Numbers, Numbers]:
    """How many separate pieces of memory it touches in a block, whose sides are by dim, and the bytes of each."""
    pieces, size, sides = 1.0, float(access.itemsize), []
    for (step, longest, jump), dim in zip(access.strides, access.dims, strict=True):
        if jump == step * longest:  # its runs lie end to end
            sides.append((step, block[dim]))
        else:
            sides += [(step, minimum(block[dim], longest)), (jump, maximum(block[dim] / longest, 1))]
    for step, count in sorted(sides, key=lambda side: side[0]):
        is_adjacent = (gap := step * access.itemsize) < size + SECTOR_BYTES
        pieces, size = pieces * where(is_adjacent, 1, count), size + is_adjacent * (count - 1) * gap
    return pieces, size


def _touched(access: Access, pieces: Numbers, size: Numbers, unit: int) -> Numbers:
    """The sectors or lines that those touch, on average over their possible starts."""
    return pieces * maximum((size + unit - minimum(min(access.alignment * access.itemsize, unit), size)) / unit, 1)


class _Tally:
    def __init__(self, profile: Profile, tilings: Tiling, split: str, gpu: Gpu) -> None:
        self.profile, self.tilings, self.gpu, self.warps = profile, tilings, gpu, tilings.warps
        self.threads, self.events = tilings.warps * gpu.warp_size, defaultdict[str, Numbers](float)
        self.blocks, self.segments, self.turns, self.filled, self.counts = [], [], [], [], dict[str, Numbers]()
        stepped = {dim for stretch in profile.stretches for dim, _ in stretch.loops}
        for number, (setting, most, extent) in enumerate(profile.dims):
            self.blocks.append(minimum(getattr(tilings, setting), most) if setting else most)
            self.segments.append(tilings.segments if setting == "col_block" else 1)
            held, share = self.tile((number,)), where(tilings.span * (setting == split) > 0, tilings.span, extent)
            self.turns.append(np.ceil(share / held) if number in stepped else 1)
            count = np.ceil(extent / (share if number in stepped else held))
            self.counts[setting] = maximum(self.counts.get(setting, 1), count)  # of programs along it
            self.filled.append(extent / (count * self.turns[-1]))  # the average tile, without its masked lanes
        self.programs = profile.batch * math.prod(self.counts.values()) * np.ones_like(self.warps)
        accesses = (access for stretch in profile.stretches for access in stretch.accesses)
        self.accesses = sorted(accesses, key=lambda access: (-len(access.dims), -access.bytes))
        self.matmuls = [matmul for stretch in profile.stretches for matmul in stretch.matmuls]
        self.blocked, self.home = functools.cache(self._blocked), functools.cache(self._home)
        self.kept = self.staged = self.scratch = self.unsure = 0.0  # bytes of shared memory

    # Layouts

    def _vector(self, access: Access) -> int:
        return min(access.alignment, self.gpu.vector_bytes // access.itemsize) if access.is_contiguous else 1

    def _blocked(self, dims: Dims) -> dict[int, Side]:
        """With neighbouring threads along the first."""
        alike = [access for access in self.accesses if access.dims[0] == dims[0] and set(access.dims) <= set(dims)]
        widest = max((self._vector(access) for access in alike if len(access.dims) == len(alike[0].dims)), default=1)
        fast, slow = (*(self.blocks[dim] for dim in dims), 1)[:2]
        vector = maximum(minimum(minimum(widest, fast), fast * slow // self.threads), 1)
        lanes = minimum(self.gpu.warp_size, fast // vector)
        warps = minimum(self.warps, fast // (vector * lanes))
        other_lanes = minimum(self.gpu.warp_size // lanes, slow)
        sides = (vector, lanes, warps), (1, other_lanes, maximum(minimum(self.warps // warps, slow // other_lanes), 1))
        return {dim: Side(*side, self.tile((dim,)) / (side[1] * side[2])) for dim, side in zip(dims, sides)}

    def _multiplied(self, rows: int, cols: int, is_result: bool) -> dict[int, Side]:
        """As the tensor cores give a result, or take a left operand, which each warp on its rows needs whole."""
        down = maximum(minimum(self.warps, self.blocks[rows] // WARP_ROWS), 1)
        lanes = min(ROW_LANES, self.gpu.warp_size)
        sides = {cols: (2, lanes, self.warps // down if is_result else 1), rows: (1, self.gpu.warp_size // lanes, down)}
        return {dim: Side(*side, maximum(self.blocks[dim] / (side[1] * side[2]), 1)) for dim, side in sides.items()}

    def _home(self, dims: frozenset[int]) -> tuple[dict[int, Side], bool]:
        """The layout in which values of these dims are computed, and whether it is that of a matmul."""
        for is_result in (True, False):
            for rows, inner, cols in (matmul.dims for matmul in self.matmuls if matmul.kind != "plain"):
                if dims <= {rows, cols if is_result else inner}:
                    return self._multiplied(rows, cols if is_result else inner, is_result), True
        tile = next((access.dims for access in self.accesses if dims <= set(access.dims)), tuple(dims))
        is_led = any(access.leads for access in self.accesses if access.dims == tile)
        return self.blocked(tile if is_led else tuple(sorted(tile, reverse=not self.profile.is_column_major))), False

    def per_thread(self, dims: Dims) -> Numbers:
        return math.prod(self.home(frozenset(dims))[0][dim].count for dim in dims)

    def tile(self, dims: Dims) -> Numbers:
        return math.prod(self.blocks[dim] * self.segments[dim] for dim in dims)

    # The events of one turn

    def _copies(self, is_load: bool) -> Numbers:
        return (self.tilings.copies_loads if is_load else self.tilings.copies_stores) > 0

    def _is_copied(self, access: Access) -> Numbers:
        return self._copies(access.is_load) if access.has_descriptor else np.False_

    def _add(self, events: Events, times: Numbers) -> None:
        for name, count in events.items():
            self.events[name] += count * times

    def _traffic(self, access: Access, times: Numbers) -> tuple[Events, Numbers]:
        """Also whether it streams through memory, and does not mostly hit a cache."""
        own, (pieces, size) = access.bytes / (self.programs * times), _footprint(access, self.filled)
        useful = math.prod(self.filled[dim] for dim in access.dims) * access.itemsize
        is_streamed = (2 * own > minimum(pieces * size, useful)) | (not access.is_load and access.bytes > 0)
        moved = _touched(access, pieces, size, SECTOR_BYTES) * SECTOR_BYTES * (access.atomic_share or 1)
        events, unused = {"pieces": is_streamed * pieces}, maximum(moved - useful, 0)
        events["ragged_pieces"] = events["pieces"] * max(1 - access.alignment * access.itemsize / SECTOR_BYTES, 0)
        if access.is_reread:
            events["reread_bytes"] = is_streamed * moved
        if access.is_operand or access.atomic_share:
            events["fetched_bytes" if access.is_operand else "atomic_bytes"] = moved
        elif not access.is_load:
            events["unwritten_bytes"] = unused
        elif (access.bytes or access.table_bytes) and not access.is_reread:
            events["loaded_bytes"] = moved  # a window's later loads find their sectors in the first-level cache
        # Programs that loop drift apart, so one does not find in the cache what its neighbour left of a sector.
        events["unshared_bytes"] = is_streamed * unused * (times > DRIFTING_TURNS)
        if (misses := 1 - self.gpu.cache_bytes / max(2 * access.table_bytes, 1)) > 0:
            events["gathered_bytes"] = maximum(moved - own, 0) * misses * (1 + bool(access.atomic_share))
        return events, is_streamed

    def _conversion(self, access: Access, sides: dict[int, Side], is_staged: Numbers) -> Events:
        """Where an access has a layout of its own, its values change threads through shared memory."""
        (home, is_multiplied), first = self.home(frozenset(access.dims)), access.dims[0]
        if sides is not home and not access.is_direct:
            size = self.tile(access.dims) * access.itemsize
            passing = minimum(size, CONVERTED_BYTES * self.warps**2) if is_multiplied else size
            self.scratch = maximum(self.scratch, passing * ~self._is_copied(access))
            return {"converted_words": size / (WORD_BYTES * self.threads) * ~is_staged, "barriers": ~is_staged}
        if len(access.dims) == len(home) or access.is_looked_up:
            return {}
        side, block = home[first], self.blocks[first]  # of a vector that is broadcast over the tile
        widest = where(self.segments[first] > 1, self.gpu.vector_bytes // access.itemsize, self._vector(access))
        is_other = (minimum(widest, block // self.threads) != side.vector) | (side.lanes * side.warps != self.threads)
        is_converted = (block >= self.threads) & is_other & (self.tile(tuple(home)) > self.tile(access.dims))
        return {"converted_vectors": is_converted * self.segments[first]}

    def _pointers(self, access: Access, is_staged: Numbers, in_flight: Numbers) -> Events:
        """If its threads make the access themselves."""
        first, (step, run, _), waits = access.dims[0], access.strides[0], ~is_staged
        home, is_multiplied = self.home(frozenset(access.dims))
        is_turned = access.dims[1:] and access.leads and (is_multiplied or first != next(iter(home)))
        events = self._conversion(access, sides := self.blocked(access.dims) if is_turned else home, is_staged)
        elements, side = math.prod(sides[dim].count for dim in access.dims), sides[first]
        if step == 0:  # one value serves a whole block, or if it is looked up, a whole vector
            served = minimum(run & -run, side.vector) if access.is_looked_up else 1
            elements = elements / where(run % self.blocks[first] == 0, side.count, served)
        count = elements / (vector := minimum(self._vector(access), side.vector))
        by_warp = {dim: minimum(sides[dim].lanes * sides[dim].vector, self.filled[dim]) for dim in access.dims}
        pieces, size = _footprint(access, by_warp)
        lines = minimum(_touched(access, pieces, size, LINE_BYTES), self.gpu.warp_size)
        scalars, words = count * (vector == 1), elements * maximum(access.itemsize / WORD_BYTES, 1 / vector) * waits
        events |= {"vector_accesses": count - scalars, "scalar_accesses": scalars}
        events["lines"] = count * maximum(lines - 1, 0) * (access.atomic_share or 1) * waits
        events["addresses"] = scalars * maximum(in_flight, 1)
        if access.is_load:
            events |= {"loads": count * waits, "hoisted_words": words, "loaded_words": words * in_flight}
            events["queued_loads"] = maximum(count - LOADS_IN_FLIGHT, 0) * waits
            events["operand_scalars"] = scalars * waits * access.is_operand
            events["staged_lines"] = count * lines * is_staged
            events["staged_addresses"] = count * is_staged / self.segments[first]  # those differ by constants
            return events
        if not access.atomic_share:  # the cache takes each instruction's part of a sector alone
            sectors = minimum(_touched(access, pieces, size, SECTOR_BYTES), self.gpu.warp_size)
            filled = self.gpu.warp_size * vector * access.itemsize / SECTOR_BYTES
            events["partial_sectors"] = count * maximum(sectors - filled - 1, 0) * self.warps
        return events | {"stored_words": words * in_flight}

    def _count_combine(self, combine: Combine) -> None:
        events, (op, dims, words) = self.events, combine
        side, elements = self.home(frozenset(dims))[0][dims[0]], self.per_thread(dims)
        rows, steps, is_shared = elements / side.count, np.log2(side.lanes), side.warps > 1
        if op == "sort":  # a bitonic network. Its stages for one bit stay in a thread, a warp or the program
            bits = (np.log2(self.blocks[dims[0]] / math.prod(side[:count])) for count in range(4))
            stages, beyond_vector, beyond_lanes, beyond_warps = (n * (n + 1) / 2 for n in bits)
            events["sorting_stages"] += elements * stages * words
            events["sorted_exchanges"] += elements**2 * (beyond_lanes - beyond_warps)  # they meet in the same banks
            events["shuffle_steps"] += beyond_vector - beyond_lanes
            events["barriers"] += 2 * (beyond_lanes - beyond_warps)
            return
        runs = words * side.count / side.vector if op == "scan" else 1  # each of a thread's runs is scanned alone
        events["shuffle_steps"] += runs * steps + np.log2(side.warps)
        events["barriers"] += is_shared / 2
        events["exchanged_values"] += is_shared * runs * rows
        events["exchanged_totals"] += is_shared * runs * rows * (side.warps if op == "scan" else np.log2(side.warps))

    def _count_matmul(self, matmul: Matmul) -> None:
        events, (rows, inner, cols), itemsize = self.events, (self.blocks[dim] for dim in matmul.dims), matmul.itemsize
        products, left, right = rows * inner * cols, rows * inner * itemsize, inner * cols * itemsize
        self.unsure = maximum(self.unsure, (left + right) * (itemsize != 2))  # these may be turned in shared memory
        if matmul.kind == "plain":  # each thread reads the sides of its own square of the tile
            side = inner * np.sqrt(rows * cols / self.threads)
            events["plain_products"] += products / self.threads
            events["plain_words"] += side
            events["conflicting_reads" if matmul.is_along_inner[1] else "plain_reads"] += side * self.threads
            return
        is_small = rows < GROUP_ROWS  # for a warp group's asynchronous multiply, so each warp takes the older one
        events["multiplies"] += 1
        events["waiting_warps"] += matmul.is_computed[0] * self.warps  # all wait for the operand's last lane
        # Registers hold a computed left operand. The older multiply takes both from there, with the left in every warp.
        events["operand_words"] += left * matmul.is_computed[0] * ~is_small / (WORD_BYTES * self.threads)
        is_unpacked = is_small & any(matmul.is_computed)
        events["small_operand_words"] += is_unpacked * (left * self.warps + right) / (WORD_BYTES * self.threads)
        events["products"] += products * itemsize / 2
        events["small_products"] += products * itemsize / 2 * is_small
        events["small_steps"] += is_small * inner * itemsize / 32
        events["promoted_products"] += products * (matmul.kind == "promoted")
        events["operand_bytes"] += left * (not matmul.is_computed[0]) + right * maximum(rows // GROUP_ROWS, 1)
        is_turned = [itemsize != 2 and not along for along in matmul.is_along_inner]  # tensor cores turn the others
        events["transposed_elements"] += (is_turned[0] * left + is_turned[1] * right) / (itemsize * self.threads)
        is_stored = ((matmul.is_computed[1] & ~is_small) | is_turned[1]) & (not matmul.shares_right)
        events["rewritten_words"] += right * is_stored / (WORD_BYTES * self.threads)
        events["fences"] += is_stored
        self.kept = self.kept + right * is_stored  # a warp group takes only a left operand from registers

    def _count_accesses(self, stretch: Stretch, times: Numbers, entries: Numbers, unroll: Numbers) -> Numbers:
        """Gives whether some loads are prefetched."""
        events, tilings, loop = self.events, self.tilings, stretch.innermost
        is_pipelined = waits = np.zeros_like(self.warps, dtype=bool)
        # A warp group's multiply still reads its stage while the next is filled.
        is_asynchronous = (tilings.row_block >= GROUP_ROWS) & any(m.kind != "plain" for m in stretch.matmuls)
        staged = repeats = 0.0
        for access, count in Counter(stretch.accesses).items():
            is_copied, size = self._is_copied(access), self.tile(access.dims) * access.itemsize
            can_stage = bool(access.is_load and loop and (loop.stages or access.is_operand))
            moves_words = is_copied | (self._vector(access) * access.itemsize >= WORD_BYTES)
            fills_words = is_copied | (not access.is_direct) | (size >= WORD_BYTES * self.threads)
            is_staged = (tilings.stages > 1) & can_stage & moves_words & fills_words
            traffic, is_streamed = self._traffic(access, times)
            self._add(traffic | {"copies": is_copied}, count)
            self._add(self._pointers(access, is_staged, is_streamed * (1 + unroll) / 2), count * ~is_copied)
            staged = staged + count * size * is_staged * (tilings.stages - 1 + (is_asynchronous & access.is_direct))
            self.kept = self.kept + count * size * ~is_staged * (access.is_direct if access.is_load else is_copied)
            is_pipelined, waits = is_pipelined | is_staged, waits | (~is_staged & access.is_load)
            repeats = repeats + count * (access.is_load and not access.bytes) * ~is_copied
        self.staged = maximum(self.staged, staged)
        events["hoisted_words"] *= HOISTED_LOADS / maximum(events.pop("loads", 0), HOISTED_LOADS)
        is_cached = all(access.is_reread or not access.bytes for access in stretch.accesses if access.is_load)
        is_cached &= not self.profile.is_column_major  # timings show no shorter wait for a tile's many pieces
        trips = waits * stretch.chain / minimum(unroll, maximum(times, 1))
        events["cached_trips" if is_cached else "trips"] += trips * (1 - tilings.prefetches)
        events["window_loads"] += repeats**0.5 * waits * (1 - tilings.prefetches)
        events["stalls"] += waits & is_pipelined  # the other loads have filled the queues ahead of these
        events["near_trips"] += trips * tilings.prefetches
        events["prefetched_trips"] += is_pipelined / maximum(tilings.stages - stretch.chain, 0.5)
        events["pipeline_starts"] += is_pipelined * (1 - tilings.is_flat) * entries / times * bool(stretch.loops)
        return is_pipelined

    def _count_stretch(self, stretch: Stretch, turns: Sequence[Numbers], usage: Usage) -> None:
        events, times, totals = self.events, math.prod(turns), defaultdict[Dims, float](float)
        copies = self.tilings.unroll if stretch.innermost else 1
        is_stepped = self.tilings.col_block == 1  # its loads are made ahead. No other passes a store
        unroll = where(is_stepped | all(access.is_load for access in stretch.accesses), copies, 1)
        loaded = (self.per_thread(a.dims) * max(a.itemsize / WORD_BYTES, 1) for a in stretch.accesses if a.is_load)
        events["live_words"] += is_stepped * self.tilings.is_looped * copies * sum(loaded)
        is_pipelined = self._count_accesses(stretch, times, math.prod(turns[:-1]), unroll)
        for (kind, dims), count in stretch.work.items():
            events[kind] += self.per_thread(dims) * count
            totals[dims] += count * (kind != "window_masks")
        for dims, count in totals.items():
            elements = self.per_thread(dims)
            events["temporaries"] += elements * min(count, MOST_TEMPORARIES)
            events["unrolled_temporaries"] += elements * min(count, MOST_TEMPORARIES) * (unroll - 1)
            events["code"] += elements * count * copies / times
        for combine in stretch.combines:
            self._count_combine(combine)
        if stretch.combines and self.matmuls and not stretch.matmuls:  # the tensor cores stand idle meanwhile
            events["folded_sums"] += max((self.per_thread(each.dims) for each in stretch.combines), key=np.sum)
        for matmul in stretch.matmuls:
            self._count_matmul(matmul)
        events["code"] += (4 * events["vector_accesses"] + 8 * events["scalar_accesses"]) * copies / times
        usage.add(events, times, is_pipelined)
        events.clear()

    # All turns

    def _turns(self, dim: int | None, likely: tuple[float, float]) -> Numbers:
        if dim is None:
            return likely[0]
        spanned = maximum(self.tilings.row_block / self.blocks[dim], 1)
        return np.clip(likely[0] * self.turns[dim] + likely[1] * spanned, 1e-3, self.turns[dim])

    def usage(self) -> Usage:
        profile, loops = self.profile, [loop for stretch in self.profile.stretches for loop in stretch.loops]
        usage = Usage(self.programs, self.warps, is_uneven=any(share < 1 and spans < 0 for _, (share, spans) in loops))
        for stretch in profile.stretches:
            if stretch.accesses or stretch.work or stretch.combines or stretch.matmuls:
                share = [1 / self.counts.get("col_block", 1)] * stretch.is_first_only
                share += [minimum(SETUPS * self.gpu.processors / self.programs, 1)] * stretch.is_setup
                self._count_stretch(stretch, share + [self._turns(*loop) for loop in stretch.loops], usage)
        live = (sum(words * self.per_thread(dims) for dims, words in each) for each in profile.live)
        usage.add({"programs": 1, "loops": bool(loops), "multiplying_programs": bool(self.matmuls)})
        descriptors = sum(map(self._copies, profile.descriptors.values()))
        usage.add({"live_words": functools.reduce(maximum, live, 0), "descriptors": descriptors})
        usage.add({"prefetches": profile.prefetches * self.tilings.prefetches})
        passing = where(self.tilings.is_flat, self.staged + self.scratch, maximum(self.staged, self.scratch))
        usage.shared_bytes = self.kept + passing
        # A launch drops stages if it runs out of shared memory, but not those that a loop has set for itself.
        if any(stretch.innermost and stretch.innermost.stages and stretch.matmuls for stretch in profile.stretches):
            usage.fits = self.kept + self.staged + self.scratch + self.unsure <= self.gpu.shared_bytes
        return usage


def usage_of(profile: Profile, tilings: Tiling, split: str, gpu: Gpu) -> Usage:
    """`split` names the setting of the dim that a span divides."""
    return _Tally(profile, tilings, split, gpu).usage()
