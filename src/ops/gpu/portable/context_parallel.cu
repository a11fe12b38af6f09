/* The operations that context parallelism adds: shard_batch, merge_topk and merge_lse. All three are bound by
 * latency in decode, and the last by bandwidth in prefill. */
#include "ops/gpu/math.cuh"

namespace
{

constexpr int THREADS = 128;

__global__ void __launch_bounds__(THREADS) shard_tokens(const __grid_constant__ shard_batch_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    if (int i = (int)(blockIdx.x * THREADS + threadIdx.x); i < args.batch.n_tokens)
        args.own_info[i] = token_on_shard(&args, args.batch.token_info[i]);
}

void run_shard_batch(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const shard_batch_args *>(untyped);
    launch(shard_tokens, {dim3(CEIL_DIV(args.batch.n_tokens, THREADS)), THREADS}, args, context);
}

/* ---- Merging the ranks' top-k ----
 *
 * A block takes one token. A candidate's sort key is its logit and then the complement of its index, so no
 * two are equal, and a radix select finds the least that is selected. */

constexpr int DIGIT_BITS = 9, TOPK_THREADS = 1 << DIGIT_BITS; /* a thread for each bin */

struct topk_memory {
    int bins[TOPK_THREADS], partials[TOPK_THREADS / LANES];
    int digit, n_wanted, n_within; /* of the bin in which the selection ends */
};

/* One rank's candidates for the block's token. */
struct candidates {
    const merge_topk_args &args;
    kv_shard shard;
    int own_keys; /* in a page */
    int count;
    int64_t first;

    DEVICE candidates(const merge_topk_args &of, int rank, int n_keys)
        : args(of), shard{rank, of.shard.size}, own_keys(PAGE_TOKENS / of.pool / of.shard.size),
          count(min(shard_rows_before(shard, own_keys, n_keys), of.n_candidates)),
          first(((int64_t)rank * of.batch.n_tokens + blockIdx.x) * of.n_candidates)
    {
    }

    DEVICE uint64_t sort_key(int i) const
    {
        return (uint64_t)ordered_key(args.logits[first + i]) << 32 |
               ~(uint32_t)shard_whole_index(shard, own_keys, args.keys[first + i]);
    }
};

/* Returns a bound that exactly n_best of the sort keys reach. */
DEVICE uint64_t find_threshold(const merge_topk_args &args, int n_keys, int n_best, topk_memory &shared)
{
    uint64_t low = 0, span = ~0ULL;
    int n_wanted = n_best, n_within = 0, own_bin = TOPK_THREADS - 1 - (int)threadIdx.x;
    for (int n_bits = 64; n_bits > 0 && n_within != n_wanted; n_bits -= DIGIT_BITS) {
        int shift = max(n_bits - DIGIT_BITS, 0);
        shared.bins[own_bin] = 0;
        __syncthreads();
        for (int rank = 0; rank < args.shard.size; rank++) {
            candidates list(args, rank, n_keys);
#pragma unroll 4
            for (int i = (int)threadIdx.x; i < list.count; i += TOPK_THREADS)
                if (uint64_t offset = list.sort_key(i) - low; offset <= span)
                    atomicAdd(&shared.bins[offset >> shift], 1);
        }
        __syncthreads();
        int count = shared.bins[own_bin];
        int n_above = scan_block(count, shared.partials).before;
        if (n_above < n_wanted && n_wanted <= n_above + count) {
            shared.digit = own_bin;
            shared.n_wanted = n_wanted - n_above;
            shared.n_within = count;
        }
        __syncthreads();
        low += (uint64_t)shared.digit << shift;
        span = (1ULL << shift) - 1;
        n_wanted = shared.n_wanted;
        n_within = shared.n_within;
    }
    return low;
}

DEVICE void list_pool(const merge_topk_args &args, int place, int own_key, int n_tokens)
{
    int32_t *positions = args.positions + (int64_t)blockIdx.x * args.max_selected + place * args.pool;
    for (int i = 0; i < n_tokens; i++)
        positions[i] = position_of_own_key(&args, own_key) + i;
}

/* Returns how many keys it listed. */
DEVICE int list_selected(const candidates &own, uint64_t threshold, topk_memory &shared)
{
    int n_listed = 0;
    for (int start = 0; start < own.count; start += TOPK_THREADS) {
        int i = start + (int)threadIdx.x;
        bool is_selected = i < own.count && own.sort_key(i) >= threshold;
        block_scan selected = scan_block(is_selected, shared.partials);
        if (is_selected)
            list_pool(own.args, n_listed + selected.before, own.args.keys[own.first + i], own.args.pool);
        n_listed += selected.total;
    }
    return n_listed;
}

__global__ void __launch_bounds__(TOPK_THREADS) merge_candidates(const __grid_constant__ merge_topk_args args)
{
    __shared__ topk_memory shared;
    pdl_launch_dependents();
    pdl_wait();
    batch_token token = args.batch.token_info[blockIdx.x];
    int n_keys = count_visible_keys(token, args.pool), n_best = args.top_k / args.pool;
    candidates own(args, args.shard.rank, n_keys);
    int n_own_keys = shard_rows_before(args.shard, own.own_keys, n_keys), n_listed = n_own_keys;
    if (n_keys > n_best)
        n_listed = list_selected(own, find_threshold(args, n_keys, n_best, shared), shared);
    else
        for (int key = (int)threadIdx.x; key < n_own_keys; key += TOPK_THREADS)
            list_pool(args, key, key, args.pool);
    if (threadIdx.x > 0)
        return;

    int n_unpooled =
        shard_holds(args.shard, own.own_keys, n_keys) ? count_visible_keys(token, 1) % args.pool : 0;
    list_pool(args, n_listed, n_own_keys, n_unpooled);
    args.counts[blockIdx.x] = n_listed * args.pool + n_unpooled;
}

void run_merge_topk(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const merge_topk_args *>(untyped);
    launch(merge_candidates, {dim3(args.batch.n_tokens), TOPK_THREADS}, args, context);
}

/* ---- Merging the ranks' attention ---- */

constexpr int HEAD_THREADS = 64;

/* A block takes one head of one token, and a thread eight channels at a time. */
__global__ void __launch_bounds__(HEAD_THREADS) merge_parts(merge_lse_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    int64_t part_heads = gridDim.x;
    float greatest = -INFINITY;
    for (int part = 0; part < args.n_parts; part++)
        greatest = fmaxf(greatest, args.lse[part * part_heads + blockIdx.x]);
    for (int column = 8 * (int)threadIdx.x; column < args.width; column += 8 * HEAD_THREADS) {
        float sums[8] = {}, mass = 0.0F;
#pragma unroll 4
        for (int part = 0; part < args.n_parts; part++) {
            int64_t head = part * part_heads + blockIdx.x;
            float weight = args.lse[head] == -INFINITY ? 0.0F : exp2f(args.lse[head] - greatest);
            const bf16 *values = static_cast<const bf16 *>(args.parts) + head * args.width + column;
            add_bf16x8(sums, weight, *reinterpret_cast<const uint4 *>(values));
            mass += weight;
        }
        float inverse = mass == 0.0F ? 0.0F : 1.0F / mass;
#pragma unroll
        for (float &sum : sums)
            sum *= inverse;
        store_bf16x8(static_cast<bf16 *>(args.out) + (int64_t)blockIdx.x * args.width + column, sums);
    }
}

const char *unsupported_merge_lse(const void *untyped, const op_context *context)
{
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    return static_cast<const merge_lse_args *>(untyped)->width % 8 == 0
               ? nullptr
               : "it needs a width that is a multiple of 8";
}

void run_merge_lse(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const merge_lse_args *>(untyped);
    launch(merge_parts, {dim3(args.n_tokens * args.n_heads), HEAD_THREADS}, args, context);
}

} // namespace

extern const kernel portable_shard_batch = {OP_SHARD_BATCH, "portable/shard_batch", 0, nullptr,
                                            nullptr,        run_shard_batch};
extern const kernel portable_merge_topk = {OP_MERGE_TOPK, "portable/merge_topk", 0, nullptr,
                                           nullptr,       run_merge_topk};
extern const kernel portable_merge_lse = {OP_MERGE_LSE, "portable/merge_lse", 0, unsupported_merge_lse,
                                          nullptr,      run_merge_lse};
