/* Splits the lists of sparse MLA over blocks, and merges their results. Limit: latency. */
#include "ops/gpu/hopper/sparse_mla.cuh"
#include "ops/gpu/scratch.cuh"

#include <cfloat>

namespace
{

constexpr int FEW_SPLITS = 8, MAX_SPLITS = 36, MAX_SPLIT_WAVES = 4;
constexpr int MERGE_THREADS = RANK / 4;

/* A block for each token and head. A split without keys has a total of zero, and zeros as its result. The
 * lanes share out the splits' weights, and all of a thread's loads are in flight at once. */
template <int N_SPLITS>
__global__ void __launch_bounds__(MERGE_THREADS) merge_results(const __grid_constant__ attend_params p)
{
    int64_t n_heads = p.args.n_heads, first = blockIdx.x * p.n_splits * n_heads + blockIdx.y;
    int lane = threadIdx.x % LANES;
    pdl_launch_dependents();
    pdl_wait();
    auto lse = [&](int split) {
        return split < p.n_splits ? p.split_lse[first + split * n_heads] : -INFINITY;
    };
    float weights[] = {lse(lane), lse(LANES + lane)};
    uint2 values[N_SPLITS] = {};
#pragma unroll
    for (int split = 0; split < N_SPLITS; split++)
        if (split < p.n_splits)
            values[split] =
                reinterpret_cast<const uint2 *>(p.results + (first + split * n_heads) * RANK)[threadIdx.x];
    float peak = fmaxf(lanes_max(fmaxf(weights[0], weights[1])), -FLT_MAX);
    for (float &weight : weights)
        weight = fast_exp2(weight - peak);
    float total = lanes_sum(weights[0] + weights[1]), sums[4] = {};
#pragma unroll
    for (int split = 0; split < N_SPLITS; split++) {
        float weight = shuffle(weights[split / LANES], split % LANES);
        sums[0] += weight * low_bf16(values[split].x), sums[1] += weight * high_bf16(values[split].x);
        sums[2] += weight * low_bf16(values[split].y), sums[3] += weight * high_bf16(values[split].y);
    }
    if (p.args.has_lse && threadIdx.x == 0)
        p.args.lse[blockIdx.x * n_heads + blockIdx.y] = peak + log2f(total);
    float factor = total == 0 ? 0 : 1 / total;
    bf16 *out = static_cast<bf16 *>(p.args.out) + (blockIdx.x * n_heads + blockIdx.y) * RANK;
    reinterpret_cast<uint2 *>(out)[threadIdx.x] = make_uint2(pack_bf16(sums[0] * factor, sums[1] * factor),
                                                             pack_bf16(sums[2] * factor, sums[3] * factor));
}

/* Chooses the number of splits that finishes first, given that starting and ending a block cost about as much
 * as two pages of keys. */
int choose_splits(const attend_args &args, int block_heads, const op_context *context)
{
    if (context->role != NO_ROLE)
        return context->role == ROLE_PREFILL ? 1 : FEW_SPLITS;
    int n_sms = context->device->n_sms;
    int n_pages = CEIL_DIV(MIN(args.max_selected, args.batch.max_length), PAGE_TOKENS);
    int n_lists = args.batch.n_tokens * CEIL_DIV(args.n_heads, block_heads), best = 1;
    auto cost = [&](int n) { return CEIL_DIV(n_lists * n, n_sms) * (CEIL_DIV(n_pages, n) + 2); };
    for (int n = 2; n <= MAX_SPLITS && n_lists * n <= MAX_SPLIT_WAVES * n_sms; n++)
        if (cost(n) < cost(best))
            best = n;
    return best;
}

attend_params carve(scratch_carver &scratch, const attend_args &args, int n_splits, const op_context *context)
{
    size_t max_heads = (size_t)MAX_SPLIT_WAVES * context->device->n_sms * MIN(args.n_heads, MAX_BLOCK_HEADS);
    if (context->role == ROLE_DECODE)
        max_heads = (size_t)args.batch.n_tokens * FEW_SPLITS * args.n_heads;
    return {args, n_splits, scratch.take<bf16>(max_heads * RANK), scratch.take<float>(max_heads)};
}

} // namespace

size_t splits_scratch_bytes(const void *args, const op_context *context)
{
    scratch_carver scratch;
    carve(scratch, *static_cast<const attend_args *>(args), MAX_SPLITS, context);
    return scratch.n_bytes;
}

attend_params plan_splits(const attend_args &args, int block_heads, const op_context *context)
{
    int n_splits = choose_splits(args, block_heads, context);
    if (n_splits == 1)
        return {args, 1, static_cast<bf16 *>(args.out), args.has_lse ? args.lse : nullptr};
    scratch_carver scratch = {context->scratch};
    return carve(scratch, args, n_splits, context);
}

void merge_splits(const attend_params &p, const op_context *context)
{
    if (p.n_splits > 1)
        launch(p.n_splits <= FEW_SPLITS ? merge_results<FEW_SPLITS> : merge_results<MAX_SPLITS>,
               {dim3(p.args.batch.n_tokens, p.args.n_heads), MERGE_THREADS}, p, context);
}
