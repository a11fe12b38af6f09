/* Picks each token's experts, with a warp for each token. Bound by latency. */
#include "ops/gpu/portable/route.cuh"

namespace
{

constexpr int ROWS_PER_BLOCK = 4;

template <int PER_LANE>
__global__ void __launch_bounds__(ROWS_PER_BLOCK *LANES) route_rows(route_args args)
{
    pdl_launch_dependents();
    int lane = (int)threadIdx.x % LANES, last = args.n_experts - 1;
    int64_t row = blockIdx.x * ROWS_PER_BLOCK + threadIdx.x / LANES;
    bool is_real = row < args.batch.n_tokens && args.batch.token_info[row].slot != NO_SLOT;
    float biases[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        biases[i] = args.bias[min(i * LANES + lane, last)];
    pdl_wait();

    expert_pick pick = {NO_EXPERT, 0};
    if (is_real) {
        const float *row_logits = args.logits + row * args.n_experts;
        float logits[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            logits[i] = row_logits[min(i * LANES + lane, last)];
        uint32_t keys[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            keys[i] = i * LANES + lane <= last ? expert_key(logits[i], biases[i]) : 0;
        pick = pick_experts(keys, row_logits, args);
    }
    if (row < args.batch.n_tokens && lane < args.top_k) {
        args.ids[row * args.top_k + lane] = pick.id;
        args.topk_weights[row * args.top_k + lane] = pick.share;
    }
}

const char *unsupported_reason(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const route_args *>(untyped);
    if (args.n_experts > MAX_EXPERTS)
        return "it needs at most 1,024 experts";
    return args.top_k <= LANES ? nullptr : "it needs no more picks than a warp has lanes";
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const route_args *>(untyped);
    launch(args.n_experts <= FEW_EXPERTS ? route_rows<FEW_EXPERTS / LANES> : route_rows<MAX_EXPERTS / LANES>,
           {dim3(CEIL_DIV(args.batch.n_tokens, ROWS_PER_BLOCK)), ROWS_PER_BLOCK * LANES}, args, context);
}

} // namespace

extern const kernel portable_route = {OP_ROUTE, "portable/route", 0, unsupported_reason, nullptr, run};
