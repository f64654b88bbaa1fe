// Products of tiles, and where a program's tile lies. A tile has a line of ROWS floats for each of its columns.
#pragma once

#include "memory.h"

namespace fg {

template <int N> struct Count {
    static constexpr int COUNT = N;
};

// As many sums as leave registers for the operands.
constexpr int SUMS_DOWN = FG_VECTOR_BYTES == 64 ? 4 : 2, SUMS_ACROSS = 6;

template <int ROWS, int INNER_STEP, int COL_STEP, int DOWN, int ACROSS>
inline void multiply_part(float* result, const float* start, const float* left, const float* right, Index inner) {
    Float sums[ACROSS][DOWN];
    FG_UNROLL for (int c = 0; c < ACROSS; c++) {
        FG_UNROLL for (int r = 0; r < DOWN; r++) sums[c][r] = Float(0);
    }
    for (Index k = 0; k < inner; k++) {
        Float own[DOWN];
        FG_UNROLL for (int r = 0; r < DOWN; r++) own[r] = load(left + k * ROWS + r * LANES, all);
        FG_UNROLL for (int c = 0; c < ACROSS; c++) {
            Float factor = broadcast(right + k * INNER_STEP + c * COL_STEP);
            FG_UNROLL for (int r = 0; r < DOWN; r++) sums[c][r] = multiply_add(own[r], factor, sums[c][r]);
        }
    }
    FG_UNROLL for (int c = 0; c < ACROSS; c++) {
        FG_UNROLL for (int r = 0; r < DOWN; r++) {
            Index at = c * ROWS + r * LANES;
            store(result + at, start ? sums[c][r] + load(start + at, all) : sums[c][r], all);
        }
    }
}

// result = start + left @ right. `start` may be null.
template <int ROWS, int INNER_STEP, int COL_STEP> __attribute__((noinline)) void multiply(
    float* result, const float* start, const float* left, const float* right, Index rows, Index inner, Index cols) {
    auto band = [&](Index row, auto down) {
        Index col = 0;
        auto part = [&](auto across) {
            for (; col + across.COUNT <= cols; col += across.COUNT) {
                Index at = col * ROWS + row;
                multiply_part<ROWS, INNER_STEP, COL_STEP, down.COUNT, across.COUNT>(
                    result + at, start ? start + at : start, left + row, right + col * COL_STEP, inner);
            }
        };
        part(Count<SUMS_ACROSS>()), part(Count<2>()), part(Count<1>());
    };
    Index row = 0;
    if constexpr (ROWS >= SUMS_DOWN * LANES) {
        for (; row + (SUMS_DOWN - 1) * LANES < rows; row += SUMS_DOWN * LANES) band(row, Count<SUMS_DOWN>());
    }
    for (; row < rows; row += LANES) band(row, Count<1>());
}

// As `multiply`, but with only the terms whose right factor is not finite, and whose left one is no NaN.
template <int ROWS, int INNER_STEP, int COL_STEP> __attribute__((noinline)) void add_infinite_terms(
    float* result, const float* start, const float* left, const float* right, Index rows, Index inner, Index cols) {
    for (Index col = 0; col < cols; col++) {
        for (Index row = 0; row < rows; row += LANES) {
            Float sum = start ? load(start + col * ROWS + row, all) : Float(0);
            for (Index k = 0; k < inner; k++) {
                float factor = right[k * INNER_STEP + col * COL_STEP];
                Float own = load(left + k * ROWS + row, all);
                if (!__builtin_isfinite(factor)) sum = sum + where(own == own, own * factor, Float(0));
            }
            store(result + col * ROWS + row, sum, all);
        }
    }
}

struct Positions {
    Index at[4];
};

// Its item of the batch, and its tile. A thread's tasks follow each other, so an item's keys stay in its cache.
inline Positions place_in_bands(Index program, Index, Index tiles, Index) { return {program / tiles, program % tiles}; }

// From each row's range: where the rows' blocks start, where those that are open all over start and stop, and where
// the blocks stop.
inline Positions block_ranges(
    const int32_t* firsts, const int32_t* stops, const int32_t* is_solid, const int32_t*, Index block, Index rows) {
    Index first = INT32_MAX, stop = 0, late = 0, early = INT32_MAX;
    for (Index row = 0; row < rows; row++) {
        if (firsts[row] < stops[row]) first = min(first, firsts[row]), stop = max(stop, stops[row]);
        late = max(late, firsts[row]), early = min(early, is_solid[row] ? stops[row] : 0);
    }
    Index first_whole = ceil_div(late, block) * block;
    return {min(first, stop) / block * block, first_whole, max(early / block * block, first_whole), stop};
}

}  // namespace fg
