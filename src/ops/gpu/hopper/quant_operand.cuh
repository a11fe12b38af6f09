/* Dequantises runs of weights into F16 operands of the tensor cores, for the small-M and large-M kernels
 * alike.
 *
 * Below 5 bits these instructions, and not memory, limit the speed, so the common families have methods of
 * their own. Any other family, a new one included, goes through the signed bytes of weights/quantised.h. */
#pragma once

#include "ops/gpu/hopper/quant_ring.cuh"
#include "ops/gpu/hopper/quant_table.cuh"

#include <bit>

/* Operands are the weights times this power of two. For most families it keeps small scales out of F16's
 * subnormal range, and allows weights up to 1,023. FP4's scales must also absorb a factor of 2^14, which
 * leaves NVFP4 exact, and MXFP4 exact for scales from 2^-19 to 32. */
HOST_DEVICE float operand_gain(weight_format family)
{
    return family == FORMAT_NVFP4 ? 0x1p-7F : family == FORMAT_MXFP4 ? 0x1p-4F : 64;
}

/* ---- Scales ---- */

/* For sixteen values: operand = scale * level + shift. Each is one F16 value, twice. */
struct f16_scaling {
    uint32_t scale, shift;
};

constexpr uint32_t F16_SIGNS = 0x80008000U;

/* A positive integer that F16 holds exactly. */
constexpr uint32_t f16_of(uint32_t value)
{
    uint32_t exponent = std::bit_width(value) - 1;
    return (exponent + 15) << 10 | ((value << 10 >> exponent) & 0x3FF);
}

template <uint32_t LOW, uint32_t HIGH = LOW>
constexpr uint32_t F16_PAIR = f16_of(LOW) | f16_of(HIGH) << 16;

/* IQ2's and IQ3's scales are the block's times an odd number, whose upper four bits are stored. Those bits go
 * into the mantissa of F16's 33, which spares converting them. */
template <weight_format FAMILY>
DEVICE f16_scaling book_scaling(const packed_run &run, int half)
{
    constexpr uint32_t GAIN = FAMILY == FORMAT_IQ3_S ? 64 : FAMILY == FORMAT_IQ3_XXS ? 16 : 8;
    uint32_t steps = FAMILY == FORMAT_IQ2_XXS   ? run.codes[1] >> 22
                     : FAMILY == FORMAT_IQ3_XXS ? run.high[0] >> 22
                     : FAMILY == FORMAT_IQ3_S   ? run.fine << 6
                                                : (run.fine & 255) * 0x00040040U;
    uint32_t odd_plus_32 = (steps & 0x03C003C0U) | F16_PAIR<33>;
    uint32_t factors = fma_f16x2(odd_plus_32, F16_PAIR<GAIN>, F16_PAIR<32 * GAIN> ^ F16_SIGNS);
    return {repeat_half(multiply_f16x2(factors, repeat_half(run.coarse, 0)), half)};
}

/* Likewise, Q4_K's and Q5_K's scale goes into the mantissa of 512, and their minimum into that of 64. */
DEVICE f16_scaling k_quant_scaling(const packed_run &run)
{
    uint32_t biased = (run.fine * 0x4002 & 0x03F0007EU) | F16_PAIR<512, 64>;
    uint32_t factors = fma_f16x2(biased, F16_PAIR<64> ^ 0x80000000U, F16_PAIR<512 * 64, 64 * 64> ^ 0x8000U);
    uint32_t both = multiply_f16x2(factors, run.coarse);
    return {repeat_half(both, 0), repeat_half(both, 1)};
}

/* The front end's scales for FP4 are for doubled levels, and it converts each E4M3 scale separately. */
DEVICE f16_scaling nvfp4_scaling(const packed_run &run, int half)
{
    uint32_t scaled = (permute_bytes(run.fine, 0, 0x4140) * 128 + 0x40004000U) & 0xBF80BF80U; /* by 2^-8 */
    return {repeat_half(multiply_f16x2(scaled, F16_PAIR<1 << 15>), half)};
}

template <weight_format FAMILY>
DEVICE uint32_t zero_point_of(const packed_run &run)
{
    return FAMILY == FORMAT_INT4_G32 ? run.fine : code_bias(FAMILY);
}

/* The scaling of one half of a run, which includes operand_gain(). */
template <weight_format FAMILY>
DEVICE f16_scaling scaling_of(const row_layout &layout, const packed_run &run, int half)
{
    if (code_book_entries(FAMILY))
        return book_scaling<FAMILY>(run, half);
    if (FAMILY == FORMAT_Q4_K || FAMILY == FORMAT_Q5_K)
        return k_quant_scaling(run);
    if (FAMILY == FORMAT_NVFP4)
        return nvfp4_scaling(run, half);
    half_scaling scaling = dequantise_scaling(FAMILY, &layout, &run, half);
    float scale = scaling.scale * (operand_gain(FAMILY) * (FAMILY == FORMAT_MXFP4 ? 0x1p15F : 1));
    if (method_of(FAMILY) != dequant_method::NIBBLES && !family_has_offsets(FAMILY))
        return {pack_f16(scale, scale)};
    uint32_t both = pack_f16(scale, family_has_offsets(FAMILY) ? scaling.offset * -operand_gain(FAMILY)
                                                               : -scale * (float)zero_point_of<FAMILY>(run));
    return {repeat_half(both, 0), repeat_half(both, 1)};
}

/* ---- Octets, as four pairs of F16 values ---- */

/* The three magnitudes are scaled first, as separate tables of their low and high bytes. PRMT then looks up a
 * quad's bytes in each, and the signs choose between the high bytes and their negatives. */
template <weight_format FAMILY>
DEVICE void dequantise_digit_octet(uint32_t (&pairs)[4], const packed_run &run, int octet, uint32_t scale,
                                   const operand_table &table)
{
    uint32_t smaller = multiply_f16x2(scale, F16_PAIR<8, 25>), largest = multiply_f16x2(scale, F16_PAIR<43>);
    uint32_t low_bytes = permute_bytes(smaller, largest, 0x0420);
    uint32_t high_bytes = permute_bytes(smaller, largest, 0x0531);
    uint32_t digits = table.book_entry_of<FAMILY, uint32_t>(run, octet) + table.signs_of<FAMILY>(run, octet);
#pragma unroll
    for (int quad = 0; quad < 2; quad++) {
        uint32_t picks = quad ? high_half(digits) : digits;
        uint32_t low = permute_bytes(low_bytes, low_bytes, picks);
        uint32_t high = permute_bytes(high_bytes, high_bytes ^ EACH_BYTE(0x80), picks);
        pairs[2 * quad] = permute_bytes(low, high, 0x5140);
        pairs[2 * quad + 1] = permute_bytes(low, high, 0x7362);
    }
}

/* The signs go into the scale, so that one multiplication applies both. */
template <weight_format FAMILY>
DEVICE void dequantise_value_octet(uint32_t (&pairs)[4], const packed_run &run, int octet, uint32_t scale,
                                   const operand_table &table)
{
    uint32_t digits = table.signs_of<FAMILY>(run, octet);
    uint32_t mixed = scale ^ 0x80000000U, negated = scale ^ F16_SIGNS;
#pragma unroll
    for (int quad = 0; quad < 2; quad++) {
        uint2 magnitudes = table.book_entry_of<FAMILY, uint2>(run, 2 * octet + quad);
        uint32_t picks = quad ? digits >> 16 : digits;
        pairs[2 * quad] = multiply_f16x2(magnitudes.x, permute_bytes(mixed, mixed, picks));
        pairs[2 * quad + 1] = multiply_f16x2(magnitudes.y, permute_bytes(scale, negated, picks));
    }
}

/* The table holds eight times the grid, to which 1 is added or from which it is subtracted
 * (weights/dequant/iq1.h). */
template <weight_format FAMILY>
DEVICE void dequantise_grid_octet(uint32_t (&pairs)[4], const packed_run &run, int octet, uint32_t scale,
                                  const operand_table &table)
{
    uint4 entry = table.entry<uint4>(iq1_entry(FAMILY, &run, octet));
    const uint32_t levels[4] = {entry.x, entry.y, entry.z, entry.w};
    uint32_t shift = scale ^ iq1_is_lowered(FAMILY, &run, octet) * F16_SIGNS;
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = fma_f16x2(levels[i], scale, shift);
}

DEVICE void dequantise_level_octet(uint32_t (&pairs)[4], const packed_run &run, int octet, uint32_t scale,
                                   const operand_table &table)
{
#pragma unroll
    for (int i = 0; i < 4; i++) {
        /* The product has a quad's first two codes in byte 1, and its last two in byte 3. */
        uint32_t joined = plane_quad(run.codes, 4, 2 * octet + i / 2) * 0x1001;
        const uint8_t *entry =
            plus_byte_products(table.own_entries, joined, table.plan.entry_factors[i % 2 * 2 + 1]);
        pairs[i] = multiply_f16x2(*reinterpret_cast<const uint32_t *>(entry), scale);
    }
}

/* Two bytes of a word as the F16 values 1,024 + byte, which have them under the byte 0x64. */
DEVICE uint32_t bytes_plus_1024(uint32_t bytes, int pair, const operand_table &table)
{
    return permute_bytes(bytes, table.kept_bytes, pair ? 0x4342 : 0x4140);
}

/* The low nibbles are what is left of the bytes without the high nibbles. */
DEVICE void dequantise_nibble_octet(uint32_t (&pairs)[4], uint32_t codes, f16_scaling scaling,
                                    const operand_table &table)
{
    constexpr uint32_t SIXTEENTH = F16_PAIR<1> - 4 * 0x04000400U;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t bytes = bytes_plus_1024(codes, i, table), rounded = bytes & 0xFFF0FFF0U;
        uint32_t high = fma_f16x2(rounded, SIXTEENTH, F16_PAIR<64> ^ F16_SIGNS);
        pairs[i] = fma_f16x2(subtract_f16x2(bytes, rounded), scaling.scale, scaling.shift);
        pairs[2 + i] = fma_f16x2(high, scaling.scale, scaling.shift);
    }
}

/* Sets two pairs from the levels code - zero_point, where each byte of `quad` is a code times 2^shift. */
template <weight_format FAMILY>
DEVICE void dequantise_quad(uint32_t *pairs, uint32_t quad, int shift, uint32_t zero_point,
                            f16_scaling scaling, const operand_table &table)
{
    uint32_t unshift = (15 - shift) * 0x04000400U;
    uint32_t minus_bias = (25 - shift) * 0x04000400U + F16_SIGNS + (zero_point << shift) * 0x00010001U;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t levels = fma_f16x2(bytes_plus_1024(quad, i, table), unshift, minus_bias);
        pairs[i] = family_has_offsets(FAMILY) ? fma_f16x2(levels, scaling.scale, scaling.shift)
                                              : multiply_f16x2(levels, scaling.scale);
    }
}

template <weight_format FAMILY>
DEVICE void dequantise_linear_octet(uint32_t (&pairs)[4], const packed_run &run, int octet,
                                    f16_scaling scaling, const operand_table &table)
{
    format_traits traits = traits_of(FAMILY);
#pragma unroll
    for (int quad = 2 * octet; quad < 2 * octet + 2; quad++) {
        /* A code that lies whole in its byte is not shifted down. */
        int shift = traits.high_bits ? 0 : quad * traits.code_bits % 8;
        uint32_t codes = plane_quad(run.codes, traits.code_bits, quad) << shift;
        if (traits.high_bits)
            codes |= plane_quad(run.high, traits.high_bits, quad) << traits.code_bits;
        dequantise_quad<FAMILY>(pairs + quad % 2 * 2, codes, shift, code_bias(FAMILY), scaling, table);
    }
}

template <weight_format FAMILY>
DEVICE void dequantise_byte_octet(uint32_t (&pairs)[4], const packed_run &run, int octet, f16_scaling scaling,
                                  const operand_table &table)
{
    uint32_t quads[2];
    dequantise_octet(quads, FAMILY, &run, octet, nullptr);
#pragma unroll
    for (int i = 0; i < 2; i++)
        dequantise_quad<FAMILY>(pairs + 2 * i, quads[i] ^ EACH_BYTE(128), 0, 128, scaling, table);
}

/* An E2M1 code's bits, moved to the sign and to the lowest exponent bits of F16, are its value times 2^-14.
 */
DEVICE void dequantise_fp4_octet(uint32_t (&pairs)[4], uint32_t codes, uint32_t scale)
{
    const uint32_t high_bytes[2] = {(codes << 1 & EACH_BYTE(0x0E)) | (codes << 4 & EACH_BYTE(0x80)),
                                    (codes >> 3 & EACH_BYTE(0x0E)) | (codes & EACH_BYTE(0x80))};
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = multiply_f16x2(permute_bytes(high_bytes[i / 2], 0, i % 2 ? 0x3424 : 0x1404), scale);
}

template <weight_format FAMILY>
DEVICE void dequantise_operand_octet(uint32_t (&pairs)[4], const packed_run &run, int octet,
                                     f16_scaling scaling, const operand_table &table)
{
    switch (method_of(FAMILY)) {
    case dequant_method::NIBBLES:
        return dequantise_nibble_octet(pairs, run.codes[octet], scaling, table);
    case dequant_method::LINEAR:
        return dequantise_linear_octet<FAMILY>(pairs, run, octet, scaling, table);
    case dequant_method::FP4:
        return dequantise_fp4_octet(pairs, run.codes[octet], scaling.scale);
    case dequant_method::DIGIT_BOOK:
        return dequantise_digit_octet<FAMILY>(pairs, run, octet, scaling.scale, table);
    case dequant_method::VALUE_BOOK:
        return dequantise_value_octet<FAMILY>(pairs, run, octet, scaling.scale, table);
    case dequant_method::TERNARY_GRID:
        return dequantise_grid_octet<FAMILY>(pairs, run, octet, scaling.scale, table);
    case dequant_method::LEVEL_PAIRS:
        return dequantise_level_octet(pairs, run, octet, scaling.scale, table);
    case dequant_method::BYTES:
        return dequantise_byte_octet<FAMILY>(pairs, run, octet, scaling, table);
    }
}

/* ---- Whole operands ---- */

/* The first operands of eight MMAs with k = 16. MMA j gets values 4 j to 4 j + 3 of each lane's run. A dot
 * product does not depend on the order of its terms, so it is enough that the activations are ordered to
 * match. */
using run_operands = uint32_t[RUN_QUADS][4];

/* Sets the operands of one of the lane's two rows. */
template <weight_format FAMILY>
DEVICE void dequantise_row(run_operands &operands, int row, const row_layout &layout, const packed_run &run,
                           const operand_table &table)
{
    f16_scaling scaling;
#pragma unroll
    for (int octet = 0; octet < RUN_OCTETS; octet++) {
        if (octet == 0 || (octet == RUN_OCTETS / 2 && family_scales_halves(FAMILY)))
            scaling = scaling_of<FAMILY>(layout, run, octet / 2);
        uint32_t pairs[4];
        dequantise_operand_octet<FAMILY>(pairs, run, octet, scaling, table);
#pragma unroll
        for (int i = 0; i < 4; i++)
            operands[2 * octet + i / 2][i % 2 * 2 + row] = pairs[i];
    }
}

/* The run is as for staged_rows::load(). own_run differs between the four lanes of a row. */
template <weight_format FAMILY>
DEVICE void dequantise_operands(run_operands &operands, const staged_rows &staged, int first_run, int own_run,
                                const operand_table &table)
{
#pragma unroll
    for (int row = 0; row < 2; row++)
        dequantise_row<FAMILY>(operands, row, staged.layout, staged.load<FAMILY>(row, first_run, own_run),
                               table);
}

/* Calls `use` with a quantised family as its template argument. A kernel branches on the format around its
 * inner loop, so that the rest of it is compiled only once. */
template <typename Use>
DEVICE void with_quantised_family(weight_format family, Use use)
{
    switch (family) {
#define USE_FAMILY(ID)                                                                                       \
    case FORMAT_##ID:                                                                                        \
        return use.template operator()<FORMAT_##ID>();
        FOR_EACH_FAMILY(USE_FAMILY)
#undef USE_FAMILY
    default:
        __builtin_unreachable();
    }
}

inline const char *unsupported_quantised(const matrix &weight)
{
    return plan_ring(weight.format, weight.n_in).n_chunks > ROW_COPIERS
               ? "the format has too many bytes of scales and high bits"
               : nullptr;
}
