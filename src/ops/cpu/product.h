/* Rows times a matrix in any format. A panel of weights is decoded once, and then meets many rows. */
#pragma once

#include "ops/cpu/tasks.h"

enum { PANEL_ROWS = 16, NIBBLE_ROWS = 96 };

/* On this thread: out[n_rows, n_outs] = x[n_rows, n_in] . (weight's rows from first_out)^T.
 * `panel` is room for PANEL_ROWS * n_in floats. */
void multiply_floats(float *out, const float *x, int32_t n_rows, const matrix *weight, int32_t first_out,
                     int32_t n_outs, float *panel);

/* What project() takes from the start of the scratch. */
size_t project_scratch_bytes(int32_t n_in, const op_context *context);

/* On all threads: one projection, whose x holds `x_type`. */
void project(const projection *p, int32_t n_rows, dtype x_type, const op_context *context);

typedef struct {
    projection projection;
    int32_t n_rows; /* at least one */
} rows_product;

/* The same for several of one shape. With 4-bit weights and up to NIBBLE_ROWS in all, the threads meet once
 * for all of them. */
void project_together(const rows_product *products, int32_t count, dtype x_type, const op_context *context);
