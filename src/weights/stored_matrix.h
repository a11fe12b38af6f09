/* A matrix as a checkpoint has it, in one tensor or several, and the reading of any of its rows.
 * Any number of threads may read at once. */
#pragma once

#include "weights/shard.h"

/* Its tensors' types and shapes have been checked against its format and sides. */
typedef struct {
    weight_format format;
    int32_t n_out, n_in;
    const stored_tensor *values;
    int64_t rows_before;         /* in `values`, where a tensor stacks several matrices */
    const stored_tensor *scales; /* of safetensors' FP8, NVFP4 and INT4 */
    const stored_tensor *zeros;  /* of some INT4 */
    const stored_tensor *global; /* NVFP4's one scale */
    bool global_divides;
    /* In a slice, whose sides are n_out and n_in: where it starts, and what it leaves out of each row. */
    int32_t first_row, first_in, n_other_in;
} stored_matrix;

/* Narrows a whole matrix to one of so many equal parts of its rows, or of its columns. Those are whole
 * blocks. */
void stored_matrix_slice(stored_matrix *m, bool of_columns, int32_t index, int32_t n_parts);

/* For FP8's scales to apply, it starts on one of theirs. */
typedef struct {
    int32_t first, count;
} row_range;

/* As the data of a `matrix` of those rows, except that quantised ones are in file order. */
bool stored_matrix_read(const stored_matrix *m, row_range r, void *rows, error *err);
/* As that matrix's scales. */
bool stored_matrix_read_scales(const stored_matrix *m, row_range r, float *scales, error *err);
/* As F32, with every scale applied. Any range will do. */
bool stored_matrix_read_floats(const stored_matrix *m, row_range r, float *values, error *err);
