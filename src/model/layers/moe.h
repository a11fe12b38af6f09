/* The weights and buffers of a mixture of experts. Its shared expert is the layer's `mlp`. */
#pragma once

#include "ops/ops.h"

typedef struct {
    expert_matrices gate, up, down;
} expert_set;

typedef struct {
    matrix router;            /* [n_experts, hidden] */
    const float *router_bias; /* [n_experts] */
    /* This rank's routed experts. After loading, the first ones are resident on the device. The others are
     * offloaded: they and their pointer tables fill one range of host memory. */
    expert_set resident, offloaded;
    const uint8_t *offloaded_start;
    size_t offloaded_bytes;
} moe_weights;

/* For expert parallelism over several replicas. Shapes are per token, with room for every replica's tokens.
 */
typedef struct {
    void *x, *out;                           /* [hidden]: the routed experts' input and output */
    int32_t *ids, *sent_ids;                 /* [top_k] */
    float *topk_weights, *sent_topk_weights; /* [top_k] */
    int32_t *places;                         /* [1], as in ep_dispatch_args */
    int32_t *counts; /* [2, dp_size] in all: the tokens sent to each rank, and received */
} expert_exchange_buffers;

/* Shapes are per token. */
typedef struct {
    float *logits;       /* [n_experts] */
    int32_t *ids;        /* [top_k] */
    float *topk_weights; /* [top_k] */
    /* With data-parallel MoE, the remaining buffers hold the tokens of all replicas. */
    int32_t *resident_ids, *offloaded_ids; /* [top_k] */
    expert_exchange_buffers exchange;
} router_buffers;
