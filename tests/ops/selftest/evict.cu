#include "ops/gpu/simt.cuh"
#include "ops/selftest/evict.h"

namespace
{

constexpr int THREADS = 256, LOADS = 4;

__global__ void evict_kernel(uint4 *memory)
{
    pdl_wait();
    uint4 *own = memory + (size_t)blockIdx.x * LOADS * THREADS + threadIdx.x;
    uint32_t seen = 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++)
        seen |= __ldcg(own + i * THREADS).x;
    if (seen == 0) /* never, but it keeps the loads */
        own->x = 1;
}

} // namespace

void evict_cache(void *memory, size_t n_bytes, const op_context *context)
{
    unsigned n_blocks = n_bytes / (LOADS * THREADS * sizeof(uint4));
    launch(evict_kernel, {n_blocks, THREADS}, static_cast<uint4 *>(memory), context);
}
