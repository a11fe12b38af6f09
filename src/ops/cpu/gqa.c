/* Grouped-query attention on the CPU: store_kv, gqa and block_attend. */
#include "ops/cpu/online_softmax.h"
#include "ops/cpu/tasks.h"

/* ---- Storing keys and values ---- */

static void prepare_heads(float *heads, int32_t n_heads, const float *norm, float norm_eps,
                          const rope_view *rope, int32_t position)
{
    int64_t width = rope->width;
    for (int64_t head = 0; norm && head < n_heads; head++)
        rms_norm(heads + head * width, norm, rope->width, norm_eps);
    rotate_floats(heads, n_heads, width, rope, position);
}

static void store_kv_row(const void *args, task *t)
{
    const store_kv_args *a = args;
    const batch_token *place = &a->batch.token_info[t->index];
    int64_t q_width = (int64_t)a->n_heads * a->rope.width, kv_width = 2LL * a->n_kv_heads * a->rope.width;
    float *queries = task_floats(t, q_width), *kv = task_floats(t, kv_width);
    load_floats(queries, a->queries, t->index * q_width, q_width, t->type);
    prepare_heads(queries, a->n_heads, a->q_norm, a->norm_eps, &a->rope, place->position);
    store_floats(a->queries, t->index * q_width, queries, q_width, t->type);
    if (place->slot == NO_SLOT)
        return;

    load_floats(kv, a->kv, t->index * kv_width, kv_width, t->type);
    prepare_heads(kv, a->n_kv_heads, a->k_norm, a->norm_eps, &a->rope, place->position);
    store_floats(paged_row(a->cache, a->batch.pages + place->first_page, place->position), 0, kv, kv_width,
                 t->type);
}

static task_list store_kv_tasks(const store_kv_args *a)
{
    int64_t n_tokens = a->batch.n_tokens, n_values = (a->n_heads + 2LL * a->n_kv_heads) * a->rope.width;
    return (task_list){store_kv_row, n_tokens, .work = n_tokens * n_values * SCALAR_WORK / 8,
                       .room_floats = n_values};
}

KERNEL_OF_TASKS(STORE_KV, store_kv);

/* ---- Attending ---- */

/* The queries of one token that share a key head, and their results over the keys so far. */
typedef struct {
    int32_t n_queries, width;
    int64_t key_at, value_at; /* the head's first channels in a row of keys and values */
    dtype type;
    float *queries, *out, *gathered, *scores;
    online_softmax *softmaxes;
} query_group;

static int64_t group_room_floats(int64_t n_queries, int64_t width)
{
    return n_queries * (2 * width + PAGE_TOKENS + 2) + PAGE_TOKENS * width;
}

/* The task's index is the row times n_kv_heads, plus the key head. */
static query_group start_group(const gqa_args *a, task *t)
{
    int32_t n_queries = a->n_heads / a->n_kv_heads;
    int64_t kv_head = t->index % a->n_kv_heads, width = a->head_dim, n_values = n_queries * width;
    query_group g = {
        .n_queries = n_queries,
        .width = a->head_dim,
        .key_at = kv_head * width,
        .value_at = (a->n_kv_heads + kv_head) * width,
        .type = t->type,
    };
    g.queries = task_floats(t, n_values);
    g.out = task_floats(t, n_values);
    g.gathered = task_floats(t, PAGE_TOKENS * width);
    g.scores = task_floats(t, (int64_t)n_queries * PAGE_TOKENS);
    g.softmaxes = task_take(t, n_queries, sizeof *g.softmaxes);

    load_floats(g.queries, a->queries, t->index * n_values, n_values, t->type);
    scale_floats(g.queries, a->scale, n_values);
    clear_floats(g.out, n_values);
    for (int32_t i = 0; i < n_queries; i++)
        g.softmaxes[i] = (online_softmax){-INFINITY, 0};
    return g;
}

/* Takes up to PAGE_TOKENS rows of keys and values, which start `stride_bytes` apart. */
static void attend_rows(const query_group *g, const uint8_t *rows, int64_t stride_bytes, int32_t count)
{
    int64_t width = g->width;
    for (int64_t i = 0; i < count; i++)
        load_floats(g->gathered + i * width, rows + i * stride_bytes, g->key_at, width, g->type);
    simd()->dot_products(g->scores, PAGE_TOKENS, g->queries, g->n_queries, g->gathered, count, width);
    for (int64_t i = 0; i < g->n_queries; i++)
        weigh_scores(&g->softmaxes[i], g->scores + i * PAGE_TOKENS, count, g->out + i * width, g->width);
    for (int64_t i = 0; i < count; i++)
        load_floats(g->gathered + i * width, rows + i * stride_bytes, g->value_at, width, g->type);
    simd()->add_weighted_rows(g->out, g->n_queries, g->scores, PAGE_TOKENS, g->gathered, count, width);
}

/* Takes the cached positions from `first` up to and including the token's own. */
static void attend_cache(const query_group *g, const gqa_args *a, const batch_token *place, int32_t first)
{
    while (first <= place->position) {
        int32_t count = MIN(PAGE_TOKENS - first % PAGE_TOKENS, place->position + 1 - first);
        attend_rows(g, paged_row(a->cache, a->batch.pages + place->first_page, first), a->cache.row_bytes,
                    count);
        first += count;
    }
}

/* A group that has met no key stays zero. */
static void finish_group(const query_group *g, void *out, int64_t index)
{
    int64_t width = g->width, n_values = g->n_queries * width;
    for (int64_t i = 0; i < g->n_queries; i++)
        if (g->softmaxes[i].mass != 0)
            scale_floats(g->out + i * width, 1.0F / g->softmaxes[i].mass, width);
    store_floats(out, index * n_values, g->out, n_values, g->type);
}

static void attend_group(const void *args, task *t)
{
    const gqa_args *a = args;
    const batch_token *place = &a->batch.token_info[t->index / a->n_kv_heads];
    query_group g = start_group(a, t);
    if (place->slot != NO_SLOT)
        attend_cache(&g, a, place, 0);
    finish_group(&g, a->out, t->index);
}

static task_list gqa_tasks(const gqa_args *a)
{
    int64_t n_tokens = a->batch.n_tokens, width = a->head_dim;
    return (task_list){
        .run = attend_group,
        .n_tasks = n_tokens * a->n_kv_heads,
        .work = n_tokens * a->n_heads * a->batch.max_length * (2 * width + SCALAR_WORK),
        .room_floats = group_room_floats(a->n_heads / a->n_kv_heads, width),
    };
}

KERNEL_OF_TASKS(GQA, gqa);

/* ---- Draft blocks ---- */

static void prepare_block_row(const void *args, task *t)
{
    const block_attend_args *a = args;
    int32_t n_seqs = a->batch.n_tokens;
    int32_t position = a->batch.token_info[t->index % n_seqs].position + 1 + (int32_t)(t->index / n_seqs);
    int64_t q_width = (int64_t)a->n_heads * a->rope.width, k_width = (int64_t)a->n_kv_heads * a->rope.width;
    float *heads = task_floats(t, q_width);
    load_floats(heads, a->queries, t->index * q_width, q_width, t->type);
    prepare_heads(heads, a->n_heads, a->q_norm, a->norm_eps, &a->rope, position);
    store_floats(a->queries, t->index * q_width, heads, q_width, t->type);
    load_floats(heads, a->kv, t->index * 2 * k_width, k_width, t->type);
    prepare_heads(heads, a->n_kv_heads, a->k_norm, a->norm_eps, &a->rope, position);
    store_floats(a->kv, t->index * 2 * k_width, heads, k_width, t->type);
}

static void attend_block_group(const void *args, task *t)
{
    const block_attend_args *a = args;
    const gqa_args attention = block_gqa_args(a);
    int64_t row = t->index / a->n_kv_heads, n_seqs = a->batch.n_tokens;
    const batch_token *last = &a->batch.token_info[row % n_seqs];
    query_group g = start_group(&attention, t);
    if (last->slot != NO_SLOT) {
        int64_t row_bytes = 2LL * a->n_kv_heads * a->rope.width * dtype_bytes(t->type);
        attend_cache(&g, &attention, last, a->window > 0 ? MAX(last->position + 1 - a->window, 0) : 0);
        attend_rows(&g, (const uint8_t *)a->kv + row % n_seqs * row_bytes, n_seqs * row_bytes,
                    a->is_causal ? (int32_t)(row / n_seqs) + 1 : a->block_size);
    }
    finish_group(&g, a->out, t->index);
}

static size_t block_attend_scratch_bytes(const void *args, const op_context *context)
{
    const block_attend_args *a = args;
    return tasks_scratch_bytes(group_room_floats(a->n_heads, a->rope.width), context);
}

static void block_attend_run(const void *args, const op_context *context)
{
    const block_attend_args *a = args;
    int64_t n_rows = (int64_t)a->batch.n_tokens * a->block_size,
            q_width = (int64_t)a->n_heads * a->rope.width;
    run_tasks((task_list){prepare_block_row, n_rows, .work = n_rows * q_width * SCALAR_WORK / 8,
                          .room_floats = q_width},
              args, context);

    const gqa_args attention = block_gqa_args(a);
    task_list tasks = gqa_tasks(&attention);
    tasks.run = attend_block_group;
    tasks.n_tasks *= a->block_size;
    tasks.work *= a->block_size;
    run_tasks(tasks, args, context);
}

const kernel cpu_block_attend = {OP_BLOCK_ATTEND, "cpu/reference", 0, NULL, block_attend_scratch_bytes,
                                 block_attend_run};
