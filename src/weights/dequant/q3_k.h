/* GGUF's Q3_K. A block of 256 values has 32 bytes of high bits, 64 bytes of two-bit codes, a six-bit scale
 * for every 16 values, and an F16 factor. */
#pragma once

#include "weights/dequant/bits.h"

DEQUANT_INLINE void q3_k_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                               const uint32_t *book)
{
    (void)book;
    uniform_octet(quads, family, p, octet);
}

DEQUANT_INLINE half_scaling q3_k_scaling(weight_format family, const row_layout *layout, const packed_run *p,
                                         int half)
{
    (void)family, (void)layout;
    return scale_alone(block_scale(p) * (float)((int32_t)(p->fine >> 6 * half & 63) - 32));
}

/* The file has the low four bits of all sixteen scales, and then their high two bits. */
DEQUANT_INLINE uint32_t q3_scale(const uint8_t *scales, ptrdiff_t half_run)
{
    return (scales[half_run % 8] >> 4 * (half_run / 8) & 15) |
           (scales[8 + half_run % 4] >> 2 * (half_run / 4) & 3) << 4;
}

DEQUANT_INLINE packed_run q3_k_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    packed_run p = start_run(format, block + 108);
    gather_quads(p.high, 1, 0, RUN_QUADS, block, (int)run);
    gather_quads(p.codes, 2, 0, RUN_QUADS, block + 32 + run / 4 * 32, (int)run % 4 * 2);
    p.fine = q3_scale(block + 96, 2 * run) | q3_scale(block + 96, 2 * run + 1) << 6;
    return p;
}
