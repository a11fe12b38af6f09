/* What op_fill() writes in F16 and the quantised formats; the same to the bit on every back end. */
#pragma once

#include "ops/ops.h"
#include "ops/random.h"
#include "weights/quantised.h"

/* Random codes and fine scales under a coarse scale of 1 spread as far as uniform values in +-this do. */
HOST_DEVICE float random_spread(weight_format format)
{
    switch (format_family(format)) {
    case FORMAT_Q5_0:
    case FORMAT_Q5_1:
        return format == FORMAT_Q4_1 ? 8 : 16;
    case FORMAT_Q8_0:
        return 128;
    case FORMAT_Q2_K:
        return 24;
    case FORMAT_Q3_K:
        return 75;
    case FORMAT_Q4_K:
        return 448;
    case FORMAT_Q5_K:
        return 914;
    case FORMAT_Q6_K:
        return 2368;
    case FORMAT_IQ1_S:
    case FORMAT_IQ1_M:
        return 12.5F;
    case FORMAT_MXFP4:
        return 5;
    case FORMAT_IQ2_XXS:
    case FORMAT_IQ2_XS:
    case FORMAT_IQ2_S:
        return 96;
    case FORMAT_IQ3_XXS:
    case FORMAT_IQ3_S:
        return 256;
    case FORMAT_IQ4_NL:
        return 118;
    case FORMAT_IQ4_XS:
        return 2176;
    case FORMAT_NVFP4:
        return 7.5F;
    default:
        return traits_of(format).zero_bits ? 11 : 8;
    }
}

/* The global scale that spreads NVFP4's random rows as far as uniform values in +-spread. */
HOST_DEVICE float random_nvfp4_scale(float spread)
{
    return spread / random_spread(FORMAT_NVFP4);
}

/* Its sign is random, which centres the values of every format on zero. */
HOST_DEVICE uint16_t random_coarse_scale(const fill_args *a, const row_layout *layout, int64_t row,
                                         int32_t at)
{
    format_traits t = traits_of(a->format);
    int32_t block = at * 8 / t.coarse_bits;
    uint64_t bits = random_bits(random_bits(a->seed, 1), (uint64_t)(row * a->n_in + block));
    float scale = (a->high - a->low) / random_spread(a->format) * (float)(56 + (bits & 15)) / 128;
    if (at * 8 % t.coarse_bits) /* the offset's: that of the middle code */
        scale *= (float)((1 << (t.code_bits + t.high_bits)) - 1) * (t.family == FORMAT_Q5_1 ? -0.5F : 0.5F);
    scale = bits & 16 ? -scale : scale;
    return layout->has_bf16_scales ? bf16_from_float(scale) : f16_from_float(scale);
}

/* op_fill() writes words of 16 bits in F16, and of 64 in the quantised formats. */
HOST_DEVICE int64_t random_word_count(const fill_args *a)
{
    return a->format == FORMAT_F16 ? a->count : a->count / a->n_in * format_row_bytes(a->format, a->n_in) / 8;
}

HOST_DEVICE uint64_t random_row_word(const fill_args *a, const row_layout *layout, int64_t index)
{
    uint64_t word = random_bits(random_bits(a->seed, 0), (uint64_t)index);
    int64_t row = index / (layout->row_bytes / 8);
    int32_t at = (int32_t)(index % (layout->row_bytes / 8)) * 8;
    if (a->format == FORMAT_NVFP4) /* scales from 1 to 1.875 */
        return at < layout->fine_at ? word : (word & 0x0707070707070707U) | 0x3838383838383838U;
    if (format_family(a->format) == FORMAT_MXFP4) { /* the two powers of two around the wanted scale */
        uint64_t exponent = float_to_bits((a->high - a->low) / 2 / random_spread(FORMAT_MXFP4)) >> 23;
        return at < layout->fine_at ? word : (word & 0x0101010101010101U) + exponent * 0x0101010101010101U;
    }
    for (int shift = 0; shift < 64; shift += 16, at += 2) {
        if (at >= layout->coarse_at && at < layout->zeros_at) {
            uint64_t scale = random_coarse_scale(a, layout, row, at - layout->coarse_at);
            word = (word & ~((uint64_t)0xFFFF << shift)) | scale << shift;
        }
    }
    return word;
}

HOST_DEVICE void store_random_word(const fill_args *a, const row_layout *layout, int64_t index)
{
    if (a->format == FORMAT_F16)
        ((uint16_t *)a->out)[index] = f16_from_float(fill_value(a->seed, index, a->low, a->high));
    else
        ((uint64_t *)a->out)[index] = random_row_word(a, layout, index);
}
