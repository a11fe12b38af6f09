/* `linear`, `mlp` and `experts` for many tokens, with weights that the tensor cores cannot read as they are.
 *
 * Quantised weights go through a back end that dequantises them. But the BF16 GEMM is faster than that, so a
 * dense matrix that meets enough tokens is first expanded to BF16 in scratch memory. So are the small F16 and
 * F32 matrices that quantised checkpoints have, for any number of tokens. */
#include "ops/gpu/hopper/expand_weights.cuh"
#include "ops/gpu/hopper/quant_large_m.cuh"
#include "ops/gpu/hopper/quant_operand.cuh"

#include <initializer_list>

namespace
{

constexpr int MIN_EXPANDING_TOKENS = 1024;
/* This leaves out only the LM head, whose copy would take more than a gigabyte. */
constexpr int64_t MAX_EXPANDED_VALUES = 128 << 20;

bool is_native(const matrix &weight)
{
    return weight.format == FORMAT_BF16 || weight.format == FORMAT_FP8_BLOCK;
}

bool can_expand(const matrix &weight)
{
    return !is_native(weight) && weight.n_in % RUN_VALUES == 0 &&
           (int64_t)weight.n_out * weight.n_in <= MAX_EXPANDED_VALUES;
}

/* The two ways round differently, so in deterministic mode the number of tokens must not choose between them.
 */
bool expands(const matrix &weight, int n_tokens, const op_context *context)
{
    bool pays = n_tokens >= MIN_EXPANDING_TOKENS && context->role == NO_ROLE;
    return can_expand(weight) && (pays || !format_is_quantised(weight.format));
}

matrix list_expansion(expansion_list &list, scratch_carver &scratch, const matrix &weight)
{
    return list.add(weight, scratch.take<bf16>((size_t)weight.n_out * weight.n_in));
}

size_t scratch_of(const kernel &of, const void *args, const op_context *context)
{
    return of.scratch_bytes ? of.scratch_bytes(args, context) : 0;
}

/* A context whose scratch memory starts after what has been taken. */
op_context with_rest_of(scratch_carver scratch, const op_context *context)
{
    op_context rest = *context;
    rest.scratch = scratch.take<uint8_t>(0);
    return rest;
}

const char *unsupported_context(const large_m_backend &backend, const op_context *context)
{
    if (const char *reason = backend.unsupported_gpu(context))
        return reason;
    return context->role == ROLE_DECODE
               ? "it is slow for deterministic decode, where it cannot split the inputs"
               : nullptr;
}

const char *unsupported_quant_large_m(const matrix &weight)
{
    if (weight.n_in % WGMMA_STEP_VALUES || weight.n_out % 2)
        return "quantised weights need a multiple of 128 inputs, and of 2 outputs";
    return unsupported_quantised(weight);
}

const char *unsupported_weight(const matrix &weight)
{
    if (format_is_quantised(weight.format))
        return unsupported_quant_large_m(weight);
    if (!is_native(weight) && !can_expand(weight))
        return "a matrix in F16 or F32 must be small, and have a multiple of 32 inputs";
    return weight.n_in % 16 ? "a matrix's input width must be a multiple of 16" : nullptr;
}

const char *const ALL_NATIVE = "it is for weights that are not in BF16 or FP8";

/* ---- Projections ---- */

const char *linear_unsupported(const large_m_backend &backend, const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    if (const char *reason = unsupported_context(backend, context))
        return reason;
    bool is_needed = false;
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++) {
        if (const char *reason = unsupported_weight(part->weight))
            return reason;
        if (format_is_quantised(part->weight.format) && (part->n_groups > 1 || part->out_stride % 2))
            return "quantised weights need an even stride, and no heads";
        is_needed |= !is_native(part->weight);
    }
    return is_needed ? unsupported_inputs(args) : ALL_NATIVE;
}

/* A `linear` as launches. Quantised parts run together if they have one format and one input. */
struct linear_plan {
    expansion_list expansions;
    linear_args native;
    int n_gemms;
    large_m_gemm gemms[MAX_PROJECTIONS];
    bf16_rows inputs[MAX_PROJECTIONS];

    large_m_gemm &gemm_for(const projection &part, scratch_carver &scratch)
    {
        for (int i = 0; i < n_gemms; i++)
            if (gemms[i].parts[0].weight.arena.format == part.weight.format && inputs[i].data == part.x &&
                inputs[i].stride == part.x_stride && inputs[i].width == part.weight.n_in && part.x)
                return gemms[i];
        inputs[n_gemms] = {part.x, part.x_stride, native.n_tokens, part.weight.n_in};
        return gemms[n_gemms++] = {.x = take_f16_rows(scratch, native.n_tokens, part.weight.n_in),
                                   .n_tokens = native.n_tokens};
    }
};

linear_plan plan_linear(scratch_carver &scratch, const linear_args &args, const op_context *context)
{
    linear_plan plan = {.native = {.n_tokens = args.n_tokens}};
    float *partials = scratch.take<float>(quant_partials_count(context));
    for (int i = 0; i < args.n_parts; i++) {
        projection part = args.parts[i];
        if (expands(part.weight, args.n_tokens, context))
            part.weight = list_expansion(plan.expansions, scratch, part.weight);
        if (is_native(part.weight)) {
            plan.native.parts[plan.native.n_parts++] = part;
            continue;
        }
        large_m_gemm &product = plan.gemm_for(part, scratch);
        product.partials = partials;
        product.parts[product.n_parts++] = {.weight = {part.weight},
                                            .out = part.out,
                                            .out_stride = part.out_stride,
                                            .out_is_f32 = part.out_is_f32};
    }
    return plan;
}

size_t linear_scratch(const large_m_backend &backend, const void *untyped, const op_context *context)
{
    linear_args args = *static_cast<const linear_args *>(untyped);
    size_t n_bytes = 0;
    for (int n_tokens : {args.n_tokens, MIN(args.n_tokens, MIN_EXPANDING_TOKENS - 1)}) {
        scratch_carver scratch;
        args.n_tokens = n_tokens;
        linear_plan plan = plan_linear(scratch, args, context);
        n_bytes = MAX(n_bytes, scratch.n_bytes + scratch_of(backend.linear, &plan.native, context));
    }
    return n_bytes;
}

void run_linear(const large_m_backend &backend, const void *untyped, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    linear_plan plan = plan_linear(scratch, *static_cast<const linear_args *>(untyped), context);
    for (int i = 0; i < plan.n_gemms; i++) {
        convert_activations(plan.gemms[i].x, plan.inputs[i], interleaving::PAIRS, context);
        backend.multiply(plan.gemms[i], context);
    }
    expand_weights(plan.expansions, context);
    op_context rest = with_rest_of(scratch, context);
    if (plan.native.n_parts > 0)
        backend.linear.run(&plan.native, &rest);
}

/* ---- Feed-forward blocks, dense or of experts ---- */

const char *unsupported_block(const large_m_backend &backend, const matrix &gate, const matrix &up,
                              const matrix &down, const op_context *context)
{
    if (const char *reason = unsupported_context(backend, context))
        return reason;
    if (!format_is_quantised(gate.format) || !format_is_quantised(down.format))
        return "it is for quantised weights";
    if (gate.format != up.format)
        return "gate and up must have one format";
    const char *reason = unsupported_quant_large_m(gate);
    return reason ? reason : unsupported_quant_large_m(down);
}

/* `product` has the input, converted, and says which tokens there are. */
void run_block(const large_m_backend &backend, large_m_gemm product, const expert_matrices &gate,
               const expert_matrices &up, const expert_matrices &down, const inner_rows &inner, void *out,
               const op_context *context)
{
    int width = down.arena.n_in;
    product.n_parts = 1;
    product.is_gated = true;
    product.parts[0] = {.weight = gate,
                        .up = up,
                        .out = inner.unconverted ? inner.unconverted : inner.converted.data,
                        .out_stride = inner.unconverted ? width : inner.converted.stride};
    backend.multiply(product, context);
    if (inner.unconverted)
        convert_activations(inner.converted, {inner.unconverted, width, product.n_tokens, width},
                            interleaving::PAIRS, context);

    product.x = inner.converted;
    product.is_gated = false;
    product.parts[0] = {.weight = down, .out = out, .out_stride = down.arena.n_out};
    backend.multiply(product, context);
}

const char *mlp_unsupported(const large_m_backend &backend, const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return unsupported_block(backend, args.gate, args.up, args.down, context);
}

struct mlp_buffers {
    f16_rows x;
    inner_rows inner;
    float *partials;
};

mlp_buffers take_mlp_buffers(scratch_carver &scratch, const mlp_args &args, const op_context *context)
{
    return {take_f16_rows(scratch, args.n_tokens, args.gate.n_in),
            take_inner_rows(scratch, args.n_tokens, args.gate.n_out, args.limit),
            scratch.take<float>(quant_partials_count(context))};
}

mlp_args list_expansions(expansion_list &list, scratch_carver &scratch, mlp_args args)
{
    for (matrix *weight : {&args.gate, &args.up, &args.down})
        *weight = list_expansion(list, scratch, *weight);
    return args;
}

size_t mlp_scratch(const large_m_backend &backend, const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    scratch_carver fused, expanded;
    take_mlp_buffers(fused, args, context);
    if (!expands(args.gate, args.n_tokens, context))
        return fused.n_bytes;
    expansion_list list = {};
    mlp_args native = list_expansions(list, expanded, args);
    return MAX(fused.n_bytes, expanded.n_bytes + scratch_of(backend.mlp, &native, context));
}

void run_mlp(const large_m_backend &backend, const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    if (expands(args.gate, args.n_tokens, context)) {
        expansion_list list = {};
        mlp_args native = list_expansions(list, scratch, args);
        expand_weights(list, context);
        op_context rest = with_rest_of(scratch, context);
        return backend.mlp.run(&native, &rest);
    }
    auto [x, inner, partials] = take_mlp_buffers(scratch, args, context);
    convert_activations(x, {args.x, args.gate.n_in, args.n_tokens, args.gate.n_in}, interleaving::PAIRS,
                        context);
    run_block(backend, {.x = x, .n_tokens = args.n_tokens, .limit = args.limit, .partials = partials},
              {args.gate}, {args.up}, {args.down}, inner, args.out, context);
}

const char *experts_unsupported(const large_m_backend &backend, const void *untyped,
                                const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    const char *reason = unsupported_block(backend, args.gate.arena, args.up.arena, args.down.arena, context);
    if (reason)
        return reason;
    return args.top_k > MAX_ACTIVATION_COPIES ? "it takes up to 32 experts for each token"
                                              : unsupported_grouping(args);
}

struct experts_buffers {
    expert_groups groups;
    f16_rows x;
    inner_rows inner;
};

experts_buffers take_experts_buffers(scratch_carver &scratch, const experts_args &args, int tile_tokens)
{
    size_t n_pairs = (size_t)args.n_tokens * args.top_k;
    return {carve_expert_groups(scratch, args, tile_tokens),
            take_f16_rows(scratch, n_pairs, args.gate.arena.n_in),
            take_inner_rows(scratch, n_pairs, args.gate.arena.n_out, args.limit)};
}

size_t experts_scratch(const large_m_backend &backend, const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    scratch_carver scratch;
    take_experts_buffers(scratch, args, backend.expert_tile_tokens(args, context));
    return scratch.n_bytes;
}

void run_experts(const large_m_backend &backend, const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    auto [groups, x, inner] = take_experts_buffers(scratch, args, backend.expert_tile_tokens(args, context));
    int width = args.gate.arena.n_in;
    groups.rows = nullptr;
    groups.even_step =
        16; /* Every tile dequantises the whole matrix, which a short last one would not hide. */
    group_by_expert(args, groups, context);
    convert_activations(x, {args.x, width, args.n_tokens, width, groups.places, args.top_k},
                        interleaving::PAIRS, context);
    run_block(backend,
              {.x = x,
               .n_tokens = args.n_tokens * args.top_k,
               .limit = args.limit,
               .n_experts = args.n_experts,
               .groups = groups},
              args.gate, args.up, args.down, inner, groups.results, context);
    combine_experts(args, groups, context);
}

} // namespace

const large_m_operation large_m_linear = {linear_unsupported, linear_scratch, run_linear};
const large_m_operation large_m_mlp = {mlp_unsupported, mlp_scratch, run_mlp};
const large_m_operation large_m_experts = {experts_unsupported, experts_scratch, run_experts};
