/* NVIDIA's warp-level instructions, whose register layouts assume 32 lanes. The emulator has each. */
#pragma once

#include "ops/gpu/math.cuh"

#ifdef GLIM_EMULATED
#include "ops/emulator/warp.h"
#else

DEVICE uint32_t shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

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
DEVICE void load_matrices(uint32_t (&m)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&m)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* Starts copying 16 bytes to shared memory, or writing zeros there without reading `from`.
 * It has no L2 policy, though evict-first gains up to 3% on weights: with one, CUDA 13.0's assembler emits
 * an illegal instruction whenever it finds a uniform part in the address. */
DEVICE void copy_async(void *to_shared, const void *from, bool is_present = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to_shared)), "l"(from),
                 "r"(is_present ? 16 : 0)
                 : "memory");
}

DEVICE void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most PENDING of this thread's committed groups are unfinished. */
template <int PENDING>
DEVICE void await_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Asks for a 16-byte aligned range to be brought into L2. */
DEVICE void prefetch_range(const void *start, uint32_t n_bytes)
{
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(n_bytes));
}

DEVICE uint32_t multiply_bf16x2(uint32_t a, uint32_t b)
{
    uint32_t product;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

/* Orders memory among all threads of the cluster, which all call it. */
DEVICE void cluster_barrier()
{
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

/* The same place in the dynamic shared memory of another block of the cluster, which must be running. */
template <typename T>
DEVICE T *in_block(T *own_shared, int rank)
{
    T *theirs;
    asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own_shared), "r"(rank));
    return theirs;
}

/* A mailbox, in shared memory, counts bytes that blocks of the cluster send to its own block. Unlike
 * cluster_barrier(), it needs no fence that reaches L2. It serves once: one thread opens it, a
 * cluster_barrier() follows, and after the sending every thread of the cluster awaits its block's. */
DEVICE void open_mailbox(uint64_t *mailbox, uint32_t n_bytes)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                 "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
                 "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(mailbox)),
                 "r"(n_bytes)
                 : "memory");
}

/* Both pointers are into the sender's shared memory, and stand for the same places in the receiver's. */
DEVICE void send_to_block(int rank, float4 *to, float4 value, uint64_t *mailbox)
{
    asm volatile("{\n.reg .b32 to, mailbox;\n"
                 "mapa.shared::cluster.u32 to, %0, %2;\n"
                 "mapa.shared::cluster.u32 mailbox, %1, %2;\n"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                 "[to], {%3, %4, %5, %6}, [mailbox];\n}" ::"r"(shared_address(to)),
                 "r"(shared_address(mailbox)), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z),
                 "f"(value.w)
                 : "memory");
}

DEVICE void await_mailbox(uint64_t *mailbox)
{
    uint32_t is_full;
    do {
        asm volatile("{\n.reg .pred full;\n"
                     "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 full, [%1], 0;\n"
                     "selp.u32 %0, 1, 0, full;\n}"
                     : "=r"(is_full)
                     : "r"(shared_address(mailbox))
                     : "memory");
    } while (!is_full);
}

#endif

constexpr float FP8_SHRINKAGE = 0x1p120F;

/* Two E4M3 codes, each in the low byte of a half, as BF16 values that are FP8_SHRINKAGE times too small,
 * subnormals included. The addition carries the sign to the top bit. */
DEVICE uint32_t shrunken_fp8x2(uint32_t codes)
{
    return (codes * 16 + 0x78007800U) & 0x87F087F0U;
}

DEVICE uint32_t widen_fp8x2(uint32_t codes)
{
    return multiply_bf16x2(shrunken_fp8x2(codes), 0x7B807B80U);
}

inline const char *unless_hopper(const op_context *context)
{
    return context->device->arch == 90 ? nullptr : "it needs a Hopper GPU";
}
