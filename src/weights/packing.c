#include "weights/packing.h"

#include "base/error.h"
#include "weights/quantised.h"

bool int4_format(weight_format *format, int32_t group, bool has_f16_scales, bool has_zeros)
{
    for (weight_format f = has_f16_scales ? FORMAT_INT4_G32_F16 : FORMAT_INT4_G32; (int)f < N_FORMATS; f++) {
        if (format_block_values(f) == group && (traits_of(f).zero_bits != 0) == has_zeros) {
            *format = f;
            return true;
        }
    }
    return false;
}

DECODER uint32_t read_bytes(const uint8_t *from, size_t n_bytes)
{
    uint32_t value = 0;
    memcpy(&value, from, n_bytes);
    return value;
}

/* ---- Writing planes ---- */

/* Fields are added to the planes of scales, so those start as zeros, and so does the padding. */
static row_layout begin_row(uint8_t *row, weight_format format, int32_t n_in)
{
    row_layout layout = row_layout_of(format, n_in);
    memset(row + layout.fine_at, 0, (size_t)(layout.row_bytes - layout.fine_at));
    return layout;
}

DECODER void store_field(uint8_t *plane, int32_t index, int n_bits, uint32_t field)
{
    uint32_t at = (uint32_t)(index * n_bits);
    if (n_bits % 8 == 0) {
        memcpy(plane + at / 8, &field, (size_t)n_bits / 8);
        return;
    }
    plane[at / 8] |= (uint8_t)(field << at % 8);
    if (8 % n_bits)
        plane[at / 8 + 1] |= (uint8_t)(field << at % 8 >> 8);
}

/* GGUF too spreads consecutive values over consecutive bytes. Takes n_bits from `shift` up, of each of
 * 4 * n_quads bytes, into a plane's quads from `first`. */
DECODER void gather_quads(uint32_t *words, int n_bits, int first, int n_quads, const uint8_t *from, int shift)
{
    FULLY_UNROLLED
    for (int i = 0; i < n_quads; i++) {
        uint32_t quad = read_bytes(from + (ptrdiff_t)4 * i, 4) >> shift & EACH_BYTE((1U << n_bits) - 1);
        words[(first + i) * n_bits / 8] |= quad << ((first + i) * n_bits % 8);
    }
}

/* ---- GGUF's blocks ---- */

/* Sixteen bytes: the low nibbles, and then the high. */
DECODER void gather_nibbles(packed_run *p, const uint8_t *from)
{
    gather_quads(p->codes, 4, 0, RUN_QUADS / 2, from, 0);
    gather_quads(p->codes, 4, RUN_QUADS / 2, RUN_QUADS / 2, from, 4);
}

/* Bit i belongs to value i. */
DECODER uint32_t gather_fifth_bits(const uint8_t *from)
{
    uint32_t bits = read_bytes(from, 4), word = 0;
    FULLY_UNROLLED
    for (int quad = 0; quad < RUN_QUADS; quad++)
        word |= ((bits >> 4 * quad & 15) * 0x00204081U & EACH_BYTE(1)) << quad;
    return word;
}

DECODER uint32_t nibble_of(const uint8_t *bytes, ptrdiff_t index)
{
    return bytes[index / 2] >> 4 * (index % 2) & 15;
}

DECODER uint32_t q3_scale(const uint8_t *scales, ptrdiff_t half_run)
{
    return (scales[half_run % 8] >> 4 * (half_run / 8) & 15) |
           (scales[8 + half_run % 4] >> 2 * (half_run / 4) & 3) << 4;
}

/* Q4_K's and Q5_K's six bits of scale, and above them six of offset. */
DECODER uint32_t q4_scales(const uint8_t *s, ptrdiff_t run)
{
    if (run < 4)
        return (s[run] & 63) | (s[run + 4] & 63) << 6;
    return (s[run + 4] & 15) | s[run - 4] >> 6 << 4 | (s[run + 4] >> 4 | s[run] >> 6 << 4) << 6;
}

/* Run r of the block at b. */
DECODER packed_run read_gguf_run(weight_format format, const uint8_t *b, ptrdiff_t r)
{
    size_t coarse_bytes = (size_t)traits_of(format).coarse_bits / 8;
    int coarse_at = format == FORMAT_Q2_K   ? 80
                    : format == FORMAT_Q3_K ? 108
                    : format == FORMAT_Q6_K ? 208
                                            : 0;
    packed_run p = {.coarse = read_bytes(b + coarse_at, coarse_bytes)};
    switch (format) {
    case FORMAT_Q4_0:
    case FORMAT_IQ4_NL:
        gather_nibbles(&p, b + 2);
        break;
    case FORMAT_Q5_0:
    case FORMAT_Q5_1:
        p.high[0] = gather_fifth_bits(b + coarse_bytes);
        gather_nibbles(&p, b + coarse_bytes + 4);
        break;
    case FORMAT_Q8_0:
        memcpy(p.codes, b + 2, RUN_VALUES);
        break;
    case FORMAT_Q2_K:
        gather_quads(p.codes, 2, 0, RUN_QUADS, b + 16 + r / 4 * 32, (int)r % 4 * 2);
        p.fine = read_bytes(b + 2 * r, 2);
        break;
    case FORMAT_Q3_K:
        gather_quads(p.high, 1, 0, RUN_QUADS, b, (int)r);
        gather_quads(p.codes, 2, 0, RUN_QUADS, b + 32 + r / 4 * 32, (int)r % 4 * 2);
        p.fine = q3_scale(b + 96, 2 * r) | q3_scale(b + 96, 2 * r + 1) << 6;
        break;
    case FORMAT_Q4_K:
        gather_quads(p.codes, 4, 0, RUN_QUADS, b + 16 + r / 2 * 32, (int)r % 2 * 4);
        p.fine = q4_scales(b + 4, r);
        break;
    case FORMAT_Q5_K:
        gather_quads(p.high, 1, 0, RUN_QUADS, b + 16, (int)r);
        gather_quads(p.codes, 4, 0, RUN_QUADS, b + 48 + r / 2 * 32, (int)r % 2 * 4);
        p.fine = q4_scales(b + 4, r);
        break;
    case FORMAT_Q6_K:
        gather_quads(p.codes, 4, 0, RUN_QUADS, b + r / 4 * 64 + r % 2 * 32, (int)r % 4 / 2 * 4);
        gather_quads(p.high, 2, 0, RUN_QUADS, b + 128 + r / 4 * 32, (int)r % 4 * 2);
        p.fine = read_bytes(b + 192 + 2 * r, 2);
        break;
    case FORMAT_IQ2_XXS:
        memcpy(p.codes, b + 2 + 8 * r, 8);
        break;
    case FORMAT_IQ2_XS:
        memcpy(p.codes, b + 2 + 8 * r, 8);
        p.fine = b[66 + r];
        break;
    case FORMAT_IQ2_S:
        p.codes[0] = read_bytes(b + 2 + 4 * r, 4);
        p.codes[1] = read_bytes(b + 34 + 4 * r, 4);
        p.fine = b[74 + r] | b[66 + r] << 8;
        break;
    case FORMAT_IQ3_XXS:
        memcpy(p.codes, b + 2 + 8 * r, 8);
        p.high[0] = read_bytes(b + 66 + 4 * r, 4);
        break;
    case FORMAT_IQ3_S:
        memcpy(p.codes, b + 2 + 8 * r, 8);
        p.high[0] = read_bytes(b + 74 + 4 * r, 4);
        p.fine = nibble_of(b + 106, r) | b[66 + r] << 4;
        break;
    default:
        INVARIANT(format == FORMAT_IQ4_XS);
        gather_nibbles(&p, b + 8 + 16 * r);
        p.fine = nibble_of(b + 4, r) | (read_bytes(b + 2, 2) >> 2 * r & 3) << 4;
    }
    return p;
}

DECODER void pack_gguf_blocks(uint8_t *to, weight_format format, const uint8_t *from, int32_t n_in)
{
    format_traits t = traits_of(format);
    row_layout layout = begin_row(to, format, n_in);
    size_t code_bytes = 4 * (size_t)t.code_bits, high_bytes = 4 * (size_t)t.high_bits;
    int32_t block_runs = t.block_values / RUN_VALUES;
    for (int32_t run = 0; run < n_in / RUN_VALUES; run++) {
        ptrdiff_t block = run / block_runs;
        packed_run p =
            read_gguf_run(format, from + block * (format_block_bits(format) / 8), run % block_runs);
        memcpy(to + run * code_bytes, p.codes, code_bytes);
        memcpy(to + layout.high_at + run * high_bytes, p.high, high_bytes);
        store_field(to + layout.fine_at, run, t.fine_bits, p.fine);
        store_field(to + layout.coarse_at, (int32_t)block, t.coarse_bits, p.coarse);
    }
}

void pack_gguf_row(void *to, weight_format format, const void *from, int32_t n_in)
{
    switch (format) {
#define PACK(ID)                                                                                             \
    case FORMAT_##ID:                                                                                        \
        pack_gguf_blocks(to, FORMAT_##ID, from, n_in);                                                       \
        break;
        FOR_EACH_FAMILY(PACK)
#undef PACK
    default:
        INVARIANT(!format_is_quantised(format));
        memcpy(to, from, (size_t)format_row_bytes(format, n_in));
    }
}

/* ---- NVFP4 and INT4 ---- */

/* Both files have a word's nibbles in order, where a plane has its two quads by turns. */
static void shuffle_nibbles(uint8_t *restrict to, const uint8_t *restrict from, int32_t n_in)
{
#pragma omp simd
    for (int64_t at = 0; at < n_in / 2; at += 4) {
        uint32_t word = read_bytes(from + at, 4), moved = (word ^ word >> 8) & 0x0000FF00;
        word ^= moved | moved << 8;
        moved = (word ^ word >> 4) & 0x00F000F0;
        word ^= moved | moved << 4;
        memcpy(to + at, &word, 4);
    }
}

void pack_nvfp4_row(void *to, const void *codes, const void *scales, int32_t n_in)
{
    row_layout layout = begin_row(to, FORMAT_NVFP4, n_in);
    shuffle_nibbles(to, codes, n_in);
    memcpy((uint8_t *)to + layout.fine_at, scales, (size_t)n_in / HALF_RUN);
}

void pack_int4_row(void *to, weight_format format, const void *codes, const void *scales, const void *zeros,
                   int64_t row, int32_t n_in)
{
    row_layout layout = begin_row(to, format, n_in);
    int32_t n_groups = n_in / format_block_values(format);
    shuffle_nibbles(to, codes, n_in);
    memcpy((uint8_t *)to + layout.coarse_at, scales, 2 * (size_t)n_groups);
    for (int32_t group = 0; layout.has_zeros && group < n_groups; group++)
        store_field((uint8_t *)to + layout.zeros_at, group, 4,
                    nibble_of(zeros, 8 * (ptrdiff_t)group + row % 8));
}

/* ---- Rows in memory ---- */

static float plain_value(const matrix *m, const uint8_t *bytes, int32_t row, int64_t k)
{
    switch (m->format) {
    case FORMAT_F32:
        return float_from_bits(read_bytes(bytes + 4 * k, 4));
    case FORMAT_BF16:
        return bf16_to_float((bf16)read_bytes(bytes + 2 * k, 2));
    case FORMAT_F16:
        return f16_to_float((uint16_t)read_bytes(bytes + 2 * k, 2));
    default:
        return fp8_to_float(bytes[k]) *
               m->scales[(int64_t)(row / FP8_BLOCK) * CEIL_DIV(m->n_in, FP8_BLOCK) + k / FP8_BLOCK];
    }
}

void decode_matrix_row(float *to, const matrix *m, int32_t row)
{
    const uint8_t *bytes = (const uint8_t *)m->data + row * format_row_bytes(m->format, m->n_in);
    if (!format_is_quantised(m->format)) {
        for (int32_t k = 0; k < m->n_in; k++)
            to[k] = plain_value(m, bytes, row, k);
        return;
    }
    weight_format family = format_family(m->format);
    row_layout layout = row_layout_of(m->format, m->n_in);
    for (int32_t run = 0; run < m->n_in / RUN_VALUES; run++) {
        packed_run packed = load_run(family, &layout, bytes, run);
        decoded_run values = decode_run(family, &layout, &packed, code_book(family));
        for (int half = 0; family == FORMAT_NVFP4 && half < 2; half++)
            values.scales[half] *= m->scales[0];
        for (int i = 0; i < RUN_VALUES; i++)
            *to++ = run_value(&values, i);
    }
}
