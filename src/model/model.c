/* The model's lifetime and its memory: the workspace, the verify log and the layout of a sequence's state. */
#include "model/model_internal.h"

#include <stdlib.h>

/* Layers that belong to other ranks keep their indices, and have no state. */
state_layout *model_state_layout(const model_config *config, dtype activations)
{
    layer_shape shapes[MAX_LAYERS + MAX_DRAFTER_LAYERS] = {0}, elsewhere[MAX_DRAFTER_LAYERS] = {0};
    int32_t n_layers = config->checkpoint.n_layers;
    for (int32_t layer = 0; layer < n_layers; layer++)
        if (config_has_layer(config, layer))
            block_mixer(config, layer)->describe_state(&shapes[layer], config, layer);
    if (drafter_of(config))
        n_layers += drafter_of(config)->describe_state(
            config_is_last_stage(config) ? &shapes[n_layers] : elsewhere, config);
    return state_layout_create(activations, config->options.cache, shapes, n_layers);
}

static void lay_out_buffers(language_model *model)
{
    model->buffers = workspace_lay_out(model->memory, model->config, dispatcher_activations(model->ops),
                                       model->max_tokens, model->max_logit_tokens);
}

language_model *model_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                             rank_comms comms, int32_t max_tokens, int32_t max_logit_tokens)
{
    language_model *model = xmalloc(sizeof *model);
    *model = (language_model){
        .config = config,
        .weights = weights,
        .ops = ops,
        .comms = comms,
        .max_tokens = max_tokens,
        .max_logit_tokens = max_logit_tokens,
        .host_experts = host_experts_create(config, weights, ops, max_tokens),
    };
    lay_out_buffers(model);
    return model;
}

void model_free(language_model *model)
{
    if (!model)
        return;
    host_experts_free(model->host_experts);
    device_free(dispatcher_device(model->ops), model->memory);
    device_free(dispatcher_device(model->ops), model->log_memory);
    free(model);
}

size_t model_workspace_bytes(const language_model *model)
{
    return model->buffers.n_bytes +
           (model->host_experts ? host_experts_device_bytes(model->host_experts) : 0);
}

bool model_allocate(language_model *model, error *err)
{
    INVARIANT(!model->memory);
    model->memory = device_alloc(dispatcher_device(model->ops), model->buffers.n_bytes, err);
    if (!model->memory)
        return error_prefix(err, "the activations of %d tokens", model->max_tokens);
    lay_out_buffers(model);
    return !model->host_experts || host_experts_start(model->host_experts, &model->buffers, err);
}

size_t model_verify_bytes(const language_model *model, int32_t max_tokens)
{
    verify_log log;
    verify_log_lay_out(&log, NULL, model->config, dispatcher_activations(model->ops), max_tokens);
    int32_t n_logs = config_is_last_stage(model->config) ? 1 : MAX(model->config->parallel.pp_size, 1);
    return (size_t)n_logs * log.n_bytes;
}

void model_use_verify_log(language_model *model, int32_t index)
{
    verify_log_lay_out(&model->log, (uint8_t *)model->log_memory + (size_t)index * model->log.n_bytes,
                       model->config, dispatcher_activations(model->ops), model->max_verify_tokens);
}

bool model_allocate_verify(language_model *model, int32_t max_tokens, error *err)
{
    INVARIANT(!model->log_memory);
    model->log_memory =
        device_alloc(dispatcher_device(model->ops), model_verify_bytes(model, max_tokens), err);
    if (!model->log_memory)
        return error_prefix(err, "the saved inputs of a verify step of %d tokens", max_tokens);
    model->max_verify_tokens = max_tokens;
    model_use_verify_log(model, 0);
    return true;
}

stage_activations model_stage_activations(const language_model *model, int32_t n_tokens)
{
    const checkpoint_config *c = &model->config->checkpoint;
    size_t n_streams = (size_t)c->residual.n_streams;
    size_t hidden_bytes =
        (size_t)n_tokens * (size_t)c->hidden_size * (size_t)dtype_bytes(dispatcher_activations(model->ops));
    size_t n_mix_weights = n_streams > 1 ? (size_t)n_tokens * (n_streams + n_streams * n_streams) : 0;
    size_t n_taps = config_has_draft_model(model->config) ? (size_t)model->config->draft.settings.n_taps : 0;
    return (stage_activations){{
        {.data = model->buffers.streams, .n_bytes = n_streams * hidden_bytes},
        {.data = model->buffers.output, .n_bytes = hidden_bytes},
        {.data = model->buffers.mix, .n_bytes = n_mix_weights * sizeof(float)},
        {.data = model->buffers.hidden, .n_bytes = n_taps * hidden_bytes},
    }};
}

expert_cache *model_expert_cache(const language_model *model)
{
    return model->host_experts ? host_experts_cache(model->host_experts) : NULL;
}

int32_t model_max_graph_tokens(const language_model *model)
{
    if (!model->host_experts)
        return model->max_tokens;
    int32_t dp_size = config_has_dp_moe(model->config) ? model->config->parallel.dp_size : 1;
    return (host_experts_staging_tokens(model->config) - 1) / dp_size;
}
