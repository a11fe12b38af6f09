/* `mix` for one stream, and `read_out`: a weighted sum of rows, normalised.
 *
 * Bound by latency for a few rows and by bandwidth for many. A block holds one row in registers between
 * the sum and the norm, so every value is read once, and the norm's weights are loaded before the wait. */
#include "ops/gpu/streams.cuh"

namespace
{

constexpr int VECTOR = 8;
constexpr int VECTORS_PER_THREAD = 2;
constexpr int MAX_THREADS = 1024;
constexpr int MAX_WIDTH = MAX_THREADS * VECTORS_PER_THREAD * VECTOR;

/* A thread's share of a row. Columns beyond the width are zeros. */
struct row_share {
    float values[VECTORS_PER_THREAD][VECTOR];
};

DEVICE int column_of(int vector)
{
    return (int)(vector * blockDim.x + threadIdx.x) * VECTOR;
}

DEVICE row_share load_norm(const float *norm, int width)
{
    row_share share = {};
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++)
        if (column_of(v) < width)
            load_f32x8(norm + column_of(v), share.values[v]);
    return share;
}

DEVICE void add_row(row_share &sum, float weight, const void *rows, int64_t row, int width)
{
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++) {
        const bf16 *from = static_cast<const bf16 *>(rows) + row * width + column_of(v);
        add_bf16x8(sum.values[v], weight, load_16_bytes_if(column_of(v) < width, from));
    }
}

/* Leaves in `share` what was stored. */
DEVICE void store_row(void *rows, int64_t row, int width, row_share &share)
{
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++) {
        uint4 rounded = pack_bf16x8(share.values[v]);
        if (column_of(v) < width)
            *reinterpret_cast<uint4 *>(static_cast<bf16 *>(rows) + row * width + column_of(v)) = rounded;
        unpack_bf16x8(rounded, share.values[v]);
    }
}

DEVICE void normalise(row_share &share, const row_share &norm, int width, float eps)
{
    float squares = 0.0F;
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++)
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            squares += share.values[v][i] * share.values[v][i];
    float scale = rsqrtf(block_sum(squares, shared_memory<float>()) / (float)width + eps);
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++)
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            share.values[v][i] *= scale * norm.values[v][i];
}

__global__ void __launch_bounds__(MAX_THREADS) add_and_norm(mix_args args)
{
    release_next();
    const residual_view &residual = args.residual;
    row_share norm = load_norm(args.norm, residual.width), sum = {};
    await_inputs();

    if (residual.output) {
        add_row(sum, 1.0F, residual.streams, blockIdx.x, residual.width);
        add_row(sum, 1.0F, residual.output, blockIdx.x, residual.width);
        store_row(residual.streams, blockIdx.x, residual.width, sum);
    } else {
        add_row(sum, 1.0F, residual.streams, blockIdx.x, residual.width);
    }
    normalise(sum, norm, residual.width, args.norm_eps);
    store_row(args.x, blockIdx.x, residual.width, sum);
}

/* The mean of the updated streams is itself a weighted sum of the old ones and the output. */
template <int N_STREAMS>
__global__ void __launch_bounds__(MAX_THREADS) average_and_norm(read_out_args args)
{
    release_next();
    await_inputs();
    const residual_view &residual = args.residual;
    int64_t row = args.rows[blockIdx.x];

    float of_output = 1.0F, of_stream[STREAMS] = {1.0F, 1.0F, 1.0F, 1.0F};
    if (N_STREAMS > 1 && residual.output) {
        stream_weights weights = weigh_streams(load_mix_logits(residual, row), residual);
        of_output = weights.post[0] + weights.post[1] + weights.post[2] + weights.post[3];
#pragma unroll
        for (int i = 0; i < STREAMS; i++)
            of_stream[i] = weights.comb[i][0] + weights.comb[i][1] + weights.comb[i][2] + weights.comb[i][3];
    }

    row_share mean = {};
#pragma unroll
    for (int i = 0; i < N_STREAMS; i++)
        add_row(mean, of_stream[i] / N_STREAMS, residual.streams, row * N_STREAMS + i, residual.width);
    if (residual.output)
        add_row(mean, of_output / N_STREAMS, residual.output, row, residual.width);
    normalise(mean, load_norm(args.norm, residual.width), residual.width, args.norm_eps);
    store_row(args.x, blockIdx.x, residual.width, mean);
}

launch_shape block_per_row(int n_rows, int width)
{
    int n_warps = CEIL_DIV(width, LANES * VECTORS_PER_THREAD * VECTOR);
    return {dim3(n_rows), n_warps * LANES, n_warps * sizeof(float)};
}

const char *unfit_rows(const residual_view &residual, const op_context *context)
{
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (residual.width % VECTOR != 0 || residual.width > MAX_WIDTH)
        return "it needs a width that is a multiple of 8, up to 16384";
    return nullptr;
}

const char *unfit_mix(const void *untyped, const op_context *context)
{
    const residual_view &residual = static_cast<const mix_args *>(untyped)->residual;
    return residual.n_streams != 1 ? "it needs one stream" : unfit_rows(residual, context);
}

void run_mix(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mix_args *>(untyped);
    launch(add_and_norm, block_per_row(args.n_rows, args.residual.width), args, context);
}

const char *unfit_read_out(const void *untyped, const op_context *context)
{
    const residual_view &residual = static_cast<const read_out_args *>(untyped)->residual;
    if (residual.n_streams != 1 && residual.n_streams != STREAMS)
        return "it needs one stream or four";
    return unfit_rows(residual, context);
}

void run_read_out(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const read_out_args *>(untyped);
    launch(args.residual.n_streams == 1 ? average_and_norm<1> : average_and_norm<STREAMS>,
           block_per_row(args.n_rows, args.residual.width), args, context);
}

} // namespace

extern const kernel portable_mix = {OP_MIX, "portable/add_norm", 0, unfit_mix, nullptr, run_mix};
extern const kernel portable_read_out = {OP_READ_OUT, "portable/read_out", 0, unfit_read_out,
                                         nullptr,     run_read_out};
