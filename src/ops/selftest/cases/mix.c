/* The residual streams: `mix` and `read_out`. */
#include "ops/selftest/case.h"

#define ADD_NORM "portable/add_norm"
#define ROW SELFTEST_EACH(t, "hopper/row", "portable/streams")
#define TILES SELFTEST_EACH(t, "hopper/tiles", "portable/streams")

/* Both sides compute in F32, so BF16 results differ only where a value lies near a rounding boundary. */
static const double TOLERANCE = 1e-3;

typedef enum { FIRST_BLOCK, LATER_BLOCK } block_place;

static residual_view make_residual(selftest_context *t, int32_t n_tokens, int32_t n_streams, int32_t width,
                                   block_place place)
{
    residual_view residual = {.n_streams = n_streams, .width = width, .sinkhorn_iters = 20, .mix_eps = 1e-6F};
    int64_t n_logits = (int64_t)n_tokens * (n_streams + n_streams * n_streams);
    residual.streams = selftest_random(t, FORMAT_BF16, (int64_t)n_tokens * n_streams * width, -1, 2);
    if (place == LATER_BLOCK)
        residual.output = selftest_random(t, FORMAT_BF16, (int64_t)n_tokens * width, -2, 2);
    if (n_streams > 1)
        residual.mix = place == LATER_BLOCK ? selftest_random(t, FORMAT_F32, n_logits, -4, 4)
                                            : selftest_blank(t, FORMAT_F32, n_logits);
    return residual;
}

static mix_args make_mix(selftest_context *t, int32_t n_tokens, int32_t n_streams, int32_t width,
                         block_place place)
{
    mix_args args = {.n_tokens = n_tokens, .norm_eps = 1e-5F};
    args.residual = make_residual(t, n_tokens, n_streams, width, place);
    args.x = selftest_blank(t, FORMAT_BF16, (int64_t)n_tokens * width);
    args.norm = selftest_random(t, FORMAT_F32, width, 0.5F, 1.5F);
    if (n_streams > 1) {
        args.projection = selftest_matrix(t, FORMAT_BF16, n_streams * (2 + n_streams), n_streams * width);
        args.scale = selftest_random(t, FORMAT_F32, 3, 0.5F, 2);
        args.base = selftest_random(t, FORMAT_F32, args.projection.n_out, -1, 1);
    }
    return args;
}

static void check_mix(selftest_context *t, const char *kernel_name, const mix_args *args)
{
    const residual_view *residual = &args->residual;
    double row_values = 2.0 * (residual->n_streams + 1) * residual->width;
    double n_weights = (double)args->projection.n_out * args->projection.n_in;
    selftest_set_work(t, (args->n_tokens * row_values + n_weights) * sizeof(bf16),
                      2 * n_weights * args->n_tokens);
    selftest_run(t, OP_MIX, kernel_name, args, sizeof *args);
    selftest_expect_close(t, "streams", residual->streams, TOLERANCE);
    selftest_expect_close(t, "x", args->x, TOLERANCE);
    if (residual->mix)
        selftest_expect_close(t, "mix", residual->mix, TOLERANCE);
}

#define MIX_CASE(name, size, kernel_name, ...)                                                               \
    SELFTEST_CASE(name, size)                                                                                \
    {                                                                                                        \
        mix_args args = make_mix(t, __VA_ARGS__);                                                            \
        check_mix(t, kernel_name, &args);                                                                    \
    }

MIX_CASE(mix_one_stream_first_block, SELFTEST_SMALL, ADD_NORM, 3, 1, 264, FIRST_BLOCK)
MIX_CASE(mix_one_stream_awkward_width, SELFTEST_SMALL, ADD_NORM, 5, 1, 1096, LATER_BLOCK)
MIX_CASE(mix_one_stream_widest, SELFTEST_SMALL, ADD_NORM, 1, 1, 16384, LATER_BLOCK)
MIX_CASE(mix_row_first_block, SELFTEST_SMALL, ROW, 2, 4, 256, FIRST_BLOCK)
MIX_CASE(mix_row_awkward_width, SELFTEST_SMALL, ROW, 3, 4, 616, LATER_BLOCK)
MIX_CASE(mix_row_real_width, SELFTEST_SMALL, ROW, 1, 4, 4096, LATER_BLOCK)
MIX_CASE(mix_tiles_first_block, SELFTEST_SMALL, TILES, 13, 4, 256, FIRST_BLOCK)
MIX_CASE(mix_tiles_awkward_width, SELFTEST_SMALL, TILES, 19, 4, 1064, LATER_BLOCK)
MIX_CASE(mix_tiles_widest, SELFTEST_SMALL, TILES, 2, 4, 8192, LATER_BLOCK)
MIX_CASE(mix_tiles_several_to_a_cluster, SELFTEST_SMALL, TILES, 691, 4, 72, LATER_BLOCK)

MIX_CASE(mix_one_stream_real_shape, SELFTEST_REAL, ADD_NORM, 1001, 1, 6144, LATER_BLOCK)
MIX_CASE(mix_row_real_shape, SELFTEST_REAL, ROW, 16, 4, 4096, LATER_BLOCK)
MIX_CASE(mix_tiles_real_decode, SELFTEST_REAL, TILES, 128, 4, 4096, LATER_BLOCK)
MIX_CASE(mix_tiles_real_prefill, SELFTEST_LARGE, TILES, 2051, 4, 4096, LATER_BLOCK)
MIX_CASE(mix_one_stream_more_rows_than_a_grid_side, SELFTEST_LARGE, ADD_NORM, 262144, 1, 64, LATER_BLOCK)
MIX_CASE(mix_tiles_more_blocks_than_a_grid_side, SELFTEST_LARGE, TILES, 262147, 4, 64, LATER_BLOCK)

MIX_CASE(mix_one_stream_1_row, SELFTEST_TIMED, ADD_NORM, 1, 1, 6144, LATER_BLOCK)
MIX_CASE(mix_one_stream_8192_rows, SELFTEST_TIMED, ADD_NORM, 8192, 1, 6144, LATER_BLOCK)
MIX_CASE(mix_row_1_row, SELFTEST_TIMED, ROW, 1, 4, 4096, LATER_BLOCK)
MIX_CASE(mix_row_16_rows, SELFTEST_TIMED, ROW, 16, 4, 4096, LATER_BLOCK)
MIX_CASE(mix_tiles_16_rows, SELFTEST_TIMED, TILES, 16, 4, 4096, LATER_BLOCK)
MIX_CASE(mix_tiles_128_rows, SELFTEST_TIMED, TILES, 128, 4, 4096, LATER_BLOCK)
MIX_CASE(mix_tiles_8192_rows, SELFTEST_TIMED, TILES, 8192, 4, 4096, LATER_BLOCK)

/* With the usual values, an iteration more or less, or a misplaced epsilon, would not show. */
static void check_early_sinkhorn(selftest_context *t, const char *kernel_name, int32_t n_streams)
{
    for (int32_t n_iterations = 1; n_iterations <= 2; n_iterations++) {
        mix_args args = make_mix(t, 2, n_streams, 64, LATER_BLOCK);
        args.residual.sinkhorn_iters = n_iterations;
        args.residual.mix_eps = 0.1F;
        args.norm_eps = 0.5F;
        check_mix(t, kernel_name, &args);
    }
}

SELFTEST_CASE(mix_honours_iterations_and_epsilons, SELFTEST_SMALL)
{
    check_early_sinkhorn(t, ADD_NORM, 1);
    check_early_sinkhorn(t, ROW, 4);
    check_early_sinkhorn(t, TILES, 4);
}

SELFTEST_CASE(mix_takes_logits_that_would_overflow_exp, SELFTEST_SMALL)
{
    mix_args args = make_mix(t, 9, 4, 64, LATER_BLOCK);
    args.residual.mix = selftest_random(t, FORMAT_F32, (int64_t)9 * 20, -200, 200);
    check_mix(t, TILES, &args);
}

/* Rows share MMAs, where a NaN times zero would spread. */
SELFTEST_CASE(mix_keeps_a_nan_in_its_own_row, SELFTEST_SMALL)
{
    enum { N_ROWS = 8, WIDTH = 64, BROKEN_ROW = 3 };
    mix_args args = make_mix(t, N_ROWS, 4, WIDTH, FIRST_BLOCK);
    bf16 *streams = args.residual.streams;
    streams[(ptrdiff_t)BROKEN_ROW * 4 * WIDTH] = 0x7FC0;
    selftest_run(t, OP_MIX, TILES, &args, sizeof args);
    const bf16 *x = selftest_fetch(t, args.x);
    for (int32_t i = 0; i < N_ROWS * WIDTH; i++)
        selftest_expect(t, ((x[i] & 0x7FFF) > 0x7F80) == (i / WIDTH == BROKEN_ROW), "x[%d] is %g", i,
                        bf16_to_float(x[i]));
}

static void check_read_out(selftest_context *t, int32_t n_tokens, int32_t n_streams, int32_t width,
                           block_place place)
{
    int32_t n_residual_rows = n_tokens + 4, *rows = selftest_blank_ints(t, n_tokens);
    selftest_distinct(t, rows, n_tokens, n_residual_rows);
    read_out_args args = {.n_tokens = n_tokens, .rows = rows, .norm_eps = 0.1F};
    args.residual = make_residual(t, n_residual_rows, n_streams, width, place);
    args.residual.sinkhorn_iters = 2; /* once comb has converged, the mean no longer depends on it */
    args.x = selftest_blank(t, FORMAT_BF16, (int64_t)n_tokens * width);
    args.norm = selftest_random(t, FORMAT_F32, width, 0.5F, 1.5F);
    selftest_set_work(t, (double)n_tokens * (n_streams + 2) * width * sizeof(bf16), 0);
    selftest_run(t, OP_READ_OUT, "portable/read_out", &args, sizeof args);
    selftest_expect_close(t, "x", args.x, TOLERANCE);
    selftest_expect_equal(t, "streams", args.residual.streams);
}

SELFTEST_CASE(read_out_awkward_shapes, SELFTEST_SMALL)
{
    check_read_out(t, 3, 1, 1096, LATER_BLOCK);
    check_read_out(t, 5, 4, 616, LATER_BLOCK);
    check_read_out(t, 2, 4, 8, FIRST_BLOCK);
}

SELFTEST_CASE(read_out_real_shapes, SELFTEST_REAL)
{
    check_read_out(t, 128, 1, 6144, LATER_BLOCK);
    check_read_out(t, 128, 4, 4096, LATER_BLOCK);
}

SELFTEST_CASE(read_out_more_rows_than_a_grid_side, SELFTEST_LARGE)
{
    check_read_out(t, 65537, 4, 64, LATER_BLOCK);
}

SELFTEST_CASE(read_out_128_rows, SELFTEST_TIMED)
{
    check_read_out(t, 128, 4, 4096, LATER_BLOCK);
}
