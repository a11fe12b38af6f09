/* The blocks that layers are made of. Each reads the workspace's `x` and leaves its result in `output`. */
#pragma once

#include "model/forward.h"
#include "model/workspace.h"

/* One batch on its way through the layers. */
typedef struct {
    const model_config *config;
    const float *rope_frequencies;
    const workspace *buffers;
    dispatcher *ops;
    host_experts *host_experts; /* null if all are resident */
    const rank_links *links;
    batch_view batch;
    int32_t n_exchanged_rows, max_rows;
    state_memory state;
    recurrence_pause pause;
    bool is_trial; /* no slot changes */
} forward_pass;

void run_kda(const forward_pass *pass, int32_t layer, const kda_weights *w);

/* With a null indexer it attends to the positions that the latest indexer selected. */
void run_sparse_mla(const forward_pass *pass, int32_t layer, const mla_weights *w,
                    const indexer_weights *indexer);

/* The same in two halves: caching every row, and attending from rows that are cached. */
void cache_sparse_mla(const forward_pass *pass, int32_t layer, const layer_weights *w);
void attend_sparse_mla(const forward_pass *pass, int32_t layer, const layer_weights *w);

/* Advances a layer's part of the slots by the batch, from the inputs that a trial left in the buffers. */
void replay_mixer(const forward_pass *pass, int32_t layer, const layer_weights *w);

void run_gqa(const forward_pass *pass, int32_t layer, const gqa_weights *w);

void run_mlp(const forward_pass *pass, const mlp_weights *w);
/* In routed.c. */
void run_experts(const forward_pass *pass, int32_t layer, const moe_weights *w, const mlp_weights *shared);

/* out = x . weight^T, between dense rows. */
projection dense(matrix weight, const void *x, void *out);
projection dense_to_f32(matrix weight, const void *x, float *out);
