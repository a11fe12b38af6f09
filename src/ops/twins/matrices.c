/* Projections, feed-forward blocks and experts. */
#include "ops/twin.h"

#include <math.h>
#include <string.h>

#define BF16 FORMAT_BF16
#define FP8 FORMAT_FP8_BLOCK
#define PORTABLE "portable/tiles"
#define STREAM TWIN_EACH(t, "hopper/stream", PORTABLE)
#define DIRECT TWIN_EACH(t, "hopper/direct", PORTABLE)
#define PACKED TWIN_EACH(t, "hopper/packed", PORTABLE)
#define WGMMA TWIN_EACH(t, "hopper/wgmma", PORTABLE)

/* Rounding to E4M3 costs 2.7% of a uniform or normal tensor's norm. */
static const double ONE_ROUNDING = 3e-3, TWO_ROUNDINGS = 6e-3, INNER_IN_FP8 = 3.5e-2;

typedef struct {
    weight_format format;
    int32_t n_out, n_in, n_groups;
    bool out_is_f32;
} part_shape;

/* Values that survive rounding to FP8 exactly, under scales that differ from block to block, so that a
 * kernel which rounds its inputs is held to the same tolerance as one that does not. */
static void *exact_rows(twin *t, int32_t n_rows, int32_t width, float largest)
{
    bf16 *x = twin_blank(t, BF16, (int64_t)n_rows * width);
    float scale = 0;
    for (int64_t i = 0; i < (int64_t)n_rows * width; i++) {
        bool starts_block = i % width % FP8_BLOCK == 0;
        if (starts_block)
            scale = ldexpf(1, ilogbf(largest / 448) - twin_below(t, 3));
        float value = starts_block ? 448 : fp8_to_float(fp8_from_float(twin_uniform(t, -448, 448)));
        x[i] = bf16_from_float(value * scale);
    }
    return x;
}

static double matrix_bytes(matrix weight)
{
    return (double)(weight.n_out * format_row_bytes(weight.format, weight.n_in));
}

static void check_linear(twin *t, const char *kernel_name, int32_t n_rows, const part_shape *shapes,
                         int32_t n_parts)
{
    linear_args args = {.n_rows = n_rows, .n_parts = n_parts};
    double n_bytes = 0, n_flops = 0;
    for (int32_t i = 0; i < n_parts; i++) {
        part_shape shape = shapes[i];
        projection *part = &args.parts[i];
        int32_t group_stride = shape.n_groups ? shape.n_in + 64 : 0;
        *part = (projection){.weight = twin_matrix(t, shape.format, shape.n_out, shape.n_in),
                             .x_stride = shape.n_groups ? shape.n_groups * group_stride : shape.n_in,
                             .out_stride = shape.n_out + 64,
                             .n_groups = shape.n_groups,
                             .x_group_stride = group_stride,
                             .out_is_f32 = shape.out_is_f32};
        if (i > 0 && part[-1].x_stride == part->x_stride)
            part->x = part[-1].x;
        else if (n_rows > 1024)
            part->x = twin_random(t, BF16, (int64_t)n_rows * part->x_stride, -1, 1);
        else
            part->x = exact_rows(t, n_rows, part->x_stride, 2);
        part->out = twin_blank(t, shape.out_is_f32 ? FORMAT_F32 : BF16, (int64_t)n_rows * part->out_stride);
        n_bytes += matrix_bytes(part->weight);
        n_flops += 2.0 * n_rows * shape.n_out * shape.n_in;
    }
    twin_set_work(t, n_bytes, n_flops);
    twin_run(t, OP_LINEAR, kernel_name, &args, sizeof args);
    for (int32_t i = 0; i < n_parts; i++) {
        /* The tensor cores get a decoded weight, with its scale, rounded to BF16. */
        bool rounds_weights = shapes[i].format != BF16 &&
                              (strcmp(kernel_name, PORTABLE) == 0 ||
                               (strcmp(kernel_name, "hopper/wgmma") == 0 && shapes[i].format != FP8));
        twin_expect_close(t, "out", args.parts[i].out,
                          rounds_weights && !shapes[i].out_is_f32 ? TWO_ROUNDINGS : ONE_ROUNDING);
    }
}

#define LINEAR_CASE(name, size, kernel_name, n_rows, ...)                                                    \
    TWIN_CASE(linear_##name, size)                                                                           \
    {                                                                                                        \
        const part_shape shapes[] = {__VA_ARGS__};                                                           \
        check_linear(t, kernel_name, n_rows, shapes, COUNT_OF(shapes));                                      \
    }

// clang-format off
#define DENSE(format, n_out, n_in) {format, n_out, n_in, 0, false}
#define LOGITS(n_out, n_in) {BF16, n_out, n_in, 0, true}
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

LINEAR_CASE(stream_one_row, TWIN_SMALL, STREAM, 1, WHOLE_CHUNKS)
LINEAR_CASE(stream_most_rows, TWIN_SMALL, STREAM, 8, WHOLE_CHUNKS)
LINEAR_CASE(stream_long_fp8_rows, TWIN_SMALL, STREAM, 3, DENSE(FP8, 40, 17536))
LINEAR_CASE(stream_many_passes, TWIN_SMALL, STREAM, 5, DENSE(FP8, 2100, 384), HEADS(5, 200, 64))
LINEAR_CASE(stream_kda_input, TWIN_REAL, STREAM, 1, KDA_INPUT)
LINEAR_CASE(stream_kda_gates, TWIN_LARGE, STREAM, 8, KDA_GATES)
LINEAR_CASE(stream_mla_input, TWIN_REAL, STREAM, 7, MLA_INPUT)
LINEAR_CASE(stream_mla_heads, TWIN_LARGE, STREAM, 2, MLA_HEADS)
LINEAR_CASE(stream_mla_output, TWIN_LARGE, STREAM, 1, DENSE(FP8, 4096, 16384))
LINEAR_CASE(wgmma_awkward, TWIN_LARGE, WGMMA, 37, AWKWARD)
LINEAR_CASE(wgmma_awkward_one_row, TWIN_LARGE, WGMMA, 1, AWKWARD)
LINEAR_CASE(wgmma_router, TWIN_LARGE, WGMMA, 100, LOGITS(288, 4096))
LINEAR_CASE(wgmma_in_splits, TWIN_LARGE, WGMMA, 33, DENSE(FP8, 1000, 16384), DENSE(FP8, 136, 1296),
            LOGITS(36, 4112))
LINEAR_CASE(wgmma_in_joined_splits, TWIN_LARGE, WGMMA, 200, DENSE(FP8, 1001, 8208), LOGITS(1500, 8208))
LINEAR_CASE(wgmma_middle_tiles, TWIN_LARGE, WGMMA, 500, DENSE(FP8, 4000, 1024), DENSE(BF16, 4000, 512))
LINEAR_CASE(wgmma_awkward_and_wide, TWIN_LARGE, WGMMA, 1001, DENSE(FP8, 4168, 400), LOGITS(4099, 400))
LINEAR_CASE(wgmma_kda_input, TWIN_LARGE, WGMMA, 300, KDA_INPUT)
LINEAR_CASE(wgmma_mla_input, TWIN_REAL, WGMMA, 128, MLA_INPUT)
LINEAR_CASE(wgmma_mla_heads, TWIN_REAL, WGMMA, 200, MLA_HEADS)
LINEAR_CASE(wgmma_mla_query, TWIN_LARGE, WGMMA, 333, DENSE(FP8, 16384, 2048))
LINEAR_CASE(wgmma_several_bands, TWIN_LARGE, WGMMA, 4500, DENSE(BF16, 1000, 256))
LINEAR_CASE(stream_head, TWIN_TIMED, STREAM, 1, LOGITS(154880, 4096))
LINEAR_CASE(stream_fp8_head, TWIN_TIMED, STREAM, 1, DENSE(FP8, 154880, 4096))
LINEAR_CASE(wgmma_head_128, TWIN_TIMED, WGMMA, 128, LOGITS(154880, 4096))
LINEAR_CASE(wgmma_kda_input_8192, TWIN_TIMED, WGMMA, 8192, KDA_INPUT)
LINEAR_CASE(wgmma_kda_gates_8192, TWIN_TIMED, WGMMA, 8192, KDA_GATES)
LINEAR_CASE(wgmma_mla_heads_8192, TWIN_TIMED, WGMMA, 8192, MLA_HEADS)
LINEAR_CASE(wgmma_mla_output_128, TWIN_TIMED, WGMMA, 128, DENSE(FP8, 6144, 16384))
LINEAR_CASE(wgmma_mla_output_8192, TWIN_TIMED, WGMMA, 8192, DENSE(FP8, 6144, 16384))

LINEAR_CASE(portable_awkward_few_rows, TWIN_SMALL, PORTABLE, 19, AWKWARD)
LINEAR_CASE(portable_awkward_many_rows, TWIN_SMALL, PORTABLE, 83, DENSE(FP8, 261, 400), LOGITS(5, 400),
            HEADS(3, 40, 48))

#define Q8 FORMAT_Q8_0
#define Q8_KDA_INPUT                                                                                         \
    DENSE(Q8, 8192, 4096), DENSE(Q8, 8192, 4096), DENSE(Q8, 8192, 4096), DENSE(BF16, 128, 4096),             \
        DENSE(BF16, 128, 4096), LOGITS(64, 4096)
#define MIXED_FORMATS(n_in)                                                                                  \
    LOGITS(6, n_in), DENSE(Q8, 202, n_in), DENSE(FORMAT_IQ2_S, 38, n_in), DENSE(FORMAT_F32, 10, n_in),       \
        DENSE(Q8, 70, n_in), DENSE(FORMAT_F16, 22, n_in)

LINEAR_CASE(packed_mixed_formats, TWIN_SMALL, PACKED, 3, MIXED_FORMATS(1280))
LINEAR_CASE(packed_long_rows_in_waves, TWIN_SMALL, PACKED, 1, DENSE(Q8, 1101, 9248))
LINEAR_CASE(packed_two_formats, TWIN_REAL, PACKED, 1, DENSE(Q8, 8192, 4096), DENSE(FORMAT_Q6_K, 8192, 4096))
LINEAR_CASE(packed_kda_input, TWIN_LARGE, PACKED, 1, Q8_KDA_INPUT)
LINEAR_CASE(packed_kda_input_4, TWIN_TIMED, PACKED, 4, Q8_KDA_INPUT)
LINEAR_CASE(packed_mla_output, TWIN_LARGE, PACKED, 1, DENSE(Q8, 4096, 16384))
LINEAR_CASE(packed_head, TWIN_TIMED, PACKED, 1, DENSE(Q8, 154880, 4096))
LINEAR_CASE(wgmma_mixed_formats, TWIN_REAL, WGMMA, 300, MIXED_FORMATS(1280))
LINEAR_CASE(wgmma_q8_many_tiles, TWIN_LARGE, WGMMA, 900, DENSE(Q8, 8200, 384))
LINEAR_CASE(wgmma_q8_kda_input_8192, TWIN_TIMED, WGMMA, 8192, Q8_KDA_INPUT)

static void check_formats(twin *t, const char *kernel_name, int32_t n_rows, weight_format first,
                          part_shape least)
{
    for (part_shape shape = least; (int)first < N_FORMATS; first++) {
        shape.format = first, shape.n_in = ROUND_UP(least.n_in, format_block_values(first));
        check_linear(t, kernel_name, n_rows, &shape, 1);
    }
}

TWIN_CASE(linear_few_rows_in_every_format, TWIN_SMALL)
{
    check_formats(t, PORTABLE, 11, BF16, (part_shape)LOGITS(19, 288));
}

TWIN_CASE(linear_many_rows_in_every_format, TWIN_SMALL)
{
    check_formats(t, PORTABLE, 65, BF16, (part_shape)LOGITS(19, 288));
}

TWIN_CASE(linear_packed_in_every_format, TWIN_SMALL)
{
    check_formats(t, "hopper/packed", 1, FORMAT_Q4_0, (part_shape)LOGITS(19, 288));
    check_formats(t, "hopper/packed", 4, FORMAT_Q4_0, (part_shape)LOGITS(19, 288));
}

TWIN_CASE(linear_wgmma_in_every_format, TWIN_LARGE)
{
    check_formats(t, WGMMA, 150, BF16, (part_shape)LOGITS(150, 384));
}

/* With the identity as x, the products are the weights themselves. */
TWIN_CASE(linear_stream_widens_every_fp8_code, TWIN_SMALL)
{
    enum { N_ROWS = 8, N_OUT = 32, WIDTH = 128 };
    matrix weight = twin_matrix(t, FP8, N_OUT, WIDTH);
    for (int32_t i = 0; i < N_OUT * WIDTH; i++) {
        uint8_t code = (uint8_t)(i / WIDTH * N_ROWS + i % N_ROWS);
        ((uint8_t *)weight.data)[i] = isnan(fp8_to_float(code)) || code == 0x80 ? 0 : code;
    }
    bf16 *x = twin_blank(t, BF16, (int64_t)N_ROWS * WIDTH);
    for (int32_t i = 0; i < N_ROWS * WIDTH; i++)
        x[i] = bf16_from_float(i / WIDTH == i % WIDTH ? 1.0F : 0.0F);
    *(float *)weight.scales = 0x1p-7F;
    float *out = twin_blank(t, FORMAT_F32, (int64_t)N_ROWS * N_OUT);
    linear_args args = {N_ROWS, 1, {{weight, x, out, WIDTH, N_OUT, 0, 0, true}}};
    twin_run(t, OP_LINEAR, STREAM, &args, sizeof args);
    twin_expect_equal(t, "out", args.parts[0].out);
}

/* Row i holds code i, among zeros. gfx942's own conversions would take 0x80 for the only NaN. */
TWIN_CASE(portable_widens_all_256_fp8_codes, TWIN_SMALL)
{
    enum { N_CODES = 256, WIDTH = 128 };
    matrix weight = twin_matrix(t, FP8, N_CODES, WIDTH);
    for (int32_t i = 0; i < N_CODES * WIDTH; i++)
        ((uint8_t *)weight.data)[i] = i % WIDTH == i / WIDTH % WIDTH ? (uint8_t)(i / WIDTH) : 0;
    for (int32_t block = 0; block < N_CODES / FP8_BLOCK; block++)
        ((float *)weight.scales)[block] = 1;
    bf16 *x = twin_blank(t, BF16, WIDTH);
    for (int32_t i = 0; i < WIDTH; i++)
        x[i] = bf16_from_float(1);
    linear_args args = {1, 1, {{weight, x, twin_blank(t, FORMAT_F32, N_CODES), WIDTH, N_CODES, 0, 0, true}}};
    twin_run(t, OP_LINEAR, PORTABLE, &args, sizeof args);
    const float *out = twin_fetch(t, args.parts[0].out);
    for (int32_t code = 0; code < N_CODES; code++) {
        float expected = fp8_to_float((uint8_t)code);
        twin_expect(t, isnan(expected) ? isnan(out[code]) : out[code] == expected,
                    "code %d became %g, not %g", code, out[code], expected);
    }
}

/* Such inputs are far below the range of F16. */
TWIN_CASE(linear_stream_keeps_small_inputs, TWIN_SMALL)
{
    enum { N_OUT = 64, WIDTH = 512 };
    projection part = {.weight = twin_matrix(t, FP8, N_OUT, WIDTH), .x_stride = WIDTH, .out_stride = N_OUT};
    part.x = twin_random(t, BF16, WIDTH, -1e-6F, 1e-6F);
    part.out = twin_blank(t, BF16, N_OUT);
    linear_args args = {1, 1, {part}};
    twin_run(t, OP_LINEAR, STREAM, &args, sizeof args);
    twin_expect_close(t, "out", part.out, ONE_ROUNDING);
}

typedef struct {
    weight_format format;
    int32_t width, inner, n_experts, top_k;
} block_shape;

/* Inputs are large enough that gate and up often pass the limit: a kernel that ignores it is far off. */
static const float LIMIT = 10, PAST_THE_LIMIT = 64;

static void *block_input(twin *t, int32_t n_rows, int32_t width)
{
    return n_rows > 1024 ? twin_random(t, BF16, (int64_t)n_rows * width, -1, 1)
                         : exact_rows(t, n_rows, width, PAST_THE_LIMIT);
}

static double block_tolerance(const char *kernel_name, block_shape shape)
{
    return shape.format == FP8 && strcmp(kernel_name, "hopper/wgmma") == 0 ? INNER_IN_FP8 : TWO_ROUNDINGS;
}

static void check_mlp(twin *t, const char *kernel_name, int32_t n_rows, block_shape shape)
{
    mlp_args args = {.n_rows = n_rows, .limit = LIMIT};
    args.x = block_input(t, n_rows, shape.width);
    args.out = twin_blank(t, BF16, (int64_t)n_rows * shape.width);
    args.gate = twin_matrix(t, shape.format, shape.inner, shape.width);
    args.up = twin_matrix(t, shape.format, shape.inner, shape.width);
    args.down = twin_matrix(t, shape.format, shape.width, shape.inner);
    twin_set_work(t, 3 * matrix_bytes(args.gate), 6.0 * n_rows * shape.width * shape.inner);
    twin_run(t, OP_MLP, kernel_name, &args, sizeof args);
    twin_expect_close(t, "out", args.out, block_tolerance(kernel_name, shape));
}

/* The second row, if there is one, is padding. */
static void check_experts(twin *t, const char *kernel_name, int32_t n_rows, block_shape shape)
{
    int32_t n_pairs = n_rows * shape.top_k, n_used = 0;
    int32_t *ids = twin_blank_ints(t, n_pairs);
    float *shares = twin_blank(t, FORMAT_F32, n_pairs);
    bool is_used[512] = {false};
    for (int32_t pair = 0; pair < n_pairs; pair++) {
        if (pair % shape.top_k == 0)
            twin_distinct(t, ids + pair, shape.top_k, shape.n_experts);
        n_used += !is_used[ids[pair]];
        is_used[ids[pair]] = true;
        shares[pair] = twin_uniform(t, 0.1F, 1);
        if (pair / shape.top_k == 1)
            ids[pair] = NO_EXPERT, shares[pair] = 0;
    }
    experts_args args = {n_rows, shape.n_experts, shape.top_k, .ids = ids, .shares = shares, .limit = LIMIT};
    args.x = block_input(t, n_rows, shape.width);
    args.out = twin_random(t, BF16, (int64_t)n_rows * shape.width, -20, 20);
    args.gate = twin_experts(t, shape.format, shape.n_experts, shape.inner, shape.width);
    args.up = twin_experts(t, shape.format, shape.n_experts, shape.inner, shape.width);
    args.down = twin_experts(t, shape.format, shape.n_experts, shape.width, shape.inner);
    twin_set_work(t, 3 * n_used * matrix_bytes(args.gate.arena), 6.0 * n_pairs * shape.width * shape.inner);
    twin_run(t, OP_EXPERTS, kernel_name, &args, sizeof args);
    twin_expect_close(t, "out", args.out, block_tolerance(kernel_name, shape));
}

#define MLP_CASE(name, size, kernel_name, n_rows, ...)                                                       \
    TWIN_CASE(mlp_##name, size)                                                                              \
    {                                                                                                        \
        check_mlp(t, kernel_name, n_rows, (block_shape){__VA_ARGS__, 0, 0});                                 \
    }

#define EXPERTS_CASE(name, size, kernel_name, n_rows, ...)                                                   \
    TWIN_CASE(experts_##name, size)                                                                          \
    {                                                                                                        \
        check_experts(t, kernel_name, n_rows, (block_shape){__VA_ARGS__});                                   \
    }

MLP_CASE(stream_fp8_clamps, TWIN_SMALL, STREAM, 7, FP8, 640, 384)
MLP_CASE(stream_bf16_clamps, TWIN_SMALL, STREAM, 3, BF16, 320, 192)
MLP_CASE(stream_shared_expert, TWIN_REAL, STREAM, 1, FP8, 4096, 2048)
MLP_CASE(wgmma_fp8_clamps, TWIN_LARGE, WGMMA, 70, FP8, 528, 144)
MLP_CASE(wgmma_bf16_clamps, TWIN_LARGE, WGMMA, 70, BF16, 272, 80)
MLP_CASE(wgmma_shared_expert, TWIN_REAL, WGMMA, 128, FP8, 6144, 2048)
MLP_CASE(wgmma_dense_fp8, TWIN_LARGE, WGMMA, 200, FP8, 4096, 12288)
MLP_CASE(wgmma_dense_bf16, TWIN_LARGE, WGMMA, 1000, BF16, 1024, 2064)
MLP_CASE(wgmma_dense_8192, TWIN_TIMED, WGMMA, 8192, FP8, 4096, 12288)

EXPERTS_CASE(direct_fp8_clamps, TWIN_SMALL, DIRECT, 1, FP8, 384, 128, 12, 10)
EXPERTS_CASE(direct_bf16_clamps, TWIN_SMALL, DIRECT, 1, BF16, 192, 320, 5, 2)
EXPERTS_CASE(stream_one_row, TWIN_SMALL, STREAM, 1, FP8, 256, 128, 5, 3)
EXPERTS_CASE(stream_fp8_clamps, TWIN_SMALL, STREAM, 21, FP8, 640, 128, 13, 3)
EXPERTS_CASE(stream_bf16_clamps, TWIN_SMALL, STREAM, 100, BF16, 64, 64, 80, 4)
EXPERTS_CASE(direct_flash, TWIN_REAL, DIRECT, 1, FP8, 4096, 2048, 16, 8)
EXPERTS_CASE(stream_dsa, TWIN_REAL, STREAM, 10, FP8, 6144, 2048, 16, 8)
EXPERTS_CASE(wgmma_fp8_clamps, TWIN_LARGE, WGMMA, 100, FP8, 272, 144, 5, 3)
EXPERTS_CASE(wgmma_bf16_clamps, TWIN_LARGE, WGMMA, 700, BF16, 272, 144, 300, 8)
EXPERTS_CASE(wgmma_wide_and_ragged, TWIN_REAL, WGMMA, 1000, FP8, 528, 400, 50, 7)
EXPERTS_CASE(wgmma_in_pairs, TWIN_LARGE, WGMMA, 1024, FP8, 528, 400, 28, 7)
EXPERTS_CASE(wgmma_flash, TWIN_LARGE, WGMMA, 300, FP8, 4096, 2048, 16, 8)
EXPERTS_CASE(stream_flash_128, TWIN_TIMED, STREAM, 128, FP8, 4096, 2048, 288, 8)
EXPERTS_CASE(stream_flash_32, TWIN_TIMED, STREAM, 32, FP8, 4096, 2048, 288, 8)
EXPERTS_CASE(wgmma_flash_128, TWIN_TIMED, WGMMA, 128, FP8, 4096, 2048, 288, 8)
EXPERTS_CASE(wgmma_flash_1024, TWIN_TIMED, WGMMA, 1024, FP8, 4096, 2048, 288, 8)
EXPERTS_CASE(wgmma_flash_8192, TWIN_TIMED, WGMMA, 8192, FP8, 4096, 2048, 288, 8)

MLP_CASE(portable_many_rows_clamp, TWIN_SMALL, PORTABLE, 70, FP8, 144, 272)
EXPERTS_CASE(portable_many_rows_clamp, TWIN_SMALL, PORTABLE, 100, FORMAT_Q4_0, 96, 64, 4, 3)
EXPERTS_CASE(portable_nvfp4_clamps, TWIN_SMALL, PORTABLE, 5, FORMAT_NVFP4, 160, 96, 6, 2)

MLP_CASE(packed_clamps, TWIN_SMALL, PACKED, 2, FORMAT_NVFP4, 1056, 160)
MLP_CASE(packed_shared_expert, TWIN_REAL, PACKED, 1, Q8, 4096, 2048)
MLP_CASE(wgmma_nvfp4_clamps, TWIN_LARGE, WGMMA, 270, FORMAT_NVFP4, 384, 256)
EXPERTS_CASE(packed_nvfp4_clamps, TWIN_SMALL, PACKED, 3, FORMAT_NVFP4, 160, 1056, 6, 3)
EXPERTS_CASE(packed_iq2_flash, TWIN_REAL, PACKED, 1, FORMAT_IQ2_XS, 4096, 2048, 12, 8)
EXPERTS_CASE(packed_iq2_flash_1, TWIN_TIMED, PACKED, 1, FORMAT_IQ2_XS, 4096, 2048, 288, 8)
EXPERTS_CASE(packed_iq3_flash_1, TWIN_TIMED, PACKED, 1, FORMAT_IQ3_XXS, 4096, 2048, 288, 8)
EXPERTS_CASE(packed_nvfp4_flash_1, TWIN_TIMED, PACKED, 1, FORMAT_NVFP4, 4096, 2048, 288, 8)
EXPERTS_CASE(packed_nvfp4_flash_32, TWIN_TIMED, PACKED, 32, FORMAT_NVFP4, 4096, 2048, 288, 8)
EXPERTS_CASE(wgmma_iq3_ragged, TWIN_REAL, WGMMA, 700, FORMAT_IQ3_XXS, 512, 256, 9, 3)
EXPERTS_CASE(wgmma_nvfp4_few_rows_each, TWIN_LARGE, WGMMA, 300, FORMAT_NVFP4, 384, 128, 50, 4)
EXPERTS_CASE(wgmma_iq2_flash_8192, TWIN_TIMED, WGMMA, 8192, FORMAT_IQ2_XS, 4096, 2048, 288, 8)
EXPERTS_CASE(wgmma_nvfp4_flash_8192, TWIN_TIMED, WGMMA, 8192, FORMAT_NVFP4, 4096, 2048, 288, 8)

static void check_moe(twin *t, twin_role role, block_shape shape)
{
    moe_args args = {.router = twin_matrix(t, BF16, shape.n_experts, shape.width)};
    args.route = (route_args){TWIN_BATCH(t, {9, 1, role}), .n_experts = shape.n_experts, .top_k = shape.top_k,
                              .normalise = true, .scale = 2.5F};
    args.route.logits = twin_blank(t, FORMAT_F32, shape.n_experts);
    args.route.bias = twin_random(t, FORMAT_F32, shape.n_experts, -0.5F, 0.5F);
    args.route.ids = twin_blank_ints(t, shape.top_k);
    args.route.shares = twin_blank(t, FORMAT_F32, shape.top_k);
    /* Logits stay where their sigmoids differ, and a limit as low still clamps often. */
    args.shared =
        (mlp_args){1, exact_rows(t, 1, shape.width, 8), twin_blank(t, BF16, shape.width), .limit = 1};
    args.shared.gate = twin_matrix(t, shape.format, shape.inner, shape.width);
    args.shared.up = twin_matrix(t, shape.format, shape.inner, shape.width);
    args.shared.down = twin_matrix(t, shape.format, shape.width, shape.inner);
    args.routed = (experts_args){1,
                                 shape.n_experts,
                                 shape.top_k,
                                 args.shared.x,
                                 args.shared.out,
                                 args.route.ids,
                                 args.route.shares,
                                 .limit = args.shared.limit};
    args.routed.gate = twin_experts(t, shape.format, shape.n_experts, shape.inner, shape.width);
    args.routed.up = twin_experts(t, shape.format, shape.n_experts, shape.inner, shape.width);
    args.routed.down = twin_experts(t, shape.format, shape.n_experts, shape.width, shape.inner);
    twin_set_work(t, 3 * (shape.top_k + 1) * matrix_bytes(args.shared.gate) + matrix_bytes(args.router), 0);
    twin_run(t, OP_MOE, "hopper/row", &args, sizeof args);
    twin_expect_close(t, "logits", args.route.logits, 1e-5);
    twin_expect_equal(t, "ids", args.route.ids);
    twin_expect_close(t, "shares", args.route.shares, 1e-5);
    twin_expect_close(t, "out", args.shared.out, TWO_ROUNDINGS);
}

#define MOE_CASE(name, size, role, ...)                                                                      \
    TWIN_CASE(moe_##name, size)                                                                              \
    {                                                                                                        \
        check_moe(t, role, (block_shape){FP8, __VA_ARGS__});                                                 \
    }

MOE_CASE(shortest_rows, TWIN_SMALL, TWIN_GENERATING, 640, 128, 37, 11)
MOE_CASE(two_rows_in_a_span, TWIN_SMALL, TWIN_GENERATING, 1152, 256, 4, 2)
MOE_CASE(long_rows, TWIN_SMALL, TWIN_PROMPT, 384, 1024, 3, 1)
MOE_CASE(padding_row, TWIN_SMALL, TWIN_PADDING, 128, 128, 5, 2)
MOE_CASE(flash, TWIN_REAL, TWIN_GENERATING, 4096, 2048, 16, 8)
MOE_CASE(flash_quarter, TWIN_LARGE, TWIN_GENERATING, 4096, 512, 40, 8)
MOE_CASE(dsa_eighth, TWIN_LARGE, TWIN_GENERATING, 6144, 256, 288, 8)
MOE_CASE(dsa, TWIN_LARGE, TWIN_GENERATING, 6144, 2048, 9, 8)
