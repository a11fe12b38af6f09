#include "ops/selftest/case.h"

enum { WIDTH = 128 };

/* The two sides round sums that differ in their last bits, and with pools they do so twice. */
static const double TOLERANCE = 1e-3;

static store_keys_args make_args(selftest_context *t, batch_view batch, int32_t pool, int32_t rope_width,
                                 bool interleaved)
{
    store_keys_args args = {.batch = batch, .width = WIDTH, .pool = pool, .norm_eps = 1e-6F};
    args.norm = selftest_random(t, FORMAT_F32, WIDTH, 0.5F, 1.5F);
    args.norm_bias = selftest_random(t, FORMAT_F32, WIDTH, -0.3F, 0.3F);
    args.cache = selftest_pages(t, &batch, SELFTEST_BEFORE_BATCH, WIDTH, pool);
    if (rope_width > 0)
        args.rope = selftest_rope(t, rope_width, interleaved);
    if (pool > 1) {
        args.pool_bias = selftest_random(t, FORMAT_F32, (int64_t)pool * WIDTH, -1, 1);
        args.kpool_tail = selftest_slots(t, &batch, FORMAT_BF16, (int64_t)(pool - 1) * 2 * WIDTH, 2);
    }
    return args;
}

/* The part of a slot past its incomplete pool is compared too, so neither side may write there. */
static void check(selftest_context *t, store_keys_args args)
{
    int64_t n_values = (int64_t)args.batch.n_tokens * WIDTH;
    args.keys = selftest_random(t, FORMAT_BF16, n_values, -2, 3);
    args.gates = args.pool > 1 ? selftest_random(t, FORMAT_BF16, n_values, -4, 4) : NULL;
    selftest_set_work(t, (double)n_values * sizeof(bf16) * (args.pool > 1 ? 2 + 1.0 / args.pool : 2), 0);
    selftest_run(t, OP_STORE_KEYS, "portable/store_keys", &args, sizeof args);
    if (args.cache.is_fp8)
        selftest_expect_fp8_keys(t, &args.batch, args.cache, WIDTH);
    else
        selftest_expect_close(t, "cache", args.cache.base, TOLERANCE);
    if (args.pool > 1)
        selftest_expect_close(t, "open pool", args.kpool_tail.base, TOLERANCE);
}

/* Padding tokens must leave alone the spare slots and pages, which hold poison. */
static batch_view ragged_batch(selftest_context *t)
{
    return SELFTEST_BATCH(t, {63, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {64, 1, SELFTEST_DECODE},
                          {0, 1, SELFTEST_PADDING}, {0, 37, SELFTEST_PREFILL}, {61, 70, SELFTEST_PREFILL},
                          {5, 1, SELFTEST_PREFILL});
}

SELFTEST_CASE(store_keys_tries_a_round_and_then_keeps_it, SELFTEST_SMALL)
{
    static const selftest_seq seqs[] = {{60, 6}, {61, 1}, {62, 5}, {63, 2}, {0, 1, SELFTEST_PADDING}};
    store_keys_args args = make_args(t, selftest_verify_batch(t, seqs, COUNT_OF(seqs), 6), 4, 0, false);
    args.skips_state_update = true;
    check(t, args);
    args.skips_state_update = false;
    check(t, args);
}

SELFTEST_CASE(store_keys_rotates_adjacent_pairs, SELFTEST_SMALL)
{
    check(t, make_args(t, ragged_batch(t), 1, 64, true));
}

SELFTEST_CASE(store_keys_keeps_only_its_shard, SELFTEST_SMALL)
{
    batch_view batch = ragged_batch(t);
    for (int32_t pool = 1; pool <= 4; pool *= 4) {
        store_keys_args args = make_args(t, batch, pool, 64, true);
        args.shard = (kv_shard){.rank = 3, .size = 4};
        args.cache.rows_per_page /= args.shard.size;
        check(t, args);
    }
}

/* The rank has two pools of each page, and their scales follow those two rows. */
SELFTEST_CASE(store_keys_keeps_only_its_shard_in_fp8, SELFTEST_SMALL)
{
    store_keys_args args = make_args(t, SELFTEST_BATCH(t, {0, 131, SELFTEST_PREFILL}), 4, 0, false);
    args.cache = selftest_fp8_keys(t, &args.batch, SELFTEST_BEFORE_BATCH, WIDTH, args.pool);
    args.shard = (kv_shard){.rank = 5, .size = 8};
    args.cache.rows_per_page /= args.shard.size;
    check(t, args);
}

SELFTEST_CASE(store_keys_rotates_halves, SELFTEST_SMALL)
{
    check(t, make_args(t, ragged_batch(t), 1, 64, false));
}

SELFTEST_CASE(store_keys_rotates_before_pooling, SELFTEST_SMALL)
{
    check(t, make_args(t, ragged_batch(t), 4, 22, false));
}

/* There is a chunk for each starting offset in a pool and each of several lengths. Most read the slot's
 * incomplete pool and then overwrite it. */
static void check_every_alignment(selftest_context *t, int32_t pool)
{
    enum { N_LENGTHS = 7, MAX_POOL = 16 };
    const int32_t lengths[N_LENGTHS] = {1, 2, 3, pool - 1, pool, pool + 1, 3 * pool - 1};
    selftest_seq seqs[MAX_POOL * N_LENGTHS];
    for (int32_t i = 0; i < pool * N_LENGTHS; i++)
        seqs[i] =
            (selftest_seq){PAGE_TOKENS - pool + i / N_LENGTHS, lengths[i % N_LENGTHS], SELFTEST_PREFILL};
    check(t, make_args(t, selftest_batch(t, seqs, pool * N_LENGTHS), pool, 0, false));
}

SELFTEST_CASE(store_keys_pools_of_2_at_every_alignment, SELFTEST_SMALL)
{
    check_every_alignment(t, 2);
}

SELFTEST_CASE(store_keys_pools_of_4_at_every_alignment, SELFTEST_SMALL)
{
    check_every_alignment(t, 4);
}

SELFTEST_CASE(store_keys_pools_of_8_at_every_alignment, SELFTEST_SMALL)
{
    check_every_alignment(t, 8);
}

SELFTEST_CASE(store_keys_pools_of_16_at_every_alignment, SELFTEST_SMALL)
{
    check_every_alignment(t, 16);
}

/* From a slot full of NaN, an unfinished pool must survive from one step to the next. */
SELFTEST_CASE(store_keys_carries_the_open_pool_between_steps, SELFTEST_SMALL)
{
    const int32_t lengths[] = {6, 1, 1, 1, 1, 1, 1, 1, 6, 3, 9};
    selftest_reserve(t, 1, PAGE_TOKENS);
    store_keys_args args = make_args(t, SELFTEST_BATCH(t, {0, 1, SELFTEST_PREFILL}), 4, 0, false);
    for (int32_t i = 0, position = 0; i < (int32_t)COUNT_OF(lengths); position += lengths[i++]) {
        args.batch =
            SELFTEST_BATCH(t, {position, lengths[i], lengths[i] > 1 ? SELFTEST_PREFILL : SELFTEST_DECODE});
        check(t, args);
    }
}

SELFTEST_CASE(store_keys_reaches_state_beyond_4_gib, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check(t, make_args(t, ragged_batch(t), 4, 0, false));
}

static void check_fp8(selftest_context *t, int32_t pool, int32_t rope_width)
{
    store_keys_args args = make_args(t, ragged_batch(t), pool, rope_width, false);
    args.cache = selftest_fp8_keys(t, &args.batch, SELFTEST_BEFORE_BATCH, WIDTH, pool);
    check(t, args);
}

SELFTEST_CASE(store_keys_fp8_of_tokens, SELFTEST_SMALL)
{
    check_fp8(t, 1, 64);
}

SELFTEST_CASE(store_keys_fp8_of_pools_of_2, SELFTEST_SMALL)
{
    check_fp8(t, 2, 22);
}

SELFTEST_CASE(store_keys_fp8_of_pools_of_4_beyond_4_gib, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check_fp8(t, 4, 0);
}

SELFTEST_CASE(store_keys_fp8_of_pools_of_16, SELFTEST_SMALL)
{
    check_fp8(t, 16, 0);
}

SELFTEST_CASE(store_keys_rotates_at_the_context_limit, SELFTEST_LARGE)
{
    check(t, make_args(t, SELFTEST_BATCH(t, {1048576 - 8192, 8192, SELFTEST_PREFILL}), 1, 64, true));
}

SELFTEST_CASE(store_keys_pools_more_rows_than_a_grid_side, SELFTEST_LARGE)
{
    check(t, make_args(t, SELFTEST_BATCH(t, {3, 262144, SELFTEST_PREFILL}), 4, 0, false));
}

SELFTEST_CASE(store_keys_time_1_row, SELFTEST_TIMED)
{
    check(t, make_args(t, SELFTEST_BATCH(t, {4095, 1, SELFTEST_DECODE}), 1, 64, true));
}

SELFTEST_CASE(store_keys_time_1_row_pooled, SELFTEST_TIMED)
{
    check(t, make_args(t, SELFTEST_BATCH(t, {4095, 1, SELFTEST_DECODE}), 4, 0, false));
}

SELFTEST_CASE(store_keys_time_8192_rows_pooled, SELFTEST_TIMED)
{
    check(t, make_args(t, SELFTEST_BATCH(t, {0, 8192, SELFTEST_PREFILL}), 4, 0, false));
}
