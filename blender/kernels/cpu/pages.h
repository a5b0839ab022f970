// A strided view of rows: a layer's part of the pool, or a tensor that is read or written like one.
#pragma once
#include "simd.h"

// These match specs.py and interface.py.
constexpr long BLOCK = 64, KERNEL_BLOCK = 16;

// Mirrored in structures.py. Strides are in bytes.
struct Pages {
    char* base;
    long block_stride, plane_stride, head_stride, row_stride, planes, heads, size, kind;

    INLINE char* row(long block, long plane, long head, long offset) const {
        return base + block * block_stride + plane * plane_stride + head * head_stride + offset * row_stride;
    }
};

// LANES numbers of a row of `width`. An INT8 row ends in its scale.
INLINE Floats read_row(const char* row, long index, long width, int kind) {
    if (kind != INT8) return read(row, index, kind);
    return read_bytes(row + index) * load<float>(row + width);
}

INLINE void write_row(char* row, const float* x, long width, int kind) {
    if (kind != INT8) {
        for (long d = 0; d < width; d += LANES) write(row, d, kind, load<Floats>(x + d));
        return;
    }
    float scale = std::max(max_of(magnitudes(x, width)) / 127, 1e-20f);
    for (long d = 0; d < width; d += LANES)
        store(row + d, low_bytes(rounded(load<Floats>(x + d) / scale)));
    store(row + width, scale);
}
