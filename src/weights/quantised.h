/* The layout of quantised rows, and the decoder that the CPU and GPU kernels share.
 *
 * A file keeps each block's codes and scales together, at odd offsets. In memory a row keeps like with like,
 * in up to five planes whose widths the table in formats.h gives: codes, their high bits, fine scales, coarse
 * scales, zero points. Neighbouring threads then read neighbouring, aligned words.
 *
 * Whatever the format, a run of 32 values decodes to 32 signed bytes, and a scale and an offset for each
 * half: value = scale * byte - offset. The product is exact in F32, so a fused multiply-add changes nothing.
 *
 * Four consecutive values are a quad. In a plane of 1, 2, 4 or 8 bits a value, a quad has the same bits of
 * each byte of a word, so that one shift and one mask yield its four bytes.
 *
 * A kernel is written for a family, a constant that folds every switch here away:
 *     row_layout layout = row_layout_of(weight.format, weight.n_in);
 *     packed_run packed = load_run(FAMILY, &layout, row, run);    only loads, so issue several first
 *     decoded_run values = decode_run(FAMILY, &layout, &packed, code_book(FAMILY));
 * NVFP4's global scale is left for the caller, who can apply it to a sum. */
#pragma once

#include "weights/formats.h"

#if defined(__CUDA_ARCH__) || defined(__HIP__)
#define DECODER HOST_DEVICE
#define FULLY_UNROLLED _Pragma("unroll")
#elif defined(__CUDACC__)
#define DECODER HOST_DEVICE
#define FULLY_UNROLLED
#else
#define DECODER static inline __attribute__((always_inline))
#define FULLY_UNROLLED _Pragma("GCC unroll 8")
#endif

enum { RUN_QUADS = RUN_VALUES / 4, HALF_RUN = RUN_VALUES / 2 };

/* Each format is its own family, except that INT4_G32 stands for all of INT4. */
/* clang-format off */
#define FOR_EACH_FAMILY(X)                                                      \
    X(Q4_0) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K)     \
    X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ4_NL) X(IQ4_XS)       \
    X(NVFP4) X(INT4_G32)
/* clang-format on */

DECODER weight_format format_family(weight_format format)
{
    return format > FORMAT_INT4_G32 ? FORMAT_INT4_G32 : format;
}

/* Whether any offset can be other than zero. */
DECODER bool family_has_offsets(weight_format family)
{
    return traits_of(family).coarse_bits == 32;
}

/* Whether the halves of a run can have different scales. */
DECODER bool family_scales_halves(weight_format family)
{
    return family == FORMAT_Q2_K || family == FORMAT_Q3_K || family == FORMAT_Q6_K ||
           family == FORMAT_IQ2_XS || family == FORMAT_IQ2_S || family == FORMAT_NVFP4;
}

/* ---- Planes ---- */

typedef struct {
    int32_t high_at, fine_at, coarse_at, zeros_at; /* in bytes; the codes are at 0 */
    int32_t row_bytes;
    int32_t block_shift; /* run >> block_shift is its block */
    bool has_zeros, has_bf16_scales;
} row_layout;

HOST_DEVICE row_layout row_layout_of(weight_format format, int32_t n_in)
{
    format_traits t = traits_of(format);
    row_layout layout;
    layout.high_at = n_in / 8 * t.code_bits;
    layout.fine_at = layout.high_at + n_in / 8 * t.high_bits;
    layout.coarse_at = layout.fine_at + n_in / RUN_VALUES * t.fine_bits / 8;
    layout.zeros_at = layout.coarse_at + n_in / t.block_values * t.coarse_bits / 8;
    layout.row_bytes = (int32_t)format_row_bytes(format, n_in);
    layout.block_shift = (t.block_values > 32) + (t.block_values > 64) + (t.block_values > 128);
    layout.has_zeros = t.zero_bits != 0;
    layout.has_bf16_scales = format >= FORMAT_INT4_G32 && format < FORMAT_INT4_G32_F16;
    return layout;
}

/* One run's share of each plane. */
typedef struct {
    uint32_t codes[8], high[2];
    uint32_t fine; /* INT4 has its zero point here */
    uint32_t coarse;
} packed_run;

/* One aligned load of 2, 4, 8 or 16 bytes, or two of 16. */
DECODER void load_aligned(void *to, const uint8_t *from, int n_bytes)
{
#if defined(__CUDACC__) || defined(__HIP__)
    struct alignas(8) two_words {
        uint32_t words[2];
    };
    struct alignas(16) four_words {
        uint32_t words[4];
    };
    if (n_bytes >= 16) {
        FULLY_UNROLLED
        for (int i = 0; i < n_bytes / 16; i++) {
            four_words loaded = reinterpret_cast<const four_words *>(from)[i];
            memcpy(static_cast<uint32_t *>(to) + 4 * i, &loaded, 16);
        }
    } else if (n_bytes == 8) {
        two_words loaded = *reinterpret_cast<const two_words *>(from);
        memcpy(to, &loaded, 8);
    } else if (n_bytes) {
        *static_cast<uint32_t *>(to) = n_bytes == 4 ? *reinterpret_cast<const uint32_t *>(from)
                                                    : *reinterpret_cast<const uint16_t *>(from);
    }
#else
    memcpy(to, from, (size_t)n_bytes);
#endif
}

/* Field `index` of a plane of `n_bits` each, lowest bits first. */
DECODER uint32_t load_field(const uint8_t *plane, int32_t index, int n_bits)
{
    uint32_t field = 0, at = (uint32_t)(index * n_bits);
    if (n_bits % 16 == 0) {
        load_aligned(&field, plane + at / 8, n_bits / 8);
        return field;
    }
    field = plane[at / 8];
    if (8 % n_bits) /* another plane always follows such a one */
        field |= (uint32_t)plane[at / 8 + 1] << 8;
    return field >> at % 8 & ((1U << n_bits) - 1);
}

DECODER packed_run load_run(weight_format family, const row_layout *layout, const void *row, int32_t run)
{
    format_traits t = traits_of(family);
    const uint8_t *bytes = (const uint8_t *)row;
    int32_t block = family == FORMAT_INT4_G32 ? run >> layout->block_shift
                    : t.block_values == 256   ? run >> 3
                                              : run;
    packed_run packed = {{0}, {0}, 0, 0};
    load_aligned(packed.codes, bytes + (ptrdiff_t)run * 4 * t.code_bits, 4 * t.code_bits);
    load_aligned(packed.high, bytes + layout->high_at + (ptrdiff_t)run * 4 * t.high_bits, 4 * t.high_bits);
    packed.coarse = load_field(bytes + layout->coarse_at, block, t.coarse_bits);
    if (family == FORMAT_INT4_G32)
        packed.fine = layout->has_zeros ? load_field(bytes + layout->zeros_at, block, 4) : 8;
    else
        packed.fine = load_field(bytes + layout->fine_at, run, t.fine_bits);
    return packed;
}

/* ---- Four bytes at a time ---- */

#define EACH_BYTE(value) ((uint32_t)(value)*0x01010101U)

DECODER uint32_t plane_quad(const uint32_t *words, int n_bits, int quad)
{
    return words[quad * n_bits / 8] >> (quad * n_bits % 8) & EACH_BYTE((1U << n_bits) - 1);
}

/* For bytes under 128. */
DECODER uint32_t subtract_from_bytes(uint32_t bytes, uint32_t bias)
{
    return (bytes + EACH_BYTE(128 - bias)) ^ EACH_BYTE(128);
}

/* Byte i is negated if bit i of `signs` is set. None may be zero. */
DECODER uint32_t negate_bytes(uint32_t bytes, uint32_t signs)
{
    uint32_t ones = (signs & 15) * 0x00204081U & EACH_BYTE(1);
    return (bytes ^ ones * 255) + ones;
}

/* Byte i is the one of the table's eight that the low three bits of hexadecimal digit i pick. */
DECODER uint32_t pick_bytes(uint64_t table, uint32_t digits)
{
#ifdef __CUDA_ARCH__
    return __byte_perm((uint32_t)table, (uint32_t)(table >> 32), digits);
#else
    uint32_t bytes = 0;
    FULLY_UNROLLED
    for (int i = 0; i < 4; i++)
        bytes |= (uint32_t)(table >> 8 * (digits >> 4 * i & 7) & 255) << 8 * i;
    return bytes;
#endif
}

/* ---- Tables ---- */

/* The signed bytes that a four-bit code stands for: the first eight, or the last. NVFP4's are doubled. */
DECODER uint64_t four_bit_levels(weight_format family, int half)
{
    if (family == FORMAT_NVFP4)
        return half ? 0xF4F8FAFCFDFEFF00U : 0x0C08060403020100U;
    return half ? 0x7159453526190D01U : 0xF6EADDCFBFAD9881U;
}

DECODER uint64_t book_magnitudes(weight_format family)
{
    return family == FORMAT_IQ3_S     ? 0x0F0D0B0907050301U
           : family == FORMAT_IQ3_XXS ? 0x3E342C241C140C04U
                                      : 0x2B1908U;
}

enum { MOST_BOOK_ENTRIES = 1024 };

/* Zero for a family that has none. */
DECODER int32_t code_book_entries(weight_format family)
{
    return family == FORMAT_IQ2_XXS || family == FORMAT_IQ3_XXS ? 256
           : family == FORMAT_IQ2_XS || family == FORMAT_IQ3_S  ? 512
           : family == FORMAT_IQ2_S                             ? MOST_BOOK_ENTRIES
                                                                : 0;
}

/* In the memory of the processor that calls it. A GPU kernel may copy it to shared memory. */
HOST_DEVICE const uint32_t *code_book(weight_format family)
{
    static const uint32_t books[] = {
#include "weights/code_books.inc"
    };
    if (!code_book_entries(family))
        return NULL;
    int32_t first = 0;
    for (int earlier = FORMAT_IQ2_XXS; earlier < (int)family; earlier++)
        first += code_book_entries((weight_format)earlier);
    return books + first;
}

/* ---- Decoding ---- */

DECODER uint32_t byte_of(const uint32_t *words, int index)
{
    return words[index / 4] >> 8 * (index % 4) & 255;
}

/* How many signs a family with a code book stores for eight values. */
DECODER int stored_sign_bits(weight_format family)
{
    return family == FORMAT_IQ2_S || family == FORMAT_IQ3_S ? 8 : 7;
}

/* An eighth sign that is not stored makes the number of minuses even. */
DECODER uint32_t complete_signs(weight_format family, uint32_t stored)
{
    if (stored_sign_bits(family) == 8)
        return stored;
#ifdef __CUDA_ARCH__
    return stored | (__popc(stored) & 1) << 7;
#else
    return stored | (uint32_t)__builtin_parity(stored) << 7;
#endif
}

/* Those of values 8 * octet to 8 * octet + 7. */
DECODER uint32_t stored_signs(weight_format family, const packed_run *p, int octet)
{
    switch (family) {
    case FORMAT_IQ2_XXS:
        return p->codes[1] >> 7 * octet & 127;
    case FORMAT_IQ2_XS:
        return p->codes[octet / 2] >> (16 * (octet % 2) + 9) & 127;
    case FORMAT_IQ2_S:
        return byte_of(p->codes, 4 + octet);
    case FORMAT_IQ3_XXS:
        return p->high[0] >> 7 * octet & 127;
    default:
        return byte_of(p->high, octet);
    }
}

DECODER uint32_t octet_signs(weight_format family, const packed_run *p, int octet)
{
    return complete_signs(family, stored_signs(family, p, octet));
}

/* An entry of the book has the digits of four values, or else of eight. */
DECODER bool has_entries_of_four(weight_format family)
{
    return family == FORMAT_IQ3_XXS || family == FORMAT_IQ3_S;
}

/* Which one the run's entry number `index` is. */
DECODER uint32_t book_entry(weight_format family, const packed_run *p, int index)
{
    switch (family) {
    case FORMAT_IQ2_XS:
        return p->codes[index / 2] >> 16 * (index % 2) & 511;
    case FORMAT_IQ2_S:
        return byte_of(p->codes, index) | (p->fine >> (8 + 2 * index) & 3) << 8;
    case FORMAT_IQ3_S:
        return byte_of(p->codes, index) | (p->fine >> (4 + index) & 1) << 8;
    default:
        return byte_of(p->codes, index);
    }
}

DECODER uint32_t octet_digits(weight_format family, const packed_run *p, int octet, const uint32_t *book)
{
    if (!has_entries_of_four(family))
        return book[book_entry(family, p, octet)];
    return book[book_entry(family, p, 2 * octet)] | book[book_entry(family, p, 2 * octet + 1)] << 16;
}

/* What a code of evenly spaced levels exceeds its signed byte by. */
DECODER uint32_t code_bias(weight_format family)
{
    return family == FORMAT_Q3_K   ? 4
           : family == FORMAT_Q4_0 ? 8
           : family == FORMAT_Q5_0 ? 16
           : family == FORMAT_Q6_K ? 32
                                   : 0;
}

/* The signed bytes of values 8 * octet to 8 * octet + 7. */
DECODER void decode_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                          const uint32_t *book)
{
    if (code_book_entries(family)) {
        uint32_t digits = octet_digits(family, p, octet, book), signs = octet_signs(family, p, octet);
        quads[0] = negate_bytes(pick_bytes(book_magnitudes(family), digits), signs);
        quads[1] = negate_bytes(pick_bytes(book_magnitudes(family), digits >> 16), signs >> 4);
    } else if (family == FORMAT_IQ4_NL || family == FORMAT_IQ4_XS || family == FORMAT_NVFP4) {
        uint64_t mixed = 0; /* the two quads' bytes, by turns */
        FULLY_UNROLLED
        for (int i = 0; i < 2; i++) {
            uint32_t digits = p->codes[octet] >> 16 * i;
            uint64_t both = pick_bytes(four_bit_levels(family, 0), digits) |
                            (uint64_t)pick_bytes(four_bit_levels(family, 1), digits) << 32;
            mixed |= (uint64_t)pick_bytes(both, 0x3210 | (digits >> 1 & 0x4444)) << 32 * i;
        }
        quads[0] = pick_bytes(mixed, 0x6420);
        quads[1] = pick_bytes(mixed, 0x7531);
    } else {
        format_traits t = traits_of(family);
        FULLY_UNROLLED
        for (int i = 0; i < 2; i++) {
            quads[i] = plane_quad(p->codes, t.code_bits, 2 * octet + i);
            if (t.high_bits)
                quads[i] |= plane_quad(p->high, t.high_bits, 2 * octet + i) << t.code_bits;
            if (family == FORMAT_INT4_G32 || code_bias(family))
                quads[i] = subtract_from_bytes(quads[i], code_bias(family) ? code_bias(family) : p->fine);
        }
    }
}

/* Of values 16 * half to 16 * half + 15. */
DECODER float decode_scale(weight_format family, const row_layout *layout, const packed_run *p, int half)
{
    if (family == FORMAT_NVFP4)
        return 0.5F * fp8_to_float((uint8_t)(p->fine >> 8 * half));
    if (family == FORMAT_INT4_G32 && layout->has_bf16_scales)
        return bf16_to_float((bf16)p->coarse);
    float coarse = f16_to_float((uint16_t)p->coarse);
    switch (family) {
    case FORMAT_Q2_K:
        return coarse * (float)(p->fine >> 8 * half & 15);
    case FORMAT_Q3_K:
        return coarse * (float)((int32_t)(p->fine >> 6 * half & 63) - 32);
    case FORMAT_Q4_K:
    case FORMAT_Q5_K:
        return coarse * (float)(p->fine & 63);
    case FORMAT_Q6_K:
        return coarse * (float)(int8_t)(p->fine >> 8 * half);
    case FORMAT_IQ2_XXS:
        return coarse * 0.125F * (float)(2 * (p->codes[1] >> 28) + 1);
    case FORMAT_IQ2_XS:
    case FORMAT_IQ2_S:
        return coarse * 0.125F * (float)(2 * (p->fine >> 4 * half & 15) + 1);
    case FORMAT_IQ3_XXS:
        return coarse * 0.25F * (float)(2 * (p->high[0] >> 28) + 1);
    case FORMAT_IQ3_S:
        return coarse * (float)(2 * (p->fine & 15) + 1);
    case FORMAT_IQ4_XS:
        return coarse * (float)((int32_t)p->fine - 32);
    default:
        return coarse;
    }
}

DECODER float decode_offset(weight_format family, const packed_run *p, int half)
{
    if (!family_has_offsets(family))
        return 0;
    float coarse = f16_to_float((uint16_t)(p->coarse >> 16));
    if (family == FORMAT_Q5_1)
        return -coarse;
    return coarse * (float)(family == FORMAT_Q2_K ? p->fine >> (8 * half + 4) & 15 : p->fine >> 6);
}

typedef struct {
    uint32_t quads[RUN_QUADS];
    float scales[2], offsets[2];
} decoded_run;

DECODER decoded_run decode_run(weight_format family, const row_layout *layout, const packed_run *packed,
                               const uint32_t *book)
{
    decoded_run run;
    FULLY_UNROLLED
    for (int quad = 0; quad < RUN_QUADS; quad += 2)
        decode_octet(run.quads + quad, family, packed, quad / 2, book);
    FULLY_UNROLLED
    for (int half = 0; half < 2; half++) {
        run.scales[half] = decode_scale(family, layout, packed, half);
        run.offsets[half] = decode_offset(family, packed, half);
    }
    return run;
}

DECODER float run_value(const decoded_run *run, int index)
{
    return run->scales[index / HALF_RUN] * (float)(int8_t)byte_of(run->quads, index) -
           run->offsets[index / HALF_RUN];
}
