/* Integers with one 16-bit scale for each group: GGUF's Q8_0, and the INT8 and INT4 of compressed-tensors,
 * GPTQ, AWQ and their relatives. INT4's codes are unsigned, and load_run() supplies their zero point. */
#pragma once

#include "weights/dequant/bits.h"

DEQUANT_INLINE void integer_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                                  const uint32_t *book)
{
    (void)book;
    uniform_octet(quads, family, p, octet);
    if (family == FORMAT_INT4_G32) {
        quads[0] = subtract_from_bytes(quads[0], p->fine);
        quads[1] = subtract_from_bytes(quads[1], p->fine);
    }
}

DEQUANT_INLINE half_scaling integer_scaling(weight_format family, const row_layout *layout,
                                            const packed_run *p, int half)
{
    (void)family, (void)half;
    return scale_alone(layout->has_bf16_scales ? bf16_to_float((bf16)p->coarse) : block_scale(p));
}

/* A Q8_0 block is an F16 scale and 32 signed bytes. */
DEQUANT_INLINE packed_run integer_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    (void)run;
    packed_run p = start_run(format, block);
    memcpy(p.codes, block + 2, RUN_VALUES);
    return p;
}
