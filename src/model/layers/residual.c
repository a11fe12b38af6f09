#include "model/layers/residual.h"

#include "model/layers/token_split.h"

void residual_list_tensors(tensor_scope scope)
{
    const checkpoint_config *c = &scope.config->checkpoint;
    int64_t hidden = c->hidden_size;
    int64_t n_streams = c->residual.n_streams;
    int64_t all = n_streams * hidden;
    int64_t mixes = n_streams * (2 + n_streams);
    /* clang-format off */
    const tensor_rule norm_rules[] = {
        {"input_layernorm.weight",          {hidden}, KEEP_FLOATS, IN_LAYER(before_mixer.norm),        REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"post_attention_layernorm.weight", {hidden}, KEEP_FLOATS, IN_LAYER(before_feed_forward.norm), REPLICATED, FP8_NEVER, DUMMY_NORM},
    };
    const tensor_rule mhc_rules[] = {
        {"hc_attn_fn",    {mixes, all}, KEEP_MIXING, IN_LAYER(before_mixer.projection),        REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"hc_attn_scale", {3},          KEEP_FLOATS, IN_LAYER(before_mixer.scale),             REPLICATED, FP8_NEVER, {0.4F, 0.2F}},
        {"hc_attn_base",  {mixes},      KEEP_FLOATS, IN_LAYER(before_mixer.base),              REPLICATED, FP8_NEVER, {0, 0.5F}},
        {"hc_ffn_fn",     {mixes, all}, KEEP_MIXING, IN_LAYER(before_feed_forward.projection), REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"hc_ffn_scale",  {3},          KEEP_FLOATS, IN_LAYER(before_feed_forward.scale),      REPLICATED, FP8_NEVER, {0.4F, 0.2F}},
        {"hc_ffn_base",   {mixes},      KEEP_FLOATS, IN_LAYER(before_feed_forward.base),       REPLICATED, FP8_NEVER, {0, 0.5F}},
    };
    /* clang-format on */
    tensors_add(scope, SPLIT_NONE, norm_rules, COUNT_OF(norm_rules));
    if (n_streams > 1 && scope.layer < c->n_layers)
        tensors_add(scope, SPLIT_NONE, mhc_rules, COUNT_OF(mhc_rules));
}

residual_view residual_of(const model_config *config, const workspace *buffers, int32_t n_streams)
{
    const checkpoint_config *c = &config->checkpoint;
    return (residual_view){
        .streams = buffers->streams,
        .mix = n_streams > 1 ? buffers->mix : NULL,
        .output = buffers->output,
        .n_streams = n_streams,
        .width = c->hidden_size,
        .sinkhorn_iters = c->residual.sinkhorn_iters,
        .mix_eps = c->residual.mix_eps,
    };
}

/* ---- With the tokens divided among the ranks ---- */

bool residual_is_worth_splitting(const model_config *config, int32_t n_tokens)
{
    return config->checkpoint.residual.n_streams > 1 && splits_tokens(config, n_tokens);
}

static int32_t mix_row_bytes(int32_t n_streams)
{
    return (n_streams + n_streams * n_streams) * (int32_t)sizeof(float);
}

/* The rows of a buffer that this rank contributes to an all-gather. The last ranks' may lie beyond the batch.
 */
static void *own_rows(const forward_pass *pass, const void *rows, int32_t row_bytes)
{
    int64_t n_rows = tokens_per_rank(pass->config, pass->batch.n_tokens);
    return block_row(rows, pass->config->parallel.tp_rank * n_rows, row_bytes);
}

void residual_all_gather(const forward_pass *pass, void *rows, int32_t row_bytes)
{
    op_gather(pass->ops, &(gather_args){.n_tokens = tokens_per_rank(pass->config, pass->batch.n_tokens),
                                        .n_parts = 1,
                                        .ranks = block_tp_group(pass->config, pass->comms),
                                        .parts = {{own_rows(pass, rows, row_bytes), rows, row_bytes}}});
}

token_range residual_own_tokens(const forward_pass *pass)
{
    int32_t n_tokens = pass->batch.n_tokens;
    return pass->splits_residual ? tokens_of_rank(pass->config, n_tokens, pass->config->parallel.tp_rank)
                                 : (token_range){.count = n_tokens};
}

residual_view residual_own_part(const forward_pass *pass, residual_view residual)
{
    int32_t first = residual_own_tokens(pass).first;
    int64_t row_bytes = block_bytes(pass, residual.width);
    residual.streams = block_row(residual.streams, first, residual.n_streams * row_bytes);
    residual.mix = block_row(residual.mix, first, mix_row_bytes(residual.n_streams));
    residual.output = block_row(residual.output, first, row_bytes);
    return residual;
}

/* A reduce-scatter and an all-gather move as much as one all-reduce, and between them a rank mixes only its
 * own tokens. */
static void mix_own_tokens(const forward_pass *pass, mix_args mix, bool is_partial)
{
    const model_config *config = pass->config;
    int32_t row_bytes = block_bytes(pass, mix.residual.width);
    if (is_partial)
        op_sum(pass->ops, &(sum_args){.n_tokens = tokens_per_rank(config, mix.n_tokens),
                                      .width = mix.residual.width,
                                      .ranks = block_tp_group(config, pass->comms),
                                      .x = pass->buffers->output,
                                      .own = own_rows(pass, pass->buffers->output, row_bytes)});
    mix.n_tokens = residual_own_tokens(pass).count;
    mix.x = own_rows(pass, mix.x, row_bytes);
    mix.residual = residual_own_part(pass, mix.residual);
    op_mix(pass->ops, &mix);
    residual_all_gather(pass, pass->buffers->x, row_bytes);
}

/* ---- Between blocks ---- */

void residual_all_reduce(const forward_pass *pass, bool is_partial)
{
    const checkpoint_config *c = &pass->config->checkpoint;
    if (pass->splits_residual) {
        residual_all_gather(pass, pass->buffers->streams,
                            block_bytes(pass, c->residual.n_streams * c->hidden_size));
        residual_all_gather(pass, pass->buffers->mix, mix_row_bytes(c->residual.n_streams));
    }
    if (is_partial)
        op_sum(pass->ops, &(sum_args){pass->batch.n_tokens, c->hidden_size,
                                      block_tp_group(pass->config, pass->comms), .x = pass->buffers->output});
}

void residual_add_and_norm(const forward_pass *pass, residual_view residual, const mix_weights *w,
                           bool is_partial)
{
    mix_args mix = {
        .n_tokens = pass->batch.n_tokens,
        .residual = residual,
        .x = pass->buffers->x,
        .norm = w->norm,
        .projection = w->projection,
        .scale = w->scale,
        .base = w->base,
        .norm_eps = pass->config->checkpoint.norm_eps,
    };
    if (pass->splits_residual) {
        mix_own_tokens(pass, mix, is_partial);
        return;
    }
    /* For small batches, one kernel may do both the one-shot all-reduce and the norm. */
    sum_mix_args fused = {mix, pass->comms->lamport_buffers};
    if (is_partial && dispatcher_try(pass->ops, OP_SUM_MIX, &fused))
        return;
    residual_all_reduce(pass, is_partial);
    op_mix(pass->ops, &mix);
}
