/* Rotates queries. Bound by latency: a thread takes one pair of several heads, finds its angle before
 * the inputs exist, and has all its loads in flight at once. */
#include "ops/gpu/portable/rope.cuh"

namespace
{

constexpr int THREADS = 128, HEADS_PER_THREAD = 8;

__global__ void __launch_bounds__(THREADS) rotate_heads(rotate_args args)
{
    pdl_launch_dependents();
    int n_pairs = args.rope.width / 2, index = (int)(blockIdx.y * THREADS + threadIdx.x);
    int first_head = index / n_pairs * HEADS_PER_THREAD, n_heads = args.n_heads - first_head;
    rotary_pair pair(args.rope, index % n_pairs, args.batch.token_info[blockIdx.x].position);
    pdl_wait();
    if (n_heads <= 0)
        return;

    bf16 *x = static_cast<bf16 *>(args.x) +
              ((int64_t)blockIdx.x * args.n_heads + first_head) * args.head_width + args.first_channel;
    float2 values[HEADS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < HEADS_PER_THREAD; i++)
        values[i] = pair.load(x + min(i, n_heads - 1) * args.head_width);
#pragma unroll
    for (int i = 0; i < HEADS_PER_THREAD; i++)
        if (i < n_heads)
            pair.store_turned(x + i * args.head_width, values[i]);
}

const char *unsupported_reason(const void *, const op_context *context)
{
    return context->activations == DTYPE_BF16 ? nullptr : "it needs BF16 activations";
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const rotate_args *>(untyped);
    int n_threads = args.rope.width / 2 * CEIL_DIV(args.n_heads, HEADS_PER_THREAD);
    if (n_threads > 0)
        launch(rotate_heads, {dim3(args.batch.n_tokens, CEIL_DIV(n_threads, THREADS)), THREADS}, args,
               context);
}

} // namespace

extern const kernel portable_rotate = {OP_ROTATE, "portable/rotate", 0, unsupported_reason, nullptr, run};
