/* `mix` and `sum_mix` for four streams and a few rows.
 *
 * Bound by latency. A cluster takes one row, and does all it can while the preceding block still runs:
 * the projection goes into registers, Sinkhorn iterates, and the old streams are combined. What remains
 * after the wait is one load, 26 MMAs a warp, one exchange (mix.cuh) and the stores. The cluster is as
 * wide as Hopper allows, so that a block's registers fit beside two blocks of a matrix kernel.
 *
 * A lane holds 8 columns of one stream, and a warp 8 "strips": four streams of two runs of 32 columns. */
#include "ops/gpu/hopper/mix.cuh"
#include "ops/gpu/one_shot.cuh"

namespace
{

constexpr int CLUSTER_BLOCKS = 16;
constexpr int WARPS = 4;
constexpr int STRIPS = 8;
constexpr int SENDERS = 8; /* threads that share the sending of each sum */
constexpr int OUT_TILES = PROJECTIONS / 8;
constexpr int MAX_WIDTH = CLUSTER_BLOCKS * WARPS * WARP_COLUMNS;
constexpr int MAX_ROWS = 16; /* beyond which reading the projection once for each row costs too much */

struct exchange {
    row_sums of_warp[WARPS], of_block[CLUSTER_BLOCKS], total;
    logit_term terms[PROJECTIONS];
    uint64_t mailbox;
};

/* The lane's first column, were it to hold this strip. */
DEVICE int column_in(int strip)
{
    int warp = (int)(blockIdx.x % CLUSTER_BLOCKS * WARPS + threadIdx.x / LANES);
    return warp * WARP_COLUMNS + strip / STREAMS * 32 + (int)threadIdx.x % 4 * 8;
}

DEVICE float pick(const float (&values)[STREAMS], int index)
{
    return index == 0 ? values[0] : index == 1 ? values[1] : index == 2 ? values[2] : values[3];
}

/* Strips are the columns of the MMA's second operand, and each needs weights of its own. So each pair of
 * strips takes a turn while the others are zeros, with the even one's weights in the upper rows. */
DEVICE void sum_over_warp(row_sums &sums, const uint4 (&projection)[OUT_TILES][STRIPS], uint4 own)
{
    int strip = (int)threadIdx.x % LANES / 4, pair = (int)threadIdx.x % 4;
    const uint4 zeros = make_uint4(0, 0, 0, 0);
    float products[4] = {}, projected[OUT_TILES][4] = {};
    mma_vectors(products, own, zeros, own);
#pragma unroll
    for (int even = 0; even < STRIPS; even += 2)
#pragma unroll
        for (int tile = 0; tile < OUT_TILES; tile++)
            mma_vectors(projected[tile], projection[tile][even], projection[tile][even + 1],
                        strip / 2 == even / 2 ? own : zeros);
#pragma unroll
    for (int tile = 0; tile < OUT_TILES; tile++) {
        float sum = lanes_sum<4>(projected[tile][0] + projected[tile][3]);
        if (pair == 0)
            sums.projected[tile * 8 + strip] = sum;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        /* The two runs of columns are the diagonal blocks: 4 rows down and 4 columns across. */
        float sum = products[i] + shuffle_xor(products[i], 4 * 4 + 2);
        if (strip < STREAMS && pair < STREAMS / 2)
            sums.products[strip][2 * pair + i] = sum;
    }
}

DEVICE void sum_over_cluster(exchange &shared)
{
    int thread = (int)threadIdx.x;
    __syncthreads();
    if (thread < SENDERS * SUM_VECTORS) {
        float4 sum = sum_vector(&shared.of_warp[0], thread % SUM_VECTORS);
#pragma unroll
        for (int warp = 1; warp < WARPS; warp++)
            accumulate(sum, sum_vector(&shared.of_warp[warp], thread % SUM_VECTORS));
        float4 *place = &sum_vector(&shared.of_block[blockIdx.x % CLUSTER_BLOCKS], thread % SUM_VECTORS);
#pragma unroll
        for (int first = 0; first < CLUSTER_BLOCKS; first += SENDERS)
            send_to_block(first + thread / SUM_VECTORS, place, sum, &shared.mailbox);
    }
    await_mailbox(&shared.mailbox);
    if (thread < SUM_VECTORS) {
        float4 sum = sum_vector(&shared.of_block[0], thread);
#pragma unroll
        for (int block = 1; block < CLUSTER_BLOCKS; block++)
            accumulate(sum, sum_vector(&shared.of_block[block], thread));
        sum_vector(&shared.total, thread) = sum;
    }
    __syncthreads();
}

/* HAS_OUTPUT is false before the first block, when no matrix kernel has run since the streams were written.
 */
template <bool HAS_OUTPUT>
DEVICE void mix_own_row(const mix_args &args, const inbox_view *ranks)
{
    release_next();
    exchange &shared = *shared_memory<exchange>();
    const residual_view &residual = args.residual;
    int row = (int)blockIdx.x / CLUSTER_BLOCKS, strip = (int)threadIdx.x % LANES / 4;
    int stream = strip % STREAMS, column = column_in(strip);
    bool is_inside = column < residual.width;

    if (threadIdx.x == 0)
        open_mailbox(&shared.mailbox, sizeof shared.of_block);
    mix_logits logits;
    uint4 old[STREAMS];
    if constexpr (HAS_OUTPUT) {
        logits = load_mix_logits(residual, row);
#pragma unroll
        for (int i = 0; i < STREAMS; i++)
            old[i] = load_16_bytes_if(is_inside, stream_at(residual, row, i, column));
    }
    /* Not load_once(), which the assembler is free to move below the wait, and does. */
    uint4 projection[OUT_TILES][STRIPS];
#pragma unroll
    for (int tile = 0; tile < OUT_TILES; tile++)
#pragma unroll
        for (int s = 0; s < STRIPS; s++)
            projection[tile][s] =
                load_16_bytes_if(column_in(s) < residual.width,
                                 projection_at(args, tile * 8 + strip, s % STREAMS, column_in(s)));
    logit_term term = load_logit_term(args);
    float norm[8] = {}, values[8] = {};
    if (is_inside)
        load_f32x8(args.norm + column, norm);

    float post = 0.0F;
    if constexpr (HAS_OUTPUT) {
        stream_weights weights = weigh_streams(logits, residual);
#pragma unroll
        for (int i = 0; i < STREAMS; i++)
            add_bf16x8(values, pick(weights.comb[i], stream), old[i]);
        post = pick(weights.post, stream);
    }
    if (threadIdx.x < PROJECTIONS)
        shared.terms[threadIdx.x] = term;
    int index = (row * residual.width + column) / 8;
    bool exchanges = ranks && is_inside && stream == 0;
    uint8_t turn = exchanges ? *inbox_turn(ranks, index) : 0;
    cluster_barrier();
    await_inputs();

    uint4 own;
    if constexpr (HAS_OUTPUT) {
        uint4 output = load_16_bytes_if(is_inside, output_at(residual, row, column));
        if (exchanges)
            output = sum_over_ranks(*ranks, index, turn, output);
        if (int first = (int)threadIdx.x % LANES - 4 * stream; ranks)
            output = make_uint4(shuffle(output.x, first), shuffle(output.y, first), shuffle(output.z, first),
                                shuffle(output.w, first));
        add_bf16x8(values, post, output);
        own = pack_bf16x8(values);
        if (is_inside)
            *reinterpret_cast<uint4 *>(stream_at(residual, row, stream, column)) = own;
    } else {
        own = load_16_bytes_if(is_inside, stream_at(residual, row, stream, column));
    }
    sum_over_warp(shared.of_warp[threadIdx.x / LANES], projection, own);
    sum_over_cluster(shared);

    float shares[STREAMS];
    share_streams(shares, shared.total, shared.terms, args);
    unpack_bf16x8(own, values);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        values[i] *= pick(shares, stream) * norm[i];
        values[i] += shuffle_xor(values[i], 4);
        values[i] += shuffle_xor(values[i], 8);
    }
    if (is_inside && stream == 0)
        store_bf16x8(static_cast<bf16 *>(args.x) + row * residual.width + column, values);
    if (blockIdx.x % CLUSTER_BLOCKS == 0)
        store_mix_logits(row, shared.total, shared.terms, args);
}

template <bool HAS_OUTPUT>
__global__ void __launch_bounds__(WARPS *LANES, 3) mix_row(mix_args args)
{
    mix_own_row<HAS_OUTPUT>(args, nullptr);
}

__global__ void __launch_bounds__(WARPS *LANES, 2) sum_and_mix_row(const __grid_constant__ sum_mix_args args)
{
    mix_own_row<true>(args.mix, &args.ranks);
}

launch_shape cluster_per_row(int n_rows)
{
    return {dim3(n_rows * CLUSTER_BLOCKS), WARPS * LANES, sizeof(exchange), CLUSTER_BLOCKS};
}

const char *unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mix_args *>(untyped);
    if (has_many_rows(args.n_rows > MAX_ROWS, context) || args.residual.width > MAX_WIDTH)
        return "it takes up to 16 rows of width up to 4096";
    return unfit_four_streams(args, context);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mix_args *>(untyped);
    launch(args.residual.output ? mix_row<true> : mix_row<false>, cluster_per_row(args.n_rows), args,
           context);
}

/* A cluster that had to wait for room could wait for ever, since those before it wait for other ranks. */
const char *unfit_summing(const void *untyped, const op_context *context)
{
    const int MOST_ROWS_AT_ONCE = 8;
    const auto &args = *static_cast<const sum_mix_args *>(untyped);
    const char *reason = unless_hopper(context);
    reason = reason ? reason : unfit(&args.mix, context);
    return reason                                ? reason
           : args.mix.n_rows > MOST_ROWS_AT_ONCE ? "too many rows"
                                                 : unfit_inboxes(&args, context->activations);
}

void run_summing(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const sum_mix_args *>(untyped);
    launch(sum_and_mix_row, cluster_per_row(args.mix.n_rows), args, context);
}

} // namespace

extern const kernel hopper_mix_row = {OP_MIX, "hopper/row", 20, unfit, nullptr, run};
extern const kernel hopper_sum_mix_row = {OP_SUM_MIX,    "hopper/one_shot", 20,
                                          unfit_summing, nullptr,           run_summing};
