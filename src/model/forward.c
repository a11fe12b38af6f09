#include "model/network.h"

#include <stdlib.h>

/* ---- The forward pass ---- */

forward_pass pass_of(const network *net, const forward_input *input)
{
    INVARIANT(input->batch.n_rows <= net->max_rows);
    return (forward_pass){
        .config = net->config,
        .rope_frequencies = net->weights->rope_frequencies,
        .buffers = &net->buffers,
        .ops = net->ops,
        .host_experts = net->host_experts,
        .links = &net->links,
        .batch = input->batch,
        .n_exchanged_rows = MAX(input->n_exchanged_rows, input->batch.n_rows),
        .max_rows = net->max_rows,
        .state = input->state,
        .pause = input->pause,
    };
}

residual_view residual_of(const network *net, int32_t n_streams)
{
    const residual_config *c = &net->config->residual;
    return (residual_view){
        .streams = net->buffers.streams,
        .mix = n_streams > 1 ? net->buffers.mix : NULL,
        .output = net->buffers.output,
        .n_streams = n_streams,
        .width = net->config->hidden_size,
        .sinkhorn_iters = c->sinkhorn_iters,
        .mix_eps = c->mix_eps,
    };
}

bool mixer_is_partial(const model_config *config, int32_t layer)
{
    mixer_kind mixer = config_layer(config, layer).mixer;
    return config->is_split[mixer == MIXER_KDA ? SPLIT_KDA : mixer == MIXER_GQA ? SPLIT_GQA : SPLIT_MLA];
}

bool feed_forward_is_partial(const model_config *config, int32_t layer)
{
    return config_layer(config, layer).feed_forward == FEED_FORWARD_DENSE ? config->is_split[SPLIT_DENSE]
                                                                          : config->rank.group_size > 1;
}

static rank_group own_group(const model_config *config, const rank_links *links)
{
    return (rank_group){links->in_group, config->rank.index, config->rank.group_size};
}

void sum_output(const forward_pass *pass, bool is_partial)
{
    if (is_partial)
        op_sum(pass->ops, &(sum_args){pass->batch.n_rows, pass->config->hidden_size,
                                      own_group(pass->config, pass->links), .x = pass->buffers->output});
}

void run_residual(const forward_pass *pass, residual_view residual, const mix_weights *w, bool is_partial)
{
    mix_args mix = {
        .n_rows = pass->batch.n_rows,
        .residual = residual,
        .x = pass->buffers->x,
        .norm = w->norm,
        .projection = w->projection,
        .scale = w->scale,
        .base = w->base,
        .norm_eps = pass->config->norm_eps,
    };
    sum_mix_args fused = {mix, pass->links->inboxes};
    if (is_partial && dispatcher_try(pass->ops, OP_SUM_MIX, &fused))
        return;
    sum_output(pass, is_partial);
    op_mix(pass->ops, &mix);
}

static void run_layer(const network *net, const forward_pass *pass, int32_t layer)
{
    const layer_config *c = &net->config->layers[layer];
    const layer_weights *w = &net->weights->layers[layer];

    residual_view residual = residual_of(net, net->config->residual.n_streams), incoming = residual;
    if (layer == 0)
        incoming.output = NULL;
    run_residual(pass, incoming, &w->before_mixer,
                 layer > 0 && feed_forward_is_partial(net->config, layer - 1));
    if (c->mixer == MIXER_KDA)
        run_kda(pass, layer, &w->kda);
    else if (c->mixer == MIXER_GQA)
        run_gqa(pass, layer, &w->gqa);
    else
        run_sparse_mla(pass, layer, &w->mla, c->has_indexer ? &w->indexer : NULL);

    run_residual(pass, residual, &w->before_feed_forward, mixer_is_partial(net->config, layer));
    if (c->feed_forward == FEED_FORWARD_DENSE)
        run_mlp(pass, &w->mlp);
    else
        run_experts(pass, layer, &w->moe, &w->mlp);
}

void embed_tokens(const network *net, const forward_input *input, void *streams, int32_t n_streams)
{
    embed_args embedding = {
        .batch = input->batch,
        .streams = streams,
        .tokens = input->tokens,
        .slot_tokens = input->slot_tokens,
        .table = net->weights->embedding,
        .n_streams = n_streams,
    };
    op_embed(net->ops, &embedding);
    for (int32_t i = 0; i < input->pictures.n_runs; i++)
        tower_embed(input->pictures.tower, input->pictures.runs[i], &embedding);
}

void network_forward(network *net, const forward_input *input)
{
    workspace buffers = net->buffers;
    forward_pass pass = pass_of(net, input);
    pass.buffers = &buffers;
    pass.is_trial = is_round(&input->batch);
    embed_tokens(net, input, buffers.streams, net->config->residual.n_streams);
    for (int32_t layer = 0; layer < net->config->n_layers; layer++) {
        if (pass.is_trial)
            buffers = workspace_with_log(&net->buffers, &net->log, layer);
        run_layer(net, &pass, layer);
    }
    sum_output(&pass, feed_forward_is_partial(net->config, net->config->n_layers - 1));
}

void read_out(const network *net, residual_view residual, const float *norm, const int32_t *rows,
              int32_t n_rows, void *x)
{
    op_read_out(net->ops, &(read_out_args){n_rows, rows, residual, x, norm, net->config->norm_eps});
}

const float *apply_head(const network *net, const void *x, int32_t n_rows)
{
    INVARIANT(n_rows <= net->max_logit_rows);
    const head_buffers *b = &net->buffers.head;
    op_linear(net->ops, &(linear_args){n_rows, 1, {dense_to_f32(net->weights->head, x, b->own_logits)}});
    if (net->config->is_split[SPLIT_HEAD])
        op_gather(net->ops, &(gather_args){n_rows,
                                           1,
                                           own_group(net->config, &net->links),
                                           {{b->own_logits, b->logits,
                                             net->weights->head.n_out * (int32_t)sizeof(float)}},
                                           true});
    return b->logits;
}

const float *network_logits(network *net, const int32_t *rows, int32_t n_rows)
{
    residual_view residual = residual_of(net, net->config->residual.n_streams);
    read_out(net, residual, net->weights->final_norm, rows, n_rows, net->buffers.head.x);
    return apply_head(net, net->buffers.head.x, n_rows);
}

/* ---- Its memory ---- */

state_layout *model_state_layout(const model_config *config, dtype activations)
{
    layer_shape shapes[MAX_LAYERS + 1] = {0};
    for (int32_t layer = 0; layer < config_count_layers(config); layer++) {
        layer_shape *shape = &shapes[layer];
        layer_config kind = config_layer(config, layer);
        if (kind.mixer == MIXER_KDA) {
            shape->kda_heads = config->kda.n_heads;
            shape->kda_head_dim = config->kda.head_dim;
            shape->kda_taps = config->kda.n_taps;
            bool is_split = config->is_split[SPLIT_KDA];
            shape->heads = (head_share){is_split * config->rank.index * shape->kda_heads, shape->kda_heads,
                                        shape->kda_heads * (is_split ? config->rank.group_size : 1)};
        } else if (kind.mixer == MIXER_GQA) {
            shape->kv_width = 2 * config->gqa.n_kv_heads * config->gqa.head_dim;
            shape->heads =
                (head_share){config->first_kv_head, config->gqa.n_kv_heads, config->n_whole_kv_heads};
        } else {
            shape->latent_width = config->mla.kv_rank;
            shape->rope_width = config->mla.rope_dim;
        }
        if (kind.has_indexer) {
            shape->index_width = config->indexer.head_dim;
            shape->index_pool = config->indexer.pool;
        }
    }
    return state_layout_create(activations, config->cache, shapes, config_count_layers(config));
}

static void lay_out_buffers(network *net)
{
    net->buffers = workspace_lay_out(net->memory, net->config, dispatcher_activations(net->ops),
                                     net->max_rows, net->max_logit_rows);
}

network *network_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                        rank_links links, int32_t max_rows, int32_t max_logit_rows)
{
    network *net = xmalloc(sizeof *net);
    *net = (network){config, weights, ops, links, .max_rows = max_rows, .max_logit_rows = max_logit_rows};
    net->host_experts = host_experts_create(config, weights, ops, max_rows);
    lay_out_buffers(net);
    return net;
}

void network_free(network *net)
{
    if (!net)
        return;
    host_experts_free(net->host_experts);
    device_free(dispatcher_device(net->ops), net->memory);
    device_free(dispatcher_device(net->ops), net->log_memory);
    free(net);
}

size_t network_workspace_bytes(const network *net)
{
    return net->buffers.n_bytes + (net->host_experts ? host_experts_device_bytes(net->host_experts) : 0);
}

bool network_allocate(network *net, error *err)
{
    INVARIANT(!net->memory);
    net->memory = device_alloc(dispatcher_device(net->ops), net->buffers.n_bytes, err);
    if (!net->memory)
        return error_prefix(err, "the activations of %d rows", net->max_rows);
    lay_out_buffers(net);
    return !net->host_experts || host_experts_start(net->host_experts, &net->buffers, err);
}

residency *network_residency(const network *net)
{
    return net->host_experts ? host_experts_residency(net->host_experts) : NULL;
}

int32_t network_most_captured_rows(const network *net)
{
    int32_t n_groups = config_exchanges_rows(net->config) ? net->config->rank.n_groups : 1;
    return net->host_experts ? (host_experts_staging_rows(net->config) - 1) / n_groups : net->max_rows;
}

size_t network_round_bytes(const network *net, int32_t max_rows)
{
    round_log log;
    round_log_lay_out(&log, NULL, net->config, dispatcher_activations(net->ops), max_rows);
    return log.n_bytes;
}

bool network_allocate_rounds(network *net, int32_t max_rows, error *err)
{
    INVARIANT(!net->log_memory);
    net->log_memory = device_alloc(dispatcher_device(net->ops), network_round_bytes(net, max_rows), err);
    if (!net->log_memory)
        return error_prefix(err, "the inputs of %d drafts", max_rows);
    round_log_lay_out(&net->log, net->log_memory, net->config, dispatcher_activations(net->ops), max_rows);
    return true;
}
