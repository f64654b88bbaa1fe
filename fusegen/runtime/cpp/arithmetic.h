// The scalar ops of the IR, on vectors, and arithmetic on indices.
#pragma once

#include "formats.h"
#include "threads.h"

#undef INFINITY
#undef NAN

namespace fg {

constexpr float INFINITY = __builtin_inff(), NAN = __builtin_nanf("");

inline Index min(Index a, Index b) { return a < b ? a : b; }
inline Index max(Index a, Index b) { return a < b ? b : a; }
inline Index ceil_div(Index a, Index by) { return (a + by - 1) / by; }
inline Index floor_mod(Index a, Index by) { return a % by + (a % by < 0 ? by : 0); }
template <class T> Vec<T> floor_mod(const Vec<T>& a, Index by) { return a % by + where<T>(a % by < 0, by, 0); }
template <class V> V floor_div(const V& a, Index by) { return (a - floor_mod(a, by)) / by; }

inline Int bits_of(const Float& x) { return bitcast<int32_t>(x); }
inline Long bits_of(const Double& x) { return bitcast<int64_t>(x); }

template <class T> Vec<T> or_nan(const Vec<T>& x, const Vec<T>& source) {
    if constexpr (is_float<T>) {
        using Bits = decltype(x.part[0] != x.part[0]);
        FG_PARTS(T, (Native<T>)((Bits)x.part[p] | (source.part[p] != source.part[p])));
    } else {
        return x;
    }
}

// These two give a where either is NaN.
template <class T> Vec<T> larger(const Vec<T>& a, const Vec<T>& b) {
    FG_PARTS(T, b.part[p] > a.part[p] ? b.part[p] : a.part[p]);
}

template <class T> Vec<T> smaller(const Vec<T>& a, const Vec<T>& b) {
    FG_PARTS(T, b.part[p] < a.part[p] ? b.part[p] : a.part[p]);
}

#ifdef FG_AVX
inline Float larger(Float a, Float b) {
    asm("vmaxps %1, %2, %0" : "=v"(a.part[0]) : "v"(a.part[0]), "v"(b.part[0]));
    return a;
}

inline Float smaller(Float a, Float b) {
    asm("vminps %1, %2, %0" : "=v"(a.part[0]) : "v"(a.part[0]), "v"(b.part[0]));
    return a;
}
#endif

template <class T> Vec<T> maximum(const Vec<T>& a, const Vec<T>& b) { return or_nan(larger(a, b), b); }
template <class T> Vec<T> minimum(const Vec<T>& a, const Vec<T>& b) { return or_nan(smaller(a, b), b); }

template <class T> Vec<T> abs(const Vec<T>& x) {
    if constexpr (is_float<T>) return bitcast<T>(bits_of(x) & ~bits_of(Vec<T>(-0.0)));
    else { FG_PARTS(T, x.part[p] < 0 ? -x.part[p] : x.part[p]); }
}

template <class T> Vec<T> copysign(const Vec<T>& x, const Vec<T>& sign) {
    return bitcast<T>(bits_of(abs(x)) | (bits_of(sign) & bits_of(Vec<T>(-0.0))));
}

// Function objects for `fold` and `scatter`.
constexpr auto by_sum = [](const auto& a, const auto& b) { return a + b; };
constexpr auto by_prod = [](const auto& a, const auto& b) { return a * b; };
constexpr auto by_max = [](const auto& a, const auto& b) { return maximum(a, b); };
constexpr auto by_min = [](const auto& a, const auto& b) { return minimum(a, b); };

// Merges all lanes, and gives each the result.
template <class T, class Merge> Vec<T> fold(Vec<T> x, Merge merge) {
    doubling([&](auto distance) { x = merge(shifted(x, distance, x), x); });
    return last(x);
}

// A sum of floats in float64. Widening costs more than adding, so a few vectors are added up as they are.
struct Sum {
    Float recent = 0;
    Double earlier = 0;
    unsigned count = 0;

    template <class Which> void add(const Float& x, Which lanes) {
        recent = recent + where(lanes, x, Float(0));
        if (++count % 8 == 0) earlier = earlier + cast<double>(recent), recent = 0;
    }
    Double total() const { return fold(earlier + cast<double>(recent), by_sum); }
};

// Hardware traps on a divisor of 0, and on -1 under the lowest integer. Only the given lanes may report a fault.
template <class T> Vec<T> int_div(const Vec<T>& a, const Vec<T>& b, const Mask& mask) {
    if (any(mask & (b == 0))) fault = DIVISION_BY_ZERO;
    Mask negates = T(-1) < 0 ? b == T(-1) : Mask(0);
    return where(negates, -a, a / where(negates | (b == 0), Vec<T>(1), b));
}

template <class T> Vec<T> int_rem(const Vec<T>& a, const Vec<T>& b, const Mask& mask) {
    return a - int_div(a, b, mask) * b;
}

// C's function, lane by lane. Where the machine has an instruction for it, the compiler makes one of the loop.
template <class Function, class V, class... More> V each_in_part(Function function, V x, More... more) {
    V result = x;
#ifdef __clang__
    FG_UNROLL
#else
#pragma omp simd
#endif
    for (unsigned lane = 0; lane < sizeof x / sizeof x[0]; lane++) result[lane] = function(x[lane], more[lane]...);
    return result;
}

template <class T, class Function, class... More> Vec<T> each(Function function, const Vec<T>& x, const More&... more) {
    FG_PARTS(T, each_in_part(function, x.part[p], more.part[p]...));
}

#define FG_SCALAR(name) \
    [](auto... args) { \
        if constexpr (is_same<T, float>) return __builtin_##name##f(args...); \
        else return __builtin_##name(args...); \
    }
#define FG_EXACT(name) \
    template <class T, class... More> Vec<T> name(const Vec<T>& x, const More&... more) { \
        return each(FG_SCALAR(name), x, more...); \
    }

FG_EXACT(floor) FG_EXACT(ceil) FG_EXACT(trunc) FG_EXACT(rint) FG_EXACT(sqrt) FG_EXACT(fma)
FG_EXACT(fmod) FG_EXACT(nextafter)

#ifdef FG_AVX
inline Float sqrt(Float x) {
    asm("vsqrtps %0, %0" : "+v"(x.part[0]));
    return x;
}

// The compilers' own functions let them pick among the instruction's three forms.
inline Float fma(const Float& a, const Float& b, const Float& c) {
#ifdef FG_AVX512
    constexpr int CURRENT_ROUNDING = 4;
    return Float::of(__builtin_ia32_vfmaddps512_mask(a.part[0], b.part[0], c.part[0], -1, CURRENT_ROUNDING));
#else
    return Float::of(__builtin_ia32_vfmaddps256(a.part[0], b.part[0], c.part[0]));
#endif
}
#endif

// In float64 this is exact while the quotient has no more than 28 bits.
inline Float fmod(const Float& a, const Float& b) {
    if (any(~((abs(a) <= abs(b) * 0x1p28f) & (abs(b) < 0x1p99f) & (b != 0)))) return fmod<float>(a, b);
    Double x = cast<double>(a), y = cast<double>(b);
    return copysign(cast<float>(x - cast<double>(cast<int32_t>(x / y)) * y), a);
}

template <class T> Vec<T> rsqrt(const Vec<T>& x) { return 1 / sqrt(x); }

// PyTorch carries the vector library SLEEF, and eager calls the same functions. Without it, C's are used.
template <class T, class... More> using Sleef = Native<T>(Native<T>, decltype(+More().part[0])...);

template <class Function> Function* from_sleef(const char* name, bool is_double, const char* accuracy) {
#ifndef __AVX512F__
    if (FG_VECTOR_BYTES == 64) return nullptr;  // tests emulate this width
#endif
    char symbol[40];
    int width = FG_VECTOR_BYTES / (is_double ? 8 : 4);
    __builtin_snprintf(symbol, sizeof symbol, "Sleef_%s%c%d_%s", name, is_double ? 'd' : 'f', width, accuracy);
    return from_torch<Function>(symbol);
}

#define FG_LIBRARY(name, accuracy) \
    template <class T, class... More> \
    auto* const sleef_##name = from_sleef<Sleef<T, More...>>(#name, sizeof(T) == 8, #accuracy); \
    template <class T, class... More> __attribute__((noinline)) Vec<T> name(Vec<T> x, More... more) { \
        if (!sleef_##name<T, More...>) return each(FG_SCALAR(name), x, more...); \
        FG_PARTS(T, (sleef_##name<T, More...>(x.part[p], more.part[p]...))); \
    }

FG_LIBRARY(exp, u10) FG_LIBRARY(exp2, u10) FG_LIBRARY(expm1, u10) FG_LIBRARY(pow, u10) FG_LIBRARY(hypot, u05)
FG_LIBRARY(log, u10) FG_LIBRARY(log2, u10) FG_LIBRARY(log10, u10) FG_LIBRARY(log1p, u10)
FG_LIBRARY(sin, u35) FG_LIBRARY(cos, u35) FG_LIBRARY(tan, u10)
FG_LIBRARY(asin, u10) FG_LIBRARY(acos, u10) FG_LIBRARY(atan, u10) FG_LIBRARY(atan2, u10)
FG_LIBRARY(tanh, u10) FG_LIBRARY(erf, u10) FG_LIBRARY(erfc, u15) FG_LIBRARY(lgamma, u10)
// SLEEF's overflow too early.
FG_EXACT(sinh) FG_EXACT(cosh) FG_EXACT(asinh) FG_EXACT(acosh) FG_EXACT(atanh)

// Activations and softmax spend most of their time in the three functions below, so these are inlined: a call
// would spill every vector register. The coefficients are minimax fits, and the results are within 4e-7, relatively.

inline Float polynomial(const Float&, float constant) { return constant; }

// Fused only where that is the quicker.
inline Float multiply_add(const Float& a, const Float& b, const Float& c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return fma(a, b, c);
#else
    return a * b + c;
#endif
}

template <class... Higher> Float polynomial(const Float& x, float constant, Higher... higher) {
    return multiply_add(polynomial(x, higher...), x, Float(constant));
}

inline Float clamped(const Float& x, float low, float high) { return smaller(larger(x, Float(low)), Float(high)); }

// With x = n log(2) + rest, this is 2 exp(rest) times 2^(n - 1). That power comes as two factors, so that it reaches
// the subnormals. At the lower bound both are 0, which spares masked elements the processor's slow path for underflow.
inline Float quick_exp(const Float& unbounded) {
    constexpr float ROUNDER = 12582912.0f + 253;  // leaves a whole number in the last bits, with both exponents' bias
    Float x = clamped(unbounded, -175.4f, 88.8f), biased = polynomial(x, ROUNDER, 1.442695f), n = biased - ROUNDER;
    Float rest = fma(n, Float(2.1219444e-4f), fma(n, Float(-0.693359375f), x));
    Float twice = polynomial(rest, 2.0f, 2.0f, 0.9999999f, 0.3333304f, 0.083336786f, 0.016737562f, 0.0027628934f);
    Int exponents = bits_of(biased), half = exponents >> 1;
    return twice * bitcast<float>(half << 23) * bitcast<float>((exponents - half) << 23);
}

// It gives 0 for a subnormal.
inline Float quick_exp2(const Float& unbounded) {
    constexpr float ROUNDER = 12582912.0f + 127;
    Float x = clamped(unbounded, -127, 128), biased = x + ROUNDER, rest = x - (biased - ROUNDER);
    Float power = polynomial(rest, 1.0f, 0.693147f, 0.24022242f, 0.055507336f, 0.009671513f, 0.0013264727f);
    return power * bitcast<float>(bits_of(biased) << 23);
}

inline Mask rarely(const Mask& condition) { return condition; }
inline Double quick_exp(const Double& x) { return exp(x); }
inline Float quick_log(const Float& x) { return log(x); }

template <class T> Vec<T> sigmoid(const Vec<T>& x) { return 1 / (1 + quick_exp(-x)); }

inline Float tanh(const Float& unbounded) {
    Float x = clamped(unbounded, -9.1f, 9.1f), square = x * x;
    Float above = polynomial(square, 1.0f, 0.1337972f, 0.0034940364f, 2.058351e-05f, 1.3319108e-08f);
    Float below = polynomial(square, 1.0f, 0.46713036f, 0.025871081f, 0.00032830957f, 7.762035e-07f);
    return clamped(x * above / below, -1, 1);
}

inline Float erf(const Float& unbounded) {
    Float x = clamped(unbounded, -4.2f, 4.2f), square = x * x;
    Float above = polynomial(
        square, 1.1283791f, 0.18756035f, 0.052444626f, 0.0036617992f, 0.00028582595f, 2.1167427e-06f);
    Float below = polynomial(square, 1.0f, 0.49955392f, 0.112998135f, 0.014760598f, 0.0011433236f, 3.8826638e-05f);
    return clamped(x * above / below, -1, 1);
}

}  // namespace fg
