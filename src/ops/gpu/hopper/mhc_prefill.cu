/* mHC in prefill: `mix` for four streams and many tokens.
 *
 * Bound by bandwidth: the streams are read once and written once. A cluster splits the columns of a tile of 8
 * tokens, which stays in registers from the update, through one exchange (mhc.cuh), until x is made. Each
 * block keeps its slice of the projection in shared memory for several tiles. At width 4096 two blocks just
 * fit a SM, so that one loads while the other waits for its cluster.
 *
 * A lane holds two vectors of 8 columns, in every stream of row lane / 4. */
#include "ops/gpu/hopper/mhc.cuh"

namespace
{

constexpr int CLUSTER_BLOCKS = 8;
constexpr int TILE_ROWS = 8;
constexpr int MAX_TILES = 4; /* for one cluster: a lane of one warp runs Sinkhorn for each row */
constexpr int VECTORS = 2;
constexpr int OUT_TILES = PROJECTIONS / 8;
constexpr int LANE_WEIGHTS = VECTORS * STREAMS * OUT_TILES;
constexpr int MAX_WARPS = 16;
constexpr int MAX_WIDTH = CLUSTER_BLOCKS * MAX_WARPS * WARP_COLUMNS;

static_assert(TILE_ROWS == CLUSTER_BLOCKS, "each block prefetches a row, and stores its logits");

struct mix_params {
    mix_args args;
    int32_t cluster_rows;
};

struct block_memory {
    stream_weights weights[MAX_TILES * TILE_ROWS];
    row_sums of_block[2][TILE_ROWS]; /* Tiles use these alternately, since other blocks may still be reading
                                        the previous tile's. */
    row_sums total[TILE_ROWS];
    logit_term terms[PROJECTIONS];
};

/* One of these for each warp follows the block's shared memory. A lane reads only the weights that it copied.
 */
struct warp_memory {
    uint4 projection[LANE_WEIGHTS][LANES];
    row_sums sums[TILE_ROWS];
};

struct tile_share {
    uint4 streams[VECTORS][STREAMS];
};

DEVICE int column_of(int vector)
{
    int warp = (int)((blockIdx.x % CLUSTER_BLOCKS * blockDim.x + threadIdx.x) / LANES);
    return warp * WARP_COLUMNS + vector * 32 + (int)threadIdx.x % 4 * 8;
}

DEVICE void copy_projection(warp_memory &own, const mix_args &args)
{
    int lane = (int)threadIdx.x % LANES;
#pragma unroll
    for (int i = 0; i < LANE_WEIGHTS; i++) {
        int out = i % OUT_TILES * 8 + lane / 4, stream = i / OUT_TILES % STREAMS;
        int column = column_of(i / (OUT_TILES * STREAMS));
        bool is_inside = column < args.residual.width;
        cp_async(&own.projection[i][lane], projection_at(args, out, stream, is_inside ? column : 0),
                 is_inside);
    }
    cp_async_commit();
}

template <bool HAS_OUTPUT>
DEVICE void load_updated(tile_share &share, const residual_view &residual, int64_t row, bool has_row,
                         const stream_weights &weights)
{
    uint4 old[VECTORS][STREAMS] = {}, output[VECTORS] = {};
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        if (!has_row || column_of(v) >= residual.width)
            continue;
#pragma unroll
        for (int i = 0; i < STREAMS; i++)
            old[v][i] = *reinterpret_cast<const uint4 *>(stream_at(residual, row, i, column_of(v)));
        if constexpr (HAS_OUTPUT)
            output[v] = *reinterpret_cast<const uint4 *>(output_at(residual, row, column_of(v)));
    }
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
#pragma unroll
        for (int j = 0; j < STREAMS; j++) {
            if constexpr (HAS_OUTPUT) {
                float values[8] = {};
#pragma unroll
                for (int i = 0; i < STREAMS; i++)
                    add_bf16x8(values, weights.comb[i][j], old[v][i]);
                add_bf16x8(values, weights.post[j], output[v]);
                share.streams[v][j] = pack_bf16x8(values);
            } else {
                share.streams[v][j] = old[v][j];
            }
        }
}

/* The tile's rows are the columns of the MMA's second operand. */
DEVICE void project(warp_memory &own, const tile_share &share)
{
    int lane = (int)threadIdx.x % LANES;
    float first[4] = {}, last[4] = {};
#pragma unroll
    for (int i = 0; i < VECTORS * STREAMS; i++) {
        uint4 values = share.streams[i / STREAMS][i % STREAMS];
        mma_vectors(first, own.projection[i * OUT_TILES][lane], own.projection[i * OUT_TILES + 1][lane],
                    values);
        mma_vectors(last, own.projection[i * OUT_TILES + 2][lane], make_uint4(0, 0, 0, 0), values);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float *projected = own.sums[lane % 4 * 2 + i].projected + lane / 4;
        projected[0] = first[i];
        projected[8] = first[2 + i];
        projected[16] = last[i];
    }
}

/* Multiplies every row by every other, and keeps the diagonal. */
DEVICE void multiply_streams(warp_memory &own, const tile_share &share)
{
    int row = (int)threadIdx.x % LANES / 4;
    float products[STREAMS / 2][STREAMS][4] = {};
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
#pragma unroll
        for (int i = 0; i < STREAMS; i += 2)
#pragma unroll
            for (int j = 0; j < STREAMS; j++)
                mma_vectors(products[i / 2][j], share.streams[v][i], share.streams[v][i + 1],
                            share.streams[v][j]);
    if ((int)threadIdx.x % 4 != row / 2)
        return;
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
#pragma unroll
        for (int j = 0; j < STREAMS; j++) {
            const float *pair = &products[i / 2][j][i % 2 * 2];
            own.sums[row].products[i][j] = row % 2 ? pair[1] : pair[0];
        }
}

DEVICE void sum_over_cluster(block_memory &shared, warp_memory *warps, int turn)
{
    __syncthreads();
    for (int i = (int)threadIdx.x; i < TILE_ROWS * SUM_VECTORS; i += (int)blockDim.x) {
        float4 sum = sum_vector(warps[0].sums, i);
#pragma unroll 1
        for (int warp = 1; warp < (int)blockDim.x / LANES; warp++)
            accumulate(sum, sum_vector(warps[warp].sums, i));
        sum_vector(shared.of_block[turn], i) = sum;
    }
    cluster_barrier();
    for (int i = (int)threadIdx.x; i < TILE_ROWS * SUM_VECTORS; i += (int)blockDim.x) {
        float4 sum = make_float4(0.0F, 0.0F, 0.0F, 0.0F);
#pragma unroll
        for (int block = 0; block < CLUSTER_BLOCKS; block++)
            accumulate(sum, sum_vector(in_block(&shared.of_block[turn][0], block), i));
        sum_vector(shared.total, i) = sum;
    }
}

template <bool HAS_OUTPUT>
DEVICE void store_row(const mix_args &args, int64_t row, const tile_share &share,
                      const float (&shares)[STREAMS], const float (&norm)[VECTORS][8])
{
    const residual_view &residual = args.residual;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        if (column_of(v) >= residual.width)
            continue;
        float x[8] = {};
#pragma unroll
        for (int i = 0; i < STREAMS; i++) {
            if constexpr (HAS_OUTPUT)
                *reinterpret_cast<uint4 *>(stream_at(residual, row, i, column_of(v))) = share.streams[v][i];
            add_bf16x8(x, shares[i], share.streams[v][i]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[i] *= norm[v][i];
        store_bf16x8(static_cast<bf16 *>(args.x) + row * residual.width + column_of(v), x);
    }
}

DEVICE void prefetch_row(const residual_view &residual, int64_t row)
{
    uint32_t n_bytes = residual.width * sizeof(bf16);
    tma_prefetch_l2(stream_at(residual, row, 0, 0), STREAMS * n_bytes);
    if (residual.output)
        tma_prefetch_l2(output_at(residual, row, 0), n_bytes);
}

template <bool HAS_OUTPUT>
__global__ void __launch_bounds__(MAX_WARPS *LANES, 1) mix_tiles(const __grid_constant__ mix_params params)
{
    pdl_launch_dependents();
    const mix_args &args = params.args;
    const residual_view &residual = args.residual;
    block_memory &shared = *shared_memory<block_memory>();
    auto *warps = reinterpret_cast<warp_memory *>(&shared + 1);
    warp_memory &own = warps[threadIdx.x / LANES];
    int thread = (int)threadIdx.x, rank = (int)blockIdx.x % CLUSTER_BLOCKS, lane_row = thread % LANES / 4;
    int first_row = (int)blockIdx.x / CLUSTER_BLOCKS * params.cluster_rows;
    int n_tokens = MIN(params.cluster_rows, args.n_tokens - first_row);

    if (thread == 0 && rank < n_tokens)
        prefetch_row(residual, first_row + rank);
    copy_projection(own, args);
    logit_term term = load_logit_term(args);
    if (HAS_OUTPUT && thread < MAX_TILES * TILE_ROWS) {
        mix_logits logits = load_mix_logits(residual, first_row + MIN(thread, n_tokens - 1));
        shared.weights[thread] = weigh_streams(logits, residual);
    }
    if (thread < PROJECTIONS)
        shared.terms[thread] = term;
    if (column_of(thread % 2) < residual.width)
        prefetch_line(args.norm + column_of(thread % 2));
    cp_async_wait<0>();
    __syncthreads();
    pdl_wait();

    for (int done = 0; done < n_tokens; done += TILE_ROWS) {
        int row = first_row + done + lane_row;
        bool has_row = done + lane_row < n_tokens;
        if (thread == 0 && done + TILE_ROWS + rank < n_tokens)
            prefetch_row(residual, first_row + done + TILE_ROWS + rank);
        tile_share share;
        load_updated<HAS_OUTPUT>(share, residual, row, has_row, shared.weights[done + lane_row]);
        multiply_streams(own, share);
        project(own, share);
        /* Loaded for each tile, since the update has no registers to spare. */
        float norm[VECTORS][8] = {};
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
            if (column_of(v) < residual.width)
                load_f32x8(args.norm + column_of(v), norm[v]);
        sum_over_cluster(shared, warps, done / TILE_ROWS % 2);
        /* No block may end while others read its sums. Stores come later, or this would wait for them. */
        if (done + TILE_ROWS >= n_tokens)
            cluster_barrier();
        else
            __syncthreads();

        if (has_row) {
            float shares[STREAMS];
            share_streams(shares, shared.total[lane_row], shared.terms, args);
            store_row<HAS_OUTPUT>(args, row, share, shares, norm);
        }
        if (done + rank < n_tokens)
            store_mix_logits(first_row + done + rank, shared.total[rank], shared.terms, args);
    }
}

int count_warps(const mix_args &args)
{
    return CEIL_DIV(args.residual.width, CLUSTER_BLOCKS * WARP_COLUMNS);
}

size_t shared_bytes(const mix_args &args)
{
    return sizeof(block_memory) + count_warps(args) * sizeof(warp_memory);
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mix_args *>(untyped);
    if (args.residual.width > MAX_WIDTH)
        return "it takes a width up to 8192";
    const char *reason = unsupported_four_streams(args, context);
    return reason ? reason : require_shared_bytes(shared_bytes(args), context);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mix_args *>(untyped);
    /* Two blocks fit on each SM, but SMs that cannot complete a cluster stay unused. */
    int resident_clusters = MAX(1, 2 * (context->device->n_sms / CLUSTER_BLOCKS - 2));
    int cluster_rows = TILE_ROWS * MIN(MAX_TILES, CEIL_DIV(args.n_tokens, TILE_ROWS * resident_clusters));
    launch(args.residual.output ? mix_tiles<true> : mix_tiles<false>,
           {dim3(CEIL_DIV(args.n_tokens, cluster_rows) * CLUSTER_BLOCKS), count_warps(args) * LANES,
            shared_bytes(args), CLUSTER_BLOCKS},
           mix_params{args, cluster_rows}, context);
}

} // namespace

extern const kernel hopper_mix_tiles = {OP_MIX, "hopper/tiles", 10, unsupported_reason, nullptr, run};
