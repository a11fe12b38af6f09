/* Large-M GEMMs on wgmma: dense, batched by head, gated, and grouped by expert. */
#pragma once

#include "ops/gpu/hopper/gemm_support.cuh"

constexpr int GEMM_TILE_ROWS = 128;
constexpr int STEP_BYTES = 128; /* of every row in one step */

/* How many tokens one block, or a cluster of two that shares its weights, should take of a matrix that meets
 * about n_tokens. A cluster pays unless its second block would often have none. */
inline int gemm_cluster_rows(int n_tokens)
{
    const int PAIRS_FROM_ROWS = 160;
    bool fills_pairs = CEIL_DIV(n_tokens, GEMM_TILE_ROWS) % 2 == 0 || n_tokens > 8 * GEMM_TILE_ROWS;
    return n_tokens >= PAIRS_FROM_ROWS && fills_pairs ? 2 * GEMM_TILE_ROWS : GEMM_TILE_ROWS;
}

/* Activations in the form that their weights' GEMM reads. */
struct gemm_input {
    void *data;
    int64_t stride; /* in values */
    float *scales;  /* FP8 only: [ceil(width / FP8_BLOCK), n_tokens] */
};

struct gemm_part {
    gemm_input x;
    expert_matrices weight, up; /* A dense GEMM has no tables, and only a gated one has `up`. */
    int n_groups, x_group_stride;
    void *out;
    int64_t out_stride;
    bool out_is_f32;
    bool has_whole_vectors; /* set by run_gemm() */
    float *out_scales;      /* If set, a gated FP8 GEMM writes its results as a gemm_input for FP8 weights. */
};

/* All parts have one format. */
struct gemm {
    int n_tokens, n_parts;
    bool is_gated;
    float limit;
    int n_experts; /* 0 for a dense GEMM */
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

inline int cluster_tile_rows(const gemm &product)
{
    return product.n_experts ? product.groups.tile_places : gemm_cluster_rows(product.n_tokens);
}

/* Counts the tiles of the first n_parts parts. */
int count_column_tiles(const gemm &product, int n_parts, int half);
int count_tiles(const gemm &product, int half);

constexpr int WIDE_HALF = 128, MIDDLE_HALF = 64, NARROW_HALF = 32;
constexpr int UNEVEN_HALF = 96; /* only for plain BF16, since it does not divide a block of scales */

/* How a GEMM is divided among blocks. */
struct gemm_shape {
    int half;     /* half the rows of weights in a tile */
    int n_splits; /* Split-K: each split of the inputs has blocks of its own. */

    /* Two splits run as a cluster, which adds them up in shared memory if there is room. Other splits are
     * added by a second launch. */
    bool joins_splits() const
    {
        return n_splits == 2 && half <= MIDDLE_HALF;
    }
};

/* The shape that should finish first, of those that the tokens' role allows. Splits that a cluster does not
 * add up need memory for partial sums. Without that memory, a dense GEMM in deterministic decode may have at
 * most one tile of tokens. */
gemm_shape choose_gemm_shape(const gemm &product, bool has_partials, const op_context *context);

/* With splits that are not joined, each part's `out` must be F32 and hold one run of n_out columns for each.
 * `out_scales` needs wide tiles, which span a whole scale block of gated outputs. */
void run_gemm(const gemm &product, gemm_shape shape, const op_context *context);

/* A dense GEMM that is not gated, with split-K if that pays. `partials` holds gemm_partials_count() values.
 */
void run_dense_gemm(const gemm &product, float *partials, const op_context *context);
size_t gemm_partials_count(int n_tokens, const op_context *context);

gemm_input carve_gemm_input(scratch_carver &scratch, const matrix &weight, size_t n_tokens);

/* Copies rows of x into `to`, rounding to FP8 if it has scales. With `places`, row r goes to each of
 * places[r * n_copies ...]; `to` has n_tokens * n_copies rows. */
void stage_gemm_input(const gemm_input &to, const void *x, int64_t x_stride, int n_tokens, int width,
                      const int32_t *places, int n_copies, const op_context *context);

constexpr float FP8_LARGEST = 448.0F;

/* The scale by which a block of activations is divided before rounding to FP8. It is never zero. */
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
