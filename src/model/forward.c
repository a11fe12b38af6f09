#include "model/forward.h"

#include "model/blocks.h"

#include <stdlib.h>

struct network {
    const model_config *config;
    const model_weights *weights;
    dispatcher *ops;
    int32_t max_rows, max_logit_rows;
    void *memory;
    workspace buffers;
};

/* ---- The forward pass ---- */

static residual_view residual_of(const network *net)
{
    const residual_config *c = &net->config->residual;
    return (residual_view){
        .streams = net->buffers.streams,
        .mix = net->buffers.mix,
        .output = net->buffers.output,
        .n_streams = c->n_streams,
        .width = net->config->hidden_size,
        .sinkhorn_iters = c->sinkhorn_iters,
        .mix_eps = c->mix_eps,
    };
}

/* Adds the previous block's output to the residual streams, and draws the next block's input from them. */
static void run_residual(const forward_pass *pass, residual_view residual, const mix_weights *w)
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
    op_mix(pass->ops, &mix);
}

static void run_layer(const network *net, const forward_pass *pass, int32_t layer)
{
    const layer_config *c = &net->config->layers[layer];
    const layer_weights *w = &net->weights->layers[layer];

    residual_view incoming = residual_of(net);
    if (layer == 0)
        incoming.output = NULL;
    run_residual(pass, incoming, &w->before_mixer);
    if (c->mixer == MIXER_KDA)
        run_kda(pass, layer, &w->kda);
    else if (c->mixer == MIXER_GQA)
        run_gqa(pass, layer, &w->gqa);
    else
        run_sparse_mla(pass, layer, &w->mla, c->has_indexer ? &w->indexer : NULL);

    run_residual(pass, residual_of(net), &w->before_feed_forward);
    if (c->feed_forward == FEED_FORWARD_DENSE)
        run_mlp(pass, &w->mlp);
    else
        run_experts(pass, &w->moe, &w->mlp);
}

void network_forward(network *net, const forward_input *input)
{
    INVARIANT(input->batch.n_rows <= net->max_rows);
    forward_pass pass = {
        .config = net->config,
        .rope_frequencies = net->weights->rope_frequencies,
        .buffers = &net->buffers,
        .ops = net->ops,
        .batch = input->batch,
        .state = input->state,
        .pause = input->pause,
    };
    embed_args embedding = {
        .batch = input->batch,
        .streams = net->buffers.streams,
        .tokens = input->tokens,
        .slot_tokens = input->slot_tokens,
        .table = net->weights->embedding,
        .n_streams = net->config->residual.n_streams,
    };
    op_embed(net->ops, &embedding);
    for (int32_t layer = 0; layer < net->config->n_layers; layer++)
        run_layer(net, &pass, layer);
}

const float *network_logits(network *net, const int32_t *rows, int32_t n_rows)
{
    INVARIANT(n_rows <= net->max_logit_rows);
    const head_buffers *b = &net->buffers.head;
    read_out_args hidden = {
        .n_rows = n_rows,
        .rows = rows,
        .residual = residual_of(net),
        .x = b->x,
        .norm = net->weights->final_norm,
        .norm_eps = net->config->norm_eps,
    };
    op_read_out(net->ops, &hidden);
    op_linear(net->ops, &(linear_args){n_rows, 1, {dense_to_f32(net->weights->head, b->x, b->logits)}});
    return b->logits;
}

/* ---- Its memory ---- */

state_layout *model_state_layout(const model_config *config, dtype activations)
{
    layer_shape shapes[MAX_LAYERS] = {0};
    for (int32_t layer = 0; layer < config->n_layers; layer++) {
        layer_shape *shape = &shapes[layer];
        if (config->layers[layer].mixer == MIXER_KDA) {
            shape->kda_heads = config->kda.n_heads;
            shape->kda_head_dim = config->kda.head_dim;
            shape->kda_taps = config->kda.n_taps;
        } else if (config->layers[layer].mixer == MIXER_GQA) {
            shape->kv_width = 2 * config->gqa.n_kv_heads * config->gqa.head_dim;
            shape->kv_heads = config->gqa.n_kv_heads;
        } else {
            shape->latent_width = config->mla.kv_rank;
            shape->rope_width = config->mla.rope_dim;
        }
        if (config->layers[layer].has_indexer) {
            shape->index_width = config->indexer.head_dim;
            shape->index_pool = config->indexer.pool;
        }
    }
    return state_layout_create(activations, config->has_fp8_cache, shapes, config->n_layers);
}

static void lay_out_buffers(network *net)
{
    net->buffers = workspace_lay_out(net->memory, net->config, dispatcher_activations(net->ops),
                                     net->max_rows, net->max_logit_rows);
}

network *network_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                        int32_t max_rows, int32_t max_logit_rows)
{
    network *net = xmalloc(sizeof *net);
    *net = (network){config, weights, ops, .max_rows = max_rows, .max_logit_rows = max_logit_rows};
    lay_out_buffers(net);
    return net;
}

void network_free(network *net)
{
    if (!net)
        return;
    device_free(dispatcher_device(net->ops), net->memory);
    free(net);
}

size_t network_workspace_bytes(const network *net)
{
    return net->buffers.n_bytes;
}

bool network_allocate(network *net, error *err)
{
    INVARIANT(!net->memory);
    net->memory = device_alloc(dispatcher_device(net->ops), net->buffers.n_bytes, err);
    if (!net->memory)
        return error_prefix(err, "the activations of %d rows", net->max_rows);
    lay_out_buffers(net);
    return true;
}
