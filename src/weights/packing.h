/* Quantised rows on the host. Any thread may call these, and nothing needs alignment. */
#pragma once

#include "weights/formats.h"

/* False unless the group is 32, 64 or 128. The scales are BF16, or else F16. */
bool int4_format(weight_format *format, int32_t group, bool has_f16_scales, bool has_zeros);

/* In place, from the order of file_order.h to that of quantised.h. Other formats have only one. */
void reorder_rows(void *rows, weight_format format, int32_t n_rows, int32_t n_in);

/* The values of one row of a matrix in any format, with every scale applied. Plain, and not fast. */
void decode_matrix_row(float *to, const matrix *m, int32_t row);
