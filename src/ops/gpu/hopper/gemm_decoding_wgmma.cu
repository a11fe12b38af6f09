/* The tiled product for weights that must be decoded. Limit: tensor cores.
 *
 * The weights are the MMA's operand in registers, so they go from memory through the decoder straight into
 * it, and up to 256 rows of x are its other side. Each of two warpgroups has 64 rows of weights, and decodes
 * while the other multiplies. A lane takes a whole run of each 128 weights, so x comes with its columns dealt
 * out to match (see gemm_input). */
#include "ops/gpu/hopper/gemm_wgmma.cuh"
#include "ops/gpu/hopper/wgmma.cuh"
#include "ops/gpu/portable/weight_run.cuh"

namespace
{

constexpr int THREADS = 3 * WARPGROUP, MULTIPLYING_WARPS = 8, N_STAGES = 6;

struct decoding_params {
    CUtensorMap x;
    gemm product; /* of one part */
    row_layout layout;
    int tile_rows;
};

struct decoding_shared {
    uint8_t stages[N_STAGES][DECODING_TILE_ROWS][SWIZZLE_BYTES];
    async_barrier filled[N_STAGES], emptied[N_STAGES];
    /* From global memory, its entries would queue behind the next weights. */
    uint32_t book[MOST_BOOK_ENTRIES];
};

/* A lane's two rows of weights are neighbours, or the same one of gate and up. */
HOST_DEVICE int tile_outputs(const gemm &product)
{
    return MULTIPLYING_WARPS * (product.is_gated ? 8 : 16);
}

template <typename Visit>
DEVICE void for_own_tiles(const decoding_params &p, Visit visit)
{
    const gemm &product = p.product;
    int n_column_tiles = CEIL_DIV(product.parts[0].weight.arena.n_out, tile_outputs(product));
    int n_row_tiles = product.n_experts ? *product.groups.n_tiles : CEIL_DIV(product.n_rows, p.tile_rows);
    for (int index = blockIdx.x; index < n_row_tiles * n_column_tiles; index += gridDim.x) {
        int first_row = index / n_column_tiles * p.tile_rows;
        visit(product.n_experts ? product.groups.tiles[index / n_column_tiles]
                                : expert_tile{0, first_row, min(product.n_rows - first_row, p.tile_rows)},
              index % n_column_tiles * tile_outputs(product));
    }
}

DEVICE void load_inputs(const decoding_params &p, decoding_shared &shared)
{
    ring_cursor at;
    for_own_tiles(p, [&](expert_tile rows, int) {
        for (int byte = 0; byte < 2 * p.product.parts[0].weight.arena.n_in; byte += SWIZZLE_BYTES) {
            shared.emptied[at.stage].await_round(at.round - 1);
            shared.filled[at.stage].arrive_expecting(p.tile_rows * SWIZZLE_BYTES);
            copy_box(shared.stages[at.stage], p.x, {byte, 0, rows.first_place}, shared.filled[at.stage]);
            at.advance(N_STAGES);
        }
    });
}

template <int N>
DEVICE void store_sums(const float (&sums)[N], const gemm &product, expert_tile rows, int output)
{
    const gemm_part &part = product.parts[0];
    int n_outputs = part.weight.arena.n_out - output,
        n_rows = n_outputs > 0 ? rows.n_places - sums_column() : 0;
    int64_t start = (rows.first_place + sums_column()) * part.out_stride + output;
    auto for_each_row = [&](auto store) {
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            if (int row = i / 2 * 8 + i % 2; row < n_rows)
                store(start + row * part.out_stride, sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + 2 + i % 2]);
    };
    auto *narrow = static_cast<bf16 *>(part.out);
    if (product.is_gated)
        for_each_row(
            [&](int64_t at, float gate, float up) { narrow[at] = to_bf16(swiglu(gate, up, product.limit)); });
    else if (part.out_is_f32)
        for_each_row([&](int64_t at, float first, float second) {
            *reinterpret_cast<float2 *>(static_cast<float *>(part.out) + at) = make_float2(first, second);
        });
    else
        for_each_row([&](int64_t at, float first, float second) {
            *reinterpret_cast<uint32_t *>(narrow + at) = pack_bf16(first, second);
        });
}

/* For up to 2 N rows. */
template <weight_format FAMILY, int N>
DEVICE void multiply_tile(const decoding_params &p, decoding_shared &shared, ring_cursor &at,
                          expert_tile rows, int first_output)
{
    const gemm_part &part = p.product.parts[0];
    bool is_gated = p.product.is_gated;
    int output = first_output + threadIdx.x / 4 * (is_gated ? 1 : 2), n_in = part.weight.arena.n_in;
    weight_row weights[2];
    weight_run<FAMILY> next[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const expert_matrices &of = h && is_gated ? part.up : part.weight;
        weights[h] = row_of(of.table ? expert_matrix(of, rows.expert) : of.arena, p.layout,
                            min(output + (is_gated ? 0 : h), of.arena.n_out - 1));
        next[h].load(weights[h], p.layout, threadIdx.x % 4, n_in);
    }
    float sums[N] = {};
#pragma unroll 1
    for (int run = 0; run * RUN_VALUES < n_in; run += 4) {
        const weight_run<FAMILY> runs[2] = {next[0], next[1]};
#pragma unroll
        for (int h = 0; h < 2; h++)
            next[h].load(weights[h], p.layout, run + 4 + threadIdx.x % 4, n_in);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t operands[4][4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint4 octet = runs[i % 2].octet(p.layout, 2 * half + i / 2, shared.book);
                uint32_t(*pair)[4] = operands + i / 2 * 2;
                pair[0][i % 2] = octet.x, pair[0][2 + i % 2] = octet.y;
                pair[1][i % 2] = octet.z, pair[1][2 + i % 2] = octet.w;
            }
            shared.filled[at.stage].await_round(at.round);
            uint64_t x = describe_operand(shared.stages[at.stage]);
            pin_operands(operands);
            begin_products(sums);
#pragma unroll
            for (int k = 0; k < 4; k++)
                product_bf16(sums, operands[k], x + 2 * k, true);
            commit_products();
            await_products<0>(sums);
            if (threadIdx.x % LANES == 0)
                shared.emptied[at.stage].arrive();
            at.advance(N_STAGES);
        }
    }
    store_sums(sums, p.product, rows, output);
}

template <weight_format FAMILY>
__global__ void __launch_bounds__(THREADS, 1) decoding_product(const __grid_constant__ decoding_params p)
{
    auto &shared = aligned_shared<decoding_shared>();
    if (threadIdx.x < N_STAGES) {
        shared.filled[threadIdx.x].init(1);
        shared.emptied[threadIdx.x].init(MULTIPLYING_WARPS);
        fence_async_reads();
    }
    for (int i = threadIdx.x; i < code_book_entries(FAMILY); i += THREADS)
        shared.book[i] = code_book(FAMILY)[i];
    __syncthreads();
    await_inputs();
    release_next();
    if (uniform((int)threadIdx.x / WARPGROUP) == 2) {
        hold_registers<40>();
        if (threadIdx.x == 2 * WARPGROUP)
            load_inputs(p, shared);
    } else {
        hold_registers<232>();
        ring_cursor at;
        for_own_tiles(p, [&](expert_tile rows, int first_output) {
            if (uniform(rows.n_places) > DECODING_TILE_ROWS / 2)
                multiply_tile<FAMILY, DECODING_TILE_ROWS / 2>(p, shared, at, rows, first_output);
            else
                multiply_tile<FAMILY, DECODING_TILE_ROWS / 4>(p, shared, at, rows, first_output);
        });
    }
}

} // namespace

void run_decoding_gemm(const gemm &product, const op_context *context)
{
    const gemm_part &part = product.parts[0];
    const matrix &weight = part.weight.arena;
    int n_columns = CEIL_DIV(weight.n_out, tile_outputs(product)), n_sms = context->device->n_cores;
    bool fills_sms = CEIL_DIV(product.n_rows, DECODING_TILE_ROWS) * n_columns > n_sms / 2;
    int tile_rows = product.n_experts ? product.groups.tile_places : DECODING_TILE_ROWS / (fills_sms ? 1 : 2);
    decoding_params p = {.product = product,
                         .layout = row_layout_of(weight.format, weight.n_in),
                         .tile_rows = MIN(tile_rows, product.n_rows)};
    cuuint64_t stride = 2 * part.x.stride;
    p.x = map_tensor(part.x.data, {2 * (cuuint64_t)weight.n_in, 1, (cuuint64_t)product.n_rows},
                     {stride, stride}, 1, p.tile_rows);
    int n_row_tiles = product.n_experts ? product.groups.max_tiles : CEIL_DIV(product.n_rows, p.tile_rows);
    with_family(weight.format, [&]<weight_format FAMILY>() {
        if constexpr (FAMILY != FORMAT_BF16 && FAMILY != FORMAT_FP8_BLOCK)
            launch(decoding_product<FAMILY>,
                   {dim3(MIN(n_row_tiles * n_columns, n_sms)), THREADS, sizeof(decoding_shared)}, p, context);
    });
}
