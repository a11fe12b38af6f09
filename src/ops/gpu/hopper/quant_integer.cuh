/* Multiplies IQ2 and IQ3 weights by one or two tokens on the integer tensor cores. A code becomes signed
 * bytes in about half the instructions that it takes to become scaled F16 values.
 *
 * The scales must then be applied to the sums, and the four lanes of a row have different ones. So a token
 * takes all eight columns of an MMA. Columns 2 i and 2 i + 1 have the high and low bytes of the 16-bit inputs
 * that meet lane i's weights, and zeros for the other lanes. Each lane thus gets back its own dot products.
 * Inputs within 2^-6 of the largest of a lane's 64 are exact, and the rest err by 2^-14 of it. */
#pragma once

#include "ops/gpu/hopper/quant_activations.cuh"
#include "ops/gpu/hopper/quant_operand.cuh"

constexpr int MAX_INTEGER_TOKENS = 2;

/* One token's inputs for a lane's two adjacent runs. */
struct integer_inputs {
    uint32_t quads[2 * RUN_QUADS];
    float scale;

    DEVICE void load(const bf16 *start)
    {
        uint4 octets[2 * RUN_OCTETS];
        uint32_t greatest = 0;
#pragma unroll
        for (int i = 0; i < 2 * RUN_OCTETS; i++) {
            octets[i] = reinterpret_cast<const uint4 *>(start)[i];
            greatest = greatest_magnitude(greatest, octets[i]);
        }
        scale = 2 * f16_scale_for(greatest);
        float factor = inverse_power_of_two(scale);
        if (greatest >> 24 == 255)
            scale = NAN;
        int column = (int)threadIdx.x % LANES / 4;
        bool is_own = column / 2 == (int)threadIdx.x % 4, is_low = column % 2;
        /* The sum's last place is 1, so its low bits are the integer plus 128. Its second byte is then the
         * high byte that goes with a signed low byte. */
        auto bytes_of = [&](uint32_t pair) {
            return permute_bytes(__float_as_uint(low_bf16(pair) * factor + (0x1.8p23F + 128)),
                                 __float_as_uint(high_bf16(pair) * factor + (0x1.8p23F + 128)),
                                 is_low ? 0x40 : 0x51);
        };
#pragma unroll
        for (int i = 0; i < 2 * RUN_QUADS; i++) {
            const uint4 &octet = octets[i / 2];
            uint32_t quad = permute_bytes(bytes_of(i % 2 ? octet.z : octet.x),
                                          bytes_of(i % 2 ? octet.w : octet.y), 0x5410);
            quads[i] = (quad ^ (is_low ? EACH_BYTE(128) : 0)) & (is_own ? ~0U : 0);
        }
    }
};

/* As dequantise_octet(), with a table for table_use::INTEGERS. */
template <weight_format FAMILY>
DEVICE void look_up_octet(uint32_t &first, uint32_t &second, const packed_run &run, int octet,
                          const operand_table &table)
{
    auto negated = [](uint32_t bytes) { return 0x01010100U - bytes; }; /* None but the last may be zero. */
    uint32_t digits = table.signs_of<FAMILY>(run, octet);
    if (has_entries_of_four(FAMILY)) {
        first = table.book_entry_of<FAMILY, uint32_t>(run, 2 * octet);
        second = table.book_entry_of<FAMILY, uint32_t>(run, 2 * octet + 1);
        first = permute_bytes(first, negated(first), digits);
        second = permute_bytes(second, negated(second), digits >> 16);
    } else {
        digits += table.book_entry_of<FAMILY, uint32_t>(run, octet);
        first = permute_bytes(table.kept_bytes, negated((uint32_t)book_magnitudes(FAMILY)), digits);
        second = permute_bytes(table.kept_bytes, negated((uint32_t)book_magnitudes(FAMILY)), digits >> 16);
    }
}

/* Adds the products of a lane's two runs, which lie in one block, to sums[row][token]. They come out times
 * operand_gain(), as those of F16 operands do. run_of(row, i) loads a run. */
template <weight_format FAMILY, int TOKENS, typename RunOf>
DEVICE void multiply_in_integers(float (&sums)[2][2], const integer_inputs (&x)[TOKENS], RunOf run_of,
                                 const operand_table &table)
{
    constexpr int SCALE_OCTETS = FAMILY == FORMAT_IQ2_XS || FAMILY == FORMAT_IQ2_S ? 2 : 4;
    int totals[TOKENS][4] = {};
    float block_scales[2];
#pragma unroll
    for (int run = 0; run < 2; run++) {
        const packed_run rows[2] = {run_of(0, run), run_of(1, run)};
#pragma unroll
        for (int first = 0; first < RUN_OCTETS; first += SCALE_OCTETS) {
            int dots[TOKENS][4] = {};
#pragma unroll
            for (int octet = first; octet < first + SCALE_OCTETS; octet++) {
                uint32_t weights[4];
                look_up_octet<FAMILY>(weights[0], weights[2], rows[0], octet, table);
                look_up_octet<FAMILY>(weights[1], weights[3], rows[1], octet, table);
#pragma unroll
                for (int token = 0; token < TOKENS; token++) {
                    const uint32_t *inputs = x[token].quads + run * RUN_QUADS + 2 * octet;
                    mma_int8(dots[token], weights, inputs[0], inputs[1]);
                }
            }
#pragma unroll
            for (int i = 0; i < 4 * TOKENS; i++)
                totals[i / 4][i % 4] +=
                    dots[i / 4][i % 4] * (int)book_multiplier(FAMILY, &rows[i % 4 / 2], first / 2);
        }
#pragma unroll
        for (int row = 0; row < 2 && run == 0; row++)
            block_scales[row] = block_scale(&rows[row]) * (book_unit(FAMILY) * operand_gain(FAMILY));
    }
#pragma unroll
    for (int i = 0; i < 2 * TOKENS; i++) {
        const int *planes = totals[i / 2] + i % 2 * 2;
        sums[i % 2][i / 2] +=
            ((float)planes[0] * 256 + (float)planes[1]) * block_scales[i % 2] * x[i / 2].scale;
    }
}
