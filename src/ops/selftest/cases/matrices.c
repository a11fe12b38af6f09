/* Projections, feed-forward blocks and experts. */
#include "ops/selftest/case.h"

#include <math.h>
#include <string.h>

#define BF16 FORMAT_BF16
#define FP8 FORMAT_FP8_BLOCK
#define PORTABLE "portable/tiles"
#define TILES "hopper/tiles"
#define DEQUANT_MMA "hopper/dequant_mma"
#define STREAM SELFTEST_EACH(t, "hopper/stream", PORTABLE)
#define DIRECT SELFTEST_EACH(t, "hopper/direct", PORTABLE)
#define PACKED SELFTEST_EACH(t, "hopper/packed", PORTABLE)
#define ROWS "hopper/rows"
#define MMA SELFTEST_EACH(t, "hopper/mma", PORTABLE)
#define DEQUANT SELFTEST_EACH(t, "hopper/dequant_wgmma", DEQUANT_MMA, PORTABLE)
#define WGMMA SELFTEST_EACH(t, "hopper/wgmma", TILES, PORTABLE)

/* Rounding to E4M3 costs 2.7% of a uniform or normal tensor's norm. */
static const double ONE_ROUNDING = 3e-3, TWO_ROUNDINGS = 6e-3, INNER_IN_FP8 = 3.5e-2;

typedef struct {
    weight_format format;
    int32_t n_out, n_in, n_groups;
    bool out_is_f32;
} part_shape;

/* Values that survive rounding to FP8 exactly, under scales that differ from block to block, so that a
 * kernel which rounds its inputs is held to the same tolerance as one that does not. */
static void *exact_rows(selftest_context *t, int32_t n_tokens, int32_t width, float largest)
{
    bf16 *x = selftest_blank(t, BF16, (int64_t)n_tokens * width);
    float scale = 0;
    for (int64_t i = 0; i < (int64_t)n_tokens * width; i++) {
        bool starts_block = i % width % FP8_BLOCK == 0;
        if (starts_block)
            scale = ldexpf(1, ilogbf(largest / 448) - selftest_below(t, 3));
        float value = starts_block ? 448 : fp8_to_float(fp8_from_float(selftest_uniform(t, -448, 448)));
        x[i] = bf16_from_float(value * scale);
    }
    return x;
}

static double matrix_bytes(matrix weight)
{
    return (double)(weight.n_out * format_row_bytes(weight.format, weight.n_in));
}

static void check_linear(selftest_context *t, const char *kernel_name, int32_t n_tokens,
                         const part_shape *shapes, int32_t n_parts)
{
    linear_args args = {.n_tokens = n_tokens, .n_parts = n_parts};
    double n_bytes = 0, n_flops = 0;
    for (int32_t i = 0; i < n_parts; i++) {
        part_shape shape = shapes[i];
        projection *part = &args.parts[i];
        int32_t group_stride = shape.n_groups ? shape.n_in + 64 : 0;
        *part = (projection){.weight = selftest_matrix(t, shape.format, shape.n_out, shape.n_in),
                             .x_stride = shape.n_groups ? shape.n_groups * group_stride : shape.n_in,
                             .out_stride = shape.n_out + 64,
                             .n_groups = shape.n_groups,
                             .x_group_stride = group_stride,
                             .out_is_f32 = shape.out_is_f32};
        if (i > 0 && part[-1].x_stride == part->x_stride)
            part->x = part[-1].x;
        else if (n_tokens > 1024)
            part->x = selftest_random(t, BF16, (int64_t)n_tokens * part->x_stride, -1, 1);
        else
            part->x = exact_rows(t, n_tokens, part->x_stride, 2);
        part->out =
            selftest_blank(t, shape.out_is_f32 ? FORMAT_F32 : BF16, (int64_t)n_tokens * part->out_stride);
        n_bytes += matrix_bytes(part->weight);
        n_flops += 2.0 * n_tokens * shape.n_out * shape.n_in;
    }
    selftest_set_work(t, n_bytes, n_flops);
    selftest_run(t, OP_LINEAR, kernel_name, &args, sizeof args);
    for (int32_t i = 0; i < n_parts; i++) {
        /* The portable kernels, and the expansion of a whole matrix, round each weight with its scale to
         * BF16. */
        bool is_expanded = strstr(kernel_name, "hopper/dequant_") &&
                           (n_tokens >= 1024 || !format_is_quantised(shapes[i].format));
        bool is_narrowed = strcmp(kernel_name, "hopper/mma") == 0 && !format_is_quantised(shapes[i].format);
        bool rounds_weights =
            shapes[i].format != BF16 && (strcmp(kernel_name, PORTABLE) == 0 || is_expanded || is_narrowed);
        selftest_expect_close(t, "out", args.parts[i].out,
                              rounds_weights && !shapes[i].out_is_f32 ? TWO_ROUNDINGS : ONE_ROUNDING);
    }
}

#define LINEAR_CASE(name, size, kernel_name, n_tokens, ...)                                                  \
    SELFTEST_CASE(linear_##name, size)                                                                       \
    {                                                                                                        \
        const part_shape shapes[] = {__VA_ARGS__};                                                           \
        check_linear(t, kernel_name, n_tokens, shapes, COUNT_OF(shapes));                                    \
    }

// clang-format off
#define DENSE(format, n_out, n_in) {format, n_out, n_in, 0, false}
#define LOGITS(n_out, n_in) {BF16, n_out, n_in, 0, true}
#define LOGITS_IN(format, n_out, n_in) {format, n_out, n_in, 0, true}
#define HEADS(n_heads, n_out, n_in) {BF16, (n_heads) * (n_out), n_in, n_heads, false}
// clang-format on
#define AWKWARD                                                                                              \
    DENSE(FP8, 200, 400), DENSE(FP8, 133, 400), LOGITS(5, 400), DENSE(BF16, 72, 2064), HEADS(3, 40, 48)
#define WHOLE_CHUNKS                                                                                         \
    DENSE(FP8, 200, 384), DENSE(FP8, 133, 384), LOGITS(5, 384), DENSE(BF16, 72, 2112), HEADS(3, 40, 64)
#define KDA_INPUT                                                                                            \
    DENSE(BF16, 8192, 4096), DENSE(BF16, 8192, 4096), DENSE(BF16, 8192, 4096), DENSE(BF16, 128, 4096),       \
        DENSE(BF16, 128, 4096), LOGITS(64, 4096)
#define KDA_GATES DENSE(BF16, 8192, 128), DENSE(BF16, 8192, 128)
#define MLA_INPUT DENSE(FP8, 2048, 6144), DENSE(FP8, 576, 6144), DENSE(FP8, 128, 6144), LOGITS(32, 6144)
#define MLA_HEADS HEADS(64, 512, 192), HEADS(64, 256, 512)

LINEAR_CASE(stream_one_row, SELFTEST_SMALL, STREAM, 1, WHOLE_CHUNKS)
LINEAR_CASE(stream_most_rows, SELFTEST_SMALL, STREAM, 8, WHOLE_CHUNKS)
LINEAR_CASE(stream_long_fp8_rows, SELFTEST_SMALL, STREAM, 3, DENSE(FP8, 40, 17536))
LINEAR_CASE(stream_many_passes, SELFTEST_SMALL, STREAM, 5, DENSE(FP8, 2100, 384), HEADS(5, 200, 64))
LINEAR_CASE(stream_kda_input, SELFTEST_REAL, STREAM, 1, KDA_INPUT)
LINEAR_CASE(stream_kda_gates, SELFTEST_LARGE, STREAM, 8, KDA_GATES)
LINEAR_CASE(stream_mla_input, SELFTEST_REAL, STREAM, 7, MLA_INPUT)
LINEAR_CASE(stream_mla_heads, SELFTEST_LARGE, STREAM, 2, MLA_HEADS)
LINEAR_CASE(stream_mla_output, SELFTEST_LARGE, STREAM, 1, DENSE(FP8, 4096, 16384))
LINEAR_CASE(wgmma_awkward, SELFTEST_LARGE, WGMMA, 37, AWKWARD)
LINEAR_CASE(wgmma_awkward_one_row, SELFTEST_LARGE, WGMMA, 1, AWKWARD)
LINEAR_CASE(wgmma_router, SELFTEST_LARGE, WGMMA, 100, LOGITS(288, 4096))
LINEAR_CASE(wgmma_in_splits, SELFTEST_LARGE, WGMMA, 33, DENSE(FP8, 1000, 16384), DENSE(FP8, 136, 1296),
            LOGITS(36, 4112))
LINEAR_CASE(wgmma_in_joined_splits, SELFTEST_LARGE, WGMMA, 200, DENSE(FP8, 1001, 8208), LOGITS(1500, 8208))
LINEAR_CASE(wgmma_middle_tiles, SELFTEST_LARGE, WGMMA, 500, DENSE(FP8, 4000, 1024), DENSE(BF16, 4000, 512))
LINEAR_CASE(wgmma_awkward_and_wide, SELFTEST_LARGE, WGMMA, 1001, DENSE(FP8, 4168, 400), LOGITS(4099, 400))
LINEAR_CASE(wgmma_kda_input, SELFTEST_LARGE, WGMMA, 300, KDA_INPUT)
LINEAR_CASE(wgmma_mla_input, SELFTEST_REAL, WGMMA, 128, MLA_INPUT)
LINEAR_CASE(wgmma_mla_heads, SELFTEST_REAL, WGMMA, 200, MLA_HEADS)
LINEAR_CASE(wgmma_mla_query, SELFTEST_LARGE, WGMMA, 333, DENSE(FP8, 16384, 2048))
LINEAR_CASE(wgmma_several_bands, SELFTEST_LARGE, WGMMA, 4500, DENSE(BF16, 1000, 256))
LINEAR_CASE(stream_head, SELFTEST_TIMED, STREAM, 1, LOGITS(154880, 4096))
LINEAR_CASE(stream_fp8_head, SELFTEST_TIMED, STREAM, 1, DENSE(FP8, 154880, 4096))
LINEAR_CASE(wgmma_head_128, SELFTEST_TIMED, WGMMA, 128, LOGITS(154880, 4096))
LINEAR_CASE(wgmma_kda_input_8192, SELFTEST_TIMED, WGMMA, 8192, KDA_INPUT)
LINEAR_CASE(wgmma_kda_gates_8192, SELFTEST_TIMED, WGMMA, 8192, KDA_GATES)
LINEAR_CASE(wgmma_mla_heads_8192, SELFTEST_TIMED, WGMMA, 8192, MLA_HEADS)
LINEAR_CASE(wgmma_mla_output_128, SELFTEST_TIMED, WGMMA, 128, DENSE(FP8, 6144, 16384))
LINEAR_CASE(wgmma_mla_output_8192, SELFTEST_TIMED, WGMMA, 8192, DENSE(FP8, 6144, 16384))

LINEAR_CASE(tiles_awkward_few_rows, SELFTEST_SMALL, TILES, 19, AWKWARD)
LINEAR_CASE(tiles_awkward_many_rows, SELFTEST_SMALL, TILES, 83, DENSE(FP8, 261, 400), HEADS(3, 40, 48))
LINEAR_CASE(portable_awkward_few_rows, SELFTEST_SMALL, PORTABLE, 19, AWKWARD)
LINEAR_CASE(portable_awkward_many_rows, SELFTEST_SMALL, PORTABLE, 83, DENSE(FP8, 261, 400), LOGITS(5, 400),
            HEADS(3, 40, 48))

#define Q8 FORMAT_Q8_0
#define Q8_KDA_INPUT                                                                                         \
    DENSE(Q8, 8192, 4096), DENSE(Q8, 8192, 4096), DENSE(Q8, 8192, 4096), DENSE(BF16, 128, 4096),             \
        DENSE(BF16, 128, 4096), LOGITS(64, 4096)
#define MIXED_FORMATS(n_in)                                                                                  \
    LOGITS(6, n_in), DENSE(Q8, 202, n_in), DENSE(FORMAT_IQ2_S, 38, n_in), DENSE(FORMAT_F32, 10, n_in),       \
        DENSE(Q8, 70, n_in), DENSE(FORMAT_F16, 22, n_in)

LINEAR_CASE(packed_mixed_formats, SELFTEST_SMALL, PACKED, 2, MIXED_FORMATS(1280))
LINEAR_CASE(packed_q8_three_tokens, SELFTEST_SMALL, PACKED, 3, DENSE(Q8, 202, 1280), LOGITS(6, 1280))
LINEAR_CASE(packed_long_rows_in_waves, SELFTEST_SMALL, PACKED, 1, DENSE(Q8, 1101, 9248))
LINEAR_CASE(packed_two_formats, SELFTEST_REAL, PACKED, 1, DENSE(Q8, 8192, 4096),
            DENSE(FORMAT_Q6_K, 8192, 4096))
LINEAR_CASE(packed_kda_input, SELFTEST_LARGE, PACKED, 1, Q8_KDA_INPUT)
LINEAR_CASE(packed_mla_output, SELFTEST_LARGE, PACKED, 1, DENSE(Q8, 4096, 16384))
LINEAR_CASE(packed_head, SELFTEST_TIMED, PACKED, 1, DENSE(Q8, 154880, 4096))
LINEAR_CASE(mma_mixed_formats, SELFTEST_SMALL, MMA, 3, MIXED_FORMATS(1280))
LINEAR_CASE(mma_long_rows, SELFTEST_SMALL, MMA, 8, DENSE(Q8, 37, 9248), LOGITS(3, 9248))
LINEAR_CASE(mma_two_inputs, SELFTEST_SMALL, MMA, 2, DENSE(Q8, 1101, 128), DENSE(Q8, 100, 96))
LINEAR_CASE(mma_kda_input, SELFTEST_REAL, MMA, 4, Q8_KDA_INPUT)
LINEAR_CASE(mma_mla_output, SELFTEST_LARGE, MMA, 7, DENSE(FORMAT_Q4_K, 4096, 16384))
LINEAR_CASE(dequant_mma_mixed_formats, SELFTEST_SMALL, DEQUANT_MMA, 37, MIXED_FORMATS(768))
LINEAR_CASE(dequant_q8_split_k, SELFTEST_REAL, DEQUANT, 23, DENSE(Q8, 1000, 8192), DENSE(Q8, 130, 8192))
LINEAR_CASE(dequant_q4_wide_split_k, SELFTEST_LARGE, DEQUANT, 200, DENSE(FORMAT_Q4_K, 1400, 16384))
LINEAR_CASE(dequant_q8_several_bands, SELFTEST_LARGE, DEQUANT, 1020, DENSE(Q8, 3000, 128))
LINEAR_CASE(dequant_mixed_formats, SELFTEST_REAL, DEQUANT, 300, MIXED_FORMATS(1280))
LINEAR_CASE(dequant_q8_many_tiles, SELFTEST_LARGE, DEQUANT, 900, DENSE(Q8, 8200, 384))
LINEAR_CASE(dequant_q8_kda_input_8192, SELFTEST_TIMED, DEQUANT, 8192, Q8_KDA_INPUT)

static void check_formats(selftest_context *t, const char *kernel_name, int32_t n_tokens, weight_format first,
                          part_shape least)
{
    for (part_shape shape = least; (int)first < N_FORMATS; first++) {
        shape.format = first, shape.n_in = ROUND_UP(least.n_in, format_block_values(first));
        check_linear(t, kernel_name, n_tokens, &shape, 1);
    }
}

SELFTEST_CASE(linear_few_rows_in_every_format, SELFTEST_SMALL)
{
    check_formats(t, PORTABLE, 11, BF16, (part_shape)LOGITS(19, 288));
}

SELFTEST_CASE(linear_many_rows_in_every_format, SELFTEST_SMALL)
{
    check_formats(t, PORTABLE, 65, BF16, (part_shape)LOGITS(19, 288));
}

SELFTEST_CASE(linear_packed_in_every_format, SELFTEST_SMALL)
{
    check_formats(t, "hopper/packed", 1, FORMAT_Q4_0, (part_shape)LOGITS(19, 288));
    check_formats(t, "hopper/packed", 2, FORMAT_Q4_0, (part_shape)LOGITS(19, 288));
}

/* Rows of several stages put every plane's slices at each of their alignments, and the last stage is partial.
 */
SELFTEST_CASE(linear_mma_in_every_format, SELFTEST_SMALL)
{
    check_formats(t, "hopper/mma", 8, FORMAT_Q4_0, (part_shape)LOGITS(51, 1120));
}

/* The token counts reach every width of wgmma, in each shape of block. */
SELFTEST_CASE(linear_dequant_at_every_width, SELFTEST_LARGE)
{
    for (int32_t n_tokens = 9; n_tokens <= 256; n_tokens += 16)
        check_linear(t, "hopper/dequant_wgmma", n_tokens, &(part_shape)LOGITS_IN(FORMAT_Q4_0, 16500, 256), 1);
}

SELFTEST_CASE(linear_dequant_in_every_format, SELFTEST_LARGE)
{
    const char *kernel_name = DEQUANT;
    check_formats(t, kernel_name, 1300, FORMAT_F16, (part_shape)LOGITS(150, 384));
    check_formats(t, kernel_name, 150, FORMAT_F16, (part_shape)LOGITS(150, 384));
    check_formats(t, kernel_name, 20, FORMAT_Q4_0, (part_shape)LOGITS(300, 1152));
}

/* A block of zeros has a scale of zero or a tiny one, and the tiled kernel divides one scale by another. */
SELFTEST_CASE(linear_tiles_take_any_scales, SELFTEST_SMALL)
{
    enum { N_TOKENS = 9, N_OUT = 24, WIDTH = 6 * FP8_BLOCK };
    const float scales[] = {3e3F, 0, 1e-38F, -700, 1e-44F, 5e2F};
    matrix weight = selftest_matrix(t, FP8, N_OUT, WIDTH);
    memcpy((float *)weight.scales, scales, sizeof scales);
    void *x = exact_rows(t, N_TOKENS, WIDTH, 2), *out = selftest_blank(t, FORMAT_F32, N_TOKENS * N_OUT);
    linear_args args = {N_TOKENS, 1, {{weight, x, out, WIDTH, N_OUT, 0, 0, true}}};
    selftest_run(t, OP_LINEAR, TILES, &args, sizeof args);
    selftest_expect_close(t, "out", out, 1e-5);
}

/* The inputs span more blocks than the tiled kernel's table of scales holds at once. */
SELFTEST_CASE(linear_tiles_long_rows_without_splits, SELFTEST_SMALL)
{
    selftest_set_role(t, ROLE_PREFILL);
    check_linear(t, TILES, 9, &(part_shape)LOGITS_IN(FP8, 21, 67 * FP8_BLOCK + 48), 1);
}

/* The numbers of tokens and of outputs choose the shape of tile, and in deterministic mode that changes no
 * bit. */
static void check_every_tile_shape(selftest_context *t, weight_format format)
{
    enum { MAX_TOKENS = 120, MAX_OUT = 32768, MIN_OUT = 512, WIDTH = 176 };
    const int32_t token_counts[] = {MAX_TOKENS, 90, 50, 20, 9}, output_counts[] = {MAX_OUT, 12288, MIN_OUT};
    matrix weight = selftest_matrix(t, format, MAX_OUT, WIDTH);
    void *x = exact_rows(t, MAX_TOKENS, WIDTH, 2);
    const float *expected = NULL;
    selftest_set_role(t, ROLE_PREFILL);
    for (size_t i = 0; i < COUNT_OF(token_counts) * COUNT_OF(output_counts); i++) {
        int32_t n_tokens = token_counts[i % COUNT_OF(token_counts)];
        weight.n_out = output_counts[i / COUNT_OF(token_counts)];
        void *out = selftest_blank(t, FORMAT_F32, (int64_t)n_tokens * weight.n_out);
        linear_args args = {n_tokens, 1, {{weight, x, out, WIDTH, weight.n_out, .out_is_f32 = true}}};
        selftest_run(t, OP_LINEAR, TILES, &args, sizeof args);
        selftest_expect_close(t, "out", out, 1e-5);
        const float *found = selftest_fetch(t, out);
        expected = expected ? expected : found;
        for (int64_t token = 0; token < n_tokens; token++)
            for (int32_t column = 0; column < MIN_OUT; column++)
                selftest_expect(t, found[token * weight.n_out + column] == expected[token * MAX_OUT + column],
                                "%d tokens by %d outputs get other bits", n_tokens, weight.n_out);
    }
}

SELFTEST_CASE(linear_tiles_of_every_shape_agree, SELFTEST_LARGE)
{
    check_every_tile_shape(t, FP8);
    check_every_tile_shape(t, BF16);
}

/* With the identity as x, the products are the weights themselves. */
SELFTEST_CASE(linear_stream_widens_every_fp8_code, SELFTEST_SMALL)
{
    enum { N_ROWS = 8, N_OUT = 32, WIDTH = 128 };
    matrix weight = selftest_matrix(t, FP8, N_OUT, WIDTH);
    for (int32_t i = 0; i < N_OUT * WIDTH; i++) {
        uint8_t code = (uint8_t)(i / WIDTH * N_ROWS + i % N_ROWS);
        ((uint8_t *)weight.data)[i] = isnan(fp8_to_float(code)) || code == 0x80 ? 0 : code;
    }
    bf16 *x = selftest_blank(t, BF16, (int64_t)N_ROWS * WIDTH);
    for (int32_t i = 0; i < N_ROWS * WIDTH; i++)
        x[i] = bf16_from_float(i / WIDTH == i % WIDTH ? 1.0F : 0.0F);
    *(float *)weight.scales = 0x1p-7F;
    float *out = selftest_blank(t, FORMAT_F32, (int64_t)N_ROWS * N_OUT);
    linear_args args = {N_ROWS, 1, {{weight, x, out, WIDTH, N_OUT, 0, 0, true}}};
    selftest_run(t, OP_LINEAR, STREAM, &args, sizeof args);
    selftest_expect_equal(t, "out", args.parts[0].out);
}

/* Row i holds code i, among zeros. gfx942's own conversions would take 0x80 for the only NaN. */
SELFTEST_CASE(portable_widens_all_256_fp8_codes, SELFTEST_SMALL)
{
    enum { N_CODES = 256, WIDTH = 128 };
    matrix weight = selftest_matrix(t, FP8, N_CODES, WIDTH);
    for (int32_t i = 0; i < N_CODES * WIDTH; i++)
        ((uint8_t *)weight.data)[i] = i % WIDTH == i / WIDTH % WIDTH ? (uint8_t)(i / WIDTH) : 0;
    for (int32_t block = 0; block < N_CODES / FP8_BLOCK; block++)
        ((float *)weight.scales)[block] = 1;
    bf16 *x = selftest_blank(t, BF16, WIDTH);
    for (int32_t i = 0; i < WIDTH; i++)
        x[i] = bf16_from_float(1);
    linear_args args = {
        1, 1, {{weight, x, selftest_blank(t, FORMAT_F32, N_CODES), WIDTH, N_CODES, 0, 0, true}}};
    selftest_run(t, OP_LINEAR, PORTABLE, &args, sizeof args);
    const float *out = selftest_fetch(t, args.parts[0].out);
    for (int32_t code = 0; code < N_CODES; code++) {
        float expected = fp8_to_float((uint8_t)code);
        selftest_expect(t, isnan(expected) ? isnan(out[code]) : out[code] == expected,
                        "code %d became %g, not %g", code, out[code], expected);
    }
}

/* The quantised kernels multiply in F16, and these tokens lie far outside its range on both sides. Without a
 * limit, so do the results of SwiGLU. */
SELFTEST_CASE(mlp_quantised_keeps_any_magnitude, SELFTEST_SMALL)
{
    enum { WIDTH = 256, INNER = 128, N_TOKENS = 3 };
    const char *kernel_name = SELFTEST_EACH(t, "hopper/mma", "hopper/dequant_wgmma", DEQUANT_MMA);
    const float magnitudes[] = {1e-9F, 1e6F};
    for (size_t i = 0; i < COUNT_OF(magnitudes); i++) {
        mlp_args args = {.n_tokens = N_TOKENS, .limit = INFINITY};
        args.x = selftest_random(t, BF16, (int64_t)N_TOKENS * WIDTH, -magnitudes[i], magnitudes[i]);
        args.out = selftest_blank(t, BF16, (int64_t)N_TOKENS * WIDTH);
        args.gate = selftest_matrix(t, FORMAT_Q4_K, INNER, WIDTH);
        args.up = selftest_matrix(t, FORMAT_Q4_K, INNER, WIDTH);
        args.down = selftest_matrix(t, Q8, WIDTH, INNER);
        selftest_run(t, OP_MLP, kernel_name, &args, sizeof args);
        selftest_expect_close(t, "out", args.out, TWO_ROUNDINGS);
    }
}

/* Such inputs are far below the range of F16. */
SELFTEST_CASE(linear_stream_keeps_small_inputs, SELFTEST_SMALL)
{
    enum { N_OUT = 64, WIDTH = 512 };
    projection part = {
        .weight = selftest_matrix(t, FP8, N_OUT, WIDTH), .x_stride = WIDTH, .out_stride = N_OUT};
    part.x = selftest_random(t, BF16, WIDTH, -1e-6F, 1e-6F);
    part.out = selftest_blank(t, BF16, N_OUT);
    linear_args args = {1, 1, {part}};
    selftest_run(t, OP_LINEAR, STREAM, &args, sizeof args);
    selftest_expect_close(t, "out", part.out, ONE_ROUNDING);
}

typedef struct {
    weight_format format;
    int32_t width, inner, n_experts, top_k;
} block_shape;

/* Inputs are large enough that gate and up often pass the limit: a kernel that ignores it is far off. */
static const float LIMIT = 10, PAST_THE_LIMIT = 64;

static void *block_input(selftest_context *t, int32_t n_tokens, int32_t width)
{
    return n_tokens > 1024 ? selftest_random(t, BF16, (int64_t)n_tokens * width, -1, 1)
                           : exact_rows(t, n_tokens, width, PAST_THE_LIMIT);
}

static double block_tolerance(const char *kernel_name, block_shape shape)
{
    return shape.format == FP8 && strcmp(kernel_name, "hopper/wgmma") == 0 ? INNER_IN_FP8 : TWO_ROUNDINGS;
}

static void check_mlp(selftest_context *t, const char *kernel_name, int32_t n_tokens, block_shape shape)
{
    mlp_args args = {.n_tokens = n_tokens, .limit = LIMIT};
    args.x = block_input(t, n_tokens, shape.width);
    args.out = selftest_blank(t, BF16, (int64_t)n_tokens * shape.width);
    args.gate = selftest_matrix(t, shape.format, shape.inner, shape.width);
    args.up = selftest_matrix(t, shape.format, shape.inner, shape.width);
    args.down = selftest_matrix(t, shape.format, shape.width, shape.inner);
    selftest_set_work(t, 3 * matrix_bytes(args.gate), 6.0 * n_tokens * shape.width * shape.inner);
    selftest_run(t, OP_MLP, kernel_name, &args, sizeof args);
    selftest_expect_close(t, "out", args.out, block_tolerance(kernel_name, shape));
}

/* The second row, if there is one, is padding. */
static void check_experts(selftest_context *t, const char *kernel_name, int32_t n_tokens, block_shape shape)
{
    int32_t n_pairs = n_tokens * shape.top_k, n_used = 0;
    int32_t *ids = selftest_blank_ints(t, n_pairs);
    float *topk_weights = selftest_blank(t, FORMAT_F32, n_pairs);
    bool is_used[512] = {false};
    for (int32_t pair = 0; pair < n_pairs; pair++) {
        if (pair % shape.top_k == 0)
            selftest_distinct(t, ids + pair, shape.top_k, shape.n_experts);
        n_used += !is_used[ids[pair]];
        is_used[ids[pair]] = true;
        topk_weights[pair] = selftest_uniform(t, 0.1F, 1);
        if (pair / shape.top_k == 1)
            ids[pair] = NO_EXPERT, topk_weights[pair] = 0;
    }
    experts_args args = {
        n_tokens, shape.n_experts, shape.top_k, .ids = ids, .topk_weights = topk_weights, .limit = LIMIT};
    args.x = block_input(t, n_tokens, shape.width);
    args.out = selftest_random(t, BF16, (int64_t)n_tokens * shape.width, -20, 20);
    args.gate = selftest_experts(t, shape.format, shape.n_experts, shape.inner, shape.width);
    args.up = selftest_experts(t, shape.format, shape.n_experts, shape.inner, shape.width);
    args.down = selftest_experts(t, shape.format, shape.n_experts, shape.width, shape.inner);
    selftest_set_work(t, 3 * n_used * matrix_bytes(args.gate.arena),
                      6.0 * n_pairs * shape.width * shape.inner);
    selftest_run(t, OP_EXPERTS, kernel_name, &args, sizeof args);
    selftest_expect_close(t, "out", args.out, block_tolerance(kernel_name, shape));
}

#define MLP_CASE(name, size, kernel_name, n_tokens, ...)                                                     \
    SELFTEST_CASE(mlp_##name, size)                                                                          \
    {                                                                                                        \
        check_mlp(t, kernel_name, n_tokens, (block_shape){__VA_ARGS__, 0, 0});                               \
    }

#define EXPERTS_CASE(name, size, kernel_name, n_tokens, ...)                                                 \
    SELFTEST_CASE(experts_##name, size)                                                                      \
    {                                                                                                        \
        check_experts(t, kernel_name, n_tokens, (block_shape){__VA_ARGS__});                                 \
    }

MLP_CASE(stream_fp8_clamps, SELFTEST_SMALL, STREAM, 7, FP8, 640, 384)
MLP_CASE(stream_bf16_clamps, SELFTEST_SMALL, STREAM, 3, BF16, 320, 192)
MLP_CASE(stream_shared_expert, SELFTEST_REAL, STREAM, 1, FP8, 4096, 2048)
MLP_CASE(wgmma_fp8_clamps, SELFTEST_LARGE, WGMMA, 70, FP8, 528, 144)
MLP_CASE(wgmma_bf16_clamps, SELFTEST_LARGE, WGMMA, 70, BF16, 272, 80)
MLP_CASE(wgmma_shared_expert, SELFTEST_REAL, WGMMA, 128, FP8, 6144, 2048)
MLP_CASE(wgmma_dense_fp8, SELFTEST_LARGE, WGMMA, 200, FP8, 4096, 12288)
MLP_CASE(wgmma_dense_bf16, SELFTEST_LARGE, WGMMA, 1000, BF16, 1024, 2064)
MLP_CASE(wgmma_dense_8192, SELFTEST_TIMED, WGMMA, 8192, FP8, 4096, 12288)

EXPERTS_CASE(direct_fp8_clamps, SELFTEST_SMALL, DIRECT, 1, FP8, 384, 128, 12, 10)
EXPERTS_CASE(direct_bf16_clamps, SELFTEST_SMALL, DIRECT, 1, BF16, 192, 320, 5, 2)
EXPERTS_CASE(stream_one_row, SELFTEST_SMALL, STREAM, 1, FP8, 256, 128, 5, 3)
EXPERTS_CASE(stream_fp8_clamps, SELFTEST_SMALL, STREAM, 21, FP8, 640, 128, 13, 3)
EXPERTS_CASE(stream_bf16_clamps, SELFTEST_SMALL, STREAM, 100, BF16, 64, 64, 80, 4)
EXPERTS_CASE(direct_flash, SELFTEST_REAL, DIRECT, 1, FP8, 4096, 2048, 16, 8)
EXPERTS_CASE(stream_dsa, SELFTEST_REAL, STREAM, 10, FP8, 6144, 2048, 16, 8)
EXPERTS_CASE(wgmma_fp8_clamps, SELFTEST_LARGE, WGMMA, 100, FP8, 272, 144, 5, 3)
EXPERTS_CASE(wgmma_bf16_clamps, SELFTEST_LARGE, WGMMA, 700, BF16, 272, 144, 300, 8)
EXPERTS_CASE(wgmma_wide_and_ragged, SELFTEST_REAL, WGMMA, 1000, FP8, 528, 400, 50, 7)
EXPERTS_CASE(wgmma_in_pairs, SELFTEST_LARGE, WGMMA, 1024, FP8, 528, 400, 28, 7)
EXPERTS_CASE(wgmma_flash, SELFTEST_LARGE, WGMMA, 300, FP8, 4096, 2048, 16, 8)
EXPERTS_CASE(stream_flash_128, SELFTEST_TIMED, STREAM, 128, FP8, 4096, 2048, 288, 8)
EXPERTS_CASE(stream_flash_32, SELFTEST_TIMED, STREAM, 32, FP8, 4096, 2048, 288, 8)
EXPERTS_CASE(wgmma_flash_128, SELFTEST_TIMED, WGMMA, 128, FP8, 4096, 2048, 288, 8)
EXPERTS_CASE(wgmma_flash_1024, SELFTEST_TIMED, WGMMA, 1024, FP8, 4096, 2048, 288, 8)
EXPERTS_CASE(wgmma_flash_8192, SELFTEST_TIMED, WGMMA, 8192, FP8, 4096, 2048, 288, 8)

MLP_CASE(tiles_fp8_clamps, SELFTEST_SMALL, TILES, 37, FP8, 144, 272)
MLP_CASE(tiles_split_k, SELFTEST_SMALL, TILES, 11, FP8, 1552, 48)
EXPERTS_CASE(tiles_of_few_tokens, SELFTEST_SMALL, TILES, 23, FP8, 272, 144, 7, 2)
EXPERTS_CASE(tiles_of_few_bf16_tokens, SELFTEST_SMALL, TILES, 30, BF16, 144, 80, 8, 2)
EXPERTS_CASE(tiles_of_few_dsa_tokens, SELFTEST_REAL, TILES, 9, FP8, 6144, 2048, 10, 8)
EXPERTS_CASE(tiles_of_32, SELFTEST_SMALL, TILES, 40, BF16, 80, 48, 3, 2)
EXPERTS_CASE(tiles_of_64, SELFTEST_SMALL, TILES, 40, FP8, 144, 48, 2, 2)
EXPERTS_CASE(tiles_of_96, SELFTEST_SMALL, TILES, 90, BF16, 48, 144, 1, 1)
EXPERTS_CASE(tiles_of_128, SELFTEST_SMALL, TILES, 140, FP8, 144, 16, 1, 1)
MLP_CASE(portable_many_rows_clamp, SELFTEST_SMALL, PORTABLE, 70, FP8, 144, 272)
EXPERTS_CASE(portable_many_rows_clamp, SELFTEST_SMALL, PORTABLE, 100, FORMAT_Q4_0, 96, 64, 4, 3)
EXPERTS_CASE(portable_nvfp4_clamps, SELFTEST_SMALL, PORTABLE, 5, FORMAT_NVFP4, 160, 96, 6, 2)

MLP_CASE(packed_clamps, SELFTEST_SMALL, PACKED, 2, FORMAT_NVFP4, 1056, 160)
MLP_CASE(mma_clamps, SELFTEST_SMALL, MMA, 2, FORMAT_NVFP4, 1056, 160)
MLP_CASE(mma_shared_expert, SELFTEST_REAL, MMA, 8, Q8, 4096, 2048)
MLP_CASE(dequant_q8_expanded, SELFTEST_LARGE, DEQUANT, 1300, Q8, 512, 384)
MLP_CASE(dequant_q8_split_k, SELFTEST_REAL, DEQUANT, 20, Q8, 4096, 2048)
MLP_CASE(packed_q8_four_tokens, SELFTEST_SMALL, PACKED, 4, Q8, 1056, 160)
MLP_CASE(packed_shared_expert, SELFTEST_REAL, PACKED, 1, Q8, 4096, 2048)
MLP_CASE(dequant_nvfp4_clamps, SELFTEST_LARGE, DEQUANT, 270, FORMAT_NVFP4, 384, 256)
EXPERTS_CASE(packed_nvfp4_clamps, SELFTEST_SMALL, PACKED, 1, FORMAT_NVFP4, 160, 1056, 6, 3)
EXPERTS_CASE(packed_q4_two_tokens, SELFTEST_SMALL, PACKED, 2, FORMAT_Q4_0, 160, 1056, 6, 3)
/* One of the tokens is padding, unless it is alone. The code books multiply one or two in integers, and more
 * in F16. */
SELFTEST_CASE(experts_rows_in_every_format, SELFTEST_SMALL)
{
    for (weight_format format = FORMAT_Q4_0; (int)format < N_FORMATS; format++)
        for (int32_t n_tokens = format >= FORMAT_IQ2_XXS && format <= FORMAT_IQ3_S ? 2 : 4; n_tokens <= 4;
             n_tokens++)
            check_experts(t, ROWS, n_tokens, (block_shape){format, 256, 256, 1, 1});
}

/* As mlp_quantised_keeps_any_magnitude. The first expert multiplies in integers, and the second in F16. */
SELFTEST_CASE(experts_rows_keep_any_magnitude, SELFTEST_SMALL)
{
    enum { WIDTH = 256, N_TOKENS = 4 };
    const float magnitudes[] = {1e-9F, 1e6F};
    for (size_t i = 0; i < COUNT_OF(magnitudes); i++) {
        int32_t *ids = selftest_blank_ints(t, N_TOKENS);
        for (int32_t token = 0; token < N_TOKENS; token++)
            ids[token] = token > 0;
        experts_args args = {N_TOKENS, 2, 1, .ids = ids, .limit = INFINITY};
        args.topk_weights = selftest_random(t, FORMAT_F32, N_TOKENS, 0.1F, 1);
        args.x = selftest_random(t, BF16, (int64_t)N_TOKENS * WIDTH, -magnitudes[i], magnitudes[i]);
        args.out = selftest_random(t, BF16, (int64_t)N_TOKENS * WIDTH, 0, 0);
        args.gate = selftest_experts(t, FORMAT_IQ2_XS, 2, WIDTH, WIDTH);
        args.up = selftest_experts(t, FORMAT_IQ2_XS, 2, WIDTH, WIDTH);
        args.down = selftest_experts(t, FORMAT_IQ3_XXS, 2, WIDTH, WIDTH);
        selftest_run(t, OP_EXPERTS, ROWS, &args, sizeof args);
        selftest_expect_close(t, "out", args.out, TWO_ROUNDINGS);
    }
}

/* The widths give teams of every size. Above 4,096, a warp takes two spans of a row. */
SELFTEST_CASE(experts_rows_at_every_width, SELFTEST_LARGE)
{
    const weight_format formats[] = {FORMAT_IQ2_XS, FORMAT_Q4_K, FORMAT_IQ3_XXS, FORMAT_IQ1_M, FORMAT_IQ2_S};
    for (int32_t spans = 1; spans <= 24; spans += spans < 16 ? 1 : 2)
        check_experts(t, ROWS, 7,
                      (block_shape){formats[spans % 5], 256 * spans, 256 * (1 + spans % 3), 4, 2});
}

EXPERTS_CASE(rows_ragged_teams, SELFTEST_SMALL, ROWS, 8, FORMAT_INT4_G128_Z, 768, 256, 1, 1)
EXPERTS_CASE(rows_two_spans, SELFTEST_SMALL, ROWS, 3, FORMAT_IQ2_XS, 4608, 256, 1, 1)
EXPERTS_CASE(rows_grouped_in_blocks, SELFTEST_SMALL, ROWS, 8, FORMAT_IQ2_S, 256, 256, 9, 4)
EXPERTS_CASE(rows_several_tiles_each, SELFTEST_SMALL, ROWS, 12, FORMAT_IQ3_XXS, 256, 256, 4, 2)
EXPERTS_CASE(rows_iq2_flash, SELFTEST_REAL, ROWS, 8, FORMAT_IQ2_XS, 4096, 2048, 20, 8)
EXPERTS_CASE(rows_iq3_dsa, SELFTEST_LARGE, ROWS, 5, FORMAT_IQ3_S, 6144, 2048, 16, 8)
EXPERTS_CASE(rows_nvfp4_eighth, SELFTEST_LARGE, ROWS, 150, FORMAT_NVFP4, 4096, 256, 256, 8)
EXPERTS_CASE(rows_iq2_flash_32, SELFTEST_TIMED, ROWS, 32, FORMAT_IQ2_XS, 4096, 2048, 288, 8)
EXPERTS_CASE(rows_nvfp4_flash_32, SELFTEST_TIMED, ROWS, 32, FORMAT_NVFP4, 4096, 2048, 288, 8)
EXPERTS_CASE(mma_nvfp4_clamps, SELFTEST_SMALL, MMA, 3, FORMAT_NVFP4, 160, 1056, 6, 3)
EXPERTS_CASE(mma_nvfp4_sorted, SELFTEST_SMALL, MMA, 21, FORMAT_NVFP4, 288, 96, 11, 2)
EXPERTS_CASE(mma_iq2_flash, SELFTEST_REAL, MMA, 8, FORMAT_IQ2_XS, 4096, 2048, 20, 8)
EXPERTS_CASE(mma_q4_dsa_eighth, SELFTEST_LARGE, MMA, 100, FORMAT_Q4_K, 6144, 256, 256, 8)
EXPERTS_CASE(mma_iq2_flash_32, SELFTEST_TIMED, MMA, 32, FORMAT_IQ2_XS, 4096, 2048, 288, 8)
EXPERTS_CASE(packed_iq2_flash, SELFTEST_REAL, PACKED, 1, FORMAT_IQ2_XS, 4096, 2048, 12, 8)
EXPERTS_CASE(packed_iq2_flash_1, SELFTEST_TIMED, PACKED, 1, FORMAT_IQ2_XS, 4096, 2048, 288, 8)
EXPERTS_CASE(packed_iq3_flash_1, SELFTEST_TIMED, PACKED, 1, FORMAT_IQ3_XXS, 4096, 2048, 288, 8)
EXPERTS_CASE(packed_nvfp4_flash_1, SELFTEST_TIMED, PACKED, 1, FORMAT_NVFP4, 4096, 2048, 288, 8)
EXPERTS_CASE(mma_nvfp4_flash_32, SELFTEST_TIMED, MMA, 32, FORMAT_NVFP4, 4096, 2048, 288, 8)
EXPERTS_CASE(dequant_mma_several_tiles_each, SELFTEST_SMALL, DEQUANT_MMA, 135, FORMAT_NVFP4, 128, 128, 2, 2)
EXPERTS_CASE(dequant_iq3_ragged, SELFTEST_REAL, DEQUANT, 700, FORMAT_IQ3_XXS, 512, 256, 9, 3)
EXPERTS_CASE(dequant_nvfp4_few_rows_each, SELFTEST_LARGE, DEQUANT, 300, FORMAT_NVFP4, 384, 128, 50, 4)
EXPERTS_CASE(dequant_int4_several_tiles_each, SELFTEST_LARGE, DEQUANT, 900, FORMAT_INT4_G128_Z, 640, 384, 6,
             2)
EXPERTS_CASE(dequant_q4_medium_tiles, SELFTEST_LARGE, DEQUANT, 500, FORMAT_Q4_K, 1280, 512, 8, 2)
EXPERTS_CASE(dequant_iq2_flash_8192, SELFTEST_TIMED, DEQUANT, 8192, FORMAT_IQ2_XS, 4096, 2048, 288, 8)
EXPERTS_CASE(dequant_nvfp4_flash_8192, SELFTEST_TIMED, DEQUANT, 8192, FORMAT_NVFP4, 4096, 2048, 288, 8)

static void check_moe(selftest_context *t, const char *kernel_name, batch_view batch, block_shape shape)
{
    int64_t n_tokens = batch.n_tokens;
    moe_args args = {.router = selftest_matrix(t, BF16, shape.n_experts, shape.width)};
    args.route = (route_args){batch, .n_experts = shape.n_experts, .top_k = shape.top_k, .normalise = true,
                              .scale = 2.5F};
    args.route.logits = selftest_blank(t, FORMAT_F32, n_tokens * shape.n_experts);
    args.route.bias = selftest_random(t, FORMAT_F32, shape.n_experts, -0.5F, 0.5F);
    args.route.ids = selftest_blank_ints(t, n_tokens * shape.top_k);
    args.route.topk_weights = selftest_blank(t, FORMAT_F32, n_tokens * shape.top_k);
    /* Logits stay where their sigmoids differ, and a limit as low still clamps often. */
    args.shared = (mlp_args){batch.n_tokens, exact_rows(t, batch.n_tokens, shape.width, 8),
                             selftest_blank(t, BF16, n_tokens * shape.width), .limit = 1};
    args.shared.gate = selftest_matrix(t, shape.format, shape.inner, shape.width);
    args.shared.up = selftest_matrix(t, shape.format, shape.inner, shape.width);
    args.shared.down = selftest_matrix(t, shape.format, shape.width, shape.inner);
    args.routed = (experts_args){batch.n_tokens,          shape.n_experts,           shape.top_k,
                                 args.shared.x,           args.shared.out,           args.route.ids,
                                 args.route.topk_weights, .limit = args.shared.limit};
    args.routed.gate = selftest_experts(t, shape.format, shape.n_experts, shape.inner, shape.width);
    args.routed.up = selftest_experts(t, shape.format, shape.n_experts, shape.inner, shape.width);
    args.routed.down = selftest_experts(t, shape.format, shape.n_experts, shape.width, shape.inner);
    selftest_set_work(t, 3 * (shape.top_k + 1) * matrix_bytes(args.shared.gate) + matrix_bytes(args.router),
                      0);
    selftest_run(t, OP_MOE, kernel_name, &args, sizeof args);
    selftest_expect_close(t, "logits", args.route.logits, 1e-5);
    selftest_expect_equal(t, "ids", args.route.ids);
    selftest_expect_close(t, "topk_weights", args.route.topk_weights, 1e-5);
    selftest_expect_close(t, "out", args.shared.out, TWO_ROUNDINGS);
}

#define MOE_CASE(name, size, role, ...)                                                                      \
    SELFTEST_CASE(moe_##name, size)                                                                          \
    {                                                                                                        \
        check_moe(t, "hopper/row", SELFTEST_BATCH(t, {9, 1, role}), (block_shape){FP8, __VA_ARGS__});        \
    }

MOE_CASE(shortest_rows, SELFTEST_SMALL, SELFTEST_DECODE, 640, 128, 37, 11)
MOE_CASE(two_rows_in_a_span, SELFTEST_SMALL, SELFTEST_DECODE, 1152, 256, 4, 2)
MOE_CASE(long_rows, SELFTEST_SMALL, SELFTEST_PREFILL, 384, 1024, 3, 1)
MOE_CASE(padding_row, SELFTEST_SMALL, SELFTEST_PADDING, 128, 128, 5, 2)
MOE_CASE(flash, SELFTEST_REAL, SELFTEST_DECODE, 4096, 2048, 16, 8)
MOE_CASE(flash_quarter, SELFTEST_LARGE, SELFTEST_DECODE, 4096, 512, 40, 8)
MOE_CASE(dsa_eighth, SELFTEST_LARGE, SELFTEST_DECODE, 6144, 256, 288, 8)
MOE_CASE(dsa, SELFTEST_LARGE, SELFTEST_DECODE, 6144, 2048, 9, 8)

#define MOE_STREAM_CASE(name, size, n_tokens, ...)                                                           \
    SELFTEST_CASE(moe_stream_##name, size)                                                                   \
    {                                                                                                        \
        check_moe(t, "hopper/stream", SELFTEST_BATCH(t, {9, n_tokens, SELFTEST_PREFILL}),                    \
                  (block_shape){FP8, __VA_ARGS__});                                                          \
    }

MOE_STREAM_CASE(one_token, SELFTEST_SMALL, 1, 256, 128, 5, 2)
MOE_STREAM_CASE(tokens_share_experts, SELFTEST_SMALL, 8, 384, 384, 4, 3)
MOE_STREAM_CASE(most_experts, SELFTEST_SMALL, 8, 128, 128, 320, 8)
MOE_STREAM_CASE(long_rows, SELFTEST_SMALL, 3, 128, 1152, 3, 1)
MOE_STREAM_CASE(flash, SELFTEST_REAL, 5, 4096, 2048, 16, 8)
MOE_STREAM_CASE(flash_quarter, SELFTEST_LARGE, 4, 4096, 512, 40, 8)
MOE_STREAM_CASE(dsa_eighth, SELFTEST_LARGE, 8, 6144, 256, 72, 8)

SELFTEST_CASE(moe_stream_padding, SELFTEST_SMALL)
{
    const block_shape shape = {FP8, 256, 128, 7, 2};
    check_moe(t, "hopper/stream",
              SELFTEST_BATCH(t, {9, 1, SELFTEST_DECODE}, {9, 1, SELFTEST_PADDING}, {3, 1, SELFTEST_DECODE}),
              shape);
    check_moe(t, "hopper/stream", SELFTEST_BATCH(t, {9, 1, SELFTEST_PADDING}, {9, 1, SELFTEST_PADDING}),
              shape);
}
