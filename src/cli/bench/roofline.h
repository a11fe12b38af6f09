/* The work that a workload cannot do without, counted from the weights' shapes and formats.
 * Where glim holds a tensor wider than the official checkpoint does, the checkpoint's size counts. */
#pragma once

#include "model/weights.h"

/* Decode has only bytes, and prefill only FLOPs. */
typedef struct {
    double bytes, missed_bytes; /* the second are in host memory */
    double bf16_flops, fp8_flops;
} floor_work;

/* One step of n_streams at a context of n_tokens, whose routing uses n_distinct experts a layer:
 * each weight once, KDA state read and written, all index keys, and the selected latent rows.
 * In a model that drafts, each draft adds the MTP layer, with one token's experts, and the head. */
floor_work floor_of_decode(const model_config *config, const model_weights *weights, dtype activations,
                           int32_t n_streams, int32_t n_tokens, double n_distinct);

/* One prompt: its matrices, each in its own format, and attention over the selected rows. With expert
 * parallelism, the rank's experts also serve one such prompt of every other replica. */
floor_work floor_of_prefill(const model_config *config, const model_weights *weights, int32_t n_tokens);

/* The same for n_tokens that follow n_cached, except that a tensor-parallel rank's work is the whole model's
 * divided by the number of ranks. Whatever the ranks repeat therefore lowers a benchmark's share. */
floor_work floor_of_chunk(const model_config *config, const model_weights *weights, int32_t n_cached,
                          int32_t n_tokens);

/* The bytes of so many routed experts in each of the model's own layers. */
double floor_of_routed(const model_config *config, const model_weights *weights, double n_experts);
