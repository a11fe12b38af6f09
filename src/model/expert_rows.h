/* Running a set of routed experts on some rows. */
#pragma once

#include "model/weights.h"

static inline int64_t hidden_row_bytes(const model_config *config, const dispatcher *ops)
{
    return (int64_t)config->hidden_size * dtype_bytes(dispatcher_activations(ops));
}

/* All but the rows' own pointers. */
static inline experts_args experts_of(const model_config *config, const expert_set *set, int32_t n_experts,
                                      int32_t n_rows)
{
    return (experts_args){n_rows,
                          n_experts,
                          config->moe.top_k,
                          .gate = set->gate,
                          .up = set->up,
                          .down = set->down,
                          .limit = config->swiglu_limit};
}

/* The rows of all groups go about max_rows at a time, which bounds the scratch. Each count is a multiple of
 * the groups, as those that were planned are. */
static inline void queue_experts(dispatcher *ops, const model_config *config, experts_args all,
                                 int32_t max_rows)
{
    int32_t most = ROUND_UP(max_rows, config->rank.n_groups);
    int64_t row_bytes = hidden_row_bytes(config, ops);
    for (int64_t first = 0; first < all.n_rows && all.n_experts > 0; first += most) {
        experts_args some = all;
        some.n_rows = (int32_t)MIN(most, all.n_rows - first);
        if (all.x) {
            some.x = (const uint8_t *)all.x + first * row_bytes,
            some.out = (uint8_t *)all.out + first * row_bytes;
            some.ids += first * all.top_k, some.shares += first * all.top_k;
        }
        op_experts(ops, &some);
    }
}
