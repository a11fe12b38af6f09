/* Grouping is one block, bound by latency. Combining is bound by bandwidth. */
#include "ops/gpu/portable/expert_groups.cuh"

namespace
{

struct group_params {
    experts_args args;
    expert_groups groups;
};

/* The sum of `value` over the threads before this one. */
DEVICE int sum_before(int value, int *warp_totals)
{
    int lane = threadIdx.x % LANES, warp = threadIdx.x / LANES, through = lanes_running_sum(value);
    if (lane == LANES - 1)
        warp_totals[warp] = through;
    __syncthreads();
    for (int i = 0; i < warp; i++)
        through += warp_totals[i];
    return through - value;
}

/* Loads ids in batches, since the compiler will not move a load above what `visit` stores. */
template <typename Visit>
DEVICE void for_each_pair(const experts_args &args, Visit visit)
{
    constexpr int BATCH = 16;
    int n_pairs = args.n_tokens * args.top_k, stride = blockDim.x;
    for (int first = threadIdx.x; first < n_pairs; first += BATCH * stride) {
        int ids[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            ids[i] = args.ids[min(first + i * stride, n_pairs - 1)];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + i * stride < n_pairs)
                visit(first + i * stride, ids[i]);
    }
}

__global__ void __launch_bounds__(MAX_GROUPED_EXPERTS) group_pairs(const __grid_constant__ group_params p)
{
    __shared__ int cursors[MAX_GROUPED_EXPERTS], warp_totals[2][MAX_GROUPED_EXPERTS / LANES];
    const expert_groups &groups = p.groups;
    int expert = threadIdx.x;
    pdl_launch_dependents();
    cursors[expert] = 0;
    __syncthreads();
    pdl_wait();

    for_each_pair(p.args, [&](int, int id) {
        if (id != NO_EXPERT)
            atomicAdd(&cursors[id], 1);
    });
    __syncthreads();

    int count = cursors[expert], n_tiles = CEIL_DIV(count, groups.tile_places);
    int first_place = sum_before(count, warp_totals[0]), first_tile = sum_before(n_tiles, warp_totals[1]);
    int n_places = groups.even_step > 0 && n_tiles > 1 ? ROUND_UP(CEIL_DIV(count, n_tiles), groups.even_step)
                                                       : groups.tile_places;
    for (int i = 0; i < n_tiles; i++) {
        int done = i * n_places;
        groups.tiles[first_tile + i] = {expert, first_place + done, min(count - done, n_places)};
    }
    if (threadIdx.x == blockDim.x - 1)
        *groups.n_tiles = first_tile + n_tiles;
    cursors[expert] = first_place;
    __syncthreads();

    for_each_pair(p.args, [&](int pair, int id) {
        int place = groups.places[pair] = id == NO_EXPERT ? NO_PLACE : atomicAdd(&cursors[id], 1);
        if (groups.rows && place != NO_PLACE)
            groups.rows[place] = pair / p.args.top_k;
    });
}

constexpr int COMBINE_THREADS = 128, AT_ONCE = 8;
static_assert(NO_PLACE < 0 && NO_EXPERT < 0);

__global__ void __launch_bounds__(COMBINE_THREADS) combine_results(const __grid_constant__ group_params p)
{
    pdl_launch_dependents();
    pdl_wait();
    int64_t row = blockIdx.x, width = p.args.down.arena.n_out;
    int column = (blockIdx.y * COMBINE_THREADS + threadIdx.x) * 8;
    if (column >= width)
        return;
    bf16 *out = static_cast<bf16 *>(p.args.out) + row * width + column;
    float sums[8];
    load_bf16x8(out, sums);
    for (int first = 0; first < p.args.top_k; first += AT_ONCE) {
        int places[AT_ONCE];
        float topk_weights[AT_ONCE];
        uint4 results[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int pair = (int)row * p.args.top_k + min(first + i, p.args.top_k - 1);
            int listed = (p.groups.places ? p.groups.places : p.args.ids)[pair];
            places[i] = listed < 0 || first + i >= p.args.top_k ? NO_PLACE : p.groups.places ? listed : pair;
            topk_weights[i] = p.args.topk_weights[pair];
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            results[i] =
                load_16_bytes_if(places[i] != NO_PLACE, p.groups.results + places[i] * width + column);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            add_bf16x8(sums, topk_weights[i], results[i]);
    }
    store_bf16x8(out, sums);
}

} // namespace

expert_groups carve_expert_groups(scratch_carver &scratch, const experts_args &args, int tile_places)
{
    size_t n_pairs = (size_t)args.n_tokens * args.top_k, n_used = MIN(n_pairs, (size_t)args.n_experts);
    int max_tiles = (int)(n_used + (n_pairs - n_used) / tile_places);
    return {tile_places,
            max_tiles,
            scratch.take<int32_t>(1),
            scratch.take<expert_tile>(n_pairs),
            scratch.take<int32_t>(n_pairs),
            scratch.take<int32_t>(n_pairs),
            scratch.take<bf16>(n_pairs * args.down.arena.n_out)};
}

void group_by_expert(const experts_args &args, const expert_groups &groups, const op_context *context)
{
    int n_threads =
        ROUND_UP(MAX(args.n_experts, MIN(args.n_tokens * args.top_k, MAX_GROUPED_EXPERTS)), LANES);
    launch(group_pairs, {dim3(1), n_threads}, group_params{args, groups}, context);
}

void combine_experts(const experts_args &args, const expert_groups &groups, const op_context *context)
{
    dim3 grid(args.n_tokens, CEIL_DIV(args.down.arena.n_out, COMBINE_THREADS * 8));
    launch(combine_results, {grid, COMBINE_THREADS}, group_params{args, groups}, context);
}
