/* The dot product of one run of quantised weights with 32 inputs, in integers. A weight's byte meets a 16-bit
 * input as it comes out of the dequantiser, where converting it for the tensor cores would take three times
 * the instructions. Inputs within 2^-7 of their run's largest are exact, and the rest err by 2^-15 of it. */
#pragma once

#include "ops/gpu/hopper/warp.cuh"
#include "ops/gpu/portable/dequant_bf16.cuh"

struct input_run {
    uint32_t pairs[RUN_VALUES / 2]; /* of 16-bit integers */
    float scale, half_sums[2];

    DEVICE void load(const bf16 *x)
    {
#pragma unroll
        for (int i = 0; i < RUN_OCTETS; i++) {
            uint4 octet = reinterpret_cast<const uint4 *>(x)[i];
            memcpy(pairs + 4 * i, &octet, sizeof octet);
        }
        uint32_t all_bits = 0;
#pragma unroll
        for (uint32_t pair : pairs)
            all_bits = max(all_bits, max(pair << 17, pair << 1));
        uint32_t exponent = max(all_bits >> 24, 15U);
        float factor = __uint_as_float((2 * 127 + 14 - exponent) << 23);
        scale = exponent == 255 ? NAN : __uint_as_float((exponent - 14) << 23);
        int sums[2] = {};
#pragma unroll
        for (int i = 0; i < RUN_VALUES / 2; i++) {
            /* The sum's last place is 1, so its low bits are the integer. */
            pairs[i] = permute_bytes(__float_as_uint(low_bf16(pairs[i]) * factor + 0x1.8p23F),
                                     __float_as_uint(high_bf16(pairs[i]) * factor + 0x1.8p23F), 0x5410);
            if (i % 2)
                sums[i / 8] = add_quad_dot(sums[i / 8], EACH_BYTE(1), pairs[i - 1], pairs[i]);
        }
        half_sums[0] = (float)sums[0], half_sums[1] = (float)sums[1];
    }
};

/* Twice the E2M1 levels, plus FP4_BIAS. A code with its sign set picks the sign of a table byte, which is
 * zero, so one look-up gives the positive levels and another the negative ones. The caller takes the bias
 * away with the inputs' sum. */
constexpr int FP4_BIAS = 12;

DEVICE void dequantise_biased_fp4(uint32_t (&quads)[2], uint32_t codes)
{
    uint32_t alternating[2], negated = codes ^ 0x88888888U;
#pragma unroll
    for (int i = 0; i < 2; i++)
        alternating[i] = EACH_BYTE(FP4_BIAS) + permute_bytes(0x03020100, 0x0C080604, codes >> 16 * i) -
                         permute_bytes(0x03020100, 0x0C080604, negated >> 16 * i);
    quads[0] = permute_bytes(alternating[0], alternating[1], 0x6420);
    quads[1] = permute_bytes(alternating[0], alternating[1], 0x7531);
}

/* A code book and its signs in shared memory, ready for use, and with a copy in each bank: lanes look up
 * entries at random, and their conflicts would take longer than all the arithmetic. */
struct spread_book {
    uint32_t *words; /* the entries, and then the signs */
    uint32_t
        magnitudes; /* the first four, which the compiler would load again for each use if it knew them */

    HOST_DEVICE int copies(weight_format family)
    {
        return code_book_entries(family) > 512 ? LANES / 2 : LANES;
    }

    HOST_DEVICE int entry_words(weight_format family)
    {
        return code_book_entries(family) * copies(family);
    }

    HOST_DEVICE int n_bytes(weight_format family)
    {
        return code_book_entries(family) ? 4 * (entry_words(family) + (LANES << stored_sign_bits(family)))
                                         : 0;
    }

    /* Entries of eight stay digits, and a sign adds 4 to its digit. Entries of four become bytes, and the
     * signs of two are the top bits of each byte's two digits. */
    static DEVICE uint32_t spread_signs(weight_format family, uint32_t stored)
    {
        uint32_t signs = complete_signs(family, stored), spread = 0;
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            spread |= (signs >> i & 1)
                      << (has_entries_of_four(family) ? 8 * (i % 4) + 7 - i / 4 * 4 : 4 * i + 2);
        return spread;
    }

    /* The whole block calls it, and runs `meanwhile` while the entries are being loaded. A barrier must
     * follow. */
    template <weight_format FAMILY, int N_THREADS, typename Work>
    DEVICE void fill(Work meanwhile) const
    {
        constexpr int PASS_WORDS = 4 * N_THREADS, MAX_PASSES = MAX_BOOK_ENTRIES * LANES / 2 / PASS_WORDS;
        auto store = [&](int at, uint32_t word) {
            *reinterpret_cast<uint4 *>(words + at) = make_uint4(word, word, word, word);
        };
        int own = 4 * threadIdx.x;
        uint32_t entries[MAX_PASSES];
#pragma unroll
        for (int i = 0; i < MAX_PASSES; i++)
            if (i * PASS_WORDS < entry_words(FAMILY))
                entries[i] = code_book(FAMILY)[(i * PASS_WORDS + own) / copies(FAMILY)];
        meanwhile();
        for (int at = own; code_book_entries(FAMILY) && at < LANES << stored_sign_bits(FAMILY);
             at += PASS_WORDS)
            store(entry_words(FAMILY) + at, spread_signs(FAMILY, at / LANES));
#pragma unroll
        for (int i = 0; i < MAX_PASSES; i++)
            if (i * PASS_WORDS < entry_words(FAMILY))
                store(i * PASS_WORDS + own, has_entries_of_four(FAMILY)
                                                ? pick_bytes(book_magnitudes(FAMILY), entries[i])
                                                : entries[i]);
    }

    /* The address is computed in bytes, so that one instruction both masks the index and adds the lane's
     * offset. */
    static DEVICE uint32_t look_up(const uint32_t *table, uint32_t index, int n_copies)
    {
        uint32_t lane_bytes = opaque(threadIdx.x % n_copies * 4);
        return *reinterpret_cast<const uint32_t *>(reinterpret_cast<const uint8_t *>(table) +
                                                   opaque(index * (4 * n_copies) | lane_bytes));
    }

    /* As dequantise_octet(). */
    template <weight_format FAMILY>
    DEVICE void decode(uint32_t (&quads)[2], const packed_run &packed, int octet) const
    {
        if (FAMILY == FORMAT_NVFP4 || FAMILY == FORMAT_MXFP4)
            return dequantise_biased_fp4(quads, packed.codes[octet]);
        if (!code_book_entries(FAMILY))
            return dequantise_octet(quads, FAMILY, &packed, octet, nullptr);
        auto entry = [&](int index) {
            return look_up(words, book_entry(FAMILY, &packed, index), copies(FAMILY));
        };
        uint32_t minuses = look_up(words + entry_words(FAMILY), stored_signs(FAMILY, &packed, octet), LANES);
        auto negated = [](uint32_t bytes) { return 0x01010100U - bytes; }; /* none is zero */
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (has_entries_of_four(FAMILY)) {
                uint32_t bytes = entry(2 * octet + i), mask = permute_bytes(minuses << 4 * i, 0, 0xBA98);
                quads[i] = (bytes & ~mask) | (negated(bytes) & mask);
            } else {
                quads[i] = permute_bytes(magnitudes, negated((uint32_t)book_magnitudes(FAMILY)),
                                         (entry(octet) + minuses) >> 16 * i);
            }
        }
    }
};

/* NVFP4's global scale is left out. `sums` starts at zero. */
template <weight_format FAMILY, int ROWS>
DEVICE void multiply_packed_run(float (&sums)[ROWS], const uint8_t *row, const row_layout &layout, int run,
                                const input_run (&x)[ROWS], const spread_book &book)
{
    packed_run packed = load_run(FAMILY, &layout, row, run);
    int dots[ROWS] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int &dot : dots)
            dot = half == 0 || family_scales_halves(FAMILY) ? 0 : dot;
#pragma unroll
        for (int octet = 2 * half; octet < 2 * half + 2; octet++) {
            uint32_t quads[2];
            book.decode<FAMILY>(quads, packed, octet);
#pragma unroll
            for (int i = 0; i < 2 * ROWS; i++) {
                const uint32_t *pairs = x[i / 2].pairs + 4 * octet + i % 2 * 2;
                dots[i / 2] = add_quad_dot(dots[i / 2], quads[i % 2], pairs[0], pairs[1]);
            }
        }
        constexpr bool IS_FP4 = FAMILY == FORMAT_NVFP4 || FAMILY == FORMAT_MXFP4;
        float scale = FAMILY == FORMAT_NVFP4
                          ? 0.5F * f16_to_float((uint16_t)(fp8x4_to_f16x4(packed.fine).x >> 16 * half))
                          : dequantise_scale(FAMILY, &layout, &packed, half);
        float offset = IS_FP4 ? FP4_BIAS * scale : dequantise_offset(FAMILY, &packed, half);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            if (half == 1 || family_scales_halves(FAMILY))
                sums[r] += scale * (float)dots[r];
            if (IS_FP4 || family_has_offsets(FAMILY))
                sums[r] -= offset * x[r].half_sums[half];
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++)
        sums[r] *= x[r].scale;
}

/* For the small matrices that a quantised checkpoint leaves in BF16, F16 or F32. */
DEVICE void load_plain_octet(float (&weights)[OCTET], const uint8_t *row, weight_format format, int first)
{
    if (format == FORMAT_F32)
        return load_f32x8(reinterpret_cast<const float *>(row) + first, weights);
    uint4 packed = *reinterpret_cast<const uint4 *>(row + 2 * first);
    unpack_bf16x8(packed, weights);
#pragma unroll
    for (float &weight : weights)
        weight = format == FORMAT_F16 ? f16_to_float((uint16_t)(__float_as_uint(weight) >> 16)) : weight;
}
