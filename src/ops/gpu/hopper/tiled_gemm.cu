/* `linear`, `mlp` and `experts` in BF16 and FP8 for many tokens, on GPUs without wgmma. tiled_gemm.cuh has
 * the main loop, and this file gives it its tiles and stores its results.
 *
 * Each block runs the smallest shape that holds its tokens, so an expert's last few tokens do not cost a
 * whole tile. A medium batch has too few tiles to occupy the GPU, and uses narrower ones, or split-K. */
#include "ops/gpu/hopper/tiled_gemm.cuh"
#include "ops/gpu/portable/gemm_products.cuh"

#include <type_traits>

namespace
{

constexpr int MAX_SPLITS = 16, REDUCE_THREADS = 256;

struct tiled_params {
    product p;
    /* A gated GEMM has an `up`. Its results alternate between the rows of the gate, which is p's matrix, and
     * those of `up`, and its outputs are their SwiGLU. */
    expert_matrices up;
    int32_t n_splits;
    bool is_one_wave;
    float *partials; /* [split, block, token, result] */

    __host__ __device__ int results_per_output() const
    {
        return up.arena.n_out > 0 ? 2 : 1;
    }
};

/* ---- Storing ---- */

template <typename T, int N>
struct alignas(MIN(N * sizeof(T), 16)) output_vector {
    T values[N];

    static DEVICE bool can_store(const T *to, int64_t stride)
    {
        return ((uintptr_t)to | stride * sizeof(T)) % alignof(output_vector) == 0;
    }
};

template <int N>
DEVICE void store_vector(float *to, const float (&values)[N])
{
    output_vector<float, N> vector;
#pragma unroll
    for (int i = 0; i < N; i++)
        vector.values[i] = values[i];
    *reinterpret_cast<output_vector<float, N> *>(to) = vector;
}

template <int N>
DEVICE void store_vector(bf16 *to, const float (&values)[N])
{
    if constexpr (N == 1) {
        *to = to_bf16(values[0]);
    } else {
        output_vector<uint32_t, N / 2> vector;
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            vector.values[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
        *reinterpret_cast<output_vector<uint32_t, N / 2> *>(to) = vector;
    }
}

template <typename T, typename Shape, int WEIGHT_BYTES>
DEVICE void store_outputs(const tile_multiplier<Shape, WEIGHT_BYTES> &tile, tile_destination to, float limit)
{
    constexpr int N = Shape::LANE_ROWS;
    int output = tile.first_result() >> to.is_gated, n_outputs = to.n_outputs - output;
    int64_t stride = to.stride;
    T *out = static_cast<T *>(to.out) + output;
    if (n_outputs <= 0)
        return;
    if (std::is_same_v<T, bf16> && to.is_gated) {
        /* The output is scratch memory, whose rows are whole, aligned vectors. */
        tile.for_each_token(to.n_tokens, [&](int token, const float(&values)[N]) {
            float outputs[N / 2];
#pragma unroll
            for (int i = 0; i < N / 2; i++)
                outputs[i] = swiglu(values[2 * i], values[2 * i + 1], limit);
            store_vector(out + token * stride, outputs);
        });
    } else if (n_outputs >= N && output_vector<T, N>::can_store(out, stride)) {
        tile.for_each_token(to.n_tokens, [&](int token, const float(&values)[N]) {
            store_vector(out + token * stride, values);
        });
    } else {
        tile.for_each_token(to.n_tokens, [&](int token, const float(&values)[N]) {
#pragma unroll
            for (int i = 0; i < N; i++)
                if (i < n_outputs)
                    store_vector(out + token * stride + i, {values[i]});
        });
    }
}

template <int TOKENS, int ROWS>
DEVICE float *partials_of(const tiled_params &params, int split)
{
    return params.partials + (split * gridDim.x + blockIdx.x) * (TOKENS * ROWS);
}

template <int ROWS, int TOKENS>
DEVICE tile_destination find_destination(const tiled_params &params, const product_block<TOKENS> &block)
{
    if (params.n_splits > 1)
        return {.out = partials_of<TOKENS, ROWS>(params, blockIdx.y),
                .stride = ROWS,
                .n_tokens = block.n_tokens,
                .n_outputs = ROWS,
                .is_f32 = true};
    const projection &of = block.part.of;
    int output = block.index * ROWS / params.results_per_output();
    int64_t at = (int64_t)block.first_row * of.out_stride + (block.group * block.group_outputs + output);
    return {.out = static_cast<uint8_t *>(of.out) + at * (of.out_is_f32 ? sizeof(float) : sizeof(bf16)),
            .stride = of.out_stride,
            .n_tokens = block.n_tokens,
            .n_outputs = block.group_outputs - output,
            .is_f32 = of.out_is_f32,
            .is_gated = params.results_per_output() == 2};
}

/* ---- Kernels ---- */

template <typename Shape, int WEIGHT_BYTES, int TOKENS>
DEVICE void run_tile(const tiled_params &params, const product_block<TOKENS> &block, const matrix &odd_weight)
{
    using multiplier = tile_multiplier<Shape, WEIGHT_BYTES>;
    const bool is_gated = params.results_per_output() == 2;
    auto output_of = [&](int result) {
        return min((block.index * Shape::ROWS + result) >> is_gated, block.group_outputs - 1);
    };
    const int n_in = block.weight.n_in, n_blocks = CEIL_DIV(n_in, FP8_BLOCK);
    auto split_start = [&](int split) { return min(n_blocks * split / params.n_splits * FP8_BLOCK, n_in); };
    tile_range range = {
        .first_input = split_start(blockIdx.y), .is_gated = is_gated, .loads_early = params.is_one_wave};
    range.n_inputs = split_start(blockIdx.y + 1) - range.first_input;
    if constexpr (WEIGHT_BYTES == 1) {
        range.scales[0] = scales_of_row(block.weight, output_of(0));
        range.scales[1] = scales_of_row(odd_weight, output_of(Shape::ROWS - 1));
    }
    multiplier tile(
        range, [&](int token) { return block.x_of(token); },
        [&](int result) {
            int64_t row = block.group * block.group_outputs + output_of(result);
            return static_cast<const uint8_t *>(result % 2 ? odd_weight.data : block.weight.data) +
                   row * (n_in * WEIGHT_BYTES);
        });
    tile_destination &to = header_of_tile().destination;
    if (threadIdx.x == 0)
        to = find_destination<Shape::ROWS>(params, block);
    tile.multiply();
    if (to.is_f32)
        store_outputs<float>(tile, to, params.p.limit);
    else
        store_outputs<bf16>(tile, to, params.p.limit);
}

/* Shapes of tile with the same rows, for ever fewer tokens. */
template <typename Largest, typename... Smaller>
struct block_shape : Largest {
    /* Calls visit() with the smallest shape that holds so many tokens. */
    template <typename Visit>
    static DEVICE void with_tile(int n_tokens, Visit visit)
    {
        if constexpr (sizeof...(Smaller) > 0)
            if (n_tokens <= block_shape<Smaller...>::TOKENS)
                return block_shape<Smaller...>::with_tile(n_tokens, visit);
        visit(Largest{});
    }
};

template <typename Block, int WEIGHT_BYTES>
__global__ void __launch_bounds__(Block::THREADS, Block::RESIDENT)
    tiled_gemm(const __grid_constant__ tiled_params params)
{
    const product &p = params.p;
    block_position at(p);
    product_block<Block::TOKENS> block(p, at);
    if (block.n_tokens == 0)
        return;
    matrix odd_weight = block.weight;
    if (params.results_per_output() == 2)
        odd_weight =
            p.experts ? expert_matrix(params.up, p.groups.tiles[at.row_tile].expert) : params.up.arena;
    Block::with_tile(block.n_tokens, [&]<typename Shape>(Shape) {
        run_tile<Shape, WEIGHT_BYTES>(params, block, odd_weight);
    });
}

/* Adds up the splits in a fixed order. A thread takes four results of one token. */
template <int TOKENS, int ROWS>
__global__ void __launch_bounds__(REDUCE_THREADS) reduce_splits(const __grid_constant__ tiled_params params)
{
    pdl_launch_dependents();
    product_block<TOKENS> block(params.p);
    int index = (int)(blockIdx.y * REDUCE_THREADS + threadIdx.x) * 4, token = index / ROWS;
    pdl_wait();
    if (token >= block.n_tokens)
        return;
    float sums[4] = {};
#pragma unroll 4
    for (int split = 0; split < params.n_splits; split++) {
        float4 term = *reinterpret_cast<const float4 *>(partials_of<TOKENS, ROWS>(params, split) + index);
        sums[0] += term.x, sums[1] += term.y, sums[2] += term.z, sums[3] += term.w;
    }
    int result = block.index * ROWS + index % ROWS;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (params.results_per_output() == 1)
            block.store(token, result + i, sums[i]);
        else if (i % 2 == 0)
            block.store(token, (result + i) / 2, swiglu(sums[i], sums[i + 1], params.p.limit));
    }
}

/* ---- Choosing a shape ---- */

/* In the widest tiles, each FP8 weight belongs to one warp, so that it is widened only once. */
template <int WEIGHT_BYTES>
using wide_block =
    block_shape<std::conditional_t<WEIGHT_BYTES == 1, tile_shape<1, 8, 16, 2>, tile_shape<2, 4, 8, 4>>,
                tile_shape<1, 8, 12, 2>, tile_shape<1, 8, 8, 2>, tile_shape<1, 8, 4, 2>,
                tile_shape<1, 8, 2, 2>>;
using middle_block = block_shape<tile_shape<2, 4, 8, 2>, tile_shape<2, 4, 4, 2>, tile_shape<1, 8, 4, 1>,
                                 tile_shape<1, 8, 2, 1>>;
using narrow_block = block_shape<tile_shape<2, 4, 4, 1>, tile_shape<2, 4, 2, 1>>;
/* For experts with few tokens each. Two blocks share an SM, so that one reads while the other starts or ends.
 */
using streaming_block = block_shape<tile_shape<1, 8, 2, 1, 2>, tile_shape<1, 8, 1, 1, 2>>;

template <typename Block>
dim3 lay_out_tiles(tiled_params &params)
{
    return lay_out_blocks(params.p, Block::TOKENS,
                          [&](product_part &) { return Block::ROWS / params.results_per_output(); });
}

template <typename Block, int WEIGHT_BYTES>
void launch_tiles(tiled_params params, const op_context *context)
{
    dim3 grid = lay_out_tiles<Block>(params);
    params.is_one_wave = (int)grid.x <= context->device->n_sms;
    launch(tiled_gemm<Block, WEIGHT_BYTES>,
           {dim3(grid.x, params.n_splits), Block::THREADS, Block::SHARED_BYTES}, params, context);
    if (params.n_splits > 1) {
        int n_results = MIN(params.p.n_tokens, Block::TOKENS) * Block::ROWS;
        launch(reduce_splits<Block::TOKENS, Block::ROWS>,
               {dim3(grid.x, CEIL_DIV(n_results, 4 * REDUCE_THREADS)), REDUCE_THREADS}, params, context);
    }
}

struct gemm_plan {
    void (*launch)(tiled_params, const op_context *);
    int n_splits;
    double cycles;
};

/* Replaces `best` if this shape finishes sooner, by a model fitted to an H200 and an H100. Splits fill at
 * most one wave, which bounds their partial sums, and deterministic mode has none, since they change the
 * order of a sum. */
template <typename Block, int WEIGHT_BYTES>
void consider(gemm_plan &best, tiled_params params, const op_context *context)
{
    const double BLOCK_CYCLES = 4000, INPUT_CYCLES = 1, PRODUCTS_PER_CYCLE = 1600,
                 COPIED_VALUES_PER_CYCLE = 45;
    const double PARTIAL_SUM_CYCLES = 0.75;
    int n_blocks = (int)lay_out_tiles<Block>(params).x, n_sms = context->device->n_sms;
    int shortest = INT32_MAX, longest = 0, n_tokens = MIN(ROUND_UP(params.p.n_tokens, 16), Block::TOKENS);
    for (const product_part *part = params.p.parts; part < params.p.parts + params.p.n_parts; part++) {
        shortest = MIN(shortest, part->of.weight.n_in);
        longest = MAX(longest, part->of.weight.n_in);
    }
    int n_waves = CEIL_DIV(n_blocks, n_sms);
    int max_splits =
        context->role == NO_ROLE ? MIN(MIN(n_sms / n_blocks, shortest / FP8_BLOCK), MAX_SPLITS) : 1;
    double input_cycles = INPUT_CYCLES + n_tokens * Block::ROWS / PRODUCTS_PER_CYCLE +
                          (n_tokens + Block::ROWS) / COPIED_VALUES_PER_CYCLE;
    for (int n_splits = 1; n_splits <= MAX(max_splits, 1); n_splits++) {
        int n_inputs = CEIL_DIV(longest, n_splits * FP8_BLOCK) * FP8_BLOCK;
        double cycles = n_waves * (BLOCK_CYCLES + n_inputs * input_cycles);
        if (n_splits > 1)
            cycles += PARTIAL_SUM_CYCLES * n_tokens * Block::ROWS * n_blocks * n_splits / n_sms;
        if (!best.launch || cycles < best.cycles)
            best = {launch_tiles<Block, WEIGHT_BYTES>, n_splits, cycles};
    }
}

/* Experts are already grouped, in tiles of one of two sizes. */
template <int WEIGHT_BYTES>
gemm_plan plan_gemm(const tiled_params &params, const op_context *context)
{
    if (params.p.experts && params.p.groups.tile_places == streaming_block::TOKENS)
        return {.launch = launch_tiles<streaming_block, WEIGHT_BYTES>, .n_splits = 1};
    if (params.p.experts)
        return {.launch = launch_tiles<wide_block<WEIGHT_BYTES>, WEIGHT_BYTES>, .n_splits = 1};
    gemm_plan best = {};
    consider<wide_block<WEIGHT_BYTES>, WEIGHT_BYTES>(best, params, context);
    consider<middle_block, WEIGHT_BYTES>(best, params, context);
    consider<narrow_block, WEIGHT_BYTES>(best, params, context);
    return best;
}

/* The partial sums are at the start of the scratch memory. */
void multiply_gated(const product &p, const expert_matrices &up, const op_context *context)
{
    tiled_params params = {.p = p, .up = up, .partials = static_cast<float *>(context->scratch)};
    bool is_bf16 = p.parts[0].of.weight.format == FORMAT_BF16;
    gemm_plan plan = is_bf16 ? plan_gemm<2>(params, context) : plan_gemm<1>(params, context);
    params.n_splits = plan.n_splits;
    plan.launch(params, context);
}

void multiply(product p, const op_context *context)
{
    multiply_gated(p, {}, context);
}

/* ---- The operations ---- */

size_t partials_bytes(const void *, const op_context *context)
{
    return (size_t)context->device->n_sms * wide_block<1>::TOKENS * wide_block<1>::ROWS * sizeof(float);
}

const char *linear_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const linear_args *>(untyped);
    for (const projection *part = args.parts; part < args.parts + args.n_parts; part++)
        if (part->n_groups > 1 && part->weight.format != FORMAT_BF16)
            return "a matrix with heads must be in BF16";
    return unsupported_linear(args, context);
}

void run_linear(const void *args, const op_context *context)
{
    run_linear_with(multiply, *static_cast<const linear_args *>(args), context);
}

/* `p` has the number of tokens, and for experts their groups. */
void run_feed_forward(product p, const expert_matrices (&weights)[3], const void *x, bf16 *inner, void *out,
                      const op_context *context)
{
    const auto &[gate, up, down] = weights;
    set_projection(p, gate, x, inner);
    multiply_gated(p, up, context);
    p.gathers = false;
    set_projection(p, down, inner, out);
    multiply(p, context);
}

const char *mlp_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return unsupported_mlp(args.gate, args.up, args.down, context);
}

size_t mlp_scratch(const void *args, const op_context *context)
{
    return partials_bytes(args, context) + mlp_products_scratch_bytes(args, context);
}

void run_mlp(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    auto *inner =
        reinterpret_cast<bf16 *>(static_cast<uint8_t *>(context->scratch) + partials_bytes(untyped, context));
    run_feed_forward({.n_tokens = args.n_tokens, .limit = args.limit}, {{args.gate}, {args.up}, {args.down}},
                     args.x, inner, args.out, context);
}

const char *experts_unsupported(const void *args, const op_context *context)
{
    return unsupported_experts(*static_cast<const experts_args *>(args), context);
}

/* Small tiles are used while they hold twice the average expert's tokens, so that few experts are read twice.
 */
int expert_tile_tokens(const experts_args &args)
{
    static_assert(wide_block<1>::TOKENS == wide_block<2>::TOKENS);
    bool has_few = 2 * args.n_tokens * args.top_k <= streaming_block::TOKENS * args.n_experts;
    return has_few ? streaming_block::TOKENS : wide_block<1>::TOKENS;
}

size_t experts_scratch(const void *args, const op_context *)
{
    return experts_products_scratch_bytes(*static_cast<const experts_args *>(args), streaming_block::TOKENS);
}

void run_experts(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    scratch_carver carver = {context->scratch};
    expert_scratch scratch = carve_expert_scratch(carver, args, expert_tile_tokens(args));
    group_by_expert(args, scratch.groups, context);
    run_feed_forward({.limit = args.limit, .groups = scratch.groups, .gathers = true},
                     {args.gate, args.up, args.down}, args.x, scratch.inner, scratch.groups.results, context);
    combine_experts(args, scratch.groups, context);
}

} // namespace

extern const kernel hopper_linear_tiles = {OP_LINEAR,          "hopper/tiles", 5,
                                           linear_unsupported, partials_bytes, run_linear};
extern const kernel hopper_mlp_tiles = {OP_MLP, "hopper/tiles", 5, mlp_unsupported, mlp_scratch, run_mlp};
extern const kernel hopper_experts_tiles = {OP_EXPERTS,          "hopper/tiles",  5,
                                            experts_unsupported, experts_scratch, run_experts};
