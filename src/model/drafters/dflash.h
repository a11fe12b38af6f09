/* The weights and buffers that a draft model (DFlash, DFlash2 or DSpark) has beyond those of a dense decoder.
 */
#pragma once

#include "ops/ops.h"

/* DFlash2's convolutions before and after one block. */
typedef struct {
    const float *base; /* as in block_conv_args */
    matrix projection; /* makes the deltas from the block's normalised input */
} conv_weights;

typedef struct {
    matrix fc;                /* [hidden, n_taps * hidden] */
    const float *hidden_norm; /* [hidden] */
    /* The low-rank scores of a token after another: DFlash2's two codebooks, or DSpark's markov_w1 and
     * markov_w2. */
    matrix predecessors;      /* [target vocabulary, rank] */
    matrix successors;        /* [draft vocabulary, rank] */
    matrix hidden_projection; /* [rank, hidden]; DFlash2 only */
} dflash_weights;

/* Shapes are per token. Those that a variant does not use are empty. */
typedef struct {
    /* For the tokens of the target's batch. */
    void *context;    /* [hidden]: fc's output */
    void *context_kv; /* [2, n_kv_heads, head_dim] */

    /* For the positions of the blocks. */
    void *decoder;   /* the memory of the draft model's own workspace */
    void *convolved; /* [hidden] */
    void *deltas;    /* as in block_conv_args */

    /* For max_logit_tokens. */
    void *projected, *predecessors; /* [rank] */
    sample_result *candidates;      /* [1] */
    float *bias;                    /* [draft vocabulary] */
    float *logits;                  /* [target vocabulary] */
} dflash_buffers;
