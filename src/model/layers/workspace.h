/* The buffers that hold a forward pass's activations. Shapes are per token, and each buffer has room for
 * max_tokens unless it says otherwise. A `void *` buffer holds the activation type. */
#pragma once

#include "model/weights.h"
#include "ops/bump_allocator.h"

/* Hands out buffers of n_tokens rows from one allocation. With null memory it only counts their bytes. */
typedef struct {
    bump_allocator memory;
    dtype type;
    int64_t n_tokens;
    int64_t first_token; /* the row to which the results point */
} token_allocator;

void *token_alloc(token_allocator *allocator, int64_t width);
float *token_alloc_floats(token_allocator *allocator, int64_t width);
int32_t *token_alloc_ints(token_allocator *allocator, int64_t width);

/* These have room for max_logit_tokens. */
typedef struct {
    void *x;                /* [hidden] */
    float *logits;          /* [vocab_size] */
    float *own_logits;      /* this rank's slice of the logits, if the LM head is split */
    float *received_logits; /* each rank's slices in turn, of only the tokens that this rank samples */
} lm_head_buffers;

typedef struct {
    /* These pass from block to block. */
    void *streams;       /* [n_streams, hidden]: the residual */
    float *mix;          /* mHC's mixing weights, as in residual_view */
    void *x, *output;    /* [hidden]: a block's input and its result */
    int32_t *selected;   /* [max_selected]: the last indexer's top-k positions */
    int32_t *n_selected; /* [1] */
    int32_t max_selected;
    void *hidden; /* [the drafter's hidden_width]: the hidden states that it reads; null without one */
    /* What this rank samples for the others. A drafter's buffers are in use meanwhile, so it overlaps none.
     */
    sample_result *own_results;

    /* Only one block runs at a time, so these overlap in memory. */
    kda_buffers kda;
    mla_buffers mla;
    gqa_buffers gqa;
    router_buffers router;
    lm_head_buffers lm_head;
    void *joined; /* [2 hidden]: the input of the MTP layer's eh_proj */
    dflash_buffers dflash;

    int32_t max_logit_tokens;
    size_t n_bytes;
} workspace;

/* Lays the buffers out in `memory`. With null memory they are null, and n_bytes says how much they need. */
workspace workspace_lay_out(void *memory, const model_config *config, dtype type, int32_t max_tokens,
                            int32_t max_logit_tokens);

/* The same layout for a part of a batch that starts at a later token. It serves the buffers that pass from
 * block to block, and those that a feed-forward block or a mixer's begin() and end() use. */
workspace workspace_from_token(void *memory, const model_config *config, dtype type, int32_t max_tokens,
                               int32_t max_logit_tokens, int32_t first_token);

/* Recurrent state cannot be rolled back, so a verify step does not update it. Each layer saves its inputs
 * here instead, and the commit replays those of the accepted tokens. */
typedef struct {
    struct {
        kda_inputs kda;
        indexer_inputs indexer;
    } layers[MAX_LAYERS];
    size_t n_bytes;
} verify_log;

/* Lays the log out as workspace_lay_out() does the workspace. */
void verify_log_lay_out(verify_log *log, void *memory, const model_config *config, dtype type,
                        int32_t max_tokens);
