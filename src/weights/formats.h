/* Number formats, and the one layout that a matrix of each has in memory. */
#pragma once

#include "base/common.h"

#include <string.h>

/* The type of activations and of cached rows. */
typedef enum { DTYPE_BF16, DTYPE_F32 } dtype;

typedef enum {
    FORMAT_BF16,
    FORMAT_F32,
    FORMAT_FP8_BLOCK, /* E4M3, times one F32 scale for each FP8_BLOCK x FP8_BLOCK values */
} weight_format;

enum { FP8_BLOCK = 128 };

/* Borrows its memory, which is 16-byte aligned on a GPU. */
typedef struct {
    weight_format format;
    int32_t n_out, n_in;
    const void *data;    /* [n_out, n_in], row-major, no padding */
    const float *scales; /* [ceil(n_out / FP8_BLOCK), ceil(n_in / FP8_BLOCK)], or null */
} matrix;

HOST_DEVICE int32_t dtype_bytes(dtype type)
{
    return type == DTYPE_F32 ? 4 : 2;
}

HOST_DEVICE int32_t format_value_bytes(weight_format format)
{
    return format == FORMAT_F32 ? 4 : format == FORMAT_BF16 ? 2 : 1;
}

static inline const char *format_name(weight_format format)
{
    return format == FORMAT_F32 ? "f32" : format == FORMAT_BF16 ? "bf16" : "fp8";
}

typedef uint16_t bf16;

HOST_DEVICE float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

HOST_DEVICE uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

HOST_DEVICE float bf16_to_float(bf16 value)
{
    return float_from_bits((uint32_t)value << 16);
}

/* Rounds to nearest, ties to even. */
HOST_DEVICE bf16 bf16_from_float(float value)
{
    uint32_t bits = float_to_bits(value);
    if ((bits & 0x7FFFFFFF) > 0x7F800000)
        return 0x7FFF;
    return (bf16)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

HOST_DEVICE float fp8_to_float(uint8_t code)
{
    uint32_t magnitude = code & 0x7FU;
    float value = magnitude == 0x7F ? float_from_bits(0x7FC00000)
                  : magnitude < 8   ? (float)magnitude * 0x1p-9F
                                    : float_from_bits((magnitude << 20) + (120U << 23));
    return code & 0x80 ? -value : value;
}

/* Rounds to nearest, ties to even, and saturates at 448. */
HOST_DEVICE uint8_t fp8_from_float(float value)
{
    uint32_t sign = (float_to_bits(value) >> 24) & 0x80, bits = float_to_bits(value) & 0x7FFFFFFF;
    float magnitude = float_from_bits(bits);
    if (bits > 0x7F800000)
        return 0x7F;
    if (magnitude >= 448.0F)
        return (uint8_t)(sign | 0x7E);
    if (magnitude < 0x1p-6F) /* the sum's last place is the subnormals' spacing */
        return (uint8_t)(sign | (float_to_bits(magnitude + 0x1p14F) & 0xF));
    return (uint8_t)(sign | ((bits + 0x7FFFF + ((bits >> 20) & 1) - (120U << 23)) >> 20));
}

/* An integer that orders as |value| does, with NaN above all else. */
HOST_DEVICE uint32_t magnitude_bits(float value)
{
    return float_to_bits(value) & 0x7FFFFFFF;
}

/* The least power of two, from 2^-64, by which values up to this magnitude divide into E4M3's range.
 * NaN if the magnitude is not finite, so that no reader can take such values for numbers. */
HOST_DEVICE float fp8_scale_for(uint32_t greatest_magnitude)
{
    if (greatest_magnitude >= 0x7F800000)
        return float_from_bits(0x7FC00000);
    /* 448 is 1.75 * 2^8, and the sum carries any greater fraction into the exponent. */
    uint32_t exponent = (greatest_magnitude + 0x1FFFFF) >> 23;
    return float_from_bits((MAX(exponent, 127U - 64 + 8) - 8) << 23);
}

/* A finer scale is one of those times 8/8, 9/8, ... or 15/8. Its product with a code has eight significant
 * bits, so it is still exact in BF16, and the best of them leaves less rounding error than a scale that
 * maps the greatest value to 448. */
enum { FP8_FINE_STEPS = 8 };

HOST_DEVICE float fp8_fine_factor(int32_t step)
{
    return 1.0F + (float)step / (float)FP8_FINE_STEPS;
}

/* For a value already divided by its power of two. Subnormal codes are too small to count. */
HOST_DEVICE float fp8_squared_error(float value, int32_t step)
{
    float code = value * (1.0F / fp8_fine_factor(step));
    float miss =
        value - float_from_bits((float_to_bits(code) + 0x80000) & 0xFFF00000) * fp8_fine_factor(step);
    return miss * miss;
}
