/* The weights of a SwiGLU feed-forward network. */
#pragma once

#include "ops/ops.h"

typedef struct {
    matrix gate, up; /* [width, hidden] */
    matrix down;     /* [hidden, width] */
} mlp_weights;
