/* One recurrent step of KDA, from the convolution to the gated norm.
 *
 * Bound by latency for one sequence, and for many by reading and writing the state. A block holds one
 * head's state in registers, loaded before the wait: a warp has 16 key channels, a lane 4 value channels.
 * The new state is the faded one plus k u^T, so its product with q is the faded one's plus (k . q) u, and
 * one reduction serves both products. The norms of q and k are applied after it. */
#include "ops/gpu/hopper/kda.cuh"

namespace
{

constexpr int WARPS = 8;
constexpr int WARP_KEYS = HEAD_DIM / WARPS;
constexpr int CHANNEL_WARPS = HEAD_DIM / LANES; /* whose threads each work out one channel of the token */

struct step_memory {
    float4 by_key[HEAD_DIM];                               /* q, k, fade */
    float4 dots[CHANNEL_WARPS];                            /* q . q, k . k, q . k */
    float4 recalled[WARPS][LANES], answered[WARPS][LANES]; /* the faded state's products with k and with q */
    float value[HEAD_DIM], out_scale[HEAD_DIM];
};

/* All that is known of a channel before its token is. */
struct channel_past {
    float convolved[N_PARTS], last_tap[N_PARTS];
    bf16 kept[N_PARTS][HISTORY - 1];
    float rate, dt_bias, norm;
};

DEVICE channel_past load_past(const kda_args &args, const batch_seq &seq, int head)
{
    int channel = head * HEAD_DIM + (int)threadIdx.x;
    channel_past past;
#pragma unroll
    for (int part = 0; part < N_PARTS; part++) {
        bf16 rows[HISTORY];
#pragma unroll
        for (int i = 0; i < HISTORY; i++)
            rows[i] =
                seq.position > 0 ? history_of(args, seq.slot)[qkv_index(args, i, part, channel)] : (bf16)0;
        float4 taps = *taps_of(args, part, channel);
        past.convolved[part] =
            taps.x * low_bf16(rows[0]) + taps.y * low_bf16(rows[1]) + taps.z * low_bf16(rows[2]);
        past.last_tap[part] = taps.w;
        past.kept[part][0] = rows[1];
        past.kept[part][1] = rows[2];
    }
    past.rate = __expf(args.a_log[head]);
    past.dt_bias = args.dt_bias[channel];
    past.norm = args.norm[threadIdx.x];
    return past;
}

DEVICE void take_token(step_memory &shared, const kda_args &args, const channel_past &past, int row, int slot,
                       int head)
{
    int channel = head * HEAD_DIM + (int)threadIdx.x;
    int64_t at = (int64_t)row * channels(args) + channel;
    float forget = low_bf16(static_cast<const bf16 *>(args.forget)[at]);
    float gate = low_bf16(static_cast<const bf16 *>(args.gate)[at]);
    bf16 latest[N_PARTS];
    float x[N_PARTS];
#pragma unroll
    for (int part = 0; part < N_PARTS; part++)
        latest[part] = static_cast<const bf16 *>(args.qkv)[qkv_index(args, row, part, channel)];
#pragma unroll
    for (int part = 0; part < N_PARTS; part++)
        x[part] = silu(past.convolved[part] + past.last_tap[part] * low_bf16(latest[part]));

    float fade = __expf(args.gate_bound * sigmoid(past.rate * (forget + past.dt_bias)));
    shared.by_key[threadIdx.x] = make_float4(x[QUERY], x[KEY], fade, 0.0F);
    shared.value[threadIdx.x] = x[VALUE];
    shared.out_scale[threadIdx.x] = past.norm * sigmoid(gate);
    float4 dots = make_float4(lanes_sum(x[QUERY] * x[QUERY]), lanes_sum(x[KEY] * x[KEY]),
                              lanes_sum(x[QUERY] * x[KEY]), 0.0F);
    if (threadIdx.x % LANES == 0)
        shared.dots[threadIdx.x / LANES] = dots;

    bf16 *history = history_of(args, slot);
#pragma unroll
    for (int part = 0; part < N_PARTS; part++) {
        history[qkv_index(args, 0, part, channel)] = past.kept[part][0];
        history[qkv_index(args, 1, part, channel)] = past.kept[part][1];
        history[qkv_index(args, 2, part, channel)] = latest[part];
    }
}

DEVICE float4 scaled(float4 x, float factor)
{
    return make_float4(x.x * factor, x.y * factor, x.z * factor, x.w * factor);
}

DEVICE float4 plus_scaled(float4 sum, float4 x, float factor)
{
    return make_float4(sum.x + x.x * factor, sum.y + x.y * factor, sum.z + x.z * factor,
                       sum.w + x.w * factor);
}

template <int COUNT>
DEVICE float4 sum_of(const float4 *terms, int stride)
{
    float4 sum = terms[0];
#pragma unroll
    for (int i = 1; i < COUNT; i++)
        sum = plus_scaled(sum, terms[i * stride], 1.0F);
    return sum;
}

DEVICE void store_output(bf16 *to, float4 out, float4 scale, float eps)
{
    float squares = lanes_sum(out.x * out.x + out.y * out.y + out.z * out.z + out.w * out.w);
    out = scaled(out, rsqrtf(squares / HEAD_DIM + eps));
    const float values[4] = {out.x * scale.x, out.y * scale.y, out.z * scale.z, out.w * scale.w};
    store_bf16x4(to, values);
}

__global__ void __launch_bounds__(WARPS *LANES, 2) kda_step(kda_args args)
{
    release_next();
    step_memory &shared = *shared_memory<step_memory>();
    int row = (int)blockIdx.x / args.n_heads, head = (int)blockIdx.x % args.n_heads;
    int warp = (int)threadIdx.x / LANES, lane = (int)threadIdx.x % LANES;
    bf16 *out = static_cast<bf16 *>(args.out) + (int64_t)blockIdx.x * HEAD_DIM + lane * 4;
    const float4 zeros = make_float4(0.0F, 0.0F, 0.0F, 0.0F);
    batch_seq seq = args.batch.seqs[row];
    if (seq.slot == NO_SLOT) {
        await_inputs();
        if (warp == 0)
            *reinterpret_cast<uint2 *>(out) = make_uint2(0, 0);
        return;
    }

    float4 *stored =
        reinterpret_cast<float4 *>(state_of(args, seq.slot, head)) + warp * WARP_KEYS * LANES + lane;
    float4 state[WARP_KEYS];
#pragma unroll
    for (int i = 0; i < WARP_KEYS; i++)
        state[i] = seq.position > 0 ? stored[i * LANES] : zeros;
    channel_past past = {};
    if (warp < CHANNEL_WARPS)
        past = load_past(args, seq, head);
    await_inputs();

    float beta_logit = args.beta[blockIdx.x];
    if (warp < CHANNEL_WARPS)
        take_token(shared, args, past, row, seq.slot, head);
    __syncthreads();

    float4 recalled = zeros, answered = zeros;
#pragma unroll
    for (int i = 0; i < WARP_KEYS; i++) {
        float4 channel = shared.by_key[warp * WARP_KEYS + i];
        state[i] = scaled(state[i], channel.z);
        answered = plus_scaled(answered, state[i], channel.x);
        recalled = plus_scaled(recalled, state[i], channel.y);
    }
    shared.recalled[warp][lane] = recalled;
    shared.answered[warp][lane] = answered;
    float4 dots = sum_of<CHANNEL_WARPS>(shared.dots, 1);
    float q_scale = rsqrtf(dots.x + UNIT_EPS) * QUERY_SCALE, k_scale = rsqrtf(dots.y + UNIT_EPS);
    __syncthreads();

    float4 value = reinterpret_cast<const float4 *>(shared.value)[lane];
    float4 surprise = plus_scaled(value, sum_of<WARPS>(&shared.recalled[0][lane], LANES), -k_scale);
    float4 update = scaled(surprise, sigmoid(beta_logit) * k_scale);
    if (warp == 0) {
        answered = plus_scaled(sum_of<WARPS>(&shared.answered[0][lane], LANES), update, dots.z);
        store_output(out, scaled(answered, q_scale), reinterpret_cast<const float4 *>(shared.out_scale)[lane],
                     args.norm_eps);
    }
#pragma unroll
    for (int i = 0; i < WARP_KEYS; i++)
        stored[i * LANES] = plus_scaled(state[i], update, shared.by_key[warp * WARP_KEYS + i].y);
}

} // namespace

void launch_kda_step(const kda_args &args, const op_context *context)
{
    launch(kda_step, {dim3(args.batch.n_generating * args.n_heads), WARPS * LANES, sizeof(step_memory)}, args,
           context);
}
