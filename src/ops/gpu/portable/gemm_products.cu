#include "ops/gpu/portable/gemm_products.cuh"

namespace
{

/* `p` has the number of tokens, and for experts their groups. */
void multiply_by(gemm_launcher multiply, product p, const expert_matrices &weights, const void *x, void *out,
                 const op_context *context)
{
    set_projection(p, weights, x, out);
    multiply(p, context);
}

void run_block(gemm_launcher multiply, product p, const expert_matrices (&weights)[3], const void *x,
               bf16 *inner, void *out, const op_context *context)
{
    multiply_by(multiply, p, weights[0], x, inner, context);
    p.is_gated = true;
    multiply_by(multiply, p, weights[1], x, inner, context);
    p.is_gated = p.gathers = false;
    multiply_by(multiply, p, weights[2], inner, out, context);
}

} // namespace

void set_projection(product &p, const expert_matrices &weights, const void *x, void *out)
{
    p.n_parts = 1;
    p.parts[0].of = {weights.arena, x, out, weights.arena.n_in, weights.arena.n_out};
    p.experts = weights.table;
}

expert_scratch carve_expert_scratch(scratch_carver &scratch, const experts_args &args, int tile_tokens)
{
    return {carve_expert_groups(scratch, args, tile_tokens),
            scratch.take<bf16>((size_t)args.n_tokens * args.top_k * args.gate.arena.n_out)};
}

void run_linear_with(gemm_launcher multiply, const linear_args &args, const op_context *context)
{
    bool is_done[MAX_PROJECTIONS] = {};
    for (int first = 0; first < args.n_parts; first++) {
        product p = {.n_tokens = args.n_tokens};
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

size_t mlp_products_scratch_bytes(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return (size_t)args.n_tokens * args.gate.n_out * sizeof(bf16);
}

void run_mlp_with(gemm_launcher multiply, const mlp_args &args, const op_context *context)
{
    run_block(multiply, {.n_tokens = args.n_tokens, .limit = args.limit},
              {{args.gate}, {args.up}, {args.down}}, args.x, static_cast<bf16 *>(context->scratch), args.out,
              context);
}

size_t experts_products_scratch_bytes(const experts_args &args, int tile_tokens)
{
    scratch_carver scratch;
    carve_expert_scratch(scratch, args, tile_tokens);
    return scratch.n_bytes;
}

void run_experts_with(gemm_launcher multiply, const experts_args &args, int tile_tokens,
                      const op_context *context)
{
    scratch_carver carver = {context->scratch};
    expert_scratch scratch = carve_expert_scratch(carver, args, tile_tokens);
    group_by_expert(args, scratch.groups, context);
    run_block(multiply, {.limit = args.limit, .groups = scratch.groups, .gathers = true},
              {args.gate, args.up, args.down}, args.x, scratch.inner, scratch.groups.results, context);
    combine_experts(args, scratch.groups, context);
}
