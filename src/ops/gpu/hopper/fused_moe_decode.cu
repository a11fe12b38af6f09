/* A fused FP8 MoE layer for the decode of one token. Limit: latency, and then memory bandwidth. See
 * fp8_gemv.cuh.
 *
 * There are three launches: the router with the shared expert's gate and up projections, the chosen experts'
 * gate and up projections, and every down projection. Each takes about half of an SM, so that the next can
 * start beside it. No launch is spent on top-k routing, since each block repeats that for itself. */
#include "ops/gpu/hopper/fp8_gemv.cuh"
#include "ops/gpu/portable/route.cuh"

namespace
{

constexpr int MAX_THREADS = MAX_ROW_WARPS * LANES;
constexpr int MAX_INNER_WIDTH = BATCH_PAIRS * SPAN_BYTES;
constexpr int ROUTER_ROWS = 3; /* for each block */
constexpr int LANE_KEYS = FEW_EXPERTS / LANES;

struct moe_params {
    moe_args args;
    uint32_t *keys; /* [n_experts] */
    bf16 *inner;    /* [top_k + 1, gate.n_out]; the shared expert's is the last */
    row_plan plan;
    int block_rows; /* of weights */
};

DEVICE void load_keys(uint32_t (&keys)[LANE_KEYS], const moe_params &p)
{
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        int expert = i * LANES + (int)threadIdx.x % LANES;
        keys[i] = expert < p.args.route.n_experts ? p.keys[expert] : 0;
    }
}

/* ---- Gate and up. A warp has one span of every row, and a block's rows have one row of scales. ---- */

DEVICE int first_input()
{
    return threadIdx.x * LANE_INPUTS;
}

DEVICE bool has_inputs(const moe_args &args)
{
    return first_input() < args.router.n_in;
}

DEVICE lane_inputs load_inputs(const moe_args &args, const void *row)
{
    lane_inputs loaded;
    loaded.load(static_cast<const bf16 *>(row) + first_input(), has_inputs(args));
    return loaded;
}

class gated_rows
{
  public:
    DEVICE explicit gated_rows(const moe_params &p)
        : p(p), first_row(blockIdx.x * p.block_rows), n_rows(first_row < shape().n_out ? p.block_rows : 0),
          first_byte(opaque(first_row * shape().n_in + first_input())),
          first_scale(opaque(first_row / FP8_BLOCK * (shape().n_in / FP8_BLOCK) + first_input() / FP8_BLOCK)),
          weights(p.plan, n_rows / BATCH_PAIRS)
    {
    }

    DEVICE void start(expert_pointers gate, expert_pointers up)
    {
        if (n_rows > 0 && has_inputs(p.args))
            gate_scale = gate.scales[first_scale], up_scale = up.scales[first_scale];
        auto own_bytes = [&](const void *data) { return static_cast<const uint8_t *>(data) + first_byte; };
        weights.start(own_bytes(gate.data), own_bytes(up.data), shape().n_in, BATCH_PAIRS * shape().n_in,
                      has_inputs(p.args));
    }

    /* It ends with a barrier, and then stores the results. */
    DEVICE void multiply(const lane_inputs &inputs, int choice, float limit)
    {
        lane_inputs x[] = {inputs};
        float scale = scale_to_f16(x[0].values);
        const float of_gate[] = {gate_scale * scale}, of_up[] = {up_scale * scale};
#pragma unroll 1
        for (int row = 0; row < n_rows; row += BATCH_PAIRS) {
            weights.multiply_batch(x, of_gate, of_up);
        }
        __syncthreads();
        for (unsigned row = threadIdx.x; row < (unsigned)n_rows; row += blockDim.x) {
            int batch = row / BATCH_PAIRS, pair = row % BATCH_PAIRS;
            float gate = p.plan.total<1>(batch, pair, 0), up = p.plan.total<1>(batch, BATCH_PAIRS + pair, 0);
            p.inner[choice * shape().n_out + first_row + row] = to_bf16(swiglu(gate, up, limit));
        }
    }

  private:
    const moe_params &p;
    int first_row, n_rows;
    unsigned first_byte, first_scale;
    float gate_scale = 0, up_scale = 0;
    row_stream<1> weights;

    DEVICE const matrix &shape() const
    {
        return p.args.shared.gate;
    }
};

DEVICE float dot(const lane_inputs &a, const lane_inputs &b)
{
    float sums[2] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float left[8], right[8];
        unpack_bf16x8(a.values[half], left), unpack_bf16x8(b.values[half], right);
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums[half] += left[i] * right[i];
    }
    return sums[0] + sums[1];
}

__global__ void __launch_bounds__(MAX_THREADS, 2) router_and_shared(const __grid_constant__ moe_params p)
{
    __shared__ float router_sums[ROUTER_ROWS][MAX_ROW_WARPS];
    pdl_launch_dependents();
    const moe_args &args = p.args;
    auto expert = [&](int row) { return min((int)blockIdx.x * ROUTER_ROWS + row, args.route.n_experts - 1); };
    lane_inputs router[ROUTER_ROWS];
#pragma unroll
    for (int row = 0; row < ROUTER_ROWS; row++)
        router[row] =
            load_inputs(args, static_cast<const bf16 *>(args.router.data) + expert(row) * args.router.n_in);
    /* The last threads take the router's rows, since the first are storing the shared expert's. */
    int own_row = blockDim.x - 1 - threadIdx.x;
    bool has_logit = own_row < ROUTER_ROWS && (int)blockIdx.x * ROUTER_ROWS + own_row < args.route.n_experts;
    float bias = has_logit ? args.route.bias[expert(own_row)] : 0;
    gated_rows shared(p);
    shared.start({args.shared.gate.data, args.shared.gate.scales},
                 {args.shared.up.data, args.shared.up.scales});
    pdl_wait();

    lane_inputs x = load_inputs(args, args.shared.x);
#pragma unroll
    for (int row = 0; row < ROUTER_ROWS; row++)
        if (float sum = lanes_sum(dot(router[row], x)); threadIdx.x % LANES == 0)
            router_sums[row][threadIdx.x / LANES] = sum;
    shared.multiply(x, args.route.top_k, args.shared.limit);
    if (has_logit) {
        float logit = 0;
#pragma unroll
        for (int warp = 0; warp < MAX_ROW_WARPS; warp++)
            logit += warp < p.plan.n_warps ? router_sums[own_row][warp] : 0;
        const_cast<float *>(args.route.logits)[expert(own_row)] = logit;
        p.keys[expert(own_row)] = expert_key(logit, bias);
    }
}

/* Row y of the grid works on the token's y-th expert. */
__global__ void __launch_bounds__(MAX_THREADS, 2) chosen_gated(const __grid_constant__ moe_params p)
{
    __shared__ expert_pointers chosen[2];
    const experts_args &args = p.args.routed;
    expert_pointers *tables =
        shared_memory<expert_pointers>(); /* This memory is free until the ring starts. */
    for (int i = threadIdx.x; i < args.n_experts; i += blockDim.x)
        tables[2 * i] = args.gate.table[i], tables[2 * i + 1] = args.up.table[i];
    gated_rows rows(p);
    __syncthreads();
    pdl_wait();

    lane_inputs x = load_inputs(p.args, args.x);
    if (threadIdx.x < LANES) {
        uint32_t keys[LANE_KEYS];
        load_keys(keys, p);
        int expert = 0;
        for (unsigned k = 0; k <= blockIdx.y; k++)
            expert = take_best(keys, threadIdx.x);
        if (threadIdx.x < 2)
            chosen[threadIdx.x] = tables[2 * expert + threadIdx.x];
    }
    __syncthreads();
    pdl_launch_dependents(); /* This lets the down projection start to load its weights. */
    rows.start(chosen[0], chosen[1]);
    rows.multiply(x, blockIdx.y, args.limit);
}

/* ---- Down. A warp has one expert's part of the block's rows, which is one run of bytes. ---- */

struct listed_expert {
    expert_pointers matrix;
    expert_pick pick;
};

/* Lists the chosen experts and then the shared one. It makes only one trip to memory, which the previous
 * launch is keeping busy, by first copying every expert's pointers into the ring's memory. */
DEVICE void list_experts(listed_expert *listed, const moe_params &p)
{
    const moe_args &args = p.args;
    uint32_t keys[LANE_KEYS];
    load_keys(keys, p);
    bool is_padding = args.route.batch.token_info[0].slot == NO_SLOT;
    expert_pointers *table = shared_memory<expert_pointers>();
    float *logits = reinterpret_cast<float *>(table + args.route.n_experts);
    for (int i = threadIdx.x; i < args.route.n_experts; i += blockDim.x) {
        float logit = args.route.logits[i];
        table[i] = args.routed.down.table[i], logits[i] = logit;
    }
    __syncthreads();
    if (threadIdx.x < LANES) {
        expert_pick pick = pick_experts(keys, logits, args.route);
        if ((int)threadIdx.x < args.route.top_k)
            listed[threadIdx.x] = {table[pick.id], is_padding ? expert_pick{NO_EXPERT, 0} : pick};
        if ((int)threadIdx.x == args.route.top_k)
            listed[threadIdx.x] = {{args.shared.down.data, args.shared.down.scales}, {NO_EXPERT, 1}};
    }
    __syncthreads();
}

/* Long rows take more than half of the registers, which keeps a second block off the SM. */
template <unsigned N_IN>
__global__ void __maxnreg__(N_IN > SPAN_BYTES ? 112 : 88) all_down(const __grid_constant__ moe_params p)
{
    constexpr unsigned ROW_SPANS = CEIL_DIV(N_IN, SPAN_BYTES), PARTS = CEIL_DIV(SPAN_BYTES, N_IN);
    constexpr unsigned BATCH_ROWS = BATCH_BYTES / N_IN;
    __shared__ listed_expert listed[MAX_ROW_WARPS];
    pdl_launch_dependents();
    const moe_args &args = p.args;
    list_experts(listed, p);
    unsigned first_row = blockIdx.x * p.block_rows,
             n_rows = min(p.block_rows, args.router.n_in - (int)first_row);
    unsigned choice = threadIdx.x / LANES, own_byte = threadIdx.x % LANES * LANE_INPUTS;
    row_stream<PARTS> weights(p.plan, n_rows / BATCH_ROWS);

    listed_expert own = listed[choice];
    /* The block's rows may reach into a second row of scales. */
    auto own_input = [&](int span) { return (span * SPAN_BYTES + own_byte) % N_IN; };
    auto scale_at = [&](unsigned row, int span) {
        return own.matrix.scales[row / FP8_BLOCK * (N_IN / FP8_BLOCK) + own_input(span) / FP8_BLOCK];
    };
    float scales[ROW_SPANS], later_scales[ROW_SPANS];
#pragma unroll
    for (unsigned span = 0; span < ROW_SPANS; span++)
        scales[span] = scale_at(first_row, span), later_scales[span] = scale_at(first_row + n_rows - 1, span);
    auto first = static_cast<const uint8_t *>(own.matrix.data) + (first_row * N_IN + own_byte);
    weights.start(first, first + BATCH_BYTES / 2, SPAN_BYTES, BATCH_BYTES, true);
    pdl_wait();

    lane_inputs x[ROW_SPANS];
#pragma unroll
    for (unsigned span = 0; span < ROW_SPANS; span++)
        x[span].load(p.inner + choice * N_IN + own_input(span));
#pragma unroll
    for (unsigned span = 0; span < ROW_SPANS; span++) {
        float scale = own.pick.share * scale_to_f16(x[span].values);
        scales[span] *= scale, later_scales[span] *= scale;
    }
#pragma unroll 1
    for (unsigned row = first_row; row < first_row + n_rows;) {
        weights.multiply_batch(x, scales, scales);
        if ((row += BATCH_ROWS) % FP8_BLOCK == 0)
#pragma unroll
            for (unsigned span = 0; span < ROW_SPANS; span++)
                scales[span] = later_scales[span];
    }
    __syncthreads();

    for (unsigned row = threadIdx.x; row < n_rows; row += blockDim.x) {
        float sum = 0;
#pragma unroll
        for (unsigned span = 0; span < ROW_SPANS; span++)
            sum += p.plan.total<PARTS>(row / BATCH_ROWS, row * N_IN / SPAN_BYTES % BATCH_SPANS + span,
                                       row % PARTS);
        static_cast<bf16 *>(args.shared.out)[first_row + row] = to_bf16(sum);
    }
    if (blockIdx.x == 0 && (int)threadIdx.x < args.route.top_k)
        args.route.ids[threadIdx.x] = listed[threadIdx.x].pick.id,
        args.route.topk_weights[threadIdx.x] = listed[threadIdx.x].pick.share;
}

/* ---- Launching ---- */

moe_params carve(scratch_carver &scratch, const void *untyped)
{
    const auto &args = *static_cast<const moe_args *>(untyped);
    return {args, scratch.take<uint32_t>(args.route.n_experts),
            scratch.take<bf16>((size_t)(args.route.top_k + 1) * args.shared.gate.n_out)};
}

size_t scratch_bytes(const void *args, const op_context *)
{
    scratch_carver scratch;
    carve(scratch, args);
    return scratch.n_bytes;
}

/* A block takes the fewest rows with which no SM gets two blocks. The count must divide a block of scales. */
void plan_gated(moe_params &p, int n_rows, const op_context *context)
{
    p.block_rows = BATCH_PAIRS;
    while (p.block_rows < FP8_BLOCK && n_rows / p.block_rows > context->device->n_sms)
        p.block_rows *= 2;
    p.plan = plan_rows(CEIL_DIV(p.args.router.n_in, SPAN_BYTES), p.block_rows / BATCH_PAIRS, 1, context);
}

void plan_down(moe_params &p, const op_context *context)
{
    int n_in = p.args.shared.down.n_in, batch_rows = BATCH_BYTES / n_in;
    p.block_rows = MIN(ROUND_UP(CEIL_DIV(p.args.router.n_in, context->device->n_sms), batch_rows), FP8_BLOCK);
    p.plan =
        plan_rows(p.args.route.top_k + 1, p.block_rows / batch_rows, CEIL_DIV(SPAN_BYTES, n_in), context);
}

/* The shared expert's launch takes no more than the chosen experts'. */
size_t most_shared_bytes(const moe_args &args, const op_context *context)
{
    const size_t STATIC_BYTES = 512;
    moe_params gated = {args}, down = {args};
    plan_gated(gated, args.route.top_k * args.shared.gate.n_out, context);
    plan_down(down, context);
    return MAX(gated.plan.shared_bytes, down.plan.shared_bytes) + STATIC_BYTES;
}

template <int N_IN = FP8_BLOCK>
void launch_down(moe_params p, const op_context *context)
{
    if constexpr (N_IN < MAX_INNER_WIDTH)
        if (p.args.shared.down.n_in > N_IN)
            return launch_down<2 * N_IN>(p, context);
    int width = p.args.router.n_in;
    plan_down(p, context);
    launch(all_down<N_IN>, {dim3(CEIL_DIV(width, p.block_rows)), p.plan.n_warps * LANES, p.plan.shared_bytes},
           p, context);
}

void run(const void *untyped, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    moe_params p = carve(scratch, untyped);
    int inner = p.args.shared.gate.n_out, top_k = p.args.route.top_k, n_experts = p.args.route.n_experts;
    plan_gated(p, inner, context);
    int n_blocks = MAX(inner / p.block_rows, CEIL_DIV(n_experts, ROUTER_ROWS));
    launch(router_and_shared, {dim3(n_blocks), p.plan.n_warps * LANES, p.plan.shared_bytes}, p, context);

    plan_gated(p, top_k * inner, context);
    bool is_long =
        p.plan.n_batches > 2 * p.plan.n_stages; /* For long jobs, spreading evenly over the SMs gains more
                                                   than starting the down projection early. */
    launch(chosen_gated,
           {dim3(inner / p.block_rows, top_k), p.plan.n_warps * LANES,
            MAX(is_long ? over_half_an_sm(context) : 0, p.plan.shared_bytes)},
           p, context);
    launch_down(p, context);
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const moe_args *>(untyped);
    if (const char *reason = require_fp8(context))
        return reason;
    if (const char *reason = require_nondeterministic(context))
        return reason;
    if (args.shared.n_tokens > 1)
        return "it takes one token";
    if (const char *reason = unsupported_fused_moe(args))
        return reason;
    int width = args.router.n_in, inner = args.shared.gate.n_out;
    if (width % FP8_BLOCK || width > MAX_ROW_WARPS * SPAN_BYTES)
        return "the hidden width must be a multiple of 128, up to 6,144";
    if (inner != args.routed.gate.arena.n_out || inner < FP8_BLOCK || inner > MAX_INNER_WIDTH ||
        inner & (inner - 1))
        return "all experts need one width, a power of two from 128 to 2,048";
    if (args.route.n_experts > FEW_EXPERTS || args.route.top_k >= MAX_ROW_WARPS)
        return "too many experts";
    return require_shared_bytes(most_shared_bytes(args, context), context);
}

} // namespace

extern const kernel hopper_moe_row = {OP_MOE, "hopper/row", 20, unsupported_reason, scratch_bytes, run};
