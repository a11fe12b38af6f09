/* Takes a quantised row from the order of its file to the planes of quantised.h, a run at a time, on the CPU
 * or a GPU. The row keeps its place and its length.
 *
 * In file order, a GGUF row is its blocks and then zeros. NVFP4 and INT4 have their planes already, but a
 * word's nibbles are in the order of their values. */
#pragma once

#include "weights/quantised.h"

DECODER uint32_t read_bytes(const uint8_t *from, size_t n_bytes)
{
    uint32_t value = 0;
    memcpy(&value, from, n_bytes);
    return value;
}

/* GGUF too spreads consecutive values over consecutive bytes. Takes n_bits from `shift` up, of each of
 * 4 * n_quads bytes, into a plane's quads from `first`. */
DECODER void gather_quads(uint32_t *words, int n_bits, int first, int n_quads, const uint8_t *from, int shift)
{
    FULLY_UNROLLED
    for (int i = 0; i < n_quads; i++) {
        uint32_t quad = read_bytes(from + (ptrdiff_t)4 * i, 4) >> shift & EACH_BYTE((1U << n_bits) - 1);
        words[(first + i) * n_bits / 8] |= quad << ((first + i) * n_bits % 8);
    }
}

/* ---- GGUF's blocks ---- */

/* Sixteen bytes: the low nibbles, and then the high. */
DECODER void gather_nibbles(packed_run *p, const uint8_t *from)
{
    gather_quads(p->codes, 4, 0, RUN_QUADS / 2, from, 0);
    gather_quads(p->codes, 4, RUN_QUADS / 2, RUN_QUADS / 2, from, 4);
}

/* Bit i belongs to value i. */
DECODER uint32_t gather_fifth_bits(const uint8_t *from)
{
    uint32_t bits = read_bytes(from, 4), word = 0;
    FULLY_UNROLLED
    for (int quad = 0; quad < RUN_QUADS; quad++)
        word |= ((bits >> 4 * quad & 15) * 0x00204081U & EACH_BYTE(1)) << quad;
    return word;
}

DECODER uint32_t nibble_of(const uint8_t *bytes, ptrdiff_t index)
{
    return bytes[index / 2] >> 4 * (index % 2) & 15;
}

DECODER uint32_t q3_scale(const uint8_t *scales, ptrdiff_t half_run)
{
    return (scales[half_run % 8] >> 4 * (half_run / 8) & 15) |
           (scales[8 + half_run % 4] >> 2 * (half_run / 4) & 3) << 4;
}

/* Q4_K's and Q5_K's six bits of scale, and above them six of offset. */
DECODER uint32_t q4_scales(const uint8_t *s, ptrdiff_t run)
{
    if (run < 4)
        return (s[run] & 63) | (s[run + 4] & 63) << 6;
    return (s[run + 4] & 15) | s[run - 4] >> 6 << 4 | (s[run + 4] >> 4 | s[run] >> 6 << 4) << 6;
}

/* Run r of the block at b. */
DECODER packed_run read_gguf_run(weight_format format, const uint8_t *b, ptrdiff_t r)
{
    size_t coarse_bytes = (size_t)traits_of(format).coarse_bits / 8;
    int coarse_at = format == FORMAT_Q2_K   ? 80
                    : format == FORMAT_Q3_K ? 108
                    : format == FORMAT_Q6_K ? 208
                                            : 0;
    packed_run p = {{0}, {0}, 0, read_bytes(b + coarse_at, coarse_bytes)};
    switch (format) {
    case FORMAT_Q4_0:
    case FORMAT_IQ4_NL:
        gather_nibbles(&p, b + 2);
        break;
    case FORMAT_Q5_0:
    case FORMAT_Q5_1:
        p.high[0] = gather_fifth_bits(b + coarse_bytes);
        gather_nibbles(&p, b + coarse_bytes + 4);
        break;
    case FORMAT_Q8_0:
        memcpy(p.codes, b + 2, RUN_VALUES);
        break;
    case FORMAT_Q2_K:
        gather_quads(p.codes, 2, 0, RUN_QUADS, b + 16 + r / 4 * 32, (int)r % 4 * 2);
        p.fine = read_bytes(b + 2 * r, 2);
        break;
    case FORMAT_Q3_K:
        gather_quads(p.high, 1, 0, RUN_QUADS, b, (int)r);
        gather_quads(p.codes, 2, 0, RUN_QUADS, b + 32 + r / 4 * 32, (int)r % 4 * 2);
        p.fine = q3_scale(b + 96, 2 * r) | q3_scale(b + 96, 2 * r + 1) << 6;
        break;
    case FORMAT_Q4_K:
        gather_quads(p.codes, 4, 0, RUN_QUADS, b + 16 + r / 2 * 32, (int)r % 2 * 4);
        p.fine = q4_scales(b + 4, r);
        break;
    case FORMAT_Q5_K:
        gather_quads(p.high, 1, 0, RUN_QUADS, b + 16, (int)r);
        gather_quads(p.codes, 4, 0, RUN_QUADS, b + 48 + r / 2 * 32, (int)r % 2 * 4);
        p.fine = q4_scales(b + 4, r);
        break;
    case FORMAT_Q6_K:
        gather_quads(p.codes, 4, 0, RUN_QUADS, b + r / 4 * 64 + r % 2 * 32, (int)r % 4 / 2 * 4);
        gather_quads(p.high, 2, 0, RUN_QUADS, b + 128 + r / 4 * 32, (int)r % 4 * 2);
        p.fine = read_bytes(b + 192 + 2 * r, 2);
        break;
    case FORMAT_IQ2_XXS:
        memcpy(p.codes, b + 2 + 8 * r, 8);
        break;
    case FORMAT_IQ2_XS:
        memcpy(p.codes, b + 2 + 8 * r, 8);
        p.fine = b[66 + r];
        break;
    case FORMAT_IQ2_S:
        p.codes[0] = read_bytes(b + 2 + 4 * r, 4);
        p.codes[1] = read_bytes(b + 34 + 4 * r, 4);
        p.fine = b[74 + r] | b[66 + r] << 8;
        break;
    case FORMAT_IQ3_XXS:
        memcpy(p.codes, b + 2 + 8 * r, 8);
        p.high[0] = read_bytes(b + 66 + 4 * r, 4);
        break;
    case FORMAT_IQ3_S:
        memcpy(p.codes, b + 2 + 8 * r, 8);
        p.high[0] = read_bytes(b + 74 + 4 * r, 4);
        p.fine = nibble_of(b + 106, r) | b[66 + r] << 4;
        break;
    default: /* IQ4_XS */
        gather_nibbles(&p, b + 8 + 16 * r);
        p.fine = nibble_of(b + 4, r) | (read_bytes(b + 2, 2) >> 2 * r & 3) << 4;
    }
    return p;
}

/* A block's first run writes all of its scales, which share bytes. */
DECODER void reorder_gguf_run(weight_format format, const row_layout *layout, uint8_t *to,
                              const uint8_t *from, ptrdiff_t run)
{
    format_traits t = traits_of(format);
    ptrdiff_t block_runs = t.block_values / RUN_VALUES, block = run / block_runs;
    from += block * (format_block_bits(format) / 8);
    packed_run p = read_gguf_run(format, from, run % block_runs);
    memcpy(to + run * 4 * t.code_bits, p.codes, 4 * (size_t)t.code_bits);
    memcpy(to + layout->high_at + run * 4 * t.high_bits, p.high, 4 * (size_t)t.high_bits);
    if (run % block_runs != 0)
        return;

    memcpy(to + layout->coarse_at + block * (t.coarse_bits / 8), &p.coarse, (size_t)t.coarse_bits / 8);
    uint8_t *fine = to + layout->fine_at + run * t.fine_bits / 8;
    uint32_t bits = 0;
    int n_bits = 0;
    FULLY_UNROLLED
    for (ptrdiff_t r = 0; r < block_runs; r++) {
        bits |= read_gguf_run(format, from, r).fine << n_bits;
        for (n_bits += t.fine_bits; n_bits >= 8; n_bits -= 8, bits >>= 8)
            *fine++ = (uint8_t)bits;
    }
}

/* ---- Any format ---- */

/* A plane has a word's two quads by turns. */
DECODER void reorder_nibbles(uint8_t *to, const uint8_t *from)
{
    uint32_t words[RUN_VALUES / 8];
    memcpy(words, from, sizeof words);
    for (int i = 0; i < RUN_VALUES / 8; i++) {
        uint32_t word = words[i], moved = (word ^ word >> 8) & 0x0000FF00;
        word ^= moved | moved << 8;
        moved = (word ^ word >> 4) & 0x00F000F0;
        words[i] = word ^ (moved | moved << 4);
    }
    memcpy(to, words, sizeof words);
}

/* `to` starts as a copy of the row `from`. Runs may go in any order, or at once. */
DECODER void reorder_run(weight_format family, const row_layout *layout, uint8_t *to, const uint8_t *from,
                         ptrdiff_t run)
{
    if (family < FORMAT_NVFP4)
        reorder_gguf_run(family, layout, to, from, run);
    else
        reorder_nibbles(to + run * (RUN_VALUES / 2), from + run * (RUN_VALUES / 2));
}
