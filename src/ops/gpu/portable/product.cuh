/* Matrix products in any weight format: what the kernels for few rows (product_few.cu) and for many
 * (product_many.cu) share. Weights go from memory straight to registers, where they are decoded to BF16.
 *
 * A step covers 128 inputs. The four lanes that share a row of a tile each take one run of 32, of the weights
 * and of x alike, so every load is wide and a run's scales stay within one lane. */
#pragma once

#include "ops/gpu/portable/expert_groups.cuh"
#include "ops/gpu/portable/weight_run.cuh"
#include "ops/gpu/tile.cuh"

constexpr int PRODUCT_THREADS = 256, PRODUCT_WARPS = PRODUCT_THREADS / LANES;
constexpr int STEP_RUNS = 4, STEP_INPUTS = STEP_RUNS * RUN_VALUES;
constexpr int FEW_ROWS = TILE, MANY_ROWS = 4 * TILE; /* of x, in a block */

struct product_part {
    projection of;
    row_layout layout;
    int32_t n_splits;     /* warps that share the inputs of the same outputs */
    int32_t group_blocks; /* that cover one group's outputs */
    int32_t first_block;
};

/* Projections whose weights are of one family. */
struct product {
    int32_t n_rows, n_parts;
    product_part parts[MAX_PROJECTIONS];
    int32_t n_row_tiles;
    /* `out` holds a gate's results, and gets their product with these, as mlp_args describes. */
    bool is_gated;
    float limit;
    /* If set, each tile of rows is one of `groups`, and meets its expert's matrix. */
    const expert_pointers *experts;
    expert_groups groups;
    bool gathers; /* x has the step's rows, and not one for each place */
};

/* They set the rest from n_rows and each part's `of`. Experts must be grouped in tiles of their size. */
void multiply_few_rows(product p, const op_context *context);
void multiply_many_rows(product p, const op_context *context);

/* `block_outputs` may also set the part's n_splits. Returns the grid. */
template <typename BlockOutputs>
dim3 lay_out_blocks(product &p, int block_rows, BlockOutputs block_outputs)
{
    int n_blocks = 0;
    p.n_row_tiles = p.groups.max_tiles > 0 ? p.groups.max_tiles : CEIL_DIV(p.n_rows, block_rows);
    for (product_part *part = p.parts; part < p.parts + p.n_parts; part++) {
        int n_groups = MAX(part->of.n_groups, 1);
        part->layout = row_layout_of(part->of.weight.format, part->of.weight.n_in);
        part->group_blocks = CEIL_DIV(part->of.weight.n_out / n_groups, block_outputs(*part));
        part->first_block = n_blocks;
        n_blocks += n_groups * part->group_blocks;
    }
    return dim3((unsigned)n_blocks * (unsigned)p.n_row_tiles);
}

/* A block's rows and outputs. Neighbouring blocks take the same weights, which they then find in L2. */
template <int BLOCK_ROWS>
struct product_block {
    const product &p;
    const product_part &part;
    matrix weight;
    int group, group_outputs, index; /* among the group's blocks */
    int first_row, n_rows;           /* none, if there are fewer tiles of experts than blocks */

    static DEVICE const product_part &find_part(const product &p)
    {
        int i = 0;
        while (i + 1 < p.n_parts && p.parts[i + 1].first_block <= (int)(blockIdx.x / p.n_row_tiles))
            i++;
        return p.parts[i];
    }

    /* With experts it waits for the inputs, since they decide the weights. */
    DEVICE explicit product_block(const product &whole)
        : p(whole), part(find_part(whole)), weight(part.of.weight)
    {
        int block = (int)(blockIdx.x / p.n_row_tiles) - part.first_block,
            row_tile = (int)(blockIdx.x % p.n_row_tiles);
        group = block / part.group_blocks;
        index = block % part.group_blocks;
        group_outputs = weight.n_out / max(part.of.n_groups, 1);
        first_row = row_tile * BLOCK_ROWS;
        n_rows = min(p.n_rows - first_row, BLOCK_ROWS);
        if (!p.experts)
            return;
        await_inputs();
        expert_tile own = row_tile < *p.groups.n_tiles ? p.groups.tiles[row_tile] : expert_tile{};
        first_row = own.first_place;
        n_rows = own.n_places;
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
        int place = first_row + min(row, n_rows - 1);
        return static_cast<const bf16 *>(part.of.x) +
               (int64_t)(p.gathers ? p.groups.rows[place] : place) * part.of.x_stride +
               group * part.of.x_group_stride;
    }

    DEVICE void store(int row, int output, float sum) const
    {
        if (row >= n_rows || output >= group_outputs)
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
        octet_tiles decoded;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            decoded.set(r, runs[r].octet(part.layout, index, code_book(FAMILY)));
        return decoded;
    }
};
