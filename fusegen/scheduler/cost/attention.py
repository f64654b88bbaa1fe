"""The cost model for nests that walk along their scores."""

import math
from typing import NamedTuple

from fusegen.ir.expr import SOFTMAX_WALKS, WALKS, Expr, walk
from fusegen.ir.index import Axis, volume
from fusegen.ir.ops import special_cost_of
from fusegen.ir.sizes import Hints, next_power_of_2
from fusegen.lowering.ops.reducing.masks import usual_form
from fusegen.scheduler.attention.ranges import grain_of
from fusegen.scheduler.cost.counts import instructions
from fusegen.scheduler.cost.model import RESERVED_SHARED_BYTES, combined, least_microseconds, register_limit
from fusegen.scheduler.cost.products import GROUP_ROWS, OLD_MULTIPLY, PLAIN_MULTIPLY, memory_cycles
from fusegen.scheduler.cost.usage import WORD_BYTES
from fusegen.scheduler.plans import Nest, Tiling
from fusegen.scheduler.target import Gpu

SMALLEST = 16  # side of a tile that tensor cores take
ONLINE_SOFTMAX = 5  # instructions for each score
MASKED_SHARE = 0.4  # of the walk, taken to be left by a mask
# Cycles.
STEP_CYCLES = 750  # a step's waits for the tensor cores, and its barriers
PROGRAM_CYCLES = 5500  # a program's first loads, the filling of its pipelines, and its stores
LOAD_CYCLES = 1850
SCORE_CYCLES = 1.3  # for each instruction on a score
COPY_CYCLES = 1.0  # for each instruction that loads an operand
# Registers.
BASE_REGISTERS = 46
SCORE_LIVE = 1.35  # for each of a thread's scores in each dot
SUM_LIVE = 1.1  # for each of its sums
HARMLESS_SPILLS = 20


class WalkProfile(NamedTuple):
    batch: int
    rows: int
    cols: int  # of the scores
    length: int  # of the walk
    itemsize: int
    is_plain: bool  # it multiplies without tensor cores
    scored: tuple[int, ...]  # the padded widths of the dots that give scores
    mixed: tuple[int, ...]  # and of the sums that the scores weigh
    kept: int  # elements in each row of the operands that a program loads once
    fetched: int  # and in each row of those that it loads at each step
    loads: tuple[int, ...]  # the item sizes of its other loads that have an element for each score
    instructions: float  # for each score
    special: float
    is_masked: bool
    is_over_batch: bool


def padded(width: int) -> int:
    return max(next_power_of_2(width), SMALLEST)


def score_cols(nest: Nest) -> Axis:
    """The axis that the scores have beside the nest's rows."""
    first = nest.walks[0]
    return nest.cols if first.op == "sweep" and nest.cols.extent != 1 else next(iter(first.combined_axes))


def formulas_of(nest: Nest) -> dict[Expr, Expr]:
    """What is worked out for each score, and what that usually comes to."""
    formulas = (arg for w in nest.walks for arg in (w.args[:3:2] if w.op == "attend" else w.args[:1]))
    return {formula: usual_form(formula) for formula in formulas}


def ranges_of(nest: Nest) -> tuple[Expr, ...]:
    first = nest.walks[0]
    return first.args[WALKS[first.op] :]


def walk_profile(nest: Nest, hints: Hints) -> WalkProfile:
    cols, (walked,) = score_cols(nest), nest.walks[0].combined_axes
    spanning = (n for n in walk(formulas_of(nest).values(), set(nest.dots)) if n.axes >= {nest.rows, cols})
    nodes = [n for n in spanning if grain_of(n, cols) < SMALLEST]  # the others are worked out once for a block
    mixes = [w for w in nest.walks if w.op in ("mix", "attend")]
    is_online = any(w.op in SOFTMAX_WALKS for w in nest.walks)
    scored = tuple(padded(volume(dot.combined_axes)) for dot in nest.dots)
    mixed = (padded(nest.cols.extent),) * len(mixes) if mixes else ()
    product = (nest.dots or mixes or nest.walks)[0]
    operand = product.args[1]
    is_over_batch = cols != walked
    sources = {n.buffer for dot in nest.dots for n in walk(dot.args) if n.op == "load"}
    own_values = sum(
        width
        for w, width in zip(mixes, mixed, strict=True)
        if w.args[1].op != "load" or w.args[1].buffer not in sources or is_online
    )
    batch, height, width, length = (max(hints(axis.extent), 1) for axis in (nest.batch, nest.rows, cols, walked))
    return WalkProfile(
        batch,
        height,
        width,
        length,
        operand.dtype.itemsize,
        operand.dtype.itemsize == WORD_BYTES and product.data == "exact",
        scored,
        mixed,
        sum(scored),
        sum(scored) + own_values,
        tuple(n.dtype.itemsize for n in nodes if n.op == "load"),
        instructions(nodes) + ONLINE_SOFTMAX * is_online,
        sum(special_cost_of(n.op) for n in nodes) + is_online,
        bool(ranges_of(nest)),
        is_over_batch,
    )


def shared_bytes(profile: WalkProfile, tiling: Tiling, at_most: bool = False) -> int:
    """What is likely, or an upper bound."""
    rows, cols = tiling.row_block, tiling.col_block
    kept = rows * profile.kept * profile.itemsize * (tiling.stages if profile.is_over_batch else 1)
    each_step = cols * (profile.fetched * profile.itemsize + rows * sum(profile.loads) + 8 * WORD_BYTES * at_most)
    # Other types than 16-bit ones are turned, and passed from dot to dot, through shared memory.
    passing = (rows + max(profile.mixed, default=0)) * cols * len(profile.mixed) * WORD_BYTES * (profile.itemsize != 2)
    return kept + tiling.stages * each_step + (passing + rows * cols * max(profile.loads, default=0)) * at_most


def registers(profile: WalkProfile, tiling: Tiling, gpu: Gpu) -> float:
    scores = len(profile.scored) * SCORE_LIVE + profile.is_over_batch
    return BASE_REGISTERS + tiling.row_block * (SUM_LIVE * sum(profile.mixed) + tiling.col_block * scores) / (
        tiling.warps * gpu.warp_size
    )


def resident_walkers(profile: WalkProfile, tiling: Tiling, gpu: Gpu) -> int:
    needed, threads = registers(profile, tiling, gpu), tiling.warps * gpu.warp_size
    limit = register_limit(tiling.warps, gpu)
    by_shared_memory = (gpu.shared_bytes + RESERVED_SHARED_BYTES) // (
        shared_bytes(profile, tiling) + RESERVED_SHARED_BYTES
    )
    fitting = int(min(gpu.max_threads // threads, gpu.registers // (threads * min(needed, limit)), by_shared_memory))
    can_load = shared_bytes(profile, tiling, at_most=True) <= gpu.shared_bytes
    return fitting if can_load and needed <= limit + HARMLESS_SPILLS else 0


def walk_microseconds(profile: WalkProfile, tiling: Tiling, gpu: Gpu) -> float:
    rows, cols, lanes = tiling.row_block, tiling.col_block, gpu.schedulers * gpu.warp_size
    programs = profile.batch * -(-profile.rows // rows) * (-(-profile.cols // cols) if profile.is_over_batch else 1)
    steps: float = profile.length if profile.is_over_batch else -(-profile.length // cols)
    is_streamed = profile.rows <= rows  # no other program reads its keys
    if profile.is_masked and not is_streamed:  # the blocks on a mask's edge are worked out whole
        steps = min(steps, MASKED_SHARE * steps + (rows + cols) / cols)
    chunks = -(-profile.length // (tiling.span or profile.length))
    programs, steps = programs * chunks, steps / chunks
    rate = gpu.tensor_products * 2 / profile.itemsize * (OLD_MULTIPLY if rows < GROUP_ROWS else 1)
    widths, groups = sum(profile.scored) + sum(profile.mixed), max(rows // GROUP_ROWS, 1)
    multiplying = rows * cols * widths / (lanes * PLAIN_MULTIPLY if profile.is_plain else rate)
    reading = (rows * profile.kept + groups * cols * widths) * profile.itemsize / gpu.shared_bytes_per_cycle
    fetched = (cols * profile.fetched + rows * profile.kept * profile.is_over_batch) * profile.itemsize
    fetched += rows * cols * sum(profile.loads)
    scoring = rows * cols * combined(profile.instructions * SCORE_CYCLES / lanes, profile.special / gpu.special_lanes)
    scoring += fetched / gpu.vector_bytes * COPY_CYCLES / gpu.warp_size
    tensor = combined(multiplying, reading, fetched / gpu.tile_bytes_per_cycle)
    resident = max(min(resident_walkers(profile, tiling, gpu), -(-programs // gpu.processors)), 1)
    alone = steps * combined(tensor + scoring + STEP_CYCLES, LOAD_CYCLES / max(tiling.stages - 1, 0.5)) + PROGRAM_CYCLES
    waves = math.ceil(programs / gpu.processors) / resident
    partial_bytes = bool(tiling.span) * chunks * profile.batch * profile.rows * sum(profile.mixed) * WORD_BYTES
    moving = memory_cycles(programs * steps * fetched * is_streamed + partial_bytes, gpu) + PROGRAM_CYCLES
    cycles = combined(max(waves, 1) * combined(resident * steps * (tensor + scoring), alone), moving)
    merging = least_microseconds(2 * partial_bytes, gpu) if tiling.span else 0
    cycles += 2 * gpu.memory_cycles * bool(tiling.span)  # the merge waits for the peaks, and then for the sums
    return (cycles + gpu.launch_cycles) / gpu.cycles_per_microsecond + merging
