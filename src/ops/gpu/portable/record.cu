/* Records the tokens that other ranks have sampled. Bound by latency: a thread takes one token. */
#include "ops/gpu/simt.cuh"
#include "ops/sampling.h"

namespace
{

constexpr int THREADS = 64;

__global__ void __launch_bounds__(THREADS) record_rows(record_args args)
{
    pdl_wait();
    if (int row = (int)(blockIdx.x * THREADS + threadIdx.x); row < args.all.n_tokens)
        record_row(&args, row);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const record_args *>(untyped);
    launch(record_rows, {dim3(CEIL_DIV(args.all.n_tokens, THREADS)), THREADS}, args, context);
}

} // namespace

extern const kernel portable_record = {OP_RECORD, "portable/record", 0, nullptr, nullptr, run};
