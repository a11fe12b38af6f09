#include "model/loader/load_chunks.h"

#include <math.h>
#include <stdlib.h>

enum { CHUNK_BYTES = 2 << 20 };

/* ---- Dividing tensors into chunks ---- */

static void add_chunk(load_chunk_list *chunks, load_chunk chunk)
{
    if (chunks->count == chunks->capacity) {
        chunks->capacity = 2 * chunks->capacity + 64;
        chunks->items = xrealloc(chunks->items, chunks->capacity, sizeof chunk);
    }
    chunks->items[chunks->count++] = chunk;
}

/* In safetensors, kv_b_proj has each head's key rows followed by its value rows, so it is split one head at a
 * time. GGUF stores the two halves as separate tensors. */
static bool is_half_of_heads(const model_tensor *t)
{
    return (t->keeping == KEEP_K_UP || t->keeping == KEEP_V_UP) && !t->stored->values->shard->metadata;
}

static int32_t head_rows(const model_tensor *t, const mla_config *mla)
{
    return t->keeping == KEEP_K_UP ? mla->kv_rank : mla->v_dim;
}

void load_chunks_add_tensor(load_chunk_list *chunks, const model_tensor *t, const mla_config *mla)
{
    const stored_matrix *stored = t->stored;
    size_t row_bytes = (size_t)format_row_bytes(t->format, t->n_in);
    load_chunk_kind kind = is_half_of_heads(t) ? LOAD_KV_B_HEAD : LOAD_ROWS;
    int32_t stride = kind == LOAD_KV_B_HEAD ? head_rows(t, mla)
                                            : ROUND_UP((int32_t)(CHUNK_BYTES / row_bytes) + 1, FP8_BLOCK);
    for (int32_t part = 0; part < t->n_parts; part++)
        for (int32_t first = 0; first < t->n_out; first += stride) {
            int32_t n_rows = MIN(stride, t->n_out - first);
            size_t at = t->data_at + (size_t)part * tensor_part_bytes(t) + (size_t)first * row_bytes;
            add_chunk(chunks,
                      (load_chunk){kind, t, stored + part, first, n_rows, at, (size_t)n_rows * row_bytes});
        }

    /* Stored scales are read at once. Those of a conversion to FP8 cost as much as its rows, so they are
     * divided. */
    stride = t->format == stored->format ? t->n_out : stride;
    size_t at = t->scales_at;
    for (int32_t part = 0; tensor_part_scales(t) > 0 && part < t->n_parts; part++)
        for (int32_t first = 0; first < t->n_out; first += stride) {
            int32_t n_rows = MIN(stride, t->n_out - first);
            size_t n_bytes = (size_t)format_scale_count(t->format, n_rows, t->n_in) * sizeof(float);
            add_chunk(chunks, (load_chunk){LOAD_SCALES, t, stored + part, first, n_rows, at, n_bytes});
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

/* Quantises as the official releases do: a block's largest magnitude becomes 448. Either output may be null.
 */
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

/* llama.cpp's ssm_a is -exp(A_log). ds4 stores A_log itself, under another name. */
static bool restore_logs(const load_chunk *chunk, float *values, error *err)
{
    const stored_tensor *stored = chunk->stored->values;
    if (!strstr(stored->name, ".ssm_a"))
        return true;
    for (int32_t i = 0; i < chunk->n_rows; i++) {
        if (!(values[i] < 0))
            return fail(err, "tensor %s holds %g, but must hold -exp(A_log)", stored->name, values[i]);
        values[i] = logf(-values[i]);
    }
    return true;
}

static bool convert(const load_chunk *chunk, row_range r, void *out, error *err)
{
    size_t count = (size_t)r.count * (size_t)chunk->stored->n_in;
    float *values = xcalloc(count, sizeof *values);
    bool ok = stored_matrix_read_floats(chunk->stored, r, values, err) && restore_logs(chunk, values, err);
    if (chunk->tensor->format == FORMAT_FP8_BLOCK)
        quantise_to_fp8(chunk->kind == LOAD_ROWS ? out : NULL, chunk->kind == LOAD_SCALES ? out : NULL,
                        values, r.count, chunk->stored->n_in);
    else
        narrow(out, chunk->tensor->format, values, count);
    free(values);
    return ok;
}

static bool read_head(const load_chunk *chunk, const mla_config *mla, void *out, error *err)
{
    bool is_keys = chunk->tensor->keeping == KEEP_K_UP;
    int32_t head = chunk->first_row / chunk->n_rows;
    row_range r = {head * (mla->nope_dim + mla->v_dim) + (is_keys ? 0 : mla->nope_dim),
                   is_keys ? mla->nope_dim : mla->v_dim};
    if (!is_keys)
        return convert(chunk, r, out, err);
    size_t n_rows = (size_t)r.count, n_in = (size_t)chunk->stored->n_in;
    float *rows = xcalloc(2 * n_rows * n_in, sizeof *rows), *transposed = rows + n_rows * n_in;
    bool ok = stored_matrix_read_floats(chunk->stored, r, rows, err);
    for (size_t i = 0; i < n_rows * n_in; i++)
        transposed[i] = rows[i % n_rows * n_in + i / n_rows];
    narrow(out, chunk->tensor->format, transposed, n_rows * n_in);
    free(rows);
    return ok;
}

static bool read_padded(const load_chunk *chunk, row_range r, uint8_t *out, error *err)
{
    size_t stride = (size_t)format_row_bytes(chunk->tensor->format, chunk->tensor->n_in);
    size_t row_bytes = (size_t)format_row_bytes(chunk->tensor->format, chunk->stored->n_in);
    if (!convert(chunk, r, out, err))
        return false;
    for (size_t row = (size_t)r.count; row-- > 0;) {
        memmove(out + row * stride, out + row * row_bytes, row_bytes);
        memset(out + row * stride + row_bytes, 0, stride - row_bytes);
    }
    return true;
}

bool load_chunk_needs_repacking(const load_chunk *chunk)
{
    return chunk->kind == LOAD_ROWS && format_is_quantised(chunk->tensor->format);
}

bool load_chunk_read(const load_chunk *chunk, const mla_config *mla, void *out, error *err)
{
    const model_tensor *t = chunk->tensor;
    row_range r = {chunk->first_row, chunk->n_rows};
    if (chunk->kind == LOAD_KV_B_HEAD)
        return read_head(chunk, mla, out, err);
    if (t->keeping == KEEP_PADDED)
        return read_padded(chunk, r, out, err);
    if (t->format != chunk->stored->format || t->keeping == KEEP_FLOATS)
        return convert(chunk, r, out, err);
    return chunk->kind == LOAD_ROWS ? stored_matrix_read(chunk->stored, r, out, err)
                                    : stored_matrix_read_scales(chunk->stored, r, out, err);
}
