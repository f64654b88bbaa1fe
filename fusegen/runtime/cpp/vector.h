// Vectors of LANES values, on the compiler's vector extensions. A 64-bit type takes two registers.
#pragma once

#include <stdint.h>

#ifndef FG_VECTOR_BYTES
#if defined(__AVX512BW__) && defined(__AVX512DQ__)
#define FG_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define FG_VECTOR_BYTES 32
#else
#define FG_VECTOR_BYTES 16
#endif
#endif

// Where GCC finds no good instructions by itself, they are named. Its intrinsics take too long to include.
#if FG_VECTOR_BYTES == 32 && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define FG_AVX2
#define FG_AVX
#elif FG_VECTOR_BYTES == 64 && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define FG_AVX512
#define FG_AVX
#endif

#ifdef __clang__  // which always picks memory if it may
#define FG_REGISTER_OR_MEMORY "v"
#else
#define FG_REGISTER_OR_MEMORY "vm"
#endif

#define FG_UNROLL _Pragma("GCC unroll 16")

namespace fg {

using Index = int64_t;
constexpr int LANES = FG_VECTOR_BYTES / 4;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;

template <class T, int N> struct NativeOf {
    typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = FG_VECTOR_BYTES / sizeof(T)> using Native = typename NativeOf<T, N>::type;

template <int... I> struct Sequence {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> : Sequence<I...> {};

// Lane i of the result is lane Pick::from(i) of a followed by b.
template <class Pick, class V, int... I> V shuffle(V a, V b, Sequence<I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick::from(I)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Pick::from(I)...});
#endif
}

template <class Pick, class V> V shuffle(V a, V b) { return shuffle<Pick>(a, b, CountTo<sizeof(V) / sizeof(a[0])>()); }

template <class T> struct Vec;
using Float = Vec<float>;
using Double = Vec<double>;
using Int = Vec<int32_t>;
using UInt = Vec<uint32_t>;
using Long = Vec<int64_t>;
using ULong = Vec<uint64_t>;
using Bits = Int;  // of a float that is narrower than a lane
using Mask = Int;  // every bit of a true lane is set

struct Evens {
    static constexpr int from(int i) { return 2 * i; }
};

// Returns a Vec<T> whose registers are given by an expression of p.
#define FG_PARTS(T, expression) \
    Vec<T> result; \
    FG_UNROLL for (int p = 0; p < Vec<T>::PARTS; p++) result.part[p] = expression; \
    return result

#define FG_OPERATOR(op) \
    friend Vec operator op(const Vec& a, const Vec& b) { FG_PARTS(T, a.part[p] op b.part[p]); }
#define FG_COMPARISON(op) \
    friend auto operator op(const Vec& a, const Vec& b) { \
        return mask(a.part[0] op b.part[0], a.part[PARTS - 1] op b.part[PARTS - 1]); \
    }

template <class T> struct Vec {
    static constexpr int PARTS = sizeof(T) / 4, WIDTH = LANES / PARTS;
    Native<T> part[PARTS];

    Vec() = default;
    Vec(T value) { FG_UNROLL for (int p = 0; p < PARTS; p++) part[p] = value - Native<T>{}; }
    static Vec of(Native<T> only) { FG_PARTS(T, only); }

    T operator[](int lane) const { return part[lane / WIDTH][lane % WIDTH]; }
    void set(int lane, T value) { part[lane / WIDTH][lane % WIDTH] = value; }

    template <class V> static auto mask(V low, V high) {
        using Result = Vec<decltype(int32_t(low[0]))>;
        if constexpr (PARTS == 1) return Result::of((Native<int32_t>)low);
        else return Result::of(shuffle<Evens>((Native<int32_t>)low, (Native<int32_t>)high));
    }

    FG_OPERATOR(+) FG_OPERATOR(-) FG_OPERATOR(*) FG_OPERATOR(/) FG_OPERATOR(%)
    FG_OPERATOR(&) FG_OPERATOR(|) FG_OPERATOR(^) FG_OPERATOR(<<) FG_OPERATOR(>>)
    FG_COMPARISON(==) FG_COMPARISON(!=) FG_COMPARISON(<) FG_COMPARISON(<=)
    Vec operator<<(int count) const { FG_PARTS(T, part[p] << count); }
    Vec operator>>(int count) const { FG_PARTS(T, part[p] >> count); }
    Vec operator-() const { FG_PARTS(T, -part[p]); }
    Vec operator~() const { FG_PARTS(T, ~part[p]); }
};

template <class To, class From> Vec<To> bitcast(const Vec<From>& x) { FG_PARTS(To, (Native<To>)x.part[p]); }

template <class T, int... I> Native<T> counting(int first, Sequence<I...>) { return Native<T>{T(first + I)...}; }

// 0, 1, 2 and so on.
template <class T> Vec<T> iota() { FG_PARTS(T, counting<T>(p * Vec<T>::WIDTH, CountTo<Vec<T>::WIDTH>())); }

template <class T> Vec<T> ramp(Index first, Index step = 1) { return iota<T>() * step + first; }

template <class V, int... I> auto half(V x, int which, Sequence<I...>) {
    return Native<decltype(+x[0]), LANES / 2>{x[which * LANES / 2 + I]...};
}

template <class T, class V, int... I> Native<T> joined(V low, V high, Sequence<I...>) {
    return Native<T>{low[I]..., high[I]...};
}

template <class To, class V> Native<To> doubled_in_size(V x) {
#ifdef FG_AVX
    Native<To> result;
    if constexpr (is_same<To, double> && is_same<V, Native<float, LANES / 2>>) {
        asm("vcvtps2pd %1, %0" : "=v"(result) : "v"(x));
        return result;
    } else if constexpr (is_same<To, int64_t> && is_same<V, Native<int32_t, LANES / 2>>) {
        asm("vpmovsxdq %1, %0" : "=v"(result) : "v"(x));
        return result;
    }
#endif
    return __builtin_convertvector(x, Native<To>);
}

#ifdef FG_AVX512
// A bit for each lane, as masked instructions take it.
inline uint16_t lane_bits(const Mask& mask) {
    uint16_t bits;
    asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask.part[0]));
    return bits;
}
#endif

inline bool any(const Mask& mask) {
#if defined(FG_AVX512)
    return lane_bits(mask);
#elif defined(FG_AVX2)
    return __builtin_ia32_movmskps256((Native<float>)mask.part[0]);
#else
    int32_t bits = 0;
    FG_UNROLL for (int lane = 0; lane < LANES; lane++) bits |= mask[lane];
    return bits;
#endif
}

// As C converts each value.
template <class To, class From> Vec<To> cast(const Vec<From>& x) {
#ifdef FG_AVX2  // which converts between floats and 64-bit integers only lane by lane, though most are small
    if constexpr (is_float<From> && is_same<To, int64_t>) {
        if (!any(~((x < 2e9f) & (-2e9f < x)))) return cast<To>(cast<int32_t>(x));
    } else if constexpr (is_same<From, int64_t> && is_float<To>) {
        if (Int small = cast<int32_t>(x); !any(cast<From>(small) != x)) return cast<To>(small);
    }
#endif
    if constexpr (is_float<From> && is_same<To, uint32_t>) {
        return cast<To>(cast<int64_t>(x));  // negative values wrap
    } else if constexpr (sizeof(To) == sizeof(From)) {
        FG_PARTS(To, __builtin_convertvector(x.part[p], Native<To>));
    } else if constexpr (sizeof(To) > sizeof(From)) {
        FG_PARTS(To, doubled_in_size<To>(half(x.part[0], p, CountTo<LANES / 2>())));
    } else if constexpr (!is_float<To> && !is_float<From>) {
        return Vec<To>::of(shuffle<Evens>((Native<To>)x.part[0], (Native<To>)x.part[1]));
    } else {
        using Half = Native<To, LANES / 2>;
        Half low = __builtin_convertvector(x.part[0], Half), high = __builtin_convertvector(x.part[1], Half);
        return Vec<To>::of(joined<To>(low, high, CountTo<LANES / 2>()));
    }
}

template <class T> Vec<T> where(const Mask& mask, const Vec<T>& yes, const Vec<T>& no) {
    if constexpr (sizeof(T) == 4) return Vec<T>::of(mask.part[0] < 0 ? yes.part[0] : no.part[0]);
    else {
        Long wide = cast<int64_t>(mask);
        FG_PARTS(T, wide.part[p] < 0 ? yes.part[p] : no.part[p]);
    }
}

// Which lanes of a vector lie inside the tensor: All, the First few, or those of a Mask.
struct All {
    static constexpr int count = LANES;
    operator Mask() const { return -1; }
    const Mask& operator&(const Mask& mask) const { return mask; }
};
constexpr All all;

struct First {
    int count;  // fewer than LANES
    operator Mask() const { return iota<int32_t>() < count; }
    Mask operator&(const Mask& mask) const { return Mask(*this) & mask; }
};

template <class T> Vec<T> where(All, const Vec<T>& yes, const Vec<T>&) { return yes; }

// Calls step(position, lanes) for each vector of the range. The last may be partial.
template <class Step> void sweep(Index first, Index stop, Step step) {
    Index whole = first + (stop - first) / LANES * LANES;
    for (Index position = first; position < whole; position += LANES) step(position, all);
    if (whole < stop) step(whole, First{int(stop - whole)});
}

template <int BY, int WIDTH> struct Behind {
    static constexpr int from(int i) { return WIDTH + i - BY; }
};
template <int BY> struct Distance {};

// Each lane gets the value that lies BY lanes before it, or the filler.
template <class T, int BY> Vec<T> shifted(const Vec<T>& x, Distance<BY>, const Vec<T>& filler) {
    FG_PARTS(T, (shuffle<Behind<BY, Vec<T>::WIDTH>>(p ? x.part[0] : filler.part[0], x.part[p])));
}

// Calls step(distance) for the distances 1, 2, 4 and so on: the rounds of a scan over a vector's lanes.
template <int BY = 1, class Step> void doubling(Step step) {
    step(Distance<BY>());
    if constexpr (2 * BY < LANES) doubling<2 * BY>(step);
}

template <class T> Vec<T> last(const Vec<T>& x) { return x[LANES - 1]; }

}  // namespace fg
