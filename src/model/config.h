/* What a model's config.json and generation_config.json say, checked, in one shape for every architecture.
 * A config is a plain value: it owns no memory. */
#pragma once

#include "base/buffer.h"
#include "model/tower_config.h"
#include "state/layout.h"
#include "weights/formats.h"

enum { MAX_LAYERS = 256, MAX_EOS_IDS = 16 };

typedef enum {
    ARCHITECTURE_FLASH, /* Glm5NextForConditionalGeneration */
    ARCHITECTURE_DSA,   /* GlmMoeDsaForCausalLM */
    ARCHITECTURE_QWEN3, /* Qwen3ForCausalLM */
    ARCHITECTURE_LLAMA, /* LlamaForCausalLM */
} architecture;

typedef enum { MIXER_KDA, MIXER_MLA, MIXER_GQA } mixer_kind;
typedef enum { FEED_FORWARD_DENSE, FEED_FORWARD_EXPERTS } feed_forward_kind;

typedef struct {
    mixer_kind mixer;
    feed_forward_kind feed_forward;
    /* False for KDA and GQA, and for MLA that reuses the selection of the layer before it, which is then MLA
     * too. */
    bool has_indexer;
} layer_config;

typedef struct {
    int32_t n_streams; /* 1 for a plain residual, which has no mixing weights */
    int32_t sinkhorn_iters;
    float mix_eps;
} residual_config;

/* Each mixer's config is all zero in an architecture that lacks it, as are the indexer's and the experts'. */
typedef struct {
    int32_t n_heads, head_dim, n_taps;
    float gate_bound;
} kda_config;

typedef struct {
    int32_t n_heads, q_rank, kv_rank;
    int32_t nope_dim, rope_dim, v_dim; /* of one head; rope_dim is 0 without RoPE */
    bool rope_interleaved;
} mla_config;

typedef struct {
    int32_t n_heads, n_kv_heads, head_dim;
    bool has_norms; /* of each query head and key head */
} gqa_config;

/* Llama 3's scaling divides by `factor` the frequencies of pairs that turn fewer than `low_turns` times in
 * `original_positions`, leaves those that turn more than `high_turns` times, and blends between. */
typedef struct {
    int32_t width; /* mla.rope_dim, or gqa.head_dim */
    float theta;
    float factor; /* 0 without scaling */
    float low_turns, high_turns;
    int32_t original_positions;
} rope_config;

/* Its first mla.rope_dim channels are rotated. */
typedef struct {
    int32_t n_heads, head_dim;
    int32_t top_k; /* in tokens; a multiple of pool */
    int32_t pool;  /* tokens that share a key: 1, or more that divide a page */
    bool rope_interleaved;
    float norm_eps;
    bool drafts_share_selection; /* later drafts attend to what the first did, and so not to each other */
} indexer_config;

typedef struct {
    int32_t n_experts, top_k;
    int32_t width, shared_width; /* inside one routed expert, and inside the shared one */
    bool normalise;
    float scale;
    int32_t first_own, n_own; /* the routed experts that a rank has, once it is sharded */
} moe_config;

/* What quantization_config implies, for dummy weights. A checkpoint's tensors decide their own formats. */
typedef struct {
    weight_format experts, experts_down, matrices;
} declared_formats;

/* Where a small batch's experts run, if they are in host memory. */
typedef enum { MISSES_AS_MEASURED, MISSES_ON_CPU, MISSES_ON_DEVICE } miss_policy;

/* A rank's place. Each of n_groups serves requests of its own, with its matrices split over group_size ranks.
 */
typedef struct {
    int32_t group_size, n_groups; /* -tp and -dp; 0 counts as 1 */
    int32_t index, group;
    bool spreads_experts; /* whole, over all the ranks */
} rank_place;

/* The tensors that are split over a group together, or not at all. */
typedef enum {
    SPLIT_NONE,
    SPLIT_KDA,
    SPLIT_MLA,
    SPLIT_GQA,
    SPLIT_DENSE,
    SPLIT_SHARED,
    SPLIT_ROUTED,
    SPLIT_HEAD,
    N_SPLITS
} split_set;

/* For requests that do not say. */
typedef struct {
    int32_t eos_ids[MAX_EOS_IDS], n_eos_ids;
    float temperature;        /* 0 for the most likely token */
    float top_p;              /* 1 for all */
    int32_t top_k;            /* 0 for all */
    float min_p;              /* 0 for all */
    float repetition_penalty; /* 1 for none */
} generation_config;

typedef struct {
    architecture architecture;
    int32_t vocab_size, hidden_size, max_positions;
    int32_t dense_width; /* inside a dense feed-forward block */
    float norm_eps;      /* of every RMS norm */
    float swiglu_limit;  /* infinity for none */
    bool ties_embeddings;
    declared_formats formats;
    /* The operator's choices, which no file makes. */
    cache_format cache;
    bool quantises_to_fp8; /* the large matrices that are stored in 16 bits or more */
    miss_policy misses;
    rank_place rank;
    bool is_split[N_SPLITS]; /* as sharding left them, which then has the rank's own counts of heads and
                                widths */
    int32_t first_kv_head, n_whole_kv_heads; /* of GQA, whose ranks may share one */

    residual_config residual;
    kda_config kda;
    mla_config mla;
    gqa_config gqa;
    rope_config rope;
    indexer_config indexer;
    moe_config moe;
    generation_config generation;
    tower_config tower;
    bool runs_tower; /* unless the operator or the checkpoint leaves it out */

    int32_t n_layers;
    int32_t n_mtp_layers; /* declared to follow the others; at most the first is run */
    int32_t max_drafts;   /* the operator's choice; above 0, layer number n_layers is run to draft tokens */
    layer_config layers[MAX_LAYERS];
} model_config;

/* The layers that are loaded and that hold state: the model's own, and then perhaps the MTP layer. */
static inline int32_t config_count_layers(const model_config *config)
{
    return config->n_layers + (config->max_drafts > 0);
}

static inline layer_config config_layer(const model_config *config, int32_t layer)
{
    return layer < config->n_layers ? config->layers[layer]
                                    : (layer_config){MIXER_MLA, FEED_FORWARD_EXPERTS, .has_indexer = true};
}

/* Whether groups exchange their rows around the routed experts, and so must step together. */
static inline bool config_exchanges_rows(const model_config *config)
{
    return config->rank.spreads_experts && config->rank.n_groups > 1;
}

static inline bool config_has_pools(const model_config *config, int32_t layer)
{
    return config_layer(config, layer).has_indexer && config->indexer.pool > 1;
}

/* Reads FOLDER/config.json, and FOLDER/generation_config.json if there is one, or else a GGUF model's
 * metadata. Absent fields take the defaults of transformers. A setting whose arithmetic glim lacks is an
 * error that names it. */
bool config_read(model_config *config, const char *folder, error *err);

/* The same, from the text of a config.json alone. */
bool config_parse(model_config *config, span json, error *err);

/* Qwen3 and Llama, whose layers are all GQA with a dense feed-forward block. */
static inline bool config_is_dense(const model_config *config)
{
    return config->architecture == ARCHITECTURE_QWEN3 || config->architecture == ARCHITECTURE_LLAMA;
}

/* As config.json spells it. */
const char *architecture_name(architecture which);
