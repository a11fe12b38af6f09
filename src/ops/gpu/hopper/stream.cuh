/* The inner loop of every product with few rows. Limit: memory bandwidth.
 *
 * A warp takes 16 weight rows as the wide side of an MMA and up to 16 activation rows as the narrow
 * side. Each lane copies 16-byte pieces into a ring of its own and reads the same ones back, so the loop
 * has no barrier. That works because a dot product does not care about the order of its terms: a lane
 * feeds the MMA whichever inputs it copied, and loads the same ones of x. FP8 weights are widened to BF16,
 * which is exact, so activations are not rounded. Several warps may share the 16 rows, taking turns along
 * them.
 *
 * Loading starts before the inputs exist, so the gap between two launches is spent on the next weights. */
#pragma once

#include "ops/gpu/hopper/matrix_rules.cuh"

constexpr int STREAM_WARPS = 8;
constexpr int STREAM_THREADS = STREAM_WARPS * LANES;
constexpr int STREAM_BLOCKS_PER_SM = 3;
constexpr int TILE_OUTPUTS = 16;
constexpr int GATED_TILE_OUTPUTS = 8; /* eight rows of gate and the same eight of up */
constexpr int CHUNK_BYTES = 128;      /* of one row; in FP8, one scale's worth */
constexpr int CHUNKS_IN_FLIGHT = 3;
constexpr int STREAM_SHARED_BYTES = STREAM_WARPS * CHUNKS_IN_FLIGHT * TILE_OUTPUTS * CHUNK_BYTES;

/* sums[n][2 * half + i] belongs to weight row lane / 4 of that half, and activation row sum_row(n, i). */
typedef float tile_sums[2][4];

DEVICE int lane_group()
{
    return threadIdx.x % LANES / 4;
}

DEVICE int sum_row(int n, int i)
{
    return 8 * n + 2 * (threadIdx.x % 4) + i;
}

/* How the warps of a block divide its work. */
struct stream_split {
    int k_warps;        /* warps that share a tile; a power of two */
    int prefetch_bytes; /* of each row, asked of L2 at the start by the blocks that are first to run */
    int first_blocks;

    __host__ __device__ int tiles_per_block() const
    {
        return STREAM_WARPS / k_warps;
    }

    DEVICE int turn() const
    {
        return threadIdx.x / LANES % k_warps;
    }

    DEVICE int tile(int block) const
    {
        return block * tiles_per_block() + threadIdx.x / LANES / k_warps;
    }
};

inline stream_split split_rows(int k_warps, const op_context *context)
{
    const int PREFETCH_BYTES_PER_BLOCK = 64 << 10;
    const int PREFETCHING_BLOCKS_PER_SM = STREAM_BLOCKS_PER_SM;
    return {k_warps, PREFETCH_BYTES_PER_BLOCK / (TILE_OUTPUTS * STREAM_WARPS / k_warps),
            PREFETCHING_BLOCKS_PER_SM * context->device->n_cores};
}

/* Small blocks balance the load, but each starts with an empty pipeline: split rows finely only as
 * far as it takes to make several waves of blocks. */
inline stream_split split_stream(int64_t n_tiles, int64_t row_bytes, const op_context *context)
{
    const int MOST_WAVES = 16;
    int wave = STREAM_BLOCKS_PER_SM * context->device->n_cores, k_warps = STREAM_WARPS;
    while (k_warps > 1 &&
           (row_bytes < 2 * k_warps * CHUNK_BYTES || n_tiles * k_warps / STREAM_WARPS > MOST_WAVES * wave))
        k_warps /= 2;
    return split_rows(k_warps, context);
}

/* Two E4M3 codes, each in the low byte of a half, to BF16. The addition carries the sign to the top bit;
 * the exponent then lacks 120, which the product restores, subnormals included. */
DEVICE uint32_t widen_fp8x2(uint32_t codes)
{
    return multiply_bf16x2((codes * 16 + 0x78007800U) & 0x87F087F0U, 0x7B807B80U);
}

DEVICE void add_four_fp8(float (&sums)[4], uint32_t low, uint32_t high, uint32_t b0, uint32_t b1)
{
    mma_bf16(sums,
             {widen_fp8x2(__byte_perm(low, 0, 0x4140)), widen_fp8x2(__byte_perm(high, 0, 0x4140)),
              widen_fp8x2(__byte_perm(low, 0, 0x4342)), widen_fp8x2(__byte_perm(high, 0, 0x4342))},
             b0, b1);
}

/* 16 bytes of two weight rows, times the inputs that they cover. */
DEVICE void add_piece(float (&sums)[4], uint4 low, uint4 high, const uint4 (&x)[2])
{
    add_four_fp8(sums, low.x, high.x, x[0].x, x[0].y);
    add_four_fp8(sums, low.y, high.y, x[0].z, x[0].w);
    add_four_fp8(sums, low.z, high.z, x[1].x, x[1].y);
    add_four_fp8(sums, low.w, high.w, x[1].z, x[1].w);
}

DEVICE void add_piece(float (&sums)[4], uint4 low, uint4 high, const uint4 (&x)[1])
{
    mma_bf16(sums, {low.x, high.x, low.y, high.y}, x[0].x, x[0].y);
    mma_bf16(sums, {low.z, high.z, low.w, high.w}, x[0].z, x[0].w);
}

/* A lane's two weight rows, which have the same format and width. */
class weight_stream
{
  public:
    DEVICE weight_stream(const matrix &low, int low_row, const matrix &high, int high_row,
                         const stream_split &split, int turn)
        : row_bytes((int)matrix_row_bytes(low)), step(split.k_warps), first_chunk(turn)
    {
        low_bytes = static_cast<const uint8_t *>(low.data) + (int64_t)low_row * row_bytes;
        high_bytes = static_cast<const uint8_t *>(high.data) + (int64_t)high_row * row_bytes;
#pragma unroll
        for (int stage = 0; stage < CHUNKS_IN_FLIGHT; stage++)
            request(stage, first_chunk + stage * step);
        if (low.format == FORMAT_FP8_BLOCK) {
            low_scales = scales_of_row(low, low_row);
            high_scales = scales_of_row(high, high_row);
            int line = threadIdx.x % LANES * 32;
            if (line * CHUNK_BYTES < row_bytes)
                prefetch_line(low_scales + line), prefetch_line(high_scales + line);
        }

        int requested = CHUNKS_IN_FLIGHT * step * CHUNK_BYTES;
        int ahead = min(row_bytes - requested, split.prefetch_bytes);
        bool is_early = blockIdx.y * gridDim.x + blockIdx.x < (unsigned)split.first_blocks;
        if (is_early && turn == 0 && threadIdx.x % 4 == 0 && ahead > 0)
            prefetch_range(low_bytes + requested, ahead), prefetch_range(high_bytes + requested, ahead);
    }

    /* x[n] is activation row 8 n + lane / 4, or null if there is none. */
    DEVICE void multiply(tile_sums &sums, const bf16 *const (&x)[2], int n_rows) const
    {
        if (low_scales)
            n_rows > 8 ? run<true, 2>(sums, x) : run<true, 1>(sums, x);
        else
            n_rows > 8 ? run<false, 2>(sums, x) : run<false, 1>(sums, x);
    }

  private:
    const uint8_t *low_bytes, *high_bytes;
    const float *low_scales = nullptr, *high_scales = nullptr;
    int row_bytes, step, first_chunk;

    /* Of the chunk's two 64-byte halves, a lane has 16 bytes each. */
    static DEVICE int piece_offset(int chunk, int piece)
    {
        return chunk * CHUNK_BYTES + piece * 64 + threadIdx.x % 4 * 16;
    }

    static DEVICE uint4 *landing(int stage, int row, int piece)
    {
        return shared_memory<uint4>() + ((stage * 2 + row) * 2 + piece) * STREAM_THREADS + threadIdx.x;
    }

    DEVICE void request(int stage, int chunk) const
    {
        if (chunk * CHUNK_BYTES < row_bytes)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int offset = piece_offset(chunk, i % 2);
                copy_async(landing(stage, i / 2, i % 2), (i / 2 ? high_bytes : low_bytes) + offset,
                           offset < row_bytes);
            }
        commit_copies();
    }

    template <bool IS_FP8, int N>
    DEVICE void run(tile_sums &sums, const bf16 *const (&x)[2]) const
    {
        constexpr int VECTORS = IS_FP8 ? 2 : 1; /* of x, for each piece */
#pragma unroll 1
        for (int chunk = first_chunk, stage = 0; chunk * CHUNK_BYTES < row_bytes; chunk += step) {
            uint4 inputs[N][2][VECTORS];
#pragma unroll
            for (int i = 0; i < N * 2 * VECTORS; i++) {
                int n = i / (2 * VECTORS), piece = i / VECTORS % 2, offset = piece_offset(chunk, piece);
                inputs[n][piece][i % VECTORS] =
                    x[n] && offset < row_bytes
                        ? reinterpret_cast<const uint4 *>(x[n] + (IS_FP8 ? offset : offset / 2))[i % VECTORS]
                        : uint4{};
            }
            float low_scale = IS_FP8 ? __ldg(low_scales + chunk) : 1;
            float high_scale = IS_FP8 ? __ldg(high_scales + chunk) : 1;
            await_copies<CHUNKS_IN_FLIGHT - 1>();

            tile_sums unscaled = {};
#pragma unroll
            for (int piece = 0; piece < 2; piece++) {
                uint4 low = *landing(stage, 0, piece), high = *landing(stage, 1, piece);
#pragma unroll
                for (int n = 0; n < N; n++)
                    add_piece(unscaled[n], low, high, inputs[n][piece]);
            }
#pragma unroll
            for (int i = 0; i < 4 * N; i++)
                sums[i / 4][i % 4] += unscaled[i / 4][i % 4] * (i % 4 < 2 ? low_scale : high_scale);
            request(stage, chunk + CHUNKS_IN_FLIGHT * step);
            stage = stage + 1 == CHUNKS_IN_FLIGHT ? 0 : stage + 1;
        }
    }
};

/* Adds up the warps that share a tile, in a fixed order. True in the one that then holds the total. */
DEVICE bool gather_sums(tile_sums &sums, int k_warps, int n_rows)
{
    __shared__ float4 partial[STREAM_WARPS][2][LANES];
    if (k_warps == 1)
        return true;
    int warp = threadIdx.x / LANES, lane = threadIdx.x % LANES;
#pragma unroll
    for (int n = 0; n < 2; n++)
        if (8 * n < n_rows)
            partial[warp][n][lane] = make_float4(sums[n][0], sums[n][1], sums[n][2], sums[n][3]);
    __syncthreads();
    if (warp % k_warps)
        return false;
#pragma unroll
    for (int n = 0; n < 2; n++)
        for (int other = 1; other < k_warps && 8 * n < n_rows; other++) {
            float4 theirs = partial[warp + other][n][lane];
            sums[n][0] += theirs.x, sums[n][1] += theirs.y, sums[n][2] += theirs.z, sums[n][3] += theirs.w;
        }
    return true;
}

/* This lane's rows of `x`, of which there are n_rows. */
DEVICE void point_at_rows(const bf16 *(&rows)[2], const bf16 *x, int64_t stride, int n_rows)
{
#pragma unroll
    for (int n = 0; n < 2; n++)
        rows[n] = 8 * n + lane_group() < n_rows ? x + (8 * n + lane_group()) * stride : nullptr;
}

/* `out` is the first row's place for the tile's first column, of which n_columns exist. */
template <typename T>
DEVICE void store_tile(T *out, int64_t stride, const tile_sums &sums, int n_rows, int n_columns)
{
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int row = sum_row(i / 4, i % 2), column = i % 4 / 2 * 8 + lane_group();
        if (row < n_rows && column < n_columns) {
            if constexpr (sizeof(T) == sizeof(float))
                out[row * stride + column] = sums[i / 4][i % 4];
            else
                out[row * stride + column] = to_bf16(sums[i / 4][i % 4]);
        }
    }
}

DEVICE void store_gated_tile(bf16 *out, int64_t stride, tile_sums &sums, int n_rows, int n_columns,
                             float limit)
{
#pragma unroll
    for (int i = 0; i < 4; i++)
        sums[i / 2][i % 2] = swiglu(sums[i / 2][i % 2], sums[i / 2][2 + i % 2], limit);
    store_tile(out, stride, sums, n_rows, min(n_columns, GATED_TILE_OUTPUTS));
}

/* Rows past the end are read as the last one, and never stored. */
DEVICE weight_stream stream_tile(const matrix &weight, int first_row, const stream_split &split, int turn)
{
    int row = first_row + lane_group(), last = weight.n_out - 1;
    return {weight, min(row, last), weight, min(row + 8, last), split, turn};
}

DEVICE weight_stream stream_gated_tile(const matrix &gate, const matrix &up, int first_row,
                                       const stream_split &split)
{
    int row = min(first_row + lane_group(), gate.n_out - 1);
    return {gate, row, up, row, split, split.turn()};
}
