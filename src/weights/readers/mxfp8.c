/* Reads MXFP8 as block FP8, so that it runs on the FP8 kernels and takes no more memory.
 *
 * MXFP8 scales every 32 E4M3 codes by a power of two. Each 128 x 128 block gets one power of two instead, the
 * least that keeps its largest value in range, and the difference moves into the exponents of the codes. That
 * is exact for every value down to 2^-13 of the block's largest. A smaller value can become subnormal, and is
 * then off by at most 2^-17 of the largest, where MXFP8's own rounding reaches 2^-4 of it. */
#include "weights/readers/readers.h"

#include <stdlib.h>

enum { MX_GROUP = 32, E4M3_SIGN = 0x80, E4M3_NAN = 0x7F, E4M3_MIN_NORMAL = 8 };

/* Up to FP8_BLOCK rows of the slice. */
typedef struct {
    window_bytes codes, exponents;
    int64_t n_rows;
} band;

static float choose_block_scale(const band *b, int64_t left, int64_t right)
{
    uint32_t largest = 0;
    for (int64_t row = 0; row < b->n_rows; row++) {
        const uint8_t *codes = window_row(&b->codes, row);
        for (int64_t first = left; first < right; first += MX_GROUP) {
            uint8_t code = 0;
            for (int64_t k = first; k < first + MX_GROUP; k++)
                code = MAX(code, (uint8_t)(codes[k] & ~E4M3_SIGN));
            float value =
                fp8_to_float(code) * e8m0_to_float(window_row(&b->exponents, row)[first / MX_GROUP]);
            largest = MAX(largest, magnitude_bits(value));
        }
    }
    return fp8_scale_for(largest);
}

static void rescale_group(uint8_t *to, const uint8_t *from, uint8_t exponent, float block_scale)
{
    int step = E4M3_MIN_NORMAL * (exponent - (int)(float_to_bits(block_scale) >> 23));
    for (int k = 0; k < MX_GROUP; k++) {
        int magnitude = from[k] & ~E4M3_SIGN, moved = magnitude + step;
        if (MIN(magnitude, moved) >= E4M3_MIN_NORMAL && MAX(magnitude, moved) < E4M3_NAN)
            to[k] = (uint8_t)(from[k] + step);
        else
            to[k] = fp8_from_float(fp8_to_float(from[k]) * e8m0_to_float(exponent) / block_scale);
    }
}

/* A scale depends on every row of its block, even where the range ends sooner. */
static bool read_band(const stored_matrix *m, int64_t first_row, band *b, error *err)
{
    b->n_rows = MIN(FP8_BLOCK, m->values->shape.sizes[0] - first_row);
    tensor_window codes = {.row_bytes = stored_whole_inputs(m),
                           .first_row = first_row,
                           .n_rows = b->n_rows,
                           .first_byte = m->first_in,
                           .n_bytes = m->n_in};
    tensor_window exponents = codes;
    exponents.row_bytes /= MX_GROUP;
    exponents.first_byte /= MX_GROUP;
    exponents.n_bytes /= MX_GROUP;
    return stored_read_window(m->values, codes, &b->codes, err) &&
           stored_read_window(m->scales, exponents, &b->exponents, err);
}

bool stored_read_mxfp8(const stored_matrix *m, row_range r, uint8_t *rows, float *scales, error *err)
{
    INVARIANT(r.first % FP8_BLOCK == 0 && m->first_in % FP8_BLOCK == 0);
    bool ok = true;
    for (int64_t top = 0; ok && top < r.count; top += FP8_BLOCK) {
        band b = {0};
        ok = read_band(m, r.first + top, &b, err);
        for (int64_t left = 0; ok && left < m->n_in; left += FP8_BLOCK) {
            int64_t right = MIN(left + FP8_BLOCK, m->n_in);
            float scale = choose_block_scale(&b, left, right);
            if (scales)
                *scales++ = scale;
            for (int64_t row = 0; rows && row < MIN(FP8_BLOCK, r.count - top); row++)
                for (int64_t k = left; k < right; k += MX_GROUP)
                    rescale_group(rows + (top + row) * m->n_in + k, window_row(&b.codes, row) + k,
                                  window_row(&b.exponents, row)[k / MX_GROUP], scale);
        }
        free(b.codes.memory);
        free(b.exponents.memory);
    }
    return ok;
}
