/* Routed experts that each get few rows. See stream.cuh.
 *
 * "direct" gives every (row, expert) pair its own blocks and combines inside the down projection: two
 * launches, whose weights start loading early because the routing precedes the shared expert.
 * "stream" first groups the pairs, so that an expert which several rows chose is read once. */
#include "ops/gpu/hopper/stream.cuh"
#include "ops/gpu/portable/expert_groups.cuh"

namespace
{

/* Half of what a block could take, which leaves shared memory for two blocks. */
constexpr int TILE_PLACES = 8;

struct experts_params {
    experts_args args;
    bf16 *inner; /* [pair or place, gate.n_out] */
    expert_groups groups;
    stream_split split;
};

__global__ void __launch_bounds__(STREAM_THREADS, STREAM_BLOCKS_PER_SM)
    direct_gated(const __grid_constant__ experts_params p)
{
    release_next();
    const experts_args &args = p.args;
    int64_t pair = blockIdx.y, width = args.gate.arena.n_out, n_in = args.gate.arena.n_in;
    int expert = args.ids[pair], column = p.split.tile(blockIdx.x) * GATED_TILE_OUTPUTS;
    tile_sums sums = {};
    if (expert != NO_EXPERT) {
        const bf16 *x[2];
        point_at_rows(x, (const bf16 *)args.x + pair / args.top_k * n_in, 0, 1);
        stream_gated_tile(expert_matrix(args.gate, expert), expert_matrix(args.up, expert), column, p.split)
            .multiply(sums, x, 1);
    }
    /* Only now: x is as old as the routing, but the shared expert may still be reading the scratch. */
    await_inputs();
    if (gather_sums(sums, p.split, p.split.k_warps))
        store_gated_tile(p.inner + pair * width + column, 0, sums, 1, (int)width - column, args.limit);
}

/* A block makes 16 outputs of one row, with a warp for each of the row's experts. */
__global__ void __launch_bounds__(STREAM_THREADS, STREAM_BLOCKS_PER_SM)
    direct_down(const __grid_constant__ experts_params p)
{
    const experts_args &args = p.args;
    int64_t row = blockIdx.y, n_out = args.down.arena.n_out;
    int column = blockIdx.x * TILE_OUTPUTS;
    tile_sums total = {};
    for (int choice = threadIdx.x / LANES; choice < args.top_k; choice += STREAM_WARPS) {
        int64_t pair = row * args.top_k + choice;
        int expert = args.ids[pair];
        if (expert == NO_EXPERT)
            continue;
        weight_stream weights = stream_tile(expert_matrix(args.down, expert), column, p.split, 0);
        float share = args.shares[pair];
        const bf16 *x[2];
        point_at_rows(x, p.inner + pair * args.down.arena.n_in, 0, 1);
        await_inputs();
        release_next();
        tile_sums sums = {};
        weights.multiply(sums, x, 1);
        total[0][0] += share * sums[0][0];
        total[0][2] += share * sums[0][2];
    }
    await_inputs();
    bf16 *out = static_cast<bf16 *>(args.out) + row * n_out + column;
    if (threadIdx.x < LANES && threadIdx.x % 4 == 0) {
        total[0][0] += bf16_to_float(out[lane_group()]);
        total[0][2] += bf16_to_float(out[lane_group() + 8]);
    }
    if (gather_sums(total, p.split, STREAM_WARPS))
        store_tile(out, 0, total, 1, TILE_OUTPUTS);
}

__global__ void __launch_bounds__(STREAM_THREADS, STREAM_BLOCKS_PER_SM)
    grouped_gated(const __grid_constant__ experts_params p)
{
    const experts_args &args = p.args;
    await_inputs();
    release_next();
    expert_tile tile = p.groups.tiles[blockIdx.y];
    if ((int)blockIdx.y >= *p.groups.n_tiles)
        return;
    int64_t width = args.gate.arena.n_out, n_in = args.gate.arena.n_in;
    int column = p.split.tile(blockIdx.x) * GATED_TILE_OUTPUTS;
    const bf16 *x[2] = {};
    if (lane_group() < tile.n_places)
        x[0] = (const bf16 *)args.x + p.groups.rows[tile.first_place + lane_group()] * n_in;
    tile_sums sums = {};
    stream_gated_tile(expert_matrix(args.gate, tile.expert), expert_matrix(args.up, tile.expert), column,
                      p.split)
        .multiply(sums, x, TILE_PLACES);
    if (gather_sums(sums, p.split, p.split.k_warps))
        store_gated_tile(p.inner + tile.first_place * width + column, width, sums, tile.n_places,
                         (int)width - column, args.limit);
}

__global__ void __launch_bounds__(STREAM_THREADS, STREAM_BLOCKS_PER_SM)
    grouped_down(const __grid_constant__ experts_params p)
{
    expert_tile tile = p.groups.tiles[blockIdx.y];
    if ((int)blockIdx.y >= *p.groups.n_tiles) {
        await_inputs();
        return;
    }
    matrix down = expert_matrix(p.args.down, tile.expert);
    int column = p.split.tile(blockIdx.x) * TILE_OUTPUTS;
    weight_stream weights = stream_tile(down, column, p.split, p.split.turn());
    const bf16 *x[2];
    point_at_rows(x, p.inner + (int64_t)tile.first_place * down.n_in, down.n_in, tile.n_places);
    await_inputs();
    release_next();

    tile_sums sums = {};
    weights.multiply(sums, x, TILE_PLACES);
    if (gather_sums(sums, p.split, p.split.k_warps))
        store_tile(p.groups.results + (int64_t)tile.first_place * down.n_out + column, down.n_out, sums,
                   tile.n_places, down.n_out - column);
}

/* Covers `n_copies` matrices of the shape of `weight`. */
void launch_tiles(void (*function)(experts_params), experts_params &p, const matrix &weight, int tile_outputs,
                  int n_copies, const op_context *context)
{
    int n_tiles = CEIL_DIV(weight.n_out, tile_outputs);
    p.split = split_stream((int64_t)n_tiles * n_copies, matrix_row_bytes(weight),
                           MIN(p.args.n_rows, TILE_PLACES), context);
    launch(function,
           {dim3(CEIL_DIV(n_tiles, p.split.tiles_per_block()), n_copies), STREAM_THREADS,
            p.split.shared_bytes()},
           p, context);
}

experts_params carve(scratch_carver &scratch, const void *untyped)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    return {args, scratch.take<bf16>((size_t)args.n_rows * args.top_k * args.gate.arena.n_out),
            carve_expert_groups(scratch, args, TILE_PLACES)};
}

size_t scratch_bytes(const void *args, const op_context *)
{
    scratch_carver scratch;
    carve(scratch, args);
    return scratch.n_bytes;
}

void run_direct(const void *untyped, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    experts_params p = carve(scratch, untyped);
    const experts_args &args = p.args;
    launch_tiles(direct_gated, p, args.gate.arena, GATED_TILE_OUTPUTS, args.n_rows * args.top_k, context);
    p.split = split_rows(1, 1, context);
    launch(direct_down,
           {dim3(args.down.arena.n_out / TILE_OUTPUTS, args.n_rows), STREAM_THREADS, p.split.shared_bytes()},
           p, context);
}

void run_grouped(const void *untyped, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    experts_params p = carve(scratch, untyped);
    group_by_expert(p.args, p.groups, context);
    launch_tiles(grouped_gated, p, p.args.gate.arena, GATED_TILE_OUTPUTS, p.groups.max_tiles, context);
    launch_tiles(grouped_down, p, p.args.down.arena, TILE_OUTPUTS, p.groups.max_tiles, context);
    combine_experts(p.args, p.groups, context);
}

const char *unfit_streamed(const experts_args &args, const op_context *context)
{
    const char *reason = unfit_stream(args.gate.arena, args.down.arena);
    return reason ? reason : unfit_experts(args, context);
}

const char *direct_unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    return args.n_rows > 1 ? "too many rows" : unfit_streamed(args, context);
}

/* Beyond this average, experts with more than one tile of rows become common. */
const char *grouped_unfit(const void *untyped, const op_context *context)
{
    const int MOST_ROWS_AN_EXPERT = 5;
    const auto &args = *static_cast<const experts_args *>(untyped);
    if (args.n_rows > TILE_PLACES && args.n_rows * args.top_k > MOST_ROWS_AN_EXPERT * args.n_experts)
        return "too many rows";
    return unfit_streamed(args, context);
}

} // namespace

extern const kernel hopper_experts_direct = {OP_EXPERTS,   "hopper/direct", 30,
                                             direct_unfit, scratch_bytes,   run_direct};
extern const kernel hopper_experts_stream = {OP_EXPERTS,    "hopper/stream", 20,
                                             grouped_unfit, scratch_bytes,   run_grouped};
