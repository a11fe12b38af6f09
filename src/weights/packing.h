/* Quantised rows on the host. Any thread may call these, and nothing needs alignment. */
#pragma once

#include "weights/formats.h"

typedef struct {
    int32_t bits, group_values;
    bool has_f16_scales; /* otherwise they are BF16 */
    bool has_zeros;
} integer_scheme;

/* Finds the integer format with the largest group that divides the scheme's. False if there is none. */
bool integer_format(weight_format *format, integer_scheme scheme);

/* Repacks rows in place, from the file order of repack.h to the planes of quantised.h. Rows that are not
 * quantised are left as they are. */
void repack_rows(void *rows, weight_format format, int32_t n_rows, int32_t n_in);

/* The values of one row of a matrix in any format, with every scale applied. It is simple, not fast. */
void dequantise_matrix_row(float *to, const matrix *m, int32_t row);
