/* How the large-M GEMMs of quantised weights cut their work into tiles, and store their results. */
#pragma once

#include "ops/gpu/hopper/quant_large_m.cuh"
#include "ops/gpu/hopper/quant_operand.cuh"

/* Blocks that run together cover this many tiles of tokens, so that both operands are reused from L2. */
constexpr int BAND_TILES = 8;
constexpr int MAX_SPLITS = 16;

struct large_m_tiling {
    large_m_gemm product;
    ring_plan ring;
    table_plan table;
    float inverse_gain; /* of the operands */
    int tile_tokens;
    int tile_pairs; /* Each lane has a pair of rows: two neighbours, or the same row of gate and up. */
    int n_row_tiles, end_row_tiles[MAX_PROJECTIONS];
    int n_splits;

    /* [n_splits, n_tokens, n_row_tiles * tile_pairs] */
    DEVICE float2 *partials() const
    {
        return reinterpret_cast<float2 *>(product.partials);
    }
};

/* Of the first n_parts, for blocks in which so many warps have 16 rows each. */
int count_row_tiles(const large_m_gemm &product, int n_parts, int n_warps);
/* Sets everything but the table. */
large_m_tiling tile_large_m(const large_m_gemm &product, const ring_plan &ring, int n_warps, int tile_tokens,
                            int n_splits);
/* Follows a GEMM, and launches nothing if that had no splits. */
void add_up_splits(const large_m_tiling &p, const op_context *context);

struct work_item {
    expert_tile tokens;
    int row_tile, split;
    int first_stage, end_stage; /* of the ring */
};

/* The clusters take items in turn. A cluster's blocks have the same tokens and neighbouring rows. */
template <int CLUSTER_SIZE>
struct work_list {
    const large_m_tiling &p;
    int n_token_tiles =
        p.product.n_experts ? *p.product.groups.n_tiles : CEIL_DIV(p.product.n_tokens, p.tile_tokens);

    DEVICE int first() const
    {
        return blockIdx.x / CLUSTER_SIZE;
    }

    DEVICE int step() const
    {
        return gridDim.x / CLUSTER_SIZE;
    }

    DEVICE int end() const
    {
        return n_token_tiles * CEIL_DIV(p.n_row_tiles, CLUSTER_SIZE) * p.n_splits;
    }

    DEVICE work_item at(uint32_t index) const
    {
        uint32_t n_row_groups = CEIL_DIV(p.n_row_tiles, CLUSTER_SIZE), rank = blockIdx.x % CLUSTER_SIZE;
        if (p.product.n_experts)
            return {.tokens = p.product.groups.tiles[index / n_row_groups],
                    .row_tile = (int)(index % n_row_groups * CLUSTER_SIZE + rank),
                    .end_stage = p.ring.n_stages};
        uint32_t split = index % p.n_splits, tile = index / p.n_splits,
                 band_items = BAND_TILES * n_row_groups;
        uint32_t band_start = tile / band_items * BAND_TILES, in_band = tile % band_items;
        uint32_t band_tiles = min((uint32_t)BAND_TILES, n_token_tiles - band_start);
        int first_token = (int)(band_start + in_band % band_tiles) * p.tile_tokens;
        expert_tile tokens = {0, first_token, min(p.product.n_tokens - first_token, p.tile_tokens)};
        return {.tokens = tokens,
                .row_tile = (int)(in_band / band_tiles * CLUSTER_SIZE + rank),
                .split = (int)split,
                .first_stage = (int)(split * p.ring.n_stages / p.n_splits),
                .end_stage = (int)((split + 1) * p.ring.n_stages / p.n_splits)};
    }
};

/* Where a pair of rows belongs. It may lie beyond its part's end. */
struct row_pair {
    const large_m_part &part;
    int index; /* within the part */

    static DEVICE row_pair locate(const large_m_tiling &p, int row_tile, int in_tile)
    {
        int part = 0;
        while (part + 1 < p.product.n_parts && row_tile >= p.end_row_tiles[part])
            part++;
        return {p.product.parts[part],
                (row_tile - (part > 0 ? p.end_row_tiles[part - 1] : 0)) * p.tile_pairs + in_tile};
    }

    DEVICE matrix matrix_of(const large_m_gemm &product, int expert, int half) const
    {
        const expert_matrices &of = half && product.is_gated ? part.up : part.weight;
        return of.table ? expert_matrix(of, expert) : of.arena;
    }

    DEVICE bool exists(const large_m_gemm &product) const
    {
        return index * (product.is_gated ? 1 : 2) < part.weight.arena.n_out;
    }

    /* Where the results are interleaved, a pair takes the row whose result belongs at `index`. */
    DEVICE int row(const large_m_gemm &product, int half) const
    {
        if (!exists(product))
            return 0;
        if (!product.is_gated)
            return 2 * index + half;
        return is_clamped_for_f16(product.limit) ? pair_interleaved_source(index) : index;
    }

    /* What the row's sums must be multiplied by. */
    DEVICE float factor(const large_m_tiling &p, int expert, int half) const
    {
        return p.inverse_gain *
               (p.ring.family == FORMAT_NVFP4 ? *matrix_of(p.product, expert, half).scales : 1);
    }
};

/* Points a warp's ring at the first stage of its 16 rows of an item. */
DEVICE void seek_item(weight_ring &ring, const large_m_tiling &p, const work_item &item, const int &warp)
{
    row_pair first = row_pair::locate(p, item.row_tile, warp * 8);
    const void *matrices[2] = {first.matrix_of(p.product, item.tokens.expert, 0).data,
                               first.matrix_of(p.product, item.tokens.expert, 1).data};
    ring.seek(item.first_stage, [&](int half, int i) {
        return static_cast<const uint8_t *>(matrices[half]) +
               (int64_t)row_pair{first.part, first.index + i}.row(p.product, half) * p.ring.layout.row_bytes;
    });
}

DEVICE uint16_t gated_result(const large_m_gemm &product, float gate, float up)
{
    float value = swiglu(gate, up, product.limit);
    return is_clamped_for_f16(product.limit) ? clamped_to_f16(value) : to_bf16(value);
}

DEVICE void store_pair(const large_m_gemm &product, const row_pair &pair, int64_t token, float first,
                       float second)
{
    const large_m_part &part = pair.part;
    if (product.is_gated)
        static_cast<uint16_t *>(part.out)[token * part.out_stride + pair.index] =
            gated_result(product, first, second);
    else if (part.out_is_f32)
        static_cast<float2 *>(part.out)[token * (part.out_stride / 2) + pair.index] =
            make_float2(first, second);
    else
        static_cast<uint32_t *>(part.out)[token * (part.out_stride / 2) + pair.index] =
            pack_bf16(first, second);
}
