/* The small operations of draft models: `block_conv`, `draft_logits` and `rescore`. All are bound by latency.
 */
#include "ops/gpu/math.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int CHUNK_TOKENS = 8 * THREADS; /* of the vocabulary, for one block */

/* A thread takes eight channels of one row. */
__global__ void __launch_bounds__(THREADS) convolve(block_conv_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    int64_t row = blockIdx.x;
    int column = 8 * (int)(blockIdx.y * THREADS + threadIdx.x), n_groups = args.width / args.group_width;
    if (column >= args.width)
        return;
    float sum[8] = {};
    for (int k = 0; k < args.kernel_size && k * args.n_seqs <= row; k++) {
        int tap = args.side * args.kernel_size + k;
        const bf16 *deltas =
            static_cast<const bf16 *>(args.deltas) + (row * 2 * args.kernel_size + tap) * n_groups;
        float x[8], base[8];
        load_bf16x8(static_cast<const bf16 *>(args.x) + (row - k * args.n_seqs) * args.width + column, x);
        load_f32x8(args.base + tap * args.width + column, base);
#pragma unroll
        for (int i = 0; i < 8; i++)
            sum[i] += x[i] * (base[i] + bf16_to_float(deltas[(column + i) / args.group_width]));
    }
    store_bf16x8(static_cast<bf16 *>(args.out) + row * args.width + column, sum);
}

__global__ void __launch_bounds__(THREADS) scatter_logits(const __grid_constant__ draft_logits_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    int64_t row = blockIdx.x;
    int first = (int)blockIdx.y * CHUNK_TOKENS, end = min(first + CHUNK_TOKENS, args.vocab_size);
    for (int token = first + (int)threadIdx.x; token < end; token += THREADS)
        args.out[row * args.vocab_size + token] = draft_logit(&args, row, token);
}

/* A block fills a chunk of one row, and its warps then score the candidates that fall in that chunk. */
__global__ void __launch_bounds__(THREADS) score_candidates(rescore_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    int64_t row = blockIdx.x, rank = args.successors.n_in;
    int first = (int)blockIdx.y * CHUNK_TOKENS, end = min(first + CHUNK_TOKENS, args.successors.n_out);
    float *out = args.out + row * args.successors.n_out;
    for (int token = first + (int)threadIdx.x; token < end; token += THREADS)
        out[token] = UNDRAFTED_LOGIT;
    __syncthreads();

    const sample_result &candidates = args.candidates[row];
    const bf16 *hidden = static_cast<const bf16 *>(args.hidden) + row * rank;
    const bf16 *predecessor = static_cast<const bf16 *>(args.predecessors) + row * rank;
    int lane = (int)threadIdx.x % LANES, n_candidates = candidates.is_broken ? 0 : args.n_candidates;
    for (int i = (int)threadIdx.x / LANES; i < n_candidates; i += THREADS / LANES) {
        int token = candidates.top_ids[i];
        if (token < first || token >= end)
            continue;
        const bf16 *successor = static_cast<const bf16 *>(args.successors.data) + token * rank;
        float score = 0.0F;
        for (int c = lane; c < rank; c += LANES)
            score += bf16_to_float(hidden[c]) * bf16_to_float(predecessor[c]) * bf16_to_float(successor[c]);
        score = lanes_sum(score);
        if (lane == 0)
            out[token] = candidates.top_logprobs[i] + score;
    }
}

const char *unsupported_conv(const void *untyped, const op_context *context)
{
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    return static_cast<const block_conv_args *>(untyped)->width % 8 == 0
               ? nullptr
               : "it needs a width that is a multiple of 8";
}

void run_conv(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const block_conv_args *>(untyped);
    launch(convolve, {dim3(args.n_tokens, CEIL_DIV(args.width, 8 * THREADS)), THREADS}, args, context);
}

void run_draft_logits(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const draft_logits_args *>(untyped);
    launch(scatter_logits, {dim3(args.n_tokens, CEIL_DIV(args.vocab_size, CHUNK_TOKENS)), THREADS}, args,
           context);
}

const char *unsupported_rescore(const void *untyped, const op_context *context)
{
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    return static_cast<const rescore_args *>(untyped)->successors.format == FORMAT_BF16
               ? nullptr
               : "it needs a BF16 codebook";
}

void run_rescore(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const rescore_args *>(untyped);
    launch(score_candidates, {dim3(args.n_tokens, CEIL_DIV(args.successors.n_out, CHUNK_TOKENS)), THREADS},
           args, context);
}

} // namespace

extern const kernel portable_block_conv = {OP_BLOCK_CONV, "portable/block_conv", 0, unsupported_conv, nullptr,
                                           run_conv};
extern const kernel portable_draft_logits = {OP_DRAFT_LOGITS, "portable/draft_logits", 0, nullptr,
                                             nullptr,         run_draft_logits};
extern const kernel portable_rescore = {OP_RESCORE, "portable/rescore", 0, unsupported_rescore,
                                        nullptr,    run_rescore};
