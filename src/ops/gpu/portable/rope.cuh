/* One pair of rotary channels at one position. */
#pragma once

#include "ops/gpu/math.cuh"

struct rotary_pair {
    int first, second; /* channels */
    float sine, cosine;

    /* Angles reach a million radians, where the fast sine is noise. */
    DEVICE rotary_pair(const rope_view &rope, int pair, int32_t position)
        : first(rope.interleaved ? 2 * pair : pair), second(first + (rope.interleaved ? 1 : rope.width / 2))
    {
        sincosf((float)position * rope.frequencies[pair], &sine, &cosine);
    }

    DEVICE float2 load(const bf16 *channels) const
    {
        return make_float2(bf16_to_float(channels[first]), bf16_to_float(channels[second]));
    }

    DEVICE void store_turned(bf16 *channels, float2 value) const
    {
        channels[first] = to_bf16(value.x * cosine - value.y * sine);
        channels[second] = to_bf16(value.y * cosine + value.x * sine);
    }
};
