/* Packs KV cache and recurrent state for a transfer to another server. Limit: memory bandwidth. */
#include "ops/gpu/math.cuh"

namespace
{

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) pack_vectors(const __grid_constant__ pack_args args)
{
    pdl_wait();
    unsigned long long sum = 0;
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < args.n_vectors; i += gridDim.x * THREADS) {
        int64_t vector = args.first_vector + i;
        auto packed = static_cast<uint4 *>(args.packed) + i,
             unpacked = reinterpret_cast<uint4 *>(unpacked_vector(&args, vector));
        uint4 v = *(args.unpacks ? unpacked : packed) = *(args.unpacks ? packed : unpacked);
        const uint32_t words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int j = 0; j < 4; j++)
            sum += (uint64_t)words[j] * pack_weight((uint32_t)(4 * vector + j));
    }
#pragma unroll
    for (int mask = LANES / 2; mask > 0; mask /= 2)
        sum += (uint64_t)shuffle_xor((uint32_t)(sum >> 32), mask) << 32 | shuffle_xor((uint32_t)sum, mask);
    if (threadIdx.x % LANES == 0)
        atomicAdd(reinterpret_cast<unsigned long long *>(args.checksum), sum);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const pack_args *>(untyped);
    launch(pack_vectors, {dim3(MIN(CEIL_DIV(args.n_vectors, THREADS), 4 * context->device->n_sms)), THREADS},
           args, context);
}

} // namespace

extern const kernel portable_pack = {OP_PACK, "portable/pack", 0, nullptr, nullptr, run};
