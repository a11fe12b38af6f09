/* Runs a set of routed experts, wherever they are stored. */
#pragma once

#include "model/weights.h"

/* The size of one token's hidden state. */
static inline int64_t hidden_state_bytes(const model_config *config, const dispatcher *ops)
{
    return (int64_t)config->checkpoint.hidden_size * dtype_bytes(dispatcher_activations(ops));
}

/* The caller still has to set the inputs, the routing and the output. */
static inline experts_args routed_experts_args(const model_config *config, const expert_set *set,
                                               int32_t n_experts, int32_t n_tokens)
{
    return (experts_args){.n_tokens = n_tokens,
                          .n_experts = n_experts,
                          .top_k = config->checkpoint.moe.top_k,
                          .gate = set->gate,
                          .up = set->up,
                          .down = set->down,
                          .limit = config->checkpoint.swiglu_limit};
}

/* Tokens gathered from several replicas are processed about max_tokens at a time, which bounds the kernels'
 * scratch memory. Each chunk is a multiple of dp_size, because those are the sizes that were planned. */
static inline void routed_experts_run(dispatcher *ops, const model_config *config, experts_args all,
                                      int32_t max_tokens)
{
    int32_t max_chunk = ROUND_UP(max_tokens, config->parallel.dp_size);
    int64_t token_bytes = hidden_state_bytes(config, ops);
    for (int64_t first = 0; first < all.n_tokens && all.n_experts > 0; first += max_chunk) {
        experts_args chunk = all;
        chunk.n_tokens = (int32_t)MIN(max_chunk, all.n_tokens - first);
        if (all.x) {
            chunk.x = (const uint8_t *)all.x + first * token_bytes;
            chunk.out = (uint8_t *)all.out + first * token_bytes;
            chunk.ids += first * all.top_k;
            chunk.topk_weights += first * all.top_k;
        }
        op_experts(ops, &chunk);
    }
}
