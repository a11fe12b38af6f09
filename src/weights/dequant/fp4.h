/* NVFP4 and MXFP4, whose nibbles are E2M1 floats. NVFP4 has an E4M3 scale for every 16 values, and MXFP4 a
 * power of two (E8M0) for every 32. The signed bytes are twice the E2M1 values, so the scales are halved. */
#pragma once

#include "weights/dequant/bits.h"

DEQUANT_INLINE void fp4_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                              const uint32_t *book)
{
    (void)book;
    table_octet(quads, p->codes[octet], four_bit_levels(family, 0), four_bit_levels(family, 1));
}

DEQUANT_INLINE half_scaling fp4_scaling(weight_format family, const row_layout *layout, const packed_run *p,
                                        int half)
{
    (void)layout;
    return scale_alone(0.5F * (family == FORMAT_NVFP4 ? fp8_to_float((uint8_t)(p->fine >> 8 * half))
                                                      : e8m0_to_float((uint8_t)p->fine)));
}

/* GGUF's MXFP4 block is the exponent and sixteen bytes of nibbles. */
DEQUANT_INLINE packed_run fp4_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    (void)run;
    packed_run p = start_run(format, block);
    p.fine = block[0];
    gather_nibbles(&p, block + 1);
    return p;
}
