#include "ops/selftest/case.h"

#include <math.h>

/* Lengths on both sides of top-k and of a page's end, with and without an incomplete pool. */
static batch_view ragged_batch(selftest_context *t, int32_t longest)
{
    return SELFTEST_BATCH(t, {longest - 1, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {0, 2}, {62, 3},
                          {126, 7}, {230, 2});
}

SELFTEST_CASE(shard_batch_counts_own_keys, SELFTEST_SMALL)
{
    batch_view batch = ragged_batch(t, 1000);
    for (int32_t rank = 0; rank < 4; rank++) {
        shard_batch_args args = {.batch = batch, .shard = {rank, 4}, .pool = rank % 2 ? 1 : 4};
        args.own_info =
            (batch_token *)selftest_blank_ints(t, batch.n_tokens * (int64_t)(sizeof(batch_token) / 4));
        selftest_run(t, OP_SHARD_BATCH, "portable/shard_batch", &args, sizeof args);
        selftest_expect_equal(t, "own_info", args.own_info);
    }
}

/* Logits take n_levels values, so with few of them most ties are broken by the index. */
static void check_merge_topk(selftest_context *t, batch_view batch, kv_shard own, int32_t pool, int32_t top_k,
                             int32_t n_levels)
{
    int32_t n_best = top_k / pool;
    int64_t n_lists = (int64_t)own.size * batch.n_tokens;
    int32_t *keys = selftest_blank_ints(t, n_lists * n_best);
    float *logits = selftest_blank(t, FORMAT_F32, n_lists * n_best);
    for (int64_t list = 0; list < n_lists; list++) {
        int64_t n_keys = shard_rows_before((kv_shard){(int32_t)(list / batch.n_tokens), own.size},
                                           PAGE_TOKENS / pool / own.size,
                                           count_visible_keys(batch.token_info[list % batch.n_tokens], pool));
        int64_t count = MIN(n_keys, n_best);
        for (int64_t i = 0; i < count; i++) {
            keys[list * n_best + i] = (int32_t)(i * n_keys / count);
            logits[list * n_best + i] = (float)(2 * selftest_below(t, n_levels) - n_levels) / 7;
        }
    }
    merge_topk_args args = {.batch = batch,
                            .keys = keys,
                            .logits = logits,
                            .shard = own,
                            .n_candidates = n_best,
                            .pool = pool,
                            .top_k = top_k,
                            .max_selected = top_k + pool - 1};
    args.positions = selftest_blank_ints(t, (int64_t)batch.n_tokens * args.max_selected);
    args.counts = selftest_blank_ints(t, batch.n_tokens);
    selftest_run(t, OP_MERGE_TOPK, "portable/merge_topk", &args, sizeof args);
    selftest_expect_equal(t, "counts", args.counts);
    selftest_expect_equal(t, "positions", args.positions);
}

SELFTEST_CASE(merge_topk_of_pools, SELFTEST_SMALL)
{
    check_merge_topk(t, ragged_batch(t, 3003), (kv_shard){0, 4}, 4, 128, 1 << 20);
}

SELFTEST_CASE(merge_topk_with_ties, SELFTEST_SMALL)
{
    check_merge_topk(t, SELFTEST_BATCH(t, {2999, 1, SELFTEST_DECODE}, {700, 1}), (kv_shard){1, 2}, 1, 640, 3);
}

SELFTEST_CASE(merge_topk_of_eight_ranks, SELFTEST_REAL)
{
    check_merge_topk(t, ragged_batch(t, 50000), (kv_shard){5, 8}, 1, 2048, 1 << 20);
}

/* A third of the lists are empty, as are all those of the first head. */
SELFTEST_CASE(merge_lse_with_empty_lists, SELFTEST_SMALL)
{
    enum {
        N_TOKENS = 3,
        N_PARTS = 5,
        N_HEADS = 2,
        WIDTH = 520,
        PART_HEADS = N_TOKENS * N_HEADS,
        ALL_HEADS = N_PARTS * PART_HEADS
    };
    float *lse = selftest_random(t, FORMAT_F32, ALL_HEADS, 200, 204);
    for (int32_t i = 0; i < ALL_HEADS; i++)
        if (i % PART_HEADS == 0 || selftest_below(t, 3) == 0)
            lse[i] = -INFINITY;
    merge_lse_args args = {
        .n_tokens = N_TOKENS, .n_parts = N_PARTS, .n_heads = N_HEADS, .width = WIDTH, .lse = lse};
    args.parts = selftest_random(t, FORMAT_BF16, (int64_t)ALL_HEADS * WIDTH, -1, 1);
    args.out = selftest_blank(t, FORMAT_BF16, (int64_t)PART_HEADS * WIDTH);
    selftest_run(t, OP_MERGE_LSE, "portable/merge_lse", &args, sizeof args);
    selftest_expect_close(t, "out", args.out, 1e-3);
}
