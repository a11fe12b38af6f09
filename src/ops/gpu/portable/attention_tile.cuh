/* FlashAttention-2's inner step, for sixteen queries that a warp keeps in registers. The vision encoder's
 * attention and grouped-query attention share it. */
#pragma once

#include "ops/gpu/tile.cuh"

/* Keys and values of one head in shared memory. */
template <int WIDTH, int N_KEYS>
struct key_stage {
    bf16 keys[N_KEYS][WIDTH + TILE_PADDING], values[N_KEYS][WIDTH + TILE_PADDING];
};

/* It starts as zeros, except for `channels`, and for `greatest`, which must be below any score. */
template <int WIDTH, int N_KEYS>
struct attention_tile {
    static constexpr int CHANNEL_TILES = WIDTH / TILE, KEY_TILES = N_KEYS / TILE;
    static constexpr int STRIDE = WIDTH + TILE_PADDING;

    tile channels[CHANNEL_TILES];
    tile_sums sums[CHANNEL_TILES];
    float greatest[LANE_ROWS];
    float mass[LANE_ROWS]; /* the softmax denominator, over this lane's columns only */

    /* A stage takes score(), then weigh() for each of the lane's rows, and then add_values(). Between the
     * first two, the caller sets the scores of masked keys to -INFINITY. */
    using key_scores = tile_sums[KEY_TILES];

    /* `scores` starts as zeros. */
    DEVICE void score(key_scores &scores, const key_stage<WIDTH, N_KEYS> &stage) const
    {
#pragma unroll
        for (int c = 0; c < CHANNEL_TILES; c++)
#pragma unroll
            for (int k = 0; k < KEY_TILES; k++)
                multiply_tiles(scores[k], channels[c], load_tile(&stage.keys[k * TILE][c * TILE], STRIDE));
    }

    /* Turns row r's scores into the weights exp(scale * score), and rescales what earlier keys added. `top`
     * is the greatest of greatest[r] and the lane's new scores. */
    DEVICE void weigh(key_scores &scores, int r, float top, float scale)
    {
        top = tile_row_max(top);
        float kept = __expf(scale * (greatest[r] - top));
        greatest[r] = top;
        mass[r] *= kept;
#pragma unroll
        for (int i = 0; i < 4 * CHANNEL_TILES; i++)
            sums[i / 4].values[r][i % 4] *= kept;
#pragma unroll
        for (int i = 0; i < 4 * KEY_TILES; i++) {
            float &score = scores[i / 4].values[r][i % 4];
            score = __expf(scale * score - scale * top);
            mass[r] += score;
        }
    }

    DEVICE void add_values(const key_scores &scores, const key_stage<WIDTH, N_KEYS> &stage)
    {
#pragma unroll
        for (int k = 0; k < KEY_TILES; k++) {
            tile weights = round_to_tile(scores[k]);
#pragma unroll
            for (int c = 0; c < CHANNEL_TILES; c++)
                multiply_tiles(sums[c], weights,
                               load_tile_transposed(&stage.values[k * TILE][c * TILE], STRIDE));
        }
    }
};
