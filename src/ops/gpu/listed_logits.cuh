/* The last stage of `select` with has_logits, in both tiers: it copies the listed keys' logits out of the
 * workspace. */
#pragma once

#include "ops/gpu/math.cuh"

/* The logits kernels skip a token that has no more keys than this. With has_logits, they must also score
 * tokens that select every key. */
inline int32_t max_unscored_keys(const select_args &args)
{
    return args.has_logits ? 1 : args.top_k / args.pool;
}

/* A block takes one token. `Pass` is a tier's select_pass. */
template <typename Pass>
__global__ void __launch_bounds__(256) copy_listed_logits(Pass pass)
{
    pdl_launch_dependents();
    pdl_wait();
    const select_args &args = pass.args;
    int64_t row = pass.first_row + blockIdx.x;
    int64_t first = row * args.max_selected;
    bool is_scored = count_visible_keys(args.batch.token_info[row], 1) > 1;
    for (int i = (int)threadIdx.x; i < args.counts[row]; i += (int)blockDim.x)
        args.logits[first + i] = is_scored ? pass.logit((int)blockIdx.x, args.positions[first + i]) : 0.0F;
}

/* It follows the pass's list_best(). */
template <typename Pass>
void report_logits(const Pass &pass, const op_context *context)
{
    if (pass.args.has_logits)
        launch(copy_listed_logits<Pass>, {dim3(pass.n_tokens), 256}, pass, context);
}
