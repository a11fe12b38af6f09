/* A model's weights as the forward pass reads them, and the two steps that bring them to a device:
 * describing, which touches no weight, and loading. Pointers are device memory, and null until loaded;
 * parts that a layer lacks stay zero. Matrix shapes are [outputs, inputs]. */
#pragma once

#include "model/config.h"
#include "ops/dispatch.h"

/* What makes a block's input from the residual. With one stream there is only `norm`. */
typedef struct {
    const float *norm;  /* [hidden] */
    matrix projection;  /* [2 n_streams + n_streams^2, n_streams * hidden] */
    const float *scale; /* [3] */
    const float *base;  /* [projection.n_out] */
} mix_weights;

/* c = n_heads * head_dim */
typedef struct {
    matrix q, k, v;          /* [c, hidden] */
    matrix forget_a, gate_a; /* [head_dim, hidden] */
    matrix forget_b, gate_b; /* [c, head_dim] */
    matrix beta;             /* [n_heads, hidden] */
    matrix out;              /* [hidden, c] */
    const float *taps;       /* [3 c, n_taps]: of q, then k, then v */
    const float *a_log;      /* [n_heads] */
    const float *dt_bias;    /* [c] */
    const float *norm;       /* [head_dim] */
} kda_weights;

typedef struct {
    matrix q_a;           /* [q_rank, hidden] */
    matrix q_b;           /* [n_heads * (nope_dim + rope_dim), q_rank] */
    matrix kv_a;          /* [kv_rank + rope_dim, hidden] */
    matrix k_up;          /* [n_heads * kv_rank, nope_dim], in the activation type */
    matrix v_up;          /* [n_heads * v_dim, kv_rank], in the activation type */
    matrix out;           /* [hidden, n_heads * v_dim] */
    const float *q_norm;  /* [q_rank] */
    const float *kv_norm; /* [kv_rank] */
} mla_weights;

typedef struct {
    matrix query;                  /* [n_heads * head_dim, q_rank] */
    matrix key;                    /* [head_dim, hidden] */
    matrix head_weights;           /* [n_heads, hidden] */
    const float *norm, *norm_bias; /* [head_dim] */
    matrix pool_gate;              /* [head_dim, hidden]; Flash only, and of no effect in pools of 1 */
    const float *pool_bias;        /* [pool, head_dim]; likewise */
} indexer_weights;

typedef struct {
    matrix q;                     /* [n_heads * head_dim, hidden] */
    matrix k, v;                  /* [n_kv_heads * head_dim, hidden] */
    matrix out;                   /* [hidden, n_heads * head_dim] */
    const float *q_norm, *k_norm; /* [head_dim]; Qwen3 only */
} gqa_weights;

typedef struct {
    matrix gate, up; /* [width, hidden] */
    matrix down;     /* [hidden, width] */
} mlp_weights;

typedef struct {
    expert_matrices gate, up, down;
} expert_set;

typedef struct {
    matrix router;            /* [n_experts, hidden] */
    const float *router_bias; /* [n_experts] */
    /* As loaded, the resident experts are the first. The absent ones and their tables are one range of host
     * memory. */
    expert_set resident, absent;
    const uint8_t *absent_start;
    size_t absent_bytes;
} moe_weights;

/* What the MTP layer has around its blocks. */
typedef struct {
    const float *token_norm, *hidden_norm; /* [hidden] */
    matrix join;                           /* [hidden, 2 hidden]: of the embedding, then the hidden state */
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
} layer_weights;

typedef struct {
    matrix weight;
    const float *bias; /* null for none */
} biased_matrix;

typedef struct {
    const float *attention_norm, *mlp_norm; /* [width] */
    const float *q_norm, *k_norm;           /* [width / n_heads] */
    biased_matrix qkv, out, gate, up, down;
} tower_block_weights;

typedef struct {
    biased_matrix patch;         /* its rows are padded with zeros */
    tower_block_weights *blocks; /* [depth], in host memory */
    const float *final_norm;
    biased_matrix downsample; /* [out_width, width x a token's patches] */
    matrix projection;        /* [out_width, out_width] */
    const float *merger_norm, *merger_norm_bias;
    mlp_weights merger;
} tower_weights;

typedef struct {
    matrix embedding;              /* [vocab, hidden]; never FP8 */
    matrix head;                   /* [vocab, hidden]; the embedding itself when they are tied */
    const float *final_norm;       /* [hidden] */
    const float *rope_frequencies; /* [rope.width / 2]; null without RoPE */
    layer_weights *layers;         /* [config_count_layers()], in host memory */
    tower_weights tower;           /* unset unless has_tower */
    bool has_tower;
    int32_t n_resident, n_absent;    /* of the rank's routed experts in each layer */
    size_t device_bytes, host_bytes; /* what loading allocates */
    struct weights_source *source;   /* private */
} model_weights;

/* Checks the name, type and shape of every tensor in the folder's checkpoint, logs what becomes of them,
 * and returns formats and shapes without data. A null folder describes dummy weights, which need only the
 * config. The config is copied. */
model_weights *weights_describe(const model_config *config, const char *folder, dtype activations,
                                error *err);

/* The config of the rank's share, which is what the forward pass needs. */
const model_config *weights_config(const model_weights *weights);

/* Before loading: leaves so many of each layer's routed experts in host memory. */
void weights_leave_absent(model_weights *weights, int32_t n_absent);
/* What one routed expert of a layer takes, with its scales. */
size_t expert_bytes(const moe_weights *moe);

/* Allocates device_bytes and host_bytes for the dispatcher's device, fills them, sets the pointers, and
 * waits. Call it once; after a failure the weights can only be freed. The device must outlive them. */
bool weights_load(model_weights *weights, dispatcher *ops, error *err);

/* Appends some loaded values that all ranks and all quantisations of a model share, and other models do not.
 */
bool weights_sample(const model_weights *weights, buffer *sample, error *err);

/* Accepts null, and weights that were never loaded. */
void weights_free(model_weights *weights);
