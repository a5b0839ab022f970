// Converts, shifts, rotates and scatters heads into a cache in one pass.
#pragma once
#include "simd.h"

// Mirrored by `_Placement` in native.py.
struct Placement {
    const void* source;       // [heads][tokens][dim], by the strides below
    void* target;             // [heads][capacity][dim]
    const int64_t* slots;     // per token
    const int64_t* positions; // per token, or null for no rotation
    const float *cos, *sin;   // [position][dim / 2]
    const float* shifts;      // [heads][group_count][dim], or null
    const int64_t* groups;    // per token
    long heads, tokens, dim, head_stride, token_stride, capacity, group_count, source_kind, target_kind;
};

inline void place_heads(const Placement& p, int threads) {
    const long dim = p.dim, half = dim / 2;
#pragma omp parallel num_threads(threads) if (p.tokens > 32)
    {
        std::vector<float> scratch(dim);
        float* x = scratch.data();
#pragma omp for collapse(2) nowait
        for (long head = 0; head < p.heads; head++)
            for (long t = 0; t < p.tokens; t++) {
                long from = head * p.head_stride + t * p.token_stride, to = (head * p.capacity + p.slots[t]) * dim;
                for (long d = 0; d < dim; d += LANES) store(x + d, read_row(p.source, from, d, dim, p.source_kind));
                if (p.shifts) {
                    const float* shift = p.shifts + (head * p.group_count + p.groups[t]) * dim;
                    for (long d = 0; d < dim; d += LANES) store(x + d, load<Floats>(x + d) + load<Floats>(shift + d));
                }
                if (p.positions) {
                    const float *cos = p.cos + p.positions[t] * half, *sin = p.sin + p.positions[t] * half;
#pragma omp simd
                    for (long d = 0; d < half; d++) {
                        float a = x[d], b = x[d + half];
                        x[d] = a * cos[d] - b * sin[d], x[d + half] = b * cos[d] + a * sin[d];
                    }
                }
                for (long d = 0; d < dim; d += LANES) write(p.target, to + d, p.target_kind, load<Floats>(x + d));
            }
    }
}
