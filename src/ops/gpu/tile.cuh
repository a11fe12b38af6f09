/* 16 x 16 tiles that a warp holds in its registers and multiplies on the matrix units, at any lane count.
 *
 * Every tile, of BF16 operands or of F32 sums, is spread the same way. A lane holds LANE_ROWS of its rows,
 * and four columns of each: item [r][c] is the element at (tile_row(r), tile_column(c)). Four lanes share a
 * row. So sums become an operand without moving, and a row's statistic needs two shuffles.
 *
 * Every lane of the warp takes part in each function, tile_row() and tile_column() aside. */
#pragma once

#include "ops/gpu/math.cuh"

constexpr int TILE = 16;
constexpr int LANE_ROWS = TILE * 4 / LANES;
/* Rows in shared memory that are this many values longer than a multiple of 64 load without bank conflicts.
 */
constexpr int TILE_PADDING = 8;

struct tile {
    uint32_t pairs[LANE_ROWS][2]; /* items 2p and 2p + 1, as pack_bf16() joins them */
};

struct tile_sums {
    float values[LANE_ROWS][4];
};

#ifdef GLIM_AMD

constexpr int QUARTER_LANES = 16; /* from a lane to the next that shares its rows */

DEVICE int tile_row(int)
{
    return (int)threadIdx.x % 16;
}

DEVICE int tile_column(int c)
{
    return (int)threadIdx.x % LANES / 16 * 4 + c;
}

/* MFMA gives a lane four rows of one column, so this asks it for the transposed product. */
template <int B_ROWS = TILE>
DEVICE void multiply_tiles(tile_sums &sums, const tile &a, const tile &b)
{
    mfma_bf16(sums.values[0], b.pairs[0], a.pairs[0]);
}

DEVICE tile load_tile(const bf16 *corner, int stride)
{
    uint2 items = *reinterpret_cast<const uint2 *>(corner + tile_row(0) * stride + tile_column(0));
    return {{{items.x, items.y}}};
}

DEVICE tile load_tile_transposed(const bf16 *corner, int stride)
{
    auto item = [&](int c) -> uint32_t { return corner[tile_column(c) * stride + tile_row(0)]; };
    return {{{item(0) | item(1) << 16, item(2) | item(3) << 16}}};
}

#else

constexpr int QUARTER_LANES = 1;

DEVICE int tile_row(int r)
{
    return (int)threadIdx.x % LANES / 4 + 8 * r;
}

/* Items 0 and 1 are neighbours from an even column, and so are 2 and 3, on every machine. */
DEVICE int tile_column(int c)
{
    return (int)threadIdx.x % 4 * 2 + c % 2 + c / 2 * 8;
}

/* sums[i][j] += the dot product of a's row i and b's row j. With B_ROWS = 8, which can halve the work, the
 * sums' columns from 8 on are undefined. */
template <int B_ROWS = TILE>
DEVICE void multiply_tiles(tile_sums &sums, const tile &a, const tile &b)
{
    const uint32_t left[4] = {a.pairs[0][0], a.pairs[1][0], a.pairs[0][1], a.pairs[1][1]};
#pragma unroll
    for (int half = 0; half < B_ROWS / 8; half++) {
        float *upper = sums.values[0] + 2 * half, *lower = sums.values[1] + 2 * half;
        float c[4] = {upper[0], upper[1], lower[0], lower[1]};
        mma_bf16(c, left, b.pairs[half][0], b.pairs[half][1]);
        upper[0] = c[0], upper[1] = c[1], lower[0] = c[2], lower[1] = c[3];
    }
}

/* From shared memory, whose rows are `stride` values apart and start on 16-byte boundaries. */
DEVICE tile load_tile(const bf16 *corner, int stride)
{
    int lane = (int)threadIdx.x % LANES;
    uint32_t m[4];
    ldmatrix(m, corner + lane % 16 * stride + lane / 16 * 8);
    return {{{m[0], m[2]}, {m[1], m[3]}}};
}

/* The same, but the rows in memory become the tile's columns. */
DEVICE tile load_tile_transposed(const bf16 *corner, int stride)
{
    int lane = (int)threadIdx.x % LANES;
    uint32_t m[4];
    ldmatrix_transposed(m, corner + lane % 16 * stride + lane / 16 * 8);
    return {{{m[0], m[1]}, {m[2], m[3]}}};
}

#endif

/* Which of the four lanes that share its rows this one is. A product does not care in which order it meets
 * the columns, so a lane may fill both operands from any four that its quarter alone takes: from one wide
 * load, say. */
DEVICE int tile_quarter()
{
    return (int)threadIdx.x / QUARTER_LANES % 4;
}

/* Eight values of each of a lane's rows, as the operands of two products. */
struct octet_tiles {
    tile halves[2];

    DEVICE void set(int r, uint4 values)
    {
        halves[0].pairs[r][0] = values.x, halves[0].pairs[r][1] = values.y;
        halves[1].pairs[r][0] = values.z, halves[1].pairs[r][1] = values.w;
    }
};

DEVICE tile round_to_tile(const tile_sums &sums)
{
    tile rounded;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++)
#pragma unroll
        for (int p = 0; p < 2; p++)
            rounded.pairs[r][p] = pack_bf16(sums.values[r][2 * p], sums.values[r][2 * p + 1]);
    return rounded;
}

/* The sum over the four lanes that share a row, each of which gets the result. */
DEVICE float tile_row_sum(float value)
{
    value += shuffle_xor(value, QUARTER_LANES);
    return value + shuffle_xor(value, 2 * QUARTER_LANES);
}

DEVICE float tile_row_max(float value)
{
    value = fmaxf(value, shuffle_xor(value, QUARTER_LANES));
    return fmaxf(value, shuffle_xor(value, 2 * QUARTER_LANES));
}
