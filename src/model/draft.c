/* The MTP layer. What it caches for a row depends on that row's inputs alone, so prompts and accepted drafts
 * pass through two matrices, and only a sequence's newest row through attention and the experts. */
#include "model/network.h"

static const layer_weights *draft_weights(const network *net)
{
    return &net->weights->layers[net->config->n_layers];
}

/* Starts a single residual stream from the tokens and the hidden states, and draws the mixer's input. */
static void enter_layer(const network *net, const forward_pass *pass, const forward_input *input,
                        const int32_t *hidden_rows)
{
    const layer_weights *w = draft_weights(net);
    const workspace *b = &net->buffers;
    join_args halves = {
        .n_rows = input->batch.n_rows,
        .width = net->config->hidden_size,
        .embeddings = b->output,
        .hidden = b->hidden,
        .hidden_rows = hidden_rows,
        .out = b->joined,
        .token_norm = w->mtp.token_norm,
        .hidden_norm = w->mtp.hidden_norm,
        .norm_eps = net->config->norm_eps,
    };
    embed_tokens(net, input, b->output, 1);
    op_join(net->ops, &halves);
    op_linear(net->ops, &(linear_args){halves.n_rows, 1, {dense(w->mtp.join, b->joined, b->streams)}});

    residual_view residual = residual_of(net, 1);
    residual.output = NULL;
    run_residual(pass, residual, &w->before_mixer, false);
}

static void replay_round(const network *net, forward_pass pass)
{
    for (int32_t layer = 0; layer < net->config->n_layers; layer++) {
        workspace logged = workspace_with_log(&net->buffers, &net->log, layer);
        pass.buffers = &logged;
        replay_mixer(&pass, layer, &net->weights->layers[layer]);
    }
}

void network_keep(network *net, const forward_input *input, const int32_t *all_rows)
{
    forward_pass pass = pass_of(net, input);
    if (is_round(&input->batch))
        replay_round(net, pass);
    read_out(net, residual_of(net, net->config->residual.n_streams), net->weights->final_norm, all_rows,
             input->batch.n_rows, net->buffers.hidden);
    enter_layer(net, &pass, input, all_rows);
    cache_sparse_mla(&pass, net->config->n_layers, draft_weights(net));
}

const float *network_draft(network *net, const forward_input *input, draft_origin from)
{
    const layer_weights *w = draft_weights(net);
    int32_t layer = net->config->n_layers;
    forward_pass pass = pass_of(net, input);
    enter_layer(net, &pass, input, from.is_first ? from.last_rows : from.all_rows);
    if (from.is_first)
        attend_sparse_mla(&pass, layer, w);
    else
        run_sparse_mla(&pass, layer, &w->mla,
                       net->config->indexer.drafts_share_selection ? NULL : &w->indexer);
    run_residual(&pass, residual_of(net, 1), &w->before_feed_forward, mixer_is_partial(net->config, layer));
    run_experts(&pass, layer, &w->moe, &w->mlp);
    sum_output(&pass, feed_forward_is_partial(net->config, layer));
    read_out(net, residual_of(net, 1), w->mtp.final_norm, from.all_rows, input->batch.n_rows,
             net->buffers.hidden);
    return apply_head(net, net->buffers.hidden, input->batch.n_rows);
}
