/* Hopper's TMA tensor copies and warpgroup MMA (wgmma). The emulator has neither, so it leaves out the files
 * named *wgmma*. */
#pragma once

#include "ops/gpu/hopper/mbarrier.cuh"

#include <cuda.h>

constexpr int WARPGROUP = 4 * LANES;

/* Operands lie in shared memory as rows of 128 bytes, whose 16-byte pieces are permuted by the row's
 * number. The pattern repeats every eight rows, and is tied to the address. */
constexpr int SWIZZLE_BYTES = 128;
constexpr int SWIZZLE_ALIGNMENT = 8 * SWIZZLE_BYTES;

DEVICE int swizzled_offset(int row, int piece)
{
    return row * SWIZZLE_BYTES + (piece ^ (row % 8)) * 16;
}

/* Dynamic shared memory starts on SWIZZLE_ALIGNMENT in a kernel that has no static shared memory. */
template <typename T>
DEVICE T &aligned_shared()
{
    T *start = shared_memory<T>();
    if (shared_address(start) % SWIZZLE_ALIGNMENT != 0)
        __trap();
    return *start;
}

/* The address of the same mbarrier in another block of the cluster, for arrive_in_cluster(). */
DEVICE uint32_t address_in_block(const mbarrier *own, int rank)
{
    uint32_t theirs;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(shared_address(own)), "r"(rank));
    return theirs;
}

DEVICE void arrive_in_cluster(uint32_t barrier)
{
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* This fence, cluster_arrive() and cluster_wait() make newly initialised mbarriers visible to the cluster.
 * They order nothing else, which saves the half microsecond of cluster_barrier()'s fence. */
DEVICE void fence_mbarrier_init()
{
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void cluster_arrive()
{
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

DEVICE void cluster_wait()
{
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

/* A barrier among some of a block's threads. __syncthreads() is barrier 0. */
template <int BARRIER, int N_THREADS>
DEVICE void named_barrier()
{
    asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(N_THREADS) : "memory");
}

/* A block's warpgroups start with equal shares of the registers. One can take those that another gives up. */
template <int N_REGISTERS>
DEVICE void give_up_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N_REGISTERS));
}

template <int N_REGISTERS>
DEVICE void take_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N_REGISTERS));
}

/* A TMA descriptor whose first axis counts bytes, with boxes one swizzled row wide. Having L2 fetch the next
 * box as well (`fetches_ahead`) gains 3% on experts, and loses as much on a dense matrix. */
inline CUtensorMap make_tensor_map(const void *data, const cuuint64_t (&sizes)[3],
                                   const cuuint64_t (&strides)[2], cuuint32_t box_y, cuuint32_t box_z,
                                   bool fetches_ahead = false)
{
    static const auto encode = [] {
        void *function = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
        INVARIANT(function);
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint32_t box[3] = {SWIZZLE_BYTES, box_y, box_z}, steps[3] = {1, 1, 1};
    CUtensorMap map;
    CUresult result =
        encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void *>(data), sizes, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               fetches_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_NONE,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    INVARIANT(result == CUDA_SUCCESS);
    return map;
}

DEVICE void prefetch_tensor_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

#define TMA_LOAD "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define TMA_OPERANDS                                                                                         \
    "r"(shared_address(to_shared)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed))

/* Parts of the box that lie outside the tensor arrive as zeros, more slowly than data would. */
DEVICE void tma_load(void *to_shared, const CUtensorMap &map, int3 at, mbarrier &landed)
{
    asm volatile(TMA_LOAD " [%0], [%1, {%2, %3, %4}], [%5];" ::TMA_OPERANDS : "memory");
}

/* It is for data that one block reads once. Any cache policy, even the usual one, slows the copying of lines
 * that many blocks want at the same time. */
DEVICE void tma_load_evict_first(void *to_shared, const CUtensorMap &map, int3 at, mbarrier &landed)
{
    asm volatile(TMA_LOAD ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::TMA_OPERANDS,
                 "l"(evict_first_policy())
                 : "memory");
}

/* Copies to that place in both blocks of a cluster, and signals the mbarrier of each. */
DEVICE void tma_load_multicast(void *to_shared, const CUtensorMap &map, int3 at, mbarrier &landed)
{
    asm volatile(TMA_LOAD ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::TMA_OPERANDS,
                 "h"((uint16_t)3)
                 : "memory");
}

/* As cp_async(), for one value. */
DEVICE void cp_async_float(float *to_shared, const float *from)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to_shared)), "l"(from)
                 : "memory");
}

/* Starts writing the part of a box that lies inside its tensor. The thread must tma_store_wait() before the
 * shared memory is written again, and before it returns. */
DEVICE void tma_store(const CUtensorMap &map, int3 at, const void *from_shared)
{
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(from_shared))
                 : "memory");
}

DEVICE void tma_store_wait()
{
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* The reverse of ldmatrix(). */
DEVICE void stmatrix(void *row, const uint32_t (&m)[4])
{
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
        "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
        : "memory");
}

/* Describes a swizzled operand. `panel_bytes`, the distance between blocks of 64 columns, matters only
 * for a transposed one. Adding n to the result moves it on by 16 n bytes. */
DEVICE uint64_t wgmma_descriptor(const void *start, int panel_bytes = 16)
{
    return (uint64_t)((shared_address(start) & 0x3FFFF) >> 4) | (uint64_t)(panel_bytes >> 4) << 16 |
           (uint64_t)(SWIZZLE_ALIGNMENT >> 4) << 32 | 1ULL << 62;
}

/* The descriptor of a swizzled operand, from its low word. The high one never changes, so a kernel can step
 * through its operands in 32-bit arithmetic. */
DEVICE uint64_t wgmma_descriptor_of(uint32_t low_word)
{
    return low_word | (uint64_t)(SWIZZLE_ALIGNMENT >> 4) << 32 | 1ULL << 62;
}

/* An unswizzled operand of one wgmma: 64 rows of 32 bytes. */
struct thin_operand {
    uint4 pieces[8][2][8];

    DEVICE uint4 *piece(int row, int index)
    {
        return &pieces[row / 8][index][row % 8];
    }

    DEVICE uint64_t describe() const
    {
        return (uint64_t)((shared_address(this) & 0x3FFFF) >> 4) |
               (uint64_t)(sizeof pieces[0][0] >> 4) << 16 | (uint64_t)(sizeof pieces[0] >> 4) << 32;
    }
};

/* The compiler does not know that wgmma writes its accumulators later. This keeps it from moving their uses
 * across the wait. */
template <int N>
DEVICE void fence_accumulators(float (&sums)[N])
{
#pragma unroll
    for (int i = 0; i < N; i++)
        asm volatile("" : "+f"(sums[i])::"memory");
}

/* Likewise, operands in registers must be ready before the products begin. */
template <int N>
DEVICE void fence_operands(uint32_t (&operands)[N][4])
{
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
        asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

template <int N>
DEVICE void wgmma_fence(float (&sums)[N])
{
    fence_accumulators(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING, int N>
DEVICE void wgmma_wait(float (&sums)[N])
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    if (PENDING == 0)
        fence_accumulators(sums);
}

/* A warpgroup's 64 x n sums: value 4 j + 2 h + i of a thread is at row sums_row(h), column
 * 8 j + sums_column() + i. Each product takes 32 bytes along the operands' rows. */
DEVICE int sums_row(int h)
{
    return threadIdx.x % WARPGROUP / LANES * 16 + threadIdx.x % LANES / 4 + 8 * h;
}

DEVICE int sums_column()
{
    return threadIdx.x % 4 * 2;
}

// clang-format off
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4((i) + 4), SUMS_4((i) + 8), SUMS_4((i) + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16((i) + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32((i) + 32)
#define SUMS_96(i) SUMS_64(i), SUMS_32((i) + 64)
#define SUMS_128(i) SUMS_64(i), SUMS_64((i) + 64)
#define TEN(tens) ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" \
                  #tens "7,%" #tens "8,%" #tens "9"
#define NAMES_10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define NAMES_60 NAMES_10 TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define NAMES_32 NAMES_10 TEN(1) TEN(2) ",%30,%31"
#define NAMES_64 NAMES_60 ",%60,%61,%62,%63"
#define NAMES_96 NAMES_60 TEN(6) TEN(7) TEN(8) ",%90,%91,%92,%93,%94,%95"
#define NAMES_128 NAMES_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define DEFINE_WGMMA(name, N, shape_and_types, operands, flag, options)                       \
    DEVICE void name(float (&sums)[N], uint64_t a, uint64_t b, bool keeps_sums)                 \
    {                                                                                           \
        asm volatile("{\n.reg .pred keeps;\nsetp.ne.b32 keeps, " flag ", 0;\n"                  \
                     "wgmma.mma_async.sync.aligned." shape_and_types " {" NAMES_##N "}, "       \
                     operands ", keeps, 1, 1" options ";\n}"                                    \
                     : SUMS_##N(0) : "l"(a), "l"(b), "r"((int)keeps_sums));                     \
    }

DEFINE_WGMMA(wgmma_bf16, 32, "m64n64k16.f32.bf16.bf16", "%32, %33", "%34", ", 0, 0")
DEFINE_WGMMA(wgmma_bf16, 64, "m64n128k16.f32.bf16.bf16", "%64, %65", "%66", ", 0, 0")
DEFINE_WGMMA(wgmma_bf16, 96, "m64n192k16.f32.bf16.bf16", "%96, %97", "%98", ", 0, 0")
DEFINE_WGMMA(wgmma_bf16, 128, "m64n256k16.f32.bf16.bf16", "%128, %129", "%130", ", 0, 0")
DEFINE_WGMMA(wgmma_bf16_transposed, 128, "m64n256k16.f32.bf16.bf16", "%128, %129", "%130", ", 0, 1")
DEFINE_WGMMA(wgmma_fp8, 32, "m64n64k32.f32.e4m3.e4m3", "%32, %33", "%34", "")
DEFINE_WGMMA(wgmma_fp8, 64, "m64n128k32.f32.e4m3.e4m3", "%64, %65", "%66", "")

/* With each warp's 16 rows of the first operand in registers, as ldmatrix() leaves them. */
#define DEFINE_WGMMA_RS(name, N, shape, operands, flag, is_transposed)                              \
    DEVICE void name(float (&sums)[N], const uint32_t (&a)[4], uint64_t b, bool keeps_sums)             \
    {                                                                                                   \
        asm volatile("{\n.reg .pred keeps;\nsetp.ne.b32 keeps, " flag ", 0;\n"                          \
                     "wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 {" NAMES_##N "}, "           \
                     operands ", keeps, 1, 1, " #is_transposed ";\n}"                                   \
                     : SUMS_##N(0)                                                                      \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)keeps_sums));       \
    }

DEFINE_WGMMA_RS(wgmma_bf16, 32, "m64n64k16", "{%32, %33, %34, %35}, %36", "%37", 0)
DEFINE_WGMMA_RS(wgmma_bf16, 64, "m64n128k16", "{%64, %65, %66, %67}, %68", "%69", 0)
DEFINE_WGMMA_RS(wgmma_bf16, 96, "m64n192k16", "{%96, %97, %98, %99}, %100", "%101", 0)
DEFINE_WGMMA_RS(wgmma_bf16, 128, "m64n256k16", "{%128, %129, %130, %131}, %132", "%133", 0)
DEFINE_WGMMA_RS(wgmma_bf16_transposed, 32, "m64n64k16", "{%32, %33, %34, %35}, %36", "%37", 1)
// clang-format on

/* Stages a warp's 16 rows of results in shared memory, which turns 4-byte stores into whole cache lines. */
struct store_buffer {
    alignas(16) uint8_t rows[16][SWIZZLE_BYTES + 16];

    /* Writes the first ROW_BYTES of each row. `out` is the warpgroup's first row. */
    template <int ROW_BYTES>
    DEVICE void flush(void *out, int64_t stride_bytes, int n_tokens, int n_bytes)
    {
        constexpr int PIECES = ROW_BYTES / 16;
        int lane = threadIdx.x % LANES, first_row = threadIdx.x % WARPGROUP / LANES * 16;
        warp_barrier();
#pragma unroll
        for (int i = 0; i < 16 * PIECES / LANES; i++) {
            int row = (i * LANES + lane) / PIECES, offset = lane % PIECES * 16;
            if (first_row + row < n_tokens && offset < n_bytes)
                *reinterpret_cast<uint4 *>((uint8_t *)out + (first_row + row) * stride_bytes + offset) =
                    *reinterpret_cast<const uint4 *>(&rows[row][offset]);
        }
        warp_barrier();
    }

    /* Stores the first COLUMNS of a warpgroup's sums. Rows start and end on 16 bytes. */
    template <int COLUMNS, int N>
    DEVICE void store_bf16(bf16 *out, int64_t stride, const float (&sums)[N], int n_tokens, int n_columns)
    {
        constexpr int STEP = MIN(COLUMNS, 64);
#pragma unroll
        for (int column = 0; column < COLUMNS; column += STEP) {
#pragma unroll
            for (int i = 0; i < STEP / 2; i += 2)
                *reinterpret_cast<uint32_t *>(
                    &rows[sums_row(i / 2 % 2) % 16][i / 4 * 16 + 2 * sums_column()]) =
                    pack_bf16(sums[column / 2 + i], sums[column / 2 + i + 1]);
            flush<2 * STEP>(out + column, 2 * stride, n_tokens, 2 * (n_columns - column));
        }
    }
};
