/* Takes quantised rows from the layouts of files to that of quantised.h, and back to floats. Any thread.
 *
 * `to` is one row of format_row_bytes(format, n_in), n_in is whole blocks, and nothing overlaps or needs
 * alignment. */
#pragma once

#include "weights/formats.h"

/* False unless the group is 32, 64 or 128. The scales are BF16, or else F16. */
bool int4_format(weight_format *format, int32_t group, bool has_f16_scales, bool has_zeros);

/* `from` has format_stored_bytes(format, n_in). Formats that are not quantised are copied. */
void pack_gguf_row(void *to, weight_format format, const void *from, int32_t n_in);

/* codes: [n_in / 2], the even value in the low nibble. scales: E4M3 [n_in / 16]. */
void pack_nvfp4_row(void *to, const void *codes, const void *scales, int32_t n_in);

/* codes: I32 [n_in / 8], lowest nibble first. scales: 16-bit [n_in / group]. Zero points, for a format that
 * has them, are packed eight rows to a word: `zeros` is I32 [n_in / group] for rows 8 * (row / 8) and on. */
void pack_int4_row(void *to, weight_format format, const void *codes, const void *scales, const void *zeros,
                   int64_t row, int32_t n_in);

/* The values of one row of a matrix in any format, with every scale applied. Plain, and not fast. */
void decode_matrix_row(float *to, const matrix *m, int32_t row);
