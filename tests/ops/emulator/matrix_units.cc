#include "ops/emulator/matrix_units.h"

#include "ops/emulator/intrinsics.h"
#include "ops/emulator/threads.h"

namespace
{

/* One value for each of a lane's four sums. */
using floats = float __attribute__((vector_size(16)));
using words = uint32_t __attribute__((vector_size(16)));

#define HELPER __attribute__((always_inline)) UNCHECKED inline

HELPER floats dot_of_pairs(words x, words y)
{
    return (floats)(x << 16) * (floats)(y << 16) + (floats)(x & 0xFFFF0000U) * (floats)(y & 0xFFFF0000U);
}

} // namespace

#ifdef GLIM_AMD

namespace
{

struct operands {
    uint32_t a[2], b[2];
};

UNCHECKED floats add_products(floats sums, const emulator::lane_bytes *lanes, int lane)
{
    for (int group = 0; group < LANES; group += 16) {
        const emulator::lane_bytes *rows = &lanes[group + lane / 16 * 4];
        for (int pair = 0; pair < 2; pair++) {
            uint32_t y = lanes[group + lane % 16].words[2 + pair];
            sums += dot_of_pairs(
                words{rows[0].words[pair], rows[1].words[pair], rows[2].words[pair], rows[3].words[pair]},
                words{y, y, y, y});
        }
    }
    return sums;
}

} // namespace

void mfma_bf16(float (&d)[4], const uint32_t (&a)[2], const uint32_t (&b)[2])
{
    auto all = emulator::share(operands{{a[0], a[1]}, {b[0], b[1]}});
    floats sums = add_products(floats{d[0], d[1], d[2], d[3]}, all.lanes, emulator::lane());
    memcpy(d, &sums, sizeof d);
}

#else

namespace
{

struct operands {
    uint32_t a[4], b[2];
};

/* Of the low halves. */
HELPER floats widen_f16(words halves)
{
    words magnitudes = (halves & 0x7FFF) << 13, is_special = (words)((halves & 0x7C00) == 0x7C00);
    return (floats)((words)((floats)magnitudes * 0x1p112F) | (is_special & 0x7F800000) |
                    (halves & 0x8000) << 16);
}

HELPER floats dot_of_f16_pairs(words x, words y)
{
    return widen_f16(x) * widen_f16(y) + widen_f16(x >> 16) * widen_f16(y >> 16);
}

template <floats (*DOT)(words, words)>
UNCHECKED floats add_products(floats sums, const emulator::lane_bytes *lanes, int lane)
{
    const emulator::lane_bytes *row = &lanes[lane / 4 * 4], *columns = &lanes[lane % 4 * 8];
    for (int half = 0; half < 2; half++)
        for (int i = 0; i < 4; i++) {
            uint32_t upper = row[i].words[2 * half], lower = row[i].words[2 * half + 1];
            uint32_t left = columns[i].words[4 + half], right = columns[4 + i].words[4 + half];
            sums += DOT(words{upper, upper, lower, lower}, words{left, right, left, right});
        }
    return sums;
}

template <floats (*DOT)(words, words)>
void multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    auto all = emulator::share(operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    floats sums = add_products<DOT>(floats{c[0], c[1], c[2], c[3]}, all.lanes, emulator::lane());
    memcpy(c, &sums, sizeof c);
}

} // namespace

void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    multiply<dot_of_pairs>(c, a, b0, b1);
}

void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    multiply<dot_of_f16_pairs>(c, a, b0, b1);
}

void ldmatrix(uint32_t (&m)[4], const void *row)
{
    auto rows = emulator::share(*static_cast<const uint4 *>(row));
    int lane = emulator::lane();
    for (int i = 0; i < 4; i++)
        m[i] = rows.lanes[8 * i + lane / 4].words[lane % 4];
}

void ldmatrix_transposed(uint32_t (&m)[4], const void *row)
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
