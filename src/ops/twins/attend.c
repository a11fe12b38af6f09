/* Sparse attention. Every cache row that a list does not reach past holds NaN, so a kernel that reads a
 * masked row and weighs it by zero fails. */
#include "ops/twin.h"

enum { RANK = 512, NOPE = 192 };

typedef struct {
    int32_t n_heads, rope_width, top_k;
    bool is_fp8;
} attend_shape;

/* One position from each of `count` equal stretches: rising, distinct and spread over the context. */
static void list_positions(twin *t, int32_t *positions, int32_t count, int32_t length)
{
    for (int64_t i = 0; i < count; i++) {
        int32_t start = (int32_t)(i * length / count), end = (int32_t)((i + 1) * length / count);
        positions[i] = start + twin_below(t, end - start);
    }
}

static void check_attend(twin *t, batch_view batch, attend_shape shape)
{
    int64_t n_queries = (int64_t)batch.n_rows * shape.n_heads, n_listed = 0;
    int32_t width = RANK + shape.rope_width, max_selected = ROUND_UP(shape.top_k, 64);
    int32_t *positions = twin_blank_ints(t, (int64_t)batch.n_rows * max_selected);
    int32_t *counts = twin_blank_ints(t, batch.n_rows);
    for (int64_t row = 0; row < batch.n_rows; row++) {
        int32_t length = batch.rows[row].slot == NO_SLOT ? 0 : batch.rows[row].position + 1;
        n_listed += counts[row] = MIN(length, shape.top_k);
        list_positions(t, positions + row * max_selected, counts[row], length);
    }
    attend_args args = {.batch = batch,
                        .positions = positions,
                        .counts = counts,
                        .max_selected = max_selected,
                        .n_heads = shape.n_heads,
                        .kv_rank = RANK,
                        .rope_width = shape.rope_width,
                        .q_rope_stride = NOPE + shape.rope_width,
                        .scale = 1.0F / 16};
    /* Scores with a deviation near 3, so that the running maximum moves and few rows dominate. */
    args.q_latent = twin_random(t, FORMAT_BF16, n_queries * RANK, -6, 6);
    if (shape.rope_width)
        args.q_rope = (bf16 *)twin_random(t, FORMAT_BF16, n_queries * args.q_rope_stride, -6, 6) + NOPE;
    args.out = twin_blank(t, FORMAT_BF16, n_queries * RANK);
    args.cache = shape.is_fp8 ? twin_fp8_latents(t, &batch, TWIN_AFTER_BATCH, RANK, shape.rope_width)
                              : twin_pages(t, &batch, TWIN_AFTER_BATCH, width, 1);
    twin_set_work(t, (double)n_listed * args.cache.row_bytes,
                  2.0 * (double)n_listed * shape.n_heads * (width + RANK));
    twin_run(t, OP_ATTEND, TWIN_EACH(t, "hopper/wgmma", "portable/tiles"), &args, sizeof args);
    twin_expect_close(t, "out", args.out, 5e-3);
}

static const attend_shape FLASH = {64, 0, 2051}, DSA = {64, 64, 2048};
static const attend_shape FLASH_FP8 = {64, 0, 2051, true}, DSA_FP8 = {64, 64, 2048, true};

static batch_view ragged_batch(twin *t)
{
    return TWIN_BATCH(t, {5000, 1, TWIN_GENERATING, 0}, {0, 1, TWIN_PADDING, 0}, {63, 1, TWIN_GENERATING, 0},
                      {0, 6, TWIN_PROMPT, 0}, {2040, 14, TWIN_PROMPT, 0});
}

static batch_view short_batch(twin *t)
{
    return TWIN_BATCH(t, {300, 1, TWIN_GENERATING, 0}, {0, 1, TWIN_PADDING, 0}, {0, 2, TWIN_PROMPT, 0});
}

TWIN_CASE(attend_short_lists_in_splits, TWIN_SMALL)
{
    check_attend(t, short_batch(t), (attend_shape){5, 64, 150});
}

TWIN_CASE(attend_short_lists_from_fp8, TWIN_SMALL)
{
    twin_place_state_far(t);
    check_attend(t, short_batch(t), (attend_shape){19, 64, 37, true});
}

TWIN_CASE(attend_a_short_prompt_with_many_heads, TWIN_SMALL)
{
    check_attend(t, TWIN_BATCH(t, {0, 24, TWIN_PROMPT, 0}), (attend_shape){70, 0, 19});
}

TWIN_CASE(attend_flash_in_splits, TWIN_REAL)
{
    check_attend(t, ragged_batch(t), FLASH);
}

TWIN_CASE(attend_dsa_in_splits, TWIN_REAL)
{
    check_attend(t, ragged_batch(t), DSA);
}

TWIN_CASE(attend_flash_from_fp8, TWIN_REAL)
{
    check_attend(t, ragged_batch(t), FLASH_FP8);
}

TWIN_CASE(attend_dsa_128_rows_from_fp8, TWIN_LARGE)
{
    check_attend(t, twin_batch_of(t, 128, (twin_seq){2500, 1, TWIN_GENERATING, 0}), DSA_FP8);
}

TWIN_CASE(attend_few_heads, TWIN_LARGE)
{
    check_attend(t, TWIN_BATCH(t, {0, 1, TWIN_PADDING, 0}, {0, 700, TWIN_PROMPT, 0}),
                 (attend_shape){3, 64, 131});
}

TWIN_CASE(attend_more_heads_than_a_block, TWIN_LARGE)
{
    check_attend(t, ragged_batch(t), (attend_shape){80, 0, 300});
}

TWIN_CASE(attend_pages_beyond_4_gib, TWIN_LARGE)
{
    twin_place_state_far(t);
    check_attend(t, ragged_batch(t), DSA);
}

TWIN_CASE(attend_more_rows_than_a_short_grid_axis, TWIN_LARGE)
{
    check_attend(t, TWIN_BATCH(t, {0, 65600, TWIN_PROMPT, 0}), (attend_shape){1, 0, 3});
}

TWIN_CASE(attend_flash_one_row, TWIN_LARGE)
{
    check_attend(t, TWIN_BATCH(t, {4098, 1, TWIN_GENERATING, 0}), FLASH);
}

TWIN_CASE(attend_dsa_128_rows, TWIN_LARGE)
{
    check_attend(t, twin_batch_of(t, 128, (twin_seq){2500, 1, TWIN_GENERATING, 0}), DSA);
}

TWIN_CASE(attend_flash_prefill, TWIN_TIMED)
{
    check_attend(t, TWIN_BATCH(t, {0, 8192, TWIN_PROMPT, 0}), FLASH);
}

TWIN_CASE(attend_dsa_prefill_from_fp8, TWIN_TIMED)
{
    check_attend(t, TWIN_BATCH(t, {0, 8192, TWIN_PROMPT, 0}), DSA_FP8);
}

TWIN_CASE(attend_dsa_prefill, TWIN_TIMED)
{
    check_attend(t, TWIN_BATCH(t, {0, 8192, TWIN_PROMPT, 0}), DSA);
}
