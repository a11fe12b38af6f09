/* Whole rows are read even where only some of their columns are wanted: a row is within a page or two of the
 * file, and one long read costs less than many short ones. */
#include "weights/stored_matrix.h"

#include "weights/packing.h"

#include <math.h>
#include <stdlib.h>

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

static const uint8_t *in_band(const band *b, int64_t row, int64_t byte)
{
    return b->bytes ? b->bytes + row * b->row_bytes + byte : NULL;
}

/* GGUF's blocks, and formats that have none. */
static bool read_blocks(const stored_matrix *m, rectangle r, uint8_t *rows, error *err)
{
    int64_t first = m->rows_before + r.first_out, row_bytes = format_stored_bytes(m->format, m->n_in);
    if (!format_is_quantised(m->format) && r.n_in == m->n_in)
        return stored_read(m->values, first * row_bytes, (size_t)(r.n_out * row_bytes), rows, err);
    band values;
    bool ok = read_band(&values, m->values, row_bytes, first, r.n_out, err);
    for (int64_t i = 0; ok && i < r.n_out; i++)
        pack_gguf_row(rows + i * format_row_bytes(m->format, r.n_in), m->format,
                      in_band(&values, i, format_stored_bytes(m->format, r.first_in)), r.n_in);
    free(values.bytes);
    return ok;
}

/* NVFP4 and INT4, whose codes, scales and zero points are tensors of their own. */
static bool read_nibbles(const stored_matrix *m, rectangle r, uint8_t *rows, error *err)
{
    bool is_nvfp4 = m->format == FORMAT_NVFP4;
    int64_t group = is_nvfp4 ? 16 : format_block_values(m->format), scale_bytes = is_nvfp4 ? 1 : 2;
    int64_t n_groups = m->n_in / group, first_group = r.first_in / group;
    int64_t first_word = r.first_out / 8, n_words = CEIL_DIV(r.first_out + r.n_out, 8) - first_word;
    band codes = {0}, scales = {0}, zeros = {0};
    bool ok = read_band(&codes, m->values, m->n_in / 2, r.first_out, r.n_out, err) &&
              read_band(&scales, m->scales, n_groups * scale_bytes, r.first_out, r.n_out, err) &&
              read_band(&zeros, m->zeros, 4 * n_groups, first_word, n_words, err);
    for (int64_t i = 0; ok && i < r.n_out; i++) {
        uint8_t *to = rows + i * format_row_bytes(m->format, r.n_in);
        const uint8_t *own_codes = in_band(&codes, i, r.first_in / 2);
        const uint8_t *own_scales = in_band(&scales, i, first_group * scale_bytes);
        if (is_nvfp4)
            pack_nvfp4_row(to, own_codes, own_scales, r.n_in);
        else
            pack_int4_row(to, m->format, own_codes, own_scales,
                          in_band(&zeros, (r.first_out + i) / 8 - first_word, 4 * first_group),
                          r.first_out + i, r.n_in);
    }
    free(codes.bytes);
    free(scales.bytes);
    free(zeros.bytes);
    return ok;
}

bool stored_matrix_read(const stored_matrix *m, rectangle r, void *rows, error *err)
{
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

bool stored_matrix_read_scales(const stored_matrix *m, rectangle r, float *scales, error *err)
{
    if (m->format != FORMAT_FP8_BLOCK)
        return m->format != FORMAT_NVFP4 || read_global_scale(m, scales, err);
    INVARIANT(r.first_out % FP8_BLOCK == 0 && r.first_in % FP8_BLOCK == 0);
    int64_t n_stored = CEIL_DIV(m->n_in, FP8_BLOCK), n_kept = CEIL_DIV(r.n_in, FP8_BLOCK);
    int64_t n_bands = CEIL_DIV(r.n_out, FP8_BLOCK);
    float *stored = xcalloc((size_t)(n_bands * n_stored), sizeof *stored);
    bool ok = stored_read_floats(m->scales, r.first_out / FP8_BLOCK * n_stored, (size_t)(n_bands * n_stored),
                                 stored, err);
    for (int64_t i = 0; i < n_bands; i++)
        memcpy(scales + i * n_kept, stored + i * n_stored + r.first_in / FP8_BLOCK,
               (size_t)n_kept * sizeof *scales);
    free(stored);
    return ok;
}

bool stored_matrix_read_floats(const stored_matrix *m, rectangle r, float *values, error *err)
{
    int32_t n_skipped = m->format == FORMAT_FP8_BLOCK ? r.first_out % FP8_BLOCK : 0;
    rectangle whole = {r.first_out - n_skipped, n_skipped + r.n_out, 0, m->n_in};
    void *rows = xcalloc((size_t)whole.n_out, (size_t)format_row_bytes(m->format, m->n_in));
    float *scales = xcalloc((size_t)format_scale_count(m->format, whole.n_out, m->n_in) + 1, sizeof *scales);
    float *row = xcalloc((size_t)m->n_in, sizeof *row);
    bool ok = stored_matrix_read(m, whole, rows, err) && stored_matrix_read_scales(m, whole, scales, err);
    for (int32_t i = 0; ok && i < r.n_out; i++) {
        decode_matrix_row(row, &(matrix){m->format, whole.n_out, m->n_in, rows, scales}, n_skipped + i);
        memcpy(values + (int64_t)i * r.n_in, row + r.first_in, (size_t)r.n_in * sizeof *row);
    }
    free(rows);
    free(scales);
    free(row);
    return ok;
}
