#include "ops/twin.h"

static void check_rotate(twin *t, rotate_args args)
{
    int64_t n_heads = (int64_t)args.batch.n_rows * args.n_heads;
    args.x = twin_random(t, FORMAT_BF16, n_heads * args.head_width, -1, 1);
    twin_set_work(t, 4.0 * (double)n_heads * args.rope.width, 0);
    twin_run(t, OP_ROTATE, "portable/rotate", &args, sizeof args);
    twin_expect_close(t, "x", args.x, 1e-3);
}

static batch_view mixed_batch(twin *t)
{
    return TWIN_BATCH(t, {1000003, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {0, 4}, {202750, 3});
}

TWIN_CASE(rotate_neighbours, TWIN_SMALL)
{
    check_rotate(t, (rotate_args){mixed_batch(t), .rope = twin_rope(t, 64, true), .n_heads = 35,
                                  .head_width = 96, .first_channel = 24});
}

TWIN_CASE(rotate_halves, TWIN_SMALL)
{
    check_rotate(
        t, (rotate_args){mixed_batch(t), .rope = twin_rope(t, 12, false), .n_heads = 3, .head_width = 20});
}

static void check_real_queries(twin *t, batch_view batch)
{
    check_rotate(t, (rotate_args){batch, .rope = twin_rope(t, 64, true), .n_heads = 64, .head_width = 256,
                                  .first_channel = 192});
}

TWIN_CASE(rotate_decode, TWIN_LARGE)
{
    check_real_queries(t, TWIN_BATCH(t, {8000, 1, TWIN_GENERATING}));
}

TWIN_CASE(rotate_prefill, TWIN_TIMED)
{
    check_real_queries(t, TWIN_BATCH(t, {0, 8192}));
}

TWIN_CASE(rotate_more_rows_than_a_grid_side, TWIN_LARGE)
{
    check_rotate(t, (rotate_args){TWIN_BATCH(t, {0, 66000}), .rope = twin_rope(t, 16, false), .n_heads = 2,
                                  .head_width = 16});
}
