/* Helpers for rows of floats, the form in which every CPU kernel computes, whatever its tensors hold. */
#pragma once

#include "ops/cpu/vector.h"
#include "ops/ops.h"

#include <math.h>

/* `offset` counts values of `type`. */
void load_floats(float *to, const void *tensor, int64_t offset, int64_t count, dtype type);
void store_floats(void *tensor, int64_t offset, const float *from, int64_t count, dtype type);

/* Rows [first, first + n_rows) of a matrix, scales applied, as [n_rows, n_in]. */
void load_matrix_rows(float *to, const matrix *m, int32_t first, int32_t n_rows);

static inline float sigmoid(float x)
{
    return 1.0F / (1.0F + expf(-x));
}

static inline float silu(float x)
{
    return x * sigmoid(x);
}

static inline void clear_floats(float *x, int64_t count)
{
    memset(x, 0, count * sizeof *x);
}

float sum_of_squares(const float *x, int64_t count);
/* gate becomes the SwiGLU of mlp_args. It clamps by comparing, since fminf() would turn a NaN into the limit
 * and hide it. */
static inline void swiglu_floats(float *gate, const float *up, float limit, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        gate[i] = silu(gate[i] > limit ? limit : gate[i]) * (up[i] > limit    ? limit
                                                             : up[i] < -limit ? -limit
                                                                              : up[i]);
}

void scale_floats(float *x, float factor, int64_t count);

/* x = x / sqrt(mean of x^2 + eps) * weight */
void rms_norm(float *x, const float *weight, int32_t width, float eps);
void softmax(float *x, int32_t count);

/* Rotates the first rope->width channels of n_vectors vectors that start `stride` apart. */
void rotate_floats(float *x, int32_t n_vectors, int64_t stride, const rope_view *rope, int32_t position);
