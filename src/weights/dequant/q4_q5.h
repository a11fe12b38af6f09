/* GGUF's Q4_0, Q4_1, Q5_0 and Q5_1. A block of 32 values has an F16 scale, an F16 minimum (in the _1
 * formats), a word of fifth bits (in Q5), and sixteen bytes of nibbles. */
#pragma once

#include "weights/dequant/bits.h"

DEQUANT_INLINE void q4_q5_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                                const uint32_t *book)
{
    (void)book;
    uniform_octet(quads, family, p, octet);
}

DEQUANT_INLINE half_scaling q4_q5_scaling(weight_format family, const row_layout *layout, const packed_run *p,
                                          int half)
{
    (void)family, (void)layout, (void)half;
    return scale_and_offset(block_scale(p), -block_offset(p));
}

/* In the file, bit i of the word belongs to value i. */
DEQUANT_INLINE uint32_t gather_fifth_bits(const uint8_t *from)
{
    uint32_t bits = read_bytes(from, 4), word = 0;
    FULLY_UNROLLED
    for (int quad = 0; quad < RUN_QUADS; quad++)
        word |= ((bits >> 4 * quad & 15) * 0x00204081U & EACH_BYTE(1)) << quad;
    return word;
}

DEQUANT_INLINE packed_run q4_q5_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    (void)run;
    format_traits t = traits_of(format);
    packed_run p = start_run(format, block);
    block += t.coarse_bits / 8;
    if (t.high_bits) {
        p.high[0] = gather_fifth_bits(block);
        block += sizeof(uint32_t);
    }
    gather_nibbles(&p, block);
    return p;
}
