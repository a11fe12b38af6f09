/* The weights and buffers of grouped-query attention. Head counts are this rank's. */
#pragma once

#include "ops/ops.h"

typedef struct {
    matrix q;                     /* [n_heads * head_dim, hidden] */
    matrix k, v;                  /* [n_kv_heads * head_dim, hidden] */
    matrix out;                   /* [hidden, n_heads * head_dim] */
    const float *q_norm, *k_norm; /* [head_dim]; null unless has_norms */
} gqa_weights;

/* Shapes are per token. */
typedef struct {
    void *queries, *heads_out; /* [n_heads, head_dim] */
    void *kv;                  /* [2, n_kv_heads, head_dim] */
} gqa_buffers;
