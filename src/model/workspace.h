/* The buffers that hold a forward pass's activations, each of max_rows rows unless it says otherwise.
 * `void *` holds the activation type. */
#pragma once

#include "model/config.h"
#include "weights/formats.h"

/* c = n_heads * head_dim */
typedef struct {
    void *qkv;                       /* [3 c] */
    void *forget_low, *gate_low;     /* [head_dim] */
    float *beta;                     /* [n_heads] */
    void *forget, *gate, *heads_out; /* [c] */
} kda_buffers;

typedef struct {
    void *keys, *pool_gates; /* [head_dim] */
    float *head_weights;     /* [n_heads] */
    void *queries;           /* [n_heads, head_dim] */
} indexer_buffers;

typedef struct {
    void *q_latent;  /* [q_rank] */
    void *kv;        /* [kv_rank + rope_dim] */
    void *queries;   /* [n_heads, nope_dim + rope_dim] */
    void *absorbed;  /* [n_heads, kv_rank] */
    void *attended;  /* [n_heads, kv_rank] */
    void *heads_out; /* [n_heads, v_dim], in the memory of `absorbed` */
    indexer_buffers indexer;
} mla_buffers;

typedef struct {
    void *queries, *heads_out; /* [n_heads, head_dim] */
    void *kv;                  /* [2, n_kv_heads, head_dim] */
} gqa_buffers;

typedef struct {
    float *logits;                      /* [n_experts] */
    int32_t *ids;                       /* [top_k] */
    float *shares;                      /* [top_k] */
    int32_t *resident_ids, *absent_ids; /* [top_k] */
    /* Where groups exchange rows, the two above have rows for every group, as these do. */
    void *all_x, *all_out; /* [hidden] */
    int32_t *all_ids;
    float *all_shares;
} router_buffers;

/* Of max_logit_rows rows. */
typedef struct {
    void *x;           /* [hidden] */
    float *logits;     /* [vocab_size] */
    float *own_logits; /* a rank's part of those, if the head is split */
} head_buffers;

typedef struct {
    /* What passes from block to block. */
    void *streams;       /* [n_streams, hidden] */
    float *mix;          /* as in residual_view */
    void *x, *output;    /* [hidden]: a block's input and result */
    int32_t *selected;   /* [max_selected]: the latest indexer's positions */
    int32_t *n_selected; /* [1] */
    int32_t max_selected;
    void *hidden; /* [hidden]: what the draft layer continues from; only in a model that drafts */

    /* One block runs at a time, so these share their memory. */
    kda_buffers kda;
    mla_buffers mla;
    gqa_buffers gqa;
    router_buffers router;
    head_buffers head;
    void *joined; /* [2 hidden]: the draft layer's input */

    size_t n_bytes;
} workspace;

/* Lays the buffers out in `memory`. With null memory they are null, and n_bytes says how much they need. */
workspace workspace_lay_out(void *memory, const model_config *config, dtype type, int32_t max_rows,
                            int32_t max_logit_rows);

/* A round changes no slot. Each layer keeps its inputs here instead, to run the accepted rows again. */
typedef struct {
    struct {
        void *qkv, *forget;
        float *beta;
        void *keys, *pool_gates;
    } layers[MAX_LAYERS];
    size_t n_bytes;
} round_log;

/* As workspace_lay_out() does. */
void round_log_lay_out(round_log *log, void *memory, const model_config *config, dtype type,
                       int32_t max_rows);
/* The workspace, with a layer's part of the log in place of the buffers that all layers share. */
workspace workspace_with_log(const workspace *w, const round_log *log, int32_t layer);
