/* Dequantises a run of 32 weights of any format to BF16. Loading is separate from converting, so that a
 * kernel can have the next run in flight while it multiplies this one. */
#pragma once

#include "ops/gpu/portable/fp8.cuh"
#include "weights/quantised.h"

constexpr int OCTET = 8, RUN_OCTETS = RUN_VALUES / OCTET;

/* One row of a matrix. */
struct weight_row {
    const uint8_t *data;
    const float *scales; /* FP8: the row's own. NVFP4: the matrix's one */
};

DEVICE weight_row row_of(const matrix &weight, const row_layout &layout, int row)
{
    int64_t first_scale =
        weight.format == FORMAT_FP8_BLOCK ? row / FP8_BLOCK * CEIL_DIV(weight.n_in, FP8_BLOCK) : 0;
    return {static_cast<const uint8_t *>(weight.data) + (int64_t)row * layout.row_bytes,
            weight.scales + first_scale};
}

/* Beyond the row's n_in values, every run reads as zeros. */
template <weight_format FAMILY>
struct weight_run {
    packed_run packed;
    float scale;

    DEVICE void load(const weight_row &row, const row_layout &layout, int run, int n_in)
    {
        packed = {};
        if (run * RUN_VALUES < n_in)
            packed = load_run(FAMILY, &layout, row.data, run);
        scale = FAMILY == FORMAT_NVFP4 ? *row.scales : 1.0F;
    }

    template <bool IS_EXACT = false>
    DEVICE uint4 octet(const row_layout &layout, int index, const uint32_t *book) const
    {
        uint32_t quads[2];
        dequantise_octet(quads, FAMILY, &packed, index, book);
        float factor = scale * dequantise_scale(FAMILY, &layout, &packed, index / 2);
        constexpr float BIAS = 0x1p15F + 128;
        float offset = dequantise_offset(FAMILY, &packed, index / 2), values[OCTET];
#pragma unroll
        for (int i = 0; i < OCTET; i++) {
            /* A byte in the units' place of 2^15, which is several times faster than a conversion. Taking
             * that away with the offset saves an instruction, and errs by 2^-9 of a step at most. */
            uint64_t bytes = (uint64_t)float_to_bits(0x1p15F) << 32 | (quads[i / 4] ^ EACH_BYTE(128));
            float biased = __uint_as_float(pick_bytes(bytes, 0x7404 | i % 4 << 4));
            values[i] = IS_EXACT ? (biased - BIAS) * factor - offset
                                 : fmaf(biased, factor, -(BIAS * factor + offset));
        }
        return pack_bf16x8(values);
    }
};

template <>
struct weight_run<FORMAT_FP8_BLOCK> {
    uint4 codes[2];
    float scale;

    DEVICE void load(const weight_row &row, const row_layout &, int run, int n_in)
    {
        int first = run * RUN_VALUES;
#pragma unroll
        for (int i = 0; i < 2; i++)
            codes[i] = load_16_bytes_if(first + 16 * i < n_in, row.data + first + 16 * i);
        scale = first < n_in ? row.scales[first / FP8_BLOCK] : 0.0F;
    }

    DEVICE uint4 octet(const row_layout &, int index, const uint32_t *) const
    {
        const uint4 &four_words = codes[index / 2];
        uint32_t first = index % 2 ? four_words.z : four_words.x,
                 last = index % 2 ? four_words.w : four_words.y;
        /* A NaN code spoils its row's products whatever the others are, so it may spoil those too. */
        return widen_fp8(first, last,
                         nan_codes(first) | nan_codes(last) ? __uint_as_float(0x7FC00000U) : scale);
    }
};

DEVICE uint4 narrow_f16x8(uint4 v)
{
    auto narrow = [](uint32_t pair) {
        return pack_bf16(f16_to_float((uint16_t)pair), f16_to_float((uint16_t)(pair >> 16)));
    };
    return make_uint4(narrow(v.x), narrow(v.y), narrow(v.z), narrow(v.w));
}

/* Eight values of a matrix in BF16, F16 or F32, from value number `first` on. */
template <weight_format FORMAT>
DEVICE uint4 load_octet_as_bf16(const void *data, int64_t first)
{
    if constexpr (FORMAT == FORMAT_F32) {
        float values[OCTET];
        load_f32x8(static_cast<const float *>(data) + first, values);
        return pack_bf16x8(values);
    }
    uint4 octet = *reinterpret_cast<const uint4 *>(static_cast<const uint16_t *>(data) + first);
    return FORMAT == FORMAT_F16 ? narrow_f16x8(octet) : octet;
}

template <weight_format FORMAT>
requires(FORMAT == FORMAT_BF16 || FORMAT == FORMAT_F16 || FORMAT == FORMAT_F32) struct weight_run<FORMAT> {
    uint4 octets[RUN_OCTETS];

    DEVICE void load(const weight_row &row, const row_layout &, int run, int n_in)
    {
#pragma unroll
        for (int i = 0; i < RUN_OCTETS; i++) {
            int first = run * RUN_VALUES + i * OCTET;
            if constexpr (FORMAT == FORMAT_F32) {
                float values[OCTET] = {};
                if (first < n_in)
                    load_f32x8(reinterpret_cast<const float *>(row.data) + first, values);
                octets[i] = pack_bf16x8(values);
            } else {
                octets[i] = load_16_bytes_if(first < n_in, row.data + 2 * first);
            }
        }
    }

    template <bool IS_EXACT = true>
    DEVICE uint4 octet(const row_layout &, int index, const uint32_t *) const
    {
        return FORMAT == FORMAT_F16 ? narrow_f16x8(octets[index]) : octets[index];
    }
};

/* Calls `use` with the family of a format as its template argument. */
template <typename Use>
void with_family(weight_format format, Use use)
{
    switch (format_family(format)) {
#define USE_FAMILY(ID)                                                                                       \
    case FORMAT_##ID:                                                                                        \
        return use.template operator()<FORMAT_##ID>();
        USE_FAMILY(BF16)
        USE_FAMILY(F32)
        USE_FAMILY(FP8_BLOCK)
        USE_FAMILY(F16)
        FOR_EACH_FAMILY(USE_FAMILY)
#undef USE_FAMILY
    default:
        __builtin_unreachable();
    }
}

inline const char *unsupported_weights(const matrix &weight, const op_context *context)
{
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (weight.n_in % (weight.format == FORMAT_FP8_BLOCK ? 16 : OCTET) != 0)
        return "a matrix's input width must be a multiple of 8, or of 16 in FP8";
    return nullptr;
}
