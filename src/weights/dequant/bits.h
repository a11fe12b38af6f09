/* The bit manipulation that the formats share. Most of it works on the four bytes of a word at once. */
#pragma once

#include "weights/dequant/planes.h"

#define EACH_BYTE(value) ((uint32_t)(value)*0x01010101U)

/* ---- Dequantising ---- */

/* The four codes of a quad, one in each byte, from a plane with n_bits for each value. */
DEQUANT_INLINE uint32_t plane_quad(const uint32_t *words, int n_bits, int quad)
{
    return words[quad * n_bits / 8] >> (quad * n_bits % 8) & EACH_BYTE((1U << n_bits) - 1);
}

/* Every byte must be under 128. */
DEQUANT_INLINE uint32_t subtract_from_bytes(uint32_t bytes, uint32_t bias)
{
    return (bytes + EACH_BYTE(128 - bias)) ^ EACH_BYTE(128);
}

/* Byte i is negated if bit i of `signs` is set. No byte may be zero. */
DEQUANT_INLINE uint32_t negate_bytes(uint32_t bytes, uint32_t signs)
{
    uint32_t ones = (signs & 15) * 0x00204081U & EACH_BYTE(1);
    return (bytes ^ ones * 255) + ones;
}

/* Looks up four bytes in a table of eight, as PRMT does. The low three bits of hexadecimal digit i choose
 * byte i. */
DEQUANT_INLINE uint32_t pick_bytes(uint64_t table, uint32_t digits)
{
#ifdef __CUDA_ARCH__
    return __byte_perm((uint32_t)table, (uint32_t)(table >> 32), digits);
#else
    uint32_t bytes = 0;
    FULLY_UNROLLED
    for (int i = 0; i < 4; i++)
        bytes |= (uint32_t)(table >> 8 * (digits >> 4 * i & 7) & 255) << 8 * i;
    return bytes;
#endif
}

DEQUANT_INLINE uint32_t byte_of(const uint32_t *words, int index)
{
    return words[index / 4] >> 8 * (index % 4) & 255;
}

/* The amount by which an evenly spaced code exceeds its signed byte. */
DEQUANT_INLINE uint32_t code_bias(weight_format family)
{
    format_traits t = traits_of(family);
    return t.flags & CENTRED ? 1U << (t.code_bits + t.high_bits - 1) : 0;
}

/* An octet of a format whose levels are evenly spaced: the code, joined to its high bits, less its bias. */
DEQUANT_INLINE void uniform_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet)
{
    format_traits t = traits_of(family);
    FULLY_UNROLLED
    for (int i = 0; i < 2; i++) {
        quads[i] = plane_quad(p->codes, t.code_bits, 2 * octet + i);
        if (t.high_bits)
            quads[i] |= plane_quad(p->high, t.high_bits, 2 * octet + i) << t.code_bits;
        if (code_bias(family))
            quads[i] = subtract_from_bytes(quads[i], code_bias(family));
    }
}

/* An octet of four-bit codes that index a table of sixteen signed bytes, given as its two halves. */
DEQUANT_INLINE void table_octet(uint32_t quads[2], uint32_t codes, uint64_t first_levels,
                                uint64_t last_levels)
{
    uint64_t mixed = 0; /* the bytes of the two quads, interleaved */
    FULLY_UNROLLED
    for (int i = 0; i < 2; i++) {
        uint32_t digits = codes >> 16 * i;
        uint64_t both = pick_bytes(first_levels, digits) | (uint64_t)pick_bytes(last_levels, digits) << 32;
        mixed |= (uint64_t)pick_bytes(both, 0x3210 | (digits >> 1 & 0x4444)) << 32 * i;
    }
    quads[0] = pick_bytes(mixed, 0x6420);
    quads[1] = pick_bytes(mixed, 0x7531);
}

/* The first eight or the last eight levels of IQ4, or of FP4, whose levels are doubled to make them integers.
 */
DEQUANT_INLINE uint64_t four_bit_levels(weight_format family, int half)
{
    if (format_family(family) == FORMAT_NVFP4 || format_family(family) == FORMAT_MXFP4)
        return half ? 0xF4F8FAFCFDFEFF00U : 0x0C08060403020100U;
    return half ? 0x7159453526190D01U : 0xF6EADDCFBFAD9881U;
}

/* For sixteen values: value = scale * byte - offset. */
typedef struct {
    float scale, offset;
} half_scaling;

DEQUANT_INLINE half_scaling scale_and_offset(float scale, float offset)
{
    half_scaling scaling = {scale, offset};
    return scaling;
}

DEQUANT_INLINE half_scaling scale_alone(float scale)
{
    return scale_and_offset(scale, 0);
}

DEQUANT_INLINE float block_scale(const packed_run *p)
{
    return f16_to_float((uint16_t)p->coarse);
}

DEQUANT_INLINE float block_offset(const packed_run *p)
{
    return f16_to_float((uint16_t)(p->coarse >> 16));
}

/* ---- Reading GGUF blocks, whose fields are not aligned ---- */

DEQUANT_INLINE uint32_t read_bytes(const uint8_t *from, size_t n_bytes)
{
    uint32_t value = 0;
    memcpy(&value, from, n_bytes);
    return value;
}

DEQUANT_INLINE uint32_t nibble_of(const uint8_t *bytes, ptrdiff_t index)
{
    return bytes[index / 2] >> 4 * (index % 2) & 15;
}

/* A run that so far has only its block's coarse bits, which are at `coarse`. */
DEQUANT_INLINE packed_run start_run(weight_format format, const uint8_t *coarse)
{
    packed_run p = {{0}, {0}, 0, read_bytes(coarse, (size_t)traits_of(format).coarse_bits / 8)};
    return p;
}

/* GGUF, like a plane, spreads consecutive values over consecutive bytes. This takes n_bits, from bit `shift`
 * up, of each of 4 * n_quads bytes, and puts them in a plane's quads, starting with quad `first`. */
DEQUANT_INLINE void gather_quads(uint32_t *words, int n_bits, int first, int n_quads, const uint8_t *from,
                                 int shift)
{
    FULLY_UNROLLED
    for (int i = 0; i < n_quads; i++) {
        uint32_t quad = read_bytes(from + (ptrdiff_t)4 * i, 4) >> shift & EACH_BYTE((1U << n_bits) - 1);
        words[(first + i) * n_bits / 8] |= quad << ((first + i) * n_bits % 8);
    }
}

/* Reads a run from sixteen bytes, whose low nibbles are its first half and whose high nibbles are its second.
 */
DEQUANT_INLINE void gather_nibbles(packed_run *p, const uint8_t *from)
{
    gather_quads(p->codes, 4, 0, RUN_QUADS / 2, from, 0);
    gather_quads(p->codes, 4, RUN_QUADS / 2, RUN_QUADS / 2, from, 4);
}
