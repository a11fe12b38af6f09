/* The conditions under which the tuned GEMM kernels take a matrix, and helpers that they share. */
#pragma once

#include "ops/gpu/hopper/mbarrier.cuh"
#include "ops/gpu/portable/expert_groups.cuh"

inline const char *unsupported_matrix(const matrix &weight, const op_context *context)
{
    if (const char *reason = require_mma_sync(context))
        return reason;
    if (weight.format != FORMAT_BF16 && weight.format != FORMAT_FP8_BLOCK)
        return "it takes BF16 and block-FP8 weights";
    return weight.n_in % 16 ? "a matrix's input width must be a multiple of 16" : nullptr;
}

inline const char *unsupported_inputs(const linear_args &args)
{
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++)
        if (part->x_stride % 8 || part->x_group_stride % 8)
            return "input rows and heads must start on 16 bytes";
    return nullptr;
}

inline const char *unsupported_linear(const linear_args &args, const op_context *context)
{
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++)
        if (const char *reason = unsupported_matrix(part->weight, context))
            return reason;
    return unsupported_inputs(args);
}

inline const char *unsupported_mlp(const matrix &gate, const matrix &up, const matrix &down,
                                   const op_context *context)
{
    if (gate.format != up.format)
        return "gate and up must have one format";
    const char *reason = unsupported_matrix(gate, context);
    return reason ? reason : unsupported_matrix(down, context);
}

inline const char *unsupported_experts(const experts_args &args, const op_context *context)
{
    const char *reason = unsupported_grouping(args);
    return reason ? reason : unsupported_mlp(args.gate.arena, args.up.arena, args.down.arena, context);
}

HOST_DEVICE int64_t matrix_row_bytes(const matrix &weight)
{
    return (int64_t)weight.n_in * format_value_bytes(weight.format);
}

/* Both halves of `factors` hold the same one. */
DEVICE uint4 multiply_bf16x8(uint4 values, uint32_t factors)
{
    return make_uint4(multiply_bf16x2(values.x, factors), multiply_bf16x2(values.y, factors),
                      multiply_bf16x2(values.z, factors), multiply_bf16x2(values.w, factors));
}

/* The row of scales that covers output `row`. */
DEVICE const float *scales_of_row(const matrix &weight, int row)
{
    return weight.scales + row / FP8_BLOCK * CEIL_DIV(weight.n_in, FP8_BLOCK);
}

DEVICE matrix expert_matrix(const expert_matrices &experts, int expert)
{
    matrix weight = experts.arena;
    weight.data = experts.table[expert].data;
    weight.scales = experts.table[expert].scales;
    return weight;
}
