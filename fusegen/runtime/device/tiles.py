"""Where a program's tile lies, how it is addressed, and how it is rearranged."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from fusegen.runtime.device.arithmetic import maximum, minimum


@triton.jit
def strided(pointer, offsets, fast_dim: tl.constexpr):
    """pointer + offsets. Triton puts the lanes on the most contiguous axis, and its versions break a tie differently.

    With no alignment, the contiguity that is claimed here never leads to a vector access.
    """
    return tl.max_contiguous(tl.multiple_of(pointer + offsets, [1, 1]), [2 - fast_dim, 1 + fast_dim])


@triton.jit
def load_pointer(entry, element: tl.constexpr, aligned: tl.constexpr):
    pointer = tl.load(entry).to(tl.pointer_type(element))
    if aligned:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _load_at(pointer, offsets):
    return tl.load(pointer + offsets)


@tl.core.builtin
def look_up(pointer, offsets, _semantic=None, _generator=None):
    """A load from memory that nothing writes meanwhile. Unlike tl.load it takes its neighbours' layout, and a thread
    makes it only once for each address."""
    if _semantic.builder.options.backend_name != "cuda":
        return _generator.call_JitFunction(_load_at, [pointer, offsets], {})
    element = pointer.dtype.element_ty
    bits, register = {8: (tl.int16, "h"), 16: (tl.int16, "h"), 32: (tl.int32, "r")}[element.primitive_bitwidth]
    address = _semantic.cast(_semantic.add(pointer, _semantic.to_tensor(offsets), False), tl.int64)
    ptx = f"ld.global.b{element.primitive_bitwidth} $0, [$1];"  # ptxas would move an .nc load ahead of a wait
    loaded = tl.inline_asm_elementwise(ptx, f"={register},l", [address], bits, True, 1, _semantic=_semantic)
    return _semantic.bitcast(_semantic.cast(loaded, tl.int8) if element.primitive_bitwidth == 8 else loaded, element)


look_up.otherwise = _load_at


@triton.jit
def unzip(block, axis: tl.constexpr):
    """The even and the odd elements along the axis."""
    if len(block.shape) == 1:
        even, odd = tl.split(tl.reshape(block, [block.shape[0] // 2, 2]))
    elif axis == 1:
        even, odd = tl.split(tl.reshape(block, [block.shape[0], block.shape[1] // 2, 2]))
    else:
        even, odd = unzip(tl.trans(block), 1)
        even, odd = tl.trans(even), tl.trans(odd)
    return even, odd


@triton.jit
def repeat(block, length: tl.constexpr, axis: tl.constexpr):
    """Each element so often that the axis has this length."""
    if len(block.shape) == 1:
        result = tl.reshape(repeat(block[None, :], length, 1), [length])
    elif axis == 1:
        rows: tl.constexpr = block.shape[0]
        cols: tl.constexpr = block.shape[1]
        result = tl.reshape(tl.broadcast_to(block[:, :, None], [rows, cols, length // cols]), [rows, length])
    else:
        result = tl.trans(repeat(tl.trans(block), length, 1))
    return result


@triton.jit
def sort(keys, needed: tl.constexpr):
    """Each row from its largest key down. After the first `needed` it may repeat those."""
    cols: tl.constexpr = keys.shape[len(keys.shape) - 1]
    if needed >= cols:
        result = tl.sort(keys, descending=True)
    else:
        rows: tl.constexpr = keys.numel // cols
        first = tl.reshape(tl.topk(keys, needed), [rows, 1, needed])
        result = tl.reshape(tl.broadcast_to(first, [rows, cols // needed, needed]), keys.shape)
    return result


@triton.jit
def place_tile(tile, row_tiles, col_tiles):
    """Its row and column. Tiles go down bands of eight rows, so that those that run together share their operands."""
    first = tile // (8 * col_tiles) * 8
    height = tl.minimum(row_tiles - first, 8)
    within = tile % (8 * col_tiles)
    return first + within % height, within // height


@triton.jit
def segment_tiles(ends, number, count, rows, block: tl.constexpr):
    """For each segment of the rows: its start, its stop, and how many tiles there are up to there. The last takes
    all that the others leave, and ends that are out of order or of range give empty segments."""
    ends = tl.where(number < count - 1, tl.minimum(tl.maximum(ends, 0), rows), rows).to(tl.int32)
    stops = tl.associative_scan(ends, 0, maximum)
    starts = tl.max(tl.where(number[None, :] < number[:, None], stops[None, :], 0), 1)
    return starts, stops, tl.cumsum(tl.cdiv(stops - starts, block), 0)


@triton.jit
def segment_tables(ends, count: tl.constexpr, rows, block: tl.constexpr):
    """How many tiles the rows take, and what `find_segment` needs."""
    number = tl.arange(0, ends.numel)
    starts, stops, tiles = segment_tiles(tl.ravel(ends), number, count, rows, block)
    return tl.max(tiles, 0), number, starts, stops, tiles


@triton.jit
def _later_segment(a, a_start, a_stop, b, b_start, b_stop):
    return a + b, a_start + b_start, a_stop + b_stop


@triton.jit
def find_segment(row_tile, number, starts, stops, tiles, block: tl.constexpr):
    """The segment of a tile of rows, the tile's first row, and the segment's stop."""
    first = tiles - tl.cdiv(stops - starts, block)
    is_here = (first <= row_tile) & (row_tile < tiles)
    found = tl.where(is_here, number, 0), tl.where(is_here, starts + (row_tile - first) * block, 0)
    return tl.reduce((found[0], found[1], tl.where(is_here, stops, 0)), 0, _later_segment)


@triton.jit
def place_in_bands(program, batch, tiles, band):
    """Its item of the batch, and its tile. All the items of a band take their first tiles, then their second ones."""
    first = program // (band * tiles) * band
    height = tl.minimum(batch - first, band)
    within = program % (band * tiles)
    return first + within % height, within // height


@triton.jit
def _widest_and_narrowest(a_first, a_stop, a_late, a_early, b_first, b_stop, b_late, b_early):
    return minimum(a_first, b_first), maximum(a_stop, b_stop), maximum(a_late, b_late), minimum(a_early, b_early)


@triton.jit
def block_ranges(first, stop, is_solid, row_ok, block: tl.constexpr):
    """From each row's range: where the rows' blocks start, where those that are open all over start and stop, and
    where the blocks stop."""
    none: tl.constexpr = 2**31 - 1 - block
    counts = row_ok & (first < stop)
    rows = (
        tl.where(counts, first, none),
        tl.where(counts, stop, 0),
        tl.where(row_ok, first, 0),
        tl.where(row_ok, tl.where(is_solid, stop, 0), none),
    )
    flat = tl.ravel(rows[0]), tl.ravel(rows[1]), tl.ravel(rows[2]), tl.ravel(rows[3])
    first, stop, late, early = tl.reduce(flat, 0, _widest_and_narrowest)
    first_whole = tl.cdiv(late, block) * block
    first = tl.minimum(first, stop)  # a pipeline looks ahead of a loop's start, and must not overflow
    return first // block * block, first_whole, tl.maximum(early // block * block, first_whole), stop
