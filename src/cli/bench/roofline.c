#include "cli/bench/roofline.h"

#include "model/layers/token_split.h"
#include "model/loader/draft_model.h"
#include "model/model.h"

#include <stdlib.h>

/* Its bytes are those of reading it, and its FLOPs those of applying it to one token. */
static void add_matrix(floor_work *work, matrix m, double count)
{
    double n_values = count * m.n_out * m.n_in;
    work->bytes += count * m.n_out * (double)format_stored_bytes(m.format, m.n_in);
    work->bytes += count * (double)format_scale_count(m.format, m.n_out, m.n_in) * sizeof(float);
    if (m.format == FORMAT_FP8_BLOCK || format_is_quantised(m.format))
        work->fp8_flops += 2 * n_values;
    else
        work->bf16_flops += 2 * n_values;
}

/* GLM-5.x stores kv_b_proj as it does the other MLA matrices; Flash stores it in BF16. */
static matrix as_stored(const model_config *config, const mla_weights *mla, matrix half_of_kv_b)
{
    half_of_kv_b.format = config->checkpoint.architecture->fp8_covers_indexer ? mla->q_b.format : FORMAT_BF16;
    return half_of_kv_b;
}

/* Norms and convolutions are stored in BF16, and biases and decays in F32. */
static double vector_bytes(const model_config *config, const layer_config *kind, const layer_weights *layer)
{
    const kda_config *kda = &config->checkpoint.kda;
    int32_t n_kda_heads = config_local_heads(config, SPLIT_KDA).count;
    int32_t n_bf16 = 2 * config->checkpoint.hidden_size;
    int32_t n_f32 = 2 * layer->before_mixer.projection.n_out + layer->moe.router.n_out;
    if (kind->mixer == MIXER_KDA) {
        n_bf16 += 3 * n_kda_heads * kda->head_dim * kda->conv_kernel_size + kda->head_dim;
        n_f32 += n_kda_heads * kda->head_dim + n_kda_heads;
    } else if (kind->mixer == MIXER_GQA) {
        n_bf16 += config->checkpoint.gqa.has_norms * 2 * config->checkpoint.gqa.head_dim;
    } else {
        n_bf16 += config->checkpoint.mla.q_rank + config->checkpoint.mla.kv_rank +
                  kind->has_indexer * 2 * config->checkpoint.indexer.head_dim;
    }
    return 2.0 * n_bf16 + 4.0 * n_f32;
}

/* The weights of a range of layers, with n_experts of the routed experts. What a layer lacks has no shape. */
static floor_work count_layers(const model_config *config, const model_weights *weights, int32_t first,
                               int32_t end, double n_experts)
{
    floor_work work = {0};
    for (int32_t i = first; i < end; i++) {
        if (!config_has_layer(config, i))
            continue;
        layer_config kind = config_layer(config, i);
        const layer_weights *layer = &weights->layers[i];
        const kda_weights *kda = &layer->kda;
        const mla_weights *mla = &layer->mla;
        const indexer_weights *indexer = &layer->indexer;
        /* clang-format off */
        const matrix matrices[] = {
            layer->before_mixer.projection, layer->before_feed_forward.projection,
            kda->q, kda->k, kda->v, kda->forget_a, kda->forget_b, kda->gate_a, kda->gate_b, kda->beta, kda->out,
            mla->q_a, mla->q_b, mla->kv_a, mla->out,
            as_stored(config, mla, mla->k_up), as_stored(config, mla, mla->v_up),
            indexer->query, indexer->key, indexer->head_weights, indexer->pool_gate,
            layer->gqa.q, layer->gqa.k, layer->gqa.v, layer->gqa.out,
            layer->mlp.gate, layer->mlp.up, layer->mlp.down, layer->moe.router, layer->mtp.eh_proj,
            layer->mixer_conv.projection, layer->feed_forward_conv.projection,
        };
        /* clang-format on */
        for (size_t j = 0; j < COUNT_OF(matrices); j++)
            add_matrix(&work, matrices[j], 1);
        add_matrix(&work, layer->moe.resident.gate.arena, n_experts);
        add_matrix(&work, layer->moe.resident.up.arena, n_experts);
        add_matrix(&work, layer->moe.resident.down.arena, n_experts);
        work.bytes += vector_bytes(config, &kind, layer);
    }
    return work;
}

static int32_t selected_rows(const indexer_config *indexer, int32_t n_tokens)
{
    int32_t n_open = n_tokens % MAX(indexer->pool, 1);
    return MIN(n_tokens - n_open, indexer->top_k) + n_open;
}

static double state_bytes(const model_config *config, dtype activations, int32_t n_tokens)
{
    state_layout *layout = model_state_layout(config, activations);
    int64_t n_keys = n_tokens / MAX(config->checkpoint.indexer.pool, 1);
    int64_t n_latents = selected_rows(&config->checkpoint.indexer, n_tokens), n_bytes = 0;
    /* With decode context parallelism, a rank holds only its share of both. */
    n_keys /= MAX(config->parallel.dcp_size, 1);
    n_latents /= MAX(config->parallel.dcp_size, 1);
    for (int32_t i = 0; i < layout->n_layers; i++) {
        const state_component *state = layout->components[i];
        n_bytes += 2 * (state[STATE_KDA_RECURRENT].bytes + state[STATE_KDA_CONV].bytes);
        n_bytes += n_keys * state[STATE_INDEX_KEYS].bytes / state[STATE_INDEX_KEYS].n_rows;
        int32_t draft_layer = i - config->checkpoint.n_layers;
        int32_t window = draft_layer >= 0 ? config->draft.settings.layers[draft_layer].window : 0;
        n_bytes +=
            n_latents * state[STATE_LATENTS].row_bytes +
            (int64_t)(window > 0 ? MIN(window, n_tokens) : n_tokens) * state[STATE_KEYS_VALUES].row_bytes;
    }
    free(layout);
    return (double)n_bytes;
}

/* How many of a token's routed experts are on this rank, on average. */
static double local_top_k(const model_config *config)
{
    const moe_config *moe = &config->checkpoint.moe;
    return (double)moe->top_k * range_count(config_local_experts(config)) / MAX(moe->n_experts, 1);
}

/* The MTP layer and the LM head run once for each draft. */
static double mtp_bytes(const model_config *config, const model_weights *weights)
{
    floor_work work = count_layers(config, weights, config->checkpoint.n_layers, config_count_layers(config),
                                   local_top_k(config));
    add_matrix(&work, weights->lm_head, 1);
    return config->options.max_drafts * work.bytes;
}

/* A draft model makes all drafts in one pass. Only DSpark's Markov head is read for each. */
static double draft_model_bytes(const model_config *target, const model_weights *target_weights)
{
    const model_config config = config_of_draft_model(target);
    const draft_model *draft = target_weights->draft_model;
    const model_weights *w = draft->weights;
    floor_work work = count_layers(&config, w, 0, config.checkpoint.n_layers, 0);
    add_matrix(&work, w->draft.fc, 1);
    add_matrix(&work, w->draft.hidden_projection, 1);
    add_matrix(&work, draft->has_lm_head ? w->lm_head : target_weights->lm_head, 1);
    if (config.draft.settings.variant == DRAFT_DSPARK)
        add_matrix(&work, w->draft.successors, target->options.max_drafts);
    return work.bytes;
}

floor_work floor_of_decode(const model_config *config, const model_weights *weights, dtype activations,
                           int32_t n_streams, int32_t n_tokens, double n_distinct)
{
    floor_work work = count_layers(config, weights, 0, config->checkpoint.n_layers, n_distinct);
    add_matrix(&work, weights->lm_head, 1);
    if (config_is_last_stage(config))
        work.bytes += weights->draft_model ? draft_model_bytes(config, weights) : mtp_bytes(config, weights);
    return (floor_work){.bytes = work.bytes + n_streams * state_bytes(config, activations, n_tokens)};
}

static double attention_flops(const model_config *config, int32_t n_cached, int32_t n_tokens)
{
    const mla_config *mla = &config->checkpoint.mla;
    double n_pairs = 0, flops = 0;
    for (int32_t length = n_cached + 1; length <= n_cached + n_tokens; length++)
        n_pairs += selected_rows(&config->checkpoint.indexer, length);
    for (int32_t i = config_local_layers(config).first; i < config_local_layers(config).end; i++) {
        if (config->checkpoint.layers[i].mixer == MIXER_MLA)
            flops += 2 * n_pairs * config_local_heads(config, SPLIT_MLA).count *
                     (2 * mla->kv_rank + mla->rope_dim);
        else if (config->checkpoint.layers[i].mixer == MIXER_GQA)
            flops += 2.0 * n_tokens * (2 * n_cached + n_tokens + 1) *
                     config_local_heads(config, SPLIT_GQA).count * config->checkpoint.gqa.head_dim;
    }
    return flops;
}

/* Takes out of a token's work the replicated matrices that other ranks apply to it, in a large step. */
static void remove_split_work(floor_work *token, const model_config *config, const model_weights *weights)
{
    double others = 1 - 1.0 / config->parallel.tp_size;
    for (int32_t i = config_local_layers(config).first; i < config_local_layers(config).end; i++) {
        const layer_weights *layer = &weights->layers[i];
        add_matrix(token, layer->before_mixer.projection, -others);
        add_matrix(token, layer->before_feed_forward.projection, -others);
        if (config_kv_shard(config).size == 1)
            add_matrix(token, layer->indexer.query, -others);
    }
}

/* The same for every replicated matrix, as if the ranks divided all work evenly. */
static void remove_repeated_work(floor_work *token, const model_config *config, const model_weights *weights)
{
    double others = 1 - 1.0 / MAX(config->parallel.tp_size, 1);
    for (int32_t i = config_local_layers(config).first; i < config_local_layers(config).end; i++) {
        const layer_weights *layer = &weights->layers[i];
        const indexer_weights *indexer = &layer->indexer;
        /* clang-format off */
        const matrix replicated[] = {
            layer->before_mixer.projection, layer->before_feed_forward.projection,
            layer->kda.forget_a, layer->kda.gate_a, layer->mla.q_a, layer->mla.kv_a, layer->moe.router,
            indexer->query, indexer->key, indexer->head_weights, indexer->pool_gate,
        };
        /* clang-format on */
        for (size_t j = 0; j < COUNT_OF(replicated); j++)
            add_matrix(token, replicated[j], -others);
    }
}

static floor_work work_of_token(const model_config *config, const model_weights *weights)
{
    int32_t n_replicas = config->parallel.expert_parallel ? MAX(config->parallel.dp_size, 1) : 1;
    return count_layers(config, weights, 0, config->checkpoint.n_layers, n_replicas * local_top_k(config));
}

static floor_work work_of_tokens(const model_config *config, const model_weights *weights, floor_work token,
                                 int32_t n_cached, int32_t n_tokens)
{
    floor_work head = {0};
    add_matrix(&head, weights->lm_head, 1);
    return (floor_work){
        .bf16_flops =
            n_tokens * token.bf16_flops + head.bf16_flops + attention_flops(config, n_cached, n_tokens),
        .fp8_flops = n_tokens * token.fp8_flops + head.fp8_flops,
    };
}

floor_work floor_of_prefill(const model_config *config, const model_weights *weights, int32_t n_tokens)
{
    floor_work token = work_of_token(config, weights);
    if (splits_tokens(config, n_tokens))
        remove_split_work(&token, config, weights);
    return work_of_tokens(config, weights, token, 0, n_tokens);
}

floor_work floor_of_chunk(const model_config *config, const model_weights *weights, int32_t n_cached,
                          int32_t n_tokens)
{
    floor_work token = work_of_token(config, weights);
    remove_repeated_work(&token, config, weights);
    return work_of_tokens(config, weights, token, n_cached, n_tokens);
}

double floor_of_routed(const model_config *config, const model_weights *weights, double n_experts)
{
    return count_layers(config, weights, 0, config->checkpoint.n_layers, n_experts).bytes -
           count_layers(config, weights, 0, config->checkpoint.n_layers, 0).bytes;
}
