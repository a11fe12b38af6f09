/* The portable small-M GEMM, for one tile of tokens. Bound by the weights' bandwidth, and below 4 bits by
 * dequantising them.
 *
 * A warp takes 16 outputs. So that small matrices still fill the GPU, the warps of a block share the steps of
 * long rows, and add up their sums in shared memory. x comes through L1. */
#include "ops/gpu/portable/gemm.cuh"

namespace
{

using warp_sums = float[TILE][TILE + 1];

template <weight_format FAMILY>
__global__ void __launch_bounds__(PRODUCT_THREADS, 2) multiply_tile(const __grid_constant__ product p)
{
    product_block<FEW_ROWS> block(p);
    if (block.n_tokens == 0)
        return;
    const product_part &part = block.part;
    int warp = (int)threadIdx.x / LANES, n_splits = part.n_splits, n_in = part.of.weight.n_in;
    int first_output = block.index * (PRODUCT_WARPS / n_splits) * TILE;
    weight_row weights[LANE_ROWS];
    const bf16 *x[LANE_ROWS];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++) {
        weights[r] = block.weights_of(first_output + warp / n_splits * TILE + tile_row(r));
        x[r] = block.x_of(tile_row(r));
    }
    weight_tile<FAMILY> next;
    next.load(weights, part, warp % n_splits);
    pdl_wait();
    pdl_launch_dependents();

    tile_sums sums = {};
#pragma unroll 1
    for (int step = warp % n_splits; step * STEP_INPUTS < n_in; step += n_splits) {
        weight_tile<FAMILY> current = next;
        next.load(weights, part, step + n_splits);
#pragma unroll
        for (int i = 0; i < RUN_OCTETS; i++) {
            int input = step * STEP_INPUTS + tile_quarter() * RUN_VALUES + i * OCTET;
            octet_tiles rows;
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
                rows.set(r, load_16_bytes_if(input < n_in && tile_row(r) < block.n_tokens, x[r] + input));
            multiply_octets(sums, rows, current.octet(part, i));
        }
    }

    warp_sums *shared = shared_memory<warp_sums>();
#pragma unroll
    for (int i = 0; i < LANE_ROWS * 4; i++)
        shared[warp][tile_row(i / 4)][tile_column(i % 4)] = sums.values[i / 4][i % 4];
    __syncthreads();
    int row = (int)threadIdx.x / TILE, column = (int)threadIdx.x % TILE;
    for (int first = 0; first < PRODUCT_WARPS; first += n_splits) {
        float sum = 0.0F;
        for (int split = 0; split < n_splits; split++)
            sum += shared[first + split][row][column];
        block.store(row, first_output + first / n_splits * TILE + column, sum);
    }
}

} // namespace

void gemm_small_m(product p, const op_context *context)
{
    static_assert(PRODUCT_THREADS == TILE * TILE);
    dim3 grid = lay_out_blocks(p, FEW_ROWS, [](product_part &part) {
        part.n_splits = PRODUCT_WARPS;
        while (part.n_splits > 1 && 2 * part.n_splits * STEP_INPUTS > part.of.weight.n_in)
            part.n_splits /= 2;
        return PRODUCT_WARPS / part.n_splits * TILE;
    });
    with_family(p.parts[0].of.weight.format, [&]<weight_format FAMILY>() {
        launch(multiply_tile<FAMILY>, {grid, PRODUCT_THREADS, PRODUCT_WARPS * sizeof(warp_sums)}, p, context);
    });
}
