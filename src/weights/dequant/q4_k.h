/* GGUF's Q4_K and Q5_K. A block of 256 values has two F16 factors, a six-bit scale and minimum for each run,
 * 32 bytes of fifth bits (in Q5_K), and 128 bytes of nibbles. */
#pragma once

#include "weights/dequant/bits.h"

DEQUANT_INLINE void q4_k_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                               const uint32_t *book)
{
    (void)book;
    uniform_octet(quads, family, p, octet);
}

DEQUANT_INLINE half_scaling q4_k_scaling(weight_format family, const row_layout *layout, const packed_run *p,
                                         int half)
{
    (void)family, (void)layout, (void)half;
    return scale_and_offset(block_scale(p) * (float)(p->fine & 63), block_offset(p) * (float)(p->fine >> 6));
}

/* A run's six bits of scale, with its six bits of minimum above them. */
DEQUANT_INLINE uint32_t q4_scales(const uint8_t *s, ptrdiff_t run)
{
    if (run < 4)
        return (s[run] & 63) | (s[run + 4] & 63) << 6;
    return (s[run + 4] & 15) | s[run - 4] >> 6 << 4 | (s[run + 4] >> 4 | s[run] >> 6 << 4) << 6;
}

DEQUANT_INLINE packed_run q4_k_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    packed_run p = start_run(format, block);
    p.fine = q4_scales(block + 4, run);
    block += 16;
    if (format == FORMAT_Q5_K) {
        gather_quads(p.high, 1, 0, RUN_QUADS, block, (int)run);
        block += 32;
    }
    gather_quads(p.codes, 4, 0, RUN_QUADS, block + run / 2 * 32, (int)run % 2 * 4);
    return p;
}
