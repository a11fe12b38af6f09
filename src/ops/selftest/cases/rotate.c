#include "ops/selftest/case.h"

static void check_rotate(selftest_context *t, rotate_args args)
{
    int64_t n_heads = (int64_t)args.batch.n_tokens * args.n_heads;
    args.x = selftest_random(t, FORMAT_BF16, n_heads * args.head_width, -1, 1);
    selftest_set_work(t, 4.0 * (double)n_heads * args.rope.width, 0);
    selftest_run(t, OP_ROTATE, "portable/rotate", &args, sizeof args);
    selftest_expect_close(t, "x", args.x, 1e-3);
}

static batch_view mixed_batch(selftest_context *t)
{
    return SELFTEST_BATCH(t, {1000003, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {0, 4}, {202750, 3});
}

SELFTEST_CASE(rotate_neighbours, SELFTEST_SMALL)
{
    check_rotate(t, (rotate_args){mixed_batch(t), .rope = selftest_rope(t, 64, true), .n_heads = 35,
                                  .head_width = 96, .first_channel = 24});
}

SELFTEST_CASE(rotate_halves, SELFTEST_SMALL)
{
    check_rotate(t, (rotate_args){mixed_batch(t), .rope = selftest_rope(t, 12, false), .n_heads = 3,
                                  .head_width = 20});
}

static void check_real_queries(selftest_context *t, batch_view batch)
{
    check_rotate(t, (rotate_args){batch, .rope = selftest_rope(t, 64, true), .n_heads = 64, .head_width = 256,
                                  .first_channel = 192});
}

SELFTEST_CASE(rotate_decode, SELFTEST_LARGE)
{
    check_real_queries(t, SELFTEST_BATCH(t, {8000, 1, SELFTEST_DECODE}));
}

SELFTEST_CASE(rotate_prefill, SELFTEST_TIMED)
{
    check_real_queries(t, SELFTEST_BATCH(t, {0, 8192}));
}

SELFTEST_CASE(rotate_more_rows_than_a_grid_side, SELFTEST_LARGE)
{
    check_rotate(t, (rotate_args){SELFTEST_BATCH(t, {0, 66000}), .rope = selftest_rope(t, 16, false),
                                  .n_heads = 2, .head_width = 16});
}
