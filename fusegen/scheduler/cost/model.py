"""Turns a kernel's usage of the card into a time. Tiling, splitting, fusion and the tuner all rank by it.

The programs that are resident on a processor share its memory bandwidth and its pipelines, and each also waits for its
own loads and barriers. A wave of programs takes as long as the slowest of those three, and somewhat longer where they
are close.
"""

from fusegen.scheduler.cost.usage import Usage
from fusegen.scheduler.target import Gpu

OVERLAP = 4.3  # the order of the norm that combines limits: 1 would be no overlap, and infinity a perfect one
PIECE_BYTES = 18  # of bandwidth, lost at each jump to another stretch of memory
RAGGED_LOAD_BYTES, RAGGED_STORE_BYTES = 8, 40  # and at each such jump that divides a sector
USABLE_CACHE = 0.45  # the share of the second-level cache in which a row survives; data is kept in both of its halves
IN_LOCKSTEP = 0.11  # the share of a program's use of memory and pipelines that its own warps cannot overlap
ALONE_IN_LOCKSTEP = 0.9  # and if it is alone on its processor, with barriers in its loop
QUEUEING = 0.35  # the share of the other programs' traffic that a load waits behind
SPILL_INSTRUCTIONS = 46  # for each register beyond the limit, in each turn
REGISTER_DOUBT = 1.3  # ptxas may take this many times the estimated registers
REGISTER_UNIT, RESERVED_SHARED_BYTES = 8, 1024


def combined(*cycles: float) -> float:
    return sum(n**OVERLAP for n in cycles) ** (1 / OVERLAP)


def register_limit(warps: int, gpu: Gpu) -> int:
    return min(gpu.max_thread_registers, gpu.registers // (warps * gpu.warp_size))


def _cycles(usage: Usage, registers: float, gpu: Gpu) -> float:
    threads, limit = usage.warps * gpu.warp_size, register_limit(usage.warps, gpu)
    allocated = threads * min(-(-registers // REGISTER_UNIT) * REGISTER_UNIT, limit)
    by_shared_memory = (gpu.shared_bytes + RESERVED_SHARED_BYTES) // (usage.shared_bytes + RESERVED_SHARED_BYTES)
    resident = min(gpu.max_programs, gpu.max_threads // threads, gpu.registers // allocated, by_shared_memory)
    if not (wave := resident * gpu.processors):
        return float("inf")
    hits = min(USABLE_CACHE * gpu.cache_bytes / max(min(wave, usage.programs) * usage.reread_bytes, 1), 1)
    moved = usage.bytes + (1 - hits) * usage.reread_bytes + PIECE_BYTES * usage.pieces
    moved += RAGGED_LOAD_BYTES * usage.ragged_loads + RAGGED_STORE_BYTES * usage.ragged_stores
    memory = moved * gpu.processors * gpu.cycles_per_microsecond / gpu.bytes_per_microsecond
    instructions = usage.instructions + SPILL_INSTRUCTIONS * max(registers - limit, 0) * usage.round_trips
    pipelines = combined(
        usage.warps * instructions / gpu.schedulers,
        threads * usage.special / gpu.special_lanes,
        usage.warps * usage.lines,
        usage.cache_bytes / gpu.cache_bytes_per_cycle,
        usage.atomic_bytes / gpu.atomic_bytes_per_cycle,
        gpu.dispatch_cycles,
    )
    queueing = QUEUEING * min(resident, usage.programs / gpu.processors) * memory
    loading = usage.round_trips * gpu.memory_cycles + IN_LOCKSTEP * memory + queueing
    computing = instructions * gpu.instruction_cycles + IN_LOCKSTEP * pipelines
    computing += usage.barriers * gpu.barrier_cycles + usage.shuffle_steps * gpu.shuffle_cycles
    lifetime = max(loading, computing) if usage.is_pipelined else loading + computing
    if resident == 1 and usage.barriers >= usage.round_trips > 1 and not usage.is_pipelined:
        lifetime = max(lifetime, ALONE_IN_LOCKSTEP * (memory + pipelines))
    full_waves, rest = divmod(usage.programs, wave)
    last = combined(rest / gpu.processors * memory, -(-rest // gpu.processors) * pipelines, lifetime) if rest else 0
    return full_waves * combined(resident * memory, resident * pipelines, lifetime) + last


def microseconds(usage: Usage, gpu: Gpu) -> float:
    """The mean for two guesses at the registers, so that a tiling on the edge of losing occupancy ranks lower."""
    cycles = (_cycles(usage, usage.registers, gpu) + _cycles(usage, usage.registers * REGISTER_DOUBT, gpu)) / 2
    return (cycles + gpu.launch_cycles + usage.code * gpu.fetch_cycles) / gpu.cycles_per_microsecond


def least_microseconds(moved_bytes: int, gpu: Gpu) -> float:
    """For a kernel that only moves these bytes."""
    waiting = (gpu.launch_cycles + gpu.memory_cycles) / gpu.cycles_per_microsecond
    return waiting + moved_bytes / gpu.bytes_per_microsecond
