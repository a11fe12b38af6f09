/* `linear` and `mlp` for BF16 and FP8 weights and few tokens. See small_m_gemm.cuh. */
#include "ops/gpu/hopper/small_m_gemm.cuh"

namespace
{

/* In deterministic mode, decode uses this kernel for any number of tokens if the weights have at most so many
 * inputs. Such a GEMM is bound by latency, and L2 holds its weights for each further STREAM_ROWS tokens. */
constexpr int WIDEST_FOR_ANY_ROWS = 128;

/* A block takes tiles of one part only. A part's tiles are those of its first group, then its second's. */
struct streamed_part {
    projection of;
    stream_plan plan;
    int group_tiles, block_tiles, end_block;
};

struct linear_params {
    streamed_part parts[MAX_PROJECTIONS];
    int n_tokens;
    bool releases_early; /* This is allowed when it is not its operation's only kernel. */
};

template <bool STAGES_INPUTS>
STREAM_KERNEL stream_linear(const __grid_constant__ linear_params p)
{
    if (p.releases_early)
        pdl_launch_dependents();
    int index = 0;
    while ((int)blockIdx.x >= p.parts[index].end_block)
        index++;
    const streamed_part &part = p.parts[index];
    const projection &of = part.of;
    int first = (blockIdx.x - (index ? p.parts[index - 1].end_block : 0)) * part.block_tiles;
    int end = min(first + part.block_tiles, of.n_groups * part.group_tiles);
    int first_row = blockIdx.y * STREAM_ROWS, n_tokens = min(p.n_tokens - first_row, STREAM_ROWS);

    for_each_job(first, end, part.group_tiles, [&](int group, int first_tile, int n_tiles) {
        stream_job job = {of.weight, {}, first_tile, n_tiles, n_tokens, n_tokens};
        job.weight.n_out /= of.n_groups;
        int first_column = group * job.weight.n_out;
        job.weight.data =
            static_cast<const uint8_t *>(of.weight.data) + first_column * matrix_row_bytes(of.weight);
        auto input_row = [&](int row) {
            return static_cast<const bf16 *>(of.x) +
                   ((first_row + row) * of.x_stride + group * of.x_group_stride);
        };
        stream_tiles<STAGES_INPUTS, false>(
            part.plan, job, input_row, [&](int row, int column, float sum, float) {
                int at = (first_row + row) * of.out_stride + first_column + column;
                if (of.out_is_f32)
                    static_cast<float *>(of.out)[at] = sum;
                else
                    static_cast<bf16 *>(of.out)[at] = to_bf16(sum);
            });
    });
}

struct gated_params {
    mlp_args mlp;
    bf16 *inner; /* [n_tokens, gate.n_out] */
    stream_plan plan;
    int n_tiles, block_tiles;
};

template <bool STAGES_INPUTS>
STREAM_KERNEL stream_gated(const __grid_constant__ gated_params p)
{
    const mlp_args &mlp = p.mlp;
    int first = blockIdx.x * p.block_tiles;
    auto input_row = [&](int row) { return static_cast<const bf16 *>(mlp.x) + row * mlp.gate.n_in; };
    stream_tiles<STAGES_INPUTS, true>(
        p.plan, {mlp.gate, mlp.up, first, min(p.block_tiles, p.n_tiles - first), mlp.n_tokens, mlp.n_tokens},
        input_row, [&](int row, int column, float gate, float up) {
            p.inner[row * mlp.gate.n_out + column] = to_bf16(swiglu(gate, up, mlp.limit));
        });
}

/* Gives each block about that many chunks of rows, and returns how many blocks it takes. */
int deal_tiles(linear_params &p, int n_parts, int block_chunks)
{
    int n_blocks = 0;
    for (streamed_part *part = p.parts; part < p.parts + n_parts; part++) {
        part->block_tiles = MAX(block_chunks / count_chunks(part->of.weight), 1);
        part->end_block = n_blocks += CEIL_DIV(part->of.n_groups * part->group_tiles, part->block_tiles);
    }
    return n_blocks;
}

void launch_linear(const linear_args &args, bool releases_early, const op_context *context)
{
    linear_params p = {.n_tokens = args.n_tokens, .releases_early = releases_early};
    int n_chunks = 0, n_sms = MAX(context->device->n_sms, args.n_parts);
    for (int i = 0; i < args.n_parts; i++) {
        projection &of = p.parts[i].of = args.parts[i];
        of.n_groups = MAX(of.n_groups, 1);
        p.parts[i].group_tiles = CEIL_DIV(of.weight.n_out / of.n_groups, TILE_ROWS);
        n_chunks += of.n_groups * p.parts[i].group_tiles * count_chunks(of.weight);
    }
    int block_chunks = CEIL_DIV(n_chunks, n_sms), n_blocks;
    while ((n_blocks = deal_tiles(p, args.n_parts, block_chunks)) > n_sms)
        block_chunks++;

    size_t shared_bytes = 0;
    for (streamed_part *part = p.parts; part < p.parts + args.n_parts; part++) {
        part->plan = plan_stream(part->of.weight, MIN(args.n_tokens, STREAM_ROWS),
                                 MIN(part->block_tiles, part->group_tiles), context);
        shared_bytes = MAX(shared_bytes, part->plan.shared_bytes());
    }
    dim3 grid(n_blocks, CEIL_DIV(args.n_tokens, STREAM_ROWS));
    launch(stages_inputs(context) ? stream_linear<true> : stream_linear<false>,
           {grid, STREAM_THREADS, shared_bytes}, p, context);
}

void run_linear(const void *args, const op_context *context)
{
    launch_linear(*static_cast<const linear_args *>(args), false, context);
}

const char *linear_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    for (int i = 0; i < args.n_parts; i++) {
        const matrix &weight = args.parts[i].weight;
        bool takes_any_rows = context->role == ROLE_DECODE && weight.n_in <= WIDEST_FOR_ANY_ROWS;
        if (const char *reason = takes_any_rows ? nullptr : require_nondeterministic(context))
            return reason;
        if (const char *reason =
                unsupported_stream(weight, takes_any_rows ? STREAM_ROWS : args.n_tokens, context))
            return reason;
    }
    return unsupported_linear(args, context);
}

void run_mlp(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    int n_tiles = CEIL_DIV(args.gate.n_out, TILE_OUTPUTS<true>);
    int block_tiles = CEIL_DIV(n_tiles, context->device->n_sms);
    gated_params p = {args, static_cast<bf16 *>(context->scratch),
                      plan_stream(args.gate, args.n_tokens, block_tiles, context), n_tiles, block_tiles};
    launch(stages_inputs(context) ? stream_gated<true> : stream_gated<false>,
           {dim3(CEIL_DIV(n_tiles, block_tiles)), STREAM_THREADS, p.plan.shared_bytes()}, p, context);
    linear_args down = {args.n_tokens, 1, {{args.down, p.inner, args.out, args.down.n_in, args.down.n_out}}};
    launch_linear(down, true, context);
}

const char *mlp_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    if (const char *reason = require_nondeterministic(context))
        return reason;
    const char *reason = unsupported_stream(args.gate, args.down, args.n_tokens, context);
    return reason ? reason : unsupported_mlp(args.gate, args.up, args.down, context);
}

size_t mlp_scratch(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return (size_t)args.n_tokens * args.gate.n_out * sizeof(bf16);
}

} // namespace

extern const kernel hopper_linear_stream = {OP_LINEAR,          "hopper/stream", 20,
                                            linear_unsupported, nullptr,         run_linear};
extern const kernel hopper_mlp_stream = {OP_MLP, "hopper/stream", 20, mlp_unsupported, mlp_scratch, run_mlp};
