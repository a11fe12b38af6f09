/* A drafter is the part of a model that guesses the next tokens for speculative decoding. It declares which
 * hidden states it reads and what state it keeps, and it proposes tokens. Each kind has one file in this
 * folder. Verifying the drafts and rolling back those that fail are the same for all kinds, and for the
 * drafts that prompt lookup finds on the host (engine/scheduler/prompt_lookup.h).
 *
 * A step runs model_forward(), samples, and then calls the drafter's commit() and propose(). Like the rest of
 * the model, they only queue operations. They run on the last pipeline stage. */
#pragma once

#include "model/layers/block.h"

typedef struct {
    /* ---- What it reads ---- */

    /* The width of the workspace's `hidden`, in which it keeps hidden states from one call to the next. */
    int32_t (*hidden_width)(const model_config *config);
    /* Null if it reads only the last layer's output. Otherwise the forward pass calls it for each layer, with
     * the residual that enters that layer, so that it can copy those that it wants to `hidden`. `residual`
     * starts at the first of `tokens`, which are those that this rank keeps up to date. */
    void (*save_hidden)(const forward_pass *pass, int32_t layer, residual_view residual, token_range tokens);

    /* ---- What it keeps ---- */

    /* Describes its layers' state, and returns how many they are, up to MAX_DRAFTER_LAYERS. They follow the
     * decoder's layers in the state layout. The state must be in pages, which is what makes prefix caching,
     * preemption and KV transfers work with it. */
    int32_t (*describe_state)(layer_shape *shapes, const model_config *config);
    bool caches_next_token; /* what it caches for a token depends on the next token too */
    /* Allocates its buffers in the workspace. They overlap those of the blocks and of the LM head. */
    void (*lay_out)(workspace *w, token_allocator *memory, const model_config *config);

    /* ---- What it does ---- */

    /* Fills its KV cache for the tokens of the last forward pass, whose output is still in model_residual().
     * Rejected drafts have become padding. The arguments are those of model_commit(). */
    void (*commit)(const language_model *model, const forward_input *input, const int32_t *all_rows);
    /* As model_draft(). It may write to its KV cache at the batch's positions, which a later commit
     * overwrites. */
    const float *(*propose)(const language_model *model, const forward_input *input, draft_origin from);
} drafter;

extern const drafter MTP_DRAFTER, DFLASH_DRAFTER;

/* Null if the model has none. */
const drafter *drafter_of(const model_config *config);
