/* KDA decode, for one token or for the tokens of a verify step, from the convolution to the gated norm.
 *
 * Bound by latency for one sequence, and for many by reading and writing the state. A block holds one head's
 * state in registers, loaded before pdl_wait(): a warp has 16 key channels, a lane 4 value channels. Nothing
 * looks at a loaded value until all loads are on their way. The new state is the decayed one plus k u^T, so
 * its product with q is the decayed one's plus (k . q) u, and one reduction serves both products. The norms
 * of q and k are applied after it. */
#include "ops/gpu/hopper/kda.cuh"

namespace
{

constexpr int WARPS = 8;
constexpr int WARP_KEYS = HEAD_DIM / WARPS;
constexpr int CHANNEL_WARPS = HEAD_DIM / LANES; /* whose threads each work out one channel of the token */

struct token_memory {
    float4 by_key[HEAD_DIM];    /* q, k, decay, beta */
    float4 dots[CHANNEL_WARPS]; /* q . q, k . k, q . k */
    float value[HEAD_DIM], out_scale[HEAD_DIM];
};

/* The decayed state's products with k and with q. */
struct warp_products {
    float4 recalled[WARPS][LANES], answered[WARPS][LANES];
};

template <int MAX_ROWS>
struct step_memory {
    token_memory tokens[MAX_ROWS];
    union {
        float4 taps[N_PARTS][HEAD_DIM]; /* until the tokens are taken, since the state fills the registers */
        warp_products products[MIN(MAX_ROWS, 2)]; /* Tokens alternate, which saves a barrier for each. */
    };
};

/* What a thread loads for its channel before the token's own inputs exist. */
struct channel_past {
    uint32_t history[N_PARTS][HISTORY]; /* BF16 */
    float dt_bias, norm;
};

struct channel_input {
    uint32_t latest[N_PARTS], forget, gate; /* BF16 */
    float beta, a_log;
};

DEVICE int own_channel(int head)
{
    return head * HEAD_DIM + (int)threadIdx.x;
}

DEVICE channel_past load_past(const kda_args &args, const batch_seq &seq, int head, float4 (*taps)[HEAD_DIM])
{
    channel_past past;
#pragma unroll
    for (int part = 0; part < N_PARTS; part++) {
#pragma unroll
        for (int i = 0; i < HISTORY; i++)
            past.history[part][i] = history_of(args, seq.slot)[qkv_index(args, i, part, own_channel(head))];
        cp_async(&taps[part][threadIdx.x], taps_of(args, part, own_channel(head)));
    }
    cp_async_commit();
    past.dt_bias = args.dt_bias[own_channel(head)];
    past.norm = args.norm[threadIdx.x];
    return past;
}

DEVICE void save_history(const kda_args &args, const channel_past &past, int slot, int head)
{
#pragma unroll
    for (int part = 0; part < N_PARTS; part++)
#pragma unroll
        for (int i = 0; i < HISTORY; i++)
            history_of(args, slot)[qkv_index(args, i, part, own_channel(head))] = (bf16)past.history[part][i];
}

DEVICE channel_input load_input(const kda_args &args, int64_t row, int head)
{
    int64_t at = row * channels(args) + own_channel(head);
    channel_input input = {.forget = static_cast<const bf16 *>(args.forget)[at],
                           .gate = static_cast<const bf16 *>(args.gate)[at],
                           .beta = args.beta[row * args.n_heads + head],
                           .a_log = args.a_log[head]};
#pragma unroll
    for (int part = 0; part < N_PARTS; part++)
        input.latest[part] =
            static_cast<const bf16 *>(args.qkv)[qkv_index(args, row, part, own_channel(head))];
    return input;
}

DEVICE void take_token(token_memory &token, const float4 (*all_taps)[HEAD_DIM], channel_past &past,
                       const channel_input &input, float gate_bound)
{
    float x[N_PARTS];
#pragma unroll
    for (int part = 0; part < N_PARTS; part++) {
        uint32_t(&rows)[HISTORY] = past.history[part];
        float4 taps = all_taps[part][threadIdx.x];
        x[part] = silu(taps.x * low_bf16(rows[0]) + taps.y * low_bf16(rows[1]) + taps.z * low_bf16(rows[2]) +
                       taps.w * low_bf16(input.latest[part]));
        rows[0] = rows[1], rows[1] = rows[2], rows[2] = input.latest[part];
    }
    float fade = __expf(gate_bound * sigmoid(__expf(input.a_log) * (low_bf16(input.forget) + past.dt_bias)));
    token.by_key[threadIdx.x] = make_float4(x[QUERY], x[KEY], fade, sigmoid(input.beta));
    token.value[threadIdx.x] = x[VALUE];
    token.out_scale[threadIdx.x] = past.norm * sigmoid(low_bf16(input.gate));
    float4 dots = make_float4(lanes_sum(x[QUERY] * x[QUERY]), lanes_sum(x[KEY] * x[KEY]),
                              lanes_sum(x[QUERY] * x[KEY]), 0.0F);
    if (threadIdx.x % LANES == 0)
        token.dots[threadIdx.x / LANES] = dots;
}

/* Loads a few tokens at a time, so that their loads overlap within the registers that the state leaves free.
 */
template <int MAX_ROWS>
DEVICE void take_tokens(step_memory<MAX_ROWS> &shared, const kda_args &args, channel_past &past,
                        batch_seq seq, int head)
{
    constexpr int AT_ONCE = MIN(MAX_ROWS, 2);
#pragma unroll 1
    for (int first = 0; first < seq.n_tokens; first += AT_ONCE) {
        channel_input inputs[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            inputs[i] = load_input(args, seq.first_row + min(first + i, seq.n_tokens - 1), head);
        cp_async_wait<0>();
        if (seq.position + first == 0)
            memset(past.history, 0, sizeof past.history);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i < seq.n_tokens)
                take_token(shared.tokens[first + i], shared.taps, past, inputs[i], args.gate_bound);
    }
    if (!args.skips_state_update)
        save_history(args, past, seq.slot, head);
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

/* Advances the state by one token. `out` is the lane's place in the token's output in the warp that writes
 * it, and null in the others. */
DEVICE void advance(float4 (&state)[WARP_KEYS], const token_memory &token, warp_products &products, bf16 *out,
                    float norm_eps)
{
    int warp = (int)threadIdx.x / LANES, lane = (int)threadIdx.x % LANES;
    float4 recalled = make_float4(0.0F, 0.0F, 0.0F, 0.0F), answered = recalled;
#pragma unroll
    for (int i = 0; i < WARP_KEYS; i++) {
        float4 channel = token.by_key[warp * WARP_KEYS + i];
        state[i] = scaled(state[i], channel.z);
        answered = plus_scaled(answered, state[i], channel.x);
        recalled = plus_scaled(recalled, state[i], channel.y);
    }
    products.recalled[warp][lane] = recalled;
    products.answered[warp][lane] = answered;
    float4 dots = sum_of<CHANNEL_WARPS>(token.dots, 1);
    float q_scale = rsqrtf(dots.x + UNIT_EPS) * QUERY_SCALE, k_scale = rsqrtf(dots.y + UNIT_EPS);
    __syncthreads();

    float4 value = reinterpret_cast<const float4 *>(token.value)[lane];
    float4 surprise = plus_scaled(value, sum_of<WARPS>(&products.recalled[0][lane], LANES), -k_scale);
    float4 update = scaled(surprise, token.by_key[0].w * k_scale);
    if (out) {
        answered = plus_scaled(sum_of<WARPS>(&products.answered[0][lane], LANES), update, dots.z);
        store_output(out, scaled(answered, q_scale), reinterpret_cast<const float4 *>(token.out_scale)[lane],
                     norm_eps);
    }
#pragma unroll
    for (int i = 0; i < WARP_KEYS; i++)
        state[i] = plus_scaled(state[i], update, token.by_key[warp * WARP_KEYS + i].y);
}

template <int MAX_ROWS>
__global__ void __launch_bounds__(WARPS *LANES, 2) kda_step(const __grid_constant__ kda_args args)
{
    pdl_launch_dependents();
    auto &shared = *shared_memory<step_memory<MAX_ROWS>>();
    int head = (int)blockIdx.x % args.n_heads, warp = (int)threadIdx.x / LANES,
        lane = (int)threadIdx.x % LANES;
    batch_seq seq = args.batch.seqs[blockIdx.x / args.n_heads];
    if (MAX_ROWS == 1)
        seq.n_tokens = 1;
    auto out = [&](int64_t row) {
        return static_cast<bf16 *>(args.out) + (seq.first_row + row) * channels(args) + head * HEAD_DIM +
               lane * 4;
    };
    /* Warp i writes the output of token i, and of token i + WARPS, even if those are padding. */
    auto clear_from = [&](int first_row) {
#pragma unroll
        for (int i = 0; i < CEIL_DIV(MAX_ROWS, WARPS); i++) {
            int row = warp + i * WARPS;
            if (args.out && row >= first_row &&
                row < (MAX_ROWS == 1 ? 1 : args.batch.n_tokens / args.batch.n_seqs))
                *reinterpret_cast<uint2 *>(out(row)) = make_uint2(0, 0);
        }
    };
    if (seq.slot == NO_SLOT) {
        pdl_wait();
        clear_from(0);
        return;
    }

    float4 *stored =
        reinterpret_cast<float4 *>(state_of(args, seq.slot, head)) + warp * WARP_KEYS * LANES + lane;
    float4 state[WARP_KEYS];
#pragma unroll
    for (int i = 0; i < WARP_KEYS; i++)
        state[i] = stored[i * LANES];
    channel_past past = {};
    if (warp < CHANNEL_WARPS)
        past = load_past(args, seq, head, shared.taps);
    /* A commit reads the verify log, and writes only its own layer's state, which nothing has used since the
     * verify step. It waits last, so that the commits of all layers overlap. */
    if (args.out)
        pdl_wait();

    if (warp < CHANNEL_WARPS)
        take_tokens(shared, args, past, seq, head);
    __syncthreads();
    if (seq.position == 0)
        memset(state, 0, sizeof state);
#pragma unroll 1
    for (int row = 0; row < seq.n_tokens; row++)
        advance(state, shared.tokens[row], shared.products[row % 2],
                args.out && warp == (MAX_ROWS > WARPS ? row % WARPS : row) ? out(row) : nullptr,
                args.norm_eps);
    clear_from(seq.n_tokens);
    if (!args.skips_state_update) {
#pragma unroll
        for (int i = 0; i < WARP_KEYS; i++)
            stored[i * LANES] = state[i];
    }
    pdl_wait();
}

template <int MAX_ROWS>
void launch_steps(const kda_args &args, int n_seqs, const op_context *context)
{
    launch(kda_step<MAX_ROWS>, {dim3(n_seqs * args.n_heads), WARPS * LANES, sizeof(step_memory<MAX_ROWS>)},
           args, context);
}

} // namespace

void launch_kda_decode(const kda_args &args, const op_context *context)
{
    /* The widest steps need more shared memory, so the usual ones have a kernel of their own. */
    if (args.batch.verify_width > WARPS)
        launch_steps<MAX_DRAFTS + 1>(args, args.batch.n_seqs, context);
    else if (is_verify_step(&args.batch))
        launch_steps<WARPS>(args, args.batch.n_seqs, context);
    else
        launch_steps<1>(args, args.batch.n_decode_tokens, context);
}
