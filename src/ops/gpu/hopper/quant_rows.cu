/* The GEMMs of quantised experts that have few tokens each, for GPUs with TMA: decode, verify steps and short
 * prefills. Limit: memory bandwidth, and below 4 bits the lookups and instructions that dequantise.
 *
 * A stage of the ring holds whole rows, which TMA copies as long ranges whatever their format. A team of
 * warps takes 16 of them and divides their columns. Each warp therefore keeps its share of the activations in
 * registers for as long as the matrix stays the same, and its loop does little but dequantise. It leaves its
 * sums in the place of the codes that it has used. Each stage has one more warp, which adds up those sums in
 * a fixed order, stores the results, and refills the stage. */
#include "ops/gpu/hopper/quant_rows.cuh"

#include "ops/gpu/hopper/quant_integer.cuh"

namespace
{

constexpr int MIN_STAGES = 2, MAX_STAGES = 4;

/* How many warps multiply, where each has so many spans of a row. A lane has two adjacent runs of each span.
 */
HOST_DEVICE constexpr int count_warps(int warp_spans)
{
    return warp_spans == 1 ? 16 : 12;
}

HOST_DEVICE constexpr int count_threads(int warp_spans)
{
    return (count_warps(warp_spans) + MAX_STAGES) * LANES;
}

/* A stage has a bundle of rows for each group of four lanes: a first row for each team, and then a second one
 * for each. The second rows follow the first in the matrix, or are the same rows of the up projection. */
constexpr int BUNDLES = LANES / 4;
constexpr int MIN_TABLE_BYTES = 32 << 10;

struct rows_plan {
    weight_format family;
    row_layout layout;
    float inverse_gain; /* of the operands */
    int warp_spans, team_warps, n_teams;
    int lane_bytes; /* of two runs' codes */
    int half_bytes, bundle_stride;
    int n_stages, table_room; /* The tables get what the ring leaves. */

    __host__ __device__ int stage_bytes() const
    {
        return BUNDLES * bundle_stride;
    }
};

struct rows_params : rows_gemm, rows_plan {
    int stage_outputs, matrix_turns; /* A turn fills one stage. */
    int max_integer_tokens;          /* A tile with no more than these is multiplied in integers. */
    /* The F16 table comes first. Either may be empty, and the two may be one. */
    table_plan f16_table, integer_table;
    int integer_table_at, stages_at;
};

/* The groups of up to LANES pairs, which one warp makes. */
struct few_groups {
    int32_t n_tiles, rows[LANES];
    expert_tile tiles[LANES];

    /* Returns the place of the lane's pair. */
    DEVICE int make(const rows_params &p)
    {
        int lane = (int)threadIdx.x % LANES, n_pairs = p.n_tokens * p.top_k;
        int expert = lane < n_pairs ? p.ids[lane] : NO_EXPERT, first = 0, n_before = 0, count = 0;
        for (int other = n_pairs - 1; other >= 0; other--)
            if (shuffle(expert, other) == expert)
                first = other, n_before += other < lane, count++;
        bool leads = expert != NO_EXPERT && n_before == 0;
        /* The low byte counts places, and the next one tiles. */
        int own = leads ? count + 256 : 0, through = lanes_running_sum(own), before = through - own;
        int place = shuffle(before, first) % 256 + n_before;
        if (leads)
            tiles[before / 256] = {expert, place, count};
        if (expert != NO_EXPERT)
            rows[place] = lane / p.top_k;
        if (lane == LANES - 1)
            n_tiles = through / 256;
        return expert == NO_EXPERT ? NO_PLACE : place;
    }
};

/* The format's tables and the stages follow this in shared memory. */
struct alignas(16) rows_shared {
    mbarrier filled[MAX_STAGES], multiplied[MAX_STAGES];
    few_groups groups[MAX_STAGES]; /* Each stage's warp makes its own, so that it waits for no other. */

    DEVICE uint8_t *table()
    {
        return reinterpret_cast<uint8_t *>(this + 1);
    }

    DEVICE uint8_t *stage(const rows_params &p, int index)
    {
        return table() + p.stages_at + index * p.stage_bytes();
    }
};

/* A block's consecutive turns, out of those of all the tiles of tokens. */
struct turn_range {
    const rows_params &p;
    const few_groups &few; /* if p.ids is set */
    int first, end;

    DEVICE turn_range(const rows_params &p, const few_groups &few) : p(p), few(few)
    {
        uint32_t n_turns = p.matrix_turns * (p.ids ? few.n_tiles : *p.groups.n_tiles);
        uint32_t share = n_turns / gridDim.x, n_larger = n_turns % gridDim.x;
        first = (int)(blockIdx.x * share + min(blockIdx.x, n_larger));
        end = first + (int)share + (blockIdx.x < n_larger);
    }

    DEVICE int tile_of(int turn) const
    {
        return (int)((uint32_t)turn / p.matrix_turns);
    }

    DEVICE expert_tile tokens_of(int tile) const
    {
        return p.ids ? few.tiles[tile] : p.groups.tiles[tile];
    }

    DEVICE int input_row(int place) const
    {
        if (!p.is_gated)
            return place;
        return p.ids ? few.rows[place] : p.groups.rows[place];
    }
};

/* ---- The warps that multiply ---- */

/* A lane's activations in F16, for the MMA's column lane / 4, and the scales of its two columns of sums. */
template <int SPANS>
struct lane_activations {
    uint4 octets[2 * SPANS * RUN_OCTETS];
    float scales[2];

    /* `start` is the lane's first value, or null for a column without a token. */
    DEVICE void load(const bf16 *start)
    {
        uint32_t greatest = 0;
#pragma unroll
        for (int i = 0; i < 2 * SPANS * RUN_OCTETS; i++) {
            int column = i / (2 * RUN_OCTETS) * SPAN_VALUES + i % (2 * RUN_OCTETS) * OCTET;
            octets[i] = load_16_bytes_if(start, start + column);
            greatest = greatest_magnitude(greatest, octets[i]);
        }
        greatest = max(greatest, shuffle_xor(greatest, 1));
        float scale = f16_scale_for(max(greatest, shuffle_xor(greatest, 2)));
#pragma unroll
        for (uint4 &octet : octets)
            octet = octet_to_f16(octet, scale);
#pragma unroll
        for (int i = 0; i < 2; i++)
            scales[i] = shuffle(scale, 4 * (2 * ((int)threadIdx.x % 4) + i));
    }
};

/* Where a bundle is in a stage. Two neighbours are read together. At two bits each reads 64 adjacent bytes,
 * so they lie four places apart, in the other half of the banks. */
DEVICE int bundle_offset(const rows_params &p, int bundle)
{
    return (p.lane_bytes == 16 ? bundle % 2 * 4 + bundle / 2 : bundle) * p.bundle_stride;
}

/* Where a lane of a team has its first row in a stage. */
DEVICE int row_offset(const rows_params &p, int team)
{
    return bundle_offset(p, (int)threadIdx.x % LANES / 4) + team * p.layout.row_bytes;
}

/* As load_run(), for the first or second run of a pair. The compiler merges the two's loads. */
template <weight_format FAMILY>
DEVICE packed_run load_of_pair(const row_layout &layout, const uint8_t *row, int pair_run, int which)
{
    packed_run run = load_run(FAMILY, &layout, __builtin_assume_aligned(row, 16), pair_run | which);
    format_traits traits = traits_of(FAMILY);
    if (traits.code_bits == 2) {
        uint4 both = *reinterpret_cast<const uint4 *>(row + pair_run * 8);
        run.codes[0] = which ? both.z : both.x;
        run.codes[1] = which ? both.w : both.y;
    }
    if (traits.code_bits == 2 && traits.high_bits == 1) {
        uint2 both = *reinterpret_cast<const uint2 *>(row + layout.high_at + pair_run * 4);
        run.high[0] = which ? both.y : both.x;
    }
    if (traits.fine_bits == 8)
        run.fine = *reinterpret_cast<const uint16_t *>(row + layout.fine_at + pair_run) >> 8 * which & 255;
    return run;
}

template <int SPANS>
struct multiplying_warp {
    const rows_params &p;
    rows_shared &shared;
    turn_range turns = {p, shared.groups[0]};
    int warp = uniform((int)threadIdx.x / LANES);
    uint8_t *first_row = kept_shared(shared.stage(p, 0) + row_offset(p, warp / p.team_warps));
    uint32_t own_pair = kept(warp % p.team_warps * SPANS * 4 + threadIdx.x % 4); /* the first, of runs */
    ring_cursor at;

    /* The inner loop. multiply(sums, run_of) sets sums[row][i] for the lane's two rows. In F16, i is one of
     * the lane's two columns. In integers it is the token, and the row's four lanes each have a part of the
     * sum. */
    template <weight_format FAMILY, typename Multiply>
    DEVICE void take_turns(int n_turns, Multiply multiply)
    {
        int first_run =
            (int)(own_pair << 1 & (SPANS == 1 ? 0x7E : 0xF6)); /* The mask only informs the compiler. */
#pragma unroll 1
        for (int turn = 0; turn < n_turns; turn++, at.advance(p.n_stages)) {
            uint8_t *first = first_row + at.stage * p.stage_bytes();
            float sums[2][2] = {};
            shared.filled[at.stage].wait_phase(at.round);
            multiply(sums, [&](int row, int run) {
                return load_of_pair<FAMILY>(p.layout, first + row * p.half_bytes, first_run | run / 2 * 8,
                                            run % 2);
            });
            uint8_t *codes = first + first_run * (RUN_VALUES / 8 * traits_of(FAMILY).code_bits);
#pragma unroll
            for (int row = 0; row < 2; row++)
                *reinterpret_cast<float2 *>(codes + row * p.half_bytes) =
                    make_float2(sums[row][0], sums[row][1]);
            warp_barrier();
            if (elect_one())
                shared.multiplied[at.stage].arrive();
        }
    }

    /* The lane's first input for one of a tile's tokens. */
    DEVICE const bf16 *inputs_of(const expert_tile &tokens, int index) const
    {
        int64_t row = turns.input_row(tokens.first_place + index);
        return static_cast<const bf16 *>(p.x) + row * p.weight.arena.n_in + own_pair * 2 * RUN_VALUES;
    }

    DEVICE void take_f16_turns(const expert_tile &tokens, int n_turns)
    {
        int column = (int)threadIdx.x % LANES / 4;
        lane_activations<SPANS> x;
        x.load(column < tokens.n_places ? inputs_of(tokens, column) : nullptr);
        operand_table table = operand_table::at(shared.table(), p.family, p.f16_table);
        with_quantised_family(p.family, [&]<weight_format FAMILY>() {
            take_turns<FAMILY>(n_turns, [&](float(&sums)[2][2], auto run_of) {
                float unscaled[4] = {};
#pragma unroll
                for (int run = 0; run < 2 * SPANS; run++) {
                    run_operands operands;
                    dequantise_row<FAMILY>(operands, 0, p.layout, run_of(0, run), table);
                    dequantise_row<FAMILY>(operands, 1, p.layout, run_of(1, run), table);
#pragma unroll
                    for (int i = 0; i < RUN_OCTETS; i++) {
                        const uint4 &inputs = x.octets[run * RUN_OCTETS + i];
                        mma_f16(unscaled, operands[2 * i], inputs.x, inputs.y);
                        mma_f16(unscaled, operands[2 * i + 1], inputs.z, inputs.w);
                    }
                }
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sums[i / 2][i % 2] = unscaled[i] * x.scales[i % 2];
            });
        });
    }

    template <int TOKENS>
    DEVICE void take_integer_turns(const expert_tile &tokens, int n_turns)
    {
        integer_inputs x[SPANS][TOKENS];
#pragma unroll
        for (int i = 0; i < SPANS * TOKENS; i++)
            x[i % SPANS][i / SPANS].load(inputs_of(tokens, i / SPANS) + i % SPANS * SPAN_VALUES);
        operand_table table = operand_table::at(shared.table() + p.integer_table_at, p.family,
                                                p.integer_table, table_use::INTEGERS);
        with_quantised_family(p.family, [&]<weight_format FAMILY>() {
            if constexpr (FAMILY >= FORMAT_IQ2_XXS && FAMILY <= FORMAT_IQ3_S)
                take_turns<FAMILY>(n_turns, [&](float(&sums)[2][2], auto run_of) {
#pragma unroll
                    for (int span = 0; span < SPANS; span++)
                        multiply_in_integers<FAMILY>(
                            sums, x[span], [&](int row, int run) { return run_of(row, 2 * span + run); },
                            table);
                });
        });
    }

    DEVICE void run()
    {
        for (int turn = turns.first, tile = turns.tile_of(turn); turn < turns.end; tile++) {
            expert_tile tokens = turns.tokens_of(tile);
            int n_turns = min((tile + 1) * p.matrix_turns, turns.end) - turn;
            if (tokens.n_places > p.max_integer_tokens)
                take_f16_turns(tokens, n_turns);
            else if (tokens.n_places == 1)
                take_integer_turns<1>(tokens, n_turns);
            else
                take_integer_turns<MAX_INTEGER_TOKENS>(tokens, n_turns);
            turn += n_turns;
        }
    }
};

/* ---- The warps that fill a stage and store its results ---- */

struct turn_work {
    expert_tile tokens;
    expert_pointers matrices[2];
    int first_output;
};

struct serving_warp {
    const rows_params &p;
    rows_shared &shared;
    int slot, lane = (int)threadIdx.x % LANES;

    DEVICE turn_work work_of(const turn_range &turns, int turn) const
    {
        int tile = turns.tile_of(turn);
        turn_work work = {.tokens = turns.tokens_of(tile),
                          .first_output = (turn - tile * p.matrix_turns) * p.stage_outputs};
#pragma unroll
        for (int half = 0; half < 2; half++)
            work.matrices[half] = (half && p.is_gated ? p.up : p.weight).table[work.tokens.expert];
        return work;
    }

    /* The matrix's row that the first team has in one half of a bundle. */
    DEVICE int first_row_of(const turn_work &work, int bundle, int half) const
    {
        return work.first_output + (p.is_gated ? bundle : 2 * bundle + half) * p.n_teams;
    }

    /* Rows beyond the matrix's end keep whatever was there, and their results are not stored. */
    DEVICE void fill(const turn_work &work) const
    {
        if (lane >= 2 * BUNDLES)
            return;
        int half = lane / BUNDLES, row = first_row_of(work, lane % BUNDLES, half);
        int n_bytes = max(min(p.weight.arena.n_out - row, p.n_teams), 0) * p.layout.row_bytes;
        const void *matrix = half ? work.matrices[1].data : work.matrices[0].data;
        shared.filled[slot].arrive_expect_tx(n_bytes);
        if (n_bytes > 0)
            tma_load_bulk(shared.stage(p, slot) + bundle_offset(p, lane % BUNDLES) + half * p.half_bytes,
                          static_cast<const uint8_t *>(matrix) + (int64_t)row * p.layout.row_bytes, n_bytes,
                          shared.filled[slot]);
    }

    DEVICE void add_up(float (&sums)[2][2], int team) const
    {
        const uint8_t *row = shared.stage(p, slot) + row_offset(p, team) + lane % 4 * p.lane_bytes;
#pragma unroll 8
        for (int warp = 0; warp < p.team_warps; warp++, row += 4 * p.warp_spans * p.lane_bytes)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                auto term = *reinterpret_cast<const float2 *>(row + half * p.half_bytes);
                sums[half][0] += term.x;
                sums[half][1] += term.y;
            }
    }

    DEVICE void store(const turn_work &work, int team, float (&sums)[2][2], const float (&factors)[2]) const
    {
#pragma unroll
        for (int i = 0; i < 4 && work.tokens.n_places <= p.max_integer_tokens; i++)
            sums[i / 2][i % 2] = lanes_sum<4>(sums[i / 2][i % 2]);
        int n_out = p.weight.arena.n_out;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int column = lane % 4 * 2 + i;
            bf16 *out = static_cast<bf16 *>(p.out) + (int64_t)(work.tokens.first_place + column) * n_out;
            auto put = [&](int half, float value) {
                int output = first_row_of(work, lane / 4, half) + team;
                if (column < work.tokens.n_places && output < n_out)
                    out[output] = to_bf16(value);
            };
            float first = sums[0][i] * factors[0], second = sums[1][i] * factors[1];
            put(0, p.is_gated ? swiglu(first, second, p.limit) : first);
            if (!p.is_gated)
                put(1, second);
        }
    }

    /* The whole block's barrier comes once the stage is filling. */
    DEVICE void run() const
    {
        if (lane == 0) {
            shared.filled[slot].init(2 * BUNDLES);
            shared.multiplied[slot].init(p.n_teams * p.team_warps);
            fence_proxy_async();
        }
        int own_place = p.ids ? shared.groups[slot].make(p) : NO_PLACE;
        warp_barrier();
        /* Weights start to stream before the activations exist, unless a kernel is still grouping them. The
         * gated GEMM releases the down projection only after that. */
        if (p.is_gated && !p.ids)
            pdl_wait();
        turn_range turns = {p, shared.groups[slot]};
        bool has_turns = slot < p.n_stages && turns.first + slot < turns.end;
        turn_work work = {};
        if (has_turns) {
            work = work_of(turns, turns.first + slot);
            fill(work);
        }
        __syncthreads();
        pdl_wait();
        pdl_launch_dependents();
        if (p.ids && !p.is_gated && blockIdx.x == 0 && slot == 0 && lane < p.n_tokens * p.top_k)
            p.groups.places[lane] = own_place;
        if (has_turns)
            take_turns(turns, work);
    }

    DEVICE void take_turns(const turn_range &turns, turn_work work) const
    {
        for (int turn = turns.first + slot, round = 0; turn < turns.end; turn += p.n_stages, round++) {
            turn_work next = work_of(turns, min(turn + p.n_stages, turns.end - 1));
            float factors[2];
#pragma unroll
            for (int half = 0; half < 2; half++)
                factors[half] = p.inverse_gain * (p.family == FORMAT_NVFP4 ? *work.matrices[half].scales : 1);
            shared.multiplied[slot].wait_phase(round);
#pragma unroll 1
            for (int team = 0; team < p.n_teams; team++) {
                float sums[2][2] = {};
                add_up(sums, team);
                if (team == p.n_teams - 1 && turn + p.n_stages < turns.end) {
                    fence_proxy_async();
                    warp_barrier();
                    fill(next);
                }
                store(work, team, sums, factors);
            }
            work = next;
        }
    }
};

template <int SPANS>
__global__ void __launch_bounds__(count_threads(SPANS), 1) quant_rows(const __grid_constant__ rows_params p)
{
    constexpr int WARPS = count_warps(SPANS);
    auto &shared = *shared_memory<rows_shared>();
    int warp = uniform((int)threadIdx.x / LANES);
    if (!p.is_gated)
        pdl_launch_dependents();
    if (warp >= WARPS)
        return serving_warp{p, shared, warp - WARPS}.run();
    if (p.f16_table.n_bytes > 0)
        operand_table::fill(shared.table(), p.family, p.f16_table, WARPS * LANES);
    if (p.stages_at > p.f16_table.n_bytes)
        operand_table::fill(shared.table() + p.integer_table_at, p.family, p.integer_table, WARPS * LANES,
                            table_use::INTEGERS);
    __syncthreads();
    pdl_wait();
    if (warp < p.n_teams * p.team_warps)
        multiplying_warp<SPANS>{p, shared}.run();
}

/* ---- Planning ---- */

/* n_stages comes out below MIN_STAGES if the rows do not fit. */
rows_plan plan_rows(const matrix &weight, const op_context *context)
{
    rows_plan plan = {.family = format_family(weight.format),
                      .layout = row_layout_of(weight.format, weight.n_in),
                      .warp_spans = weight.n_in > count_warps(1) * SPAN_VALUES ? 2 : 1,
                      .lane_bytes = 2 * RUN_VALUES / 8 * traits_of(weight.format).code_bits};
    plan.inverse_gain = 1 / operand_gain(plan.family);
    plan.team_warps = weight.n_in / (plan.warp_spans * SPAN_VALUES);
    plan.n_teams = count_warps(plan.warp_spans) / plan.team_warps;
    plan.half_bytes = plan.n_teams * plan.layout.row_bytes;
    /* An odd number of 16-byte chunks spreads the bundles over all banks. */
    plan.bundle_stride = 2 * plan.half_bytes + 16;
    int room = capabilities_of(context).block_shared_bytes - (int)sizeof(rows_shared);
    plan.n_stages =
        MIN((room - plan_table(plan.family, MIN_TABLE_BYTES).n_bytes) / plan.stage_bytes(), MAX_STAGES);
    plan.table_room = room - plan.n_stages * plan.stage_bytes();
    return plan;
}

/* Integers serve while most experts have no more than two tokens, and their table then gets room first. */
void plan_tables(rows_params &p)
{
    bool is_few = p.n_tokens <= ROWS_TILE_TOKENS || p.n_tokens * p.top_k <= MAX_INTEGER_TOKENS * p.n_experts;
    bool uses_integers = is_few && code_book_entries(p.family) > 0;
    p.max_integer_tokens = uses_integers ? MAX_INTEGER_TOKENS : 0;
    bool uses_f16 = p.n_tokens > p.max_integer_tokens;
    if (uses_integers && uses_f16 && has_entries_of_four(p.family)) {
        p.integer_table = plan_table(p.family, p.table_room - plan_table(p.family, 0).n_bytes);
        p.f16_table = plan_table(p.family, p.table_room - p.integer_table.n_bytes);
        p.integer_table_at = p.f16_table.n_bytes;
    } else {
        p.integer_table = plan_table(p.family, p.table_room);
        p.f16_table = uses_f16 ? p.integer_table : table_plan{};
    }
    p.stages_at = p.integer_table_at + p.integer_table.n_bytes;
}

} // namespace

const char *unsupported_rows(const matrix &weight, const op_context *context)
{
    int n_spans = weight.n_in / SPAN_VALUES;
    if (weight.n_in % SPAN_VALUES != 0 ||
        (n_spans > count_warps(1) && (n_spans % 2 || n_spans > 2 * count_warps(2))))
        return "it takes input widths that are a multiple of 256 up to 4,096, or of 512 up to 6,144";
    return plan_rows(weight, context).n_stages < MIN_STAGES ? "the weights' rows are too long" : nullptr;
}

void run_quant_rows(const rows_gemm &gemm, const op_context *context)
{
    rows_params p = {gemm, plan_rows(gemm.weight.arena, context)};
    p.stage_outputs = BUNDLES * p.n_teams * (p.is_gated ? 1 : 2);
    p.matrix_turns = CEIL_DIV(p.weight.arena.n_out, p.stage_outputs);
    plan_tables(p);
    int max_turns = p.matrix_turns * p.groups.max_tiles;
    size_t shared_bytes = sizeof(rows_shared) + p.stages_at + p.n_stages * p.stage_bytes();
    launch(p.warp_spans == 1 ? quant_rows<1> : quant_rows<2>,
           {dim3(MIN(max_turns, context->device->n_sms)), count_threads(p.warp_spans), shared_bytes}, p,
           context);
}
