// The instructions that simd.h needs, in NEON with dot products. x86.h says what each does.
#pragma once
#include <arm_neon.h>

INLINE Floats splat(float x) { return vdupq_n_f32(x); }
// As on x86, these give `b` if `a` is no number.
INLINE Floats larger(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminnmq_f32(a, b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
INLINE Floats multiply_subtract(Floats a, Floats b, Floats sum) { return vfmsq_f32(sum, a, b); }
INLINE Ints rounded(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Floats floored(Floats x) { return vrndmq_f32(x); }

INLINE Floats look_up(Floats table, Ints indices) {
    return (Floats)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)((indices & 3) * 0x04040404 + 0x03020100));
}

INLINE Bytes low_bytes(Ints x) {
    const uint8x16_t lowest = (uint8x16_t)vdupq_n_u32(0x0c080400);
    return (Bytes)vgetq_lane_u32((uint32x4_t)vqtbl1q_u8((uint8x16_t)x, lowest), 0);
}

INLINE unsigned positive_lanes(Floats x) { return vaddvq_s32((x > 0) & Ints{1, 2, 4, 8}); }

INLINE Words read_halves(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
INLINE Floats read_float16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

INLINE Floats read_bytes(const void* from) {
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(load<uint32_t>(from))))));
}

INLINE Ints bytes_of_eight(const void* from, int first) {
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(load<uint32_t>((const char*)from + first % 8)))));
}

// Only i8mm multiplies unsigned bytes by signed ones. Without it, `a` is moved down by 128, and 128 times `b` is added.
#define WHOLE_BYTE_PRODUCTS
constexpr int LARGEST_ACTIVATION = 127;
INLINE Ints add_byte_products(Ints sum, Words a, Words b) {
#ifdef __ARM_FEATURE_MATMUL_INT8
    return vusdotq_s32(sum, (uint8x16_t)a, (int8x16_t)b);
#else
    sum = vdotq_s32(sum, (int8x16_t)(a ^ 0x80808080), (int8x16_t)b);
    return sum - vdotq_s32(Ints{}, vdupq_n_s8(-128), (int8x16_t)b);
#endif
}

// The same for bytes that are all below 128 in `a`.
INLINE Ints add_small_byte_products(Ints sum, Words a, Words b) { return vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b); }
