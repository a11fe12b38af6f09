/* The drafter that is the checkpoint's own multi-token prediction (MTP) layer. At position i, it reads the
 * model's last hidden state at i and token i + 1, and predicts token i + 2.
 *
 * What the MTP layer caches for a token depends on that token's inputs alone. So prompt tokens and accepted
 * drafts only pass through two projections, and just the newest token of each sequence runs attention and the
 * experts. */
#include "model/model_internal.h"

static int32_t hidden_width(const model_config *config)
{
    return config->checkpoint.hidden_size;
}

static int32_t describe_state(layer_shape *shapes, const model_config *config)
{
    MLA_BLOCK.describe_state(shapes, config, config->checkpoint.n_layers);
    return 1;
}

static void lay_out(workspace *w, token_allocator *memory, const model_config *config)
{
    w->joined = token_alloc(memory, 2 * (int64_t)config->checkpoint.hidden_size);
}

static int32_t mtp_layer(const language_model *model)
{
    return model->config->checkpoint.n_layers;
}

static residual_view mtp_residual(const language_model *model)
{
    return residual_of(model->config, &model->buffers, 1);
}

/* Starts the layer's residual with eh_proj of the tokens' embeddings and the hidden states in `hidden_rows`,
 * and normalises it for the mixer. */
static void start_residual(const language_model *model, const forward_pass *pass, const forward_input *input,
                           const int32_t *hidden_rows)
{
    const layer_weights *w = &model->weights->layers[mtp_layer(model)];
    const workspace *b = &model->buffers;
    join_args concatenation = {
        .n_tokens = input->batch.n_tokens,
        .width = model->config->checkpoint.hidden_size,
        .embeddings = b->output,
        .hidden = b->hidden,
        .hidden_rows = hidden_rows,
        .out = b->joined,
        .token_norm = w->mtp.token_norm,
        .hidden_norm = w->mtp.hidden_norm,
        .norm_eps = model->config->checkpoint.norm_eps,
    };
    model_embed(model, input, b->output, 1);
    op_join(model->ops, &concatenation);
    block_project(pass, projection_of(w->mtp.eh_proj, b->joined, b->streams));

    residual_view residual = mtp_residual(model);
    residual.output = NULL;
    residual_add_and_norm(pass, residual, &w->before_mixer, false);
}

static void commit(const language_model *model, const forward_input *input, const int32_t *all_rows)
{
    int32_t layer = mtp_layer(model);
    forward_pass pass = model_begin_pass(model, input);
    model_final_norm(model, model_residual(model), model->weights->final_norm, all_rows,
                     input->batch.n_tokens, model->buffers.hidden);
    start_residual(model, &pass, input, all_rows);
    mla_store(&pass, layer, &model->weights->layers[layer]);
}

static const float *propose(const language_model *model, const forward_input *input, draft_origin from)
{
    const model_config *config = model->config;
    int32_t layer = mtp_layer(model);
    const layer_weights *w = &model->weights->layers[layer];
    forward_pass pass = model_begin_pass(model, input);

    start_residual(model, &pass, input, from.draft == 0 ? from.last_rows : from.all_rows);
    if (from.draft == 0)
        mla_attend_stored(&pass, layer, w);
    else if (config->checkpoint.indexer.drafts_share_selection)
        mla_reuse_selection(&pass, layer, w);
    else
        mla_forward(&pass, layer, w);
    residual_add_and_norm(&pass, mtp_residual(model), &w->before_feed_forward, MLA_BLOCK.is_partial(config));
    MOE_BLOCK.forward(&pass, layer, w);
    residual_all_reduce(&pass, MOE_BLOCK.is_partial(config));

    model_final_norm(model, mtp_residual(model), w->mtp.final_norm, from.all_rows, input->batch.n_tokens,
                     model->buffers.hidden);
    return model_lm_head_for_sampling(model, model->buffers.hidden, input->batch.n_tokens);
}

const drafter MTP_DRAFTER = {
    .hidden_width = hidden_width,
    .describe_state = describe_state,
    .caches_next_token = true,
    .lay_out = lay_out,
    .commit = commit,
    .propose = propose,
};
