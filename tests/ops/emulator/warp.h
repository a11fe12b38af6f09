/* ops/gpu/hopper/warp.cuh, which has the contracts, for the emulator. */
#pragma once

#include "ops/emulator/simt.h"

inline void tma_prefetch_l2(const void *start, uint32_t n_bytes)
{
    INVARIANT((uintptr_t)start % 16 == 0 && n_bytes % 16 == 0);
}

inline float fast_exp2(float x)
{
    return exp2f(x);
}

inline uint32_t multiply_bf16x2(uint32_t a, uint32_t b)
{
    return pack_bf16(low_bf16(a) * low_bf16(b), high_bf16(a) * high_bf16(b));
}

inline void cp_async_weights(void *to_shared, const void *from, int n_bytes)
{
    emulator::start_copy(to_shared, from, n_bytes);
}

inline void cp_async_long_row(void *to_shared, const void *from, int n_bytes)
{
    emulator::start_copy(to_shared, from, n_bytes);
}

inline uint32_t pack_f16(float low, float high)
{
    return f16_from_float(low) | (uint32_t)f16_from_float(high) << 16;
}

inline uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c)
{
    auto half = [&](int shift) {
        return fmaf(f16_to_float((uint16_t)(a >> shift)), f16_to_float((uint16_t)(b >> shift)),
                    f16_to_float((uint16_t)(c >> shift)));
    };
    return pack_f16(half(0), half(16));
}

inline uint32_t multiply_f16x2(uint32_t a, uint32_t b)
{
    return fma_f16x2(a, b, 0x80008000U);
}

inline uint32_t subtract_f16x2(uint32_t a, uint32_t b)
{
    return fma_f16x2(b, 0xBC00BC00U, a);
}

inline uint2 fp8x4_to_f16x4(uint32_t codes)
{
    auto value = [&](int i) { return fp8_to_float((uint8_t)(codes >> 8 * i)); };
    return {pack_f16(value(0), value(1)), pack_f16(value(2), value(3))};
}

inline uint32_t opaque(uint32_t value)
{
    return value;
}

inline uint8_t *pinned_shared(uint8_t *address)
{
    return address;
}

inline uint32_t kept(uint32_t value)
{
    return value;
}

inline uint8_t *kept_shared(uint8_t *address)
{
    return address;
}

inline const uint8_t *plus_byte_products(const uint8_t *shared, uint32_t bytes, uint32_t factors)
{
    for (int shift = 0; shift < 32; shift += 8)
        shared += (size_t)(bytes >> shift & 255) * (factors >> shift & 255);
    return shared;
}

inline const uint8_t *plus_half_products(const uint8_t *shared, uint32_t halves, uint32_t factors)
{
    return shared + (size_t)(halves & 0xFFFF) * (factors & 255) +
           (size_t)(halves >> 16) * (factors >> 8 & 255);
}

inline uint32_t high_half(uint32_t word)
{
    return word >> 16;
}

inline uint32_t repeat_half(uint32_t pair, int half)
{
    return (pair >> 16 * half & 0xFFFF) * 0x00010001U;
}

inline const uint8_t *pieces_after(const uint8_t *address, int32_t n_pieces)
{
    return address + (int64_t)n_pieces * 16;
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t digits)
{
    uint32_t bytes = __byte_perm(low, high, digits);
    for (int i = 0; i < 4; i++)
        if (digits >> 4 * i & 8)
            bytes = bytes >> 8 * i & 128 ? bytes | 255U << 8 * i : bytes & ~(255U << 8 * i);
    return bytes;
}

inline int add_quad_dot(int sum, uint32_t quad, uint32_t first_pair, uint32_t second_pair)
{
    for (int i = 0; i < 4; i++)
        sum += (int8_t)(quad >> 8 * i) * (int16_t)((i < 2 ? first_pair : second_pair) >> i % 2 * 16);
    return sum;
}

/* The products and their sums are exact in F32, so two F16 MMAs give them. */
inline void mma_int8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    float sums[4] = {};
    for (int shift = 0; shift < 32; shift += 16) {
        auto pair = [&](uint32_t quad) {
            return pack_f16((int8_t)(quad >> shift), (int8_t)(quad >> shift >> 8));
        };
        mma_f16(sums, {pair(a[0]), pair(a[1]), pair(a[2]), pair(a[3])}, pair(b0), pair(b1));
    }
    for (int i = 0; i < 4; i++)
        c[i] += (int)sums[i];
}

inline void cluster_barrier()
{
    emulator::cluster_barrier();
}

template <typename T>
T *in_block(T *own_shared, int rank)
{
    return static_cast<T *>(emulator::in_block(own_shared, rank));
}

/* A mailbox holds how many bytes it still expects. */
inline void init_cluster_mbarrier(uint64_t *barrier, uint32_t n_bytes)
{
    *barrier = n_bytes;
}

inline void send_to_block(int rank, float4 *to, float4 value, uint64_t *barrier)
{
    uint64_t &n_expected = *in_block(barrier, rank);
    INVARIANT(n_expected >= sizeof value && n_expected <= UINT32_MAX); /* open, and not yet full */
    *in_block(to, rank) = value;
    n_expected -= sizeof value;
}

inline void wait_cluster_mbarrier(uint64_t *barrier)
{
    cluster_barrier();
    INVARIANT(*barrier == 0);
}
