/* Builders for the arguments of op_linear(). Projections of the same input should share one operation,
 * because a decode step on a GPU pays for every kernel launch. */
#pragma once

#include "base/error.h"
#include "ops/ops.h"

/* out = x . weight^T, where the rows of both x and out are contiguous. */
static inline projection projection_of(matrix weight, const void *x, void *out)
{
    return (projection){
        .weight = weight, .x = x, .out = out, .x_stride = weight.n_in, .out_stride = weight.n_out};
}

static inline projection projection_to_f32(matrix weight, const void *x, float *out)
{
    projection p = projection_of(weight, x, out);
    p.out_is_f32 = true;
    return p;
}

static inline void linear_add(linear_args *linear, projection part)
{
    INVARIANT(linear->n_parts < MAX_PROJECTIONS);
    linear->parts[linear->n_parts++] = part;
}
