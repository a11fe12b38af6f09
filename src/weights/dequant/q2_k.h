/* GGUF's Q2_K. A block of 256 values has a four-bit scale and minimum for every 16 values, 64 bytes of
 * codes, and the two F16 factors of those scales and minima. */
#pragma once

#include "weights/dequant/bits.h"

DEQUANT_INLINE void q2_k_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                               const uint32_t *book)
{
    (void)book;
    uniform_octet(quads, family, p, octet);
}

DEQUANT_INLINE half_scaling q2_k_scaling(weight_format family, const row_layout *layout, const packed_run *p,
                                         int half)
{
    (void)family, (void)layout;
    return scale_and_offset(block_scale(p) * (float)(p->fine >> 8 * half & 15),
                            block_offset(p) * (float)(p->fine >> (8 * half + 4) & 15));
}

DEQUANT_INLINE packed_run q2_k_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    packed_run p = start_run(format, block + 80);
    gather_quads(p.codes, 2, 0, RUN_QUADS, block + 16 + run / 4 * 32, (int)run % 4 * 2);
    p.fine = read_bytes(block + 2 * run, 2);
    return p;
}
