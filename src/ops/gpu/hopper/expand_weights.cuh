/* Writes BF16 copies of matrices in other formats, for the BF16 GEMM to read. */
#pragma once

#include "ops/gpu/simt.cuh"

struct expansion_list {
    int count;
    matrix from[MAX_PROJECTIONS];
    bf16 *to[MAX_PROJECTIONS];

    /* Lists a matrix that is quantised, F16 or F32, with a multiple of 32 inputs. Returns the copy that it
     * will have in `room`. */
    matrix add(const matrix &weight, bf16 *room)
    {
        from[count] = weight;
        to[count++] = room;
        return {.format = FORMAT_BF16, .n_out = weight.n_out, .n_in = weight.n_in, .data = room};
    }
};

/* The next kernel may read the copies even before its pdl_wait(), as it would any weights. */
void expand_weights(const expansion_list &list, const op_context *context);
