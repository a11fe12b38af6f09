/* What a checkpoint's config.json and generation_config.json say, validated, in one form for every
 * architecture. All sizes are the whole model's, whatever the parallel layout. */
#pragma once

#include "model/architectures/architecture.h"
#include "model/vision/vision_config.h"
#include "weights/formats.h"

enum { MAX_LAYERS = 256, MAX_EOS_IDS = 16 };

/* A mixer is the block of a layer that mixes tokens: some kind of attention. */
typedef enum { MIXER_KDA, MIXER_MLA, MIXER_GQA, N_MIXERS } mixer_kind;
typedef enum { FEED_FORWARD_DENSE, FEED_FORWARD_EXPERTS, N_FEED_FORWARDS } feed_forward_kind;

/* config_fingerprint() hashes the bytes of the following structs, so that a new field is covered without
 * being listed anywhere. Padding would make those bytes unpredictable, so it is an error here, and booleans
 * take four bytes like the other fields. A struct is all zeros in a model that lacks its block. */
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

typedef int32_t config_flag;

typedef struct {
    mixer_kind mixer;
    feed_forward_kind feed_forward;
    /* Only MLA layers have an indexer. One without it reuses the top-k indices of the layer before it. */
    config_flag has_indexer;
} layer_config;

/* Manifold-constrained hyper-connections (mHC) replace the residual with several parallel streams. */
typedef struct {
    int32_t n_streams; /* 1 for a plain residual, which has no mixing weights */
    int32_t sinkhorn_iters;
    float mix_eps;
} residual_config;

/* Kimi delta attention, a gated linear attention. */
typedef struct {
    int32_t n_heads, head_dim, conv_kernel_size;
    float gate_bound; /* the lower bound of the forget gate's logarithm */
} kda_config;

/* Multi-head latent attention. */
typedef struct {
    int32_t n_heads, q_rank, kv_rank;
    int32_t nope_dim, rope_dim, v_dim; /* per head; rope_dim is 0 without RoPE */
    config_flag rope_interleaved;
} mla_config;

/* Grouped-query attention. */
typedef struct {
    int32_t n_heads, n_kv_heads, head_dim;
    config_flag has_norms; /* each query head and key head is RMS-normalised */
} gqa_config;

/* Llama 3's RoPE scaling looks at how many full rotations a channel pair makes in `original_positions`. Below
 * low_freq_factor its frequency is divided by `factor`, above high_freq_factor it is left alone, and in
 * between the two are interpolated. */
typedef struct {
    int32_t width; /* mla.rope_dim, or gqa.head_dim */
    float theta;
    float factor; /* 0 without scaling, as are the following fields */
    float low_freq_factor, high_freq_factor;
    int32_t original_positions;
} rope_config;

/* The indexer of sparse attention (DSA) scores the cached tokens and keeps the top k for each query. RoPE
 * applies to the first mla.rope_dim channels of its heads. */
typedef struct {
    int32_t n_heads, head_dim;
    int32_t top_k; /* in tokens; a multiple of `pool` */
    int32_t pool;  /* consecutive tokens that are compressed into one key; it divides a page */
    config_flag rope_interleaved;
    float norm_eps;
    config_flag has_pool_weights; /* the checkpoint has the compression's tensors, even if `pool` is 1 */
    /* Later MTP draft steps reuse the first step's top-k indices, and so do not attend to each other. */
    config_flag drafts_share_selection;
} indexer_config;

typedef struct {
    int32_t n_experts, top_k;
    int32_t width, shared_width; /* the intermediate sizes of one routed expert and of the shared expert */
    config_flag normalise;       /* the top-k weights are divided by their sum */
    float scale;
} moe_config;

#pragma GCC diagnostic pop

/* How tensors named qweight are packed. GPTQ's first version stores each zero point less one. */
typedef enum { PACKING_NONE, PACKING_GPTQ_OR_AWQ, PACKING_GPTQ_V2 } qweight_packing;

/* What quantization_config says. */
typedef struct {
    /* Only dummy weights use these, because a real checkpoint's tensors state their own formats. */
    weight_format experts, experts_down, matrices;
    qweight_packing packing;
    bool is_symmetric; /* the zero points beside a qweight are all the middle code */
} declared_formats;

/* Defaults for requests that do not set these. */
typedef struct {
    int32_t eos_ids[MAX_EOS_IDS], n_eos_ids;
    float temperature;        /* 0 for greedy decoding */
    float top_p;              /* 1 disables it */
    int32_t top_k;            /* 0 disables it */
    float min_p;              /* 0 disables it */
    float repetition_penalty; /* 1 disables it */
    float presence_penalty, frequency_penalty;
    bool keeps_special_tokens;
    int32_t max_new_tokens; /* the operator's limit on every request's output; 0 for none */
} generation_config;

typedef struct checkpoint_config {
    /* These do not affect the KV cache or recurrent state that given input embeddings produce, so they are
     * left out of the fingerprint. */
    const model_architecture *architecture;
    int32_t max_positions;
    int32_t n_mtp_layers; /* as declared; they follow the decoder layers, and only the first is ever run */
    bool ties_embeddings;
    declared_formats formats;
    generation_config generation;
    vision_config vision;

    /* Everything from here to the end is in the fingerprint, and must be made of four-byte fields. */
    int32_t vocab_size, hidden_size;
    int32_t dense_width; /* the intermediate size of a dense MLP */
    float norm_eps;      /* of every RMS norm */
    float swiglu_limit;  /* infinity if SwiGLU's inputs are not clamped */
    residual_config residual;
    kda_config kda;
    mla_config mla;
    gqa_config gqa;
    rope_config rope;
    indexer_config indexer;
    moe_config moe;
    int32_t n_layers;
    layer_config layers[MAX_LAYERS]; /* keep this last */
} checkpoint_config;
