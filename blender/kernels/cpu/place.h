// Converts, shifts, rotates and scatters rows into pages in one pass.
#pragma once
#include "pages.h"

// Mirrored in structures.py.
struct Placement {
    Pages source, target;     // the source is one block of all its tokens
    const int64_t* slots;     // per token
    const int64_t* positions; // per token, or null for no rotation
    const float *cos, *sin;   // [position][half]
    const float* shifts;      // [planes][heads][group_count][width], or null
    const int64_t* groups;    // per token
    long width, group_count, start, half;
};

inline void place_rows(const Placement& p, int threads) {
    const Pages &from = p.source, &to = p.target;
    const long width = p.width, half = p.half;
#pragma omp parallel num_threads(threads) if (from.size > 32)
    {
        std::vector<float> scratch(width);
        float *x = scratch.data(), *turned = x + p.start;
#pragma omp for collapse(3) nowait
        for (long head = 0; head < from.heads; head++)
            for (long plane = 0; plane < from.planes; plane++)
                for (long t = 0; t < from.size; t++) {
                    const char* row = from.row(0, plane, head, t);
                    for (long d = 0; d < width; d += LANES) store(x + d, read_row(row, d, width, from.kind));
                    if (p.shifts) {
                        const float* shift = p.shifts + ((plane * from.heads + head) * p.group_count + p.groups[t]) * width;
                        for (long d = 0; d < width; d += LANES) store(x + d, load<Floats>(x + d) + load<Floats>(shift + d));
                    }
                    if (p.positions && !plane) {
                        const float *cos = p.cos + p.positions[t] * half, *sin = p.sin + p.positions[t] * half;
#pragma omp simd
                        for (long d = 0; d < half; d++) {
                            float a = turned[d], b = turned[d + half];
                            turned[d] = a * cos[d] - b * sin[d], turned[d + half] = b * cos[d] + a * sin[d];
                        }
                    }
                    write_row(to.row(p.slots[t] / to.size, plane, head, p.slots[t] % to.size), x, width, to.kind);
                }
    }
}
