"""Functions that generated kernels call, as `fg`."""
# mypy: allow-untyped-defs
# Triton reads annotations as types of its own, so these functions carry none but tl.constexpr.

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusegen.runtime import formats

E4M3_OVERFLOWS_TO_NAN = tl.constexpr(formats.E4M3_OVERFLOWS_TO_NAN)


def _on_nvidia(ptx, otherwise, result=tl.float32):
    """A function of float32 blocks: PTX on Ampere and later, or else `otherwise`.

    `ptx` has a text for each number of elements that it takes at a time. A thread must have that many, or Triton
    pads them with garbage.
    """

    @tl.core.builtin
    def function(*args, _semantic=None, _generator=None):
        options = _semantic.builder.options
        fitting = [n for n in sorted(ptx) if n == 1 or n * 32 * options.num_warps <= args[0].numel.value]
        if options.backend_name != "cuda" or int(options.arch.removeprefix("sm")) < 80 or not fitting:
            return _generator.call_JitFunction(otherwise, list(args), {})
        pack = fitting[-1]
        results = ["=f"] * pack if result == tl.float32 else ["=r"]  # integers are packed into one word
        registers = ",".join(results + ["f"] * pack * len(args))
        return tl.inline_asm_elementwise(ptx[pack], registers, args, result, True, pack, _semantic=_semantic)

    function.otherwise = otherwise
    return function


@tl.core.builtin
def wait_for_earlier_kernels(_semantic=None):
    """Only Hopper and later can start a kernel before those have finished."""
    options = _semantic.builder.options
    if options.backend_name == "cuda" and int(options.arch.removeprefix("sm")) >= 90:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1, _semantic=_semantic)


wait_for_earlier_kernels.otherwise = lambda: None


@triton.jit
def _exp2(x):
    return tl.exp2(x)


@triton.jit
def _reciprocal(x):
    return 1.0 / x


# These take subnormals for zero.
quick_exp2 = _on_nvidia({1: "ex2.approx.ftz.f32 $0, $1;"}, _exp2)
quick_reciprocal = _on_nvidia({1: "rcp.approx.ftz.f32 $0, $1;"}, _reciprocal)


@triton.jit
def _through_bfloat16(x):
    return x.to(tl.bfloat16).to(tl.float32)


# The packed conversion runs at a higher rate than the plain one, and with zero as its low half needs no widening.
round_to_bfloat16 = _on_nvidia(
    {1: "{ .reg .b32 both; cvt.rn.bf16x2.f32 both, $1, 0f00000000; mov.b32 $0, both; }"}, _through_bfloat16
)


@triton.jit
def strided(pointer, offsets, fast_dim: tl.constexpr):
    """pointer + offsets. Triton puts the lanes on the most contiguous axis, and its versions break a tie differently.

    With no alignment, the contiguity that is claimed here never leads to a vector access.
    """
    return tl.max_contiguous(tl.multiple_of(pointer + offsets, [1, 1]), [2 - fast_dim, 1 + fast_dim])


@triton.jit
def exp_or_zero(x):
    return quick_exp2(x * 1.4426950408889634)


@triton.jit
def exp(x):
    """Squaring a root gives the subnormal results too, in fewer instructions than scaling does."""
    root = quick_exp2(x * 0.7213475204444817)
    return root * root


@triton.jit
def _div_rn(a, b, reciprocal):
    return tl.div_rn(a, b)


# A product and two fused multiply-adds give the correctly rounded quotient (Brisebarre, Muller and Raina, 2004), if
# all stay in the normal range. A quotient under 2^-60 or a NaN shows that they may not have.
_QUOTIENT = """
    mul.f32 q{0}, ${1}, ${3}; neg.f32 r, ${1}; fma.rn.f32 r, q{0}, ${2}, r; neg.f32 r, r;
    fma.rn.f32 q{0}, r, ${3}, q{0}; abs.f32 r, q{0}; setp.neu.f32 odd, ${1}, 0f00000000;
    setp.ltu.and.f32 odd, r, 0f21800000, odd; or.pred any, any, odd;
"""


def _division(count):
    """The operands are `count` results, and as many dividends, divisors and reciprocals of those."""
    lines = (
        "{ .reg .f32 q<4>, r; .reg .pred odd, any; setp.ne.u32 any, 0, 0;",
        *(f"setp.eq.or.f32 any, ${3 * count + n}, 0f00000000, any;" for n in range(count)),
        *(_QUOTIENT.format(n, count + n, 2 * count + n, 3 * count + n) for n in range(count)),
        "@!any bra DONE;",
        *(f"div.rn.f32 q{n}, ${count + n}, ${2 * count + n};" for n in range(count)),
        "DONE:",
        *(f"mov.f32 ${n}, q{n};" for n in range(count)),
        "}",
    )
    return " ".join(lines)


divide_with_reciprocal = _on_nvidia({count: _division(count) for count in (2, 4)}, _div_rn)


@triton.jit
def divide_by_broadcast(a, b):
    """tl.div_rn, for a divisor that many elements share. One that is negative or extreme takes the usual way."""
    reciprocal = tl.where((b >= 2.0**-40) & (b <= 2.0**100), tl.div_rn(1.0, b), 0.0)
    return divide_with_reciprocal(a, b, reciprocal)


@triton.jit
def sigmoid(x):
    """The denominator is scaled down, so that a result which is subnormal, or nearly, is not flushed to zero."""
    return quick_reciprocal(0.25 + quick_exp2(tl.fma(x, -1.4426950408889634, -2.0))) * 0.25


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def max(block, axis: tl.constexpr, keep_dims: tl.constexpr = False):
    """Unlike tl.max, this passes NaN on."""
    return tl.reduce(block, axis, maximum, keep_dims=keep_dims)


@triton.jit
def min(block, axis: tl.constexpr, keep_dims: tl.constexpr = False):
    return tl.reduce(block, axis, minimum, keep_dims=keep_dims)


@triton.jit
def prod(block, axis: tl.constexpr, keep_dims: tl.constexpr = False):
    return tl.reduce(block, axis, multiply, keep_dims=keep_dims)


@triton.jit
def log_add_exp(a, b):
    high, low = maximum(a, b), minimum(a, b)
    return tl.where((a == b) & (tl.abs(a) == float("inf")), a, high + libdevice.log1p(libdevice.exp(low - high)))


@triton.jit
def later_max(best, best_at, value, at):
    tied = (value == best) | ((value != value) & (best != best))
    wins = (value > best) | ((value != value) & (best == best)) | (tied & (at > best_at))
    return tl.where(wins, value, best), tl.where(wins, at, best_at)


@triton.jit
def later_min(best, best_at, value, at):
    tied = (value == best) | ((value != value) & (best != best))
    wins = (value < best) | ((value != value) & (best == best)) | (tied & (at > best_at))
    return tl.where(wins, value, best), tl.where(wins, at, best_at)


@triton.jit
def _with_nan_sign(value, negative: tl.constexpr):
    """Float atomics compare bit patterns, by which a positive NaN is the largest and a negative NaN the smallest."""
    if value.dtype == tl.float64:
        nan = tl.full([], -1 if negative else 2**63 - 1, tl.int64).to(tl.float64, bitcast=True)
    else:
        nan = tl.full([], -1 if negative else 2**31 - 1, tl.int32).to(tl.float32, bitcast=True)
    return tl.where(value != value, nan, value)


@triton.jit
def atomic_max(pointer, value, mask=None):
    if value.dtype.is_floating():
        value = _with_nan_sign(value, False)
    tl.atomic_max(pointer, value, mask=mask, sem="relaxed")


@triton.jit
def atomic_min(pointer, value, mask=None):
    if value.dtype.is_floating():
        value = _with_nan_sign(value, True)
    tl.atomic_min(pointer, value, mask=mask, sem="relaxed")


@triton.jit
def floor_mod(a, b):
    rest = a % b
    return tl.where(rest < 0, rest + b, rest)


@triton.jit
def floor_div(a, b):
    return (a - floor_mod(a, b)) // b


@triton.jit
def _with_sign_of(x, bits):
    """Hardware drops the sign of a NaN, and eager keeps it."""
    return bits.to(tl.int32) | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)


@triton.jit
def _portable_e4m3(x):
    """Hardware saturates. Eager gives NaN for what would round to more than 448, in some versions."""
    fitting = tl.where(tl.abs(x) > 464.0, float("nan"), x) if E4M3_OVERFLOWS_TO_NAN else x
    return _with_sign_of(x, fitting.to(tl.float8e4nv).to(tl.uint8, bitcast=True))


@triton.jit
def _portable_e5m2(x):
    """Hardware saturates, and eager overflows to infinity: the bit pattern after the largest number's."""
    return _with_sign_of(x, tl.where(tl.abs(x) >= 61440.0, 0x7C, x.to(tl.float8e5).to(tl.uint8, bitcast=True)))


# The same in PTX. For each format: the largest size that needs no mending, and how the byte at {unit} is mended.
_E4M3_LIMIT = "0f43E80000" if formats.E4M3_OVERFLOWS_TO_NAN else "0f7F800000"  # 464, or infinity
_OVERFLOWS = {
    "e4m3": (_E4M3_LIMIT, "setp.gtu.f32 odd, size, {limit}; @odd or.b32 $0, $0, {unit} * 127;"),
    "e5m2": ("0f476FFFFF", "setp.gt.f32 odd, size, {limit}; @odd add.u32 $0, $0, {unit};"),  # just under 61440
}


def _mended(form, byte):
    """Of the result, from operand `byte` + 1."""
    limit, overflow = _OVERFLOWS[form]
    sign = f"mov.b32 bits, ${byte + 1}; setp.lt.s32 odd, bits, 0; @odd or.b32 $0, $0, {256**byte} * 128;"
    return f"abs.f32 size, ${byte + 1}; {overflow.format(limit=limit, unit=256**byte)} {sign}"


def _one_to_fp8(form):
    """Triton's own conversion takes two elements at a time. If LLVM then spreads that pair over a word, ptxas 12.8
    folds the spreading into the conversion, and the second element is garbage."""
    convert = f"cvt.rn.satfinite.{form}x2.f32 low, 0f00000000, $1; cvt.u32.u16 $0, low;"
    return f"{{ .reg .b16 low; .reg .b32 bits; .reg .f32 size; .reg .pred odd; {convert} {_mended(form, 0)} }}"


def _four_to_fp8(form):
    """They are mended only if one of them is NaN or too large."""
    lines = (
        "{ .reg .b16 low, high; .reg .b32 bits; .reg .f32 size, most; .reg .pred odd; abs.f32 most, $1;",
        *(f"abs.f32 size, ${n}; max.NaN.f32 most, most, size;" for n in range(2, 5)),
        f"cvt.rn.satfinite.{form}x2.f32 low, $2, $1; cvt.rn.satfinite.{form}x2.f32 high, $4, $3;",
        f"mov.b32 $0, {{low, high}}; setp.le.f32 odd, most, {_OVERFLOWS[form][0]}; @odd bra DONE;",
        *(_mended(form, byte) for byte in range(4)),
        "DONE: }",
    )
    return " ".join(lines)


e4m3_word = _on_nvidia({1: _one_to_fp8("e4m3")}, _portable_e4m3, result=tl.int32)
e5m2_word = _on_nvidia({1: _one_to_fp8("e5m2")}, _portable_e5m2, result=tl.int32)


@triton.jit
def _e4m3_bits(x):
    return e4m3_word(x).to(tl.uint8)


@triton.jit
def _e5m2_bits(x):
    return e5m2_word(x).to(tl.uint8)


e4m3_bits = _on_nvidia({4: _four_to_fp8("e4m3")}, _e4m3_bits, result=tl.uint8)
e5m2_bits = _on_nvidia({4: _four_to_fp8("e5m2")}, _e5m2_bits, result=tl.uint8)


@triton.jit
def to_float8_e4m3fn(x):
    return e4m3_bits(x).to(tl.float8e4nv, bitcast=True)


@triton.jit
def to_float8_e5m2(x):
    return e5m2_bits(x).to(tl.float8e5, bitcast=True)


@triton.jit
def from_float8(x):
    """As a float32, with the sign of a NaN."""
    sign = (x.to(tl.uint8, bitcast=True).to(tl.int32) >> 7) << 31
    return (x.to(tl.float32).to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def random_bits(seed, draw, counter):
    """Four neighbouring counters share one Philox call. The compiler notices, and makes that call once a thread."""
    group = counter // 4
    low = group.to(tl.uint32)
    high = (group >> 32).to(tl.uint32) if counter.dtype == tl.int64 else low * 0
    a, b, c, d = tl.philox(seed, low, high, low * 0 + tl.cast(draw, tl.uint32), low * 0)
    odd = (counter & 1) != 0
    return tl.where((counter & 2) != 0, tl.where(odd, d, c), tl.where(odd, b, a))


@triton.jit
def load_pointer(entry, element: tl.constexpr, aligned: tl.constexpr):
    pointer = tl.load(entry).to(tl.pointer_type(element))
    if aligned:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def to_tf32(x):
    """Rounds to nearest. Tensor cores would truncate, which doubles the error and gives it a sign."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x != x, float("nan"), rounded.to(tl.float32, bitcast=True))


@triton.jit
def _field_by_itself(byte, shift: tl.constexpr, mask: tl.constexpr, flipped: tl.constexpr):
    return ((byte.to(tl.int32) >> shift & mask ^ flipped) | 0x4B000000).to(tl.float32, bitcast=True)


@tl.core.builtin
def biased_field(byte, shift, mask, flipped, _semantic=None, _generator=None):
    """2^23 + ((byte >> shift & mask) ^ flipped), as a float. Four bytes are shifted and masked at once."""
    options, args = _semantic.builder.options, [byte, *map(tl.constexpr, (shift, mask, flipped))]
    if options.backend_name != "cuda" or byte.numel.value < 4 * 32 * options.num_warps:
        return _generator.call_JitFunction(_field_by_itself, args, {})
    shift, mask, flipped = (arg.value * scale for arg, scale in zip(args[1:], (1, 0x01010101, 0x01010101)))
    moves = " ".join(f"prmt.b32 ${n}, four, 0x4B000000, 0x744{n};" for n in range(4))
    ptx = f"{{ .reg .b32 four; shr.b32 four, $4, {shift}; lop3.b32 four, four, {mask}, {flipped}, 0x6A; {moves} }}"
    return tl.inline_asm_elementwise(ptx, "=f,=f,=f,=f,r", [byte], tl.float32, True, 4, _semantic=_semantic)


biased_field.otherwise = _field_by_itself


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


@triton.jit
def online_softmax(logits, peak, total, scale):
    """A block's weights, the factor for the earlier sums, and the rows' new peak and total. `scale` is positive.

    It is not fused into the subtraction: the peak's own exponent must be exactly zero, however large the logits are.
    """
    rate = scale * 1.4426950408889634
    new_peak = maximum(peak, max(logits, 1, keep_dims=True))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    weights, rescale = quick_exp2((logits - shift) * rate), quick_exp2((peak - shift) * rate)
    return weights, rescale, new_peak, tl.fma(total, rescale, tl.sum(weights, 1, keep_dims=True))


@triton.jit
def softmax_step(logits, peak, total, scale=1.0):
    """What the kernels in stored dumps and saved programs may call. Their peak is that of the scaled logits."""
    return online_softmax(logits * scale, peak, total, 1.0)


@triton.jit
def has_nan(block):
    total = tl.sum(tl.sum(block, 1), 0)
    return total != total


@triton.jit
def finite_part(block):
    return tl.where(tl.abs(block.to(tl.float32)) < float("inf"), block, tl.zeros_like(block))


@triton.jit
def infinite_product(weights, is_kept, values):
    """What the kept weights times the values that are not finite add up to: 0, an infinity, or NaN.

    Each of the 16 keys has two bits, one for each sign. A weight of zero has both signs, and a NaN is both infinities.
    """
    up = 1 << tl.arange(0, 16)
    down = up << 16
    wide_weights, wide_values = weights.to(tl.float32), values.to(tl.float32)
    signs = tl.where(wide_weights >= 0, up[None, :], 0) | tl.where(wide_weights <= 0, down[None, :], 0)
    signs = tl.sum(tl.where(is_kept, signs, 0), 1, keep_dims=True)
    turned = (signs << 16) | ((signs >> 16) & 0xFFFF)
    infinities = tl.where(wide_values < float("inf"), 0, up[:, None])
    infinities = tl.sum(infinities | tl.where(wide_values > float("-inf"), 0, down[:, None]), 0, keep_dims=True)
    rising = tl.where((signs & infinities) != 0, float("inf"), 0.0)
    return rising + tl.where((turned & infinities) != 0, float("-inf"), 0.0)
