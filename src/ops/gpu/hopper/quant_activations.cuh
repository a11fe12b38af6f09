/* The activations of the quantised tensor-core GEMMs, which multiply in F16.
 *
 * F16 has three more bits than BF16, so a weight is dequantised almost exactly by two half-precision
 * instructions. Its range is smaller, so each token's activations are multiplied by a power of two that
 * brings the largest to 2^14. That changes no value within 2^-31 of the largest. */
#pragma once

#include "ops/gpu/hopper/quant_ring.cuh"
#include "ops/gpu/scratch.cuh"

/* Each of the four lanes that share a row of weights holds whole runs of them. The activations are reordered
 * to match, so that the weights never have to move between lanes. */
enum class interleaving {
    /* For mma.sync: each span has the first eight values of each lane's two runs, then their second eight,
       and so on. */
    OCTETS,
    /* For wgmma: each WGMMA_STEP_VALUES have the first pair of each lane's run, then their second pair, and
       so on. */
    PAIRS,
};

constexpr int WGMMA_STEP_VALUES = 4 * RUN_VALUES;

/* Where an octet goes. */
HOST_DEVICE int interleaved_octet(int octet)
{
    return (octet & ~31) | (octet & 7) << 2 | (octet >> 3 & 3);
}

/* The column that belongs at this position. */
HOST_DEVICE int pair_interleaved_source(int position)
{
    return (position & -WGMMA_STEP_VALUES) | (position & 6) << 4 | (position >> 2 & 30) | (position & 1);
}

/* SwiGLU with a limit of at most 16 cannot exceed 256. Its results then fit F16 under this one factor, and
 * the gated GEMM writes them as the down projection reads them. */
constexpr float CLAMPED_FACTOR = 128;

HOST_DEVICE bool is_clamped_for_f16(float limit)
{
    return limit <= 16;
}

/* The greatest of `so_far` and the magnitudes of eight BF16 values, as integers that order as they do. */
DEVICE uint32_t greatest_magnitude(uint32_t so_far, uint4 octet)
{
    const uint32_t pairs[4] = {octet.x, octet.y, octet.z, octet.w};
#pragma unroll
    for (uint32_t pair : pairs)
        so_far = max(so_far, max(pair << 1, pair << 17));
    return so_far;
}

/* The power of two by which a row with that greatest_magnitude() is divided. */
DEVICE float f16_scale_for(uint32_t greatest)
{
    return __uint_as_float((max(greatest >> 24, 15U) - 14) << 23);
}

DEVICE float inverse_power_of_two(float power)
{
    return __uint_as_float(2 * __float_as_uint(1.0F) - __float_as_uint(power));
}

DEVICE uint4 octet_to_f16(uint4 octet, float scale)
{
    float factor = inverse_power_of_two(scale);
    auto convert = [&](uint32_t pair) { return pack_f16(low_bf16(pair) * factor, high_bf16(pair) * factor); };
    return make_uint4(convert(octet.x), convert(octet.y), convert(octet.z), convert(octet.w));
}

/* Interleaved activations in F16. */
struct f16_rows {
    uint16_t *data;
    int stride;    /* in values */
    float *scales; /* What each row must be multiplied by. If null, that is 1 / CLAMPED_FACTOR. */

    DEVICE float scale(int64_t row) const
    {
        return scales ? scales[row] : 1 / CLAMPED_FACTOR;
    }
};

inline f16_rows take_f16_rows(scratch_carver &scratch, size_t n_rows, int width)
{
    int stride = ROUND_UP(width, SPAN_VALUES);
    /* An epilogue reads the scales of 32 rows at a time, whether or not they all exist. */
    return {scratch.take<uint16_t>(n_rows * stride), stride, scratch.take<float>(n_rows + 32)};
}

/* What lies between the two GEMMs of a feed-forward block. */
struct inner_rows {
    f16_rows converted;
    bf16 *unconverted; /* null if the gated GEMM writes `converted` itself */
};

inline inner_rows take_inner_rows(scratch_carver &scratch, size_t n_rows, int width, float limit)
{
    inner_rows inner = {.converted = take_f16_rows(scratch, n_rows, width)};
    if (is_clamped_for_f16(limit))
        inner.converted.scales = nullptr;
    else
        inner.unconverted = scratch.take<bf16>(n_rows * width);
    return inner;
}

DEVICE uint16_t clamped_to_f16(float value)
{
    return (uint16_t)pack_f16(value * CLAMPED_FACTOR, 0);
}

constexpr int MAX_ACTIVATION_COPIES = LANES;

/* Rows of BF16 activations. With `places`, row r is converted into each of the rows places[r * n_copies ...].
 */
struct bf16_rows {
    const void *data;
    int stride, n_rows, width;
    const int32_t *places = nullptr;
    int n_copies = 1;
};

void convert_activations(const f16_rows &to, const bf16_rows &from, interleaving order,
                         const op_context *context);
