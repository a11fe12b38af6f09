/* Projections and dense feed-forward blocks for few rows. See stream.cuh. */
#include "ops/gpu/hopper/stream.cuh"

namespace
{

struct linear_params {
    projection parts[MAX_PROJECTIONS];
    stream_split splits[MAX_PROJECTIONS];
    int end_blocks[MAX_PROJECTIONS];
    int n_rows;
    bool releases_early; /* allowed when it is not its operation's only kernel */
};

__global__ void __launch_bounds__(STREAM_THREADS, STREAM_BLOCKS_PER_SM)
    stream_linear(const __grid_constant__ linear_params p)
{
    if (p.releases_early)
        release_next();
    int index = 0;
    while ((int)blockIdx.x >= p.end_blocks[index])
        index++;
    const projection &part = p.parts[index];
    const stream_split &split = p.splits[index];
    int tile = split.tile(blockIdx.x - (index ? p.end_blocks[index - 1] : 0));
    int group_outputs = part.weight.n_out / part.n_groups;
    int group_tiles = CEIL_DIV(group_outputs, TILE_OUTPUTS);
    int group = min(tile / group_tiles, part.n_groups - 1);
    int in_group = (tile - group * group_tiles) * TILE_OUTPUTS, column = group * group_outputs + in_group;
    weight_stream weights = stream_tile(part.weight, column, split, split.turn());

    int n_rows = p.n_rows;
    const bf16 *x[2];
    point_at_rows(x, (const bf16 *)part.x + group * part.x_group_stride, part.x_stride, n_rows);
    await_inputs();
    release_next();

    tile_sums sums = {};
    weights.multiply(sums, x, n_rows);
    if (!gather_sums(sums, split, split.k_warps))
        return;
    if (part.out_is_f32)
        store_tile((float *)part.out + column, part.out_stride, sums, n_rows, group_outputs - in_group);
    else
        store_tile((bf16 *)part.out + column, part.out_stride, sums, n_rows, group_outputs - in_group);
}

struct gated_params {
    mlp_args mlp;
    bf16 *inner; /* [n_rows, gate.n_out] */
    stream_split split;
};

__global__ void __launch_bounds__(STREAM_THREADS, STREAM_BLOCKS_PER_SM)
    stream_gated(const __grid_constant__ gated_params p)
{
    const mlp_args &mlp = p.mlp;
    int column = p.split.tile(blockIdx.x) * GATED_TILE_OUTPUTS, width = mlp.gate.n_out;
    weight_stream weights = stream_gated_tile(mlp.gate, mlp.up, column, p.split);
    const bf16 *x[2];
    point_at_rows(x, (const bf16 *)mlp.x, mlp.gate.n_in, mlp.n_rows);
    await_inputs();
    release_next();

    tile_sums sums = {};
    weights.multiply(sums, x, mlp.n_rows);
    if (gather_sums(sums, p.split, p.split.k_warps))
        store_gated_tile(p.inner + column, width, sums, mlp.n_rows, width - column, mlp.limit);
}

void launch_linear(const linear_args &args, bool releases_early, const op_context *context)
{
    linear_params p = {.n_rows = args.n_rows, .releases_early = releases_early};
    int n_blocks = 0;
    for (int i = 0; i < args.n_parts; i++) {
        projection &part = p.parts[i] = args.parts[i];
        part.n_groups = MAX(part.n_groups, 1);
        int n_tiles = part.n_groups * CEIL_DIV(part.weight.n_out / part.n_groups, TILE_OUTPUTS);
        p.splits[i] = split_stream(n_tiles, matrix_row_bytes(part.weight), args.n_rows, context);
        p.end_blocks[i] = n_blocks += CEIL_DIV(n_tiles, p.splits[i].tiles_per_block());
    }
    launch(stream_linear, {dim3(n_blocks), STREAM_THREADS, p.splits[0].shared_bytes()}, p, context);
}

void run_linear(const void *args, const op_context *context)
{
    launch_linear(*static_cast<const linear_args *>(args), false, context);
}

const char *linear_unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    if (args.n_rows > STREAM_ROWS)
        return "too many rows";
    for (int i = 0; i < args.n_parts; i++)
        if (const char *reason = unfit_stream(args.parts[i].weight))
            return reason;
    return unfit_linear(args, context);
}

void run_mlp(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    int n_tiles = CEIL_DIV(args.gate.n_out, GATED_TILE_OUTPUTS);
    gated_params p = {args, static_cast<bf16 *>(context->scratch),
                      split_stream(n_tiles, matrix_row_bytes(args.gate), args.n_rows, context)};
    launch(stream_gated,
           {dim3(CEIL_DIV(n_tiles, p.split.tiles_per_block())), STREAM_THREADS, p.split.shared_bytes()}, p,
           context);
    linear_args down = {args.n_rows, 1, {{args.down, p.inner, args.out, args.down.n_in, args.down.n_out}}};
    launch_linear(down, true, context);
}

const char *mlp_unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    if (const char *reason = unfit_stream(args.gate, args.down))
        return reason;
    return args.n_rows > STREAM_ROWS ? "too many rows" : unfit_mlp(args.gate, args.up, args.down, context);
}

size_t mlp_scratch(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return (size_t)args.n_rows * args.gate.n_out * sizeof(bf16);
}

} // namespace

extern const kernel hopper_linear_stream = {OP_LINEAR,    "hopper/stream", 20,
                                            linear_unfit, nullptr,         run_linear};
extern const kernel hopper_mlp_stream = {OP_MLP, "hopper/stream", 20, mlp_unfit, mlp_scratch, run_mlp};
