// Philox 4x32-10. Four neighbouring counters share one call, as on a GPU, so both draw the same bits.
#pragma once

#include "memory.h"

namespace fg {

using Words = Native<uint64_t>;  // a 32-bit word in the low half of each lane; the high half may hold anything

inline Words wide_product(Words a, uint32_t b) {
#ifdef FG_AVX
    asm("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "v"(Words{} + b));
    return a;
#else
    return (a & 0xFFFFFFFF) * b;
#endif
}

// Rounds wait for their multiplies, so several registers of groups go through them together.
template <int COUNT> struct Philox {
    Words words[COUNT][4];

    Philox(uint64_t seed, uint32_t draw, const Words* groups) {
        FG_UNROLL for (int i = 0; i < COUNT; i++) {
            words[i][0] = groups[i], words[i][1] = groups[i] >> 32, words[i][2] = Words{} + draw, words[i][3] = Words{};
        }
        Words low_key = Words{} + seed, high_key = low_key >> 32;
        for (int round = 0; round < 10; round++, low_key += 0x9E3779B9, high_key += 0xBB67AE85) {
            FG_UNROLL for (int i = 0; i < COUNT; i++) {
                auto& [a, b, c, d] = words[i];
                Words first = wide_product(a, 0xD2511F53), second = wide_product(c, 0xCD9E8D57);
                a = (second >> 32) ^ b ^ low_key, b = second, c = (first >> 32) ^ d ^ high_key, d = first;
            }
        }
    }
};

template <class I> UInt random_bits(const Long& seed, const Int& draw, const Vec<I>& counters) {
    ULong groups = bitcast<uint64_t>(cast<int64_t>(counters) >> 2);
    Philox<2> philox(seed[0], draw[0], groups.part);
    UInt bits = 0;
    for (int lane = 0; lane < LANES; lane++) {
        bits.set(lane, philox.words[lane / groups.WIDTH][counters[lane] & 3][lane % groups.WIDTH]);
    }
    return bits;
}

// The bits of consecutive counters. They are made in batches, so that all four words of each call are used.
struct RandomBits {
    static constexpr int WIDTH = ULong::WIDTH, TOGETHER = 3, SIZE = 4 * TOGETHER * WIDTH * 4;
    uint32_t batch[SIZE];
    Index first = INT64_MIN / 2;

    UInt at(const Long& seed, const Int& draw, Index counter) {
        if (uint64_t(counter - first) > SIZE - LANES) refill(seed[0], draw[0], counter >> 2);
        return load(batch + (counter - first), all);
    }

    __attribute__((noinline, flatten)) void refill(uint64_t seed, uint32_t draw, Index group) {
        first = 4 * group;
        for (uint32_t* next = batch; next < batch + SIZE; group += TOGETHER * WIDTH) {
            Words groups[TOGETHER];
            FG_UNROLL for (int i = 0; i < TOGETHER; i++) groups[i] = iota<uint64_t>().part[0] + (group + i * WIDTH);
            Philox<TOGETHER> philox(seed, draw, groups);
            FG_UNROLL for (int i = 0; i < TOGETHER; i++, next += 2 * LANES) {
                auto& [a, b, c, d] = philox.words[i];
                Words front = (a & 0xFFFFFFFF) | b << 32, back = (c & 0xFFFFFFFF) | d << 32;
                store(next, UInt::of((Native<uint32_t>)shuffle<Zip<WIDTH, 0>>(front, back)), all);
                store(next + LANES, UInt::of((Native<uint32_t>)shuffle<Zip<WIDTH, 1>>(front, back)), all);
            }
        }
    }
};

}  // namespace fg
