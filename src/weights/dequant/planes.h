/* Where the planes of a quantised row are, and how one run is loaded from them. weights/quantised.h describes
 * the layout. */
#pragma once

#include "weights/formats.h"

enum { RUN_QUADS = RUN_VALUES / 4, HALF_RUN = RUN_VALUES / 2 };

typedef struct {
    int32_t high_at, fine_at, coarse_at, zeros_at; /* in bytes; the codes are at 0 */
    int32_t row_bytes;
    /* The rest tells the members of a family apart. */
    int32_t block_shift; /* run >> block_shift is the run's block */
    bool has_zeros, has_bf16_scales;
    bool lacks_high_bits; /* Q4_1, which runs as Q5_1 with every fifth bit clear */
} row_layout;

HOST_DEVICE row_layout row_layout_of(weight_format format, int32_t n_in)
{
    format_traits t = traits_of(format);
    row_layout layout;
    layout.high_at = n_in / 8 * t.code_bits;
    layout.fine_at = layout.high_at + n_in / 8 * t.high_bits;
    layout.coarse_at = layout.fine_at + n_in / RUN_VALUES * t.fine_bits / 8;
    layout.zeros_at = layout.coarse_at + n_in / t.block_values * t.coarse_bits / 8;
    layout.row_bytes = (int32_t)format_row_bytes(format, n_in);
    layout.block_shift = (t.block_values > 32) + (t.block_values > 64) + (t.block_values > 128);
    layout.has_zeros = t.zero_bits != 0;
    layout.has_bf16_scales = (t.flags & BF16_SCALE) != 0;
    layout.lacks_high_bits = format == FORMAT_Q4_1;
    return layout;
}

/* The bits that one run has in each plane. */
typedef struct {
    uint32_t codes[8], high[2];
    uint32_t fine; /* INT4 has its zero point here */
    uint32_t coarse;
} packed_run;

/* One aligned load of 2, 4, 8 or 16 bytes, or two of 16. */
DEQUANT_INLINE void load_aligned(void *to, const uint8_t *from, int n_bytes)
{
#if defined(__CUDACC__) || defined(__HIP__)
    struct alignas(8) two_words {
        uint32_t words[2];
    };
    struct alignas(16) four_words {
        uint32_t words[4];
    };
    if (n_bytes >= 16) {
        FULLY_UNROLLED
        for (int i = 0; i < n_bytes / 16; i++) {
            four_words loaded = reinterpret_cast<const four_words *>(from)[i];
            memcpy(static_cast<uint32_t *>(to) + 4 * i, &loaded, 16);
        }
    } else if (n_bytes == 8) {
        two_words loaded = *reinterpret_cast<const two_words *>(from);
        memcpy(to, &loaded, 8);
    } else if (n_bytes) {
        *static_cast<uint32_t *>(to) = n_bytes == 4 ? *reinterpret_cast<const uint32_t *>(from)
                                                    : *reinterpret_cast<const uint16_t *>(from);
    }
#else
    memcpy(to, from, (size_t)n_bytes);
#endif
}

/* Field `index` of a plane whose fields have `n_bits` each, lowest bits first. Where a field can straddle a
 * byte, up to two bytes past the plane are read: the coarse scales always follow such a plane. */
DEQUANT_INLINE uint32_t load_field(const uint8_t *plane, int32_t index, int n_bits)
{
    uint32_t field = 0, at = (uint32_t)(index * n_bits);
    if (n_bits % 16 == 0) {
        load_aligned(&field, plane + at / 8, n_bits / 8);
        return field;
    }
    field = plane[at / 8];
    if (8 % n_bits)
        field |= (uint32_t)plane[at / 8 + 1] << 8;
    if (n_bits > 16)
        field |= (uint32_t)plane[at / 8 + 2] << 16 | (uint32_t)plane[at / 8 + 3] << 24;
    return field >> at % 8 & ((1U << n_bits) - 1);
}

/* Only loads, so a kernel can have several runs in flight. It finds every plane through `layout`. */
DEQUANT_INLINE packed_run load_run(weight_format family, const row_layout *layout, const void *row,
                                   int32_t run)
{
    format_traits t = traits_of(family);
    const uint8_t *bytes = (const uint8_t *)row;
    bool has_any_group_size = family == FORMAT_INT4_G32 || family == FORMAT_Q8_0;
    int32_t block = has_any_group_size ? run >> layout->block_shift : t.block_values == 256 ? run >> 3 : run;
    packed_run packed = {{0}, {0}, 0, 0};
    load_aligned(packed.codes, bytes + (ptrdiff_t)run * 4 * t.code_bits, 4 * t.code_bits);
    if (family != FORMAT_Q5_1 || !layout->lacks_high_bits)
        load_aligned(packed.high, bytes + layout->high_at + (ptrdiff_t)run * 4 * t.high_bits,
                     4 * t.high_bits);
    packed.coarse = load_field(bytes + layout->coarse_at, block, t.coarse_bits);
    if (family == FORMAT_INT4_G32)
        packed.fine = layout->has_zeros ? load_field(bytes + layout->zeros_at, block, 4) : 8;
    else
        packed.fine = load_field(bytes + layout->fine_at, run, t.fine_bits);
    return packed;
}
