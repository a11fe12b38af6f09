#include "ops/gpu/hopper/quant_large_m_tiles.cuh"

namespace
{

constexpr int REDUCE_THREADS = 256;

/* Adds up the splits in a fixed order. A thread has one pair of rows for one token. */
__global__ void __launch_bounds__(REDUCE_THREADS) reduce_splits(const __grid_constant__ large_m_tiling p)
{
    pdl_launch_dependents();
    int index = blockIdx.x * REDUCE_THREADS + threadIdx.x, n_pairs = p.n_row_tiles * p.tile_pairs;
    row_pair pair = row_pair::locate(p, index / p.tile_pairs, index % p.tile_pairs);
    pdl_wait();
    if (!pair.exists(p.product))
        return;
    float2 terms[MAX_SPLITS], sum = {};
#pragma unroll
    for (int split = 0; split < MAX_SPLITS; split++)
        terms[split] =
            split < p.n_splits
                ? p.partials()[((int64_t)split * p.product.n_tokens + blockIdx.y) * n_pairs + index]
                : float2{};
#pragma unroll
    for (float2 term : terms)
        sum = make_float2(sum.x + term.x, sum.y + term.y);
    store_pair(p.product, pair, blockIdx.y, sum.x, sum.y);
}

} // namespace

int count_row_tiles(const large_m_gemm &product, int n_parts, int n_warps)
{
    int n_tiles = 0;
    for (const large_m_part *part = product.parts; part < product.parts + n_parts; part++)
        n_tiles += CEIL_DIV(part->weight.arena.n_out, n_warps * (product.is_gated ? 8 : 16));
    return n_tiles;
}

large_m_tiling tile_large_m(const large_m_gemm &product, const ring_plan &ring, int n_warps, int tile_tokens,
                            int n_splits)
{
    large_m_tiling p = {.product = product,
                        .ring = ring,
                        .inverse_gain = 1 / operand_gain(ring.family),
                        .tile_tokens = tile_tokens,
                        .tile_pairs = n_warps * QUANT_TILE_ROWS / 2,
                        .n_splits = n_splits};
    for (int i = 0; i < product.n_parts; i++)
        p.n_row_tiles = p.end_row_tiles[i] = count_row_tiles(product, i + 1, n_warps);
    return p;
}

void add_up_splits(const large_m_tiling &p, const op_context *context)
{
    dim3 grid(CEIL_DIV(p.n_row_tiles * p.tile_pairs, REDUCE_THREADS), p.product.n_tokens);
    if (p.n_splits > 1)
        launch(reduce_splits, {grid, REDUCE_THREADS}, p, context);
}
