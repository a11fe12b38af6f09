/* A model's configuration, in these parts:
 *
 *   checkpoint   what config.json says about the whole model. It never changes after it has been read.
 *   draft        what the draft model's config.json says, if there is one.
 *   parallel     which part of the model this rank runs.
 *   options      what the operator chose on the command line.
 *
 * The functions at the end derive everything else, such as a rank's own number of heads. A config is a plain
 * value that owns no memory. */
#pragma once

#include "base/buffer.h"
#include "model/config/draft_config.h"
#include "state/block_hash.h"
#include "state/layout.h"

/* A set of tensors that tensor parallelism splits together, or not at all. */
typedef enum {
    SPLIT_NONE,
    SPLIT_KDA,
    SPLIT_MLA,
    SPLIT_GQA,
    SPLIT_DENSE,
    SPLIT_SHARED,
    SPLIT_ROUTED,
    SPLIT_LM_HEAD,
    N_SPLITS
} split_set;

/* The indices from `first` up to, but not including, `end`. */
typedef struct {
    int32_t first, end;
} index_range;

/* Each of the dp_size data-parallel replicas serves its own requests. It divides its layers among pp_size
 * pipeline stages, and each stage splits its matrices over tp_size tensor-parallel ranks. Ranks are numbered
 * as in vLLM: by replica, then by stage, and then by tp_rank. */
typedef struct {
    int32_t tp_size, pp_size, dp_size; /* 0 counts as 1 */
    int32_t tp_rank, pp_rank, dp_rank;
    /* Each run of dcp_size tensor-parallel ranks shards MLA's KV cache among them. 0 counts as 1. */
    int32_t dcp_size;
    bool expert_parallel; /* whole experts are distributed over the ranks of all replicas */
    /* The decoder layers that this rank runs; {0, 0} means all of them. With several stages,
     * weights_describe() sets them. */
    index_range layers;
    /* shard_model() sets these, since the weights' formats decide which tensors can be split. */
    bool is_split[N_SPLITS];
    bool is_draft_split[N_SPLITS]; /* the same for a draft model */
} parallel_config;

static inline int32_t parallel_replica_size(const parallel_config *p)
{
    return MAX(p->pp_size, 1) * MAX(p->tp_size, 1);
}

static inline int32_t parallel_rank_in_replica(const parallel_config *p)
{
    return p->pp_rank * MAX(p->tp_size, 1) + p->tp_rank;
}

/* Where a small batch runs the experts that are offloaded to host memory. */
typedef enum { MISSES_AS_MEASURED, MISSES_ON_CPU, MISSES_ON_DEVICE } miss_policy;

/* DRAFTER_DFLASH stands for all kinds of draft model, since DFlash2 and DSpark extend DFlash. */
typedef enum { DRAFTER_MTP, DRAFTER_DFLASH, N_DRAFTERS } drafter_kind;

/* Prompt lookup drafts what followed an earlier occurrence of a sequence's last tokens. */
typedef struct {
    int32_t max_drafts; /* 0 if it is off */
    int32_t min_match, max_match;
} lookup_options;

/* All zeros gives the defaults. */
typedef struct {
    cache_format cache;
    bool quantises_to_fp8;    /* converts large matrices of 16 bits or more as they load */
    bool language_model_only; /* leaves out the vision encoder */
    bool is_deterministic; /* a step then either prefills or decodes, and kernels are chosen by that role */
    bool rounds_to_bf16;   /* converts F16 and F32 matrices as they load, for a GPU */
    miss_policy misses;
    drafter_kind drafter;
    int32_t max_drafts; /* that the drafter makes in a step; with 0, the model has no drafter */
    lookup_options lookup;
    const char *mtp_file;    /* a GGUF model's MTP file, if the operator named one; borrowed */
    const char *draft_model; /* the draft model's folder; borrowed */
} runtime_options;

typedef struct {
    checkpoint_config checkpoint;
    draft_config draft;
    parallel_config parallel;
    runtime_options options;
} model_config;

/* Reads the checkpoint's part from FOLDER/config.json and, if there is one, FOLDER/generation_config.json, or
 * from a GGUF file's metadata. The other two parts get their defaults: one rank, and no options. Missing
 * fields take the defaults of transformers. A setting that glim does not implement is an error that names
 * it. */
bool config_read(model_config *config, const char *folder, error *err);

/* What the operator changes in a checkpoint's settings. Each field may be null. */
typedef struct {
    const char *generation_source; /* of the sampling defaults: "auto", "vllm" for none, or a folder */
    const char *model, *generation, *image_processor; /* JSON objects, whose keys replace the files' */
} config_overrides;

bool config_read_overridden(model_config *config, const char *folder, const config_overrides *overrides,
                            error *err);

/* As config_read(), from the text of a config.json alone. */
bool config_parse(model_config *config, span json, error *err);

/* A digest of every setting of the checkpoint that affects the language model's results, and of any draft
 * model's. It is the same on all ranks, and for all quantisations and file formats of one model. */
block_hash config_fingerprint(const model_config *config);

/* ---- Speculative decoding ---- */

/* Whether the checkpoint's first MTP layer is loaded. */
static inline bool config_has_mtp(const model_config *config)
{
    return config->options.max_drafts > 0 && config->options.drafter == DRAFTER_MTP;
}

static inline bool config_has_draft_model(const model_config *config)
{
    return config->options.max_drafts > 0 && config->options.drafter == DRAFTER_DFLASH;
}

/* The draft model as a model of its own, on this rank's tensor-parallel group. */
model_config config_of_draft_model(const model_config *target);

/* The most drafts, of either source, that a step verifies for one sequence. */
static inline int32_t config_max_verified_drafts(const model_config *config)
{
    return MAX(config->options.max_drafts, config->options.lookup.max_drafts);
}

/* ---- Layers ---- */

/* The number of decoder layers, plus one for the MTP layer if it is used. The MTP layer's index is n_layers.
 */
static inline int32_t config_count_layers(const model_config *config)
{
    return config->checkpoint.n_layers + config_has_mtp(config);
}

static inline layer_config config_layer(const model_config *config, int32_t layer)
{
    const layer_config mtp = {.mixer = MIXER_MLA, .feed_forward = FEED_FORWARD_EXPERTS, .has_indexer = true};
    return layer < config->checkpoint.n_layers ? config->checkpoint.layers[layer] : mtp;
}

/* Whether any decoder layer uses this mixer. */
bool config_has_mixer(const model_config *config, mixer_kind mixer);

/* Whether a layer's indexer compresses several tokens into one key, which transformers calls a k-pool. */
static inline bool config_has_pools(const model_config *config, int32_t layer)
{
    return config_layer(config, layer).has_indexer && config->checkpoint.indexer.pool > 1;
}

/* ---- This rank's part of the model ---- */

static inline int32_t range_count(index_range range)
{
    return range.end - range.first;
}

/* The decoder layers that this rank runs. The MTP layer is not among them. */
static inline index_range config_local_layers(const model_config *config)
{
    index_range given = config->parallel.layers;
    return given.end > 0 ? given : (index_range){0, config->checkpoint.n_layers};
}

/* The rank with the first layer embeds the tokens and runs the vision encoder. */
static inline bool config_is_first_stage(const model_config *config)
{
    return config_local_layers(config).first == 0;
}

/* The rank with the last layer computes the logits and runs the drafter. */
static inline bool config_is_last_stage(const model_config *config)
{
    return config_local_layers(config).end == config->checkpoint.n_layers;
}

/* Whether this rank holds a layer's weights and state. `layer` may be the MTP layer. */
static inline bool config_has_layer(const model_config *config, int32_t layer)
{
    index_range local = config_local_layers(config);
    if (layer >= config->checkpoint.n_layers)
        return layer < config_count_layers(config) && config_is_last_stage(config);
    return layer >= local.first && layer < local.end;
}

/* The attention heads that this rank computes, for SPLIT_KDA, SPLIT_MLA or SPLIT_GQA. */
head_range config_local_heads(const model_config *config, split_set mixer);
/* GQA's key and value heads. Several ranks hold the same one when there are fewer heads than ranks. */
head_range config_local_kv_heads(const model_config *config);
/* The part of MLA's KV cache that this rank holds. */
static inline kv_shard config_kv_shard(const model_config *config)
{
    int32_t size = MAX(config->parallel.dcp_size, 1);
    return (kv_shard){.rank = config->parallel.tp_rank % size, .size = size};
}

/* The most pages that a step may gather from the shards: one full-length context, up to a million tokens. */
static inline int32_t config_max_context_pages(const model_config *config)
{
    int32_t n_tokens = config_kv_shard(config).size > 1 ? MIN(config->checkpoint.max_positions, 1 << 20) : 0;
    return CEIL_DIV(n_tokens, PAGE_TOKENS);
}

/* The routed experts of which this rank holds all, or a tensor-parallel slice. */
index_range config_local_experts(const model_config *config);

/* Whether data-parallel replicas all-gather their tokens for the routed experts, and so step in lockstep. */
static inline bool config_has_dp_moe(const model_config *config)
{
    return config->parallel.expert_parallel && config->parallel.dp_size > 1;
}

/* Whether the vision encoder is loaded, provided that the checkpoint has its tensors. */
static inline bool config_runs_vision(const model_config *config)
{
    return config->checkpoint.vision.depth > 0 && !config->options.language_model_only;
}
