/* GGUF's IQ3_XXS and IQ3_S. One code gives four values, and a four-bit scale covers a run. The signs go in
 * the plane of high bits. */
#pragma once

#include "weights/dequant/code_book.h"

DEQUANT_INLINE void iq3_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                              const uint32_t *book)
{
    code_book_octet(quads, family, p, octet, book);
}

DEQUANT_INLINE half_scaling iq3_scaling(weight_format family, const row_layout *layout, const packed_run *p,
                                        int half)
{
    (void)layout;
    return code_book_scaling(family, p, half);
}

DEQUANT_INLINE packed_run iq3_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    packed_run p = start_run(format, block);
    memcpy(p.codes, block + 2 + 8 * run, 8);
    p.high[0] = read_bytes(block + (format == FORMAT_IQ3_XXS ? 66 : 74) + 4 * run, 4);
    if (format == FORMAT_IQ3_S) /* the scale, and the ninth bits of the codes */
        p.fine = nibble_of(block + 106, run) | block[66 + run] << 4;
    return p;
}
