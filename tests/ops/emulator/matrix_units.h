/* Each maker's matrix instructions, with the register layouts of its manual. */
#pragma once

#include "ops/emulator/intrinsics.h"
#include "ops/emulator/threads.h"

namespace emulator
{

inline float dot_of_pairs(uint32_t x, uint32_t y)
{
    return float_from_bits(x << 16) * float_from_bits(y << 16) +
           float_from_bits(x & 0xFFFF0000U) * float_from_bits(y & 0xFFFF0000U);
}

} // namespace emulator

#ifdef GLIM_AMD

/* V_MFMA_F32_16X16X16_BF16, D = A . B + C. A[i][k] is item k % 4 of lane 16 (k / 4) + i, B[k][j] is item
 * k % 4 of lane 16 (k / 4) + j, and D[i][j] is register i % 4 of lane 16 (i / 4) + j. */
inline void mfma_bf16(float (&d)[4], const uint32_t (&a)[2], const uint32_t (&b)[2])
{
    struct operands {
        uint32_t a[2], b[2];
    };
    auto lanes = emulator::share(operands{{a[0], a[1]}, {b[0], b[1]}});
    int j = emulator::lane() % 16;
    for (int item = 0; item < 4; item++) {
        int i = emulator::lane() / 16 * 4 + item;
        for (int k = 0; k < 16; k += 2)
            d[item] += emulator::dot_of_pairs(lanes[k / 4 * 16 + i].a[k % 4 / 2],
                                              lanes[k / 4 * 16 + j].b[k % 4 / 2]);
    }
}

#else

template <float (*DOT)(uint32_t, uint32_t) = emulator::dot_of_pairs>
inline void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    struct operands {
        uint32_t a[4], b[2];
    };
    auto lanes = emulator::share(operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    int row = emulator::lane() / 4, first_column = emulator::lane() % 4 * 2;
    for (int i = 0; i < 4; i++) {
        int column = first_column + i % 2;
        for (int pair = 0; pair < 8; pair++) {
            uint32_t x = lanes[4 * row + pair % 4].a[i / 2 + 2 * (pair / 4)];
            uint32_t y = lanes[4 * column + pair % 4].b[pair / 4];
            c[i] += DOT(x, y);
        }
    }
}

inline void load_matrices(uint32_t (&m)[4], const void *row)
{
    auto rows = emulator::share(*static_cast<const uint4 *>(row));
    int lane = emulator::lane();
    for (int i = 0; i < 4; i++)
        m[i] = reinterpret_cast<const uint32_t *>(&rows[8 * i + lane / 4])[lane % 4];
}

inline void load_matrices_transposed(uint32_t (&m)[4], const void *row)
{
    auto rows = emulator::share(*static_cast<const uint4 *>(row));
    int lane = emulator::lane();
    for (int i = 0; i < 4; i++) {
        auto at = [&](int r) -> uint32_t {
            return reinterpret_cast<const bf16 *>(&rows[8 * i + r])[lane / 4];
        };
        m[i] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
    }
}

#endif
