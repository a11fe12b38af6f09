/* Values that follow from a config: its fingerprint, and this rank's heads and experts. */
#include "model/config/config.h"

static block_hash fingerprint_of_checkpoint(const checkpoint_config *c)
{
    const char *bytes = (const char *)c;
    size_t first = offsetof(checkpoint_config, vocab_size);
    size_t end = offsetof(checkpoint_config, layers) + (size_t)c->n_layers * sizeof *c->layers;
    return block_hash_of_salt((span){bytes + first, end - first});
}

block_hash config_fingerprint(const model_config *config)
{
    if (!config_has_draft_model(config))
        return fingerprint_of_checkpoint(&config->checkpoint);
    const draft_settings *settings = &config->draft.settings;
    const block_hash parts[] = {
        fingerprint_of_checkpoint(&config->checkpoint),
        fingerprint_of_checkpoint(&config->draft.decoder),
        block_hash_of_salt((span){(const char *)settings, sizeof *settings}),
    };
    return block_hash_of_salt((span){(const char *)parts, sizeof parts});
}

model_config config_of_draft_model(const model_config *target)
{
    model_config config = {
        .checkpoint = target->draft.decoder,
        .draft = target->draft,
        .parallel = {.tp_size = target->parallel.tp_size, .tp_rank = target->parallel.tp_rank, .dp_size = 1},
        .options = {.rounds_to_bf16 = target->options.rounds_to_bf16},
    };
    memcpy(config.parallel.is_split, target->parallel.is_draft_split, sizeof config.parallel.is_split);
    return config;
}

bool config_has_mixer(const model_config *config, mixer_kind mixer)
{
    for (int32_t layer = 0; layer < config->checkpoint.n_layers; layer++)
        if (config->checkpoint.layers[layer].mixer == mixer)
            return true;
    return false;
}

static head_range split_heads(const parallel_config *parallel, split_set set, int32_t n_heads)
{
    if (!parallel->is_split[set])
        return (head_range){.first = 0, .count = n_heads, .n_whole = n_heads};
    return (head_range){.first = n_heads * parallel->tp_rank / parallel->tp_size,
                        .count = MAX(n_heads / parallel->tp_size, 1),
                        .n_whole = n_heads};
}

head_range config_local_heads(const model_config *config, split_set mixer)
{
    const checkpoint_config *c = &config->checkpoint;
    INVARIANT(mixer == SPLIT_KDA || mixer == SPLIT_MLA || mixer == SPLIT_GQA);
    const int32_t n_heads[N_SPLITS] = {
        [SPLIT_KDA] = c->kda.n_heads, [SPLIT_MLA] = c->mla.n_heads, [SPLIT_GQA] = c->gqa.n_heads};
    return split_heads(&config->parallel, mixer, n_heads[mixer]);
}

head_range config_local_kv_heads(const model_config *config)
{
    return split_heads(&config->parallel, SPLIT_GQA, config->checkpoint.gqa.n_kv_heads);
}

/* Unless each expert is sliced, whole experts are distributed evenly: over the tensor-parallel ranks, or with
 * expert parallelism over all ranks. */
index_range config_local_experts(const model_config *config)
{
    const parallel_config *p = &config->parallel;
    int32_t n_experts = config->checkpoint.moe.n_experts;
    int32_t tp_size = MAX(p->tp_size, 1);
    int32_t n_replicas = p->expert_parallel ? MAX(p->dp_size, 1) : 1;
    int32_t n_shards = p->is_split[SPLIT_ROUTED] ? 1 : n_replicas * tp_size;
    int32_t shard = (p->dp_rank * tp_size + p->tp_rank) % n_shards;
    return (index_range){n_experts * shard / n_shards, n_experts * (shard + 1) / n_shards};
}
