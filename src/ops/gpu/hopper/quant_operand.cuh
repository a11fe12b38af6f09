/* Dequantises runs of weights into F16 operands of the tensor cores, for the small-M and large-M kernels
 * alike.
 *
 * Below 5 bits these instructions, and not memory, limit the speed, so the common families have methods of
 * their own. Any other family, a new one included, goes through the signed bytes of weights/quantised.h. */
#pragma once

#include "ops/gpu/hopper/quant_ring.cuh"
#include "ops/gpu/portable/dequant_bf16.cuh"

/* How a family becomes F16. */
enum class dequant_method {
    LINEAR,       /* evenly spaced, unsigned codes */
    FP4,          /* E2M1 codes */
    SIGNED_BOOK,  /* IQ2 and IQ3: a table of four or eight magnitudes, and a sign for each value */
    TERNARY_GRID, /* IQ1: a table of eight values from -1 to 1, and a shift */
    LEVEL_PAIRS,  /* IQ4: a table of the levels of two codes */
    BYTES,
};

HOST_DEVICE dequant_method method_of(weight_format family)
{
    switch (family) {
    case FORMAT_Q2_K:
    case FORMAT_Q3_K:
    case FORMAT_Q4_0:
    case FORMAT_Q4_K:
    case FORMAT_Q5_0:
    case FORMAT_Q5_1:
    case FORMAT_Q5_K:
    case FORMAT_Q6_K:
    case FORMAT_INT4_G32:
        return dequant_method::LINEAR;
    case FORMAT_MXFP4:
    case FORMAT_NVFP4:
        return dequant_method::FP4;
    case FORMAT_IQ1_S:
    case FORMAT_IQ1_M:
        return dequant_method::TERNARY_GRID;
    case FORMAT_IQ4_NL:
    case FORMAT_IQ4_XS:
        return dequant_method::LEVEL_PAIRS;
    default:
        return code_book_entries(family) ? dequant_method::SIGNED_BOOK : dequant_method::BYTES;
    }
}

/* Operands are the weights times this power of two. For most families it keeps small scales out of F16's
 * subnormal range, and allows weights up to 1,023. FP4's scales must also absorb a factor of 2^14, which
 * leaves NVFP4 exact, and MXFP4 exact for scales from 2^-19 to 32. */
HOST_DEVICE float operand_gain(weight_format family)
{
    return family == FORMAT_NVFP4 ? 0x1p-7F : family == FORMAT_MXFP4 ? 0x1p-4F : 64;
}

/* What sums of a matrix's operands must be multiplied by. `scales` is the matrix's own. */
DEVICE float operand_factor(weight_format family, const float *scales)
{
    return 1 / operand_gain(family) * (family == FORMAT_NVFP4 ? *scales : 1.0F);
}

/* A family's table as F16 in shared memory. Lanes look up entries at random, so each entry is repeated over
 * `stride` bytes. At 128, no two lanes that are served together can meet in a bank. */
struct operand_table {
    static constexpr int FULL_STRIDE = 128, MIN_STRIDE = 16;

    uint8_t *own_copy; /* this lane's copy of the first entry */
    int stride;
    /* The high byte of F16's 1,024. It is made to look like a variable, because PRMT has room for one
     * constant, and the assembler would otherwise load the other one again before every use. */
    uint32_t high_byte_of_1024 = 0x64 + (stride >> 16);

    HOST_DEVICE int count_entries(weight_format family)
    {
        dequant_method method = method_of(family);
        return method == dequant_method::TERNARY_GRID  ? (int)IQ1_GRID_ENTRIES
               : method == dequant_method::LEVEL_PAIRS ? 256
                                                       : code_book_entries(family);
    }

    HOST_DEVICE int entry_bytes(weight_format family)
    {
        return method_of(family) == dequant_method::LEVEL_PAIRS ? 4 : has_entries_of_four(family) ? 8 : 16;
    }

    /* The widest stride with which the table fits in so many bytes, or else the narrowest. */
    static int stride_within(weight_format family, int n_bytes)
    {
        int stride = FULL_STRIDE;
        while (stride > MIN_STRIDE && count_entries(family) * stride > n_bytes)
            stride /= 2;
        return stride;
    }

    /* An entry's values, repeated to make eight. */
    static DEVICE uint4 make_entry(weight_format family, int index)
    {
        uint32_t quads[2];
        if (method_of(family) == dequant_method::TERNARY_GRID) {
            uint32_t digits = iq1_grid()[index];
            quads[0] = pick_bytes(0x0800F8, digits & 0x3333);
            quads[1] = pick_bytes(0x0800F8, digits >> 2 & 0x3333);
        } else if (method_of(family) == dequant_method::LEVEL_PAIRS) {
            packed_run run = {.codes = {(index / 16 | index % 16 << 8) * 0x00110011U}};
            dequantise_octet(quads, FORMAT_IQ4_NL, &run, 0, nullptr);
        } else {
            uint32_t digits = code_book(family)[index];
            quads[0] = pick_bytes(book_magnitudes(family), digits);
            quads[1] =
                pick_bytes(book_magnitudes(family), has_entries_of_four(family) ? digits : digits >> 16);
        }
        float values[OCTET];
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            values[i] = (float)(int8_t)byte_of(quads, i);
        return make_uint4(pack_f16(values[0], values[1]), pack_f16(values[2], values[3]),
                          pack_f16(values[4], values[5]), pack_f16(values[6], values[7]));
    }

    /* The whole block calls it, and a barrier must follow. */
    static DEVICE void fill(uint8_t *entries, weight_format family, int stride)
    {
        for (int index = threadIdx.x; index < count_entries(family); index += blockDim.x) {
            uint4 entry = make_entry(family, index);
            for (int done = 0; done < stride; done += 16)
                *reinterpret_cast<uint4 *>(entries + index * stride +
                                           ((done + 16 * threadIdx.x) & (stride - 1))) = entry;
        }
    }

    static DEVICE operand_table at(uint8_t *entries, weight_format family, int stride)
    {
        return {pinned_shared(entries + (threadIdx.x * entry_bytes(family) & (stride - 1))), stride};
    }

    template <typename Entry>
    DEVICE Entry look_up(uint32_t index) const
    {
        return *reinterpret_cast<const Entry *>(own_copy + index * stride);
    }
};

DEVICE void split_octet(uint32_t (&pairs)[4], uint4 octet)
{
    pairs[0] = octet.x;
    pairs[1] = octet.y;
    pairs[2] = octet.z;
    pairs[3] = octet.w;
}

DEVICE uint32_t both_f16(float value)
{
    return pack_f16(value, value);
}

/* The sign goes into the scale, so that one multiplication applies both. */
template <weight_format FAMILY>
DEVICE void dequantise_book_octet(uint32_t (&pairs)[4], const packed_run &run, int octet, uint32_t scale,
                                  const operand_table &table)
{
    if (has_entries_of_four(FAMILY)) {
        uint2 first = table.look_up<uint2>(book_entry(FAMILY, &run, 2 * octet));
        uint2 second = table.look_up<uint2>(book_entry(FAMILY, &run, 2 * octet + 1));
        split_octet(pairs, make_uint4(first.x, first.y, second.x, second.y));
    } else {
        split_octet(pairs, table.look_up<uint4>(book_entry(FAMILY, &run, octet)));
    }
    uint32_t signs = stored_signs(FAMILY, &run, octet);
    if (stored_sign_bits(FAMILY) ==
        7) /* The count's lowest bit is the eighth sign, and its others are unused. */
        signs = opaque(signs) + __popc(signs) * 128;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t at_sign_bits = signs * (0x40008000U >> 2 * i);
        pairs[i] = multiply_f16x2(pairs[i], scale ^ (at_sign_bits & 0x80008000U));
    }
}

/* The table holds eight times the grid, to which 1 is added or from which it is subtracted
 * (weights/dequant/iq1.h). */
template <weight_format FAMILY>
DEVICE void dequantise_grid_octet(uint32_t (&pairs)[4], const packed_run &run, int octet, uint32_t scale,
                                  const operand_table &table)
{
    split_octet(pairs, table.look_up<uint4>(iq1_entry(FAMILY, &run, octet)));
    uint32_t shift = scale ^ iq1_is_lowered(FAMILY, &run, octet) * 0x80008000U;
#pragma unroll
    for (uint32_t &pair : pairs)
        pair = fma_f16x2(pair, scale, shift);
}

DEVICE void dequantise_level_octet(uint32_t (&pairs)[4], const packed_run &run, int octet, uint32_t scale,
                                   const operand_table &table)
{
#pragma unroll
    for (int i = 0; i < 4; i++) {
        /* The product has a quad's first two codes in byte 1, and its last two in byte 3. */
        uint32_t joined = plane_quad(run.codes, 4, 2 * octet + i / 2) * 0x1001;
        pairs[i] =
            multiply_f16x2(table.look_up<uint32_t>(permute_bytes(joined, 0, i % 2 ? 0x4443 : 0x4441)), scale);
    }
}

/* Sets two pairs to scale * (code - zero_point) - offset, where each byte of `quad` is a code times 2^shift.
 * Such a byte under the byte 0x64 is the F16 value 1,024 + byte. */
template <weight_format FAMILY>
DEVICE void dequantise_quad(uint32_t *pairs, uint32_t quad, int shift, uint32_t zero_point,
                            half_scaling scaling, const operand_table &table)
{
    uint32_t unshift = (15 - shift) * 0x04000400U;
    uint32_t minus_bias = (25 - shift) * 0x04000400U + 0x80008000U + (zero_point << shift) * 0x00010001U;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t levels =
            fma_f16x2(permute_bytes(quad, table.high_byte_of_1024, i ? 0x4342 : 0x4140), unshift, minus_bias);
        pairs[i] = family_has_offsets(FAMILY)
                       ? fma_f16x2(levels, both_f16(scaling.scale), both_f16(-scaling.offset))
                       : multiply_f16x2(levels, both_f16(scaling.scale));
    }
}

template <weight_format FAMILY>
DEVICE void dequantise_linear_octet(uint32_t (&pairs)[4], const packed_run &run, int octet,
                                    half_scaling scaling, const operand_table &table)
{
    format_traits traits = traits_of(FAMILY);
    uint32_t zero_point = FAMILY == FORMAT_INT4_G32 ? run.fine : code_bias(FAMILY);
#pragma unroll
    for (int quad = 2 * octet; quad < 2 * octet + 2; quad++) {
        /* A code that lies whole in its byte is not shifted down. */
        int shift = traits.high_bits ? 0 : quad * traits.code_bits % 8;
        uint32_t codes = plane_quad(run.codes, traits.code_bits, quad) << shift;
        if (traits.high_bits)
            codes |= plane_quad(run.high, traits.high_bits, quad) << traits.code_bits;
        dequantise_quad<FAMILY>(pairs + quad % 2 * 2, codes, shift, zero_point, scaling, table);
    }
}

template <weight_format FAMILY>
DEVICE void dequantise_byte_octet(uint32_t (&pairs)[4], const packed_run &run, int octet,
                                  half_scaling scaling, const operand_table &table)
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

/* The scale for dequantise_fp4_octet(). The front end's scales are for doubled levels, and it converts each
 * E4M3 scale separately. */
template <weight_format FAMILY>
DEVICE uint32_t fp4_scale(const packed_run &run, int half, float scale)
{
    if (FAMILY != FORMAT_NVFP4)
        return both_f16(scale * 0x1p15F);
    uint32_t scaled = (permute_bytes(run.fine, 0, 0x4140) * 128 + 0x40004000U) & 0xBF80BF80U; /* by 2^-8 */
    uint32_t both_halves = multiply_f16x2(scaled, 0x78007800U /* 2^15 */);
    return permute_bytes(both_halves, 0, half ? 0x3232 : 0x1010);
}

template <weight_format FAMILY>
DEVICE void dequantise_operand_octet(uint32_t (&pairs)[4], const packed_run &run, int octet,
                                     half_scaling scaling, const operand_table &table)
{
    switch (method_of(FAMILY)) {
    case dequant_method::LINEAR:
        return dequantise_linear_octet<FAMILY>(pairs, run, octet, scaling, table);
    case dequant_method::FP4:
        return dequantise_fp4_octet(pairs, run.codes[octet],
                                    fp4_scale<FAMILY>(run, octet / 2, scaling.scale));
    case dequant_method::SIGNED_BOOK:
        return dequantise_book_octet<FAMILY>(pairs, run, octet, both_f16(scaling.scale), table);
    case dequant_method::TERNARY_GRID:
        return dequantise_grid_octet<FAMILY>(pairs, run, octet, both_f16(scaling.scale), table);
    case dequant_method::LEVEL_PAIRS:
        return dequantise_level_octet(pairs, run, octet, both_f16(scaling.scale), table);
    case dequant_method::BYTES:
        return dequantise_byte_octet<FAMILY>(pairs, run, octet, scaling, table);
    }
}

/* The first operands of eight MMAs with k = 16. MMA j gets values 4 j to 4 j + 3 of each lane's run. A dot
 * product does not depend on the order of its terms, so it is enough that the activations are ordered to
 * match. */
using run_operands = uint32_t[RUN_QUADS][4];

/* `run` counts from the stage's start, and differs between the four lanes of a row. */
template <weight_format FAMILY>
DEVICE void dequantise_operands(run_operands &operands, const staged_rows &staged, int run,
                                const operand_table &table)
{
#pragma unroll
    for (int row = 0; row < 2; row++) {
        packed_run packed =
            load_run(FAMILY, &staged.layout, __builtin_assume_aligned(staged.rows[row], 16), run);
        half_scaling scaling;
#pragma unroll
        for (int octet = 0; octet < RUN_OCTETS; octet++) {
            if (octet == 0 || (octet == RUN_OCTETS / 2 && family_scales_halves(FAMILY))) {
                scaling = dequantise_scaling(FAMILY, &staged.layout, &packed, octet / 2);
                scaling.scale *= operand_gain(FAMILY);
                scaling.offset *= operand_gain(FAMILY);
            }
            uint32_t pairs[4];
            dequantise_operand_octet<FAMILY>(pairs, packed, octet, scaling, table);
#pragma unroll
            for (int i = 0; i < 4; i++)
                operands[2 * octet + i / 2][i % 2 * 2 + row] = pairs[i];
        }
    }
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
