/* The GEMV for quantised weights. See quant_gemv.cu. */
#pragma once

#include "ops/gpu/hopper/gemm_support.cuh"
#include "weights/quantised.h"

constexpr int MAX_PACKED_ROWS = 4;

/* Only Q8_0 leaves enough time for the dot products of four tokens. */
inline int max_packed_tokens(weight_format format)
{
    return format_family(format) == FORMAT_Q8_0 ? MAX_PACKED_ROWS : 2;
}

enum packed_kind {
    PACKED_PLAIN,
    PACKED_GATED,
    PACKED_EXPERT_GATED, /* each of n_tokens * top_k pairs gets a row of `out` */
    PACKED_EXPERT_DOWN,  /* each has a row of x; `out` is added to */
};

/* How a block works through its outputs. In each turn a team of warps takes four rows of weights. */
struct packed_plan {
    int row_warps, n_teams;
    int n_pieces, turn_outputs; /* a stage holds that many rows of each of so many matrices */
    int n_stages;               /* 0 if nothing fits */
    int block_outputs;
};

struct packed_part {
    projection of;
    row_layout layout;
    packed_plan plan;
    int end_block;
};

/* The quantised parts are of one family. */
struct packed_product {
    packed_kind kind;
    weight_format family;
    int n_tokens, n_parts;
    matrix up;
    float limit;
    bool releases_early; /* allowed when it is not its operation's only kernel */

    const expert_pointers *experts[2]; /* of parts[0], and of `up` */
    const int32_t *ids;
    const float *topk_weights;
    int top_k;
    bool is_in_host_memory;
    const expert_pointers *down; /* null, or matrices to bring into L2 meanwhile */
    int down_bytes, down_share_bytes;
    packed_part parts[MAX_PROJECTIONS];
};

/* Why a matrix cannot be a part of that kind, beside any others. */
const char *unsupported_packed(const matrix &weight, packed_kind kind, int top_k);
/* It sets down_share_bytes, and each part's members after `of`. */
void run_packed(packed_product p, const op_context *context);
