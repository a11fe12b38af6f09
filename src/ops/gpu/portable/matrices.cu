/* `linear`, `mlp` and `experts` in any weight format, as launches of product.cuh. Gate and up are launches of
 * their own, so that each may have its own format. */
#include "ops/gpu/portable/product.cuh"

namespace
{

/* Up to here, reading the weights again from L2 costs less than the larger blocks leave idle. */
constexpr int MOST_FEW_ROWS = 4 * FEW_ROWS;

void multiply(const product &p, const op_context *context)
{
    bool is_few = p.groups.tile_places > 0 ? p.groups.tile_places == FEW_ROWS
                                           : !has_many_rows(p.n_rows > MOST_FEW_ROWS, context);
    (is_few ? multiply_few_rows : multiply_many_rows)(p, context);
}

/* ---- Projections ---- */

const char *unfit_linear(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++) {
        if (const char *reason = unfit_weights(part->weight, context))
            return reason;
        if (part->x_stride % OCTET || part->x_group_stride % OCTET)
            return "input rows and heads must start on 16 bytes";
    }
    return nullptr;
}

void run_linear(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    bool is_done[MAX_PROJECTIONS] = {};
    for (int first = 0; first < args.n_parts; first++) {
        product p = {.n_rows = args.n_rows};
        for (int i = first; i < args.n_parts; i++) {
            if (is_done[i] ||
                format_family(args.parts[i].weight.format) != format_family(args.parts[first].weight.format))
                continue;
            p.parts[p.n_parts++].of = args.parts[i];
            is_done[i] = true;
        }
        if (p.n_parts > 0)
            multiply(p, context);
    }
}

/* ---- Feed-forward blocks ---- */

const char *unfit_block(const matrix &gate, const matrix &up, const matrix &down, const op_context *context)
{
    const matrix *all[] = {&gate, &up, &down};
    for (const matrix *weight : all)
        if (const char *reason = unfit_weights(*weight, context))
            return reason;
    return nullptr;
}

/* `p` has the rows, and for experts their groups. */
void multiply_by(product p, const expert_matrices &weights, const void *x, void *out,
                 const op_context *context)
{
    p.n_parts = 1;
    p.parts[0].of = {weights.arena, x, out, weights.arena.n_in, weights.arena.n_out};
    p.experts = weights.table;
    multiply(p, context);
}

void run_block(product p, const expert_matrices (&weights)[3], const void *x, bf16 *inner, void *out,
               const op_context *context)
{
    multiply_by(p, weights[0], x, inner, context);
    p.is_gated = true;
    multiply_by(p, weights[1], x, inner, context);
    p.is_gated = p.gathers = false;
    multiply_by(p, weights[2], inner, out, context);
}

const char *unfit_mlp(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return unfit_block(args.gate, args.up, args.down, context);
}

size_t mlp_scratch_bytes(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return (size_t)args.n_rows * args.gate.n_out * sizeof(bf16);
}

void run_mlp(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    run_block({.n_rows = args.n_rows, .limit = args.limit}, {{args.gate}, {args.up}, {args.down}}, args.x,
              static_cast<bf16 *>(context->scratch), args.out, context);
}

struct expert_scratch {
    expert_groups groups;
    bf16 *inner; /* [place, gate.n_out] */
};

expert_scratch lay_out(const experts_args &args, scratch_carver &scratch, const op_context *context)
{
    size_t n_pairs = (size_t)args.n_rows * args.top_k;
    bool is_few = !has_many_rows(n_pairs > (size_t)args.n_experts * FEW_ROWS, context);
    return {carve_expert_groups(scratch, args, is_few ? FEW_ROWS : MANY_ROWS),
            scratch.take<bf16>(n_pairs * args.gate.arena.n_out)};
}

const char *unfit_experts(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    const char *reason = unfit_grouping(args);
    return reason ? reason : unfit_block(args.gate.arena, args.up.arena, args.down.arena, context);
}

size_t experts_scratch_bytes(const void *untyped, const op_context *context)
{
    scratch_carver scratch;
    lay_out(*static_cast<const experts_args *>(untyped), scratch, context);
    return scratch.n_bytes;
}

void run_experts(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    scratch_carver carver = {context->scratch};
    expert_scratch scratch = lay_out(args, carver, context);
    group_by_expert(args, scratch.groups, context);
    run_block({.limit = args.limit, .groups = scratch.groups, .gathers = true},
              {args.gate, args.up, args.down}, args.x, scratch.inner, scratch.groups.results, context);
    combine_experts(args, scratch.groups, context);
}

} // namespace

extern const kernel portable_linear = {OP_LINEAR, "portable/tiles", 0, unfit_linear, nullptr, run_linear};
extern const kernel portable_mlp = {OP_MLP, "portable/tiles", 0, unfit_mlp, mlp_scratch_bytes, run_mlp};
extern const kernel portable_experts = {OP_EXPERTS,    "portable/tiles",      0,
                                        unfit_experts, experts_scratch_bytes, run_experts};
