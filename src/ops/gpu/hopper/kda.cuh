/* What the three kernels of `kda` share.
 *
 * Decode takes recurrent steps (kda_decode.cu). Prefill is cut into chunks of 16 tokens. With
 * G the sums of the gates since a chunk began, B = diag(beta), and S the state that it meets:
 *
 *     K = k exp(G),  Q = q exp(G),  R = k exp(-G),  E = k exp(G at the end - G)
 *     T = (I + B (K R^T below the diagonal))^-1 B,  A = Q R^T on and below the diagonal
 *     U = T (V - K S),  out = Q S + A U,  S = diag(exp(G at the end)) S + E^T U
 *
 * The first two lines do not involve S, so all chunks are prepared at once (kda_prepare.cu). The third
 * runs through them in order (kda_scan.cu). */
#pragma once

#include "ops/gpu/hopper/warp.cuh"

constexpr int HEAD_DIM = 128;
constexpr int TAPS = 4;
constexpr int HISTORY = TAPS - 1;
constexpr int CHUNK = PREFILL_CHUNK_ALIGNMENT;
constexpr int ROW_VECTORS = HEAD_DIM / 8;           /* of 16 bytes */
constexpr float LOWEST_GATE = -5.0F;                /* so that exp(-G) stays within F32 for a whole chunk */
constexpr float QUERY_SCALE = 0.08838834764831845F; /* 1 / sqrt(HEAD_DIM) */
constexpr float UNIT_EPS = 1e-6F;

/* The thirds of a row of qkv. */
enum { QUERY, KEY, VALUE, N_PARTS };

enum { CHUNK_Q, CHUNK_K, CHUNK_V, CHUNK_E, CHUNK_MATRICES };

/* A 16 x 16 matrix M, as each lane's registers for multiplying by M^T. It is the sum of two BF16 terms:
 * when keys are alike, its entries are near 1 and their products cancel. */
struct split_matrix {
    uint4 high[LANES], low[LANES];
};

struct chunk_factors {
    split_matrix t, a;
    float fade[HEAD_DIM]; /* exp(G at the end) */
};

/* One head of one chunk. Tokens past the sequence's end have a gate and a beta of 0, and change nothing. */
struct prepared_chunk {
    bf16 matrices[CHUNK_MATRICES][CHUNK][HEAD_DIM];
    chunk_factors factors;
};

/* A row in shared memory, padded so that 8 rows start in different banks. */
using padded_row = bf16[HEAD_DIM + 8];

struct prefill_params {
    kda_args args;
    prepared_chunk *chunks; /* [count_chunks(), n_heads] */
};

/* Chunks are numbered without a running sum of lengths, by giving each sequence one more chunk than its
 * tokens fill. */
HOST_DEVICE int32_t first_chunk(const batch_view &batch, int32_t seq, int32_t first_row)
{
    return (first_row - batch.n_decode_tokens) / CHUNK + seq - batch.n_decode_tokens;
}

inline int32_t count_chunks(const batch_view &batch)
{
    return first_chunk(batch, batch.n_seqs, batch.n_tokens);
}

DEVICE int channels(const kda_args &args)
{
    return args.n_heads * HEAD_DIM;
}

/* An index into qkv or into a slot's conv state. `channel` counts through all heads. */
DEVICE int64_t qkv_index(const kda_args &args, int64_t row, int part, int channel)
{
    return (row * N_PARTS + part) * channels(args) + channel;
}

DEVICE bf16 *history_of(const kda_args &args, int slot)
{
    return static_cast<bf16 *>(slot_state(args.conv_state, slot));
}

DEVICE float *state_of(const kda_args &args, int slot, int head)
{
    return static_cast<float *>(slot_state(args.recurrent_state, slot)) + head * HEAD_DIM * HEAD_DIM;
}

DEVICE const float4 *taps_of(const kda_args &args, int part, int channel)
{
    return reinterpret_cast<const float4 *>(args.conv_weight) + part * channels(args) + channel;
}

DEVICE float silu(float x)
{
    return x * sigmoid(x);
}

DEVICE void load_bf16x4(const bf16 *from, float (&values)[4])
{
    uint2 packed = *reinterpret_cast<const uint2 *>(from);
    values[0] = low_bf16(packed.x);
    values[1] = high_bf16(packed.x);
    values[2] = low_bf16(packed.y);
    values[3] = high_bf16(packed.y);
}

DEVICE void store_bf16x4(bf16 *to, const float (&v)[4])
{
    *reinterpret_cast<uint2 *>(to) = make_uint2(pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]));
}

/* Rounds a pair to BF16 as `high`, and the rounding error to BF16 as `low`. */
DEVICE void split_pair(float first, float second, uint32_t &high, uint32_t &low)
{
    high = pack_bf16(first, second);
    low = pack_bf16(first - low_bf16(high), second - high_bf16(high));
}

/* Columns [column, column + 16) of a chunk's rows, as second operands: m[0] and m[1] for the first 8 tokens.
 */
DEVICE void load_by_token(uint32_t (&m)[4], const padded_row *rows, int column)
{
    int lane = (int)threadIdx.x % LANES;
    ldmatrix(m, &rows[lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8]);
}

void launch_kda_decode(const kda_args &args, const op_context *context);
void launch_kda_prepare(const prefill_params &params, const op_context *context);
void launch_kda_scan(const prefill_params &params, const op_context *context);
