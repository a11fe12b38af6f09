/* The inner loop of every product with few rows. Limit: memory bandwidth.
 *
 * A warp takes 16 weight rows as the wide side of an MMA and up to 16 activation rows as the narrow
 * side. It copies 128 bytes of each weight row at a time, with the inputs that they meet, into a ring of
 * its own, so the loop has no barrier across warps and never waits for a load that it has just issued.
 * A dot product does not care about the order of its terms, so a lane feeds the MMA 16 bytes of a row
 * as they lie, and the same inputs of x. FP8 weights are widened to BF16, which is exact, so activations
 * are not rounded. Several warps may share the 16 rows, taking turns along them.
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
constexpr int CHUNK_WEIGHT_BYTES = TILE_OUTPUTS * CHUNK_BYTES;
constexpr int CHUNK_INPUT_BYTES = 2 * CHUNK_BYTES + 16; /* of one row, padded to spread over the banks */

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
    int stage_bytes;

    size_t shared_bytes() const
    {
        return (size_t)STREAM_WARPS * CHUNKS_IN_FLIGHT * stage_bytes;
    }

    DEVICE uint8_t *ring(int warp) const
    {
        return shared_memory<uint8_t>() + warp * CHUNKS_IN_FLIGHT * stage_bytes;
    }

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

inline stream_split split_rows(int k_warps, int n_rows, const op_context *context)
{
    const int PREFETCH_BYTES_PER_BLOCK = 64 << 10;
    const int PREFETCHING_BLOCKS_PER_SM = STREAM_BLOCKS_PER_SM;
    return {k_warps, PREFETCH_BYTES_PER_BLOCK / (TILE_OUTPUTS * STREAM_WARPS / k_warps),
            PREFETCHING_BLOCKS_PER_SM * context->device->n_cores,
            ROUND_UP(CHUNK_WEIGHT_BYTES + MIN(n_rows, STREAM_ROWS) * CHUNK_INPUT_BYTES, 128)};
}

/* Small blocks balance the load, but each starts with an empty pipeline: split rows finely only as
 * far as it takes to make several waves of blocks. */
inline stream_split split_stream(int64_t n_tiles, int64_t row_bytes, int n_rows, const op_context *context)
{
    const int MOST_WAVES = 16;
    int wave = STREAM_BLOCKS_PER_SM * context->device->n_cores, k_warps = STREAM_WARPS;
    while (k_warps > 1 &&
           (row_bytes < 2 * k_warps * CHUNK_BYTES || n_tiles * k_warps / STREAM_WARPS > MOST_WAVES * wave))
        k_warps /= 2;
    return split_rows(k_warps, n_rows, context);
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

/* Eight rows of one matrix and eight of another, which have the same format and width. In FP8, neither
 * run crosses a scale block. Rows past a matrix's end count as zeros. */
class weight_stream
{
  public:
    DEVICE weight_stream(const matrix &low, int low_row, const matrix &high, int high_row,
                         const stream_split &split, int turn)
        : ring(split.ring(threadIdx.x / LANES)), stage_bytes(split.stage_bytes),
          row_bytes((int)matrix_row_bytes(low)), step(split.k_warps), first_chunk(turn)
    {
        int row = threadIdx.x % LANES / 8;
        low_bytes = static_cast<const uint8_t *>(low.data) + (int64_t)(low_row + row) * row_bytes;
        high_bytes = static_cast<const uint8_t *>(high.data) + (int64_t)(high_row + row) * row_bytes;
        n_low = low.n_out - low_row - row, n_high = high.n_out - high_row - row;
#pragma unroll
        for (int stage = 0; stage < CHUNKS_IN_FLIGHT; stage++)
            request_weights(stage, first_chunk + stage * step);
        if (low.format == FORMAT_FP8_BLOCK) {
            scales = threadIdx.x % 2 ? scales_of_row(high, min(high_row, high.n_out - 1))
                                     : scales_of_row(low, min(low_row, low.n_out - 1));
            load_scales(first_chunk);
        }

        int requested = CHUNKS_IN_FLIGHT * step * CHUNK_BYTES, i = threadIdx.x % 8;
        int ahead = min(row_bytes - requested, split.prefetch_bytes);
        bool is_early = blockIdx.y * gridDim.x + blockIdx.x < (unsigned)split.first_blocks;
        if (is_early && turn == 0 && ahead > 0 && i < 4 && has_row(i))
            prefetch_range(copied_row(i) + requested, ahead);
    }

    /* x[n] is activation row 8 n + lane / 4, or null if there is none. */
    DEVICE void multiply(tile_sums &sums, const bf16 *const (&x)[2], int n_rows)
    {
        if (scales)
            n_rows > 8 ? run<true, 2>(sums, x) : run<true, 1>(sums, x);
        else
            n_rows > 8 ? run<false, 2>(sums, x) : run<false, 1>(sums, x);
    }

  private:
    static constexpr int TURNS_OF_SCALES = LANES / 2;

    uint8_t *ring;
    int stage_bytes, row_bytes, step, first_chunk;
    const uint8_t *low_bytes, *high_bytes;
    int n_low, n_high;
    const float *scales = nullptr;
    float held_scale = 0; /* of half lane % 2, lane / 2 turns after load_scales() */

    /* Eight lanes copy a row's line, so a lane copies from rows 4 i + lane / 8 of the tile. */
    DEVICE const uint8_t *copied_row(int i) const
    {
        return (i / 2 ? high_bytes : low_bytes) + i % 2 * 4 * row_bytes;
    }

    DEVICE bool has_row(int i) const
    {
        return i % 2 * 4 < (i / 2 ? n_high : n_low);
    }

    /* Odd rows swap their halves, since a quarter of the warp reads 64 bytes from each of two rows. */
    DEVICE uint4 *weights_at(int stage, int row, int piece) const
    {
        return reinterpret_cast<uint4 *>(ring + stage * stage_bytes + row * CHUNK_BYTES) +
               (piece ^ row % 2 * 4);
    }

    DEVICE uint4 *inputs_at(int stage, int n) const
    {
        return reinterpret_cast<uint4 *>(ring + stage * stage_bytes + CHUNK_WEIGHT_BYTES +
                                         (8 * n + lane_group()) * CHUNK_INPUT_BYTES);
    }

    DEVICE void load_scales(int chunk)
    {
        chunk += threadIdx.x % LANES / 2 * step;
        held_scale = chunk * CHUNK_BYTES < row_bytes ? scales[chunk] : 0;
    }

    DEVICE void request_weights(int stage, int chunk) const
    {
        int piece = threadIdx.x % 8, offset = chunk * CHUNK_BYTES + piece * 16;
        if (chunk * CHUNK_BYTES < row_bytes)
#pragma unroll
            for (int i = 0; i < 4; i++)
                copy_async_once(weights_at(stage, 4 * i + threadIdx.x % LANES / 8, piece),
                                copied_row(i) + offset, offset < row_bytes && has_row(i));
    }

    /* VECTORS is how many times the weights' bytes the inputs take. */
    template <int VECTORS, int N>
    DEVICE void request_inputs(int stage, int chunk, const bf16 *const (&x)[2]) const
    {
#pragma unroll
        for (int i = 0; i < N * 2 * VECTORS; i++) {
            int n = i / (2 * VECTORS), piece = i % (2 * VECTORS) * 4 + threadIdx.x % 4;
            int offset = VECTORS * chunk * CHUNK_BYTES + piece * 16;
            if (x[n] && chunk * CHUNK_BYTES < row_bytes)
                copy_async(inputs_at(stage, n) + piece, x[n] + offset / 2, offset < VECTORS * row_bytes);
        }
    }

    template <int VECTORS, int N>
    DEVICE void add_chunk(tile_sums &sums, int stage, const bf16 *const (&x)[2]) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int piece = 4 * half + threadIdx.x % 4;
            uint4 low = *weights_at(stage, lane_group(), piece);
            uint4 high = *weights_at(stage, 8 + lane_group(), piece);
#pragma unroll
            for (int n = 0; n < N; n++) {
                uint4 inputs[VECTORS];
#pragma unroll
                for (int i = 0; i < VECTORS; i++)
                    inputs[i] = x[n] ? inputs_at(stage, n)[VECTORS * piece + i] : uint4{};
                add_piece(sums[n], low, high, inputs);
            }
        }
    }

    template <bool IS_FP8, int N>
    DEVICE void run(tile_sums &sums, const bf16 *const (&x)[2])
    {
        constexpr int VECTORS = IS_FP8 ? 2 : 1;
#pragma unroll
        for (int stage = 0; stage < CHUNKS_IN_FLIGHT; stage++)
            request_inputs<VECTORS, N>(stage, first_chunk + stage * step, x);
        commit_copies();
        await_copies<0>();
#pragma unroll 1
        for (int chunk = first_chunk, stage = 0, turn = 0; chunk * CHUNK_BYTES < row_bytes; chunk += step) {
            await_copies<CHUNKS_IN_FLIGHT - 1>();
            warp_barrier();
            if constexpr (IS_FP8) {
                float low_scale = shuffle(held_scale, 2 * turn),
                      high_scale = shuffle(held_scale, 2 * turn + 1);
                if (++turn == TURNS_OF_SCALES)
                    turn = 0, load_scales(chunk + step);
                tile_sums unscaled = {};
                add_chunk<VECTORS, N>(unscaled, stage, x);
#pragma unroll
                for (int i = 0; i < 4 * N; i++)
                    sums[i / 4][i % 4] += unscaled[i / 4][i % 4] * (i % 4 < 2 ? low_scale : high_scale);
            } else {
                add_chunk<VECTORS, N>(sums, stage, x);
            }
            warp_barrier();
            request_weights(stage, chunk + CHUNKS_IN_FLIGHT * step);
            request_inputs<VECTORS, N>(stage, chunk + CHUNKS_IN_FLIGHT * step, x);
            commit_copies();
            stage = stage + 1 == CHUNKS_IN_FLIGHT ? 0 : stage + 1;
        }
    }
};

/* Adds up the k_warps that share a tile, in a fixed order, through their rings. True in the one that
 * then holds the total. */
DEVICE bool gather_sums(tile_sums &sums, const stream_split &split, int k_warps)
{
    if (k_warps == 1)
        return true;
    int warp = threadIdx.x / LANES;
    auto partial = [&](int of_warp, int n) -> float4 & {
        return reinterpret_cast<float4 *>(split.ring(of_warp))[n * LANES + threadIdx.x % LANES];
    };
#pragma unroll
    for (int n = 0; n < 2; n++)
        partial(warp, n) = make_float4(sums[n][0], sums[n][1], sums[n][2], sums[n][3]);
    __syncthreads();
    if (warp % k_warps)
        return false;
    for (int other = 1; other < k_warps; other++)
#pragma unroll
        for (int n = 0; n < 2; n++) {
            float4 theirs = partial(warp + other, n);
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

DEVICE weight_stream stream_tile(const matrix &weight, int first_row, const stream_split &split, int turn)
{
    return {weight, first_row, weight, first_row + 8, split, turn};
}

DEVICE weight_stream stream_gated_tile(const matrix &gate, const matrix &up, int first_row,
                                       const stream_split &split)
{
    return {gate, first_row, up, first_row, split, split.turn()};
}
