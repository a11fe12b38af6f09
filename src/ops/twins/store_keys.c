#include "ops/twin.h"

enum { WIDTH = 128 };

/* The two sides round sums that differ in their last bits, and with pools they do so twice. */
static const double TOLERANCE = 1e-3;

static store_keys_args make_args(twin *t, batch_view batch, int32_t pool, int32_t rope_width,
                                 bool interleaved)
{
    store_keys_args args = {.batch = batch, .width = WIDTH, .pool = pool, .norm_eps = 1e-6F};
    args.norm = twin_random(t, FORMAT_F32, WIDTH, 0.5F, 1.5F);
    args.norm_bias = twin_random(t, FORMAT_F32, WIDTH, -0.3F, 0.3F);
    args.cache = twin_pages(t, &batch, TWIN_BEFORE_BATCH, WIDTH, pool);
    if (rope_width > 0)
        args.rope = twin_rope(t, rope_width, interleaved);
    if (pool > 1) {
        args.pool_bias = twin_random(t, FORMAT_F32, (int64_t)pool * WIDTH, -1, 1);
        args.open_pool = twin_slots(t, &batch, FORMAT_BF16, (int64_t)(pool - 1) * 2 * WIDTH, 2);
    }
    return args;
}

/* The part of a slot past its open pool is compared too, so neither side may write there. */
static void check(twin *t, store_keys_args args)
{
    int64_t n_values = (int64_t)args.batch.n_rows * WIDTH;
    args.keys = twin_random(t, FORMAT_BF16, n_values, -2, 3);
    args.gates = args.pool > 1 ? twin_random(t, FORMAT_BF16, n_values, -4, 4) : NULL;
    twin_set_work(t, (double)n_values * sizeof(bf16) * (args.pool > 1 ? 2 + 1.0 / args.pool : 2), 0);
    twin_run(t, OP_STORE_KEYS, "portable/store_keys", &args, sizeof args);
    if (args.cache.is_fp8)
        twin_expect_fp8_keys(t, &args.batch, args.cache, WIDTH);
    else
        twin_expect_close(t, "cache", args.cache.base, TOLERANCE);
    if (args.pool > 1)
        twin_expect_close(t, "open pool", args.open_pool.base, TOLERANCE);
}

/* Its padding rows must leave alone the spare slots and pages, which hold poison. */
static batch_view ragged_batch(twin *t)
{
    return TWIN_BATCH(t, {63, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {64, 1, TWIN_GENERATING},
                      {0, 1, TWIN_PADDING}, {0, 37, TWIN_PROMPT}, {61, 70, TWIN_PROMPT}, {5, 1, TWIN_PROMPT});
}

TWIN_CASE(store_keys_tries_a_round_and_then_keeps_it, TWIN_SMALL)
{
    static const twin_seq seqs[] = {{60, 6}, {61, 1}, {62, 5}, {63, 2}, {0, 1, TWIN_PADDING}};
    store_keys_args args = make_args(t, twin_round(t, seqs, COUNT_OF(seqs), 6), 4, 0, false);
    args.is_trial = true;
    check(t, args);
    args.is_trial = false;
    check(t, args);
}

TWIN_CASE(store_keys_rotates_adjacent_pairs, TWIN_SMALL)
{
    check(t, make_args(t, ragged_batch(t), 1, 64, true));
}

TWIN_CASE(store_keys_rotates_halves, TWIN_SMALL)
{
    check(t, make_args(t, ragged_batch(t), 1, 64, false));
}

TWIN_CASE(store_keys_rotates_before_pooling, TWIN_SMALL)
{
    check(t, make_args(t, ragged_batch(t), 4, 22, false));
}

/* One piece for each place to start in a pool and each of some lengths. Most read the slot's open pool
 * and then overwrite it. */
static void check_every_alignment(twin *t, int32_t pool)
{
    enum { N_LENGTHS = 7, MAX_POOL = 16 };
    const int32_t lengths[N_LENGTHS] = {1, 2, 3, pool - 1, pool, pool + 1, 3 * pool - 1};
    twin_seq seqs[MAX_POOL * N_LENGTHS];
    for (int32_t i = 0; i < pool * N_LENGTHS; i++)
        seqs[i] = (twin_seq){PAGE_TOKENS - pool + i / N_LENGTHS, lengths[i % N_LENGTHS], TWIN_PROMPT};
    check(t, make_args(t, twin_batch(t, seqs, pool * N_LENGTHS), pool, 0, false));
}

TWIN_CASE(store_keys_pools_of_2_at_every_alignment, TWIN_SMALL)
{
    check_every_alignment(t, 2);
}

TWIN_CASE(store_keys_pools_of_4_at_every_alignment, TWIN_SMALL)
{
    check_every_alignment(t, 4);
}

TWIN_CASE(store_keys_pools_of_8_at_every_alignment, TWIN_SMALL)
{
    check_every_alignment(t, 8);
}

TWIN_CASE(store_keys_pools_of_16_at_every_alignment, TWIN_SMALL)
{
    check_every_alignment(t, 16);
}

/* From a slot full of NaN, an unfinished pool must survive from one step to the next. */
TWIN_CASE(store_keys_carries_the_open_pool_between_steps, TWIN_SMALL)
{
    const int32_t lengths[] = {6, 1, 1, 1, 1, 1, 1, 1, 6, 3, 9};
    twin_reserve(t, 1, PAGE_TOKENS);
    store_keys_args args = make_args(t, TWIN_BATCH(t, {0, 1, TWIN_PROMPT}), 4, 0, false);
    for (int32_t i = 0, position = 0; i < (int32_t)COUNT_OF(lengths); position += lengths[i++]) {
        args.batch = TWIN_BATCH(t, {position, lengths[i], lengths[i] > 1 ? TWIN_PROMPT : TWIN_GENERATING});
        check(t, args);
    }
}

TWIN_CASE(store_keys_reaches_state_beyond_4_gib, TWIN_SMALL)
{
    twin_place_state_far(t);
    check(t, make_args(t, ragged_batch(t), 4, 0, false));
}

static void check_fp8(twin *t, int32_t pool, int32_t rope_width)
{
    store_keys_args args = make_args(t, ragged_batch(t), pool, rope_width, false);
    args.cache = twin_fp8_keys(t, &args.batch, TWIN_BEFORE_BATCH, WIDTH, pool);
    check(t, args);
}

TWIN_CASE(store_keys_fp8_of_tokens, TWIN_SMALL)
{
    check_fp8(t, 1, 64);
}

TWIN_CASE(store_keys_fp8_of_pools_of_2, TWIN_SMALL)
{
    check_fp8(t, 2, 22);
}

TWIN_CASE(store_keys_fp8_of_pools_of_4_beyond_4_gib, TWIN_SMALL)
{
    twin_place_state_far(t);
    check_fp8(t, 4, 0);
}

TWIN_CASE(store_keys_fp8_of_pools_of_16, TWIN_SMALL)
{
    check_fp8(t, 16, 0);
}

TWIN_CASE(store_keys_rotates_at_the_context_limit, TWIN_LARGE)
{
    check(t, make_args(t, TWIN_BATCH(t, {1048576 - 8192, 8192, TWIN_PROMPT}), 1, 64, true));
}

TWIN_CASE(store_keys_pools_more_rows_than_a_grid_side, TWIN_LARGE)
{
    check(t, make_args(t, TWIN_BATCH(t, {3, 262144, TWIN_PROMPT}), 4, 0, false));
}

TWIN_CASE(store_keys_time_1_row, TWIN_TIMED)
{
    check(t, make_args(t, TWIN_BATCH(t, {4095, 1, TWIN_GENERATING}), 1, 64, true));
}

TWIN_CASE(store_keys_time_1_row_pooled, TWIN_TIMED)
{
    check(t, make_args(t, TWIN_BATCH(t, {4095, 1, TWIN_GENERATING}), 4, 0, false));
}

TWIN_CASE(store_keys_time_8192_rows_pooled, TWIN_TIMED)
{
    check(t, make_args(t, TWIN_BATCH(t, {0, 8192, TWIN_PROMPT}), 4, 0, false));
}
