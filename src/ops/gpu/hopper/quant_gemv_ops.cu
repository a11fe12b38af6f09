/* `linear`, `mlp` and `experts` for quantised weights and one to four tokens, as launches of quant_gemv.cu.
 */
#include "ops/gpu/hopper/quant_gemv.cuh"

namespace
{

const char *const NOT_QUANTISED = "it is for quantised weights";
const char *const TOO_MANY_TOKENS = "the tensor cores are faster for so many tokens";

/* The ring holds whole rows, for all 16 warps at once. */
const char *unsupported_gpu(const op_context *context)
{
    const char *reason = require_tma(context);
    return reason ? reason : require_shared_bytes(MAX_SHARED_BYTES, context);
}

const char *linear_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    if (const char *reason = unsupported_gpu(context))
        return reason;
    if (const char *reason = require_nondeterministic(context))
        return reason;
    bool has_quantised = false;
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++)
        has_quantised |= format_is_quantised(part->weight.format);
    if (!has_quantised)
        return NOT_QUANTISED;
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++) {
        if (format_is_quantised(part->weight.format) &&
            args.n_tokens > max_packed_tokens(part->weight.format))
            return TOO_MANY_TOKENS;
        if (const char *reason = unsupported_packed(part->weight, PACKED_PLAIN, 0))
            return reason;
        if (part->n_groups > 1 || part->x_stride % 8)
            return "input rows must start on 16 bytes, and have no heads";
    }
    return nullptr;
}

/* A launch for each family. The first takes the parts that are not quantised as well. */
void run_linear(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    bool is_done[MAX_PROJECTIONS] = {};
    for (int first = 0; first < args.n_parts; first++) {
        packed_product p = {PACKED_PLAIN, format_family(args.parts[first].weight.format), args.n_tokens};
        if (is_done[first] || !format_is_quantised(p.family))
            continue;
        for (int i = 0; i < args.n_parts; i++) {
            weight_format family = format_family(args.parts[i].weight.format);
            if (!is_done[i] && (family == p.family || !format_is_quantised(family)))
                p.parts[p.n_parts++].of = args.parts[i], is_done[i] = true;
        }
        run_packed(p, context);
    }
}

const char *unsupported_block(const matrix &gate, const matrix &up, const matrix &down, int top_k,
                              const op_context *context)
{
    if (const char *reason = unsupported_gpu(context))
        return reason;
    if (const char *reason = require_nondeterministic(context))
        return reason;
    if (!format_is_quantised(gate.format) || !format_is_quantised(down.format))
        return NOT_QUANTISED;
    if (gate.format != up.format)
        return "gate and up must have one format";
    const char *reason = unsupported_packed(gate, PACKED_GATED, 0);
    return reason ? reason : unsupported_packed(down, top_k ? PACKED_EXPERT_DOWN : PACKED_PLAIN, top_k);
}

void multiply_by(packed_product p, packed_kind kind, const matrix &weight, const void *x, void *out,
                 const op_context *context)
{
    p.kind = kind, p.family = format_family(weight.format), p.n_parts = 1;
    p.parts[0].of = {weight, x, out, weight.n_in, weight.n_out};
    run_packed(p, context);
}

const char *mlp_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    const char *reason = unsupported_block(args.gate, args.up, args.down, 0, context);
    int max_tokens = MIN(max_packed_tokens(args.gate.format), max_packed_tokens(args.down.format));
    return !reason && args.n_tokens > max_tokens ? TOO_MANY_TOKENS : reason;
}

size_t mlp_scratch(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return (size_t)args.n_tokens * args.gate.n_out * sizeof(bf16);
}

void run_mlp(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    packed_product p = {.n_tokens = args.n_tokens, .up = args.up, .limit = args.limit};
    multiply_by(p, PACKED_GATED, args.gate, args.x, context->scratch, context);
    p.releases_early = true;
    multiply_by(p, PACKED_PLAIN, args.down, context->scratch, args.out, context);
}

/* These formats look their levels up, which takes the GEMV longer than reading them. From two tokens, the
 * tensor-core kernel makes up for its slower start. */
bool is_slow_in_integers(weight_format format)
{
    weight_format family = format_family(format);
    return family == FORMAT_NVFP4 || family == FORMAT_MXFP4 ||
           (family >= FORMAT_IQ1_S && family <= FORMAT_IQ4_XS);
}

/* Each token reads its own experts, which wastes little while tokens seldom choose the same. Over PCIe, the
 * GEMV's long copies are four times as fast as the short ones of the tensor-core kernels. */
const char *experts_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    const char *reason =
        unsupported_block(args.gate.arena, args.up.arena, args.down.arena, args.top_k, context);
    bool is_few =
        args.is_in_host_memory || args.n_tokens <= (is_slow_in_integers(args.gate.arena.format) ? 1 : 2);
    return reason || is_few ? reason : TOO_MANY_TOKENS;
}

size_t experts_scratch(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    return (size_t)args.n_tokens * args.top_k * args.gate.arena.n_out * sizeof(bf16);
}

void run_experts(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    packed_product p = {.n_tokens = args.n_tokens,
                        .up = args.up.arena,
                        .limit = args.limit,
                        .releases_early = true,
                        .experts = {args.gate.table, args.up.table},
                        .ids = args.ids,
                        .topk_weights = args.topk_weights,
                        .top_k = args.top_k,
                        .is_in_host_memory = args.is_in_host_memory};
    const int64_t SPARE_CACHE_BYTES = 28 << 20;
    int64_t down_bytes =
        args.down.arena.n_out * format_row_bytes(args.down.arena.format, args.down.arena.n_in);
    if (!args.is_in_host_memory && down_bytes * args.top_k * args.n_tokens <= SPARE_CACHE_BYTES)
        p.down = args.down.table, p.down_bytes = (int)down_bytes;
    multiply_by(p, PACKED_EXPERT_GATED, args.gate.arena, args.x, context->scratch, context);
    p.releases_early = false, p.down = nullptr, p.experts[0] = args.down.table;
    multiply_by(p, PACKED_EXPERT_DOWN, args.down.arena, context->scratch, args.out, context);
}

} // namespace

extern const kernel hopper_linear_packed = {OP_LINEAR,          "hopper/packed", 16,
                                            linear_unsupported, nullptr,         run_linear};
extern const kernel hopper_mlp_packed = {OP_MLP, "hopper/packed", 16, mlp_unsupported, mlp_scratch, run_mlp};
extern const kernel hopper_experts_packed = {OP_EXPERTS,          "hopper/packed", 16,
                                             experts_unsupported, experts_scratch, run_experts};
