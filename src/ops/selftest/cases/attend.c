/* Sparse attention. Every cache row that a list does not reach past holds NaN, so a kernel that reads a
 * masked row and weighs it by zero fails. */
#include "ops/selftest/case.h"

#include <math.h>

enum { RANK = 512, NOPE = 192 };

typedef struct {
    int32_t n_heads, rope_width, top_k;
    bool is_fp8, has_lse;
    kv_shard shard;
    bool is_peaked; /* Scores then differ by dozens, so the sums are rescaled often and by much. */
} attend_shape;

/* One position from each of `count` equal stretches: rising, distinct and spread over the context. */
static void list_positions(selftest_context *t, int32_t *positions, int32_t count, int32_t length)
{
    for (int64_t i = 0; i < count; i++) {
        int32_t start = (int32_t)(i * length / count), end = (int32_t)((i + 1) * length / count);
        positions[i] = start + selftest_below(t, end - start);
    }
}

/* Keeps the positions that a rank holds, as merge_topk lists them, and returns their number. */
static int32_t keep_own_positions(int32_t *positions, int32_t count, kv_shard shard)
{
    int32_t own_rows = PAGE_TOKENS / shard.size, n_kept = 0;
    for (int32_t i = 0; i < count; i++)
        if (shard_holds(shard, own_rows, positions[i]))
            positions[n_kept++] = positions[i] - shard.rank * own_rows;
    return n_kept;
}

/* A rank's pages end after its own rows. */
static void poison_other_rows(const attend_args *args, kv_shard shard)
{
    for (const batch_seq *seq = args->batch.seqs; seq < args->batch.seqs + args->batch.n_seqs; seq++) {
        const int32_t *pages = args->batch.pages + args->batch.token_info[seq->first_row].first_page;
        for (int32_t row = 0; seq->slot != NO_SLOT && row < seq->position + seq->n_tokens; row++)
            if (row % PAGE_TOKENS >= PAGE_TOKENS / shard.size)
                memset(paged_row(args->cache, pages, row), 0xFF, (size_t)args->cache.row_bytes);
    }
}

static void expect_same_lse(selftest_context *t, const float *lse, int64_t count)
{
    const float *on_gpu = selftest_fetch(t, lse);
    for (int64_t i = 0; i < count; i++)
        selftest_expect(t, on_gpu[i] == lse[i] || fabsf(on_gpu[i] - lse[i]) < 0.01F,
                        "a log-sum-exp is %g, not %g", on_gpu[i], lse[i]);
}

static void check_attend(selftest_context *t, batch_view batch, attend_shape shape)
{
    int64_t n_queries = (int64_t)batch.n_tokens * shape.n_heads, n_listed = 0;
    int32_t width = RANK + shape.rope_width, max_selected = ROUND_UP(shape.top_k, 64);
    int32_t *positions = selftest_blank_ints(t, (int64_t)batch.n_tokens * max_selected);
    int32_t *counts = selftest_blank_ints(t, batch.n_tokens);
    for (int64_t row = 0; row < batch.n_tokens; row++) {
        int32_t length = batch.token_info[row].slot == NO_SLOT ? 0 : batch.token_info[row].position + 1;
        n_listed += counts[row] = MIN(length, shape.top_k);
        list_positions(t, positions + row * max_selected, counts[row], length);
        if (shape.shard.size > 1)
            counts[row] = keep_own_positions(positions + row * max_selected, counts[row], shape.shard);
    }
    attend_args args = {.batch = batch,
                        .positions = positions,
                        .counts = counts,
                        .max_selected = max_selected,
                        .n_heads = shape.n_heads,
                        .kv_rank = RANK,
                        .rope_width = shape.rope_width,
                        .q_rope_stride = NOPE + shape.rope_width,
                        .scale = shape.is_peaked ? 1 : 1.0F / 16};
    /* Scores with a deviation near 3, so that the running maximum moves and few rows dominate. */
    args.q_latent = selftest_random(t, FORMAT_BF16, n_queries * RANK, -6, 6);
    if (shape.rope_width)
        args.q_rope = (bf16 *)selftest_random(t, FORMAT_BF16, n_queries * args.q_rope_stride, -6, 6) + NOPE;
    args.out = selftest_blank(t, FORMAT_BF16, n_queries * RANK);
    args.cache = shape.is_fp8 ? selftest_fp8_latents(t, &batch, SELFTEST_AFTER_BATCH, RANK, shape.rope_width)
                              : selftest_pages(t, &batch, SELFTEST_AFTER_BATCH, width, 1);
    if (shape.shard.size > 1)
        poison_other_rows(&args, shape.shard);
    args.has_lse = shape.has_lse;
    args.lse = shape.has_lse ? selftest_blank(t, FORMAT_F32, n_queries) : NULL;
    selftest_set_work(t, (double)n_listed * args.cache.row_bytes,
                      2.0 * (double)n_listed * shape.n_heads * (width + RANK));
    args.has_old_keys = args.batch.n_tokens % 2 == 1;
    const char *kernel_name = shape.n_heads <= 16 && batch.n_tokens > 1024
                                  ? SELFTEST_EACH(t, "hopper/wgmma", "portable/tiles")
                                  : SELFTEST_EACH(t, "hopper/wgmma", "hopper/mma", "portable/tiles");
    selftest_run(t, OP_ATTEND, kernel_name, &args, sizeof args);
    selftest_expect_close(t, "out", args.out, 5e-3);
    if (shape.has_lse)
        expect_same_lse(t, args.lse, n_queries);
}

static const attend_shape FLASH = {64, 0, 2051}, DSA = {64, 64, 2048};
static const attend_shape FLASH_FP8 = {64, 0, 2051, true}, DSA_FP8 = {64, 64, 2048, true};

static batch_view ragged_batch(selftest_context *t)
{
    return SELFTEST_BATCH(t, {5000, 1, SELFTEST_DECODE, 0}, {0, 1, SELFTEST_PADDING, 0},
                          {63, 1, SELFTEST_DECODE, 0}, {0, 6, SELFTEST_PREFILL, 0},
                          {2040, 14, SELFTEST_PREFILL, 0});
}

static batch_view short_batch(selftest_context *t)
{
    return SELFTEST_BATCH(t, {300, 1, SELFTEST_DECODE, 0}, {0, 1, SELFTEST_PADDING, 0},
                          {0, 2, SELFTEST_PREFILL, 0});
}

SELFTEST_CASE(attend_short_lists_in_splits, SELFTEST_SMALL)
{
    check_attend(t, short_batch(t), (attend_shape){5, 64, 150});
}

SELFTEST_CASE(attend_short_lists_from_fp8, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check_attend(t, short_batch(t), (attend_shape){19, 64, 37, true});
}

SELFTEST_CASE(attend_a_short_prompt_with_many_heads, SELFTEST_SMALL)
{
    check_attend(t, SELFTEST_BATCH(t, {0, 24, SELFTEST_PREFILL, 0}), (attend_shape){70, 0, 19});
}

/* The prefill role keeps each list whole, in blocks of as many heads as there can be. */
SELFTEST_CASE(attend_whole_lists_in_wide_blocks, SELFTEST_SMALL)
{
    batch_view batch = SELFTEST_BATCH(t, {0, 1, SELFTEST_PADDING}, {400, 1});
    selftest_set_role(t, ROLE_PREFILL);
    check_attend(t, batch, (attend_shape){37, 64, 291, .has_lse = true});
    check_attend(t, batch, (attend_shape){67, 0, 33, .is_fp8 = true});
    check_attend(t, batch, (attend_shape){21, 64, 145, .is_fp8 = true});
    check_attend(t, batch, (attend_shape){32, 0, 16});
}

SELFTEST_CASE(attend_peaked_scores, SELFTEST_SMALL)
{
    batch_view batch = SELFTEST_BATCH(t, {200, 1});
    selftest_set_role(t, ROLE_PREFILL);
    check_attend(t, batch, (attend_shape){64, 64, 130, .has_lse = true, .is_peaked = true});
    check_attend(t, batch, (attend_shape){16, 0, 130, .is_peaked = true});
}

SELFTEST_CASE(attend_in_the_decode_role, SELFTEST_SMALL)
{
    selftest_set_role(t, ROLE_DECODE);
    check_attend(t, short_batch(t), (attend_shape){3, 64, 150, .has_lse = true});
}

SELFTEST_CASE(attend_with_lse_in_splits, SELFTEST_SMALL)
{
    check_attend(t, short_batch(t), (attend_shape){5, 64, 150, .has_lse = true});
}

SELFTEST_CASE(attend_with_lse_from_fp8, SELFTEST_SMALL)
{
    check_attend(t, short_batch(t), (attend_shape){19, 0, 37, .is_fp8 = true, .has_lse = true});
}

/* Rank 0 holds all of the shortest contexts, and the last rank none of them. */
SELFTEST_CASE(attend_on_a_shard, SELFTEST_SMALL)
{
    batch_view batch = SELFTEST_BATCH(t, {700, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {6, 3});
    check_attend(t, batch, (attend_shape){3, 64, 600, .has_lse = true, .shard = {0, 8}});
    check_attend(t, batch, (attend_shape){3, 0, 150, .is_fp8 = true, .has_lse = true, .shard = {1, 2}});
}

SELFTEST_CASE(attend_on_real_shards, SELFTEST_REAL)
{
    batch_view batch = ragged_batch(t);
    check_attend(t, batch, (attend_shape){64, 64, 2048, .is_fp8 = true, .has_lse = true, .shard = {7, 8}});
    check_attend(t, batch, (attend_shape){16, 0, 2051, .has_lse = true, .shard = {0, 2}});
}

SELFTEST_CASE(attend_flash_in_splits, SELFTEST_REAL)
{
    check_attend(t, ragged_batch(t), FLASH);
}

SELFTEST_CASE(attend_dsa_in_splits, SELFTEST_REAL)
{
    check_attend(t, ragged_batch(t), DSA);
}

SELFTEST_CASE(attend_flash_from_fp8, SELFTEST_REAL)
{
    check_attend(t, ragged_batch(t), FLASH_FP8);
}

SELFTEST_CASE(attend_dsa_128_rows_from_fp8, SELFTEST_LARGE)
{
    check_attend(t, selftest_batch_of(t, 128, (selftest_seq){2500, 1, SELFTEST_DECODE, 0}), DSA_FP8);
}

SELFTEST_CASE(attend_heads_of_each_rank, SELFTEST_LARGE)
{
    for (int32_t n_heads = 8; n_heads <= 32; n_heads *= 2) {
        check_attend(t, ragged_batch(t), (attend_shape){n_heads, 64, 2048});
        check_attend(t, ragged_batch(t), (attend_shape){n_heads, 0, 2051, .is_fp8 = true});
    }
}

SELFTEST_CASE(attend_few_heads, SELFTEST_LARGE)
{
    check_attend(t, SELFTEST_BATCH(t, {0, 1, SELFTEST_PADDING, 0}, {0, 700, SELFTEST_PREFILL, 0}),
                 (attend_shape){3, 64, 131});
}

SELFTEST_CASE(attend_more_heads_than_a_block, SELFTEST_LARGE)
{
    check_attend(t, ragged_batch(t), (attend_shape){80, 0, 300});
}

SELFTEST_CASE(attend_pages_beyond_4_gib, SELFTEST_LARGE)
{
    selftest_place_state_far(t);
    check_attend(t, ragged_batch(t), DSA);
}

SELFTEST_CASE(attend_more_rows_than_a_short_grid_axis, SELFTEST_LARGE)
{
    check_attend(t, SELFTEST_BATCH(t, {0, 65600, SELFTEST_PREFILL, 0}), (attend_shape){1, 0, 3});
}

SELFTEST_CASE(attend_flash_one_row, SELFTEST_LARGE)
{
    check_attend(t, SELFTEST_BATCH(t, {4098, 1, SELFTEST_DECODE, 0}), FLASH);
}

SELFTEST_CASE(attend_dsa_128_rows, SELFTEST_LARGE)
{
    check_attend(t, selftest_batch_of(t, 128, (selftest_seq){2500, 1, SELFTEST_DECODE, 0}), DSA);
}

SELFTEST_CASE(attend_flash_prefill, SELFTEST_TIMED)
{
    check_attend(t, SELFTEST_BATCH(t, {0, 8192, SELFTEST_PREFILL, 0}), FLASH);
}

SELFTEST_CASE(attend_dsa_prefill_from_fp8, SELFTEST_TIMED)
{
    check_attend(t, SELFTEST_BATCH(t, {0, 8192, SELFTEST_PREFILL, 0}), DSA_FP8);
}

SELFTEST_CASE(attend_dsa_prefill, SELFTEST_TIMED)
{
    check_attend(t, SELFTEST_BATCH(t, {0, 8192, SELFTEST_PREFILL, 0}), DSA);
}
