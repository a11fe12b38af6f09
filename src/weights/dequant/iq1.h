/* GGUF's IQ1_S and IQ1_M. An 11-bit code picks eight values of -1, 0 or 1 from a grid, and 1/8 is then added
 * to them or subtracted. The signed bytes are eight times the result: 8 * grid value + 1, or - 1.
 *
 * The plane of codes has the low eight bits of a run's four codes. The fine bits are, from the lowest:
 *     IQ1_S  the three high bits of each code, a three-bit scale, and one sign for the whole run's 1/8
 *     IQ1_M  for each code its three high bits and the sign of its 1/8, then a three-bit scale for each half
 */
#pragma once

#include "weights/dequant/bits.h"

enum { IQ1_GRID_ENTRIES = 2048 };

/* An entry has two bits for each value: those of value i at bit 4 * i, and of value 4 + i at bit 4 * i + 2.
 */
HOST_DEVICE const uint16_t *iq1_grid(void)
{
    static const uint16_t grid[IQ1_GRID_ENTRIES] = {
#include "weights/dequant/iq1_grid.inc"
    };
    return grid;
}

/* The grid entry that an octet uses. */
DEQUANT_INLINE uint32_t iq1_entry(weight_format family, const packed_run *p, int octet)
{
    return byte_of(p->codes, octet) | (p->fine >> (family == FORMAT_IQ1_S ? 3 : 4) * octet & 7) << 8;
}

/* 1 if the octet's 1/8 is subtracted, and 0 if it is added. */
DEQUANT_INLINE uint32_t iq1_is_lowered(weight_format family, const packed_run *p, int octet)
{
    return p->fine >> (family == FORMAT_IQ1_S ? 15 : 4 * octet + 3) & 1;
}

DEQUANT_INLINE void iq1_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                              const uint32_t *book)
{
    (void)book;
    const uint64_t levels = 0x0007FFF7000901F9U; /* -7, 1 and 9, and from byte 4 on -9, -1 and 7 */
    uint32_t entry = iq1_grid()[iq1_entry(family, p, octet)];
    uint32_t lowered = iq1_is_lowered(family, p, octet) * 0x4444;
    quads[0] = pick_bytes(levels, (entry & 0x3333) | lowered);
    quads[1] = pick_bytes(levels, (entry >> 2 & 0x3333) | lowered);
}

DEQUANT_INLINE half_scaling iq1_scaling(weight_format family, const row_layout *layout, const packed_run *p,
                                        int half)
{
    (void)layout;
    uint32_t step = p->fine >> (family == FORMAT_IQ1_S ? 12 : 16 + 3 * half) & 7;
    return scale_alone(block_scale(p) * 0.125F * (float)(2 * step + 1));
}

DEQUANT_INLINE packed_run iq1_read_run(weight_format format, const uint8_t *block, ptrdiff_t run)
{
    packed_run p = start_run(format, block);
    if (format == FORMAT_IQ1_S) {
        p.codes[0] = read_bytes(block + 2 + 4 * run, 4);
        p.fine = read_bytes(block + 34 + 2 * run, 2);
        return p;
    }
    /* IQ1_M ends in four 16-bit words. Each has the scales of two runs, and a nibble of the F16 factor. */
    const uint8_t *words = block + 48;
    p.codes[0] = read_bytes(block + 4 * run, 4);
    p.fine = read_bytes(block + 32 + 2 * run, 2) | (read_bytes(words + run / 2 * 2, 2) >> run % 2 * 6 & 63)
                                                       << 16;
    p.coarse = 0;
    FULLY_UNROLLED
    for (int i = 0; i < 4; i++)
        p.coarse |= nibble_of(words, 4 * i + 3) << 4 * i;
    return p;
}
