/* `linear`, `mlp` and `experts` for BF16 and FP8 weights and many tokens, as sequences of wgmma GEMMs. The
 * inputs of FP8 weights are rounded to FP8, with a scale for each token and 128 columns. */
#include "ops/gpu/hopper/gemm_wgmma.cuh"

namespace
{

bool is_fp8(const matrix &weight)
{
    return weight.format == FORMAT_FP8_BLOCK;
}

gemm_input as_it_is(const void *x, int64_t stride)
{
    return {const_cast<void *>(x), stride, nullptr};
}

void run_linear(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    float *partials = scratch.take<float>(gemm_partials_count(args.n_tokens, context));
    gemm products[2] = {{args.n_tokens}, {args.n_tokens}};
    const projection *latest = nullptr;
    gemm_input staged = {};
    for (int i = 0; i < args.n_parts; i++) {
        const projection &part = args.parts[i];
        bool is_staged = latest && latest->x == part.x && latest->x_stride == part.x_stride &&
                         latest->weight.n_in == part.weight.n_in;
        if (is_fp8(part.weight) && !is_staged) {
            staged = carve_gemm_input(scratch, part.weight, args.n_tokens);
            stage_gemm_input(staged, part.x, part.x_stride, args.n_tokens, part.weight.n_in, nullptr, 1,
                             context);
            latest = &part;
        }
        gemm_part tiled = {.x = is_fp8(part.weight) ? staged : as_it_is(part.x, part.x_stride),
                           .weight = {part.weight},
                           .n_groups = MAX(part.n_groups, 1),
                           .x_group_stride = part.x_group_stride,
                           .out = part.out,
                           .out_stride = part.out_stride,
                           .out_is_f32 = part.out_is_f32};
        gemm &product = products[is_fp8(part.weight)];
        product.parts[product.n_parts++] = tiled;
    }
    for (const gemm &product : products)
        if (product.n_parts > 0)
            run_dense_gemm(product, partials, context);
}

size_t linear_scratch(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    scratch_carver scratch;
    scratch.take<float>(gemm_partials_count(args.n_tokens, context));
    for (int i = 0; i < args.n_parts; i++)
        if (is_fp8(args.parts[i].weight))
            carve_gemm_input(scratch, args.parts[i].weight, args.n_tokens);
    return scratch.n_bytes;
}

const char *linear_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    if (const char *reason = require_wgmma(context))
        return reason;
    /* Nothing follows the LM head that could average out an error in it. */
    if (args.n_parts == 1 && args.parts[0].out_is_f32 && is_fp8(args.parts[0].weight))
        return "it would quantise the activations of the logits to FP8";
    return unsupported_linear(args, context);
}

struct mlp_buffers {
    gemm_input x, inner;
    bf16 *unstaged; /* the inner activations, when the gated GEMM cannot round them to FP8 itself */
};

mlp_buffers carve_mlp(scratch_carver &scratch, const matrix &gate, const matrix &down, size_t n_tokens)
{
    return {carve_gemm_input(scratch, gate, n_tokens), carve_gemm_input(scratch, down, n_tokens),
            scratch.take<bf16>(is_fp8(down) ? n_tokens * down.n_in : 0)};
}

/* `product` says which tokens there are. Their activations are in buffers.x. */
void run_gated_and_down(gemm product, const mlp_buffers &buffers, const expert_matrices &gate,
                        const expert_matrices &up, const expert_matrices &down, void *out,
                        const op_context *context)
{
    int width = down.arena.n_in;
    gemm_part &part = product.parts[0];
    product.n_parts = 1;
    product.is_gated = true;
    part = {.x = buffers.x, .weight = gate, .up = up, .n_groups = 1, .out_stride = width};
    gemm_shape shape = choose_gemm_shape(product, false, context);
    /* Wide tiles round the inner activations to FP8 themselves, and not by way of BF16. */
    bool rounds_at_once = is_large_m(shape.half == WIDE_HALF, context);
    shape.half = rounds_at_once ? WIDE_HALF : shape.half;
    bool stages_later = is_fp8(down.arena) && !rounds_at_once;
    part.out = stages_later ? buffers.unstaged : buffers.inner.data;
    part.out_scales = stages_later ? nullptr : buffers.inner.scales;
    run_gemm(product, shape, context);
    if (stages_later)
        stage_gemm_input(buffers.inner, buffers.unstaged, width, product.n_tokens, width, nullptr, 1,
                         context);

    product.is_gated = false;
    part = {.x = buffers.inner, .weight = down, .n_groups = 1, .out = out, .out_stride = down.arena.n_out};
    run_gemm(product, choose_gemm_shape(product, false, context), context);
}

void run_rows(const mlp_args &args, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    mlp_buffers buffers = carve_mlp(scratch, args.gate, args.down, args.n_tokens);
    if (is_fp8(args.gate))
        stage_gemm_input(buffers.x, args.x, args.gate.n_in, args.n_tokens, args.gate.n_in, nullptr, 1,
                         context);
    else
        buffers.x = as_it_is(args.x, args.gate.n_in);
    run_gated_and_down({.n_tokens = args.n_tokens, .limit = args.limit}, buffers, {args.gate}, {args.up},
                       {args.down}, args.out, context);
}

void run_mlp(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    int rows_limit = context->role == ROLE_DECODE ? GEMM_TILE_ROWS : args.n_tokens;
    for (int64_t first = 0; first < args.n_tokens; first += rows_limit) {
        mlp_args some = args;
        some.n_tokens = MIN(rows_limit, args.n_tokens - (int)first);
        some.x = static_cast<const bf16 *>(args.x) + first * args.gate.n_in;
        some.out = static_cast<bf16 *>(args.out) + first * args.down.n_out;
        run_rows(some, context);
    }
}

size_t mlp_scratch(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    scratch_carver scratch;
    carve_mlp(scratch, args.gate, args.down, args.n_tokens);
    return scratch.n_bytes;
}

const char *mlp_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    const char *reason = require_wgmma(context);
    return reason ? reason : unsupported_mlp(args.gate, args.up, args.down, context);
}

struct experts_buffers {
    expert_groups groups;
    mlp_buffers mlp;
};

/* A tile loads activations for its whole capacity, used or not, so the capacity is little more than an expert
 * is likely to need. */
int choose_tile_places(const experts_args &args)
{
    int average = args.n_tokens * args.top_k / args.n_experts;
    int ample = ROUND_UP(4 * average + 16, 16);
    return ample < GEMM_TILE_ROWS ? ample : gemm_cluster_rows(average);
}

experts_buffers carve_experts(scratch_carver &scratch, const experts_args &args)
{
    return {carve_expert_groups(scratch, args, choose_tile_places(args)),
            carve_mlp(scratch, args.gate.arena, args.down.arena, (size_t)args.n_tokens * args.top_k)};
}

void run_experts(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    auto [groups, buffers] = carve_experts(scratch, args);
    int width = args.gate.arena.n_in;
    groups.rows = nullptr;
    group_by_expert(args, groups, context);
    stage_gemm_input(buffers.x, args.x, width, args.n_tokens, width, groups.places, args.top_k, context);
    gemm product = {.n_tokens = args.n_tokens * args.top_k,
                    .limit = args.limit,
                    .n_experts = args.n_experts,
                    .groups = groups};
    run_gated_and_down(product, buffers, args.gate, args.up, args.down, groups.results, context);
    combine_experts(args, groups, context);
}

size_t experts_scratch(const void *args, const op_context *)
{
    scratch_carver scratch;
    carve_experts(scratch, *static_cast<const experts_args *>(args));
    return scratch.n_bytes;
}

const char *experts_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    const char *reason = require_wgmma(context);
    return reason ? reason : unsupported_experts(args, context);
}

} // namespace

extern const kernel hopper_linear_wgmma = {OP_LINEAR,          "hopper/wgmma", 10,
                                           linear_unsupported, linear_scratch, run_linear};
extern const kernel hopper_mlp_wgmma = {OP_MLP, "hopper/wgmma", 10, mlp_unsupported, mlp_scratch, run_mlp};
extern const kernel hopper_experts_wgmma = {OP_EXPERTS,          "hopper/wgmma",  10,
                                            experts_unsupported, experts_scratch, run_experts};
