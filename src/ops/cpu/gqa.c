/* Grouped-query attention on the CPU: store_kv and gqa. */
#include "ops/cpu/running_softmax.h"
#include "ops/cpu/tasks.h"

/* ---- Storing keys and values ---- */

static void prepare_heads(float *heads, int32_t n_heads, const float *norm, const store_kv_args *a,
                          int32_t position)
{
    int64_t width = a->rope.width;
    for (int64_t head = 0; norm && head < n_heads; head++)
        rms_norm(heads + head * width, norm, a->rope.width, a->norm_eps);
    rotate_floats(heads, n_heads, width, &a->rope, position);
}

static void store_kv_row(const void *args, task *t)
{
    const store_kv_args *a = args;
    const batch_row *place = &a->batch.rows[t->index];
    int64_t q_width = (int64_t)a->n_heads * a->rope.width, kv_width = 2LL * a->n_kv_heads * a->rope.width;
    float *queries = task_floats(t, q_width), *kv = task_floats(t, kv_width);
    load_floats(queries, a->queries, t->index * q_width, q_width, t->type);
    prepare_heads(queries, a->n_heads, a->q_norm, a, place->position);
    store_floats(a->queries, t->index * q_width, queries, q_width, t->type);
    if (place->slot == NO_SLOT)
        return;

    load_floats(kv, a->kv, t->index * kv_width, kv_width, t->type);
    prepare_heads(kv, a->n_kv_heads, a->k_norm, a, place->position);
    store_floats(paged_row(a->cache, a->batch.pages + place->first_page, place->position), 0, kv, kv_width,
                 t->type);
}

static task_list store_kv_tasks(const store_kv_args *a)
{
    int64_t n_rows = a->batch.n_rows, n_values = (a->n_heads + 2LL * a->n_kv_heads) * a->rope.width;
    return (task_list){store_kv_row, n_rows, .work = n_rows * n_values * SCALAR_WORK / 8,
                       .room_floats = n_values};
}

KERNEL_OF_TASKS(STORE_KV, store_kv);

/* ---- Attending ---- */

/* `head` counts the heads of a cached row: its keys, and then its values. */
static void gather_head(float *to, const gqa_args *a, const batch_row *place, int32_t first, int32_t count,
                        int64_t head, dtype type)
{
    const uint8_t *page = paged_row(a->cache, a->batch.pages + place->first_page, first);
    for (int64_t i = 0; i < count; i++)
        load_floats(to + i * a->head_dim, page + i * a->cache.row_bytes, head * a->head_dim, a->head_dim,
                    type);
}

/* A task is the queries of one row that share a key head. */
static void attend_group(const void *args, task *t)
{
    const gqa_args *a = args;
    const batch_row *place = &a->batch.rows[t->index / a->n_kv_heads];
    int32_t group = a->n_heads / a->n_kv_heads, length = place->slot == NO_SLOT ? 0 : place->position + 1;
    int64_t kv_head = t->index % a->n_kv_heads, width = a->head_dim, n_values = group * width;
    float *queries = task_floats(t, n_values), *out = task_floats(t, n_values);
    float *cached = task_floats(t, PAGE_TOKENS * width),
          *scores = task_floats(t, (int64_t)group * PAGE_TOKENS);
    running_softmax *softmaxes = task_take(t, group, sizeof *softmaxes);

    load_floats(queries, a->queries, t->index * n_values, n_values, t->type);
    scale_floats(queries, a->scale, n_values);
    clear_floats(out, n_values);
    for (int32_t i = 0; i < group; i++)
        softmaxes[i] = (running_softmax){-INFINITY, 0};

    for (int32_t first = 0; first < length; first += PAGE_TOKENS) {
        int32_t count = MIN(PAGE_TOKENS, length - first);
        gather_head(cached, a, place, first, count, kv_head, t->type);
        simd()->dot_products(scores, PAGE_TOKENS, queries, group, cached, count, width);
        for (int64_t i = 0; i < group; i++)
            weigh_scores(&softmaxes[i], scores + i * PAGE_TOKENS, count, out + i * width, a->head_dim);
        gather_head(cached, a, place, first, count, a->n_kv_heads + kv_head, t->type);
        simd()->add_weighted_rows(out, group, scores, PAGE_TOKENS, cached, count, width);
    }
    for (int64_t i = 0; length > 0 && i < group; i++)
        scale_floats(out + i * width, 1.0F / softmaxes[i].mass, width);
    store_floats(a->out, t->index * n_values, out, n_values, t->type);
}

static task_list gqa_tasks(const gqa_args *a)
{
    int64_t n_rows = a->batch.n_rows, width = a->head_dim, group = a->n_heads / a->n_kv_heads;
    return (task_list){
        .run = attend_group,
        .n_tasks = n_rows * a->n_kv_heads,
        .work = n_rows * a->n_heads * a->batch.max_length * (2 * width + SCALAR_WORK),
        .room_floats = group * (2 * width + PAGE_TOKENS + 2) + PAGE_TOKENS * width,
    };
}

KERNEL_OF_TASKS(GQA, gqa);
