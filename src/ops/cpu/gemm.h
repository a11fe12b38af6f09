/* The CPU's reference GEMM, for weights in any format. A panel of weights is dequantised once, and then
 * multiplied by many tokens. */
#pragma once

#include "ops/cpu/tasks.h"

enum { PANEL_ROWS = 16, NIBBLE_ROWS = 96 };

/* On this thread: out[n_tokens, n_outs] = x[n_tokens, n_in] . (weight's rows from first_out)^T.
 * `panel` is scratch for PANEL_ROWS * n_in floats. */
void multiply_floats(float *out, const float *x, int32_t n_tokens, const matrix *weight, int32_t first_out,
                     int32_t n_outs, float *panel);

/* project() uses this much from the start of the scratch memory. */
size_t project_scratch_bytes(int32_t n_in, const op_context *context);

/* Runs one projection on all threads. Its x holds `x_type`. */
void project(const projection *p, int32_t n_tokens, dtype x_type, const op_context *context);

typedef struct {
    projection projection;
    int32_t n_tokens; /* at least one */
} rows_product;

/* Runs several projections of one shape. With 4-bit weights and up to NIBBLE_ROWS tokens in all, they share
 * one parallel region. */
void project_together(const rows_product *products, int32_t count, dtype x_type, const op_context *context);
