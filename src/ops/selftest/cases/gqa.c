/* Grouped-query attention. Every cache row past a sequence's end holds NaN. */
#include "ops/selftest/case.h"

typedef struct {
    int32_t n_heads, n_kv_heads, head_dim;
} gqa_shape;

static const gqa_shape QWEN3_8B = {32, 8, 128}, SMOLLM2 = {9, 3, 64};

/* In this batch, prefill tiles straddle sequences, and two chunks cross into a new page. */
static batch_view ragged_batch(selftest_context *t)
{
    return SELFTEST_BATCH(t, {300, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {63, 1, SELFTEST_DECODE},
                          {64, 1, SELFTEST_DECODE}, {0, 7, SELFTEST_PREFILL}, {121, 13, SELFTEST_PREFILL},
                          {5, 1, SELFTEST_PREFILL}, {62, 3, SELFTEST_PREFILL});
}

/* ---- Storing ---- */

static void check_store(selftest_context *t, batch_view batch, gqa_shape shape, bool has_norms)
{
    int32_t q_width = shape.n_heads * shape.head_dim, kv_width = 2 * shape.n_kv_heads * shape.head_dim;
    store_kv_args args = {
        .batch = batch,
        .queries = selftest_random(t, FORMAT_BF16, (int64_t)batch.n_tokens * q_width, -3, 3),
        /* Small enough for norm_eps to matter. */
        .kv = selftest_random(t, FORMAT_BF16, (int64_t)batch.n_tokens * kv_width, -0.5F, 0.5F),
        .q_norm = has_norms ? selftest_random(t, FORMAT_F32, shape.head_dim, 0.5F, 1.5F) : NULL,
        .k_norm = has_norms ? selftest_random(t, FORMAT_F32, shape.head_dim, 0.5F, 1.5F) : NULL,
        .cache = selftest_pages(t, &batch, SELFTEST_BEFORE_BATCH, kv_width, 1),
        .rope = selftest_rope(t, shape.head_dim, false),
        .n_heads = shape.n_heads,
        .n_kv_heads = shape.n_kv_heads,
        .norm_eps = 0.05F,
    };
    selftest_set_work(t, 4.0 * batch.n_tokens * (q_width + kv_width), 0);
    selftest_run(t, OP_STORE_KV, "portable/store_kv", &args, sizeof args);
    selftest_expect_close(t, "queries", args.queries, 1e-3);
    selftest_expect_close(t, "cache", args.cache.base, 1e-3);
}

SELFTEST_CASE(store_kv_with_norms, SELFTEST_SMALL)
{
    check_store(t, ragged_batch(t), (gqa_shape){4, 2, 128}, true);
}

SELFTEST_CASE(store_kv_with_heads_of_80, SELFTEST_SMALL)
{
    check_store(t, ragged_batch(t), (gqa_shape){5, 1, 80}, true);
}

SELFTEST_CASE(store_kv_without_norms_beyond_4_gib, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check_store(t, ragged_batch(t), SMOLLM2, false);
}

SELFTEST_CASE(store_kv_without_queries, SELFTEST_SMALL)
{
    batch_view batch = ragged_batch(t);
    void *kv = selftest_random(t, FORMAT_BF16, (int64_t)batch.n_tokens * 2 * 3 * 64, -1, 1);
    store_kv_args args = {batch, .queries = kv, .kv = kv, .n_kv_heads = 3, .norm_eps = 0.05F};
    args.k_norm = selftest_random(t, FORMAT_F32, 64, 0.5F, 1.5F);
    args.cache = selftest_pages(t, &batch, SELFTEST_BEFORE_BATCH, 2 * 3 * 64, 1);
    args.rope = selftest_rope(t, 64, false);
    selftest_run(t, OP_STORE_KV, "portable/store_kv", &args, sizeof args);
    selftest_expect_equal(t, "kv", args.kv);
    selftest_expect_close(t, "cache", args.cache.base, 1e-3);
}

SELFTEST_CASE(store_kv_more_rows_than_a_grid_side, SELFTEST_LARGE)
{
    check_store(t, SELFTEST_BATCH(t, {60000, 66000}), (gqa_shape){1, 1, 64}, true);
}

/* ---- Attending ---- */

static const char SCALAR_KERNEL[] = "portable/gqa", TILES_KERNEL[] = "portable/tiles";
/* The matrix units take the softmax weights in BF16, as in `attend` and `patch_attend`. */
static const double TILES_TOLERANCE = 5e-3;

static gqa_args make_args(selftest_context *t, batch_view batch, gqa_shape shape)
{
    int64_t n_values = (int64_t)batch.n_tokens * shape.n_heads * shape.head_dim;
    return (gqa_args){
        .batch = batch,
        /* Scores with a deviation near 3, so that the running maximum moves and few keys dominate. */
        .queries = selftest_random(t, FORMAT_BF16, n_values, -8, 8),
        .out = selftest_blank(t, FORMAT_BF16, n_values),
        .cache = selftest_pages(t, &batch, SELFTEST_AFTER_BATCH, 2 * shape.n_kv_heads * shape.head_dim, 1),
        .n_heads = shape.n_heads,
        .n_kv_heads = shape.n_kv_heads,
        .head_dim = shape.head_dim,
        .scale = 0.11F,
    };
}

static void check(selftest_context *t, batch_view batch, gqa_shape shape)
{
    gqa_args args = make_args(t, batch, shape);
    double n_pairs = 0, n_rows_read = 0;
    for (int32_t row = 0; row < batch.n_tokens; row++) {
        n_pairs += batch.token_info[row].position + 1;
        n_rows_read += row < batch.n_decode_tokens ? batch.token_info[row].position + 1 : 0;
    }
    selftest_set_work(t, n_rows_read * args.cache.row_bytes, 4 * n_pairs * shape.n_heads * shape.head_dim);
    bool only_decodes = batch.n_decode_tokens == batch.n_tokens && !is_verify_step(&batch);
    const char *name = only_decodes ? SCALAR_KERNEL : SELFTEST_EACH(t, SCALAR_KERNEL, TILES_KERNEL);
    selftest_run(t, OP_GQA, name, &args, sizeof args);
    selftest_expect_close(t, "out", args.out, strcmp(name, TILES_KERNEL) == 0 ? TILES_TOLERANCE : 1e-3);
}

SELFTEST_CASE(gqa_in_groups_of_3, SELFTEST_SMALL)
{
    check(t, ragged_batch(t), SMOLLM2);
}

SELFTEST_CASE(gqa_without_groups_beyond_4_gib, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check(t, ragged_batch(t), (gqa_shape){2, 2, 128});
}

SELFTEST_CASE(gqa_with_a_group_larger_than_a_tile, SELFTEST_SMALL)
{
    check(t, ragged_batch(t), (gqa_shape){35, 1, 64});
}

SELFTEST_CASE(gqa_with_more_splits_than_pages, SELFTEST_SMALL)
{
    batch_view batch =
        SELFTEST_BATCH(t, {2500, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {3, 1, SELFTEST_DECODE});
    batch.max_length = 1 << 20;
    check(t, batch, (gqa_shape){4, 2, 128});
}

SELFTEST_CASE(gqa_within_one_page, SELFTEST_SMALL)
{
    check(t, SELFTEST_BATCH(t, {0, 1, SELFTEST_PADDING}, {63, 1, SELFTEST_DECODE}, {0, 21, SELFTEST_PREFILL}),
          (gqa_shape){4, 2, 128});
}

SELFTEST_CASE(gqa_of_a_verify_step, SELFTEST_SMALL)
{
    const selftest_seq seqs[] = {{190, 5}, {0, 1, SELFTEST_PADDING}, {62, 3}, {7, 1}};
    check(t, selftest_verify_batch(t, seqs, COUNT_OF(seqs), 5), (gqa_shape){8, 2, 128});
}

/* A tile has 12 rows, so tiles straddle sequences and their padding. */
SELFTEST_CASE(gqa_of_the_widest_verify_step, SELFTEST_SMALL)
{
    const selftest_seq seqs[] = {{113, MAX_DRAFTS + 1}, {0, 1, SELFTEST_PADDING}, {0, 13}, {31, 2}};
    check(t, selftest_verify_batch(t, seqs, COUNT_OF(seqs), MAX_DRAFTS + 1), (gqa_shape){5, 1, 64});
}

SELFTEST_CASE(gqa_with_a_group_in_two_tiles, SELFTEST_SMALL)
{
    check(t, SELFTEST_BATCH(t, {33, 1, SELFTEST_DECODE}, {63, 2, SELFTEST_PREFILL}), (gqa_shape){134, 2, 64});
}

/* There are too many tiles for any to be split. */
SELFTEST_CASE(gqa_of_a_long_piece, SELFTEST_SMALL)
{
    check(t, SELFTEST_BATCH(t, {0, 135, SELFTEST_PREFILL}), (gqa_shape){34, 2, 64});
}

/* The fault: a tile's queries all pass over every sequence's values, and a weight of zero keeps a NaN. */
SELFTEST_CASE(gqa_keeps_a_nan_within_its_sequence, SELFTEST_SMALL)
{
    gqa_args args =
        make_args(t, SELFTEST_BATCH(t, {0, 2, SELFTEST_PREFILL}, {0, 3, SELFTEST_PREFILL}), SMOLLM2);
    memset(paged_row(args.cache, args.batch.pages + args.batch.token_info[0].first_page, 0), 0xFF,
           args.cache.row_bytes);
    selftest_run(t, OP_GQA, SELFTEST_EACH(t, SCALAR_KERNEL, TILES_KERNEL), &args, sizeof args);
    const bf16 *out = selftest_fetch(t, args.out);
    for (int32_t i = 0, width = SMOLLM2.n_heads * SMOLLM2.head_dim; i < 5 * width; i++)
        selftest_expect(t, (magnitude_bits(bf16_to_float(out[i])) > 0x7F800000) == (i < 2 * width),
                        "out[%d] is %g", i, bf16_to_float(out[i]));
}

SELFTEST_CASE(gqa_real_mixed_batch, SELFTEST_LARGE)
{
    enum { N_GENERATING = 100 };
    selftest_seq seqs[N_GENERATING + 2] = {[N_GENERATING] = {0, 700, SELFTEST_PREFILL},
                                           {4002, 133, SELFTEST_PREFILL}};
    for (int32_t i = 0; i < N_GENERATING; i++)
        seqs[i] = (selftest_seq){selftest_below(t, 3000), 1, SELFTEST_DECODE};
    check(t, selftest_batch(t, seqs, N_GENERATING + 2), QWEN3_8B);
}

SELFTEST_CASE(gqa_one_row_of_32k_tokens, SELFTEST_LARGE)
{
    check(t, SELFTEST_BATCH(t, {32767, 1, SELFTEST_DECODE}), QWEN3_8B);
}

SELFTEST_CASE(gqa_time_128_rows_of_2k_tokens, SELFTEST_TIMED)
{
    check(t, selftest_batch_of(t, 128, (selftest_seq){2047, 1, SELFTEST_DECODE}), QWEN3_8B);
}

SELFTEST_CASE(gqa_time_prompt_of_4k_tokens, SELFTEST_TIMED)
{
    check(t, SELFTEST_BATCH(t, {0, 4096, SELFTEST_PREFILL}), QWEN3_8B);
}

/* ---- Draft blocks ---- */

typedef struct {
    int32_t size, window;
    bool is_causal;
} block_shape;

static void check_block(selftest_context *t, batch_view batch, gqa_shape shape, block_shape block)
{
    int64_t n_rows = (int64_t)batch.n_tokens * block.size, n_values = n_rows * shape.n_heads * shape.head_dim;
    int32_t kv_width = 2 * shape.n_kv_heads * shape.head_dim;
    block_attend_args args = {batch,
                              .block_size = block.size,
                              .n_heads = shape.n_heads,
                              .n_kv_heads = shape.n_kv_heads,
                              .window = block.window,
                              .is_causal = block.is_causal,
                              .norm_eps = 0.05F,
                              .scale = 0.11F};
    args.queries = selftest_random(t, FORMAT_BF16, n_values, -1, 1);
    args.kv = selftest_random(t, FORMAT_BF16, n_rows * kv_width, -1, 1);
    args.out = selftest_blank(t, FORMAT_BF16, n_values);
    /* These make the scores as spread as in make_args(), and the block's keys as large as the cached ones. */
    args.q_norm = selftest_random(t, FORMAT_F32, shape.head_dim, 3, 6);
    args.k_norm = selftest_random(t, FORMAT_F32, shape.head_dim, 0.4F, 0.8F);
    args.cache = selftest_pages(t, &batch, SELFTEST_AFTER_BATCH, kv_width, 1);
    args.rope = selftest_rope(t, shape.head_dim, false);
    double n_rows_read = 0;
    for (int32_t i = 0; i < batch.n_tokens; i++)
        n_rows_read += MIN(batch.token_info[i].position + 1, block.window > 0 ? block.window : INT32_MAX);
    selftest_set_work(t, n_rows_read * args.cache.row_bytes,
                      4 * n_rows_read * block.size * shape.n_heads * shape.head_dim);
    selftest_run(t, OP_BLOCK_ATTEND, TILES_KERNEL, &args, sizeof args);
    selftest_expect_close(t, "queries", args.queries, 1e-3);
    selftest_expect_close(t, "kv", args.kv, 1e-3);
    selftest_expect_close(t, "out", args.out, TILES_TOLERANCE);
}

/* The contexts end just before, at and after the end of a page. */
static batch_view ragged_contexts(selftest_context *t)
{
    return SELFTEST_BATCH(t, {300, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {62, 1, SELFTEST_DECODE},
                          {63, 1, SELFTEST_DECODE}, {64, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_DECODE});
}

SELFTEST_CASE(block_attend_to_the_whole_context, SELFTEST_SMALL)
{
    check_block(t, ragged_contexts(t), (gqa_shape){8, 2, 128}, (block_shape){.size = 8});
}

SELFTEST_CASE(block_attend_within_a_window_beyond_4_gib, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check_block(t, ragged_contexts(t), (gqa_shape){3, 3, 64}, (block_shape){.size = 5, .window = 37});
}

SELFTEST_CASE(block_attend_causally_in_several_tiles, SELFTEST_SMALL)
{
    check_block(t, ragged_contexts(t), (gqa_shape){7, 1, 64},
                (block_shape){.size = 16, .window = 130, .is_causal = true});
}

/* The block's keys span several stages, and the first causal queries see none in the last split. */
SELFTEST_CASE(block_attend_with_the_largest_block_and_the_least, SELFTEST_SMALL)
{
    batch_view batch = SELFTEST_BATCH(t, {70, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_DECODE});
    check_block(t, batch, (gqa_shape){3, 1, 64}, (block_shape){.size = MAX_BLOCK_SIZE, .is_causal = true});
    check_block(t, batch, (gqa_shape){1, 1, 128}, (block_shape){.size = MAX_BLOCK_SIZE - 1, .window = 1});
    check_block(t, batch, (gqa_shape){2, 2, 64}, (block_shape){.size = 1, .window = 71});
}

SELFTEST_CASE(block_attend_real_heads, SELFTEST_REAL)
{
    check_block(t, SELFTEST_BATCH(t, {5000, 1, SELFTEST_DECODE}, {900, 1, SELFTEST_DECODE}), QWEN3_8B,
                (block_shape){.size = 8});
}

SELFTEST_CASE(block_attend_time_32k_tokens, SELFTEST_TIMED)
{
    check_block(t, SELFTEST_BATCH(t, {32767, 1, SELFTEST_DECODE}), QWEN3_8B, (block_shape){.size = 8});
}
