// Attention of scattered rows, each over its own range of positions, with no mask or score matrix in memory.
#pragma once
#include <mutex>

#include "pages.h"

// Mirrored in structures.py.
struct AttentionArguments {
    Pages pages;
    const float* queries;        // [heads][rows][dim], rotated
    const int64_t* tables;       // the rows' one table; in a decode step, [rows][table_size]
    const int64_t *first, *last; // per row: the positions it sees, both ends included
    const bool* key_mask;        // per position, or null
    const int64_t* keys;         // int8 only: the positions in the order that the others count in, or null
    const int64_t* chosen;       // a decode step's [rows][kv_heads][most] kernel blocks, or null for all
    float* out;                  // [rows][heads][value_dim]
    float* peaks;                // [kv_heads][end], zeroed, or null: takes each key's highest attention weight
    const float* sinks;          // per head, or null: a score that only adds to the softmax's denominator
    long rows, heads, dim, value_dim, table_size, end, most;
    double scale, cap;
};

constexpr float LOG2_E = 1.44269504f, MASKED = -1e30f, FLOOR = -1e29f;

inline std::mutex peaks_mutex;

// cap * tanh(score / cap), with the score and the result in powers of two.
INLINE Floats soft_cap(Floats score, float cap) {
    return cap * LOG2_E * (1.0f - 2.0f / (power_of_two(score * (2 / cap)) + 1.0f));
}

// What a head's sink adds to a denominator whose scores were lowered by `peak`.
INLINE float sink_weight(const AttentionArguments& a, long head, float peak) {
    return a.sinks ? std::exp2(std::min(a.sinks[head] * LOG2_E - peak, 100.0f)) : 0;
}

// One PANEL of (row, head) pairs that share a KV head. The pairs lie across the lanes, so the softmax needs no
// reduction across lanes, and keys and values are read in the layout that the cache has.
template <class A> class QueryTile {
    const AttentionArguments& a;
    const long kv_head, group, begin, count, depth;
    const Word* keys;  // of the block in hand
    std::vector<Floats> queries, sums;  // [word][VECS] and [dim][VECS]
    std::vector<Word> pairs, staged;
    Floats scores[BLOCK][VECS], peak[VECS], total[VECS];
    Ints first[VECS], last[VECS];
    long lowest = INT32_MAX, highest = 0, shared_first = 0, shared_last = INT32_MAX;

    long row_of(long lane) const { return (begin + lane) / group; }
    long head_of(long lane) const { return kv_head * group + (begin + lane) % group; }

    // An int8 block is widened first. So is one with masked rows, whose values may be NaN and would meet a weight of 0.
    const Word* rows_of(long plane, long start, long size) {
        const char* block = a.pages.row(a.tables[start / BLOCK], plane, kv_head, 0);
        const bool* masked = a.key_mask && plane == a.pages.planes - 1 ? a.key_mask + start : nullptr;
        long unseen = lowest - start;
        if (a.pages.kind == A::KIND && unseen <= 0 && !(masked && std::count(masked, masked + size, true)))
            return (const Word*)block;
        Word* to = &staged[plane * BLOCK * depth];
        for (long k = 0; k < size; k++)
            for (long d = 0; d < a.dim; d += LANES) {
                bool absent = k < unseen || (masked && masked[k]);
                write(to, k * a.dim + d, A::KIND, absent ? Floats{} : read_row(block + k * a.pages.row_stride, d, a.dim, a.pages.kind));
            }
        return to;
    }

    void score(long start, long size) {
        keys = rows_of(0, start, size);
        const char* own_values = a.pages.row(a.tables[start / BLOCK], a.pages.planes - 1, kv_head, 0);
        const char* next_keys = a.pages.row(a.tables[std::min(start + BLOCK, highest) / BLOCK], 0, kv_head, 0);
        for_tiles(0, size, [&](long top, auto height) {
            for (long at = top * a.pages.row_stride; at < (top + height) * a.pages.row_stride; at += 64)
                __builtin_prefetch(own_values + at, 0, 2), __builtin_prefetch(next_keys + at, 0, 2);
            Floats tile[height][VECS] = {};
            multiply_tile<A, height>(tile, keys + top * depth, depth, 1, (Word*)queries.data(), depth);
            UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < VECS; v++) scores[top + r][v] = tile[r][v];
        });
        if (a.cap)
            for (long k = 0; k < size; k++) UNROLL for (int v = 0; v < VECS; v++) scores[k][v] = soft_cap(scores[k][v], a.cap);
        if (start < shared_first || start + size - 1 > shared_last)
            for (int k = 0, slot = start; k < size; k++, slot++)
                UNROLL for (int v = 0; v < VECS; v++)
                    scores[k][v] = (first[v] > slot) | (last[v] < slot) ? splat(MASKED) : scores[k][v];
        if (a.key_mask)
            for (long k = 0; k < size; k++)
                if (a.key_mask[start + k]) std::fill_n(scores[k], VECS, splat(MASKED));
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
        const Word* block = a.pages.planes == 1 ? keys : rows_of(1, start, size);
        const long dim = a.dim;
        if constexpr (A::PER_WORD == 2) {  // the sum runs over slots, so a word must hold two slots' values
            for (long k = 0; k < size; k += 2)
                for (long d = 0; d < a.value_dim; d += LANES) {
                    Words odd = k + 1 < size ? (Words)read(block, (k + 1) * dim + d, BFLOAT16) : Words{};
                    store(&pairs[k / 2 * dim + d], (Words)read(block, k * dim + d, BFLOAT16) >> 16 | odd);
                }
            block = pairs.data();
        }
        for_tiles(0, a.value_dim, [&](long top, auto height) {
            Floats tile[height][VECS], *kept = &sums[top * VECS];
            UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < VECS; v++) tile[r][v] = kept[r * VECS + v] * shrink[v];
            multiply_tile<A, height>(tile, block + top, 1, dim, (Word*)scores, ceil_div(size, A::PER_WORD));
            UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < VECS; v++) kept[r * VECS + v] = tile[r][v];
        });
    }

    // Blocks start at fixed slots, so a row's result does not depend on the rows beside it.
    template <class Body> void for_blocks(Body body) {
        for (long start = lowest / BLOCK * BLOCK; start <= highest; start += BLOCK) {
            long size = std::min(BLOCK, highest + 1 - start);
            score(start, size);
            body(start, size);
        }
    }

public:
    QueryTile(const AttentionArguments& a, long kv_head, long begin)
        : a(a), kv_head(kv_head), group(a.heads / a.pages.heads), begin(begin),
          count(std::min<long>(PANEL, a.rows * group - begin)), depth(a.dim / A::PER_WORD),
          queries(depth * VECS), sums(a.dim * VECS), pairs(BLOCK / 2 * a.dim), staged(2 * BLOCK * depth) {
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
        for (long lane = 0; a.sinks && lane < PANEL; lane++)
            total[lane / LANES][lane % LANES] += sink_weight(a, head_of(std::min(lane, count - 1)), peak[lane / LANES][lane % LANES]);
        for (long i = 0; i < a.value_dim * VECS; i++) sums[i] /= total[i % VECS];
        for (long lane = 0; lane < count; lane++) {
            float* to = a.out + (row_of(lane) * a.heads + head_of(lane)) * a.value_dim;
            for (long d = 0; d < a.value_dim; d++) to[d] = ((const float*)sums.data())[d * PANEL + lane];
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
        float* peaks = a.peaks + kv_head * a.end;
        std::lock_guard<std::mutex> lock(peaks_mutex);
        for (long slot = 0; slot <= highest; slot++) peaks[slot] = std::max(peaks[slot], found[slot]);
    }
};

template <class A> void attend_tiles(const AttentionArguments& a, int threads) {
    long tiles = ceil_div(a.rows * (a.heads / a.pages.heads), PANEL);
    IN_PARALLEL(threads) {
        LAST_SHARED(task, a.pages.heads * tiles, dynamic) {
            QueryTile<A> tile(a, task / tiles, (tiles - 1 - task % tiles) * PANEL);  // longest first
            tile.attend();
            if (a.peaks) tile.report_peaks();
        }
    };
}
