/* The forward pass through the decoder layers. It is the same for prefill, decode and verify steps, for every
 * architecture and on every back end. */
#include "model/layers/token_split.h"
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

static residual_view residual_of_pass(const forward_pass *pass)
{
    return residual_of(pass->config, pass->buffers, pass->config->checkpoint.residual.n_streams);
}

/* The residual has just had the previous block's output added. */
static void show_to_drafter(const forward_pass *pass, int32_t layer)
{
    residual_view residual = residual_of_pass(pass);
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

/* These join a block to the one before, and have all of a layer's all-reduces. */

static void norm_before_mixer(const language_model *model, const forward_pass *pass, int32_t layer)
{
    residual_view residual = residual_of_pass(pass);
    if (layer == 0)
        residual.output = NULL; /* no block has run yet */
    residual_add_and_norm(pass, residual, &model->weights->layers[layer].before_mixer,
                          follows_partial_output(model->config, layer));
}

static void norm_before_feed_forward(const language_model *model, const forward_pass *pass, int32_t layer)
{
    residual_add_and_norm(pass, residual_of_pass(pass), &model->weights->layers[layer].before_feed_forward,
                          block_mixer(model->config, layer)->is_partial(model->config));
}

static void begin_mixer(const language_model *model, const forward_pass *pass, int32_t layer)
{
    show_to_drafter(pass, layer);
    block_mixer(model->config, layer)->begin(pass, layer, &model->weights->layers[layer]);
}

static void attend(const language_model *model, const forward_pass *pass, int32_t layer)
{
    const layer_block *mixer = block_mixer(model->config, layer);
    if (mixer->attend)
        mixer->attend(pass, layer, &model->weights->layers[layer]);
}

static void end_mixer(const language_model *model, const forward_pass *pass, int32_t layer)
{
    block_mixer(model->config, layer)->end(pass, layer, &model->weights->layers[layer]);
}

static void feed_forward(const language_model *model, const forward_pass *pass, int32_t layer)
{
    block_feed_forward(model->config, layer)->forward(pass, layer, &model->weights->layers[layer]);
}

/* These three make up a layer. */

static void begin_layer(const language_model *model, const forward_pass *pass, int32_t layer)
{
    norm_before_mixer(model, pass, layer);
    begin_mixer(model, pass, layer);
}

static void run_sequences(const language_model *model, const forward_pass *pass, int32_t layer)
{
    if (reads_sequences(model->config, layer))
        block_mixer(model->config, layer)->run_sequences(pass, layer, &model->weights->layers[layer]);
}

static void end_layer(const language_model *model, const forward_pass *pass, int32_t layer)
{
    attend(model, pass, layer);
    end_mixer(model, pass, layer);
    norm_before_feed_forward(model, pass, layer);
    feed_forward(model, pass, layer);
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

/* ---- A pass whose all-reduces overlap computation ----
 *
 * Only the middle of a mixer needs the whole batch. Everything else runs on two halves in turn: while the
 * main stream computes one half, the side stream all-reduces and normalises the other. */

/* Only the second half has padding where the ranks divide the residual by tokens. */
static int32_t tokens_in_first_half(const forward_pass *pass)
{
    return ROUND_UP(pass->batch.n_tokens / 2, pass->config->parallel.tp_size * 4);
}

/* Experts on other replicas or in host memory would be exchanged or uploaded once for each half. */
static bool overlaps_collectives(const forward_pass *pass)
{
    int32_t n_tokens = pass->batch.n_tokens, threshold = pass->comms->overlap_threshold;
    return threshold > 0 && n_tokens >= threshold && tokens_in_first_half(pass) < n_tokens &&
           pass->batch.n_decode_tokens < n_tokens && !config_has_dp_moe(pass->config) && !pass->host_experts;
}

typedef void layer_part(const language_model *model, const forward_pass *pass, int32_t layer);

/* The part starts after all work so far on both streams. The main stream's next work waits for all of that
 * too, but not for this part. */
static void run_on_side_stream(layer_part *part, const language_model *model, const forward_pass *half,
                               int32_t layer)
{
    dispatcher_join(model->ops);
    dispatcher_begin_side_work(model->ops);
    part(model, half, layer);
    dispatcher_end_side_work(model->ops);
}

static void run_layers_in_halves(const language_model *model, const forward_pass *whole)
{
    int32_t n_first = tokens_in_first_half(whole);
    const workspace later_rows =
        workspace_from_token(model->memory, model->config, dispatcher_activations(model->ops),
                             model->max_tokens, model->max_logit_tokens, n_first);
    forward_pass first = *whole, second = *whole;
    first.batch = batch_slice(whole->batch, (token_range){.count = n_first});
    second.batch =
        batch_slice(whole->batch, (token_range){.first = n_first, .count = whole->batch.n_tokens - n_first});
    second.buffers = &later_rows;

    index_range layers = config_local_layers(model->config);
    norm_before_mixer(model, &first, layers.first);
    for (int32_t layer = layers.first; layer < layers.end; layer++) {
        run_on_side_stream(norm_before_mixer, model, &second, layer);
        begin_mixer(model, &first, layer);
        dispatcher_join(model->ops);
        begin_mixer(model, &second, layer);

        run_sequences(model, whole, layer);
        attend(model, whole, layer);

        end_mixer(model, &first, layer);
        run_on_side_stream(norm_before_feed_forward, model, &first, layer);
        end_mixer(model, &second, layer);
        run_on_side_stream(norm_before_feed_forward, model, &second, layer);
        feed_forward(model, &first, layer);
        if (layer + 1 < layers.end)
            run_on_side_stream(norm_before_mixer, model, &first, layer + 1);
        else
            dispatcher_join(model->ops);
        feed_forward(model, &second, layer);
    }
    end_decoder_pass(&first);
    end_decoder_pass(&second);
}

/* ---- A whole pass ---- */

void model_forward(language_model *model, const forward_input *input)
{
    const forward_pass pass = begin_decoder_pass(model, input);
    index_range layers = config_local_layers(model->config);
    embed_tokens(model, input);
    if (overlaps_collectives(&pass)) {
        run_layers_in_halves(model, &pass);
        return;
    }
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
