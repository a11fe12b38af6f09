/* One warp normalises and rotates one query head or key head of grouped-query attention. */
#pragma once

#include "ops/gpu/portable/rope.cuh"

constexpr int MAX_HEAD_WIDTH = 128;

/* It calls pdl_wait() itself. `to` may be `from`. `args` has the fields `rope` and `norm_eps`. */
template <typename Args>
DEVICE void prepare_head(bf16 *to, const bf16 *from, const float *norm, const Args &args, int position)
{
    constexpr int PAIRS = MAX_HEAD_WIDTH / 2 / LANES; /* in a lane */
    static_assert(PAIRS <= 2, "a lane's pairs are written out below");
    int lane = (int)threadIdx.x % LANES, n_pairs = args.rope.width / 2;
    const rotary_pair pairs[] = {{args.rope, min(lane, n_pairs - 1), position},
                                 {args.rope, min(LANES + lane, n_pairs - 1), position}};
    pdl_wait();

    float2 values[PAIRS];
    float squares = 0.0F;
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        values[i] = i * LANES + lane < n_pairs ? pairs[i].load(from) : make_float2(0.0F, 0.0F);
        squares += values[i].x * values[i].x + values[i].y * values[i].y;
    }
    float scale = rsqrtf(lanes_sum(squares) / (float)args.rope.width + args.norm_eps);
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        if (norm)
            values[i] = make_float2(values[i].x * scale * norm[pairs[i].first],
                                    values[i].y * scale * norm[pairs[i].second]);
        if (i * LANES + lane < n_pairs)
            pairs[i].store_turned(to, values[i]);
    }
}
