/* GEMMs of quantised weights in which each matrix meets at most 8 tokens. See quant_small_m.cu. */
#pragma once

#include "ops/gpu/hopper/gemm_support.cuh"
#include "ops/gpu/hopper/quant_activations.cuh"
#include "ops/gpu/hopper/quant_operand.cuh"

constexpr int MAX_SMALL_M_TOKENS = 8;

struct small_m_part {
    projection of;
    f16_rows converted;             /* of.x with its octets interleaved, for quantised weights */
    const expert_pointers *experts; /* null for a dense matrix */
    int n_tiles, end_block;         /* run_quant_small_m() sets these */
};

/* All parts have one input width, and the quantised ones have one format. Beside them, a dense GEMM may have
 * parts in BF16, F16 or F32, which read of.x as it is. */
struct small_m_gemm {
    int n_tokens, n_parts;
    bool releases_early; /* This is allowed when it is not its operation's only kernel. */

    /* A gated GEMM has one part, the gate. It writes SwiGLU's results as inner_rows describes. */
    bool is_gated;
    expert_matrices up;
    float limit;

    /* For experts. The gated GEMM reads a row for each token, and all other buffers have a row for each
     * place. */
    expert_groups groups;

    /* run_quant_small_m() sets these. */
    ring_plan ring;
    table_plan table;
    float inverse_gain;  /* of the operands */
    uint32_t warp_share; /* 2^32 divided by the number of warps, and rounded up */

    small_m_part parts[MAX_PROJECTIONS];
};

void run_quant_small_m(small_m_gemm gemm, const op_context *context);
