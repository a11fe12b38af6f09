/* What nvcc provides unasked, for Clang with no ROCm headers or libraries: CUDA's keywords, vector types,
 * intrinsics and arithmetic. The build puts it before every file that it compiles for AMD's GPUs. */
#pragma once

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(n) __attribute__((aligned(n)))
#define __grid_constant__
#define __launch_bounds__(n_threads, ...) __attribute__((amdgpu_flat_work_group_size(1, n_threads)))
#define DEVICE __device__ __forceinline__

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>

/* ---- Threads ---- */

struct dim3 {
    unsigned x, y, z;

    constexpr dim3(unsigned x_ = 1, unsigned y_ = 1, unsigned z_ = 1) : x(x_), y(y_), z(z_)
    {
    }
};

#define IN_THREE_DIMENSIONS(name) dim3(name##_x(), name##_y(), name##_z())
#define threadIdx IN_THREE_DIMENSIONS(__builtin_amdgcn_workitem_id)
#define blockIdx IN_THREE_DIMENSIONS(__builtin_amdgcn_workgroup_id)
#define blockDim IN_THREE_DIMENSIONS(__builtin_amdgcn_workgroup_size)
/* The hardware gives a grid's size in threads and not in blocks. Our blocks have one dimension. */
#define gridDim                                                                                              \
    dim3(__builtin_amdgcn_grid_size_x() / blockDim.x, __builtin_amdgcn_grid_size_y(),                        \
         __builtin_amdgcn_grid_size_z())

/* Clang's host stub for a kernel calls this. Nothing calls the stub: its address names the kernel. */
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, size_t, void *);

DEVICE void __syncthreads()
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE void __threadfence()
{
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
}

DEVICE void __threadfence_system()
{
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
}

DEVICE void __threadfence_block()
{
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
}

#define ATOMIC(name, builtin)                                                                                \
    template <typename T>                                                                                    \
    DEVICE T name(T *address, std::type_identity_t<T> value)                                                 \
    {                                                                                                        \
        return builtin(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);                          \
    }
ATOMIC(atomicAdd, __hip_atomic_fetch_add)
ATOMIC(atomicSub, __hip_atomic_fetch_sub)
ATOMIC(atomicMin, __hip_atomic_fetch_min)
ATOMIC(atomicMax, __hip_atomic_fetch_max)
ATOMIC(atomicAnd, __hip_atomic_fetch_and)
ATOMIC(atomicOr, __hip_atomic_fetch_or)
ATOMIC(atomicExch, __hip_atomic_exchange)
#undef ATOMIC

DEVICE int __syncthreads_count(int vote)
{
    __shared__ int n_votes;
    __syncthreads(); /* Every thread must have read the previous count. */
    if (threadIdx.x == 0)
        n_votes = 0;
    __syncthreads();
    if (vote)
        atomicAdd(&n_votes, 1);
    __syncthreads();
    return n_votes;
}

DEVICE int __syncthreads_or(int vote)
{
    return __syncthreads_count(vote) != 0;
}

DEVICE int __syncthreads_and(int vote)
{
    return __syncthreads_count(!vote) == 0;
}

/* ---- Values ---- */

#include "ops/gpu/cuda_values.cuh"

#define INTRINSIC(declaration, value)                                                                        \
    DEVICE declaration                                                                                       \
    {                                                                                                        \
        return value;                                                                                        \
    }
INTRINSIC(void *memcpy(void *to, const void *from, size_t n_bytes), __builtin_memcpy(to, from, n_bytes))
INTRINSIC(float __uint_as_float(uint32_t x), __builtin_bit_cast(float, x))
INTRINSIC(float __int_as_float(int32_t x), __builtin_bit_cast(float, x))
INTRINSIC(uint32_t __float_as_uint(float x), __builtin_bit_cast(uint32_t, x))
INTRINSIC(int32_t __float_as_int(float x), __builtin_bit_cast(int32_t, x))
INTRINSIC(int __popc(uint32_t x), __builtin_popcount(x))
INTRINSIC(int __popcll(uint64_t x), __builtin_popcountll(x))
INTRINSIC(int __ffs(uint32_t x), __builtin_ffs((int)x))
INTRINSIC(int __ffsll(uint64_t x), __builtin_ffsll((long long)x))
INTRINSIC(int __clz(uint32_t x), __builtin_clzg(x, 32))
INTRINSIC(int __clzll(uint64_t x), __builtin_clzg(x, 64))
INTRINSIC(uint32_t __umulhi(uint32_t a, uint32_t b), (uint32_t)((uint64_t)a *b >> 32))
INTRINSIC(float fabsf(float x), __builtin_fabsf(x))
INTRINSIC(float floorf(float x), __builtin_floorf(x))
INTRINSIC(float rintf(float x), __builtin_rintf(x))
INTRINSIC(double ceil(double x), __builtin_ceil(x))
INTRINSIC(double rint(double x), __builtin_rint(x))
INTRINSIC(float copysignf(float x, float sign), __builtin_copysignf(x, sign))
INTRINSIC(float fminf(float a, float b), __builtin_fminf(a, b))
INTRINSIC(float fmaxf(float a, float b), __builtin_fmaxf(a, b))
INTRINSIC(float fmaf(float a, float b, float c), __builtin_fmaf(a, b, c))
INTRINSIC(float sqrtf(float x), __builtin_sqrtf(x))
INTRINSIC(float rsqrtf(float x), __builtin_amdgcn_rsqf(x))
INTRINSIC(float expf(float x), __builtin_expf(x))
INTRINSIC(float exp2f(float x), __builtin_exp2f(x))
INTRINSIC(float logf(float x), __builtin_logf(x))
INTRINSIC(float log2f(float x), __builtin_log2f(x))
INTRINSIC(float __expf(float x), __builtin_amdgcn_exp2f(x *(float)M_LOG2E))
INTRINSIC(float __logf(float x), __builtin_amdgcn_logf(x) * (float)M_LN2)
INTRINSIC(float __log2f(float x), __builtin_amdgcn_logf(x))
INTRINSIC(float __fdividef(float a, float b), a *__builtin_amdgcn_rcpf(b))
#undef INTRINSIC

/* CUDA's selectors are nibbles that count from the first word, and AMD's are bytes that count from the
 * second. */
DEVICE uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors)
{
    uint32_t spread = (selectors & 0x77) | (selectors & 0x7700) << 8;
    return __builtin_amdgcn_perm(high, low, (spread | spread << 4) & 0x07070707);
}

#include "ops/gpu/amd_math.cuh"
