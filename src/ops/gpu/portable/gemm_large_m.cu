/* The portable large-M GEMM. Bound by the matrix units, and by dequantising the weights.
 *
 * A block takes 64 tokens, whose steps alternate between two buffers in shared memory. Each warp has 32
 * outputs of its own, so a weight is dequantised once for all those tokens. */
#include "ops/gpu/portable/gemm.cuh"

namespace
{

constexpr int ROW_TILES = MANY_ROWS / TILE, OUTPUT_TILES = 2;
constexpr int BLOCK_OUTPUTS = PRODUCT_WARPS * OUTPUT_TILES * TILE;
constexpr int STEP_OCTETS = STEP_INPUTS / OCTET, COPIED_ROWS = MANY_ROWS * STEP_OCTETS / PRODUCT_THREADS;

/* The octets that four lanes want at once lie together, and the next row's start in the other banks. */
struct step_rows {
    uint4 octets[MANY_ROWS][RUN_OCTETS + 1][STEP_RUNS];
};

/* A thread copies one octet of several rows. */
struct row_copier {
    const bf16 *from[COPIED_ROWS];
    int n_in;

    static DEVICE int own_row(int i)
    {
        return (i * PRODUCT_THREADS + (int)threadIdx.x) / STEP_OCTETS;
    }

    DEVICE void start(step_rows &to, int step) const
    {
        int octet = (int)threadIdx.x % STEP_OCTETS, input = step * STEP_INPUTS + octet * OCTET;
#pragma unroll
        for (int i = 0; i < COPIED_ROWS; i++)
            cp_async(&to.octets[own_row(i)][octet % RUN_OCTETS][octet / RUN_OCTETS], from[i] + input,
                     input < n_in);
        cp_async_commit();
    }
};

template <weight_format FAMILY>
DEVICE void multiply_step(tile_sums (&sums)[ROW_TILES][OUTPUT_TILES], const step_rows &x, int n_tokens,
                          const weight_tile<FAMILY> (&weights)[OUTPUT_TILES], const product_part &part)
{
#pragma unroll
    for (int i = 0; i < RUN_OCTETS; i++) {
        octet_tiles dequantised[OUTPUT_TILES];
#pragma unroll
        for (int o = 0; o < OUTPUT_TILES; o++)
            dequantised[o] = weights[o].octet(part, i);
#pragma unroll
        for (int t = 0; t < ROW_TILES; t++) {
            if (t * TILE >= n_tokens)
                continue;
            octet_tiles rows;
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++)
                rows.set(r, x.octets[t * TILE + tile_row(r)][i][tile_quarter()]);
#pragma unroll
            for (int o = 0; o < OUTPUT_TILES; o++)
                multiply_octets(sums[t][o], rows, dequantised[o]);
        }
    }
}

template <weight_format FAMILY>
__global__ void __launch_bounds__(PRODUCT_THREADS) multiply_tiles_of_rows(const __grid_constant__ product p)
{
    product_block<MANY_ROWS> block(p);
    if (block.n_tokens == 0)
        return;
    const product_part &part = block.part;
    int first_output = block.index * BLOCK_OUTPUTS + (int)threadIdx.x / LANES * OUTPUT_TILES * TILE;
    weight_row weights[OUTPUT_TILES][LANE_ROWS];
    weight_tile<FAMILY> next[OUTPUT_TILES];
#pragma unroll
    for (int o = 0; o < OUTPUT_TILES; o++) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++)
            weights[o][r] = block.weights_of(first_output + o * TILE + tile_row(r));
        next[o].load(weights[o], part, 0);
    }
    row_copier copier = {.n_in = part.of.weight.n_in};
#pragma unroll
    for (int i = 0; i < COPIED_ROWS; i++)
        copier.from[i] = block.x_of(row_copier::own_row(i));
    pdl_wait();
    pdl_launch_dependents();

    step_rows *x = shared_memory<step_rows>();
    tile_sums sums[ROW_TILES][OUTPUT_TILES] = {};
    copier.start(x[0], 0);
#pragma unroll 1
    for (int step = 0; step * STEP_INPUTS < copier.n_in; step++) {
        weight_tile<FAMILY> current[OUTPUT_TILES];
        cp_async_wait<0>();
        __syncthreads();
        copier.start(x[(step + 1) % 2], step + 1);
#pragma unroll
        for (int o = 0; o < OUTPUT_TILES; o++) {
            current[o] = next[o];
            next[o].load(weights[o], part, step + 1);
        }
        multiply_step(sums, x[step % 2], block.n_tokens, current, part);
    }
    cp_async_wait<0>();

#pragma unroll
    for (int t = 0; t < ROW_TILES; t++)
#pragma unroll
        for (int o = 0; o < OUTPUT_TILES; o++)
#pragma unroll
            for (int i = 0; i < LANE_ROWS * 4; i++)
                block.store(t * TILE + tile_row(i / 4), first_output + o * TILE + tile_column(i % 4),
                            sums[t][o].values[i / 4][i % 4]);
}

} // namespace

void gemm_large_m(product p, const op_context *context)
{
    static_assert(2 * sizeof(step_rows) <= PORTABLE_SHARED_BYTES);
    dim3 grid = lay_out_blocks(p, MANY_ROWS, [](product_part &) { return BLOCK_OUTPUTS; });
    with_family(p.parts[0].of.weight.format, [&]<weight_format FAMILY>() {
        launch(multiply_tiles_of_rows<FAMILY>, {grid, PRODUCT_THREADS, 2 * sizeof(step_rows)}, p, context);
    });
}
