// Gated DeltaNet in one pass: the convolution, the delta rule and the gated norm. interface.py has the formulas.
//
// A head's matrix is larger than the first cache, so a few tokens share each reading and writing of it. One token
// alone takes wider strips of the matrix, which keeps as many sums in the registers.
#pragma once
#include "simd.h"

// Mirrored in structures.py.
struct Recurrence {
    const float *qkv, *gates, *steps, *taps, *decay_rates, *decay_bias, *norm;
    const int64_t *ends, *blocks;
    float *out, *states;
    long runs, state_blocks, block_stride, heads_a_block, first_head, key_heads, heads, key_width, value_width, tap_count;
    double epsilon;
};

constexpr int SUMS = VECS == 4 ? 16 : 12, CHUNK = SUMS / 4;

INLINE Floats silu(Floats x) { return x / (1.0f + power_of_two(x * -1.44269504f)); }

INLINE float dot(const float* a, const float* b, long width) {
    Floats sum{};
    for (long i = 0; i < width; i += LANES) sum = multiply_add(load<Floats>(a + i), load<Floats>(b + i), sum);
    return sum_of(sum);
}

INLINE void scale_row(float* row, long width, float factor) {
    for (long i = 0; i < width; i += LANES) store(row + i, load<Floats>(row + i) * factor);
}

// How a chunk's tokens bear on each other. [t][s] is of token s on a token t that is not before it.
template <int C> struct Couplings {
    float beta[C], since_start[C], between[C][C], keys[C][C], queries[C][C];
};

class Head {
    const Recurrence r;
    const long head, K = r.key_width, V = r.value_width, width = 2 * K + V, channels = 2 * r.key_heads * K + r.heads * V;
    const long key_head = head / (r.heads / r.key_heads);
    const long columns[3] = {key_head * K, (r.key_heads + key_head) * K, 2 * r.key_heads * K + head * V};
    std::vector<float> mixed = std::vector<float>(CHUNK * width);  // the chunk's queries, keys and values
    std::vector<const float*> seen = std::vector<const float*>(r.tap_count);
    const float* earlier;  // the inputs before the run
    long start;

    float* state(long run, int side) const {
        const long number = r.first_head + head, block = r.blocks[(2 * run + side) * r.state_blocks + number / r.heads_a_block];
        return r.states + block * r.block_stride + number % r.heads_a_block * (K * V + (r.tap_count - 1) * width);
    }

    // Part 0 is the query, 1 the key and 2 the value.
    const float* input(long row, int part) const {
        return row >= start ? r.qkv + row * channels + columns[part] : earlier + (row - start + r.tap_count - 1) * width + part * K;
    }

    void convolve(long row, float* x) {
        for (int part = 0; part < 3; part++) {
            for (long tap = 0; tap < r.tap_count; tap++) seen[tap] = input(row + 1 + tap - r.tap_count, part);
            const float* taps = r.taps + columns[part];
            for (long i = 0; i < (part < 2 ? K : V); i += LANES) {
                __builtin_prefetch(seen.back() + CHUNK * channels + i);
                Floats sum{};
                for (long tap = 0; tap < r.tap_count; tap++)
                    sum = multiply_add(load<Floats>(seen[tap] + i), load<Floats>(taps + tap * channels + i), sum);
                store(x + part * K + i, silu(sum));
            }
        }
        scale_row(x, K, 1 / std::sqrt((dot(x, x, K) + 1e-6f) * K));
        scale_row(x + K, K, 1 / std::sqrt(dot(x + K, x + K, K) + 1e-6f));
    }

    template <int C> INLINE Couplings<C> couple(long top) const {
        auto flushed = [](float x) { return x < 1e-15f ? 0 : x; };  // so that no product of two is denormal
        Couplings<C> c;
        for (int t = 0; t < C; t++) {
            const float *steps = r.steps + (top + t) * 2 * r.heads + head, *x = &mixed[t * width];
            const float a = steps[r.heads] + r.decay_bias[head], softplus = a > 20 ? a : std::log1p(std::exp(a));
            const float decay = flushed(std::exp(-r.decay_rates[head] * softplus));
            c.beta[t] = 1 / (1 + std::exp(-steps[0]));
            c.since_start[t] = flushed(t ? c.since_start[t - 1] * decay : decay);
            for (int s = 0; s <= t; s++) {
                c.between[t][s] = s == t ? 1 : flushed(c.between[t - 1][s] * decay);
                c.queries[t][s] = c.between[t][s] * dot(x, &mixed[s * width + K], K);
                c.keys[t][s] = s == t ? 0 : c.between[t][s] * dot(x + K, &mixed[s * width + K], K);
            }
        }
        return c;
    }

    // W vectors of the matrix's columns, from column `at` on. `from` may be `to`.
    template <int C, int W> INLINE void strip(const Couplings<C>& c, const float* from, float* to, float* out, long at) const {
        const long K = this->K, V = this->V, width = this->width;
        const float* x = mixed.data();
        Floats deltas[C][W] = {}, outputs[C][W] = {};
        for (long i = 0; i < K; i++) {
            Floats row[W];
            UNROLL for (int w = 0; w < W; w++) row[w] = load<Floats>(from + i * V + at + w * LANES);
            UNROLL for (int t = 0; t < C; t++) {
                const Floats query = splat(x[t * width + i]), key = splat(x[t * width + K + i]);
                UNROLL for (int w = 0; w < W; w++) outputs[t][w] = multiply_add(query, row[w], outputs[t][w]);
                UNROLL for (int w = 0; w < W; w++) deltas[t][w] = multiply_add(key, row[w], deltas[t][w]);
            }
        }
        UNROLL for (int t = 0; t < C; t++) UNROLL for (int w = 0; w < W; w++) {
            Floats recalled = deltas[t][w] * c.since_start[t], output = outputs[t][w] * c.since_start[t];
            UNROLL for (int s = 0; s < t; s++) recalled += deltas[s][w] * c.keys[t][s];
            deltas[t][w] = (load<Floats>(x + t * width + 2 * K + at + w * LANES) - recalled) * c.beta[t];
            UNROLL for (int s = 0; s <= t; s++) output += deltas[s][w] * c.queries[t][s];
            store(out + t * r.heads * V + at + w * LANES, output);
        }
        UNROLL for (int t = 0; t < C; t++) UNROLL for (int w = 0; w < W; w++) deltas[t][w] *= c.between[C - 1][t];
        const Floats decay = splat(c.since_start[C - 1]);
        for (long i = 0; i < K; i++) {
            Floats row[W];
            UNROLL for (int w = 0; w < W; w++) row[w] = load<Floats>(from + i * V + at + w * LANES) * decay;
            UNROLL for (int t = 0; t < C; t++) {
                const Floats key = splat(x[t * width + K + i]);
                UNROLL for (int w = 0; w < W; w++) row[w] = multiply_add(key, deltas[t][w], row[w]);
            }
            UNROLL for (int w = 0; w < W; w++) store(to + i * V + at + w * LANES, row[w]);
        }
    }

    void normalize_and_gate(float* out, const float* gates) const {
        const float scale = 1 / std::sqrt(dot(out, out, V) / V + (float)r.epsilon);
        for (long i = 0; i < V; i += LANES) {
            __builtin_prefetch(gates + CHUNK * r.heads * V + i);
            store(out + i, load<Floats>(out + i) * scale * load<Floats>(r.norm + i) * silu(load<Floats>(gates + i)));
        }
    }

    template <int C> void chunk(long top, const float* from, float* to) {
        constexpr int W = C > 1 ? 2 : SUMS == 16 ? 8 : 4;
        for (int t = 0; t < C; t++) convolve(top + t, &mixed[t * width]);
        const Couplings<C> c = couple<C>(top);
        const long first = (top * r.heads + head) * V;
        long at = 0;
        for (; at + W * LANES <= V; at += W * LANES) strip<C, W>(c, from, to, r.out + first, at);
        for (; at < V; at += LANES) strip<C, 1>(c, from, to, r.out + first, at);
        for (long t = 0; t < C; t++) normalize_and_gate(r.out + first + t * r.heads * V, r.gates + first + t * r.heads * V);
    }

public:
    Head(const Recurrence& r, long head) : r(r), head(head) {}

    void run(long number) {
        const float* from = state(number, 0);
        float* to = state(number, 1);
        const long end = r.ends[number];
        start = number ? r.ends[number - 1] : 0, earlier = from + K * V;
        if (start == end) std::copy_n(from, K * V, to);
        long top = start;
        for (; top + CHUNK <= end; top += CHUNK, from = to) chunk<CHUNK>(top, from, to);
        for (; top < end; top++, from = to) chunk<1>(top, from, to);
        for (long kept = 0; kept < r.tap_count - 1; kept++)
            for (int part = 0; part < 3; part++)
                std::copy_n(input(end + kept + 1 - r.tap_count, part), part < 2 ? K : V, to + K * V + kept * width + part * K);
    }
};

inline void recur_heads(const Recurrence& r, int threads) {
    IN_PARALLEL(threads) {
        LAST_SHARED(number, r.heads, dynamic) {
            Head head(r, number);
            for (long run = 0; run < r.runs; run++) head.run(run);
        }
    };
}
