/* Selecting and attending shard by shard, against doing both on the whole KV cache. */
#include "ops/cpu_fixture.h"

enum { LENGTH = 700, TOP_K = 128, N_HEADS = 3, KEY_WIDTH = 2, KV_RANK = 24 };

/* A rank's rows of a whole cache. */
static paged_view view_of_shard(paged_view view, kv_shard part)
{
    view.rows_per_page /= part.size;
    view.base += (int64_t)part.rank * view.rows_per_page * view.row_bytes;
    return view;
}

static void *small_integers(int64_t count)
{
    void *tensor = blank(count);
    for (int64_t i = 0; i < count; i++)
        set(tensor, i, random_below(3) - 1);
    return tensor;
}

/* Logits take only a few values, so the top-k nearly always ends among equal ones. */
static select_args select_from_whole(const page_table *table, int32_t pool)
{
    batch_view batch = BATCH(table, {0, 9, 0}, {0, 1, NO_SLOT}, {120, 20, 1}, {LENGTH - 70, 70, 2});
    select_args a = {.batch = batch,
                     .n_heads = N_HEADS,
                     .width = KEY_WIDTH,
                     .pool = pool,
                     .top_k = TOP_K,
                     .max_selected = TOP_K + pool - 1};
    float *weights = random_floats((int64_t)batch.n_tokens * N_HEADS, -2, 2);
    for (int32_t i = 0; i < batch.n_tokens * N_HEADS; i++)
        weights[i] = rintf(weights[i]);
    a.weights = weights;
    a.queries = small_integers((int64_t)batch.n_tokens * N_HEADS * KEY_WIDTH);
    a.cache = blank_pages(table, KEY_WIDTH, pool);
    for (int32_t slot = 0; slot < 3; slot++)
        for (int32_t key = 0; key < LENGTH / pool; key++)
            memcpy(cached_row(a.cache, table, slot, key), small_integers(KEY_WIDTH),
                   (size_t)KEY_WIDTH * dtype_bytes(fixture.type));
    a.positions = poisoned(sizeof(int32_t) * batch.n_tokens * a.max_selected);
    a.counts = poisoned(sizeof(int32_t) * batch.n_tokens);
    run_op(OP_SELECT, &a);
    return a;
}

/* Returns the arguments of merge_topk, with all ranks' candidates. */
static merge_topk_args select_from_shards(const select_args *whole, int32_t size)
{
    int32_t n_best = TOP_K / whole->pool;
    int64_t n_each = (int64_t)whole->batch.n_tokens * n_best;
    int32_t *keys = poisoned(sizeof *keys * size * n_each);
    float *logits = poisoned(sizeof *logits * size * n_each);
    batch_token *own_info = poisoned(sizeof *own_info * whole->batch.n_tokens);
    int32_t *counts = poisoned(sizeof *counts * whole->batch.n_tokens);
    for (kv_shard part = {0, size}; part.rank < size; part.rank++) {
        run_op(OP_SHARD_BATCH, &(shard_batch_args){whole->batch, own_info, part, whole->pool});
        select_args own = *whole;
        own.batch.token_info = own_info;
        own.cache = view_of_shard(whole->cache, part);
        own.pool = 1;
        own.top_k = n_best;
        own.max_selected = n_best;
        own.positions = keys + part.rank * n_each;
        own.counts = counts;
        own.has_logits = true;
        own.logits = logits + part.rank * n_each;
        run_op(OP_SELECT, &own);
    }
    return (merge_topk_args){.batch = whole->batch,
                             .keys = keys,
                             .logits = logits,
                             .positions =
                                 poisoned(sizeof(int32_t) * whole->batch.n_tokens * whole->max_selected),
                             .counts = counts,
                             .shard.size = size,
                             .n_candidates = n_best,
                             .pool = whole->pool,
                             .top_k = TOP_K,
                             .max_selected = whole->max_selected};
}

static void expect_own_part_of_the_selection(const merge_topk_args *own, const select_args *whole)
{
    int32_t run = PAGE_TOKENS / own->shard.size;
    for (int64_t row = 0; row < whole->batch.n_tokens; row++) {
        int32_t count = 0;
        for (int32_t i = 0; i < whole->counts[row]; i++) {
            int32_t position = whole->positions[row * whole->max_selected + i];
            if (position % PAGE_TOKENS / run == own->shard.rank)
                assert_int_equal(own->positions[row * own->max_selected + count++],
                                 position - own->shard.rank * run);
        }
        assert_int_equal(own->counts[row], count);
    }
}

static attend_args attend_to_whole(const page_table *table, const select_args *selection)
{
    int64_t n_values = (int64_t)selection->batch.n_tokens * N_HEADS * KV_RANK;
    attend_args a = {.batch = selection->batch,
                     .q_latent = random_tensor(n_values),
                     .out = blank(n_values),
                     .cache = blank_pages(table, KV_RANK, 1),
                     .positions = selection->positions,
                     .counts = selection->counts,
                     .max_selected = selection->max_selected,
                     .n_heads = N_HEADS,
                     .kv_rank = KV_RANK,
                     .scale = 2};
    for (int32_t slot = 0; slot < 3; slot++)
        for (int32_t position = 0; position < LENGTH; position++)
            for (int32_t i = 0; i < KV_RANK; i++)
                set(cached_row(a.cache, table, slot, position), i, random_between(-1, 1));
    run_op(OP_ATTEND, &a);
    return a;
}

static void check_shards(const select_args *selection, const attend_args *whole, int32_t size)
{
    int64_t n_heads = (int64_t)whole->batch.n_tokens * N_HEADS;
    int64_t n_values = n_heads * KV_RANK;
    float *parts = blank(size * n_values);
    float *lse = blank(size * n_heads);
    for (merge_topk_args best = select_from_shards(selection, size); best.shard.rank < size;
         best.shard.rank++) {
        run_op(OP_MERGE_TOPK, &best);
        expect_own_part_of_the_selection(&best, selection);
        attend_args own = *whole;
        own.cache.base = view_of_shard(whole->cache, best.shard).base;
        own.positions = best.positions;
        own.counts = best.counts;
        own.out = parts + best.shard.rank * n_values;
        own.has_lse = true;
        own.lse = lse + best.shard.rank * n_heads;
        run_op(OP_ATTEND, &own);
    }
    merge_lse_args merge = {whole->batch.n_tokens, size, N_HEADS, KV_RANK, parts, lse, blank(n_values)};
    run_op(OP_MERGE_LSE, &merge);
    expect_values(merge.out, 0, doubles_of(whole->out, 0, n_values), n_values);
}

TEST(shards_select_the_same_tokens_and_attend_alike)
{
    fixture.type = DTYPE_F32;
    page_table table = shuffled_pages(LENGTH);
    for (int32_t pool = 1; pool <= 4; pool *= 4) {
        select_args selection = select_from_whole(&table, pool);
        attend_args attention = attend_to_whole(&table, &selection);
        for (int32_t size = 2; size <= 16; size *= 2)
            check_shards(&selection, &attention, size);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {WITH_FIXTURE(shards_select_the_same_tokens_and_attend_alike)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
