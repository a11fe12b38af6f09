/* The indexer on the CPU: store_keys and select. */
#include "ops/cpu/kv_cache.h"
#include "ops/cpu/rows.h"
#include "ops/cpu/tasks.h"
#include "ops/cpu/topk.h"

/* Keys are scored this many at a time, so that no memory grows with the context. */
enum { KEY_BLOCK = 64 };

/* ---- Storing keys ---- */

static void layer_norm(float *x, const float *weight, const float *bias, int32_t width, float eps)
{
    float sum = 0;
    for (int32_t i = 0; i < width; i++)
        sum += x[i];
    for (int32_t i = 0; i < width; i++)
        x[i] -= sum / (float)width;
    rms_norm(x, weight, width, eps);
    simd()->blend(x, 1.0F, bias, 1.0F, width);
}

/* `tokens` is [pool, 2, width], with each token's key and then its gate. `weights` is scratch for `pool`
 * floats. */
static void pool_keys(float *pooled, const float *tokens, const store_keys_args *a, float *weights)
{
    int64_t width = a->width;
    for (int64_t channel = 0; channel < width; channel++) {
        for (int64_t i = 0; i < a->pool; i++)
            weights[i] = tokens[(2 * i + 1) * width + channel] + a->pool_bias[i * width + channel];
        softmax(weights, a->pool);
        pooled[channel] = 0;
        for (int64_t i = 0; i < a->pool; i++)
            pooled[channel] += weights[i] * tokens[2 * i * width + channel];
    }
}

static void store_sequence_keys(const void *args, task *t)
{
    const store_keys_args *a = args;
    const batch_seq *seq = &a->batch.seqs[t->index];
    if (seq->slot == NO_SLOT)
        return;

    int64_t width = a->width, token_values = 2 * width;
    float *key = task_floats(t, width), *tokens = task_floats(t, a->pool * token_values);
    float *weights = task_floats(t, a->pool);
    void *rounded = task_floats(t, width);
    int32_t n_open = seq->position % a->pool;
    if (n_open > 0)
        load_floats(tokens, slot_state(a->kpool_tail, seq->slot), 0, n_open * token_values, t->type);

    for (int64_t row = seq->first_row; row < seq->first_row + seq->n_tokens; row++) {
        const batch_token *place = &a->batch.token_info[row];
        load_floats(key, a->keys, row * width, width, t->type);
        layer_norm(key, a->norm, a->norm_bias, a->width, a->norm_eps);
        rotate_floats(key, 1, width, &a->rope, place->position);
        if (a->pool > 1) {
            /* Round as storing to the slot would, so that results do not depend on where a chunk ends. */
            float *token = tokens + n_open++ * token_values;
            store_floats(rounded, 0, key, width, t->type);
            load_floats(token, rounded, 0, width, t->type);
            load_floats(token + width, a->gates, row * width, width, t->type);
            if (n_open < a->pool)
                continue;
            pool_keys(key, tokens, a, weights);
            n_open = 0;
        }
        int32_t index = place->position / a->pool;
        if (shard_holds(a->shard, a->cache.rows_per_page, index))
            save_index_key(a->cache, a->batch.pages + place->first_page,
                           shard_rows_before(a->shard, a->cache.rows_per_page, index), key, a->width,
                           t->type);
    }

    if (n_open > 0 && !a->skips_state_update)
        store_floats(slot_state(a->kpool_tail, seq->slot), 0, tokens, n_open * token_values, t->type);
}

static task_list store_keys_tasks(const store_keys_args *a)
{
    int64_t width = a->width;
    return (task_list){store_sequence_keys, a->batch.n_seqs, .work = a->batch.n_tokens * width * SCALAR_WORK,
                       .room_floats = 2 * width * (a->pool + 1) + a->pool};
}

KERNEL_OF_TASKS(STORE_KEYS, store_keys);

/* ---- Selecting ---- */

static void rank_pools(topk_heap *best, const select_args *a, int32_t n_pools, task *t)
{
    int64_t row = t->index, width = a->width, n_heads = a->n_heads;
    const int32_t *pages = a->batch.pages + a->batch.token_info[row].first_page;
    float *queries = task_floats(t, n_heads * width), *keys = task_floats(t, KEY_BLOCK * width);
    float *products = task_floats(t, n_heads * KEY_BLOCK), *scores = task_floats(t, KEY_BLOCK);
    load_floats(queries, a->queries, row * n_heads * width, n_heads * width, t->type);

    for (int32_t first = 0; first < n_pools; first += KEY_BLOCK) {
        int32_t count = MIN(KEY_BLOCK, n_pools - first);
        for (int32_t i = 0; i < count; i++)
            load_index_key(keys + i * width, a->cache, pages, first + i, a->width, t->type);
        /* Always score whole blocks, so that equal keys take the same instructions and tie exactly. */
        clear_floats(products, n_heads * KEY_BLOCK);
        simd()->dot_products(products, KEY_BLOCK, queries, a->n_heads, keys, count, width);
#pragma omp simd
        for (int64_t i = 0; i < n_heads * KEY_BLOCK; i++)
            products[i] = MAX(products[i], 0.0F);
        clear_floats(scores, KEY_BLOCK);
        simd()->add_weighted_rows(scores, 1, a->weights + row * n_heads, 0, products, a->n_heads, KEY_BLOCK);
        for (int32_t i = 0; i < count; i++)
            topk_offer(best, scores[i], first + i);
    }
}

static void select_row(const void *args, task *t)
{
    const select_args *a = args;
    const batch_token *place = &a->batch.token_info[t->index];
    int32_t length = place->slot == NO_SLOT ? 0 : place->position + 1;
    int32_t n_pools = length / a->pool, n_wanted = a->top_k / a->pool;
    int32_t *positions = a->positions + t->index * a->max_selected, count = 0, first_unranked = 0;

    if (n_pools > n_wanted || a->has_logits) {
        topk_heap best = {task_take(t, n_wanted, sizeof(ranked)), .capacity = n_wanted};
        rank_pools(&best, a, n_pools, t);
        topk_sort_by_index(&best);
        for (int32_t i = 0; a->has_logits && i < best.count; i++)
            a->logits[t->index * a->max_selected + i] = n_pools > 1 ? best.entries[i].score : 0;
        for (int32_t i = 0; i < best.count; i++)
            for (int32_t token = 0; token < a->pool; token++)
                positions[count++] = best.entries[i].index * a->pool + token;
        first_unranked = n_pools * a->pool;
    }
    for (int32_t position = first_unranked; position < length; position++)
        positions[count++] = position;
    a->counts[t->index] = count;
}

static task_list select_tasks(const select_args *a)
{
    int64_t n_tokens = a->batch.n_tokens, n_heads = a->n_heads, width = a->width;
    return (task_list){
        .run = select_row,
        .n_tasks = n_tokens,
        .work = n_tokens * (a->batch.max_length / a->pool) * n_heads * width,
        .room_floats =
            2 * (int64_t)(a->top_k / a->pool) + n_heads * width + KEY_BLOCK * (width + n_heads + 1),
    };
}

KERNEL_OF_TASKS(SELECT, select);
