/* The weights and buffers of sparse multi-head latent attention, and of its indexer. */
#pragma once

#include "ops/ops.h"

typedef struct {
    matrix q_a;  /* [q_rank, hidden] */
    matrix q_b;  /* [n_heads * (nope_dim + rope_dim), q_rank] */
    matrix kv_a; /* [kv_rank + rope_dim, hidden] */
    /* The two halves of kv_b_proj, in the activation type. vLLM calls them W_UK and W_UV. */
    matrix k_up;          /* [n_heads * kv_rank, nope_dim] */
    matrix v_up;          /* [n_heads * v_dim, kv_rank] */
    matrix out;           /* [hidden, n_heads * v_dim] */
    const float *q_norm;  /* [q_rank] */
    const float *kv_norm; /* [kv_rank] */
} mla_weights;

typedef struct {
    matrix query;                  /* [n_heads * head_dim, q_rank] */
    matrix key;                    /* [head_dim, hidden] */
    matrix head_weights;           /* [n_heads, hidden] */
    const float *norm, *norm_bias; /* [head_dim] */
    /* These weight the keys in a pool. They exist if has_pool_weights, and are unused if `pool` is 1. */
    matrix pool_gate;       /* [head_dim, hidden] */
    const float *pool_bias; /* [pool, head_dim] */
} indexer_weights;

/* What the indexer adds to its cache, which a verify step saves. Shapes here and below are per token. */
typedef struct {
    void *keys, *pool_gates; /* [head_dim] */
} indexer_inputs;

/* What ranks exchange in order to attend with each other's heads. A token has a row here for each rank of the
 * group, with that rank's heads, and each pair of buffers takes turns as source and destination. */
typedef struct {
    void *own_rope;   /* [n_heads, rope_dim], with one row a token: the rotary part of this rank's queries */
    void *latents[2]; /* [n_heads, kv_rank] */
    void *ropes[2];   /* [n_heads, rope_dim] */
    float *lse[2];    /* [n_heads] */
} head_exchange_buffers;

/* What ranks exchange in order to select from a sharded KV cache. */
typedef struct {
    batch_token *own_info;      /* [1] */
    int32_t *keys, *all_keys;   /* [top_k / pool], of this rank and of each rank */
    float *logits, *all_logits; /* likewise */
    int32_t *counts;            /* [1] */
} candidate_buffers;

/* Room for one layer's latents or index keys of the prefill chunks' contexts. Shapes here are not per token.
 */
typedef struct {
    int32_t max_pages, tile_pages;
    /* The bytes that gathering sends for each page, and that it saves for each token. */
    int64_t page_cost, token_saving;
    uint8_t *pages;     /* [max_pages] whole pages */
    uint8_t *sent;      /* [tile_pages] of this rank's shards */
    uint8_t *received;  /* [n_shards, tile_pages] */
    uint64_t *checksum; /* which `pack` needs, and nothing reads */
} gathered_cache_buffers;

typedef struct {
    void *q_latent;  /* [q_rank] */
    void *kv;        /* [kv_rank + rope_dim] */
    void *queries;   /* [n_heads, nope_dim + rope_dim] */
    void *absorbed;  /* [n_heads, kv_rank]: the queries in the latent space */
    void *attended;  /* [n_heads, kv_rank]: attention's output in the latent space */
    void *heads_out; /* [n_heads, v_dim]; it reuses the memory of `absorbed` */

    indexer_inputs index_inputs;
    float *index_weights; /* [indexer.n_heads] */
    void *index_queries;  /* [indexer.n_heads, indexer.head_dim] */

    head_exchange_buffers exchange;
    candidate_buffers candidates;
    gathered_cache_buffers gathered;
} mla_buffers;
