/* mHC (`mix` for four streams), in two launches.
 *
 * Bound by latency for a few tokens and by bandwidth for many. The first launch adds the output to the
 * streams, and multiplies the values by the projection while they are still in registers. Its blocks take 16
 * tokens, and split the columns until they fill the GPU. Sinkhorn runs before pdl_wait(). In the second, a
 * block sums one row's parts of the projection, and makes x. */
#include "ops/gpu/mhc_streams.cuh"
#include "ops/gpu/portable/register_row.cuh"
#include "ops/gpu/tile.cuh"

namespace
{

constexpr int WARPS = 4, THREADS = WARPS * LANES;
constexpr int WARP_COLUMNS = 4 * VECTOR, BLOCK_COLUMNS = WARPS * WARP_COLUMNS;
constexpr int BLOCKS_PER_SM = 4, MAX_SPLITS = 32;
constexpr int PROJECTIONS = STREAMS + MIX_LOGITS;
constexpr int SQUARES = PROJECTIONS, SUMS = PROJECTIONS + 1; /* a row's sums end with that of its squares */

struct mix_params {
    mix_args args;
    int32_t n_splits;
    float *sums; /* [n_tokens, n_splits, SUMS] */
};

struct project_memory {
    stream_weights weights[TILE];
    float sums[WARPS][TILE][SUMS];
};

DEVICE octet_tiles load_projection(const mix_args &args, int first_out, int stream, int column)
{
    int width = args.residual.width;
    octet_tiles projection;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++) {
        int out = first_out + tile_row(r);
        const bf16 *from = static_cast<const bf16 *>(args.projection.data) + (out * STREAMS + stream) * width;
        projection.set(r, load_16_bytes_if(out < PROJECTIONS && column < width, from + column));
    }
    return projection;
}

/* Leaves one vector of each of a row's streams as it is now stored. */
DEVICE void update_streams(uint4 (&streams)[STREAMS], const residual_view &residual,
                           const stream_weights &weights, int64_t row, int column, bool is_present)
{
    bf16 *stored = static_cast<bf16 *>(residual.streams) + row * STREAMS * residual.width + column;
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
        streams[i] = load_16_bytes_if(is_present, stored + i * residual.width);
    if (!residual.output || !is_present)
        return;

    uint4 output = *reinterpret_cast<const uint4 *>(static_cast<const bf16 *>(residual.output) +
                                                    row * residual.width + column);
    float sums[STREAMS][VECTOR] = {};
#pragma unroll
    for (int j = 0; j < STREAMS; j++) {
        add_bf16x8(sums[j], weights.post[j], output);
#pragma unroll
        for (int i = 0; i < STREAMS; i++)
            add_bf16x8(sums[j], weights.comb[i][j], streams[i]);
    }
#pragma unroll
    for (int j = 0; j < STREAMS; j++)
        *reinterpret_cast<uint4 *>(stored + j * residual.width) = streams[j] = pack_bf16x8(sums[j]);
}

/* A warp's part of the sums of 16 rows. */
struct row_sums {
    tile_sums projected[2];
    float squares[LANE_ROWS];

    DEVICE void add_columns(const mix_args &args, const stream_weights *weights, int first_row, int column)
    {
        octet_tiles projections[STREAMS][2], values[STREAMS];
#pragma unroll
        for (int i = 0; i < 2 * STREAMS; i++)
            projections[i / 2][i % 2] = load_projection(args, i % 2 * TILE, i / 2, column);
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            int row = first_row + tile_row(r);
            uint4 streams[STREAMS];
            update_streams(streams, args.residual, weights[tile_row(r)], row, column,
                           row < args.n_tokens && column < args.residual.width);
#pragma unroll
            for (int i = 0; i < STREAMS; i++) {
                float unpacked[VECTOR];
                unpack_bf16x8(streams[i], unpacked);
#pragma unroll
                for (float value : unpacked)
                    squares[r] += value * value;
                values[i].set(r, streams[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * STREAMS; i++) {
            const tile &left = values[i / 2].halves[i % 2];
            multiply_tiles(projected[0], left, projections[i / 2][0].halves[i % 2]);
            multiply_tiles<PROJECTIONS - TILE>(projected[1], left, projections[i / 2][1].halves[i % 2]);
        }
    }

    DEVICE void store(float (&to)[TILE][SUMS]) const
    {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (int out = i / 4 * TILE + tile_column(i % 4); out < PROJECTIONS)
                    to[tile_row(r)][out] = projected[i / 4].values[r][i % 4];
            float total = tile_row_sum(squares[r]);
            if (tile_quarter() == 0)
                to[tile_row(r)][SQUARES] = total;
        }
    }
};

__global__ void __launch_bounds__(THREADS) update_and_project(mix_params p)
{
    pdl_launch_dependents();
    const mix_args &args = p.args;
    project_memory &shared = *shared_memory<project_memory>();
    int thread = (int)threadIdx.x, warp = thread / LANES;
    int first_row = (int)blockIdx.x / p.n_splits * TILE, split = (int)blockIdx.x % p.n_splits;
    int n_tokens = min(args.n_tokens - first_row, TILE);
    if (args.residual.output && thread < n_tokens)
        shared.weights[thread] =
            weigh_streams(load_mix_logits(args.residual, first_row + thread), args.residual);
    __syncthreads();
    pdl_wait();

    row_sums sums = {};
#pragma unroll 1
    for (int first = split * BLOCK_COLUMNS + warp * WARP_COLUMNS; first < args.residual.width;
         first += p.n_splits * BLOCK_COLUMNS)
        sums.add_columns(args, shared.weights, first_row, first + tile_quarter() * VECTOR);
    sums.store(shared.sums[warp]);
    __syncthreads();

    for (int i = thread; i < n_tokens * SUMS; i += THREADS) {
        float sum = 0.0F;
#pragma unroll
        for (int w = 0; w < WARPS; w++)
            sum += shared.sums[w][i / SUMS][i % SUMS];
        p.sums[((int64_t)(first_row + i / SUMS) * p.n_splits + split) * SUMS + i % SUMS] = sum;
    }
}

/* Every warp works out all logits, one to a lane, which saves a barrier. */
__global__ void __launch_bounds__(MAX_THREADS) weigh_and_norm(mix_params p)
{
    static_assert(SUMS <= LANES);
    pdl_launch_dependents();
    const mix_args &args = p.args;
    const residual_view &residual = args.residual;
    int64_t row = blockIdx.x;
    int own = min((int)threadIdx.x % LANES, SQUARES), out = min(own, PROJECTIONS - 1);
    float scale = args.scale[min(out / STREAMS, 2)], base = args.base[out], sum = 0.0F;
    pdl_wait();

#pragma unroll 8
    for (int split = 0; split < p.n_splits; split++)
        sum += p.sums[(row * p.n_splits + split) * SUMS + own];
    float inverse_rms = rsqrtf(shuffle(sum, SQUARES) / (float)(STREAMS * residual.width) + args.norm_eps);
    float logit = sum * inverse_rms * scale + base, pre = sigmoid(logit) + residual.mix_eps;
    if (threadIdx.x >= STREAMS && threadIdx.x < PROJECTIONS)
        residual.mix[row * MIX_LOGITS + threadIdx.x - STREAMS] = logit;

    register_row x = {};
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
        add_row(x, shuffle(pre, i), residual.streams, row * STREAMS + i, residual.width);
    normalise(x, load_norm(args.norm, residual.width), residual.width, args.norm_eps);
    store_row(args.x, row, residual.width, x);
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mix_args *>(untyped);
    if (args.residual.n_streams != STREAMS)
        return "it needs four streams";
    return args.projection.format != FORMAT_BF16 ? "it needs a BF16 projection"
                                                 : unsupported_rows(args.residual.width, context);
}

/* Outside deterministic mode there is at most one block for each tile of tokens, plus as many as fill the
 * GPU. */
size_t scratch_bytes(const void *untyped, const op_context *context)
{
    size_t n_tokens = static_cast<const mix_args *>(untyped)->n_tokens;
    size_t n_parts = n_tokens + (size_t)TILE * BLOCKS_PER_SM * context->device->n_sms;
    return (context->role == NO_ROLE ? MIN(n_parts, n_tokens * MAX_SPLITS) : n_tokens * MAX_SPLITS) * SUMS *
           sizeof(float);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mix_args *>(untyped);
    int n_tiles = CEIL_DIV(args.n_tokens, TILE);
    int splits_limit = MIN(CEIL_DIV(args.residual.width, BLOCK_COLUMNS), MAX_SPLITS);
    int n_splits = MIN(CEIL_DIV(BLOCKS_PER_SM * context->device->n_sms, n_tiles), splits_limit);
    if (context->role != NO_ROLE)
        n_splits = context->role == ROLE_PREFILL ? 1 : splits_limit;
    mix_params p = {args, n_splits, static_cast<float *>(context->scratch)};
    launch(update_and_project, {dim3(n_tiles * n_splits), THREADS, sizeof(project_memory)}, p, context);
    launch(weigh_and_norm, block_per_row(args.n_tokens, args.residual.width), p, context);
}

} // namespace

extern const kernel portable_mix_streams = {OP_MIX, "portable/streams", 0, unsupported_reason, scratch_bytes,
                                            run};
