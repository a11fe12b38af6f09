/* mHC in decode: `mix` for four streams and a few tokens, and `sum_mix`, which fuses the one-shot all-reduce
 * into it, or for more tokens runs that first.
 *
 * Bound by latency. A cluster takes one token, and does all it can while the preceding block still runs: the
 * projection goes into registers, Sinkhorn iterates, and the old streams are combined. What remains after the
 * wait is one load, 26 MMAs a warp, one exchange (mhc.cuh) and the stores. The cluster has 16 blocks where
 * the GPU allows that, so that a block's registers fit beside two blocks of a matrix kernel, and otherwise 8.
 *
 * A lane holds 8 columns of one stream, and a warp 8 "strips": four streams of two runs of 32 columns. */
#include "ops/gpu/hopper/mhc.cuh"
#include "ops/gpu/one_shot_all_reduce.cuh"

extern const kernel hopper_mix_row, hopper_mix_tiles;

namespace
{

constexpr int CLUSTER_WARPS = 64, NARROW_CLUSTER_BLOCKS = 8;
constexpr int STRIPS = 8;
constexpr int SENDERS = 8; /* threads that share the sending of each sum */
constexpr int OUT_TILES = PROJECTIONS / 8;
constexpr int MAX_WIDTH = CLUSTER_WARPS * WARP_COLUMNS;
constexpr int MAX_ROWS = 16; /* Beyond this, reading the projection once for each token costs too much. */

template <int CLUSTER_BLOCKS>
struct exchange {
    row_sums of_warp[CLUSTER_WARPS / CLUSTER_BLOCKS], of_block[CLUSTER_BLOCKS], total;
    logit_term terms[PROJECTIONS];
    uint64_t mailbox;
};

/* The lane's first column in that strip. */
template <int CLUSTER_BLOCKS>
DEVICE int column_in(int strip)
{
    int warp = (int)(blockIdx.x % CLUSTER_BLOCKS * (CLUSTER_WARPS / CLUSTER_BLOCKS) + threadIdx.x / LANES);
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

template <int CLUSTER_BLOCKS>
DEVICE void sum_over_cluster(exchange<CLUSTER_BLOCKS> &shared)
{
    int thread = (int)threadIdx.x;
    __syncthreads();
    if (thread < SENDERS * SUM_VECTORS) {
        float4 sum = sum_vector(&shared.of_warp[0], thread % SUM_VECTORS);
#pragma unroll
        for (int warp = 1; warp < CLUSTER_WARPS / CLUSTER_BLOCKS; warp++)
            accumulate(sum, sum_vector(&shared.of_warp[warp], thread % SUM_VECTORS));
        float4 *place = &sum_vector(&shared.of_block[blockIdx.x % CLUSTER_BLOCKS], thread % SUM_VECTORS);
#pragma unroll
        for (int first = 0; first < CLUSTER_BLOCKS; first += SENDERS)
            send_to_block(first + thread / SUM_VECTORS, place, sum, &shared.mailbox);
    }
    wait_cluster_mbarrier(&shared.mailbox);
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
template <int CLUSTER_BLOCKS, bool HAS_OUTPUT>
DEVICE void mix_own_row(const mix_args &args, const lamport_view *ranks)
{
    pdl_launch_dependents();
    auto &shared = *shared_memory<exchange<CLUSTER_BLOCKS>>();
    const residual_view &residual = args.residual;
    int row = (int)blockIdx.x / CLUSTER_BLOCKS, strip = (int)threadIdx.x % LANES / 4;
    int stream = strip % STREAMS, column = column_in<CLUSTER_BLOCKS>(strip);
    bool is_inside = column < residual.width;

    if (threadIdx.x == 0)
        init_cluster_mbarrier(&shared.mailbox, sizeof shared.of_block);
    mix_logits logits;
    uint4 old[STREAMS];
    if constexpr (HAS_OUTPUT) {
        logits = load_mix_logits(residual, row);
#pragma unroll
        for (int i = 0; i < STREAMS; i++)
            old[i] = load_16_bytes_if(is_inside, stream_at(residual, row, i, column));
    }
    /* This is not load_once(), which the assembler would move below pdl_wait(). */
    uint4 projection[OUT_TILES][STRIPS];
#pragma unroll
    for (int tile = 0; tile < OUT_TILES; tile++)
#pragma unroll
        for (int s = 0; s < STRIPS; s++)
            projection[tile][s] = load_16_bytes_if(
                column_in<CLUSTER_BLOCKS>(s) < residual.width,
                projection_at(args, tile * 8 + strip, s % STREAMS, column_in<CLUSTER_BLOCKS>(s)));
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
    bool exchanges = ranks && ranks->n_ranks > 0 && is_inside && stream == 0;
    uint8_t phase = exchanges ? *lamport_phase(ranks, index) : 0;
    cluster_barrier();
    pdl_wait();

    uint4 own;
    if constexpr (HAS_OUTPUT) {
        uint4 output = load_16_bytes_if(is_inside, output_at(residual, row, column));
        if (exchanges)
            output = sum_over_ranks(*ranks, index, phase, post_term(*ranks, index, phase, output));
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

template <int CLUSTER_BLOCKS>
constexpr int THREADS = CLUSTER_WARPS / CLUSTER_BLOCKS *LANES;

template <int CLUSTER_BLOCKS, bool HAS_OUTPUT>
__global__ void __launch_bounds__(THREADS<CLUSTER_BLOCKS>, CLUSTER_BLOCKS == WIDE_CLUSTER_BLOCKS ? 3 : 1)
    mix_row(mix_args args)
{
    mix_own_row<CLUSTER_BLOCKS, HAS_OUTPUT>(args, nullptr);
}

/* With no ranks, it takes the output as already summed. */
__global__ void __launch_bounds__(THREADS<WIDE_CLUSTER_BLOCKS>, 2)
    sum_and_mix_row(const __grid_constant__ sum_mix_args args)
{
    mix_own_row<WIDE_CLUSTER_BLOCKS, true>(args.mix, &args.ranks);
}

template <int CLUSTER_BLOCKS>
launch_shape cluster_per_row(int n_tokens)
{
    return {dim3(n_tokens * CLUSTER_BLOCKS), THREADS<CLUSTER_BLOCKS>, sizeof(exchange<CLUSTER_BLOCKS>),
            CLUSTER_BLOCKS};
}

template <int CLUSTER_BLOCKS>
void launch_mix(const mix_args &args, const op_context *context)
{
    launch(args.residual.output ? mix_row<CLUSTER_BLOCKS, true> : mix_row<CLUSTER_BLOCKS, false>,
           cluster_per_row<CLUSTER_BLOCKS>(args.n_tokens), args, context);
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mix_args *>(untyped);
    if (is_large_m(args.n_tokens > MAX_ROWS, context) || args.residual.width > MAX_WIDTH)
        return "it takes up to 16 rows of width up to 4096";
    return unsupported_four_streams(args, context);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mix_args *>(untyped);
    if (capabilities_of(context).n_wide_clusters > 0)
        launch_mix<WIDE_CLUSTER_BLOCKS>(args, context);
    else
        launch_mix<NARROW_CLUSTER_BLOCKS>(args, context);
}

const kernel &mix_kernel_for(const mix_args &args, const op_context *context)
{
    return unsupported_reason(&args, context) ? hopper_mix_tiles : hopper_mix_row;
}

const char *unsupported_summing(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const sum_mix_args *>(untyped);
    const char *reason = mix_kernel_for(args.mix, context).unsupported_reason(&args.mix, context);
    return reason ? reason : require_lamport_room(&args, context->activations);
}

/* The all-reduce is fused only if every cluster is resident at once. One that waited for room could wait for
 * ever, since those before it are waiting for other ranks. Two GPUs of one model can differ in that room, but
 * must compute the same bits, so the room decides only where the all-reduce runs, and not which kernel mixes.
 */
void run_summing(const void *untyped, const op_context *context)
{
    const int MAX_FUSED_ROWS = 8;
    sum_mix_args args = *static_cast<const sum_mix_args *>(untyped);
    const kernel &mix = mix_kernel_for(args.mix, context);
    int n_tokens = args.mix.n_tokens, n_resident = capabilities_of(context).n_wide_clusters;
    if (&mix != &hopper_mix_row || n_tokens > MAX_FUSED_ROWS || n_resident == 0) {
        launch_one_shot_all_reduce(args, context);
        mix.run(&args.mix, context);
        return;
    }
    if (n_tokens > n_resident) {
        launch_one_shot_all_reduce(args, context);
        args.ranks = {};
    }
    launch(sum_and_mix_row, cluster_per_row<WIDE_CLUSTER_BLOCKS>(n_tokens), args, context);
}

} // namespace

extern const kernel hopper_mix_row = {OP_MIX, "hopper/row", 20, unsupported_reason, nullptr, run};
extern const kernel hopper_sum_mix_row = {OP_SUM_MIX,          "hopper/one_shot", 20,
                                          unsupported_summing, nullptr,           run_summing};
