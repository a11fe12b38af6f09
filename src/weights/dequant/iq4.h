/* GGUF's IQ4_NL and IQ4_XS, whose nibbles index sixteen unevenly spaced levels. IQ4_NL has an F16 scale for
 * each run. IQ4_XS has one for 256 values, and a six-bit scale for each run. */
#pragma once

#include "weights/dequant/bits.h"

DEQUANT_INLINE void iq4_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                              const uint32_t *book)
{
    (void)book;
    table_octet(quads, p->codes[octet], four_bit_levels(family, 0), four_bit_levels(family, 1));
}

DEQUANT_INLINE half_scaling iq4_scaling(weight_format family, const row_layout *layout, const packed_run *p,
                                        int half)
{
    (void)layout, (void)half;
    if (family == FORMAT_IQ4_NL)
        return scale_alone(block_scale(p));
    return scale_alone(block_scale(p) * (float)((int32_t)p->fine - 32));
}

DEQUANT_INLINE packed_run iq4_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    packed_run p = start_run(format, block);
    if (format == FORMAT_IQ4_NL) {
        gather_nibbles(&p, block + 2);
    } else {
        gather_nibbles(&p, block + 8 + 16 * run);
        p.fine = nibble_of(block + 4, run) | (read_bytes(block + 2, 2) >> 2 * run & 3) << 4;
    }
    return p;
}
