/* Routed experts in BF16 or FP8 that each get few tokens. See small_m_gemm.cuh.
 *
 * "direct" takes one token, and sums over experts inside the down projection. It has two launches, whose
 * weights start loading early because the routing precedes the shared expert. "stream" first groups the
 * tokens by expert, so that an expert which several tokens chose is read once. One token needs no grouping,
 * and gets the same bits without it. */
#include "ops/gpu/hopper/small_m_gemm.cuh"
#include "ops/gpu/portable/expert_groups.cuh"

namespace
{

struct experts_params {
    experts_args args;
    bf16 *inner; /* [pair or place, gate.n_out] */
    expert_groups groups;
    stream_plan plan;
};

/* Computes the rows of `inner` from first_place on. */
template <bool STAGES_INPUTS, typename Input>
DEVICE void stream_gated(const experts_params &p, expert_tile rows, int first_tile, int n_tiles,
                         bool has_old_inputs, Input input_row)
{
    const experts_args &args = p.args;
    stream_job job = {expert_matrix(args.gate, rows.expert),
                      expert_matrix(args.up, rows.expert),
                      first_tile,
                      n_tiles,
                      rows.n_places,
                      rows.n_places,
                      has_old_inputs};
    stream_tiles<STAGES_INPUTS, true>(p.plan, job, input_row, [&](int row, int column, float gate, float up) {
        p.inner[(rows.first_place + row) * args.gate.arena.n_out + column] =
            to_bf16(swiglu(gate, up, args.limit));
    });
}

/* x is as old as the routing, but the shared expert may still be reading the scratch. */
template <bool STAGES_INPUTS>
STREAM_KERNEL direct_gated(const __grid_constant__ experts_params p)
{
    pdl_launch_dependents();
    for_own_jobs<true>(p.args.gate.arena, p.args.top_k, [&](int choice, int first_tile, int n_tiles) {
        if (int expert = p.args.ids[choice]; expert != NO_EXPERT)
            stream_gated<STAGES_INPUTS>(p, {expert, choice, 1}, first_tile, n_tiles, true,
                                        [&](int) { return static_cast<const bf16 *>(p.args.x); });
    });
}

/* The block is one team, in which each expert has its warps. */
template <bool STAGES_INPUTS>
STREAM_KERNEL direct_down(const __grid_constant__ experts_params p)
{
    const experts_args &args = p.args;
    int choice = threadIdx.x / LANES >> p.plan.row_shift;
    int expert = choice < args.top_k ? args.ids[choice] : NO_EXPERT;
    for_own_jobs<false>(args.down.arena, 1, [&](int, int first_tile, int n_tiles) {
        stream_job job = {
            args.down.arena, {}, first_tile, n_tiles, 1, args.top_k, false, MIN(choice, args.top_k - 1)};
        job.weight.data = nullptr;
        if (expert != NO_EXPERT)
            job.weight = expert_matrix(args.down, expert), job.share = args.topk_weights[choice];
        auto input_row = [&](int row) { return p.inner + row * args.down.arena.n_in; };
        stream_tiles<STAGES_INPUTS, false>(p.plan, job, input_row, [&](int, int column, float sum, float) {
            bf16 &out = static_cast<bf16 *>(args.out)[column];
            out = to_bf16(bf16_to_float(out) + sum);
        });
    });
}

template <bool STAGES_INPUTS>
STREAM_KERNEL grouped_gated(const __grid_constant__ experts_params p)
{
    pdl_wait();
    pdl_launch_dependents();
    const matrix &shape = p.args.gate.arena;
    for_own_jobs<true>(shape, *p.groups.n_tiles, [&](int index, int first_tile, int n_tiles) {
        expert_tile rows = p.groups.tiles[index];
        int own_row = p.groups.rows[rows.first_place + min((int)threadIdx.x % LANES, rows.n_places - 1)];
        stream_gated<STAGES_INPUTS>(p, rows, first_tile, n_tiles, false, [&](int place) {
            return static_cast<const bf16 *>(p.args.x) + shuffle(own_row, place) * shape.n_in;
        });
    });
}

template <bool STAGES_INPUTS, bool IS_GROUPED>
STREAM_KERNEL separate_down(const __grid_constant__ experts_params p)
{
    const matrix &shape = p.args.down.arena;
    for_own_jobs<false>(
        shape, IS_GROUPED ? *p.groups.n_tiles : p.args.top_k, [&](int index, int first_tile, int n_tiles) {
            expert_tile rows = IS_GROUPED ? p.groups.tiles[index] : expert_tile{p.args.ids[index], index, 1};
            if (rows.expert == NO_EXPERT)
                return;
            auto input_row = [&](int row) { return p.inner + (rows.first_place + row) * shape.n_in; };
            stream_job job = {expert_matrix(p.args.down, rows.expert),
                              {},
                              first_tile,
                              n_tiles,
                              rows.n_places,
                              rows.n_places};
            stream_tiles<STAGES_INPUTS, false>(
                p.plan, job, input_row, [&](int row, int column, float sum, float) {
                    p.groups.results[(rows.first_place + row) * shape.n_out + column] = to_bf16(sum);
                });
        });
}

void launch_jobs(void (*function)(experts_params), experts_params p, stream_plan plan,
                 const op_context *context)
{
    p.plan = plan;
    launch(function, {dim3(context->device->n_sms), STREAM_THREADS, plan.shared_bytes()}, p, context);
}

/* The number of tokens decides the teams, and the teams decide the order of a sum, so deterministic mode
 * plans for a fixed number. */
int planned_rows(const experts_args &args, const op_context *context)
{
    return context->role == NO_ROLE ? MIN(args.n_tokens, STREAM_ROWS) : STREAM_ROWS;
}

/* How many tiles a block makes depends on the routing. */
stream_plan plan_long_jobs(const matrix &shape, const experts_args &args, const op_context *context)
{
    const int MANY_TILES = 16;
    stream_plan teams = plan_stream(shape, planned_rows(args, context), MANY_TILES, context);
    int n_tokens = MIN(args.n_tokens, STREAM_ROWS);
    return fit_stages({teams.team_shift, teams.row_shift, n_tokens, n_tokens}, shape, MANY_TILES, context);
}

stream_plan plan_direct_down(const experts_args &args, const op_context *context)
{
    if (args.top_k > STREAM_WARPS)
        return {};
    int row_shift = 0, n_tiles = CEIL_DIV(args.down.arena.n_out, TILE_ROWS * context->device->n_sms);
    while (args.top_k << (row_shift + 1) <= STREAM_WARPS)
        row_shift++;
    return fit_stages({WHOLE_BLOCK_SHIFT, row_shift, 1, args.top_k}, args.down.arena, n_tiles, context);
}

experts_params carve(scratch_carver &scratch, const void *untyped)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    return {args, scratch.take<bf16>((size_t)args.n_tokens * args.top_k * args.gate.arena.n_out),
            carve_expert_groups(scratch, args, STREAM_ROWS)};
}

size_t scratch_bytes(const void *args, const op_context *)
{
    scratch_carver scratch;
    carve(scratch, args);
    return scratch.n_bytes;
}

template <bool STAGES_INPUTS>
void launch_direct(const void *untyped, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    experts_params p = carve(scratch, untyped);
    launch_jobs(direct_gated<STAGES_INPUTS>, p, plan_long_jobs(p.args.gate.arena, p.args, context), context);
    launch_jobs(direct_down<STAGES_INPUTS>, p, plan_direct_down(p.args, context), context);
}

template <bool STAGES_INPUTS>
void launch_grouped(const void *untyped, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    experts_params p = carve(scratch, untyped);
    bool is_grouped = p.args.n_tokens > 1;
    if (is_grouped)
        group_by_expert(p.args, p.groups, context);
    else
        p.groups.places = nullptr;
    launch_jobs(is_grouped ? grouped_gated<STAGES_INPUTS> : direct_gated<STAGES_INPUTS>, p,
                plan_long_jobs(p.args.gate.arena, p.args, context), context);
    launch_jobs(is_grouped ? separate_down<STAGES_INPUTS, true> : separate_down<STAGES_INPUTS, false>, p,
                plan_long_jobs(p.args.down.arena, p.args, context), context);
    combine_experts(p.args, p.groups, context);
}

void run_direct(const void *args, const op_context *context)
{
    (stages_inputs(context) ? launch_direct<true> : launch_direct<false>)(args, context);
}

void run_grouped(const void *args, const op_context *context)
{
    (stages_inputs(context) ? launch_grouped<true> : launch_grouped<false>)(args, context);
}

const char *unsupported_streamed(const experts_args &args, const op_context *context)
{
    const char *reason =
        unsupported_stream(args.gate.arena, args.down.arena, planned_rows(args, context), context);
    return reason ? reason : unsupported_experts(args, context);
}

const char *direct_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    if (const char *reason = require_nondeterministic(context))
        return reason;
    if (const char *reason =
            args.n_tokens > 1 ? "the batch has too many tokens" : unsupported_streamed(args, context))
        return reason;
    return plan_direct_down(args, context).n_stages == 0 ? "too many experts for one block" : nullptr;
}

/* Beyond an average of five tokens, many experts have more than one tile of them. Where the inputs cannot be
 * staged, the tiled GEMM is faster from two, unless the down projection's rows are too short for its
 * pipeline. */
const char *grouped_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    int max_average = stages_inputs(context) || args.down.arena.n_in < 1024 ? 5 : 2;
    bool has_many = args.n_tokens > STREAM_ROWS && args.n_tokens * args.top_k > max_average * args.n_experts;
    if (is_large_m(has_many, context))
        return "the batch has too many tokens";
    return unsupported_streamed(args, context);
}

} // namespace

extern const kernel hopper_experts_direct = {OP_EXPERTS,         "hopper/direct", 30,
                                             direct_unsupported, scratch_bytes,   run_direct};
extern const kernel hopper_experts_stream = {OP_EXPERTS,          "hopper/stream", 20,
                                             grouped_unsupported, scratch_bytes,   run_grouped};
