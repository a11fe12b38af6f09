/* GEMMs of quantised weights with many tokens, and the operations that are made of them. */
#pragma once

#include "ops/gpu/hopper/gemm_support.cuh"
#include "ops/gpu/hopper/quant_activations.cuh"

struct large_m_part {
    expert_matrices weight, up; /* A dense GEMM has no tables, and only a gated one has `up`. */
    void *out;
    int out_stride;
    bool out_is_f32;
};

/* The parts have one format and one input. */
struct large_m_gemm {
    f16_rows x; /* with pairs interleaved */
    int n_tokens, n_parts;
    /* A gated GEMM has one part. It writes SwiGLU's results as inner_rows describes. */
    bool is_gated;
    float limit;
    int n_experts; /* 0 for a dense GEMM. With experts, the input and the results have a row for each place.
                    */
    expert_groups groups;
    float *partials; /* A dense GEMM needs quant_partials_count() values here, for split-K. */
    large_m_part parts[MAX_PROJECTIONS];
};

/* Splitting pays only while there are no more than about two tiles for each SM, of up to 256 by 128. */
inline size_t quant_partials_count(const op_context *context)
{
    return (size_t)2 * context->device->n_sms * 256 * 128;
}

/* One way to run such GEMMs: quant_large_m_wgmma.cu, or quant_large_m_mma.cu. */
struct large_m_backend {
    const char *(*unsupported_gpu)(const op_context *context);
    void (*multiply)(const large_m_gemm &product, const op_context *context);
    int (*expert_tile_tokens)(const experts_args &args, const op_context *context);
    const kernel &linear, &mlp; /* for matrices that are in BF16 or FP8, or have been expanded to BF16 */
};

/* A kernel's three functions, for any back end. */
struct large_m_operation {
    const char *(*unsupported_reason)(const large_m_backend &backend, const void *args,
                                      const op_context *context);
    size_t (*scratch_bytes)(const large_m_backend &backend, const void *args, const op_context *context);
    void (*run)(const large_m_backend &backend, const void *args, const op_context *context);
};

extern const large_m_operation large_m_linear, large_m_mlp, large_m_experts;

template <const large_m_operation &OPERATION, const large_m_backend &BACKEND>
constexpr kernel large_m_kernel(op_id op, const char *name, int32_t priority)
{
    return {op,
            name,
            priority,
            [](const void *args, const op_context *context) {
                return OPERATION.unsupported_reason(BACKEND, args, context);
            },
            [](const void *args, const op_context *context) {
                return OPERATION.scratch_bytes(BACKEND, args, context);
            },
            [](const void *args, const op_context *context) { OPERATION.run(BACKEND, args, context); }};
}
