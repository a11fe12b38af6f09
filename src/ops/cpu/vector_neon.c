/* vector.h for NEON, which every 64-bit Arm has. */
#include "ops/cpu/vector.h"

#ifdef __aarch64__
#include <arm_neon.h>
#include <string.h>

static inline int16x4_t extend_bytes(const uint8_t *from)
{
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return vget_low_s16(vmovl_s8(vcreate_s8(four)));
}

static inline int32x4_t multiply_pairs(int16x8_t a, int16x8_t b)
{
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

#define ROUTINES neon_routines
#define ROUTINES_NAME "NEON"
#define TARGET
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define EXTEND_BYTES(from) extend_bytes(from)
#define WIDEN_F16(codes) vcvt_f32_f16((float16x4_t)(codes))
#define WIDEN_HALVES(from) vmovl_u16(vld1_u16(from))
#define LOOK_UP_BYTES(table, indices) vqtbl1q_u8((uint8x16_t)(table), (uint8x16_t)(indices))
#define MULTIPLY_PAIRS(a, b) multiply_pairs((int16x8_t)(a), (int16x8_t)(b))
#define PICK_LANES(values, indices) LOOK_UP_BYTES(values, (indices)*0x04040404 + 0x03020100)
enum { LANES = 4, TILE_ROWS = 4 };

#include "ops/cpu/vector_loops.inc"
#endif
