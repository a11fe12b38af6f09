/* Number formats, and the one layout that a matrix of each has in memory. */
#pragma once

#include "base/common.h"

#include <string.h>

/* The type of activations and of cached rows. */
typedef enum { DTYPE_BF16, DTYPE_F32 } dtype;

/* FP8_BLOCK is E4M3, times one F32 scale for each FP8_BLOCK x FP8_BLOCK values. The formats after F16 are
 * quantised: GGUF's, NVFP4, and compressed-tensors' INT4 by its group, the type of its scales, and Z for zero
 * points. The columns are those of format_traits. */
/* clang-format off */
#define FOR_EACH_FORMAT(X)                                          \
    X(BF16,            "bf16",            1,   16, 0, 0,  0,  0)    \
    X(F32,             "f32",             1,   32, 0, 0,  0,  0)    \
    X(FP8_BLOCK,       "fp8",             1,   8,  0, 0,  0,  0)    \
    X(F16,             "f16",             1,   16, 0, 0,  0,  0)    \
    X(Q4_0,            "q4_0",            32,  4,  0, 0,  16, 0)    \
    X(Q5_0,            "q5_0",            32,  4,  1, 0,  16, 0)    \
    X(Q5_1,            "q5_1",            32,  4,  1, 0,  32, 0)    \
    X(Q8_0,            "q8_0",            32,  8,  0, 0,  16, 0)    \
    X(Q2_K,            "q2_k",            256, 2,  0, 16, 32, 0)    \
    X(Q3_K,            "q3_k",            256, 2,  1, 12, 16, 0)    \
    X(Q4_K,            "q4_k",            256, 4,  0, 12, 32, 0)    \
    X(Q5_K,            "q5_k",            256, 4,  1, 12, 32, 0)    \
    X(Q6_K,            "q6_k",            256, 4,  2, 16, 16, 0)    \
    X(IQ2_XXS,         "iq2_xxs",         256, 2,  0, 0,  16, 0)    \
    X(IQ2_XS,          "iq2_xs",          256, 2,  0, 8,  16, 0)    \
    X(IQ2_S,           "iq2_s",           256, 2,  0, 16, 16, 0)    \
    X(IQ3_XXS,         "iq3_xxs",         256, 2,  1, 0,  16, 0)    \
    X(IQ3_S,           "iq3_s",           256, 2,  1, 12, 16, 0)    \
    X(IQ4_NL,          "iq4_nl",          32,  4,  0, 0,  16, 0)    \
    X(IQ4_XS,          "iq4_xs",          256, 4,  0, 6,  16, 0)    \
    X(NVFP4,           "nvfp4",           32,  4,  0, 16, 0,  0)    \
    X(INT4_G32,        "int4_g32",        32,  4,  0, 0,  16, 0)    \
    X(INT4_G64,        "int4_g64",        64,  4,  0, 0,  16, 0)    \
    X(INT4_G128,       "int4_g128",       128, 4,  0, 0,  16, 0)    \
    X(INT4_G32_Z,      "int4_g32_z",      32,  4,  0, 0,  16, 4)    \
    X(INT4_G64_Z,      "int4_g64_z",      64,  4,  0, 0,  16, 4)    \
    X(INT4_G128_Z,     "int4_g128_z",     128, 4,  0, 0,  16, 4)    \
    X(INT4_G32_F16,    "int4_g32_f16",    32,  4,  0, 0,  16, 0)    \
    X(INT4_G64_F16,    "int4_g64_f16",    64,  4,  0, 0,  16, 0)    \
    X(INT4_G128_F16,   "int4_g128_f16",   128, 4,  0, 0,  16, 0)    \
    X(INT4_G32_F16_Z,  "int4_g32_f16_z",  32,  4,  0, 0,  16, 4)    \
    X(INT4_G64_F16_Z,  "int4_g64_f16_z",  64,  4,  0, 0,  16, 4)    \
    X(INT4_G128_F16_Z, "int4_g128_f16_z", 128, 4,  0, 0,  16, 4)
/* clang-format on */

#define FORMAT_ENUMERATOR(ID, ...) FORMAT_##ID,
typedef enum { FOR_EACH_FORMAT(FORMAT_ENUMERATOR) } weight_format;
#undef FORMAT_ENUMERATOR

enum { N_FORMATS = FORMAT_INT4_G128_F16_Z + 1 };
enum { FP8_BLOCK = 128 };
#define FP8_MAX 448.0F

/* A quantised row is decoded in runs of this many values. */
enum { RUN_VALUES = 32 };

typedef struct {
    const char *name;
    int32_t block_values;         /* a row, or a slice of one, is whole blocks */
    int32_t code_bits, high_bits; /* for each value */
    int32_t fine_bits;            /* for each run: small scales */
    int32_t coarse_bits;          /* for each block: one 16-bit float, or two */
    int32_t zero_bits;            /* for each block */
} format_traits;

/* Borrows its memory, which is 16-byte aligned on a GPU. */
typedef struct {
    weight_format format;
    int32_t n_out, n_in;
    const void *data; /* n_out rows of format_row_bytes(); quantised.h describes quantised ones */
    /* FP8: [ceil(n_out / FP8_BLOCK), ceil(n_in / FP8_BLOCK)]. NVFP4: one, which multiplies. Or else null. */
    const float *scales;
} matrix;

HOST_DEVICE format_traits traits_of(weight_format format)
{
#define FORMAT_CASE(ID, ...)                                                                                 \
    case FORMAT_##ID: {                                                                                      \
        format_traits traits = {__VA_ARGS__};                                                                \
        return traits;                                                                                       \
    }
    switch (format) {
        FOR_EACH_FORMAT(FORMAT_CASE)
    }
#undef FORMAT_CASE
    __builtin_unreachable();
}

HOST_DEVICE bool format_is_quantised(weight_format format)
{
    return format > FORMAT_F16;
}

HOST_DEVICE int32_t format_block_values(weight_format format)
{
    return traits_of(format).block_values;
}

HOST_DEVICE int32_t format_block_bits(weight_format format)
{
    format_traits t = traits_of(format);
    return t.block_values * (t.code_bits + t.high_bits) + t.block_values / RUN_VALUES * t.fine_bits +
           t.coarse_bits + t.zero_bits;
}

/* What a row takes in a file. */
HOST_DEVICE int64_t format_stored_bytes(weight_format format, int64_t n_in)
{
    return CEIL_DIV(n_in / format_block_values(format) * format_block_bits(format), 8);
}

/* What it takes in memory, where quantised rows start on 16 bytes. Expert matrices need no padding for it. */
HOST_DEVICE int64_t format_row_bytes(weight_format format, int64_t n_in)
{
    int64_t n_bytes = format_stored_bytes(format, n_in);
    return format_is_quantised(format) ? ROUND_UP(n_bytes, 16) : n_bytes;
}

/* How many floats `scales` points to. */
HOST_DEVICE int64_t format_scale_count(weight_format format, int64_t n_out, int64_t n_in)
{
    if (format == FORMAT_FP8_BLOCK)
        return CEIL_DIV(n_out, FP8_BLOCK) * CEIL_DIV(n_in, FP8_BLOCK);
    return format == FORMAT_NVFP4;
}

HOST_DEVICE int32_t dtype_bytes(dtype type)
{
    return type == DTYPE_F32 ? 4 : 2;
}

/* Of BF16, F32 and FP8 alone. Code that may meet another format counts in rows. */
HOST_DEVICE int32_t format_value_bytes(weight_format format)
{
    return format == FORMAT_F32 ? 4 : format == FORMAT_BF16 ? 2 : 1;
}

static inline const char *format_name(weight_format format)
{
    return traits_of(format).name;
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

HOST_DEVICE float f16_to_float(uint16_t code)
{
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
    return value;
#else
    uint32_t magnitude = code & 0x7FFFU;
    float value = magnitude >= 0x7C00 ? float_from_bits(magnitude << 13 | 0x7F800000)
                  : magnitude < 0x400 ? (float)magnitude * 0x1p-24F
                                      : float_from_bits((magnitude << 13) + (112U << 23));
    return code & 0x8000 ? -value : value;
#endif
}

/* Rounds to nearest, ties to even. */
HOST_DEVICE uint16_t f16_from_float(float value)
{
    uint32_t sign = (float_to_bits(value) >> 16) & 0x8000, bits = float_to_bits(value) & 0x7FFFFFFF;
    float magnitude = float_from_bits(bits);
    if (bits > 0x7F800000)
        return 0x7FFF;
    if (magnitude >= 0x1p16F)
        return (uint16_t)(sign | 0x7C00);
    if (magnitude < 0x1p-14F) /* the sum's last place is the subnormals' spacing */
        return (uint16_t)(sign | (float_to_bits(magnitude + 0.5F) & 0x7FF));
    return (uint16_t)(sign | ((bits + 0xFFF + ((bits >> 13) & 1) - (112U << 23)) >> 13));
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
    if (magnitude >= FP8_MAX)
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
