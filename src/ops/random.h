/* Random numbers as pure functions of a key and a counter, so that results do not depend on the order in
 * which a back end does its work. */
#pragma once

#include "weights/formats.h"

#include <math.h>

/* SplitMix64's output number `counter` from the state `key`. */
HOST_DEVICE uint64_t random_bits(uint64_t key, uint64_t counter)
{
    uint64_t z = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
    return z ^ (z >> 31);
}

/* The key of the sampling noise at one position. */
HOST_DEVICE uint64_t noise_key(uint64_t seed, int32_t position)
{
    return random_bits(random_bits(seed, 0), (uint64_t)position);
}

/* Standard Gumbel noise, from -2.9 to 22.9. The values that win an argmax come from uniform values near 1,
 * where floats are coarse, so `bits` gives the distance from 1. */
HOST_DEVICE float gumbel_from_bits(uint32_t bits)
{
    float distance = fminf(((float)bits + 0.5F) * 0x1p-32F, 0x1.fffffep-1F);
    return -logf(-log1pf(-distance));
}

HOST_DEVICE float gumbel_noise(uint64_t key, int32_t token)
{
    return gumbel_from_bits((uint32_t)(random_bits(key, (uint64_t)token) >> 32));
}

/* What op_fill() rounds and stores at `index`; the same to the bit on every back end. */
HOST_DEVICE float fill_value(uint64_t seed, int64_t index, float low, float high)
{
    uint32_t bits = (uint32_t)(random_bits(random_bits(seed, 0), (uint64_t)index) >> 40);
    return fmaf((float)bits * 0x1p-24F, high - low, low);
}
