#include "ops/selftest/case.h"

static store_latent_args make_args(selftest_context *t, batch_view batch, int32_t q_rank, int32_t kv_rank,
                                   rope_view rope)
{
    int64_t n_tokens = batch.n_tokens;
    return (store_latent_args){
        .batch = batch,
        .q_latent = selftest_random(t, FORMAT_BF16, n_tokens * q_rank, -3, 3),
        /* Small enough for norm_eps to matter. */
        .kv = selftest_random(t, FORMAT_BF16, n_tokens * (kv_rank + rope.width), -0.5F, 0.5F),
        .q_norm = selftest_random(t, FORMAT_F32, q_rank, 0.5F, 1.5F),
        .kv_norm = selftest_random(t, FORMAT_F32, kv_rank, 0.5F, 1.5F),
        .rope = rope,
        .q_rank = q_rank,
        .kv_rank = kv_rank,
        .norm_eps = 0.05F,
    };
}

static void run(selftest_context *t, const store_latent_args *args)
{
    selftest_set_work(t, 4.0 * args->batch.n_tokens * (args->q_rank + args->kv_rank + args->rope.width), 0);
    selftest_run(t, OP_STORE_LATENT, "portable/store_latent", args, sizeof *args);
    selftest_expect_close(t, "q_latent", args->q_latent, 1e-3);
}

static void check_store_latent(selftest_context *t, batch_view batch, int32_t q_rank, int32_t kv_rank,
                               rope_view rope)
{
    store_latent_args args = make_args(t, batch, q_rank, kv_rank, rope);
    args.cache = selftest_pages(t, &batch, SELFTEST_BEFORE_BATCH, kv_rank + rope.width, 1);
    run(t, &args);
    selftest_expect_close(t, "cache", args.cache.base, 1e-3);
}

/* The norm's weights make each block's scale a fifth of the one before it. */
static void check_fp8(selftest_context *t, batch_view batch, int32_t q_rank, int32_t kv_rank, rope_view rope)
{
    store_latent_args args = make_args(t, batch, q_rank, kv_rank, rope);
    for (int32_t i = 0; i < kv_rank; i++)
        for (int32_t block = 0; block < i / FP8_BLOCK; block++)
            ((float *)args.kv_norm)[i] /= 5;
    args.cache = selftest_fp8_latents(t, &batch, SELFTEST_BEFORE_BATCH, kv_rank, rope.width);
    run(t, &args);
    selftest_expect_fp8_latents(t, &batch, args.cache, kv_rank, rope.width);
}

static batch_view mixed_batch(selftest_context *t)
{
    return SELFTEST_BATCH(t, {64, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {0, 3}, {125, 6});
}

SELFTEST_CASE(store_latent_without_rope, SELFTEST_SMALL)
{
    check_store_latent(t, mixed_batch(t), 1536, 512, selftest_rope(t, 0, false));
}

SELFTEST_CASE(store_latent_with_more_pairs_than_threads, SELFTEST_SMALL)
{
    check_store_latent(t, mixed_batch(t), 24, 72, selftest_rope(t, 136, false));
}

SELFTEST_CASE(store_latent_keeps_only_its_shard, SELFTEST_SMALL)
{
    store_latent_args args = make_args(t, mixed_batch(t), 24, 72, selftest_rope(t, 8, false));
    args.cache = selftest_pages(t, &args.batch, SELFTEST_BEFORE_BATCH, 72 + 8, 1);
    args.shard = (kv_shard){.rank = 31, .size = 32};
    args.cache.rows_per_page /= args.shard.size;
    run(t, &args);
    selftest_expect_close(t, "cache", args.cache.base, 1e-3);
}

SELFTEST_CASE(store_latent_beyond_4_gib, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check_store_latent(t, mixed_batch(t), 128, 512, selftest_rope(t, 64, true));
}

SELFTEST_CASE(store_latent_fp8_without_rope, SELFTEST_SMALL)
{
    check_fp8(t, mixed_batch(t), 1536, 512, selftest_rope(t, 0, false));
}

SELFTEST_CASE(store_latent_fp8_with_a_short_last_block, SELFTEST_SMALL)
{
    check_fp8(t, mixed_batch(t), 24, 200, selftest_rope(t, 16, false));
}

SELFTEST_CASE(store_latent_fp8_beyond_4_gib, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check_fp8(t, mixed_batch(t), 128, 512, selftest_rope(t, 64, true));
}

SELFTEST_CASE(store_latent_decode, SELFTEST_LARGE)
{
    check_store_latent(t, SELFTEST_BATCH(t, {8000, 1, SELFTEST_DECODE}), 2048, 512,
                       selftest_rope(t, 64, true));
}

SELFTEST_CASE(store_latent_prefill, SELFTEST_TIMED)
{
    check_store_latent(t, SELFTEST_BATCH(t, {0, 8192}), 1536, 512, selftest_rope(t, 0, false));
}

SELFTEST_CASE(store_latent_more_rows_than_a_grid_side, SELFTEST_LARGE)
{
    check_store_latent(t, SELFTEST_BATCH(t, {200000, 66000}), 16, 16, selftest_rope(t, 16, true));
}
