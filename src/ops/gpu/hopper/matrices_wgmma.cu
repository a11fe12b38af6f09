/* Projections, feed-forward blocks and experts for many rows, as sequences of tiled products.
 * Inputs of FP8 weights are rounded to FP8, with a scale for each row and 128 columns. */
#include "ops/gpu/hopper/gemm_wgmma.cuh"

namespace
{

bool is_fp8(const matrix &weight)
{
    return weight.format == FORMAT_FP8_BLOCK;
}

bool stages_input(const matrix &weight)
{
    return weight.format != FORMAT_BF16;
}

/* Below these, the portable kernels' smaller tiles keep more of the GPU decoding. */
constexpr int FEWEST_DECODING_ROWS = 65, FEWEST_DECODING_EXPERT_ROWS = 17;

const char *unfit_tiled(const matrix &weight, bool has_enough_rows, const op_context *context)
{
    if (!needs_decoding(weight))
        return unfit_matrix(weight, context);
    if (weight.n_in % DEALT_VALUES || weight.n_out % 2)
        return "weights that it decodes need a multiple of 128 inputs, and of 2 outputs";
    return has_many_rows(has_enough_rows, context) ? unless_hopper(context)
                                                   : "too few rows for weights that it decodes";
}

const char *unfit_tiled(const matrix &gate, const matrix &up, const matrix &down, bool has_enough_rows,
                        const op_context *context)
{
    if (gate.format != up.format || needs_decoding(gate) != needs_decoding(down))
        return "gate and up must have one format, and be decoded only if down is";
    const char *reason = unfit_tiled(gate, has_enough_rows, context);
    return reason ? reason : unfit_tiled(down, has_enough_rows, context);
}

gemm_input as_it_is(const void *x, int64_t stride)
{
    return {const_cast<void *>(x), stride, nullptr};
}

void run_linear(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    float *partials = scratch.take<float>(gemm_partials_count(args.n_rows, context));
    gemm products[2] = {{args.n_rows}, {args.n_rows}};
    const projection *latest = nullptr;
    gemm_input staged = {};
    for (int i = 0; i < args.n_parts; i++) {
        const projection &part = args.parts[i];
        bool is_staged = latest && latest->x == part.x && latest->x_stride == part.x_stride &&
                         latest->weight.n_in == part.weight.n_in &&
                         is_fp8(latest->weight) == is_fp8(part.weight);
        if (stages_input(part.weight) && !is_staged) {
            staged = carve_gemm_input(scratch, part.weight, args.n_rows);
            stage_gemm_input(staged, part.x, part.x_stride, args.n_rows, part.weight.n_in, nullptr, 1,
                             context);
            latest = &part;
        }
        gemm_part tiled = {.x = stages_input(part.weight) ? staged : as_it_is(part.x, part.x_stride),
                           .weight = {part.weight},
                           .n_groups = MAX(part.n_groups, 1),
                           .x_group_stride = part.x_group_stride,
                           .out = part.out,
                           .out_stride = part.out_stride,
                           .out_is_f32 = part.out_is_f32};
        gemm &product = products[is_fp8(part.weight)];
        if (needs_decoding(part.weight))
            run_decoding_gemm({.n_rows = args.n_rows, .n_parts = 1, .parts = {tiled}}, context);
        else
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
    scratch.take<float>(gemm_partials_count(args.n_rows, context));
    for (int i = 0; i < args.n_parts; i++)
        if (stages_input(args.parts[i].weight))
            carve_gemm_input(scratch, args.parts[i].weight, args.n_rows);
    return scratch.n_bytes;
}

const char *linear_unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++) {
        if (const char *reason = unfit_tiled(part->weight, args.n_rows >= FEWEST_DECODING_ROWS, context))
            return reason;
        if (needs_decoding(part->weight) && (part->n_groups > 1 || part->out_stride % 2))
            return "weights that it decodes need an even stride, and no heads";
    }
    return unfit_inputs(args);
}

struct mlp_buffers {
    gemm_input x, inner;
    bf16 *unstaged; /* the inner rows, when the gated product cannot give them their form itself */
};

mlp_buffers carve_mlp(scratch_carver &scratch, const matrix &gate, const matrix &down, size_t n_rows)
{
    return {carve_gemm_input(scratch, gate, n_rows), carve_gemm_input(scratch, down, n_rows),
            scratch.take<bf16>(stages_input(down) ? n_rows * down.n_in : 0)};
}

/* `product` says which rows there are; they wait in buffers.x. */
void run_gated_and_down(gemm product, const mlp_buffers &buffers, const expert_matrices &gate,
                        const expert_matrices &up, const expert_matrices &down, void *out,
                        const op_context *context)
{
    int width = down.arena.n_in;
    gemm_part &part = product.parts[0];
    product.n_parts = 1;
    product.is_gated = true;
    part = {.x = buffers.x, .weight = gate, .up = up, .n_groups = 1, .out_stride = width};
    bool decodes = needs_decoding(gate.arena);
    gemm_shape shape = decodes ? gemm_shape{} : choose_gemm_shape(product, false, context);
    /* Wide tiles round the inner rows to FP8 themselves, and not by way of BF16. */
    bool rounds_at_once = !decodes && has_many_rows(shape.half == WIDE_HALF, context);
    shape.half = rounds_at_once ? WIDE_HALF : shape.half;
    bool stages_later = stages_input(down.arena) && !rounds_at_once;
    part.out = stages_later ? buffers.unstaged : buffers.inner.data;
    part.out_scales = stages_later ? nullptr : buffers.inner.scales;
    decodes ? run_decoding_gemm(product, context) : run_gemm(product, shape, context);
    if (stages_later)
        stage_gemm_input(buffers.inner, buffers.unstaged, width, product.n_rows, width, nullptr, 1, context);

    product.is_gated = false;
    part = {.x = buffers.inner, .weight = down, .n_groups = 1, .out = out, .out_stride = down.arena.n_out};
    decodes ? run_decoding_gemm(product, context)
            : run_gemm(product, choose_gemm_shape(product, false, context), context);
}

void run_rows(const mlp_args &args, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    mlp_buffers buffers = carve_mlp(scratch, args.gate, args.down, args.n_rows);
    if (stages_input(args.gate))
        stage_gemm_input(buffers.x, args.x, args.gate.n_in, args.n_rows, args.gate.n_in, nullptr, 1, context);
    else
        buffers.x = as_it_is(args.x, args.gate.n_in);
    run_gated_and_down({.n_rows = args.n_rows, .limit = args.limit}, buffers, {args.gate}, {args.up},
                       {args.down}, args.out, context);
}

void run_mlp(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    int most_rows = context->role == ROLE_GENERATED ? GEMM_TILE_ROWS : args.n_rows;
    for (int64_t first = 0; first < args.n_rows; first += most_rows) {
        mlp_args some = args;
        some.n_rows = MIN(most_rows, args.n_rows - (int)first);
        some.x = static_cast<const bf16 *>(args.x) + first * args.gate.n_in;
        some.out = static_cast<bf16 *>(args.out) + first * args.down.n_out;
        run_rows(some, context);
    }
}

size_t mlp_scratch(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    scratch_carver scratch;
    carve_mlp(scratch, args.gate, args.down, args.n_rows);
    return scratch.n_bytes;
}

const char *mlp_unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return unfit_tiled(args.gate, args.up, args.down, args.n_rows >= FEWEST_DECODING_ROWS, context);
}

struct experts_buffers {
    expert_groups groups;
    mlp_buffers mlp;
};

/* A tile loads all its places, filled or not, so it has little more than an expert is likely to need. */
int choose_tile_places(const experts_args &args)
{
    int average = args.n_rows * args.top_k / args.n_experts;
    int ample = ROUND_UP(4 * average + 16, 16);
    if (needs_decoding(args.gate.arena))
        return MIN(ample, DECODING_TILE_ROWS);
    return ample < GEMM_TILE_ROWS ? ample : gemm_team_rows(average);
}

experts_buffers carve_experts(scratch_carver &scratch, const experts_args &args)
{
    return {carve_expert_groups(scratch, args, choose_tile_places(args)),
            carve_mlp(scratch, args.gate.arena, args.down.arena, (size_t)args.n_rows * args.top_k)};
}

void run_experts(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    auto [groups, buffers] = carve_experts(scratch, args);
    int width = args.gate.arena.n_in;
    groups.rows = nullptr;
    group_by_expert(args, groups, context);
    stage_gemm_input(buffers.x, args.x, width, args.n_rows, width, groups.places, args.top_k, context);
    gemm product = {.n_rows = args.n_rows * args.top_k,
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

const char *experts_unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    bool has_enough_rows = (int64_t)args.n_rows * args.top_k >= FEWEST_DECODING_EXPERT_ROWS * args.n_experts;
    const char *reason = unfit_grouping(args);
    return reason ? reason
                  : unfit_tiled(args.gate.arena, args.up.arena, args.down.arena, has_enough_rows, context);
}

} // namespace

extern const kernel hopper_linear_wgmma = {OP_LINEAR,    "hopper/wgmma", 10,
                                           linear_unfit, linear_scratch, run_linear};
extern const kernel hopper_mlp_wgmma = {OP_MLP, "hopper/wgmma", 10, mlp_unfit, mlp_scratch, run_mlp};
extern const kernel hopper_experts_wgmma = {OP_EXPERTS,    "hopper/wgmma",  10,
                                            experts_unfit, experts_scratch, run_experts};
