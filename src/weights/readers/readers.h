/* The readers behind stored_matrix.h, one for each arrangement. Their row ranges count from the start of the
 * whole matrix, not of the slice. */
#pragma once

#include "weights/stored_matrix.h"

static inline int32_t stored_whole_inputs(const stored_matrix *m)
{
    return m->n_in + m->n_other_in;
}

/* A rectangle of a tensor whose rows have row_bytes each. */
typedef struct {
    int64_t row_bytes;
    int64_t first_row, n_rows;
    int64_t first_byte, n_bytes; /* of each row */
} tensor_window;

typedef struct {
    uint8_t *memory; /* the caller frees this, even after a failure */
    const uint8_t *first;
    int64_t stride;
} window_bytes;

/* Without a tensor, this succeeds and leaves `first` null. */
bool stored_read_window(const stored_tensor *tensor, tensor_window window, window_bytes *out, error *err);

static inline const uint8_t *window_row(const window_bytes *w, int64_t row)
{
    return w->first + row * w->stride;
}

bool stored_read_planes(const stored_matrix *m, row_range r, uint8_t *rows, error *err);
/* For both GPTQ and AWQ. */
bool stored_read_transposed(const stored_matrix *m, row_range r, uint8_t *rows, error *err);
/* Either output may be null. */
bool stored_read_mxfp8(const stored_matrix *m, row_range r, uint8_t *rows, float *scales, error *err);
