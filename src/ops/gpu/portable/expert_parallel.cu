/* The two ends of expert parallelism's all-to-all: ep_dispatch and ep_combine. Both are bound by bandwidth.
 */
#include "ops/gpu/math.cuh"

namespace
{

constexpr int PLACE_THREADS = 1024, THREADS = 256;

/* A block takes one rank. */
__global__ void __launch_bounds__(PLACE_THREADS) place_tokens(const __grid_constant__ ep_dispatch_args args)
{
    __shared__ int partials[PLACE_THREADS / LANES];
    pdl_launch_dependents();
    pdl_wait();
    int count = 0;
    for (int start = 0; start < args.n_tokens; start += PLACE_THREADS) {
        int token = start + (int)threadIdx.x;
        bool is_sent = token < args.n_tokens && is_token_sent(&args, token, (int)blockIdx.x);
        block_scan sent = scan_block(is_sent, partials);
        if (token < args.n_tokens)
            args.places[(int64_t)blockIdx.x * args.n_tokens + token] =
                is_sent ? count + sent.before : NOT_SENT;
        count += sent.total;
    }
    if (threadIdx.x == 0)
        args.counts[blockIdx.x] = count;
}

/* The grid is [token, rank]. */
__global__ void __launch_bounds__(THREADS) copy_tokens(ep_dispatch_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    int64_t token = blockIdx.x, first_row = (int64_t)blockIdx.y * args.n_tokens;
    int place = args.places[first_row + token], n_vectors = args.width / 8;
    if (place == NOT_SENT)
        return;
    int64_t row = first_row + place;
    for (int i = (int)threadIdx.x; i < n_vectors; i += THREADS)
        static_cast<uint4 *>(args.sent_x)[row * n_vectors + i] =
            static_cast<const uint4 *>(args.x)[token * n_vectors + i];
    for (int i = (int)threadIdx.x; i < args.top_k; i += THREADS) {
        args.sent_ids[row * args.top_k + i] = args.ids[token * args.top_k + i];
        args.sent_topk_weights[row * args.top_k + i] = args.topk_weights[token * args.top_k + i];
    }
}

/* A block takes one token. */
__global__ void __launch_bounds__(THREADS) combine_tokens(ep_combine_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    bf16 *out = static_cast<bf16 *>(args.out) + (int64_t)blockIdx.x * args.width;
    for (int column = 8 * (int)threadIdx.x; column < args.width; column += 8 * THREADS) {
        float sums[8];
        load_bf16x8(out + column, sums);
#pragma unroll 4
        for (int64_t rank = 0; rank < args.n_ranks; rank++) {
            int place = args.places[rank * args.n_tokens + blockIdx.x];
            int64_t row = rank * args.n_tokens + max(place, 0);
            const bf16 *result = static_cast<const bf16 *>(args.results) + row * args.width + column;
            add_bf16x8(sums, 1.0F, load_16_bytes_if(place != NOT_SENT, result));
        }
        store_bf16x8(out + column, sums);
    }
}

template <typename Args>
const char *unsupported_reason(const void *untyped, const op_context *context)
{
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    return static_cast<const Args *>(untyped)->width % 8 == 0 ? nullptr
                                                              : "it needs a width that is a multiple of 8";
}

void run_dispatch(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const ep_dispatch_args *>(untyped);
    launch(place_tokens, {dim3(args.n_ranks), PLACE_THREADS}, args, context);
    launch(copy_tokens, {dim3(args.n_tokens, args.n_ranks), THREADS}, args, context);
}

void run_combine(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const ep_combine_args *>(untyped);
    launch(combine_tokens, {dim3(args.n_tokens), THREADS}, args, context);
}

} // namespace

extern const kernel portable_ep_dispatch = {
    OP_EP_DISPATCH, "portable/ep_dispatch", 0, unsupported_reason<ep_dispatch_args>, nullptr, run_dispatch};
extern const kernel portable_ep_combine = {
    OP_EP_COMBINE, "portable/ep_combine", 0, unsupported_reason<ep_combine_args>, nullptr, run_combine};
