/* A fused FP8 MoE layer for up to 8 tokens. Limit: memory bandwidth, and the latency of the routing.
 *
 * It takes three launches where the separate operations take eight: the router with the shared expert's gate
 * and up projections, the chosen experts' gate and up projections, and every down projection. The first two
 * are the small-M GEMM of small_m_gemm.cuh. No launch is spent on routing or on grouping the tokens by
 * expert, since each block repeats that for itself. None is spent on adding up the experts' results either: a
 * block of the last launch takes the same 16 rows of every down projection. */
#include "ops/gpu/hopper/small_m_gemm.cuh"
#include "ops/gpu/portable/route.cuh"

namespace
{

constexpr int MAX_TOP_K = 8, LANE_KEYS = FEW_EXPERTS / LANES;
/* The experts that a step uses are numbered in order, after the shared one. */
constexpr int SHARED_EXPERT = 0, MAX_USED = 1 + STREAM_ROWS * MAX_TOP_K;

struct moe_params {
    moe_args args;
    bf16 *inner; /* [used expert, token, gate.n_out]; only the rows of the tokens that chose an expert are set
                  */
    stream_plan gated_plan, router_plan;
    int n_router_blocks, block_router_tiles, block_shared_tiles;
    int n_down_stages;
};

DEVICE bf16 *inner_row(const moe_params &p, int used, int token)
{
    return p.inner + (used * p.args.shared.n_tokens + token) * p.args.shared.gate.n_out;
}

DEVICE const bf16 *token_row(const moe_params &p, int token)
{
    return static_cast<const bf16 *>(p.args.shared.x) + token * p.args.router.n_in;
}

/* ---- Routing ---- */

struct alignas(16) used_experts {
    float shares[MAX_USED][STREAM_ROWS];   /* of each token; 0 if it did not choose the expert */
    expert_pointers matrices[MAX_USED][2]; /* gate and up, or else down */
    uint32_t is_used[LANE_KEYS];           /* a bit for each of the model's experts */

    DEVICE int count_before(int expert) const
    {
        int count = 1;
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++)
            count += __popc(is_used[i] & (uint32_t)((1ULL << min(max(expert - i * LANES, 0), LANES)) - 1));
        return count;
    }

    DEVICE int count() const
    {
        return count_before(FEW_EXPERTS);
    }
};

/* The whole block routes the tokens, with a warp for each. */
class block_router
{
  public:
    /* This needs nothing of the step, so it may come before pdl_wait(). */
    DEVICE block_router(const moe_args &args, used_experts &used, const expert_pointers *first_table,
                        const expert_pointers *second_table)
        : route(args.route), used(used), tables{first_table, second_table}
    {
        const int LINE_ENTRIES = 128 / sizeof(expert_pointers);
        is_real = token() < route.batch.n_tokens && route.batch.token_info[token()].slot != NO_SLOT;
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++)
            biases[i] = route.bias[own_expert(i)];
        if (int entry = (int)threadIdx.x / 2 * LINE_ENTRIES; entry < route.n_experts)
            prefetch_line((threadIdx.x % 2 ? second_table : first_table) + entry);
        for (int i = threadIdx.x; i < MAX_USED * STREAM_ROWS; i += blockDim.x)
            used.shares[i / STREAM_ROWS][i % STREAM_ROWS] = i < route.batch.n_tokens ? 1.0F : 0.0F;
        if (threadIdx.x < LANE_KEYS)
            used.is_used[threadIdx.x] = 0;
        __syncthreads();
    }

    /* Fills `used`, except for the shared expert's matrices. Lane k of a token's warp gets its pick k. */
    DEVICE expert_pick pick()
    {
        expert_pick own = {NO_EXPERT, 0};
        if (is_real) {
            const float *logits = route.logits + token() * route.n_experts;
            float own_logits[LANE_KEYS];
#pragma unroll
            for (int i = 0; i < LANE_KEYS; i++)
                own_logits[i] = logits[own_expert(i)];
            uint32_t keys[LANE_KEYS];
#pragma unroll
            for (int i = 0; i < LANE_KEYS; i++)
                keys[i] = i * LANES + lane() < route.n_experts ? expert_key(own_logits[i], biases[i]) : 0;
            own = pick_experts(keys, logits, route);
        }
        expert_pointers first = {}, second = {};
        if (own.id != NO_EXPERT) {
            first = tables[0][own.id], second = tables[1][own.id];
            atomicOr(&used.is_used[own.id / LANES], 1U << own.id % LANES);
        }
        __syncthreads();
        if (own.id != NO_EXPERT) {
            int index = used.count_before(own.id);
            used.shares[index][token()] = own.share;
            used.matrices[index][0] = first, used.matrices[index][1] = second;
        }
        __syncthreads();
        return own;
    }

  private:
    const route_args &route;
    used_experts &used;
    const expert_pointers *tables[2];
    float biases[LANE_KEYS];
    bool is_real;

    static DEVICE int token()
    {
        return threadIdx.x / LANES;
    }

    static DEVICE int lane()
    {
        return threadIdx.x % LANES;
    }

    DEVICE int own_expert(int i) const
    {
        return min(i * LANES + lane(), route.n_experts - 1);
    }
};

/* ---- Gate and up ---- */

/* `tokens` lists the job's tokens, in four bits each. */
template <bool STAGES_INPUTS>
DEVICE void stream_gated(const moe_params &p, const stream_job &job, int used, uint32_t tokens, float limit)
{
    auto token = [&](int row) { return (int)(tokens >> 4 * row & 15); };
    stream_in_format<STAGES_INPUTS, true, true>(
        p.gated_plan, job, [&](int row) { return token_row(p, token(row)); },
        [&](int row, int column, float gate, float up) {
            inner_row(p, used, token(row))[column] = to_bf16(swiglu(gate, up, limit));
        });
}

template <bool STAGES_INPUTS>
STREAM_KERNEL router_and_shared(const __grid_constant__ moe_params p)
{
    pdl_launch_dependents();
    const mlp_args &shared = p.args.shared;
    int n_tokens = shared.n_tokens;
    if (int block = (int)blockIdx.x - p.n_router_blocks; block >= 0) {
        const uint32_t ALL_TOKENS = 0x76543210;
        int first = block * p.block_shared_tiles;
        int n_tiles = min(p.block_shared_tiles, shared.gate.n_out / TILE_OUTPUTS<true> - first);
        stream_gated<STAGES_INPUTS>(p, {shared.gate, shared.up, first, n_tiles, n_tokens, n_tokens},
                                    SHARED_EXPERT, ALL_TOKENS, shared.limit);
        return;
    }
    const matrix &router = p.args.router;
    int first = blockIdx.x * p.block_router_tiles;
    int n_tiles = min(p.block_router_tiles, CEIL_DIV(router.n_out, TILE_ROWS) - first);
    stream_in_format<STAGES_INPUTS, false, false>(
        p.router_plan, {router, {}, first, n_tiles, n_tokens, n_tokens},
        [&](int row) { return token_row(p, row); },
        [&](int row, int column, float logit, float) {
            const_cast<float *>(p.args.route.logits)[row * router.n_out + column] = logit;
        });
}

template <bool STAGES_INPUTS>
STREAM_KERNEL chosen_gated(const __grid_constant__ moe_params p)
{
    const experts_args &routed = p.args.routed;
    const route_args &route = p.args.route;
    auto &used = *shared_at<used_experts>(p.gated_plan.reserved_offset());
    block_router router(p.args, used, routed.gate.table, routed.up.table);
    pdl_wait();
    pdl_launch_dependents();

    expert_pick pick = router.pick();
    int warp = threadIdx.x / LANES, lane = threadIdx.x % LANES;
    if (blockIdx.x == 0 && warp < routed.n_tokens && lane < route.top_k)
        route.ids[warp * route.top_k + lane] = pick.id,
                                       route.topk_weights[warp * route.top_k + lane] = pick.share;

    for_own_jobs<true>(routed.gate.arena, used.count() - 1, [&](int index, int first_tile, int n_tiles) {
        stream_job job = {routed.gate.arena, routed.up.arena, first_tile, n_tiles};
        const expert_pointers *matrices = used.matrices[1 + index];
        job.weight.data = matrices[0].data, job.weight.scales = matrices[0].scales;
        job.up.data = matrices[1].data, job.up.scales = matrices[1].scales;
        uint32_t tokens = 0;
#pragma unroll
        for (int token = 0; token < STREAM_ROWS; token++)
            if (used.shares[1 + index][token] != 0)
                tokens |= token << 4 * job.n_tokens++;
        job.n_inputs = job.n_tokens;
        if (job.n_tokens > 0)
            stream_gated<STAGES_INPUTS>(p, job, 1 + index, tokens, routed.limit);
    });
}

/* ---- Down. The block's warps take turns over the chunks of its tile, expert after expert. ---- */

constexpr int DOWN_WARPS = STREAM_ROWS, DOWN_THREADS = DOWN_WARPS * LANES;
constexpr int WARP_WEIGHT_BYTES = TILE_ROWS * CHUNK_BYTES;
constexpr int INPUT_STRIDE = CHUNK_BYTES * sizeof(bf16) + 16; /* The padding spreads the tokens over banks. */

/* A warp's part of a stage has a chunk of weights, and then each token's inputs to it. After the stages come
 * the block's used_experts, and then the scales of its tile in each of those. */
HOST_DEVICE int warp_stage_bytes(int n_tokens)
{
    return WARP_WEIGHT_BYTES + ROUND_UP(n_tokens * INPUT_STRIDE, CHUNK_BYTES);
}

/* A warp's position in the series of chunks. */
struct down_cursor {
    int used = 0, chunk = 0;

    DEVICE void advance(int n_turns, int row_chunks)
    {
        for (chunk += n_turns; chunk >= row_chunks; chunk -= row_chunks)
            used++;
    }
};

/* A load that was issued only one turn ahead would set the pace, so everything comes through the ring. */
class down_stream
{
  public:
    DEVICE down_stream(const moe_params &p, used_experts &used)
        : p(p), used(used), scales(reinterpret_cast<float *>(&used + 1)), n_used(used.count()),
          row_chunks(p.args.shared.down.n_in / CHUNK_BYTES),
          own_bytes(warp_stage_bytes(p.args.shared.n_tokens)), stage(threadIdx.x / LANES * own_bytes)
    {
        requested.advance(threadIdx.x / LANES, row_chunks);
        multiplied = requested;
#pragma unroll 1
        for (int i = 0; i < p.n_down_stages; i++, next_stage(), requested.advance(DOWN_WARPS, row_chunks))
            request_weights();
        for (int i = threadIdx.x; i < n_used * row_chunks; i += DOWN_THREADS)
            scales[i] = HALF_OF_FP8_BIAS *
                        used.matrices[i / row_chunks][0]
                            .scales[blockIdx.x * TILE_ROWS / FP8_BLOCK * row_chunks + i % row_chunks];
        __syncthreads();
    }

    /* It must follow pdl_wait(). The sums are laid out as weight_stream's are. */
    DEVICE void multiply_all(float (&sums)[4])
    {
        const uint32_t FACTOR = (127 + 60) * 0x00800080U; /* HALF_OF_FP8_BIAS, twice in BF16 */
        requested = multiplied;
#pragma unroll 1
        for (int i = 0; i < p.n_down_stages; i++, next_stage(), requested.advance(DOWN_WARPS, row_chunks)) {
            request_inputs();
            cp_async_commit();
        }
#pragma unroll 1
        for (; multiplied.used < n_used; multiplied.advance(DOWN_WARPS, row_chunks)) {
            /* A token that did not choose the expert gets zeros. */
            const float *shares = used.shares[multiplied.used];
            bool is_chosen = shares[lane_group()] != 0;
            float scale = scales[multiplied.used * row_chunks + multiplied.chunk];
            float factors[] = {scale * shares[threadIdx.x % 4 * 2], scale * shares[threadIdx.x % 4 * 2 + 1]};
            cp_async_wait_all_but(p.n_down_stages - 1);
            warp_barrier();
            uint4 x[2][2], weights[2][2];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                weights[i / 2][i % 2] = *piece_at(lane_group() + i % 2 * 8, threadIdx.x % 4 + 4 * (i / 2));
                x[i / 2][i % 2] =
                    multiply_bf16x8(load_16_bytes_if(is_chosen, inputs_of(lane_group()) +
                                                                    threadIdx.x % 4 * 2 + i / 2 * 8 + i % 2),
                                    FACTOR);
            }
            warp_barrier();
            request_weights();
            request_inputs();
            cp_async_commit();
            next_stage();
            requested.advance(DOWN_WARPS, row_chunks);
            float unscaled[2][4] = {};
            add_piece_in_bf16(unscaled[0], weights[0][0], weights[0][1], x[0]);
            add_piece_in_bf16(unscaled[1], weights[1][0], weights[1][1], x[1]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[i] += (unscaled[0][i] + unscaled[1][i]) * factors[i % 2];
        }
    }

  private:
    const moe_params &p;
    const used_experts &used;
    float *scales; /* [used expert, chunk] */
    int n_used, row_chunks, own_bytes;
    int stage; /* the offset in shared memory of the warp's part of it */
    down_cursor requested, multiplied;

    DEVICE void next_stage()
    {
        int ring_bytes = p.n_down_stages * DOWN_WARPS * own_bytes;
        stage += DOWN_WARPS * own_bytes;
        stage -= stage >= ring_bytes ? ring_bytes : 0;
    }

    /* Odd rows swap their halves, as in weight_stream. */
    DEVICE uint4 *piece_at(int tile_row, int piece) const
    {
        return shared_at(stage + tile_row * CHUNK_BYTES + (piece ^ tile_row % 2 * 4) * 16);
    }

    DEVICE uint4 *inputs_of(int token) const
    {
        return shared_at(stage + WARP_WEIGHT_BYTES + token * INPUT_STRIDE);
    }

    DEVICE void request_weights()
    {
        if (requested.used >= n_used)
            return;
        int row = threadIdx.x % LANES / 8, row_bytes = row_chunks * CHUNK_BYTES;
        auto from = static_cast<const uint8_t *>(used.matrices[requested.used][0].data) +
                    ((blockIdx.x * TILE_ROWS + row) * row_bytes + requested.chunk * CHUNK_BYTES +
                     threadIdx.x % 8 * 16);
#pragma unroll
        for (int i = 0; i < 4; i++)
            cp_async(piece_at(row, threadIdx.x % 8) + i * 4 * CHUNK_BYTES / 16, from + i * 4 * row_bytes);
    }

    /* Half of the warp copies a token's inputs. */
    DEVICE void request_inputs()
    {
        if (requested.used >= n_used)
            return;
        int first_token = threadIdx.x % LANES / 16;
        const bf16 *from =
            inner_row(p, requested.used, first_token) + requested.chunk * CHUNK_BYTES + threadIdx.x % 16 * 8;
#pragma unroll
        for (int i = 0; i < STREAM_ROWS; i += 2)
            if (used.shares[requested.used][first_token + i] != 0)
                cp_async(inputs_of(first_token + i) + threadIdx.x % 16, from + i * row_chunks * CHUNK_BYTES);
    }
};

/* The logits may be read before pdl_wait(), since chosen_gated() released this launch after its own. */
__global__ void __launch_bounds__(DOWN_THREADS, 3) all_down(const __grid_constant__ moe_params p)
{
    pdl_launch_dependents();
    const mlp_args &shared = p.args.shared;
    int own_bytes = warp_stage_bytes(shared.n_tokens);
    auto &used = *shared_at<used_experts>(p.n_down_stages * DOWN_WARPS * own_bytes);
    if (threadIdx.x == 0)
        used.matrices[SHARED_EXPERT][0] = {shared.down.data, shared.down.scales};
    block_router(p.args, used, p.args.routed.down.table, p.args.routed.down.table).pick();
    down_stream weights(p, used);
    pdl_wait();

    float sums[4] = {};
    weights.multiply_all(sums);
    /* Each warp leaves its sums in its own first stage, as [token, row]. */
    float *own = shared_at<float>(threadIdx.x / LANES * own_bytes);
#pragma unroll
    for (int i = 0; i < 4; i++)
        own[(threadIdx.x % 4 * 2 + i % 2) * TILE_ROWS + i / 2 * 8 + lane_group()] = sums[i];
    __syncthreads();
    if (int token = threadIdx.x / TILE_ROWS; token < shared.n_tokens) {
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < DOWN_WARPS; warp++)
            sum += shared_at<float>(warp * own_bytes)[threadIdx.x];
        static_cast<bf16 *>(
            shared.out)[token * shared.down.n_out + blockIdx.x * TILE_ROWS + threadIdx.x % TILE_ROWS] =
            to_bf16(sum);
    }
}

/* ---- Launching ---- */

bf16 *carve(scratch_carver &scratch, const void *untyped)
{
    const auto &args = *static_cast<const moe_args *>(untyped);
    size_t n_tokens = args.shared.n_tokens;
    return scratch.take<bf16>((1 + n_tokens * args.route.top_k) * n_tokens * args.shared.gate.n_out);
}

size_t scratch_bytes(const void *args, const op_context *)
{
    scratch_carver scratch;
    carve(scratch, args);
    return scratch.n_bytes;
}

/* How many tiles a block makes depends on the routing. */
stream_plan plan_chosen(const moe_args &args, const op_context *context)
{
    const int MANY_TILES = 16;
    return plan_stream(args.routed.gate.arena, args.shared.n_tokens, MANY_TILES, context,
                       sizeof(used_experts));
}

/* The router's tiles are few, and everything waits for them, so they are spread out first. */
template <bool STAGES_INPUTS>
void launch_router_and_shared(moe_params p, const op_context *context)
{
    const moe_args &args = p.args;
    int n_sms = context->device->n_sms, n_tokens = args.shared.n_tokens;
    int router_tiles = CEIL_DIV(args.router.n_out, TILE_ROWS),
        shared_tiles = args.shared.gate.n_out / TILE_OUTPUTS<true>;
    p.block_router_tiles = CEIL_DIV(router_tiles, CEIL_DIV(n_sms, 4));
    p.n_router_blocks = CEIL_DIV(router_tiles, p.block_router_tiles);
    p.block_shared_tiles = CEIL_DIV(shared_tiles, MAX(n_sms - p.n_router_blocks, 1));
    p.router_plan = plan_stream(args.router, n_tokens, p.block_router_tiles, context);
    p.gated_plan = plan_stream(args.shared.gate, n_tokens, p.block_shared_tiles, context);
    launch(router_and_shared<STAGES_INPUTS>,
           {dim3(p.n_router_blocks + CEIL_DIV(shared_tiles, p.block_shared_tiles)), STREAM_THREADS,
            MAX(p.router_plan.shared_bytes(), p.gated_plan.shared_bytes())},
           p, context);
}

int down_shared_bytes(const moe_args &args, int n_stages)
{
    int n_tokens = args.shared.n_tokens,
        n_scales = (1 + n_tokens * args.route.top_k) * count_chunks(args.shared.down);
    return n_stages * DOWN_WARPS * warp_stage_bytes(n_tokens) +
           (int)(sizeof(used_experts) + n_scales * sizeof(float));
}

/* The rings are as deep as lets all blocks be resident at once. */
void launch_down(moe_params p, const op_context *context)
{
    const int DRIVER_BYTES = 1024; /* of shared memory, for each block */
    int n_blocks = p.args.shared.down.n_out / TILE_ROWS;
    int block_bytes = capabilities_of(context).sm_shared_bytes / CEIL_DIV(n_blocks, context->device->n_sms);
    int n_fitting = (block_bytes - DRIVER_BYTES - down_shared_bytes(p.args, 0)) /
                    (DOWN_WARPS * warp_stage_bytes(p.args.shared.n_tokens));
    p.n_down_stages = MIN(MAX(n_fitting, MIN_STAGES), MAX_STAGES);
    launch(all_down, {dim3(n_blocks), DOWN_THREADS, (size_t)down_shared_bytes(p.args, p.n_down_stages)}, p,
           context);
}

template <bool STAGES_INPUTS>
void launch_all(const void *untyped, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    moe_params p = {*static_cast<const moe_args *>(untyped), carve(scratch, untyped)};
    launch_router_and_shared<STAGES_INPUTS>(p, context);
    p.gated_plan = plan_chosen(p.args, context);
    launch(chosen_gated<STAGES_INPUTS>,
           {dim3(context->device->n_sms), STREAM_THREADS, p.gated_plan.shared_bytes()}, p, context);
    launch_down(p, context);
}

void run(const void *args, const op_context *context)
{
    (stages_inputs(context) ? launch_all<true> : launch_all<false>)(args, context);
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const moe_args *>(untyped);
    if (const char *reason = require_mma_sync(context))
        return reason;
    /* With the shared memory of sm_89 or sm_120, it is no faster than the separate operations. */
    if (capabilities_of(context).has_fp8 && !stages_inputs(context))
        return "it needs more shared memory";
    if (const char *reason = require_nondeterministic(context))
        return reason;
    if (const char *reason = unsupported_fused_moe(args))
        return reason;
    if (args.shared.gate.n_out != args.routed.gate.arena.n_out || args.shared.gate.n_out % FP8_BLOCK)
        return "all experts need one width, a multiple of 128";
    if (args.route.n_experts > FEW_EXPERTS || args.route.top_k > MAX_TOP_K)
        return "too many experts";
    if (const char *reason = unsupported_stream(args.router, args.shared.gate, args.shared.n_tokens, context))
        return reason;
    if (plan_chosen(args, context).n_stages == 0)
        return "the batch has too many tokens";
    return require_shared_bytes(down_shared_bytes(args, MIN_STAGES), context);
}

} // namespace

extern const kernel hopper_moe_stream = {OP_MOE, "hopper/stream", 10, unsupported_reason, scratch_bytes, run};
