/* simt.cuh on AMD's gfx942 and gfx950. nvidia.cuh has the contracts.
 *
 * FP8 never goes through the hardware's conversions, since gfx942's FP8 has another bias and other NaNs than
 * the checkpoints' E4M3. Kernels convert it with integer arithmetic, alike on every machine. */
#pragma once

#include "ops/gpu/amd_language.cuh"

constexpr int LANES = 64;

/* AMD has no programmatic dependent launch (PDL), so launches do not overlap. */
DEVICE void pdl_launch_dependents()
{
}

DEVICE void pdl_wait()
{
}

template <typename T>
DEVICE T *shared_memory()
{
    extern __shared__ __align__(16) unsigned char dynamic_shared[];
    return reinterpret_cast<T *>(dynamic_shared);
}

template <typename T>
DEVICE T shuffle(T value, int lane)
{
    int words[CEIL_DIV(sizeof value, sizeof(int))] = {};
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (int &word : words)
        word = __builtin_amdgcn_ds_bpermute(4 * (lane & (LANES - 1)), word);
    memcpy(&value, words, sizeof value);
    return value;
}

template <typename T>
DEVICE T shuffle_xor(T value, int mask)
{
    return shuffle(value, (int)threadIdx.x ^ mask);
}

DEVICE uint64_t ballot(bool vote)
{
    return __builtin_amdgcn_ballot_w64(vote);
}

DEVICE uint32_t warp_max(uint32_t value)
{
#pragma unroll
    for (int mask = LANES / 2; mask > 0; mask /= 2)
        value = max(value, shuffle_xor(value, mask));
    return value;
}

DEVICE void warp_barrier()
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

/* One instruction on gfx950; on gfx942 the compiler rounds with integers. */
DEVICE uint32_t pack_bf16(float low, float high)
{
    typedef float floats __attribute__((ext_vector_type(2)));
    typedef __bf16 halves __attribute__((ext_vector_type(2)));
    return __builtin_bit_cast(uint32_t, __builtin_convertvector((floats{low, high}), halves));
}

DEVICE void prefetch_line(const void *)
{
}

DEVICE uint4 load_once(const void *address)
{
    typedef uint32_t words __attribute__((ext_vector_type(4)));
    return __builtin_bit_cast(uint4, __builtin_nontemporal_load(static_cast<const words *>(address)));
}

/* The copy goes through registers, and is done when the call returns. */
DEVICE void cp_async(void *to_shared, const void *from, bool is_present = true)
{
    *static_cast<uint4 *>(to_shared) = is_present ? *static_cast<const uint4 *>(from) : uint4{};
}

DEVICE void cp_async_commit()
{
}

template <int PENDING>
DEVICE void cp_async_wait()
{
}

/* ---- AMD's alone: portable kernels reach this through tile.cuh ---- */

/* d[16 x 16] += a[16 x 16] . b[16 x 16] in BF16. With i = lane % 16 and q = 4 (lane / 16): a holds columns q
 * to q + 3 of row i, and b and d hold those rows of column i. */
DEVICE void mfma_bf16(float (&d)[4], const uint32_t (&a)[2], const uint32_t (&b)[2])
{
    typedef short operand __attribute__((ext_vector_type(4)));
    typedef float sums __attribute__((ext_vector_type(4)));
    sums result = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
        __builtin_bit_cast(operand, a), __builtin_bit_cast(operand, b), __builtin_bit_cast(sums, d), 0, 0, 0);
    memcpy(d, &result, sizeof result);
}
