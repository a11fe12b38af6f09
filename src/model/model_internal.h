/* What model.c, forward.c, lm_head.c and the drafters share. */
#pragma once

#include "model/drafters/drafter.h"
#include "model/layers/residual.h"

struct language_model {
    const model_config *config;
    const model_weights *weights;
    dispatcher *ops;
    rank_comms comms;
    int32_t max_tokens, max_logit_tokens, max_verify_tokens;
    void *memory, *log_memory; /* on the device: what `buffers` and `log` point into */
    host_experts *host_experts;
    workspace buffers;
    verify_log log;
};

forward_pass model_begin_pass(const language_model *model, const forward_input *input);
/* The decoder's residual, with the last block's output still to be added. */
residual_view model_residual(const language_model *model);

/* Writes each token's embedding, or its image's, to all of its `n_streams` streams. */
void model_embed(const language_model *model, const forward_input *input, void *streams, int32_t n_streams);
/* Writes to `x` the normalised mean of the residual streams of the tokens that `rows` lists. */
void model_final_norm(const language_model *model, residual_view residual, const float *norm,
                      const int32_t *rows, int32_t n_tokens, void *x);
/* Returns the logits for `x`, all-gathered if the LM head is split. */
const float *model_lm_head(const language_model *model, const void *x, int32_t n_tokens);
/* The same for logits that only model_sample() will read, of which a rank may get just some rows. */
const float *model_lm_head_for_sampling(const language_model *model, const void *x, int32_t n_tokens);
