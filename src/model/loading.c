/* Loading cuts the weights' allocation into pieces, which threads read side by side. A run of pieces makes
 * a window. On a GPU one window is read into pinned memory while the one before it uploads; on the CPU,
 * windows are read in place. */
#include "model/loading.h"

#include "base/log.h"

#include <stdlib.h>

enum { PIECE_BYTES = 2 << 20, WINDOW_BYTES = 128 << 20, SECONDS_BETWEEN_REPORTS = 15 };

typedef enum { PIECE_AS_STORED, PIECE_FLOATS, PIECE_HEAD } piece_kind;

typedef struct {
    piece_kind kind;
    const model_tensor *tensor;
    const stored_tensor *stored;
    size_t first;       /* the piece's first byte of its part on the device; for a head, its number */
    size_t at, n_bytes; /* in the allocation */
} piece;

typedef struct {
    piece *items; /* in rising order of `at` */
    size_t count, capacity;
} piece_list;

/* ---- Cutting ---- */

static void add_piece(piece_list *pieces, piece p)
{
    if (pieces->count == pieces->capacity) {
        pieces->capacity = 2 * pieces->capacity + 64;
        pieces->items = xrealloc(pieces->items, pieces->capacity, sizeof p);
    }
    pieces->items[pieces->count++] = p;
}

static void cut_part(piece_list *pieces, piece_kind kind, const model_tensor *t, const stored_tensor *stored,
                     size_t at, size_t n_bytes)
{
    for (size_t first = 0; first < n_bytes; first += PIECE_BYTES)
        add_piece(pieces, (piece){kind, t, stored, first, at + first, MIN(PIECE_BYTES, n_bytes - first)});
}

static void cut_tensor(piece_list *pieces, const model_tensor *t, const mla_config *mla)
{
    size_t part_bytes = tensor_part_bytes(t), scale_bytes = tensor_part_scales(t) * sizeof(float);
    if (t->keeping == KEEP_K_UP || t->keeping == KEEP_V_UP) {
        size_t head_bytes = part_bytes / (size_t)mla->n_heads;
        for (size_t head = 0; head < (size_t)mla->n_heads; head++)
            add_piece(pieces, (piece){PIECE_HEAD, t, NULL, head, t->data_at + head * head_bytes, head_bytes});
        return;
    }
    piece_kind kind = t->format == FORMAT_F32 ? PIECE_FLOATS : PIECE_AS_STORED;
    for (size_t i = 0; i < (size_t)t->n_parts; i++)
        cut_part(pieces, kind, t, t->stored[i].values, t->data_at + i * part_bytes, part_bytes);
    for (size_t i = 0; i < (size_t)t->n_parts; i++)
        cut_part(pieces, PIECE_FLOATS, t, t->stored[i].scales, t->scales_at + i * scale_bytes, scale_bytes);
}

/* ---- Reading ---- */

/* Rows of a matrix in any format, as F32. They need not start on a block of scales. */
static bool read_rows(const stored_part *part, size_t first_row, size_t n_rows, size_t n_in, float *out,
                      error *err)
{
    if (!part->scales)
        return stored_read_floats(part->values, (int64_t)(first_row * n_in), n_rows * n_in, out, err);
    size_t row_scales = CEIL_DIV(n_in, FP8_BLOCK), first_block = first_row / FP8_BLOCK;
    size_t n_scales = (CEIL_DIV(first_row + n_rows, FP8_BLOCK) - first_block) * row_scales;
    uint8_t *codes = xcalloc(n_rows, n_in);
    float *scales = xcalloc(n_scales, sizeof *scales);
    bool ok = stored_read(part->values, (int64_t)(first_row * n_in), n_rows * n_in, codes, err) &&
              stored_read_floats(part->scales, (int64_t)(first_block * row_scales), n_scales, scales, err);
    for (size_t row = 0; ok && row < n_rows; row++) {
        const float *scale = scales + ((first_row + row) / FP8_BLOCK - first_block) * row_scales;
        for (size_t i = 0; i < n_in; i++)
            out[row * n_in + i] = fp8_to_float(codes[row * n_in + i]) * scale[i / FP8_BLOCK];
    }
    free(codes);
    free(scales);
    return ok;
}

/* In kv_b_proj each head has nope_dim rows of keys, and then v_dim of values. */
static bool read_head(const model_tensor *t, const mla_config *mla, size_t head, void *out, error *err)
{
    bool is_keys = t->keeping == KEEP_K_UP;
    size_t first_row = head * (size_t)(mla->nope_dim + mla->v_dim) + (size_t)(is_keys ? 0 : mla->nope_dim);
    size_t n_rows = (size_t)(is_keys ? mla->nope_dim : mla->v_dim), n_in = (size_t)mla->kv_rank;
    float *rows = xcalloc(n_rows * n_in, sizeof *rows);
    bool ok = read_rows(t->stored, first_row, n_rows, n_in, rows, err);
    for (size_t row = 0; ok && row < n_rows; row++) {
        for (size_t i = 0; i < n_in; i++) {
            size_t to = is_keys ? i * n_rows + row : row * n_in + i;
            if (t->format == FORMAT_F32)
                ((float *)out)[to] = rows[row * n_in + i];
            else
                ((bf16 *)out)[to] = bf16_from_float(rows[row * n_in + i]);
        }
    }
    free(rows);
    return ok;
}

static bool read_piece(const piece *p, const mla_config *mla, void *out, error *err)
{
    if (p->kind == PIECE_HEAD)
        return read_head(p->tensor, mla, p->first, out, err);
    if (p->kind == PIECE_FLOATS)
        return stored_read_floats(p->stored, (int64_t)(p->first / sizeof(float)), p->n_bytes / sizeof(float),
                                  out, err);
    return stored_read(p->stored, (int64_t)p->first, p->n_bytes, out, err);
}

/* `out` stands for the place of the first piece. */
static bool read_window(const piece *pieces, size_t count, const mla_config *mla, uint8_t *out, error *err)
{
    bool ok = true;
#pragma omp parallel for schedule(dynamic)
    for (size_t i = 0; i < count; i++) {
        error cause;
        if (!read_piece(&pieces[i], mla, out + (pieces[i].at - pieces[0].at), &cause)) {
#pragma omp critical
            ok = fail(err, "%s", cause.message);
        }
    }
    return ok;
}

/* ---- Windows ---- */

typedef struct {
    uint8_t *bytes;         /* pinned; null on the CPU */
    device_event *uploaded; /* passes once `bytes` may be written again */
} staging;

static size_t piece_end(const piece *p)
{
    return p->at + p->n_bytes;
}

static bool load_windows(const piece_list *pieces, const mla_config *mla, device *dev, uint8_t *memory,
                         const staging stages[2], size_t window_bytes, error *err)
{
    const piece *first = pieces->items, *end = first + pieces->count;
    double reported = monotonic_seconds();
    for (size_t window = 0; first < end; window++) {
        const staging *stage = &stages[window % 2];
        size_t count = 1;
        while (first + count < end && piece_end(first + count) - first->at <= window_bytes)
            count++;

        if (stage->bytes && window >= 2 && !device_event_wait(dev, stage->uploaded, err))
            return false;
        if (!read_window(first, count, mla, stage->bytes ? stage->bytes : memory + first->at, err))
            return false;
        size_t reached = piece_end(first + count - 1);
        if (stage->bytes) {
            device_upload(dev, memory + first->at, stage->bytes, reached - first->at);
            device_event_record(dev, stage->uploaded);
        }
        first += count;

        if (monotonic_seconds() - reported >= SECONDS_BETWEEN_REPORTS) {
            log_info("loading weights: %.0f of %.0f GB", (double)reached / 1e9,
                     (double)piece_end(end - 1) / 1e9);
            reported = monotonic_seconds();
        }
    }
    return true;
}

bool load_tensors(const tensor_list *list, const mla_config *mla, device *dev, uint8_t *memory, error *err)
{
    piece_list pieces = {0};
    for (size_t i = 0; i < list->count; i++)
        cut_tensor(&pieces, &list->items[i], mla);
    INVARIANT(pieces.count > 0);

    /* Small models take several windows too, so that they exercise what large ones depend on. */
    size_t window_bytes = MIN(WINDOW_BYTES, piece_end(&pieces.items[pieces.count - 1]) / 8);
    for (size_t i = 0; i < pieces.count; i++)
        window_bytes = MAX(window_bytes, pieces.items[i].n_bytes);

    staging stages[2] = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(stages) && device_describe(dev)->kind != DEVICE_CPU; i++) {
        stages[i].bytes = device_alloc_host(dev, window_bytes, err);
        ok = stages[i].bytes != NULL;
        stages[i].uploaded = ok ? device_event_create(dev) : NULL;
    }
    ok = ok && load_windows(&pieces, mla, dev, memory, stages, window_bytes, err);

    error later; /* even after a failure, uploads must end before their source is freed */
    ok = device_wait(dev, ok ? err : &later) && ok;
    for (size_t i = 0; i < COUNT_OF(stages) && stages[i].bytes; i++) {
        device_event_free(dev, stages[i].uploaded);
        device_free_host(dev, stages[i].bytes);
    }
    free(pieces.items);
    return ok;
}
