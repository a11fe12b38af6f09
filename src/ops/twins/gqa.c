/* Grouped-query attention. Every cache row past a sequence's end holds NaN. */
#include "ops/twin.h"

typedef struct {
    int32_t n_heads, n_kv_heads, head_dim;
} gqa_shape;

static const gqa_shape QWEN3_8B = {32, 8, 128}, SMOLLM2 = {9, 3, 64};

/* Its prompts' tiles straddle sequences, and two of its pieces cross into a new page. */
static batch_view ragged_batch(twin *t)
{
    return TWIN_BATCH(t, {300, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {63, 1, TWIN_GENERATING},
                      {64, 1, TWIN_GENERATING}, {0, 7, TWIN_PROMPT}, {121, 13, TWIN_PROMPT},
                      {5, 1, TWIN_PROMPT}, {62, 3, TWIN_PROMPT});
}

/* ---- Storing ---- */

static void check_store(twin *t, batch_view batch, gqa_shape shape, bool has_norms)
{
    int32_t q_width = shape.n_heads * shape.head_dim, kv_width = 2 * shape.n_kv_heads * shape.head_dim;
    store_kv_args args = {
        .batch = batch,
        .queries = twin_random(t, FORMAT_BF16, (int64_t)batch.n_rows * q_width, -3, 3),
        /* Small enough for norm_eps to matter. */
        .kv = twin_random(t, FORMAT_BF16, (int64_t)batch.n_rows * kv_width, -0.5F, 0.5F),
        .q_norm = has_norms ? twin_random(t, FORMAT_F32, shape.head_dim, 0.5F, 1.5F) : NULL,
        .k_norm = has_norms ? twin_random(t, FORMAT_F32, shape.head_dim, 0.5F, 1.5F) : NULL,
        .cache = twin_pages(t, &batch, TWIN_BEFORE_BATCH, kv_width, 1),
        .rope = twin_rope(t, shape.head_dim, false),
        .n_heads = shape.n_heads,
        .n_kv_heads = shape.n_kv_heads,
        .norm_eps = 0.05F,
    };
    twin_set_work(t, 4.0 * batch.n_rows * (q_width + kv_width), 0);
    twin_run(t, OP_STORE_KV, "portable/store_kv", &args, sizeof args);
    twin_expect_close(t, "queries", args.queries, 1e-3);
    twin_expect_close(t, "cache", args.cache.base, 1e-3);
}

TWIN_CASE(store_kv_with_norms, TWIN_SMALL)
{
    check_store(t, ragged_batch(t), (gqa_shape){4, 2, 128}, true);
}

TWIN_CASE(store_kv_with_heads_of_80, TWIN_SMALL)
{
    check_store(t, ragged_batch(t), (gqa_shape){5, 1, 80}, true);
}

TWIN_CASE(store_kv_without_norms_beyond_4_gib, TWIN_SMALL)
{
    twin_place_state_far(t);
    check_store(t, ragged_batch(t), SMOLLM2, false);
}

TWIN_CASE(store_kv_more_rows_than_a_grid_side, TWIN_LARGE)
{
    check_store(t, TWIN_BATCH(t, {60000, 66000}), (gqa_shape){1, 1, 64}, true);
}

/* ---- Attending ---- */

static gqa_args make_args(twin *t, batch_view batch, gqa_shape shape)
{
    int64_t n_values = (int64_t)batch.n_rows * shape.n_heads * shape.head_dim;
    return (gqa_args){
        .batch = batch,
        /* Scores with a deviation near 3, so that the running maximum moves and few keys dominate. */
        .queries = twin_random(t, FORMAT_BF16, n_values, -8, 8),
        .out = twin_blank(t, FORMAT_BF16, n_values),
        .cache = twin_pages(t, &batch, TWIN_AFTER_BATCH, 2 * shape.n_kv_heads * shape.head_dim, 1),
        .n_heads = shape.n_heads,
        .n_kv_heads = shape.n_kv_heads,
        .head_dim = shape.head_dim,
        .scale = 0.11F,
    };
}

static void check(twin *t, batch_view batch, gqa_shape shape)
{
    gqa_args args = make_args(t, batch, shape);
    double n_pairs = 0, n_rows_read = 0;
    for (int32_t row = 0; row < batch.n_rows; row++) {
        n_pairs += batch.rows[row].position + 1;
        n_rows_read += row < batch.n_generating ? batch.rows[row].position + 1 : 0;
    }
    twin_set_work(t, n_rows_read * args.cache.row_bytes, 4 * n_pairs * shape.n_heads * shape.head_dim);
    twin_run(t, OP_GQA, "portable/gqa", &args, sizeof args);
    twin_expect_close(t, "out", args.out, 1e-3);
}

TWIN_CASE(gqa_in_groups_of_3, TWIN_SMALL)
{
    check(t, ragged_batch(t), SMOLLM2);
}

TWIN_CASE(gqa_without_groups_beyond_4_gib, TWIN_SMALL)
{
    twin_place_state_far(t);
    check(t, ragged_batch(t), (gqa_shape){2, 2, 128});
}

TWIN_CASE(gqa_with_a_group_larger_than_a_tile, TWIN_SMALL)
{
    check(t, ragged_batch(t), (gqa_shape){35, 1, 64});
}

TWIN_CASE(gqa_with_more_splits_than_pages, TWIN_SMALL)
{
    batch_view batch =
        TWIN_BATCH(t, {2500, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {3, 1, TWIN_GENERATING});
    batch.max_length = 1 << 20;
    check(t, batch, (gqa_shape){4, 2, 128});
}

TWIN_CASE(gqa_within_one_page, TWIN_SMALL)
{
    check(t, TWIN_BATCH(t, {0, 1, TWIN_PADDING}, {63, 1, TWIN_GENERATING}, {0, 21, TWIN_PROMPT}),
          (gqa_shape){4, 2, 128});
}

/* There are too many tiles for any to be split. */
TWIN_CASE(gqa_of_a_long_piece, TWIN_SMALL)
{
    check(t, TWIN_BATCH(t, {0, 135, TWIN_PROMPT}), (gqa_shape){34, 2, 64});
}

/* The fault: a tile's queries all pass over every sequence's values, and a weight of zero keeps a NaN. */
TWIN_CASE(gqa_keeps_a_nan_within_its_sequence, TWIN_SMALL)
{
    gqa_args args = make_args(t, TWIN_BATCH(t, {0, 2, TWIN_PROMPT}, {0, 3, TWIN_PROMPT}), SMOLLM2);
    memset(paged_row(args.cache, args.batch.pages + args.batch.rows[0].first_page, 0), 0xFF,
           args.cache.row_bytes);
    twin_run(t, OP_GQA, "portable/gqa", &args, sizeof args);
    const bf16 *out = twin_fetch(t, args.out);
    for (int32_t i = 0, width = SMOLLM2.n_heads * SMOLLM2.head_dim; i < 5 * width; i++)
        twin_expect(t, (magnitude_bits(bf16_to_float(out[i])) > 0x7F800000) == (i < 2 * width),
                    "out[%d] is %g", i, bf16_to_float(out[i]));
}

TWIN_CASE(gqa_real_mixed_batch, TWIN_LARGE)
{
    enum { N_GENERATING = 100 };
    twin_seq seqs[N_GENERATING + 2] = {[N_GENERATING] = {0, 700, TWIN_PROMPT}, {4002, 133, TWIN_PROMPT}};
    for (int32_t i = 0; i < N_GENERATING; i++)
        seqs[i] = (twin_seq){twin_below(t, 3000), 1, TWIN_GENERATING};
    check(t, twin_batch(t, seqs, N_GENERATING + 2), QWEN3_8B);
}

TWIN_CASE(gqa_one_row_of_32k_tokens, TWIN_LARGE)
{
    check(t, TWIN_BATCH(t, {32767, 1, TWIN_GENERATING}), QWEN3_8B);
}

TWIN_CASE(gqa_time_128_rows_of_2k_tokens, TWIN_TIMED)
{
    check(t, twin_batch_of(t, 128, (twin_seq){2047, 1, TWIN_GENERATING}), QWEN3_8B);
}

TWIN_CASE(gqa_time_prompt_of_4k_tokens, TWIN_TIMED)
{
    check(t, TWIN_BATCH(t, {0, 4096, TWIN_PROMPT}), QWEN3_8B);
}
