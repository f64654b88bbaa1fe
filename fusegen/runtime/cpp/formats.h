// The types that are narrower than a lane. A lane holds a narrow integer's value, or a narrow float's bits.
#pragma once

#include "vector.h"

namespace fg {

enum class bfloat16 : uint16_t {};
enum class float16 : uint16_t {};
enum class float8_e4m3fn : uint8_t {};
enum class float8_e5m2 : uint8_t {};

// Raw is how memory holds an element, and Lane how a vector does.
template <class R, class L> struct HeldAs {
    using Raw = R;
    using Lane = L;
};
template <class T, bool IS_NARROW = (sizeof(T) < 4)> struct Format : HeldAs<T, T> {};
template <class T> struct Format<T, true> : HeldAs<T, int32_t> {};
template <> struct Format<bool> : HeldAs<uint8_t, int32_t> {};
template <> struct Format<bfloat16> : HeldAs<uint16_t, int32_t> {};
template <> struct Format<float16> : HeldAs<uint16_t, int32_t> { static constexpr int MANTISSA = 10, BIAS = 15; };
template <> struct Format<float8_e4m3fn> : HeldAs<uint8_t, int32_t> { static constexpr int MANTISSA = 3, BIAS = 7; };
template <> struct Format<float8_e5m2> : HeldAs<uint8_t, int32_t> { static constexpr int MANTISSA = 2, BIAS = 15; };

template <class T> using Raw = typename Format<T>::Raw;
template <class T> using Lanes = Vec<typename Format<T>::Lane>;

inline Int high_bits(const Int& x, int shift) { return bitcast<int32_t>(bitcast<uint32_t>(x) >> shift); }

// What a narrow type keeps of an integer.
template <class T> Int wrap(const Int& x) {
    constexpr int SPARE = 32 - 8 * sizeof(T);
    return Raw<T>(-1) < 0 ? (x << SPARE) >> SPARE : high_bits(x << SPARE, SPARE);
}

inline Float power_of_2(int exponent) { return bitcast<float>(Int((127 + exponent) << 23)); }

// Bit patterns of a small float, without the sign. From SPECIAL up they are infinite or NaN.
template <class T> constexpr int SIGN_BIT = 8 * sizeof(T) - 1;
template <class T> constexpr int NOT_A_NUMBER = (1 << SIGN_BIT<T>) - 1;
template <class T> constexpr int SPECIAL = NOT_A_NUMBER<T> >> Format<T>::MANTISSA << Format<T>::MANTISSA;
template <> inline constexpr int SPECIAL<float8_e4m3fn> = 0x7F;
template <class T> constexpr int TOO_LARGE = SPECIAL<T>;
#ifdef FG_E4M3_SATURATES  // as newer versions of PyTorch do
template <> inline constexpr int TOO_LARGE<float8_e4m3fn> = 0x7E;
#endif

template <class T> Float widen(const Int& bits) {
    constexpr int MANTISSA = Format<T>::MANTISSA, BIAS = Format<T>::BIAS;
    Int size = bits & NOT_A_NUMBER<T>, aligned = size << (23 - MANTISSA);
    Int subnormal = bitcast<int32_t>(cast<float>(size) * power_of_2(1 - BIAS - MANTISSA));
    Int finite = where(size < (1 << MANTISSA), subnormal, aligned + ((127 - BIAS) << 23));
    return bitcast<float>(where(size < SPECIAL<T>, finite, aligned | 0x7F800000) | (bits >> SIGN_BIT<T> << 31));
}

// Rounds to the nearest value, and to the even one in a tie.
template <class T> Int narrow(const Float& x) {
    constexpr int DROPPED = 23 - Format<T>::MANTISSA, BIAS = Format<T>::BIAS;
    Int bits = bitcast<int32_t>(x), size = bits & 0x7FFFFFFF;
    Int normal = (size + ((size >> DROPPED) & 1) + ((1 << (DROPPED - 1)) - 1 - ((127 - BIAS) << 23))) >> DROPPED;
    // Adding a number whose last place is the smallest subnormal makes the hardware round.
    Float anchor = power_of_2(DROPPED + 1 - BIAS);
    Int subnormal = bitcast<int32_t>(bitcast<float>(size) + anchor) - bitcast<int32_t>(anchor);
    Int result = where(size < ((128 - BIAS) << 23), subnormal, where(normal < TOO_LARGE<T>, normal, Int(TOO_LARGE<T>)));
    return where(x != x, Int(NOT_A_NUMBER<T>), result) | (high_bits(bits, 31) << SIGN_BIT<T>);
}

template <> inline Float widen<bfloat16>(const Int& bits) { return bitcast<float>(bits << 16); }

template <> inline Int narrow<bfloat16>(const Float& x) {
    Int bits = bitcast<int32_t>(x);
    return high_bits((bits + 0x7FFF + (high_bits(bits, 16) & 1)) | (x != x), 16);
}

// Moving between elements that lie side by side and elements in lanes of their own.

template <class R> Int spread(Native<R, LANES> packed) {
#ifdef FG_AVX
    Native<int32_t> result;
    if constexpr (is_same<R, uint16_t>) {
        asm("vpmovzxwd %1, %0" : "=v"(result) : FG_REGISTER_OR_MEMORY(packed));
        return Int::of(result);
    } else if constexpr (is_same<R, uint8_t>) {
        Native<uint8_t, 16> padded{};
        __builtin_memcpy(&padded, &packed, sizeof packed);
        asm("vpmovzxbd %1, %0" : "=v"(result) : "v"(padded));
        return Int::of(result);
    }
#endif
    return Int::of(__builtin_convertvector(packed, Native<int32_t>));
}

// The values must fit the type.
template <class R> Native<R, LANES> pack(const Int& x) {
#if defined(FG_AVX512)
    Native<R, LANES> packed;
    if constexpr (sizeof(R) == 2) asm("vpmovdw %1, %0" : "=v"(packed) : "v"(x.part[0]));
    else asm("vpmovdb %1, %0" : "=v"(packed) : "v"(x.part[0]));
    return packed;
#elif defined(FG_AVX2)
    if constexpr (R(-1) > 0) {
        auto words = __builtin_ia32_packusdw128(half(x.part[0], 0, CountTo<4>()), half(x.part[0], 1, CountTo<4>()));
        if constexpr (sizeof(R) == 2) return (Native<R, LANES>)words;
        else return (Native<R, LANES>)((Native<int64_t, 2>)__builtin_ia32_packuswb128(words, words))[0];
    }
#endif
    return __builtin_convertvector(x.part[0], Native<R, LANES>);
}

#ifdef FG_AVX
template <> inline Float widen<float16>(const Int& bits) {
    Float x;
    asm("vcvtph2ps %1, %0" : "=v"(x.part[0]) : "v"(pack<uint16_t>(bits)));
    return x;
}

template <> inline Int narrow<float16>(const Float& x) {
    Native<uint16_t, LANES> packed;
    asm("vcvtps2ph $0, %1, %0" : "=v"(packed) : "v"(x.part[0]));
    return spread<uint16_t>(packed);
}
#endif

// The float that a narrow type would hold in place of x.
template <class T> Float rounded(const Float& x) { return widen<T>(narrow<T>(x)); }

}  // namespace fg
