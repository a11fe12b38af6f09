#include "cli/bench_floor.h"

#include "model/forward.h"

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
    half_of_kv_b.format = config->architecture == ARCHITECTURE_DSA ? mla->q_b.format : FORMAT_BF16;
    return half_of_kv_b;
}

/* Norms and convolutions are stored in BF16, and biases and decays in F32. */
static double vector_bytes(const model_config *config, const layer_config *kind, const layer_weights *layer)
{
    const kda_config *kda = &config->kda;
    int32_t n_bf16 = 2 * config->hidden_size;
    int32_t n_f32 = 2 * layer->before_mixer.projection.n_out + layer->moe.router.n_out;
    if (kind->mixer == MIXER_KDA) {
        n_bf16 += 3 * kda->n_heads * kda->head_dim * kda->n_taps + kda->head_dim;
        n_f32 += kda->n_heads * kda->head_dim + kda->n_heads;
    } else if (kind->mixer == MIXER_GQA) {
        n_bf16 += config->gqa.has_norms * 2 * config->gqa.head_dim;
    } else {
        n_bf16 += config->mla.q_rank + config->mla.kv_rank + kind->has_indexer * 2 * config->indexer.head_dim;
    }
    return 2.0 * n_bf16 + 4.0 * n_f32;
}

/* The weights of a range of layers, with n_experts of the routed experts. What a layer lacks has no shape. */
static floor_work count_layers(const model_config *config, const model_weights *weights, int32_t first,
                               int32_t end, double n_experts)
{
    floor_work work = {0};
    for (int32_t i = first; i < end; i++) {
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
            layer->mlp.gate, layer->mlp.up, layer->mlp.down, layer->moe.router, layer->mtp.join,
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
    int64_t n_keys = n_tokens / MAX(config->indexer.pool, 1);
    int64_t n_latents = selected_rows(&config->indexer, n_tokens), n_bytes = 0;
    for (int32_t i = 0; i < layout->n_layers; i++) {
        const state_component *state = layout->components[i];
        n_bytes += 2 * (state[STATE_KDA_MATRICES].bytes + state[STATE_KDA_HISTORY].bytes);
        n_bytes += n_keys * state[STATE_INDEX_KEYS].bytes / state[STATE_INDEX_KEYS].n_rows;
        n_bytes += n_latents * state[STATE_LATENTS].row_bytes +
                   (int64_t)n_tokens * state[STATE_KEYS_VALUES].row_bytes;
    }
    free(layout);
    return (double)n_bytes;
}

floor_work floor_of_decode(const model_config *config, const model_weights *weights, dtype activations,
                           int32_t n_streams, int32_t n_tokens, double n_distinct)
{
    floor_work work = count_layers(config, weights, 0, config->n_layers, n_distinct);
    floor_work draft =
        count_layers(config, weights, config->n_layers, config_count_layers(config), config->moe.top_k);
    work.bytes += config->max_drafts * draft.bytes;
    add_matrix(&work, weights->head, 1 + config->max_drafts);
    return (floor_work){.bytes = work.bytes + n_streams * state_bytes(config, activations, n_tokens)};
}

static double attention_flops(const model_config *config, int32_t n_tokens)
{
    const mla_config *mla = &config->mla;
    double n_pairs = 0, flops = 0;
    for (int32_t length = 1; length <= n_tokens; length++)
        n_pairs += selected_rows(&config->indexer, length);
    for (int32_t i = 0; i < config->n_layers; i++) {
        if (config->layers[i].mixer == MIXER_MLA)
            flops += 2 * n_pairs * mla->n_heads * (2 * mla->kv_rank + mla->rope_dim);
        else if (config->layers[i].mixer == MIXER_GQA)
            flops += 2.0 * n_tokens * (n_tokens + 1) * config->gqa.n_heads * config->gqa.head_dim;
    }
    return flops;
}

floor_work floor_of_prefill(const model_config *config, const model_weights *weights, int32_t n_tokens)
{
    floor_work token = count_layers(config, weights, 0, config->n_layers, config->moe.top_k), head = {0};
    add_matrix(&head, weights->head, 1);
    return (floor_work){
        .bf16_flops = n_tokens * token.bf16_flops + head.bf16_flops + attention_flops(config, n_tokens),
        .fp8_flops = n_tokens * token.fp8_flops + head.fp8_flops,
    };
}

double floor_of_routed(const model_config *config, const model_weights *weights, double n_experts)
{
    return count_layers(config, weights, 0, config->n_layers, n_experts).bytes -
           count_layers(config, weights, 0, config->n_layers, 0).bytes;
}
