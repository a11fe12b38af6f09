/* GEMMs of quantised weights with many tokens: prefill and large batches. Limit: tensor cores, and with fewer
 * than about 64 tokens for each matrix, the instructions that dequantise.
 *
 * The weights are wgmma's operand in registers, so they go from a warp's ring (quant_ring.cuh) through the
 * dequantiser straight into it. The tokens are the operand in shared memory, which one thread fills by TMA.
 * Each tile uses the narrowest wgmma that covers its tokens, so an expert costs what its tokens need.
 *
 * There are two shapes of block. A narrow one has four warpgroups and up to 96 tokens, which gives the
 * schedulers enough warps to hide the dequantiser's latency. A wide one has two warpgroups and up to 256
 * tokens, and hides it behind its own wgmmas. Two wide blocks form a cluster that shares its activations by
 * multicast, since L2 could not supply each block alone. */
#include "ops/gpu/hopper/quant_large_m_tiles.cuh"
#include "ops/gpu/hopper/wgmma_any_n.cuh"

#include <initializer_list>

extern const kernel hopper_linear_wgmma, hopper_mlp_wgmma;

namespace
{

struct narrow_block {
    static constexpr int WARPGROUPS = 4, MAX_TOKENS = 96, CLUSTER_SIZE = 1;
    static constexpr bool OVERLAPS = false;
    static constexpr int WIDTHS[] = {16, 32, 48, 64, 80, MAX_TOKENS}; /* of its wgmmas */
    static constexpr int CONSUMER_REGISTERS = 112, PRODUCER_REGISTERS = 32;
};

struct wide_block {
    static constexpr int WARPGROUPS = 2, MAX_TOKENS = 256, CLUSTER_SIZE = 2;
    /* A warpgroup dequantises its next step while its wgmmas run. */
    static constexpr bool OVERLAPS = true;
    static constexpr int WIDTHS[] = {64, 112, 128, 160, 192, 208, 224, 240, MAX_TOKENS};
    static constexpr int CONSUMER_REGISTERS = 232, PRODUCER_REGISTERS = 40;
};

/* A panel is 64 columns of a tile's activations. A step multiplies two panels by one run of each lane. */
constexpr int PANEL_VALUES = SWIZZLE_BYTES / sizeof(bf16), STEP_VALUES = WGMMA_STEP_VALUES;
constexpr int MIN_PANELS = 4, MAX_PANELS = 8;
constexpr int BOX_TOKENS = 32, BOX_BYTES = BOX_TOKENS * SWIZZLE_BYTES;
struct large_m_params : large_m_tiling {
    CUtensorMap x;
    int n_panels, panel_bytes;
};

/* The panels, the format's table and the rings follow this in shared memory. */
struct alignas(SWIZZLE_ALIGNMENT) large_m_shared {
    /* A step waits for both of its panels at once, but frees the first as soon as it can. */
    mbarrier filled[MAX_PANELS / 2], emptied[MAX_PANELS];
    volatile uint32_t zero; /* for replace_operands() */

    DEVICE uint8_t *panel(const large_m_params &p, int index)
    {
        return reinterpret_cast<uint8_t *>(this + 1) + index * p.panel_bytes;
    }
};

/* ---- The producer ---- */

template <typename Block>
DEVICE void load_activations(const large_m_params &p, large_m_shared &shared)
{
    work_list<Block::CLUSTER_SIZE> work = {p};
    ring_cursor at;
    for (int index = work.first(); index < work.end(); index += work.step()) {
        work_item item = work.at(index);
        int n_boxes = CEIL_DIV(item.tokens.n_places, BOX_TOKENS);
        int end = min(item.end_stage * p.ring.stage_values, p.ring.n_in);
        for (int column = item.first_stage * p.ring.stage_values; column < end; column += PANEL_VALUES) {
            shared.emptied[at.stage].wait_phase(at.round - 1);
            mbarrier &filled = shared.filled[at.stage / 2];
            if (at.stage % 2 == 0)
                filled.arrive_expect_tx(2 * n_boxes * BOX_BYTES);
            for (int box = blockIdx.x % Block::CLUSTER_SIZE; box < n_boxes; box += Block::CLUSTER_SIZE) {
                uint8_t *to = shared.panel(p, at.stage) + box * BOX_BYTES;
                int3 from = {column * (int)sizeof(bf16), 0, item.tokens.first_place + box * BOX_TOKENS};
                if (Block::CLUSTER_SIZE > 1)
                    tma_load_multicast(to, p.x, from, filled);
                else
                    tma_load(to, p.x, from, filled);
            }
            at.advance(p.n_panels);
        }
    }
    /* The block must outlive the other block's last arrivals at its barriers. */
    for (int i = 0; Block::CLUSTER_SIZE > 1 && i < p.n_panels; i++, at.advance(p.n_panels))
        shared.emptied[at.stage].wait_phase(at.round - 1);
}

/* ---- The consumers ---- */

template <typename Block>
struct consumer {
    static constexpr int N_SUMS = Block::MAX_TOKENS / 2;

    const large_m_params &p;
    large_m_shared &shared;
    work_list<Block::CLUSTER_SIZE> work = {p};
    int warp = uniform((int)threadIdx.x / LANES);
    uint8_t *entries = shared.panel(p, p.n_panels);
    operand_table table = operand_table::at(entries, p.ring.family, p.table_stride);
    weight_ring ring = {p.ring, entries + p.table_bytes + warp *p.ring.ring_bytes()};
    int fetched_item = work.first(), n_fetchable = 0;

    large_m_shared &barriers =
        *reinterpret_cast<large_m_shared *>(pinned_shared(reinterpret_cast<uint8_t *>(&shared)));
    /* Lane i of each warp tells block i of the cluster when a panel is free. */
    uint32_t first_emptied = opaque(address_in_block(shared.emptied, threadIdx.x % Block::CLUSTER_SIZE));
    uint32_t releases = opaque(threadIdx.x % LANES < Block::CLUSTER_SIZE), own_run = opaque(threadIdx.x % 4);
    ring_cursor steps; /* Each has two panels. */
    uint32_t first_panel = (uint32_t)wgmma_descriptor(barriers.panel(p, 0));
    int busy_panel = -1; /* the first of the two that wgmmas are still reading */

    /* Returns how many stages the ring can now fetch in a row. */
    DEVICE int seek_ring()
    {
        if (n_fetchable == 0 && fetched_item < work.end()) {
            work_item item = work.at(fetched_item);
            fetched_item += work.step();
            n_fetchable = item.end_stage - item.first_stage;
            seek_item(ring, p, item, warp);
        } else if (n_fetchable == 0) {
            ring.seek_past_end();
            n_fetchable = INT32_MAX;
        }
        return n_fetchable;
    }

    DEVICE void finish_wgmmas(float (&sums)[N_SUMS])
    {
        bool has_panels = releases && (!Block::OVERLAPS || busy_panel >= 0);
        wgmma_wait<1>(sums);
        if (has_panels)
            arrive_in_cluster(first_emptied + busy_panel * sizeof(mbarrier));
        wgmma_wait<0>(sums);
        if (has_panels)
            arrive_in_cluster(first_emptied + (busy_panel + 1) * sizeof(mbarrier));
        busy_panel = -1;
    }

    /* This is an assignment that the assembler can neither remove nor move before wgmma_wait(). Given
     * a plain one, it dequantises straight into the registers that the running wgmmas are still reading. */
    DEVICE void replace_operands(run_operands &operands, const run_operands &next) const
    {
        uint32_t zero = barriers.zero;
#pragma unroll
        for (int i = 0; i < 4 * RUN_QUADS; i++)
            operands[i / 4][i % 4] = (operands[i / 4][i % 4] & zero) | next[i / 4][i % 4];
    }

    /* Starts a step with the narrowest wgmma, of WIDTHS[LOW] to WIDTHS[HIGH], that covers the tokens. */
    template <int LOW, int HIGH>
    DEVICE void start_wgmmas(float (&sums)[N_SUMS], run_operands &operands, uint32_t first,
                             int n_tokens) const
    {
        constexpr int MIDDLE = (LOW + HIGH) / 2, WIDTH = Block::WIDTHS[MIDDLE];
        if constexpr (LOW == HIGH) {
            uint32_t second = first + (uint32_t)p.panel_bytes / 16;
            wgmma_fence(sums);
#pragma unroll
            for (int k = 0; k < RUN_QUADS; k++) {
                wgmma_f16_any_n<WIDTH>(sums, operands[k],
                                       wgmma_descriptor_of((k < 4 ? first : second) + k % 4 * 2));
                if (k % 4 == 3)
                    wgmma_commit();
            }
        } else if (n_tokens <= WIDTH) {
            start_wgmmas<LOW, MIDDLE>(sums, operands, first, n_tokens);
        } else {
            start_wgmmas<MIDDLE + 1, HIGH>(sums, operands, first, n_tokens);
        }
    }

    /* The inner loop. It multiplies consecutive stages of one item, and refills the ring behind them. */
    template <typename Dequantise>
    DEVICE void multiply_stages(float (&sums)[N_SUMS], run_operands &operands, int first_stage, int end_stage,
                                int n_tokens, int stage_values, int code_bytes, Dequantise dequantise)
    {
#pragma unroll 1
        for (int stage = first_stage; stage < end_stage; stage++) {
            staged_rows staged = ring.wait(stage);
            int n_runs = min(stage_values, p.ring.n_in - stage * stage_values) / RUN_VALUES;
#pragma unroll 1
            for (int run = 0; run < n_runs; run += STEP_VALUES / RUN_VALUES) {
                run_operands next;
                dequantise(Block::OVERLAPS ? next : operands, staged, run + own_run);
                barriers.filled[steps.stage].wait_phase(steps.round);
                if (Block::OVERLAPS) {
                    finish_wgmmas(sums);
                    replace_operands(operands, next);
                }
                fence_operands(operands);
                start_wgmmas<0, COUNT_OF(Block::WIDTHS) - 1>(
                    sums, operands, first_panel + steps.stage * ((uint32_t)p.panel_bytes / 8), n_tokens);
                busy_panel = 2 * steps.stage;
                steps.advance((uint32_t)p.n_panels / 2);
                if (!Block::OVERLAPS)
                    finish_wgmmas(sums);
            }
            ring.fetch(code_bytes);
        }
    }

    /* The wide block's many wgmmas are compiled once, so it branches on the format at every step, while the
     * tensor cores work on the step before. The narrow block has the whole loop for each format. */
    DEVICE void multiply_item(float (&sums)[N_SUMS], const work_item &item)
    {
        int n_tokens = uniform(item.tokens.n_places);
        run_operands operands = {};
        for (int stage = item.first_stage; stage < item.end_stage;) {
            int n_stages = min(seek_ring(), item.end_stage - stage);
            if constexpr (Block::OVERLAPS)
                multiply_stages(sums, operands, stage, stage + n_stages, n_tokens, p.ring.stage_values,
                                p.ring.code_bytes, [&](run_operands &to, const staged_rows &staged, int run) {
                                    with_quantised_family(p.ring.family, [&]<weight_format FAMILY>() {
                                        dequantise_operands<FAMILY>(to, staged, run, table);
                                    });
                                });
            else
                with_quantised_family(p.ring.family, [&]<weight_format FAMILY>() {
                    multiply_stages(sums, operands, stage, stage + n_stages, n_tokens, stage_values(FAMILY),
                                    stage_code_bytes(FAMILY),
                                    [&](run_operands &to, const staged_rows &staged, int run) {
                                        dequantise_operands<FAMILY>(to, staged, run, table);
                                    });
                });
            stage += n_stages;
            n_fetchable -= n_stages;
        }
        if (Block::OVERLAPS) {
            finish_wgmmas(sums);
            fence_operands(operands);
        }
    }

    DEVICE void store(const float (&sums)[N_SUMS], const work_item &item) const
    {
        const large_m_gemm &product = p.product;
        int in_tile = threadIdx.x / 4, n_tokens = item.tokens.n_places;
        row_pair pair = row_pair::locate(p, item.row_tile, in_tile);
        if (!pair.exists(product))
            return;
        float factors[2] = {pair.factor(product, item.tokens.expert, 0),
                            pair.factor(product, item.tokens.expert, 1)};
        int64_t first_token = item.tokens.first_place + sums_column();
        const float *token_scales = product.x.scales ? product.x.scales + first_token : nullptr;
        auto for_each_token = [&]<typename T>(T *out, int stride, auto convert) {
            out += first_token * stride;
#pragma unroll
            for (int first = 0; first < Block::MAX_TOKENS; first += BOX_TOKENS) {
                if (first >= n_tokens)
                    break;
                float scales[BOX_TOKENS / 4];
#pragma unroll
                for (int i = 0; i < BOX_TOKENS / 4; i++)
                    scales[i] = token_scales ? token_scales[first + i / 2 * 8 + i % 2] : 1 / CLAMPED_FACTOR;
#pragma unroll
                for (int i = 0; i < BOX_TOKENS / 4; i++) {
                    int token = first + i / 2 * 8 + i % 2, at = token / 8 * 4 + i % 2;
                    T value =
                        convert(sums[at] * factors[0] * scales[i], sums[at + 2] * factors[1] * scales[i]);
                    if (token + sums_column() < n_tokens)
                        out[(int64_t)token * stride] = value;
                }
            }
        };

        const large_m_part &part = pair.part;
        int n_pairs = p.n_row_tiles * p.tile_pairs;
        if (p.n_splits > 1 || part.out_is_f32)
            for_each_token(p.n_splits > 1 ? p.partials() + (int64_t)item.split * product.n_tokens * n_pairs +
                                                item.row_tile * p.tile_pairs + in_tile
                                          : static_cast<float2 *>(part.out) + pair.index,
                           p.n_splits > 1 ? n_pairs : part.out_stride / 2,
                           [](float first, float second) { return make_float2(first, second); });
        else if (product.is_gated)
            for_each_token(static_cast<uint16_t *>(part.out) + pair.index, part.out_stride,
                           [&](float gate, float up) { return gated_result(product, gate, up); });
        else
            for_each_token(static_cast<uint32_t *>(part.out) + pair.index, part.out_stride / 2,
                           [](float first, float second) { return pack_bf16(first, second); });
    }

    DEVICE void run()
    {
#pragma unroll 1
        for (int i = 0; i < RING_STAGES; i++, n_fetchable--) {
            seek_ring();
            ring.fetch(p.ring.code_bytes);
        }
        pdl_wait();
        for (int index = work.first(); index < work.end(); index += work.step()) {
            float sums[N_SUMS] = {};
            work_item item = work.at(index);
            multiply_item(sums, item);
            store(sums, item);
        }
        cp_async_wait<0>();
    }
};

template <typename Block>
__global__ void __launch_bounds__((Block::WARPGROUPS + 1) * WARPGROUP, 1)
    quant_large_m(const __grid_constant__ large_m_params p)
{
    auto &shared = aligned_shared<large_m_shared>();
    if (threadIdx.x < MAX_PANELS) {
        if (threadIdx.x < MAX_PANELS / 2)
            shared.filled[threadIdx.x].init(1);
        shared.emptied[threadIdx.x].init(Block::CLUSTER_SIZE * Block::WARPGROUPS * 4);
        shared.zero = 0;
        fence_mbarrier_init();
    }
    operand_table::fill(shared.panel(p, p.n_panels), p.ring.family, p.table_stride);
    __syncthreads();
    if (Block::CLUSTER_SIZE > 1) {
        cluster_arrive();
        cluster_wait();
    }
    /* Dense weights start to stream before the activations exist. Experts are unknown until they are grouped.
     */
    if (p.product.n_experts)
        pdl_wait();
    if (uniform((int)threadIdx.x / WARPGROUP) == Block::WARPGROUPS) {
        give_up_registers<Block::PRODUCER_REGISTERS>();
        pdl_wait();
        pdl_launch_dependents();
        if (threadIdx.x == Block::WARPGROUPS * WARPGROUP)
            load_activations<Block>(p, shared);
    } else {
        take_registers<Block::CONSUMER_REGISTERS>();
        consumer<Block>{p, shared}.run();
    }
}

/* ---- Planning ---- */

struct large_m_shape {
    bool is_wide;
    int tile_tokens, n_splits;

    int n_warps() const
    {
        return 4 * (is_wide ? wide_block::WARPGROUPS : narrow_block::WARPGROUPS);
    }

    int cluster_size() const
    {
        return is_wide ? wide_block::CLUSTER_SIZE : narrow_block::CLUSTER_SIZE;
    }
};

/* The work items of all blocks, with as many tiles of tokens as there can be. */
int count_items(const large_m_gemm &product, const large_m_shape &shape)
{
    int n_token_tiles =
        product.n_experts ? product.groups.max_tiles : CEIL_DIV(product.n_tokens, shape.tile_tokens);
    return n_token_tiles *
           ROUND_UP(count_row_tiles(product, product.n_parts, shape.n_warps()), shape.cluster_size()) *
           shape.n_splits;
}

size_t count_partials(const large_m_gemm &product, const large_m_shape &shape)
{
    return (size_t)shape.n_splits * product.n_tokens *
           count_row_tiles(product, product.n_parts, shape.n_warps()) * shape.n_warps() * QUANT_TILE_ROWS;
}

/* A model of a dense GEMM's time, in cycles. */
double estimate_cycles(const large_m_gemm &product, const large_m_shape &shape, const ring_plan &ring,
                       int n_sms)
{
    const double NARROW_WEIGHTS_PER_CYCLE = 19, WIDE_WEIGHTS_PER_CYCLE = 9, MACS_PER_CYCLE = 1550;
    const double ITEM_CYCLES = 1500, REDUCE_CYCLES = 4000, PARTIAL_BYTES_PER_CYCLE = 1200;
    double n_weights = (double)shape.n_warps() * QUANT_TILE_ROWS * ring.stage_values *
                       CEIL_DIV(ring.n_stages, shape.n_splits);
    double weights_per_cycle = MIN(shape.is_wide ? WIDE_WEIGHTS_PER_CYCLE : NARROW_WEIGHTS_PER_CYCLE,
                                   MACS_PER_CYCLE / shape.tile_tokens);
    double cycles =
        CEIL_DIV(count_items(product, shape), n_sms) * (ITEM_CYCLES + n_weights / weights_per_cycle);
    double partial_bytes = (double)(count_partials(product, shape) * sizeof(float));
    return cycles + (shape.n_splits > 1 ? REDUCE_CYCLES + partial_bytes / PARTIAL_BYTES_PER_CYCLE : 0);
}

large_m_shape choose_dense_shape(const large_m_gemm &product, const ring_plan &ring,
                                 const op_context *context)
{
    /* Splits change the order of a sum, so deterministic mode has none. The tiles' sizes change nothing. */
    int max_splits = context->role == NO_ROLE ? MIN(MAX_SPLITS, ring.n_stages) : 1;
    large_m_shape best = {};
    double best_cycles = INFINITY;
    for (int capacity : {64, narrow_block::MAX_TOKENS, 128, 192, wide_block::MAX_TOKENS}) {
        int tile_tokens =
            ROUND_UP(CEIL_DIV(product.n_tokens, CEIL_DIV(product.n_tokens, capacity)), WGMMA_N_STEP);
        for (int n_splits = 1; n_splits <= max_splits; n_splits++) {
            large_m_shape shape = {capacity > narrow_block::MAX_TOKENS, tile_tokens, n_splits};
            if (n_splits > 1 && count_partials(product, shape) > quant_partials_count(context))
                break;
            double cycles = estimate_cycles(product, shape, ring, context->device->n_sms);
            if (cycles < best_cycles) {
                best = shape;
                best_cycles = cycles;
            }
        }
    }
    return best;
}

int expert_tile_tokens(const experts_args &args, const op_context *)
{
    int mean_tokens = args.n_tokens * args.top_k / args.n_experts;
    if (mean_tokens <= 40)
        return 64;
    return mean_tokens <= 96 ? narrow_block::MAX_TOKENS : wide_block::MAX_TOKENS;
}

void multiply(const large_m_gemm &product, const op_context *context)
{
    const f16_rows &x = product.x;
    const matrix &weight = product.parts[0].weight.arena;
    ring_plan ring = plan_ring(weight.format, weight.n_in);
    int expert_tokens = product.groups.tile_places;
    large_m_shape shape = product.n_experts
                              ? large_m_shape{expert_tokens > narrow_block::MAX_TOKENS, expert_tokens, 1}
                              : choose_dense_shape(product, ring, context);
    large_m_params p = {tile_large_m(product, shape.n_warps(), shape.tile_tokens, shape.n_splits)};
    p.panel_bytes = ROUND_UP(shape.tile_tokens, BOX_TOKENS) * SWIZZLE_BYTES;
    cuuint64_t stride = x.stride * sizeof(bf16);
    p.x = make_tensor_map(x.data, {weight.n_in * sizeof(bf16), 1, (cuuint64_t)product.n_tokens},
                          {stride, stride}, 1, BOX_TOKENS);

    /* The table gets what the fewest panels leave, and more panels get what the table leaves. */
    int room = MAX_SHARED_BYTES - (int)sizeof(large_m_shared) - shape.n_warps() * p.ring.ring_bytes();
    p.table_stride = operand_table::stride_within(p.ring.family, room - MIN_PANELS * p.panel_bytes);
    p.table_bytes = operand_table::count_entries(p.ring.family) * p.table_stride;
    room -= p.table_bytes;
    p.n_panels = MIN(room / p.panel_bytes / 2 * 2, MAX_PANELS);
    INVARIANT(p.n_panels >= MIN_PANELS);

    int max_blocks = context->device->n_sms / shape.cluster_size() * shape.cluster_size();
    launch(shape.is_wide ? quant_large_m<wide_block> : quant_large_m<narrow_block>,
           {.grid = dim3(MIN(count_items(product, shape), max_blocks)),
            .n_threads = (shape.n_warps() + 4) * LANES,
            .shared_bytes = (size_t)(MAX_SHARED_BYTES - room + p.n_panels * p.panel_bytes),
            .cluster_blocks = shape.cluster_size()},
           p, context);
    add_up_splits(p, context);
}

const large_m_backend backend = {require_wgmma, multiply, expert_tile_tokens, hopper_linear_wgmma,
                                 hopper_mlp_wgmma};

} // namespace

extern const kernel hopper_linear_dequant =
    large_m_kernel<large_m_linear, backend>(OP_LINEAR, "hopper/dequant_wgmma", 9);
extern const kernel hopper_mlp_dequant =
    large_m_kernel<large_m_mlp, backend>(OP_MLP, "hopper/dequant_wgmma", 9);
extern const kernel hopper_experts_dequant =
    large_m_kernel<large_m_experts, backend>(OP_EXPERTS, "hopper/dequant_wgmma", 9);
