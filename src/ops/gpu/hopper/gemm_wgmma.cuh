/* Tiled matrix products for many rows: dense, by head, gated, and by expert. */
#pragma once

#include "ops/gpu/hopper/matrix_rules.cuh"

constexpr int GEMM_TILE_ROWS = 128;
constexpr int STEP_BYTES = 128; /* of every row, at a time */

/* The rows that one block, or a pair that shares its weights, should take of a matrix that meets about
 * n_rows. A pair pays unless its second block would often have none. */
inline int gemm_team_rows(int n_rows)
{
    const int PAIRS_FROM_ROWS = 160;
    bool fills_pairs = CEIL_DIV(n_rows, GEMM_TILE_ROWS) % 2 == 0 || n_rows > 8 * GEMM_TILE_ROWS;
    return n_rows >= PAIRS_FROM_ROWS && fills_pairs ? 2 * GEMM_TILE_ROWS : GEMM_TILE_ROWS;
}

/* Rows in the format of the weights that they will meet. */
struct gemm_input {
    void *data;
    int64_t stride; /* in values */
    float *scales;  /* FP8 only: [ceil(width / FP8_BLOCK), n_rows] */
    /* For weights that are decoded: each DEALT_VALUES have the first pair of each of their four runs, then
     * the second, and so on. */
    bool is_dealt;
};

constexpr int DEALT_VALUES = 4 * RUN_VALUES, DECODING_TILE_ROWS = 256;

/* Those that the tensor cores cannot read as they are. */
inline bool needs_decoding(const matrix &weight)
{
    return weight.format != FORMAT_BF16 && weight.format != FORMAT_FP8_BLOCK;
}

struct gemm_part {
    gemm_input x;
    expert_matrices weight, up; /* no tables for a dense product; `up` only for a gated one */
    int n_groups, x_group_stride;
    void *out;
    int64_t out_stride;
    bool out_is_f32;
    bool has_whole_vectors; /* set by run_gemm() */
    float *out_scales;      /* set to have a gated FP8 product write a gemm_input for FP8 weights */
};

/* All parts have one format. */
struct gemm {
    int n_rows, n_parts;
    bool is_gated;
    float limit;
    int n_experts; /* 0 for a dense product */
    expert_groups groups;
    gemm_part parts[MAX_PROJECTIONS];
};

HOST_DEVICE int tile_columns(const gemm &product, int half)
{
    return product.is_gated ? half : 2 * half;
}

HOST_DEVICE int group_columns(const gemm_part &part)
{
    return part.weight.arena.n_out / part.n_groups;
}

HOST_DEVICE int count_steps(const gemm_part &part)
{
    return CEIL_DIV((int)matrix_row_bytes(part.weight.arena), STEP_BYTES);
}

inline int team_rows(const gemm &product)
{
    return product.n_experts ? product.groups.tile_places : gemm_team_rows(product.n_rows);
}

/* In the first n_parts. */
int count_column_tiles(const gemm &product, int n_parts, int half);
int count_tiles(const gemm &product, int half);

constexpr int WIDE_HALF = 128, MIDDLE_HALF = 64, NARROW_HALF = 32;
constexpr int UNEVEN_HALF = 96; /* only for plain BF16, since it does not divide a block of scales */

/* How a product is dealt to blocks. */
struct gemm_shape {
    int half;     /* of a tile's weight rows */
    int n_splits; /* of the inputs, each with blocks of its own */

    /* Two splits make a cluster, which adds them up itself if it has the room. Others take a second launch.
     */
    bool joins_splits() const
    {
        return n_splits == 2 && half <= MIDDLE_HALF;
    }
};

/* The shape that should finish first, of those that the rows' role allows. Splits that are not joined need
 * memory for partial sums. Without it, a dense product takes one tile of generated rows at most. */
gemm_shape choose_gemm_shape(const gemm &product, bool has_partials, const op_context *context);

/* With splits that are not joined, each part's `out` must be F32 and hold one run of n_out columns for each.
 * `out_scales` needs wide tiles, which span a whole scale block of gated outputs. */
void run_gemm(const gemm &product, gemm_shape shape, const op_context *context);

/* A plain dense product, split if that pays. `partials` holds gemm_partials_count() values. */
void run_dense_gemm(const gemm &product, float *partials, const op_context *context);
size_t gemm_partials_count(int n_rows, const op_context *context);

/* Of one part, without groups, whose weights need decoding. */
void run_decoding_gemm(const gemm &product, const op_context *context);

gemm_input carve_gemm_input(scratch_carver &scratch, const matrix &weight, size_t n_rows);

/* Copies rows of x into `to`, rounding to FP8 if it has scales. With `places`, row r goes to each of
 * places[r * n_copies ...]; `to` has n_rows * n_copies rows. */
void stage_gemm_input(const gemm_input &to, const void *x, int64_t x_stride, int n_rows, int width,
                      const int32_t *places, int n_copies, const op_context *context);

constexpr float FP8_LARGEST = 448.0F;

/* What a block of activations is divided by. Never zero. */
DEVICE float fp8_scale(float largest_magnitude)
{
    return fmaxf(largest_magnitude, 1e-10F) / FP8_LARGEST;
}

DEVICE uint16_t pack_fp8(float low, float high)
{
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
