/* The GEMMs of quantised experts that have few tokens each. See quant_rows.cu. */
#pragma once

#include "ops/gpu/hopper/gemm_support.cuh"

/* An expert is read once for each tile of so many tokens. */
constexpr int ROWS_TILE_TOKENS = 8;

/* One half of the experts' feed-forward blocks. x and out are BF16, and their rows have no padding. The gated
 * GEMM reads a row for each token, and all other buffers have a row for each place. */
struct rows_gemm {
    expert_matrices weight, up; /* Only a gated GEMM has `up`. */
    bool is_gated;              /* It is the operation's first GEMM, and writes SwiGLU's results. */
    float limit;
    const void *x;
    void *out;

    int n_tokens, top_k, n_experts;
    expert_groups groups;
    /* If this is set, no kernel has filled `groups`. Each block then groups the pairs for itself, and the
     * down projection writes their places. That takes up to ROWS_TILE_TOKENS tokens and LANES pairs. */
    const int32_t *ids;
};

const char *unsupported_rows(const matrix &weight, const op_context *context);
void run_quant_rows(const rows_gemm &gemm, const op_context *context);
