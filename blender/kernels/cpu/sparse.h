// Sparse decoding's codes, and its choice of kernel blocks by Hamming distance.
#pragma once
#include "pages.h"

// Mirrored in structures.py. `bits` is a multiple of 64.
struct Hashing {
    const float* matrix;  // [dim][bits]
    uint64_t* codes;      // [kv_heads][slots][bits / 64]
    long dim, bits, kv_heads, slots;
};

// Mirrored in structures.py.
struct Choice {
    const float* queries;  // [heads][rows][dim]
    const int64_t *tables, *last, *counts;
    int64_t* chosen;       // [rows][kv_heads][most]
    long rows, heads, table_size, most, first_blocks, last_blocks, by_mean;
};

// vectors: [R][dim]. Each of `codes` takes one's signs.
template <int R> INLINE void hash_tile(const Hashing& h, const float* vectors, uint64_t* const* codes) {
    for (long bit = 0; bit < h.bits; bit += PANEL) {
        Floats sums[R][VECS] = {};
        for (long d = 0; d < h.dim; d++)
            UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < VECS; v++)
                sums[r][v] += vectors[r * h.dim + d] * load<Floats>(h.matrix + d * h.bits + bit + v * LANES);
        UNROLL for (int r = 0; r < R; r++) {
            uint64_t signs = 0;
            UNROLL for (int v = 0; v < VECS; v++) signs |= (uint64_t)positive_lanes(sums[r][v]) << v * LANES;
            std::memcpy((char*)codes[r] + bit / 8, &signs, PANEL / 8);
        }
    }
}

inline void hash_slots(const Hashing& h, const Pages& pages, const int64_t* slots, long count, int threads) {
    IN_PARALLEL(count > 32 ? threads : 1) {
        std::vector<float> keys(ROWS * h.dim);
        const long bands = ceil_div(count, ROWS);
        LAST_SHARED(task, h.kv_heads * bands, static) {
            const long head = task / bands, band = task % bands * ROWS;
            for_tiles(band, std::min(band + ROWS, count), [&](long top, auto height) {
                uint64_t* codes[height];
                for (long r = 0; r < height; r++) {
                    long slot = slots[top + r];
                    const char* key = pages.row(slot / BLOCK, 0, head, slot % BLOCK);
                    for (long d = 0; d < h.dim; d += LANES) store(&keys[r * h.dim + d], read_row(key, d, h.dim, pages.kind));
                    codes[r] = h.codes + (head * h.slots + slot) * (h.bits / 64);
                }
                hash_tile<height>(h, keys.data(), codes);
            });
        }
    };
}

// A known number of words lets the compiler use vectors.
template <long WORDS> INLINE int block_distance(const uint64_t* codes, const uint64_t* wanted, long words, bool by_mean) {
    const long size = WORDS ? WORDS : words;
    long least = INT32_MAX, sum = 0;
    for (long k = 0; k < KERNEL_BLOCK; k++) {
        long distance = 0;
        for (long w = 0; w < size; w++) distance += __builtin_popcountll(codes[k * size + w] ^ wanted[w]);
        least = std::min(least, distance), sum += distance;
    }
    return by_mean ? sum : least;
}

inline void choose_blocks(const Hashing& h, const Choice& c, int threads) {
    const long words = h.bits / 64, group = c.heads / h.kv_heads, per_block = BLOCK / KERNEL_BLOCK;
    IN_PARALLEL(threads) {
        LAST_SHARED(task, c.rows * h.kv_heads, dynamic) {
            const long row = task / h.kv_heads, head = task % h.kv_heads;
            std::vector<float> mean(h.dim);
            for (long member = head * group; member < (head + 1) * group; member++)
                for (long d = 0; d < h.dim; d++) mean[d] += c.queries[(member * c.rows + row) * h.dim + d];
            std::vector<uint64_t> wanted(words);
            uint64_t* code = wanted.data();
            hash_tile<1>(h, mean.data(), &code);

            // Scores are small numbers, so counting them finds the cut without a sort. 0 is for those always taken.
            const long blocks = c.last[row] / KERNEL_BLOCK + 1;
            const int64_t* table = c.tables + row * c.table_size;
            auto codes_of = [&](long b) { return h.codes + (head * h.slots + table[b / per_block] * BLOCK + b % per_block * KERNEL_BLOCK) * words; };
            std::vector<int> scores(blocks), tally(h.bits * (c.by_mean ? KERNEL_BLOCK : 1) + 2);
            for (long b = c.first_blocks; b < blocks - c.last_blocks; b++) {
                const uint64_t* ahead = codes_of(std::min(b + 8, blocks - 1));
                for (long w = 0; w < KERNEL_BLOCK * words; w += 8) __builtin_prefetch(ahead + w);
                scores[b] = 1 + (words == 2 ? block_distance<2>(codes_of(b), code, 2, c.by_mean) : block_distance<0>(codes_of(b), code, words, c.by_mean));
            }
            for (int score : scores) tally[score]++;
            long cut = 0, at_cut = c.counts[row];
            while (at_cut > tally[cut]) at_cut -= tally[cut++];
            int64_t *out = c.chosen + (row * h.kv_heads + head) * c.most, *end = out + c.most;
            for (long b = 0; b < blocks; b++)
                if (scores[b] < cut || (scores[b] == cut && at_cut-- > 0)) *out++ = b;
            std::fill(out, end, -1);
        }
    };
}
