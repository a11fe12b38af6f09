/* `experts` for quantised weights and few tokens, as launches of quant_rows.cu. */
#include "ops/gpu/hopper/quant_rows.cuh"

namespace
{

/* Above this many tokens for each expert, on average, too many would be read twice. That costs less below
 * four bits. */
int max_mean_tokens(weight_format format)
{
    return traits_of(format).code_bits < 4 ? 9 : 6;
}

const char *experts_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    const matrix &gate = args.gate.arena, &down = args.down.arena;
    if (const char *reason = require_tma(context))
        return reason;
    if (const char *reason = require_nondeterministic(context))
        return reason;
    if (!format_is_quantised(gate.format) || !format_is_quantised(down.format))
        return "it is for quantised weights";
    if (gate.format != args.up.arena.format)
        return "gate and up must have one format";
    if (args.n_tokens > ROWS_TILE_TOKENS &&
        (int64_t)args.n_tokens * args.top_k > (int64_t)max_mean_tokens(gate.format) * args.n_experts)
        return "the experts have too many tokens each";
    if (const char *reason = unsupported_rows(gate, context))
        return reason;
    const char *reason = unsupported_rows(down, context);
    return reason ? reason : unsupported_grouping(args);
}

struct experts_buffers {
    bf16 *inner;
    expert_groups groups;
};

experts_buffers take_experts_buffers(scratch_carver &scratch, const experts_args &args)
{
    return {scratch.take<bf16>((size_t)args.n_tokens * args.top_k * args.gate.arena.n_out),
            carve_expert_groups(scratch, args, ROWS_TILE_TOKENS)};
}

size_t experts_scratch(const void *args, const op_context *)
{
    scratch_carver scratch;
    take_experts_buffers(scratch, *static_cast<const experts_args *>(args));
    return scratch.n_bytes;
}

void run_experts(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    auto [inner, groups] = take_experts_buffers(scratch, args);
    bool is_grouped_in_blocks = args.n_tokens <= ROWS_TILE_TOKENS && args.n_tokens * args.top_k <= LANES;
    if (!is_grouped_in_blocks)
        group_by_expert(args, groups, context);
    rows_gemm gemm = {.weight = args.gate,
                      .up = args.up,
                      .is_gated = true,
                      .limit = args.limit,
                      .x = args.x,
                      .out = inner,
                      .n_tokens = args.n_tokens,
                      .top_k = args.top_k,
                      .n_experts = args.n_experts,
                      .groups = groups,
                      .ids = is_grouped_in_blocks ? args.ids : nullptr};
    run_quant_rows(gemm, context);
    gemm.weight = args.down;
    gemm.is_gated = false;
    gemm.x = inner;
    gemm.out = groups.results;
    run_quant_rows(gemm, context);
    combine_experts(args, groups, context);
}

} // namespace

extern const kernel hopper_experts_rows = {OP_EXPERTS,          "hopper/rows",   15,
                                           experts_unsupported, experts_scratch, run_experts};
