/* Kimi delta attention as the plain recurrence, for decode, verify and prefill alike.
 *
 * Short runs are bound by reading and writing the state, and long ones by the recurrence's latency. A block
 * keeps one head's state in registers throughout. It takes tokens in batches: all threads convolve and
 * normalise them into shared memory, and then the recurrence passes through them with no barrier, since eight
 * neighbouring lanes hold all the key channels of their four value channels. */
#include "ops/gpu/math.cuh"

namespace
{

constexpr int HEAD_DIM = 128, TAPS = 4, HISTORY = TAPS - 1;
constexpr int THREADS = 256, BATCH_ROWS = 16;
constexpr int KEY_LANES = 8, LANE_KEYS = HEAD_DIM / KEY_LANES, LANE_VALUES = 4;
constexpr int ROW_LANES = THREADS / BATCH_ROWS, ROW_CHANNELS = HEAD_DIM / ROW_LANES;
constexpr float QUERY_SCALE = 0.08838834764831845F; /* 1 / sqrt(HEAD_DIM) */
constexpr float UNIT_EPS = 1e-6F;

/* The thirds of a row of qkv, and what the forget gate leaves of the state. */
enum { QUERY, KEY, VALUE, N_PARTS, FADE = N_PARTS };

struct batch_memory {
    float rows[BATCH_ROWS][N_PARTS + 1][HEAD_DIM]; /* the recurrence leaves its answer in place of VALUE */
    float beta[BATCH_ROWS];
};

/* One head of one sequence. */
struct head_run {
    const kda_args &args;
    batch_seq seq;
    int head;

    DEVICE int64_t index_of(int64_t row, int n_parts, int part, int channel) const
    {
        return ((row * n_parts + part) * args.n_heads + head) * HEAD_DIM + channel;
    }

    DEVICE bf16 *history() const
    {
        return static_cast<bf16 *>(slot_state(args.conv_state, seq.slot));
    }

    /* Eight channels of one token's qkv. A negative row is in the conv state. */
    DEVICE uint4 load_qkv(int row, int part, int channel) const
    {
        const bf16 *from = row >= 0 ? static_cast<const bf16 *>(args.qkv) +
                                          index_of(seq.first_row + row, N_PARTS, part, channel)
                                    : history() + index_of(HISTORY + row, N_PARTS, part, channel);
        return load_16_bytes_if(row >= 0 || seq.position > 0, from);
    }

    DEVICE void load_gate(const void *gate, int row, int channel, float (&values)[ROW_CHANNELS]) const
    {
        load_bf16x8(static_cast<const bf16 *>(gate) + index_of(seq.first_row + row, 1, 0, channel), values);
    }

    DEVICE bf16 *out(int row, int channel) const
    {
        return static_cast<bf16 *>(args.out) + index_of(seq.first_row + row, 1, 0, channel);
    }
};

DEVICE int own_channel()
{
    return (int)threadIdx.x % ROW_LANES * ROW_CHANNELS;
}

DEVICE float row_squares(const float (&values)[ROW_CHANNELS])
{
    float squares = 0.0F;
#pragma unroll
    for (int i = 0; i < ROW_CHANNELS; i++)
        squares += values[i] * values[i];
    return lanes_sum<ROW_LANES>(squares);
}

DEVICE void convolve(const head_run &run, int row, int part, float *to)
{
    const float *taps = run.args.conv_weight + run.index_of(0, N_PARTS, part, own_channel()) * TAPS;
    float sums[ROW_CHANNELS] = {};
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
        float x[ROW_CHANNELS];
        unpack_bf16x8(run.load_qkv(row - HISTORY + tap, part, own_channel()), x);
#pragma unroll
        for (int i = 0; i < ROW_CHANNELS; i++)
            sums[i] += taps[i * TAPS + tap] * x[i];
    }
#pragma unroll
    for (int i = 0; i < ROW_CHANNELS; i++)
        sums[i] *= sigmoid(sums[i]);
    float scale = 1.0F;
    if (part != VALUE)
        scale = rsqrtf(row_squares(sums) + UNIT_EPS) * (part == QUERY ? QUERY_SCALE : 1.0F);
#pragma unroll
    for (int i = 0; i < ROW_CHANNELS; i++)
        to[own_channel() + i] = sums[i] * scale;
}

DEVICE void prepare_row(batch_memory &shared, const head_run &run, int row, int place)
{
    const kda_args &args = run.args;
    for (int part = 0; part < N_PARTS; part++)
        convolve(run, row, part, shared.rows[place][part]);
    float rate = __expf(args.a_log[run.head]), forget[ROW_CHANNELS];
    const float *bias = args.dt_bias + run.head * HEAD_DIM + own_channel();
    run.load_gate(args.forget, row, own_channel(), forget);
#pragma unroll
    for (int i = 0; i < ROW_CHANNELS; i++)
        shared.rows[place][FADE][own_channel() + i] =
            __expf(args.gate_bound * sigmoid(rate * (forget[i] + bias[i])));
    if (own_channel() == 0)
        shared.beta[place] = sigmoid(args.beta[(int64_t)(run.seq.first_row + row) * args.n_heads + run.head]);
}

/* Four neighbours at a time, so that the lanes of a group read different banks. */
DEVICE int own_key(int i)
{
    return i / 4 * 4 * KEY_LANES + (int)threadIdx.x % KEY_LANES * 4 + i % 4;
}

DEVICE int own_value()
{
    return (int)threadIdx.x / KEY_LANES * LANE_VALUES;
}

DEVICE void advance(float (&state)[LANE_KEYS][LANE_VALUES], float (&row)[N_PARTS + 1][HEAD_DIM], float beta)
{
    float surprise[LANE_VALUES], recalled[LANE_VALUES] = {}, answer[LANE_VALUES] = {};
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++)
#pragma unroll
        for (int j = 0; j < LANE_VALUES; j++) {
            state[i][j] *= row[FADE][own_key(i)];
            recalled[j] += state[i][j] * row[KEY][own_key(i)];
        }
#pragma unroll
    for (int j = 0; j < LANE_VALUES; j++)
        surprise[j] = beta * (row[VALUE][own_value() + j] - lanes_sum<KEY_LANES>(recalled[j]));
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++)
#pragma unroll
        for (int j = 0; j < LANE_VALUES; j++) {
            state[i][j] += surprise[j] * row[KEY][own_key(i)];
            answer[j] += state[i][j] * row[QUERY][own_key(i)];
        }
    warp_barrier();
#pragma unroll
    for (int j = 0; j < LANE_VALUES; j++) {
        float total = lanes_sum<KEY_LANES>(answer[j]);
        if (threadIdx.x % KEY_LANES == 0)
            row[VALUE][own_value() + j] = total;
    }
}

DEVICE void gate_answer(const float *answer, const head_run &run, int row, bool is_present)
{
    float values[ROW_CHANNELS], gate[ROW_CHANNELS];
    load_f32x8(answer + own_channel(), values);
    run.load_gate(run.args.gate, row, own_channel(), gate);
    float scale = rsqrtf(row_squares(values) / HEAD_DIM + run.args.norm_eps);
#pragma unroll
    for (int i = 0; i < ROW_CHANNELS; i++)
        values[i] *= scale * run.args.norm[own_channel() + i] * sigmoid(gate[i]);
    if (is_present)
        store_bf16x8(run.out(row, own_channel()), values);
}

/* A thread moves the same channels of every row, oldest first, so it reads each before overwriting it. */
DEVICE void save_history(const head_run &run)
{
    int part = (int)threadIdx.x / ROW_LANES;
    for (int i = 0; part < N_PARTS && i < HISTORY; i++)
        *reinterpret_cast<uint4 *>(run.history() + run.index_of(i, N_PARTS, part, own_channel())) =
            run.load_qkv(run.seq.n_tokens - HISTORY + i, part, own_channel());
}

DEVICE void clear_padding(const head_run &run)
{
    const batch_view &batch = run.args.batch;
    int end = is_verify_step(&batch) ? batch.n_tokens / batch.n_seqs : run.seq.n_tokens;
    int first = run.seq.slot == NO_SLOT ? 0 : run.seq.n_tokens;
    for (int row = first + (int)threadIdx.x / ROW_LANES; run.args.out && row < end; row += BATCH_ROWS)
        *reinterpret_cast<uint4 *>(run.out(row, own_channel())) = make_uint4(0, 0, 0, 0);
}

__global__ void __launch_bounds__(THREADS) recur(kda_args args)
{
    pdl_launch_dependents();
    batch_memory &shared = *shared_memory<batch_memory>();
    head_run run = {args, args.batch.seqs[blockIdx.x / args.n_heads], (int)(blockIdx.x % args.n_heads)};
    pdl_wait();
    clear_padding(run);
    if (run.seq.slot == NO_SLOT)
        return;

    float *matrix =
        static_cast<float *>(slot_state(args.recurrent_state, run.seq.slot)) + run.head * HEAD_DIM * HEAD_DIM;
    auto stored = [&](int i) {
        return reinterpret_cast<float4 *>(matrix + own_key(i) * HEAD_DIM + own_value());
    };
    float state[LANE_KEYS][LANE_VALUES];
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        float4 v = run.seq.position > 0 ? *stored(i) : make_float4(0.0F, 0.0F, 0.0F, 0.0F);
        state[i][0] = v.x, state[i][1] = v.y, state[i][2] = v.z, state[i][3] = v.w;
    }

    int place = (int)threadIdx.x / ROW_LANES, first_of_warp = (int)threadIdx.x / LANES * (LANES / ROW_LANES);
    for (int first = 0; first < run.seq.n_tokens; first += BATCH_ROWS) {
        /* Lanes beyond the last row repeat it, since the whole warp must take part in a sum. */
        int n_tokens = min(BATCH_ROWS, run.seq.n_tokens - first), row = first + min(place, n_tokens - 1);
        if (first_of_warp < n_tokens)
            prepare_row(shared, run, row, place);
        __syncthreads();
        for (int i = 0; i < n_tokens; i++)
            advance(state, shared.rows[i], shared.beta[i]);
        __syncthreads();
        if (args.out && first_of_warp < n_tokens)
            gate_answer(shared.rows[place][VALUE], run, row, place < n_tokens);
    }
    if (args.skips_state_update)
        return;

#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++)
        *stored(i) = make_float4(state[i][0], state[i][1], state[i][2], state[i][3]);
    save_history(run);
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const kda_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (args.head_dim != HEAD_DIM || args.conv_kernel_size != TAPS)
        return "it needs heads of 128 channels and a convolution of 4 taps";
    return nullptr;
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const kda_args *>(untyped);
    launch(recur, {dim3(args.batch.n_seqs * args.n_heads), THREADS, sizeof(batch_memory)}, args, context);
}

} // namespace

extern const kernel portable_kda = {OP_KDA, "portable/recurrent", 0, unsupported_reason, nullptr, run};
