// Attention of scattered rows, each over its own range of slots, with no mask or score matrix in memory.
#pragma once
#include "simd.h"

// Mirrored by `_Attention` in native.py.
struct Attention {
    const float* queries;        // [heads][rows][dim], rotated
    const void *keys, *values;   // [kv_heads][capacity][dim]
    const int64_t *first, *last; // per row: the slots it sees, both ends included
    const bool* hidden;          // per slot, or null
    float* out;                  // [rows][heads][dim]
    float* peaks;                // [kv_heads][slots], zeroed, or null: takes each key's highest attention weight
    long rows, heads, kv_heads, dim, capacity, slots, kind;
    double scale;
};

constexpr long KEY_BLOCK = 16 * ROWS;
constexpr float LOG2_E = 1.44269504f, MASKED = -1e30f, FLOOR = -1e29f;

// One PANEL of (row, head) pairs that share a KV head. The pairs lie across the lanes, so the softmax needs no
// reduction across lanes, and keys and values are read in the layout that the cache has.
template <class A> class QueryTile {
    const Attention& a;
    const long kv_head, group, begin, count, depth;
    const Word *keys, *values;
    std::vector<Floats> queries, sums;  // [word][VECS] and [dim][VECS]
    std::vector<Word> pairs;
    Floats scores[KEY_BLOCK][VECS], peak[VECS], total[VECS];
    Ints first[VECS], last[VECS];
    long lowest = INT32_MAX, highest = 0, shared_first = 0, shared_last = INT32_MAX;

    long row_of(long lane) const { return (begin + lane) / group; }
    long head_of(long lane) const { return kv_head * group + (begin + lane) % group; }

    void score(long start, long size) {
        for_tiles(0, size, [&](long top, auto height) {
            for (long w = 0; w < height * depth; w += 16) {
                __builtin_prefetch(values + (start + top) * depth + w, 0, 2);
                __builtin_prefetch(keys + (start + KEY_BLOCK + top) * depth + w, 0, 2);
            }
            Floats tile[height][VECS] = {};
            multiply_tile<A, height>(tile, keys + (start + top) * depth, depth, 1, (Word*)queries.data(), depth);
            UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < VECS; v++) scores[top + r][v] = tile[r][v];
        });
        if (start < shared_first || start + size - 1 > shared_last)
            for (int k = 0, slot = start; k < size; k++, slot++)
                UNROLL for (int v = 0; v < VECS; v++)
                    scores[k][v] = (first[v] > slot) | (last[v] < slot) ? splat(MASKED) : scores[k][v];
        if (a.hidden)
            for (long k = 0; k < size; k++)
                if (a.hidden[start + k]) std::fill_n(scores[k], VECS, splat(MASKED));
    }

    // Turns scores into weights, in place and in the arithmetic's format, and says how much earlier blocks shrink.
    void weigh(long size, Floats (&shrink)[VECS]) {
        Floats top[VECS], added[VECS] = {};
        std::copy_n(peak, VECS, top);
        for (long k = 0; k < size; k++) UNROLL for (int v = 0; v < VECS; v++) top[v] = larger(top[v], scores[k][v]);
        if (size % A::PER_WORD) std::fill_n(scores[size], VECS, splat(MASKED));
        for (long k = 0; k < size; k += A::PER_WORD) UNROLL for (int v = 0; v < VECS; v++) {
            Floats weight = A::weight(scores[k][v] - top[v]);
            added[v] += weight;
            if constexpr (A::PER_WORD == 2) {
                Floats next = A::weight(scores[k + 1][v] - top[v]);
                added[v] += next;
                weight = (Floats)((((Words)weight + 0x8000) >> 16) | (((Words)next + 0x8000) & 0xffff0000));
            }
            scores[k / A::PER_WORD][v] = weight;
        }
        UNROLL for (int v = 0; v < VECS; v++) {
            shrink[v] = power_of_two(peak[v] - top[v]);
            total[v] = total[v] * shrink[v] + added[v];
            peak[v] = top[v];
        }
    }

    void gather(long start, long size, const Floats (&shrink)[VECS]) {
        const Word* block = values + start * depth;
        const long dim = a.dim;
        if constexpr (A::PER_WORD == 2) {  // the sum runs over slots, so a word must hold two slots' values
            for (long k = 0; k < size; k += 2)
                for (long d = 0; d < dim; d += LANES) {
                    Words odd = k + 1 < size ? (Words)read(block, (k + 1) * dim + d, BFLOAT16) : Words{};
                    store(&pairs[k / 2 * dim + d], (Words)read(block, k * dim + d, BFLOAT16) >> 16 | odd);
                }
            block = pairs.data();
        }
        for_tiles(0, dim, [&](long top, auto height) {
            Floats tile[height][VECS], *kept = &sums[top * VECS];
            UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < VECS; v++) tile[r][v] = kept[r * VECS + v] * shrink[v];
            multiply_tile<A, height>(tile, block + top, 1, dim, (Word*)scores, ceil_div(size, A::PER_WORD));
            UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < VECS; v++) kept[r * VECS + v] = tile[r][v];
        });
    }

    // Blocks start at fixed slots, so a row's result does not depend on the rows beside it.
    template <class Body> void for_blocks(Body body) {
        for (long start = lowest / KEY_BLOCK * KEY_BLOCK; start <= highest; start += KEY_BLOCK) {
            long size = std::min(KEY_BLOCK, highest + 1 - start);
            score(start, size);
            body(start, size);
        }
    }

public:
    QueryTile(const Attention& a, long kv_head, long begin)
        : a(a), kv_head(kv_head), group(a.heads / a.kv_heads), begin(begin),
          count(std::min<long>(PANEL, a.rows * group - begin)), depth(a.dim / A::PER_WORD),
          keys((const Word*)a.keys + kv_head * a.capacity * depth),
          values((const Word*)a.values + kv_head * a.capacity * depth),
          queries(depth * VECS), sums(a.dim * VECS), pairs(KEY_BLOCK / 2 * a.dim) {
        std::vector<Word> query(depth);
        for (long lane = 0; lane < PANEL; lane++) {
            long source = std::min(lane, count - 1), row = row_of(source);  // spare lanes repeat the last one
            const float* from = a.queries + (head_of(source) * a.rows + row) * a.dim;
            for (long d = 0; d < a.dim; d += LANES)
                write(query.data(), d, A::KIND, load<Floats>(from + d) * (float)(a.scale * LOG2_E));
            for (long w = 0; w < depth; w++) ((Word*)queries.data())[w * PANEL + lane] = query[w];
            first[lane / LANES][lane % LANES] = a.first[row], last[lane / LANES][lane % LANES] = a.last[row];
            lowest = std::min<long>(lowest, a.first[row]), highest = std::max<long>(highest, a.last[row]);
            shared_first = std::max<long>(shared_first, a.first[row]);
            shared_last = std::min<long>(shared_last, a.last[row]);
        }
        std::fill_n(peak, VECS, splat(FLOOR)), std::fill_n(total, VECS, Floats{});
    }

    void attend() {
        for_blocks([&](long start, long size) {
            Floats shrink[VECS];
            weigh(size, shrink);
            gather(start, size, shrink);
        });
        for (long i = 0; i < a.dim * VECS; i++) sums[i] /= total[i % VECS];
        for (long lane = 0; lane < count; lane++) {
            float* to = a.out + (row_of(lane) * a.heads + head_of(lane)) * a.dim;
            for (long d = 0; d < a.dim; d++) to[d] = ((const float*)sums.data())[d * PANEL + lane];
        }
    }

    // After attend(), which found the softmax's denominators.
    void report_peaks() {
        std::vector<float> found(highest + 1);
        Floats share[VECS];
        UNROLL for (int v = 0; v < VECS; v++) share[v] = 1.0f / total[v];
        for_blocks([&](long start, long size) {
            for (long k = 0; k < size; k++) {
                Floats best{};
                UNROLL for (int v = 0; v < VECS; v++) best = larger(best, A::weight(scores[k][v] - peak[v]) * share[v]);
                found[start + k] = max_of(best);
            }
        });
        float* peaks = a.peaks + kv_head * a.slots;
#pragma omp critical
        for (long slot = 0; slot <= highest; slot++) peaks[slot] = std::max(peaks[slot], found[slot]);
    }
};

template <class A> void attend_tiles(const Attention& a, int threads) {
    long tiles = ceil_div(a.rows * (a.heads / a.kv_heads), PANEL);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < a.kv_heads * tiles; task++) {
        QueryTile<A> tile(a, task / tiles, (tiles - 1 - task % tiles) * PANEL);  // longest first
        tile.attend();
        if (a.peaks) tile.report_peaks();
    }
}

// A decode step has too few queries to fill the lanes. Lanes run along the head instead, and threads share the slots.
template <int KIND> void attend_one_row(const Attention& a, int threads) {
    constexpr long SPAN = 128, SIZE = KIND == FLOAT32 ? 4 : 2;
    const long dim = a.dim, group = a.heads / a.kv_heads, spans = ceil_div(a.last[0] + 1 - a.first[0], SPAN);
    std::vector<float> partial(a.heads * spans * dim), peaks(a.heads * spans), totals(a.heads * spans);
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (long task = 0; task < a.kv_heads * spans; task++) {
        long kv_head = task / spans, span = task % spans, start = a.first[0] + span * SPAN;
        long size = std::min<long>(SPAN, a.last[0] + 1 - start), base = (kv_head * a.capacity + start) * dim;
        for (long head = kv_head * group; head < (kv_head + 1) * group; head++) {
            float weights[SPAN];
            Floats highest = splat(FLOOR);
            for (int k = 0; k < SPAN; k += LANES) {
                Floats dots[LANES] = {};
                for (long d = 0; d < dim; d += LANES) {
                    Floats query = load<Floats>(a.queries + head * dim + d);
                    UNROLL for (int i = 0; i < LANES; i++)
                        dots[i] += read(a.keys, base + std::min<long>(k + i, size - 1) * dim + d, KIND) * query;
                }
                // The group's heads each fetch a part of these values and of the next span's keys.
                for (long at = (base + k * dim) * SIZE + head % group * 64; at < (base + (k + LANES) * dim) * SIZE; at += group * 64) {
                    __builtin_prefetch((const char*)a.values + at, 0, 2);
                    __builtin_prefetch((const char*)a.keys + at + SPAN * dim * SIZE, 0, 2);
                }
                Floats scores = lane_numbers() + k < (int)size ? sums_of(dots) * (float)(a.scale * LOG2_E) : splat(MASKED);
                store(weights + k, scores), highest = larger(highest, scores);
            }
            float peak = max_of(highest);
            Floats total{};
            for (long k = 0; k < SPAN; k += LANES) {
                Floats weight = power_of_two(load<Floats>(weights + k) - peak);
                store(weights + k, weight), total += weight;
            }
            for_tiles<4>(0, dim / LANES, [&](long top, auto count) {
                Floats sum[count] = {};
                for (long k = 0; k < size; k++)
                    UNROLL for (int v = 0; v < count; v++) sum[v] += weights[k] * read(a.values, base + k * dim + (top + v) * LANES, KIND);
                UNROLL for (int v = 0; v < count; v++) store(&partial[(head * spans + span) * dim + (top + v) * LANES], sum[v]);
            });
            peaks[head * spans + span] = peak, totals[head * spans + span] = sum_of(total);
        }
    }
    for (long head = 0; head < a.heads; head++) {
        float peak = *std::max_element(&peaks[head * spans], &peaks[head * spans] + spans), total = 0;
        float* out = a.out + head * dim;
        std::fill_n(out, dim, 0.0f);
        for (long i = head * spans; i < (head + 1) * spans; i++) {
            float share = std::exp2(peaks[i] - peak);
            total += share * totals[i];
            for (long d = 0; d < dim; d++) out[d] += share * partial[i * dim + d];
        }
        for (long d = 0; d < dim; d++) out[d] /= total;
    }
}
