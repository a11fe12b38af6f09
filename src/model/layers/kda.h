/* The weights and buffers of Kimi delta attention. Below, c is this rank's n_heads times head_dim. */
#pragma once

#include "ops/ops.h"

typedef struct {
    matrix q, k, v;           /* [c, hidden] */
    matrix forget_a, gate_a;  /* [head_dim, hidden]: the first halves of two low-rank projections */
    matrix forget_b, gate_b;  /* [c, head_dim]: their second halves */
    matrix beta;              /* [n_heads, hidden] */
    matrix out;               /* [hidden, c] */
    const float *conv_weight; /* [3 c, conv_kernel_size]: for q, then k, then v */
    const float *a_log;       /* [n_heads] */
    const float *dt_bias;     /* [c] */
    const float *norm;        /* [head_dim] */
} kda_weights;

/* The inputs of the recurrence, which a verify step saves. Shapes are per token. */
typedef struct {
    void *qkv;    /* [3 c] */
    void *forget; /* [c] */
    float *beta;  /* [n_heads] */
} kda_inputs;

typedef struct {
    kda_inputs inputs;
    void *forget_low, *gate_low; /* [head_dim] */
    void *gate, *heads_out;      /* [c] */
} kda_buffers;
