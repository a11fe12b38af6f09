/* What the portable GEMMs for small M (gemm_small_m.cu) and large M (gemm_large_m.cu) share. They take any
 * weight format. Weights go from memory straight to registers, where they are dequantised to BF16.
 *
 * A step covers 128 inputs. The four lanes that share a row of a tile each take one run of 32, of the weights
 * and of x alike, so every load is wide and a run's scales stay within one lane. */
#pragma once

#include "ops/gpu/portable/dequant_bf16.cuh"
#include "ops/gpu/portable/expert_groups.cuh"
#include "ops/gpu/tile.cuh"

constexpr int PRODUCT_THREADS = 256, PRODUCT_WARPS = PRODUCT_THREADS / LANES;
constexpr int STEP_RUNS = 4, STEP_INPUTS = STEP_RUNS * RUN_VALUES;
constexpr int FEW_ROWS = TILE, MANY_ROWS = 4 * TILE; /* tokens in a block */

struct product_part {
    projection of;
    row_layout layout;
    int32_t n_splits;     /* warps that share the inputs of the same outputs */
    int32_t group_blocks; /* that cover one group's outputs */
    int32_t first_block;
};

/* Projections whose weights are of one family. */
struct product {
    int32_t n_tokens, n_parts;
    product_part parts[MAX_PROJECTIONS];
    int32_t n_row_tiles;
    /* If set, `out` holds the gate's results, and receives SwiGLU of those and this GEMM's, as mlp_args
     * describes. */
    bool is_gated;
    float limit;
    /* If set, each tile of tokens is one of `groups`, and is multiplied by its expert's matrix. */
    const expert_pointers *experts;
    expert_groups groups;
    bool gathers; /* If set, x has a row for each token, and not for each place. */
};

/* The caller sets n_tokens and each part's `of`, and these set the rest. Experts must be grouped in tiles of
 * the kernel's size. */
void gemm_small_m(product p, const op_context *context);
void gemm_large_m(product p, const op_context *context);

/* `block_outputs` may also set the part's n_splits. Returns the grid. */
template <typename BlockOutputs>
dim3 lay_out_blocks(product &p, int block_rows, BlockOutputs block_outputs)
{
    int n_blocks = 0;
    p.n_row_tiles = p.groups.max_tiles > 0 ? p.groups.max_tiles : CEIL_DIV(p.n_tokens, block_rows);
    for (product_part *part = p.parts; part < p.parts + p.n_parts; part++) {
        int n_groups = MAX(part->of.n_groups, 1);
        part->layout = row_layout_of(part->of.weight.format, part->of.weight.n_in);
        part->group_blocks = CEIL_DIV(part->of.weight.n_out / n_groups, block_outputs(*part));
        part->first_block = n_blocks;
        n_blocks += n_groups * part->group_blocks;
    }
    return dim3((unsigned)n_blocks * (unsigned)p.n_row_tiles);
}

/* Blocks go through the tiles of tokens in bands, so that those which run together find both their weights
 * and their inputs in L2. */
struct block_position {
    static constexpr int BAND_TILES = 16;
    int row_tile, output_block;

    DEVICE explicit block_position(const product &p)
    {
        int band_blocks = BAND_TILES * (int)(gridDim.x / p.n_row_tiles);
        int first_tile = (int)blockIdx.x / band_blocks * BAND_TILES, in_band = (int)blockIdx.x % band_blocks;
        int n_tiles = min(p.n_row_tiles - first_tile, BAND_TILES);
        row_tile = first_tile + in_band % n_tiles;
        output_block = in_band / n_tiles;
    }
};

/* A block's rows and outputs. */
template <int BLOCK_ROWS>
struct product_block {
    const product &p;
    const product_part &part;
    matrix weight;
    int group, group_outputs, index; /* among the group's blocks */
    int first_row, n_tokens; /* There are no tokens if the experts have fewer tiles than there are blocks. */

    static DEVICE const product_part &find_part(const product &p, int output_block)
    {
        int i = 0;
        while (i + 1 < p.n_parts && p.parts[i + 1].first_block <= output_block)
            i++;
        return p.parts[i];
    }

    /* With experts it waits for the inputs, since they decide the weights. */
    DEVICE explicit product_block(const product &whole) : product_block(whole, block_position(whole))
    {
    }

    DEVICE product_block(const product &whole, block_position at)
        : p(whole), part(find_part(whole, at.output_block)), weight(part.of.weight)
    {
        int block = at.output_block - part.first_block, row_tile = at.row_tile;
        group = block / part.group_blocks;
        index = block % part.group_blocks;
        group_outputs = weight.n_out / max(part.of.n_groups, 1);
        first_row = row_tile * BLOCK_ROWS;
        n_tokens = min(p.n_tokens - first_row, BLOCK_ROWS);
        if (!p.experts)
            return;
        pdl_wait();
        expert_tile own = row_tile < *p.groups.n_tiles ? p.groups.tiles[row_tile] : expert_tile{};
        first_row = own.first_place;
        n_tokens = own.n_places;
        weight.data = p.experts[own.expert].data;
        weight.scales = p.experts[own.expert].scales;
    }

    /* Outputs and rows beyond the last repeat it. */
    DEVICE weight_row weights_of(int output) const
    {
        return row_of(weight, part.layout, group * group_outputs + min(output, group_outputs - 1));
    }

    DEVICE const bf16 *x_of(int row) const
    {
        int place = first_row + min(row, n_tokens - 1);
        return static_cast<const bf16 *>(part.of.x) +
               (int64_t)(p.gathers ? p.groups.rows[place] : place) * part.of.x_stride +
               group * part.of.x_group_stride;
    }

    DEVICE void store(int row, int output, float sum) const
    {
        if (row >= n_tokens || output >= group_outputs)
            return;
        int64_t at = (int64_t)(first_row + row) * part.of.out_stride + group * group_outputs + output;
        bf16 *narrow = static_cast<bf16 *>(part.of.out) + at;
        if (part.of.out_is_f32)
            static_cast<float *>(part.of.out)[at] = sum;
        else
            *narrow = to_bf16(p.is_gated ? swiglu(low_bf16(*narrow), sum, p.limit) : sum);
    }
};

DEVICE void multiply_octets(tile_sums &sums, const octet_tiles &x, const octet_tiles &weights)
{
    multiply_tiles(sums, x.halves[0], weights.halves[0]);
    multiply_tiles(sums, x.halves[1], weights.halves[1]);
}

/* One step of a tile of outputs. */
template <weight_format FAMILY>
struct weight_tile {
    weight_run<FAMILY> runs[LANE_ROWS];

    DEVICE void load(const weight_row (&rows)[LANE_ROWS], const product_part &part, int step)
    {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            runs[r].load(rows[r], part.layout, step * STEP_RUNS + tile_quarter(), part.of.weight.n_in);
    }

    DEVICE octet_tiles octet(const product_part &part, int index) const
    {
        octet_tiles dequantised;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            dequantised.set(r, runs[r].octet(part.layout, index, code_book(FAMILY)));
        return dequantised;
    }
};
