// Vectors, number formats and the register tile that the linear and attention kernels share.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "threads.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// A tile is ROWS x VECS accumulators, which with its operands fills the register file.
#if defined(__AVX512BW__)
constexpr int LANES = 16, VECS = 4;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
constexpr int LANES = 8, VECS = 2;
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
constexpr int LANES = 4, VECS = 4;
#else
#error "the CPU kernels need x86-64 with AVX2, FMA and F16C, or ARM64 with dot products"
#endif
constexpr int ROWS = 6, PANEL = LANES * VECS;

using Word = uint32_t;  // one float32, two bfloat16 or four int8
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = Word __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
using Bytes = uint8_t __attribute__((vector_size(LANES)));

template <class T> INLINE T load(const void* from) { T x; std::memcpy(&x, from, sizeof x); return x; }
template <class T> INLINE void store(void* to, T x) { std::memcpy(to, &x, sizeof x); }

#ifdef __aarch64__
#include "neon.h"
#else
#include "x86.h"
#endif

INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }

INLINE Ints lane_numbers() {
    Ints numbers;
    for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

// Lane i takes lane i ^ distance.
INLINE Floats exchange(Floats x, int distance) { return look_up(x, lane_numbers() ^ distance); }

INLINE float sum_of(Floats x) {
    UNROLL for (int d = LANES / 2; d; d /= 2) x += exchange(x, d);
    return x[0];
}

INLINE float max_of(Floats x) {
    UNROLL for (int d = LANES / 2; d; d /= 2) x = larger(x, exchange(x, d));
    return x[0];
}

// 2^x to float32 precision. It is exactly 0 below 2^-100, so masked keys weigh nothing and nothing is denormal.
INLINE Floats power_of_two(Floats x) {
    Floats bounded = smaller(larger(x, splat(-101)), splat(126));
    Ints whole = rounded(bounded);
    Floats f = bounded - __builtin_convertvector(whole, Floats);
    Floats p = ((((1.5403530e-4f * f + 1.3399908e-3f) * f + 9.6181291e-3f) * f + 5.5503417e-2f) * f + 0.24022651f) * f;
    p = (p + 0.69314720f) * f + 1.0f;
    return x > -100.0f ? (Floats)((Ints)p + (whole << 23)) : Floats{};
}

// The same to bfloat16's precision, for x of up to about 100, in half the instructions.
INLINE Floats rough_power_of_two(Floats x) {
#ifdef __AVX512BW__
    Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
    x = larger(x, splat(-100));
    Floats whole = floored(x), f = x - whole;
#endif
    Floats p = ((0.07802452f * f + 0.22606716f) * f + 0.69583354f) * f + 0.99992522f;
#ifdef __AVX512BW__
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100), _CMP_GT_OQ), p, x);
#else
    return (Floats)((Ints)p + (rounded(whole) << 23));
#endif
}

// Lane i of the result joins the lanes of x[i]. Overwrites x.
template <class Join> INLINE Floats reduce_each(Floats (&x)[LANES], Join join) {
    UNROLL for (int d = 1; d < LANES; d *= 2)
        UNROLL for (int i = 0; i < LANES; i += 2 * d) {
            Ints upper = (lane_numbers() & d) != 0;
            x[i] = join(upper ? x[i + d] : x[i], exchange(upper ? x[i] : x[i + d], d));
        }
    return x[0];
}
INLINE Floats sums_of(Floats (&x)[LANES]) { return reduce_each(x, [](Floats a, Floats b) { return a + b; }); }
INLINE Floats maxima_of(Floats (&x)[LANES]) { return reduce_each(x, [](Floats a, Floats b) { return larger(a, b); }); }

// Each lane's largest magnitude along a row.
INLINE Floats magnitudes(const float* row, long width) {
    Floats peak{};
    for (long i = 0; i < width; i += LANES) peak = larger(peak, (Floats)(load<Words>(row + i) & 0x7fffffff));
    return peak;
}

// How numbers lie in memory. The values match `KINDS` in structures.py.
enum Kind { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 };

INLINE Words to_bfloat16(Floats x) { return ((Words)x + 0x7fff + (((Words)x >> 16) & 1)) >> 16; }

INLINE Floats read(const void* base, long index, int kind) {
    if (kind == FLOAT32) return load<Floats>((const float*)base + index);
    const uint16_t* at = (const uint16_t*)base + index;
    return kind == BFLOAT16 ? (Floats)(read_halves(at) << 16) : read_float16(at);
}

// Writes FLOAT32 or BFLOAT16.
INLINE void write(void* base, long index, int kind, Floats x) {
    if (kind == FLOAT32) store((float*)base + index, x);
#ifdef __AVX512BF16__
    else store((uint16_t*)base + index, _mm512_cvtneps_pbh(x));
#else
    else store((uint16_t*)base + index, __builtin_convertvector(to_bfloat16(x), Halves));
#endif
}

// An arithmetic says how a word of the left operand, the same in all lanes, meets a vector of the right one.
struct Float32 {
    using Sum = Floats;
    static constexpr int PER_WORD = 1, STEPS = 1, KIND = FLOAT32;
    static INLINE Words right(Words b, int) { return b; }
    static INLINE Floats weight(Floats score) { return power_of_two(score); }
    static INLINE Sum add(Sum sum, Words a, Words b) { return multiply_add((Floats)a, (Floats)b, sum); }
};

// Float32 arithmetic on weights kept as bfloat16 pairs: exact for a bfloat16 checkpoint, at half the memory.
struct Widened : Float32 {
    static constexpr int PER_WORD = 2, STEPS = 2;
    static INLINE Words right(Words b, int step) { return step ? b & 0xffff0000 : b << 16; }
};

// The same for float16. A vector has one step's weights in each of its halves.
struct WidenedFloat16 : Widened {
    static INLINE Words right(Words b, int step) { return (Words)read(&b, step * LANES, FLOAT16); }
};

#ifdef __AVX512BF16__
struct Bfloat16 : Float32 {
    static constexpr int PER_WORD = 2, KIND = BFLOAT16;
    static INLINE Floats weight(Floats score) { return rough_power_of_two(score); }
    static INLINE Sum add(Sum sum, Words a, Words b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
};
#endif

// Unsigned activations, offset by LIMIT + 1, against signed weights.
struct Int8 {
    using Sum = Ints;
    static constexpr int PER_WORD = 4, STEPS = 1;
    static INLINE Words right(Words b, int) { return b; }
    static constexpr int LIMIT = LARGEST_ACTIVATION;
    static INLINE Sum add(Sum sum, Words a, Words b) { return add_byte_products(sum, a, b); }
};

// sums[r] += left row r times the panel `right`: [depth][V * LANES] words.
template <class A, int R, int V>
INLINE void multiply_tile(typename A::Sum (&sums)[R][V], const Word* left, long row_stride, long depth_stride,
                          const Word* right, long depth) {
    for (long k = 0; k < depth; k++, right += V * LANES) {
        UNROLL for (int step = 0; step < A::STEPS; step++, left += depth_stride) {
            Words b[V];
            UNROLL for (int v = 0; v < V; v++) b[v] = A::right(load<Words>(right + v * LANES), step);
            UNROLL for (int r = 0; r < R; r++) {
                Words a = Words{} + left[r * row_stride];
                UNROLL for (int v = 0; v < V; v++) sums[r][v] = A::add(sums[r][v], a, b[v]);
            }
        }
    }
}

// Calls body(first row, tile height as a constant) over [begin, end).
template <int R = ROWS, class Body> INLINE void for_tiles(long begin, long end, Body body) {
    for (; begin + R <= end; begin += R) body(begin, std::integral_constant<int, R>{});
    if constexpr (R > 1) for_tiles<R == ROWS ? 4 : (R + 1) / 2>(begin, end, body);
}
