/* NVIDIA's instructions that only the tuned kernels use. The emulator has each. Where an architecture lacks
 * one, it compiles to a trap, and requirements.cuh keeps the code that uses it from being chosen. */
#pragma once

#include "ops/gpu/hopper/requirements.cuh"
#include "ops/gpu/math.cuh"

#ifdef GLIM_EMULATED
#include "ops/emulator/warp.h"
#else

/* Asks for a 16-byte aligned range to be brought into L2. */
DEVICE void tma_prefetch_l2(const void *start, uint32_t n_bytes)
{
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(n_bytes));
}

/* exp2f() without its care for subnormal results. */
DEVICE float fast_exp2(float x)
{
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

DEVICE uint32_t multiply_bf16x2(uint32_t a, uint32_t b)
{
    uint32_t product;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000U));
    return product;
}

DEVICE uint32_t multiply_f16x2(uint32_t a, uint32_t b)
{
    uint32_t product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

DEVICE uint32_t subtract_f16x2(uint32_t a, uint32_t b)
{
    uint32_t difference;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
    return difference;
}

DEVICE uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c)
{
    uint32_t result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

/* As cp_async(), but it reads only the first n_bytes of the 16, and writes zeros after them. L2 fetches the
 * whole line, since the following stages need the rest of it. */
DEVICE void cp_async_weights(void *to_shared, const void *from, int n_bytes)
{
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to_shared)),
                 "l"(from), "r"(n_bytes)
                 : "memory");
}

/* The same, but L2 fetches two lines. For a block that reads little of each row at a time, that is 5% more of
 * the memory's bandwidth. */
DEVICE void cp_async_long_row(void *to_shared, const void *from, int n_bytes)
{
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to_shared)),
                 "l"(from), "r"(n_bytes)
                 : "memory");
}

DEVICE uint32_t pack_f16(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* Splitting the word here spares a shift. */
DEVICE uint2 fp8x4_to_f16x4(uint32_t codes)
{
    uint2 pairs = {};
#if __CUDA_ARCH__ >= 890
    asm("{\n.reg .b16 low, high;\n"
        "mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low;\n"
        "cvt.rn.f16x2.e4m3x2 %1, high;\n}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
#else
    (void)codes;
    __trap();
#endif
    return pairs;
}

/* Keeps the compiler from rearranging the arithmetic on either side. */
DEVICE uint32_t opaque(uint32_t value)
{
    asm("" : "+r"(value));
    return value;
}

/* The same address in shared memory, kept in a register. The compiler would otherwise derive it again at each
 * use, from special registers that take as long to read as shared memory itself. */
DEVICE uint8_t *pinned_shared(uint8_t *address)
{
    return static_cast<uint8_t *>(__cvta_shared_to_generic(opaque(shared_address(address))));
}

/* Returns `value`. The assembler cannot see that it does, so it keeps the result in a register, where it
 * would otherwise compute it again in every turn of a loop. Every lane takes part. */
DEVICE uint32_t kept(uint32_t value)
{
    int lane = (int)threadIdx.x % LANES;
    return shuffle(value + lane, lane) - lane;
}

DEVICE uint8_t *kept_shared(uint8_t *address)
{
    return static_cast<uint8_t *>(__cvta_shared_to_generic(kept(shared_address(address))));
}

/* An address in shared memory, plus the dot product of two words' unsigned bytes. One instruction thus picks
 * a byte, multiplies it by a table's stride, and adds the table's address. */
DEVICE const uint8_t *plus_byte_products(const uint8_t *shared, uint32_t bytes, uint32_t factors)
{
    return static_cast<uint8_t *>(__cvta_shared_to_generic(__dp4a(bytes, factors, shared_address(shared))));
}

/* The same for two 16-bit halves, and the two low bytes of `factors`. */
DEVICE const uint8_t *plus_half_products(const uint8_t *shared, uint32_t halves, uint32_t factors)
{
    return static_cast<uint8_t *>(
        __cvta_shared_to_generic(__dp2a_lo(halves, factors, shared_address(shared))));
}

/* word >> 16, on the multiplier's pipe, for code that keeps the ALU busy. */
DEVICE uint32_t high_half(uint32_t word)
{
    return __dp2a_lo(word, 0x0100U, 0U);
}

/* One half of a word, twice. The F16 instructions can do this to their operands for free. */
DEVICE uint32_t repeat_half(uint32_t pair, int half)
{
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
    return pair;
}

/* The address so many 16-byte pieces on. The compiler cannot keep the distance in two registers instead. */
DEVICE const uint8_t *pieces_after(const uint8_t *address, int32_t n_pieces)
{
    asm("mad.wide.s32 %0, %1, 16, %0;" : "+l"(address) : "r"(n_pieces));
    return address;
}

/* As __byte_perm(), without its mask: a digit's top bit fills the byte with its sign. */
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t digits)
{
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(digits));
    return bytes;
}

/* sum + four signed bytes . two pairs of signed 16-bit integers */
DEVICE int add_quad_dot(int sum, uint32_t quad, uint32_t first_pair, uint32_t second_pair)
{
    return __dp2a_hi((int)second_pair, (int)quad, __dp2a_lo((int)first_pair, (int)quad, sum));
}

/* As mma_bf16(). */
DEVICE void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* c[16 x 8] += a[16 x 32] . b[32 x 8] in signed bytes. The registers are as for mma_bf16(), with a quad in
 * place of each pair. */
DEVICE void mma_int8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Orders memory among all threads of the cluster, which all call it. */
DEVICE void cluster_barrier()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
#else
    __trap();
#endif
}

/* The same place in the dynamic shared memory of another block of the cluster, which must be running. */
template <typename T>
DEVICE T *in_block(T *own_shared, int rank)
{
    T *theirs = own_shared;
#if __CUDA_ARCH__ >= 900
    asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own_shared), "r"(rank));
#else
    (void)rank;
    __trap();
#endif
    return theirs;
}

/* Prepares an mbarrier that counts the bytes which the cluster's blocks send to this block. Unlike
 * cluster_barrier(), it needs no fence that reaches L2. It serves once: one thread initialises it, a
 * cluster_barrier() follows, and after the sending every thread of the cluster waits for its own block's. */
DEVICE void init_cluster_mbarrier(uint64_t *barrier, uint32_t n_bytes)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                 "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
                 "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(barrier)),
                 "r"(n_bytes)
                 : "memory");
}

/* Both pointers are into the sender's shared memory, and stand for the same places in the receiver's. */
DEVICE void send_to_block(int rank, float4 *to, float4 value, uint64_t *barrier)
{
    asm volatile("{\n.reg .b32 to, mailbox;\n"
                 "mapa.shared::cluster.u32 to, %0, %2;\n"
                 "mapa.shared::cluster.u32 mailbox, %1, %2;\n"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                 "[to], {%3, %4, %5, %6}, [mailbox];\n}" ::"r"(shared_address(to)),
                 "r"(shared_address(barrier)), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z),
                 "f"(value.w)
                 : "memory");
}

DEVICE void wait_cluster_mbarrier(uint64_t *barrier)
{
    uint32_t is_full;
    do {
        asm volatile("{\n.reg .pred full;\n"
                     "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 full, [%1], 0;\n"
                     "selp.u32 %0, 1, 0, full;\n}"
                     : "=r"(is_full)
                     : "r"(shared_address(barrier))
                     : "memory");
    } while (!is_full);
}

#endif

/* Two E4M3 codes, each in the low byte of a half, as BF16 values that are 2^120 times too small, subnormal
 * codes included. The addition carries the sign to the top bit. */
DEVICE uint32_t fp8x2_to_scaled_bf16(uint32_t codes)
{
    return (codes * 16 + 0x78007800U) & 0x87F087F0U;
}

DEVICE uint2 fp8x4_to_scaled_bf16(uint32_t codes)
{
    return {fp8x2_to_scaled_bf16(permute_bytes(codes, 0, 0x4140)),
            fp8x2_to_scaled_bf16(permute_bytes(codes, 0, 0x4342))};
}

/* The same two codes as their values. */
DEVICE uint32_t widen_fp8x2(uint32_t codes)
{
    return multiply_bf16x2(fp8x2_to_scaled_bf16(codes), 0x7B807B80U);
}

/* What to XOR with the index of a 16-byte piece in a row of shared memory. It is the row's low three bits,
 * reversed, which avoids bank conflicts whether a load takes 16 bytes of 8 rows, 32 of 4, or 64 of 2. */
DEVICE int bank_swizzle(int row)
{
    return (row & 1) << 2 | (row & 2) | (row >> 2 & 1);
}
