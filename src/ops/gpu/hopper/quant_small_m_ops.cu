/* `linear`, `mlp` and `experts` for quantised weights and few tokens, as launches of quant_small_m.cu. */
#include "ops/gpu/hopper/quant_small_m.cuh"

namespace
{

/* Experts take this kernel up to this many tokens each, on average. */
constexpr int MAX_MEAN_EXPERT_TOKENS = 6;

const char *const NOT_QUANTISED = "it is for quantised weights";

const char *unsupported_context(const op_context *context)
{
    const char *reason = require_mma_sync(context);
    return reason ? reason : require_nondeterministic(context);
}

const char *unsupported_token_count(int n_tokens)
{
    return n_tokens > MAX_SMALL_M_TOKENS ? "it takes up to 8 tokens" : nullptr;
}

/* ---- Projections ---- */

/* The quantised part whose launch a part joins, or null if there is none. */
const projection *leader_of(const linear_args &args, const projection &part)
{
    for (const projection *other = args.parts; other < args.parts + args.n_parts; other++) {
        const matrix &weight = other->weight;
        if (format_is_quantised(weight.format) && weight.n_in == part.weight.n_in &&
            (weight.format == part.weight.format || !format_is_quantised(part.weight.format)))
            return other;
    }
    return nullptr;
}

const char *linear_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    if (const char *reason = unsupported_context(context))
        return reason;
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++) {
        const projection *leader = leader_of(args, *part);
        if (!leader || part->weight.format == FORMAT_FP8_BLOCK)
            return NOT_QUANTISED;
        if (part->n_groups > 1 || part->x_stride % OCTET)
            return "input rows must start on 16 bytes, and have no heads";
        if (const char *reason = unsupported_quantised(leader->weight))
            return reason;
    }
    return unsupported_token_count(args.n_tokens);
}

size_t linear_scratch(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    scratch_carver scratch;
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++)
        take_f16_rows(scratch, args.n_tokens, part->weight.n_in);
    return scratch.n_bytes;
}

bool have_one_input(const projection &a, const projection &b)
{
    return a.x == b.x && a.x_stride == b.x_stride && a.weight.n_in == b.weight.n_in;
}

/* There is one launch for each quantised format and input width. */
void run_linear(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    const projection *converted_part = nullptr;
    f16_rows converted = {};
    for (const projection *leader = args.parts; leader < args.parts + args.n_parts; leader++) {
        small_m_gemm gemm = {.n_tokens = args.n_tokens};
        for (const projection *part = args.parts; part < args.parts + args.n_parts; part++) {
            if (leader_of(args, *part) != leader)
                continue;
            small_m_part &joined = gemm.parts[gemm.n_parts++] = {.of = *part};
            if (!format_is_quantised(part->weight.format))
                continue;
            if (!converted_part || !have_one_input(*converted_part, *part)) {
                converted_part = part;
                converted = take_f16_rows(scratch, args.n_tokens, part->weight.n_in);
                convert_activations(converted, {part->x, part->x_stride, args.n_tokens, part->weight.n_in},
                                    interleaving::OCTETS, context);
            }
            joined.converted = converted;
        }
        if (gemm.n_parts > 0)
            run_quant_small_m(gemm, context);
    }
}

/* ---- Feed-forward blocks, dense or of experts ---- */

const char *unsupported_block(const matrix &gate, const matrix &up, const matrix &down,
                              const op_context *context)
{
    if (const char *reason = unsupported_context(context))
        return reason;
    if (!format_is_quantised(gate.format) || !format_is_quantised(down.format))
        return NOT_QUANTISED;
    if (gate.format != up.format)
        return "gate and up must have one format";
    const char *reason = unsupported_quantised(gate);
    return reason ? reason : unsupported_quantised(down);
}

struct block_buffers {
    f16_rows x;
    inner_rows inner;
    int n_inner_rows;
};

block_buffers take_block_buffers(scratch_carver &scratch, const matrix &gate, int n_tokens, int n_inner_rows,
                                 float limit)
{
    return {take_f16_rows(scratch, n_tokens, gate.n_in),
            take_inner_rows(scratch, n_inner_rows, gate.n_out, limit), n_inner_rows};
}

/* `gemm` has the tokens, the up projection and the limit. */
void run_block(small_m_gemm gemm, const expert_matrices &gate, const expert_matrices &down, const void *x,
               void *out, const block_buffers &buffers, const op_context *context)
{
    const inner_rows &inner = buffers.inner;
    small_m_part &part = gemm.parts[0];
    gemm.n_parts = 1;
    gemm.is_gated = true;
    part = {.of = {.weight = gate.arena,
                   .out = inner.unconverted ? inner.unconverted : inner.converted.data,
                   .out_stride = inner.unconverted ? gate.arena.n_out : inner.converted.stride},
            .converted = buffers.x,
            .experts = gate.table};
    convert_activations(buffers.x, {x, gate.arena.n_in, gemm.n_tokens, gate.arena.n_in}, interleaving::OCTETS,
                        context);
    run_quant_small_m(gemm, context);

    gemm.is_gated = false;
    gemm.releases_early = true;
    part = {.of = {.weight = down.arena, .out = out, .out_stride = down.arena.n_out},
            .converted = inner.converted,
            .experts = down.table};
    if (inner.unconverted)
        convert_activations(inner.converted,
                            {inner.unconverted, down.arena.n_in, buffers.n_inner_rows, down.arena.n_in},
                            interleaving::OCTETS, context);
    run_quant_small_m(gemm, context);
}

const char *mlp_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    const char *reason = unsupported_block(args.gate, args.up, args.down, context);
    return reason ? reason : unsupported_token_count(args.n_tokens);
}

size_t mlp_scratch(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    scratch_carver scratch;
    take_block_buffers(scratch, args.gate, args.n_tokens, args.n_tokens, args.limit);
    return scratch.n_bytes;
}

void run_mlp(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    block_buffers buffers = take_block_buffers(scratch, args.gate, args.n_tokens, args.n_tokens, args.limit);
    run_block({.n_tokens = args.n_tokens, .up = {args.up}, .limit = args.limit}, {args.gate}, {args.down},
              args.x, args.out, buffers, context);
}

const char *experts_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    if (const char *reason = unsupported_block(args.gate.arena, args.up.arena, args.down.arena, context))
        return reason;
    bool is_few = args.n_tokens <= MAX_SMALL_M_TOKENS ||
                  (int64_t)args.n_tokens * args.top_k <= MAX_MEAN_EXPERT_TOKENS * args.n_experts;
    return is_few ? unsupported_grouping(args) : "the experts have too many tokens each";
}

struct experts_buffers {
    block_buffers block;
    expert_groups groups;
};

experts_buffers take_experts_buffers(scratch_carver &scratch, const experts_args &args)
{
    return {
        take_block_buffers(scratch, args.gate.arena, args.n_tokens, args.n_tokens * args.top_k, args.limit),
        carve_expert_groups(scratch, args, MAX_SMALL_M_TOKENS)};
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
    auto [buffers, groups] = take_experts_buffers(scratch, args);
    group_by_expert(args, groups, context);
    run_block({.n_tokens = args.n_tokens, .up = args.up, .limit = args.limit, .groups = groups}, args.gate,
              args.down, args.x, groups.results, buffers, context);
    combine_experts(args, groups, context);
}

} // namespace

extern const kernel hopper_linear_mma = {OP_LINEAR,          "hopper/mma",   14,
                                         linear_unsupported, linear_scratch, run_linear};
extern const kernel hopper_mlp_mma = {OP_MLP, "hopper/mma", 14, mlp_unsupported, mlp_scratch, run_mlp};
extern const kernel hopper_experts_mma = {OP_EXPERTS,          "hopper/mma",    14,
                                          experts_unsupported, experts_scratch, run_experts};
