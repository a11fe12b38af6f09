/* `linear`, `mlp` and `experts` in any weight format, as launches of the portable GEMMs. */
#include "ops/gpu/portable/gemm_products.cuh"

namespace
{

/* Up to here, reading the weights again from L2 costs less than the larger blocks leave idle. */
constexpr int MAX_FEW_ROWS = 4 * FEW_ROWS;

void multiply(product p, const op_context *context)
{
    bool is_few = p.groups.tile_places > 0 ? p.groups.tile_places == FEW_ROWS
                                           : !is_large_m(p.n_tokens > MAX_FEW_ROWS, context);
    (is_few ? gemm_small_m : gemm_large_m)(p, context);
}

/* ---- Projections ---- */

const char *unsupported_linear(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++) {
        if (const char *reason = unsupported_weights(part->weight, context))
            return reason;
        if (part->x_stride % OCTET || part->x_group_stride % OCTET)
            return "input rows and heads must start on 16 bytes";
    }
    return nullptr;
}

void run_linear(const void *args, const op_context *context)
{
    run_linear_with(multiply, *static_cast<const linear_args *>(args), context);
}

/* ---- Feed-forward blocks ---- */

const char *unsupported_block(const matrix &gate, const matrix &up, const matrix &down,
                              const op_context *context)
{
    const matrix *all[] = {&gate, &up, &down};
    for (const matrix *weight : all)
        if (const char *reason = unsupported_weights(*weight, context))
            return reason;
    return nullptr;
}

const char *unsupported_mlp(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return unsupported_block(args.gate, args.up, args.down, context);
}

void run_mlp(const void *args, const op_context *context)
{
    run_mlp_with(multiply, *static_cast<const mlp_args *>(args), context);
}

const char *unsupported_experts(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    const char *reason = unsupported_grouping(args);
    return reason ? reason : unsupported_block(args.gate.arena, args.up.arena, args.down.arena, context);
}

size_t experts_scratch_bytes(const void *args, const op_context *)
{
    return experts_products_scratch_bytes(*static_cast<const experts_args *>(args), FEW_ROWS);
}

void run_experts(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    bool has_many = is_large_m(args.n_tokens * args.top_k > args.n_experts * FEW_ROWS, context);
    run_experts_with(multiply, args, has_many ? MANY_ROWS : FEW_ROWS, context);
}

} // namespace

extern const kernel portable_linear = {OP_LINEAR,          "portable/tiles", 0,
                                       unsupported_linear, nullptr,          run_linear};
extern const kernel portable_mlp = {OP_MLP,          "portable/tiles",           0,
                                    unsupported_mlp, mlp_products_scratch_bytes, run_mlp};
extern const kernel portable_experts = {OP_EXPERTS,          "portable/tiles",      0,
                                        unsupported_experts, experts_scratch_bytes, run_experts};
