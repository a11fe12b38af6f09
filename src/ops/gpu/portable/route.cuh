/* Picking one token's experts. A warp keeps the token's scores in registers, and each pick is two reductions,
 * for the best score and then for the lowest id that has it. */
#pragma once

#include "ops/gpu/math.cuh"

constexpr int MAX_EXPERTS = 1024, FEW_EXPERTS = 320; /* The second is enough for every GLM-5 model. */

/* Biases that differ in their last bits decide picks, so this is not the fast sigmoid(). */
DEVICE float exact_sigmoid(float x)
{
    return 1.0F / (1.0F + expf(-x));
}

DEVICE uint32_t expert_key(float logit, float bias)
{
    return ordered_key(exact_sigmoid(logit) + bias);
}

/* Key i of a lane is that of expert i * LANES + lane. Returns the best expert, and clears its key. */
template <int PER_LANE>
DEVICE int take_best(uint32_t (&keys)[PER_LANE], int lane)
{
    uint32_t best = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        best = max(best, keys[i]);
    best = warp_max(best);

    int id = MAX_EXPERTS;
#pragma unroll
    for (int i = PER_LANE - 1; i >= 0; i--)
        id = keys[i] == best ? i * LANES + lane : id;
    id = MAX_EXPERTS - (int)warp_max(MAX_EXPERTS - id);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        keys[i] = id == i * LANES + lane ? 0 : keys[i];
    return id;
}

struct expert_pick {
    int id;
    float share;
};

/* Lane k gets pick k. */
template <int PER_LANE>
DEVICE expert_pick pick_experts(uint32_t (&keys)[PER_LANE], const float *logits, const route_args &args)
{
    int lane = (int)threadIdx.x % LANES, id = NO_EXPERT;
    for (int k = 0; k < args.top_k; k++) {
        int best = take_best(keys, lane);
        id = lane == k ? best : id;
    }
    float share = lane < args.top_k ? exact_sigmoid(logits[id]) : 0.0F;
    if (args.normalise)
        share /= lanes_sum(share) + 1e-20F;
    return {id, share * args.scale};
}
