#include "ops/selftest/case.h"

static void *random_rows(selftest_context *t, int64_t n_tokens, int32_t width)
{
    return selftest_random(t, FORMAT_BF16, n_tokens * width, -3, 3);
}

static const float *random_floats(selftest_context *t, int32_t count, float centre)
{
    return selftest_random(t, FORMAT_F32, count, centre - 0.5F, centre + 0.5F);
}

SELFTEST_CASE(patches_of_three_tokens_by_two, SELFTEST_SMALL)
{
    enum { N_ROWS = 24, SIDE = 14, STRIDE = 1184, N_BYTES = 3 * N_ROWS * SIDE * SIDE };
    uint8_t *pixels = (uint8_t *)selftest_blank_ints(t, N_BYTES / 4);
    for (int32_t i = 0; i < N_BYTES; i++)
        pixels[i] = (uint8_t)selftest_below(t, 256);
    void *out = selftest_blank(t, FORMAT_BF16, (int64_t)N_ROWS * STRIDE);
    patches_args args = {N_ROWS, pixels, out, {3, 2}, SIDE, 2, STRIDE, {122, 116, 104}, {68, 66, 70}};
    selftest_run(t, OP_PATCHES, "portable/patches", &args, sizeof args);
    selftest_expect_close(t, "out", out, 1e-3);
}

static void check_add_norm(selftest_context *t, add_norm_args args)
{
    args.output = selftest_random(t, FORMAT_F32, (int64_t)args.n_tokens * args.width, -3, 3);
    args.residual = args.is_first
                        ? selftest_blank(t, FORMAT_F32, (int64_t)args.n_tokens * args.width)
                        : selftest_random(t, FORMAT_F32, (int64_t)args.n_tokens * args.width, -3, 3);
    args.x = selftest_blank(t, FORMAT_BF16, (int64_t)args.n_tokens * args.width);
    args.norm = random_floats(t, args.width, 1);
    args.norm_eps = 1e-6F;
    selftest_run(t, OP_ADD_NORM, "portable/rows", &args, sizeof args);
    selftest_expect_close(t, "residual", args.residual, 1e-3);
    selftest_expect_close(t, "x", args.x, 1e-3);
}

SELFTEST_CASE(add_norm_starts_the_residual, SELFTEST_SMALL)
{
    check_add_norm(
        t, (add_norm_args){3, 1024, .bias = random_floats(t, 1024, 0), .is_first = true, .n_interleaved = 1});
}

SELFTEST_CASE(add_norm_interleaves_without_a_bias, SELFTEST_SMALL)
{
    check_add_norm(t, (add_norm_args){8, 136, .n_interleaved = 4});
}

static void check_bias(selftest_context *t, int32_t width, bool is_gated)
{
    bias_args args = {5,
                      width,
                      random_rows(t, 5, width),
                      is_gated ? random_rows(t, 5, width) : NULL,
                      random_floats(t, width, 0),
                      random_floats(t, width, 0),
                      2,
                      is_gated ? NULL : selftest_random(t, FORMAT_F32, 5LL * width, -3, 3)};
    selftest_run(t, OP_BIAS, "portable/rows", &args, sizeof args);
    selftest_expect_close(t, "x", args.x, 1e-3);
}

SELFTEST_CASE(bias_alone, SELFTEST_SMALL)
{
    check_bias(t, 200, false);
}

SELFTEST_CASE(bias_gates_and_clamps, SELFTEST_SMALL)
{
    check_bias(t, 4096, true);
}

SELFTEST_CASE(norm_gelu_of_rows_that_are_off_centre, SELFTEST_SMALL)
{
    enum { WIDTH = 1032 };
    norm_gelu_args args = {3,
                           WIDTH,
                           selftest_random(t, FORMAT_F32, 3LL * WIDTH, 2, 7),
                           selftest_blank(t, FORMAT_BF16, 3LL * WIDTH),
                           random_floats(t, WIDTH, 1),
                           random_floats(t, WIDTH, 0),
                           1e-5F};
    selftest_run(t, OP_NORM_GELU, "portable/rows", &args, sizeof args);
    selftest_expect_close(t, "x", args.x, 1e-3);
}

static void check_patch_attend(selftest_context *t, int32_t columns, int32_t rows, int32_t n_heads)
{
    enum { HEAD_DIM = 64 };
    int32_t n_tokens = 4 * columns * rows, width = n_heads * HEAD_DIM;
    patch_attend_args args = {
        .n_tokens = n_tokens,
        .qkv = random_rows(t, n_tokens, 3 * width),
        .out = selftest_blank(t, FORMAT_BF16, (int64_t)n_tokens * width),
        .bias = random_floats(t, 3 * width, 0),
        /* Scores with a deviation near 3, so that the running maximum moves. */
        .q_norm = random_floats(t, HEAD_DIM, 3),
        .k_norm = random_floats(t, HEAD_DIM, 1),
        .order = {columns, 2},
        .n_heads = n_heads,
        .head_dim = HEAD_DIM,
        .theta = 10000,
        .norm_eps = 1e-5F,
    };
    selftest_set_work(t, 0, 4.0 * n_tokens * n_tokens * width);
    selftest_run(t, OP_PATCH_ATTEND, SELFTEST_EACH(t, "hopper/wgmma", "portable/tiles"), &args, sizeof args);
    selftest_expect_close(t, "qkv", args.qkv, 1e-3);
    selftest_expect_close(t, "out", args.out, 5e-3);
}

SELFTEST_CASE(patch_attend_one_token, SELFTEST_SMALL)
{
    check_patch_attend(t, 1, 1, 3);
}

SELFTEST_CASE(patch_attend_ragged_tiles, SELFTEST_SMALL)
{
    check_patch_attend(t, 7, 5, 2);
}

SELFTEST_CASE(patch_attend_real_heads, SELFTEST_REAL)
{
    check_patch_attend(t, 23, 11, 16);
}

SELFTEST_CASE(patch_attend_screenshot, SELFTEST_TIMED)
{
    check_patch_attend(t, 69, 39, 16);
}
