/* What all drafters share: the table of their kinds, and the commit that ends a verify step. */
#include "model/model_internal.h"

static const drafter *const DRAFTERS[N_DRAFTERS] = {
    [DRAFTER_MTP] = &MTP_DRAFTER, [DRAFTER_DFLASH] = &DFLASH_DRAFTER};

const drafter *drafter_of(const model_config *config)
{
    return config->options.max_drafts > 0 ? DRAFTERS[config->options.drafter] : NULL;
}

int32_t model_cache_lookahead(const model_config *config)
{
    return drafter_of(config) && drafter_of(config)->caches_next_token;
}

static void commit_accepted_tokens(const language_model *model, forward_pass pass)
{
    index_range layers = config_local_layers(model->config);
    pass.batch = pass.updating = verified_part(&pass.batch);
    pass.log = &model->log;
    for (int32_t layer = layers.first; layer < layers.end; layer++) {
        const layer_block *mixer = block_mixer(model->config, layer);
        if (mixer->commit)
            mixer->commit(&pass, layer, &model->weights->layers[layer]);
    }
}

void model_commit(language_model *model, const forward_input *input, const int32_t *all_rows)
{
    if (is_verify_step(&input->batch))
        commit_accepted_tokens(model, model_begin_pass(model, input));
    if (drafter_of(model->config) && config_is_last_stage(model->config))
        drafter_of(model->config)->commit(model, input, all_rows);
}

const float *model_draft(language_model *model, const forward_input *input, draft_origin from)
{
    return drafter_of(model->config)->propose(model, input, from);
}
