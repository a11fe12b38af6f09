/* The residual streams on the CPU: embed, mix, read_out and tap. */
#include "ops/cpu/gemm.h"
#include "ops/cpu/rows.h"

/* This many tokens share one dequantising of the mixing projection. */
enum { MIX_BLOCK_ROWS = 8 };

/* Loading, scaling and storing a value takes as long as this many multiply-adds. */
enum { STREAMING_WORK = 16 };

/* ---- Embedding ---- */

static void embed_row(const void *args, task *t)
{
    const embed_args *a = args;
    int64_t width = a->table.n_in;
    int32_t token = a->tokens[t->index], slot = a->batch.token_info[t->index].slot;
    if (token == TOKEN_FROM_SLOT)
        token = slot == NO_SLOT ? 0 : a->slot_tokens[slot];

    float *embedding = task_floats(t, width);
    load_matrix_rows(embedding, &a->table, token, 1);
    for (int32_t i = 0; i < a->n_streams; i++)
        store_floats(a->streams, (t->index * a->n_streams + i) * width, embedding, width, t->type);
}

static task_list embed_tasks(const embed_args *a)
{
    int64_t n_tokens = a->batch.n_tokens, width = a->table.n_in;
    return (task_list){embed_row, n_tokens, .work = n_tokens * a->n_streams * width * STREAMING_WORK,
                       .room_floats = width};
}

KERNEL_OF_TASKS(EMBED, embed);

/* ---- Adding a block's output ---- */

/* Divides n lines of n values by their sums: rows with steps (n, 1), and columns with (1, n). */
static void normalise_lines(float *comb, int64_t n, int64_t line_step, int64_t value_step, float eps)
{
    for (int64_t line = 0; line < n; line++) {
        float *values = comb + line * line_step, sum = 0;
        for (int64_t i = 0; i < n; i++)
            sum += values[i * value_step];
        for (int64_t i = 0; i < n; i++)
            values[i * value_step] /= sum + eps;
    }
}

static void sinkhorn(float *comb, const residual_view *r)
{
    int64_t n = r->n_streams;
    for (int64_t i = 0; i < n; i++)
        softmax(comb + i * n, r->n_streams);
    for (int64_t i = 0; i < n * n; i++)
        comb[i] += r->mix_eps;
    normalise_lines(comb, n, 1, n, r->mix_eps);
    for (int32_t i = 1; i < r->sinkhorn_iters; i++) {
        normalise_lines(comb, n, n, 1, r->mix_eps);
        normalise_lines(comb, n, 1, n, r->mix_eps);
    }
}

/* The scratch that load_streams() needs. */
static int64_t streams_room_floats(const residual_view *r)
{
    int64_t n = r->n_streams;
    return (n + 1) * r->width + n * n;
}

/* Loads one token's streams, [n_streams, width], with the pending output added. */
static void load_streams(float *streams, const residual_view *r, int64_t row, dtype type, float *room)
{
    int64_t n = r->n_streams, width = r->width;
    load_floats(streams, r->streams, row * n * width, n * width, type);
    if (!r->output)
        return;

    float *output = room, *before = output + width, *comb = before + n * width;
    load_floats(output, r->output, row * width, width, type);
    if (n == 1) {
        simd()->blend(streams, 1.0F, output, 1.0F, width);
        return;
    }

    const float *logits = r->mix + row * (n + n * n);
    memcpy(comb, logits + n, n * n * sizeof *comb);
    sinkhorn(comb, r);
    memcpy(before, streams, n * width * sizeof *before);
    clear_floats(streams, n * width);
    for (int64_t j = 0; j < n; j++) {
        simd()->blend(streams + j * width, 1.0F, output, 2.0F * sigmoid(logits[j]), width);
        for (int64_t i = 0; i < n; i++)
            simd()->blend(streams + j * width, 1.0F, before + i * width, comb[i * n + j], width);
    }
}

/* ---- Making a block's input ---- */

/* Turns one token's raw projections into `pre`, in place, and the logits that `mix` keeps. */
static void weigh_streams(const mix_args *a, int64_t row, const float *streams, float *logits)
{
    const residual_view *r = &a->residual;
    int64_t n = r->n_streams, n_values = n * r->width, n_kept = n + n * n;
    float inverse_rms = 1.0F / sqrtf(sum_of_squares(streams, n_values) / (float)n_values + a->norm_eps);
    for (int64_t i = 0; i < n + n_kept; i++)
        logits[i] = logits[i] * inverse_rms * a->scale[MIN(i / n, 2)] + a->base[i];
    memcpy(r->mix + row * n_kept, logits + n, n_kept * sizeof *logits);
    for (int64_t i = 0; i < n; i++)
        logits[i] = sigmoid(logits[i]) + r->mix_eps;
}

static void mix_block(const void *args, task *t)
{
    const mix_args *a = args;
    const residual_view *r = &a->residual;
    int64_t first = t->index * MIX_BLOCK_ROWS, n_values = (int64_t)r->n_streams * r->width;
    int32_t n_tokens = (int32_t)MIN(MIX_BLOCK_ROWS, a->n_tokens - first),
            n_logits = r->n_streams * (r->n_streams + 2);
    float *streams = task_floats(t, n_tokens * n_values),
          *logits = task_floats(t, (int64_t)n_tokens * n_logits);
    float *room = task_floats(t, streams_room_floats(r)), *x = task_floats(t, r->width);

    for (int64_t i = 0; i < n_tokens; i++)
        load_streams(streams + i * n_values, r, first + i, t->type, room);
    /* The block sees the streams as they are stored. */
    store_floats(r->streams, first * n_values, streams, n_tokens * n_values, t->type);
    load_floats(streams, r->streams, first * n_values, n_tokens * n_values, t->type);

    if (r->n_streams > 1)
        multiply_floats(logits, streams, n_tokens, &a->projection, 0, n_logits,
                        task_floats(t, PANEL_ROWS * n_values));
    for (int64_t i = 0; i < n_tokens; i++) {
        float *pre = logits + i * n_logits;
        if (r->n_streams > 1)
            weigh_streams(a, first + i, streams + i * n_values, pre);
        else
            pre[0] = 1.0F;
        clear_floats(x, r->width);
        simd()->add_weighted_rows(x, 1, pre, 0, streams + i * n_values, r->n_streams, r->width);
        rms_norm(x, a->norm, r->width, a->norm_eps);
        store_floats(a->x, (first + i) * r->width, x, r->width, t->type);
    }
}

static task_list mix_tasks(const mix_args *a)
{
    const residual_view *r = &a->residual;
    int64_t n = r->n_streams, n_values = n * r->width, n_logits = n * (n + 2);
    return (task_list){
        .run = mix_block,
        .n_tasks = CEIL_DIV(a->n_tokens, MIX_BLOCK_ROWS),
        .work = a->n_tokens * n_values * (n_logits + STREAMING_WORK),
        .room_floats = MIX_BLOCK_ROWS * (n_values + n_logits) + streams_room_floats(r) + r->width +
                       PANEL_ROWS * n_values,
    };
}

KERNEL_OF_TASKS(MIX, mix);

/* ---- Reading out ---- */

/* Returns the mean of one token's streams, with the pending output added, in the task's scratch. */
static float *mean_of_streams(const residual_view *r, int64_t row, task *t)
{
    int64_t width = r->width;
    float *streams = task_floats(t, r->n_streams * width), *mean = streams;
    load_streams(streams, r, row, t->type, task_floats(t, streams_room_floats(r)));
    for (int32_t i = 1; i < r->n_streams; i++)
        simd()->blend(mean, 1.0F, streams + i * width, 1.0F, width);
    scale_floats(mean, 1.0F / (float)r->n_streams, width);
    return mean;
}

static void read_out_row(const void *args, task *t)
{
    const read_out_args *a = args;
    int32_t width = a->residual.width;
    float *mean = mean_of_streams(&a->residual, a->rows[t->index], t);
    rms_norm(mean, a->norm, width, a->norm_eps);
    store_floats(a->x, t->index * width, mean, width, t->type);
}

static task_list read_out_tasks(const read_out_args *a)
{
    int64_t n_values = (int64_t)a->residual.n_streams * a->residual.width;
    return (task_list){read_out_row, a->n_tokens, .work = a->n_tokens * n_values * STREAMING_WORK,
                       .room_floats = n_values + streams_room_floats(&a->residual)};
}

KERNEL_OF_TASKS(READ_OUT, read_out);

static void tap_row(const void *args, task *t)
{
    const tap_args *a = args;
    store_floats(a->out, t->index * a->out_stride, mean_of_streams(&a->residual, t->index, t),
                 a->residual.width, t->type);
}

static task_list tap_tasks(const tap_args *a)
{
    int64_t n_values = (int64_t)a->residual.n_streams * a->residual.width;
    return (task_list){tap_row, a->n_tokens, .work = a->n_tokens * n_values * STREAMING_WORK,
                       .room_floats = n_values + streams_room_floats(&a->residual)};
}

KERNEL_OF_TASKS(TAP, tap);
