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
constexpr int INPUT_PADDING = 16; /* between rows, to spread them over the banks */
constexpr int CHUNK_INPUT_BYTES = 2 * CHUNK_BYTES + INPUT_PADDING;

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

inline const char *unfit_stream(const matrix &weight)
{
    return matrix_row_bytes(weight) % CHUNK_BYTES ? "a weight row must be a multiple of 128 bytes" : nullptr;
}

inline const char *unfit_stream(const matrix &gate, const matrix &down)
{
    return unfit_stream(gate) ? unfit_stream(gate) : unfit_stream(down);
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
            ROUND_UP(CHUNK_WEIGHT_BYTES + n_rows * CHUNK_INPUT_BYTES - INPUT_PADDING, CHUNK_BYTES)};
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

/* Rebiasing each code would take a quarter of the loop's instructions, so the scale does it. The tensor
 * cores keep subnormal numbers, which leaves sums exact to 2^-29 of a code. */
DEVICE void add_four_fp8(float (&sums)[4], uint32_t low, uint32_t high, uint32_t b0, uint32_t b1)
{
    mma_bf16(sums,
             {shrunken_fp8x2(__byte_perm(low, 0, 0x4140)), shrunken_fp8x2(__byte_perm(high, 0, 0x4140)),
              shrunken_fp8x2(__byte_perm(low, 0, 0x4342)), shrunken_fp8x2(__byte_perm(high, 0, 0x4342))},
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
 * run crosses a scale block. Rows past a matrix's end are read as its last.
 *
 * The loop is not far from being bound by its instructions, so every address in it is a running one. */
class weight_stream
{
  public:
    DEVICE weight_stream(const matrix &low, int low_row, const matrix &high, int high_row,
                         const stream_split &split, int turn)
        : stage_bytes(split.stage_bytes), ring(threadIdx.x / LANES * CHUNKS_IN_FLIGHT * stage_bytes),
          step(split.k_warps), first_chunk(turn)
    {
        int row_bytes = (int)matrix_row_bytes(low), lane = threadIdx.x % LANES;
        n_turns = (row_bytes / CHUNK_BYTES - turn + step - 1) >> (__ffs(step) - 1);
        /* Eight lanes copy a row's line, so a lane copies from rows 4 i + lane / 8 of the tile. */
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const matrix &half = i < 2 ? low : high;
            int row = min((i < 2 ? low_row : high_row) + i % 2 * 4 + lane / 8, half.n_out - 1);
            next_weights[i] = static_cast<const uint8_t *>(half.data) + (int64_t)row * row_bytes +
                              (turn * CHUNK_BYTES + lane % 8 * 16);
        }
#pragma unroll
        for (int stage = 0; stage < CHUNKS_IN_FLIGHT; stage++)
            if (stage < n_turns)
                request_weights(copied_weights() + stage * stage_bytes);
        if (low.format == FORMAT_FP8_BLOCK) {
            scales = lane % 2 ? scales_of_row(high, min(high_row, high.n_out - 1))
                              : scales_of_row(low, min(low_row, low.n_out - 1));
            load_scales(0);
        }

        int ahead = min(row_bytes - CHUNKS_IN_FLIGHT * step * CHUNK_BYTES, split.prefetch_bytes);
        if (blockIdx.y * gridDim.x + blockIdx.x < (unsigned)split.first_blocks && turn == 0 && ahead > 0)
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (lane % 8 == 0)
                    prefetch_range(next_weights[i], ahead);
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
    int stage_bytes, ring, step, first_chunk, n_turns;
    const uint8_t *next_weights[4];
    const float *scales = nullptr;
    float held_scale = 0; /* of half lane % 2, lane / 2 turns after load_scales() */

    static DEVICE uint4 *at(int offset)
    {
        return reinterpret_cast<uint4 *>(shared_memory<uint8_t>() + offset);
    }

    /* Odd rows swap their halves, since a quarter of the warp reads 64 bytes from each of two rows. */
    DEVICE int weights_offset(int row, int piece) const
    {
        return ring + row * CHUNK_BYTES + (piece ^ row % 2 * 4) * 16;
    }

    DEVICE int copied_weights() const
    {
        return weights_offset(threadIdx.x % LANES / 8, threadIdx.x % 8);
    }

    DEVICE void load_scales(int first_turn)
    {
        int turn = first_turn + threadIdx.x % LANES / 2;
        held_scale = turn < n_turns ? scales[first_chunk + turn * step] : 0;
    }

    DEVICE void request_weights(int to)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            copy_async(at(to + 4 * i * CHUNK_BYTES), next_weights[i]);
            next_weights[i] += step * CHUNK_BYTES;
        }
    }

    /* A quad copies its row of x, whose bytes are VECTORS times the weights'. A quad without a row copies
     * nothing and reads the first one, for a column of sums that nobody stores. */
    template <int VECTORS>
    struct input_row {
        const uint4 *next;
        int copied, read;
        bool exists;

        DEVICE void start(const bf16 *x, int n, const weight_stream &s)
        {
            int lane = threadIdx.x % 4;
            exists = x != nullptr;
            int row = s.ring + CHUNK_WEIGHT_BYTES + (exists ? 8 * n + lane_group() : 0) * CHUNK_INPUT_BYTES;
            next = reinterpret_cast<const uint4 *>(x) + (exists ? s.first_chunk * 8 * VECTORS + lane : 0);
            copied = row + 16 * lane, read = row + 16 * VECTORS * lane;
        }

        DEVICE void request(int stage_offset, int step)
        {
            if (!exists)
                return;
#pragma unroll
            for (int i = 0; i < 2 * VECTORS; i++)
                copy_async(at(copied + stage_offset + 64 * i), next + 4 * i);
            next += step * 8 * VECTORS;
        }
    };

    template <bool IS_FP8, int N>
    DEVICE void run(tile_sums &sums, const bf16 *const (&x)[2])
    {
        constexpr int VECTORS = IS_FP8 ? 2 : 1;
        input_row<VECTORS> inputs[N];
#pragma unroll
        for (int n = 0; n < N; n++) {
            inputs[n].start(x[n], n, *this);
#pragma unroll
            for (int stage = 0; stage < CHUNKS_IN_FLIGHT; stage++)
                if (stage < n_turns)
                    inputs[n].request(stage * stage_bytes, step);
        }
        commit_copies();
        int copied = copied_weights(), read = weights_offset(lane_group(), threadIdx.x % 4);
        await_copies<0>();
#pragma unroll 1
        for (int turn = 0, stage = 0; turn < n_turns; turn++) {
            await_copies<CHUNKS_IN_FLIGHT - 1>();
            warp_barrier();
            tile_sums unscaled = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 *weights = at(read ^ 64 * half);
#pragma unroll
                for (int n = 0; n < N; n++) {
                    uint4 vectors[VECTORS];
#pragma unroll
                    for (int i = 0; i < VECTORS; i++)
                        vectors[i] = at(inputs[n].read)[4 * VECTORS * half + i];
                    add_piece(IS_FP8 ? unscaled[n] : sums[n], weights[0], weights[8 * CHUNK_BYTES / 16],
                              vectors);
                }
            }
            warp_barrier();
            if (turn + CHUNKS_IN_FLIGHT < n_turns) {
                request_weights(copied);
#pragma unroll
                for (int n = 0; n < N; n++)
                    inputs[n].request(0, step);
            }
            commit_copies();
            if constexpr (IS_FP8)
                add_scaled<N>(sums, unscaled, turn);

            stage = stage + 1 == CHUNKS_IN_FLIGHT ? 0 : stage + 1;
            int advance = stage ? stage_bytes : (1 - CHUNKS_IN_FLIGHT) * stage_bytes;
            copied += advance, read += advance;
#pragma unroll
            for (int n = 0; n < N; n++)
                inputs[n].copied += advance, inputs[n].read += advance;
        }
    }

    template <int N>
    DEVICE void add_scaled(tile_sums &sums, const tile_sums &unscaled, int turn)
    {
        int lane = 2 * turn & (LANES - 1);
        float scale = held_scale * FP8_SHRINKAGE, low = shuffle(scale, lane), high = shuffle(scale, lane + 1);
#pragma unroll
        for (int i = 0; i < 4 * N; i++)
            sums[i / 4][i % 4] += unscaled[i / 4][i % 4] * (i % 4 < 2 ? low : high);
        if (lane == LANES - 2)
            load_scales(turn + 1);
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
