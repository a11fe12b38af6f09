/* The inner loop of the small-M GEMM for BF16 and FP8 weights. Limit: memory bandwidth.
 *
 * One block on each SM works through a run of tiles. A warp takes a tile's 16 weight rows as the wide side of
 * an MMA, and up to 8 tokens as the narrow side. It copies 128 bytes of each weight row at a time into a ring
 * of its own, which runs on from tile to tile, so it never waits for a load that it has just issued. The
 * block reads its inputs once, since L2 is barely faster than an H200's memory.
 *
 * A dot product does not care about the order of its terms, so a lane feeds the MMA 16 bytes of a row as they
 * lie, and the same inputs of x. FP8 becomes F16 in one instruction, so for such weights each 256 inputs are
 * scaled into F16's range by a power of two. Neither is rounded.
 *
 * A GPU with less shared memory has no room for the inputs, and reads them through L1 as they are. FP8 then
 * becomes BF16 by integer instructions, so that form of the loop also serves GPUs without FP8.
 *
 * The rings fill before the inputs exist, so the gap between two launches is spent on the next weights. They
 * are too large for two such blocks to share an SM, which would leave another idle and cost a third of the
 * speed. */
#pragma once

#include "ops/gpu/hopper/small_m_plan.cuh"

DEVICE int lane_group()
{
    return threadIdx.x % LANES / 4;
}

DEVICE void add_four_fp8(float (&sums)[4], uint32_t low, uint32_t high, uint32_t b0, uint32_t b1)
{
    uint2 upper = fp8x4_to_f16x4(low), lower = fp8x4_to_f16x4(high);
    mma_f16(sums, {upper.x, lower.x, upper.y, lower.y}, b0, b1);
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

/* The weights come out 2^120 times too small. Half of that is made up on the inputs, which are fewer, and the
 * caller multiplies the sums by the other half. */
constexpr float HALF_OF_FP8_BIAS = 0x1p60F;

DEVICE void add_four_fp8_in_bf16(float (&sums)[4], uint32_t low, uint32_t high, uint32_t b0, uint32_t b1)
{
    uint2 upper = fp8x4_to_scaled_bf16(low), lower = fp8x4_to_scaled_bf16(high);
    mma_bf16(sums, {upper.x, lower.x, upper.y, lower.y}, b0, b1);
}

DEVICE void add_piece_in_bf16(float (&sums)[4], uint4 low, uint4 high, const uint4 (&x)[2])
{
    add_four_fp8_in_bf16(sums, low.x, high.x, x[0].x, x[0].y);
    add_four_fp8_in_bf16(sums, low.y, high.y, x[0].z, x[0].w);
    add_four_fp8_in_bf16(sums, low.z, high.z, x[1].x, x[1].y);
    add_four_fp8_in_bf16(sums, low.w, high.w, x[1].z, x[1].w);
}

DEVICE void cp_async_wait_all_but(int n_pending)
{
    static_assert(MAX_STAGES == 4);
    if (n_pending == 3)
        cp_async_wait<3>();
    else if (n_pending == 2)
        cp_async_wait<2>();
    else if (n_pending == 1)
        cp_async_wait<1>();
    else
        cp_async_wait<0>();
}

/* Consecutive tiles that meet the same inputs. */
struct stream_job {
    matrix weight, up; /* Only a gated GEMM has `up`. A warp whose weight has no data idles. */
    int first_tile, n_tiles;
    int n_tokens, n_inputs;
    bool has_old_inputs =
        false; /* If set, the inputs may be read before pdl_wait(), which then delays only the stores. */
    int first_input = 0; /* the first token that the warp multiplies */
    float share = 1;     /* multiplies the warp's sums */
};

template <typename T = uint4>
DEVICE T *shared_at(int offset)
{
    return reinterpret_cast<T *>(shared_memory<uint8_t>() + offset);
}

/* Converts a warp's BF16 values to F16, scaled so that the largest is 2^14 or just above. Returns the factor
 * that undoes the scaling. */
template <int N>
DEVICE float scale_to_f16(uint4 (&packed)[N])
{
    float values[N][8], largest = 0x1p-112F;
#pragma unroll
    for (int i = 0; i < N; i++) {
        unpack_bf16x8(packed[i], values[i]);
#pragma unroll
        for (float value : values[i])
            largest = fmaxf(largest, fabsf(value));
    }
    uint32_t exponent = warp_max(__float_as_uint(largest)) >> 23;
    float factor = __uint_as_float((2 * 127 + 14 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < N; i++) {
        const float *v = values[i];
        packed[i] =
            make_uint4(pack_f16(v[0] * factor, v[1] * factor), pack_f16(v[2] * factor, v[3] * factor),
                       pack_f16(v[4] * factor, v[5] * factor), pack_f16(v[6] * factor, v[7] * factor));
    }
    return __uint_as_float((exponent - 14) << 23);
}

/* Deals the inputs' vectors to whole warps. A lane's vector may lie past the end of its row. */
template <typename Visit>
DEVICE void for_own_inputs(const stream_job &job, Visit visit)
{
    int row_runs = CEIL_DIV(job.weight.n_in / 8, LANES), run = threadIdx.x / LANES;
#pragma unroll 1
    for (int row = 0; row < job.n_inputs; row++, run -= row_runs)
#pragma unroll 1
        for (; run < row_runs; run += STREAM_WARPS)
            visit(row, run * LANES + (int)threadIdx.x % LANES);
}

template <typename Input>
DEVICE void request_inputs(const stream_plan &plan, const stream_job &job, Input input_row)
{
    int row_vectors = job.weight.n_in / 8;
    for_own_inputs(job, [&](int row, int i) {
        auto from = reinterpret_cast<const uint4 *>(input_row(row));
        if (i < row_vectors)
            cp_async(shared_at(plan.input_offset(row)) + i, from + i);
    });
    cp_async_commit();
}

template <bool IS_FP8>
DEVICE void finish_inputs(const stream_plan &plan, const stream_job &job)
{
    int row_vectors = job.weight.n_in / 8;
    cp_async_wait<0>();
    if constexpr (IS_FP8)
        for_own_inputs(job, [&](int row, int i) {
            uint4 *vectors = shared_at(plan.input_offset(row));
            uint4 scaled[] = {load_16_bytes_if(i < row_vectors, vectors + i)};
            float scale = scale_to_f16(scaled);
            if (i < row_vectors)
                vectors[i] = scaled[0],
                reinterpret_cast<float *>(vectors + row_vectors)[i / (FP8_BLOCK / 8)] = scale;
        });
    __syncthreads();
}

/* The outputs of one tile. */
template <bool IS_GATED>
constexpr int TILE_OUTPUTS = IS_GATED ? TILE_ROWS / 2 : TILE_ROWS;

/* One warp's part of a job. The loop is nearly bound by its instruction count, so it only increments
 * addresses. */
template <bool IS_FP8, bool IS_GATED>
class weight_stream
{
  public:
    DEVICE weight_stream(const stream_plan &plan, const stream_job &job, int team, int n_passes)
        : plan(plan), row_bytes((int)matrix_row_bytes(job.weight)), n_out(job.weight.n_out),
          row((job.first_tile + team) * TILE_OUTPUTS<IS_GATED>),
          n_turns((row_bytes / CHUNK_BYTES - first_chunk() + row_warps() - 1) >> plan.row_shift),
          passes_to_request(n_turns > 0 ? n_passes : 0), turns_to_request(n_turns)
    {
        /* Eight lanes copy a row's line, so a lane copies from rows lane / 8 and 4 + lane / 8 of each half.
         */
        int lane = threadIdx.x % LANES;
        auto start = static_cast<const uint8_t *>(job.weight.data);
        next = start + (int64_t)(row + lane / 8) * row_bytes + (first_chunk() * CHUNK_BYTES + lane % 8 * 16);
        to_second_half = IS_GATED ? static_cast<const uint8_t *>(job.up.data) - start : 8 * row_bytes;
        rows_left = n_out - row - lane / 8;
#pragma unroll 1
        for (int i = 0; i < plan.n_stages; i++)
            request();
        if (IS_FP8 && n_passes > 0 && lane / 2 < n_turns) {
            scales =
                (IS_GATED && lane % 2 ? job.up : job.weight).scales + first_chunk() + lane / 2 * row_warps();
            load_scale();
        }
    }

    /* The rings are full while the block loads its inputs, and memory would idle, so this prefetches the next
     * weights into L2. */
    DEVICE void prefetch() const
    {
        weight_stream ahead = *this;
        int i = threadIdx.x % 8;
#pragma unroll 1
        for (int n_ahead = PREFETCHED_TURNS; n_ahead > 0 && ahead.passes_to_request > 0;
             n_ahead--, ahead.advance())
            if (i < 4 && ahead.has_row(i))
                prefetch_line(ahead.source(i));
    }

    /* sums[2 half + i] belongs to weight row lane / 4 of that half, and activation row 2 (lane % 4) + i. */
    DEVICE void multiply_next_tile(float (&sums)[4], const stream_job &job)
    {
        /* Lanes without a token read the last one, which only affects sums that are not stored. */
        auto input = [&](int index) {
            return plan.input_offset(job.first_input + min(index, job.n_tokens - 1));
        };
        int values = input(lane_group()) + (first_chunk() * 8 + threadIdx.x % 4) * 16 * VECTORS;
        int input_scale = input(threadIdx.x % 4 * 2) + 2 * row_bytes + first_chunk() * sizeof(float);
        int to_odd_scale = (int)threadIdx.x % 4 * 2 + 1 < job.n_tokens ? plan.input_stride : 0;
        float scale = next_scale;
        row += pass_rows();
        if constexpr (IS_FP8)
            load_scale();
#pragma unroll 1
        for (int turn = 0; turn < n_turns; turn++) {
            cp_async_wait_all_but(plan.n_stages - 1);
            warp_barrier();
            float unscaled[4] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 *weights = shared_at(weights_offset(lane_group(), threadIdx.x % 4 + 4 * half));
                uint4 x[VECTORS];
#pragma unroll
                for (int i = 0; i < VECTORS; i++)
                    x[i] = shared_at(values)[4 * VECTORS * half + i];
                add_piece(IS_FP8 ? unscaled : sums, weights[0], weights[8 * CHUNK_BYTES / 16], x);
            }
            warp_barrier();
            request();
            values += CHUNK_BYTES * VECTORS << plan.row_shift;
            if constexpr (IS_FP8) {
                float even = *shared_at<float>(input_scale),
                      odd = *shared_at<float>(input_scale + to_odd_scale);
                input_scale += sizeof(float) << plan.row_shift;
                float first = shuffle(scale, 2 * turn),
                      second = IS_GATED ? shuffle(scale, 2 * turn + 1) : first;
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sums[i] += unscaled[i] * (i % 2 ? odd : even) * (i < 2 ? first : second);
            }
        }
    }

    /* A lane's inputs where they are not staged. They load a turn ahead, and every tile meets the same. */
    struct unstaged_inputs {
        const uint4 *first;
        uint4 next[2][IS_FP8 ? 2 : 1];
    };

    DEVICE void load_turn(unstaged_inputs &inputs, int turn) const
    {
        const uint4 *values = inputs.first + (turn * 8 * VECTORS << plan.row_shift);
#pragma unroll
        for (int i = 0; i < 2 * VECTORS; i++)
            inputs.next[i / VECTORS][i % VECTORS] = values[4 * VECTORS * (i / VECTORS) + i % VECTORS];
    }

    /* `input` is the row of token lane / 4. */
    DEVICE void start_inputs(unstaged_inputs &inputs, const bf16 *input) const
    {
        inputs.first =
            reinterpret_cast<const uint4 *>(input) + (first_chunk() * 8 + threadIdx.x % 4) * VECTORS;
        if (n_turns > 0)
            load_turn(inputs, 0);
    }

    DEVICE void multiply_next_tile(float (&sums)[4], unstaged_inputs &inputs)
    {
        float scale = next_scale * HALF_OF_FP8_BIAS;
        row += pass_rows();
        if constexpr (IS_FP8)
            load_scale();
#pragma unroll 1
        for (int turn = 0; turn < n_turns; turn++) {
            uint4 x[2][VECTORS], weights[2][2];
            uint32_t factor = (127 + 60) * 0x00800080U; /* HALF_OF_FP8_BIAS, twice in BF16 */
#pragma unroll
            for (int i = 0; i < 2 * VECTORS; i++) {
                const uint4 &v = inputs.next[i / VECTORS][i % VECTORS];
                x[i / VECTORS][i % VECTORS] = IS_FP8 ? multiply_bf16x8(v, factor) : v;
            }
            load_turn(inputs, turn + 1 < n_turns ? turn + 1 : 0);
            cp_async_wait_all_but(plan.n_stages - 1);
            warp_barrier();
#pragma unroll
            for (int i = 0; i < 4; i++)
                weights[i / 2][i % 2] = shared_at(weights_offset(
                    lane_group(), threadIdx.x % 4 + 4 * (i / 2)))[i % 2 * 8 * CHUNK_BYTES / 16];
            warp_barrier();
            request();
            if constexpr (IS_FP8) {
                float unscaled[4] = {};
                add_piece_in_bf16(unscaled, weights[0][0], weights[0][1], x[0]);
                add_piece_in_bf16(unscaled, weights[1][0], weights[1][1], x[1]);
                float first = shuffle(scale, 2 * turn),
                      second = IS_GATED ? shuffle(scale, 2 * turn + 1) : first;
#pragma unroll
                for (int i = 0; i < 4; i++)
                    sums[i] += unscaled[i] * (i < 2 ? first : second);
            } else {
                add_piece(sums, weights[0][0], weights[0][1], x[0]);
                add_piece(sums, weights[1][0], weights[1][1], x[1]);
            }
        }
    }

  private:
    static constexpr int VECTORS = IS_FP8 ? 2 : 1, PREFETCHED_TURNS = 2;
    const stream_plan &plan;
    int row_bytes, n_out, row, n_turns;
    int passes_to_request, turns_to_request, rows_left;
    int stage = 0; /* its offset in shared memory */
    const uint8_t *next;
    int64_t to_second_half;
    const float *scales = nullptr; /* of half lane % 2 in turn lane / 2 */
    float next_scale = 0;

    DEVICE int row_warps() const
    {
        return 1 << plan.row_shift;
    }

    DEVICE int first_chunk() const
    {
        return threadIdx.x / LANES & (row_warps() - 1);
    }

    DEVICE int pass_rows() const
    {
        return plan.n_teams() * TILE_OUTPUTS<IS_GATED>;
    }

    /* Odd rows swap their halves, since a quarter of the warp reads 64 bytes from each of two rows. */
    DEVICE int weights_offset(int tile_row, int piece) const
    {
        return stage + (threadIdx.x / LANES * TILE_ROWS + tile_row) * CHUNK_BYTES +
               (piece ^ tile_row % 2 * 4) * 16;
    }

    DEVICE void load_scale()
    {
        if (scales && row < n_out)
            next_scale = scales[row / FP8_BLOCK * (row_bytes / CHUNK_BYTES)];
    }

    /* The source of the i-th of the four rows that this lane copies from. */
    DEVICE const uint8_t *source(int i) const
    {
        return next + i / 2 * to_second_half + i % 2 * 4 * row_bytes;
    }

    DEVICE bool has_row(int i) const
    {
        return rows_left > (IS_GATED ? i % 2 : i) * 4;
    }

    DEVICE void advance()
    {
        next += row_warps() * CHUNK_BYTES;
        if (--turns_to_request == 0) {
            next += pass_rows() * row_bytes - n_turns * row_warps() * CHUNK_BYTES;
            rows_left -= pass_rows(), turns_to_request = n_turns, passes_to_request--;
        }
    }

    /* Fills the present stage, and moves to the next. Rows past a matrix's end become zeros. */
    DEVICE void request()
    {
        if (passes_to_request > 0) {
            uint4 *to = shared_at(weights_offset(threadIdx.x % LANES / 8, threadIdx.x % 8));
#pragma unroll
            for (int i = 0; i < 4; i++)
                cp_async(to + i * 4 * CHUNK_BYTES / 16, source(i), has_row(i));
            advance();
        }
        cp_async_commit();
        stage = stage + STAGE_BYTES == plan.n_stages * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
    }
};

/* Adds up each team's sums in a fixed order, and stores those of the pass's tiles, from `first_tile` on. */
template <bool IS_GATED, typename Store>
DEVICE void store_pass(const stream_plan &plan, const stream_job &job, const float *sums, int first_tile,
                       Store store)
{
    constexpr int OUTPUTS = TILE_OUTPUTS<IS_GATED>;
    int in_tile = threadIdx.x % OUTPUTS, row = threadIdx.x / OUTPUTS % STREAM_ROWS;
    int n_tiles = min(plan.n_teams(), job.first_tile + job.n_tiles - first_tile);
    for (int team = threadIdx.x / (OUTPUTS * STREAM_ROWS); team < n_tiles && row < job.n_tokens;
         team += STREAM_THREADS / (OUTPUTS * STREAM_ROWS)) {
        const float *term = sums + ((team << plan.team_shift) * plan.n_tokens + row) * TILE_ROWS + in_tile;
        float sum = 0, up = 0;
#pragma unroll 4
        for (int warp = 0; warp < 1 << plan.team_shift; warp++, term += plan.n_tokens * TILE_ROWS) {
            sum += term[0];
            up += IS_GATED ? term[OUTPUTS] : 0;
        }
        if (int column = (first_tile + team) * OUTPUTS + in_tile; column < job.weight.n_out)
            store(row, column, sum, up);
    }
}

template <bool STAGES_INPUTS, bool IS_FP8, bool IS_GATED, typename Input, typename Store>
DEVICE void stream_in_format(const stream_plan &plan, const stream_job &job, Input input_row, Store store)
{
    int warp = shuffle((int)threadIdx.x / LANES, 0), team = warp >> plan.team_shift;
    int own_passes =
        job.weight.data ? ((job.n_tiles - team + plan.n_teams() - 1) << plan.team_shift) / STREAM_WARPS : 0;
    weight_stream<IS_FP8, IS_GATED> weights(plan, job, team, own_passes);
    if (!job.has_old_inputs) {
        pdl_wait();
        pdl_launch_dependents();
    }
    typename decltype(weights)::unstaged_inputs inputs = {};
    if constexpr (STAGES_INPUTS) {
        request_inputs(plan, job, input_row);
        weights.prefetch();
        finish_inputs<IS_FP8>(plan, job);
    } else {
        weights.start_inputs(inputs, input_row(job.first_input + min(lane_group(), job.n_tokens - 1)));
        weights.prefetch();
    }

    for (int pass = 0; pass * plan.n_teams() < job.n_tiles; pass++) {
        float sums[4] = {};
        if (pass < own_passes) {
            if constexpr (STAGES_INPUTS)
                weights.multiply_next_tile(sums, job);
            else
                weights.multiply_next_tile(sums, inputs);
        }
        float *all = shared_at<float>(plan.input_offset(plan.n_inputs)) + pass % 2 * plan.pass_sums();
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (int row = threadIdx.x % 4 * 2 + i % 2; row < job.n_tokens)
                all[(warp * plan.n_tokens + row) * TILE_ROWS + i / 2 * 8 + lane_group()] =
                    sums[i] * job.share;
        if (job.has_old_inputs)
            pdl_wait();
        __syncthreads();
        store_pass<IS_GATED>(plan, job, all, job.first_tile + pass * plan.n_teams(), store);
    }
}

/* The whole block runs a job. input_row(i) returns row i of x.
 * store(row, column, sum, sum of `up`) is called once for each output. */
template <bool STAGES_INPUTS, bool IS_GATED, typename Input, typename Store>
DEVICE void stream_tiles(const stream_plan &plan, const stream_job &job, Input input_row, Store store)
{
    if (job.weight.format == FORMAT_FP8_BLOCK)
        stream_in_format<STAGES_INPUTS, true, IS_GATED>(plan, job, input_row, store);
    else
        stream_in_format<STAGES_INPUTS, false, IS_GATED>(plan, job, input_row, store);
}

/* A kernel of this GEMM has a form for each answer of stages_inputs(). With staged inputs it takes half of an
 * SM's registers, so that the next kernel can start beside it. */
#define STREAM_KERNEL __global__ void __launch_bounds__(STREAM_THREADS, STAGES_INPUTS ? 2 : 1)

/* Cuts tiles [first, end) of a series of matrices into calls of run(matrix, first tile in it, count). */
template <typename Run>
DEVICE void for_each_job(int first, int end, int matrix_tiles, Run run)
{
    while (first < end) {
        int count = min(end - first, matrix_tiles - first % matrix_tiles);
        run(first / matrix_tiles, first % matrix_tiles, count);
        first += count;
        if (first < end)
            __syncthreads();
    }
}

/* Runs the block's share of `n_matrices`. Since a job starts with empty rings, a block keeps to one matrix
 * when that leaves few blocks idle. */
template <bool IS_GATED, typename Run>
DEVICE void for_own_jobs(const matrix &shape, int n_matrices, Run run)
{
    int matrix_tiles = CEIL_DIV(shape.n_out, TILE_OUTPUTS<IS_GATED>), n_blocks = gridDim.x;
    if (int n_idle = n_blocks % max(n_matrices, 1); 8 * n_idle <= n_blocks)
        n_blocks -= n_idle;
    auto start = [&](int block) { return n_matrices * matrix_tiles * min(block, n_blocks) / n_blocks; };
    for_each_job(start(blockIdx.x), start(blockIdx.x + 1), matrix_tiles, run);
    pdl_wait();
}
