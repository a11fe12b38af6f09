/* The tables in shared memory through which the tensor-core kernels dequantise the IQ formats. */
#pragma once

#include "ops/gpu/hopper/warp.cuh"
#include "ops/gpu/portable/dequant_bf16.cuh"

/* How a family becomes F16. quant_operand.cuh has a function for each method. */
enum class dequant_method {
    NIBBLES,      /* evenly spaced codes of four bits */
    LINEAR,       /* evenly spaced codes of any other width */
    FP4,          /* E2M1 codes */
    DIGIT_BOOK,   /* IQ2: a table of eight digits, which choose among three magnitudes, and eight signs */
    VALUE_BOOK,   /* IQ3: a table of four magnitudes, and four signs */
    TERNARY_GRID, /* IQ1: a table of eight values from -1 to 1, and a shift */
    LEVEL_PAIRS,  /* IQ4: a table of the levels of two codes */
    BYTES,
};

HOST_DEVICE dequant_method method_of(weight_format family)
{
    switch (family) {
    case FORMAT_Q4_0:
    case FORMAT_Q4_K:
    case FORMAT_INT4_G32:
        return dequant_method::NIBBLES;
    case FORMAT_Q2_K:
    case FORMAT_Q3_K:
    case FORMAT_Q5_0:
    case FORMAT_Q5_1:
    case FORMAT_Q5_K:
    case FORMAT_Q6_K:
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
        if (!code_book_entries(family))
            return dequant_method::BYTES;
        return has_entries_of_four(family) ? dequant_method::VALUE_BOOK : dequant_method::DIGIT_BOOK;
    }
}

HOST_DEVICE int count_table_entries(weight_format family)
{
    dequant_method method = method_of(family);
    return method == dequant_method::TERNARY_GRID  ? (int)IQ1_GRID_ENTRIES
           : method == dequant_method::LEVEL_PAIRS ? 256
                                                   : code_book_entries(family);
}

/* A code book's signs are looked up by a whole byte of the run, which may have one other bit. */
HOST_DEVICE int count_sign_entries(weight_format family)
{
    return code_book_entries(family) ? 256 : 0;
}

/* Lanes look up entries at random, so each entry is repeated over a stride of bytes. At FULL_STRIDE, no two
 * lanes that are served together can meet in a bank. The signs follow the other entries. */
struct table_plan {
    static constexpr int FULL_STRIDE = 128, MIN_STRIDE = 16;

    int entry_stride, sign_stride;
    int signs_at, n_bytes;
    uint32_t entry_factors[4], sign_factors[4]; /* the strides, in each byte of a word in turn */
};

/* The widest strides with which the tables fit in so many bytes, or else the narrowest. */
inline table_plan plan_table(weight_format family, int n_bytes)
{
    table_plan plan = {table_plan::FULL_STRIDE, table_plan::FULL_STRIDE};
    for (;;) {
        plan.signs_at = count_table_entries(family) * plan.entry_stride;
        plan.n_bytes = plan.signs_at + count_sign_entries(family) * plan.sign_stride;
        if (plan.n_bytes <= n_bytes || plan.entry_stride == table_plan::MIN_STRIDE)
            break;
        /* Signs are looked up less often, so they get up to a quarter of the entries' stride. */
        bool narrows_signs = plan.sign_stride > MAX(plan.entry_stride / 4, table_plan::MIN_STRIDE);
        (narrows_signs ? plan.sign_stride : plan.entry_stride) /= 2;
    }
    for (int i = 0; i < 4; i++) {
        plan.entry_factors[i] = (uint32_t)plan.entry_stride << 8 * i;
        plan.sign_factors[i] = (uint32_t)plan.sign_stride << 8 * i;
    }
    return plan;
}

/* INTEGERS is for quant_integer.cuh, and only for code books. DIGIT_BOOK has the same tables for both. */
enum class table_use { F16, INTEGERS };

struct operand_table {
    const table_plan &plan;
    const uint8_t *own_entries, *own_signs; /* this lane's copies of the first of each */
    /* PRMT has room for one constant, and the assembler would load a second again before every use. This is
     * the high byte of F16's 1,024, or for integers, IQ2's magnitudes. */
    uint32_t kept_bytes;

    static DEVICE operand_table at(uint8_t *start, weight_format family, const table_plan &plan,
                                   table_use use = table_use::F16)
    {
        dequant_method method = method_of(family);
        int entry_bytes = method == dequant_method::TERNARY_GRID                          ? 16
                          : method == dequant_method::VALUE_BOOK && use == table_use::F16 ? 8
                                                                                          : 4;
        return {plan, kept_shared(start + (threadIdx.x * entry_bytes & (plan.entry_stride - 1))),
                kept_shared(start + plan.signs_at + (threadIdx.x * 4 & (plan.sign_stride - 1))),
                kept(use == table_use::F16 ? 0x64 : (uint32_t)book_magnitudes(FORMAT_IQ2_XS))};
    }

    /* The block's first n_threads call it, and a barrier must follow. */
    static DEVICE void fill(uint8_t *start, weight_format family, const table_plan &plan, int n_threads,
                            table_use use = table_use::F16)
    {
        for (int index = threadIdx.x; index < count_table_entries(family); index += n_threads)
            repeat(start + index * plan.entry_stride, make_entry(family, index, use), plan.entry_stride);
        for (int index = n_threads - 1 - threadIdx.x; index < count_sign_entries(family);
             index += n_threads) {
            uint32_t digits = sign_digits(family, index, use);
            repeat(start + plan.signs_at + index * plan.sign_stride,
                   make_uint4(digits, digits, digits, digits), plan.sign_stride);
        }
    }

    template <typename Entry>
    DEVICE Entry entry(uint32_t index) const
    {
        return *reinterpret_cast<const Entry *>(own_entries + index * plan.entry_stride);
    }

    /* The entry for a run's code number `index`. */
    template <weight_format FAMILY, typename Entry>
    DEVICE Entry book_entry_of(const packed_run &run, int index) const
    {
        uint32_t bytes = run.codes[index / 4];
        if (code_book_entries(FAMILY) == 256)
            return *reinterpret_cast<const Entry *>(
                plus_byte_products(own_entries, bytes, plan.entry_factors[index % 4]));
        uint32_t pair; /* of whole codes, in 16 bits each */
        if (FAMILY == FORMAT_IQ2_XS) {
            pair = run.codes[index / 2] & 0x01FF01FFU;
        } else {
            /* The multiplications move each code's high bits to the bottom of a byte. */
            uint32_t high = run.fine >> (FAMILY == FORMAT_IQ2_S ? 8 : 4 + index / 4 * 4);
            high = FAMILY == FORMAT_IQ2_S
                       ? ((high & 0x33) * 0x1001 & 0x00030003U) | ((high & 0xCC) * 0x40040 & 0x03000300U)
                       : (high & 15) * 0x00204081U & EACH_BYTE(1);
            pair = permute_bytes(bytes, high, index / 2 % 2 ? 0x7362 : 0x5140);
        }
        return *reinterpret_cast<const Entry *>(
            plus_half_products(own_entries, pair, plan.entry_factors[index % 2]));
    }

    /* An octet's sign_digits(). */
    template <weight_format FAMILY>
    DEVICE uint32_t signs_of(const packed_run &run, int octet) const
    {
        uint32_t word =
            has_entries_of_four(FAMILY) ? run.high[0] : run.codes[FAMILY == FORMAT_IQ2_XS ? octet / 2 : 1];
        int byte = FAMILY == FORMAT_IQ2_XS ? octet % 2 * 2 + 1 : octet;
        if (FAMILY == FORMAT_IQ2_XXS || FAMILY == FORMAT_IQ3_XXS)
            word <<= octet; /* Their fields are seven bits apart. */
        return *reinterpret_cast<const uint32_t *>(
            plus_byte_products(own_signs, word, plan.sign_factors[byte]));
    }

  private:
    static DEVICE void repeat(uint8_t *start, uint4 copies, int stride)
    {
        for (int done = 0; done < stride; done += 16)
            *reinterpret_cast<uint4 *>(start + ((done + 16 * threadIdx.x) & (stride - 1))) = copies;
    }

    /* An entry, repeated to make 16 bytes. */
    static DEVICE uint4 make_entry(weight_format family, int index, table_use use)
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
            if (method_of(family) == dequant_method::DIGIT_BOOK)
                return make_uint4(digits, digits, digits, digits);
            quads[0] = quads[1] = pick_bytes(book_magnitudes(family), digits);
            if (use == table_use::INTEGERS)
                return make_uint4(quads[0], quads[0], quads[0], quads[0]);
        }
        float values[OCTET];
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            values[i] = (float)(int8_t)byte_of(quads, i);
        return make_uint4(pack_f16(values[0], values[1]), pack_f16(values[2], values[3]),
                          pack_f16(values[4], values[5]), pack_f16(values[6], values[7]));
    }

    /* An octet's signs as digits for PRMT, from the byte that holds them. DIGIT_BOOK has a 4 in the digit of
     * each negative value. For integers, VALUE_BOOK adds the value's place in its quad to that. For F16, it
     * has four digits for each quad, which copy two F16 values. Their bit 1 is set for the negative values of
     * the quad's first pair, and their bit 2 for those of its second. */
    static DEVICE uint32_t sign_digits(weight_format family, uint32_t byte, table_use use)
    {
        uint32_t stored = family == FORMAT_IQ2_XS ? byte >> 1 : byte & ((1U << stored_sign_bits(family)) - 1);
        uint32_t signs = complete_signs(family, stored);
        bool is_for_pairs = has_entries_of_four(family) && use == table_use::F16;
        uint32_t digits = is_for_pairs ? 0x10101010U : has_entries_of_four(family) ? 0x32103210U : 0;
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            digits |= (signs >> i & 1) << (is_for_pairs ? i / 4 * 16 + i % 2 * 8 + i / 2 % 2 + 5 : 4 * i + 2);
        return digits;
    }
};
