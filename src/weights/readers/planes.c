/* Reads matrices whose codes, scales and zero points are row-major tensors of their own: NVFP4, MXFP4, the
 * integers of compressed-tensors, and W4AFP8. */
#include "weights/dequant/bits.h"
#include "weights/readers/readers.h"

#include <stdlib.h>

/* The values that share a scale in memory. */
static int32_t own_group_values(const stored_matrix *m)
{
    return m->format == FORMAT_NVFP4 ? HALF_RUN : format_block_values(m->format);
}

/* The stored group that holds one of the slice's groups. */
static int64_t stored_group(const stored_matrix *m, int64_t group)
{
    return (m->first_in + group * own_group_values(m)) / m->group_values;
}

static int64_t scale_bytes(const stored_matrix *m)
{
    return m->scales->n_bytes / m->scales->shape.sizes[0] / (stored_whole_inputs(m) / m->group_values);
}

static void copy_codes(const stored_matrix *m, uint8_t *to, const uint8_t *from, size_t n_bytes)
{
    uint8_t sign_bits = !m->has_signed_codes ? 0 : traits_of(m->format).code_bits == 4 ? 0x88 : 0x80;
    for (size_t i = 0; i < n_bytes; i++)
        to[i] = from[i] ^ sign_bits;
}

static void copy_scales(const stored_matrix *m, uint8_t *to, const uint8_t *from)
{
    int64_t n_groups = m->n_in / own_group_values(m), n_bytes = scale_bytes(m);
    if (m->group_values == own_group_values(m) && m->scales->type != STORED_F32) {
        memcpy(to, from + stored_group(m, 0) * n_bytes, (size_t)(n_groups * n_bytes));
        return;
    }
    for (int64_t group = 0; group < n_groups; group++) {
        uint32_t bits = read_bytes(from + stored_group(m, group) * n_bytes, (size_t)n_bytes);
        /* SGLang too rounds W4AFP8's F32 scales to BF16. */
        uint16_t scale =
            m->scales->type == STORED_F32 ? bf16_from_float(float_from_bits(bits)) : (uint16_t)bits;
        memcpy(to + group * (int64_t)sizeof scale, &scale, sizeof scale);
    }
}

/* A stored word has the zero points of one group in eight rows. */
static void copy_zeros(const stored_matrix *m, uint8_t *to, const uint8_t *words, int64_t row)
{
    for (int64_t group = 0; group < m->n_in / own_group_values(m); group++)
        to[group / 2] |= nibble_of(words, 8 * stored_group(m, group) + row % 8) << group % 2 * 4;
}

static tensor_window whole_rows(int64_t row_bytes, int64_t first_row, int64_t n_rows)
{
    return (tensor_window){
        .row_bytes = row_bytes, .first_row = first_row, .n_rows = n_rows, .n_bytes = row_bytes};
}

bool stored_read_planes(const stored_matrix *m, row_range r, uint8_t *rows, error *err)
{
    row_layout layout = row_layout_of(m->format, m->n_in);
    int64_t code_bits = traits_of(m->format).code_bits, n_groups = stored_whole_inputs(m) / m->group_values;
    int64_t first_word = r.first / 8, n_words = CEIL_DIV(r.first + r.count, 8) - first_word;
    tensor_window of_codes = whole_rows(stored_whole_inputs(m) * code_bits / 8, r.first, r.count);
    of_codes.first_byte = m->first_in * code_bits / 8;
    of_codes.n_bytes = layout.fine_at;

    window_bytes codes = {0}, scales = {0}, zeros = {0};
    bool ok = stored_read_window(m->values, of_codes, &codes, err) &&
              stored_read_window(m->scales, whole_rows(n_groups * scale_bytes(m), r.first, r.count), &scales,
                                 err) &&
              stored_read_window(m->zeros, whole_rows(4 * n_groups, first_word, n_words), &zeros, err);
    for (int64_t i = 0; ok && i < r.count; i++, rows += layout.row_bytes) {
        copy_codes(m, rows, window_row(&codes, i), (size_t)layout.fine_at);
        copy_scales(m, rows + layout.fine_at, window_row(&scales, i));
        memset(rows + layout.zeros_at, 0, (size_t)(layout.row_bytes - layout.zeros_at));
        if (zeros.first)
            copy_zeros(m, rows + layout.zeros_at, window_row(&zeros, (r.first + i) / 8 - first_word),
                       r.first + i);
    }
    free(codes.memory);
    free(scales.memory);
    free(zeros.memory);
    return ok;
}
