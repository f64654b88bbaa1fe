"""The cost model for nests with dots: how long a tiling takes, and how long the library would.

A step along the inner axis takes as long as the slowest of the tensor cores, shared memory, the second-level cache and
the instructions that prepare its operands. Another program on the processor hides a program's waits. It was not seen
to hide an epilogue's arithmetic, so that is added to the steps.
"""

import math
from typing import NamedTuple

from fusegen.ir.index import volume
from fusegen.ir.program import Loop
from fusegen.ir.sizes import Hints
from fusegen.scheduler.cost.counts import access_bytes, instructions, traffic
from fusegen.scheduler.cost.model import RESERVED_SHARED_BYTES, combined, least_microseconds, register_limit
from fusegen.scheduler.cost.product_profile import ProductProfile, Steps, step_of
from fusegen.scheduler.cost.usage import SCALAR_ACCESS, WORD_BYTES
from fusegen.scheduler.plans import Looped, Tiling
from fusegen.scheduler.target import Gpu

GROUP_ROWS, GROUP_WARPS = 64, 4  # of a warp group's asynchronous multiply; smaller tiles take the older instruction
WARP_ROWS = GROUP_ROWS // GROUP_WARPS
# Shares of a peak rate.
OLD_MULTIPLY = 0.6  # of the tensor cores', by that instruction
PROMOTED = 0.55  # of theirs for fp8, if each step's sums are moved to float32
PLAIN_MULTIPLY = 0.68  # of the float32 lanes', without tensor cores
STREAMING = 0.88  # of the memory's
BEST_SHARE = 0.85  # of the tensor cores', which no tiling exceeds
# Cycles.
LOAD_CYCLES = 1850  # until a tile has arrived, while others are on their way
START_CYCLES = 1250  # until the first has
OLD_MULTIPLY_CYCLES = 50  # until the next can add to its sums, with the reads of its operands
COPY_CYCLES = 200  # between two copies by one processor's engine
DESCRIPTOR_CYCLES = 3000  # to make one
TILE_CYCLES = 700  # to find a tile, and to drain the tensor cores at its end
SEGMENT_CYCLES = 400  # to find a tile's segment
EPILOGUE_LOAD_CYCLES = 1100
# Cycles for each instruction, with as few warps as a product leaves room for.
POINTER_CYCLES = 4.7
PREPARING_CYCLES = 2.9
EPILOGUE_CYCLES = 1.65
# Instructions.
CONVERTING = 1.0  # for each word that changes its layout through shared memory
FOLDING = 14  # for each of a thread's rows in a fold: the shuffles, and the merge into the running state
# Shared memory.
CONVERTED_BYTES = 512  # times the square of the warps, for a change of layout
PLAIN_READS = 1.8  # without tensor cores, for each side of a thread's own square of the tile
BANK_CONFLICTS = 4.8  # in those reads, if the right operand lies along the inner axis
# Registers.
BASE_REGISTERS = 30
LOADED_LIVE, STORED_LIVE = 1.2, 0.3  # for each word that an epilogue loads, and that it stores through pointers
# The library has more tile sizes than we do, and shares the last wave's work out. So it runs near its limits.
LIBRARY_SHARES = {1: 0.72, 2: 0.84, 4: 0.86}  # of the multiplying rate, by the size of the operands' type
GROUPED_SHARE = 0.76  # of that again
UNALIGNED_SHARE = 0.25  # of both rates, if an access cannot be vectorised
LIBRARY_TILE_STEPS = 0.7  # what a tile's epilogue costs it, in steps of 64
LIBRARY_START_CYCLES = 4500
LIBRARY_WHOLE_LENGTH = 4096  # it splits a longer inner axis if the card would idle, and adds up in a second kernel


def _is_plain(steps: Steps) -> bool:
    """Whether it runs without tensor cores."""
    return steps.operands[0].itemsize == WORD_BYTES and steps.precision == "exact"


def _peak_rate(steps: Steps, gpu: Gpu) -> float:
    """Multiply-adds in a cycle."""
    lanes = gpu.schedulers * gpu.warp_size
    return lanes if _is_plain(steps) else gpu.tensor_products * 2 / steps.operands[0].itemsize


def _rate(steps: Steps, tiling: Tiling, gpu: Gpu) -> float:
    if _is_plain(steps):
        return _peak_rate(steps, gpu) * PLAIN_MULTIPLY
    is_promoted = steps.operands[0].itemsize == 1 and steps.precision == "exact"
    is_old = tiling.row_block < GROUP_ROWS
    return _peak_rate(steps, gpu) * PROMOTED**is_promoted * OLD_MULTIPLY**is_old


class _Use(NamedTuple):
    """Of one tile."""

    busy: float  # cycles for which it keeps the busiest of a processor's units from other programs
    alone: float  # cycles that it takes if it has the processor to itself
    shared_bytes: float
    registers: float
    descriptors: int


def _operand_reads(steps: Steps, tiling: Tiling, threads: int) -> float:
    """Elements that the dots read from shared memory, for each position on the inner axis."""
    rows, cols = tiling.row_block, tiling.col_block
    if not _is_plain(steps):
        return steps.dots * (rows + max(rows // GROUP_ROWS, 1) * cols)
    conflicts = BANK_CONFLICTS if any(o.side and o.is_along_inner for o in steps.operands) else 1
    return steps.dots * math.sqrt(rows * cols * threads) * PLAIN_READS * conflicts


def _main_loop(steps: Steps, tiling: Tiling, is_chunked: bool, gpu: Gpu) -> _Use:
    assert tiling.multiply
    sides, itemsize = (tiling.row_block, tiling.col_block), steps.operands[0].itemsize
    inner, threads = step_of(steps.length, itemsize, tiling.multiply.inner_block), tiling.warps * gpu.warp_size
    count = -(-(tiling.span if is_chunked and tiling.span else steps.length) // inner)
    shared = _operand_reads(steps, tiling, threads) * inner * itemsize
    is_blocked = count > 1 and itemsize != 2 and steps.precision == "exact"  # each step then has a sum of its own
    registers = math.prod(sides) / threads * steps.dots * (1 + is_blocked / 2)
    fetched = issued = staged = 0.0
    descriptors = 0
    for operand in steps.operands:
        elements = sides[operand.side] * inner
        is_kept = count == 1 and operand.side == 0 and isinstance(tiling.kind, Looped)  # from one tile to the next
        for load in operand.loads:
            is_copied = load.has_block and tiling.multiply.copies_loads
            descriptors += is_copied
            fetched += elements * load.itemsize * (not is_kept)
            issued += elements * load.instructions * POINTER_CYCLES * (not is_copied and not is_kept)
            staged += elements * load.itemsize * (1 if is_kept else tiling.stages)
            registers += elements / threads * (load.instructions == SCALAR_ACCESS)
        copies = 1 if operand.side else max(tiling.warps * WARP_ROWS // tiling.row_block, 1)  # warps on the same rows
        issued += elements * operand.instructions * copies * PREPARING_CYCLES * (not is_kept)
        if operand.instructions:  # it is read from shared memory, and a right operand is then put back
            shared += elements * operand.itemsize * (1 + operand.side)
            staged += elements * operand.itemsize * operand.side
            registers += elements / threads * operand.itemsize / WORD_BYTES
    multiplying = steps.dots * math.prod(sides) * inner / _rate(steps, tiling, gpu)
    moving = shared / gpu.shared_bytes_per_cycle, fetched / gpu.tile_bytes_per_cycle
    issuing = issued / (gpu.schedulers * gpu.warp_size)
    ahead = max(tiling.stages - 1 - any(operand.is_gathered for operand in steps.operands), 1)
    working = max(combined(multiplying, *moving), descriptors * COPY_CYCLES)
    chained = (inner / WARP_ROWS * OLD_MULTIPLY_CYCLES + gpu.barrier_cycles) * (tiling.row_block < GROUP_ROWS)
    step = combined(working + issuing, chained, LOAD_CYCLES / ahead)
    waiting = START_CYCLES * (not tiling.multiply.is_flat)
    return _Use(count * combined(working, issuing), count * step + waiting, staged, registers, descriptors)


def _epilogue(profile: ProductProfile, tiling: Tiling, gpu: Gpu) -> _Use:
    assert tiling.multiply
    elements = tiling.row_block * tiling.col_block
    copied = [store for store in profile.stores if store.has_block and tiling.multiply.copies_stores]
    stored = [store for store in profile.stores if store not in copied]
    pointed = [*profile.loads, *stored]
    issued = profile.instructions + sum(access.instructions for access in pointed)
    issued += CONVERTING * sum(access.itemsize / WORD_BYTES for access in (*pointed, *pointed, *copied))
    issued += profile.folds * FOLDING * 4 / tiling.col_block  # four lanes share a row
    issuing = issued * EPILOGUE_CYCLES / (gpu.schedulers * gpu.warp_size)
    computing = issuing * elements
    computing = combined(computing, profile.special / gpu.special_lanes * elements)
    # Exponentials wait for a fold's maximum, so only the processor's other warp groups overlap them.
    other_groups = tiling.multiply.resident * tiling.warps // GROUP_WARPS - 1
    special = profile.special / gpu.special_lanes * elements * profile.folds / max(other_groups, 1)
    rates = gpu.tile_bytes_per_cycle, gpu.atomic_bytes_per_cycle
    moving = elements * sum(access.itemsize / rates[access.is_atomic] for access in pointed)
    waiting = TILE_CYCLES + SEGMENT_CYCLES * (profile.segments > 1) + EPILOGUE_LOAD_CYCLES * len(profile.loads)
    converted = min(elements * max((a.itemsize for a in pointed), default=0), CONVERTED_BYTES * tiling.warps**2)
    shared = converted * tiling.multiply.is_flat + elements * sum({store.itemsize for store in copied})
    live = LOADED_LIVE * sum(a.itemsize for a in profile.loads) + STORED_LIVE * sum(a.itemsize for a in stored)
    live = live / WORD_BYTES + any(access.instructions == SCALAR_ACCESS for access in pointed)  # with their addresses
    registers = live * elements / (tiling.warps * gpu.warp_size)
    return _Use(max(computing, moving), waiting + computing + special + moving, shared, registers, len(copied))


def _uses(profile: ProductProfile, tiling: Tiling, gpu: Gpu) -> list[_Use]:
    loops = (_main_loop(steps, tiling, not profile.folds, gpu) for steps in profile.loops)
    return [*loops, _epilogue(profile, tiling, gpu)]


def resident_programs(profile: ProductProfile, tiling: Tiling, gpu: Gpu) -> int:
    """How many fit on a processor."""
    uses, threads = _uses(profile, tiling, gpu), tiling.warps * gpu.warp_size
    registers, shared = BASE_REGISTERS + sum(use.registers for use in uses), sum(use.shared_bytes for use in uses)
    if registers > register_limit(tiling.warps, gpu):
        return 0
    by_shared_memory = (gpu.shared_bytes + RESERVED_SHARED_BYTES) // (shared + RESERVED_SHARED_BYTES)
    return int(min(gpu.max_threads // threads, gpu.registers // (threads * registers), by_shared_memory))


def tile_count(profile: ProductProfile, tiling: Tiling) -> int:
    """Each segment ends in a tile that is half empty."""
    row_tiles = -(-profile.rows // tiling.row_block) + (profile.segments // 2)
    return profile.batch * row_tiles * -(-profile.cols // tiling.col_block)


def memory_cycles(moved_bytes: float, gpu: Gpu) -> float:
    return moved_bytes / (STREAMING * gpu.bytes_per_microsecond) * gpu.cycles_per_microsecond


def product_microseconds(profile: ProductProfile, tiling: Tiling, gpu: Gpu) -> float:
    """With the launch that a split adds."""
    assert tiling.multiply
    uses = _uses(profile, tiling, gpu)
    items, turns, partial_bytes = tile_count(profile, tiling), 1, 0
    if profile.folds:  # a program takes several tiles of a row in turn
        turns = -(-(tiling.span or profile.cols) // tiling.col_block)
        chunks = -(-profile.cols // (turns * tiling.col_block))
        items = items // -(-profile.cols // tiling.col_block) * chunks
        partial_bytes = bool(tiling.span) * chunks * profile.rows * profile.folds * WORD_BYTES
    elif tiling.span:
        chunks = -(-profile.loops[0].length // tiling.span)
        items, partial_bytes = items * chunks, chunks * profile.rows * profile.cols * profile.loops[0].dots * WORD_BYTES
    programs = min(items, tiling.multiply.resident * gpu.processors)
    busy = sum(use.busy for use in uses)
    alone = sum(use.alone for use in uses) * math.ceil(items / programs)
    working = alone if programs <= gpu.processors else combined(busy * math.ceil(items / gpu.processors), alone)
    starting = gpu.launch_cycles + START_CYCLES + DESCRIPTOR_CYCLES * sum(use.descriptors for use in uses)
    cycles = combined(turns * working, memory_cycles(profile.bytes + partial_bytes, gpu)) + starting
    return cycles / gpu.cycles_per_microsecond + (least_microseconds(partial_bytes, gpu) if tiling.span else 0)


def _multiplying_cycles(profile: ProductProfile, gpu: Gpu, extra_length: float = 0) -> float:
    results = profile.batch * profile.rows * profile.cols / gpu.processors
    return sum(results * steps.dots * (steps.length + extra_length) / _peak_rate(steps, gpu) for steps in profile.loops)


def least_product_microseconds(profile: ProductProfile, gpu: Gpu) -> float:
    """No tiling is predicted to take less."""
    cycles = combined(_multiplying_cycles(profile, gpu) / BEST_SHARE, memory_cycles(profile.bytes, gpu))
    return (cycles + gpu.launch_cycles + START_CYCLES) / gpu.cycles_per_microsecond


def library_microseconds(bare: ProductProfile, gpu: Gpu) -> float:
    (steps,) = bare.loops
    share = LIBRARY_SHARES[steps.operands[0].itemsize] * GROUPED_SHARE ** (bare.segments > 1 or steps.is_bounded)
    accesses = (*bare.stores, *(load for operand in steps.operands for load in operand.loads))
    is_unaligned = not _is_plain(steps) and any(access.instructions == SCALAR_ACCESS for access in accesses)
    cycles = combined(_multiplying_cycles(bare, gpu, 64 * LIBRARY_TILE_STEPS) / share, memory_cycles(bare.bytes, gpu))
    tiles = bare.batch * bare.segments * math.prod(-(-side // GROUP_ROWS) for side in (bare.rows, bare.cols))
    launches = 1 + (steps.length > LIBRARY_WHOLE_LENGTH and 2 * tiles <= gpu.processors)
    starting = launches * (gpu.launch_cycles + gpu.overlapped_cycles) + LIBRARY_START_CYCLES
    return (cycles / UNALIGNED_SHARE**is_unaligned + starting) / gpu.cycles_per_microsecond


def loop_microseconds(loop: Loop, hints: Hints, gpu: Gpu) -> float:
    """Of a product's neighbour, which is not tiled yet. It is taken to run at the limit of memory or of arithmetic."""
    everywhere = set(loop.axes)
    issued = instructions(node for node in loop.nodes if node.axes == everywhere) * hints(volume(everywhere))
    atomic = sum(access_bytes(store, hints) for store in loop.stores if store.data[1])
    working = max(issued / (gpu.schedulers * gpu.warp_size), atomic / gpu.atomic_bytes_per_cycle) / gpu.processors
    cycles = combined(memory_cycles(traffic(loop, hints), gpu), working)
    return least_microseconds(0, gpu) + cycles / gpu.cycles_per_microsecond
