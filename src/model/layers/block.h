/* A decoder layer is two blocks, a mixer (attention) and a feed-forward network, each behind a residual
 * connection. Every kind of block has one file in this folder, with its tensors, buffers, state and forward
 * pass. A block reads the workspace's `x` and leaves its result in `output`. */
#pragma once

#include "model/layers/projection.h"
#include "model/layers/workspace.h"
#include "model/loader/tensors.h"
#include "model/model.h"

/* Everything that a block needs in order to process one batch. */
typedef struct {
    const model_config *config;
    const float *rope_frequencies;
    const workspace *buffers;
    dispatcher *ops;
    host_experts *host_experts; /* null if all experts are on the device */
    const rank_comms *comms;
    batch_view batch;
    int32_t n_dp_tokens, max_tokens;
    bool is_dp_prefill;   /* as in forward_input */
    bool splits_residual; /* each tensor-parallel rank keeps the residual of only its own tokens up to date */
    state_memory state;
    mid_chunk_snapshot snapshot;
    prefill_contexts contexts;
    int32_t n_padding_tokens; /* as in forward_input */
    /* Mixers with state in the slots take the batch in two parts, either of which may be empty. The leading
     * tokens are being verified: they leave the state alone, and their inputs are saved in the log, from
     * which the commit reads them back. The remaining tokens update the state. */
    batch_view verified, updating;
    const verify_log *log; /* null except in a verify step and its commit */
} forward_pass;

typedef struct {
    /* Appends the block's tensors in one layer. */
    void (*list_tensors)(tensor_scope scope);
    /* Allocates its buffers in the workspace; null if it has none. */
    void (*lay_out)(workspace *w, token_allocator *memory, const model_config *config);
    /* Whether each tensor-parallel rank computes a partial sum of the output, which needs an all-reduce. */
    bool (*is_partial)(const model_config *config);
    /* Feed-forward blocks only. */
    void (*forward)(const forward_pass *pass, int32_t layer, const layer_weights *w);

    /* A mixer's forward pass has four parts. run_sequences() has everything that depends on the sequences,
     * and runs only in the layers for which reads_sequences() is true, or in all if that is null. Piecewise
     * graphs capture the others, which may read of the batch only what model_run_piece() passes on. attend()
     * may be null. begin() and end(), like a feed-forward block, take each token alone and use no collective,
     * so they can run on half of a batch. */
    void (*begin)(const forward_pass *pass, int32_t layer, const layer_weights *w);
    void (*run_sequences)(const forward_pass *pass, int32_t layer, const layer_weights *w);
    void (*attend)(const forward_pass *pass, int32_t layer, const layer_weights *w);
    void (*end)(const forward_pass *pass, int32_t layer, const layer_weights *w);
    bool (*reads_sequences)(const model_config *config, int32_t layer);

    /* Mixers only: describes what the layer keeps in the KV cache and in a sequence's slot. */
    void (*describe_state)(layer_shape *shape, const model_config *config, int32_t layer);
    /* Only for mixers that keep state in a slot, and otherwise null. The first allocates the layer's part of
     * the verify log, and the second advances the state by the accepted tokens. */
    void (*lay_out_log)(verify_log *log, token_allocator *memory, const model_config *config, int32_t layer);
    void (*commit)(const forward_pass *pass, int32_t layer, const layer_weights *w);
} layer_block;

extern const layer_block KDA_BLOCK, MLA_BLOCK, GQA_BLOCK, MLP_BLOCK, MOE_BLOCK;
/* Indexed by mixer_kind and by feed_forward_kind. */
extern const layer_block *const MIXERS[N_MIXERS], *const FEED_FORWARDS[N_FEED_FORWARDS];

static inline const layer_block *block_mixer(const model_config *config, int32_t layer)
{
    return MIXERS[config_layer(config, layer).mixer];
}

static inline const layer_block *block_feed_forward(const model_config *config, int32_t layer)
{
    return FEED_FORWARDS[config_layer(config, layer).feed_forward];
}

/* The MTP layer runs MLA in parts (see drafters/mtp.c). mla_store() only fills the KV cache, and
 * mla_attend_stored() attends from tokens that are already in it. mla_forward() does both, and so does
 * mla_reuse_selection(), which skips the indexer. */
void mla_forward(const forward_pass *pass, int32_t layer, const layer_weights *w);
void mla_store(const forward_pass *pass, int32_t layer, const layer_weights *w);
void mla_attend_stored(const forward_pass *pass, int32_t layer, const layer_weights *w);
void mla_reuse_selection(const forward_pass *pass, int32_t layer, const layer_weights *w);

/* A draft model runs GQA's projections of `x` alone (see drafters/dflash.c). The second fills gqa_buffers. */
void gqa_project_kv(const forward_pass *pass, const gqa_weights *w, void *kv);
void gqa_project_qkv(const forward_pass *pass, const gqa_weights *w);

/* ---- Helpers for blocks ---- */

/* Runs one projection on all of the batch's tokens. */
void block_project(const forward_pass *pass, projection only);
/* The address of a later column in the first row of an activation buffer. It is null while planning. */
void *block_column(const forward_pass *pass, void *rows, int64_t column);
/* The address of a later row of any buffer. It is null while planning. */
static inline void *block_row(const void *rows, int64_t row, int64_t row_bytes)
{
    return rows ? (uint8_t *)rows + row * row_bytes : NULL;
}

/* Sets every byte of some rows. */
void block_fill_rows(const forward_pass *pass, void *tensor, token_range rows, int64_t row_bytes,
                     uint8_t value);

/* The size of so many activations. */
static inline int32_t block_bytes(const forward_pass *pass, int32_t n_values)
{
    return n_values * dtype_bytes(dispatcher_activations(pass->ops));
}

/* Whether a mixer keeps its inputs in the log itself. The log has no room for prefill chunks, so a step that
 * has some uses the workspace, and copies the verified tokens' inputs with block_save_to_log(). */
static inline bool block_works_in_log(const forward_pass *pass)
{
    return pass->log && (pass->verified.n_tokens == 0 || pass->updating.n_tokens == 0);
}

static inline void block_save_to_log(const forward_pass *pass, void *log, const void *inputs,
                                     int64_t token_bytes)
{
    device_copy(dispatcher_device(pass->ops), log, inputs, (size_t)(pass->verified.n_tokens * token_bytes));
}

rope_view block_rope(const forward_pass *pass, bool interleaved);
rank_group block_tp_group(const model_config *config, const rank_comms *comms);
