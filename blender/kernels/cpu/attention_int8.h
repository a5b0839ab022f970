// Attention with both products in int8, for the rows of a blend. The softmax stays in float32.
//
// Keys and values are quantised once for all rows, with a scale for each token. A value's scale is folded into its
// weight, so that the sum over tokens is one of integers. Weights are then quantised against the highest in their block.
#pragma once
#include "attention.h"
#include "linear.h"

// Each phase needs the whole register file.
#define APART __attribute__((noinline))

// The panel is the unsigned operand: queries, offset by LIMIT + 1, or weights.
struct Int8Panel : Int8 {
    static INLINE Sum add(Sum sum, Words a, Words b) { return Int8::add(sum, b, a); }
};

// One KV head's block. A token that no row may see is all zeros, and the logarithm of its scale is MASKED.
struct QuantizedBlock {
    float key_scale[BLOCK], log_value_scale[BLOCK], inverse_value_scale[BLOCK];
    int32_t key_offset[BLOCK];  // takes the queries' offset back out

    // These follow it in memory: [BLOCK][dim / 4], and [BLOCK / 4][value_dim] with four tokens in a word.
    Word* keys() const { return (Word*)(this + 1); }
    Word* values(const AttentionArguments& a) const { return keys() + BLOCK * a.dim / 4; }
    static long bytes(const AttentionArguments& a) { return sizeof(QuantizedBlock) + BLOCK * (a.dim + a.value_dim); }
};

// DIM is the head size, which lets the loops over a row unroll, or 0 for any.
template <int KIND, int DIM> void quantize_block(const AttentionArguments a, long kv_head, long start, QuantizedBlock& to, float* rows) {
    const long dim = DIM ? DIM : a.dim, value_dim = DIM ? DIM : a.value_dim, stride = a.pages.row_stride;
    const long to_value = (a.pages.planes - 1) * a.pages.plane_stride;
    auto key_row = [&](long k) {
        const unsigned long index = std::min(start + k, a.end - 1), at = a.keys ? a.keys[index] : index;
        return a.pages.row(a.tables[at / BLOCK], 0, kv_head, at % BLOCK);
    };
    for (long top = 0; top < BLOCK; top += LANES) {
        Floats key_peaks[LANES], value_peaks[LANES], levels[LANES];
        float per_key_step[LANES], masks[LANES];
        long spread = 1;
        for (long i = 0, k = top; i < LANES; i++, k++) {
            float *key = rows + i * 2 * dim, *value = key + dim;
            bool absent = start + k < a.first[0] || start + k >= a.end || (a.key_mask && a.key_mask[start + k]);
            const char *row = key_row(k), *ahead = key_row(k + LANES);
            for (long at = 0; at < stride; at += 64) __builtin_prefetch(ahead + at), __builtin_prefetch(ahead + to_value + at);
            if (absent) std::fill_n(key, 2 * dim, 0.0f);
            else for (long d = 0; d < dim; d += LANES)
                store(key + d, read_row(row, d, dim, KIND)), store(value + d, read_row(row + to_value, d, dim, KIND));
            spread = spread_outliers(key, dim), masks[i] = absent ? MASKED : 0;
            key_peaks[i] = magnitudes(key, dim), value_peaks[i] = magnitudes(value, value_dim);
        }
        const Floats key_steps = larger(maxima_of(key_peaks) / 127, splat(1e-10f));
        // A float's bits, read as a whole number, are its logarithm to within 0.087 below.
        const Ints bits = (Ints)larger(maxima_of(value_peaks) / 127, splat(1e-10f));
        const Floats log_value_steps = __builtin_convertvector(bits, Floats) * 0x1p-23f - (127 - 0.087f);
        store(per_key_step, 1 / key_steps), store(to.key_scale + top, key_steps / std::sqrt((float)spread));
        store(to.log_value_scale + top, log_value_steps + load<Floats>(masks));
        store(to.inverse_value_scale + top, power_of_two(-log_value_steps));
        for (long i = 0; i < LANES; i++) {
            Ints sum{};
            for (long d = 0; d < dim; d += LANES) {
                Ints level = rounded(load<Floats>(rows + i * 2 * dim + d) * per_key_step[i]);
                store((uint8_t*)to.keys() + (top + i) * dim + d, low_bytes(level));
                sum += level;
            }
            levels[i] = __builtin_convertvector(sum, Floats);
        }
        store(to.key_offset + top, rounded(sums_of(levels)) * -(Int8::LIMIT + 1));
        for (long four = 0; four < LANES; four += 4)
            for (long d = 0; d < value_dim; d += LANES) {
                Words packed{};
                UNROLL for (int i = 0; i < 4; i++) {
                    Floats value = load<Floats>(rows + (2 * (four + i) + 1) * dim + d);
                    packed |= ((Words)rounded(value * to.inverse_value_scale[top + four + i]) & 255) << 8 * i;
                }
                store(to.values(a) + (top + four) / 4 * value_dim + d, packed);
            }
    }
}

template <int KIND> auto quantizer(const AttentionArguments& a) {
    const long dim = a.dim == a.value_dim ? a.dim : 0;
    return dim == 64 ? quantize_block<KIND, 64> : dim == 128 ? quantize_block<KIND, 128> : quantize_block<KIND, 0>;
}

// As QueryTile, over V vectors of lanes. A score has the logarithm of its value's scale added to it.
template <int V> class Int8Tile {
    static constexpr int WIDTH = V * LANES;
    const AttentionArguments& a;
    const char* blocks;  // the KV head's, from the one that holds a.first[0]
    const long kv_head, group, begin, count, depth;
    std::vector<Floats> queries, sums;  // [word][V] and [value_dim][V]
    Floats scores[BLOCK][V], query_scale[V], peak[V], total[V];
    Floats shrink[V], step[V];  // how much earlier blocks shrink by the one in hand, and what its weights' levels are worth
    Ints first[V], last[V];
    long lowest = INT32_MAX, highest = 0, shared_first = 0, shared_last = INT32_MAX;

    long row_of(long lane) const { return (begin + lane) / group; }
    long head_of(long lane) const { return kv_head * group + (begin + lane) % group; }

    APART void score(const QuantizedBlock& block, long start) {
        const char* ahead = (const char*)block.values(a);  // and the next block's keys
        const long row_bytes = QuantizedBlock::bytes(a) / BLOCK;
        for_tiles(0, BLOCK, [&](long top, auto height) {
            for (long at = top * row_bytes; at < (top + height) * row_bytes; at += 64) __builtin_prefetch(ahead + at, 0, 2);
            Ints tile[height][V];
            UNROLL for (int r = 0; r < height; r++) UNROLL for (int v = 0; v < V; v++) tile[r][v] = Ints{} + block.key_offset[top + r];
            multiply_tile<Int8Panel, height>(tile, block.keys() + top * depth, depth, 1, (Word*)queries.data(), depth);
            UNROLL for (int r = 0; r < height; r++) {
                const float scale = block.key_scale[top + r], added = block.log_value_scale[top + r];
                UNROLL for (int v = 0; v < V; v++)
                    scores[top + r][v] = __builtin_convertvector(tile[r][v], Floats) * query_scale[v] * scale + added;
            }
        });
        if (a.cap)
            for (long k = 0; k < BLOCK; k++) UNROLL for (int v = 0; v < V; v++)
                scores[k][v] = soft_cap(scores[k][v] - block.log_value_scale[k], a.cap) + block.log_value_scale[k];
        if (start < shared_first || start + BLOCK - 1 > shared_last)
            for (int k = 0, slot = start; k < BLOCK; k++, slot++) UNROLL for (int v = 0; v < V; v++)
                scores[k][v] = (first[v] > slot) | (last[v] < slot) ? splat(MASKED) : scores[k][v];
    }

    // Turns scores into weights, four tokens' in a word.
    APART void weigh(const QuantizedBlock& block) {
        constexpr float WHOLE = 1 << 23;  // a float of this size is a whole number, and has it in its lowest bits
        Floats top[V], added[V] = {};
        std::fill_n(top, V, splat(FLOOR));
        for (long k = 0; k < BLOCK; k++) UNROLL for (int v = 0; v < V; v++) top[v] = larger(top[v], scores[k][v]);
        UNROLL for (int v = 0; v < V; v++) top[v] -= std::log2(2.0f * Int8::LIMIT + 1);
        for (long k = 0; k < BLOCK; k += 4) UNROLL for (int v = 0; v < V; v++) {
            Words packed{};
            UNROLL for (int i = 0; i < 4; i++) {
                Floats level = rough_power_of_two(scores[k + i][v] - top[v]) + WHOLE;
                added[v] += (level - WHOLE) * block.inverse_value_scale[k + i];
                packed |= i ? (Words)level << 8 * i : (Words)level & 255;
            }
            scores[k / 4][v] = (Floats)packed;
        }
        UNROLL for (int v = 0; v < V; v++) {
            Floats higher = larger(peak[v], top[v]);
            shrink[v] = power_of_two(peak[v] - higher), step[v] = power_of_two(top[v] - higher);
            total[v] = total[v] * shrink[v] + added[v] * step[v];
            peak[v] = higher;
        }
    }

    APART void gather(const QuantizedBlock& block) {
        long words = BLOCK / 4;
        asm("" : "+r"(words));  // GCC would unroll a loop of known length, and then run out of registers
        for_tiles(0, a.value_dim, [&](long top, auto height) {
            Ints tile[height][V] = {};
            multiply_tile<Int8Panel, height>(tile, block.values(a) + top, 1, a.value_dim, (Word*)scores, words);
            Floats* kept = &sums[top * V];
            UNROLL for (int v = 0; v < V; v++) {
                const Floats by = shrink[v], worth = step[v];
                UNROLL for (int r = 0; r < height; r++)
                    kept[r * V + v] = kept[r * V + v] * by + __builtin_convertvector(tile[r][v], Floats) * worth;
            }
        });
    }

    template <class Body> void for_blocks(Body body) {
        for (long start = lowest / BLOCK * BLOCK; start <= highest; start += BLOCK) {
            auto& block = *(const QuantizedBlock*)(blocks + (start / BLOCK - a.first[0] / BLOCK) * QuantizedBlock::bytes(a));
            score(block, start);
            body(block, start);
        }
    }

    void report_peaks() {
        std::vector<float> found((highest / BLOCK + 1) * BLOCK);
        Floats log_total[V];
        for (int lane = 0; lane < WIDTH; lane++)
            log_total[lane / LANES][lane % LANES] = peak[lane / LANES][lane % LANES] + std::log2(total[lane / LANES][lane % LANES]);
        for_blocks([&](const QuantizedBlock& block, long start) {
            for (long k = 0; k < BLOCK; k += LANES) {
                Floats best[LANES];
                UNROLL for (int i = 0; i < LANES; i++) {
                    best[i] = scores[k + i][0] - log_total[0];
                    UNROLL for (int v = 1; v < V; v++) best[i] = larger(best[i], scores[k + i][v] - log_total[v]);
                }
                store(&found[start + k], power_of_two(maxima_of(best)) * load<Floats>(block.inverse_value_scale + k));
            }
        });
        float* peaks = a.peaks + kv_head * a.end;
        std::lock_guard<std::mutex> lock(peaks_mutex);
        for (long slot = 0; slot <= highest; slot++) peaks[slot] = std::max(peaks[slot], found[slot]);
    }

public:
    Int8Tile(const AttentionArguments& a, const char* blocks, long kv_head, long begin, long count)
        : a(a), blocks(blocks), kv_head(kv_head), group(a.heads / a.pages.heads), begin(begin), count(count),
          depth(a.dim / 4), queries(depth * V), sums(a.value_dim * V) {
        std::vector<float> query(a.dim);
        std::vector<Word> levels(depth);
        for (long lane = 0; lane < WIDTH; lane++) {
            long source = std::min(lane, count - 1), row = row_of(source);  // spare lanes repeat the last one
            std::copy_n(a.queries + (head_of(source) * a.rows + row) * a.dim, a.dim, query.data());
            float scale = quantize(query.data(), a.dim, Int8::LIMIT, Int8::LIMIT + 1, (uint8_t*)levels.data());
            query_scale[lane / LANES][lane % LANES] = scale * a.scale * LOG2_E;
            for (long w = 0; w < depth; w++) ((Word*)queries.data())[w * WIDTH + lane] = levels[w];
            first[lane / LANES][lane % LANES] = a.first[row], last[lane / LANES][lane % LANES] = a.last[row];
            lowest = std::min<long>(lowest, a.first[row]), highest = std::max<long>(highest, a.last[row]);
            shared_first = std::max<long>(shared_first, a.first[row]);
            shared_last = std::min<long>(shared_last, a.last[row]);
        }
        std::fill_n(peak, V, splat(FLOOR)), std::fill_n(total, V, Floats{});
    }

    void attend() {
        for_blocks([&](const QuantizedBlock& block, long) {
            weigh(block);
            gather(block);
        });
        for (long lane = 0; a.sinks && lane < WIDTH; lane++)
            total[lane / LANES][lane % LANES] += sink_weight(a, head_of(std::min(lane, count - 1)), peak[lane / LANES][lane % LANES]);
        for (long i = 0; i < a.value_dim * V; i++) sums[i] /= total[i % V];
        for (long lane = 0; lane < count; lane++) {
            float* to = a.out + (row_of(lane) * a.heads + head_of(lane)) * a.value_dim;
            for (long d = 0; d < a.value_dim; d++) to[d] = ((const float*)sums.data())[d * WIDTH + lane];
        }
        if (a.peaks) report_peaks();
    }
};

// In the narrowest tile that holds `count` lanes.
template <int V = VECS> void attend_lanes(const AttentionArguments& a, const char* blocks, long kv_head, long begin, long count) {
    if constexpr (V > 1)
        if (count <= (V - 1) * LANES) return attend_lanes<V - 1>(a, blocks, kv_head, begin, count);
    Int8Tile<V>(a, blocks, kv_head, begin, count).attend();
}

inline void attend_int8(const AttentionArguments& a, int threads) {
    const long skipped = a.first[0] / BLOCK, blocks = ceil_div(a.end, BLOCK) - skipped, size = QuantizedBlock::bytes(a);
    const long lanes = a.rows * (a.heads / a.pages.heads), tiles = ceil_div(lanes, PANEL);
    const auto quantize = a.pages.kind == INT8 ? quantizer<INT8>(a) : a.pages.kind == FLOAT32 ? quantizer<FLOAT32>(a) : quantizer<BFLOAT16>(a);
    static thread_local std::vector<Floats> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), a.pages.heads * blocks * size / sizeof(Floats)));
    char* quantized = (char*)scratch.data();
    IN_PARALLEL(threads) {
        std::vector<Floats> rows(2 * a.dim);
        SHARED(task, a.pages.heads * blocks, dynamic, 8)
            quantize(a, task / blocks, (skipped + task % blocks) * BLOCK, *(QuantizedBlock*)(quantized + task * size), (float*)rows.data());
        // The narrow tile takes the first rows, which see the least. Each head's longest tile goes first.
        LAST_SHARED(task, a.pages.heads * tiles, dynamic) {
            long kv_head = task / tiles, end = lanes - task % tiles * PANEL, begin = std::max(0L, end - PANEL);
            attend_lanes(a, quantized + kv_head * blocks * size, kv_head, begin, end - begin);
        }
    };
}
