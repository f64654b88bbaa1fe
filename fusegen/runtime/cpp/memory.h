// Loads and stores. The last argument says which lanes take part; the others touch no memory.
#pragma once

#include <sys/mman.h>

#include "arithmetic.h"

#ifndef __SANITIZE_ADDRESS__  // which does not see these instructions
#if defined(FG_AVX512)
#define FG_MASKED_512
#elif defined(FG_AVX2)
#define FG_MASKED_256
#endif
#endif

namespace fg {

template <class T> Raw<T> read(const T* address) {
    Raw<T> value;
    __builtin_memcpy(&value, address, sizeof value);
    return value;
}

template <class T> Lanes<T> from_memory(const Lanes<T>& x) {
    if constexpr (is_same<T, bool>) return x != 0;
    else return x;
}

template <class T> Lanes<T> for_memory(const Lanes<T>& x) {
    if constexpr (is_same<T, bool>) return x & 1;
    else return x;
}

// One element, for every lane.
template <class T> Lanes<T> broadcast(const T* address) { return from_memory<T>(read(address)); }
template <class T> Lanes<T> broadcast(const T* address, const Mask& mask) { return any(mask) ? broadcast(address) : 0; }

template <class T, class Offset, int... I> auto gather_part(const T* base, Offset offset, int first, Sequence<I...>) {
    return Native<typename Format<T>::Lane>{read(base + offset(first + I))...};
}

// Lane i gets base[offset(i)].
template <class T, class Offset> Lanes<T> load_each(const T* base, Offset offset, All) {
    Lanes<T> x;
    FG_UNROLL for (int p = 0; p < x.PARTS; p++) x.part[p] = gather_part(base, offset, p * x.WIDTH, CountTo<x.WIDTH>());
    return from_memory<T>(x);
}

template <class T, class Offset>
__attribute__((noinline)) Lanes<T> load_each(const T* base, Offset offset, const Mask& mask) {
    if (!any(~mask)) return load_each(base, offset, all);
    static const T nothing{};  // stands in for the other lanes' elements, so that no lane needs a branch
    Index elsewhere = (intptr_t(&nothing) - intptr_t(base)) / Index(sizeof(T));
    return load_each(base, [&](int lane) { return mask[lane] ? offset(lane) : elsewhere; }, all);
}

struct Stride {
    Index step;
    Index operator()(int lane) const { return lane * step; }
};

template <class I> struct Listed {
    Vec<I> offsets;
    Index operator()(int lane) const { return offsets[lane]; }
};

template <class T> Lanes<T> load(const T* address, All) {
    Lanes<T> x;
    if constexpr (sizeof(T) >= 4) {
        FG_UNROLL for (int p = 0; p < x.PARTS; p++) __builtin_memcpy(x.part + p, address + p * x.WIDTH, sizeof *x.part);
    } else {
        Native<Raw<T>, LANES> packed;
        __builtin_memcpy(&packed, address, sizeof packed);
        x = spread<Raw<T>>(packed);
    }
    return from_memory<T>(x);
}

template <class T> void store_one(T* address, const Lanes<T>& x, int lane = 0) {
    Raw<T> value = for_memory<T>(x)[lane];
    __builtin_memcpy(address, &value, sizeof value);
}

template <class T, class Offset> void store_each(T* base, Offset offset, const Lanes<T>& x, All) {
    FG_UNROLL for (int lane = 0; lane < LANES; lane++) store_one(base + offset(lane), x, lane);
}

template <class T, class Offset>
__attribute__((noinline)) void store_each(T* base, Offset offset, Lanes<T> x, const Mask& mask) {
    for (int lane = 0; lane < LANES; lane++) {
        if (mask[lane]) store_one(base + offset(lane), x, lane);
    }
}

template <class T> void store(T* address, const Lanes<T>& x, All) {
    if constexpr (sizeof(T) >= 4) {
        FG_UNROLL for (int p = 0; p < x.PARTS; p++) __builtin_memcpy(address + p * x.WIDTH, x.part + p, sizeof *x.part);
    } else {
        Native<Raw<T>, LANES> packed = pack<Raw<T>>(for_memory<T>(x));
        __builtin_memcpy(address, &packed, sizeof packed);
    }
}

#ifdef FG_MASKED_512
// An instruction for each size of element. Lanes that are masked off cannot fault.
#define FG_MOVE(T, operands, ...) \
    if constexpr (sizeof(T) == 1) asm("vmovdqu8 " operands : __VA_ARGS__); \
    if constexpr (sizeof(T) == 2) asm("vmovdqu16 " operands : __VA_ARGS__); \
    if constexpr (sizeof(T) == 4) asm("vmovdqu32 " operands : __VA_ARGS__); \
    if constexpr (sizeof(T) == 8) asm("vmovdqu64 " operands : __VA_ARGS__)

template <class V, class T> V load_part(const T* address, uint16_t bits) {
    V part;
    FG_MOVE(T, "%1, %0%{%2%}%{z%}", "=v"(part) : "m"(*(const char(*)[sizeof(V)])address), "Yk"(bits));
    return part;
}

template <class V, class T> void store_part(T* address, V part, uint16_t bits) {
    FG_MOVE(T, "%1, %0%{%2%}", "+m"(*(char(*)[sizeof(V)])address) : "v"(part), "Yk"(bits));
}

template <class T> Lanes<T> load(const T* address, const Mask& mask) {
    uint16_t bits = lane_bits(mask);
    if constexpr (sizeof(T) >= 4) {
        FG_PARTS(T, load_part<Native<T>>(address + p * Vec<T>::WIDTH, bits >> p * Vec<T>::WIDTH));
    } else {
        return from_memory<T>(spread<Raw<T>>(load_part<Native<Raw<T>, LANES>>(address, bits)));
    }
}

template <class T> void store(T* address, const Lanes<T>& x, const Mask& mask) {
    uint16_t bits = lane_bits(mask);
    if constexpr (sizeof(T) >= 4) {
        FG_UNROLL for (int p = 0; p < x.PARTS; p++) store_part(address + p * x.WIDTH, x.part[p], bits >> p * x.WIDTH);
    } else {
        store_part(address, pack<Raw<T>>(for_memory<T>(x)), bits);
    }
}
#else
template <class T> Lanes<T> load(const T* address, const Mask& mask) {
#ifdef FG_MASKED_256
    if constexpr (sizeof(T) == 4) {
        return bitcast<T>(Int::of(__builtin_ia32_maskloadd256((const Native<int32_t>*)address, mask.part[0])));
    }
#endif
    return !any(~mask) ? load(address, all) : any(mask) ? load_each(address, Stride{1}, mask) : 0;
}

template <class T> void store(T* address, const Lanes<T>& x, const Mask& mask) {
    any(~mask) ? store_each(address, Stride{1}, x, mask) : store(address, x, all);
}

template <class T> void copy_few(T* target, const T* source, int count) {
    FG_UNROLL for (int piece = LANES / 2; piece; piece /= 2) {
        if (!(count & piece)) continue;
        __builtin_memcpy(target, source, piece * sizeof(T));
        target += piece, source += piece;
    }
}

template <class T> Lanes<T> load(const T* address, First lanes) {
#ifdef FG_MASKED_256
    if constexpr (sizeof(T) == 4) return load(address, Mask(lanes));
#endif
    T few[LANES] = {};
    copy_few(few, address, lanes.count);
    return load(few, all);
}

template <class T> void store(T* address, const Lanes<T>& x, First lanes) {
    T few[LANES];
    store(few, x, all);
    copy_few(address, few, lanes.count);
}
#endif

template <class T, class I, class Which> Lanes<T> gather(const T* base, const Vec<I>& offsets, Which lanes) {
#if defined(FG_MASKED_512) || defined(FG_MASKED_256)
    // Padding and upsampling read within a short run, which is quicker to load whole and then to rearrange.
    if constexpr (sizeof(T) <= 4 && sizeof(I) == 4 && !is_same<Which, Mask>) {
        UInt places = where(lanes, bitcast<uint32_t>(offsets - offsets[0]), UInt(0));
        if (uint32_t last = places[lanes.count - 1]; last < LANES && !any(UInt(last) < places)) {
            const T* first = base + offsets[0];
            Lanes<T> run = last == LANES - 1 ? load(first, all) : load(first, First{int(last) + 1});
            asm("vpermd %0, %1, %0" : "+v"(run.part[0]) : "v"(places.part[0]));
            return run;
        }
    }
#endif
    if constexpr (sizeof(T) == 4 && sizeof(I) == 4) {
        Native<T> x{};
#if defined(FG_MASKED_512)
        uint16_t bits = lane_bits(lanes);
        asm("vpgatherdd (%2,%3,4), %0%{%1%}" : "+&v"(x), "+&Yk"(bits) : "r"(base), "v"(offsets.part[0]) : "memory");
        return Vec<T>::of(x);
#elif defined(FG_MASKED_256)
        Native<int32_t> mask = Mask(lanes).part[0];
        asm("vpgatherdd %1, (%2,%3,4), %0" : "+&x"(x), "+&x"(mask) : "r"(base), "x"(offsets.part[0]) : "memory");
        return Vec<T>::of(x);
#endif
    }
    return load_each(base, Listed<I>{offsets}, lanes);
}

template <class T, class Which> Lanes<T> load(const T* address, Index stride, Which lanes) {
    bool is_near = -(1 << 26) < stride && stride < 1 << 26;
    if (!is_same<Which, All> && is_near) return gather(address, ramp<int32_t>(0, stride), lanes);
    return load_each(address, Stride{stride}, lanes);
}

template <class T, class Which> void store(T* address, Index stride, const Lanes<T>& x, Which lanes) {
    store_each(address, Stride{stride}, x, lanes);
}

template <class T, class I, class Which> void scatter(T* base, const Vec<I>& offsets, const Lanes<T>& x, Which lanes) {
    store_each(base, Listed<I>{offsets}, x, lanes);
}

// Merges into what is there. Lanes may meet at one address, so they go in turn.
template <class T, class I, class Which, class Merge>
void scatter(T* base, Vec<I> offsets, Lanes<T> x, Which lanes, const Merge& merge) {
    Mask mask = lanes;
    asm("" : "+m"(offsets), "+m"(x), "+m"(mask));  // or GCC copies them to the stack anew for each lane
    FG_UNROLL for (int lane = 0; lane < LANES; lane++) {
        if (!is_same<Which, All> && !mask[lane]) continue;
        T* target = base + ((I*)&offsets)[lane];
        auto value = ((typename Format<T>::Lane*)&x)[lane];
        if constexpr (sizeof(T) >= 4 && is_same<const Merge, decltype(by_sum)>) *target += value;
        else store_one(target, merge(broadcast(target), Lanes<T>(value)));
    }
}

// The values, which must lie in range(extent) in the given lanes. Any other becomes 0.
inline Long checked(const Long& values, Index extent, const Mask& mask, Fault kind = INDEX_OUT_OF_RANGE) {
    Mask valid = bitcast<uint64_t>(values) < uint64_t(extent);
    if (any(mask & ~valid)) fault = kind;
    return where(valid, values, Long(0));
}

// A value for each position of a program's block, kept for a later sweep over it.
template <class T> struct Kept {
    void* memory;
    T* values;  // from the start of a cache line
    explicit Kept(Index count) : memory(__builtin_malloc((count + LANES) * sizeof(T) + 64)) {
        values = (T*)(((Index)memory + 63) & -64);
        if (!memory) fault = OUT_OF_MEMORY;
    }
    ~Kept() { __builtin_free(memory); }
    void swap(Kept& other) {
        void* own_memory = memory;
        T* own_values = values;
        memory = other.memory, values = other.values;
        other.memory = own_memory, other.values = own_values;
    }
    Vec<T> get(Index position) const { return load(values + position, all); }
    template <class Which = All> void put(Index position, const Vec<T>& x, Which lanes = all) const {
        store(values + position, x, lanes);
    }
};

// A value for each of a program's rows, found by the first row of a vector. Stored dumps use it.
template <class T, int MOST> struct PerRow {
    Vec<T> vectors[MOST / LANES + 1];
    Index first;

    PerRow(Index first, Index stop, const Vec<T>& initial = 0) : first(first) {
        for (Index row = first; row < stop; row += LANES) (*this)[row] = initial;
    }
    Vec<T>& operator[](Index row) { return *(Vec<T>*)((T*)vectors + (row - first)); }
};

template <int WIDTH, int HALF> struct Zip {
    static constexpr int from(int i) { return HALF * WIDTH / 2 + i / 2 + i % 2 * WIDTH; }
};

// Transposes a square whose rows are 16 bytes long, by shuffling its rows like cards.
template <class R> void transpose_square(const R* source, Index source_stride, R* target, Index target_stride) {
    constexpr int SIDE = 16 / sizeof(R);
    Native<R, SIDE> rows[SIDE], zipped[SIDE];
    FG_UNROLL for (int i = 0; i < SIDE; i++) __builtin_memcpy(rows + i, source + i * source_stride, 16);
    FG_UNROLL for (int round = 1; round < SIDE; round *= 2) {
        FG_UNROLL for (int i = 0; i < SIDE / 2; i++) {
            zipped[2 * i] = shuffle<Zip<SIDE, 0>>(rows[i], rows[i + SIDE / 2]);
            zipped[2 * i + 1] = shuffle<Zip<SIDE, 1>>(rows[i], rows[i + SIDE / 2]);
        }
        FG_UNROLL for (int i = 0; i < SIDE; i++) rows[i] = zipped[i];
    }
    FG_UNROLL for (int i = 0; i < SIDE; i++) __builtin_memcpy(target + i * target_stride, rows + i, 16);
}

// A copy, row by row, of a tile whose memory runs down its columns.
template <class T, int ROWS, int COLS> struct Tile {
    static constexpr int SIDE = 16 / sizeof(T), PITCH = COLS + 32 / sizeof(T);  // rows avoid each other's cache sets
    static constexpr int AHEAD = 16;
    alignas(64) T values[ROWS * PITCH + LANES];

    __attribute__((noinline)) Tile(const T* corner, Index stride, Index rows, Index cols) {
        Index whole_rows = rows / SIDE * SIDE, whole_cols = cols / SIDE * SIDE;
        for (Index col = 0; col < whole_cols; col += SIDE) {
            for (Index row = 0; row < whole_rows; row += SIDE) {
                if (row % (4 * SIDE) == 0) {  // the hardware does not foresee such short runs
                    const T* later = corner + (col + AHEAD) * stride + row;
                    FG_UNROLL for (int i = 0; i < SIDE; i++) __builtin_prefetch(later + i * stride);
                }
                transpose_square((const Raw<T>*)corner + col * stride + row, stride, (Raw<T>*)at(row, col), PITCH);
            }
        }
        for (Index col = 0; col < cols; col++) {
            for (Index row = col < whole_cols ? whole_rows : 0; row < rows; row++) {
                __builtin_memcpy(at(row, col), corner + col * stride + row, sizeof(T));
            }
        }
    }

    T* at(Index row, Index col) { return values + row * PITCH + col; }
};

// Fresh memory faults once a page when it is first written, which for small pages costs more than most kernels.
template <class T> void prefer_huge_pages(T* start, Index count) {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t HUGE_PAGE = 2 << 20;
    if (count * sizeof(T) < 2 * HUGE_PAGE) return;
    uintptr_t first = (uintptr_t(start) + HUGE_PAGE - 1) & -HUGE_PAGE, stop = uintptr_t(start + count) & -HUGE_PAGE;
    madvise((void*)first, stop - first, MADV_HUGEPAGE);
#endif
}

}  // namespace fg
