/* GEMV for offloaded experts: a few tokens times some rows of a weight matrix, on the calling thread.
 *
 * Quantised weights meet activations that are quantised to INT8, as in llama.cpp, so that the products are
 * integer dot products. Every 16 activations have a scale of their own, where llama.cpp has one for 32 or
 * 256. BF16 and FP8 weights meet F32 activations. A token's results do not depend on the other tokens. */
#pragma once

#include "weights/formats.h"

enum { GEMV_MAX_TOKENS = 32 };

typedef struct {
    matrix weight;
    int32_t first_out, n_outs; /* the rows of the weight to use */
    int32_t n_tokens;          /* at most GEMV_MAX_TOKENS */
    const void *const *inputs; /* [n_tokens], as gemv_prepare() wrote them */
    float *out;                /* [n_tokens, out_stride], of which the first n_outs columns are written */
    int64_t out_stride;
} gemv_args;

/* The INT8 part of gemv_prepare() and gemv(), for one instruction set. */
typedef struct {
    const char *name;
    void (*quantise)(void *to, const float *x, int32_t first, int32_t count, int32_t n_in);
    void (*multiply)(const gemv_args *args);
} int8_routines;

enum { MAX_INT8_ROUTINES = 2 };

/* Lists those that this processor runs, fastest first, and returns their number, which may be zero. */
int32_t list_int8_routines(const int8_routines *list[MAX_INT8_ROUTINES]);

/* Returns the fastest, or null. */
const int8_routines *best_int8_routines(void);

/* Returns why gemv() cannot take this weight, or null. */
const char *gemv_unsupported_reason(const int8_routines *routines, const matrix *weight);

/* The size of one token's prepared activations, which must be aligned to 64 bytes. It is a multiple of that.
 */
size_t gemv_input_bytes(const matrix *weight);

/* Writes `count` activations of one token, starting with number `first`, in the form that gemv() reads. Both
 * are multiples of RUN_VALUES, and `x` points to the first of them. Threads may write separate ranges at
 * once. The form depends only on the weight's n_in, and on whether it is quantised. */
void gemv_prepare(const int8_routines *routines, void *to, const float *x, int32_t first, int32_t count,
                  const matrix *weight);

/* out[token][j] = inputs[token] . (row first_out + j of the weight) */
void gemv(const int8_routines *routines, const gemv_args *args);
