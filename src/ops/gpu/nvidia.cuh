/* simt.cuh on NVIDIA's GPUs, from sm_80 on. The contracts here hold on every machine. */
#pragma once

#include <cuda_runtime.h>

#define DEVICE __device__ __forceinline__

constexpr int LANES = 32;

DEVICE void pdl_launch_dependents()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void pdl_wait()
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

DEVICE uint32_t shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Starts copying 16 bytes to shared memory, or writing zeros there without reading `from`.
 * It has no L2 policy, though evict-first gains up to 3% on weights: with one, CUDA 13.0's assembler emits
 * an illegal instruction whenever it finds a uniform part in the address. */
DEVICE void cp_async(void *to_shared, const void *from, bool is_present = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to_shared)), "l"(from),
                 "r"(is_present ? 16 : 0)
                 : "memory");
}

DEVICE void cp_async_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most PENDING of this thread's committed groups are unfinished. */
template <int PENDING>
DEVICE void cp_async_wait()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* ---- NVIDIA's alone: portable kernels reach these through tile.cuh ---- */

/* c[16 x 8] += a[16 x 16] . b[16 x 8] in BF16. With g = lane / 4 and t = 2 (lane % 4):
 * a holds the pairs at (g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8); b0 and b1 hold rows t and t + 8,
 * and the next, of column g; c holds (g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1). */
DEVICE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Four 8 x 8 matrices of 16-bit values from shared memory: lane l points at row l % 8 of matrix l / 8. */
DEVICE void ldmatrix(uint32_t (&m)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void ldmatrix_transposed(uint32_t (&m)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}
