/* CUDA's vector types, min() and max(), for the builds without its headers: AMD's and the emulator's. */
#pragma once

#include <stdint.h>
#include <type_traits>

#define VECTOR_TYPES(name, T)                                                                                \
    struct alignas(2 * sizeof(T)) name##2                                                                    \
    {                                                                                                        \
        T x, y;                                                                                              \
    };                                                                                                       \
    struct alignas(4 * sizeof(T)) name##4                                                                    \
    {                                                                                                        \
        T x, y, z, w;                                                                                        \
    };                                                                                                       \
    constexpr name##2 make_##name##2(T x, T y)                                                               \
    {                                                                                                        \
        return {x, y};                                                                                       \
    }                                                                                                        \
    constexpr name##4 make_##name##4(T x, T y, T z, T w)                                                     \
    {                                                                                                        \
        return {x, y, z, w};                                                                                 \
    }
VECTOR_TYPES(int, int32_t)
VECTOR_TYPES(uint, uint32_t)
VECTOR_TYPES(float, float)
#undef VECTOR_TYPES

template <typename A, typename B>
constexpr std::common_type_t<A, B> min(A a, B b)
{
    std::common_type_t<A, B> first = a, second = b;
    return second < first ? second : first;
}

template <typename A, typename B>
constexpr std::common_type_t<A, B> max(A a, B b)
{
    std::common_type_t<A, B> first = a, second = b;
    return first < second ? second : first;
}
