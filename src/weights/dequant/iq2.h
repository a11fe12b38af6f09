/* GGUF's IQ2_XXS, IQ2_XS and IQ2_S. One code gives eight values. A four-bit scale covers a run in IQ2_XXS,
 * and half a run in the others. */
#pragma once

#include "weights/dequant/code_book.h"

DEQUANT_INLINE void iq2_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                              const uint32_t *book)
{
    code_book_octet(quads, family, p, octet, book);
}

DEQUANT_INLINE half_scaling iq2_scaling(weight_format family, const row_layout *layout, const packed_run *p,
                                        int half)
{
    (void)layout;
    return code_book_scaling(family, p, half);
}

DEQUANT_INLINE packed_run iq2_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    packed_run p = start_run(format, block);
    if (format == FORMAT_IQ2_S) {
        p.codes[0] = read_bytes(block + 2 + 4 * run, 4);  /* the low bits of the codes */
        p.codes[1] = read_bytes(block + 34 + 4 * run, 4); /* the signs */
        p.fine = block[74 + run] | block[66 + run] << 8;  /* the scales, and the high bits of the codes */
    } else {
        memcpy(p.codes, block + 2 + 8 * run, 8);
        p.fine = format == FORMAT_IQ2_XS ? block[66 + run] : 0;
    }
    return p;
}
