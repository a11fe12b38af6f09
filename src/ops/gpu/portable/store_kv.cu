/* Normalises and rotates queries and keys, and caches keys and values. Bound by latency: every head of a
 * row has a warp, whose lanes hold whole rotary pairs, and have their angles before the inputs exist. */
#include "ops/gpu/portable/gqa_head.cuh"

namespace
{

constexpr int WARPS = 4;

/* A row's warps take its query heads, and then its key heads, each with its value head. */
__global__ void __launch_bounds__(WARPS *LANES) store_heads(store_kv_args args)
{
    pdl_launch_dependents();
    int64_t index = blockIdx.x;
    int head = (int)(blockIdx.y * WARPS + threadIdx.x / LANES), width = args.rope.width;
    batch_token row = args.batch.token_info[index];
    if (head < args.n_heads) {
        bf16 *query = static_cast<bf16 *>(args.queries) + (index * args.n_heads + head) * width;
        prepare_head(query, query, args.q_norm, args, row.position);
        return;
    }
    if (head >= args.n_heads + args.n_kv_heads || row.slot == NO_SLOT) {
        pdl_wait();
        return;
    }

    int key_at = (head - args.n_heads) * width, value_at = key_at + args.n_kv_heads * width;
    const bf16 *kv = static_cast<const bf16 *>(args.kv) + index * 2 * args.n_kv_heads * width;
    auto *cached =
        static_cast<bf16 *>(paged_row(args.cache, args.batch.pages + row.first_page, row.position));
    prepare_head(cached + key_at, kv + key_at, args.k_norm, args, row.position);
    for (int i = (int)threadIdx.x % LANES; i < width; i += LANES)
        cached[value_at + i] = kv[value_at + i];
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const store_kv_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    return args.rope.width <= MAX_HEAD_WIDTH ? nullptr : "it needs heads at most 128 wide";
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const store_kv_args *>(untyped);
    launch(store_heads,
           {dim3(args.batch.n_tokens, CEIL_DIV(args.n_heads + args.n_kv_heads, WARPS)), WARPS * LANES}, args,
           context);
}

} // namespace

extern const kernel portable_store_kv = {OP_STORE_KV, "portable/store_kv", 0, unsupported_reason, nullptr,
                                         run};
