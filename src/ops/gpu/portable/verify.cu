/* `feed` and `accept`, which begin and end a verify step of speculative decoding, and `rewind`. Bound by
 * latency: a thread takes one sequence.
 *
 * `accept` and `rewind` rewrite the batch's description, which other kernels read before their wait. Their
 * callers therefore follow each with a copy, which no launch overlaps. */
#include "ops/gpu/simt.cuh"
#include "ops/verify.h"

namespace
{

constexpr int THREADS = 64;

DEVICE int sequence_index()
{
    return (int)(blockIdx.x * THREADS + threadIdx.x);
}

__global__ void __launch_bounds__(THREADS) feed_sequences(feed_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    if (sequence_index() < args.batch.n_seqs)
        feed_sequence(&args, sequence_index());
}

__global__ void __launch_bounds__(THREADS) accept_sequences(accept_args args)
{
    pdl_wait();
    if (sequence_index() < args.n_seqs)
        accept_sequence(&args, sequence_index());
}

__global__ void __launch_bounds__(THREADS) rewind_sequences(rewind_args args)
{
    pdl_wait();
    if (sequence_index() < args.n_seqs)
        rewind_sequence(&args, sequence_index());
}

void run_feed(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const feed_args *>(untyped);
    launch(feed_sequences, {dim3(CEIL_DIV(args.batch.n_seqs, THREADS)), THREADS}, args, context);
}

void run_accept(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const accept_args *>(untyped);
    launch(accept_sequences, {dim3(CEIL_DIV(args.n_seqs, THREADS)), THREADS}, args, context);
}

void run_rewind(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const rewind_args *>(untyped);
    launch(rewind_sequences, {dim3(CEIL_DIV(args.n_seqs, THREADS)), THREADS}, args, context);
}

} // namespace

extern const kernel portable_feed = {OP_FEED, "portable/feed", 0, nullptr, nullptr, run_feed};
extern const kernel portable_accept = {OP_ACCEPT, "portable/accept", 0, nullptr, nullptr, run_accept};
extern const kernel portable_rewind = {OP_REWIND, "portable/rewind", 0, nullptr, nullptr, run_rewind};
