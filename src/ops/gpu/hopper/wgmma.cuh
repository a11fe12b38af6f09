/* Hopper's asynchronous instructions: barriers in shared memory, tensor copies and warpgroup MMA.
 * The emulator has none of them, so it leaves out the files named *wgmma*. */
#pragma once

#include "ops/gpu/hopper/warp.cuh"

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

struct async_barrier {
    uint64_t state;

    DEVICE void init(int n_arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(n_arrivals));
    }

    DEVICE void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* At the same barrier in a block of the cluster. */
    DEVICE void arrive_in_block(int rank)
    {
        asm volatile("{\n.reg .b32 theirs;\nmapa.shared::cluster.u32 theirs, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [theirs];\n}" ::"r"(shared_address(this)),
                     "r"(rank)
                     : "memory");
    }

    DEVICE void arrive_expecting(int n_bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(n_bytes)
                     : "memory");
    }

    /* Arrives once this thread's copy_async() calls have landed. */
    DEVICE void arrive_after_copies()
    {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    /* Rounds count from 0. Round -1 has always ended. */
    DEVICE void await_round(int round)
    {
        asm volatile("{\n.reg .pred done;\nagain:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again;\n}" ::"r"(shared_address(this)),
                     "r"(round & 1)
                     : "memory");
    }
};

/* Orders ordinary writes to shared memory before the tensor cores' or the copy engine's use of it. */
DEVICE void fence_async_reads()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Among some of a block's threads. __syncthreads() is barrier 0. */
template <int BARRIER, int N_THREADS>
DEVICE void partial_barrier()
{
    asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(N_THREADS) : "memory");
}

/* Each of three warpgroups starts with 168 registers a thread, and can take those that others give up. */
template <int N_REGISTERS>
DEVICE void hold_registers()
{
    if constexpr (N_REGISTERS < 168)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N_REGISTERS));
    else
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N_REGISTERS));
}

/* For lines that are read once. Streaming through L2 at the usual priority costs a seventh of the bandwidth.
 */
DEVICE uint64_t evict_first_policy()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

#define COPY_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX_OPERANDS                                                                                         \
    "r"(shared_address(to_shared)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed))

/* Parts of the box that lie outside the tensor arrive as zeros, more slowly than data would. */
DEVICE void copy_box(void *to_shared, const CUtensorMap &map, int3 at, async_barrier &landed)
{
    asm volatile(COPY_BOX " [%0], [%1, {%2, %3, %4}], [%5];" ::BOX_OPERANDS : "memory");
}

/* Any policy, even the usual one, slows the copying of lines that many blocks want at once. */
DEVICE void copy_box_once(void *to_shared, const CUtensorMap &map, int3 at, async_barrier &landed)
{
    asm volatile(COPY_BOX ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::BOX_OPERANDS,
                 "l"(evict_first_policy())
                 : "memory");
}

/* To that place in both blocks of a cluster, telling the barrier of each. */
DEVICE void copy_box_to_pair(void *to_shared, const CUtensorMap &map, int3 at, async_barrier &landed)
{
    asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::BOX_OPERANDS,
                 "h"((uint16_t)3)
                 : "memory");
}

/* Describes a swizzled operand. `panel_bytes`, the distance between blocks of 64 columns, matters only
 * for a transposed one. Adding n to the result moves it on by 16 n bytes. */
DEVICE uint64_t describe_operand(const void *start, int panel_bytes = 16)
{
    return (uint64_t)((shared_address(start) & 0x3FFFF) >> 4) | (uint64_t)(panel_bytes >> 4) << 16 |
           (uint64_t)(SWIZZLE_ALIGNMENT >> 4) << 32 | 1ULL << 62;
}

/* 64 rows of 32 bytes: one product's worth, unswizzled. */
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

/* The compiler does not know that the MMAs write their sums later: this keeps it from moving a use. */
template <int N>
DEVICE void pin_sums(float (&sums)[N])
{
#pragma unroll
    for (int i = 0; i < N; i++)
        asm volatile("" : "+f"(sums[i])::"memory");
}

template <int N>
DEVICE void begin_products(float (&sums)[N])
{
    pin_sums(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_products()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING, int N>
DEVICE void await_products(float (&sums)[N])
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    if (PENDING == 0)
        pin_sums(sums);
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

#define DEFINE_PRODUCT(name, N, shape_and_types, operands, flag, options)                       \
    DEVICE void name(float (&sums)[N], uint64_t a, uint64_t b, bool keeps_sums)                 \
    {                                                                                           \
        asm volatile("{\n.reg .pred keeps;\nsetp.ne.b32 keeps, " flag ", 0;\n"                  \
                     "wgmma.mma_async.sync.aligned." shape_and_types " {" NAMES_##N "}, "       \
                     operands ", keeps, 1, 1" options ";\n}"                                    \
                     : SUMS_##N(0) : "l"(a), "l"(b), "r"((int)keeps_sums));                     \
    }

DEFINE_PRODUCT(product_bf16, 32, "m64n64k16.f32.bf16.bf16", "%32, %33", "%34", ", 0, 0")
DEFINE_PRODUCT(product_bf16, 64, "m64n128k16.f32.bf16.bf16", "%64, %65", "%66", ", 0, 0")
DEFINE_PRODUCT(product_bf16, 96, "m64n192k16.f32.bf16.bf16", "%96, %97", "%98", ", 0, 0")
DEFINE_PRODUCT(product_bf16, 128, "m64n256k16.f32.bf16.bf16", "%128, %129", "%130", ", 0, 0")
DEFINE_PRODUCT(product_bf16_transposed, 128, "m64n256k16.f32.bf16.bf16", "%128, %129", "%130", ", 0, 1")
DEFINE_PRODUCT(product_fp8, 32, "m64n64k32.f32.e4m3.e4m3", "%32, %33", "%34", "")
DEFINE_PRODUCT(product_fp8, 64, "m64n128k32.f32.e4m3.e4m3", "%64, %65", "%66", "")

/* With each warp's 16 rows of the first operand in registers, as load_matrices() leaves them. */
#define DEFINE_HELD_PRODUCT(N, shape, operands, flag)                                                   \
    DEVICE void product_bf16(float (&sums)[N], const uint32_t (&a)[4], uint64_t b, bool keeps_sums)     \
    {                                                                                                   \
        asm volatile("{\n.reg .pred keeps;\nsetp.ne.b32 keeps, " flag ", 0;\n"                          \
                     "wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 {" NAMES_##N "}, "           \
                     operands ", keeps, 1, 1, 0;\n}"                                                    \
                     : SUMS_##N(0)                                                                      \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)keeps_sums));       \
    }

DEFINE_HELD_PRODUCT(32, "m64n64k16", "{%32, %33, %34, %35}, %36", "%37")
DEFINE_HELD_PRODUCT(64, "m64n128k16", "{%64, %65, %66, %67}, %68", "%69")
// clang-format on

/* A warp's 16 rows on their way out. Passing through here turns 4-byte stores into whole lines. */
struct store_buffer {
    alignas(16) uint8_t rows[16][SWIZZLE_BYTES + 16];

    /* Writes the first ROW_BYTES of each row. `out` is the warpgroup's first row. */
    template <int ROW_BYTES>
    DEVICE void flush(void *out, int64_t stride_bytes, int n_rows, int n_bytes)
    {
        constexpr int PIECES = ROW_BYTES / 16;
        int lane = threadIdx.x % LANES, first_row = threadIdx.x % WARPGROUP / LANES * 16;
        warp_barrier();
#pragma unroll
        for (int i = 0; i < 16 * PIECES / LANES; i++) {
            int row = (i * LANES + lane) / PIECES, offset = lane % PIECES * 16;
            if (first_row + row < n_rows && offset < n_bytes)
                *reinterpret_cast<uint4 *>((uint8_t *)out + (first_row + row) * stride_bytes + offset) =
                    *reinterpret_cast<const uint4 *>(&rows[row][offset]);
        }
        warp_barrier();
    }

    /* Stores the first COLUMNS of a warpgroup's sums. Rows start and end on 16 bytes. */
    template <int COLUMNS, int N>
    DEVICE void store_bf16(bf16 *out, int64_t stride, const float (&sums)[N], int n_rows, int n_columns)
    {
        constexpr int STEP = MIN(COLUMNS, 64);
#pragma unroll
        for (int column = 0; column < COLUMNS; column += STEP) {
#pragma unroll
            for (int i = 0; i < STEP / 2; i += 2)
                *reinterpret_cast<uint32_t *>(
                    &rows[sums_row(i / 2 % 2) % 16][i / 4 * 16 + 2 * sums_column()]) =
                    pack_bf16(sums[column / 2 + i], sums[column / 2 + i + 1]);
            flush<2 * STEP>(out + column, 2 * stride, n_rows, 2 * (n_columns - column));
        }
    }
};
