/* A model's weights as the forward pass reads them, and the two steps that bring them to a device:
 * describing, which touches no weight, and loading. Pointers are device memory, and null until loaded;
 * parts that a layer lacks stay zero. Matrix shapes are [outputs, inputs]. */
#pragma once

#include "model/config/config.h"
#include "model/drafters/dflash.h"
#include "model/layers/gqa.h"
#include "model/layers/kda.h"
#include "model/layers/mla.h"
#include "model/layers/mlp.h"
#include "model/layers/moe.h"
#include "ops/dispatch.h"
#include "weights/checkpoint.h"

/* The weights that make a block's input from the residual: a norm, and with mHC its projection as well. */
typedef struct {
    const float *norm;  /* [hidden] */
    matrix projection;  /* [2 n_streams + n_streams^2, n_streams * hidden] */
    const float *scale; /* [3] */
    const float *base;  /* [projection.n_out] */
} mix_weights;

/* The MTP layer's weights, apart from its attention and experts. */
typedef struct {
    const float *token_norm, *hidden_norm; /* [hidden] */
    matrix eh_proj;                        /* [hidden, 2 hidden]: of the embedding, then the hidden state */
    const float *final_norm;               /* [hidden] */
} mtp_weights;

typedef struct {
    mix_weights before_mixer;
    kda_weights kda;
    mla_weights mla;
    indexer_weights indexer;
    gqa_weights gqa;
    mix_weights before_feed_forward;
    mlp_weights mlp; /* the dense block, or the shared expert */
    moe_weights moe;
    mtp_weights mtp;
    conv_weights mixer_conv, feed_forward_conv;
} layer_weights;

typedef struct {
    matrix weight;
    const float *bias; /* null for none */
} biased_matrix;

typedef struct {
    const float *attention_norm, *mlp_norm; /* [width] */
    const float *q_norm, *k_norm;           /* [width / n_heads] */
    biased_matrix qkv, out, gate, up, down;
} vision_block_weights;

typedef struct {
    biased_matrix patch;          /* its rows are padded with zeros */
    vision_block_weights *blocks; /* [depth], in host memory */
    const float *final_norm;
    biased_matrix downsample; /* [out_width, width x a token's patches] */
    matrix projection;        /* [out_width, out_width] */
    const float *merger_norm, *merger_norm_bias;
    mlp_weights merger;
} vision_weights;

typedef struct {
    matrix embedding;              /* [vocab, hidden]; never FP8 */
    matrix lm_head;                /* [vocab, hidden]; the embedding itself when they are tied */
    const float *final_norm;       /* [hidden] */
    const float *rope_frequencies; /* [rope.width / 2]; null without RoPE */
    layer_weights *layers;         /* [config_count_layers()], in host memory */
    vision_weights vision;         /* unset unless has_vision */
    bool has_vision;
    dflash_weights draft;            /* set only in a draft model's own weights */
    struct draft_model *draft_model; /* null without one; only the last pipeline stage loads it */
    int32_t n_resident, n_offloaded; /* of the rank's routed experts in each layer */
    size_t device_bytes, host_bytes; /* what loading allocates */
    struct weights_source *source;   /* private */
} model_weights;

/* Checks the name, type and shape of every tensor in the folder's checkpoint, logs what becomes of them,
 * and returns formats and shapes without data. A null folder describes dummy weights, which need only the
 * config. The config is copied. */
model_weights *weights_describe(const model_config *config, const char *folder, dtype activations,
                                error *err);

/* The config, with parallel.is_split filled in. The forward pass must use this copy. */
const model_config *weights_config(const model_weights *weights);

/* Before loading: leaves so many of each layer's routed experts in host memory. */
void weights_offload_experts(model_weights *weights, int32_t n_offloaded);
/* What one routed expert of a layer takes, with its scales. */
size_t weights_expert_bytes(const moe_weights *moe);

/* Allocates device_bytes and host_bytes for the dispatcher's device, fills them, sets the pointers, and
 * waits. Call it once; after a failure the weights can only be freed. The device must outlive them. */
bool weights_load(model_weights *weights, dispatcher *ops, error *err);

/* The open checkpoint, or null for dummy weights. It may be asked for only before loading. */
const checkpoint *weights_checkpoint(const model_weights *weights);

/* Accepts null, and weights that were never loaded. */
void weights_free(model_weights *weights);
