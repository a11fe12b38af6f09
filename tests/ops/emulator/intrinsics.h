/* CUDA's arithmetic, atomics and cache hints. Emulated threads take turns, and only at
 * barriers, so plain accesses are atomic and ordered. */
#pragma once

#include "ops/gpu/cuda_values.cuh"
#include "weights/formats.h"

#include <math.h>
#include <type_traits>

/* The C library declares these names for its own use. */
#define __expf expf
#define __exp2f exp2f
#define __logf logf
#define __log2f log2f

#define INTRINSIC(declaration, value)                                                                        \
    inline declaration                                                                                       \
    {                                                                                                        \
        return value;                                                                                        \
    }
INTRINSIC(float __uint_as_float(uint32_t x), float_from_bits(x))
INTRINSIC(float __int_as_float(int32_t x), float_from_bits((uint32_t)x))
INTRINSIC(uint32_t __float_as_uint(float x), float_to_bits(x))
INTRINSIC(int32_t __float_as_int(float x), (int32_t)float_to_bits(x))
INTRINSIC(float rsqrtf(float x), 1.0F / sqrtf(x))
INTRINSIC(float __frcp_rn(float x), 1.0F / x)
INTRINSIC(float __fdividef(float a, float b), a / b)
INTRINSIC(float __fadd_rn(float a, float b), a + b)
INTRINSIC(float __fmul_rn(float a, float b), (a * b))
INTRINSIC(int __popc(uint32_t x), __builtin_popcount(x))
INTRINSIC(int __popcll(uint64_t x), __builtin_popcountll(x))
INTRINSIC(int __ffs(uint32_t x), __builtin_ffs((int)x))
INTRINSIC(int __ffsll(uint64_t x), __builtin_ffsll((long long)x))
INTRINSIC(int __clz(uint32_t x), x ? __builtin_clz(x) : 32)
INTRINSIC(int __clzll(uint64_t x), x ? __builtin_clzll(x) : 64)
INTRINSIC(uint32_t __umulhi(uint32_t a, uint32_t b), (uint32_t)((uint64_t)a *b >> 32))
#undef INTRINSIC

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors)
{
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++)
        result |= (uint32_t)(bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
}

#define ATOMIC(name, updated)                                                                                \
    template <typename T>                                                                                    \
    T name(T *address, std::type_identity_t<T> value)                                                        \
    {                                                                                                        \
        static_assert(std::is_integral_v<T>, "floating-point atomics make results vary from run to run");    \
        T old = *address;                                                                                    \
        *address = updated;                                                                                  \
        return old;                                                                                          \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicSub, old - value)
ATOMIC(atomicMin, min(old, value))
ATOMIC(atomicMax, max(old, value))
ATOMIC(atomicAnd, (old & value))
ATOMIC(atomicOr, old | value)
ATOMIC(atomicExch, value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef ATOMIC

inline void __threadfence()
{
}

inline void __threadfence_system()
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

inline void __threadfence_block()
{
}

template <typename T>
T __ldg(const T *address)
{
    return *address;
}

template <typename T>
void __stcg(T *address, std::type_identity_t<T> value)
{
    *address = value;
}

#define __ldcg __ldg
#define __ldcs __ldg
#define __stcs __stcg
