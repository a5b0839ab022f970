// Linear layers on quantised weights, which are unpacked in registers and never widened in memory.
//
// A block of activations becomes whole numbers of one or two bytes, its digits. Two digits keep 14 bits or more, which
// is finer than bfloat16, and serve as the exact arithmetic. As in linear.h, a row's result depends on no other row.
#pragma once
#include "linear.h"

// Mirrored in structures.py. The matrix's panels are [panel][block][word][PANEL]: 8-bit levels as they are, or else
// the low halves of the block's words in pairs, and then one word with all of the higher bits.
struct Quantized {
    Matrix m;
    const uint16_t* units;  // [panel][group or block][1 + minimums][PANEL]
    const int8_t* factors;  // [panel][block][1 + minimums][PANEL], or null
    long bits, minimums;
};

template <int BITS> class Panel {
    const uint16_t* units;
    const int8_t* factors;
    const long kinds;

public:
    static constexpr int SIZE = BITS == 6 ? 16 : 32, WORDS = SIZE / 4, PACKED = SIZE * BITS / 32, GROUP = 256 / SIZE;
    const long blocks;
    const Word* const levels;

    Panel(const Quantized& q, long number)
        : kinds(1 + q.minimums), blocks(q.m.width / SIZE), levels(q.m.panels + number * blocks * PACKED * PANEL) {
        factors = q.factors ? q.factors + number * blocks * kinds * PANEL : nullptr;
        units = q.units + number * (factors ? blocks / GROUP : blocks) * kinds * PANEL;
    }

    // Four levels for each of LANES columns. `at` points to the first of those columns in a block.
    static INLINE Words word(const Word* at, int j) {
        if (BITS == 8) return load<Words>(at + j * PANEL);
        Words low = (load<Words>(at + j / 2 * PANEL) >> (j % 2 * 4)) & 0x0f0f0f0f;
        if (BITS == 4) return low;
        Words high = load<Words>(at + WORDS / 2 * PANEL);
        const int from = j * (BITS - 4);
        return low | ((from > 4 ? high >> (from - 4) : high << (4 - from)) & (BITS == 5 ? 0x10101010 : 0x30303030));
    }

    INLINE void range(unsigned long block, int v, Floats& scale, Floats& minimum) const {
        auto part = [&](long kind) {
            if (!factors) return read(units, (block * kinds + kind) * PANEL + v * LANES, FLOAT16);
            return read(units, (block / GROUP * kinds + kind) * PANEL + v * LANES, FLOAT16) *
                   read_bytes(factors + (block * kinds + kind) * PANEL + v * LANES);
        };
        scale = part(0), minimum = kinds == 2 ? part(1) : scale * (float)(1 << (BITS - 1));
    }

    INLINE void prefetch(unsigned long block) const {
        constexpr long AHEAD = 2048 / (PACKED * PANEL * 4) + 1;
        UNROLL for (int line = 0; line < PACKED * PANEL; line += 16) __builtin_prefetch(levels + (block + AHEAD) * PACKED * PANEL + line);
        if (factors) __builtin_prefetch(factors + (block + 2 * AHEAD) * kinds * PANEL);
        else __builtin_prefetch(units + (block + 2 * AHEAD) * kinds * PANEL);
    }
};

template <int BITS, int DIGITS> struct Digits {
    using P = Panel<BITS>;
#ifdef WHOLE_BYTE_PRODUCTS
    static constexpr int SHIFT = 8;
    static INLINE Ints add(Ints sum, Words levels, Words digits) {
#ifdef __aarch64__
        if (BITS < 8) return add_small_byte_products(sum, levels, digits);
#endif
        return Int8::add(sum, levels, digits);
    }
    static INLINE Ints total(Ints sum, int shift) { return sum << shift; }
#else
    // Below 8 bits, a whole block's products are added as 16-bit numbers, which these digits just leave room for.
    static constexpr int SHIFT = BITS == 4 ? 8 : 7;
    static INLINE Ints add(Ints sum, Words levels, Words digits) {
        if (BITS == 8) return Int8::add(sum, levels, digits);
        sum = (Ints)SIMD(add_epi16)((Register)sum, SIMD(maddubs_epi16)((Register)levels, (Register)digits));
        asm("" : "+v"(sum));
        return sum;
    }
    static INLINE Ints total(Ints sum, int shift) {
        return BITS == 8 ? sum << shift : (Ints)SIMD(madd_epi16)((Register)sum, SIMD(set1_epi16)(1 << shift));
    }
#endif
    Word digits[DIGITS][P::WORDS];  // the lowest first
    float step, sum;

    INLINE void take(const float* x) {
        constexpr int HALF = 1 << (SHIFT - 1), MOST = (HALF - 1) << (SHIFT * (DIGITS - 1));
        step = std::max(max_of(magnitudes(x, P::SIZE)), 1e-20f) / MOST;
        Floats sums{};
        UNROLL for (int i = 0; i < P::SIZE; i += LANES) {
            Ints whole = rounded(load<Floats>(x + i) * (1 / step)), high = DIGITS == 2 ? (whole + HALF) >> SHIFT : whole;
            sums += __builtin_convertvector(whole, Floats);
            store(digits[DIGITS - 1] + i / 4, low_bytes(high));
            if (DIGITS == 2) store(digits[0] + i / 4, low_bytes(whole - (high << SHIFT)));
        }
        sum = sum_of(sums) * step;
    }

    // sums[r] = row r times the panel. Only the first tile of a panel finds it in main memory.
    template <int R> static void tile(Floats (&sums)[R][VECS], const Digits* rows, const P& panel, bool first) {
        const long blocks = panel.blocks;
        for (long block = 0; block < blocks; block++) {
            if (first) panel.prefetch(block);
            const Word* at = panel.levels + block * P::PACKED * PANEL;
            Ints parts[R][DIGITS][VECS] = {};
            UNROLL for (int j = 0; j < P::WORDS; j++) {
                Words levels[VECS];
                asm("" : "+r"(at));  // reading a word again is cheaper than the register that would keep it
                UNROLL for (int v = 0; v < VECS; v++) levels[v] = P::word(at + v * LANES, j);
                UNROLL for (int r = 0; r < R; r++) UNROLL for (int d = 0; d < DIGITS; d++) {
                    Words own = Words{} + rows[r * blocks + block].digits[d][j];
                    UNROLL for (int v = 0; v < VECS; v++) parts[r][d][v] = add(parts[r][d][v], levels[v], own);
                }
            }
            UNROLL for (int v = 0; v < VECS; v++) {
                Floats scale, minimum;
                panel.range(block, v, scale, minimum);
                UNROLL for (int r = 0; r < R; r++) {
                    const Digits& own = rows[r * blocks + block];
                    Ints dot = total(parts[r][0][v], 0) + (DIGITS == 2 ? total(parts[r][DIGITS - 1][v], SHIFT) : Ints{});
                    Floats sum = multiply_subtract(minimum, splat(own.sum), sums[r][v]);
                    sums[r][v] = multiply_add(__builtin_convertvector(dot, Floats), scale * own.step, sum);
                }
            }
        }
    }
};

template <int BITS, int DIGITS>
void multiply_quantized(const Quantized& q, const float* x, long rows, float* out, bool add, int threads) {
    using D = Digits<BITS, DIGITS>;
    constexpr int HEIGHT = 6 / DIGITS, SIZE = Panel<BITS>::SIZE;
    const Matrix& m = q.m;
    const long blocks = m.width / SIZE, band = 16 * HEIGHT;
    const long panels = ceil_div(m.outputs, m.gated ? PANEL / 2 : PANEL), bands = ceil_div(rows, band);
    D* left = (D*)scratch_words(rows * blocks * sizeof(D) / sizeof(Word));
    IN_PARALLEL(threads) {
        std::vector<float> row(m.width);
        SHARED(r, rows, dynamic, 4) {
            normalize(m, x + r * m.inputs, row.data());
            for (long block = 0; block < blocks; block++) left[r * blocks + block].take(&row[block * SIZE]);
        }
        // A band of rows stays in the cache while all panels pass by.
        LAST_SHARED(task, bands * panels, guided) {
            const long number = task % panels, first = task / panels * band;
            const Panel<BITS> panel(q, number);
            for_tiles<HEIGHT>(first, std::min(first + band, rows), [&](long top, auto height) {
                Floats sums[height][VECS] = {};
                D::template tile<height>(sums, left + top * blocks, panel, top == first);
                for (int r = 0; r < height; r++) finish_row<Float32>(m, sums[r], number, 1, out + (top + r) * m.outputs, add);
            });
        }
    };
}

// The weights of some outputs of an ungated matrix. out: [count][width].
template <int BITS> void widen_outputs(const Quantized& q, const int64_t* outputs, long count, float* out) {
    using P = Panel<BITS>;
    for (long n = 0; n < count; n++) {
        const P panel(q, outputs[n] / PANEL);
        const int v = outputs[n] % PANEL / LANES, lane = outputs[n] % LANES;
        for (long block = 0; block < panel.blocks; block++) {
            Floats scale, minimum;
            panel.range(block, v, scale, minimum);
            UNROLL for (int j = 0; j < P::WORDS; j++) {
                Word word = P::word(panel.levels + block * P::PACKED * PANEL + v * LANES, j)[lane];
                for (int i = 0; i < 4; i++) *out++ = scale[lane] * (word >> 8 * i & 0xff) - minimum[lane];
            }
        }
    }
}

// Calls body(the bits as a constant).
template <class Body> void with_bits(long bits, Body body) {
    switch (bits) {
        case 4: return body(std::integral_constant<int, 4>{});
        case 5: return body(std::integral_constant<int, 5>{});
        case 6: return body(std::integral_constant<int, 6>{});
        case 8: return body(std::integral_constant<int, 8>{});
    }
}
