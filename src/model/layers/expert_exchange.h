/* Expert parallelism over several data-parallel replicas. The ranks that have the same tp_rank send each
 * other their tokens, run their own experts on what they receive, and send the results back.
 *
 * Decode and verify steps use an all-gather and a reduce-scatter of n_dp_tokens from every replica. Those
 * sizes are known before the step, so a CUDA graph can capture them.
 *
 * When any replica prefills, an all-to-all sends each token only to the ranks that hold its experts. NCCL
 * needs the counts on the host, so each MoE block then waits for its router. */
#pragma once

#include "model/layers/block.h"
#include "ops/communicator.h"

typedef struct {
    token_range sent[MAX_GROUP_RANKS], received[MAX_GROUP_RANKS]; /* in an all-to-all */
} expert_exchange;

/* `memory` counts the tokens of all replicas. */
void expert_exchange_lay_out(expert_exchange_buffers *b, token_allocator *memory, const model_config *config);

/* Points `routed`, which describes this replica's routed tokens, at those that this rank's experts must run.
 * Returns where the shared expert must then write its results for this replica's tokens. */
void *expert_exchange_begin(expert_exchange *exchange, const forward_pass *pass, experts_args *routed);
/* Leaves the sum of all experts for this replica's tokens in the workspace's `output`. */
void expert_exchange_end(const expert_exchange *exchange, const forward_pass *pass);
