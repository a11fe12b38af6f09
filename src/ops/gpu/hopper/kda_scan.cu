/* Carries each head's state through a prefill's prepared chunks; kda.cuh has the algebra.
 *
 * Bound by the chain of chunks, though 64 heads of one prompt already read at near the memory's rate. A block
 * takes one head. Four warps each hold 32 value channels of S^T in F32 accumulators, and work on transposes
 * throughout: every result is then laid out as the next MMA's first operand, and the warps need nothing from
 * each other. Four more warps copy chunks ahead of them, and normalise and gate the outputs behind them. The
 * two groups meet once a chunk. */
#include "ops/gpu/hopper/kda.cuh"

namespace
{

constexpr int GROUP = 4 * LANES; /* threads in each role */
constexpr int MIN_STAGES = 3, MAX_STAGES = 6;
constexpr int VALUE_TILES = 2;          /* of 16, in a warp */
constexpr int KEY_TILES = HEAD_DIM / 8; /* of 8 */
constexpr int TOKEN_THREADS = GROUP / CHUNK;
constexpr int OUT_VECTORS = ROW_VECTORS / TOKEN_THREADS;

struct stage {
    padded_row matrices[CHUNK_MATRICES][CHUNK];
    chunk_factors factors;
    uint4 gates[OUT_VECTORS][GROUP]; /* a thread reads only those that it copied */
};

using chunk_output = float[CHUNK][HEAD_DIM + 4];

template <int STAGES>
struct scan_memory {
    stage stages[STAGES];
    chunk_output outputs[2];
};

/* ---- The warps that hold the state ----
 *
 * Rows lane / 4 and lane / 4 + 8 of a lane's two tiles stand for 4 neighbouring value channels, so that
 * it loads and stores them as one vector. In any set of accumulators, tiles[m][n][i] is value channel
 * first_value() + 2 m + i / 2, and key channel or token 8 n + 2 (lane % 4) + i % 2. */

using state_tiles = float[VALUE_TILES][KEY_TILES][4];
using token_tiles = float[VALUE_TILES][2][4];

DEVICE int first_value()
{
    return (int)threadIdx.x / 4 * 4;
}

/* The row of the index-th of the 2 N key channels or tokens that a lane holds. */
DEVICE int held_row(int index)
{
    return index / 2 * 8 + (int)threadIdx.x % 4 * 2 + index % 2;
}

template <int N>
DEVICE void store_tiles(float *rows, int pitch, const float (&tiles)[VALUE_TILES][N][4])
{
#pragma unroll
    for (int index = 0; index < 2 * N; index++) {
        int n = index / 2, i = index % 2;
        *reinterpret_cast<float4 *>(rows + held_row(index) * pitch + first_value()) =
            make_float4(tiles[0][n][i], tiles[0][n][2 + i], tiles[1][n][i], tiles[1][n][2 + i]);
    }
}

DEVICE void load_state(state_tiles &state, const float *stored)
{
#pragma unroll
    for (int index = 0; index < 2 * KEY_TILES; index++) {
        int n = index / 2, i = index % 2;
        float4 values =
            *reinterpret_cast<const float4 *>(stored + held_row(index) * HEAD_DIM + first_value());
        state[0][n][i] = values.x;
        state[0][n][2 + i] = values.y;
        state[1][n][i] = values.z;
        state[1][n][2 + i] = values.w;
    }
}

/* Rounds two neighbouring accumulators to BF16, as an MMA's first operand. */
DEVICE void round_tiles(uint32_t (&a)[4], const float (&left)[4], const float (&right)[4])
{
    a[0] = pack_bf16(left[0], left[1]);
    a[1] = pack_bf16(left[2], left[3]);
    a[2] = pack_bf16(right[0], right[1]);
    a[3] = pack_bf16(right[2], right[3]);
}

DEVICE void mma_square(float (&c)[2][4], const uint32_t (&a)[4], uint4 b)
{
    mma_bf16(c[0], a, b.x, b.y);
    mma_bf16(c[1], a, b.z, b.w);
}

/* Computes K S and Q S. */
DEVICE void read_state(token_tiles &recalled, token_tiles &out, const state_tiles &state, const stage &chunk)
{
#pragma unroll
    for (int n = 0; n < KEY_TILES; n += 2) {
        uint32_t k[4], q[4];
        load_by_token(k, chunk.matrices[CHUNK_K], n * 8);
        load_by_token(q, chunk.matrices[CHUNK_Q], n * 8);
#pragma unroll
        for (int m = 0; m < VALUE_TILES; m++) {
            uint32_t a[4];
            round_tiles(a, state[m][n], state[m][n + 1]);
            mma_square(recalled[m], a, make_uint4(k[0], k[1], k[2], k[3]));
            mma_square(out[m], a, make_uint4(q[0], q[1], q[2], q[3]));
        }
    }
}

/* Makes U from K S, and adds A U to the output. */
DEVICE void solve_updates(uint32_t (&updates)[VALUE_TILES][4], token_tiles &out, const token_tiles &recalled,
                          const stage &chunk)
{
    int lane = (int)threadIdx.x % LANES;
    token_tiles surprise;
#pragma unroll
    for (int index = 0; index < 4; index++) {
        float values[4];
        load_bf16x4(&chunk.matrices[CHUNK_V][held_row(index)][first_value()], values);
#pragma unroll
        for (int c = 0; c < 4; c++) {
            int m = c / 2, n = index / 2, i = c % 2 * 2 + index % 2;
            surprise[m][n][i] = values[c] - recalled[m][n][i];
        }
    }
    const split_matrix &t = chunk.factors.t, &a = chunk.factors.a;
#pragma unroll
    for (int m = 0; m < VALUE_TILES; m++) {
        uint32_t rounded[4], lost[4];
        float u[2][4] = {};
        round_tiles(rounded, surprise[m][0], surprise[m][1]);
        mma_square(u, rounded, t.high[lane]);
        mma_square(u, rounded, t.low[lane]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            split_pair(u[i / 2][i % 2 * 2], u[i / 2][i % 2 * 2 + 1], updates[m][i], lost[i]);
        mma_square(out[m], updates[m], a.high[lane]);
        mma_square(out[m], updates[m], a.low[lane]);
        mma_square(out[m], lost, a.high[lane]);
    }
}

DEVICE void write_state(state_tiles &state, const uint32_t (&updates)[VALUE_TILES][4], const stage &chunk)
{
    int lane = (int)threadIdx.x % LANES;
#pragma unroll
    for (int pair = 0; pair < KEY_TILES / 2; pair++) {
        uint32_t e[4];
        ldmatrix_transposed(e, &chunk.matrices[CHUNK_E][lane % 16][pair * 16 + lane / 16 * 8]);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int n = 2 * pair + half;
            float2 fade = *reinterpret_cast<const float2 *>(&chunk.factors.fade[held_row(2 * n)]);
#pragma unroll
            for (int m = 0; m < VALUE_TILES; m++) {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    state[m][n][i] *= i % 2 ? fade.y : fade.x;
                mma_bf16(state[m][n], updates[m], e[2 * half], e[2 * half + 1]);
            }
        }
    }
}

DEVICE void scan_chunk(state_tiles &state, chunk_output &output, const stage &chunk)
{
    token_tiles recalled = {}, out = {};
    uint32_t updates[VALUE_TILES][4];
    read_state(recalled, out, state, chunk);
    solve_updates(updates, out, recalled, chunk);
    write_state(state, updates, chunk);
    store_tiles(&output[0][0], (int)COUNT_OF(output[0]), out);
}

/* ---- The warps that feed them ---- */

struct feeder {
    int thread;
    int n_tokens;
    const prepared_chunk *chunks; /* the head's first; the next is n_heads further */
    int64_t origin;               /* the thread's first place in `gate` and `out` */
};

DEVICE int out_token(const feeder &f)
{
    return f.thread / TOKEN_THREADS;
}

DEVICE int out_column(const feeder &f, int vector)
{
    return (vector * TOKEN_THREADS + f.thread % TOKEN_THREADS) * 8;
}

DEVICE int64_t out_index(const feeder &f, const kda_args &args, int chunk, int vector)
{
    return f.origin + (int64_t)(chunk * CHUNK + out_token(f)) * channels(args) + out_column(f, vector);
}

/* Commits a group even past the last chunk, so that the count of those pending stays the same. */
DEVICE void copy_chunk(stage &to, const feeder &f, const kda_args &args, int chunk)
{
    if (chunk * CHUNK < f.n_tokens) {
        const prepared_chunk &from = f.chunks[(int64_t)chunk * args.n_heads];
        int column = f.thread % ROW_VECTORS * 8;
#pragma unroll
        for (int matrix = 0; matrix < CHUNK_MATRICES; matrix++)
#pragma unroll
            for (int first = 0; first < CHUNK; first += GROUP / ROW_VECTORS) {
                int token = first + f.thread / ROW_VECTORS;
                cp_async(&to.matrices[matrix][token][column], &from.matrices[matrix][token][column]);
            }
        constexpr int FACTOR_VECTORS = sizeof(chunk_factors) / sizeof(uint4);
#pragma unroll
        for (int first = 0; first < FACTOR_VECTORS; first += GROUP)
            if (int i = first + f.thread; i < FACTOR_VECTORS)
                cp_async(reinterpret_cast<uint4 *>(&to.factors) + i,
                         reinterpret_cast<const uint4 *>(&from.factors) + i);
        bool has_token = chunk * CHUNK + out_token(f) < f.n_tokens;
#pragma unroll
        for (int v = 0; v < OUT_VECTORS; v++)
            cp_async(&to.gates[v][f.thread],
                     static_cast<const bf16 *>(args.gate) + (has_token ? out_index(f, args, chunk, v) : 0),
                     has_token);
    }
    cp_async_commit();
}

template <int STAGES>
DEVICE void finish_chunk(const scan_memory<STAGES> &shared, const feeder &f, const kda_args &args,
                         const float (&norm)[OUT_VECTORS][8], int chunk)
{
    float out[OUT_VECTORS][8], squares = 0.0F;
#pragma unroll
    for (int v = 0; v < OUT_VECTORS; v++) {
        load_f32x8(&shared.outputs[chunk % 2][out_token(f)][out_column(f, v)], out[v]);
#pragma unroll
        for (int i = 0; i < 8; i++)
            squares += out[v][i] * out[v][i];
    }
    float mean_square = lanes_sum<TOKEN_THREADS>(squares) * (QUERY_SCALE * QUERY_SCALE / HEAD_DIM);
    float scale = QUERY_SCALE * rsqrtf(mean_square + args.norm_eps);
#pragma unroll
    for (int v = 0; v < OUT_VECTORS; v++) {
        float gate[8];
        unpack_bf16x8(shared.stages[chunk % STAGES].gates[v][f.thread], gate);
#pragma unroll
        for (int i = 0; i < 8; i++)
            out[v][i] *= scale * norm[v][i] * sigmoid(gate[i]);
        if (chunk * CHUNK + out_token(f) < f.n_tokens)
            store_bf16x8(static_cast<bf16 *>(args.out) + out_index(f, args, chunk, v), out[v]);
    }
}

/* Updates the conv state. This cannot be done sooner, because the first chunk's preparation reads the old
 * one. */
DEVICE void advance_history(const kda_args &args, const batch_seq &seq, int channel)
{
    bf16 *history = history_of(args, seq.slot), rows[HISTORY][N_PARTS];
#pragma unroll
    for (int i = 0; i < HISTORY; i++)
#pragma unroll
        for (int part = 0; part < N_PARTS; part++) {
            int token = seq.n_tokens - HISTORY + i;
            if (token >= 0)
                rows[i][part] = static_cast<const bf16 *>(
                    args.qkv)[qkv_index(args, seq.first_row + token, part, channel)];
            else
                rows[i][part] =
                    seq.position > 0 ? history[qkv_index(args, HISTORY + token, part, channel)] : (bf16)0;
        }
#pragma unroll
    for (int i = 0; i < HISTORY; i++)
#pragma unroll
        for (int part = 0; part < N_PARTS; part++)
            history[qkv_index(args, i, part, channel)] = rows[i][part];
}

DEVICE void clear_padding(const kda_args &args, int64_t origin, int n_tokens)
{
    bf16 *out = static_cast<bf16 *>(args.out) + origin + threadIdx.x % ROW_VECTORS * 8;
    for (int64_t row = threadIdx.x / ROW_VECTORS; row < n_tokens; row += blockDim.x / ROW_VECTORS)
        *reinterpret_cast<uint4 *>(out + row * channels(args)) = make_uint4(0, 0, 0, 0);
}

template <int STAGES>
__global__ void __launch_bounds__(2 * GROUP, 1) kda_scan(prefill_params params)
{
    const kda_args &args = params.args;
    auto &shared = *shared_memory<scan_memory<STAGES>>();
    int seq_index = args.batch.n_decode_tokens + (int)blockIdx.x / args.n_heads,
        head = (int)blockIdx.x % args.n_heads;
    batch_seq seq = args.batch.seqs[seq_index];
    int n_chunks = CEIL_DIV(seq.n_tokens, CHUNK);
    bool holds_state = threadIdx.x < GROUP;
    feeder f = {(int)threadIdx.x % GROUP, seq.n_tokens,
                params.chunks + (int64_t)first_chunk(args.batch, seq_index, seq.first_row) * args.n_heads +
                    head,
                (int64_t)seq.first_row * channels(args) + head * HEAD_DIM};
    pdl_wait();
    if (seq.slot == NO_SLOT) {
        clear_padding(args, f.origin, seq.n_tokens);
        return;
    }

    state_tiles state = {};
    float norm[OUT_VECTORS][8] = {};
    if (holds_state) {
        if (seq.position > 0)
            load_state(state, state_of(args, seq.slot, head));
    } else {
        for (int chunk = 0; chunk < STAGES - 1; chunk++)
            copy_chunk(shared.stages[chunk], f, args, chunk);
#pragma unroll
        for (int v = 0; v < OUT_VECTORS; v++)
            load_f32x8(args.norm + out_column(f, v), norm[v]);
        advance_history(args, seq, head * HEAD_DIM + f.thread);
        cp_async_wait<STAGES - 2>();
    }
    __syncthreads();

    for (int chunk = 0; chunk < n_chunks; chunk++) {
        if (holds_state) {
            scan_chunk(state, shared.outputs[chunk % 2], shared.stages[chunk % STAGES]);
        } else {
            if (chunk > 0)
                finish_chunk(shared, f, args, norm, chunk - 1);
            copy_chunk(shared.stages[(chunk + STAGES - 1) % STAGES], f, args, chunk + STAGES - 1);
            cp_async_wait<STAGES - 2>();
        }
        __syncthreads();
    }

    if (holds_state)
        store_tiles(state_of(args, seq.slot, head), HEAD_DIM, state);
    else
        finish_chunk(shared, f, args, norm, n_chunks - 1);
}

} // namespace

void launch_kda_scan(const prefill_params &params, const op_context *context)
{
    const kda_args &args = params.args;
    int n_blocks = (args.batch.n_seqs - args.batch.n_decode_tokens) * args.n_heads;
    if (sizeof(scan_memory<MAX_STAGES>) <= (size_t)capabilities_of(context).block_shared_bytes)
        launch(kda_scan<MAX_STAGES>, {dim3(n_blocks), 2 * GROUP, sizeof(scan_memory<MAX_STAGES>)}, params,
               context);
    else
        launch(kda_scan<MIN_STAGES>, {dim3(n_blocks), 2 * GROUP, sizeof(scan_memory<MIN_STAGES>)}, params,
               context);
}
