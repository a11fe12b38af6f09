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
        .n_padding_tokens = input->n_padding_tokens,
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

/* ---- The parts of a pass ---- */

static forward_pass begin_decoder_pass(const language_model *model, const forward_input *input)
{
    forward_pass pass = model_begin_pass(model, input);
    if (is_verify_step(&input->batch)) {
        pass.verified = verified_part(&input->batch);
        pass.updating = input->unverified;
        pass.log = &model->log;
    }
    pass.splits_residual = residual_is_worth_splitting(model->config, input->batch.n_tokens);
    return pass;
}

static void embed_tokens(const language_model *model, const forward_input *input)
{
    const residual_view residual = model_residual(model);
    if (config_is_first_stage(model->config))
        model_embed(model, input, residual.streams, residual.n_streams);
}

/* Whether the output of the layer before this one still needs an all-reduce. */
static bool follows_partial_output(const model_config *config, int32_t layer)
{
    return layer > config_local_layers(config).first &&
           block_feed_forward(config, layer - 1)->is_partial(config);
}

static bool reads_sequences(const model_config *config, int32_t layer)
{
    const layer_block *mixer = block_mixer(config, layer);
    return !mixer->reads_sequences || mixer->reads_sequences(config, layer);
}

/* These three make up a layer. */

static void begin_layer(const language_model *model, const forward_pass *pass, int32_t layer)
{
    const layer_weights *w = &model->weights->layers[layer];
    residual_view residual = model_residual(model);
    if (layer == 0)
        residual.output = NULL; /* no block has run yet */
    residual_add_and_norm(pass, residual, &w->before_mixer, follows_partial_output(model->config, layer));
    show_to_drafter(pass, layer, residual);
    block_mixer(model->config, layer)->begin(pass, layer, w);
}

static void run_sequences(const language_model *model, const forward_pass *pass, int32_t layer)
{
    if (reads_sequences(model->config, layer))
        block_mixer(model->config, layer)->run_sequences(pass, layer, &model->weights->layers[layer]);
}

static void end_layer(const language_model *model, const forward_pass *pass, int32_t layer)
{
    const model_config *config = model->config;
    const layer_weights *w = &model->weights->layers[layer];
    const layer_block *mixer = block_mixer(config, layer);
    mixer->end(pass, layer, w);
    residual_add_and_norm(pass, model_residual(model), &w->before_feed_forward, mixer->is_partial(config));
    block_feed_forward(config, layer)->forward(pass, layer, w);
}

/* Gives every rank the whole residual, and all the hidden states that the drafter reads. */
static void end_decoder_pass(const forward_pass *pass)
{
    const model_config *config = pass->config;
    residual_all_reduce(pass, follows_partial_output(config, config_local_layers(config).end));
    if (pass->splits_residual && drafter_reads_layers(config))
        residual_all_gather(pass, pass->buffers->hidden,
                            block_bytes(pass, drafter_of(config)->hidden_width(config)));
}

/* ---- A whole pass ---- */

void model_forward(language_model *model, const forward_input *input)
{
    const forward_pass pass = begin_decoder_pass(model, input);
    index_range layers = config_local_layers(model->config);
    embed_tokens(model, input);
    for (int32_t layer = layers.first; layer < layers.end; layer++) {
        begin_layer(model, &pass, layer);
        run_sequences(model, &pass, layer);
        end_layer(model, &pass, layer);
    }
    end_decoder_pass(&pass);
}

/* ---- A pass in pieces ---- */

/* The layer inside which a piece ends, or for the last piece the end of this rank's layers. */
static int32_t last_layer_of(const model_config *config, int32_t piece)
{
    index_range layers = config_local_layers(config);
    for (int32_t layer = layers.first; layer < layers.end; layer++)
        if (reads_sequences(config, layer) && piece-- == 0)
            return layer;
    return layers.end;
}

/* When replicas that share their experts prefill, the host waits for the device in each MoE block. Attention
 * that may gather the shards of the KV cache depends on the lengths of the contexts. */
bool model_can_run_in_pieces(const language_model *model)
{
    return !config_has_dp_moe(model->config) && config_max_context_pages(model->config) == 0;
}

int32_t model_count_pieces(const language_model *model)
{
    index_range layers = config_local_layers(model->config);
    int32_t n_pieces = 1;
    for (int32_t layer = layers.first; layer < layers.end; layer++)
        n_pieces += reads_sequences(model->config, layer);
    return n_pieces;
}

void model_run_before_piece(language_model *model, const forward_input *input, int32_t piece)
{
    /* Without a prefill chunk, a verify step's mixers would take their inputs from the verify log. */
    INVARIANT(input->batch.n_decode_tokens < input->batch.n_tokens);
    const forward_pass pass = begin_decoder_pass(model, input);
    if (piece == 0)
        embed_tokens(model, input);
    else
        run_sequences(model, &pass, last_layer_of(model->config, piece - 1));
}

void model_run_piece(language_model *model, const piece_input *input, int32_t piece)
{
    const model_config *config = model->config;
    INVARIANT(model_can_run_in_pieces(model));
    const forward_input tokens_alone = {.batch = {.n_tokens = input->n_tokens,
                                                  .max_length = input->max_length,
                                                  .token_info = input->token_info,
                                                  .pages = input->pages},
                                        .state = input->state};
    const forward_pass pass = begin_decoder_pass(model, &tokens_alone);
    index_range layers = config_local_layers(config);
    int32_t layer = piece == 0 ? layers.first : last_layer_of(config, piece - 1);
    int32_t last = last_layer_of(config, piece);
    if (piece == 0)
        begin_layer(model, &pass, layer);
    while (layer < last) {
        end_layer(model, &pass, layer++);
        if (layer < layers.end)
            begin_layer(model, &pass, layer);
    }
    if (last == layers.end)
        end_decoder_pass(&pass);
}
