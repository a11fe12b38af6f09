/* What GGUF's IQ2 and IQ3 formats share. A code is an index into a code book, whose entry gives the
 * magnitudes of four or eight values as hexadecimal digits. The signs are stored apart from the codes. */
#pragma once

#include "weights/dequant/bits.h"

/* The magnitudes that the digits of an entry stand for. */
DEQUANT_INLINE uint64_t book_magnitudes(weight_format family)
{
    return family == FORMAT_IQ3_S     ? 0x0F0D0B0907050301U
           : family == FORMAT_IQ3_XXS ? 0x3E342C241C140C04U
                                      : 0x2B1908U;
}

enum { MAX_BOOK_ENTRIES = 1024 };

/* Zero for any family but those of IQ2 and IQ3. */
DEQUANT_INLINE int32_t code_book_entries(weight_format family)
{
    return family == FORMAT_IQ2_XXS || family == FORMAT_IQ3_XXS ? 256
           : family == FORMAT_IQ2_XS || family == FORMAT_IQ3_S  ? 512
           : family == FORMAT_IQ2_S                             ? MAX_BOOK_ENTRIES
                                                                : 0;
}

/* The book is in the memory of the processor that calls this. A GPU kernel may copy it to shared memory. */
HOST_DEVICE const uint32_t *code_book(weight_format family)
{
    static const uint32_t books[] = {
#include "weights/dequant/code_books.inc"
    };
    if (!code_book_entries(family))
        return NULL;
    int32_t first = 0;
    for (int earlier = FORMAT_IQ2_XXS; earlier < (int)family; earlier++)
        first += code_book_entries((weight_format)earlier);
    return books + first;
}

/* How many signs are stored for eight values. */
DEQUANT_INLINE int stored_sign_bits(weight_format family)
{
    return family == FORMAT_IQ2_S || family == FORMAT_IQ3_S ? 8 : 7;
}

/* Where only seven signs are stored, the eighth makes the number of negative values even. */
DEQUANT_INLINE uint32_t complete_signs(weight_format family, uint32_t stored)
{
    if (stored_sign_bits(family) == 8)
        return stored;
#ifdef __CUDA_ARCH__
    return stored | (__popc(stored) & 1) << 7;
#else
    return stored | (uint32_t)__builtin_parity(stored) << 7;
#endif
}

/* The stored signs of values 8 * octet to 8 * octet + 7. */
DEQUANT_INLINE uint32_t stored_signs(weight_format family, const packed_run *p, int octet)
{
    switch (family) {
    case FORMAT_IQ2_XXS:
        return p->codes[1] >> 7 * octet & 127;
    case FORMAT_IQ2_XS:
        return p->codes[octet / 2] >> (16 * (octet % 2) + 9) & 127;
    case FORMAT_IQ2_S:
        return byte_of(p->codes, 4 + octet);
    case FORMAT_IQ3_XXS:
        return p->high[0] >> 7 * octet & 127;
    default:
        return byte_of(p->high, octet);
    }
}

DEQUANT_INLINE uint32_t octet_signs(weight_format family, const packed_run *p, int octet)
{
    return complete_signs(family, stored_signs(family, p, octet));
}

/* Whether an entry has the digits of four values. Otherwise it has those of eight. */
DEQUANT_INLINE bool has_entries_of_four(weight_format family)
{
    return family == FORMAT_IQ3_XXS || family == FORMAT_IQ3_S;
}

/* The book index of the run's code number `index`. */
DEQUANT_INLINE uint32_t book_entry(weight_format family, const packed_run *p, int index)
{
    switch (family) {
    case FORMAT_IQ2_XS:
        return p->codes[index / 2] >> 16 * (index % 2) & 511;
    case FORMAT_IQ2_S:
        return byte_of(p->codes, index) | (p->fine >> (8 + 2 * index) & 3) << 8;
    case FORMAT_IQ3_S:
        return byte_of(p->codes, index) | (p->fine >> (4 + index) & 1) << 8;
    default:
        return byte_of(p->codes, index);
    }
}

/* The scale of half a run is its block's, times this power of two, times book_multiplier(). */
DEQUANT_INLINE float book_unit(weight_format family)
{
    return family == FORMAT_IQ3_S ? 1.0F : family == FORMAT_IQ3_XXS ? 0.25F : 0.125F;
}

/* An odd number below 32, whose upper four bits are stored. */
DEQUANT_INLINE uint32_t book_multiplier(weight_format family, const packed_run *p, int half)
{
    uint32_t doubled = family == FORMAT_IQ2_XXS   ? p->codes[1] >> 27
                       : family == FORMAT_IQ3_XXS ? p->high[0] >> 27
                       : family == FORMAT_IQ3_S   ? p->fine << 1
                                                  : p->fine << 1 >> 4 * half;
    return (doubled & 31) | 1;
}

DEQUANT_INLINE half_scaling code_book_scaling(weight_format family, const packed_run *p, int half)
{
    return scale_alone(block_scale(p) * book_unit(family) * (float)book_multiplier(family, p, half));
}

DEQUANT_INLINE uint32_t octet_digits(weight_format family, const packed_run *p, int octet,
                                     const uint32_t *book)
{
    if (!has_entries_of_four(family))
        return book[book_entry(family, p, octet)];
    return book[book_entry(family, p, 2 * octet)] | book[book_entry(family, p, 2 * octet + 1)] << 16;
}

DEQUANT_INLINE void code_book_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                                    const uint32_t *book)
{
    uint32_t digits = octet_digits(family, p, octet, book), signs = octet_signs(family, p, octet);
    quads[0] = negate_bytes(pick_bytes(book_magnitudes(family), digits), signs);
    quads[1] = negate_bytes(pick_bytes(book_magnitudes(family), digits >> 16), signs >> 4);
}
