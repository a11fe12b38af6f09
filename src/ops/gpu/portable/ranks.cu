/* `sum` and `gather`, which are NCCL's but for putting rows side by side. */
#include "ops/collectives.h"
#include "ops/gpu/math.cuh"

namespace
{

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) interleave_runs(interleaving copy)
{
    release_next();
    await_inputs();
    int64_t run = blockIdx.y / copy.n_ranks, rank = blockIdx.y % copy.n_ranks;
    auto from =
        reinterpret_cast<const uint32_t *>(copy.from + rank * copy.part_stride + run * copy.run_bytes);
    auto to = reinterpret_cast<uint32_t *>(copy.to + blockIdx.y * copy.run_bytes);
    if (int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x; i < copy.run_bytes / 4)
        to[i] = from[i];
}

void interleave(interleaving copy, const op_context *context)
{
    launch(interleave_runs,
           {dim3(CEIL_DIV(copy.run_bytes / 4, THREADS), copy.n_runs * copy.n_ranks), THREADS}, copy, context);
}

void run_sum(const void *args, const op_context *context)
{
    queue_sum(static_cast<const sum_args *>(args), interleave, context);
}

const char *unfit_gather(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const gather_args *>(untyped);
    return args.is_side_by_side && args.n_rows * args.ranks.n_ranks > UINT16_MAX ? "too many rows" : nullptr;
}

void run_gather(const void *args, const op_context *context)
{
    queue_gather(static_cast<const gather_args *>(args), interleave, context);
}

} // namespace

extern const kernel portable_sum = {OP_SUM, "portable/nccl", 0, nullptr, nullptr, run_sum};
extern const kernel portable_gather = {OP_GATHER,    "portable/nccl",      0,
                                       unfit_gather, gather_scratch_bytes, run_gather};
