/* Reductions, activations and BF16 vectors that kernels of both tiers use. */
#pragma once

#include "ops/gpu/simt.cuh"

/* Over aligned groups of WIDTH lanes; every lane gets the result. */
template <int WIDTH = LANES>
DEVICE float lanes_sum(float value)
{
#pragma unroll
    for (int mask = WIDTH / 2; mask > 0; mask /= 2)
        value += shuffle_xor(value, mask);
    return value;
}

template <int WIDTH = LANES>
DEVICE float lanes_max(float value)
{
#pragma unroll
    for (int mask = WIDTH / 2; mask > 0; mask /= 2)
        value = fmaxf(value, shuffle_xor(value, mask));
    return value;
}

/* fp8_scale_for() the values of an aligned group of WIDTH lanes. */
template <int WIDTH, int N>
DEVICE float lanes_fp8_scale(const float (&values)[N])
{
    uint32_t greatest = 0;
#pragma unroll
    for (int i = 0; i < N; i++)
        greatest = max(greatest, magnitude_bits(values[i]));
#pragma unroll
    for (int mask = WIDTH / 2; mask > 0; mask /= 2)
        greatest = max(greatest, shuffle_xor(greatest, mask));
    return fp8_scale_for(greatest);
}

/* The sum over this lane and those before it. */
DEVICE int lanes_running_sum(int value)
{
    int lane = threadIdx.x % LANES;
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
        int earlier = shuffle(value, (lane - distance) & (LANES - 1));
        value += lane >= distance ? earlier : 0;
    }
    return value;
}

/* Every thread gets the sum. `partials` is shared memory with a float for each warp; a barrier must
 * come before it is used again. */
DEVICE float block_sum(float value, float *partials)
{
    int lane = threadIdx.x % LANES;
    value = lanes_sum(value);
    if (lane == 0)
        partials[threadIdx.x / LANES] = value;
    __syncthreads();
    return lanes_sum(lane < (int)blockDim.x / LANES ? partials[lane] : 0.0F);
}

/* The sum over the threads before this one, and over the whole block. `partials` is shared memory with an int
 * for each warp, and may be used again at once. */
struct block_scan {
    int before, total;
};

DEVICE block_scan scan_block(int value, int *partials)
{
    int warp = threadIdx.x / LANES, through = lanes_running_sum(value);
    if (threadIdx.x % LANES == LANES - 1)
        partials[warp] = through;
    __syncthreads();
    block_scan sums = {through - value, 0};
    for (int i = 0; i < (int)blockDim.x / LANES; i++) {
        sums.before += i < warp ? partials[i] : 0;
        sums.total += partials[i];
    }
    __syncthreads();
    return sums;
}

/* An integer that orders as the value does. NaN comes last, at 1, which leaves 0 to mean "none". */
DEVICE uint32_t ordered_key(float value)
{
    uint32_t bits = __float_as_uint(value + 0.0F); /* the sum turns -0 into +0 */
    return isnan(value) ? 1 : bits ^ ((uint32_t)((int32_t)bits >> 31) | 0x80000000U);
}

DEVICE float sigmoid(float x)
{
    return __fdividef(1.0F, 1.0F + __expf(-x));
}

/* Comparisons, where fminf would turn a NaN into the limit and hide it. */
DEVICE float swiglu(float gate, float up, float limit)
{
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * sigmoid(gate) * up;
}

DEVICE float low_bf16(uint32_t pair)
{
    return __uint_as_float(pair << 16);
}

DEVICE float high_bf16(uint32_t pair)
{
    return __uint_as_float(pair & 0xFFFF0000U);
}

DEVICE bf16 to_bf16(float value)
{
    return (bf16)pack_bf16(value, 0.0F);
}

DEVICE void unpack_bf16x8(uint4 packed, float (&values)[8])
{
    const uint32_t pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        values[2 * i] = low_bf16(pairs[i]);
        values[2 * i + 1] = high_bf16(pairs[i]);
    }
}

DEVICE uint4 pack_bf16x8(const float (&v)[8])
{
    return make_uint4(pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]),
                      pack_bf16(v[6], v[7]));
}

DEVICE void load_bf16x8(const bf16 *from, float (&values)[8])
{
    unpack_bf16x8(*reinterpret_cast<const uint4 *>(from), values);
}

/* sum += weight * packed */
DEVICE void add_bf16x8(float (&sum)[8], float weight, uint4 packed)
{
    float values[8];
    unpack_bf16x8(packed, values);
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum[i] += weight * values[i];
}

DEVICE uint4 load_16_bytes_if(bool is_present, const void *from)
{
    return is_present ? *static_cast<const uint4 *>(from) : make_uint4(0, 0, 0, 0);
}

DEVICE void load_f32x8(const float *from, float (&values)[8])
{
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
        float4 loaded = *reinterpret_cast<const float4 *>(from + i);
        values[i] = loaded.x;
        values[i + 1] = loaded.y;
        values[i + 2] = loaded.z;
        values[i + 3] = loaded.w;
    }
}

DEVICE void store_bf16x8(bf16 *to, const float (&values)[8])
{
    *reinterpret_cast<uint4 *>(to) = pack_bf16x8(values);
}
