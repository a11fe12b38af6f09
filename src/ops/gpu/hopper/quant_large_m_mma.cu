/* GEMMs of quantised weights with many tokens, on GPUs without wgmma. Limit: shared memory's bandwidth, and
 * the instructions that dequantise.
 *
 * Each of eight warps dequantises 16 rows from its ring (quant_ring.cuh) into the wide operand of mma.sync,
 * and multiplies them by all of the tile's tokens. Two more warps copy those tokens' next 128 inputs into
 * shared memory meanwhile. A tile has as many tokens as the rings leave room for, from 32 to 128. */
#include "ops/gpu/hopper/quant_large_m_tiles.cuh"

extern const kernel hopper_linear_tiles, hopper_mlp_tiles;

namespace
{

constexpr int WARPS = 8, COPYING_THREADS = 2 * LANES, THREADS = WARPS * LANES + COPYING_THREADS;
constexpr int STEP_VALUES = WGMMA_STEP_VALUES, STEP_OCTETS = STEP_VALUES / OCTET;
constexpr int GROUP_TOKENS = 32, MAX_TOKENS = 4 * GROUP_TOKENS; /* A tile skips groups that have no tokens. */
constexpr int MIN_TABLE_BYTES = 8 << 10, MAX_TABLE_BYTES = 64 << 10;

/* The padding spreads eight tokens over all banks. */
using token_step = uint4[STEP_OCTETS + 1];

/* Shared memory holds two steps of the tile's tokens, the format's table, and the rings. */
DEVICE token_step *steps_of(const large_m_tiling &p, int side)
{
    return shared_memory<token_step>() + side * p.tile_tokens;
}

DEVICE int end_column(const large_m_tiling &p, const work_item &item)
{
    return min(item.end_stage * p.ring.stage_values, p.ring.n_in);
}

/* A barrier hands over each step. The side that is filled next was last read before that barrier. */
DEVICE void copy_activations(const large_m_tiling &p)
{
    const f16_rows &x = p.product.x;
    int thread = (int)threadIdx.x - WARPS * LANES, octet = thread % STEP_OCTETS, side = 0;
    work_list<1> work = {p};
    pdl_wait();
    for (int index = work.first(); index < work.end(); index += work.step()) {
        work_item item = work.at(index);
        for (int column = item.first_stage * p.ring.stage_values; column < end_column(p, item);
             column += STEP_VALUES, side ^= 1) {
            const uint16_t *from =
                x.data + (int64_t)item.tokens.first_place * x.stride + column + octet * OCTET;
            token_step *to = steps_of(p, side);
#pragma unroll 4
            for (int token = thread / STEP_OCTETS; token < item.tokens.n_places;
                 token += COPYING_THREADS / STEP_OCTETS)
                cp_async(&to[token][octet], from + token * x.stride);
            cp_async_commit();
            cp_async_wait<0>();
            __syncthreads();
        }
    }
}

struct multiplying_warp {
    using tile_sums = float[MAX_TOKENS / 8][4];

    const large_m_tiling &p;
    int warp = uniform((int)threadIdx.x / LANES);
    uint8_t *entries = reinterpret_cast<uint8_t *>(steps_of(p, 2));
    operand_table table = operand_table::at(entries, p.ring.family, p.table);
    weight_ring ring = {p.ring, entries + p.table.n_bytes + warp *p.ring.ring_bytes(), 1};
    int side = 0;

    /* Places beyond the tile's last token hold anything, which reaches only sums that are not stored. */
    DEVICE void multiply_group(tile_sums &sums, const run_operands &operands, int group) const
    {
        const token_step *tokens = steps_of(p, side) + group * GROUP_TOKENS + threadIdx.x % 8;
#pragma unroll
        for (int k = 0; k < RUN_QUADS; k += 2)
#pragma unroll
            for (int t = 0; t < GROUP_TOKENS / 8; t++) {
                uint32_t x[4];
                ldmatrix(x, &tokens[8 * t][2 * k + threadIdx.x % LANES / 8]);
                mma_f16(sums[group * GROUP_TOKENS / 8 + t], operands[k], x[0], x[1]);
                mma_f16(sums[group * GROUP_TOKENS / 8 + t], operands[k + 1], x[2], x[3]);
            }
    }

    DEVICE void multiply_step(tile_sums &sums, const staged_rows &staged, int first_run, int n_tokens)
    {
        run_operands operands;
        with_quantised_family(p.ring.family, [&]<weight_format FAMILY>() {
            dequantise_operands<FAMILY>(operands, staged, first_run, (int)threadIdx.x % 4, table);
        });
        /* Half of the warps dequantise on each side of the barrier, so that the others are using the tensor
         * cores then. */
        if (is_early())
            __syncthreads();
#pragma unroll
        for (int group = 0; group < MAX_TOKENS / GROUP_TOKENS; group++)
            if (group * GROUP_TOKENS < n_tokens)
                multiply_group(sums, operands, group);
        side ^= 1;
    }

    DEVICE bool is_early() const
    {
        return warp < WARPS / 2;
    }

    DEVICE void start_ring(const work_item &item)
    {
        seek_item(ring, p, item, warp);
#pragma unroll 1
        for (int i = 0; i < RING_STAGES; i++)
            ring.fetch(p.ring.code_bits);
    }

    DEVICE void multiply_item(tile_sums &sums, const work_item &item)
    {
#pragma unroll 1
        for (int stage = item.first_stage; stage < item.end_stage; stage++) {
            staged_rows staged = ring.wait(stage);
            int n_runs = min(p.ring.stage_values, p.ring.n_in - stage * p.ring.stage_values) / RUN_VALUES;
#pragma unroll 1
            for (int run = 0; run < n_runs; run += STEP_VALUES / RUN_VALUES) {
                if (!is_early())
                    __syncthreads();
                multiply_step(sums, staged, run, item.tokens.n_places);
            }
            ring.fetch(p.ring.code_bits);
        }
        cp_async_wait<0>();
    }

    DEVICE void store(const tile_sums &sums, const work_item &item) const
    {
        const large_m_gemm &product = p.product;
        int in_tile = (int)threadIdx.x / 4, n_pairs = p.n_row_tiles * p.tile_pairs;
        row_pair pair = row_pair::locate(p, item.row_tile, in_tile);
        if (!pair.exists(product))
            return;
        float factors[2] = {pair.factor(p, item.tokens.expert, 0), pair.factor(p, item.tokens.expert, 1)};
#pragma unroll
        for (int i = 0; i < MAX_TOKENS / 4; i++) {
            int in_tokens = i / 2 * 8 + (int)threadIdx.x % 4 * 2 + i % 2,
                token = item.tokens.first_place + in_tokens;
            if (in_tokens >= item.tokens.n_places)
                break;
            float scale = product.x.scale(token);
            float first = sums[i / 2][i % 2] * factors[0] * scale,
                  second = sums[i / 2][2 + i % 2] * factors[1] * scale;
            if (p.n_splits > 1)
                p.partials()[((int64_t)item.split * product.n_tokens + token) * n_pairs +
                             item.row_tile * p.tile_pairs + in_tile] = make_float2(first, second);
            else
                store_pair(product, pair, token, first, second);
        }
    }

    /* The next item's weights load while this one's results are stored. */
    DEVICE void run()
    {
        work_list<1> work = {p};
        if (work.first() < work.end())
            start_ring(work.at(work.first()));
        pdl_wait();
        pdl_launch_dependents();
        for (int index = work.first(); index < work.end(); index += work.step()) {
            tile_sums sums = {};
            work_item item = work.at(index);
            multiply_item(sums, item);
            if (index + work.step() < work.end())
                start_ring(work.at(index + work.step()));
            store(sums, item);
        }
    }
};

__global__ void __launch_bounds__(THREADS, 1) quant_large_m_mma(const __grid_constant__ large_m_tiling p)
{
    operand_table::fill(reinterpret_cast<uint8_t *>(steps_of(p, 2)), p.ring.family, p.table, blockDim.x);
    __syncthreads();
    /* Dense weights start to stream before the activations exist. Experts are unknown until they are grouped.
     */
    if (p.product.n_experts)
        pdl_wait();
    if (uniform((int)threadIdx.x / LANES) < WARPS)
        multiplying_warp{p}.run();
    else
        copy_activations(p);
}

/* ---- Planning ---- */

int room_beside_rings(const matrix &weight, const op_context *context)
{
    return capabilities_of(context).block_shared_bytes -
           WARPS * plan_ring(weight.format, weight.n_in).ring_bytes();
}

int max_tile_tokens(const matrix &weight, const op_context *context)
{
    int room = room_beside_rings(weight, context) -
               plan_table(format_family(weight.format), MIN_TABLE_BYTES).n_bytes;
    int n_groups = room / (2 * GROUP_TOKENS * (int)sizeof(token_step));
    INVARIANT(n_groups > 0);
    return MIN(n_groups * GROUP_TOKENS, MAX_TOKENS);
}

int expert_tile_tokens(const experts_args &args, const op_context *context)
{
    return MIN(max_tile_tokens(args.gate.arena, context), max_tile_tokens(args.down.arena, context));
}

void multiply(const large_m_gemm &product, const op_context *context)
{
    const matrix &weight = product.parts[0].weight.arena;
    int n_sms = context->device->n_sms;
    int tile_tokens = product.n_experts
                          ? product.groups.tile_places
                          : MIN(max_tile_tokens(weight, context), ROUND_UP(product.n_tokens, GROUP_TOKENS));
    large_m_tiling p = tile_large_m(product, plan_ring(weight.format, weight.n_in), WARPS, tile_tokens, 1);
    int n_tiles = p.n_row_tiles *
                  (product.n_experts ? product.groups.max_tiles : CEIL_DIV(product.n_tokens, tile_tokens));
    /* Splits change the order of a sum, so deterministic mode has none. */
    if (!product.n_experts && context->role == NO_ROLE)
        p.n_splits = MAX(MIN(n_sms / n_tiles, MIN(MAX_SPLITS, p.ring.n_stages)), 1);

    int room = room_beside_rings(weight, context) - 2 * tile_tokens * (int)sizeof(token_step);
    p.table = plan_table(p.ring.family, MIN(room, MAX_TABLE_BYTES));
    size_t shared_bytes = capabilities_of(context).block_shared_bytes - room + p.table.n_bytes;
    launch(quant_large_m_mma, {dim3(MIN(n_tiles * p.n_splits, n_sms)), THREADS, shared_bytes}, p, context);
    add_up_splits(p, context);
}

const large_m_backend backend = {require_mma_sync, multiply, expert_tile_tokens, hopper_linear_tiles,
                                 hopper_mlp_tiles};

} // namespace

extern const kernel hopper_linear_dequant_mma =
    large_m_kernel<large_m_linear, backend>(OP_LINEAR, "hopper/dequant_mma", 4);
extern const kernel hopper_mlp_dequant_mma =
    large_m_kernel<large_m_mlp, backend>(OP_MLP, "hopper/dequant_mma", 4);
extern const kernel hopper_experts_dequant_mma =
    large_m_kernel<large_m_experts, backend>(OP_EXPERTS, "hopper/dequant_mma", 4);
