// The instructions that simd.h needs, in AVX2 and in AVX-512.
#pragma once
#include <immintrin.h>

#ifdef __AVX512BW__
#define SIMD(name) _mm512_##name
using Register = __m512i;
#else
#define SIMD(name) _mm256_##name
using Register = __m256i;
#endif

INLINE Floats splat(float x) { return SIMD(set1_ps)(x); }
INLINE Floats larger(Floats a, Floats b) { return SIMD(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return SIMD(min_ps)(a, b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return SIMD(fmadd_ps)(a, b, sum); }
INLINE Floats multiply_subtract(Floats a, Floats b, Floats sum) { return SIMD(fnmadd_ps)(a, b, sum); }
INLINE Ints rounded(Floats x) { return (Ints)SIMD(cvtps_epi32)(x); }
#ifndef __AVX512BW__
INLINE Floats floored(Floats x) { return _mm256_floor_ps(x); }
#endif

// It goes by as many of an index's low bits as it has lanes for.
INLINE Floats look_up(Floats table, Ints indices) {
#ifdef __AVX512BW__
    return _mm512_permutexvar_ps((Register)indices, table);
#else
    return _mm256_permutevar8x32_ps(table, (Register)indices);
#endif
}

// Each lane's lowest byte. Without AVX-512, GCC's own conversion takes the lanes one by one.
INLINE Bytes low_bytes(Ints x) {
#ifdef __AVX512BW__
    return (Bytes)_mm512_cvtepi32_epi8((Register)x);
#else
    Ints halves = (Ints)_mm256_shuffle_epi8((Register)x, _mm256_set1_epi32(0x0c080400));
    return (Bytes)_mm_cvtsi128_si64(_mm256_castsi256_si128(_mm256_permutevar8x32_epi32((Register)halves, _mm256_set1_epi64x(4L << 32))));
#endif
}

// Bit i is set if lane i is above 0.
INLINE unsigned positive_lanes(Floats x) {
#ifdef __AVX512BW__
    return _mm512_cmp_ps_mask(x, Floats{}, _CMP_GT_OQ);
#else
    return _mm256_movemask_ps((Floats)(x > 0));
#endif
}

using Narrow = std::conditional_t<LANES == 16, __m256i, __m128i>;
INLINE Words read_halves(const void* from) { return (Words)SIMD(cvtepu16_epi32)(load<Narrow>(from)); }
INLINE Floats read_float16(const void* from) { return SIMD(cvtph_ps)(load<Narrow>(from)); }

INLINE Floats read_bytes(const void* from) {
    __m128i levels = LANES == 16 ? load<__m128i>(from) : _mm_loadl_epi64((const __m128i*)from);
    return SIMD(cvtepi32_ps)(SIMD(cvtepi8_epi32)(levels));
}

// Lane i gets byte (first + i) % 8 of the eight at `from`.
INLINE Ints bytes_of_eight(const void* from, int) {
    return (Ints)SIMD(cvtepu8_epi32)(_mm_set1_epi64x(load<int64_t>(from)));
}

// Each lane adds the products of its four bytes in `a`, which are unsigned, with those in `b`, which are signed.
#ifdef __AVX512VNNI__
#define WHOLE_BYTE_PRODUCTS
constexpr int LARGEST_ACTIVATION = 127;
INLINE Ints add_byte_products(Ints sum, Words a, Words b) {
    // As an intrinsic, GCC copies every accumulator around each use.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
constexpr int LARGEST_ACTIVATION = 63;  // vpmaddubsw saturates at 16 bits, so activations give up a bit
INLINE Ints add_byte_products(Ints sum, Words a, Words b) {
    sum += (Ints)SIMD(madd_epi16)(SIMD(maddubs_epi16)((Register)a, (Register)b), SIMD(set1_epi16)(1));
    asm("" : "+v"(sum));  // keeps GCC from holding every product of the tile at once
    return sum;
}
#endif
