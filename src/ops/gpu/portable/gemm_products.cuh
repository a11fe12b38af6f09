/* `linear`, `mlp` and `experts` as launches of any GEMM that takes a `product`. Gate and up are launches of
 * their own, so that each may have its own format. */
#pragma once

#include "ops/gpu/portable/gemm.cuh"

using gemm_launcher = void (*)(product p, const op_context *context);

/* Makes `p` a single projection between whole rows. Dense weights have no table. */
void set_projection(product &p, const expert_matrices &weights, const void *x, void *out);

void run_linear_with(gemm_launcher multiply, const linear_args &args, const op_context *context);

size_t mlp_products_scratch_bytes(const void *untyped, const op_context *context);
void run_mlp_with(gemm_launcher multiply, const mlp_args &args, const op_context *context);

struct expert_scratch {
    expert_groups groups;
    bf16 *inner; /* [place, gate.n_out] */
};

/* Each expert's tokens are cut into tiles of tile_tokens. Smaller tiles need more scratch memory. */
expert_scratch carve_expert_scratch(scratch_carver &scratch, const experts_args &args, int tile_tokens);
size_t experts_products_scratch_bytes(const experts_args &args, int tile_tokens);
void run_experts_with(gemm_launcher multiply, const experts_args &args, int tile_tokens,
                      const op_context *context);
