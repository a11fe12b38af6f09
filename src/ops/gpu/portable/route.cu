/* Picks each row's experts. Bound by latency: a warp keeps its row's scores in registers, and each pick
 * is two reductions, for the best score and then for the lowest id that has it. */
#include "ops/gpu/math.cuh"

namespace
{

constexpr int ROWS_PER_BLOCK = 4, MAX_EXPERTS = 1024;

/* Biases that differ in their last bits decide picks, so this is not the fast sigmoid(). */
DEVICE float exact_sigmoid(float x)
{
    return 1.0F / (1.0F + expf(-x));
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

template <int PER_LANE>
__global__ void __launch_bounds__(ROWS_PER_BLOCK *LANES) route_rows(route_args args)
{
    release_next();
    int lane = (int)threadIdx.x % LANES, last = args.n_experts - 1;
    int64_t row = blockIdx.x * ROWS_PER_BLOCK + threadIdx.x / LANES;
    bool is_real = row < args.batch.n_rows && args.batch.rows[row].slot != NO_SLOT;
    float biases[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        biases[i] = args.bias[min(i * LANES + lane, last)];
    await_inputs();

    /* Lane k ends up with pick k. */
    int id = NO_EXPERT;
    float share = 0.0F;
    if (is_real) {
        const float *row_logits = args.logits + row * args.n_experts;
        float logits[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            logits[i] = row_logits[min(i * LANES + lane, last)];
        uint32_t keys[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            keys[i] = i * LANES + lane <= last ? ordered_key(exact_sigmoid(logits[i]) + biases[i]) : 0;
        for (int k = 0; k < args.top_k; k++) {
            int best = take_best(keys, lane);
            id = lane == k ? best : id;
        }
        share = lane < args.top_k ? exact_sigmoid(row_logits[id]) : 0.0F;
        if (args.normalise)
            share /= lanes_sum(share) + 1e-20F;
    }
    if (row < args.batch.n_rows && lane < args.top_k) {
        args.ids[row * args.top_k + lane] = id;
        args.shares[row * args.top_k + lane] = share * args.scale;
    }
}

const char *unfit(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const route_args *>(untyped);
    if (args.n_experts > MAX_EXPERTS)
        return "it needs at most 1,024 experts";
    return args.top_k <= LANES ? nullptr : "it needs no more picks than a warp has lanes";
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const route_args *>(untyped);
    constexpr int FEW_EXPERTS = 320; /* enough for every GLM-5 */
    launch(args.n_experts <= FEW_EXPERTS ? route_rows<FEW_EXPERTS / LANES> : route_rows<MAX_EXPERTS / LANES>,
           {dim3(CEIL_DIV(args.batch.n_rows, ROWS_PER_BLOCK)), ROWS_PER_BLOCK * LANES}, args, context);
}

} // namespace

extern const kernel portable_route = {OP_ROUTE, "portable/route", 0, unfit, nullptr, run};
