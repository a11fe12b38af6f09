#include "weights/stored_matrix.h"

#include "weights/file_order.h"
#include "weights/packing.h"

#include <math.h>
#include <stdlib.h>

void stored_matrix_slice(stored_matrix *m, bool of_columns, int32_t index, int32_t n_parts)
{
    if (of_columns) {
        m->n_in /= n_parts;
        m->first_in = index * m->n_in;
        m->n_other_in = (n_parts - 1) * m->n_in;
    } else {
        m->n_out /= n_parts;
        m->first_row = index * m->n_out;
    }
}

static int32_t whole_inputs(const stored_matrix *m)
{
    return m->n_in + m->n_other_in;
}

/* Whole rows of a tensor. */
typedef struct {
    uint8_t *bytes; /* null without a tensor */
    int64_t row_bytes;
} band;

/* The caller frees the bytes, failure or not. */
static bool read_band(band *b, const stored_tensor *tensor, int64_t row_bytes, int64_t first, int64_t n_rows,
                      error *err)
{
    *b = (band){tensor ? xmalloc((size_t)(n_rows * row_bytes)) : NULL, row_bytes};
    return !tensor || stored_read(tensor, first * row_bytes, (size_t)(n_rows * row_bytes), b->bytes, err);
}

static const uint8_t *in_band(const band *b, const stored_matrix *m, int64_t row)
{
    return b->bytes ? b->bytes + row * b->row_bytes + b->row_bytes * m->first_in / whole_inputs(m) : NULL;
}

/* GGUF's blocks, and formats that have none. */
static bool read_blocks(const stored_matrix *m, row_range r, uint8_t *rows, error *err)
{
    int64_t first = m->rows_before + r.first, whole_bytes = format_stored_bytes(m->format, whole_inputs(m));
    int64_t own_bytes = format_stored_bytes(m->format, m->n_in),
            row_bytes = format_row_bytes(m->format, m->n_in);
    if (m->n_other_in == 0 && own_bytes == row_bytes)
        return stored_read(m->values, first * row_bytes, (size_t)(r.count * row_bytes), rows, err);
    band values;
    bool ok = read_band(&values, m->values, whole_bytes, first, r.count, err);
    for (int64_t i = 0; ok && i < r.count; i++, rows += row_bytes) {
        memcpy(rows, in_band(&values, m, i), (size_t)own_bytes);
        memset(rows + own_bytes, 0, (size_t)(row_bytes - own_bytes));
    }
    free(values.bytes);
    return ok;
}

/* NVFP4 and INT4, whose codes, scales and zero points are tensors of their own. */
static bool read_nibbles(const stored_matrix *m, row_range r, uint8_t *rows, error *err)
{
    bool is_nvfp4 = m->format == FORMAT_NVFP4;
    int64_t n_groups = whole_inputs(m) / (is_nvfp4 ? 16 : format_block_values(m->format)),
            scale_bytes = is_nvfp4 ? 1 : 2;
    int64_t first_word = r.first / 8, n_words = CEIL_DIV(r.first + r.count, 8) - first_word;
    band codes = {0}, scales = {0}, zeros = {0};
    bool ok = read_band(&codes, m->values, whole_inputs(m) / 2, r.first, r.count, err) &&
              read_band(&scales, m->scales, n_groups * scale_bytes, r.first, r.count, err) &&
              read_band(&zeros, m->zeros, 4 * n_groups, first_word, n_words, err);
    row_layout layout = row_layout_of(m->format, m->n_in);
    for (int64_t i = 0; ok && i < r.count; i++, rows += layout.row_bytes) {
        memcpy(rows, in_band(&codes, m, i), (size_t)layout.fine_at);
        memcpy(rows + layout.fine_at, in_band(&scales, m, i), (size_t)(layout.zeros_at - layout.fine_at));
        memset(rows + layout.zeros_at, 0, (size_t)(layout.row_bytes - layout.zeros_at));
        /* A group's zero points are packed eight rows to a word. */
        const uint8_t *words = in_band(&zeros, m, (r.first + i) / 8 - first_word);
        for (int64_t group = 0; words && group < m->n_in / format_block_values(m->format); group++)
            rows[layout.zeros_at + group / 2] |= nibble_of(words, 8 * group + (r.first + i) % 8)
                                                 << group % 2 * 4;
    }
    free(codes.bytes);
    free(scales.bytes);
    free(zeros.bytes);
    return ok;
}

bool stored_matrix_read(const stored_matrix *m, row_range r, void *rows, error *err)
{
    r.first += m->first_row;
    return (m->format >= FORMAT_NVFP4 ? read_nibbles : read_blocks)(m, r, rows, err);
}

static bool read_global_scale(const stored_matrix *m, float *scale, error *err)
{
    if (!stored_read_floats(m->global, 0, 1, scale, err))
        return false;
    float stored = *scale;
    *scale = m->global_divides ? 1 / stored : stored;
    return isfinite(*scale) ||
           fail(err, "%s: tensor %s is %g", m->global->shard->path, m->global->name, stored);
}

bool stored_matrix_read_scales(const stored_matrix *m, row_range r, float *scales, error *err)
{
    if (m->format != FORMAT_FP8_BLOCK)
        return m->format != FORMAT_NVFP4 || read_global_scale(m, scales, err);
    int64_t first = m->first_row + r.first, n_whole = CEIL_DIV(whole_inputs(m), FP8_BLOCK),
            n_own = CEIL_DIV(m->n_in, FP8_BLOCK);
    int64_t n_rows = CEIL_DIV(r.count, FP8_BLOCK);
    INVARIANT(first % FP8_BLOCK == 0 && m->first_in % FP8_BLOCK == 0);
    float *whole = xcalloc((size_t)(n_rows * n_whole), sizeof *whole);
    bool ok =
        stored_read_floats(m->scales, first / FP8_BLOCK * n_whole, (size_t)(n_rows * n_whole), whole, err);
    for (int64_t row = 0; row < n_rows; row++)
        memcpy(scales + row * n_own, whole + row * n_whole + m->first_in / FP8_BLOCK,
               (size_t)n_own * sizeof *scales);
    free(whole);
    return ok;
}

bool stored_matrix_read_floats(const stored_matrix *m, row_range r, float *values, error *err)
{
    int32_t n_skipped = m->format == FORMAT_FP8_BLOCK ? (m->first_row + r.first) % FP8_BLOCK : 0;
    row_range whole = {r.first - n_skipped, n_skipped + r.count};
    void *rows = xcalloc((size_t)whole.count, (size_t)format_row_bytes(m->format, m->n_in));
    float *scales = xcalloc((size_t)format_scale_count(m->format, whole.count, m->n_in) + 1, sizeof *scales);
    bool ok = stored_matrix_read(m, whole, rows, err) && stored_matrix_read_scales(m, whole, scales, err);
    reorder_rows(rows, m->format, whole.count, m->n_in);
    for (int32_t i = 0; ok && i < r.count; i++)
        decode_matrix_row(values + (int64_t)i * m->n_in,
                          &(matrix){m->format, whole.count, m->n_in, rows, scales}, n_skipped + i);
    free(rows);
    free(scales);
    return ok;
}
