#include "weights/stored_matrix.h"

#include "weights/packing.h"
#include "weights/readers/readers.h"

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

static bool read_whole_rows(const stored_matrix *m, row_range r, uint8_t *rows, error *err)
{
    int64_t row_bytes = format_row_bytes(m->format, m->n_in);
    tensor_window window = {
        .row_bytes = format_stored_bytes(m->format, stored_whole_inputs(m)),
        .first_row = m->rows_before + r.first,
        .n_rows = r.count,
        .first_byte = format_stored_bytes(m->format, m->first_in),
        .n_bytes = format_stored_bytes(m->format, m->n_in),
    };
    if (m->n_other_in == 0 && window.n_bytes == row_bytes)
        return stored_read(m->values, window.first_row * row_bytes, (size_t)(r.count * row_bytes), rows, err);
    window_bytes values;
    bool ok = stored_read_window(m->values, window, &values, err);
    for (int64_t i = 0; ok && i < r.count; i++, rows += row_bytes) {
        memcpy(rows, window_row(&values, i), (size_t)window.n_bytes);
        memset(rows + window.n_bytes, 0, (size_t)(row_bytes - window.n_bytes));
    }
    free(values.memory);
    return ok;
}

/* A row is [channel, frame, pixel], and each frame's tensor has rows of [channel, pixel]. */
static bool read_frames(const stored_matrix *m, row_range r, uint8_t *rows, error *err)
{
    const stored_tensor *frames[] = {m->values, m->second_frame};
    int64_t n_channels = m->values->shape.sizes[1];
    int64_t n_bytes = format_row_bytes(m->format, m->n_in) / n_channels / (int64_t)COUNT_OF(frames);
    for (int64_t i = r.first * n_channels; i < (r.first + r.count) * n_channels; i++)
        for (size_t frame = 0; frame < COUNT_OF(frames); frame++, rows += n_bytes)
            if (!stored_read(frames[frame], i * n_bytes, (size_t)n_bytes, rows, err))
                return false;
    return true;
}

bool stored_matrix_read(const stored_matrix *m, row_range r, void *rows, error *err)
{
    r.first += m->first_row;
    switch (m->arrangement) {
    case ARRANGED_AS_PLANES:
        return stored_read_planes(m, r, rows, err);
    case ARRANGED_AS_GPTQ:
    case ARRANGED_AS_AWQ:
        return stored_read_transposed(m, r, rows, err);
    case ARRANGED_AS_MXFP8:
        return stored_read_mxfp8(m, r, rows, NULL, err);
    case ARRANGED_AS_FRAMES:
        return read_frames(m, r, rows, err);
    default:
        return read_whole_rows(m, r, rows, err);
    }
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
    r.first += m->first_row;
    if (m->arrangement == ARRANGED_AS_MXFP8)
        return stored_read_mxfp8(m, r, NULL, scales, err);
    int64_t first = r.first, n_whole = CEIL_DIV(stored_whole_inputs(m), FP8_BLOCK),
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
    repack_rows(rows, m->format, whole.count, m->n_in);
    for (int32_t i = 0; ok && i < r.count; i++)
        dequantise_matrix_row(values + (int64_t)i * m->n_in,
                              &(matrix){m->format, whole.count, m->n_in, rows, scales}, n_skipped + i);
    free(rows);
    free(scales);
    return ok;
}
