/* The GEMV for quantised weights, in integer dot products. Limit: memory bandwidth, and below 4 bits the
 * instructions that dequantise. It needs half as many of those as the tensor-core kernel (quant_small_m.cu),
 * but repeats most of them for each token.
 *
 * A block's weights are whole rows, so whatever their format TMA brings them into a ring as a few long
 * ranges, starting before the inputs exist. A lane keeps one run of the inputs in registers, and meets that
 * run of every row. */
#include "ops/gpu/hopper/quant_gemv.cuh"

#include "ops/gpu/hopper/quant_dot.cuh"

namespace
{

constexpr int WARPS = 16, THREADS = WARPS * LANES;
constexpr int TEAM_ROWS = 4, MAX_TURNS = 32, MAX_STAGES = 16;
static_assert(MAX_TURNS * TEAM_ROWS <= THREADS);

/* The code book follows, and then the stages. */
template <int ROWS>
struct packed_shared {
    mbarrier filled[MAX_STAGES], emptied[MAX_STAGES];
    float sums[MAX_TURNS][WARPS][TEAM_ROWS][ROWS];
};

HOST_DEVICE bool is_gated(packed_kind kind)
{
    return kind == PACKED_GATED || kind == PACKED_EXPERT_GATED;
}

HOST_DEVICE int piece_bytes(const packed_part &part)
{
    return part.plan.turn_outputs * part.layout.row_bytes;
}

template <weight_format FAMILY, int ROWS>
struct packed_block {
    const packed_product &p;
    const packed_part &part;
    const packed_plan &plan = part.plan;
    int first_output, n_outputs = min(plan.block_outputs, part.of.weight.n_out - first_output);
    int n_turns = CEIL_DIV(n_outputs, plan.turn_outputs);
    packed_shared<ROWS> &shared = *shared_memory<packed_shared<ROWS>>();
    int warp = uniform(threadIdx.x / LANES), lane = threadIdx.x % LANES, team = warp / plan.row_warps;
    /* The first warps also fill the ring, each with one piece of every stage. */
    uintptr_t piece = 0;
    bf16 earlier = 0; /* what PACKED_EXPERT_DOWN adds to, of which a thread has at most one */

    DEVICE uint8_t *stage(int index) const
    {
        return reinterpret_cast<uint8_t *>(&shared + 1) + spread_book::n_bytes(FAMILY) +
               index * plan.n_pieces * piece_bytes(part);
    }

    DEVICE int pair_of(int piece) const
    {
        return p.kind == PACKED_EXPERT_DOWN ? blockIdx.y * p.top_k + piece : blockIdx.y;
    }

    /* Whether all of the block's pairs have NO_EXPERT. Nothing uses the rows that it would write. */
    DEVICE bool is_padding() const
    {
        if (!p.ids)
            return false;
        int n_pairs = p.kind == PACKED_EXPERT_DOWN ? p.top_k : 1;
        return ballot(lane < n_pairs && p.ids[pair_of(lane)] != NO_EXPERT) == 0;
    }

    /* The pointers are null for NO_EXPERT. */
    DEVICE expert_pointers matrix_of(int piece) const
    {
        bool is_up = is_gated(p.kind) && piece == 1;
        const matrix &weight = is_up ? p.up : part.of.weight;
        if (!p.ids)
            return {weight.data, weight.scales};
        int expert = p.ids[pair_of(piece)];
        return expert == NO_EXPERT ? expert_pointers{} : p.experts[is_up][expert];
    }

    /* NOLINTBEGIN(performance-no-int-to-ptr): `piece` is a number, since only those can be shuffled */
    DEVICE void request(int turn, ring_cursor at) const
    {
        if (warp >= plan.n_pieces || turn >= n_turns)
            return;
        int done = turn * plan.turn_outputs;
        int n_bytes = piece ? min(n_outputs - done, plan.turn_outputs) * part.layout.row_bytes : 0;
        auto from =
            reinterpret_cast<const uint8_t *>(piece + (int64_t)(first_output + done) * part.layout.row_bytes);
        shared.emptied[at.stage].wait_phase(at.round - 1);
        warp_barrier();
        if (elect_one()) {
            shared.filled[at.stage].arrive_expect_tx(n_bytes);
            if (piece)
                tma_load_bulk(stage(at.stage) + warp * piece_bytes(part), from, n_bytes,
                              shared.filled[at.stage]);
        }
    }

    DEVICE void start_ring()
    {
        piece = uniform(warp < plan.n_pieces ? (uintptr_t)matrix_of(warp).data : 0);
        if ((int)threadIdx.x < plan.n_stages) {
            shared.filled[threadIdx.x].init(plan.n_pieces);
            shared.emptied[threadIdx.x].init(plan.n_teams * plan.row_warps);
            fence_proxy_async();
        }
        __syncthreads();
#pragma unroll 1
        for (int turn = 0; turn < plan.n_stages; turn++)
            request(turn, {turn});
    }

    /* The ring is full while the block loads its inputs, and memory would idle, so this prefetches the next
     * rows into L2. */
    DEVICE void prefetch_beyond_ring() const
    {
        int done = plan.n_stages * plan.turn_outputs, n_rows = min(n_outputs - done, plan.turn_outputs);
        if (piece && n_rows > 0 && !p.is_in_host_memory && elect_one())
            tma_prefetch_l2(reinterpret_cast<const uint8_t *>(piece) +
                                (int64_t)(first_output + done) * part.layout.row_bytes,
                            n_rows * part.layout.row_bytes);
    }
    /* NOLINTEND(performance-no-int-to-ptr) */

    /* Low-bit experts do not keep memory busy, so this prefetches the block's share of the down projection
     * into L2. */
    DEVICE void prefetch_down() const
    {
        int expert = p.ids[blockIdx.y], first = blockIdx.x * p.down_share_bytes;
        if (expert != NO_EXPERT && first < p.down_bytes && elect_one())
            tma_prefetch_l2(static_cast<const uint8_t *>(p.down[expert].data) + first,
                            min(p.down_share_bytes, p.down_bytes - first));
    }

    /* The experts' x is as old as the routing, so only the stores wait. */
    DEVICE void wait_for_inputs() const
    {
        if (p.kind == PACKED_EXPERT_GATED)
            return;
        pdl_wait();
        pdl_launch_dependents();
    }

    DEVICE int64_t place_of(int row, int output) const
    {
        return (int64_t)(blockIdx.y + row) * part.of.out_stride + first_output + output;
    }

    DEVICE const bf16 *input_row(int row) const
    {
        int index = p.kind == PACKED_EXPERT_GATED  ? blockIdx.y / p.top_k
                    : p.kind == PACKED_EXPERT_DOWN ? pair_of(team)
                                                   : min(row, p.n_tokens - 1);
        return static_cast<const bf16 *>(part.of.x) + (int64_t)index * part.of.x_stride;
    }

    /* Six shuffles add up four values over the warp. Lanes 8 i to 8 i + 7 get total i. */
    static DEVICE float transposing_sum(const float (&sums)[TEAM_ROWS][ROWS], int row)
    {
        auto fold = [](float first, float second, int mask) {
            bool keeps_second = threadIdx.x & mask;
            return (keeps_second ? second : first) + shuffle_xor(keeps_second ? first : second, mask);
        };
        return lanes_sum<8>(
            fold(fold(sums[0][row], sums[2][row], 16), fold(sums[1][row], sums[3][row], 16), 8));
    }

    /* add_products(sums, row_at) gives a lane's share of the team's rows of weights, for each row of x. */
    template <typename AddProducts>
    DEVICE void take_turns(expert_pointers own, float factor, AddProducts add_products) const
    {
        int row_bytes = part.layout.row_bytes;
        int first_half = team * (is_gated(p.kind) ? 2 : TEAM_ROWS) * row_bytes;
        int second_half = first_half + (is_gated(p.kind) ? piece_bytes(part) : 2 * row_bytes);
        /* A long ring is refilled a turn late, so that no warp waits for another. */
        int lag = plan.n_stages > 3;
        ring_cursor at, refilled = {0, 1};
#pragma unroll 1
        for (int turn = 0; turn < n_turns; turn++, at.advance(plan.n_stages)) {
            float sums[TEAM_ROWS][ROWS] = {};
            shared.filled[at.stage].wait_phase(at.round);
            add_products(sums, [&](int i) {
                return stage(at.stage) + (i < 2 ? first_half : second_half) + i % 2 * row_bytes;
            });
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                float total = transposing_sum(sums, r);
                shared.sums[turn][warp][lane / 8][r] = own.data ? total * factor : 0;
            }
            if (lane == 0)
                shared.emptied[at.stage].arrive();
            if (p.down && warp == 2 && turn == n_turns / 2)
                prefetch_down();
            if (turn >= lag) {
                request(turn - lag + plan.n_stages, refilled);
                refilled.advance(plan.n_stages);
            }
        }
    }

    DEVICE void multiply_quantised(expert_pointers own, float factor, const spread_book &book) const
    {
        int own_run = warp % plan.row_warps * LANES + lane,
            run = min(own_run, part.of.weight.n_in / RUN_VALUES - 1);
        input_run x[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            x[r].load(input_row(r) + run * RUN_VALUES);
            x[r].scale = run == own_run ? x[r].scale : 0;
        }
        take_turns(own, factor, [&](auto &sums, auto row_at) {
#pragma unroll
            for (int i = 0; i < TEAM_ROWS; i++)
                multiply_packed_run<FAMILY>(sums[i], row_at(i), part.layout, run, x, book);
        });
    }

    DEVICE void multiply_plain(expert_pointers own) const
    {
        take_turns(own, 1, [&](auto &sums, auto row_at) {
#pragma unroll 1
            for (int first = (warp % plan.row_warps * LANES + lane) * OCTET; first < part.of.weight.n_in;
                 first += plan.row_warps * LANES * OCTET) {
                float x[ROWS][OCTET], weights[OCTET];
#pragma unroll
                for (int r = 0; r < ROWS; r++)
                    load_bf16x8(input_row(r) + first, x[r]);
#pragma unroll
                for (int i = 0; i < TEAM_ROWS; i++) {
                    load_plain_octet(weights, row_at(i), part.of.weight.format, first);
#pragma unroll
                    for (int j = 0; j < ROWS * OCTET; j++)
                        sums[i][j / OCTET] += weights[j % OCTET] * x[j / OCTET][j % OCTET];
                }
            }
        });
    }

    DEVICE void multiply()
    {
        bool is_down = p.kind == PACKED_EXPERT_DOWN, has_team = team < plan.n_teams;
        spread_book book = {reinterpret_cast<uint32_t *>(&shared + 1),
                            shuffle((uint32_t)book_magnitudes(FAMILY) + lane, lane) - lane};
        expert_pointers own = {};
        float factor = 1;
        book.fill<FAMILY, THREADS>([&] {
            if (has_team)
                own = matrix_of(is_down ? team : lane / 16),
                factor = is_down ? p.topk_weights[pair_of(team)] : 1;
            start_ring();
            if (own.data && part.of.weight.format == FORMAT_NVFP4)
                factor *= *own.scales;
        });
        __syncthreads();
        wait_for_inputs();
        prefetch_beyond_ring();
        if (is_down && (int)threadIdx.x < n_outputs)
            earlier = static_cast<bf16 *>(part.of.out)[place_of(0, threadIdx.x)];
        if (has_team && format_is_quantised(part.of.weight.format))
            multiply_quantised(own, factor, book);
        else if (has_team)
            multiply_plain(own);
    }

    DEVICE void store(int row, int output) const
    {
        bool is_down = p.kind == PACKED_EXPERT_DOWN;
        int team_outputs = is_gated(p.kind) ? 2 : TEAM_ROWS, in_turn = output % plan.turn_outputs;
        auto terms = shared.sums[output / plan.turn_outputs] + in_turn / team_outputs * plan.row_warps;
        float sum = 0, up = 0;
#pragma unroll 4
        for (int i = 0; i < plan.row_warps * (is_down ? plan.n_teams : 1); i++) {
            sum += terms[i][in_turn % team_outputs][row];
            up += terms[i][2 + in_turn % 2][row];
        }
        sum = is_gated(p.kind) ? swiglu(sum, up, p.limit) : sum + bf16_to_float(earlier);
        if (part.of.out_is_f32)
            static_cast<float *>(part.of.out)[place_of(row, output)] = sum;
        else
            static_cast<bf16 *>(part.of.out)[place_of(row, output)] = to_bf16(sum);
    }
};

template <weight_format FAMILY, int ROWS>
__global__ void __launch_bounds__(THREADS, 1) stream_packed(const __grid_constant__ packed_product p)
{
    if (p.releases_early)
        pdl_launch_dependents();
    int index = 0;
    while ((int)blockIdx.x >= p.parts[index].end_block)
        index++;
    const packed_part &part = p.parts[index];
    int first_output = (blockIdx.x - (index ? p.parts[index - 1].end_block : 0)) * part.plan.block_outputs;
    packed_block<FAMILY, ROWS> block = {.p = p, .part = part, .first_output = first_output};
    if (block.is_padding()) {
        block.wait_for_inputs();
        return pdl_wait();
    }
    block.multiply();
    pdl_wait();
    __syncthreads();
    for (int i = threadIdx.x; i < block.n_outputs * (ROWS > 1 ? p.n_tokens : 1); i += THREADS)
        block.store(i / block.n_outputs, i % block.n_outputs);
}

/* ---- Planning ---- */

int room_for_stages(weight_format family, int n_tokens)
{
    return MAX_SHARED_BYTES - spread_book::n_bytes(family) -
           (int)(n_tokens > 1 ? sizeof(packed_shared<MAX_PACKED_ROWS>) : sizeof(packed_shared<1>));
}

/* Plans everything but block_outputs, with as many teams as leave room for two stages. */
packed_plan plan_turns(const matrix &weight, packed_kind kind, int top_k, int room)
{
    int row_warps = CEIL_DIV(weight.n_in, RUN_VALUES * LANES);
    int n_bundles = room / (TEAM_ROWS * (int)format_row_bytes(weight.format, weight.n_in));
    bool is_down = kind == PACKED_EXPERT_DOWN;
    int n_teams = is_down ? top_k : MAX(MIN(WARPS / row_warps, n_bundles / 2), 1);
    int n_pieces = is_down ? top_k : is_gated(kind) ? 2 : 1;
    return {row_warps, n_teams, n_pieces, TEAM_ROWS * n_teams / n_pieces,
            n_teams * row_warps > WARPS ? 0 : MIN(n_bundles / n_teams, MAX_STAGES)};
}

/* Gives each block about that many bytes of one matrix, and returns how many blocks it takes. */
int deal_outputs(packed_product &p, int64_t block_bytes)
{
    int n_blocks = 0;
    for (packed_part *part = p.parts; part < p.parts + p.n_parts; part++) {
        int cost = format_is_quantised(part->of.weight.format) ? 1 : 2; /* their loop is slower */
        part->plan.block_outputs = (int)MAX(block_bytes / (cost * part->layout.row_bytes), 1);
        part->end_block = n_blocks += CEIL_DIV(part->of.weight.n_out, part->plan.block_outputs);
    }
    return n_blocks;
}

bool has_few_turns(const packed_product &p)
{
    for (const packed_part *part = p.parts; part < p.parts + p.n_parts; part++)
        if (part->plan.block_outputs > MAX_TURNS * part->plan.turn_outputs)
            return false;
    return true;
}

/* Lays the blocks out in whole waves, and returns how many there are. */
int lay_out_blocks(packed_product &p, int wave_blocks)
{
    int64_t n_bytes = 0;
    for (const packed_part *part = p.parts; part < p.parts + p.n_parts; part++)
        n_bytes += (int64_t)part->of.weight.n_out * part->layout.row_bytes;
    for (int most = MAX(wave_blocks, p.n_parts);; most += wave_blocks) {
        int64_t block_bytes = CEIL_DIV(n_bytes, most);
        while (deal_outputs(p, block_bytes) > most)
            block_bytes += block_bytes / 256 + 1;
        if (has_few_turns(p))
            return p.parts[p.n_parts - 1].end_block;
    }
}

} // namespace

const char *unsupported_packed(const matrix &weight, packed_kind kind, int top_k)
{
    if (weight.format == FORMAT_FP8_BLOCK || weight.n_in % RUN_VALUES != 0)
        return "it takes no FP8 weights, and input widths that are a multiple of 32";
    bool is_plain = !format_is_quantised(weight.format);
    int room =
        room_for_stages(is_plain ? FORMAT_IQ2_S : weight.format, MAX_PACKED_ROWS); /* the largest book */
    return plan_turns(weight, kind, top_k, room).n_stages == 0 ? "the weights' rows are too long" : nullptr;
}

void run_packed(packed_product p, const op_context *context)
{
    int block_rows = p.ids ? 1 : p.n_tokens, room = room_for_stages(p.family, block_rows), stage_bytes = 0;
    for (packed_part *part = p.parts; part < p.parts + p.n_parts; part++) {
        part->layout = row_layout_of(part->of.weight.format, part->of.weight.n_in);
        part->plan = plan_turns(part->of.weight, p.kind, p.top_k, room);
    }
    int n_shares = p.kind == PACKED_EXPERT_GATED ? p.top_k : 1;
    dim3 grid(lay_out_blocks(p, MAX(context->device->n_sms / n_shares, 1)),
              p.ids ? p.n_tokens * n_shares : 1);
    for (packed_part *part = p.parts; part < p.parts + p.n_parts; part++) {
        packed_plan &plan = part->plan;
        plan.n_stages = MIN(plan.n_stages, CEIL_DIV(plan.block_outputs, plan.turn_outputs));
        stage_bytes = MAX(stage_bytes, plan.n_stages * plan.n_pieces * piece_bytes(*part));
    }
    p.down_share_bytes = ROUND_UP(CEIL_DIV(p.down_bytes, (int)grid.x), 16);
    launch_shape shape = {grid, THREADS, (size_t)(MAX_SHARED_BYTES - room + stage_bytes)};
    with_family(p.family, [&]<weight_format FAMILY>() {
        if constexpr (FAMILY > FORMAT_F16) {
            auto function = block_rows > 1 ? stream_packed<FAMILY, 2> : stream_packed<FAMILY, 1>;
            if constexpr (FAMILY == FORMAT_Q8_0)
                function = block_rows > 2 ? stream_packed<FAMILY, MAX_PACKED_ROWS> : function;
            launch(function, shape, p, context);
        }
    });
}
