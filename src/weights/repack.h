/* Repacks a quantised row from file order into the planes of quantised.h, a run at a time, on the CPU or a
 * GPU. The row keeps its place and its length.
 *
 * In file order, a GGUF row is its blocks, padded with zeros. A row from safetensors has its planes already,
 * but its nibbles are in the order of their values, and its eight-bit codes exceed their values by 128. */
#pragma once

#include "weights/quantised.h"

DEQUANT_INLINE packed_run read_gguf_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
#define READ_CASE(ID, FAMILY, file, ...)                                                                     \
    case FORMAT_##ID:                                                                                        \
        return file##_read_run(FORMAT_##ID, block, run);
    switch (format) {
        FOR_EACH_QUANTISED_ROW(READ_CASE)
    default:
        __builtin_unreachable();
    }
#undef READ_CASE
}

/* The first run of a block writes the scales of all its runs, because they share bytes. */
DEQUANT_INLINE void repack_gguf_run(weight_format format, const row_layout *layout, uint8_t *to,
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

/* In a plane, the nibbles of a word alternate between its two quads. */
DEQUANT_INLINE void repack_nibbles(uint8_t *to, const uint8_t *from)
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

/* The format is the row's own, not its family, and should be a constant. `to` starts as a
 * copy of the row `from`. Runs may be repacked in any order, or in parallel. */
DEQUANT_INLINE void repack_run(weight_format format, const row_layout *layout, uint8_t *to,
                               const uint8_t *from, ptrdiff_t run)
{
    if (format_has_gguf_blocks(format)) {
        repack_gguf_run(format, layout, to, from, run);
    } else if (traits_of(format).code_bits == 4) {
        repack_nibbles(to + run * (RUN_VALUES / 2), from + run * (RUN_VALUES / 2));
    } else {
        for (ptrdiff_t i = run * RUN_VALUES; i < (run + 1) * RUN_VALUES; i++)
            to[i] = from[i] ^ 0x80;
    }
}
