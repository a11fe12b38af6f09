/* Reads E4M3 with integer arithmetic, for the kernels that multiply it in BF16. */
#pragma once

#include "ops/gpu/math.cuh"

/* The top bit of each of four codes that is a NaN, which widen_fp8() would take for 480. */
DEVICE uint32_t nan_codes(uint32_t four)
{
    return ((four & 0x7F7F7F7FU) + 0x01010101U) & 0x80808080U;
}

/* Eight codes times their scale. In a cache that is exact, and a NaN shows in the scale. */
DEVICE uint4 widen_fp8(uint32_t first_four, uint32_t last_four, float scale)
{
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        /* The code's fields in an F32's places, where they mean a number 2^120 times too small. */
        auto on_top = (int32_t)((i < 4 ? first_four : last_four) << (24 - i % 4 * 8));
        values[i] = __uint_as_float((uint32_t)(on_top >> 4) & 0x87F00000U) * 0x1p120F * scale;
    }
    return pack_bf16x8(values);
}
