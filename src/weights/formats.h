/* The number formats of weights and activations, their sizes, and conversions between the float types. */
#pragma once

#include "base/common.h"

#include <string.h>

/* A kernel passes its family as a constant, and inlining then removes the code of every other family. */
#if defined(__CUDA_ARCH__) || defined(__HIP__)
#define DEQUANT_INLINE HOST_DEVICE
#define FULLY_UNROLLED _Pragma("unroll")
#elif defined(__CUDACC__) || !defined(__OPTIMIZE__)
#define DEQUANT_INLINE HOST_DEVICE
#define FULLY_UNROLLED
#else
#define DEQUANT_INLINE static inline __attribute__((always_inline))
#define FULLY_UNROLLED _Pragma("GCC unroll 8")
#endif

/* The type of activations and of cached rows. */
typedef enum { DTYPE_BF16, DTYPE_F32 } dtype;

/* The properties in the last column of the format table. */
enum {
    CENTRED = 1,    /* the middle code stands for zero */
    TWO_SCALES = 2, /* each half of a run has a scale of its own */
    BF16_SCALE = 4, /* the coarse scale is BF16, not F16 */
};

/* Every format, one to a row. The columns after X are the format, its kernel family, the file in
 * weights/dequant that dequantises it, and then the fields of format_traits.
 *
 *   PLAIN   rows are arrays of floats. FP8_BLOCK is E4M3, times one F32 scale for each 128 x 128 values.
 *   FAMILY  rows are quantised formats that kernels are compiled for.
 *   MEMBER  rows run on another format's kernels, which learn the difference from the row_layout. A family
 *           costs compile time in every kernel, so make a format a member whenever its values allow that.
 *
 * An integer format is named by its group size, F16 if its scales are not BF16, and Z if it has zero points.
 * MXFP4_GGUF and MXFP4 differ only in how their files are arranged. */
/* clang-format off */
#define FORMAT_TABLE(PLAIN, FAMILY, MEMBER, X) \
    PLAIN(X,  BF16,            BF16,      none,    "bf16",            -1,   1, 16, 0,  0,  0, 0, 0) \
    PLAIN(X,  F32,             F32,       none,    "f32",             -1,   1, 32, 0,  0,  0, 0, 0) \
    PLAIN(X,  FP8_BLOCK,       FP8_BLOCK, none,    "fp8",             -1,   1,  8, 0,  0,  0, 0, 0) \
    PLAIN(X,  F16,             F16,       none,    "f16",              1,   1, 16, 0,  0,  0, 0, 0) \
    FAMILY(X, Q4_0,            Q4_0,      q4_q5,   "q4_0",             2,  32,  4, 0,  0, 16, 0, CENTRED) \
    FAMILY(X, Q5_0,            Q5_0,      q4_q5,   "q5_0",             6,  32,  4, 1,  0, 16, 0, CENTRED) \
    FAMILY(X, Q5_1,            Q5_1,      q4_q5,   "q5_1",             7,  32,  4, 1,  0, 32, 0, 0) \
    MEMBER(X, Q4_1,            Q5_1,      q4_q5,   "q4_1",             3,  32,  4, 0,  0, 32, 0, 0) \
    FAMILY(X, Q8_0,            Q8_0,      integer, "q8_0",             8,  32,  8, 0,  0, 16, 0, 0) \
    FAMILY(X, Q2_K,            Q2_K,      q2_k,    "q2_k",            10, 256,  2, 0, 16, 32, 0, TWO_SCALES) \
    FAMILY(X, Q3_K,            Q3_K,      q3_k,    "q3_k",            11, 256,  2, 1, 12, 16, 0, CENTRED|TWO_SCALES) \
    FAMILY(X, Q4_K,            Q4_K,      q4_k,    "q4_k",            12, 256,  4, 0, 12, 32, 0, 0) \
    FAMILY(X, Q5_K,            Q5_K,      q4_k,    "q5_k",            13, 256,  4, 1, 12, 32, 0, 0) \
    FAMILY(X, Q6_K,            Q6_K,      q6_k,    "q6_k",            14, 256,  4, 2, 16, 16, 0, CENTRED|TWO_SCALES) \
    FAMILY(X, IQ1_S,           IQ1_S,     iq1,     "iq1_s",           19, 256,  1, 0, 16, 16, 0, 0) \
    FAMILY(X, IQ1_M,           IQ1_M,     iq1,     "iq1_m",           29, 256,  1, 0, 22, 16, 0, TWO_SCALES) \
    FAMILY(X, IQ2_XXS,         IQ2_XXS,   iq2,     "iq2_xxs",         16, 256,  2, 0,  0, 16, 0, 0) \
    FAMILY(X, IQ2_XS,          IQ2_XS,    iq2,     "iq2_xs",          17, 256,  2, 0,  8, 16, 0, TWO_SCALES) \
    FAMILY(X, IQ2_S,           IQ2_S,     iq2,     "iq2_s",           22, 256,  2, 0, 16, 16, 0, TWO_SCALES) \
    FAMILY(X, IQ3_XXS,         IQ3_XXS,   iq3,     "iq3_xxs",         18, 256,  2, 1,  0, 16, 0, 0) \
    FAMILY(X, IQ3_S,           IQ3_S,     iq3,     "iq3_s",           21, 256,  2, 1, 12, 16, 0, 0) \
    FAMILY(X, IQ4_NL,          IQ4_NL,    iq4,     "iq4_nl",          20,  32,  4, 0,  0, 16, 0, 0) \
    FAMILY(X, IQ4_XS,          IQ4_XS,    iq4,     "iq4_xs",          23, 256,  4, 0,  6, 16, 0, 0) \
    MEMBER(X, MXFP4_GGUF,      MXFP4,     fp4,     "mxfp4_gguf",      39,  32,  4, 0,  8,  0, 0, 0) \
    FAMILY(X, MXFP4,           MXFP4,     fp4,     "mxfp4",           -1,  32,  4, 0,  8,  0, 0, 0) \
    FAMILY(X, NVFP4,           NVFP4,     fp4,     "nvfp4",           -1,  32,  4, 0, 16,  0, 0, TWO_SCALES) \
    MEMBER(X, INT8_G32,        Q8_0,      integer, "int8_g32",        -1,  32,  8, 0,  0, 16, 0, BF16_SCALE) \
    MEMBER(X, INT8_G64,        Q8_0,      integer, "int8_g64",        -1,  64,  8, 0,  0, 16, 0, BF16_SCALE) \
    MEMBER(X, INT8_G128,       Q8_0,      integer, "int8_g128",       -1, 128,  8, 0,  0, 16, 0, BF16_SCALE) \
    MEMBER(X, INT8_G32_F16,    Q8_0,      integer, "int8_g32_f16",    -1,  32,  8, 0,  0, 16, 0, 0) \
    MEMBER(X, INT8_G64_F16,    Q8_0,      integer, "int8_g64_f16",    -1,  64,  8, 0,  0, 16, 0, 0) \
    MEMBER(X, INT8_G128_F16,   Q8_0,      integer, "int8_g128_f16",   -1, 128,  8, 0,  0, 16, 0, 0) \
    FAMILY(X, INT4_G32,        INT4_G32,  integer, "int4_g32",        -1,  32,  4, 0,  0, 16, 0, BF16_SCALE) \
    MEMBER(X, INT4_G64,        INT4_G32,  integer, "int4_g64",        -1,  64,  4, 0,  0, 16, 0, BF16_SCALE) \
    MEMBER(X, INT4_G128,       INT4_G32,  integer, "int4_g128",       -1, 128,  4, 0,  0, 16, 0, BF16_SCALE) \
    MEMBER(X, INT4_G32_Z,      INT4_G32,  integer, "int4_g32_z",      -1,  32,  4, 0,  0, 16, 4, BF16_SCALE) \
    MEMBER(X, INT4_G64_Z,      INT4_G32,  integer, "int4_g64_z",      -1,  64,  4, 0,  0, 16, 4, BF16_SCALE) \
    MEMBER(X, INT4_G128_Z,     INT4_G32,  integer, "int4_g128_z",     -1, 128,  4, 0,  0, 16, 4, BF16_SCALE) \
    MEMBER(X, INT4_G32_F16,    INT4_G32,  integer, "int4_g32_f16",    -1,  32,  4, 0,  0, 16, 0, 0) \
    MEMBER(X, INT4_G64_F16,    INT4_G32,  integer, "int4_g64_f16",    -1,  64,  4, 0,  0, 16, 0, 0) \
    MEMBER(X, INT4_G128_F16,   INT4_G32,  integer, "int4_g128_f16",   -1, 128,  4, 0,  0, 16, 0, 0) \
    MEMBER(X, INT4_G32_F16_Z,  INT4_G32,  integer, "int4_g32_f16_z",  -1,  32,  4, 0,  0, 16, 4, 0) \
    MEMBER(X, INT4_G64_F16_Z,  INT4_G32,  integer, "int4_g64_f16_z",  -1,  64,  4, 0,  0, 16, 4, 0) \
    MEMBER(X, INT4_G128_F16_Z, INT4_G32,  integer, "int4_g128_f16_z", -1, 128,  4, 0,  0, 16, 4, 0)
/* clang-format on */

#define FORMAT_SKIPPED_ROW(...)
#define FORMAT_WHOLE_ROW(X, ...) X(__VA_ARGS__)
#define FORMAT_ID_OF_ROW(X, ID, ...) X(ID)

/* These call X(ID, FAMILY, file, ...) with whole rows. */
#define FOR_EACH_FORMAT(X) FORMAT_TABLE(FORMAT_WHOLE_ROW, FORMAT_WHOLE_ROW, FORMAT_WHOLE_ROW, X)
#define FOR_EACH_QUANTISED_ROW(X) FORMAT_TABLE(FORMAT_SKIPPED_ROW, FORMAT_WHOLE_ROW, FORMAT_WHOLE_ROW, X)
#define FOR_EACH_FAMILY_ROW(X) FORMAT_TABLE(FORMAT_SKIPPED_ROW, FORMAT_WHOLE_ROW, FORMAT_SKIPPED_ROW, X)
/* This calls X(ID) for each family of quantised formats. */
#define FOR_EACH_FAMILY(X) FORMAT_TABLE(FORMAT_SKIPPED_ROW, FORMAT_ID_OF_ROW, FORMAT_SKIPPED_ROW, X)

#define FORMAT_ENUMERATOR(ID, ...) FORMAT_##ID,
typedef enum { FOR_EACH_FORMAT(FORMAT_ENUMERATOR) } weight_format;
#undef FORMAT_ENUMERATOR

#define FORMAT_POSITION(ID, ...) FORMAT_POSITION_##ID,
enum { FOR_EACH_FORMAT(FORMAT_POSITION) N_FORMATS };
#undef FORMAT_POSITION

enum { FP8_BLOCK = 128 };
#define FP8_MAX 448.0F

/* A quantised row is dequantised in runs of this many consecutive values. */
enum { RUN_VALUES = 32 };

typedef struct {
    weight_format family;
    const char *name;
    int32_t gguf_type;            /* ggml's number for it, or -1 if it is not stored as GGUF blocks */
    int32_t block_values;         /* a row, or a slice of one, is a whole number of blocks */
    int32_t code_bits, high_bits; /* for each value */
    int32_t fine_bits;            /* for each run: small scales, and any other bits of the run */
    int32_t coarse_bits;          /* for each block: a 16-bit scale, and perhaps a 16-bit offset */
    int32_t zero_bits;            /* for each block: the zero point */
    uint32_t flags;
} format_traits;

/* A weight matrix. It borrows its memory, which is 16-byte aligned on a GPU. */
typedef struct {
    weight_format format;
    int32_t n_out, n_in;
    const void *data; /* n_out rows of format_row_bytes(); quantised.h describes quantised ones */
    /* FP8: [ceil(n_out / FP8_BLOCK), ceil(n_in / FP8_BLOCK)]. NVFP4: the global scale. Otherwise null. */
    const float *scales;
} matrix;

DEQUANT_INLINE format_traits traits_of(weight_format format)
{
#define FORMAT_CASE(ID, FAMILY, file, ...)                                                                   \
    case FORMAT_##ID: {                                                                                      \
        format_traits traits = {FORMAT_##FAMILY, __VA_ARGS__};                                               \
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

/* The format whose kernels run this one. */
DEQUANT_INLINE weight_format format_family(weight_format format)
{
    return traits_of(format).family;
}

DEQUANT_INLINE bool format_has_gguf_blocks(weight_format format)
{
    return format_is_quantised(format) && traits_of(format).gguf_type >= 0;
}

DEQUANT_INLINE int32_t format_block_values(weight_format format)
{
    return traits_of(format).block_values;
}

DEQUANT_INLINE int32_t format_block_bits(weight_format format)
{
    format_traits t = traits_of(format);
    return t.block_values * (t.code_bits + t.high_bits) + t.block_values / RUN_VALUES * t.fine_bits +
           t.coarse_bits + t.zero_bits;
}

/* The bytes that a row takes in a file. */
HOST_DEVICE int64_t format_stored_bytes(weight_format format, int64_t n_in)
{
    return CEIL_DIV(n_in / format_block_values(format) * format_block_bits(format), 8);
}

/* The bytes that a row takes in memory, where quantised rows are padded to a multiple of 16. */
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

/* Only for BF16, F32 and FP8. Code that may meet another format uses format_row_bytes(). */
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
    if (magnitude < 0x1p-14F) /* the addition rounds to the spacing of the subnormals */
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
    if (magnitude < 0x1p-6F) /* the addition rounds to the spacing of the subnormals */
        return (uint8_t)(sign | (float_to_bits(magnitude + 0x1p14F) & 0xF));
    return (uint8_t)(sign | ((bits + 0x7FFFF + ((bits >> 20) & 1) - (120U << 23)) >> 20));
}

/* The scale of the MX formats: 2 to the power of (code - 127). */
HOST_DEVICE float e8m0_to_float(uint8_t code)
{
    return float_from_bits(MAX((uint32_t)code << 23, 1U << 22));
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
