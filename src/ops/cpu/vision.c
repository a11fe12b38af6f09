/* The vision encoder's own operations on the CPU: patches, add_norm, bias, norm_gelu and patch_attend. */
#include "ops/cpu/online_softmax.h"
#include "ops/cpu/tasks.h"

/* ---- Patches ---- */

static void cut_patch(const void *args, task *t)
{
    const patches_args *a = args;
    patch_place place = place_of_patch(a->order, (int32_t)t->index);
    int64_t side = a->side, image_width = side * a->order.columns * a->order.merge;
    const uint8_t *corner = a->pixels + 3 * side * (place.y * image_width + place.x);
    float *row = task_floats(t, a->out_stride), *next = row;
    clear_floats(row, a->out_stride);
    for (int32_t channel = 0; channel < 3; channel++)
        for (int32_t frame = 0; frame < a->n_frames; frame++)
            for (int64_t y = 0; y < side; y++)
                for (int64_t x = 0; x < side; x++)
                    *next++ = ((float)corner[3 * (y * image_width + x) + channel] - a->mean[channel]) /
                              a->deviation[channel];
    store_floats(a->out, t->index * a->out_stride, row, a->out_stride, t->type);
}

static task_list patches_tasks(const patches_args *a)
{
    return (task_list){cut_patch, a->n_tokens, .work = (int64_t)a->n_tokens * a->out_stride * SCALAR_WORK / 8,
                       .room_floats = a->out_stride};
}

KERNEL_OF_TASKS(PATCHES, patches);

/* ---- Biases and norms ---- */

static float *load_biased(task *t, const void *rows, dtype type, const float *bias, int64_t width)
{
    float *x = task_floats(t, width);
    load_floats(x, rows, t->index * width, width, type);
    if (bias)
        simd()->blend(x, 1, bias, 1, width);
    return x;
}

static void add_norm_row(const void *args, task *t)
{
    const add_norm_args *a = args;
    int64_t width = a->width, n = a->n_interleaved;
    float *x = load_biased(t, a->output, DTYPE_F32, a->bias, width),
          *residual = a->residual + t->index * width;
    if (!a->is_first)
        simd()->blend(x, 1, residual, 1, width);
    memcpy(residual, x, (size_t)width * sizeof *x);
    rms_norm(x, a->norm, a->width, a->norm_eps);
    if (n == 1)
        store_floats(a->x, t->index * width, x, width, t->type);
    for (int64_t i = 0; n > 1 && i < width; i++)
        store_floats(a->x, (t->index / n * width + i) * n + t->index % n, x + i, 1, t->type);
}

static task_list add_norm_tasks(const add_norm_args *a)
{
    return (task_list){add_norm_row, a->n_tokens, .work = (int64_t)a->n_tokens * a->width * SCALAR_WORK / 8,
                       .room_floats = a->width};
}

KERNEL_OF_TASKS(ADD_NORM, add_norm);

static void bias_row(const void *args, task *t)
{
    const bias_args *a = args;
    float *x = a->up ? load_biased(t, a->x, t->type, a->bias, a->width)
                     : load_biased(t, a->sums, DTYPE_F32, a->bias, a->width);
    if (a->up)
        swiglu_floats(x, load_biased(t, a->up, t->type, a->up_bias, a->width), a->limit, a->width);
    store_floats(a->x, t->index * a->width, x, a->width, t->type);
}

static task_list bias_tasks(const bias_args *a)
{
    return (task_list){bias_row, a->n_tokens, .work = (int64_t)a->n_tokens * a->width * SCALAR_WORK,
                       .room_floats = 2LL * a->width};
}

KERNEL_OF_TASKS(BIAS, bias);

static void norm_gelu_row(const void *args, task *t)
{
    const norm_gelu_args *a = args;
    float *x = load_biased(t, a->sums, DTYPE_F32, NULL, a->width), mean = 0;
    for (int32_t i = 0; i < a->width; i++)
        mean += x[i] / (float)a->width;
    for (int32_t i = 0; i < a->width; i++)
        x[i] -= mean;
    rms_norm(x, a->norm, a->width, a->norm_eps);
    for (int32_t i = 0; i < a->width; i++) {
        float normed = x[i] + a->norm_bias[i];
        x[i] = 0.5F * normed * (1 + erff(normed * (float)M_SQRT1_2));
    }
    store_floats(a->x, t->index * a->width, x, a->width, t->type);
}

static task_list norm_gelu_tasks(const norm_gelu_args *a)
{
    return (task_list){norm_gelu_row, a->n_tokens, .work = (int64_t)a->n_tokens * a->width * SCALAR_WORK,
                       .room_floats = a->width};
}

KERNEL_OF_TASKS(NORM_GELU, norm_gelu);

/* ---- Attention ---- */

enum { TILE_QUERIES = 64, TILE_KEYS = 64 };

static void prepare_patch(const void *args, task *t)
{
    const patch_attend_args *a = args;
    int64_t half = a->head_dim / 2, quarter = half / 2, width = (int64_t)a->n_heads * a->head_dim;
    patch_place place = place_of_patch(a->order, (int32_t)t->index);
    float *heads = load_biased(t, a->qkv, t->type, a->bias, 3 * width);
    for (int64_t head = 0; head < 2LL * a->n_heads; head++)
        rms_norm(heads + head * a->head_dim, head < a->n_heads ? a->q_norm : a->k_norm, a->head_dim,
                 a->norm_eps);
    for (int64_t pair = 0; pair < half; pair++) {
        float angle = (float)(pair < quarter ? place.y : place.x) /
                      powf(a->theta, (float)(pair % quarter) / (float)quarter);
        float cosine = cosf(angle), sine = sinf(angle);
        for (float *x = heads + pair; x < heads + 2 * width; x += a->head_dim) {
            float first = x[0], second = x[half];
            x[0] = first * cosine - second * sine;
            x[half] = second * cosine + first * sine;
        }
    }
    store_floats(a->qkv, t->index * 3 * width, heads, 3 * width, t->type);
}

/* `head` counts the heads of a row: its queries, its keys, and then its values. */
static void gather_head(float *to, const patch_attend_args *a, int64_t first, int64_t count, int64_t head,
                        dtype type)
{
    for (int64_t i = 0; i < count; i++)
        load_floats(to + i * a->head_dim, a->qkv, ((first + i) * 3 * a->n_heads + head) * a->head_dim,
                    a->head_dim, type);
}

/* A task is one head of a tile of queries. */
static void attend_tile(const void *args, task *t)
{
    const patch_attend_args *a = args;
    int64_t n_tiles = CEIL_DIV(a->n_tokens, TILE_QUERIES), width = a->head_dim;
    int64_t head = t->index / n_tiles, first_query = t->index % n_tiles * TILE_QUERIES;
    int32_t n_queries = (int32_t)MIN(TILE_QUERIES, a->n_tokens - first_query);
    float *queries = task_floats(t, TILE_QUERIES * width), *out = task_floats(t, TILE_QUERIES * width);
    float *others = task_floats(t, TILE_KEYS * width);
    float *scores = task_floats(t, (int64_t)TILE_QUERIES * TILE_KEYS);
    online_softmax softmaxes[TILE_QUERIES];

    gather_head(queries, a, first_query, n_queries, head, t->type);
    scale_floats(queries, 1 / sqrtf((float)width), n_queries * width);
    clear_floats(out, n_queries * width);
    for (int32_t i = 0; i < n_queries; i++)
        softmaxes[i] = (online_softmax){-INFINITY, 0};

    for (int32_t first = 0; first < a->n_tokens; first += TILE_KEYS) {
        int32_t count = MIN(TILE_KEYS, a->n_tokens - first);
        gather_head(others, a, first, count, a->n_heads + head, t->type);
        simd()->dot_products(scores, TILE_KEYS, queries, n_queries, others, count, width);
        for (int64_t i = 0; i < n_queries; i++)
            weigh_scores(&softmaxes[i], scores + i * TILE_KEYS, count, out + i * width, a->head_dim);
        gather_head(others, a, first, count, 2LL * a->n_heads + head, t->type);
        simd()->add_weighted_rows(out, n_queries, scores, TILE_KEYS, others, count, width);
    }
    for (int64_t i = 0; i < n_queries; i++) {
        scale_floats(out + i * width, 1 / softmaxes[i].mass, width);
        store_floats(a->out, ((first_query + i) * a->n_heads + head) * width, out + i * width, width,
                     t->type);
    }
}

static task_list prepare_tasks(const patch_attend_args *a)
{
    int64_t n_values = 3LL * a->n_heads * a->head_dim;
    return (task_list){prepare_patch, a->n_tokens, .work = a->n_tokens * n_values * SCALAR_WORK / 8,
                       .room_floats = n_values};
}

static task_list attend_tasks(const patch_attend_args *a)
{
    int64_t n_tokens = a->n_tokens, width = a->head_dim;
    return (task_list){
        .run = attend_tile,
        .n_tasks = CEIL_DIV(n_tokens, TILE_QUERIES) * a->n_heads,
        .work = n_tokens * n_tokens * a->n_heads * (2 * width + SCALAR_WORK),
        .room_floats = TILE_QUERIES * (2 * width + TILE_KEYS) + TILE_KEYS * width,
    };
}

static size_t patch_attend_scratch_bytes(const void *args, const op_context *context)
{
    return tasks_scratch_bytes(MAX(prepare_tasks(args).room_floats, attend_tasks(args).room_floats), context);
}

static void patch_attend_run(const void *args, const op_context *context)
{
    run_tasks(prepare_tasks(args), args, context);
    run_tasks(attend_tasks(args), args, context);
}

const kernel cpu_patch_attend = {OP_PATCH_ATTEND, "cpu/reference", 0, NULL, patch_attend_scratch_bytes,
                                 patch_attend_run};
