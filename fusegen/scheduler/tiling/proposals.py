"""The tilings that a nest may take on a GPU. They need only be legal, and the ranges here bound the compile time."""

import itertools
import math
from collections.abc import Iterator

from fusegen.ir.expr import divisors_of
from fusegen.ir.index import Index, index_of, volume
from fusegen.ir.sizes import Hints, next_power_of_2
from fusegen.scheduler.cost.counts import SECTOR_BYTES, WORD_BYTES, access_bytes, is_plain_product
from fusegen.scheduler.kernels.attention import score_cols
from fusegen.scheduler.kernels.descriptors import SMALLEST_BLOCK, block_of
from fusegen.scheduler.kernels.prefetch import NEAR_BYTES, swept_bytes
from fusegen.scheduler.kernels.products import inner_loops, is_bounded
from fusegen.scheduler.plans import Layout, Nest, Peel, Tiling
from fusegen.scheduler.target import GROUP_ROWS, GROUP_WARPS, WIDEST_TILE, Gpu
from fusegen.scheduler.tiling.rows import RowShape, held_limit, narrowest_row_block, row_shape
from fusegen.scheduler.weights.packing import unpacks

MAX_SEGMENTS = 12  # each adds a copy of the body, which takes time to build
MAX_HELD_LOADS = 48  # in all those copies. With more, ptxas spills where the estimate sees room
MOST_UNROLLED = 16  # elements of a thread. With more, ptxas often takes far more registers than expected
LONG_ROW = 2048  # elements, beside which peeled edges cost next to nothing
STAGES = 3  # of a software pipeline: one tile in use, and two on their way
LARGEST_SCORES = 128  # side of a tile
SHORT_MULTIPLY = 32 * 32  # keys times features
BUSY_TILE = GROUP_WARPS * 16 * 8  # elements: in a smaller tile, some warps have no multiply of their own
STEP_BYTES = 128  # of each row of an operand: the widest that shared memory is swizzled for
THIN_SIDES = 192  # a tile whose sides add up to a share of this may take steps that are longer by as much
FEW_LOADS, LARGE_ROW_BYTES = 8, 2**15
MANY_LOADS = 24  # in one turn. More fill the queues unaided, and Triton's time grows with their square
MOST_AHEAD = 128  # elements of a thread that a recurrence loads before their steps
MANY_DOTS = 4  # beside the first of one loop
LEAST_STEPS = 4  # of a dot, in each program


def powers(least: int, most: int) -> list[int]:
    return [1 << n for n in range(max(min(least, most), 1).bit_length() - 1, max(most, 1).bit_length())]


def peel_of(nest: Nest, hints: Hints, gpu: Gpu) -> Peel | None:
    """How to peel the rows' edges, if an unaligned width or start would keep the largest access from vectorising."""
    runs = [a for a in (*nest.stores, *nest.loads) if a.indices[0].coefficient(nest.cols) == 1 and not a.mask]
    if not runs or nest.layout in (Layout.ACROSS, Layout.TRANSPOSED) or nest.column_sums or nest.has("scan"):
        return None
    if nest.vector_limit == 1 or nest.multiplies or unpacks(nest):
        return None
    widest = max(runs, key=lambda access: access_bytes(access, hints) / access.dtype.itemsize)
    start: Index = widest.indices[0] - index_of(nest.cols)
    width = gpu.vector_bytes // min(a.dtype.itemsize for a in runs if a.indices == widest.indices)
    sizes = (nest.cols.extent, start.const, *(step for _, step in start.terms))
    if all(hints(size) % width == 0 for size in sizes) or nest.cols in start.axes or start.values:
        return None
    return Peel(start, width) if hints(nest.cols.extent) >= 2 * width and not nest.exact_chunks else None


def _pointwise(nest: Nest, shape: RowShape, gpu: Gpu) -> Iterator[Tiling]:
    """A warp for each scheduler, so that pointwise nests can share a kernel. A transpose needs a larger tile."""
    rows, cols, scale = *map(next_power_of_2, shape[:2]), 2 if nest.layout is Layout.TRANSPOSED else 1
    accesses = (*nest.stores, *(load for load in nest.loads if load.axes))
    vector = gpu.vector_bytes // min(access.dtype.itemsize for access in accesses)
    warps = min(scale * gpu.schedulers, gpu.max_warps)
    # Taller tiles spread the cost of what is loaded for each column.
    for per_thread in powers(2, 32 if scale > 1 or any(x.axes == {nest.cols} for x in nest.loads if rows > 1) else 16):
        tile = warps * gpu.warp_size * per_thread
        for col_block in powers(max(tile // rows, vector), min(cols, tile)):
            yield Tiling(min(tile // col_block, rows), col_block, warps)


def _tiles(shape: RowShape, col_block: int, least: int, most: int, gpu: Gpu) -> Iterator[Tiling]:
    """With row blocks and warps that give each thread from `least` to `most` elements."""
    narrowest = narrowest_row_block(shape, gpu)
    widest = min(next_power_of_2(shape.rows), max(most * gpu.max_threads // col_block, narrowest))
    for row_block in powers(narrowest, widest):
        # More warps than schedulers are needed only for a row that is too long for fewer.
        for warps in powers(1, gpu.max_warps if row_block <= 4 * narrowest else min(2 * gpu.schedulers, gpu.max_warps)):
            per_thread = row_block * col_block / (warps * gpu.warp_size)
            is_all_there_is = warps == 1 and (row_block == narrowest or row_block >= shape.rows)
            if per_thread <= most and (per_thread >= least or is_all_there_is):
                yield Tiling(row_block, col_block, warps)


def _held(nest: Nest, shape: RowShape, length: int, hints: Hints, gpu: Gpu) -> Iterator[Tiling]:
    """A row takes more blocks if that leaves fewer lanes idle, follows its runs, or puts several short rows in a warp
    where vectors cannot."""
    runs, padded = [hints(run) for run in divisors_of(nest.nodes, nest.cols)], math.inf
    is_scalar = length % 2 and length < 2 * gpu.warp_size and shape.along
    # Looping is so much slower for column sums that a few spills are the lesser cost.
    can_hold = length <= held_limit(shape, gpu) * (4 if shape.column_sums else 2)
    loads = max(sum(load.axes >= {nest.cols} for load in nest.loads), 1)
    most_segments = 1 if nest.has("scan") else min(MAX_SEGMENTS, -(-MAX_HELD_LOADS // loads))
    for block in reversed(powers(2, max(next_power_of_2(length), 2))) if can_hold else ():
        if (segments := -(-length // block)) > most_segments:
            return
        if segments * block < padded or is_scalar or any(run % block == 0 and run < 4 * block for run in runs):
            padded = segments * block
            for tile in _tiles(shape, block, max(8 // segments, 2), max(96 // segments, 8), gpu):
                for stages in (1, STAGES) if shape.column_sums else (1,):
                    yield tile._replace(stages=stages, segments=segments)


def _looped(nest: Nest, shape: RowShape, gpu: Gpu) -> Iterator[Tiling]:
    # A pipeline pays where a loop only waits for its carry, or for loads that copy whole vectors.
    is_streaming = not shape.along and (nest.has("scan") or not any(nest.cols in store.axes for store in nest.stores))
    offsets = (load.indices[0] for load in nest.loads if load.axes >= {nest.rows, nest.cols})
    is_streaming &= all(offset.is_contiguous_along(nest.rows) for offset in offsets)
    # Several long rows in one program gain nothing, unless they share a load, or the lines of a transposed access.
    accesses = (*nest.loads, *nest.stores)
    shares_loads = any(load.axes == {nest.cols} for load in nest.loads) and not shape.column_sums
    is_turned = any(a.indices[0].runs_along(nest.rows) for a in accesses if a.axes >= {nest.rows, nest.cols})
    most_rows = (4 if shares_loads else 1) if (shape.along and not is_turned) or shape.column_sums else math.inf
    most = 16 if any(node.data == "moments" for node in nest.nodes if node.op == "reduce") else 32  # two sums a lane
    most_copies = 4 if len(nest.loads) <= MANY_LOADS else 1
    for col_block in powers(gpu.warp_size if shape.along else 2, max(next_power_of_2(shape.cols) // 2, 2)):
        for tile in _tiles(shape, col_block, 4, most, gpu):
            if tile.row_block <= most_rows and (shape.along or tile.warps <= gpu.schedulers):
                per_thread = tile.row_block * col_block // (tile.warps * gpu.warp_size)
                for unroll in powers(8 // max(per_thread, 4), min(MOST_UNROLLED // max(per_thread, 1), most_copies)):
                    yield tile._replace(is_looped=True, unroll=unroll)
                if per_thread >= 8 and is_streaming:
                    yield tile._replace(is_looped=True, stages=STAGES)


def _stepped(shape: RowShape, gpu: Gpu) -> Iterator[Tiling]:
    """One column at a time. Only the loads of many steps, made together, keep memory busy."""
    for warps, per_thread in itertools.product(
        powers(1, gpu.schedulers), powers(1, WORD_BYTES // min(shape.itemsizes))
    ):
        if (rows := warps * gpu.warp_size * per_thread) <= max(next_power_of_2(shape.rows), gpu.warp_size):
            for unroll in powers(4, min(MOST_AHEAD // (per_thread * len(shape.itemsizes)), 32, shape.cols)):
                yield Tiling(rows if shape.rows > 1 else 1, 1, warps, is_looped=True, unroll=unroll)


def _window_rows(shape: RowShape, gpu: Gpu) -> Iterator[Tiling]:
    """One column at a time, where each is a whole row of a window, with loads enough of its own."""
    for warps, per_thread in itertools.product(
        powers(2, gpu.schedulers), powers(2, gpu.vector_bytes // min(shape.itemsizes))
    ):
        yield Tiling(warps * gpu.warp_size * per_thread, 1, warps, is_looped=True)


def _sides(extent: int, largest: int) -> list[int]:
    return powers(SMALLEST_BLOCK, min(max(next_power_of_2(extent), SMALLEST_BLOCK), largest))


def _scores(nest: Nest, hints: Hints) -> Iterator[Tiling]:
    """A warp group takes 64 rows. With more it would wait longer for each of its multiplies, unless those are short."""
    sides = (_sides(hints(axis.extent), LARGEST_SCORES) for axis in (nest.rows, score_cols(nest)))
    for rows, cols, stages in itertools.product(*sides, (2, STAGES)):
        yield Tiling(rows, cols, GROUP_WARPS * max(rows // GROUP_ROWS, 1), stages)
        if (
            rows > GROUP_ROWS
            and cols * max(hints(volume(dot.combined_axes)) for dot in nest.dots or nest.walks) <= SHORT_MULTIPLY
        ):
            yield Tiling(rows, cols, GROUP_WARPS, stages)


def _product_tiles(shape: RowShape, gpu: Gpu) -> Iterator[tuple[int, ...]]:
    """Rows, columns and warps that keep each warp busy, and the sums in registers."""
    lengths = [_sides(extent, WIDEST_TILE) for extent in shape[:2]]
    least, most = min(BUSY_TILE, math.prod(map(max, lengths))), max(gpu.max_thread_registers, BUSY_TILE // GROUP_WARPS)
    for rows, cols, warps in itertools.product(*lengths, (GROUP_WARPS, 2 * GROUP_WARPS)):
        stalls = cols == WIDEST_TILE and rows <= GROUP_ROWS and rows < shape.rows  # one warp group alone does
        has_rows = warps == GROUP_WARPS or (rows >= 2 * GROUP_ROWS and warps <= gpu.max_product_warps)
        if least <= rows * cols <= warps * gpu.warp_size * most and has_rows and not stalls:
            yield rows, cols, warps


def _products(nest: Nest, shape: RowShape, hints: Hints, gpu: Gpu) -> Iterator[Tiling]:
    (first, *beside), *later = loops = inner_loops(nest.dots)
    length, itemsize = max((hints(volume(d.combined_axes)), d.args[0].dtype.itemsize) for d, *_ in loops)
    length //= max(hints(nest.batch.extent), 1) if first.args[2:] else 1
    # In one step, a row's left operand stays for all of its tiles.
    step = STEP_BYTES // itemsize * (2 if nest.combines and length * itemsize <= 2 * STEP_BYTES else 1)
    # A shorter step may pad less, or stay within one tap of a window.
    runs = [hints(run) for run in divisors_of(nest.nodes, *first.combined_axes)]
    shorter = [step // 2] * bool(runs and (min(runs) % step or length % step))
    # Triton pipelines a flattened loop well only if it has one dot, whose operands descriptors load as they are.
    (inner_axis,), is_plain = first.combined_axes, is_plain_product(first.args[0].dtype, first.data)
    sides = zip(first.args, [(nest.rows, inner_axis), (inner_axis, nest.cols)])
    blocks = [side.op == "load" and block_of(nest, side, axes) for side, axes in sides]
    is_turned = itemsize != 2 and not all(block and block.atoms[-1] == inner_axis for block in blocks)
    may_flatten = all(blocks) and not (beside or is_turned or first.data in ("tf32", "split") or is_bounded(first))
    can_store = any(block_of(nest, store, (nest.rows, nest.cols)) for store in nest.stores)
    can_load = gpu.has_descriptors and not is_plain
    copying = [(False, False)] + [(True, False)] * can_load + [(True, True)] * (can_load and can_store)
    for rows, cols, warps in _product_tiles(shape, gpu):
        is_looped = nest.combines and not (type(nest.cols.extent) is int and shape.cols <= cols)
        # A thin tile needs longer steps to have enough bytes on their way.
        longest = min(THIN_SIDES // (rows + cols), length // (LEAST_STEPS * step))
        # Many tiles fill shared memory. A pipeline takes only those of which each thread has a word.
        shortest = max(SECTOR_BYTES, WORD_BYTES * warps * gpu.warp_size // min(rows, cols)) // itemsize
        usual = [*shorter, *(step * n for n in powers(1, longest))]
        steps = powers(shortest, step) if len(beside) >= MANY_DOTS else usual
        for inner in steps if not (is_looped and shape.passes > 1) else ():
            is_one_loop = all(hints(volume(dots[0].combined_axes)) <= inner for dots in later)
            depths = (3, 4, 5) if length > inner else (STAGES,)
            for stages, is_flat, copies in itertools.product(depths, (False, True), copying):
                if not is_flat or (may_flatten and is_one_loop and copies[0]):
                    yield Tiling(rows, cols, warps, stages, is_looped, 1, 1, False, inner, is_flat, *copies)


def proposals(nest: Nest, hints: Hints, gpu: Gpu) -> list[Tiling]:
    """Not yet split."""
    shape, peel = row_shape(nest, hints), peel_of(nest, hints, gpu)
    if nest.multiplies:
        return list(_scores(nest, hints) if nest.walks else _products(nest, shape, hints, gpu))
    if nest.recurs:
        return list(_stepped(shape, gpu))
    if nest.sorts:  # the network is unrolled, so more keys for a thread would take long to build
        block = next_power_of_2(shape.cols)
        return list(_tiles(shape, block, 2, 16, gpu)) or [Tiling(1, block, gpu.max_warps)]
    found: list[Tiling] = []
    for width in (1, peel.width)[shape.cols >= LONG_ROW :] if peel else (1,):
        held = _held(nest, shape, shape.cols // width * width, hints, gpu)
        own = (*held, *_looped(nest, shape, gpu)) if nest.combines else _pointwise(nest, shape, gpu)
        found += (tiling._replace(is_peeled=width > 1) for tiling in own)
    found += _window_rows(shape, gpu) if not shape.along and len(nest.loads) > FEW_LOADS and nest.is_unrolled else ()
    # It pays where a program waits for several rounds of loads, or is so large that few are resident.
    waits_long = len(nest.loads) > FEW_LOADS or (nest.combines and shape.cols * sum(shape.itemsizes) >= LARGE_ROW_BYTES)
    if waits_long and gpu.has_descriptors and not nest.column_sums and (swept := swept_bytes(nest)):
        most_rows = max(NEAR_BYTES * shape.rows // max(swept.values()), 1)
        found += [t._replace(prefetches=True) for t in found if not t.is_looped and t.row_block <= most_rows]
    return found
