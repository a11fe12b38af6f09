#include "weights/packing.h"

#include "base/error.h"
#include "weights/repack.h"

#include <stdlib.h>

bool integer_format(weight_format *format, integer_scheme scheme)
{
    weight_format family = scheme.bits == 4 ? FORMAT_INT4_G32 : FORMAT_Q8_0;
    int32_t largest_group = 0;
    for (weight_format f = 0; (int)f < N_FORMATS; f++) {
        format_traits t = traits_of(f);
        if (t.family == family && !format_has_gguf_blocks(f) && t.code_bits == scheme.bits &&
            !(t.flags & BF16_SCALE) == scheme.has_f16_scales && (t.zero_bits != 0) == scheme.has_zeros &&
            scheme.group_values % t.block_values == 0 && t.block_values > largest_group) {
            *format = f;
            largest_group = t.block_values;
        }
    }
    return largest_group > 0;
}

static void repack_row(uint8_t *restrict to, const uint8_t *restrict from, weight_format format, int32_t n_in)
{
    row_layout layout = row_layout_of(format, n_in);
    switch (format) {
#define REPACK_CASE(ID, ...)                                                                                 \
    case FORMAT_##ID:                                                                                        \
        for (ptrdiff_t run = 0; run < n_in / RUN_VALUES; run++)                                              \
            repack_run(FORMAT_##ID, &layout, to, from, run);                                                 \
        break;
        FOR_EACH_QUANTISED_ROW(REPACK_CASE)
#undef REPACK_CASE
    default:
        INVARIANT(!"a quantised format");
    }
}

void repack_rows(void *rows, weight_format format, int32_t n_rows, int32_t n_in)
{
    if (!format_is_quantised(format))
        return;
    size_t row_bytes = (size_t)format_row_bytes(format, n_in);
    uint8_t *copy = xmalloc(row_bytes), *row = rows;
    for (int32_t i = 0; i < n_rows; i++, row += row_bytes)
        repack_row(row, memcpy(copy, row, row_bytes), format, n_in);
    free(copy);
}

static float plain_value(const matrix *m, const uint8_t *bytes, int32_t row, int64_t k)
{
    switch (m->format) {
    case FORMAT_F32:
        return float_from_bits(read_bytes(bytes + 4 * k, 4));
    case FORMAT_BF16:
        return bf16_to_float((bf16)read_bytes(bytes + 2 * k, 2));
    case FORMAT_F16:
        return f16_to_float((uint16_t)read_bytes(bytes + 2 * k, 2));
    default:
        return fp8_to_float(bytes[k]) *
               m->scales[(int64_t)(row / FP8_BLOCK) * CEIL_DIV(m->n_in, FP8_BLOCK) + k / FP8_BLOCK];
    }
}

void dequantise_matrix_row(float *to, const matrix *m, int32_t row)
{
    const uint8_t *bytes = (const uint8_t *)m->data + row * format_row_bytes(m->format, m->n_in);
    if (!format_is_quantised(m->format)) {
        for (int32_t k = 0; k < m->n_in; k++)
            to[k] = plain_value(m, bytes, row, k);
        return;
    }
    weight_format family = format_family(m->format);
    row_layout layout = row_layout_of(m->format, m->n_in);
    for (int32_t run = 0; run < m->n_in / RUN_VALUES; run++) {
        packed_run packed = load_run(family, &layout, bytes, run);
        dequantised_run values = dequantise_run(family, &layout, &packed, code_book(family));
        for (int half = 0; family == FORMAT_NVFP4 && half < 2; half++)
            values.scales[half] *= m->scales[0];
        for (int i = 0; i < RUN_VALUES; i++)
            *to++ = run_value(&values, i);
    }
}
