/* The CPU references of the operations that context parallelism adds: shard_batch, merge_topk and merge_lse.
 */
#include "ops/cpu/rows.h"
#include "ops/cpu/tasks.h"
#include "ops/cpu/topk.h"

static void run_shard_batch(const void *args, const op_context *context)
{
    (void)context;
    const shard_batch_args *a = args;
    for (int32_t i = 0; i < a->batch.n_tokens; i++)
        a->own_info[i] = token_on_shard(a, a->batch.token_info[i]);
}

const kernel cpu_shard_batch = {.op = OP_SHARD_BATCH, .name = "cpu/reference", .run = run_shard_batch};

/* ---- Merging the ranks' top-k ---- */

static int32_t keys_per_page(const merge_topk_args *a)
{
    return PAGE_TOKENS / a->pool / a->shard.size;
}

/* Ranks all candidates by their indices in the whole sequence. */
static void rank_candidates(topk_heap *best, const merge_topk_args *a, int64_t row, int32_t n_keys)
{
    for (kv_shard shard = {0, a->shard.size}; shard.rank < shard.size; shard.rank++) {
        int64_t first = (shard.rank * (int64_t)a->batch.n_tokens + row) * a->n_candidates;
        int32_t count = MIN(shard_rows_before(shard, keys_per_page(a), n_keys), a->n_candidates);
        for (int64_t i = first; i < first + count; i++)
            topk_offer(best, a->logits[i], shard_whole_index(shard, keys_per_page(a), a->keys[i]));
    }
    topk_sort_by_index(best);
}

/* Appends the first n_tokens of a pool to a token's list, if this rank holds that pool. */
static void list_pool(const merge_topk_args *a, int64_t row, int32_t key, int32_t n_tokens)
{
    if (!shard_holds(a->shard, keys_per_page(a), key))
        return;
    int32_t first = position_of_own_key(a, shard_rows_before(a->shard, keys_per_page(a), key));
    for (int32_t i = 0; i < n_tokens; i++)
        a->positions[row * a->max_selected + a->counts[row]++] = first + i;
}

static void merge_topk_row(const void *args, task *t)
{
    const merge_topk_args *a = args;
    batch_token token = a->batch.token_info[t->index];
    int32_t n_keys = count_visible_keys(token, a->pool);
    int32_t n_best = a->top_k / a->pool;
    topk_heap best = {.entries = task_take(t, n_best, sizeof(ranked)), .capacity = n_best};
    if (n_keys > n_best)
        rank_candidates(&best, a, t->index, n_keys);

    a->counts[t->index] = 0;
    for (int32_t i = 0; i < MIN(n_keys, n_best); i++)
        list_pool(a, t->index, n_keys > n_best ? best.entries[i].index : i, a->pool);
    list_pool(a, t->index, n_keys, count_visible_keys(token, 1) % a->pool);
}

static task_list merge_topk_tasks(const merge_topk_args *a)
{
    int64_t n_tokens = a->batch.n_tokens;
    return (task_list){.run = merge_topk_row,
                       .n_tasks = n_tokens,
                       .work = n_tokens * a->shard.size * a->n_candidates * SCALAR_WORK,
                       .room_floats = 2 * (int64_t)(a->top_k / a->pool)};
}

KERNEL_OF_TASKS(MERGE_TOPK, merge_topk);

/* ---- Merging the ranks' attention ---- */

static void merge_lse_head(const void *args, task *t)
{
    const merge_lse_args *a = args;
    int64_t part_heads = (int64_t)a->n_tokens * a->n_heads;
    float *sum = task_floats(t, a->width);
    float *term = task_floats(t, a->width);
    float greatest = -INFINITY;
    for (int32_t part = 0; part < a->n_parts; part++)
        greatest = MAX(greatest, a->lse[part * part_heads + t->index]);

    float mass = 0;
    clear_floats(sum, a->width);
    for (int32_t part = 0; part < a->n_parts; part++) {
        int64_t head = part * part_heads + t->index;
        float weight = a->lse[head] == -INFINITY ? 0 : exp2f(a->lse[head] - greatest);
        load_floats(term, a->parts, head * a->width, a->width, t->type);
        simd()->blend(sum, 1, term, weight, a->width);
        mass += weight;
    }
    scale_floats(sum, mass == 0 ? 0 : 1 / mass, a->width);
    store_floats(a->out, t->index * a->width, sum, a->width, t->type);
}

static task_list merge_lse_tasks(const merge_lse_args *a)
{
    int64_t n_heads = (int64_t)a->n_tokens * a->n_heads;
    return (task_list){.run = merge_lse_head,
                       .n_tasks = n_heads,
                       .work = n_heads * a->n_parts * (a->width + SCALAR_WORK),
                       .room_floats = 2 * (int64_t)a->width};
}

KERNEL_OF_TASKS(MERGE_LSE, merge_lse);
