/* ops/gpu/simt.cuh and CUDA's built-ins, for a C++ compiler. threads.cc says what is emulated. */
#pragma once

#include "ops/emulator/intrinsics.h"
#include "ops/emulator/threads.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __align__(n) __attribute__((aligned(n)))
/* Kernels are the only thread-local storage of their library, which lets threads.cc find all of it. */
#define __shared__ thread_local
#define DEVICE inline

#ifdef GLIM_AMD
#include "ops/gpu/amd_math.cuh"
#endif

inline void pdl_launch_dependents()
{
}

inline void pdl_wait()
{
    emulator::note_awaited_inputs();
}

template <typename T>
T *shared_memory()
{
    return static_cast<T *>(emulator::dynamic_shared());
}

inline void __syncthreads()
{
    emulator::block_barrier(false);
}

inline int __syncthreads_count(int vote)
{
    return emulator::block_barrier(vote != 0);
}

inline int __syncthreads_or(int vote)
{
    return __syncthreads_count(vote) != 0;
}

inline int __syncthreads_and(int vote)
{
    return __syncthreads_count(!vote) == 0;
}

template <typename T>
T shuffle(T value, int lane)
{
    return emulator::share(value)[lane & (LANES - 1)];
}

template <typename T>
T shuffle_xor(T value, int mask)
{
    /* Plants the assumption that a sum has 32 lanes, to show that the tests notice. It spares large blocks,
     * because the sampler's search would never end. */
    static const bool is_planted = std::is_same_v<T, float> && getenv("GLIM_EMULATOR_SHUFFLES_32");
    return shuffle(value, emulator::lane() ^ (is_planted && blockDim.x < 256 ? mask % 32 : mask));
}

inline uint64_t ballot(bool vote)
{
    auto votes = emulator::share<int32_t>(vote);
    uint64_t bits = 0;
    for (int lane = 0; lane < LANES; lane++)
        bits |= (uint64_t)(votes[lane] == 1) << lane;
    return bits;
}

inline uint32_t warp_max(uint32_t value)
{
    auto values = emulator::share(value);
    for (int lane = 0; lane < LANES; lane++)
        value = max(value, values[lane]);
    return value;
}

inline void warp_barrier()
{
    emulator::share(0);
}

inline uint32_t pack_bf16(float low, float high)
{
    return bf16_from_float(low) | (uint32_t)bf16_from_float(high) << 16;
}

inline void prefetch_line(const void *)
{
}

inline uint4 load_once(const void *address)
{
    return *static_cast<const uint4 *>(address);
}

inline void cp_async(void *to_shared, const void *from, bool is_present = true)
{
    emulator::start_copy(to_shared, from, is_present ? 16 : 0);
}

inline void cp_async_commit()
{
    emulator::cp_async_commit();
}

template <int PENDING>
void cp_async_wait()
{
    emulator::cp_async_wait(PENDING);
}

#include "ops/emulator/matrix_units.h"
