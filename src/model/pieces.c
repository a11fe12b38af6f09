#include "model/pieces.h"

#include <math.h>
#include <stdlib.h>

enum { PIECE_BYTES = 2 << 20 };

/* ---- Cutting ---- */

static void add_piece(piece_list *pieces, piece p)
{
    if (pieces->count == pieces->capacity) {
        pieces->capacity = 2 * pieces->capacity + 64;
        pieces->items = xrealloc(pieces->items, pieces->capacity, sizeof p);
    }
    pieces->items[pieces->count++] = p;
}

/* kv_b_proj has each head's rows of keys and then of values, where GGUF has both halves ready. */
static bool is_half_of_heads(const model_tensor *t)
{
    return (t->keeping == KEEP_K_UP || t->keeping == KEEP_V_UP) && !t->stored->values->shard->metadata;
}

static int32_t head_rows(const model_tensor *t, const mla_config *mla)
{
    return t->keeping == KEEP_K_UP ? mla->kv_rank : mla->v_dim;
}

void cut_tensor(piece_list *pieces, const model_tensor *t, const mla_config *mla)
{
    const stored_matrix *stored = t->stored;
    size_t row_bytes = (size_t)format_row_bytes(t->format, t->n_in);
    piece_kind kind = is_half_of_heads(t) ? PIECE_HEAD : PIECE_ROWS;
    int32_t stride =
        kind == PIECE_HEAD ? head_rows(t, mla) : ROUND_UP((int32_t)(PIECE_BYTES / row_bytes) + 1, FP8_BLOCK);
    for (int32_t part = 0; part < t->n_parts; part++)
        for (int32_t first = 0; first < t->n_out; first += stride) {
            int32_t n_rows = MIN(stride, t->n_out - first);
            size_t at = t->data_at + (size_t)part * tensor_part_bytes(t) + (size_t)first * row_bytes;
            add_piece(pieces, (piece){kind, t, stored + part, first, n_rows, at, (size_t)n_rows * row_bytes});
        }

    /* Scales that must be worked out take as long as their rows. */
    stride = t->format == stored->format ? t->n_out : stride;
    size_t at = t->scales_at;
    for (int32_t part = 0; tensor_part_scales(t) > 0 && part < t->n_parts; part++)
        for (int32_t first = 0; first < t->n_out; first += stride) {
            int32_t n_rows = MIN(stride, t->n_out - first);
            size_t n_bytes = (size_t)format_scale_count(t->format, n_rows, t->n_in) * sizeof(float);
            add_piece(pieces, (piece){PIECE_SCALES, t, stored + part, first, n_rows, at, n_bytes});
            at += n_bytes;
        }
}

/* ---- Converting ---- */

static void narrow(void *out, weight_format format, const float *values, size_t count)
{
    if (format == FORMAT_F32)
        memcpy(out, values, count * sizeof *values);
    for (size_t i = 0; format == FORMAT_BF16 && i < count; i++)
        ((bf16 *)out)[i] = bf16_from_float(values[i]);
}

/* As the official releases were made: a block's greatest magnitude becomes 448. Either output may be null. */
static void quantise_to_fp8(uint8_t *codes, float *scales, const float *values, int64_t n_rows, int64_t n_in)
{
    for (int64_t top = 0; top < n_rows; top += FP8_BLOCK)
        for (int64_t left = 0; left < n_in; left += FP8_BLOCK) {
            int64_t bottom = MIN(top + FP8_BLOCK, n_rows), right = MIN(left + FP8_BLOCK, n_in);
            uint32_t greatest = float_to_bits(0x1p-100F);
            for (int64_t row = top; row < bottom; row++)
                for (int64_t i = row * n_in + left; i < row * n_in + right; i++)
                    greatest = MAX(greatest, magnitude_bits(values[i]));
            float scale = float_from_bits(greatest) / FP8_MAX;
            if (scales)
                *scales++ = scale;
            for (int64_t row = top; codes && row < bottom; row++)
                for (int64_t i = row * n_in + left; i < row * n_in + right; i++)
                    codes[i] = fp8_from_float(values[i] / scale);
        }
}

/* GGUF has -exp(A_log). */
static bool restore_logs(const piece *p, float *values, error *err)
{
    const stored_tensor *stored = p->stored->values;
    if (!stored->shard->metadata || strcmp(p->tensor->name, "self_attn.A_log") != 0)
        return true;
    for (int32_t i = 0; i < p->n_rows; i++) {
        if (!(values[i] < 0))
            return fail(err, "tensor %s holds %g, but must hold -exp(A_log)", stored->name, values[i]);
        values[i] = logf(-values[i]);
    }
    return true;
}

static bool convert(const piece *p, row_range r, void *out, error *err)
{
    size_t count = (size_t)r.count * (size_t)p->stored->n_in;
    float *values = xcalloc(count, sizeof *values);
    bool ok = stored_matrix_read_floats(p->stored, r, values, err) && restore_logs(p, values, err);
    if (p->tensor->format == FORMAT_FP8_BLOCK)
        quantise_to_fp8(p->kind == PIECE_ROWS ? out : NULL, p->kind == PIECE_SCALES ? out : NULL, values,
                        r.count, p->stored->n_in);
    else
        narrow(out, p->tensor->format, values, count);
    free(values);
    return ok;
}

static bool read_head(const piece *p, const mla_config *mla, void *out, error *err)
{
    bool is_keys = p->tensor->keeping == KEEP_K_UP;
    int32_t head = p->first_row / p->n_rows;
    row_range r = {head * (mla->nope_dim + mla->v_dim) + (is_keys ? 0 : mla->nope_dim),
                   is_keys ? mla->nope_dim : mla->v_dim};
    if (!is_keys)
        return convert(p, r, out, err);
    size_t n_rows = (size_t)r.count, n_in = (size_t)p->stored->n_in;
    float *rows = xcalloc(2 * n_rows * n_in, sizeof *rows), *transposed = rows + n_rows * n_in;
    bool ok = stored_matrix_read_floats(p->stored, r, rows, err);
    for (size_t i = 0; i < n_rows * n_in; i++)
        transposed[i] = rows[i % n_rows * n_in + i / n_rows];
    narrow(out, p->tensor->format, transposed, n_rows * n_in);
    free(rows);
    return ok;
}

static bool read_padded(const piece *p, row_range r, uint8_t *out, error *err)
{
    size_t stride = (size_t)format_row_bytes(p->tensor->format, p->tensor->n_in);
    size_t row_bytes = (size_t)format_row_bytes(p->tensor->format, p->stored->n_in);
    if (!convert(p, r, out, err))
        return false;
    for (size_t row = (size_t)r.count; row-- > 0;) {
        memmove(out + row * stride, out + row * row_bytes, row_bytes);
        memset(out + row * stride + row_bytes, 0, stride - row_bytes);
    }
    return true;
}

bool piece_needs_reordering(const piece *p)
{
    return p->kind == PIECE_ROWS && format_is_quantised(p->tensor->format);
}

bool read_piece(const piece *p, const mla_config *mla, void *out, error *err)
{
    const model_tensor *t = p->tensor;
    row_range r = {p->first_row, p->n_rows};
    if (p->kind == PIECE_HEAD)
        return read_head(p, mla, out, err);
    if (t->keeping == KEEP_PADDED)
        return read_padded(p, r, out, err);
    if (t->format != p->stored->format || t->keeping == KEEP_FLOATS)
        return convert(p, r, out, err);
    return p->kind == PIECE_ROWS ? stored_matrix_read(p->stored, r, out, err)
                                 : stored_matrix_read_scales(p->stored, r, out, err);
}
