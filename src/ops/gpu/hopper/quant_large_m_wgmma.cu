/* GEMMs of quantised weights with many tokens: prefill and large batches. Limit: tensor cores, and with fewer
 * than about 64 tokens for each matrix, the instructions that dequantise.
 *
 * The weights are wgmma's operand in registers, so they go from a warp's ring (quant_ring.cuh) through the
 * dequantiser straight into it. The tokens are the operand in shared memory, which one thread fills by TMA.
 * Each tile uses the narrowest wgmma that covers its tokens, so an expert costs what its tokens need.
 *
 * There are three shapes of block. A narrow one has four warpgroups and up to 64 tokens, which gives the
 * schedulers enough warps to hide the dequantiser's latency. A medium one has three and up to 144 tokens, so
 * that two can dequantise while the third has the tensor cores. A wide one has two and up to 256 tokens, and
 * each dequantises while its own wgmmas run. Two medium or wide blocks form a cluster that shares its
 * activations by multicast, since L2 could not supply each block alone. */
#include "ops/gpu/hopper/quant_large_m_tiles.cuh"
#include "ops/gpu/hopper/wgmma_any_n.cuh"

#include <initializer_list>

extern const kernel hopper_linear_wgmma, hopper_mlp_wgmma;

namespace
{

struct narrow_block {
    static constexpr int WARPGROUPS = 4, MAX_TOKENS = 64, CLUSTER_SIZE = 1;
    /* SPECIALISES compiles the whole inner loop for each format. */
    static constexpr bool OVERLAPS = false, SPECIALISES = true;
    static constexpr int WIDTHS[] = {16, 32, 48, MAX_TOKENS}; /* of its wgmmas */
    static constexpr int CONSUMER_REGISTERS = 112, PRODUCER_REGISTERS = 32;
};

struct medium_block {
    static constexpr int WARPGROUPS = 3, MAX_TOKENS = 144, CLUSTER_SIZE = 2;
    static constexpr bool OVERLAPS = false, SPECIALISES = false;
    static constexpr int WIDTHS[] = {32, 64, 80, 96, 112, 128, MAX_TOKENS};
    static constexpr int CONSUMER_REGISTERS = 160, PRODUCER_REGISTERS = 32;
};

struct wide_block {
    static constexpr int WARPGROUPS = 2, MAX_TOKENS = 256, CLUSTER_SIZE = 2;
    /* A warpgroup dequantises its next step while its wgmmas run. */
    static constexpr bool OVERLAPS = true, SPECIALISES = false;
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
    /* A step waits for both of its panels at once, and frees them together. Only a wide block, which has room
     * for few panels, frees the first as soon as it can. */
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
            if (Block::OVERLAPS || at.stage % 2 == 0)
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
        if (Block::OVERLAPS || at.stage % 2 == 0)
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
    operand_table table = operand_table::at(entries, p.ring.family, p.table);
    weight_ring ring = {p.ring, entries + p.table.n_bytes + warp *p.ring.ring_bytes(), 1};
    int fetched_item = work.first(), n_fetchable = 0;

    large_m_shared &barriers =
        *reinterpret_cast<large_m_shared *>(pinned_shared(reinterpret_cast<uint8_t *>(&shared)));
    /* Lane i of each warp tells block i of the cluster when a panel is free. */
    uint32_t first_emptied = opaque(address_in_block(shared.emptied, threadIdx.x % Block::CLUSTER_SIZE));
    uint32_t releases = opaque(threadIdx.x % LANES < Block::CLUSTER_SIZE), own_run = kept(threadIdx.x % 4);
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
        wgmma_wait<Block::OVERLAPS ? 1 : 0>(sums);
        if (has_panels)
            arrive_in_cluster(first_emptied + busy_panel * sizeof(mbarrier));
        if constexpr (Block::OVERLAPS) {
            wgmma_wait<0>(sums);
            if (has_panels)
                arrive_in_cluster(first_emptied + (busy_panel + 1) * sizeof(mbarrier));
        }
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
                if (k == RUN_QUADS - 1 || (Block::OVERLAPS && k == 3))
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
                                int n_tokens, int code_bits, Dequantise dequantise)
    {
#pragma unroll 1
        for (int stage = first_stage; stage < end_stage; stage++) {
            staged_rows staged = ring.wait(stage);
            uint32_t n_values = min(p.ring.stage_values, p.ring.n_in - stage * p.ring.stage_values), step = 0;
#pragma unroll 1
            do {
                run_operands next;
                dequantise(Block::OVERLAPS ? next : operands, staged, step * (STEP_VALUES / RUN_VALUES));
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
            } while (++step < n_values / STEP_VALUES);
            ring.fetch(code_bits);
        }
    }

    /* The larger blocks' many wgmmas are compiled once, so they branch on the format at every step, while the
     * tensor cores are busy. */
    DEVICE void multiply_item(float (&sums)[N_SUMS], const work_item &item)
    {
        int n_tokens = uniform(item.tokens.n_places);
        run_operands operands = {};
        for (int stage = item.first_stage; stage < item.end_stage;) {
            int n_stages = min(seek_ring(), item.end_stage - stage);
            if constexpr (!Block::SPECIALISES)
                multiply_stages(sums, operands, stage, stage + n_stages, n_tokens, p.ring.code_bits,
                                [&](run_operands &to, const staged_rows &staged, int run) {
                                    with_quantised_family(p.ring.family, [&]<weight_format FAMILY>() {
                                        dequantise_operands<FAMILY>(to, staged, run, own_run & 3, table);
                                    });
                                });
            else
                with_quantised_family(p.ring.family, [&]<weight_format FAMILY>() {
                    multiply_stages(sums, operands, stage, stage + n_stages, n_tokens,
                                    traits_of(FAMILY).code_bits,
                                    [&](run_operands &to, const staged_rows &staged, int run) {
                                        dequantise_operands<FAMILY>(to, staged, run, own_run & 3, table);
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
        float factors[2] = {pair.factor(p, item.tokens.expert, 0), pair.factor(p, item.tokens.expert, 1)};
        int first_token = item.tokens.first_place + sums_column();
        const float *token_scales = product.x.scales ? product.x.scales + first_token : nullptr;
        auto for_each_token = [&]<typename T>(T *out, int stride, auto convert) {
            out += (int64_t)first_token * stride;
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
            ring.fetch(p.ring.code_bits);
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
    operand_table::fill(shared.panel(p, p.n_panels), p.ring.family, p.table, blockDim.x);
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

/* What planning knows about a shape of block. */
struct block_kind {
    void (*function)(large_m_params);
    int n_warps, max_tokens, cluster_size;
    double weight_cycles; /* to dequantise one weight, as fitted to an H200 */
};

template <typename Block>
constexpr block_kind kind_of(double weight_cycles)
{
    return {quant_large_m<Block>, 4 * Block::WARPGROUPS, Block::MAX_TOKENS, Block::CLUSTER_SIZE,
            weight_cycles};
}

const block_kind KINDS[] = {kind_of<narrow_block>(0.046), kind_of<medium_block>(0.066),
                            kind_of<wide_block>(0.088)};

struct large_m_shape {
    const block_kind *kind;
    int tile_tokens, n_splits;

    int panel_bytes() const
    {
        return ROUND_UP(tile_tokens, BOX_TOKENS) * SWIZZLE_BYTES;
    }

    /* The shared memory for the rings, the table and any further panels. */
    int room() const
    {
        return MAX_SHARED_BYTES - (int)sizeof(large_m_shared) - MIN_PANELS * panel_bytes();
    }

    ring_plan ring_for(const matrix &weight) const
    {
        int table_bytes = plan_table(format_family(weight.format), MAX_SHARED_BYTES).n_bytes;
        return plan_ring(weight.format, weight.n_in, (room() - table_bytes) / kind->n_warps);
    }
};

/* The work items of all blocks, with as many tiles of tokens as there can be. */
int count_items(const large_m_gemm &product, const large_m_shape &shape)
{
    int n_token_tiles =
        product.n_experts ? product.groups.max_tiles : CEIL_DIV(product.n_tokens, shape.tile_tokens);
    return n_token_tiles *
           ROUND_UP(count_row_tiles(product, product.n_parts, shape.kind->n_warps),
                    shape.kind->cluster_size) *
           shape.n_splits;
}

size_t count_partials(const large_m_gemm &product, const large_m_shape &shape)
{
    return (size_t)shape.n_splits * product.n_tokens *
           count_row_tiles(product, product.n_parts, shape.kind->n_warps) * shape.kind->n_warps *
           QUANT_TILE_ROWS;
}

/* A model of a dense GEMM's time, in cycles. */
double estimate_cycles(const large_m_gemm &product, const large_m_shape &shape, const ring_plan &ring,
                       int n_sms)
{
    /* Even where dequantising is the limit, the wgmmas take some of its time. */
    const double MACS_PER_CYCLE = 1550, OVERLAPPED_MACS_PER_CYCLE = 4000;
    const double ITEM_CYCLES = 1500, REDUCE_CYCLES = 4000, PARTIAL_BYTES_PER_CYCLE = 1200;
    double n_weights = (double)shape.kind->n_warps * QUANT_TILE_ROWS * ring.stage_values *
                       CEIL_DIV(ring.n_stages, shape.n_splits);
    double weight_cycles = MAX(shape.kind->weight_cycles + shape.tile_tokens / OVERLAPPED_MACS_PER_CYCLE,
                               shape.tile_tokens / MACS_PER_CYCLE);
    double cycles = CEIL_DIV(count_items(product, shape), n_sms) * (ITEM_CYCLES + n_weights * weight_cycles);
    double partial_bytes = (double)(count_partials(product, shape) * sizeof(float));
    return cycles + (shape.n_splits > 1 ? REDUCE_CYCLES + partial_bytes / PARTIAL_BYTES_PER_CYCLE : 0);
}

large_m_shape choose_dense_shape(const large_m_gemm &product, const op_context *context)
{
    /* Splits change the order of a sum, so deterministic mode has none. The tiles' sizes change nothing. */
    int max_splits = context->role == NO_ROLE ? MAX_SPLITS : 1;
    large_m_shape best = {};
    double best_cycles = INFINITY;
    for (const block_kind &kind : KINDS) {
        int fewest_tiles = CEIL_DIV(product.n_tokens, kind.max_tokens);
        for (int n_tiles : {fewest_tiles, fewest_tiles + 1}) {
            large_m_shape shape = {&kind, ROUND_UP(CEIL_DIV(product.n_tokens, n_tiles), WGMMA_N_STEP)};
            ring_plan ring = shape.ring_for(product.parts[0].weight.arena);
            for (shape.n_splits = 1; shape.n_splits <= MIN(max_splits, ring.n_stages); shape.n_splits++) {
                if (shape.n_splits > 1 && count_partials(product, shape) > quant_partials_count(context))
                    break;
                double cycles = estimate_cycles(product, shape, ring, context->device->n_sms);
                if (cycles < best_cycles) {
                    best = shape;
                    best_cycles = cycles;
                }
            }
        }
    }
    return best;
}

int expert_tile_tokens(const experts_args &args, const op_context *)
{
    int mean_tokens = args.n_tokens * args.top_k / args.n_experts;
    if (mean_tokens <= 58)
        return narrow_block::MAX_TOKENS;
    return mean_tokens <= 132 ? medium_block::MAX_TOKENS : wide_block::MAX_TOKENS;
}

large_m_shape expert_shape(int tile_tokens)
{
    const block_kind *kind = KINDS;
    while (kind->max_tokens < tile_tokens)
        kind++;
    return {kind, tile_tokens, 1};
}

void multiply(const large_m_gemm &product, const op_context *context)
{
    const f16_rows &x = product.x;
    const matrix &weight = product.parts[0].weight.arena;
    large_m_shape shape =
        product.n_experts ? expert_shape(product.groups.tile_places) : choose_dense_shape(product, context);
    const block_kind &kind = *shape.kind;
    large_m_params p = {
        tile_large_m(product, shape.ring_for(weight), kind.n_warps, shape.tile_tokens, shape.n_splits)};
    p.panel_bytes = shape.panel_bytes();
    cuuint64_t stride = x.stride * sizeof(bf16);
    p.x = make_tensor_map(x.data, {weight.n_in * sizeof(bf16), 1, (cuuint64_t)product.n_tokens},
                          {stride, stride}, 1, BOX_TOKENS);

    /* The table gets what the fewest panels leave, and more panels get what the table leaves. */
    int room = shape.room() - kind.n_warps * p.ring.ring_bytes();
    p.table = plan_table(p.ring.family, room);
    room -= p.table.n_bytes;
    INVARIANT(room >= 0);
    int n_further = MIN(room / p.panel_bytes / 2 * 2, MAX_PANELS - MIN_PANELS);
    p.n_panels = MIN_PANELS + n_further;

    int max_blocks = context->device->n_sms / kind.cluster_size * kind.cluster_size;
    launch(kind.function,
           {.grid = dim3(MIN(count_items(product, shape), max_blocks)),
            .n_threads = (kind.n_warps + 4) * LANES,
            .shared_bytes = (size_t)(MAX_SHARED_BYTES - room + n_further * p.panel_bytes),
            .cluster_blocks = kind.cluster_size},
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
