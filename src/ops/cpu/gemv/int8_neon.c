/* int8_routines for NEON with the dot-product extension, which Neoverse and Apple's processors have. */
#include "ops/cpu/gemv/internal.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#define INLINE static inline __attribute__((always_inline)) TARGET

INLINE int32x4_t dots(const void *levels, const void *x)
{
    int32x4_t sums = vdupq_n_s32(0);
#pragma GCC unroll 4
    for (int at = 0; at < 64; at += 16)
        sums = vdotq_s32(sums, vld1q_s8((const int8_t *)levels + at), vld1q_s8((const int8_t *)x + at));
    return sums;
}

INLINE uint32x4_t gather(const uint32_t *table, uint32x4_t indices)
{
    uint64_t low = vgetq_lane_u64((uint64x2_t)indices, 0), high = vgetq_lane_u64((uint64x2_t)indices, 1);
    return (uint32x4_t){table[(uint32_t)low], table[low >> 32], table[(uint32_t)high], table[high >> 32]};
}

#define ROUTINES neon_int8_routines
#define ROUTINES_NAME "NEON with dot products"
#define LANE_NUMBERS 0, 1, 2, 3
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define DOTS(levels, x, range) ((void)(range), dots(levels, x))
#define LOAD_BYTES(from, n) ((uint64x2_t){read_few_bytes(from, n), 0})
#define LOOK_UP_BYTES(table, indices) vqtbl1q_u8((uint8x16_t)(table), (uint8x16_t)(indices))
#define PICK_LANES(values, indices) LOOK_UP_BYTES(values, (indices)*0x04040404 + 0x03020100)
#define EVEN_LANES(a, b) vuzp1q_u32((uint32x4_t)(a), (uint32x4_t)(b))
#define ODD_LANES(a, b) vuzp2q_u32((uint32x4_t)(a), (uint32x4_t)(b))
#define GATHER(table, indices) gather(table, (uint32x4_t)(indices))
#define WIDEN_F16(codes) vcvt_f32_f16(vget_low_f16((float16x8_t)(codes)))
enum { LANES = 4, WIDE_BIAS = 0 };

#include "ops/cpu/gemv/int8_loops.inc"
#endif
