"""Conversions to and from narrow types."""
# mypy: allow-untyped-defs

import struct

import triton
import triton.language as tl

from fusegen.runtime import formats
from fusegen.runtime.device.assembly import on_nvidia

E4M3_OVERFLOWS_TO_NAN = tl.constexpr(formats.E4M3_OVERFLOWS_TO_NAN)


@triton.jit
def _through_bfloat16(x):
    return x.to(tl.bfloat16).to(tl.float32)


# The packed conversion runs at a higher rate than the plain one, and with zero as its low half needs no widening.
round_to_bfloat16 = on_nvidia(
    {1: "{ .reg .b32 both; cvt.rn.bf16x2.f32 both, $1, 0f00000000; mov.b32 $0, both; }"}, _through_bfloat16
)


@triton.jit
def _high_half(x):
    return tl.where(x != x, float("nan"), (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True))


truncate_to_bfloat16 = on_nvidia(
    {1: "{ .reg .b32 both; cvt.rz.bf16x2.f32 both, $1, 0f00000000; mov.b32 $0, both; }"}, _high_half
)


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


e4m3_word = on_nvidia({1: _one_to_fp8("e4m3")}, _portable_e4m3, result=tl.int32)
e5m2_word = on_nvidia({1: _one_to_fp8("e5m2")}, _portable_e5m2, result=tl.int32)


@triton.jit
def _e4m3_bits(x):
    return e4m3_word(x).to(tl.uint8)


@triton.jit
def _e5m2_bits(x):
    return e5m2_word(x).to(tl.uint8)


e4m3_bits = on_nvidia({4: _four_to_fp8("e4m3")}, _e4m3_bits, result=tl.uint8)
e5m2_bits = on_nvidia({4: _four_to_fp8("e5m2")}, _e5m2_bits, result=tl.uint8)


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
def _scaled_by_itself(
    byte,
    scale,
    shift: tl.constexpr,
    mask: tl.constexpr,
    flipped: tl.constexpr,
    zero: tl.constexpr,
    widens: tl.constexpr = False,
):
    whole = (byte.to(tl.int32) >> shift & mask ^ flipped) - zero
    rounded = (whole.to(tl.float32) * scale.to(tl.float32)).to(scale.dtype)
    return rounded.to(tl.float32 if widens else scale.dtype)


def _twice(value, half):
    """The bits of a pair."""
    bits = struct.pack(">f", value)[:2] if half.is_bf16() else struct.pack(">e", value)
    return f"0x{bits.hex() * 2}"


def _scaling_in_pairs(half, shift, mask, flipped, zero, is_word):
    """PTX from the bytes or words in `packed`, and their scales in `low` and `high`, to the products in those two."""
    base, fma = (128, "fma.rn.bf16x2") if half.is_bf16() else (1024, "fma.rn.f16x2")
    yield from (f"mov.b32 {name}, {_twice(n, half)}" for name, n in (("one", 1), ("bias", -base - zero), ("nil", -0.0)))

    def masked(result, source, mask, bits, each=0x00010001, exponent=0):
        return f"lop3.b32 {result}, {source}, {mask * each}, {bits * each ^ exponent}, 0x6A"  # source & mask ^ bits

    yield f"shr.b32 packed, packed, {shift}"
    is_masked, exponent = not is_word and mask < base, int(_twice(base, half), 16)
    yield from [masked("packed", "packed", mask, flipped, 0x01010101)] * is_masked
    for result, picks in [("low", None)] if is_word else [("low", "0x5150"), ("high", "0x5352")]:
        yield f"prmt.b32 pair, packed, {exponent}, {picks}" if picks else "mov.b32 pair, packed"
        if mask >= base:  # the top bit has no room, so it chooses between a bias of -128 and one of -256
            yield masked("bias", "pair", base, flipped, exponent=int(_twice(-2 * base, half), 16))
        yield from [masked("pair", "pair", mask % base, flipped % base, exponent=exponent)] * (not is_masked)
        yield f"{fma} pair, pair, one, bias; {fma} {result}, pair, {result}, nil"


@tl.core.builtin
def scaled_field(byte, scale, shift, mask, flipped, zero, widens=False, _semantic=None, _generator=None):
    """(((byte >> shift & mask) ^ flipped) - zero) * scale, rounded to the scale's half type, two at a time.

    The field goes into the mantissa of 128 in bfloat16, or of 1024 in float16, where it must fit, unless it is a
    whole byte with a zero of 128. It may also be of a 16-bit word.
    """
    options, settings = _semantic.builder.options, [*map(tl.constexpr, (shift, mask, flipped, zero, widens))]
    has_pairs = options.backend_name == "cuda" and int(options.arch.removeprefix("sm")) >= 80
    *numbers, widens = (setting.value for setting in settings)
    pack = 32 // byte.dtype.primitive_bitwidth
    if not has_pairs or byte.numel.value < pack * 32 * options.num_warps:
        return _generator.call_JitFunction(_scaled_by_itself, [byte, scale, *settings], {})
    pairs, is_wide = ("low", "high")[: pack // 2], widens and scale.dtype.is_bf16()
    count = pack if is_wide else len(pairs)  # ptxas would take two instructions to widen every second one
    wide = (f"shl.b32 ${2 * n}, {name}, 16; and.b32 ${2 * n + 1}, {name}, 0xFFFF0000" for n, name in enumerate(pairs))
    steps = [
        ".reg .b32 packed, pair, low, high, one, bias, nil",
        *(f"mov.b32 {name}, ${number}" for number, name in enumerate(("packed", *pairs), count)),
        *_scaling_in_pairs(scale.dtype, *numbers, is_word=pack == 2),
        *(wide if is_wide else (f"mov.b32 ${number}, {name}" for number, name in enumerate(pairs))),
    ]
    ptx, registers = f"{{ {'; '.join(steps)}; }}", ",".join(["=r"] * count + ["r"] * (1 + len(pairs)))
    dtype = tl.float32 if is_wide else scale.dtype
    result = tl.inline_asm_elementwise(ptx, registers, [byte, scale], dtype, True, pack, _semantic=_semantic)
    return _semantic.cast(result, tl.float32) if widens else result


scaled_field.otherwise = _scaled_by_itself
