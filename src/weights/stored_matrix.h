/* A matrix as a checkpoint stores it, in one tensor or several, and the reading of any range of its rows.
 * Any number of threads may read at once. */
#pragma once

#include "weights/shard.h"

/* How the tensors of an [N, K] matrix are arranged. G is the number of scales in a row. */
typedef enum {
    /* One tensor of whole rows: floats, GGUF blocks, or FP8 with its block scales beside it. */
    ARRANGED_AS_ROWS,
    /* Codes [N, K] packed along K, scales [N, G], and any zero points [N, G] packed along N. */
    ARRANGED_AS_PLANES,
    /* Codes [K, N] packed along K, scales [G, N], and zero points [G, N] packed along N. */
    ARRANGED_AS_GPTQ,
    /* The same, except that the codes too are packed along N, and both in the order 0, 2, 4, 6, 1, 3, 5, 7.
     */
    ARRANGED_AS_AWQ,
    /* E4M3 codes [N, K] and E8M0 scales [N, K / 32], which become block FP8 as they are read. */
    ARRANGED_AS_MXFP8,
    /* Two tensors [N, 3, ...], the two frames of a 3D convolution's kernel, which a row interleaves. */
    ARRANGED_AS_FRAMES,
} stored_arrangement;

/* The types and shapes of its tensors have been checked against its format and its sizes. */
typedef struct {
    weight_format format;
    int32_t n_out, n_in;
    stored_arrangement arrangement;
    const stored_tensor *values;
    int64_t rows_before; /* in `values`, where one tensor stacks several matrices */

    /* Each of these is null in a matrix that has no such tensor. */
    const stored_tensor *scales, *zeros;
    const stored_tensor *global;       /* NVFP4's one scale for the whole matrix */
    const stored_tensor *group_index;  /* GPTQ's g_idx */
    const stored_tensor *second_frame; /* with ARRANGED_AS_FRAMES */

    /* The values that share a stored scale. A multiple of the format's group, whose scales then repeat. */
    int32_t group_values;
    bool global_divides;     /* as in compressed-tensors; ModelOpt's multiplies */
    bool has_signed_codes;   /* two's complement, where most formats add half the range */
    bool zeros_are_one_less; /* as GPTQ's first version stores them */

    /* In a slice, whose sizes are n_out and n_in: where it starts, and how many values of a row it lacks. */
    int32_t first_row, first_in, n_other_in;
} stored_matrix;

/* Narrows a whole matrix to one of n_parts equal parts of its rows, or of its columns. The parts must be
 * whole blocks. */
void stored_matrix_slice(stored_matrix *m, bool of_columns, int32_t index, int32_t n_parts);

/* In block FP8, a range must start at a multiple of FP8_BLOCK rows. */
typedef struct {
    int32_t first, count;
} row_range;

/* Reads the `data` of a `matrix` of those rows. Quantised rows come in the file order of repack.h. */
bool stored_matrix_read(const stored_matrix *m, row_range r, void *rows, error *err);
/* Reads the `scales` of that matrix. */
bool stored_matrix_read_scales(const stored_matrix *m, row_range r, float *scales, error *err);
/* Reads any range of rows as F32, with every scale applied. */
bool stored_matrix_read_floats(const stored_matrix *m, row_range r, float *values, error *err);
