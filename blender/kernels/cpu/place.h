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
    long width, vectors, terms, start, half;
};

// COUNT vectors of a token's row, from channel `d` on, with its shift added.
template <int COUNT>
INLINE void read_shifted(const Placement& p, const char* row, int kind, const float* table, long t, long d, float* x) {
    Floats sums[COUNT];
    UNROLL for (int v = 0; v < COUNT; v++) sums[v] = read_row(row, d + v * LANES, p.width, kind);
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
    char* target = nullptr;
    for (long t = begin, left = 0; t < end; t++, left--) {
        const char* row = from.row(0, plane, head, t);
        long d = 0;
        for (; d + 4 * LANES <= p.width; d += 4 * LANES) read_shifted<4>(p, row, FROM, table, t, d, x);
        for (; d < p.width; d += LANES) read_shifted<1>(p, row, FROM, table, t, d, x);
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
    const auto run = from.kind == INT8 ? place_run<INT8> : from.kind == FLOAT32 ? place_run<FLOAT32>
                   : from.kind == BFLOAT16 ? place_run<BFLOAT16> : place_run<FLOAT16>;
#pragma omp parallel num_threads(threads) if (from.size > 32)
    {
        std::vector<Floats> row(p.width / LANES);
        // A run of tokens goes through every head while its rotary tables are in the cache.
#pragma omp for collapse(3) schedule(dynamic) nowait
        for (long begin = 0; begin < from.size; begin += RUN)
            for (long head = 0; head < from.heads; head++)
                for (long plane = 0; plane < from.planes; plane++)
                    run(p, plane, head, begin, std::min(begin + RUN, from.size), (float*)row.data());
    }
}
