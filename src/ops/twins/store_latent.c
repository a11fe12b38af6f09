#include "ops/twin.h"

static store_latent_args make_args(twin *t, batch_view batch, int32_t q_rank, int32_t kv_rank, rope_view rope)
{
    int64_t n_rows = batch.n_rows;
    return (store_latent_args){
        .batch = batch,
        .q_latent = twin_random(t, FORMAT_BF16, n_rows * q_rank, -3, 3),
        /* Small enough for norm_eps to matter. */
        .kv = twin_random(t, FORMAT_BF16, n_rows * (kv_rank + rope.width), -0.5F, 0.5F),
        .q_norm = twin_random(t, FORMAT_F32, q_rank, 0.5F, 1.5F),
        .kv_norm = twin_random(t, FORMAT_F32, kv_rank, 0.5F, 1.5F),
        .rope = rope,
        .q_rank = q_rank,
        .kv_rank = kv_rank,
        .norm_eps = 0.05F,
    };
}

static void run(twin *t, const store_latent_args *args)
{
    twin_set_work(t, 4.0 * args->batch.n_rows * (args->q_rank + args->kv_rank + args->rope.width), 0);
    twin_run(t, OP_STORE_LATENT, "portable/store_latent", args, sizeof *args);
    twin_expect_close(t, "q_latent", args->q_latent, 1e-3);
}

static void check_store_latent(twin *t, batch_view batch, int32_t q_rank, int32_t kv_rank, rope_view rope)
{
    store_latent_args args = make_args(t, batch, q_rank, kv_rank, rope);
    args.cache = twin_pages(t, &batch, TWIN_BEFORE_BATCH, kv_rank + rope.width, 1);
    run(t, &args);
    twin_expect_close(t, "cache", args.cache.base, 1e-3);
}

/* The norm's weights make each block's scale a fifth of the one before it. */
static void check_fp8(twin *t, batch_view batch, int32_t q_rank, int32_t kv_rank, rope_view rope)
{
    store_latent_args args = make_args(t, batch, q_rank, kv_rank, rope);
    for (int32_t i = 0; i < kv_rank; i++)
        for (int32_t block = 0; block < i / FP8_BLOCK; block++)
            ((float *)args.kv_norm)[i] /= 5;
    args.cache = twin_fp8_latents(t, &batch, TWIN_BEFORE_BATCH, kv_rank, rope.width);
    run(t, &args);
    twin_expect_fp8_latents(t, &batch, args.cache, kv_rank, rope.width);
}

static batch_view mixed_batch(twin *t)
{
    return TWIN_BATCH(t, {64, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {0, 3}, {125, 6});
}

TWIN_CASE(store_latent_without_rope, TWIN_SMALL)
{
    check_store_latent(t, mixed_batch(t), 1536, 512, twin_rope(t, 0, false));
}

TWIN_CASE(store_latent_with_more_pairs_than_threads, TWIN_SMALL)
{
    check_store_latent(t, mixed_batch(t), 24, 72, twin_rope(t, 136, false));
}

TWIN_CASE(store_latent_beyond_4_gib, TWIN_SMALL)
{
    twin_place_state_far(t);
    check_store_latent(t, mixed_batch(t), 128, 512, twin_rope(t, 64, true));
}

TWIN_CASE(store_latent_fp8_without_rope, TWIN_SMALL)
{
    check_fp8(t, mixed_batch(t), 1536, 512, twin_rope(t, 0, false));
}

TWIN_CASE(store_latent_fp8_with_a_short_last_block, TWIN_SMALL)
{
    check_fp8(t, mixed_batch(t), 24, 200, twin_rope(t, 16, false));
}

TWIN_CASE(store_latent_fp8_beyond_4_gib, TWIN_SMALL)
{
    twin_place_state_far(t);
    check_fp8(t, mixed_batch(t), 128, 512, twin_rope(t, 64, true));
}

TWIN_CASE(store_latent_decode, TWIN_LARGE)
{
    check_store_latent(t, TWIN_BATCH(t, {8000, 1, TWIN_GENERATING}), 2048, 512, twin_rope(t, 64, true));
}

TWIN_CASE(store_latent_prefill, TWIN_TIMED)
{
    check_store_latent(t, TWIN_BATCH(t, {0, 8192}), 1536, 512, twin_rope(t, 0, false));
}

TWIN_CASE(store_latent_more_rows_than_a_grid_side, TWIN_LARGE)
{
    check_store_latent(t, TWIN_BATCH(t, {200000, 66000}), 16, 16, twin_rope(t, 16, true));
}
