/* What the decode and prefill kernels of mHC (the operation `mix`, with four residual streams) share.
 *
 * The blocks of a cluster split a token's columns. All that they need from each other is one set of sums: the
 * projections, and the streams' products with each other. The products' trace gives the norm before the
 * projection, and pre^T products pre gives the norm of x, so one exchange serves for both. */
#pragma once

#include "ops/gpu/hopper/warp.cuh"
#include "ops/gpu/mhc_streams.cuh"

constexpr int WARP_COLUMNS = 64;
constexpr int PROJECTIONS = STREAMS + MIX_LOGITS;

struct __align__(16) row_sums
{
    float projected[PROJECTIONS];
    float products[STREAMS][STREAMS];
};

constexpr int SUM_VECTORS = sizeof(row_sums) / sizeof(float4);

DEVICE float4 &sum_vector(row_sums *sums, int index)
{
    return reinterpret_cast<float4 *>(sums)[index];
}

DEVICE void accumulate(float4 &sum, float4 term)
{
    sum = make_float4(sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w);
}

/* What turns a normalised projection into its logit. */
struct logit_term {
    float scale, base;
};

/* Loads the term of projection threadIdx.x, if there is one. */
DEVICE logit_term load_logit_term(const mix_args &args)
{
    int out = MIN((int)threadIdx.x, PROJECTIONS - 1);
    return {args.scale[MIN(out / STREAMS, 2)], args.base[out]};
}

DEVICE float inverse_rms_of_streams(const row_sums &sums, const mix_args &args)
{
    float squares = (sums.products[0][0] + sums.products[1][1]) + (sums.products[2][2] + sums.products[3][3]);
    return rsqrtf(__fdividef(squares, (float)(STREAMS * args.residual.width)) + args.norm_eps);
}

DEVICE float logit(int out, const row_sums &sums, const logit_term *terms, const mix_args &args)
{
    return sums.projected[out] * terms[out].scale * inverse_rms_of_streams(sums, args) + terms[out].base;
}

/* x = norm * sum over i of shares[i] * stream i. */
DEVICE void share_streams(float (&shares)[STREAMS], const row_sums &sums, const logit_term *terms,
                          const mix_args &args)
{
    float squares = 0.0F;
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
        shares[i] = sigmoid(logit(i, sums, terms, args)) + args.residual.mix_eps;
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        float product = 0.0F;
#pragma unroll
        for (int j = 0; j < STREAMS; j++)
            product += sums.products[i][j] * shares[j];
        squares += shares[i] * product;
    }
    /* Streams that cancel can leave a rounding error below zero. */
    float inverse_rms = rsqrtf(__fdividef(fabsf(squares), (float)args.residual.width) + args.norm_eps);
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
        shares[i] *= inverse_rms;
}

DEVICE void store_mix_logits(int64_t row, const row_sums &sums, const logit_term *terms, const mix_args &args)
{
    if (threadIdx.x < MIX_LOGITS)
        args.residual.mix[row * MIX_LOGITS + threadIdx.x] =
            logit(STREAMS + (int)threadIdx.x, sums, terms, args);
}

DEVICE const bf16 *projection_at(const mix_args &args, int out, int stream, int column)
{
    return static_cast<const bf16 *>(args.projection.data) + (out * STREAMS + stream) * args.residual.width +
           column;
}

DEVICE bf16 *stream_at(const residual_view &residual, int64_t row, int stream, int column)
{
    return static_cast<bf16 *>(residual.streams) + row * STREAMS * residual.width +
           (stream * residual.width + column);
}

DEVICE const bf16 *output_at(const residual_view &residual, int64_t row, int column)
{
    return static_cast<const bf16 *>(residual.output) + row * residual.width + column;
}

/* c += [upper; lower] . b over 32 columns, of which a lane holds 8 neighbours for row or column lane / 4.
 * That is not the instruction's order, but both operands agree on it. */
DEVICE void mma_vectors(float (&c)[4], uint4 upper, uint4 lower, uint4 b)
{
    const uint32_t first[4] = {upper.x, lower.x, upper.y, lower.y},
                   second[4] = {upper.z, lower.z, upper.w, lower.w};
    mma_bf16(c, first, b.x, b.y);
    mma_bf16(c, second, b.z, b.w);
}

inline const char *unsupported_four_streams(const mix_args &args, const op_context *context)
{
    if (args.residual.n_streams != STREAMS)
        return "it needs four streams";
    if (context->activations != DTYPE_BF16 || args.projection.format != FORMAT_BF16)
        return "it needs BF16 activations and a BF16 projection";
    if (args.residual.width % 8 != 0)
        return "it needs a width that is a multiple of 8";
    return require_clusters(context);
}
