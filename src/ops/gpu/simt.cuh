/* All that a portable kernel knows about the machine. Tests compile the same kernels against
 * tests/ops/emulator, which runs them on the CPU.
 *
 * Launches overlap: a kernel may start while earlier ones still run. So every thread calls
 * await_inputs() before it writes anything, reads what this step computed, or returns. Weights and the
 * batch's description can be read before that. So can anything that was written before the latest
 * matrix operation (linear, mlp, experts) began, since each has a kernel that releases the next launch
 * only after its own wait. Kernels that are short and bound by latency call release_next() first of all,
 * so that the next matrix starts streaming its weights. */
#pragma once

#include "ops/kernel.h"

#ifdef GLIM_EMULATED
#include "ops/emulator/simt.h"
#else

#include <cuda_runtime.h>

#define DEVICE __device__ __forceinline__

constexpr int LANES = 32;

DEVICE void release_next()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_inputs()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* The launch's dynamic shared memory, 16-byte aligned. */
template <typename T>
DEVICE T *shared_memory()
{
    extern __shared__ __align__(16) unsigned char dynamic_shared[];
    return reinterpret_cast<T *>(dynamic_shared);
}

/* Every lane of the warp takes part in these five. */
template <typename T>
DEVICE T shuffle(T value, int lane)
{
    return __shfl_sync(~0U, value, lane);
}

template <typename T>
DEVICE T shuffle_xor(T value, int mask)
{
    return __shfl_xor_sync(~0U, value, mask);
}

/* CUDA's headers keep the name for a retired function. */
#define ballot lanes_ballot
DEVICE uint64_t ballot(bool vote)
{
    return __ballot_sync(~0U, vote);
}

DEVICE uint32_t warp_max(uint32_t value)
{
    return __reduce_max_sync(~0U, value);
}

DEVICE void warp_barrier()
{
    __syncwarp();
}

DEVICE uint32_t pack_bf16(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* Asks for the line to be brought into L2. */
DEVICE void prefetch_line(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Reads data that no running kernel writes and that is used once, without displacing anything in L1. */
DEVICE uint4 load_once(const void *address)
{
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
}

#endif

struct launch_shape {
    dim3 grid;
    int n_threads;
    size_t shared_bytes = 0;
    int cluster_blocks = 1; /* along x; Hopper only */
};

/* In runtime.cu. A failure is reported by the device's next wait. */
void launch_kernel(const void *function, const launch_shape &shape, const void *params,
                   const op_context *context);

/* Kernels take one struct, by value. */
template <typename Params>
void launch(void (*function)(Params), const launch_shape &shape, const Params &params,
            const op_context *context)
{
#ifdef GLIM_EMULATED
    emulate_launch(shape.grid, shape.n_threads, shape.shared_bytes, shape.cluster_blocks,
                   [=] { function(params); });
    (void)context;
#else
    launch_kernel(reinterpret_cast<const void *>(function), shape, &params, context);
#endif
}
