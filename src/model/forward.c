/* The forward pass through the decoder layers. It is the same for prefill, decode and verify steps, for every
 * architecture and on every back end. */
#include "model/model_internal.h"

forward_pass model_begin_pass(const language_model *model, const forward_input *input)
{
    INVARIANT(input->batch.n_tokens <= model->max_tokens);
    return (forward_pass){
        .config = model->config,
        .rope_frequencies = model->weights->rope_frequencies,
        .buffers = &model->buffers,
        .ops = model->ops,
        .host_experts = model->host_experts,
        .comms = &model->comms,
        .batch = input->batch,
        .updating = input->batch,
        .n_dp_tokens = MAX(input->n_dp_tokens, input->batch.n_tokens),
        .is_dp_prefill = input->is_dp_prefill,
        .max_tokens = model->max_tokens,
        .state = input->state,
        .snapshot = input->snapshot,
        .contexts = input->contexts,
    };
}

residual_view model_residual(const language_model *model)
{
    return residual_of(model->config, &model->buffers, model->config->checkpoint.residual.n_streams);
}

void model_embed(const language_model *model, const forward_input *input, void *streams, int32_t n_streams)
{
    embed_args embedding = {
        .batch = input->batch,
        .streams = streams,
        .tokens = input->tokens,
        .slot_tokens = input->slot_tokens,
        .table = model->weights->embedding,
        .n_streams = n_streams,
    };
    op_embed(model->ops, &embedding);
    for (int32_t i = 0; i < input->images.n_runs; i++)
        vision_encoder_embed(input->images.encoder, input->images.runs[i], &embedding);
}

static bool drafter_reads_layers(const model_config *config)
{
    return drafter_of(config) && drafter_of(config)->save_hidden;
}

/* The residual has just had the previous block's output added. */
static void show_to_drafter(const forward_pass *pass, int32_t layer, residual_view residual)
{
    residual.output = NULL;
    if (drafter_reads_layers(pass->config))
        drafter_of(pass->config)
            ->save_hidden(pass, layer, residual_own_part(pass, residual), residual_own_tokens(pass));
}

void model_forward(language_model *model, const forward_input *input)
{
    const model_config *config = model->config;
    forward_pass pass = model_begin_pass(model, input);
    if (is_verify_step(&input->batch)) {
        pass.verified = verified_part(&input->batch);
        pass.updating = input->unverified;
        pass.log = &model->log;
    }

    pass.splits_residual = residual_is_worth_splitting(config, input->batch.n_tokens);
    const residual_view residual = model_residual(model);
    residual_view incoming = residual;
    if (config_is_first_stage(config)) {
        model_embed(model, input, residual.streams, residual.n_streams);
        incoming.output = NULL; /* no block has run yet */
    }

    bool is_partial = false; /* whether the pending output still needs an all-reduce */
    index_range layers = config_local_layers(config);
    for (int32_t layer = layers.first; layer < layers.end; layer++) {
        const layer_weights *w = &model->weights->layers[layer];
        const layer_block *mixer = block_mixer(config, layer);
        const layer_block *feed_forward = block_feed_forward(config, layer);

        residual_add_and_norm(&pass, incoming, &w->before_mixer, is_partial);
        show_to_drafter(&pass, layer, residual);
        mixer->forward(&pass, layer, w);
        residual_add_and_norm(&pass, residual, &w->before_feed_forward, mixer->is_partial(config));
        feed_forward->forward(&pass, layer, w);

        incoming = residual;
        is_partial = feed_forward->is_partial(config);
    }
    residual_all_reduce(&pass, is_partial);
    if (pass.splits_residual && drafter_reads_layers(config))
        residual_all_gather(&pass, model->buffers.hidden,
                            block_bytes(&pass, drafter_of(config)->hidden_width(config)));
}
