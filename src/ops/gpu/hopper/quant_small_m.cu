/* GEMMs of quantised weights in which each matrix meets at most 8 tokens: decode, verify steps, and the
 * experts of short prefills. Limit: memory bandwidth, and below 5 bits the instructions that dequantise.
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
constexpr int MIN_TABLE_BYTES = 16 << 10, MAX_TABLE_BYTES = 64 << 10;

using tile_sums = float[4];

/* The format's table and the rings follow this in shared memory. */
struct small_m_shared {
    float4 partial_sums[MAX_WARPS][LANES];
};

/* Sixteen rows of one matrix, and the tokens that meet them. Token i is column i of the MMA. */
struct small_m_tile {
    expert_tile tokens;
    int index; /* within the matrix */
};

struct small_m_block {
    const small_m_gemm &p;
    const small_m_part &part;
    small_m_shared &shared = *shared_memory<small_m_shared>();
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
        return {p.groups.tiles[index / part.n_tiles], index % part.n_tiles};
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
        ring.seek(stage, [&](int i) {
            int row = p.is_gated ? tile.index * 8 + i % 8 : tile.index * QUANT_TILE_ROWS + i;
            return static_cast<const uint8_t *>(i < 8 ? first : second) +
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
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int column = threadIdx.x % 4 * 2 + i;
            int64_t row = tile.tokens.first_place + column;
            if (column >= tile.tokens.n_places)
                continue;
            float halves[2] = {sums[i], sums[2 + i]};
#pragma unroll
            for (int half = 0; half < 2 && is_quantised; half++)
                halves[half] = halves[half] * operand_factor(p.ring.family, matrix_of(tile, half).scales) *
                               part.converted.scale(input_row(tile, column));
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
                            lane_activations &x, int first_stage, int end_stage)
{
    int own_run = opaque(threadIdx.x % 4) * 2;
#pragma unroll 1
    for (int stage = first_stage; stage < end_stage; stage++) {
        staged_rows staged = ring.wait(stage);
#pragma unroll 1
        for (int done = 0; done < stage_values(FAMILY); done += SPAN_VALUES) {
            int column = stage * stage_values(FAMILY) + done;
            if (done > 0 && column >= ring.plan.n_in)
                break;
            x.load_span(column);
#pragma unroll
            for (int turn = 0; turn < 2; turn++) {
                run_operands operands;
                dequantise_operands<FAMILY>(operands, staged, done / SPAN_VALUES << 3 | (own_run & 6) | turn,
                                            table);
#pragma unroll
                for (int i = 0; i < RUN_OCTETS; i++) {
                    mma_f16(sums, operands[2 * i], x.runs[turn][i].x, x.runs[turn][i].y);
                    mma_f16(sums, operands[2 * i + 1], x.runs[turn][i].z, x.runs[turn][i].w);
                }
            }
        }
        ring.fetch(stage_code_bytes(FAMILY));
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

/* One warp's share of a block's stages. */
struct small_m_warp {
    small_m_block &block;
    const ring_plan &plan = block.p.ring;
    int warp = uniform((int)threadIdx.x / LANES);
    uint8_t *entries = reinterpret_cast<uint8_t *>(&block.shared + 1), *rings = entries + block.p.table_bytes;
    operand_table table = operand_table::at(entries, plan.family, block.p.table_stride);
    weight_ring ring = {plan, rings + warp *plan.ring_bytes()};

    /* Stages are numbered from the block's first. */
    int first_tile = 0, block_tiles = 0;
    int n_fetched = 0, seek_at = 0; /* The ring must move to another tile once n_fetched reaches seek_at. */

    DEVICE int first_stage_of(int other_warp) const
    {
        return (int)((uint64_t)(uint32_t)(other_warp * block_tiles * plan.n_stages) * block.p.warp_share >>
                     32);
    }

    DEVICE void take_share(int index, int n_blocks)
    {
        int n_tiles = block.count_tiles(), share = n_tiles / n_blocks, n_larger = n_tiles % n_blocks;
        first_tile = index * share + min(index, n_larger);
        block_tiles = share + (index < n_larger);
        n_fetched = seek_at = first_stage_of(warp);
    }

    /* Returns how many stages the ring can now fetch in a row. */
    DEVICE int seek_ring()
    {
        int end = first_stage_of(warp + 1);
        if (n_fetched == seek_at && n_fetched < end && block.is_quantised) {
            int stage = n_fetched % plan.n_stages;
            block.seek(ring, block.tile_at(first_tile + n_fetched / plan.n_stages), stage);
            seek_at = min(n_fetched - stage + plan.n_stages, end);
        } else if (n_fetched == seek_at) {
            ring.seek_past_end();
            seek_at = INT32_MAX;
        }
        return seek_at - n_fetched;
    }

    DEVICE void start_ring()
    {
#pragma unroll 1
        for (int i = 0; i < RING_STAGES; i++, n_fetched++) {
            seek_ring();
            ring.fetch(plan.code_bytes);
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
                multiply_stages<FAMILY>(sums, ring, table, x, stage, stage + n_stages);
            });
            stage += n_stages;
            n_fetched += n_stages;
        }
    }

    DEVICE float4 &partial_sums_of(int other_warp) const
    {
        return block.shared.partial_sums[other_warp][threadIdx.x % LANES];
    }

    /* Adds the sums of the later warps that worked on the tile which ends at that stage. */
    DEVICE void add_partial_sums(tile_sums &sums, int tile_end) const
    {
        for (int other = warp + 1; first_stage_of(other) < tile_end; other++) {
            if (first_stage_of(other) == first_stage_of(other + 1))
                continue;
            float4 theirs = partial_sums_of(other);
            sums[0] += theirs.x;
            sums[1] += theirs.y;
            sums[2] += theirs.z;
            sums[3] += theirs.w;
        }
    }

    DEVICE void multiply()
    {
        int end = first_stage_of(warp + 1);
        tile_sums sums;
        small_m_tile tile = {};
        bool owns_open_tile = false;
        for (int done = first_stage_of(warp); done < end;) {
            int stage = done % plan.n_stages, end_stage = min(stage + end - done, plan.n_stages);
            tile = block.tile_at(first_tile + done / plan.n_stages);
            done += end_stage - stage;
#pragma unroll
            for (float &sum : sums)
                sum = 0;
            if (block.is_quantised)
                multiply_quantised_tile(sums, tile, stage, end_stage);
            else
                multiply_plain_tile(sums, tile, stage, end_stage);

            if (stage > 0)
                partial_sums_of(warp) = make_float4(sums[0], sums[1], sums[2], sums[3]);
            else if (end_stage == plan.n_stages)
                block.store(tile, sums);
            else
                owns_open_tile = true;
        }
        cp_async_wait<0>();
        __syncthreads();
        if (owns_open_tile) {
            add_partial_sums(sums, ROUND_UP(end, plan.n_stages));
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
        operand_table::fill(warp.entries, p.ring.family, p.table_stride);
        pdl_wait();
    }
    warp.take_share(blockIdx.x - first_block, part.end_block - first_block);
    warp.start_ring();
    if (!part.experts)
        operand_table::fill(warp.entries, p.ring.family, p.table_stride);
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
    gemm.ring = plan_ring(weight.format, weight.n_in);
    /* The rings get what a small table leaves, and then the table grows into what they leave. */
    auto fit_table = [&](int n_bytes) {
        gemm.table_stride = operand_table::stride_within(gemm.ring.family, n_bytes);
        gemm.table_bytes = operand_table::count_entries(gemm.ring.family) * gemm.table_stride;
    };
    int room = capabilities_of(context).block_shared_bytes - (int)sizeof(small_m_shared);
    fit_table(MIN_TABLE_BYTES);
    int n_warps =
        MIN((room - gemm.table_bytes) / gemm.ring.ring_bytes() / SCHEDULERS * SCHEDULERS, MAX_WARPS);
    fit_table(MIN(room - n_warps * gemm.ring.ring_bytes(), MAX_TABLE_BYTES));
    gemm.warp_share = (uint32_t)CEIL_DIV(1ULL << 32, n_warps);
    for (small_m_part *part = gemm.parts; part < gemm.parts + gemm.n_parts; part++)
        part->n_tiles =
            CEIL_DIV(part->of.weight.n_out, gemm.is_gated ? QUANT_TILE_ROWS / 2 : QUANT_TILE_ROWS);
    int n_blocks = deal_blocks(gemm, context->device->n_sms);
    size_t shared_bytes = sizeof(small_m_shared) + gemm.table_bytes + n_warps * gemm.ring.ring_bytes();
    launch(quant_small_m, {dim3(n_blocks), n_warps * LANES, shared_bytes}, gemm, context);
}
