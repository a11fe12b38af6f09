/* GGUF's Q6_K. A block of 256 values has 128 bytes of nibbles, 64 bytes of high bits, a signed byte of scale
 * for every 16 values, and an F16 factor. */
#pragma once

#include "weights/dequant/bits.h"

DEQUANT_INLINE void q6_k_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                               const uint32_t *book)
{
    (void)book;
    uniform_octet(quads, family, p, octet);
}

DEQUANT_INLINE half_scaling q6_k_scaling(weight_format family, const row_layout *layout, const packed_run *p,
                                         int half)
{
    (void)family, (void)layout;
    return scale_alone(block_scale(p) * (float)(int8_t)(p->fine >> 8 * half));
}

DEQUANT_INLINE packed_run q6_k_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    packed_run p = start_run(format, block + 208);
    gather_quads(p.codes, 4, 0, RUN_QUADS, block + run / 4 * 64 + run % 2 * 32, (int)run % 4 / 2 * 4);
    gather_quads(p.high, 2, 0, RUN_QUADS, block + 128 + run / 4 * 32, (int)run % 4 * 2);
    p.fine = read_bytes(block + 192 + 2 * run, 2);
    return p;
}
