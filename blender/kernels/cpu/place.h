// Converts, shifts, rotates and scatters rows into pages in one pass.
#pragma once
#include "pages.h"

// Mirrored in structures.py.
struct Placement {
    Pages source, target;     // the source is one block of all its tokens
    const int64_t* slots;     // per token
    const int64_t* positions; // per token, or null for no rotation
    const float *cos, *sin;   // [position][half]
    const float* shifts;      // [planes][heads][vectors][width], or null
    const int64_t* indices;   // [tokens][terms], into the vectors
    const float* weights;     // [tokens][terms]
    const float* channels;    // for INT4, spreads and means: [planes][heads][2][width]
    long width, vectors, terms, start, half;
};

// The lanes' part of undoing the Hadamard transform of 16 numbers, from number `first` on. int4.py has the format.
INLINE Floats unmix(const char* group, int first) {
    constexpr float LEVELS[] = {0.1284f, 0.3881f, 0.6568f, 0.9424f, 1.2562f, 1.6180f, 2.0690f, 2.7326f,
                                -0.1284f, -0.3881f, -0.6568f, -0.9424f, -1.2562f, -1.6180f, -2.0690f, -2.7326f};
    Ints codes = bytes_of_eight(group, first) >> ((lane_numbers() + first) & 8) / 2;
    Floats x = look_up(load<Floats>(LEVELS), codes);
    if (LANES == 4) x = (codes & 4) != 0 ? look_up(load<Floats>(LEVELS + 4), codes) : x;
    if (LANES <= 8) x = (Floats)((Ints)x ^ (codes & 8) << 28);
    UNROLL for (int d = 1; d < LANES; d *= 2) x = x * ((lane_numbers() & d) ? splat(-1) : splat(1)) + exchange(x, d);
    return x;
}

// One group's 16 channels, from `d` on.
INLINE void unpack(const char* row, const float* channels, long d, long width, Floats* to) {
    const char* group = row + d / 2;
    const float scale = load<float>(row + width / 2) / 4;
    UNROLL for (int v = 0; v < 16 / LANES; v++) to[v] = unmix(group, v * LANES);
    UNROLL for (int step = 1; step < 16 / LANES; step *= 2)
        UNROLL for (int v = 0; v < 16 / LANES; v++) {
            if (v & step) continue;
            Floats high = to[v + step];
            to[v + step] = to[v] - high, to[v] += high;
        }
    UNROLL for (int v = 0; v < 16 / LANES; v++, d += LANES)
        to[v] = to[v] * scale * load<Floats>(channels + d) + load<Floats>(channels + width + d);
}

// COUNT vectors of a token's row, from channel `d` on, with its shift added.
template <int COUNT, int FROM>
INLINE void read_shifted(const Placement& p, const char* row, const float* channels, const float* table, long t, long d, float* x) {
    Floats sums[COUNT];
    UNROLL for (int v = 0; v < COUNT; v += FROM == INT4 ? 16 / LANES : 1) {
        if constexpr (FROM == INT4) unpack(row, channels, d + v * LANES, p.width, sums + v);
        else sums[v] = read_row(row, d + v * LANES, p.width, FROM);
    }
    for (long term = t * p.terms; term < (t + 1) * p.terms; term++) {
        const float* vector = table + p.indices[term] * p.width + d;
        UNROLL for (int v = 0; v < COUNT; v++) sums[v] += load<Floats>(vector + v * LANES) * p.weights[term];
    }
    UNROLL for (int v = 0; v < COUNT; v++) store(x + d + v * LANES, sums[v]);
}

INLINE void apply_rope(const Placement& p, long position, float* x) {
    const float *cos = p.cos + position * p.half, *sin = p.sin + position * p.half;
    float *first = x + p.start, *second = first + p.half;
    long d = 0;
    for (; d + LANES <= p.half; d += LANES) {
        Floats a = load<Floats>(first + d), b = load<Floats>(second + d), c = load<Floats>(cos + d), s = load<Floats>(sin + d);
        store(first + d, a * c - b * s), store(second + d, b * c + a * s);
    }
    for (; d < p.half; d++) {
        float a = first[d], b = second[d];
        first[d] = a * cos[d] - b * sin[d], second[d] = b * cos[d] + a * sin[d];
    }
}

// `p` is a copy, so that the compiler knows that no store changes it.
template <int FROM> void place_run(const Placement p, long plane, long head, long begin, long end, float* x) {
    const Pages &from = p.source, &to = p.target;
    const float* table = p.shifts + (plane * from.heads + head) * p.vectors * p.width;
    const float* channels = p.channels + (plane * from.heads + head) * 2 * p.width;
    constexpr int FEWEST = FROM == INT4 ? 16 / LANES : 1;
    char* target = nullptr;
    for (long t = begin, left = 0; t < end; t++, left--) {
        const char* row = from.row(0, plane, head, t);
        long d = 0;
        for (; d + 4 * LANES <= p.width; d += 4 * LANES) read_shifted<4, FROM>(p, row, channels, table, t, d, x);
        for (; d < p.width; d += FEWEST * LANES) read_shifted<FEWEST, FROM>(p, row, channels, table, t, d, x);
        if (p.positions && !plane) apply_rope(p, p.positions[t], x);
        if (left > 0 && p.slots[t] == p.slots[t - 1] + 1) {  // the usual case, which needs no division
            target += to.row_stride;
        } else {
            target = to.row(p.slots[t] / to.size, plane, head, p.slots[t] % to.size);
            left = to.size - p.slots[t] % to.size;
        }
        write_row(target, x, p.width, to.kind);
    }
}

inline void place_rows(const Placement& p, int threads) {
    constexpr long RUN = 512;
    const Pages& from = p.source;
    const auto run = from.kind == INT4 ? place_run<INT4> : from.kind == INT8 ? place_run<INT8> : from.kind == FLOAT32 ? place_run<FLOAT32>
                   : from.kind == BFLOAT16 ? place_run<BFLOAT16> : place_run<FLOAT16>;
    const long parts = from.heads * from.planes;
    IN_PARALLEL(from.size > 32 ? threads : 1) {
        std::vector<Floats> row(p.width / LANES);
        // A run of tokens goes through every head while its rotary tables are in the cache.
        LAST_SHARED(task, ceil_div(from.size, RUN) * parts, dynamic) {
            const long begin = task / parts * RUN, head = task % parts / from.planes;
            run(p, task % from.planes, head, begin, std::min(begin + RUN, from.size), (float*)row.data());
        }
    };
}
