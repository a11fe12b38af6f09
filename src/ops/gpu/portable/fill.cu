/* Makes synthetic weights. Bound by the arithmetic of its random numbers. */
#include "ops/gpu/math.cuh"
#include "ops/random.h"

namespace
{

constexpr int THREADS = 256, VALUES_PER_THREAD = 16, MAX_BLOCKS = 1 << 20;

__global__ void __launch_bounds__(THREADS) fill_values(fill_args args)
{
    pdl_wait();
    int64_t n_threads = (int64_t)gridDim.x * THREADS;
    for (int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x; i < args.count; i += n_threads) {
        float value = fill_value(args.seed, i, args.low, args.high);
        if (args.format == FORMAT_F32)
            static_cast<float *>(args.out)[i] = value;
        else if (args.format == FORMAT_BF16)
            static_cast<bf16 *>(args.out)[i] = to_bf16(value);
        else
            static_cast<uint8_t *>(args.out)[i] = fp8_from_float(value);
    }
}

const char *unsupported_reason(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const fill_args *>(untyped);
    return args.format < FORMAT_F16 ? nullptr : "it makes BF16, F32 and FP8";
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const fill_args *>(untyped);
    unsigned n_blocks = MIN(1 + args.count / (THREADS * VALUES_PER_THREAD), MAX_BLOCKS);
    launch(fill_values, {n_blocks, THREADS}, args, context);
}

} // namespace

extern const kernel portable_fill = {OP_FILL, "portable/fill", 0, unsupported_reason, nullptr, run};
