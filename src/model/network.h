/* What the forward pass and the draft layer share. */
#pragma once

#include "model/blocks.h"

struct network {
    const model_config *config;
    const model_weights *weights;
    dispatcher *ops;
    rank_links links;
    int32_t max_rows, max_logit_rows;
    void *memory, *log_memory;
    host_experts *host_experts;
    workspace buffers;
    round_log log;
};

forward_pass pass_of(const network *net, const forward_input *input);
/* With the latest block's output pending. */
residual_view residual_of(const network *net, int32_t n_streams);

/* Adds the pending output to the residual streams, and draws the next block's input from them. If the output
 * `is_partial`, it is first summed over the rank's group. */
void run_residual(const forward_pass *pass, residual_view residual, const mix_weights *w, bool is_partial);
/* For an output that no run_residual() follows. */
void sum_output(const forward_pass *pass, bool is_partial);
/* Whether those blocks of a layer leave each rank with a part of the sum. */
bool mixer_is_partial(const model_config *config, int32_t layer);
bool feed_forward_is_partial(const model_config *config, int32_t layer);
void embed_tokens(const network *net, const forward_input *input, void *streams, int32_t n_streams);
/* The normalised mean of some rows' streams. */
void read_out(const network *net, residual_view residual, const float *norm, const int32_t *rows,
              int32_t n_rows, void *x);
const float *apply_head(const network *net, const void *x, int32_t n_rows);
