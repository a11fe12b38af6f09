/* Prepares every chunk of every prefill for the scan; kda.cuh has the algebra.
 *
 * Bound by bandwidth (16 KB in and 18.5 KB out for a chunk of a head), with the exponentials close behind. A
 * block takes one such chunk: a warp has 4 tokens and a lane 4 channels, so the convolution and most of the
 * gates' sum stay within a thread. Then one warp makes A, and another T, by substitution in F32. */
#include "ops/gpu/hopper/kda.cuh"

namespace
{

constexpr int WARPS = 4;
constexpr int TOKENS = CHUNK / WARPS;
constexpr int WINDOW = HISTORY + TOKENS;
constexpr int COPIED_ROWS = WARPS * LANES / ROW_VECTORS; /* by the block at a time */

struct prepare_memory {
    bf16 qkv[N_PARTS][HISTORY + CHUNK][HEAD_DIM], forget[CHUNK][HEAD_DIM];
    float4 taps[N_PARTS][4][LANES]; /* of each lane's 4 channels */
    padded_row q[CHUNK], k[CHUNK], r[CHUNK];
    float gate_sums[WARPS][HEAD_DIM];
    float square[CHUNK][CHUNK + 4]; /* K R^T, and then T */
    float beta[CHUNK];
};

struct chunk_place {
    batch_seq seq;
    int first_token; /* counted from the sequence's first row */
    int n_tokens, head;
};

using token_values = float[TOKENS][4];

DEVICE int own_token(int t)
{
    return (int)threadIdx.x / LANES * TOKENS + t;
}

DEVICE int own_column()
{
    return (int)threadIdx.x % LANES * 4;
}

/* A chunk beyond its sequence's end has no tokens. */
DEVICE chunk_place locate_chunk(const kda_args &args)
{
    const batch_view &batch = args.batch;
    int chunk = (int)blockIdx.x / args.n_heads, low = batch.n_decode_tokens, high = batch.n_seqs - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (first_chunk(batch, middle, batch.seqs[middle].first_row) <= chunk)
            low = middle;
        else
            high = middle - 1;
    }
    batch_seq seq = batch.seqs[low];
    int first_token = (chunk - first_chunk(batch, low, seq.first_row)) * CHUNK;
    return {seq, first_token, MIN(CHUNK, seq.n_tokens - first_token), (int)blockIdx.x % args.n_heads};
}

/* Copies the chunk's tokens and the three before them, which may be in the conv state. Tokens that do not
 * exist become zeros. */
DEVICE void copy_inputs(prepare_memory &shared, const kda_args &args, const chunk_place &at)
{
    int thread = (int)threadIdx.x, column = thread % ROW_VECTORS * 8, channel = at.head * HEAD_DIM + column;
    int first_row = at.seq.first_row + at.first_token;
#pragma unroll
    for (int first = 0; first < HISTORY + CHUNK; first += COPIED_ROWS) {
        int i = first + thread / ROW_VECTORS, token = i - HISTORY;
        bool is_in_slot = at.first_token + token < 0;
        bool is_present = is_in_slot ? at.seq.position > 0 : token < at.n_tokens;
        const bf16 *rows = is_in_slot ? history_of(args, at.seq.slot) : static_cast<const bf16 *>(args.qkv);
        int row = is_in_slot ? i : first_row + MIN(token, at.n_tokens - 1);
        if (token < CHUNK)
#pragma unroll
            for (int part = 0; part < N_PARTS; part++)
                cp_async(&shared.qkv[part][i][column], rows + qkv_index(args, row, part, channel),
                         is_present);
    }
#pragma unroll
    for (int first = 0; first < CHUNK; first += COPIED_ROWS) {
        int token = first + thread / ROW_VECTORS;
        int64_t row = first_row + MIN(token, at.n_tokens - 1);
        cp_async(&shared.forget[token][column],
                 static_cast<const bf16 *>(args.forget) + row * channels(args) + channel);
    }
#pragma unroll
    for (int part = 0; part < N_PARTS; part++)
        cp_async(&shared.taps[part][thread % 4][thread / 4],
                 taps_of(args, part, at.head * HEAD_DIM + thread));
    cp_async_commit();
}

/* G, counted from the warp's first token. */
DEVICE void sum_gates(token_values &sums, prepare_memory &shared, float4 dt_bias, float rate, float bound,
                      int n_tokens)
{
    const float bias[4] = {dt_bias.x, dt_bias.y, dt_bias.z, dt_bias.w};
    float sum[4] = {};
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        float forget[4], own_bound = own_token(t) < n_tokens ? bound : 0.0F;
        load_bf16x4(&shared.forget[own_token(t)][own_column()], forget);
#pragma unroll
        for (int c = 0; c < 4; c++) {
            sum[c] += own_bound * sigmoid(rate * (forget[c] + bias[c]));
            sums[t][c] = sum[c];
        }
    }
    *reinterpret_cast<float4 *>(&shared.gate_sums[threadIdx.x / LANES][own_column()]) =
        make_float4(sum[0], sum[1], sum[2], sum[3]);
}

DEVICE void convolve(token_values &x, const prepare_memory &shared, int part)
{
    float rows[WINDOW][4];
#pragma unroll
    for (int i = 0; i < WINDOW; i++)
        load_bf16x4(&shared.qkv[part][own_token(i)][own_column()], rows[i]);
#pragma unroll
    for (int c = 0; c < 4; c++) {
        float4 taps = shared.taps[part][c][threadIdx.x % LANES];
#pragma unroll
        for (int t = 0; t < TOKENS; t++)
            x[t][c] = silu(taps.x * rows[t][c] + taps.y * rows[t + 1][c] + taps.z * rows[t + 2][c] +
                           taps.w * rows[t + 3][c]);
    }
}

DEVICE void scale_to_unit(token_values &x)
{
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        float squares = x[t][0] * x[t][0] + x[t][1] * x[t][1] + x[t][2] * x[t][2] + x[t][3] * x[t][3];
        float scale = rsqrtf(lanes_sum(squares) + UNIT_EPS);
#pragma unroll
        for (int c = 0; c < 4; c++)
            x[t][c] *= scale;
    }
}

/* Makes Q, K, R, E and the decay. QUERY_SCALE is left to the scan, as Q is already near underflow. */
DEVICE void apply_gates(prepared_chunk &chunk, prepare_memory &shared, const token_values &q,
                        const token_values &k, const token_values &gate_sums)
{
    int warp = (int)threadIdx.x / LANES, column = own_column();
    float before[4] = {}, fade[4] = {};
#pragma unroll
    for (int other = 0; other < WARPS; other++) {
        float4 loaded = *reinterpret_cast<const float4 *>(&shared.gate_sums[other][column]);
        const float sums[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int c = 0; c < 4; c++) {
            before[c] = other == warp ? fade[c] : before[c];
            fade[c] += sums[c];
        }
    }
#pragma unroll
    for (int c = 0; c < 4; c++)
        fade[c] = __expf(fade[c]);
    if (warp == 0)
        *reinterpret_cast<float4 *>(&chunk.factors.fade[column]) =
            make_float4(fade[0], fade[1], fade[2], fade[3]);

#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        float faded_q[4], faded_k[4], raised_k[4], ending_k[4];
#pragma unroll
        for (int c = 0; c < 4; c++) {
            float so_far = __expf(before[c] + gate_sums[t][c]);
            faded_q[c] = q[t][c] * so_far;
            faded_k[c] = k[t][c] * so_far;
            raised_k[c] = __fdividef(k[t][c], so_far);
            ending_k[c] = raised_k[c] * fade[c];
        }
        int token = own_token(t);
        store_bf16x4(&shared.q[token][column], faded_q);
        store_bf16x4(&shared.k[token][column], faded_k);
        store_bf16x4(&shared.r[token][column], raised_k);
        store_bf16x4(&chunk.matrices[CHUNK_Q][token][column], faded_q);
        store_bf16x4(&chunk.matrices[CHUNK_K][token][column], faded_k);
        store_bf16x4(&chunk.matrices[CHUNK_E][token][column], ending_k);
    }
}

/* A warp's 16 x 16 matrix: values[half][i] is at this row and column. */
struct square_share {
    float values[2][4];
};

DEVICE int square_row(int i)
{
    return (int)threadIdx.x % LANES / 4 + i / 2 * 8;
}

DEVICE int square_column(int half, int i)
{
    return half * 8 + (int)threadIdx.x % 4 * 2 + i % 2;
}

/* left . right^T, with zeros above the diagonal. */
DEVICE square_share multiply_causally(const padded_row *left, const padded_row *right)
{
    int lane = (int)threadIdx.x % LANES;
    square_share product = {};
#pragma unroll
    for (int column = 0; column < HEAD_DIM; column += 16) {
        uint32_t a[4], b[4];
        ldmatrix(a, &left[lane % 16][column + lane / 16 * 8]);
        load_by_token(b, right, column);
        mma_bf16(product.values[0], a, b[0], b[1]);
        mma_bf16(product.values[1], a, b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        if (square_column(i / 4, i % 4) > square_row(i % 4))
            product.values[i / 4][i % 4] = 0.0F;
    return product;
}

/* Turns K R^T into T. Each lane solves for one column. */
DEVICE void invert(square_share &square, prepare_memory &shared)
{
    int lane = (int)threadIdx.x % LANES;
#pragma unroll
    for (int i = 0; i < 8; i++)
        shared.square[square_row(i % 4)][square_column(i / 4, i % 4)] = square.values[i / 4][i % 4];
    warp_barrier();
    float solved[CHUNK];
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
        float rest = t == lane ? 1.0F : 0.0F;
#pragma unroll
        for (int s = 0; s < t; s++)
            rest -= shared.square[t][s] * solved[s];
        solved[t] = shared.beta[t] * rest;
    }
    warp_barrier();
    if (lane < CHUNK)
#pragma unroll
        for (int t = 0; t < CHUNK; t++)
            shared.square[t][lane] = solved[t];
    warp_barrier();
#pragma unroll
    for (int i = 0; i < 8; i++)
        square.values[i / 4][i % 4] = shared.square[square_row(i % 4)][square_column(i / 4, i % 4)];
}

DEVICE void store_split(split_matrix &to, const square_share &square)
{
    uint4 high, low;
    split_pair(square.values[0][0], square.values[0][1], high.x, low.x);
    split_pair(square.values[1][0], square.values[1][1], high.y, low.y);
    split_pair(square.values[0][2], square.values[0][3], high.z, low.z);
    split_pair(square.values[1][2], square.values[1][3], high.w, low.w);
    to.high[threadIdx.x % LANES] = high;
    to.low[threadIdx.x % LANES] = low;
}

__global__ void __launch_bounds__(WARPS *LANES, 5) kda_prepare(prefill_params params)
{
    const kda_args &args = params.args;
    prepare_memory &shared = *shared_memory<prepare_memory>();
    prepared_chunk &chunk = params.chunks[blockIdx.x];
    int thread = (int)threadIdx.x, warp = thread / LANES;
    chunk_place at = locate_chunk(args);
    float4 dt_bias = *reinterpret_cast<const float4 *>(args.dt_bias + at.head * HEAD_DIM + own_column());
    float a_log = args.a_log[at.head];
    pdl_wait();
    if (at.n_tokens <= 0 || at.seq.slot == NO_SLOT)
        return;

    copy_inputs(shared, args, at);
    int64_t beta_row = at.seq.first_row + at.first_token + MIN(thread, at.n_tokens - 1);
    float beta = sigmoid(args.beta[beta_row * args.n_heads + at.head]);
    if (thread < CHUNK)
        shared.beta[thread] = thread < at.n_tokens ? beta : 0.0F;
    cp_async_wait<0>();
    __syncthreads();

    token_values gate_sums, q, k, v;
    convolve(v, shared, VALUE);
#pragma unroll
    for (int t = 0; t < TOKENS; t++)
        store_bf16x4(&chunk.matrices[CHUNK_V][own_token(t)][own_column()], v[t]);
    convolve(q, shared, QUERY);
    convolve(k, shared, KEY);
    sum_gates(gate_sums, shared, dt_bias, __expf(a_log), args.gate_bound, at.n_tokens);
    scale_to_unit(q);
    scale_to_unit(k);
    __syncthreads();
    apply_gates(chunk, shared, q, k, gate_sums);
    __syncthreads();

    if (warp == 0) {
        square_share t = multiply_causally(shared.k, shared.r);
        invert(t, shared);
        store_split(chunk.factors.t, t);
    } else if (warp == 1) {
        store_split(chunk.factors.a, multiply_causally(shared.q, shared.r));
    }
}

} // namespace

void launch_kda_prepare(const prefill_params &params, const op_context *context)
{
    int n_blocks = count_chunks(params.args.batch) * params.args.n_heads;
    launch(kda_prepare, {dim3(n_blocks), WARPS * LANES, sizeof(prepare_memory)}, params, context);
}
