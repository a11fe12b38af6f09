/* GEMMs of quantised weights in which each matrix meets at most 8 tokens: decode and verify steps, and the
 * experts that quant_rows.cu cannot take. Limit: memory bandwidth, and below 5 bits the instructions that
 * dequantise.
 *
 * The weights are the wide side of mma.sync, and the tokens its narrow side. A block takes a range of 16-row
 * tiles. It lays their stages end to end and cuts that list evenly among its warps, so that no shape leaves
 * warps idle. A warp streams its stages through a ring of its own (quant_ring.cuh), which starts to fill
 * before the activations exist. Where a cut falls inside a tile, the warp that began the tile adds the
 * others' partial sums in a fixed order, after the block's one barrier. */
#include "ops/gpu/hopper/quant_small_m.cuh"

namespace
{

constexpr int MAX_WARPS = 16, SCHEDULERS = 4;
constexpr int MIN_TABLE_BYTES = 16 << 10, MAX_TABLE_BYTES = 96 << 10, SPARE_RING_BYTES = 160 << 10;

using tile_sums = float[4];

/* Sixteen rows of one matrix, and the tokens that meet them. Token i is column i of the MMA. */
struct small_m_tile {
    expert_tile tokens;
    int index; /* within the matrix */
};

struct small_m_block {
    const small_m_gemm &p;
    const small_m_part &part;
    const matrix &weight = part.of.weight;
    bool is_quantised = format_is_quantised(weight.format);

    DEVICE int count_tiles() const
    {
        return part.n_tiles * (part.experts ? *p.groups.n_tiles : 1);
    }

    DEVICE small_m_tile tile_at(int index) const
    {
        if (!part.experts)
            return {{.expert = 0, .first_place = 0, .n_places = p.n_tokens}, index};
        return {p.groups.tiles[(uint32_t)index / part.n_tiles], (int)((uint32_t)index % part.n_tiles)};
    }

    /* A gated tile is eight rows of the gate, and then the same eight of the up projection. */
    DEVICE expert_pointers matrix_of(const small_m_tile &tile, int half) const
    {
        bool is_up = p.is_gated && half;
        if (part.experts)
            return (is_up ? p.up.table : part.experts)[tile.tokens.expert];
        return is_up ? expert_pointers{p.up.arena.data, p.up.arena.scales}
                     : expert_pointers{weight.data, weight.scales};
    }

    DEVICE void seek(weight_ring &ring, const small_m_tile &tile, int stage) const
    {
        const void *first = matrix_of(tile, 0).data, *second = matrix_of(tile, 1).data;
        ring.seek(stage, [&](int half, int i) {
            int row = (p.is_gated ? tile.index : 2 * tile.index + half) * 8 + i;
            return static_cast<const uint8_t *>(half ? second : first) +
                   (int64_t)min(row, weight.n_out - 1) * p.ring.layout.row_bytes;
        });
    }

    DEVICE int input_row(const small_m_tile &tile, int column) const
    {
        int place = tile.tokens.first_place + column;
        return part.experts && p.is_gated ? p.groups.rows[place] : place;
    }

    DEVICE void store_value(int64_t row, int output, float value) const
    {
        if (output >= weight.n_out)
            return;
        if (part.of.out_is_f32)
            static_cast<float *>(part.of.out)[row * part.of.out_stride + output] = value;
        else
            static_cast<bf16 *>(part.of.out)[row * part.of.out_stride + output] = to_bf16(value);
    }

    DEVICE void store(const small_m_tile &tile, const tile_sums &sums) const
    {
        int in_half = threadIdx.x % LANES / 4;
        float factors[2] = {p.inverse_gain, p.inverse_gain};
#pragma unroll
        for (int half = 0; half < 2 && weight.format == FORMAT_NVFP4; half++)
            factors[half] *= *matrix_of(tile, half).scales;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int column = threadIdx.x % 4 * 2 + i;
            int64_t row = tile.tokens.first_place + column;
            if (column >= tile.tokens.n_places)
                continue;
            float halves[2] = {sums[i], sums[2 + i]};
            if (is_quantised) {
                float scale = part.converted.scale(input_row(tile, column));
                halves[0] = halves[0] * factors[0] * scale;
                halves[1] = halves[1] * factors[1] * scale;
            }
            if (!p.is_gated) {
                store_value(row, tile.index * QUANT_TILE_ROWS + in_half, halves[0]);
                store_value(row, tile.index * QUANT_TILE_ROWS + in_half + 8, halves[1]);
            } else if (is_clamped_for_f16(p.limit)) {
                static_cast<uint16_t *>(
                    part.of.out)[row * part.of.out_stride + interleaved_octet(tile.index) * OCTET + in_half] =
                    clamped_to_f16(swiglu(halves[0], halves[1], p.limit));
            } else {
                store_value(row, tile.index * 8 + in_half, swiglu(halves[0], halves[1], p.limit));
            }
        }
    }
};

/* A lane's activations, for the MMA's column lane / 4. Without a token there, nothing is loaded and they stay
 * zero. */
struct lane_activations {
    const uint16_t *row;
    int end_column; /* Spans that start before it have this lane's first run. */
    uint4 runs[2][RUN_OCTETS] = {};

    /* Beyond the row's end they keep earlier values, which meet weights of zero. */
    DEVICE void load_span(int first_column)
    {
#pragma unroll
        for (int i = 0; i < 2 * RUN_OCTETS; i++)
            if (first_column + i / RUN_OCTETS * RUN_VALUES < end_column)
                runs[i / RUN_OCTETS][i % RUN_OCTETS] =
                    *reinterpret_cast<const uint4 *>(row + first_column + i * 4 * OCTET);
    }
};

/* The inner loop. It multiplies consecutive stages of one tile, and refills the ring behind them. */
template <weight_format FAMILY>
DEVICE void multiply_stages(tile_sums &sums, weight_ring &ring, const operand_table &table,
                            lane_activations &x, int own_run, int first_stage, int end_stage)
{
#pragma unroll 1
    for (int stage = first_stage; stage < end_stage; stage++) {
        staged_rows staged = ring.wait(stage);
        int column = stage * ring.plan.stage_values;
        int end_column = min(column + ring.plan.stage_values, ring.plan.n_in);
#pragma unroll
        for (int done = 0; done < (traits_of(FAMILY).code_bits < 8 ? 2 : 1) * SPAN_VALUES;
             done += SPAN_VALUES) {
            if (done > 0 && column + done >= end_column)
                break;
            x.load_span(column + done);
#pragma unroll
            for (int turn = 0; turn < 2; turn++) {
                run_operands operands;
                dequantise_operands<FAMILY>(operands, staged, done / RUN_VALUES, (own_run & 6) | turn, table);
#pragma unroll
                for (int i = 0; i < RUN_OCTETS; i++) {
                    mma_f16(sums, operands[2 * i], x.runs[turn][i].x, x.runs[turn][i].y);
                    mma_f16(sums, operands[2 * i + 1], x.runs[turn][i].z, x.runs[turn][i].w);
                }
            }
        }
        ring.fetch(traits_of(FAMILY).code_bits);
    }
}

/* A quantised checkpoint leaves some small matrices in BF16, F16 or F32. They are read straight from global
 * memory, which spares them a launch of their own. */
template <weight_format FORMAT>
DEVICE void multiply_plain(tile_sums &sums, const matrix &weight, int tile, const bf16 *x, int first_column,
                           int end_column)
{
    constexpr int VALUE_BYTES = FORMAT == FORMAT_F32 ? 4 : 2, STEPS = SPAN_VALUES / RUN_VALUES / VALUE_BYTES;
#pragma unroll 1
    for (int start = first_column; start < min(end_column, weight.n_in); start += STEPS * RUN_VALUES) {
        uint4 rows[STEPS][2];
#pragma unroll
        for (int i = 0; i < 2 * STEPS; i++) {
            int row =
                min(tile * QUANT_TILE_ROWS + i % 2 * 8 + (int)threadIdx.x % LANES / 4, weight.n_out - 1);
            int column = min(start + i / 2 * RUN_VALUES, weight.n_in - RUN_VALUES) + threadIdx.x % 4 * OCTET;
            rows[i / 2][i % 2] = load_octet_as_bf16<FORMAT>(weight.data, (int64_t)row * weight.n_in + column);
        }
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            const uint4 &low = rows[i][0], &high = rows[i][1];
            int column = start + i * RUN_VALUES;
            uint4 inputs = load_16_bytes_if(x && column < weight.n_in, x + column);
            mma_bf16(sums, {low.x, high.x, low.y, high.y}, inputs.x, inputs.y);
            mma_bf16(sums, {low.z, high.z, low.w, high.w}, inputs.z, inputs.w);
        }
    }
}

/* Consecutive stages of one tile. */
struct tile_piece {
    int tile, first_stage, end_stage;
};

/* One warp's share of a block's stages. Shared memory holds the format's table, and then the rings. */
struct small_m_warp {
    small_m_block &block;
    const ring_plan &plan = block.p.ring;
    int warp = uniform((int)threadIdx.x / LANES);
    operand_table table = operand_table::at(shared_memory<uint8_t>(), plan.family, block.p.table);
    weight_ring ring = {plan, slots_of(warp), 2};
    int own_run = (int)kept(threadIdx.x % 4 * 2);

    int first_tile = 0, block_tiles = 0; /* Stages are numbered from the block's first. */
    int n_pieces = 0, n_pieces_fetched = 0, n_fetchable = 0;

    DEVICE uint8_t *slots_of(int other_warp) const
    {
        return shared_memory<uint8_t>() + block.p.table.n_bytes + other_warp * plan.ring_bytes();
    }

    DEVICE int first_stage_of(int other_warp) const
    {
        return (int)((uint64_t)(uint32_t)(other_warp * block_tiles * plan.n_stages) * block.p.warp_share >>
                     32);
    }

    DEVICE void take_share(uint32_t index, uint32_t n_blocks)
    {
        uint32_t n_tiles = block.count_tiles(), share = n_tiles / n_blocks, n_larger = n_tiles % n_blocks;
        first_tile = (int)(index * share + min(index, n_larger));
        block_tiles = (int)(share + (index < n_larger));
        int start = first_stage_of(warp), length = first_stage_of(warp + 1) - start;
        n_pieces = length > 0 ? CEIL_DIV(start % plan.n_stages + length, plan.n_stages) : 0;
    }

    DEVICE tile_piece piece_at(int index) const
    {
        int start = first_stage_of(warp), tile = (int)((uint32_t)start / plan.n_stages) + index;
        int tile_start = tile * plan.n_stages;
        return {first_tile + tile, max(start - tile_start, 0),
                min(first_stage_of(warp + 1) - tile_start, plan.n_stages)};
    }

    /* Returns how many stages the ring can now fetch in a row. */
    DEVICE int seek_ring()
    {
        if (n_fetchable == 0 && n_pieces_fetched < n_pieces && block.is_quantised) {
            tile_piece piece = piece_at(n_pieces_fetched++);
            block.seek(ring, block.tile_at(piece.tile), piece.first_stage);
            n_fetchable = piece.end_stage - piece.first_stage;
        } else if (n_fetchable == 0) {
            ring.seek_past_end();
            n_fetchable = INT32_MAX;
        }
        return n_fetchable;
    }

    DEVICE void start_ring()
    {
#pragma unroll 1
        for (int i = 0; i < RING_STAGES; i++, n_fetchable--) {
            seek_ring();
            ring.fetch(plan.code_bits);
        }
    }

    DEVICE void multiply_plain_tile(tile_sums &sums, const small_m_tile &tile, int stage, int end_stage) const
    {
        const projection &of = block.part.of;
        int token = threadIdx.x % LANES / 4, first = stage * plan.stage_values,
            end = end_stage * plan.stage_values;
        const bf16 *row =
            token < tile.tokens.n_places
                ? static_cast<const bf16 *>(of.x) + (int64_t)token * of.x_stride + threadIdx.x % 4 * OCTET
                : nullptr;
        if (of.weight.format == FORMAT_BF16)
            multiply_plain<FORMAT_BF16>(sums, of.weight, tile.index, row, first, end);
        else if (of.weight.format == FORMAT_F16)
            multiply_plain<FORMAT_F16>(sums, of.weight, tile.index, row, first, end);
        else
            multiply_plain<FORMAT_F32>(sums, of.weight, tile.index, row, first, end);
    }

    DEVICE void multiply_quantised_tile(tile_sums &sums, const small_m_tile &tile, int stage, int end_stage)
    {
        int column = threadIdx.x % LANES / 4, quarter = threadIdx.x % 4;
        lane_activations x = {};
        if (column < tile.tokens.n_places) {
            x.row = block.part.converted.data +
                    (int64_t)block.input_row(tile, column) * block.part.converted.stride + quarter * OCTET;
            x.end_column = plan.n_in - quarter * 2 * RUN_VALUES;
        }
        while (stage < end_stage) {
            int n_stages = min(seek_ring(), end_stage - stage);
            with_quantised_family(plan.family, [&]<weight_format FAMILY>() {
                multiply_stages<FAMILY>(sums, ring, table, x, own_run, stage, stage + n_stages);
            });
            stage += n_stages;
            n_fetchable -= n_stages;
        }
    }

    /* They take the place of a warp's ring, once that is drained. */
    DEVICE float4 &partial_sums_of(int other_warp) const
    {
        return reinterpret_cast<float4 *>(slots_of(other_warp))[threadIdx.x % LANES];
    }

    /* Adds the sums of the later warps that worked on the tile which ends at that stage. */
    DEVICE void add_partial_sums(tile_sums &sums, int tile_end) const
    {
        for (int other = warp + 1; first_stage_of(other) < tile_end; other++) {
            float4 theirs = partial_sums_of(other);
            sums[0] += theirs.x;
            sums[1] += theirs.y;
            sums[2] += theirs.z;
            sums[3] += theirs.w;
        }
    }

    DEVICE void multiply()
    {
        tile_sums sums;
        float4 partial_sums = {};
        small_m_tile tile = {};
        bool owns_open_tile = false;
        for (int index = 0; index < n_pieces; index++) {
            auto [tile_index, stage, end_stage] = piece_at(index);
            tile = block.tile_at(tile_index);
#pragma unroll
            for (float &sum : sums)
                sum = 0;
            if (block.is_quantised)
                multiply_quantised_tile(sums, tile, stage, end_stage);
            else
                multiply_plain_tile(sums, tile, stage, end_stage);

            if (stage > 0)
                partial_sums = make_float4(sums[0], sums[1], sums[2], sums[3]);
            else if (end_stage == plan.n_stages)
                block.store(tile, sums);
            else
                owns_open_tile = true;
        }
        cp_async_wait<0>();
        warp_barrier();
        partial_sums_of(warp) = partial_sums;
        __syncthreads();
        if (owns_open_tile) {
            add_partial_sums(sums, ROUND_UP(first_stage_of(warp + 1), plan.n_stages));
            block.store(tile, sums);
        }
    }
};

__global__ void __launch_bounds__(MAX_WARPS *LANES, 1) quant_small_m(const __grid_constant__ small_m_gemm p)
{
    if (p.releases_early)
        pdl_launch_dependents();
    int index = 0;
    while ((int)blockIdx.x >= p.parts[index].end_block)
        index++;
    const small_m_part &part = p.parts[index];
    int first_block = index > 0 ? p.parts[index - 1].end_block : 0;
    small_m_block block = {p, part};
    small_m_warp warp = {block};

    /* Dense weights start to stream before the activations exist. Experts are unknown until they are grouped.
     */
    if (part.experts) {
        operand_table::fill(shared_memory<uint8_t>(), p.ring.family, p.table, blockDim.x);
        pdl_wait();
    }
    warp.take_share(blockIdx.x - first_block, part.end_block - first_block);
    warp.start_ring();
    if (!part.experts)
        operand_table::fill(shared_memory<uint8_t>(), p.ring.family, p.table, blockDim.x);
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();
    warp.multiply();
}

/* ---- Planning ---- */

/* Each part gets whole blocks. One at a time, they go to the part whose blocks have the most to read. */
int deal_blocks(small_m_gemm &gemm, int n_sms)
{
    int n_blocks[MAX_PROJECTIONS] = {};
    auto block_bytes = [&](int i) {
        const matrix &weight = gemm.parts[i].of.weight;
        return n_blocks[i] == 0 ? INT64_MAX
                                : CEIL_DIV(gemm.parts[i].n_tiles, n_blocks[i]) *
                                      format_row_bytes(weight.format, weight.n_in);
    };
    for (int dealt = 0; dealt < MAX(n_sms, gemm.n_parts); dealt++) {
        int busiest = 0;
        for (int i = 1; i < gemm.n_parts; i++)
            busiest = block_bytes(i) > block_bytes(busiest) ? i : busiest;
        n_blocks[busiest]++;
    }
    int total = 0;
    for (int i = 0; i < gemm.n_parts; i++)
        gemm.parts[i].end_block = total += n_blocks[i];
    return total;
}

} // namespace

void run_quant_small_m(small_m_gemm gemm, const op_context *context)
{
    const small_m_part *quantised = gemm.parts;
    while (!format_is_quantised(quantised->of.weight.format))
        quantised++;
    const matrix &weight = quantised->of.weight;
    int room = capabilities_of(context).block_shared_bytes;
    gemm.ring =
        plan_ring(weight.format, weight.n_in, room > SPARE_RING_BYTES ? SPARE_RING_BYTES / MAX_WARPS : 0);
    gemm.inverse_gain = 1 / operand_gain(gemm.ring.family);
    /* The rings get what a small table leaves, and then the table grows into what they leave. */
    int ring_room = room - plan_table(gemm.ring.family, MIN_TABLE_BYTES).n_bytes;
    int n_warps = MIN(ring_room / gemm.ring.ring_bytes() / SCHEDULERS * SCHEDULERS, MAX_WARPS);
    gemm.table = plan_table(gemm.ring.family, MIN(room - n_warps * gemm.ring.ring_bytes(), MAX_TABLE_BYTES));
    gemm.warp_share = (uint32_t)CEIL_DIV(1ULL << 32, n_warps);
    for (small_m_part *part = gemm.parts; part < gemm.parts + gemm.n_parts; part++)
        part->n_tiles =
            CEIL_DIV(part->of.weight.n_out, gemm.is_gated ? QUANT_TILE_ROWS / 2 : QUANT_TILE_ROWS);
    int n_blocks = deal_blocks(gemm, context->device->n_sms);
    size_t shared_bytes = gemm.table.n_bytes + n_warps * gemm.ring.ring_bytes();
    launch(quant_small_m, {dim3(n_blocks), n_warps * LANES, shared_bytes}, gemm, context);
}
