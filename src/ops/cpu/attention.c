/* The CPU references of sparse MLA with absorbed weights: store_latent, rotate and attend. */
#include "ops/cpu/kv_cache.h"
#include "ops/cpu/rows.h"
#include "ops/cpu/tasks.h"

/* A task is a block of one token's heads, which share each block of KV cache rows that it gathers. */
enum { HEAD_BLOCK = 16, CACHED_BLOCK = 32 };

/* ---- Storing latents ---- */

static void store_latent_row(const void *args, task *t)
{
    const store_latent_args *a = args;
    float *query = task_floats(t, a->q_rank);
    load_floats(query, a->q_latent, t->index * a->q_rank, a->q_rank, t->type);
    rms_norm(query, a->q_norm, a->q_rank, a->norm_eps);
    store_floats(a->q_latent, t->index * a->q_rank, query, a->q_rank, t->type);

    const batch_token *place = &a->batch.token_info[t->index];
    if (place->slot == NO_SLOT || !shard_holds(a->shard, a->cache.rows_per_page, place->position))
        return;
    int64_t width = a->kv_rank + a->rope.width;
    float *kv = task_floats(t, width);
    load_floats(kv, a->kv, t->index * width, width, t->type);
    rms_norm(kv, a->kv_norm, a->kv_rank, a->norm_eps);
    rotate_floats(kv + a->kv_rank, 1, width, &a->rope, place->position);
    void *cached = paged_row(a->cache, a->batch.pages + place->first_page,
                             shard_rows_before(a->shard, a->cache.rows_per_page, place->position));
    save_latent_row(a->cache, cached, kv, a->kv_rank, a->rope.width, t->type);
}

static task_list store_latent_tasks(const store_latent_args *a)
{
    int64_t n_tokens = a->batch.n_tokens, n_values = a->q_rank + a->kv_rank + a->rope.width;
    return (task_list){store_latent_row, n_tokens, .work = n_tokens * n_values * SCALAR_WORK / 8,
                       .room_floats = n_values};
}

KERNEL_OF_TASKS(STORE_LATENT, store_latent);

/* ---- Rotating queries ---- */

static void rotate_row(const void *args, task *t)
{
    const rotate_args *a = args;
    int64_t width = a->rope.width, start = t->index * a->n_heads * a->head_width + a->first_channel;
    if (width == 0)
        return;
    float *heads = task_floats(t, a->n_heads * width);
    for (int64_t head = 0; head < a->n_heads; head++)
        load_floats(heads + head * width, a->x, start + head * a->head_width, width, t->type);
    rotate_floats(heads, a->n_heads, width, &a->rope, a->batch.token_info[t->index].position);
    for (int64_t head = 0; head < a->n_heads; head++)
        store_floats(a->x, start + head * a->head_width, heads + head * width, width, t->type);
}

static task_list rotate_tasks(const rotate_args *a)
{
    int64_t n_tokens = a->batch.n_tokens, n_values = (int64_t)a->n_heads * a->rope.width;
    return (task_list){rotate_row, n_tokens, .work = n_tokens * n_values * SCALAR_WORK / 4,
                       .room_floats = n_values};
}

KERNEL_OF_TASKS(ROTATE, rotate);

/* ---- Attending ---- */

/* Loads the first `width` values of the KV cache rows that token `row` lists, starting with entry `first`.
 * Returns how many it loaded. */
static int32_t gather(float *to, const attend_args *a, int64_t row, int32_t first, int64_t width, dtype type)
{
    const int32_t *pages = a->batch.pages + a->batch.token_info[row].first_page;
    const int32_t *positions = a->positions + row * a->max_selected + first;
    int32_t count = MIN(CACHED_BLOCK, a->counts[row] - first);
    for (int32_t i = 0; i < count; i++)
        load_latent_row(to + i * width, a->cache, paged_row(a->cache, pages, positions[i]), a->kv_rank,
                        (int32_t)width - a->kv_rank, type);
    return count;
}

static float log2_sum_exp(const float *scores, int32_t count)
{
    float greatest = -INFINITY;
    float mass = 0;
    for (int32_t i = 0; i < count; i++)
        greatest = MAX(greatest, scores[i]);
    for (int32_t i = 0; i < count; i++)
        mass += expf(scores[i] - greatest);
    return greatest * (float)M_LOG2E + log2f(mass);
}

static void attend_heads(const void *args, task *t)
{
    const attend_args *a = args;
    int32_t n_blocks = CEIL_DIV(a->n_heads, HEAD_BLOCK),
            skipped = (int32_t)(t->index % n_blocks) * HEAD_BLOCK;
    int64_t row = t->index / n_blocks, first_head = row * a->n_heads + skipped;
    int64_t rank = a->kv_rank, width = rank + a->rope_width;
    int32_t n_heads = MIN(HEAD_BLOCK, a->n_heads - skipped), n_listed = a->counts[row];
    float *queries = task_floats(t, n_heads * width), *cached = task_floats(t, CACHED_BLOCK * width);
    float *scores = task_floats(t, (int64_t)n_heads * n_listed), *out = task_floats(t, n_heads * rank);

    for (int64_t i = 0; i < n_heads; i++) {
        load_floats(queries + i * width, a->q_latent, (first_head + i) * rank, rank, t->type);
        if (a->rope_width > 0)
            load_floats(queries + i * width + rank, a->q_rope, (first_head + i) * a->q_rope_stride,
                        a->rope_width, t->type);
    }
    for (int32_t first = 0; first < n_listed; first += CACHED_BLOCK) {
        int32_t count = gather(cached, a, row, first, width, t->type);
        simd()->dot_products(scores + first, n_listed, queries, n_heads, cached, count, width);
    }
    scale_floats(scores, a->scale, (int64_t)n_heads * n_listed);
    for (int64_t i = 0; a->has_lse && i < n_heads; i++)
        a->lse[first_head + i] = log2_sum_exp(scores + i * n_listed, n_listed);
    for (int64_t i = 0; n_listed > 0 && i < n_heads; i++)
        softmax(scores + i * n_listed, n_listed);

    clear_floats(out, n_heads * rank);
    for (int32_t first = 0; first < n_listed; first += CACHED_BLOCK) {
        int32_t count = gather(cached, a, row, first, rank, t->type);
        simd()->add_weighted_rows(out, n_heads, scores + first, n_listed, cached, count, rank);
    }
    store_floats(a->out, first_head * rank, out, n_heads * rank, t->type);
}

static task_list attend_tasks(const attend_args *a)
{
    int64_t n_tokens = a->batch.n_tokens, width = a->kv_rank + a->rope_width;
    return (task_list){
        .run = attend_heads,
        .n_tasks = n_tokens * CEIL_DIV(a->n_heads, HEAD_BLOCK),
        .work = n_tokens * a->n_heads * MIN(a->max_selected, a->batch.max_length) * (2 * width + SCALAR_WORK),
        .room_floats = HEAD_BLOCK * (2 * width + a->max_selected) + CACHED_BLOCK * width,
    };
}

KERNEL_OF_TASKS(ATTEND, attend);
