/* The large-M GEMM for BF16 and FP8 weights on GPUs without wgmma. Limit: tensor cores, and for narrow tiles,
 * L2.
 *
 * A block of eight warps multiplies a tile of tokens by a tile of weight rows with mma.sync, through a
 * cp.async pipeline that fits in 99 KB. The weights are the MMA's wide operand. A dot product does not depend
 * on the order of its terms, so each lane takes eight consecutive inputs of both operands in one load, and
 * neither needs ldmatrix or a swizzle.
 *
 * FP8 weights are widened to BF16 with integer instructions, which every GPU has. Neither they nor the
 * activations are rounded. Every shape of tile adds up the same terms in the same order, so the kernel is
 * batch-invariant. */
#include "ops/gpu/hopper/gemm_support.cuh"
#include "ops/gpu/portable/gemm_products.cuh"

#include <type_traits>

namespace
{

constexpr int WARPS = 8, THREADS = WARPS * LANES;
constexpr int PIPELINE_BYTES = 99 << 10, MIN_STAGES = 3, MAX_STAGES = 6;
constexpr int PANEL_INPUTS = 4 * OCTET; /* an octet for each of the four lanes that share a row */

/* A warp has TOKEN_TILES tiles of 8 tokens, and ROW_TILES tiles of 16 weight rows. */
template <int N_TOKEN_WARPS, int N_TOKEN_TILES, int N_ROW_TILES>
struct tile_shape {
    static constexpr int TOKEN_WARPS = N_TOKEN_WARPS, TOKEN_TILES = N_TOKEN_TILES, ROW_TILES = N_ROW_TILES;
    static constexpr int WARP_TOKENS = 8 * TOKEN_TILES, WARP_ROWS = 16 * ROW_TILES;
    static constexpr int TOKENS = TOKEN_WARPS * WARP_TOKENS, ROWS = WARPS / TOKEN_WARPS * WARP_ROWS;
    static constexpr int LANE_OUTPUTS = 2 * ROW_TILES;

    /* The rows in shared memory are ordered so that each lane's outputs are consecutive. */
    static DEVICE int output_of(int row)
    {
        return row / WARP_ROWS * WARP_ROWS + row % 8 * LANE_OUTPUTS + row % WARP_ROWS / 8;
    }
};

/* One operand's part of a stage. It has PANELS panels, each with PANEL_INPUTS values of every row. */
template <int N_ROWS, int VALUE_BYTES, int PANELS>
struct staged_operand {
    static constexpr int ROW_BYTES = PANEL_INPUTS * VALUE_BYTES, LANE_BYTES = OCTET * VALUE_BYTES;
    /* The padding puts the panels that one copy writes in different banks. */
    static constexpr int PANEL_BYTES = N_ROWS * ROW_BYTES + (PANELS > 1 ? MAX(128 / PANELS, ROW_BYTES) : 0);
    static constexpr int BYTES = ROUND_UP(PANELS * PANEL_BYTES, 128);
    static constexpr int ROW_THREADS = PANELS * ROW_BYTES / 16, ROWS_AT_ONCE = THREADS / ROW_THREADS;
    static constexpr int COPIES = CEIL_DIV(N_ROWS, ROWS_AT_ONCE);

    const uint8_t *sources[COPIES];
    int n_rows;

    static DEVICE int own_row(int copy)
    {
        return copy * ROWS_AT_ONCE + (int)threadIdx.x / ROW_THREADS;
    }

    static DEVICE int own_byte()
    {
        return (int)threadIdx.x % ROW_THREADS * 16;
    }

    template <typename RowStart>
    DEVICE staged_operand(int n_rows, RowStart row_start) : n_rows(n_rows)
    {
#pragma unroll
        for (int i = 0; i < COPIES; i++)
            sources[i] = reinterpret_cast<const uint8_t *>(row_start(own_row(i))) + own_byte();
    }

    /* Inputs past the end, and rows from n_rows on, become zeros. */
    DEVICE void start_copies(uint8_t *stage, int first_input, int n_in) const
    {
        uint8_t *to = stage + own_byte() / ROW_BYTES * PANEL_BYTES + own_byte() % ROW_BYTES;
        bool is_inside = first_input * VALUE_BYTES + own_byte() < n_in * VALUE_BYTES;
#pragma unroll
        for (int i = 0; i < COPIES; i++) {

            if (N_ROWS >= ROWS_AT_ONCE || own_row(i) < N_ROWS)
                cp_async_weights(to + own_row(i) * ROW_BYTES, sources[i] + first_input * VALUE_BYTES,
                                 is_inside && own_row(i) < n_rows ? 16 : 0);
        }
    }

    /* This lane's octet of row first_row + lane / 4. */
    static DEVICE const uint8_t *octet(const uint8_t *stage, int panel, int first_row)
    {
        return stage + panel * PANEL_BYTES + first_row * ROW_BYTES + threadIdx.x % LANES * LANE_BYTES;
    }
};

template <typename Shape, int WEIGHT_BYTES>
struct pipeline {
    static constexpr int PANEL_BYTES = PANEL_INPUTS * (2 * Shape::TOKENS + WEIGHT_BYTES * Shape::ROWS);
    static constexpr int FITTING_PANELS = PIPELINE_BYTES / MIN_STAGES / PANEL_BYTES;
    static constexpr int PANELS = FITTING_PANELS >= 4 ? 4 : FITTING_PANELS >= 2 ? 2 : 1;
    using inputs = staged_operand<Shape::TOKENS, 2, PANELS>;
    using weights = staged_operand<Shape::ROWS, WEIGHT_BYTES, PANELS>;
    static constexpr int STAGE_INPUTS = PANELS * PANEL_INPUTS, STAGE_BYTES = inputs::BYTES + weights::BYTES;
    static constexpr int STAGES = MIN(PIPELINE_BYTES / STAGE_BYTES, MAX_STAGES);
    static_assert(STAGES >= MIN_STAGES);
};

/* A block scale as the product of two factors. The weights are multiplied by a power of two, which is exact.
 * The sums are kept in units of the rest, which is near 1, so that changing units cannot overflow. */
struct split_scale {
    uint32_t power = 0; /* twice, in BF16, and times the 2^120 that fp8x4_to_scaled_bf16() needs */
    float rest = 1;

    DEVICE void set(float scale)
    {
        uint32_t exponent = min((__float_as_uint(scale) >> 23 & 255) + 120, 254U);
        power = scale == 0 ? 0 : exponent * 0x00800080U;
        rest = scale == 0 ? 1 : scale * __uint_as_float((2 * 127 + 120 - exponent) << 23);
    }
};

template <typename Shape, int WEIGHT_BYTES>
struct warp_tile {
    using layout = pipeline<Shape, WEIGHT_BYTES>;
    using stored_octet = std::conditional_t<WEIGHT_BYTES == 2, uint4, uint2>;
    static constexpr int LANE_OUTPUTS = Shape::LANE_OUTPUTS;

    int first_token = (int)threadIdx.x / LANES % Shape::TOKEN_WARPS * Shape::WARP_TOKENS;
    int first_row = (int)threadIdx.x / LANES / Shape::TOKEN_WARPS * Shape::WARP_ROWS;
    float sums[Shape::TOKEN_TILES][Shape::ROW_TILES][4] = {};
    split_scale scale;
    stored_octet loaded[LANE_OUTPUTS];

    DEVICE void change_scale(float next)
    {
        float earlier = scale.rest;
        scale.set(next);
        float ratio = earlier / scale.rest;
#pragma unroll
        for (int i = 0; i < Shape::TOKEN_TILES * Shape::ROW_TILES * 4; i++)
            sums[i / 4 / Shape::ROW_TILES][i / 4 % Shape::ROW_TILES][i % 4] *= ratio;
    }

    DEVICE void load_weights(const uint8_t *stage, int panel)
    {
#pragma unroll
        for (int i = 0; i < LANE_OUTPUTS; i++)
            loaded[i] = *reinterpret_cast<const stored_octet *>(
                layout::weights::octet(stage + layout::inputs::BYTES, panel, first_row + 8 * i));
    }

    DEVICE uint4 widen(uint4 values) const
    {
        return values;
    }

    DEVICE uint4 widen(uint2 codes) const
    {
        uint2 low = fp8x4_to_scaled_bf16(codes.x), high = fp8x4_to_scaled_bf16(codes.y);
        return multiply_bf16x8(make_uint4(low.x, low.y, high.x, high.y), scale.power);
    }

    /* Multiplies the weights that were loaded last. Halfway, when it has read all of the panel, it calls
     * `meanwhile`, which may load the next. */
    template <typename Meanwhile>
    DEVICE void multiply_panel(const uint8_t *stage, int panel, Meanwhile meanwhile)
    {
        uint4 weights[LANE_OUTPUTS];
#pragma unroll
        for (int i = 0; i < LANE_OUTPUTS; i++)
            weights[i] = widen(loaded[i]);
        uint4 x[Shape::TOKEN_TILES];
#pragma unroll
        for (int t = 0; t < Shape::TOKEN_TILES; t++)
            x[t] = *reinterpret_cast<const uint4 *>(layout::inputs::octet(stage, panel, first_token + 8 * t));
#pragma unroll
        for (int t = 0; t < Shape::TOKEN_TILES; t++) {
            if (t == Shape::TOKEN_TILES / 2)
                meanwhile();
#pragma unroll
            for (int i = 0; i < Shape::ROW_TILES; i++) {
                const uint4 &upper = weights[2 * i], &lower = weights[2 * i + 1];
                mma_bf16(sums[t][i], {upper.x, lower.x, upper.y, lower.y}, x[t].x, x[t].y);
                mma_bf16(sums[t][i], {upper.z, lower.z, upper.w, lower.w}, x[t].z, x[t].w);
            }
        }
    }

    struct alignas(LANE_OUTPUTS * sizeof(bf16)) output_vector {
        uint32_t pairs[Shape::ROW_TILES];
    };

    /* A gated GEMM's output is scratch memory, where whole vectors are always aligned. */
    DEVICE void store(const product_block<Shape::TOKENS> &block) const
    {
        const projection &of = block.part.of;
        int output = block.index * Shape::ROWS + first_row + (int)threadIdx.x % LANES / 4 * LANE_OUTPUTS;
        int n_outputs = block.group_outputs - output, column = block.group * block.group_outputs + output;
        bool stores_vectors = !of.out_is_f32 && n_outputs >= LANE_OUTPUTS &&
                              of.out_stride % LANE_OUTPUTS == 0 &&
                              (uintptr_t)(static_cast<bf16 *>(of.out) + column) % sizeof(output_vector) == 0;
#pragma unroll
        for (int t = 0; t < 2 * Shape::TOKEN_TILES; t++) {
            int token = first_token + t / 2 * 8 + (int)threadIdx.x % 4 * 2 + t % 2;
            if (token >= block.n_tokens)
                continue;
            int64_t at = (int64_t)(block.first_row + token) * of.out_stride + column;
            float values[LANE_OUTPUTS];
#pragma unroll
            for (int i = 0; i < LANE_OUTPUTS; i++)
                values[i] = sums[t / 2][i / 2][i % 2 * 2 + t % 2] * scale.rest;
            if (stores_vectors)
                store_vector(static_cast<bf16 *>(of.out) + at, values, block.p);
            else if (of.out_is_f32)
                store_each(static_cast<float *>(of.out) + at, values, n_outputs, [](float x) { return x; });
            else
                store_each(static_cast<bf16 *>(of.out) + at, values, n_outputs,
                           [](float x) { return to_bf16(x); });
        }
    }

    static DEVICE void store_vector(bf16 *to, float (&values)[LANE_OUTPUTS], const product &p)
    {
        output_vector vector;
        if (p.is_gated) {
            vector = *reinterpret_cast<output_vector *>(to);
#pragma unroll
            for (int i = 0; i < LANE_OUTPUTS; i++)
                values[i] = swiglu(i % 2 ? high_bf16(vector.pairs[i / 2]) : low_bf16(vector.pairs[i / 2]),
                                   values[i], p.limit);
        }
#pragma unroll
        for (int i = 0; i < Shape::ROW_TILES; i++)
            vector.pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
        *reinterpret_cast<output_vector *>(to) = vector;
    }

    template <typename T, typename Convert>
    static DEVICE void store_each(T *to, const float (&values)[LANE_OUTPUTS], int n_outputs, Convert convert)
    {
#pragma unroll
        for (int i = 0; i < LANE_OUTPUTS; i++)
            if (i < n_outputs)
                to[i] = convert(values[i]);
    }
};

template <typename Shape, int WEIGHT_BYTES>
__global__ void __launch_bounds__(THREADS, 1) tiled_gemm(const __grid_constant__ product p)
{
    using layout = pipeline<Shape, WEIGHT_BYTES>;
    product_block<Shape::TOKENS> block(p);
    if (block.n_tokens == 0)
        return;
    const int n_in = block.weight.n_in, first_output = block.index * Shape::ROWS;
    typename layout::weights weights(
        Shape::ROWS, [&](int row) { return block.weights_of(first_output + Shape::output_of(row)).data; });
    typename layout::inputs inputs(block.n_tokens, [&](int token) { return block.x_of(token); });
    warp_tile<Shape, WEIGHT_BYTES> tile;
    const float *scales =
        WEIGHT_BYTES == 1
            ? scales_of_row(block.weight, min(first_output + tile.first_row, block.group_outputs - 1))
            : nullptr;
    float next_scale = WEIGHT_BYTES == 1 ? scales[0] : 1;

    /* The first weights load while the previous kernel still runs. */
    uint8_t *stages = shared_memory<uint8_t>();
#pragma unroll 1
    for (int i = 0; i < layout::STAGES; i++)
        weights.start_copies(stages + i * layout::STAGE_BYTES + layout::inputs::BYTES,
                             i * layout::STAGE_INPUTS, n_in);
    pdl_wait();
    pdl_launch_dependents();
#pragma unroll 1
    for (int i = 0; i < layout::STAGES; i++) {
        inputs.start_copies(stages + i * layout::STAGE_BYTES, i * layout::STAGE_INPUTS, n_in);
        cp_async_commit();
    }

    /* The one barrier for each stage comes in the middle of its last panel. The next stage has then landed,
     * so its first weights load behind the remaining MMAs, and this stage is free to be filled again. */
    uint8_t *current = stages;
    cp_async_wait<layout::STAGES - 1>();
    __syncthreads();
    tile.load_weights(current, 0);
#pragma unroll 1
    for (int first = 0; first < n_in; first += layout::STAGE_INPUTS) {
        if (WEIGHT_BYTES == 1 && first % FP8_BLOCK == 0) {
            tile.change_scale(next_scale);
            next_scale = first + FP8_BLOCK < n_in ? scales[first / FP8_BLOCK + 1] : 1;
        }
        uint8_t *next = current + layout::STAGE_BYTES;
        next = next == stages + layout::STAGES * layout::STAGE_BYTES ? stages : next;
#pragma unroll
        for (int panel = 1; panel < layout::PANELS; panel++)
            tile.multiply_panel(current, panel - 1, [&] { tile.load_weights(current, panel); });
        tile.multiply_panel(current, layout::PANELS - 1, [&] {
            cp_async_wait<layout::STAGES - 2>();
            __syncthreads();
            tile.load_weights(next, 0);
            int ahead = first + layout::STAGES * layout::STAGE_INPUTS;
            inputs.start_copies(current, ahead, n_in);
            weights.start_copies(current + layout::inputs::BYTES, ahead, n_in);
            cp_async_commit();
        });

        current = next;
    }
    cp_async_wait<0>();
    tile.store(block);
}

/* ---- Choosing a shape ---- */

constexpr int WIDEST_ROWS = 256, FEWEST_TOKENS = 32, MOST_TOKENS = 128;

/* In the largest tile, each FP8 weight belongs to one warp, so that it is widened only once. */
template <int WEIGHT_BYTES, typename Visit>
void for_each_shape(Visit visit)
{
    visit(std::conditional_t<WEIGHT_BYTES == 1, tile_shape<1, 16, 2>,
                             tile_shape<2, 8, 4>>{}); /* 128 tokens by 256 rows */
    visit(tile_shape<1, 8, 2>{});                     /* 64 by 256 */
    visit(tile_shape<1, 4, 2>{});                     /* 32 by 256 */
    visit(tile_shape<2, 4, 1>{});                     /* 64 by 64 */
    visit(tile_shape<2, 2, 1>{});                     /* 32 by 64 */
}

/* A block's cycles for each input, as fitted to an H200, times the number of waves. */
template <typename Shape>
double estimate_cycles(product p, int n_sms)
{
    const double FIXED_CYCLES = 2.5, PRODUCTS_PER_CYCLE = 2000, COPIED_VALUES_PER_CYCLE = 22;
    dim3 grid = lay_out_blocks(p, Shape::TOKENS, [](product_part &) { return Shape::ROWS; });
    int n_waves = CEIL_DIV((int)grid.x, n_sms);
    return n_waves * (FIXED_CYCLES + Shape::TOKENS * Shape::ROWS / PRODUCTS_PER_CYCLE +
                      (Shape::TOKENS + Shape::ROWS) / COPIED_VALUES_PER_CYCLE);
}

template <typename Shape, int WEIGHT_BYTES>
void launch_tiles(product p, const op_context *context)
{
    using layout = pipeline<Shape, WEIGHT_BYTES>;
    dim3 grid = lay_out_blocks(p, Shape::TOKENS, [](product_part &) { return Shape::ROWS; });
    launch(tiled_gemm<Shape, WEIGHT_BYTES>, {grid, THREADS, layout::STAGES * layout::STAGE_BYTES}, p,
           context);
}

/* Experts are already grouped, in tiles of one of the widest shapes. */
template <int WEIGHT_BYTES>
gemm_launcher choose_shape(const product &p, const op_context *context)
{
    gemm_launcher best = nullptr;
    double best_cycles = 0;
    for_each_shape<WEIGHT_BYTES>([&]<typename Shape>(Shape) {
        if (p.experts && (Shape::ROWS != WIDEST_ROWS || Shape::TOKENS != p.groups.tile_places))
            return;
        double cycles = estimate_cycles<Shape>(p, context->device->n_sms);
        if (best && cycles >= best_cycles)
            return;
        best = launch_tiles<Shape, WEIGHT_BYTES>;
        best_cycles = cycles;
    });
    return best;
}

void multiply(product p, const op_context *context)
{
    bool is_bf16 = p.parts[0].of.weight.format == FORMAT_BF16;
    auto launch_shape = is_bf16 ? choose_shape<2>(p, context) : choose_shape<1>(p, context);
    launch_shape(p, context);
}

/* A tile holds the average expert's tokens and half as many again, so that few experts are read twice. */
int expert_tile_tokens(const experts_args &args)
{
    int tile_tokens = FEWEST_TOKENS;
    while (tile_tokens < MOST_TOKENS && 2 * tile_tokens * args.n_experts < 3 * args.n_tokens * args.top_k)
        tile_tokens *= 2;
    return tile_tokens;
}

/* ---- The operations ---- */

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

const char *mlp_unsupported(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mlp_args *>(untyped);
    return unsupported_mlp(args.gate, args.up, args.down, context);
}

void run_mlp(const void *args, const op_context *context)
{
    run_mlp_with(multiply, *static_cast<const mlp_args *>(args), context);
}

const char *experts_unsupported(const void *args, const op_context *context)
{
    return unsupported_experts(*static_cast<const experts_args *>(args), context);
}

size_t experts_scratch(const void *args, const op_context *)
{
    return experts_products_scratch_bytes(*static_cast<const experts_args *>(args), FEWEST_TOKENS);
}

void run_experts(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const experts_args *>(untyped);
    run_experts_with(multiply, args, expert_tile_tokens(args), context);
}

} // namespace

extern const kernel hopper_linear_tiles = {OP_LINEAR,          "hopper/tiles", 5,
                                           linear_unsupported, nullptr,        run_linear};
extern const kernel hopper_mlp_tiles = {
    OP_MLP, "hopper/tiles", 5, mlp_unsupported, mlp_products_scratch_bytes, run_mlp};
extern const kernel hopper_experts_tiles = {OP_EXPERTS,          "hopper/tiles",  5,
                                            experts_unsupported, experts_scratch, run_experts};
