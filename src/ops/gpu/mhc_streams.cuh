/* mHC's update: how a sublayer's output is added to four residual streams. */
#pragma once

#include "ops/gpu/math.cuh"

constexpr int STREAMS = 4;
constexpr int MIX_LOGITS = STREAMS + STREAMS * STREAMS; /* in a row of residual_view.mix */

struct mix_logits {
    float values[MIX_LOGITS];
};

/* Stream j becomes post[j] * output + sum over i of comb[i][j] * stream i. */
struct __align__(16) stream_weights
{
    float post[STREAMS];
    float comb[STREAMS][STREAMS];
};

DEVICE mix_logits load_mix_logits(const residual_view &residual, int64_t row)
{
    mix_logits logits;
#pragma unroll
    for (int i = 0; i < MIX_LOGITS; i++)
        logits.values[i] = residual.mix[row * MIX_LOGITS + i];
    return logits;
}

/* Half an iteration of Sinkhorn's, on the matrix diag(row factors) . start . diag(column factors). */
template <bool COLUMNS>
DEVICE void rebalance(float (&factors)[STREAMS], const float (&start)[STREAMS][STREAMS],
                      const float (&across)[STREAMS], float eps)
{
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        float sum = 0.0F;
#pragma unroll
        for (int j = 0; j < STREAMS; j++)
            sum += across[j] * (COLUMNS ? start[j][i] : start[i][j]);
        factors[i] = __fdividef(factors[i], factors[i] * sum + eps);
    }
}

/* One thread does it all, since shuffles would only lengthen the chain of dependent steps. */
DEVICE stream_weights weigh_streams(const mix_logits &logits, const residual_view &residual)
{
    stream_weights weights;
    float rows[STREAMS], columns[STREAMS];
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        const float *row = logits.values + STREAMS + i * STREAMS;
        float top = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3])), sum = 0.0F;
#pragma unroll
        for (int j = 0; j < STREAMS; j++) {
            weights.comb[i][j] = __expf(row[j] - top);
            sum += weights.comb[i][j];
        }
#pragma unroll
        for (int j = 0; j < STREAMS; j++)
            weights.comb[i][j] = __fdividef(weights.comb[i][j], sum) + residual.mix_eps;
        weights.post[i] = 2.0F * sigmoid(logits.values[i]);
        rows[i] = columns[i] = 1.0F;
    }
    rebalance<true>(columns, weights.comb, rows, residual.mix_eps);
#pragma unroll 1
    for (int iteration = 1; iteration < residual.sinkhorn_iters; iteration++) {
        rebalance<false>(rows, weights.comb, columns, residual.mix_eps);
        rebalance<true>(columns, weights.comb, rows, residual.mix_eps);
    }
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
#pragma unroll
        for (int j = 0; j < STREAMS; j++)
            weights.comb[i][j] *= rows[i] * columns[j];
    return weights;
}
