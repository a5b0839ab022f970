// Linear layers on packed weights, with RMS norm before them and bias, a gate or the residual sum after.
// Each row is converted and summed alone, so its result does not depend on the rows beside it.
#pragma once
#include "simd.h"

// Mirrored in structures.py. `width` is `inputs` padded with zeros to a multiple of 64, or to whole blocks.
struct Matrix {
    const Word* panels;    // [panel][word][PANEL]; when gated, a panel is half gate columns and half up columns
    const float* bias;     // per packed column, or null
    const float* norm;     // RMS norm weights per input, or null
    const float* scales;   // int8: per packed column
    const int32_t* totals; // int8: each column's sum, which takes the activations' offset back out
    long inputs, width, outputs, arithmetic, gated;
    double epsilon;
};
enum Gate { UNGATED, SILU, GELU };
enum Arithmetic { IN_FLOAT32, IN_WIDENED, IN_BFLOAT16, IN_INT8, IN_WIDENED_FLOAT16 };

// A blockwise Hadamard transform, unscaled. Applied to weights and activations alike it leaves their products as
// they were, times the block size, and spreads the few huge channels that would set a whole row's int8 scale.
INLINE long spread_outliers(float* row, long width) {
    long block = std::min(width & -width, 1024L);
    for (long i = 0; i < width; i += LANES) {
        Floats x = load<Floats>(row + i);
        UNROLL for (int d = 1; d < LANES; d *= 2) x = exchange(x, d) + x * ((lane_numbers() & d) != 0 ? splat(-1) : splat(1));
        store(row + i, x);
    }
    for (long d = LANES; d < block; d *= 2)
        for (long base = 0; base < width; base += 2 * d)
            for (long i = base; i < base + d; i += LANES) {
                Floats a = load<Floats>(row + i), b = load<Floats>(row + i + d);
                store(row + i, a + b), store(row + i + d, a - b);
            }
    return block;
}

// Overwrites `row`. Returns the scale of the bytes.
inline float quantize(float* row, long width, int limit, int offset, uint8_t* out) {
    long block = spread_outliers(row, width);
    float step = std::max(max_of(magnitudes(row, width)), 1e-20f) / limit;
    for (long i = 0; i < width; i += LANES) {
        Ints level = rounded(load<Floats>(row + i) * (1 / step)) + offset;
        store(out + i, low_bytes(level));
    }
    return step / std::sqrt((float)block);
}

inline void normalize(const Matrix& m, const float* x, float* row) {
    std::copy_n(x, m.inputs, row);
    std::fill(row + m.inputs, row + m.width, 0.0f);
    if (!m.norm) return;
    Floats squares{};
    for (long i = 0; i < m.width; i += LANES) squares += load<Floats>(row + i) * load<Floats>(row + i);
    float scale = 1 / std::sqrt(sum_of(squares) / m.inputs + (float)m.epsilon);
    for (long i = 0; i < m.inputs; i++) row[i] = row[i] * scale * m.norm[i];
}

template <class A>
INLINE void finish_row(const Matrix& m, const typename A::Sum* sums, long panel, float scale, float* out, bool add) {
    Floats y[VECS];
    UNROLL for (int v = 0; v < VECS; v++) {
        long column = panel * PANEL + v * LANES;
        if constexpr (std::is_same_v<A, Int8>) {
            Ints centered = sums[v] - load<Ints>(m.totals + column) * (A::LIMIT + 1);
            y[v] = __builtin_convertvector(centered, Floats) * load<Floats>(m.scales + column) * scale;
        } else {
            y[v] = sums[v];
        }
        if (m.bias) y[v] += load<Floats>(m.bias + column);
    }
    int count = m.gated ? VECS / 2 : VECS;
    if (m.gated) UNROLL for (int v = 0; v < VECS / 2; v++) {
        // GELU's tanh form is SiLU with another argument to the sigmoid.
        Floats z = m.gated == GELU ? 1.59576912f * (y[v] + 0.044715f * y[v] * y[v] * y[v]) : y[v];
        y[v] = y[v] / (1.0f + power_of_two(z * -1.44269504f)) * y[v + VECS / 2];
    }
    UNROLL for (int v = 0; v < VECS; v++) {
        long column = (panel * count + v) * LANES;
        if (v >= count) break;
        if (column + LANES <= m.outputs) store(out + column, add ? y[v] + load<Floats>(out + column) : y[v]);
        else for (long i = column; i < m.outputs; i++) out[i] = y[v][i - column] + (add ? out[i] : 0);
    }
}

// The calling thread's room for converted activations, which is kept from call to call.
inline Word* scratch_words(size_t count) {
    static thread_local std::vector<Word> scratch;
    scratch.resize(std::max(scratch.size(), count));
    return scratch.data();
}

template <class A> void multiply(const Matrix& m, const float* x, long rows, float* out, bool add, int threads) {
    // Rows are padded by a cache line, or those of a tile would compete for one cache set.
    const long depth = m.width / A::PER_WORD, stride = depth * A::STEPS + 16, band = 16 * ROWS;
    const long panels = ceil_div(m.outputs, m.gated ? PANEL / 2 : PANEL), bands = ceil_div(rows, band);
    Word* left = scratch_words(rows * (stride + 1));
    float* scales = (float*)(left + rows * stride);
    IN_PARALLEL(threads) {
        std::vector<float> row(m.width);
        SHARED(r, rows, dynamic, 16) {
            normalize(m, x + r * m.inputs, row.data());
            if constexpr (std::is_same_v<A, Int8>)
                scales[r] = quantize(row.data(), m.width, A::LIMIT, A::LIMIT + 1, (uint8_t*)(left + r * stride));
            else
                for (long i = 0; i < m.width; i += LANES) write(left + r * stride, i, A::KIND, load<Floats>(&row[i]));
        }
        // Widening in registers suits a few rows. For more, it is cheaper to widen each panel once.
        std::vector<Words> wide(A::STEPS == 2 && rows > 2 * ROWS ? m.width * VECS : 0);
        long widened = -1;
        LAST_SHARED(task, panels * bands, guided) {
            long panel = task / bands, first = task % bands * band;
            const Word* right = m.panels + panel * depth * PANEL;
            auto run = [&](auto arithmetic, const Word* weights, long words) {
                for_tiles(first, std::min(first + band, rows), [&](long top, auto height) {
                    typename A::Sum sums[height][VECS] = {};
                    multiply_tile<decltype(arithmetic), height>(sums, left + top * stride, stride, 1, weights, words);
                    UNROLL for (int r = 0; r < height; r++)
                        finish_row<A>(m, sums[r], panel, scales[top + r], out + (top + r) * m.outputs, add);
                });
            };
            if constexpr (A::STEPS == 2) {
                if (!wide.empty()) {
                    for (long i = 0; widened != panel && i < m.width * VECS; i++)
                        wide[i] = A::right(load<Words>(right + i / VECS / 2 * PANEL + i % VECS * LANES), i / VECS % 2);
                    widened = panel;
                    run(Float32{}, (const Word*)wide.data(), m.width);
                    continue;
                }
            }
            run(A{}, right, depth);
        }
    };
}
